/*
 * Events in kernels. Each wave has its own ring, so an event costs a clock read and two stores that
 * nothing waits for. With tracing off, it costs one load from shared memory.
 *
 * The order of calls is mori_trace_load(), a barrier, mori_trace_enter(), any others, and
 * mori_trace_leave(). Lane 0 of a wave records, so it must be among the lanes that make a call.
 */
#ifndef MORI_KERNELS_TRACE_H
#define MORI_KERNELS_TRACE_H

#include "kernels/comm/trace_args.h"
#include "kernels/device.h"

#define MORI_TRACE_BLOCK_WAVES (MORI_MAX_THREADS / 32)

/* bench/scripts/trace-cost builds kernels without events, to measure their cost. */
#ifndef MORI_TRACE_BUILT
#define MORI_TRACE_BUILT 1
#endif

struct mori_trace_cursor {
	MORI_GLOBAL struct mori_trace_event *ring; /* NULL if the wave has no ring */
	MORI_GLOBAL uint64_t *counter;
	uint64_t count;
	uint32_t room, step;
};

/* In the block's shared memory. */
struct mori_tracer {
	MORI_GLOBAL struct mori_trace_buffer *buffer; /* NULL if tracing is off */
	struct mori_trace_cursor cursors[MORI_TRACE_BLOCK_WAVES];
};

/* For one thread of the block. The switch is in memory, so it reaches a captured graph too. */
MORI_INLINE void mori_trace_load(struct mori_tracer *tracer, const struct mori_link *link)
{
	if (MORI_TRACE_BUILT)
		tracer->buffer =
			((MORI_GLOBAL const struct mori_sync *)(link->heap + link->sync))->trace;
}

MORI_INLINE bool mori_trace_is_on(const struct mori_tracer *tracer)
{
	return MORI_TRACE_BUILT && MORI_RARELY(tracer->buffer);
}

MORI_INLINE uint32_t mori_trace_track(struct mori_thread self)
{
	return self.block * mori_waves(self) + mori_wave(self);
}

MORI_INLINE void mori_trace_store(MORI_GLOBAL struct mori_trace_event *event, uint64_t time,
				  uint32_t track, uint32_t slot, enum mori_mark mark)
{
	event->time = time;
	event->what = (uint64_t)track << 16 | slot << 2 | mark;
}

MORI_INLINE void mori_trace_put(struct mori_tracer *tracer, struct mori_thread self, uint64_t time,
				uint32_t slot, enum mori_mark mark)
{
	struct mori_trace_cursor *cursor = &tracer->cursors[mori_wave(self)];

	if (!cursor->ring || slot == MORI_TRACE_NO_STEP)
		return;
	mori_trace_store(&cursor->ring[cursor->count & (cursor->room - 1)], time,
			 mori_trace_track(self), slot, mark);
	*cursor->counter = ++cursor->count;
}

MORI_INLINE bool mori_trace_records(const struct mori_tracer *tracer, struct mori_thread self)
{
	return mori_trace_is_on(tracer) && mori_lane(self) == 0;
}

/* Begins the span of the whole kernel. */
MORI_INLINE void mori_trace_enter(struct mori_tracer *tracer, struct mori_thread self,
				  uint32_t slot)
{
	MORI_GLOBAL struct mori_trace_buffer *buffer = tracer->buffer;
	struct mori_trace_cursor *cursor = &tracer->cursors[mori_wave(self)];
	uint32_t track = mori_trace_track(self), waves = self.blocks * mori_waves(self);
	uint64_t now;

	if (!mori_trace_records(tracer, self))
		return;
	now = mori_clock();
	cursor->step = MORI_TRACE_NO_STEP;
	cursor->ring = 0;
	if (track >= buffer->waves) {
		if (track == waves - 1)
			buffer->waves_wanted = waves;
		return;
	}
	cursor->room = buffer->room;
	cursor->ring = buffer->events + (uint64_t)track * cursor->room;
	cursor->counter = buffer->counts + track;
	cursor->count = *cursor->counter;
	mori_trace_put(tracer, self, now, slot, MORI_MARK_BEGIN);
}

MORI_INLINE void mori_trace_mark(struct mori_tracer *tracer, struct mori_thread self, uint32_t slot,
				 enum mori_mark mark)
{
	if (mori_trace_records(tracer, self))
		mori_trace_put(tracer, self, mori_clock(), slot, mark);
}

/* Ends the previous step, if any, and begins this one, with one clock read. */
MORI_INLINE void mori_trace_step(struct mori_tracer *tracer, struct mori_thread self, uint32_t slot)
{
	struct mori_trace_cursor *cursor = &tracer->cursors[mori_wave(self)];
	uint64_t now;

	if (!mori_trace_records(tracer, self))
		return;
	now = mori_clock();
	mori_trace_put(tracer, self, now, cursor->step, MORI_MARK_END);
	mori_trace_put(tracer, self, now, slot, MORI_MARK_BEGIN);
	cursor->step = slot;
}

MORI_INLINE void mori_trace_leave(struct mori_tracer *tracer, struct mori_thread self,
				  uint32_t slot)
{
	uint64_t now;

	if (!mori_trace_records(tracer, self))
		return;
	now = mori_clock();
	mori_trace_put(tracer, self, now, tracer->cursors[mori_wave(self)].step, MORI_MARK_END);
	mori_trace_put(tracer, self, now, slot, MORI_MARK_END);
}

/* For any thread: reserves @count consecutive entries in @peer's ring, and returns the first. */
MORI_INLINE uint64_t mori_trace_reserve(MORI_GLOBAL struct mori_trace_buffer *buffer, uint32_t peer,
					uint32_t count)
{
	return mori_atomic_add(&buffer->counts[buffer->waves + peer], count);
}

MORI_INLINE void mori_trace_about(MORI_GLOBAL struct mori_trace_buffer *buffer, uint32_t peer,
				  uint64_t place, uint64_t time, uint32_t slot, enum mori_mark mark)
{
	uint64_t ring = (uint64_t)(buffer->waves + peer) * buffer->room;

	mori_trace_store(&buffer->events[ring + (place & (buffer->room - 1))], time,
			 MORI_TRACE_PEER_TRACK + peer, slot, mark);
}

/* For any thread, with tracing on: this rank waited for @peer. */
MORI_INLINE void mori_trace_wait(const struct mori_tracer *tracer, enum mori_phase phase,
				 uint32_t peer, uint64_t since, uint64_t until)
{
	uint64_t place = mori_trace_reserve(tracer->buffer, peer, 2);
	uint32_t slot = MORI_TRACE_WAIT + (uint32_t)phase;

	mori_trace_about(tracer->buffer, peer, place, since, slot, MORI_MARK_BEGIN);
	mori_trace_about(tracer->buffer, peer, place + 1, until, slot, MORI_MARK_END);
}

#endif
