/*
 * Events in kernels. Each wave has a ring of its own, so an event is a look at the clock and two
 * stores that nothing waits for. With tracing off, it is one look at shared memory.
 *
 * mori_trace_load(), a barrier, mori_trace_enter(), any other calls, mori_trace_leave().
 * Lane 0 of a wave records, so it must be among the lanes that make a call.
 */
#ifndef MORI_KERNELS_TRACE_H
#define MORI_KERNELS_TRACE_H

#include "kernels/comm/trace_args.h"
#include "kernels/device.h"

#define MORI_TRACE_BLOCK_WAVES (MORI_MAX_THREADS / 32)

/* bench/scripts/trace-cost builds the kernels without events, to learn what they cost when they are
 * off. */
#ifndef MORI_TRACE_BUILT
#define MORI_TRACE_BUILT 1
#endif

struct mori_trace_pen {
	MORI_GLOBAL struct mori_trace_event *ring; /* NULL for a wave that has none */
	MORI_GLOBAL uint64_t *counter;
	uint64_t count;
	uint32_t room, step;
};

/* In the block's shared memory. */
struct mori_tracer {
	MORI_GLOBAL struct mori_trace_buffer *buffer; /* NULL if tracing is off */
	struct mori_trace_pen pens[MORI_TRACE_BLOCK_WAVES];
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
	return MORI_TRACE_BUILT && tracer->buffer;
}

MORI_INLINE uint32_t mori_trace_track(struct mori_thread self)
{
	return self.block * mori_waves(self) + mori_wave(self);
}

MORI_INLINE void mori_trace_store(MORI_GLOBAL struct mori_trace_event *event, uint64_t time,
				  uint32_t track, uint32_t slot, enum mori_mark mark)
{
	event->time = time;
	event->what = track << 16 | slot << 2 | mark;
}

MORI_INLINE void mori_trace_put(struct mori_tracer *tracer, struct mori_thread self, uint64_t time,
				uint32_t slot, enum mori_mark mark)
{
	struct mori_trace_pen *pen = &tracer->pens[mori_wave(self)];

	if (!pen->ring || slot == MORI_TRACE_NO_STEP)
		return;
	mori_trace_store(&pen->ring[pen->count & (pen->room - 1)], time, mori_trace_track(self),
			 slot, mark);
	*pen->counter = ++pen->count;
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
	struct mori_trace_pen *pen = &tracer->pens[mori_wave(self)];
	uint32_t track = mori_trace_track(self), waves = self.blocks * mori_waves(self);
	uint64_t now;

	if (!mori_trace_records(tracer, self))
		return;
	now = mori_clock();
	pen->step = MORI_TRACE_NO_STEP;
	pen->ring = 0;
	if (track >= buffer->waves) {
		if (track == waves - 1)
			buffer->waves_wanted = waves;
		return;
	}
	pen->room = buffer->room;
	pen->ring = buffer->events + (uint64_t)track * pen->room;
	pen->counter = buffer->counts + track;
	pen->count = *pen->counter;
	mori_trace_put(tracer, self, now, slot, MORI_MARK_BEGIN);
}

MORI_INLINE void mori_trace_mark(struct mori_tracer *tracer, struct mori_thread self, uint32_t slot,
				 enum mori_mark mark)
{
	if (mori_trace_records(tracer, self))
		mori_trace_put(tracer, self, mori_clock(), slot, mark);
}

/* One look at the clock ends the step before, if there is one, and begins this one. */
MORI_INLINE void mori_trace_step(struct mori_tracer *tracer, struct mori_thread self, uint32_t slot)
{
	struct mori_trace_pen *pen = &tracer->pens[mori_wave(self)];
	uint64_t now;

	if (!mori_trace_records(tracer, self))
		return;
	now = mori_clock();
	mori_trace_put(tracer, self, now, pen->step, MORI_MARK_END);
	mori_trace_put(tracer, self, now, slot, MORI_MARK_BEGIN);
	pen->step = slot;
}

MORI_INLINE void mori_trace_leave(struct mori_tracer *tracer, struct mori_thread self,
				  uint32_t slot)
{
	uint64_t now;

	if (!mori_trace_records(tracer, self))
		return;
	now = mori_clock();
	mori_trace_put(tracer, self, now, tracer->pens[mori_wave(self)].step, MORI_MARK_END);
	mori_trace_put(tracer, self, now, slot, MORI_MARK_END);
}

/* For any thread: @count places in a row in the ring of @peer, of which this gives the first. */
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
