/* Time that passes without being waited for, so that deadlines cost nothing. */
#include <poll.h>
#include <stdatomic.h>

#include "runtime/base/clock.h"
#include "tests/fuzz/fuzz.h"

#define TICK (5 * MORI_MILLISECOND)

static _Atomic int64_t now, skipped;
static _Thread_local bool hurried;

void fuzz_hurry(void)
{
	hurried = true;
	now = MORI_SECOND;
}

void fuzz_skip_time(int64_t nanoseconds)
{
	skipped += nanoseconds;
}

WRAP(clock_gettime, int, clockid_t kind, struct timespec *time)
{
	int64_t reading;

	if (real_clock_gettime(kind, time))
		return -1;
	if (kind != CLOCK_MONOTONIC && kind != CLOCK_MONOTONIC_RAW)
		return 0;
	reading = now ? atomic_fetch_add(&now, hurried ? TICK : 0)
		      : time->tv_sec * MORI_SECOND + time->tv_nsec + skipped;
	*time = mori_timespec(reading);
	return 0;
}

WRAP(poll, int, struct pollfd *fds, nfds_t count, int milliseconds)
{
	int ready = real_poll(fds, count, hurried ? 0 : milliseconds);

	if (hurried && !ready)
		now += milliseconds * MORI_MILLISECOND;
	return ready;
}
