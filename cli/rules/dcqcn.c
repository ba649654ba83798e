/* Step 3: whether each NIC slows down under congestion, now, and tells its senders to. */
#include "cli/model/profile.h"
#include "cli/rules/class.h"
#include "cli/rules/siblings.h"

#define SETUP "sudo mori setup (--dry-run shows what it would change)"

static bool read_dcqcn(struct mori_case *c, struct mori_dcqcn *dcqcn)
{
	return mori_setting_known(c, NIC_DCQCN, "DCQCN", mori_dcqcn_of(c->nic, dcqcn));
}

/* Returns false if RoCE's priority is unknown, and @priority is only the default. */
static bool find_priority(const struct mori_case *c, int *priority)
{
	struct mori_class class = mori_class_of_job(c->node, "MORI_RDMA");
	struct mori_choice choice = mori_class_of_case(c);

	if (choice.found) {
		*priority = choice.roce.priority;
		return true;
	}
	*priority =
		class.service_level ? class.service_level % MORI_PRIORITIES : MORI_DEFAULT_PRIORITY;
	return class.service_level;
}

static void advise_reset(struct mori_case *c, const char *command)
{
	const char *pci = mori_shell_word(c, mori_fact_text(c->nic, DEVICE_PCI, ""));
	MORI_AUTO_FREE char *reset = command ? mori_format(command, pci) : NULL;

	mori_fix(c, reset ? "reboot, or when the NIC is idle: %s" : "reboot", reset);
}

static void report_off(struct mori_case *c, const struct mori_dcqcn *dcqcn, int priority)
{
	if (dcqcn->next_boot != MORI_UNSET && mori_bit(dcqcn->next_boot, priority)) {
		mori_fail(c, "DCQCN is off now for priority %d, and on only from the next boot",
			  priority);
		advise_reset(c, mori_vendor_of(c->nic)->reset_command);
	} else if (dcqcn->enabled) {
		mori_fail(c, "DCQCN is off for priority %d", priority);
	} else if (dcqcn->profile > 1) {
		mori_fail(c, "DCQCN is off in profile %d, which new queue pairs get",
			  dcqcn->profile);
	} else {
		mori_fail(c, "DCQCN is off");
	}
}

static void dcqcn_is_on(struct mori_case *c)
{
	char list[MORI_RANGES_SIZE];
	struct mori_dcqcn dcqcn;
	int priority;
	bool sure;

	if (mori_fact_true(c->nic, NIC_VF_UNBOUND)) {
		mori_warn(c, "the driver gives this VF's queue pairs no DCQCN profile");
		mori_fix(c,
			 "echo 1 | sudo tee /sys/class/infiniband/%s/dcqcn/match_default, now and "
			 "at each boot; the host must have profile 1 on",
			 mori_shell_word(c, c->device));
		return;
	}
	if (!read_dcqcn(c, &dcqcn))
		return;
	sure = find_priority(c, &priority);
	if (!mori_bit(dcqcn.enabled, priority)) {
		report_off(c, &dcqcn, priority);
	} else if (dcqcn.next_boot != MORI_UNSET && !mori_bit(dcqcn.next_boot, priority)) {
		mori_warn(c, "DCQCN is on for priority %d now, but off from the next boot",
			  priority);
	} else if (dcqcn.unbound) {
		mori_warn(c,
			  "DCQCN profile %d is on, but the driver gives new queue pairs no profile",
			  dcqcn.profile);
	} else if (dcqcn.enabled == MORI_ALL_PRIORITIES) {
		mori_pass(c, "DCQCN is on");
	} else if (sure) {
		mori_pass(c, "DCQCN is on for priority %d", priority);
	} else {
		mori_unknown(c, "DCQCN is on for priorities %s only, and RoCE's is unknown",
			     mori_ranges(dcqcn.enabled, list));
		mori_fix(c, "set MORI_RDMA_SL to the RoCE priority");
	}
}

