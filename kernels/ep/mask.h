/*
 * Dispatch and combine that carry on without a rank that misses its deadline.
 *
 * Such a rank may have reached some peers and not others, and may wake at any time and write on.
 * So nothing here rests on ranks agreeing: each writes only to parcels that are its own, and a
 * receiver takes those whose flag came. A call is three kernels: send, await, and take. The second
 * is one block, which decides on the mask for all the blocks of the third.
 *
 * A rank ends a call only with the flags of all that it writes to, which they set after they have
 * ended the call before. So two parcels for each pair are enough.
 */
#ifndef MORI_KERNELS_EP_MASK_H
#define MORI_KERNELS_EP_MASK_H

#include "kernels/comm/net_wait.h"
#include "kernels/ep/ep.h"
#include "kernels/ep/mask_args.h"

struct mask {
	const struct mori_mask_shape *shape;
	const struct mori_link *link;
	struct mori_crew *crew;
	enum mori_mask_call call;
	struct mori_thread self;
};

#define MASK_AT(op, field) ((op)->shape->control + offsetof(struct mori_mask_control, field))

MORI_INLINE MORI_GLOBAL struct mori_mask_control *mask_control(const struct mask *op)
{
	return (MORI_GLOBAL struct mori_mask_control *)(op->link->heap + op->shape->control);
}

MORI_INLINE enum mori_phase mask_phase(const struct mask *op)
{
	return op->call == MORI_MASK_DISPATCH ? MORI_PHASE_DISPATCH_ROWS : MORI_PHASE_COMBINE_ROWS;
}

MORI_INLINE uint32_t mask_slot(const struct mask *op)
{
	return op->call == MORI_MASK_DISPATCH ? MORI_TRACE_DISPATCH : MORI_TRACE_COMBINE;
}

/* For the kernels that send and take, during which the mask stands still. */
MORI_INLINE uint64_t mask_of(const struct mask *op)
{
	return mask_control(op)->masked;
}

/* For the kernel that awaits, whose threads add to it. */
MORI_INLINE uint64_t mask_so_far(const struct mask *op)
{
	return mori_flag_load(&mask_control(op)->masked);
}

/* Every kernel begins so. False if the rank has failed. */
MORI_INLINE bool mask_start(const struct mask *op, enum mori_trace_slot step)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op->link);
	bool ok;

	mori_crew_start(op->crew, op->link,
			op->call == MORI_MASK_DISPATCH ? &control->dispatches : &control->combines,
			op->self);
	ok = mori_crew_ok(op->crew);
	mori_trace_enter(&op->crew->tracer, op->self, mask_slot(op));
	mori_trace_step(&op->crew->tracer, op->self, step);
	return ok;
}

MORI_INLINE void mask_end(const struct mask *op)
{
	mori_trace_leave(&op->crew->tracer, op->self, mask_slot(op));
}

/* The heap offset of this call's parcel from @rank or, if it is @outgoing, of that for @rank. */
MORI_INLINE uint64_t mask_parcel(const struct mask *op, uint32_t rank, bool outgoing)
{
	uint32_t index = (2 * outgoing + op->crew->epoch % 2) * op->link->ranks + rank;

	return op->shape->parcels[op->call] + index * op->shape->parcel_bytes[op->call];
}

/* From here on, the crew's peers are where this rank writes its parcel for each. */
MORI_INLINE void mask_aim_at_parcels(const struct mask *op)
{
	for (uint32_t peer = op->self.index; peer < op->link->ranks; peer += op->self.threads)
		op->crew->peers[peer] =
			op->crew->peers[peer]
				? op->crew->peers[peer] + mask_parcel(op, op->link->rank, false)
				: op->link->heap + mask_parcel(op, peer, true);
	mori_block_sync();
}

/* Part of a parcel for a peer on another node; a mapped peer has it already. */
MORI_INLINE void mask_ship(const struct mask *op, uint32_t peer, uint64_t at, uint64_t bytes)
{
	if (bytes && !op->link->peers[peer])
		mori_ring_post(op->link, MORI_RING_PUT, peer, 0,
			       mask_parcel(op, op->link->rank, false) + at,
			       mask_parcel(op, peer, true) + at, bytes);
}

MORI_INLINE uint64_t mask_flag_at(const struct mask *op, uint32_t writer)
{
	return MASK_AT(op, sent) +
	       ((2 * op->call + op->crew->epoch % 2) * MORI_MAX_RANKS + writer) * sizeof(uint64_t);
}

MORI_INLINE MORI_GLOBAL uint64_t *mask_flag(const struct mask *op, uint32_t writer)
{
	return (MORI_GLOBAL uint64_t *)(op->link->heap + mask_flag_at(op, writer));
}

MORI_INLINE void mask_signal(const struct mask *op, uint32_t peer, uint32_t number)
{
	mori_net_signal(op->link, peer, mask_flag_at(op, op->link->rank),
			mori_flag(op->crew->epoch, number));
}

/* Peers are not told: to them, a rank that has failed is one more that is late. */
MORI_INLINE void mask_fail(const struct mask *op, enum mori_fault_code code, uint32_t peer,
			   uint32_t expected, uint32_t seen)
{
	enum mori_phase phase =
		op->call == MORI_MASK_DISPATCH ? MORI_PHASE_DISPATCH_COUNTS : mask_phase(op);

	mori_fail(op->link,
		  (struct mori_fault){ code, phase, (int32_t)op->link->rank, (int32_t)peer, 0,
				       expected, seen },
		  false);
}

