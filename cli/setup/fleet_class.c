/* One class for all the nodes of a fleet run. Left alone, each might keep or guess another. */
#include "cli/model/profile.h"
#include "cli/setup/fleet.h"

json_t *mori_fleet_describe_class(const struct mori_setup *setup)
{
	const struct mori_vendor_ops *vendor = setup->reading.nics[0].vendor;
	struct mori_desired desired = mori_setup_desired(setup, vendor);
	json_t *class = json_pack("{sss{}}", "vendor", vendor->name, "values");
	struct mori_roce_class recorded;
	const char *source = "defaults";

	if (desired.source != MORI_DESIRED_DEFAULTS)
		source = desired.source == MORI_DESIRED_PROFILE ? "profile" : "site";
	else if (mori_roce_class_recorded(setup->node, &recorded) ||
		 mori_forced_dscp(setup->node) != MORI_UNSET)
		source = "record";
	mori_json_set_text(class, "source", source);
	mori_json_set_bool(class, "guess",
			   desired.source == MORI_DESIRED_SITE && desired.choice.guess);
	mori_profile_state(class, vendor->name, &desired.policy);
	return class;
}

/* This also checks the ranges, before one node's numbers are given to the others. */
static struct mori_policy policy_of(const json_t *class)
{
	struct mori_policy policy;

	mori_profile_policy(class, mori_json_text(class, "vendor", ""), &policy);
	return policy;
}

enum weight {
	UNTRUSTED,
	DEFAULTS,
	CHOSEN, /* by the site, or by an earlier setup */
	STATED
};

static enum weight weigh_class(const json_t *class)
{
	if (mori_json_is(class, "source", "profile"))
		return STATED;
	return !class ? UNTRUSTED : mori_json_is(class, "source", "defaults") ? DEFAULTS : CHOSEN;
}

/* A half-applied class must not pass for the site's own. */
static enum weight weigh(const struct mori_fleet_node *node)
{
	enum weight weight = weigh_class(node->class);

	return weight < STATED && mori_json_true(node->out, "unfinished_run") ? UNTRUSTED : weight;
}

/* These return new text. */
static char *name_roce(long dscp, long priority)
{
	return mori_format("DSCP %ld on priority %ld", dscp, priority);
}

static char *name_roce_of(const json_t *class)
{
	struct mori_policy policy = policy_of(class);

	return name_roce(policy.roce_dscp, policy.roce_priority);
}

static char *name_with_cnps(const json_t *class)
{
	struct mori_policy policy = policy_of(class);

	return mori_format("%d %d %d %d", policy.roce_dscp, policy.roce_priority, policy.cnp_dscp,
			   policy.cnp_priority);
}

static void refuse_classes(const struct mori_fleet *fleet, json_t *groups, const char *fix)
{
	const char *class;
	json_t *names;

	mori_setup_fail(fleet->setup,
			"the nodes have different classes, and a job has only one; %s", fix);
	json_object_foreach(groups, class, names) {
		MORI_AUTO_TEXT struct mori_text list = { 0 };

		mori_hosts_compress(names, &list);
		mori_setup_fail(fleet->setup, "  %s: %s", class, list.data);
	}
}

/* The RoCE class that over half of the nodes of @weight have, as a key of @groups; or NULL. */
static const char *find_majority(const struct mori_fleet *fleet, enum weight weight, json_t *groups)
{
	size_t voters = 0;
	const char *class;
	json_t *names;

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		MORI_AUTO_FREE char *roce = name_roce_of(node->class);

		if (weigh(node) != weight)
			continue;
		mori_group_add(groups, roce, node->name);
		voters++;
	}
	json_object_foreach(groups, class, names)
		if (2 * json_array_size(names) > voters)
			return class;
	return NULL;
}

