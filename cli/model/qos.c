/* QoS and DCQCN as facts, and back. A snapshot may hold anything, so reading checks every range. */
#include <stdlib.h>

#include "cli/model/qos.h"

static const char *const pause_names[] = { "pfc", "link", "pfc and link", "off" };

const struct mori_vendor_ops *mori_vendor_of(const json_t *nic)
{
	return mori_vendor_named(mori_json_text(nic, "vendor", NULL));
}

enum mori_view mori_view_of(const json_t *nic)
{
	const char *model = strchr(mori_json_text(nic, "model", ""), ':');

	if (mori_json_true(nic, "infiniband"))
		return MORI_VIEW_INFINIBAND;
	if (mori_json_true(nic, "software"))
		return MORI_VIEW_SOFTWARE;
	if (mori_json_true(nic, "virtual_function") ||
	    (mori_vendor_of(nic) && model &&
	     mori_vendor_is_virtual_model(mori_vendor_of(nic), strtol(model + 1, NULL, 16))))
		return MORI_VIEW_VIRTUAL;
	return mori_vendor_of(nic) ? MORI_VIEW_PLUGIN : MORI_VIEW_NO_PLUGIN;
}

static void set_ranges(json_t *fact, const char *key, uint64_t mask)
{
	char text[MORI_RANGES_SIZE];

	mori_json_set_text(fact, key, mori_ranges(mask, text));
}

static void set_if_set(json_t *fact, const char *key, long value)
{
	if (value != MORI_UNSET)
		mori_json_set_int(fact, key, value);
}

static const char *digit(int priority)
{
	static const char *const digits[MORI_PRIORITIES] = {
		"0", "1", "2", "3", "4", "5", "6", "7"
	};

	return digits[priority];
}

json_t *mori_qos_to_fact(const struct mori_qos *qos)
{
	json_t *fact = json_object(), *dscps, *shares, *limits;

	mori_json_set_text(fact, "trust", qos->trusts_dscp ? "dscp" : "pcp");
	mori_json_set_bool(fact, "vlan", qos->on_vlan);
	set_ranges(fact, "pfc", qos->pfc);
	mori_json_set_text(fact, "pause", pause_names[qos->pause]);
	mori_json_set_text(fact, "dcbx", qos->firmware_dcbx ? "firmware" : "host");
	dscps = mori_json_add_object(fact, "dscps");
	shares = mori_json_add_object(fact, "shares");
	limits = mori_json_add_object(fact, "limits_gbps");
	for (int priority = 0; priority < MORI_PRIORITIES; priority++) {
		int share = qos->share[priority];
		uint64_t mapped = 0;

		for (int dscp = 0; dscp < MORI_DSCPS; dscp++)
			mapped |= (uint64_t)(qos->priority[dscp] == priority) << dscp;
		if (mapped)
			set_ranges(dscps, digit(priority), mapped);
		if (share < 0)
			mori_json_set_text(shares, digit(priority),
					   share == MORI_SHARE_STRICT ? "strict" : "vendor");
		else if (share)
			mori_json_set_int(shares, digit(priority), share);
		if (qos->limit_gbps[priority])
			mori_json_set_int(limits, digit(priority), qos->limit_gbps[priority]);
	}
	set_ranges(fact, "ambiguous_dscps", qos->ambiguous);
	set_ranges(fact, "ack_dscps", qos->acks);
	if (qos->odd_member[0])
		mori_json_set_text(fact, "odd_member", qos->odd_member);
	return fact;
}

static long number_in(const json_t *fact, const char *key, long highest, long fallback)
{
	long number = mori_json_int(fact, key, -1);

	return number >= 0 && number <= highest ? number : fallback;
}

static bool read_priority(const json_t *fact, int priority, struct mori_qos *qos)
{
	const json_t *shares = mori_json(fact, "shares");
	const char *key = digit(priority);
	uint64_t mapped;

	if (!mori_ranges_parse(mori_json_text(mori_json(fact, "dscps"), key, ""), MORI_DSCPS - 1,
			       &mapped))
		return false;
	for (int dscp = 0; dscp < MORI_DSCPS; dscp++)
		if (mori_bit(mapped, dscp))
			qos->priority[dscp] = priority;
	qos->share[priority] = mori_json_is(shares, key, "strict") ? MORI_SHARE_STRICT
			       : mori_json_is(shares, key, "vendor")
				       ? MORI_SHARE_VENDOR
				       : number_in(shares, key, 100, 0);
	qos->limit_gbps[priority] = number_in(mori_json(fact, "limits_gbps"), key, INT_MAX, 0);
	return true;
}

