/* The probes themselves: reachability, bandwidth and latency. */
#include <poll.h>
#include <stdatomic.h>

#include "cli/probe/prober.h"
#include "cli/util/parallel.h"
#include "runtime/base/clock.h"
#include "runtime/base/numa.h"
#include "runtime/base/socket.h"

/* A NIC reports a dead path by itself, but Soft-RoCE and TCP keep trying. */
#define REACH_SECONDS 3
#define STALL_SECONDS 10
#define MAX_SECONDS 60
/* Enough to keep Soft-RoCE busy; more only lengthens the wait for the last message. */
#define SOFTWARE_WINDOW_BYTES (1 << 20)
#define WARM_UP_PINGS 10
#define MIN_PINGS 21
#define MAX_PINGS 1001
#define BATCH 32

const int mori_reach_sizes[MORI_REACH_SIZES] = { 256, 1024, 2048, 4096, 8256 };

static void post(struct mori_probe_endpoint *endpoint, int qp, size_t from, size_t to, size_t size)
{
	struct mori_net_wr write = { endpoint->memory->bytes + from,
				     endpoint->memory->mr,
				     endpoint->remote.base + to,
				     endpoint->remote.key,
				     size,
				     .signaled = true,
				     .id = qp };

	if (!endpoint->error && mori_net_post_send(endpoint->qps[qp], &write, 1))
		mori_probe_fail(endpoint, mori_last_error());
}

/* Returns how many writes have arrived, and takes them off @in_flight, which may be NULL. */
static int poll_cq(struct mori_probe_endpoint *endpoint, int *in_flight)
{
	struct mori_net_completion done[BATCH];
	int count = mori_net_poll(endpoint->cq, done, BATCH), arrived = 0;

	if (count < 0)
		mori_probe_fail(endpoint, mori_last_error());
	for (int i = 0; i < count; i++) {
		if (done[i].err)
			mori_probe_fail(endpoint, done[i].reason);
		else if (in_flight)
			in_flight[done[i].id]--;
		arrived += !done[i].err;
	}
	return arrived;
}

/*
 * Over TCP, bytes land only while their endpoint is polled. This sleeps until one of the endpoints
 * has work, or @also is readable, and polls the endpoints that send nothing themselves.
 */
static bool wait_for_progress(struct mori_prober *prober, const bool *sending, int also,
			      int milliseconds)
{
	MORI_AUTO_FREE struct pollfd *watched =
		mori_alloc(prober->endpoint_count + 1, sizeof(*watched));

	for (int i = 0; i < prober->endpoint_count; i++) {
		const struct mori_probe_endpoint *endpoint = &prober->endpoints[i];

		watched[i] = (struct pollfd){ endpoint->connected ? endpoint->cq->progress_fd : -1,
					      POLLIN };
	}
	watched[prober->endpoint_count] = (struct pollfd){ also, POLLIN };
	poll(watched, prober->endpoint_count + 1, milliseconds);
	for (int i = 0; i < prober->endpoint_count; i++)
		if (watched[i].revents && !(sending && sending[i]))
			poll_cq(&prober->endpoints[i], NULL);
	return watched[prober->endpoint_count].revents;
}

/* Marks the endpoints that a request lists. Returns new memory, or NULL if one is not connected. */
static bool *mark_senders(struct mori_prober *prober, const json_t *request)
{
	bool *sending = mori_alloc(prober->endpoint_count + 1, sizeof(*sending));

	mori_each(one, mori_json(request, "endpoints")) {
		struct mori_probe_endpoint *endpoint = mori_prober_endpoint(prober, one);

		if (!endpoint) {
			free(sending);
			return NULL;
		}
		sending[endpoint - prober->endpoints] = true;
	}
	return sending;
}

