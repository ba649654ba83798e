/* QoS and DCQCN as facts, and back. A snapshot may hold anything, so reading checks every range. */
#include "cli/model/qos.h"

static const char *const pause_names[] = { "pfc", "link", "pfc and link", "off" };

const struct mori_vendor_ops *mori_vendor_of(const json_t *nic)
{
	return mori_vendor_named(mori_fact_text(nic, NIC_VENDOR, NULL));
}

enum mori_view mori_view_of(const json_t *nic)
{
	const char *model = strchr(mori_fact_text(nic, DEVICE_MODEL, ""), ':');

	if (mori_fact_true(nic, NIC_INFINIBAND))
		return MORI_VIEW_INFINIBAND;
	if (mori_fact_true(nic, NIC_SOFTWARE))
		return MORI_VIEW_SOFTWARE;
	if (mori_fact_true(nic, NIC_VIRTUAL_FUNCTION) ||
	    (mori_vendor_of(nic) && model &&
	     mori_vendor_is_virtual_model(mori_vendor_of(nic), strtol(model + 1, NULL, 16))))
		return MORI_VIEW_VIRTUAL;
	return mori_vendor_of(nic) ? MORI_VIEW_PLUGIN : MORI_VIEW_NO_PLUGIN;
}

static void set_ranges(json_t *fact, enum mori_fact key, uint64_t mask)
{
	char text[MORI_RANGES_SIZE];

	mori_fact_set_text(fact, key, mori_ranges(mask, text));
}

static void set_if_set(json_t *fact, enum mori_fact key, long value)
{
	if (value != MORI_UNSET)
		mori_fact_set_int(fact, key, value);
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

	mori_fact_set_text(fact, QOS_TRUST, qos->trusts_dscp ? "dscp" : "pcp");
	mori_fact_set_bool(fact, QOS_VLAN, qos->on_vlan);
	set_ranges(fact, QOS_PFC, qos->pfc);
	mori_fact_set_text(fact, QOS_PAUSE, pause_names[qos->pause]);
	mori_fact_set_text(fact, QOS_DCBX, qos->firmware_dcbx ? "firmware" : "host");
	dscps = mori_fact_set(fact, QOS_DSCPS, json_object());
	shares = mori_fact_set(fact, QOS_SHARES, json_object());
	limits = mori_fact_set(fact, QOS_LIMITS, json_object());
	for (int priority = 0; priority < MORI_PRIORITIES; priority++) {
		int share = qos->share[priority];
		char list[MORI_RANGES_SIZE];
		uint64_t mapped = 0;

		for (int dscp = 0; dscp < MORI_DSCPS; dscp++)
			mapped |= (uint64_t)(qos->priority[dscp] == priority) << dscp;
		if (mapped)
			mori_json_set_text(dscps, digit(priority), mori_ranges(mapped, list));
		if (share < 0)
			mori_json_set_text(shares, digit(priority),
					   share == MORI_SHARE_STRICT ? "strict" : "vendor");
		else if (share)
			mori_json_set_int(shares, digit(priority), share);
		if (qos->limit_gbps[priority])
			mori_json_set_int(limits, digit(priority), qos->limit_gbps[priority]);
	}
	set_ranges(fact, QOS_AMBIGUOUS_DSCPS, qos->ambiguous);
	set_ranges(fact, QOS_ACK_DSCPS, qos->acks);
	if (qos->odd_member[0])
		mori_fact_set_text(fact, QOS_ODD_MEMBER, qos->odd_member);
	return fact;
}

static long number_in(const json_t *value, long highest, long fallback)
{
	long number = mori_json_int(value, "", -1);

	return number >= 0 && number <= highest ? number : fallback;
}

static bool read_priority(const json_t *fact, int priority, struct mori_qos *qos)
{
	const json_t *shares = mori_fact(fact, QOS_SHARES);
	const char *key = digit(priority);
	uint64_t mapped;

	if (!mori_ranges_parse(mori_json_text(mori_fact(fact, QOS_DSCPS), key, ""), MORI_DSCPS - 1,
			       &mapped))
		return false;
	for (int dscp = 0; dscp < MORI_DSCPS; dscp++)
		if (mori_bit(mapped, dscp))
			qos->priority[dscp] = priority;
	qos->share[priority] = mori_json_is(shares, key, "strict") ? MORI_SHARE_STRICT
			       : mori_json_is(shares, key, "vendor")
				       ? MORI_SHARE_VENDOR
				       : number_in(mori_json(shares, key), 100, 0);
	qos->limit_gbps[priority] =
		number_in(mori_json(mori_fact(fact, QOS_LIMITS), key), INT_MAX, 0);
	return true;
}

