/* Step 2: whether each NIC has a lossless class, and the same one as the node's other NICs. */
#include "cli/model/profile.h"
#include "cli/rules/class.h"

#define SETUP "sudo mori setup (--dry-run shows what it would change)"
/* Broadcom's own default is the first; AMD advises the second. */
#define LEAST_SHARE 50
#define ADVISED_SHARE 90

static bool read_qos(struct mori_case *c, struct mori_qos *qos)
{
	return mori_setting_known(c, NIC_QOS, "the QoS", mori_qos_of(c->nic, qos));
}

static void packets_are_classified(struct mori_case *c)
{
	struct mori_qos qos;

	if (!read_qos(c, &qos))
		return;
	if (qos.trusts_dscp)
		mori_pass(c, "it classifies packets by DSCP");
	else if (qos.on_vlan)
		mori_pass(c, "it classifies packets by their VLAN tag, and is on a VLAN");
	else
		mori_fail(c, "it does not trust DSCP, and its packets have no VLAN tag to carry a "
			     "priority");
	if (qos.firmware_dcbx && (qos.trusts_dscp || qos.on_vlan))
		mori_info(c, "its firmware negotiates its QoS with the switch (DCBX)");
}

static void judge_pause(struct mori_case *c, const struct mori_qos *qos)
{
	if (qos->pause == MORI_PAUSE_LINK)
		mori_fail(c, "its port uses link-level pause in place of PFC");
	else if (qos->pause == MORI_PAUSE_OFF)
		mori_fail(c, "its port does not both send and obey pause frames");
	if (qos->pause != MORI_PAUSE_BOTH)
		return;
	mori_warn(c, "link-level pause is on beside PFC, and stops every priority at once");
	mori_each_fact(port, c->nic, NIC_PORTS)
		mori_fix(c, "sudo ethtool -A %s autoneg off rx off tx off",
			 mori_shell_word(c, mori_json_text(port, "", "")));
}

static void pfc_is_on(struct mori_case *c)
{
	char list[MORI_RANGES_SIZE];
	struct mori_qos qos;

	if (json_is_true(json_object_get(mori_fact_stored(c->nic, NIC_QOS),
					 mori_fact_key(QOS_NEVER_SET)))) {
		mori_warn(c, "it probably has no PFC: %s", mori_fact_why(c->nic, NIC_QOS));
		return;
	}
	if (!read_qos(c, &qos))
		return;
	if (!qos.pfc) {
		mori_fail(c, "PFC is off on every priority");
		return;
	}
	mori_pass(c, "PFC is on for priority %s", mori_ranges(qos.pfc, list));
	judge_pause(c, &qos);
}

static bool has_hidden_dscps(const struct mori_qos *qos)
{
	for (int dscp = 0; dscp < MORI_DSCPS; dscp++)
		if (qos->priority[dscp] == MORI_UNSET)
			return qos->trusts_dscp;
	return false;
}

static void judge_without_class(struct mori_case *c, const struct mori_qos *qos)
{
	char list[MORI_RANGES_SIZE];

	if (!qos->pfc || !qos->trusts_dscp) {
		mori_fail(c, "it has no lossless class");
	} else if (has_hidden_dscps(qos)) {
		mori_warn(
			c,
			"no listed DSCP leads to the lossless priority %s, and the driver does not "
			"show the others",
			mori_ranges(qos->pfc, list));
	} else {
		mori_fail(c, "no DSCP leads to the lossless priority %s",
			  mori_ranges(qos->pfc, list));
	}
}

static void report_drift(struct mori_case *c, const struct mori_qos *qos,
			 const struct mori_choice *node, const struct mori_choice *own)
{
	int priority = mori_class_lands_on(qos, mori_class_of_roce(node->roce));
	MORI_AUTO_TEXT struct mori_text text = { 0 };

	if (priority == MORI_UNSET)
		mori_text_add(&text, "DSCP %d is not mapped", node->roce.dscp);
	else
		mori_text_add(&text, "DSCP %d is on %spriority %d", node->roce.dscp,
			      mori_bit(qos->pfc, priority) ? "" : "the lossy ", priority);
	if (node->carriers)
		mori_text_add(&text, ", and %d other NIC%s it on the lossless priority %d",
			      node->carriers, node->carriers == 1 ? " has" : "s have",
			      node->roce.priority);
	else
		mori_text_add(&text, ", and the last setup had it on the lossless priority %d",
			      node->roce.priority);
	if (own->evidence >= MORI_EVIDENCE_MOVED || own->roce.priority != node->roce.priority)
		mori_text_add(&text,
			      "; its lossless class is DSCP %d on priority %d, where the node's is "
			      "DSCP %d on priority %d",
			      own->roce.dscp, own->roce.priority, node->roce.dscp,
			      node->roce.priority);
	mori_fail(c, "%s", text.data);
}

