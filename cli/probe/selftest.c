/* The runtime step: a small job on each pair of nodes, with the exports that the report prints. */
#include <errno.h>

#include "cli/analysis/blame.h"
#include "cli/analysis/class.h"
#include "cli/analysis/shape.h"
#include "cli/probe/survey.h"
#include "cli/remote/workers.h"
#include "cli/util/lines.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"

/* An odd node out joins the last pair. */
#define MAX_TEAM 3
#define MAX_NODE_RANKS 16
#define CPU_RANKS 2
#define RANK_SECONDS 100
#define JOB_SECONDS 120
#define KEEPALIVE_TIMEOUT 20
#define MAX_LOG_BYTES (256 << 10)

struct teams {
	struct mori_survey *survey;
	json_t *exports;
	int *agents, count;
};

static json_t *node_of(const struct mori_survey *survey, int agent)
{
	return mori_run_node(survey->run, survey->members[agent].node);
}

static json_t *make_environment(const struct teams *teams, int agent)
{
	const struct mori_mesh *mesh = &teams->survey->run->mesh;
	json_t *env = json_deep_copy(teams->exports);
	MORI_AUTO_TEXT struct mori_text devices = { 0 };

	json_object_update_missing(env, mori_json(node_of(teams->survey, agent), "env"));
	for (int i = 0; i < mesh->agents[agent].port_count && !mesh->tcp; i++)
		mori_text_item(&devices, ",", "%s",
			       mesh->ports[mesh->agents[agent].first_port + i].name);
	mori_json_set_text(env, "MORI_RDMA_DEVICES", devices.data);
	mori_json_set_text(env, "MORI_SHMEM_TRANSPORT", mesh->tcp ? "tcp" : "rdma");
	return env;
}

/* Returns why the nodes can run no job together, or NULL. */
static const char *check_plans(const struct mori_workers *workers, int *per_node)
{
	const char *problem = NULL;

	*per_node = MAX_NODE_RANKS;
	for (int i = 0; i < workers->count; i++) {
		const json_t *plan = workers->nodes[i].plan;
		size_t gpus = json_array_size(mori_json(plan, "gpus"));

		*per_node = MIN((size_t)*per_node, gpus ? gpus : CPU_RANKS);
		if (mori_json_int(plan, "kind", 0) !=
		    mori_json_int(workers->nodes[0].plan, "kind", 0))
			problem = "its partner has another kind of GPU, or none";
	}
	for (int i = 0; i < workers->count; i++)
		problem = mori_json_text(workers->nodes[i].plan, "error", problem);
	return problem;
}

static void record_exit(json_t *rank, const json_t *event, const struct mori_text *log)
{
	long signal = mori_json_int(event, "signal", 0), status = mori_json_int(event, "status", 0);
	MORI_AUTO_FREE char *lines = mori_last_lines(mori_text_get(log));

	if (mori_json_true(event, "timed_out"))
		mori_json_set_format(rank, "ended", "it hung for %d s", RANK_SECONDS);
	else if (status)
		mori_json_set_format(rank, "ended", "it ended with %s %ld%s%s",
				     signal ? "signal" : "status", signal ? signal : status,
				     *lines ? ": " : "", lines);
}

/* Adds each rank's steps and its exit to @ranks, which has an array for each node. */
static void record_events(struct mori_workers *workers, json_t *const *ranks)
{
	struct mori_text logs[MAX_TEAM][MAX_NODE_RANKS] = { 0 };
	int64_t deadline = mori_deadline_in(JOB_SECONDS);
	json_t *event;
	int node;

	while (!mori_deadline_passed(deadline) &&
	       (event = mori_workers_next(workers, deadline, &node))) {
		long index = mori_json_int(event, "worker", -1);
		json_t *rank = json_array_get(ranks[node], index);

		if (rank && mori_json_is(event, "event", "step"))
			json_object_set(rank, mori_json_text(event, "result.step", "?"),
					mori_json(event, "result"));
		else if (rank && mori_json_is(event, "event", "exit"))
			record_exit(rank, event, &logs[node][index]);
		else if (rank && logs[node][index].length < MAX_LOG_BYTES)
			mori_text_add(&logs[node][index], "%s\n",
				      mori_json_text(event, "text", ""));
		json_decref(event);
	}
	for (node = 0; node < workers->count; node++) {
		if (workers->nodes[node].running)
			mori_peer_lose_to(workers->nodes[node].peer, -ETIMEDOUT, "during the run");
		for (int i = 0; i < MAX_NODE_RANKS; i++)
			mori_text_free(&logs[node][i]);
	}
}

