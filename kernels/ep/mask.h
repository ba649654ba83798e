/*
 * Dispatch and combine that continue without a rank that misses its deadline.
 *
 * Such a rank may have reached some peers and not others, and may wake at any time and keep
 * writing. So nothing here needs the ranks to agree: each sender writes only to its own staging
 * slots, and a receiver reads the slots whose flag arrived. A call is three kernels: send, await
 * and take. Await is one block, which decides the mask for all the blocks of take.
 *
 * A rank ends a call only after it has the flags of all ranks that it writes to, which they set
 * after ending the previous call. So two staging slots for each pair are enough.
 */
#ifndef MORI_KERNELS_EP_MASK_H
#define MORI_KERNELS_EP_MASK_H

#include "kernels/comm/net_wait.h"
#include "kernels/ep/ep.h"
#include "kernels/ep/mask_args.h"

struct mask {
	const struct mori_mask_shape *shape;
	const struct mori_link *link;
	struct mori_block_ctx *ctx;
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

MORI_INLINE uint32_t mask_trace_slot(const struct mask *op)
{
	return op->call == MORI_MASK_DISPATCH ? MORI_TRACE_DISPATCH : MORI_TRACE_COMBINE;
}

/* For the send and take kernels, during which the mask does not change. */
MORI_INLINE uint64_t mask_of(const struct mask *op)
{
	return mask_control(op)->masked;
}

/* For the await kernel, whose threads add to the mask. */
MORI_INLINE uint64_t mask_so_proxied(const struct mask *op)
{
	return mori_flag_load(&mask_control(op)->masked);
}

/* The start of every kernel. False if the rank has failed. */
MORI_INLINE bool mask_start(const struct mask *op, enum mori_trace_slot step)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op->link);
	bool ok;

	mori_block_start(op->ctx, op->link,
			 op->call == MORI_MASK_DISPATCH ? &control->dispatches : &control->combines,
			 op->self);
	ok = mori_block_ok(op->ctx);
	mori_trace_enter(&op->ctx->tracer, op->self, mask_trace_slot(op));
	mori_trace_step(&op->ctx->tracer, op->self, step);
	return ok;
}

MORI_INLINE void mask_end(const struct mask *op)
{
	mori_trace_leave(&op->ctx->tracer, op->self, mask_trace_slot(op));
}

/* The heap offset of this call's staging slot from @rank or, if @outgoing, for @rank. */
MORI_INLINE uint64_t mask_staging_slot(const struct mask *op, uint32_t rank, bool outgoing)
{
	uint32_t index = (2 * outgoing + op->ctx->epoch % 2) * op->link->ranks + rank;

	return op->shape->staging[op->call] + index * op->shape->staging_bytes[op->call];
}

/* Points the block's peer table at the staging slots that this rank writes. */
MORI_INLINE void mask_redirect_peers(const struct mask *op)
{
	for (uint32_t peer = op->self.index; peer < op->link->ranks; peer += op->self.threads)
		op->ctx->peers[peer] =
			op->ctx->peers[peer] ? op->ctx->peers[peer] +
						       mask_staging_slot(op, op->link->rank, false)
					     : op->link->heap + mask_staging_slot(op, peer, true);
	mori_block_sync();
}

/* Puts a range of a staging slot to a peer on another node. A mapped peer has it already. */
MORI_INLINE void mask_put(const struct mask *op, uint32_t peer, uint64_t at, uint64_t bytes)
{
	if (bytes && !op->link->peers[peer])
		mori_ring_post(op->link, MORI_RING_PUT, peer, 0,
			       mask_staging_slot(op, op->link->rank, false) + at,
			       mask_staging_slot(op, peer, true) + at, bytes);
}

MORI_INLINE uint64_t mask_flag_at(const struct mask *op, uint32_t writer)
{
	return MASK_AT(op, sent) +
	       ((2 * op->call + op->ctx->epoch % 2) * MORI_EP_MAX_RANKS + writer) *
		       sizeof(uint64_t);
}

MORI_INLINE MORI_GLOBAL uint64_t *mask_flag(const struct mask *op, uint32_t writer)
{
	return (MORI_GLOBAL uint64_t *)(op->link->heap + mask_flag_at(op, writer));
}

MORI_INLINE void mask_signal(const struct mask *op, uint32_t peer, uint32_t number)
{
	mori_channel_signal(op->link, peer, mask_flag_at(op, op->link->rank),
			    mori_flag(op->ctx->epoch, number));
}

/* Peers are not notified: they mask a failed rank like any late rank. */
MORI_INLINE void mask_fail(const struct mask *op, enum mori_fault_code code, uint32_t peer,
			   uint32_t expected, uint32_t seen)
{
	enum mori_phase phase =
		op->call == MORI_MASK_DISPATCH ? MORI_PHASE_DISPATCH_COUNTS : mask_phase(op);

	mori_fail(op->link,
		  (struct mori_fault){ code, phase, (int32_t)op->link->rank, (int32_t)peer,
				       expected, seen },
		  false);
}

MORI_INLINE void mask_send_keepalive(const struct mask *op, uint64_t now)
{
	uint64_t masked = mask_so_proxied(op);

	MORI_NO_UNROLL
	for (uint32_t peer = 0; peer < op->link->ranks; peer++)
		if (!(masked >> peer & 1))
			mori_channel_signal_urgent(
				op->link, peer,
				MASK_AT(op, keepalives) + op->link->rank * sizeof(uint64_t), now);
}