static void class_is_lossless(struct mori_case *c)
{
	struct mori_choice node = mori_class_of_case(c), own;
	struct mori_roce_class roce = node.roce;
	struct mori_qos qos;

	if (!read_qos(c, &qos))
		return;
	if (qos.odd_member[0])
		mori_fail(c, "its bond's member %s has another QoS than the first", qos.odd_member);
	own = mori_class_of_nic(c->nic);
	if (!own.found)
		judge_without_class(c, &qos);
	else if (!mori_roce_class_is_carried(&qos, roce))
		report_drift(c, &qos, &node, &own);
	else if (mori_bit(qos.ambiguous, roce.dscp))
		mori_fail(c, "DSCP %d is mapped to two priorities", roce.dscp);
	else if (!qos.trusts_dscp)
		mori_pass(c, "priority %d is lossless (SL %d)", roce.priority, roce.priority);
	else if (mori_bit(qos.acks, roce.dscp))
		mori_warn(c, "DSCP %d is lossless, but is set aside for acknowledgements",
			  roce.dscp);
	else
		mori_pass(c, "DSCP %d is on the lossless priority %d (SL %d, TC %d)", roce.dscp,
			  roce.priority, roce.priority, roce.dscp << MORI_DSCP_SHIFT);
}

static void class_is_certain(struct mori_case *c)
{
	struct mori_choice choice = mori_class_of_case(c);
	MORI_AUTO_FREE char *doubt = NULL;

	if (!choice.guess)
		return;
	doubt = mori_choice_doubt(&choice);
	mori_info(c, "%s; " MORI_SETTLE_GUESS, doubt);
}

static bool others_have_shares(const struct mori_qos *qos)
{
	for (int priority = 0; priority < MORI_PRIORITIES; priority++)
		if (qos->share[priority] > 0)
			return true;
	return false;
}

/* A small share is no oversight if the profile asks for it. */
static int unless_profile_asks_less(const struct mori_case *c, int share)
{
	struct mori_policy policy;

	mori_profile_policy(mori_fact(c->run->facts, RUN_PROFILE),
			    mori_fact_text(c->nic, NIC_VENDOR, ""), &policy);
	return MIN(share, policy.roce_share);
}

static void share_is_ample(struct mori_case *c)
{
	struct mori_roce_class roce;
	struct mori_qos qos;
	int share, limit;

	if (!read_qos(c, &qos) || !mori_roce_class_in_use(c, &qos, &roce))
		return;
	share = qos.share[roce.priority];
	limit = qos.limit_gbps[roce.priority];
	if (share == MORI_SHARE_VENDOR)
		mori_pass(c, "the NIC's own arbitration shares the link");
	else if (share == MORI_SHARE_STRICT)
		mori_pass(c, "priority %d is strict", roce.priority);
	else if (!share && others_have_shares(&qos))
		mori_fail(c, "priority %d has 0%% of the link, so other traffic can starve it",
			  roce.priority);
	else if (share >= unless_profile_asks_less(c, ADVISED_SHARE))
		mori_pass(c, "priority %d has %d%% of the link", roce.priority, share);
	else if (share >= LEAST_SHARE)
		mori_info(c, "priority %d has %d%% of a busy link; AMD advises %d%% (ROCE_BW)",
			  roce.priority, share, ADVISED_SHARE);
	else
		mori_warn(c, "priority %d has only %d%% of a busy link", roce.priority, share);
	if (limit && limit < mori_fact_real(c->nic, NIC_GBPS, INT_MAX))
		mori_warn(c, "priority %d is limited to %d Gb/s", roce.priority, limit);
	if (mori_latest_status(c) == MORI_WARN)
		mori_fix(c,
			 "state ROCE_BW in the profile, and run sudo mori setup; on mlx5, change "
			 "it with dcb ets or dcb maxrate");
}

