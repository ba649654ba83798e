/* The proxy's thread: one loop that never waits for a peer. */
#include <poll.h>
#include <sys/prctl.h>

#include "runtime/base/clock.h"
#include "runtime/base/numa.h"
#include "runtime/base/thread.h"
#include "runtime/proxy/state.h"

/* No event wakes the thread for a command or a message, so it sleeps only after idling a while. */
#define HARDWARE_SPIN (200 * MORI_MILLISECOND)
#define SOFTWARE_SPIN (20 * MORI_MICROSECOND)
#define SHORTEST_SLEEP (20 * MORI_MICROSECOND)
#define LONGEST_SLEEP MORI_MILLISECOND
#define TIMER_SLACK (5 * MORI_MICROSECOND)
#define INSPECT_EVERY (20 * MORI_MILLISECOND)
#define LINGER_SECONDS 2.0
#define LAST_ROUNDS 64

static void publish(uint64_t *word, uint64_t value)
{
	if (value != __atomic_load_n(word, __ATOMIC_RELAXED))
		__atomic_store_n(word, value, __ATOMIC_RELEASE);
}

void mori_proxy_lose(struct mori_proxy *proxy, uint64_t peers, const char *why)
{
	const struct mori_proxy_config *config = &proxy->config;
	char text[sizeof(proxy->first_loss)];

	mori_each_bit(rank, peers & proxy->alive) {
		struct mori_proxy_peer *peer = &proxy->peers[rank];

		snprintf(text, sizeof(text), "rank %d on %s, through %s: %s", peer->rank,
			 config->hosts[rank], config->device->name, why);
		if (proxy->alive == config->peers.words[0])
			MORI_COPY_TEXT(proxy->first_loss, text);
		/* A peer that exits cleanly may leave only an ack unsent, which is no error. */
		mori_log(proxy->busy >> rank & 1 ? MORI_LOG_ERROR : MORI_LOG_DEBUG,
			 "rank %d: lost %s", config->rank, text);
		for (int i = 0; i <= config->data_qps; i++) {
			mori_net_qp_destroy(peer->qps[i].net_qp);
			peer->qps[i].net_qp = NULL;
			peer->qps[i].room = 0;
		}
		proxy->alive &= ~(UINT64_C(1) << rank);
		if (peer->timed_below > peer->flows[MORI_ORDERED].done)
			__atomic_fetch_or(&proxy->ring->dropped.words[0], UINT64_C(1) << rank,
					  __ATOMIC_RELAXED);
	}
	proxy->busy &= proxy->alive;
	publish(&proxy->ring->closed.words[0], proxy->closed);
	publish(&proxy->ring->late.words[0], proxy->late);
	publish(&proxy->ring->lost.words[0], config->peers.words[0] & ~proxy->alive);
}

void mori_proxy_lose_soon(struct mori_proxy *proxy, struct mori_proxy_peer *peer, const char *why)
{
	peer->cause = peer->cause ? peer->cause : why;
	proxy->dying |= UINT64_C(1) << peer->rank;
}

static void publish_done(struct mori_proxy *proxy)
{
	uint64_t done = proxy->taken, drained = done;

	if (proxy->unflushed_reads && mori_own_heap_flush(proxy))
		mori_proxy_lose(proxy, proxy->alive, mori_last_error());
	mori_each_bit(rank, proxy->busy) {
		uint64_t oldest = mori_proxy_oldest(proxy, &proxy->peers[rank]);

		if (oldest == MORI_NO_COMMAND)
			proxy->busy &= ~(UINT64_C(1) << rank);
		publish(&proxy->ring->peer_done[rank], MIN(oldest, proxy->taken));
		if (oldest < drained) {
			drained = oldest;
			publish(&proxy->undrained, rank);
		}
		if (oldest < done && !(proxy->suspended >> rank & 1)) {
			done = oldest;
			proxy->slowest = rank;
		}
	}
	proxy->suspended &= proxy->busy;
	publish(&proxy->ring->done, done);
	publish(&proxy->drained, drained);
}

