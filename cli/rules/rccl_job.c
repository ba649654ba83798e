/* What the ranks of check's RCCL step reported. */
#include "cli/rules/rules.h"

#define TEAM_SHARE 0.75
/* Beyond so many nodes, those that keep up share one line. */
#define MOST_TOLD_APART 3

/* In the job's order. */
static const struct step {
	const char *key, *words;
} steps[] = {
	{ "open", "opening the library" },
	{ "connect", "connecting" },
	{ "all_reduce", "all-reduce" },
	{ "all_to_all", "all-to-all" },
};
#define COLLECTIVES (steps + 2)
#define END (steps + ARRAY_SIZE(steps))

/* The first step that a rank did not finish well, or END. */
static const struct step *stopped_at(const json_t *rank)
{
	const struct step *step = steps;

	while (step < END && mori_json(rank, step->key) &&
	       !mori_json(mori_json(rank, step->key), "error"))
		step++;
	return step;
}

static bool hung(const json_t *rank, const struct step *step)
{
	json_t *result = mori_json(rank, step->key);

	return mori_json_true(result ? result : rank, "hung");
}

static const char *failure_of(const json_t *rank, const struct step *step)
{
	return mori_json_text(mori_json(rank, step->key), "error",
			      mori_json_text(rank, "ended", NULL));
}

/* What a node's ranks share with the rest of their communicator. */
static json_t *team_of(struct mori_case *c, const json_t *node)
{
	MORI_AUTO_FREE char *key = mori_format("team %ld", mori_fact_int(node, RCCL_TEAM, -1));

	return json_object_get(c->memo, key) ?: mori_json_add_object(c->memo, key);
}

static double bus_rate(const json_t *node, const struct step *step)
{
	double least = -1;

	mori_each_fact(rank, node, RCCL_RANKS) {
		double rate = mori_json_real(mori_json(rank, step->key), "bus_rate", -1);

		least = rank_index ? MIN(least, rate) : rate;
	}
	return least;
}

/* Communicators of one shape are compared. */
static char *rate_key(const json_t *node, const struct step *step)
{
	return mori_format("%s %ld %zu", step->key, mori_fact_int(node, RCCL_NODES, 1),
			   json_array_size(mori_fact(node, RCCL_RANKS)));
}

static void survey_teams(struct mori_case *c)
{
	mori_each(node, json_object_size(c->memo) ? NULL : mori_fact(c->run->facts, RUN_NODES)) {
		json_t *team = team_of(c, node);

		mori_each_fact(rank, node, RCCL_RANKS) {
			const struct step *step = stopped_at(rank);

			if (mori_json(rank, "open.busy"))
				json_object_set(team, "busy", mori_json(rank, "open.busy"));
			if (mori_json(rank, "open.absent"))
				mori_json_set_bool(team, "absent", true);
			if (step < END && failure_of(rank, step) && !hung(rank, step))
				mori_json_set_bool(team, "has_culprit", true);
		}
		for (const struct step *step = COLLECTIVES; step < END; step++) {
			MORI_AUTO_FREE char *key = rate_key(node, step);

			mori_json_set_real(
				c->memo, key,
				MAX(mori_json_real(c->memo, key, 0), bus_rate(node, step)));
		}
	}
}

/* A rank that only waited is not named while another has a failure of its own. */
static void judge_ranks(struct mori_case *c, const json_t *team)
{
	json_t *first = json_array_get(mori_fact(c->node, RCCL_RANKS), 0);
	long version = mori_json_int(first, "open.version", 0);
	bool failed = false, finished = first;

	mori_each_fact(rank, c->node, RCCL_RANKS) {
		const struct step *step = stopped_at(rank);
		const char *warning = mori_json_text(rank, "warning", NULL);

		finished &= step == END;
		if (step == END || !failure_of(rank, step) ||
		    (hung(rank, step) && mori_json_true(team, "has_culprit")))
			continue;
		c->device = mori_json_text(rank, "gpu", NULL);
		mori_fail(c, "rank %ld, %s: %s%s%s", mori_json_int(rank, "rank", 0), step->words,
			  failure_of(rank, step), warning ? "; the library last warned: " : "",
			  warning ? warning : "");
		failed = true;
	}
	c->device = NULL;
	if (finished)
		mori_pass(c, "all-reduce and all-to-all are right, with version %ld.%ld.%ld",
			  version / 10000, version / 100 % 100, version % 100);
	else if (!failed)
		mori_unknown(c, "RCCL did not finish: %s",
			     mori_json_true(team, "absent") ? "its partner lacks the library"
							    : "another rank failed");
}

