/*
 * The mask: the ranks that this rank goes on without, and the ways that are left to the others.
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

/* Whether nothing more is sent to @rank, or read from it but by a detour. */
MORI_INLINE bool ep_is_silent(const struct ep_call *op, uint32_t rank)
{
	return ep_mask_of(op, rank) & EP_SILENT;
}

/* The same, for flags within the group. One that is set for a rank just masked does no harm. */
MORI_INLINE bool ep_was_silent(const struct ep_call *op, uint32_t rank)
{
	return MORI_RARELY(op->mask_changes) && ep_is_silent(op, rank);
}

/* For any thread. The first reason for silence stays. */
MORI_INLINE void ep_mask_rank(const struct ep_call *op, uint32_t rank, uint32_t bit)
{
	if (ep_mask_of(op, rank) & (bit & EP_SILENT ? EP_SILENT : bit))
		return;
	mori_shared_or(&op->shared->stale, 1);
	if (ep_is_mapped(op, rank)) {
		mori_flag_store(&ep_flags_on(op, rank, op->shape->flags.evictions)[op->link->rank],
				EP_EVICTED_BY);
		mori_fence();
	}
	/* Before, for a block that sees the mask; after, for one that has just looked for it. */
	mori_atomic_add(&ep_control(op)->mask_changes, 1);
	mori_atomic_or(&ep_flags(op, op->shape->flags.masks)[rank], bit);
	mori_fence();
	mori_atomic_add(&ep_control(op)->mask_changes, 1);
}

/* Masks a neighbour that has said so, or notes what a relay has said of another rank. */
MORI_INLINE void ep_take_notice(const struct ep_call *op, uint32_t rank, uint32_t ignored)
{
	const struct mori_ep_flags *flags = &op->shape->flags;
	uint32_t bit = mori_flag_load(&ep_flags(op, flags->evictions)[rank]);

	if (ep_spans(op) && !bit)
		bit = mori_flag_load(&ep_flags(op, flags->unreached)[rank]);
	if (MORI_RARELY(bit & ~ignored))
		ep_mask_rank(op, rank, bit);
}

/* Whether @rank has evicted this one, or the host has masked it. The step will then be repeated. */
MORI_INLINE bool ep_has_parted(const struct ep_call *op, uint32_t rank)
{
	return ep_masks(op) &&
	       mori_flag_load(&ep_flags(op, op->shape->flags.evictions)[rank]) & ~EP_ENDED;
}

/* Whether what the block has read so far may be from a rank that is masked. Ends in a barrier. */
MORI_INLINE bool ep_mask_has_changed(const struct ep_call *op, uint32_t ignored)
{
	bool stale;

	mori_block_sync();
	if (!ep_masks(op))
		return false;
	EP_EACH(op, rank, op->shape->ranks)
		ep_take_notice(op, rank, ignored);
	if (ep_is_last_thread(op) &&
	    (uint32_t)mori_flag_load(&ep_control(op)->mask_changes) != op->mask_changes)
		mori_shared_or(&op->shared->stale, 1);
	mori_block_sync();
	stale = op->shared->stale;
	mori_block_sync();
	return stale;
}

/* For the last block of a step that read peers' memory. If true, it repeats the step alone. */
MORI_INLINE bool ep_must_repeat(struct ep_call *op)
{
	if (!ep_masks(op) || !MORI_RARELY(ep_mask_has_changed(op, 0)))
		return false;
	if (op->self.index == 0) {
		op->shared->mask_changes = mori_flag_load(&ep_control(op)->mask_changes);
		op->shared->stale = 0;
	}
	if (!mori_block_ok(&op->shared->ctx))
		return false;
	op->mask_changes = op->shared->mask_changes;
	op->self.block = 0;
	op->self.blocks = 1;
	return true;
}

/* A detour's rail and spare slot follow from the two groups, and spread over a node's ranks. */
struct ep_detour {
	uint32_t via, spare; /* a rank of this group, and its slot; there may be no such slot */
};

