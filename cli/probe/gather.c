#include "cli/probe/gather.h"

#include "cli/collect/node.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"

#define AT_ONCE 1024
#define READ_SECONDS 120

struct candidate {
	struct mori_peer *peer;
	json_t *facts;
};

struct candidates {
	const struct mori_gathering *gathering;
	struct candidate *candidates; /* this node, then the destinations */
};

static void log_in(void *context, int index)
{
	const struct candidates *all = context;
	const struct mori_gathering *gathering = all->gathering;

	all->candidates[index + 1].peer =
		gathering->joined
			? gathering->joined[index]
			: mori_peer_open(gathering->destinations[index], &gathering->reach);
}

static void request_facts(void *context, int index)
{
	const struct candidates *all = context;
	const struct mori_gathering *gathering = all->gathering;
	struct candidate *candidate = &all->candidates[index];
	json_t *request = json_pack("{so}", "env", mori_node_job_env());
	struct mori_peer_wait wait = { (gathering->read_seconds ?: READ_SECONDS) +
				       gathering->lldp_seconds };
	MORI_AUTO_JSON json_t *reply = NULL;

	mori_json_set_text(request, "root", gathering->root);
	mori_json_set_bool(request, "live", gathering->live);
	mori_json_set_bool(request, "tcp", gathering->tcp);
	mori_json_set_bool(request, "remote", !candidate->peer->is_local);
	mori_json_set_bool(request, "known", index && candidate->peer->is_local);
	mori_json_set_real(request, "lldp_seconds", gathering->lldp_seconds);
	mori_json_set_text(request, "devices", gathering->tcp ? NULL : gathering->devices);
	mori_peer_request(candidate->peer, "facts", request);
	reply = mori_peer_await(candidate->peer, &wait);
	if (json_object_get(mori_json(reply, "node"), "nics"))
		candidate->facts = json_incref(mori_json(reply, "node"));
	else if (mori_json_true(reply, "lacks_root"))
		mori_peer_lose(candidate->peer, "give --root a folder that every node has",
			       "it has no such folder as --root names");
	else if (!candidate->peer->is_local)
		mori_peer_lose(candidate->peer, "install the same version of mori on both nodes",
			       "it sent no facts");
}

static void request_destination_facts(void *context, int index)
{
	request_facts(context, index + 1);
}

static bool has_fabric(json_t *facts)
{
	mori_each_fact(nic, facts, NODE_NICS)
		if (mori_fact_true(nic, NIC_FABRIC))
			return true;
	return false;
}

static bool is_named_here(const struct candidates *all)
{
	for (int i = 1; i <= all->gathering->destination_count; i++)
		if (all->candidates[i].peer->is_local ||
		    mori_nodes_are_one(all->candidates[0].facts, all->candidates[i].facts))
			return true;
	return false;
}

/* Whether the destinations are a list of nodes, and not one peer for this node's probes. */
static bool is_list(const struct mori_gathering *gathering)
{
	return gathering->only_listed || gathering->destination_count > 1 || gathering->reads_only;
}

/* A login node, which lacks the NICs or the GPUs of the nodes that it checks, is not judged. */
static bool is_judged(const struct candidates *all)
{
	const struct mori_gathering *gathering = all->gathering;
	json_t *own = all->candidates[0].facts;

	if (gathering->joined || is_named_here(all) || !is_list(gathering))
		return true;
	if (gathering->only_listed || (!gathering->tcp && !has_fabric(own)))
		return false;
	for (int i = 1; i <= gathering->destination_count; i++)
		if (json_array_size(mori_json(all->candidates[i].facts, "gpus")))
			return json_array_size(mori_fact(own, NODE_GPUS));
	return true;
}

static json_t *find_same_node(const struct mori_run *run, const struct candidate *candidate)
{
	if (candidate->peer->is_local)
		return mori_run_node(run, 0);
	mori_each_node(node, run)
		if (mori_nodes_are_one(node, candidate->facts))
			return node;
	return NULL;
}