static bool read_ranges(const json_t *fact, enum mori_fact key, int highest, uint64_t *mask)
{
	return mori_ranges_parse(mori_fact_text(fact, key, "missing"), highest, mask);
}

bool mori_qos_of(const json_t *nic, struct mori_qos *qos)
{
	const json_t *fact = mori_fact(nic, NIC_QOS);
	size_t pause = 0;
	uint64_t pfc;

	*qos = (struct mori_qos){ mori_fact_is(fact, QOS_TRUST, "dscp"),
				  mori_fact_true(fact, QOS_VLAN),
				  .firmware_dcbx = mori_fact_is(fact, QOS_DCBX, "firmware") };
	while (pause < ARRAY_SIZE(pause_names) &&
	       !mori_fact_is(fact, QOS_PAUSE, pause_names[pause]))
		pause++;
	if (pause == ARRAY_SIZE(pause_names) ||
	    !read_ranges(fact, QOS_PFC, MORI_PRIORITIES - 1, &pfc) ||
	    !read_ranges(fact, QOS_AMBIGUOUS_DSCPS, MORI_DSCPS - 1, &qos->ambiguous) ||
	    !read_ranges(fact, QOS_ACK_DSCPS, MORI_DSCPS - 1, &qos->acks))
		return false;
	qos->pause = pause;
	qos->pfc = pfc;
	MORI_COPY_TEXT(qos->odd_member, mori_fact_text(fact, QOS_ODD_MEMBER, ""));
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

	set_ranges(fact, DCQCN_PRIORITIES, dcqcn->enabled);
	if (dcqcn->next_boot != MORI_UNSET)
		set_ranges(fact, DCQCN_AT_BOOT, dcqcn->next_boot);
	set_if_set(fact, DCQCN_CNP_DSCP, dcqcn->cnp_dscp);
	set_if_set(fact, DCQCN_CNP_PRIORITY, dcqcn->cnp_priority);
	set_if_set(fact, DCQCN_ROCE_DSCP, dcqcn->roce_dscp);
	set_if_set(fact, DCQCN_ROCE_PRIORITY, dcqcn->roce_priority);
	set_if_set(fact, DCQCN_PROFILE, dcqcn->profile);
	if (dcqcn->priorities_fixed)
		mori_fact_set_bool(fact, DCQCN_FIXED, true);
	if (dcqcn->unbound)
		mori_fact_set_bool(fact, DCQCN_UNBOUND, true);
	tunables = mori_fact_set(fact, DCQCN_TUNABLES, json_object());
	for (int i = 0; i < MORI_TUNABLES; i++)
		if (dcqcn->tunables[i] != MORI_UNSET)
			mori_json_set_int(tunables, mori_tunable_names[i], dcqcn->tunables[i]);
	return fact;
}

bool mori_dcqcn_of(const json_t *nic, struct mori_dcqcn *dcqcn)
{
	const json_t *fact = mori_fact(nic, NIC_DCQCN);
	uint64_t mask;

	mori_dcqcn_clear(dcqcn);
	if (!read_ranges(fact, DCQCN_PRIORITIES, MORI_PRIORITIES - 1, &mask))
		return false;
	dcqcn->enabled = mask;
	if (read_ranges(fact, DCQCN_AT_BOOT, MORI_PRIORITIES - 1, &mask))
		dcqcn->next_boot = (int)mask;
	dcqcn->cnp_dscp = number_in(mori_fact(fact, DCQCN_CNP_DSCP), MORI_DSCPS - 1, MORI_UNSET);
	dcqcn->cnp_priority =
		number_in(mori_fact(fact, DCQCN_CNP_PRIORITY), MORI_PRIORITIES - 1, MORI_UNSET);
	dcqcn->roce_dscp = number_in(mori_fact(fact, DCQCN_ROCE_DSCP), MORI_DSCPS - 1, MORI_UNSET);
	dcqcn->roce_priority =
		number_in(mori_fact(fact, DCQCN_ROCE_PRIORITY), MORI_PRIORITIES - 1, MORI_UNSET);
	dcqcn->profile = number_in(mori_fact(fact, DCQCN_PROFILE), INT_MAX, MORI_UNSET);
	dcqcn->priorities_fixed = mori_fact_true(fact, DCQCN_FIXED);
	dcqcn->unbound = mori_fact_true(fact, DCQCN_UNBOUND);
	for (int i = 0; i < MORI_TUNABLES; i++)
		dcqcn->tunables[i] =
			number_in(mori_json(mori_fact(fact, DCQCN_TUNABLES), mori_tunable_names[i]),
				  UINT32_MAX, MORI_UNSET);
	return true;
}
