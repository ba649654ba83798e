/* The end that the user runs: it reaches the nodes, deals out the ranks, and prints their words. */
#include "cli/remote/ep_nodes.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "cli/remote/targets.h"
#include "cli/util/command.h"
#include "kernels/comm/link.h"
#include "runtime/base/clock.h"

#define REACH_SECONDS 60
#define LISTEN_SECONDS 3600
#define CPU_RANKS 2
#define LEAST_SILENCE_SECONDS 10.0

struct node {
	struct mori_peer *peer;
	json_t *greeting;
	int64_t heard_at;
	int status; /* -1 while it runs */
};

struct cluster {
	const struct mori_ep_job *job;
	struct node nodes[MORI_MAX_RANKS + 1];
	int count, node_ranks;
};

static struct mori_targets targets;
const struct argp *const mori_ep_nodes_argp = &mori_targets_argp;

void *mori_ep_nodes_input(void)
{
	return &targets;
}

bool mori_ep_nodes_named(void)
{
	return targets.hosts.count || targets.reach.listen;
}

static int reach_node(struct cluster *cluster, const char *name)
{
	static const char *const arguments[] = { "bench-ep", "--serve", NULL };
	struct mori_reach reach = name ? targets.reach : (struct mori_reach){ 0 };
	struct node *node = &cluster->nodes[cluster->count++];
	int err = -EAGAIN;

	reach.deadline = mori_deadline_in(REACH_SECONDS);
	*node = (struct node){ mori_peer_start(name, &reach, arguments), .status = -1 };
	while (!node->peer->error && err == -EAGAIN)
		err = mori_channel_receive(&node->peer->channel, &node->greeting, reach.deadline);
	if (!node->peer->error && err)
		mori_peer_lose_to(node->peer, err, "before the run");
	if (node->peer->error)
		mori_complain("%s: %s; %s", node->peer->name, node->peer->error, node->peer->fix);
	else if (mori_json(node->greeting, "error"))
		mori_complain("%s: %s", node->peer->name,
			      mori_json_text(node->greeting, "error", ""));
	else
		return MORI_EXIT_OK;
	return MORI_EXIT_INCOMPLETE;
}

static void drop_node(struct cluster *cluster, int index)
{
	mori_peer_close(cluster->nodes[index].peer);
	json_decref(cluster->nodes[index].greeting);
	memmove(&cluster->nodes[index], &cluster->nodes[index + 1],
		(--cluster->count - index) * sizeof(struct node));
}

/* This node goes first, unless a file gives the nodes. In a list of several, it counts once. */
static int reach_nodes(struct cluster *cluster)
{
	int status = targets.from_file ? MORI_EXIT_OK : reach_node(cluster, NULL);

	for (int i = 0; i < targets.hosts.count && !status; i++) {
		status = reach_node(cluster, targets.hosts.names[i]);
		if (!status && !targets.from_file && targets.hosts.count > 1 &&
		    mori_json_is(cluster->nodes[cluster->count - 1].greeting, "machine",
				 mori_json_text(cluster->nodes[0].greeting, "machine", "")))
			drop_node(cluster, cluster->count - 1);
	}
	return status;
}

static int deal_ranks(struct cluster *cluster)
{
	const struct mori_ep_job *job = cluster->job;
	long least = MORI_MAX_RANKS;

	for (int i = 0; i < cluster->count; i++)
		least = MIN(least, mori_json_int(cluster->nodes[i].greeting, "gpus", 0));
	cluster->node_ranks = job->node_ranks ? job->node_ranks
			      : job->ranks    ? MAX(job->ranks / MAX(cluster->count, 1), 1)
			      : least > 0 && !job->on_cpu ? (int)least
							  : CPU_RANKS;
	if (job->ranks && job->ranks != cluster->node_ranks * cluster->count)
		mori_complain("--world-size is %d, and %d nodes of %d ranks make %d", job->ranks,
			      cluster->count, cluster->node_ranks,
			      cluster->node_ranks * cluster->count);
	else if (cluster->node_ranks * cluster->count > MORI_MAX_RANKS)
		mori_complain("%d nodes of %d ranks are more than %d; lower --gpu-per-node",
			      cluster->count, cluster->node_ranks, MORI_MAX_RANKS);
	else if (job->trace_path && !mori_json_true(cluster->nodes[0].greeting, "traces"))
		mori_complain("the first node writes the trace, so it must be localhost");
	else
		return MORI_EXIT_OK;
	return MORI_EXIT_USAGE;
}