/* The detour between this group and @rank of another, on a handle that has spares. */
MORI_INLINE struct ep_detour ep_detour_of(const struct ep_call *op, uint32_t rank)
{
	uint32_t size = op->shape->group_ranks;
	uint32_t turn = (rank / size + op->group) % op->shape->groups;

	return (struct ep_detour){ ep_group(op).first + (rank + 1 + turn % (size - 1)) % size,
				   turn / (size - 1) };
}

/*
 * A spare is claimed once, by a flag of the first dispatch that uses it. For dispatch it brings the
 * batches of a source of another group. For combine it brings the sums that a relay there would
 * have sent. Gives that rank, or NOWHERE if the spare has no such use in this call's dispatch.
 */
MORI_INLINE uint32_t ep_spare_user(const struct ep_call *op, uint32_t owner, uint32_t spare,
				   enum mori_ep_kind kind)
{
	uint64_t claim = mori_flag_load(&ep_flags_on(op, owner, op->shape->flags.spares)[spare]);
	bool in_use = claim && (int32_t)(op->shared->number - (claim >> 32)) >= 0;

	return in_use && claim % 2 == kind ? (uint32_t)claim / 2 : MORI_EP_NOWHERE;
}

/* The rank of this group through which @rank's batch or sums come instead, or NOWHERE. */
MORI_INLINE uint32_t ep_detour_from(const struct ep_call *op, enum mori_ep_kind kind, uint32_t rank)
{
	struct ep_detour detour;

	if (!ep_spares(op) || ep_is_mapped(op, rank) || ep_mask_of(op, rank) & EP_NO_DETOUR)
		return MORI_EP_NOWHERE;
	detour = ep_detour_of(op, rank);
	if (detour.spare >= ep_spares(op) || ep_is_silent(op, detour.via))
		return MORI_EP_NOWHERE;
	return ep_spare_user(op, detour.via, detour.spare, kind) == rank ? detour.via
									 : MORI_EP_NOWHERE;
}

/* Whether this call's dispatch lacks @rank's tokens, or its combine lacks that rank's rows. */
MORI_INLINE bool ep_lacks(const struct ep_call *op, uint32_t rank)
{
	uint32_t relay = ep_relay(op, ep_group_of(op, rank)), via = op->link->rank;

	if (ep_is_neighbour(op, rank))
		return ep_is_silent(op, rank);
	if ((ep_is_silent(op, rank) || ep_is_silent(op, ep_holder(op, rank))) &&
	    ep_detour_from(op, MORI_EP_KIND_DISPATCH, rank) == MORI_EP_NOWHERE)
		return true;
	if (ep_is_silent(op, relay))
		via = ep_detour_from(op, MORI_EP_KIND_COMBINE, relay);
	return via == MORI_EP_NOWHERE ||
	       mori_flag_load(&ep_flags_on(op, via, op->shape->flags.unreached)[rank]);
}

MORI_INLINE void ep_tally_mask(const struct ep_call *op)
{
	struct ep_shared *shared = op->shared;

	EP_EACH(op, word, MORI_MAX_RANKS / 32)
		shared->lacking[word] = 0;
	if (op->self.index == 0)
		shared->cut_off = shared->evicted_by = shared->ended = shared->rail_losses = 0;
	mori_block_sync();
	EP_EACH(op, rank, op->shape->ranks) {
		uint32_t mask = ep_mask_of(op, rank) & EP_SILENT;

		if (ep_lacks(op, rank))
			mori_shared_or(&shared->lacking[rank / 32], 1u << rank % 32);
		if (!mask || !ep_is_neighbour(op, rank))
			continue;
		if (mask & EP_ENDED || mori_rank_set_poll(&op->link->report->ended, rank))
			mask = EP_ENDED;
		mori_shared_add(mask & EP_ENDED	       ? &shared->ended
				: mask & EP_EVICTED_BY ? &shared->evicted_by
						       : &shared->cut_off,
				1);
		if (rank % op->shape->group_ranks == op->member)
			mori_shared_add(&shared->rail_losses, mask & EP_ENDED ? 1 : 2);
	}
	mori_block_sync();
}

