/* Running a job of ranks on a team of nodes, and recording what each rank reports. */
#include <errno.h>

#include "cli/probe/teams.h"
#include "cli/util/lines.h"
#include "runtime/base/clock.h"

#define MAX_NODE_RANKS 16
#define CPU_RANKS 2
#define RANK_SECONDS 100
#define JOB_SECONDS 120
#define KEEPALIVE_TIMEOUT 20
#define MAX_LOG_BYTES (256 << 10)

/* Returns why the nodes can run no job together, or NULL. */
static const char *check_plans(const struct mori_workers *workers, bool needs_gpus, int *per_node)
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
		else if (needs_gpus && !gpus)
			problem = "there is no GPU";
	}
	for (int i = 0; i < workers->count; i++)
		problem = mori_json_text(workers->nodes[i].plan, "error", problem);
	return problem;
}

char *mori_describe_exit(const json_t *event, const struct mori_text *log)
{
	long signal = mori_json_int(event, "signal", 0), status = mori_json_int(event, "status", 0);
	MORI_AUTO_FREE char *lines = mori_last_lines(mori_text_get(log));

	return status ? mori_format("it ended with %s %ld%s%s", signal ? "signal" : "status",
				    signal ? signal : status, *lines ? ": " : "", lines)
		      : NULL;
}

static void record_exit(json_t *rank, const json_t *event, const struct mori_text *log)
{
	MORI_AUTO_FREE char *ended = mori_describe_exit(event, log);

	if (mori_json_true(event, "timed_out")) {
		mori_json_set_text(rank, "ended", "it hung, and was killed");
		mori_json_set_bool(rank, "hung", true);
	} else if (ended) {
		mori_json_set_text(rank, "ended", ended);
	}
}

/* Adds each rank's steps and its exit to @ranks, which has an array for each node. */
static void record_events(const struct mori_rank_job *job, struct mori_workers *workers,
			  json_t *const *ranks)
{
	struct mori_text logs[MORI_MAX_TEAM][MAX_NODE_RANKS] = { 0 };
	int64_t deadline = mori_deadline_in(JOB_SECONDS);
	json_t *event;
	int node;

	while (!mori_deadline_passed(deadline) &&
	       (event = mori_workers_next(workers, deadline, &node))) {
		long index = mori_json_int(event, "worker", -1);
		json_t *rank = json_array_get(ranks[node], index);
		const char *line = mori_json_text(event, "text", "");

		if (rank && mori_json_is(event, "event", "step"))
			json_object_set(rank, mori_json_text(event, "result.step", "?"),
					mori_json(event, "result"));
		else if (rank && mori_json_is(event, "event", "exit"))
			record_exit(rank, event, &logs[node][index]);
		else if (rank && (!job->keep_line || job->keep_line(rank, line)) &&
			 logs[node][index].length < MAX_LOG_BYTES)
			mori_text_add(&logs[node][index], "%s\n", line);
		if (job->after_event)
			job->after_event(workers, ranks);
		json_decref(event);
	}
	for (node = 0; node < workers->count; node++) {
		if (workers->nodes[node].running)
			mori_peer_lose_to(workers->nodes[node].peer, -ETIMEDOUT, "during the run");
		for (int i = 0; i < MAX_NODE_RANKS; i++)
			mori_text_free(&logs[node][i]);
	}
}

static void run_ranks(const struct mori_team *team, const struct mori_rank_job *job,
		      struct mori_workers *workers, int per_node)
{
	MORI_AUTO_JSON json_t *request = json_pack("{sbsisb}", "tcp", team->survey->run->mesh.tcp,
						   "timeout", RANK_SECONDS, "forward_logs", true);
	json_t *ranks[MORI_MAX_TEAM];

	if (job->grace)
		mori_json_set_real(request, "grace", job->grace);
	for (int node = 0; node < workers->count; node++) {
		const json_t *plan = workers->nodes[node].plan;
		json_t *fact = mori_fact_set(mori_team_node(team, node), job->fact, json_object());

		ranks[node] = mori_json_add_array(fact, "ranks");
		mori_json_set_int(fact, "nodes", workers->count);
		mori_json_set_int(fact, "team", team->agents[0]);
		mori_json_set_text(fact, "device", mori_json_text(plan, "device", "?"));
		for (int i = 0; i < per_node; i++) {
			json_t *rank = mori_json_append_object(ranks[node]);
			json_t *gpu = json_array_get(mori_json(plan, "gpus"), i);

			mori_json_set_int(rank, "rank", node * per_node + i);
			if (json_is_string(gpu))
				json_object_set(rank, "gpu", gpu);
		}
	}
	mori_workers_start(workers, job->workload, per_node, request);
	record_events(job, workers, ranks);
}

static bool is_any_lost(const struct mori_workers *workers)
{
	for (int i = 0; i < workers->count; i++)
		if (workers->nodes[i].peer->error)
			return true;
	return false;
}

void mori_team_run_ranks(const struct mori_team *team, const struct mori_rank_job *job)
{
	struct mori_worker_node nodes[MORI_MAX_TEAM];
	struct mori_workers workers = { nodes, team->count, KEEPALIVE_TIMEOUT };
	const char *problem;
	int per_node;

	for (int i = 0; i < team->count; i++)
		nodes[i] =
			(struct mori_worker_node){ mori_team_peer(team, i),
						   team->survey->members[team->agents[i]].address,
						   job->make_environment(team, i) };
	mori_team_close_ports(team);
	mori_workers_plan(&workers, MORI_DEVICE_AUTO, true);
	problem = check_plans(&workers, job->needs_gpus, &per_node);
	if (!problem && !is_any_lost(&workers))
		run_ranks(team, job, &workers, per_node);
	if (is_any_lost(&workers))
		problem = "a node was lost";
	for (int i = 0; i < team->count; i++) {
		if (problem)
			mori_fact_set_unread(mori_team_node(team, i), job->fact, "%s", problem);
		json_decref(nodes[i].env);
	}
	mori_workers_free(&workers);
}
