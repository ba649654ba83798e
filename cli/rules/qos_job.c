/* Step 2: whether a job, with the variables that it would see, lands on the lossless class. */
#include "cli/rules/class.h"

/* Where a class lands on the NICs that carry the node's own. The others have their own findings. */
struct outcome {
	int lossy_priority; /* or MORI_UNSET */
	int priority;
	bool hidden, by_tag;
	bool chosen_by_job; /* on some NIC, no class that the driver forces replaces the job's */
};

static struct outcome follow(const json_t *node, struct mori_roce_class roce,
			     struct mori_class class)
{
	struct outcome outcome = { MORI_UNSET, MORI_UNSET };
	struct mori_qos qos;

	mori_each_fabric_nic(nic, node) {
		int priority;

		/* qos.forced judges a forced class; the VLAN tag still follows the job's SL. */
		if (!mori_qos_of(nic, &qos) || !mori_roce_class_is_carried(&qos, roce) ||
		    (mori_fact(nic, NIC_FORCED_CLASS) && qos.trusts_dscp))
			continue;
		outcome.chosen_by_job = true;
		priority = mori_class_lands_on(&qos, class);
		outcome.by_tag |= !qos.trusts_dscp;
		outcome.hidden |= priority == MORI_UNSET;
		outcome.priority = MAX(outcome.priority, priority);
		if (priority != MORI_UNSET && !mori_bit(qos.pfc, priority))
			outcome.lossy_priority = priority;
	}
	return outcome;
}

static bool is_valid(struct mori_case *c, const char *prefix, const char *suffix, long highest)
{
	const char *text = mori_class_variable(c->node, prefix, suffix);
	long value;

	if (!text || !mori_parse_long(text, 0, highest, &value))
		return true;
	mori_fail(c, "%s_%s is '%s', which is not a number from 0 to %ld", prefix, suffix, text,
		  highest);
	mori_fix(c, "unset %s_%s", prefix, suffix);
	return false;
}

static void advise(struct mori_case *c, const char *prefix, struct mori_roce_class roce)
{
	struct mori_class class = mori_class_of_roce(roce);

	mori_fix(c, "export %s_SL=%d %s_TC=%d", prefix, class.service_level, prefix,
		 class.traffic_class);
}

static void judge_variables(struct mori_case *c, const char *prefix,
			    const struct mori_choice *choice)
{
	struct mori_roce_class roce = choice->roce;
	struct mori_class class = mori_class_of_job(c->node, prefix);
	struct outcome outcome = follow(c->node, roce, class);
	const char *suffix = outcome.by_tag ? "SL" : "TC";
	const char *set = mori_class_variable(c->node, prefix, suffix);

	if (!set && strcmp(prefix, "MORI_RDMA"))
		return;
	if (!outcome.chosen_by_job)
		mori_pass(c, "the driver forces a class, so a job's own TC does not count");
	else if (outcome.lossy_priority != MORI_UNSET && set)
		mori_fail(c, "%s_%s=%s puts the job on the lossy priority %d%s", prefix, suffix,
			  set, outcome.lossy_priority,
			  !outcome.by_tag && class.traffic_class == roce.dscp
				  ? "; that is the DSCP, and a TC is 4 times its DSCP"
				  : "");
	else if (outcome.lossy_priority != MORI_UNSET)
		mori_warn(c,
			  "%s_%s is unset, so a job would take TC %d%s, on the lossy priority %d",
			  prefix, suffix, class.traffic_class,
			  mori_fact(c->node, HOST_RECORDED_CLASS) ? " from the last setup" : "",
			  outcome.lossy_priority);
	else if (outcome.hidden)
		mori_warn(
			c,
			"a job would use TC %d, and the driver does not show that DSCP's priority",
			class.traffic_class);
	else if (mori_class_variable(c->node, prefix, "SL") &&
		 class.service_level % MORI_PRIORITIES != outcome.priority)
		mori_warn(c, "%s_SL is %d, but TC %d is on priority %d", prefix,
			  class.service_level, class.traffic_class, outcome.priority);
	else if (!outcome.by_tag && class.traffic_class >> MORI_DSCP_SHIFT != roce.dscp &&
		 !choice->guess)
		mori_find(c, set ? MORI_INFO : MORI_WARN,
			  "%s_TC is %s, so a job would use DSCP %d. That is lossless on the NICs, "
			  "but the node's class is DSCP %d: %s",
			  prefix, set ? set : "unset", class.traffic_class >> MORI_DSCP_SHIFT,
			  roce.dscp, mori_choice_reason(choice));
	else
		mori_pass(c, "%s would use TC %d, on the lossless priority %d",
			  strcmp(prefix, "MORI_RDMA") ? "the IO engine" : "a job",
			  class.traffic_class, outcome.priority);
	if (mori_latest_status(c) >= MORI_WARN)
		advise(c, prefix, roce);
}

static void judge_rccl(struct mori_case *c, struct mori_roce_class roce)
{
	const char *text = mori_class_variable(c->node, "NCCL_IB", "TC");
	struct mori_class class = mori_class_of_roce(roce);
	long value;
	int lossy;

	if (!text || mori_parse_long(text, 0, UINT8_MAX, &value))
		return;
	lossy = follow(c->node, roce, (struct mori_class){ roce.priority, value }).lossy_priority;
	if (lossy == MORI_UNSET)
		return;
	mori_warn(c, "NCCL_IB_TC=%s puts RCCL on the lossy priority %d", text, lossy);
	mori_fix(c, "export NCCL_IB_TC=%d", class.traffic_class);
}

/* Only a VF's user has to bring the class; elsewhere, the rules for each NIC say what is wrong. */
static void judge_unseen(struct mori_case *c)
{
	struct mori_class class = mori_class_of_job(c->node, "MORI_RDMA");
	bool has_vf = false;

	mori_each_fabric_nic(nic, c->node)
		has_vf |= mori_view_of(nic) == MORI_VIEW_VIRTUAL;
	if (!has_vf)
		return;
	mori_unknown(
		c,
		"a job would use SL %d and TC %d%s, and a VF cannot see whether that is lossless",
		class.service_level, class.traffic_class,
		mori_class_variable(c->node, "MORI_RDMA", "TC") ? "" : " (MORI_RDMA_TC is unset)");
	mori_fix(c, "run mori check on the host, and export what it prints");
}

static void job_is_lossless(struct mori_case *c)
{
	static const char *const prefixes[] = { "MORI_RDMA", "MORI_IO" };
	struct mori_choice choice = mori_class_of_case(c);
	bool valid = true;

	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++) {
		valid &= is_valid(c, prefixes[i], "SL", 15);
		valid &= is_valid(c, prefixes[i], "TC", UINT8_MAX);
	}
	if (!valid)
		return;
	if (!choice.carriers) {
		judge_unseen(c);
		return;
	}
	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		judge_variables(c, prefixes[i], &choice);
	judge_rccl(c, choice.roce);
}

const struct mori_rule mori_qos_job_rules[] = {
	{ "qos.env", MORI_PER_NODE, job_is_lossless,
	  "a lossless class helps only the jobs whose packets carry its DSCP",
	  "eval \"$(mori setup --env)\"" },
	{ 0 },
};