struct mask_awaited {
	uint64_t deadline, missed;
	uint64_t keepalive; /* the peer's counter when the deadline was set */
	uint32_t extensions, pending;
};

/* In shared memory. Thread i polls the peers i, i + threads ... and owns their entries. */
struct mask_watch {
	struct mori_block_ctx ctx;
	struct mask_awaited peers[MORI_EP_MAX_RANKS];
	uint32_t signatures[MORI_EP_MAX_RANKS],
		rows[MORI_EP_MAX_RANKS]; /* from a dispatch's staging slots */
};

MORI_INLINE void mask_evict(const struct mask *op, uint32_t peer, uint64_t now)
{
	MORI_GLOBAL struct mori_trace_buffer *trace = op->ctx->tracer.buffer;

	mori_atomic_or(&mask_control(op)->masked, UINT64_C(1) << peer);
	mori_channel_signal_urgent(op->link, peer,
				   MASK_AT(op, evictions) + op->link->rank * sizeof(uint64_t), 1);
	if (!op->link->peers[peer])
		mori_ring_post(op->link, MORI_RING_SUSPEND, peer, 0, 0, 0, 0);
	if (mori_trace_is_on(&op->ctx->tracer))
		mori_trace_about(trace, peer, mori_trace_reserve(trace, peer, 1), now,
				 MORI_TRACE_PEER_MASKED, MORI_MARK_INSTANT);
}

/*
 * Polls @peer once; true if it is still awaited. @now is read before the flag, so a rank that was
 * itself delayed cannot evict a peer that arrived meanwhile.
 */
MORI_INLINE bool mask_poll_peer(const struct mask *op, uint32_t peer, struct mask_awaited *awaited,
				uint64_t now, uint32_t polls)
{
	MORI_GLOBAL struct mori_mask_control *control = mask_control(op);
	bool lost = polls % MORI_POLLS_PER_CHECK == 0 && mori_net_is_lost(op->link, peer);
	uint64_t keepalive;

	if (lost)
		mori_acquire();
	if (mori_flag_load(&control->evictions[peer]))
		mask_fail(op, MORI_FAULT_MASKED, peer, 0, 0);
	if (mori_flag_reached(mori_flag_load(mask_flag(op, peer)), op->ctx->epoch) ||
	    mori_word_load(&mori_sync_of(op->link)->failed))
		return false;
	awaited->missed = now;
	if (now <= awaited->deadline && !lost)
		return true;
	keepalive = mori_flag_load(&control->keepalives[peer]);
	if (lost || keepalive == awaited->keepalive ||
	    awaited->extensions++ == MORI_MASK_EXTENSIONS) {
		mask_evict(op, peer, now);
		return false;
	}
	awaited->keepalive = keepalive;
	awaited->deadline = now + op->link->timeout;
	return true;
}

/* Peers are polled round robin, so that all have the same deadline. */
MORI_INLINE void mask_watch_peers(const struct mask *op, struct mask_watch *watch)
{
	const struct mori_link *link = op->link;
	uint64_t start = mori_clock(), keepalive_at = start, masked = mask_so_proxied(op);
	bool pending = op->self.index < link->ranks;

	for (uint32_t peer = op->self.index; peer < link->ranks; peer += op->self.threads)
		watch->peers[peer] =
			(struct mask_awaited){ start + link->timeout, 0,
					       mori_flag_load(&mask_control(op)->keepalives[peer]),
					       0, !(masked >> peer & 1) };
	for (uint32_t polls = 1; pending; polls++) {
		uint64_t now = mori_clock();

		pending = false;
		for (uint32_t peer = op->self.index; peer < link->ranks; peer += op->self.threads) {
			struct mask_awaited *awaited = &watch->peers[peer];

			awaited->pending =
				awaited->pending && mask_poll_peer(op, peer, awaited, now, polls);
			pending |= awaited->pending;
		}
		/* This rank is blocked, and so will be late for its next call. */
		if (pending && now - keepalive_at > link->timeout / 4)
			mask_send_keepalive(op, keepalive_at = now);
		if (pending) {
			mori_channel_progress(link, polls);
			mori_pause(polls);
		}
	}
	mori_acquire();
	for (uint32_t peer = op->self.index; peer < link->ranks; peer += op->self.threads)
		if (watch->peers[peer].missed && mori_trace_is_on(&op->ctx->tracer))
			mori_trace_wait(&op->ctx->tracer, mask_phase(op), peer, start,
					watch->peers[peer].missed);
}

/* Gives the mask for this call, which the host can then read too. Ends in a barrier. */
MORI_INLINE uint64_t mask_await(const struct mask *op, struct mask_watch *watch)
{
	uint64_t masked;

	mask_watch_peers(op, watch);
	mori_block_sync();
	masked = mask_so_proxied(op);
	if (op->self.index == 0 && masked)
		mori_flag_store(&op->link->report->masked.words[0], masked);
	if (mori_word_load(&mori_sync_of(op->link)->failed))
		mori_block_fail(op->ctx);
	mori_block_sync();
	return masked;
}

#endif