/* endpoints: [{endpoint}] -> endpoints, all of them: [{arrived: how many of the sizes, error}] */
const char *mori_prober_reach(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	MORI_AUTO_FREE bool *sending = mark_senders(prober, request);
	json_t *results = mori_json_add_array(reply, "endpoints");
	int64_t deadline = 0;
	MORI_AUTO_FREE int *arrived = mori_alloc(prober->endpoint_count, sizeof(*arrived));

	if (!sending)
		return "an endpoint is not connected";
	for (int waiting = 1, step = 0; waiting; step++) {
		waiting = 0;
		for (int i = 0; i < prober->endpoint_count; i++) {
			struct mori_probe_endpoint *endpoint = &prober->endpoints[i];
			int before = arrived[i];
			size_t offset = 0;

			if (!sending[i])
				continue;
			arrived[i] += poll_cq(endpoint, NULL);
			if (endpoint->error || arrived[i] == MORI_REACH_SIZES)
				continue;
			/* One size at a time: a lost packet could hold back an earlier ack. */
			if (!step || arrived[i] > before) {
				for (int size = 0; size < arrived[i]; size++)
					offset += mori_reach_sizes[size];
				post(endpoint, 0, offset,
				     MORI_RECV_BUFFER + endpoint->remote.slot + offset,
				     mori_reach_sizes[arrived[i]]);
				deadline = mori_deadline_in(REACH_SECONDS);
			} else if (mori_deadline_passed(deadline)) {
				mori_probe_fail(endpoint, "nothing came back");
			}
			waiting++;
		}
		wait_for_progress(prober, sending, -1, waiting ? 1 : 0);
	}
	for (int i = 0; i < prober->endpoint_count; i++) {
		json_t *result = mori_json_append_object(results);

		mori_json_set_int(result, "arrived", arrived[i]);
		mori_json_set_text(result, "error", prober->endpoints[i].error);
	}
	return NULL;
}

struct stream {
	struct mori_probe_endpoint *endpoint;
	int in_flight[MORI_PROBE_QPS];
	long posted, arrived;
	int64_t stalled_at, last_arrival;
};

/* Returns whether it still runs. The window opens as bytes arrive, so a slow path stops soon. */
static bool advance(struct stream *stream, int64_t stop_posting, bool *moved)
{
	struct mori_probe_endpoint *endpoint = stream->endpoint;
	const struct mori_net_device *device = endpoint->port->device;
	size_t bytes = device->software ? SOFTWARE_WINDOW_BYTES : device->limits.window_bytes;
	long depth = MIN(MAX(bytes / MORI_MESSAGE_BYTES / endpoint->qp_count, 1), MORI_PROBE_DEPTH);
	int arrived = poll_cq(endpoint, stream->in_flight);
	int64_t now = mori_now();

	if (arrived || !stream->posted) {
		stream->arrived += arrived;
		stream->last_arrival = now;
		stream->stalled_at = mori_deadline_in(STALL_SECONDS);
		*moved = true;
	} else if (stream->posted > stream->arrived && now > stream->stalled_at) {
		mori_probe_fail(endpoint, "the transfer stalled");
	}
	depth = MIN(depth, 1 + stream->arrived / endpoint->qp_count);
	for (int qp = 0; qp < endpoint->qp_count; qp++) {
		while (stream->in_flight[qp] < depth && !endpoint->error &&
		       (now < stop_posting || !stream->posted)) {
			size_t offset = stream->posted++ * MORI_MESSAGE_BYTES % MORI_RING_BYTES;

			post(endpoint, qp, offset, MORI_RECV_BUFFER + offset, MORI_MESSAGE_BYTES);
			stream->in_flight[qp]++;
		}
	}
	return !endpoint->error && stream->posted > stream->arrived;
}

static void run_streams(struct mori_prober *prober, struct stream *streams, int count,
			const bool *sending, int64_t stop_posting)
{
	struct mori_probe_endpoint *first = streams[0].endpoint;
	bool running = true, armed = false;

	while (running) {
		bool moved = false;

		running = false;
		for (int i = 0; i < count; i++)
			running |= advance(&streams[i], stop_posting, &moved);
		if (!running || !first->port->device->software)
			continue;
		/* The CPU moves a software device's bytes: sleep, but poll again after arming. */
		if (!first->port->device->rdma)
			wait_for_progress(prober, sending, -1, moved ? 0 : 100);
		else if (!moved && armed)
			wait_for_progress(prober, sending, first->cq->wait_fd, count > 1 ? 1 : 100);
		else if (!moved)
			mori_net_arm(first->cq);
		armed = !moved && !armed;
	}
}

