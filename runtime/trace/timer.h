/* A device's clock: reading it against the host's, and holding a stream for a time. */
#ifndef MORI_TRACE_TIMER_H
#define MORI_TRACE_TIMER_H

#include "runtime/gpu/gpu.h"

/* Starts zeroed. */
struct mori_timer {
	struct mori_gpu *gpu;
	void *module, *stream;
	struct mori_gpu_kernel kernel;
	uint64_t *shown;
};

/* One moment on both clocks. */
struct mori_clock_reading {
	uint64_t device;
	int64_t host;
};

/** mori_timer_open() - close it even if this fails */
int mori_timer_open(struct mori_timer *timer, struct mori_gpu *gpu);
void mori_timer_close(struct mori_timer *timer);

/** mori_timer_delay() - keep one wave of the device busy on @stream */
int mori_timer_delay(const struct mori_timer *timer, double seconds, void *stream);

/** mori_timer_read() - read both clocks; the host's time is late by one store's latency */
int mori_timer_read(struct mori_timer *timer, struct mori_clock_reading *reading);

#endif