/* Round robin, starting after the last peer that sent. */
static int serve_peers(struct mori_proxy *proxy)
{
	int work = 0, rank = proxy->send_turn;

	for (uint64_t left = proxy->busy; left; left &= proxy->alive & ~(UINT64_C(1) << rank)) {
		int sent;

		rank = mori_next_bit(left, rank);
		sent = mori_proxy_send(proxy, &proxy->peers[rank]);
		if (sent)
			proxy->send_turn = rank;
		work += sent;
	}
	return work;
}

/* A peer's last messages may have arrived on another QP than the one that failed first. */
static void lose_dying(struct mori_proxy *proxy)
{
	for (int i = 0;
	     i < LAST_ROUNDS && mori_proxy_poll_cq(proxy) + mori_proxy_read_messages(proxy); i++)
		;
	publish_done(proxy);
	mori_each_bit(rank, proxy->dying)
		mori_proxy_lose(proxy, UINT64_C(1) << rank, proxy->peers[rank].cause);
	proxy->dying = 0;
}

/* Returns whether anything happened. */
static bool progress(struct mori_proxy *proxy)
{
	uint64_t activity = proxy->cq->activity;
	int work = mori_proxy_poll_cq(proxy);

	if (proxy->dying)
		lose_dying(proxy);
	work += mori_proxy_read_messages(proxy);
	work += mori_proxy_take_commands(proxy);
	work += serve_peers(proxy);
	publish_done(proxy);
	return work || activity != proxy->cq->activity;
}

/* A timeout reaches kernels only once the peer would refuse late data, so the failure is final. */
static void check_deadlines(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int64_t now)
{
	int64_t limit = __atomic_load_n(&proxy->stall_limit, __ATOMIC_RELAXED);
	bool overdue = mori_proxy_is_overdue(proxy, peer);
	char why[64];

	if (peer->progressed)
		peer->progress_at = now;
	peer->progressed = false;
	if ((!overdue &&
	     (proxy->suspended >> peer->rank & 1 || now - peer->progress_at <= limit)) ||
	    mori_proxy_may_land(peer))
		return;
	snprintf(why, sizeof(why), "it has not answered in %g s",
		 overdue ? proxy->config.op_timeout : (double)limit / MORI_SECOND);
	proxy->late |= (uint64_t)overdue << peer->rank;
	mori_proxy_lose(proxy, UINT64_C(1) << peer->rank, why);
}

/* TCP may retry for many minutes, and a NIC whose device has failed reports nothing. */
static void inspect(struct mori_proxy *proxy, int64_t now)
{
	if (mori_net_check(proxy->config.device) == -ENODEV)
		mori_proxy_lose(proxy, proxy->alive, "the NIC has failed");
	/* An idle QP never notices that its peer has gone. */
	mori_each_bit(rank, __atomic_load_n(&proxy->dead, __ATOMIC_RELAXED) & proxy->alive)
		mori_proxy_lose_soon(proxy, &proxy->peers[rank], "its process has ended");
	mori_each_bit(rank, proxy->busy)
		check_deadlines(proxy, &proxy->peers[rank], now);
	publish(&proxy->ring->slowest, proxy->slowest);
}

/* On a software device, spinning would take the CPU that moves the bytes. */
static void idle_wait(const struct mori_proxy *proxy, int64_t idle)
{
	struct pollfd incoming = { .fd = proxy->cq->progress_fd, .events = POLLIN };
	struct timespec nap = { .tv_nsec = MIN(MAX(idle / 2, SHORTEST_SLEEP), LONGEST_SLEEP) };

	if (idle > (proxy->config.device->software ? SOFTWARE_SPIN : HARDWARE_SPIN))
		ppoll(&incoming, 1, &nap, NULL);
	else if (idle > SOFTWARE_SPIN || proxy->config.device->software)
		sched_yield();
}

