/* The proxy's thread: one loop that never waits for a peer. */
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>

#include "runtime/base/clock.h"
#include "runtime/base/numa.h"
#include "runtime/proxy/state.h"

/* Nothing wakes it for a command or a letter, so it naps only when it has been idle a while. */
#define HARDWARE_SPIN (200 * MORI_MILLISECOND)
#define SOFTWARE_SPIN (20 * MORI_MICROSECOND)
#define SHORTEST_NAP (20 * MORI_MICROSECOND)
#define LONGEST_NAP MORI_MILLISECOND
#define TIMER_SLACK (5 * MORI_MICROSECOND)
#define INSPECT_EVERY (20 * MORI_MILLISECOND)
#define HELD_TOO_LONG MORI_SECOND
#define DRAIN_SECONDS 2.0

void mori_proxy_lose(struct mori_proxy *proxy, uint64_t peers, const char *why)
{
	const struct mori_proxy_config *config = &proxy->config;
	char text[sizeof(proxy->first_loss)];

	mori_each_bit(rank, peers & proxy->alive) {
		struct mori_proxy_peer *peer = &proxy->peers[rank];

		snprintf(text, sizeof(text), "rank %d on %s, through %s: %s", peer->rank,
			 config->hosts[rank], config->device->name, why);
		if (proxy->alive == config->peers)
			MORI_COPY_TEXT(proxy->first_loss, text);
		/* A receipt may be all that is left when a peer ends in good order. */
		mori_log(proxy->busy >> rank & 1 ? MORI_LOG_ERROR : MORI_LOG_DEBUG,
			 "rank %d: lost %s", config->rank, text);
		for (struct mori_lane *lane = peer->lanes; lane < peer->lanes + config->lanes;
		     lane++) {
			mori_net_queue_destroy(lane->queue);
			lane->queue = NULL;
			while (lane->completed != lane->posted)
				proxy->flying_bytes -=
					lane->chains[lane->completed++ % MORI_PROXY_DEPTH].bytes;
		}
		peer->first = MORI_NO_TICKET;
		proxy->alive &= ~(UINT64_C(1) << rank);
	}
	proxy->busy &= proxy->alive;
	__atomic_store_n(&proxy->ring->lost, config->peers & ~proxy->alive, __ATOMIC_RELEASE);
}

static void publish_done(struct mori_proxy *proxy)
{
	uint64_t done = proxy->taken;

	if (proxy->unflushed_reads && mori_landing_flush(proxy))
		mori_proxy_lose(proxy, proxy->alive, mori_last_error());
	mori_each_bit(rank, proxy->busy) {
		uint64_t oldest = mori_proxy_oldest(proxy, &proxy->peers[rank]);

		if (oldest == MORI_NO_TICKET)
			proxy->busy &= ~(UINT64_C(1) << rank);
		done = MIN(done, oldest);
	}
	if (done != __atomic_load_n(&proxy->ring->done, __ATOMIC_RELAXED))
		__atomic_store_n(&proxy->ring->done, done, __ATOMIC_RELEASE);
}

/* Whoever comes after the last to send goes first, so that a full window starves none. */
static int serve_peers(struct mori_proxy *proxy)
{
	uint64_t later = ~UINT64_C(1) << proxy->turn;
	const uint64_t turns[] = { proxy->busy & later, proxy->busy & ~later };
	int work = 0;

	for (size_t i = 0; i < ARRAY_SIZE(turns); i++) {
		mori_each_bit(rank, turns[i] & proxy->alive) {
			int sent;

			work += mori_proxy_read_receipt(proxy, &proxy->peers[rank]);
			sent = mori_proxy_send(proxy, &proxy->peers[rank]);
			if (sent)
				proxy->turn = rank;
			work += sent;
		}
	}
	return work;
}

/* Returns whether anything happened. */
static bool go_round(struct mori_proxy *proxy)
{
	uint64_t activity = proxy->cq->activity;
	int work = mori_proxy_reap(proxy);

	work += mori_proxy_read_letters(proxy);
	work += mori_proxy_take_commands(proxy);
	work += serve_peers(proxy);
	publish_done(proxy);
	return work || activity != proxy->cq->activity;
}

