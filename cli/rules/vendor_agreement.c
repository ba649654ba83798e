/* Whether the nodes of a run agree in firmware, driver, QoS and DCQCN. Linear in the nodes. */
#include "cli/rules/class.h"
#include "cli/rules/expectations.h"

struct comparison {
	struct mori_case *c;
	const struct aspect *aspect;	  /* what is being compared */
	const json_t *node;		  /* the node whose NICs are being counted */
	struct mori_choice *choices;	  /* each node's class */
	const struct mori_choice *choice; /* @node's */
	json_t *compared; /* the names of the nodes that had something to compare, as keys */
	bool in_part;	  /* the profile judges some of it instead */
};

struct aspect {
	const char *name;
	enum mori_severity status; /* of a difference */
	bool by_model;		   /* NICs of different models are not compared */
	/* New text, or NULL if the NIC has nothing to compare. */
	char *(*value)(const struct comparison *comparison, const json_t *nic);
	enum mori_fact fact, record; /* @record is the object in the NIC that has @fact, if any */
	const char *fix;	     /* or NULL for the rule's */
};

static char *fact_value(const struct comparison *comparison, const json_t *nic)
{
	const struct aspect *aspect = comparison->aspect;
	const json_t *fact =
		mori_fact(aspect->record ? mori_fact(nic, aspect->record) : nic, aspect->fact);

	if (aspect->fact == DCQCN_TUNABLES)
		fact = mori_json(fact, aspect->name);
	if (json_is_integer(fact))
		return mori_format("%ld", mori_json_int(fact, "", 0));
	return json_is_string(fact) ? mori_format("%s", json_string_value(fact)) : NULL;
}

/* Each NIC answers with its node's class: the per-NIC rules name a NIC that has drifted. */
static char *class_value(const struct comparison *comparison, const json_t *nic)
{
	const struct mori_choice *choice = comparison->choice;
	bool dscp = comparison->aspect->fact == QOS_DSCPS;
	struct mori_qos qos;

	if (!mori_qos_of(nic, &qos))
		return NULL;
	if (!choice->found)
		return dscp ? NULL : mori_format("none");
	return mori_format("%d", dscp ? choice->roce.dscp : choice->roce.priority);
}

/* The DSCP in a job's packets, where a variable can move it off the node's class. */
static char *sent_value(const struct comparison *comparison, const json_t *nic)
{
	const struct mori_choice *choice = comparison->choice;
	int dscp = mori_variable_dscp(comparison->node, "MORI_RDMA");

	if (!choice->found || !mori_fact(nic, NIC_QOS))
		return NULL;
	if (dscp == MORI_UNSET || choice->evidence == MORI_EVIDENCE_FORCED)
		dscp = choice->roce.dscp;
	return mori_format("%d", dscp);
}

static char *share_value(const struct comparison *comparison, const json_t *nic)
{
	struct mori_roce_class roce = comparison->choice->roce;
	struct mori_qos qos;

	if (!comparison->choice->found || !mori_qos_of(nic, &qos) ||
	    !mori_roce_class_is_carried(&qos, roce) || qos.share[roce.priority] < 0)
		return NULL;
	return mori_format("%d%%", qos.share[roce.priority]);
}

static char *switch_value(const struct comparison *comparison, const json_t *nic)
{
	int priority = comparison->choice->found ? comparison->choice->roce.priority
						 : MORI_DEFAULT_PRIORITY;
	struct mori_dcqcn dcqcn;

	if (!mori_dcqcn_of(nic, &dcqcn))
		return NULL;
	return mori_format("%s", mori_bit(dcqcn.enabled, priority) ? "on" : "off");
}

static char *value_while_on(const struct comparison *comparison, const json_t *nic)
{
	return mori_fact_is(mori_fact(nic, NIC_DCQCN), DCQCN_PRIORITIES, "none")
		       ? NULL
		       : fact_value(comparison, nic);
}

/* A ballot is {group: {value: [voter, ...]}}; JSON objects keep their order and are hashed. */
static void vote(json_t *ballot, const char *group, const char *value, json_t *voter)
{
	json_t *values = json_object_get(ballot, group);

	if (!values)
		values = mori_json_add_object(ballot, group);
	if (!json_object_get(values, value))
		mori_json_add_array(values, value);
	json_array_append(json_object_get(values, value), voter);
}

static const char *winner(json_t *values)
{
	const char *value, *best = NULL;
	json_t *voters;
	size_t most = 0;

	json_object_foreach(values, value, voters) {
		if (json_array_size(voters) > most) {
			most = json_array_size(voters);
			best = value;
		}
	}
	return best;
}

