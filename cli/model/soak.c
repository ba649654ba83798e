#include "cli/model/soak.h"

const struct mori_soak_kind_info mori_soak_kinds[MORI_SOAK_KINDS] = {
	[MORI_SOAK_FLAPS] = { "flaps", "link flap" },
	[MORI_SOAK_BROKE] = { "broke" },
	[MORI_SOAK_WRONG] = { "wrong" },
	[MORI_SOAK_FAILED] = { "failed" },
	[MORI_SOAK_SLOW] = { "slow", .keeps_worst = true },
	[MORI_SOAK_LINK_SPEED] = { "link_speed", .keeps_worst = true },
	[MORI_SOAK_XGMI] = { "xgmi", .keeps_worst = true },
	[MORI_SOAK_HOT] = { "hot", .keeps_worst = true },
	[MORI_SOAK_THROTTLED] = { "throttled", .keeps_worst = true },
	[MORI_SOAK_POWER_CAPPED] = { "power_capped", .keeps_worst = true, .is_routine = true },
	[MORI_SOAK_DIM] = { "dim", .keeps_worst = true },
	[MORI_SOAK_BIT_ERRORS] = { "bit_errors", .keeps_worst = true },
	[MORI_SOAK_LINK_ERRORS] = { "link_errors", "damaged frame" },
	[MORI_SOAK_FEC_BLOCKS] = { "fec_uncorrectable", "uncorrectable FEC block" },
	[MORI_SOAK_RECOVERIES] = { "link_recoveries", "InfiniBand link error" },
	[MORI_SOAK_RETRANSMITS] = { "retransmits", "retransmit", .is_routine = true },
	[MORI_SOAK_DROPS] = { "drops", "dropped packet", .is_routine = true },
	[MORI_SOAK_UNCORRECTABLE] = { "uncorrectable", "uncorrectable error" },
	[MORI_SOAK_DEFERRED] = { "deferred", "deferred error" },
	[MORI_SOAK_CORRECTED] = { "corrected", "corrected error", .is_routine = true },
	[MORI_SOAK_PCIE_REPLAYS] = { "pcie_replays", "PCIe replay", .is_routine = true },
};

json_t *mori_soak_device(json_t *devices, const char *name)
{
	json_t *device = mori_json_find(devices, mori_fact_key(SOAKED_NAME), name);

	if (device)
		return device;
	device = mori_json_append_object(devices);
	mori_fact_set_text(device, SOAKED_NAME, name);
	return device;
}

json_t *mori_soak_event(const json_t *device, enum mori_soak_kind kind)
{
	return json_object_get(mori_fact(device, SOAKED_EVENTS), mori_soak_kinds[kind].key);
}

bool mori_soak_note(json_t *device, enum mori_soak_kind kind, double when, double amount,
		    const char *detail)
{
	json_t *event = mori_soak_event(device, kind);
	double before = mori_fact_real(event, SEEN_AMOUNT, -1);
	bool is_new = !event, keeps_worst = mori_soak_kinds[kind].keeps_worst;

	if (!mori_fact(device, SOAKED_EVENTS))
		mori_fact_set(device, SOAKED_EVENTS, json_object());
	if (is_new) {
		event = mori_json_add_object(mori_fact(device, SOAKED_EVENTS),
					     mori_soak_kinds[kind].key);
		mori_fact_set_real(event, SEEN_FIRST, when);
	}
	mori_fact_set_real(event, SEEN_LAST, when);
	mori_fact_set_real(event, SEEN_AMOUNT,
			   keeps_worst ? MAX(before, amount) : MAX(before, 0) + amount);
	if (detail && (is_new || (keeps_worst && amount > before)))
		mori_fact_set_text(event, SEEN_DETAIL, detail);
	return is_new;
}

char *mori_soak_describe(const json_t *device, enum mori_soak_kind kind)
{
	const struct mori_soak_kind_info *info = &mori_soak_kinds[kind];
	json_t *event = mori_soak_event(device, kind);
	double amount = mori_fact_real(event, SEEN_AMOUNT, 1);
	const char *detail = mori_fact_text(event, SEEN_DETAIL, "?");

	if (info->noun)
		return mori_format("it counted %.0f %s%s", amount, info->noun,
				   amount == 1 ? "" : "s");
	return info->keeps_worst || amount <= 1 ? mori_format("%s", detail)
						: mori_format("%s (%.0f times)", detail, amount);
}