/* TCP may retry for many minutes, and a NIC whose device has failed reports nothing. */
static void inspect(struct mori_proxy *proxy, int64_t now)
{
	char why[64];

	if (mori_net_check(proxy->config.device) == -ENODEV)
		mori_proxy_lose(proxy, proxy->alive, "the NIC has failed");
	mori_each_bit(rank, proxy->busy) {
		struct mori_proxy_peer *peer = &proxy->peers[rank];

		if (peer->moved)
			peer->moved_at = now;
		peer->moved = false;
		if (now - peer->moved_at <= proxy->config.timeout * MORI_SECOND)
			continue;
		snprintf(why, sizeof(why), "it has not answered for %g s", proxy->config.timeout);
		mori_proxy_lose(proxy, UINT64_C(1) << rank, why);
	}
}

/* Where the CPU moves the bytes, spinning would take its time. */
static void rest(const struct mori_proxy *proxy, int64_t idle)
{
	struct pollfd incoming = { .fd = proxy->cq->progress_fd, .events = POLLIN };
	struct timespec nap = { .tv_nsec = MIN(MAX(idle / 2, SHORTEST_NAP), LONGEST_NAP) };

	if (idle > (proxy->config.device->software ? SOFTWARE_SPIN : HARDWARE_SPIN))
		ppoll(&incoming, 1, &nap, NULL);
	else if (idle > SOFTWARE_SPIN || proxy->config.device->software)
		sched_yield();
}

/* Kernels that waited meanwhile blame their peers, so the likely cause is said here. */
static void report_hold(const struct mori_proxy *proxy, int64_t held)
{
	if (held > HELD_TOO_LONG && mori_gpu_info(proxy->config.gpu)->kind != MORI_DEVICE_CPU)
		mori_log(
			held > proxy->config.timeout * MORI_SECOND / 2 ? MORI_LOG_ERROR
								       : MORI_LOG_WARN,
			"rank %d: its proxy stood still for %.1f s; while a kernel waits, the GPU's driver holds it if the program loads a module, frees memory, or copies to the host on the default stream",
			proxy->config.rank, held * 1e-9);
}

static void *run(void *argument)
{
	struct mori_proxy *proxy = argument;
	int64_t worked_at = mori_now(), inspected_at = worked_at;
	cpu_set_t allowed;

	prctl(PR_SET_NAME, "mori-proxy");
	prctl(PR_SET_TIMERSLACK, TIMER_SLACK);
	if (!sched_getaffinity(0, sizeof(allowed), &allowed))
		mori_numa_run_on(proxy->config.device->numa, &allowed);
	while (!__atomic_load_n(&proxy->stop, __ATOMIC_RELAXED)) {
		bool worked = go_round(proxy);
		int64_t now = mori_now();

		if (now - inspected_at > INSPECT_EVERY) {
			report_hold(proxy, now - inspected_at);
			inspect(proxy, inspected_at = now);
		}
		if (worked)
			worked_at = now;
		else
			rest(proxy, now - worked_at);
	}
	return NULL;
}

int mori_proxy_start(struct mori_proxy *proxy)
{
	sigset_t all, before;
	int err;

	/* The application's signals are for its own threads. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	err = pthread_create(&proxy->thread, NULL, run, proxy);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	proxy->running = !err;
	return err ? mori_log_errno(err, "start the proxy's thread") : 0;
}

void mori_proxy_stop(struct mori_proxy *proxy)
{
	if (!proxy->running)
		return;
	__atomic_store_n(&proxy->stop, true, __ATOMIC_RELAXED);
	pthread_join(proxy->thread, NULL);
	proxy->running = false;
}

static bool is_drained(const struct mori_proxy *proxy)
{
	uint64_t done = __atomic_load_n(&proxy->ring->done, __ATOMIC_ACQUIRE);
	const struct mori_ring_command *next = &proxy->ring->commands[done % MORI_RING_SLOTS];

	return __atomic_load_n(&next->tag, __ATOMIC_RELAXED) >> 32 != (uint32_t)(done + 1);
}

void mori_proxy_drain(struct mori_proxy *proxy)
{
	int64_t deadline = mori_deadline_in(DRAIN_SECONDS);

	while (proxy && proxy->running && !is_drained(proxy) && !mori_deadline_passed(deadline))
		nanosleep(&(struct timespec){ .tv_nsec = 10 * SHORTEST_NAP }, NULL);
}

struct mori_proxy_counts mori_proxy_counts(const struct mori_proxy *proxy)
{
	return (struct mori_proxy_counts){
		__atomic_load_n(&proxy->counts.commands, __ATOMIC_RELAXED),
		__atomic_load_n(&proxy->counts.put_bytes, __ATOMIC_RELAXED),
		__atomic_load_n(&proxy->counts.got_bytes, __ATOMIC_RELAXED),
	};
}