/* For one thread. It names a rank that has masked this one, or else one that was cut off. */
MORI_INLINE void ep_fail_as_out(const struct ep_call *op, uint32_t cut_off, uint32_t evicted_by)
{
	uint32_t culprit = 0;

	MORI_NO_UNROLL
	while (culprit + 1 < op->shape->ranks &&
	       !(ep_mask_of(op, culprit) & (evicted_by ? EP_EVICTED_BY : EP_CUT_OFF)))
		culprit++;
	ep_fail(op, MORI_FAULT_MASKED,
		op->kind == MORI_EP_KIND_DISPATCH ? MORI_PHASE_DISPATCH_ROWS
						  : MORI_PHASE_COMBINE_ROWS,
		culprit, cut_off, evicted_by, false);
}

/*
 * A rank is out if half of its living neighbours have masked it, or if it has lost most of them or
 * most of its rail. The ranks behind a lost relay say nothing of this rank's own health.
 */
MORI_INLINE void ep_check_quorum(const struct ep_call *op)
{
	const struct ep_shared *shared = op->shared;
	uint32_t living = op->shape->group_ranks + op->shape->groups - 1 - shared->ended;

	if (2 * (shared->cut_off + shared->evicted_by) > living ||
	    2 * shared->evicted_by >= living || shared->rail_losses > op->shape->groups)
		ep_fail_as_out(op, shared->cut_off, shared->evicted_by);
}

MORI_INLINE void ep_announce_rank(const struct ep_call *op, uint32_t rank, bool ok)
{
	const struct mori_ep_flags *flags = &op->shape->flags;
	MORI_GLOBAL struct mori_trace_buffer *trace = op->shared->ctx.tracer.buffer;
	bool tells_origins = ep_spans(op) && ok && ep_group_of(op, rank) == op->group;

	mori_atomic_or(&ep_flags(op, flags->masks)[rank], EP_ANNOUNCED);
	if (op->traces)
		mori_trace_about(trace, rank, mori_trace_reserve(trace, rank, 1), mori_clock(),
				 MORI_TRACE_PEER_MASKED, MORI_MARK_INSTANT);
	/* In order with this rank's sums, so that no origin takes them for complete. */
	MORI_NO_UNROLL
	for (uint32_t group = 0; tells_origins && group < op->shape->groups; group++)
		if (group != op->group && !ep_is_silent(op, ep_relay(op, group)))
			ep_signal_far(*op->link, ep_relay(op, group),
				      flags->unreached + rank * sizeof(uint64_t), EP_UNREACHED,
				      false);
	if (!ep_is_neighbour(op, rank))
		return;
	ep_signal(op, rank, flags->evictions, EP_EVICTED_BY, true);
	if (ep_spans(op))
		mori_channel_suspend(op->link, rank);
}

/*
 * One block tells the host what this call lacks, and the peers of the ranks masked since the last
 * time. A rank that has failed tells every neighbour, which masks it at once. Ends in a barrier.
 */
MORI_INLINE bool ep_announce_mask(const struct ep_call *op)
{
	struct ep_shared *shared = op->shared;
	bool ok = mori_block_ok(&shared->ctx);

	if (!ep_masks(op) || !MORI_RARELY(!ok || op->mask_changes || shared->stale))
		return ok;
	if (op->self.index == 0)
		ep_control(op)->announced = mori_flag_load(&ep_control(op)->mask_changes);
	ep_tally_mask(op);
	if (op->self.index == 0)
		ep_check_quorum(op);
	ok = mori_block_ok(&shared->ctx);
	EP_EACH(op, word, ok ? mori_divide_up(op->shape->ranks, 64) : 0)
		mori_flag_store(&op->link->report->masked.words[word],
				(uint64_t)shared->lacking[2 * word + 1] << 32 |
					shared->lacking[2 * word]);
	EP_EACH(op, rank, op->shape->ranks) {
		uint32_t mask = ep_mask_of(op, rank);

		if (mask & EP_SILENT && !(mask & EP_ANNOUNCED))
			ep_announce_rank(op, rank, ok);
		/* Behind its last flags, in which the peer too may find a mismatch. */
		if (!ok && !(mask & EP_SILENT) && ep_is_neighbour(op, rank) &&
		    rank != op->link->rank)
			ep_signal(op, rank, op->shape->flags.evictions, EP_ENDED, false);
	}
	mori_block_sync();
	return ok;
}

#endif
