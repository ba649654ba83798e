/*
 * The mask: the ranks that this rank goes on without.
 *
 * A masked rank may wake at any time and finish its call. That is harmless, because with a mask a
 * rank writes only flags and slots of its own at a peer. What it reads may have been overwritten,
 * so it is evicted first, and every rank looks for evictions before it trusts what it has read.
 *
 * Blocks need not agree on the mask. If it changed during a step, the last block repeats the step.
 */
#ifndef MORI_KERNELS_EP_MASK_H
#define MORI_KERNELS_EP_MASK_H

#include "kernels/ep/call.h"

MORI_INLINE uint32_t ep_mask_of(const struct ep_call *op, uint32_t rank)
{
	return ep_masks(op) ? mori_flag_load(&ep_flags(op, op->shape->flags.masks)[rank]) : 0;
}

MORI_INLINE bool ep_is_silent(const struct ep_call *op, uint32_t rank)
{
	return ep_mask_of(op, rank) & EP_SILENT;
}

/* The reason to give for ranks that are lost along with one that has @mask. */
MORI_INLINE uint32_t ep_derived_reason(uint32_t mask)
{
	return mask & EP_ENDED ? EP_ENDED : EP_CUT_OFF;
}

/* For any thread. The first reason stays. */
MORI_INLINE void ep_mask_rank(const struct ep_call *op, uint32_t rank, uint32_t bits)
{
	uint32_t old = ep_mask_of(op, rank);

	if (old && !(bits & ~old & EP_SILENT))
		return;
	if (ep_is_mapped(op, rank)) {
		mori_flag_store(&ep_flags_on(op, rank, op->shape->flags.silenced)[op->link->rank],
				EP_EVICTED_BY);
		mori_fence();
	}
	/* Before, for a block that sees the mask; after, for one that has just looked for it. */
	mori_atomic_add(&ep_control(op)->mask_changes, 1);
	mori_atomic_or(&ep_flags(op, op->shape->flags.masks)[rank], old ? EP_SILENT : bits);
	mori_fence();
	mori_atomic_add(&ep_control(op)->mask_changes, 1);
}

/*
 * Masks @rank if a peer has said so. It is silenced by its own eviction of this rank, or by its
 * relay here. It is unreached if this rank's relay on its node has masked it.
 */
MORI_INLINE void ep_take_notices(const struct ep_call *op, uint32_t rank)
{
	uint32_t silenced = mori_flag_load(&ep_flags(op, op->shape->flags.silenced)[rank]);
	uint32_t unreached =
		ep_spans(op) ? mori_flag_load(&ep_flags(op, op->shape->flags.unreached)[rank]) : 0;

	if (MORI_RARELY(silenced || unreached))
		ep_mask_rank(op, rank, silenced ? silenced | EP_SILENT : unreached);
}

/*
 * For the last block of a step that read peers' memory. True if it must repeat the step, which it
 * then does alone.
 */
MORI_INLINE bool ep_must_repeat(struct ep_call *op)
{
	struct ep_shared *shared = op->shared;

	if (!ep_masks(op))
		return false;
	EP_EACH(op, rank, op->shape->ranks)
		ep_take_notices(op, rank);
	mori_block_sync();
	if (op->self.index == 0)
		shared->mask_changes = mori_flag_load(&ep_control(op)->mask_changes);
	if (!mori_block_ok(&shared->ctx) || shared->mask_changes == op->mask_changes)
		return false;
	op->mask_changes = shared->mask_changes;
	*op = ep_alone(op, true);
	return true;
}

/* A masked relay takes with it the sources that it held, or the node that it led to. */
MORI_INLINE void ep_mask_behind_relays(const struct ep_call *op)
{
	EP_EACH(op, rank, op->shape->ranks) {
		uint32_t here = ep_mask_of(op, ep_holder(op, rank));
		uint32_t there =
			ep_mask_of(op, ep_rank_of(ep_rail(op), rank / op->shape->group_ranks));

		if (!ep_is_neighbour(op, rank) && (here || there))
			ep_mask_rank(op, rank,
				     here ? ep_derived_reason(here) | EP_SILENT
					  : ep_derived_reason(there));
	}
}

MORI_INLINE void ep_announce_rank(const struct ep_call *op, uint32_t rank, uint32_t mask)
{
	const struct mori_ep_flags *flags = &op->shape->flags;
	MORI_GLOBAL struct mori_trace_buffer *trace = op->shared->ctx.tracer.buffer;

	mori_atomic_or(&ep_flags(op, flags->masks)[rank], EP_ANNOUNCED);
	if (mori_trace_is_on(&op->shared->ctx.tracer))
		mori_trace_about(trace, rank, mori_trace_reserve(trace, rank, 1), mori_clock(),
				 MORI_TRACE_PEER_MASKED, MORI_MARK_INSTANT);
	/* In order with this rank's sums, so that no origin takes them for complete. */
	MORI_NO_UNROLL
	for (uint32_t turn = 0;
	     rank / op->shape->group_ranks == op->group && turn + 1 < ep_groups(op); turn++) {
		uint32_t origin = ep_rank_of(ep_rail(op), ep_other_group(op, turn));

		if (!ep_is_silent(op, origin))
			mori_channel_signal(op->link, origin,
					    flags->unreached + rank * sizeof(uint64_t),
					    ep_derived_reason(mask));
	}
}

