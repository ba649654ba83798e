/*
 * Polling. The first thread that waits drives the engine, so that it sees its completion without a
 * wakeup. Later waiters sleep as followers. The progress thread drives when no waiter has for a
 * while.
 */
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "runtime/io/peer.h"

#define PARK_TIME MORI_MILLISECOND
#define DEVICE_SPIN (2 * MORI_MILLISECOND)
/* A wait for a device spins this long before yielding, which costs more than a short copy. */
#define DEVICE_NO_YIELD (200 * MORI_MICROSECOND)
#define TCP_SPIN (100 * MORI_MICROSECOND)
#define GPU_SLEEP (50 * MORI_MICROSECOND)
#define OVERDUE_COPY_WAIT MORI_SECOND
#define YIELDS_FOR_CONTENDERS 16

struct mori_io_follower {
	LIST_ENTRY(mori_io_follower) link;
	const struct mori_io_status *status;
	pthread_cond_t wake;
};

void mori_io_wake(struct mori_io_wakeup *wakeup)
{
	if (wakeup->asleep)
		eventfd_write(wakeup->fd, 1);
	wakeup->asleep = false;
	wakeup->signaled = true;
}

void mori_io_wake_poller(struct mori_io_engine *engine)
{
	if (engine->driven)
		mori_io_wake(&engine->driver_wakeup);
	else if (!engine->parked)
		mori_io_wake(&engine->progress_wakeup);
}

void mori_io_wake_waiters(struct mori_io_engine *engine, const struct mori_io_status *ended)
{
	struct mori_io_follower *follower;

	if (engine->driven == ended)
		mori_io_wake(&engine->driver_wakeup);
	LIST_FOREACH(follower, &engine->followers, link)
		if (follower->status == ended)
			pthread_cond_signal(&follower->wake);
}

void mori_io_sleep(struct mori_io_engine *engine, struct mori_io_wakeup *wakeup, struct pollfd *fds,
		   size_t count, int64_t deadline)
{
	int64_t left = deadline - mori_now();
	struct timespec timeout = mori_timespec(MAX(left, 0));
	eventfd_t count_read;

	fds[0] = (struct pollfd){ wakeup->fd, POLLIN };
	wakeup->asleep = true;
	mori_io_unlock(engine);
	ppoll(fds, count, &timeout, NULL);
	if (fds[0].revents)
		eventfd_read(wakeup->fd, &count_read);
	mori_io_lock(engine);
	wakeup->asleep = false;
}

/* Only TCP needs polling at the target, and only once a client has opened a path. */
static bool needs_polling(const struct mori_io_engine *engine, int rail)
{
	return engine->rails[rail].requests ||
	       (rail == MORI_IO_TCP_RAIL && engine->tcp_paths_served);
}

static bool poll_once(struct mori_io_engine *engine)
{
	bool any = mori_io_copiers_poll(engine);

	for (int r = 0; r < engine->rail_count; r++)
		if (needs_polling(engine, r))
			any |= mori_io_rail_poll(engine, &engine->rails[r]);
	if (any)
		mori_io_path_sets_pump(engine);
	return any;
}

/* How long to spin after the last activity. A software NIC needs the CPU for itself. */
static int64_t spin_time(const struct mori_io_engine *engine)
{
	if (engine->tuning.never_spin)
		return 0;
	if (!LIST_EMPTY(&engine->copiers))
		return DEVICE_SPIN;
	for (int r = MORI_IO_FIRST_NIC; r < engine->rail_count; r++)
		if (engine->rails[r].requests)
			return engine->rails[r].device->software ? 0 : DEVICE_SPIN;
	return needs_polling(engine, MORI_IO_TCP_RAIL) ? TCP_SPIN : 0;
}

/* A mutex is not fair: without this, the polling thread would take it straight back. */
static void yield_lock(struct mori_io_engine *engine, bool yield)
{
	mori_io_unlock(engine);
	if (yield)
		sched_yield();
	for (int i = 0; i < YIELDS_FOR_CONTENDERS && engine->contenders; i++)
		sched_yield();
	pthread_mutex_lock(&engine->lock);
}

static void sleep_until_activity(struct mori_io_engine *engine, struct mori_io_wakeup *wakeup,
				 int64_t deadline)
{
	struct pollfd fds[1 + MORI_IO_MAX_RAILS];
	size_t count = 1;

	for (int r = 0; r < engine->rail_count; r++) {
		if (!needs_polling(engine, r))
			continue;
		mori_net_arm(engine->rails[r].cq);
		fds[count++] = (struct pollfd){ engine->rails[r].cq->wait_fd, POLLIN };
	}
	if (poll_once(engine))
		return;
	if (!LIST_EMPTY(&engine->copiers))
		deadline = MIN(deadline, mori_now() + GPU_SLEEP);
	mori_io_sleep(engine, wakeup, fds, count, deadline);
}