static void forced_class_is_lossless(struct mori_case *c)
{
	long forced = mori_fact_int(c->nic, NIC_FORCED_CLASS, -1);
	struct mori_choice node = mori_class_of_case(c);
	struct mori_class class = { node.roce.priority, forced };
	struct mori_qos qos;
	int priority;

	if (forced < 0 || !read_qos(c, &qos))
		return;
	priority = mori_class_lands_on(&qos, class);
	if (priority == MORI_UNSET) {
		mori_unknown(c, "the driver forces TC %ld, and does not show that DSCP's priority",
			     forced);
	} else if (mori_bit(qos.pfc, priority) && forced >> MORI_DSCP_SHIFT != node.roce.dscp) {
		mori_warn(c,
			  "the driver forces DSCP %ld (TC %ld), where the node's class is DSCP %d",
			  forced >> MORI_DSCP_SHIFT, forced, node.roce.dscp);
	} else if (mori_bit(qos.pfc, priority)) {
		mori_pass(c, "the driver forces TC %ld, on the lossless priority %d", forced,
			  priority);
	} else {
		mori_fail(
			c,
			"the driver forces TC %ld on every job, and that is on the lossy priority %d",
			forced, priority);
	}
	if (mori_latest_status(c) >= MORI_WARN)
		mori_fix(c, "echo -1 | sudo tee /sys/class/infiniband/%s/tc/1/traffic_class",
			 mori_shell_word(c, c->device));
}

/* Jobs set their own class; perftest -R, NFS and NVMe-oF take these defaults. */
static void rdma_cm_is_lossless(struct mori_case *c)
{
	long tos = mori_fact_int(c->nic, NIC_RDMA_CM_TOS, -1);
	struct mori_qos qos;
	int priority;

	if (tos < 0 || tos > UINT8_MAX || !mori_qos_of(c->nic, &qos) || !qos.trusts_dscp)
		return;
	priority = qos.priority[tos >> MORI_DSCP_SHIFT];
	if (mori_fact_false(c->nic, NIC_RDMA_CM_ROCE_V2))
		mori_warn(c, "rdma_cm connects with RoCE v1, which has no DSCP");
	else if (!mori_bit(qos.pfc, priority))
		mori_warn(c, "rdma_cm connects with ToS %ld, on the lossy priority %d", tos,
			  priority);
	else
		mori_pass(c, "rdma_cm connects with RoCE v2 and the lossless ToS %ld", tos);
}

static void profile_is_met(struct mori_case *c)
{
	const json_t *profile = mori_fact(c->run->facts, RUN_PROFILE);
	const char *vendor = mori_fact_text(c->nic, NIC_VENDOR, "");
	struct mori_policy policy;
	struct mori_qos qos;
	int share;

	if (!mori_profile_policy(profile, vendor, &policy) || !read_qos(c, &qos))
		return;
	share = qos.share[policy.roce_priority];
	if (!mori_roce_class_is_carried(
		    &qos, (struct mori_roce_class){ policy.roce_priority, policy.roce_dscp }))
		mori_fail(c,
			  "the profile wants DSCP %d on the lossless priority %d, which it lacks",
			  policy.roce_dscp, policy.roce_priority);
	else if (policy.stated_share && share >= 0 && share != policy.roce_share &&
		 !mori_vendor_of(c->nic)->keeps_arbitration)
		mori_warn(c, "RoCE has %d%% of the link, and the profile says %d%%", share,
			  policy.roce_share);
	else
		mori_pass(c, "it has the profile's lossless class");
}

const struct mori_rule mori_qos_rules[] = {
	{ "qos.trust", MORI_PER_NIC, packets_are_classified,
	  "a NIC that ignores DSCP puts untagged RoCE packets on priority 0", SETUP },
	{ "qos.pfc", MORI_PER_NIC, pfc_is_on,
	  "without PFC, congestion drops packets, and jobs end with 'retry exceeded'", SETUP },
	{ "qos.class", MORI_PER_NIC, class_is_lossless,
	  "a job has one DSCP for all its NICs, which must lead to the lossless priority on each",
	  SETUP, "qos.pfc,qos.trust" },
	{ "qos.guess", MORI_PER_NODE, class_is_certain,
	  "of several DSCPs that are lossless on the NICs, the switches may honour only one",
	  MORI_SETTLE_GUESS },
	{ "qos.share", MORI_PER_NIC, share_is_ample,
	  "on a busy link, RoCE gets no more than its share", SETUP },
	{ "qos.forced", MORI_PER_NIC, forced_class_is_lossless,
	  "a traffic class that the driver forces outranks the job's own", SETUP,
	  "qos.pfc,qos.trust" },
	{ "qos.rdma_cm", MORI_PER_NIC, rdma_cm_is_lossless,
	  "a connection through rdma_cm takes the device's default RoCE version and ToS", SETUP,
	  "qos.pfc,qos.trust,qos.class" },
	{ "qos.profile", MORI_PER_NIC, profile_is_met,
	  "the switches are set for the profile's class", SETUP, "qos.pfc,qos.trust,qos.class" },
	{ 0 },
};