/*
 * A rank is out if half of its living neighbours have masked it, or if it has lost most of them or
 * most of its rail. The ranks behind a lost relay say nothing of this rank's own health.
 */
MORI_INLINE void ep_check_quorum(const struct ep_call *op)
{
	const struct ep_shared *shared = op->shared;
	uint32_t living = op->shape->group_ranks + ep_groups(op) - 1 - shared->ended, culprit = 0;

	if (2 * (shared->cut_off + shared->evicted_by) <= living &&
	    2 * shared->evicted_by < living && shared->rail_losses <= ep_groups(op))
		return;
	MORI_NO_UNROLL
	while (!(ep_mask_of(op, culprit) & (shared->evicted_by ? EP_EVICTED_BY : EP_CUT_OFF)))
		culprit++;
	ep_fail(op, MORI_FAULT_MASKED,
		op->kind == MORI_EP_KIND_DISPATCH ? MORI_PHASE_DISPATCH_ROWS
						  : MORI_PHASE_COMBINE_ROWS,
		culprit, shared->cut_off, shared->evicted_by, false);
}

MORI_INLINE void ep_tally_mask(const struct ep_call *op)
{
	struct ep_shared *shared = op->shared;

	EP_EACH(op, word, MORI_MAX_RANKS / 32)
		shared->masked[word] = 0;
	if (op->self.index == 0)
		shared->cut_off = shared->evicted_by = shared->ended = shared->rail_losses = 0;
	mori_block_sync();
	EP_EACH(op, rank, op->shape->ranks) {
		uint32_t mask = ep_mask_of(op, rank);
		bool ended;

		if (!mask)
			continue;
		mori_shared_or(&shared->masked[rank / 32], 1u << rank % 32);
		if (!ep_is_neighbour(op, rank))
			continue;
		ended = mask & EP_ENDED || mori_rank_set_poll(&op->link->report->ended, rank);
		mori_shared_add(ended		       ? &shared->ended
				: mask & EP_EVICTED_BY ? &shared->evicted_by
						       : &shared->cut_off,
				1);
		if (rank % op->shape->group_ranks == op->member)
			mori_shared_add(&shared->rail_losses, ended ? 1 : 2);
	}
	mori_block_sync();
}

/*
 * One block tells the host and the peers of the ranks masked since the last time. A rank that has
 * failed tells every neighbour, so that they mask it at once. Ends in a barrier.
 */
MORI_INLINE bool ep_announce_mask(const struct ep_call *op)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op);
	uint64_t notice = op->shape->flags.silenced + op->link->rank * sizeof(uint64_t);
	struct ep_shared *shared = op->shared;
	bool ok;

	if (ep_masks(op) && op->self.index == 0)
		shared->unannounced = mori_flag_load(&control->mask_changes) - control->announced;
	ok = mori_block_ok(&shared->ctx);
	if (!ep_masks(op) || !MORI_RARELY(!ok || shared->unannounced))
		return ok;
	if (ep_spans(op))
		ep_mask_behind_relays(op);
	ep_tally_mask(op);
	if (op->self.index == 0) {
		control->announced += shared->unannounced;
		ep_check_quorum(op);
	}
	ok = mori_block_ok(&shared->ctx);
	EP_EACH(op, word, ok ? MORI_RANK_SET_WORDS : 0)
		mori_flag_store(&op->link->report->masked.words[word],
				(uint64_t)shared->masked[2 * word + 1] << 32 |
					shared->masked[2 * word]);
	EP_EACH(op, rank, op->shape->ranks) {
		uint32_t mask = ep_mask_of(op, rank);

		if (mask & EP_ANNOUNCED || (!mask && ok) || rank == op->link->rank)
			continue;
		if (mask)
			ep_announce_rank(op, rank, mask);
		if (!ep_is_neighbour(op, rank))
			continue;
		if (mask) {
			ep_signal_urgent(op, rank, notice, EP_EVICTED_BY);
			if (ep_spans(op))
				mori_channel_suspend(op->link, rank);
		} else {
			/* Behind its last flags, in which the peer too may find a mismatch. */
			ep_signal(op, rank, notice, EP_ENDED);
		}
	}
	mori_block_sync();
	return ok;
}

#endif