static void collectives_are_right(struct mori_case *c)
{
	json_t *first = json_array_get(mori_fact(c->node, RCCL_RANKS), 0), *team;
	const char *skipped;

	if (!mori_fact_true(c->run->facts, RUN_RCCL) && !mori_fact_stored(c->node, NODE_RCCL))
		return;
	survey_teams(c);
	team = team_of(c, c->node);
	skipped = mori_fact_text(c->node, RCCL_SKIPPED, mori_json_text(team, "busy", NULL));
	if (skipped) {
		mori_unknown(c, "RCCL was not run: %s", skipped);
	} else if (mori_json(first, "open.absent")) {
		mori_unknown(c, "RCCL was not run: %s", mori_json_text(first, "open.absent", "?"));
		mori_fix(c, "install RCCL, or put its folder in LD_LIBRARY_PATH there");
	} else if (mori_known(c, c->node, NODE_RCCL, "whether RCCL works")) {
		judge_ranks(c, team);
	}
}

static void network_is_rdma(struct mori_case *c)
{
	if (mori_fact_int(c->node, RCCL_NODES, 1) < 2)
		return;
	mori_each_fact(rank, c->node, RCCL_RANKS) {
		const char *network = mori_json_text(rank, "network", NULL);

		if (!network && stopped_at(rank) == END)
			mori_unknown(c, "RCCL's log does not tell which network it used");
		else if (network && strcmp(network, "Socket"))
			mori_pass(c, "RCCL uses its network %s", network);
		else if (network && mori_fact_true(c->run->facts, RUN_TCP))
			mori_info(c, "RCCL uses sockets");
		else if (network)
			mori_fail(c, "RCCL fell back to sockets, and sends nothing by RDMA");
	}
}

static void bandwidth_is_alike(struct mori_case *c)
{
	json_t *ranks = mori_fact(c->node, RCCL_RANKS);
	long count = mori_fact_int(c->node, RCCL_NODES, 1) * (long)json_array_size(ranks);

	if (bus_rate(c->node, COLLECTIVES) < 0)
		return;
	if (count < 2) {
		mori_skip(c, "RCCL's bandwidth needs a second GPU, or a peer");
		return;
	}
	survey_teams(c);
	mori_info(c, "bus bandwidth of %ld ranks with %ld MiB each", count,
		  mori_json_int(json_array_get(ranks, 0), "open.bytes", 0) >> 20);
	for (const struct step *step = COLLECTIVES; step < END; step++) {
		MORI_AUTO_FREE char *key = rate_key(c->node, step);
		double rate = bus_rate(c->node, step), best = mori_json_real(c->memo, key, 0);

		if (rate >= 0 && rate < TEAM_SHARE * best &&
		    !mori_fact_true(c->run->facts, RUN_TCP))
			mori_warn(
				c,
				"%s with its partner has a bus bandwidth of %.3g GB/s, and other nodes reach %.3g GB/s",
				step->words, rate, best);
		else if (rate >= TEAM_SHARE * best && mori_run_size(c->run) > MOST_TOLD_APART)
			mori_info(c, "%s keeps up with the best nodes' %.3g GB/s", step->words,
				  best);
		else if (rate >= 0)
			mori_info(c, "%s %.3g GB/s", step->words, rate);
	}
}

const struct mori_rule mori_rccl_job_rules[] = {
	{ "rccl.collectives", MORI_PER_NODE, collectives_are_right,
	  "jobs use RCCL beside mori, and it chooses its own NICs, GIDs and interfaces",
	  "run the job with NCCL_DEBUG=INFO, and give its log to 'mori diagnose --log'",
	  "host.env_*,runtime,fabric,gpu,nic,host.memlock", .required = true },
	{ "rccl.network", MORI_PER_NODE, network_is_rdma,
	  "where RCCL finds no usable NIC it takes TCP without a word, at a fraction of the speed",
	  "unset NCCL_IB_DISABLE and NCCL_NET, check NCCL_IB_HCA, and install libibverbs where the job runs",
	  "host.env_*" },
	{ "rccl.bandwidth", MORI_PER_NODE, bandwidth_is_alike,
	  "a collective runs at the pace of its slowest node",
	  "compare its RCCL version and variables with the other nodes', and its partner's too",
	  "rccl.network,runtime,fabric,gpu,nic,pcie" },
	{ 0 },
};
