/* The proxy's thread: one loop that never waits for a peer. */
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "runtime/base/clock.h"
#include "runtime/base/numa.h"
#include "runtime/base/thread.h"
#include "runtime/proxy/state.h"

/* Neither a GPU nor a NIC wakes the thread, so it sleeps only after idling a while, and briefly. */
#define HARDWARE_SPIN (200 * MORI_MILLISECOND)
#define SOFTWARE_SPIN (20 * MORI_MICROSECOND)
#define SHORTEST_SLEEP (20 * MORI_MICROSECOND)
#define LONGEST_SLEEP MORI_MILLISECOND
#define DOORBELL_SLEEP MORI_SECOND
#define TIMER_SLACK (5 * MORI_MICROSECOND)
#define INSPECT_EVERY (20 * MORI_MILLISECOND)
#define LAST_ROUNDS 64

static void publish(uint64_t *word, uint64_t value)
{
	if (value != __atomic_load_n(word, __ATOMIC_RELAXED))
		__atomic_store_n(word, value, __ATOMIC_RELEASE);
}

/* Works out how far the commands have got, from each busy peer's oldest. */
static void publish_marks(struct mori_proxy *proxy)
{
	uint64_t done = proxy->taken, delivered = done, drained = done;

	mori_each_rank(rank, &proxy->busy) {
		const struct mori_flow *flows = proxy->peers[rank]->flows;
		uint64_t oldest = MIN(flows[MORI_ORDERED].oldest, flows[MORI_URGENT].oldest);

		if (oldest < drained) {
			drained = oldest;
			publish(&proxy->undrained, rank);
		}
		if (mori_rank_set_has(&proxy->suspended, rank))
			continue;
		delivered = MIN(delivered, oldest);
		if (flows[MORI_ORDERED].oldest < done) {
			done = flows[MORI_ORDERED].oldest;
			proxy->slowest = rank;
		}
	}
	publish(&proxy->ring->done, done);
	publish(&proxy->delivered, delivered);
	publish(&proxy->drained, drained);
	proxy->marks_stale = false;
}

/* Tells the kernels what has finished for @peers. */
static void publish_done(struct mori_proxy *proxy, const struct mori_rank_set *peers)
{
	if (proxy->unflushed_reads && mori_own_heap_flush(proxy))
		mori_proxy_lose_all(proxy, mori_last_error());
	mori_each_rank(rank, peers) {
		struct mori_proxy_peer *peer = proxy->peers[rank];

		if (!peer->alive)
			continue;
		mori_proxy_retire(proxy, peer);
		publish(&proxy->ring->peer_done[rank],
			MIN(peer->flows[MORI_ORDERED].oldest, proxy->taken));
	}
	publish_marks(proxy);
}

static int count_sharers(const struct mori_proxy *proxy)
{
	int count = 0;

	for (int i = 0; i * 64 < proxy->config.ranks; i++)
		count += __builtin_popcountll(proxy->ordered.words[i] & ~proxy->suspended.words[i]);
	return count;
}

/* Round robin, starting after the last peer that sent. One that cannot send awaits a completion. */
static int serve_peers(struct mori_proxy *proxy)
{
	struct mori_rank_set served = proxy->ready, left = served;
	uint32_t rank = proxy->send_turn;
	int work = 0;

	proxy->sharers = count_sharers(proxy);
	while ((rank = mori_rank_after(&left, rank)) < MORI_MAX_RANKS) {
		int sent = mori_proxy_send(proxy, proxy->peers[rank]);

		mori_rank_set_remove(&left, rank);
		if (sent)
			proxy->send_turn = rank;
		else
			mori_rank_set_remove(&proxy->ready, rank);
		work += sent;
	}
	publish_done(proxy, &served);
	return work;
}

/* A peer's last messages may have arrived on another QP than the one that failed first. */
static void lose_dying(struct mori_proxy *proxy)
{
	for (int i = 0; i < LAST_ROUNDS + proxy->config.ranks &&
			mori_proxy_poll_cq(proxy) + mori_proxy_read_messages(proxy);
	     i++)
		mori_proxy_finish_messages(proxy);
	publish_done(proxy, &proxy->dying);
	mori_each_rank(rank, &proxy->dying)
		mori_proxy_lose(proxy, proxy->peers[rank], proxy->peers[rank]->cause);
}