/* Returns the node's index, or -1 if the candidate is left out of the run. */
static int admit(const struct candidates *all, struct mori_run *run, int index)
{
	const struct mori_gathering *gathering = all->gathering;
	struct candidate *candidate = &all->candidates[index];
	json_t *same = gathering->joined ? NULL : find_same_node(run, candidate);

	if (candidate->peer->error) {
		mori_run_add_problem(run, candidate->peer->name, candidate->peer->error,
				     candidate->peer->fix);
		return -1;
	}
	if (!index && !is_judged(all))
		return -1;
	/* In a list, a second name for a node is dropped. A lone peer may be this node. */
	if (same && is_list(gathering)) {
		if (!mori_fact(same, NODE_REACHED_AS) && !candidate->peer->is_local)
			mori_fact_set_text(same, NODE_REACHED_AS, candidate->peer->name);
		return -1;
	}
	if (!candidate->facts)
		return same ? 0 : -1;
	if (index)
		mori_fact_set_text(candidate->facts, NODE_REACHED_AS, candidate->peer->name);
	return mori_run_add_node(run, json_incref(candidate->facts), candidate->peer->name);
}

int mori_gather_facts(const struct mori_gathering *gathering, struct mori_survey *survey)
{
	int total = gathering->destination_count + 1, count = 0;
	struct candidates all = { gathering, mori_alloc(total, sizeof(struct candidate)) };
	MORI_AUTO_FREE int *nodes = mori_alloc(total, sizeof(*nodes));
	bool together = gathering->reads_only && gathering->lldp_seconds > 0;

	/*
	 * This node goes first: a peer on the same machine would look like a user of its NICs. That
	 * matters only to probes, and is not worth a second wait for LLDP without them.
	 */
	mori_progress("Reading this node");
	all.candidates[0].peer = mori_peer_open(NULL, &gathering->reach);
	if (!together)
		request_facts(&all, 0);
	if (total == 2 && !gathering->joined)
		mori_progress("Reaching %s", gathering->destinations[0]);
	else if (total > 2)
		mori_progress("Reaching %d nodes", total - 1);
	mori_parallel(total - 1, MORI_LOGINS_AT_ONCE, log_in, &all);
	if (together)
		mori_parallel(total, AT_ONCE, request_facts, &all);
	else
		mori_parallel(total - 1, AT_ONCE, request_destination_facts, &all);
	survey->members = mori_alloc(total, sizeof(*survey->members));
	for (int i = 0; i < total; i++)
		nodes[i] = admit(&all, survey->run, i);
	for (int i = 0; i < total; i++) {
		if (nodes[i] >= 0)
			survey->members[count++] =
				(struct mori_member){ all.candidates[i].peer, nodes[i] };
		else
			mori_peer_close(all.candidates[i].peer);
		json_decref(all.candidates[i].facts);
	}
	free(all.candidates);
	return count;
}

static void close_member(void *members, int index)
{
	struct mori_member *member = (struct mori_member *)members + index;

	mori_peer_close(member->peer);
	free(member->address);
	free(member->unable);
}

void mori_gather_end(struct mori_survey *survey, int count)
{
	for (int i = 0; i < count; i++) {
		const struct mori_member *member = &survey->members[i];
		const char *name =
			mori_fact_text(mori_run_node(survey->run, member->node), NODE_NAME, "?");
		MORI_AUTO_FREE char *unable =
			member->unable ? mori_format("perftest could not run: %s", member->unable)
				       : NULL;

		if (member->peer->error)
			mori_run_add_problem(survey->run, name, member->peer->error,
					     member->peer->fix);
		else if (unable)
			mori_run_add_problem(
				survey->run, name, unable,
				"install perftest on both nodes and let them reach each other's TCP ports, or drop --engine perftest");
	}
	mori_parallel(count, AT_ONCE, close_member, survey->members);
	free(survey->members);
	mori_progress_end();
}
