#include "cli/remote/workers.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "runtime/base/clock.h"

#define CHANNEL_SECONDS 60
#define POLL_MS 250

static const char *const workload_names[MORI_WORKLOAD_COUNT] = { "selftest", "gpu-speed",
								 "gpu-soak", "rccl",
								 "bench-ep", "bench-io" };

int mori_workload_find(const char *name)
{
	for (int workload = 0; workload < MORI_WORKLOAD_COUNT; workload++)
		if (mori_same(name, workload_names[workload]))
			return workload;
	return -1;
}

int mori_worst_status(int a, int b)
{
	return a == MORI_EXIT_FAILED || b == MORI_EXIT_FAILED ? MORI_EXIT_FAILED : MAX(a, b);
}

void mori_workers_plan(struct mori_workers *workers, enum mori_device_kind device, bool ranks)
{
	for (int i = 0; i < workers->count; i++) {
		json_t *request = json_pack("{sisbsb}", "kind", device, "rendezvous", ranks && !i,
					    "alone", ranks && workers->count == 1);

		mori_json_set_text(request, "address", workers->nodes[i].address);
		mori_peer_request(workers->nodes[i].peer, "plan-workers", request);
	}
	for (int i = 0; i < workers->count; i++)
		workers->nodes[i].plan = mori_peer_reply(workers->nodes[i].peer);
}

void mori_workers_start(struct mori_workers *workers, enum mori_workload workload, int per_node,
			const json_t *request)
{
	const char *id = mori_json_text(workers->nodes[0].plan, "id", NULL);

	for (int i = 0; i < workers->count; i++) {
		struct mori_worker_node *node = &workers->nodes[i];
		json_t *own = json_deep_copy(request), *env = mori_json_add_object(own, "env");

		json_object_update(env, node->env);
		if (id && mori_json(node->plan, "interface"))
			json_object_set(env, "MORI_SOCKET_IFNAME",
					mori_json(node->plan, "interface"));
		mori_json_set_text(own, "workload", workload_names[workload]);
		mori_json_set_text(own, "id", id);
		mori_json_set_text(own, "address", node->address);
		mori_json_set_int(own, "first_rank", (long)i * per_node);
		mori_json_set_int(own, "count", per_node);
		mori_json_set_int(own, "world_size", (long)workers->count * per_node);
		mori_peer_request(node->peer, "run-workers", own);
		node->running = true;
		node->last_received = mori_now();
	}
}

int mori_workers_send(struct mori_worker_node *node, json_t *message, int64_t deadline)
{
	MORI_AUTO_JSON json_t *request =
		json_pack("{ssso}", "do", "to-workers", "message", message);

	return node->running ? mori_channel_send(&node->peer->channel, request, deadline)
			     : -ECONNRESET;
}

/* A local agent is silent only while this process is stopped with it. */
static bool is_overdue(const struct mori_workers *workers, const struct mori_worker_node *node)
{
	return workers->keepalive_timeout && !node->peer->is_local &&
	       mori_now() - node->last_received > workers->keepalive_timeout * MORI_SECOND;
}

/* Does not wait. Returns NULL if the node has no event now. */
static json_t *receive_event(const struct mori_workers *workers, struct mori_worker_node *node)
{
	struct mori_peer *peer = node->peer;
	json_t *message = NULL;
	int err = -EAGAIN;

	while (err == -EAGAIN && !peer->error && !mori_deadline_passed(peer->deadline)) {
		err = mori_channel_receive(&peer->channel, &message, 0);
		if (err != -ETIMEDOUT)
			node->last_received = mori_now();
	}
	if (mori_json(message, "event"))
		return message;
	if (err == -ETIMEDOUT && !is_overdue(workers, node))
		return NULL;
	/* The reply to the request follows the last event. */
	node->running = false;
	if (err)
		mori_peer_lose_to(peer, err == -EAGAIN ? -ETIMEDOUT : err, "during the run");
	else
		mori_peer_check_refusal(peer, message);
	json_decref(message);
	return peer->error ? json_pack("{ss}", "event", "lost") : NULL;
}

json_t *mori_workers_next(struct mori_workers *workers, int64_t deadline, int *from)
{
	MORI_AUTO_FREE struct pollfd *channels = mori_alloc(workers->count, sizeof(*channels));
	json_t *event = NULL;
	int running;

	do {
		running = 0;
		for (int i = 0; i < workers->count && !event; i++) {
			struct mori_worker_node *node = &workers->nodes[i];

			*from = i;
			event = node->running ? receive_event(workers, node) : NULL;
			if (node->running)
				channels[running++] =
					(struct pollfd){ node->peer->channel.in, POLLIN };
		}
		if (running && !event)
			poll(channels, running, MIN(POLL_MS, mori_deadline_ms(deadline)));
	} while (running && !event && !mori_deadline_passed(deadline));
	return event;
}

void mori_workers_free(struct mori_workers *workers)
{
	for (int i = 0; i < workers->count; i++)
		json_decref(workers->nodes[i].plan);
}

int mori_worker_start(enum mori_workload workload, const json_t *request,
		      struct mori_child_options *options, struct mori_child **child,
		      struct mori_channel *events)
{
	const char *argv[] = { "/proc/self/exe", "agent", "--worker", workload_names[workload],
			       NULL };
	int err;

	*events = (struct mori_channel){ -1, -1 };
	options->stream = mori_channel_open_pair(events);
	options->dies_with_mori = true;
	if (options->stream < 0)
		return options->stream;
	err = options->output < 0 ? options->output : mori_child_start(argv, options, child);
	close(options->stream);
	/* If this fails, the worker's exit tells why. */
	if (!err)
		mori_channel_send(events, request, mori_deadline_in(CHANNEL_SECONDS));
	return err;
}

int mori_worker_run(mori_worker_main *run)
{
	struct mori_channel agent =
		mori_channel_open(STDIN_FILENO, fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0));
	int status = MORI_EXIT_INCOMPLETE;
	MORI_AUTO_JSON json_t *request = NULL;

	/* What a library prints must not be taken for an event. */
	dup2(STDERR_FILENO, STDOUT_FILENO);
	if (!mori_channel_receive(&agent, &request, mori_deadline_in(CHANNEL_SECONDS)))
		status = run(&agent, request);
	mori_channel_free(&agent);
	return status;
}

int mori_worker_emit(struct mori_channel *agent, const char *type, json_t *fields)
{
	int err;

	mori_json_set_text(fields, "event", type);
	err = mori_channel_send(agent, fields, mori_deadline_in(CHANNEL_SECONDS));
	json_decref(fields);
	return err;
}