/* The profile judges a driver by its own version, or the kernel's driver by the kernel's. */
static const char *driver_if_expected(const struct mori_run *run, const json_t *nic)
{
	const char *driver = mori_fact_text(nic, NIC_DRIVER_VERSION, "");

	return mori_profile_expects(run, NIC_DRIVER_VERSION) ||
			       (mori_starts_with(driver, "Linux ") &&
				mori_profile_expects(run, HOST_KERNEL))
		       ? driver
		       : "";
}

/*
 * New text that the NICs to be compared share. A version that the profile judges is part of it, so
 * that no majority outvotes the right one. A library goes with its driver.
 */
static char *group_of(const struct comparison *comparison, const json_t *nic)
{
	const struct aspect *aspect = comparison->aspect;
	const struct mori_run *run = comparison->c->run;
	const char *version = "";

	if (aspect->fact == NIC_FIRMWARE && mori_profile_expects(run, NIC_FIRMWARE))
		version = mori_fact_text(nic, NIC_FIRMWARE, "");
	else if (aspect->fact == NIC_DRIVER_VERSION || aspect->fact == NIC_LIBRARY_VERSION)
		version = driver_if_expected(run, nic);
	return mori_format("%s %s", aspect->by_model ? mori_fact_text(nic, DEVICE_MODEL, "") : "",
			   version);
}

/* A node votes as most of its NICs do; the per-NIC rules find an outlier within the node. */
static void poll_node(const struct comparison *comparison, json_t *node, json_t *ballot)
{
	const struct aspect *aspect = comparison->aspect;
	MORI_AUTO_JSON json_t *own = json_object();
	json_t *values;
	const char *group;

	mori_each_fabric_nic(nic, node) {
		MORI_AUTO_FREE char *value = aspect->value(comparison, nic);
		MORI_AUTO_FREE char *alike = value ? group_of(comparison, nic) : NULL;

		if (value)
			vote(own, alike, value, nic);
	}
	json_object_foreach(own, group, values)
		vote(ballot, group, winner(values), node);
	if (json_object_size(own))
		json_object_set_new(comparison->compared, mori_fact_text(node, NODE_NAME, "?"),
				    json_true());
}

static void report_odd_nodes(struct mori_case *c, const struct aspect *aspect, json_t *values)
{
	const char *commonest = winner(values), *value;
	json_t *majority = json_object_get(values, commonest), *nodes;
	size_t count = json_array_size(majority);
	MORI_AUTO_FREE char *others =
		count == 1 ? mori_format("%s has", mori_fact_text(json_array_get(majority, 0),
								  NODE_NAME, "?"))
			   : mori_format(json_object_size(values) > 2 ? "%zu others have"
								      : "the other %zu have",
					 count);

	json_object_foreach(values, value, nodes) {
		mori_each(node, nodes == majority ? NULL : nodes) {
			mori_case_at_nic(c, node, NULL);
			mori_find(c, aspect->status, "it has %s %s where %s %s", aspect->name,
				  value, others, commonest);
			if (aspect->fix)
				mori_fix(c, "%s", aspect->fix);
		}
	}
}

static void compare_aspect(struct comparison *comparison, const struct aspect *aspect)
{
	json_t *ballot = json_object(), *values;
	const char *group;

	comparison->aspect = aspect;
	mori_each_node(node, comparison->c->run) {
		comparison->node = node;
		comparison->choice = &comparison->choices[node_index];
		poll_node(comparison, node, ballot);
	}
	json_object_foreach(ballot, group, values)
		report_odd_nodes(comparison->c, aspect, values);
	json_decref(ballot);
}

static bool has_hardware(const json_t *node, bool only_roce)
{
	mori_each_fabric_nic(nic, node)
		if (mori_view_of(nic) != MORI_VIEW_SOFTWARE &&
		    !(only_roce && mori_view_of(nic) == MORI_VIEW_INFINIBAND))
			return true;
	return false;
}