static bool read_ranges(const json_t *fact, const char *key, int highest, uint64_t *mask)
{
	return mori_ranges_parse(mori_json_text(fact, key, "missing"), highest, mask);
}

bool mori_qos_of(const json_t *nic, struct mori_qos *qos)
{
	const json_t *fact = mori_json(nic, "qos");
	size_t pause = 0;
	uint64_t pfc;

	*qos = (struct mori_qos){ mori_json_is(fact, "trust", "dscp"), mori_json_true(fact, "vlan"),
				  .firmware_dcbx = mori_json_is(fact, "dcbx", "firmware") };
	while (pause < ARRAY_SIZE(pause_names) && !mori_json_is(fact, "pause", pause_names[pause]))
		pause++;
	if (pause == ARRAY_SIZE(pause_names) ||
	    !read_ranges(fact, "pfc", MORI_PRIORITIES - 1, &pfc) ||
	    !read_ranges(fact, "ambiguous_dscps", MORI_DSCPS - 1, &qos->ambiguous) ||
	    !read_ranges(fact, "ack_dscps", MORI_DSCPS - 1, &qos->acks))
		return false;
	qos->pause = pause;
	qos->pfc = pfc;
	MORI_COPY_TEXT(qos->odd_member, mori_json_text(fact, "odd_member", ""));
	for (int dscp = 0; dscp < MORI_DSCPS; dscp++)
		qos->priority[dscp] = MORI_UNSET;
	for (int priority = 0; priority < MORI_PRIORITIES; priority++)
		if (!read_priority(fact, priority, qos))
			return false;
	return true;
}

json_t *mori_dcqcn_to_fact(const struct mori_dcqcn *dcqcn)
{
	json_t *fact = json_object(), *tunables;

	set_ranges(fact, "priorities", dcqcn->enabled);
	if (dcqcn->next_boot != MORI_UNSET)
		set_ranges(fact, "priorities_at_boot", dcqcn->next_boot);
	set_if_set(fact, "cnp_dscp", dcqcn->cnp_dscp);
	set_if_set(fact, "cnp_priority", dcqcn->cnp_priority);
	set_if_set(fact, "roce_dscp", dcqcn->roce_dscp);
	set_if_set(fact, "roce_priority", dcqcn->roce_priority);
	set_if_set(fact, "profile", dcqcn->profile);
	if (dcqcn->priorities_fixed)
		mori_json_set_bool(fact, "priorities_fixed", true);
	if (dcqcn->unbound)
		mori_json_set_bool(fact, "unbound", true);
	tunables = mori_json_add_object(fact, "tunables");
	for (int i = 0; i < MORI_TUNABLES; i++)
		set_if_set(tunables, mori_tunable_names[i], dcqcn->tunables[i]);
	return fact;
}

bool mori_dcqcn_of(const json_t *nic, struct mori_dcqcn *dcqcn)
{
	const json_t *fact = mori_json(nic, "dcqcn");
	uint64_t mask;

	mori_dcqcn_clear(dcqcn);
	if (!read_ranges(fact, "priorities", MORI_PRIORITIES - 1, &mask))
		return false;
	dcqcn->enabled = mask;
	if (read_ranges(fact, "priorities_at_boot", MORI_PRIORITIES - 1, &mask))
		dcqcn->next_boot = (int)mask;
	dcqcn->cnp_dscp = number_in(fact, "cnp_dscp", MORI_DSCPS - 1, MORI_UNSET);
	dcqcn->cnp_priority = number_in(fact, "cnp_priority", MORI_PRIORITIES - 1, MORI_UNSET);
	dcqcn->roce_dscp = number_in(fact, "roce_dscp", MORI_DSCPS - 1, MORI_UNSET);
	dcqcn->roce_priority = number_in(fact, "roce_priority", MORI_PRIORITIES - 1, MORI_UNSET);
	dcqcn->profile = number_in(fact, "profile", INT_MAX, MORI_UNSET);
	dcqcn->priorities_fixed = mori_json_true(fact, "priorities_fixed");
	dcqcn->unbound = mori_json_true(fact, "unbound");
	for (int i = 0; i < MORI_TUNABLES; i++)
		dcqcn->tunables[i] = number_in(mori_json(fact, "tunables"), mori_tunable_names[i],
					       UINT32_MAX, MORI_UNSET);
	return true;
}