MORI_INLINE void mask_excuse(const struct mask *op, uint64_t now)
{
	uint64_t masked = mask_so_far(op);

	MORI_NO_UNROLL
	for (uint32_t peer = 0; peer < op->link->ranks; peer++)
		if (!(masked >> peer & 1))
			mori_net_alert(op->link, peer,
				       MASK_AT(op, excuses) + op->link->rank * sizeof(uint64_t),
				       now);
}

struct mask_awaited {
	uint64_t deadline, missed;
	uint64_t excuse; /* as it was when the deadline was set */
	uint32_t extensions, pending;
};

/* The block's, in shared memory. Thread i watches the peers i, i + threads ... and owns their
 * entries. */
struct mask_watch {
	struct mori_crew crew;
	struct mask_awaited peers[MORI_MAX_RANKS];
	uint32_t forms[MORI_MAX_RANKS], rows[MORI_MAX_RANKS]; /* of a dispatch's parcels */
};

MORI_INLINE void mask_expel(const struct mask *op, uint32_t peer, uint64_t now)
{
	MORI_GLOBAL struct mori_trace_buffer *trace = op->crew->tracer.buffer;

	mori_atomic_or(&mask_control(op)->masked, UINT64_C(1) << peer);
	mori_net_alert(op->link, peer, MASK_AT(op, expels) + op->link->rank * sizeof(uint64_t), 1);
	if (!op->link->peers[peer])
		mori_ring_post(op->link, MORI_RING_SUSPEND, peer, 0, 0, 0, 0);
	if (mori_trace_is_on(&op->crew->tracer))
		mori_trace_about(trace, peer, mori_trace_reserve(trace, peer, 1), now,
				 MORI_TRACE_PEER_MASKED, MORI_MARK_INSTANT);
}

/*
 * One look at @peer; true if it is still awaited. @now is read before the flag, so a rank that was
 * itself held up cannot blame a peer that came meanwhile.
 */
MORI_INLINE bool mask_look(const struct mask *op, uint32_t peer, struct mask_awaited *awaited,
			   uint64_t now, uint32_t looks)
{
	MORI_GLOBAL struct mori_mask_control *control = mask_control(op);
	bool lost = looks % MORI_LOOKS_PER_CHECK == 0 && mori_net_is_lost(op->link, peer);
	uint64_t excuse;

	if (lost)
		mori_acquire();
	if (mori_flag_load(&control->expels[peer]))
		mask_fail(op, MORI_FAULT_MASKED, peer, 0, 0);
	if (mori_flag_reached(mori_flag_load(mask_flag(op, peer)), op->crew->epoch) ||
	    mori_word_load(&mori_sync_of(op->link)->failed))
		return false;
	awaited->missed = now;
	if (now <= awaited->deadline && !lost)
		return true;
	excuse = mori_flag_load(&control->excuses[peer]);
	if (lost || excuse == awaited->excuse || awaited->extensions++ == MORI_MASK_EXTENSIONS) {
		mask_expel(op, peer, now);
		return false;
	}
	awaited->excuse = excuse;
	awaited->deadline = now + op->link->timeout;
	return true;
}

/* Peers are watched in turn, and not one after the other, so that all have the same deadline. */
MORI_INLINE void mask_watch_peers(const struct mask *op, struct mask_watch *watch)
{
	const struct mori_link *link = op->link;
	uint64_t start = mori_clock(), excused = start, masked = mask_so_far(op);
	bool pending = op->self.index < link->ranks;

	for (uint32_t peer = op->self.index; peer < link->ranks; peer += op->self.threads)
		watch->peers[peer] =
			(struct mask_awaited){ start + link->timeout, 0,
					       mori_flag_load(&mask_control(op)->excuses[peer]), 0,
					       !(masked >> peer & 1) };
	for (uint32_t looks = 1; pending; looks++) {
		uint64_t now = mori_clock();

		pending = false;
		for (uint32_t peer = op->self.index; peer < link->ranks; peer += op->self.threads) {
			struct mask_awaited *awaited = &watch->peers[peer];

			awaited->pending =
				awaited->pending && mask_look(op, peer, awaited, now, looks);
			pending |= awaited->pending;
		}
		/* This rank will be late for its next call, through no fault of its own. */
		if (pending && now - excused > link->timeout / 4)
			mask_excuse(op, excused = now);
		if (pending) {
			mori_tasks_help(link, looks);
			mori_pause(looks);
		}
	}
	mori_acquire();
	for (uint32_t peer = op->self.index; peer < link->ranks; peer += op->self.threads)
		if (watch->peers[peer].missed && mori_trace_is_on(&op->crew->tracer))
			mori_trace_wait(&op->crew->tracer, mask_phase(op), peer, start,
					watch->peers[peer].missed);
}

/* Gives the mask for this call, which the host can then read too. Ends in a barrier. */
MORI_INLINE uint64_t mask_await(const struct mask *op, struct mask_watch *watch)
{
	uint64_t masked;

	mask_watch_peers(op, watch);
	mori_block_sync();
	masked = mask_so_far(op);
	if (op->self.index == 0 && masked)
		mori_flag_store(&op->link->report->masked, masked);
	if (mori_word_load(&mori_sync_of(op->link)->failed))
		mori_crew_fail(op->crew);
	mori_block_sync();
	return masked;
}

#endif