struct streaming {
	struct mori_prober *prober;
	struct stream *streams;
	int count, threads;
	int64_t stop_posting;
};

/* One thread cannot post for several fast NICs. */
static void run_share(void *context, int index)
{
	const struct streaming *all = context;
	int first = index * all->count / all->threads,
	    end = (index + 1) * all->count / all->threads;

	mori_numa_run_on(all->streams[first].endpoint->port->device->numa, &all->prober->cpus);
	run_streams(all->prober, all->streams + first, end - first, NULL, all->stop_posting);
}

/* endpoints: [{endpoint}], seconds -> endpoints: [{gbps, bytes, error}], sent at the same time */
const char *mori_prober_stream(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	MORI_AUTO_FREE bool *sending = mark_senders(prober, request);
	json_t *results = mori_json_add_array(reply, "endpoints");
	struct stream streams[MORI_MAX_PORTS] = { 0 };
	struct streaming all = { prober, streams };
	bool software = false;
	int64_t start;
	int count = 0;

	for (int i = 0; sending && i < prober->endpoint_count && count < MORI_MAX_PORTS; i++) {
		if (!sending[i])
			continue;
		streams[count++].endpoint = &prober->endpoints[i];
		software |= prober->endpoints[i].port->device->software;
	}
	if (!count)
		return "an endpoint is not connected";
	mori_numa_run_on(streams[0].endpoint->port->device->numa, &prober->cpus);
	start = mori_now();
	all.stop_posting =
		mori_deadline_in(MIN(mori_json_real(request, "seconds", 0), MAX_SECONDS));
	all.count = count;
	/* A NIC runs dry while its thread waits for a CPU, and srun gives a task only one. */
	all.threads = MIN(count, MAX(CPU_COUNT(&prober->cpus), 1));
	if (software)
		run_streams(prober, streams, count, sending, all.stop_posting);
	else
		mori_parallel(all.threads, all.threads, run_share, &all);
	for (struct stream *stream = streams; stream < streams + count; stream++) {
		json_t *result = mori_json_append_object(results);
		long bytes = stream->arrived * (long)MORI_MESSAGE_BYTES;

		mori_json_set_int(result, "bytes", bytes);
		mori_json_set_real(result, "gbps",
				   8.0 * bytes / MAX(stream->last_arrival - start, 1));
		mori_json_set_text(result, "error", stream->endpoint->error);
	}
	return NULL;
}

/* endpoints: [{endpoint, bytes}], clear -> endpoints: [{wrong}] */
const char *mori_prober_verify(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	json_t *results = mori_json_add_array(reply, "endpoints");

	mori_each(one, mori_json(request, "endpoints")) {
		struct mori_probe_endpoint *endpoint = mori_prober_endpoint(prober, one);
		size_t size = mori_json_int(one, "bytes", 0);
		MORI_AUTO_FREE char *wrong = NULL;

		if (size && !endpoint)
			return "an endpoint is not connected";
		if (size) {
			size = MIN(size, MORI_RING_BYTES - endpoint->slot);
			wrong = mori_memory_compare(endpoint->memory,
						    MORI_RECV_BUFFER + endpoint->slot, size,
						    endpoint->remote.seed);
		}
		/* The next bytes have the same pattern, and must prove that they arrived. */
		if (size && mori_json_true(request, "clear") &&
		    mori_memory_clear(endpoint->memory, MORI_RECV_BUFFER + endpoint->slot, size) &&
		    !wrong)
			wrong = mori_format("what arrived cannot be cleared: %s",
					    mori_last_error());
		mori_json_set_text(mori_json_append_object(results), "wrong", wrong);
	}
	return NULL;
}

/* One byte cannot arrive torn, whatever the device's ordering. */
static _Atomic uint8_t *ping_byte(const struct mori_probe_endpoint *endpoint, size_t which)
{
	return (_Atomic uint8_t *)(endpoint->memory->bytes + which);
}