static void *run(void *argument)
{
	struct mori_proxy *proxy = argument;
	int64_t worked_at = mori_now(), inspected_at = worked_at;
	cpu_set_t allowed;

	prctl(PR_SET_TIMERSLACK, TIMER_SLACK);
	if (!sched_getaffinity(0, sizeof(allowed), &allowed))
		mori_numa_run_on(proxy->config.device->numa, &allowed);
	while (!__atomic_load_n(&proxy->stop, __ATOMIC_RELAXED)) {
		bool worked = progress(proxy);
		int64_t now = mori_now();

		if (now - inspected_at > INSPECT_EVERY)
			inspect(proxy, inspected_at = now);
		if (worked)
			worked_at = now;
		else
			idle_wait(proxy, now - worked_at);
	}
	return NULL;
}

int mori_proxy_start(struct mori_proxy *proxy)
{
	int err;

	mori_proxy_allow_stall(proxy, proxy->config.timeout);
	err = mori_thread_start(&proxy->thread, "mori-proxy", run, proxy);
	proxy->running = !err;
	return err;
}

void mori_proxy_stop(struct mori_proxy *proxy)
{
	if (!proxy->running)
		return;
	__atomic_store_n(&proxy->stop, true, __ATOMIC_RELAXED);
	pthread_join(proxy->thread, NULL);
	proxy->running = false;
}

/* Waits until @mark, a ticket that the proxy advances, passes every command posted so far. */
static bool await_commands(const struct mori_proxy *proxy, const uint64_t *mark, double seconds)
{
	int64_t deadline = mori_deadline_in(seconds);
	uint64_t end = MORI_NO_COMMAND;

	for (;;) {
		uint64_t taken = __atomic_load_n(&proxy->ring->taken, __ATOMIC_ACQUIRE);
		uint64_t tag = __atomic_load_n(&proxy->ring->commands[taken % MORI_RING_SLOTS].tag,
					       __ATOMIC_RELAXED);

		if (end == MORI_NO_COMMAND && (int32_t)((tag >> 32) - (taken + 1)) < 0)
			end = taken;
		if (__atomic_load_n(mark, __ATOMIC_ACQUIRE) >= end)
			return true;
		if (mori_deadline_passed(deadline))
			return false;
		nanosleep(&(struct timespec){ .tv_nsec = 10 * SHORTEST_SLEEP }, NULL);
	}
}

void mori_proxy_linger(struct mori_proxy *proxy)
{
	if (proxy && proxy->running)
		await_commands(proxy, &proxy->ring->done, LINGER_SECONDS);
}

int mori_proxy_drain(struct mori_proxy *proxy, double seconds)
{
	if (!proxy)
		return 0;
	if (!await_commands(proxy, &proxy->drained, seconds)) {
		uint64_t rank = __atomic_load_n(&proxy->undrained, __ATOMIC_RELAXED);

		return mori_log_error(
			EBUSY,
			"rank %d: after %g s, earlier data is still on its way to rank %d on %s, and could land in the new memory; try again once that link works",
			proxy->config.rank, seconds, (int)rank, proxy->config.hosts[rank]);
	}
	if (__atomic_load_n(&proxy->ring->lost.words[0], __ATOMIC_ACQUIRE))
		return mori_log_error(
			EHOSTUNREACH,
			"rank %d has lost %s; what it had sent may still land, so only new symmetric memory can go on",
			proxy->config.rank, proxy->first_loss);
	return 0;
}

void mori_proxy_allow_stall(struct mori_proxy *proxy, double seconds)
{
	if (proxy)
		__atomic_store_n(&proxy->stall_limit,
				 MAX(proxy->stall_limit, (int64_t)(seconds * MORI_SECOND)),
				 __ATOMIC_RELAXED);
}

void mori_proxy_report_death(struct mori_proxy *proxy, int rank)
{
	/* TCP reports the death itself, after the peer's last bytes. */
	if (proxy->config.device->rdma)
		__atomic_fetch_or(&proxy->dead, UINT64_C(1) << rank, __ATOMIC_RELAXED);
}

struct mori_proxy_counts mori_proxy_counts(const struct mori_proxy *proxy)
{
	return (struct mori_proxy_counts){
		__atomic_load_n(&proxy->counts.commands, __ATOMIC_RELAXED),
		__atomic_load_n(&proxy->counts.put_bytes, __ATOMIC_RELAXED),
		__atomic_load_n(&proxy->counts.got_bytes, __ATOMIC_RELAXED),
	};
}