/* A driver may keep a RoCE class of its own beside the QoS, and stamp it on the packets. */
static void class_is_the_lossless_one(struct mori_case *c)
{
	struct mori_dcqcn dcqcn;
	struct mori_roce_class roce;
	struct mori_qos qos;

	if (!mori_dcqcn_of(c->nic, &dcqcn) || !dcqcn.enabled || dcqcn.roce_dscp == MORI_UNSET ||
	    !mori_qos_of(c->nic, &qos) || !mori_roce_class_in_use(c, &qos, &roce))
		return;
	mori_pass(c, "congestion control is set for the lossless class");
	if (dcqcn.roce_dscp && qos.trusts_dscp && !mori_bit(qos.pfc, qos.priority[dcqcn.roce_dscp]))
		mori_fail(c, "congestion control is set for DSCP %d, but the lossless one is %d",
			  dcqcn.roce_dscp, roce.dscp);
	if (dcqcn.roce_priority == MORI_UNSET || mori_bit(qos.pfc, dcqcn.roce_priority) ||
	    (dcqcn.priorities_fixed && !dcqcn.roce_priority))
		return;
	mori_find(c, dcqcn.priorities_fixed ? MORI_WARN : MORI_FAIL,
		  "congestion control is set for priority %d, but the lossless one is %d",
		  dcqcn.roce_priority, roce.priority);
	if (dcqcn.priorities_fixed && mori_vendor_of(c->nic))
		mori_fix(c, "reload %s, which takes the priority from the QoS",
			 mori_vendor_of(c->nic)->rdma_module);
}

static long majority_cnp_dscp(const json_t *node)
{
	MORI_AUTO_JSON json_t *values = json_array();
	struct mori_dcqcn dcqcn;
	size_t count;

	mori_each_fabric_nic(nic, node)
		if (mori_dcqcn_of(nic, &dcqcn) && dcqcn.enabled && dcqcn.cnp_dscp != MORI_UNSET)
			json_array_append_new(values, json_integer(dcqcn.cnp_dscp));
	return mori_json_int(mori_most_common(values, &count), "", MORI_UNSET);
}

static void cnps_are_marked_alike(struct mori_case *c)
{
	struct mori_policy policy;
	struct mori_dcqcn dcqcn;
	struct mori_roce_class roce;
	struct mori_qos qos;
	long majority = majority_cnp_dscp(c->node);

	if (!read_dcqcn(c, &dcqcn) || !dcqcn.enabled)
		return;
	if (dcqcn.cnp_dscp == MORI_UNSET) {
		mori_unknown(c, "the driver does not show the DSCP of its CNPs");
		return;
	}
	mori_pass(c, "its CNPs carry DSCP %d", dcqcn.cnp_dscp);
	if (dcqcn.cnp_dscp != majority)
		mori_fail(c, "its CNPs carry DSCP %d, where the node's other NICs use %ld",
			  dcqcn.cnp_dscp, majority);
	if (mori_profile_policy(mori_fact(c->run->facts, RUN_PROFILE),
				mori_fact_text(c->nic, NIC_VENDOR, ""), &policy) &&
	    dcqcn.cnp_dscp != policy.cnp_dscp)
		mori_warn(c, "its CNPs carry DSCP %d, where the profile has %d", dcqcn.cnp_dscp,
			  policy.cnp_dscp);
	if (mori_qos_of(c->nic, &qos) && qos.trusts_dscp &&
	    mori_roce_class_in_use(c, &qos, &roce) &&
	    qos.priority[dcqcn.cnp_dscp] == roce.priority) {
		mori_warn(
			c,
			"its CNPs (DSCP %d) wait on priority %d, behind the traffic they should slow",
			dcqcn.cnp_dscp, roce.priority);
		mori_fix(c, "state CNP_DSCP and CNP_PRIO in the profile, and run sudo mori setup");
	}
}

const struct mori_rule mori_dcqcn_rules[] = {
	{ "dcqcn.enabled", MORI_PER_NIC, dcqcn_is_on,
	  "with PFC alone, one congested port pauses the whole fabric", SETUP },
	{ "dcqcn.class", MORI_PER_NIC, class_is_the_lossless_one,
	  "the driver sends RoCE on the class that its congestion control is set for", SETUP,
	  "qos.class" },
	{ "dcqcn.cnp", MORI_PER_NIC, cnps_are_marked_alike,
	  "switches hurry only one DSCP's congestion notices; late ones slow nobody down", SETUP },
	{ 0 },
};