static void run_ranks(const struct mori_survey *survey, const int *agents,
		      struct mori_workers *workers, int per_node)
{
	MORI_AUTO_JSON json_t *request = json_pack("{sbsisb}", "tcp", survey->run->mesh.tcp,
						   "timeout", RANK_SECONDS, "forward_logs", true);
	json_t *ranks[MAX_TEAM];

	for (int node = 0; node < workers->count; node++) {
		const json_t *plan = workers->nodes[node].plan;
		json_t *fact = mori_json_add_object(node_of(survey, agents[node]), "exercise");

		ranks[node] = mori_json_add_array(fact, "ranks");
		mori_json_set_int(fact, "nodes", workers->count);
		mori_json_set_int(fact, "team", agents[0]);
		mori_json_set_text(fact, "device", mori_json_text(plan, "device", "?"));
		for (int i = 0; i < per_node; i++) {
			json_t *rank = mori_json_append_object(ranks[node]);
			json_t *gpu = json_array_get(mori_json(plan, "gpus"), i);

			mori_json_set_int(rank, "rank", node * per_node + i);
			if (json_is_string(gpu))
				json_object_set(rank, "gpu", gpu);
		}
	}
	mori_workers_start(workers, MORI_WORKLOAD_SELFTEST, per_node, request);
	record_events(workers, ranks);
}

static bool is_any_lost(const struct mori_workers *workers)
{
	for (int i = 0; i < workers->count; i++)
		if (workers->nodes[i].peer->error)
			return true;
	return false;
}

static void run_team(void *context, int index)
{
	const struct teams *teams = context;
	const int *agents = teams->agents + (size_t)2 * index;
	int left = teams->count - 2 * index, per_node;
	struct mori_worker_node nodes[MAX_TEAM];
	struct mori_workers workers = { nodes, left <= MAX_TEAM ? left : 2, KEEPALIVE_TIMEOUT };
	const char *problem;

	for (int i = 0; i < workers.count; i++) {
		const struct mori_member *member = &teams->survey->members[agents[i]];

		nodes[i] = (struct mori_worker_node){ member->peer, member->address,
						      make_environment(teams, agents[i]) };
		json_decref(mori_peer_call(member->peer, "close", NULL));
	}
	mori_workers_plan(&workers, MORI_DEVICE_AUTO, true);
	problem = check_plans(&workers, &per_node);
	if (!problem && !is_any_lost(&workers))
		run_ranks(teams->survey, agents, &workers, per_node);
	if (is_any_lost(&workers))
		problem = "a node was lost";
	for (int i = 0; i < workers.count; i++) {
		if (problem)
			mori_json_set_unread(node_of(teams->survey, agents[i]), "exercise", "%s",
					     problem);
		json_decref(nodes[i].env);
	}
	mori_workers_free(&workers);
}

/* A job on a fabric that is known to be broken would only wait for its deadline. */
static char *reason_to_skip(const struct mori_survey *survey, int agent,
			    const struct mori_blame *paths)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	const struct mori_mesh_agent *own = &mesh->agents[agent];
	bool healthy = own->port_count;

	if (own->untimed || own->gpus_busy)
		return mori_format("%s; --force runs it anyway",
				   own->untimed ? own->untimed : own->gpus_busy);
	for (int port = own->first_port; port < own->first_port + own->port_count; port++)
		healthy &= !mesh->ports[port].error && !mori_json(mesh->ports[port].gpu, "error") &&
			   (mesh->agent_count == 1 || paths->tallies[port].good);
	for (int i = 0; i < paths->fault_count; i++)
		healthy &= mesh->ports[paths->faults[i].port].agent != agent;
	return healthy ? NULL : mori_format("its NICs and their paths must work first");
}

void mori_survey_selftest(struct mori_survey *survey)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	struct mori_blame paths = mori_blame(survey->run, (struct mori_inquiry){ MORI_ASK_PATH });
	struct teams teams = { survey, json_object(), mori_alloc(mesh->agent_count, sizeof(int)) };

	mori_progress("Running a small job");
	mori_class_exports(survey->run, teams.exports);
	mori_fabric_exports(survey->run, teams.exports);
	for (int agent = 0; agent < mesh->agent_count; agent++) {
		MORI_AUTO_FREE char *skipped = reason_to_skip(survey, agent, &paths);

		/* With localhost, the second agent is the first one's node. */
		if (survey->members[agent].peer->error || (agent && !mesh->agents[agent].node))
			continue;
		if (skipped)
			mori_json_set_text(mori_json_add_object(node_of(survey, agent), "exercise"),
					   "skipped", skipped);
		else
			teams.agents[teams.count++] = agent;
	}
	if (teams.count)
		mori_parallel(MAX(teams.count / 2, 1), teams.count, run_team, &teams);
	mori_blame_free(&paths);
	json_decref(teams.exports);
	free(teams.agents);
}
