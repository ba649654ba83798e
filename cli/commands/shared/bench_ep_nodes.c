#include "cli/commands/shared/bench_ep_nodes.h"

#include "cli/collect/node.h"
#include "cli/remote/workers.h"
#include "cli/report/bench_ep.h"
#include "cli/util/command.h"
#include "cli/util/parallel.h"
#include "kernels/comm/link.h"
#include "runtime/base/clock.h"

#define LOGIN_SECONDS 60
#define CPU_RANKS 2
#define MIN_KEEPALIVE_TIMEOUT 10.0
#define SPARE_SECONDS 10

struct cluster {
	const struct mori_ep_job *job;
	struct mori_worker_node nodes[MORI_MAX_RANKS + 1];
	struct mori_workers workers;
	json_t *env;
};

/* This node goes first, unless a file gives the nodes. */
static void open_node(void *context, int index)
{
	struct cluster *cluster = context;
	const struct mori_targets *targets = cluster->job->targets;
	struct mori_reach reach = targets->reach;
	int host = targets->from_file ? index : index - 1;
	struct mori_peer *peer;

	reach.deadline = mori_deadline_in(LOGIN_SECONDS);
	peer = mori_peer_open(host < 0 ? NULL : targets->hosts.names[host], &reach);
	/* A run may take any time. Keepalives and the ranks' own timeouts bound each wait. */
	peer->deadline = MORI_NO_DEADLINE;
	cluster->nodes[index] =
		(struct mori_worker_node){ peer, .env = peer->is_local ? NULL : cluster->env };
}

/* In a list of several hosts, this node counts once. */
static void drop_own_names(struct mori_workers *workers)
{
	const char *machine = mori_json_text(workers->nodes[0].plan, "machine", "");
	int kept = 1;

	for (int i = 1; i < workers->count; i++) {
		if (!mori_json_is(workers->nodes[i].plan, "machine", machine)) {
			workers->nodes[kept++] = workers->nodes[i];
			continue;
		}
		mori_peer_close(workers->nodes[i].peer);
		json_decref(workers->nodes[i].plan);
	}
	workers->count = kept;
}

static int open_nodes(struct cluster *cluster)
{
	const struct mori_targets *targets = cluster->job->targets;
	struct mori_workers *workers = &cluster->workers;
	int status = MORI_EXIT_OK;

	workers->count = targets->hosts.count + !targets->from_file;
	mori_parallel(workers->count, MORI_LOGINS_AT_ONCE, open_node, cluster);
	mori_workers_plan(workers, cluster->job->on_cpu ? MORI_DEVICE_CPU : MORI_DEVICE_AUTO, true);
	for (int i = 0; i < workers->count; i++) {
		const struct mori_peer *peer = workers->nodes[i].peer;
		const char *error = mori_json_text(workers->nodes[i].plan, "error", NULL);

		if (peer->error)
			mori_complain("%s: %s; %s", peer->name, peer->error, peer->fix);
		else if (error)
			mori_complain("%s: %s", peer->name, error);
		if (peer->error || error)
			status = MORI_EXIT_INCOMPLETE;
	}
	if (!targets->from_file && targets->hosts.count > 1)
		drop_own_names(workers);
	return status;
}

/* Returns the ranks on each node, or 0 after a complaint. */
static int choose_node_ranks(const struct mori_ep_job *job, const struct mori_workers *workers)
{
	int nodes = workers->count, gpus = MORI_MAX_RANKS, ranks;

	for (int i = 0; i < nodes; i++)
		gpus = MIN((size_t)gpus,
			   json_array_size(mori_json(workers->nodes[i].plan, "gpus")));
	if (job->node_ranks)
		ranks = job->node_ranks;
	else if (job->ranks)
		ranks = MAX(job->ranks / MAX(nodes, 1), 1);
	else
		ranks = gpus ? gpus : CPU_RANKS;
	if (job->ranks && job->ranks != ranks * nodes)
		mori_complain("--world-size is %d, and %d nodes of %d ranks make %d", job->ranks,
			      nodes, ranks, ranks * nodes);
	else if (ranks * nodes > MORI_MAX_RANKS)
		mori_complain("%d nodes of %d ranks are more than %d; lower --gpu-per-node", nodes,
			      ranks, MORI_MAX_RANKS);
	else if (job->trace_path && !mori_json_true(workers->nodes[0].plan, "has_trace_path"))
		mori_complain("the first node writes the trace, so it must be localhost");
	else
		return ranks;
	return 0;
}

