/* Monotonic time in nanoseconds. A deadline is a point on that clock. */
#ifndef MORI_BASE_CLOCK_H
#define MORI_BASE_CLOCK_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define MORI_MICROSECOND INT64_C(1000)
#define MORI_MILLISECOND INT64_C(1000000)
#define MORI_SECOND INT64_C(1000000000)

static inline int64_t mori_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * MORI_SECOND + now.tv_nsec;
}

/* For times that another machine acts on: NTP does not change this clock's rate. */
static inline int64_t mori_raw_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC_RAW, &now);
	return now.tv_sec * MORI_SECOND + now.tv_nsec;
}

static inline struct timespec mori_timespec(int64_t time)
{
	return (struct timespec){ time / MORI_SECOND, time % MORI_SECOND };
}

static inline int64_t mori_deadline_in(double seconds)
{
	return mori_now() + (int64_t)((seconds < -1e9  ? -1e9
				       : seconds < 1e9 ? seconds
						       : 1e9) *
				      1e9);
}

static inline bool mori_deadline_passed(int64_t deadline)
{
	return mori_now() >= deadline;
}

/* For poll(): rounded up, so that waking means the deadline has passed. */
static inline int mori_deadline_ms(int64_t deadline)
{
	int64_t left = (deadline - mori_now() + MORI_MILLISECOND - 1) / MORI_MILLISECOND;

	return left < 0 ? 0 : left > INT_MAX ? INT_MAX : (int)left;
}

#endif