/* Returns whether anything happened. */
static bool progress(struct mori_proxy *proxy)
{
	uint64_t activity = proxy->cq->activity;
	int work = mori_proxy_poll_cq(proxy);

	if (!mori_rank_set_is_empty(&proxy->dying))
		lose_dying(proxy);
	work += mori_proxy_read_messages(proxy);
	work += mori_proxy_take_commands(proxy);
	if (proxy->marks_stale || !mori_rank_set_is_empty(&proxy->ready))
		work += serve_peers(proxy);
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
	if ((!overdue && (mori_rank_set_has(&proxy->suspended, peer->rank) ||
			  now - peer->progress_at <= limit)) ||
	    mori_proxy_may_land(peer))
		return;
	snprintf(why, sizeof(why), "it has not answered in %g s",
		 overdue ? proxy->config.op_timeout : (double)limit / MORI_SECOND);
	if (overdue)
		mori_rank_set_add_atomic(&proxy->ring->status.late, peer->rank);
	mori_proxy_lose(proxy, peer, why);
}

/* TCP may retry for many minutes, and a NIC whose device has failed reports nothing. */
static void inspect(struct mori_proxy *proxy, int64_t now)
{
	struct mori_rank_set dead = mori_rank_set_load(&proxy->dead);

	if (mori_net_check(proxy->config.device) == -ENODEV)
		mori_proxy_lose_all(proxy, "the NIC has failed");
	/* An idle QP never notices that its peer has gone. */
	mori_each_rank(rank, &dead)
		mori_proxy_lose_soon(proxy, proxy->peers[rank], "its process has ended");
	mori_each_rank(rank, &proxy->busy)
		check_deadlines(proxy, proxy->peers[rank], now);
	publish(&proxy->ring->slowest, proxy->slowest);
	mori_proxy_hurry_acks(proxy);
	proxy->inspected_at = now;
}

/*
 * CPU kernels ring the doorbell, and sockets wake the thread, so it can sleep long. The first sleep
 * is short: kernels use no fence, and one may have posted just before it could see the doorbell.
 */
static void sleep_until_woken(struct mori_proxy *proxy)
{
	struct pollfd polled[] = { { proxy->doorbell, POLLIN },
				   { proxy->cq->progress_fd, POLLIN } };
	bool armed =
		__atomic_exchange_n(&proxy->ring->doorbell, proxy->doorbell + 1, __ATOMIC_SEQ_CST);
	bool has_deadlines = !mori_rank_set_is_empty(&proxy->busy) ||
			     !mori_rank_set_is_empty(&proxy->ack_can_wait);
	struct timespec nap = mori_timespec(!armed	    ? LONGEST_SLEEP
					    : has_deadlines ? INSPECT_EVERY
							    : DOORBELL_SLEEP);
	eventfd_t rings;

	if (ppoll(polled, ARRAY_SIZE(polled), &nap, NULL) > 0 && polled[0].revents)
		eventfd_read(proxy->doorbell, &rings);
}

/* On a software device, spinning would take the CPU that moves the bytes. */
static void idle_wait(struct mori_proxy *proxy, int64_t idle)
{
	struct pollfd incoming = { .fd = proxy->cq->progress_fd, .events = POLLIN };
	struct timespec nap = { .tv_nsec = MIN(MAX(idle / 2, SHORTEST_SLEEP), LONGEST_SLEEP) };

	if (idle > SOFTWARE_SPIN && proxy->doorbell >= 0)
		sleep_until_woken(proxy);
	else if (idle > (proxy->config.device->software ? SOFTWARE_SPIN : HARDWARE_SPIN))
		ppoll(&incoming, 1, &nap, NULL);
	else if (idle > SOFTWARE_SPIN || proxy->config.device->software)
		sched_yield();
}

void mori_proxy_turn(struct mori_proxy *proxy)
{
	bool worked = progress(proxy);
	int64_t now = mori_now();

	if (worked) {
		proxy->worked_at = now;
		publish(&proxy->ring->doorbell, 0);
	}
	if (now - proxy->inspected_at > INSPECT_EVERY)
		inspect(proxy, now);
	else if (!worked)
		idle_wait(proxy, now - proxy->worked_at);
}