/* Ends the comparison: a node that could not be read has not been shown to agree. */
static void sum_up(struct comparison *comparison, const char *what, bool only_roce)
{
	struct mori_case *c = comparison->c;
	size_t compared = json_object_size(comparison->compared);
	bool agree = c->findings->count == c->first;

	mori_each_node(node, c->run) {
		if (!has_hardware(node, only_roce) ||
		    json_object_get(comparison->compared, mori_fact_text(node, NODE_NAME, "?")))
			continue;
		mori_case_at_nic(c, node, NULL);
		mori_unknown(c, "its %s could not be read, and was not compared", what);
	}
	mori_case_at_nic(c, NULL, NULL);
	if (agree && compared > 1) {
		mori_pass(c, "%zu nodes agree in %s%s", compared, what,
			  comparison->in_part ? MORI_BUT_FOR_EXPECTED : "");
		c->findings->items[c->latest].everywhere = true;
	}
	free(comparison->choices);
	json_decref(comparison->compared);
}

/* Returns false with fewer than two nodes. */
static bool compare(struct comparison *comparison, const struct aspect *aspects, size_t count)
{
	const struct mori_run *run = comparison->c->run;

	if (!mori_run_node(run, 1))
		return false;
	comparison->compared = json_object();
	comparison->choices = mori_alloc(mori_run_size(run), sizeof(*comparison->choices));
	mori_each_node(node, run)
		comparison->choices[node_index] =
			mori_class_choose(mori_fact(run->facts, RUN_PROFILE), node);
	for (size_t i = 0; i < count; i++)
		compare_aspect(comparison, &aspects[i]);
	return true;
}

static void versions_agree(struct mori_case *c)
{
	static const struct aspect aspects[] = {
		{ "firmware", MORI_WARN, true, fact_value, NIC_FIRMWARE },
		{ "driver", MORI_WARN, true, fact_value, NIC_DRIVER_VERSION },
		{ "library", MORI_WARN, true, fact_value, NIC_LIBRARY_VERSION },
	};
	struct comparison comparison = { c };

	comparison.in_part = mori_profile_expects(c->run, NIC_FIRMWARE) ||
			     mori_profile_expects(c->run, NIC_DRIVER_VERSION) ||
			     mori_profile_expects(c->run, HOST_KERNEL);
	if (compare(&comparison, aspects, ARRAY_SIZE(aspects)))
		sum_up(&comparison, "firmware and driver", false);
}

static void qos_agrees(struct mori_case *c)
{
	static const struct aspect aspects[] = {
		{ "DSCP", MORI_FAIL, false, class_value, QOS_DSCPS },
		{ "lossless priority", MORI_FAIL, false, class_value },
		{ "trust", MORI_WARN, false, fact_value, QOS_TRUST, NIC_QOS },
		{ "PFC on priority", MORI_WARN, false, fact_value, QOS_PFC, NIC_QOS },
		{ "a RoCE share of", MORI_WARN, true, share_value },
	};
	static const struct aspect sent = { "jobs on DSCP", MORI_FAIL, false, sent_value,
					    .fix = "export the same MORI_RDMA_TC on every node" };
	struct comparison comparison = { c };
	bool classes_agree = true;

	if (!compare(&comparison, aspects, ARRAY_SIZE(aspects)))
		return;
	for (int i = c->first; i < c->findings->count; i++)
		classes_agree &= c->findings->items[i].status != MORI_FAIL;
	if (classes_agree)
		compare_aspect(&comparison, &sent);
	sum_up(&comparison, "QoS", true);
}

static void dcqcn_agrees(struct mori_case *c)
{
	static const struct aspect aspects[] = {
		{ "DCQCN", MORI_FAIL, false, switch_value },
		{ "CNP DSCP", MORI_FAIL, false, value_while_on, DCQCN_CNP_DSCP, NIC_DCQCN },
	};
	struct comparison comparison = { c };

	if (!compare(&comparison, aspects, ARRAY_SIZE(aspects)))
		return;
	for (int i = 0; i < MORI_TUNABLES; i++)
		compare_aspect(&comparison,
			       &(struct aspect){ mori_tunable_names[i], MORI_WARN, true,
						 value_while_on, DCQCN_TUNABLES, NIC_DCQCN });
	sum_up(&comparison, "DCQCN", true);
}

#define ONE_PROFILE "run sudo mori setup with the same profile on every node"

const struct mori_rule mori_vendor_agreement_rules[] = {
	{ "firmware.agreement", MORI_PER_RUN, versions_agree,
	  "a node that missed an update behaves unlike the rest",
	  "install the same firmware, driver and library on every node" },
	{ "qos.agreement", MORI_PER_RUN, qos_agrees,
	  "packets that leave one node lossless arrive on a lossy priority at the other",
	  ONE_PROFILE },
	{ "dcqcn.agreement", MORI_PER_RUN, dcqcn_agrees,
	  "a node that slows down less than the others takes their bandwidth", ONE_PROFILE },
	{ 0 },
};