/* Returns the exit status that the event stands for. */
static int print_event(const struct mori_ep_job *job, const struct mori_worker_node *node,
		       long first_rank, const json_t *event)
{
	const char *type = mori_json_text(event, "event", "");
	const char *host = mori_json_text(node->plan, "host", node->peer->name);

	if (mori_same(type, "lost")) {
		mori_complain("%s was lost: %s", node->peer->name, node->peer->error);
		return MORI_EXIT_INCOMPLETE;
	}
	if (mori_same(type, "log"))
		fprintf(stderr, "%s: %s\n", host, mori_json_text(event, "text", ""));
	else if (mori_json(event, "report") && !first_rank)
		mori_ep_print_event(type, mori_json(event, "report"), job->json,
				    job->targets->hosts.count ? host : NULL);
	else if (mori_json_int(event, "signal", 0))
		mori_complain("rank %ld on %s was ended by signal %ld",
			      first_rank + (uint16_t)mori_json_int(event, "worker", 0), host,
			      mori_json_int(event, "signal", 0));
	return (uint8_t)mori_json_int(event, "status", MORI_EXIT_OK);
}

static int run_ranks(const struct mori_ep_job *job, struct mori_workers *workers)
{
	bool across_nodes = job->targets->hosts.count;
	int per_node = across_nodes ? choose_node_ranks(job, workers) : job->ranks;
	int status = MORI_EXIT_OK, node;
	json_t *request, *event;

	if (!per_node)
		return MORI_EXIT_USAGE;
	/* Once a rank has exited, the others need their own timeout to report what they missed. */
	request = json_pack("{sOsfsb}", "options", job->options, "grace",
			    2 * job->timeout + SPARE_SECONDS, "forward_logs", across_nodes);
	if (across_nodes)
		mori_json_set_int(job->options, "gpu-per-node", per_node);
	mori_workers_start(workers, MORI_WORKLOAD_BENCH_EP, per_node, request);
	json_decref(request);
	while ((event = mori_workers_next(workers, MORI_NO_DEADLINE, &node))) {
		status = mori_worst_status(status, print_event(job, &workers->nodes[node],
							       (long)node * per_node, event));
		json_decref(event);
	}
	return status;
}

int mori_ep_job_run(const struct mori_ep_job *job)
{
	struct cluster cluster = { job, .workers = { cluster.nodes, 0,
						     MAX(job->timeout, MIN_KEEPALIVE_TIMEOUT) } };
	int status;

	if (job->targets->hosts.count > MORI_MAX_RANKS) {
		mori_complain("%d nodes are too many: a job has at most %d ranks",
			      job->targets->hosts.count, MORI_MAX_RANKS);
		return MORI_EXIT_USAGE;
	}
	if (job->trace_path)
		setenv(MORI_WORKER_TRACE_PATH, job->trace_path, 1);
	cluster.env = mori_node_job_env();
	status = open_nodes(&cluster);
	if (!status)
		status = run_ranks(job, &cluster.workers);
	for (int i = 0; i < cluster.workers.count; i++)
		mori_peer_hang_up(cluster.nodes[i].peer);
	for (int i = 0; i < cluster.workers.count; i++)
		mori_peer_close(cluster.nodes[i].peer);
	mori_workers_free(&cluster.workers);
	json_decref(cluster.env);
	return status;
}