static void *run(void *argument)
{
	struct mori_proxy *proxy = argument;
	cpu_set_t allowed;

	prctl(PR_SET_TIMERSLACK, TIMER_SLACK);
	if (!sched_getaffinity(0, sizeof(allowed), &allowed))
		mori_numa_run_on(proxy->config.device->numa, &allowed);
	while (!__atomic_load_n(&proxy->stop, __ATOMIC_ACQUIRE))
		mori_proxy_turn(proxy);
	mori_proxy_finish_messages(proxy);
	return NULL;
}

static void wake(const struct mori_proxy *proxy)
{
	if (proxy->doorbell >= 0)
		eventfd_write(proxy->doorbell, 1);
}

int mori_proxy_start(struct mori_proxy *proxy)
{
	int err;

	proxy->stop = false;
	err = mori_thread_start(&proxy->thread, "mori-proxy", run, proxy);
	proxy->running = !err;
	return err;
}

void mori_proxy_stop(struct mori_proxy *proxy)
{
	if (!proxy->running)
		return;
	__atomic_store_n(&proxy->stop, true, __ATOMIC_RELEASE);
	wake(proxy);
	pthread_join(proxy->thread, NULL);
	proxy->running = false;
}

/* Waits until @mark, a ticket that the proxy advances, passes every command posted so far. */
static bool await_commands(const struct mori_proxy *proxy, const uint64_t *mark, double seconds)
{
	int64_t deadline = mori_deadline_in(seconds);
	struct timespec nap = { .tv_nsec = 10 * SHORTEST_SLEEP };
	uint64_t end = MORI_NO_COMMAND;

	wake(proxy);
	for (;;) {
		uint64_t taken;

		if (end == MORI_NO_COMMAND && mori_proxy_ring_is_empty(proxy, &taken))
			end = taken;
		if (__atomic_load_n(mark, __ATOMIC_ACQUIRE) >= end)
			return true;
		if (mori_deadline_passed(deadline))
			return false;
		nanosleep(&nap, NULL);
		nap.tv_nsec = MIN(nap.tv_nsec * 5 / 4, INSPECT_EVERY);
	}
}

void mori_proxy_linger(struct mori_proxy *proxy, double seconds)
{
	if (proxy && proxy->running)
		await_commands(proxy, &proxy->delivered, seconds);
}

int mori_drain_is_busy(int rank, double seconds, int peer, const char *host)
{
	return mori_log_error(
		EBUSY,
		"rank %d: after %g s, earlier data is still on its way to rank %d on %s, and could land in the new memory; try again once that link works",
		rank, seconds, peer, host);
}

int mori_drain_has_lost(int rank, const char *loss)
{
	return mori_log_error(
		EHOSTUNREACH,
		"rank %d has lost %s; what it had sent may still land, so only new symmetric memory can go on",
		rank, loss);
}

int mori_proxy_drain(struct mori_proxy *proxy, double seconds)
{
	const struct mori_proxy_peer *lost;

	if (!proxy)
		return 0;
	if (!await_commands(proxy, &proxy->drained, seconds)) {
		uint64_t rank = __atomic_load_n(&proxy->undrained, __ATOMIC_RELAXED);

		return mori_drain_is_busy(proxy->config.rank, seconds, (int)rank,
					  proxy->config.hosts[rank]);
	}
	lost = __atomic_load_n(&proxy->first_lost, __ATOMIC_ACQUIRE);
	return lost ? mori_drain_has_lost(proxy->config.rank, lost->loss) : 0;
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
	if (proxy->config.device->rdma && mori_rank_set_has(&proxy->config.peers, rank))
		mori_rank_set_add_atomic(&proxy->dead, rank);
}

struct mori_proxy_counts mori_proxy_counts(const struct mori_proxy *proxy)
{
	return (struct mori_proxy_counts){
		__atomic_load_n(&proxy->counts.commands, __ATOMIC_RELAXED),
		__atomic_load_n(&proxy->counts.put_bytes, __ATOMIC_RELAXED),
		__atomic_load_n(&proxy->counts.got_bytes, __ATOMIC_RELAXED),
	};
}
