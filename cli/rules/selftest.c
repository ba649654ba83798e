/* The runtime step: what the ranks of the small job reported. */
#include "cli/rules/rules.h"

#define TEAM_NAME_SIZE 24

/* In the job's order. */
static const struct step {
	const char *key, *success;
	const char *if_alone; /* why a job of one rank proves nothing; or NULL */
} steps[] = {
	{ "start", "a small job starts" },
	{ "ordering", "no flag arrives before its data",
	  "memory ordering needs a second GPU, or a peer" },
	{ "dispatch", "dispatch and combine are right" },
	{ "transfer", "the IO engine writes and reads back the same bytes" },
	{ "ibgda", "kernels drive their NICs, and no flag arrives before its data" },
};

static json_t *ranks_of(const struct mori_case *c)
{
	return mori_fact(c->node, EXERCISE_RANKS);
}

static bool used_ibgda(const struct mori_case *c)
{
	return mori_json_true(json_array_get(ranks_of(c), 0), "start.ibgda");
}

static const char *describe_reach(const struct mori_case *c, const struct step *step)
{
	if (mori_same(step->key, "ibgda"))
		return "in loopback";
	if (mori_fact_int(c->node, EXERCISE_NODES, 1) == 1)
		return "within the node";
	return used_ibgda(c) && !mori_same(step->key, "transfer")
		       ? "on each node, across the fabric with IBGDA"
		       : "on each node, across the fabric";
}

static void name_team(const json_t *node, char name[TEAM_NAME_SIZE])
{
	snprintf(name, TEAM_NAME_SIZE, "%ld", mori_fact_int(node, EXERCISE_TEAM, -1));
}

/* A rank that finds its GPU taken does not join, and the others of its job then miss it. */
static const char *find_busy(const struct mori_case *c)
{
	json_t *teams = json_object_get(c->memo, "busy");
	char team[TEAM_NAME_SIZE];

	if (!teams) {
		teams = mori_json_add_object(c->memo, "busy");
		mori_each_node(node, c->run) {
			name_team(node, team);
			mori_each_fact(rank, node, EXERCISE_RANKS)
				if (mori_json_text(rank, "start.busy", NULL))
					json_object_set(teams, team, mori_json(rank, "start.busy"));
		}
	}
	name_team(c->node, team);
	return json_string_value(json_object_get(teams, team));
}

/* A rank that died is at fault in the first step that it did not report. */
static const char *failure_in(const json_t *rank, const struct step *step)
{
	json_t *result = mori_json(rank, step->key);
	json_t *before = step > steps ? mori_json(rank, step[-1].key) : NULL;

	if (result)
		return mori_json_text(result, "error", NULL);
	if (step > steps && (!before || (mori_json_text(before, "error", NULL) &&
					 !mori_json_true(before, "wrong"))))
		return NULL;
	return mori_json_text(rank, "ended", "it said nothing");
}

static void judge_step(struct mori_case *c)
{
	const struct step *step = c->rule->data;
	long nodes = mori_fact_int(c->node, EXERCISE_NODES, 1);
	size_t passed = 0, failed = 0;

	if (!ranks_of(c) ||
	    (find_busy(c) && !mori_json(json_array_get(ranks_of(c), 0), "ordering")))
		return;
	mori_each(rank, ranks_of(c)) {
		const char *failure = failure_in(rank, step);
		const char *fallback = mori_json_text(mori_json(rank, step->key), "fallback", NULL);

		c->device = mori_json_text(rank, "gpu", NULL);
		if (failure)
			mori_fail(c, "rank %ld: %s", mori_json_int(rank, "rank", 0), failure);
		else if (fallback)
			mori_warn(c, "rank %ld: %s", mori_json_int(rank, "rank", 0), fallback);
		failed += failure || fallback;
		passed += !failure && !fallback && mori_json(rank, step->key);
	}
	c->device = NULL;
	if (step->if_alone && passed && json_array_size(ranks_of(c)) == 1 && nodes == 1)
		mori_skip(c, "%s", step->if_alone);
	else if (passed && passed == json_array_size(ranks_of(c)))
		mori_pass(c, "%s, with %zu %s rank%s %s", step->success, passed,
			  mori_fact_is(c->node, EXERCISE_DEVICE, "cpu") ? "CPU" : "GPU",
			  passed == 1 ? "" : "s", describe_reach(c, step));
	else if (!failed)
		mori_skip(c, "an earlier part of the small job failed");
}

static void job_starts(struct mori_case *c)
{
	const char *skipped = mori_fact_text(c->node, EXERCISE_SKIPPED, NULL);

	if (!mori_fact_stored(c->node, NODE_EXERCISE))
		mori_skip(c, "%s",
			  mori_fact_text(c->run->facts, RUN_UNPROBED, "no small job was run"));
	else if (skipped)
		mori_skip(c, "no small job was run: %s", skipped);
	else if (find_busy(c) && !mori_json(json_array_get(ranks_of(c), 0), "ordering"))
		mori_skip(c, "no small job was run: %s", find_busy(c));
	else if (mori_known(c, c->node, NODE_EXERCISE, "whether a job starts") &&
		 mori_known(c, c->node, EXERCISE_RANKS, "whether a job starts"))
		judge_step(c);
}

static void ibgda_works(struct mori_case *c)
{
	if (used_ibgda(c))
		judge_step(c);
}

#define CAUSES "fabric,gpu,pcie,nic,host.memlock"

const struct mori_rule mori_exercise_rules[] = {
	{ "runtime.start", MORI_PER_NODE, job_starts,
	  "ranks that cannot meet, or cannot map or register each other's memory, never serve a request",
	  "run 'mori diagnose' there, and let the nodes reach each other's TCP ports", CAUSES,
	  .data = &steps[0] },
	{ "runtime.ordering", MORI_PER_NODE, judge_step,
	  "a flag that overtakes its data gives wrong tokens without an error",
	  "take the node out of service; check relaxed ordering, ACS and the IOMMU with 'sudo mori diagnose'",
	  CAUSES, .data = &steps[1] },
	{ "runtime.dispatch", MORI_PER_NODE, judge_step,
	  "a fabric can pass every bandwidth test and still hang a job or corrupt its tokens",
	  "repeat it at full size with 'mori bench-ep', and find the rank with 'mori trace'",
	  "runtime.ordering," CAUSES, .data = &steps[2] },
	{ "runtime.transfer", MORI_PER_NODE, judge_step,
	  "the KV cache moves by the IO engine, which also reads and needs a TCP port of its own",
	  "repeat it with 'mori bench-io PEER', and let the nodes reach each other's TCP ports",
	  CAUSES, .data = &steps[3] },
	{ "runtime.ibgda", MORI_PER_NODE, ibgda_works,
	  "with IBGDA a job needs each GPU to reach its NIC's queues and doorbell",
	  "unset MORI_SHMEM_TRANSPORT, so that jobs use the proxy", CAUSES, .data = &steps[4] },
	{ 0 },
};