static void lose_node(struct node *node, int err)
{
	mori_peer_lose_to(node->peer, err, "during the run");
	mori_complain("%s was lost: %s", node->peer->name, node->peer->error);
	node->status = MORI_EXIT_INCOMPLETE;
}

static void send_order(const struct cluster *cluster, struct node *node)
{
	json_t *order = json_object(), *options = mori_json_add_array(order, "options");
	int err;

	for (const char *const *option = cluster->job->options; *option; option++)
		json_array_append_new(options, mori_json_new_text(*option));
	mori_json_set_text(order, "id", mori_json_text(cluster->nodes[0].greeting, "id", ""));
	mori_json_set_int(order, "first", (node - cluster->nodes) * cluster->node_ranks);
	mori_json_set_int(order, "node_ranks", cluster->node_ranks);
	mori_json_set_int(order, "ranks", cluster->count * cluster->node_ranks);
	mori_json_set_real(order, "timeout", cluster->job->timeout);
	err = mori_channel_send(&node->peer->channel, order, mori_deadline_in(REACH_SECONDS));
	json_decref(order);
	node->heard_at = mori_now();
	if (err)
		lose_node(node, err);
}

static void take_message(const struct cluster *cluster, struct node *node, const json_t *message)
{
	const char *said = mori_json_text(message, "err", NULL);

	if (mori_json(message, "out") && node == cluster->nodes)
		puts(mori_json_text(message, "out", ""));
	fflush(stdout);
	if (said)
		fprintf(stderr, "%s: %s\n",
			mori_json_text(node->greeting, "host", node->peer->name), said);
	if (mori_json(message, "status"))
		node->status = labs(mori_json_int(message, "status", MORI_EXIT_INCOMPLETE) % 256);
}

static void listen_to(const struct cluster *cluster, struct node *node)
{
	double silence = MAX(cluster->job->timeout, LEAST_SILENCE_SECONDS);

	while (node->status < 0) {
		json_t *message;
		int err = mori_channel_receive(&node->peer->channel, &message,
					       mori_now() + MORI_MILLISECOND);

		if (err == -ETIMEDOUT && mori_now() - node->heard_at < silence * MORI_SECOND)
			return;
		node->heard_at = mori_now();
		if (err && err != -EAGAIN) {
			lose_node(node, err);
		} else if (!err) {
			take_message(cluster, node, message);
			json_decref(message);
		}
	}
}

/* Wrong data outranks all else. */
static int follow_run(struct cluster *cluster)
{
	struct pollfd channels[ARRAY_SIZE(cluster->nodes)];
	int running, worst = MORI_EXIT_OK;

	for (int i = 0; i < cluster->count; i++)
		send_order(cluster, &cluster->nodes[i]);
	do {
		running = 0;
		for (struct node *node = cluster->nodes; node < cluster->nodes + cluster->count;
		     node++) {
			listen_to(cluster, node);
			if (node->status < 0)
				channels[running++] =
					(struct pollfd){ node->peer->channel.in, POLLIN };
			else if (worst != MORI_EXIT_FAILED)
				worst = node->status == MORI_EXIT_FAILED ? MORI_EXIT_FAILED
									 : MAX(worst, node->status);
		}
	} while (running && (poll(channels, running, MORI_EP_HEARTBEAT_SECONDS * 1000) >= 0 ||
			     errno == EINTR));
	return running ? MORI_EXIT_INCOMPLETE : worst;
}

int mori_ep_nodes_run(const struct mori_ep_job *job)
{
	struct cluster cluster = { job };
	int status;

	targets.reach.deadline = mori_deadline_in(LISTEN_SECONDS);
	if (targets.reach.listen)
		return mori_listen(&targets.reach, "bench-ep", job->json);
	if (targets.hosts.count > MORI_MAX_RANKS) {
		mori_complain("%d nodes are too many: a job has at most %d ranks",
			      targets.hosts.count, MORI_MAX_RANKS);
		return MORI_EXIT_USAGE;
	}
	if (job->trace_path)
		setenv(MORI_EP_TRACE_VARIABLE, job->trace_path, 1);
	status = reach_nodes(&cluster);
	if (!status)
		status = deal_ranks(&cluster);
	if (!status)
		status = follow_run(&cluster);
	for (int i = 0; i < cluster.count; i++)
		mori_peer_hang_up(cluster.nodes[i].peer);
	while (cluster.count)
		drop_node(&cluster, cluster.count - 1);
	return status;
}