/* A record has only the RoCE class, so a node whose NICs have the class says more. */
static const json_t *find_example(const struct mori_fleet *fleet, enum weight weight,
				  const char *majority)
{
	MORI_AUTO_JSON json_t *alike = json_object();
	const json_t *best = NULL;
	size_t most = 0;

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		MORI_AUTO_FREE char *roce = name_roce_of(node->class),
				    *whole = name_with_cnps(node->class);
		size_t score = 1;

		if (weigh(node) != weight || !mori_same(roce, majority))
			continue;
		if (!mori_json_is(node->class, "source", "record")) {
			mori_group_add(alike, whole, node->name);
			score += json_array_size(json_object_get(alike, whole));
		}
		if (score > most) {
			most = score;
			best = node->class;
		}
	}
	return best;
}

static bool needs_example(const struct mori_fleet_node *node, const json_t *example)
{
	MORI_AUTO_FREE char *own = name_with_cnps(node->class), *wanted = name_with_cnps(example);
	bool has_tuning = mori_list_has("site,profile", mori_json_text(example, "source", ""));

	if (!node->class || weigh(node) == STATED)
		return false;
	return weigh(node) == UNTRUSTED || !mori_same(own, wanted) ||
	       (has_tuning && !mori_json_is(node->class, "source", "site"));
}

/* @from is the nodes that have the class, and is taken. */
static void spread(struct mori_fleet *fleet, const json_t *example, json_t *from)
{
	struct mori_policy policy = policy_of(example);
	MORI_AUTO_JSON json_t *profile = json_deep_copy(fleet->setup->profile);

	mori_profile_state(profile, "", &policy);
	mori_profile_state(profile, mori_json_text(example, "vendor", ""), &policy);
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		if (needs_example(node, example))
			node->profile = json_incref(profile);
	json_object_set_new(
		fleet->setup->out, "class",
		json_pack("{sssisisisisbso}", "source", mori_json_text(example, "source", "?"),
			  "roce_dscp", policy.roce_dscp, "roce_priority", policy.roce_priority,
			  "cnp_dscp", policy.cnp_dscp, "cnp_priority", policy.cnp_priority, "guess",
			  mori_json_true(example, "guess"), "from", from));
}

static bool spread_own(struct mori_fleet *fleet, struct mori_setup *own)
{
	MORI_AUTO_JSON json_t *class = NULL;

	mori_setup_read(own);
	class = mori_fleet_describe_class(own);
	if (weigh_class(class) == CHOSEN)
		spread(fleet, class, json_pack("[s]", "localhost"));
	return weigh_class(class) == CHOSEN;
}

bool mori_fleet_choose_class(struct mori_fleet *fleet, struct mori_setup *own)
{
	MORI_AUTO_JSON json_t *groups = json_object();
	enum weight weight = UNTRUSTED;
	const char *majority;
	bool needed = false;

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		weight = MAX(weight, weigh(node));
		needed |= node->class != NULL;
	}
	if (!needed || (weight < CHOSEN && own && spread_own(fleet, own)))
		return true;
	if (weight == UNTRUSTED) {
		mori_setup_fail(
			fleet->setup,
			"every node has an unfinished run, so none shows the site's class; undo that run, or " MORI_SETTLE_GUESS);
		return false;
	}
	majority = find_majority(fleet, weight, groups);
	if (!majority) {
		refuse_classes(fleet, groups,
			       weight == STATED ? "use the keys without IONIC_"
						: MORI_SETTLE_GUESS);
		return false;
	}
	spread(fleet, find_example(fleet, weight, majority),
	       weight == CHOSEN ? json_incref(json_object_get(groups, majority)) : json_array());
	return true;
}

bool mori_fleet_has_one_class(const struct mori_fleet *fleet)
{
	MORI_AUTO_JSON json_t *groups = json_object();

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		MORI_AUTO_FREE char *roce =
			name_roce(mori_json_int(node->out, "class.roce_dscp", -1),
				  mori_json_int(node->out, "class.roce_priority", -1));

		if (mori_json(node->out, "class") && mori_fleet_node_is(node, "planned"))
			mori_group_add(groups, roce, node->name);
	}
	if (json_object_size(groups) > 1)
		refuse_classes(fleet, groups, "use the keys without IONIC_");
	return json_object_size(groups) <= 1;
}