static void send_ping(struct mori_probe_endpoint *endpoint, uint8_t value, int *in_flight)
{
	int64_t deadline = *in_flight == MORI_PROBE_DEPTH ? mori_deadline_in(STALL_SECONDS) : 0;

	while (*in_flight == MORI_PROBE_DEPTH && !endpoint->error)
		if (!poll_cq(endpoint, in_flight) && mori_deadline_passed(deadline))
			mori_probe_fail(endpoint, "the transfer stalled");
	*ping_byte(endpoint, MORI_PING_SEND) = value;
	post(endpoint, 0, MORI_PING_SEND, MORI_PING_RECV, 1);
	++*in_flight;
}

/* Returns false at the deadline. */
static bool await_ping(struct mori_probe_endpoint *endpoint, uint8_t old, int *in_flight,
		       int64_t deadline)
{
	const struct mori_net_device *device = endpoint->port->device;

	for (unsigned int spins = 1; *ping_byte(endpoint, MORI_PING_RECV) == old; spins++) {
		if (*in_flight || !device->rdma)
			poll_cq(endpoint, in_flight);
		if (endpoint->error ||
		    ((device->software || !(spins % 1024)) && mori_deadline_passed(deadline)))
			return false;
		if (device->software && *ping_byte(endpoint, MORI_PING_RECV) == old)
			sched_yield();
	}
	return true;
}

static struct mori_probe_endpoint *choose_for_latency(struct mori_prober *prober,
						      const json_t *request)
{
	struct mori_probe_endpoint *endpoint = mori_prober_endpoint(prober, request);

	if (!endpoint || endpoint->memory->gpu)
		return NULL;
	mori_numa_run_on(endpoint->port->device->numa, &prober->cpus);
	return endpoint;
}

/* endpoint -> nothing. The agent echoes pings from its reply until the next request. */
const char *mori_prober_echo(struct mori_prober *prober, const json_t *request,
			     json_t *reply MORI_UNUSED)
{
	prober->echoing = choose_for_latency(prober, request);
	return prober->echoing ? NULL : "the endpoint is not connected";
}

void mori_prober_idle(void *state, int64_t deadline)
{
	struct mori_prober *prober = state;
	struct mori_probe_endpoint *endpoint = prober->echoing;
	int in_flight = 0;
	uint8_t seen = 0;

	prober->echoing = NULL;
	while (endpoint && !endpoint->error && !mori_deadline_passed(deadline)) {
		if (await_ping(endpoint, seen, &in_flight, mori_now() + 5 * MORI_MILLISECOND)) {
			seen = *ping_byte(endpoint, MORI_PING_RECV);
			send_ping(endpoint, seen, &in_flight);
		} else if (!mori_fd_wait(prober->control, POLLIN, 0)) {
			return;
		}
	}
	while (!wait_for_progress(prober, NULL, prober->control, mori_deadline_ms(deadline)) &&
	       !mori_deadline_passed(deadline))
		;
}

/* endpoint, seconds -> usec, error */
const char *mori_prober_ping(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	int64_t enough = mori_deadline_in(MIN(mori_json_real(request, "seconds", 0), MAX_SECONDS));
	struct mori_probe_endpoint *endpoint = choose_for_latency(prober, request);
	int count = -WARM_UP_PINGS, in_flight = 0;
	double samples[MAX_PINGS];
	uint8_t value = 0;

	if (!endpoint)
		return "the endpoint is not connected";
	while (!endpoint->error && count < MAX_PINGS &&
	       (count < MIN_PINGS || !mori_deadline_passed(enough))) {
		int64_t deadline = mori_deadline_in(STALL_SECONDS), start = mori_now();

		send_ping(endpoint, ++value, &in_flight);
		if (!await_ping(endpoint, value - 1, &in_flight, deadline))
			mori_probe_fail(endpoint, "a ping did not come back");
		else if (count >= 0)
			samples[count] = (mori_now() - start) / 2e3;
		if (!endpoint->error && *ping_byte(endpoint, MORI_PING_RECV) != value)
			mori_probe_fail(endpoint, "a ping came back changed");
		count++;
	}
	if (!endpoint->error)
		mori_json_set_real(reply, "usec", mori_median(samples, count));
	mori_json_set_text(reply, "error", endpoint->error);
	return NULL;
}