/* Follows a poll that found @activity or did not. */
static void pause_polling(struct mori_io_engine *engine, struct mori_io_wakeup *wakeup,
			  bool activity, int64_t *activity_at, int64_t deadline)
{
	int64_t now = mori_now(), spin = spin_time(engine);

	if (activity)
		*activity_at = now;
	if (activity || now - *activity_at < spin)
		yield_lock(engine, !activity && (spin != DEVICE_SPIN ||
						 now - *activity_at > DEVICE_NO_YIELD));
	else
		sleep_until_activity(engine, wakeup, deadline);
}

void *mori_io_progress_main(void *argument)
{
	struct mori_io_engine *engine = argument;
	int64_t activity_at = 0;
	struct pollfd wakeup;

	mori_io_lock(engine);
	while (!engine->stopping) {
		struct mori_io_status *copy = TAILQ_FIRST(&engine->host_copies);
		int64_t now = mori_now();

		engine->parked = engine->driven || now - engine->driven_at < PARK_TIME;
		if (copy) {
			mori_io_dequeue(copy);
			mori_io_host_copy(copy);
		} else if (engine->parked) {
			/* A waiter that drives for long wakes this thread when it stops. */
			engine->parked_long = now - engine->driven_at > PARK_TIME;
			mori_io_sleep(engine, &engine->progress_wakeup, &wakeup, 1,
				      now + (engine->parked_long ? MORI_SECOND : PARK_TIME));
		} else {
			pause_polling(engine, &engine->progress_wakeup, poll_once(engine),
				      &activity_at, now + MORI_SECOND);
		}
	}
	mori_io_unlock(engine);
	return NULL;
}

static bool in_progress(const struct mori_io_status *status)
{
	return atomic_load_explicit(&status->result, memory_order_acquire) == -EINPROGRESS;
}

static void drive(struct mori_io_engine *engine, const struct mori_io_status *status,
		  int64_t deadline)
{
	int64_t activity_at = engine->driven_at = mori_now();

	/* Two sleepers would take each other's events. */
	mori_io_wake_poller(engine);
	engine->driven = status;
	while (in_progress(status) && !mori_deadline_passed(deadline)) {
		bool activity = poll_once(engine);

		if (in_progress(status))
			pause_polling(engine, &engine->driver_wakeup, activity, &activity_at,
				      deadline);
	}
	engine->driven = NULL;
	engine->driven_at = mori_now();
	if (engine->parked_long)
		mori_io_wake(&engine->progress_wakeup);
}

static void follow(struct mori_io_engine *engine, const struct mori_io_status *status,
		   int64_t deadline)
{
	struct mori_io_follower self = { .status = status };

	mori_condition_init(&self.wake);
	LIST_INSERT_HEAD(&engine->followers, &self, link);
	while (engine->driven && in_progress(status) && mori_io_await(engine, &self.wake, deadline))
		;
	LIST_REMOVE(&self, link);
	pthread_cond_destroy(&self.wake);
}

static int wait_until(struct mori_io_status *status, int64_t deadline)
{
	struct mori_io_engine *engine = status->engine;

	if (!in_progress(status))
		return status->result;
	mori_io_lock(engine);
	if (mori_deadline_passed(deadline)) {
		if (!engine->driven)
			poll_once(engine);
	} else {
		if (engine->driven)
			follow(engine, status, deadline);
		if (!engine->driven && in_progress(status))
			drive(engine, status, deadline);
		if (!engine->driven && !LIST_EMPTY(&engine->followers))
			pthread_cond_signal(&LIST_FIRST(&engine->followers)->wake);
	}
	mori_io_unlock(engine);
	return status->result;
}

/* A copy on a hung GPU cannot be failed for good, and yet the wait must end. */
static int wait_to_the_end(struct mori_io_status *status)
{
	int result = status->result;

	for (bool overdue = false; result == -EINPROGRESS && !overdue;) {
		overdue = status->overdue;
		result = wait_until(status, mori_now() + OVERDUE_COPY_WAIT);
	}
	return result;
}

int mori_io_status_wait_all(struct mori_io_status *const *statuses, size_t count, int timeout_ms)
{
	int64_t now = timeout_ms < 0 ? 0 : mori_now(), timeout = timeout_ms * MORI_MILLISECOND;
	int outcome = 0;

	for (size_t i = 0; i < count; i++)
		if (!statuses || !statuses[i])
			return mori_log_error(EINVAL, "status %zu is NULL", i);
	for (size_t i = 0; i < count; i++)
		if (in_progress(statuses[i]))
			mori_io_transfer_extend(statuses[i], now, timeout);
	for (size_t i = 0; i < count; i++) {
		int result = timeout_ms < 0 ? wait_to_the_end(statuses[i])
					    : wait_until(statuses[i], now + timeout);

		if (result && (!outcome || outcome == -EINPROGRESS))
			outcome = result;
	}
	return outcome;
}

int mori_io_status_wait(struct mori_io_status *status, int timeout_ms)
{
	return mori_io_status_wait_all(&status, 1, timeout_ms);
}
