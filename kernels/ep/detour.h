/*
 * Detours. When a relay is masked, each source of its rail reaches the relay's node by another
 * rail:
 *
 *   source -> forwarder, on its node -> holder, on the relay's node -> destinations
 *
 * Each of the two in between gives a spare slot for the batches, and one for their sums. The holder
 * claims its spare, and asks the forwarder in the flag that frees a dispatch. From the next
 * dispatch on, both set their flags in every call, if only to say that they have nothing.
 */
#ifndef MORI_KERNELS_EP_DETOUR_H
#define MORI_KERNELS_EP_DETOUR_H

#include "kernels/device/pack.h"
#include "kernels/ep/transport.h"

/* Says to the holder at the other end of the detour for @rank that no batch comes. */
MORI_INLINE void detour_refuse(const struct ep_call *op, uint32_t rank)
{
	uint32_t holder = ep_relay(op, ep_group_of(op, rank));
	uint64_t flags = op->shape->flags.arrived[MORI_EP_KIND_DISPATCH];

	if (!ep_is_silent(op, holder))
		ep_signal(op, holder, flags + MORI_EP_BETWEEN * op->shape->ranks * sizeof(uint64_t),
			  ep_flag(op, EP_NOTHING), false);
}

/*
 * One block of a dispatch claims spares for the @kind of flags that it will pass on: as a holder
 * for the sources whose relay it has masked, and as a forwarder for the holders that have asked.
 */
MORI_INLINE void detour_claim(const struct ep_call *op, enum mori_ep_kind kind)
{
	const struct mori_ep_flags *flags = &op->shape->flags;
	uint32_t epoch = op->shared->ctx.epoch;

	EP_EACH(op, rank, op->shape->ranks) {
		struct ep_detour detour = ep_detour_of(op, rank);
		uint32_t peer = ep_relay(op, ep_group_of(op, rank)), since;

		if (detour.via != op->link->rank || detour.spare >= ep_spares(op) ||
		    ep_is_mapped(op, rank) || ep_is_silent(op, peer))
			continue;
		if (kind == MORI_EP_KIND_DISPATCH)
			since = ep_is_silent(op, ep_holder(op, rank)) ? MORI_MAX(epoch + 1, 1) : 0;
		else
			since = mori_flag_load(&ep_flags(op, flags->freed[op->kind])[peer]);
		if (!since || (kind == MORI_EP_KIND_COMBINE && (int32_t)(epoch - since) < 0))
			continue;
		mori_atomic_compare_swap(&ep_flags(op, flags->spares)[detour.spare], 0,
					 mori_flag(since, rank * 2 + kind));
		mori_fence();
		if (kind == MORI_EP_KIND_COMBINE &&
		    ep_spare_user(op, op->link->rank, detour.spare, kind) != rank)
			detour_refuse(op, rank);
	}
	mori_block_sync();
}

/* What this rank asks of @peer on its rail: the first dispatch to forward a batch in, or 0. */
MORI_INLINE uint32_t detour_request(const struct ep_call *op, uint32_t peer)
{
	uint32_t spare = ep_spares(op) ? ep_detour_of(op, peer).spare : 0;
	uint64_t claim;

	if (op->kind != MORI_EP_KIND_DISPATCH || spare >= ep_spares(op))
		return 0;
	claim = mori_flag_load(&ep_flags(op, op->shape->flags.spares)[spare]);
	return claim % 2 == op->kind && ep_relay(op, ep_group_of(op, (uint32_t)claim / 2)) == peer
		       ? claim >> 32
		       : 0;
}

/* Block 0 copies each batch that this rank forwards to a spare, from which it can be put. */
MORI_INLINE bool detour_forward(const struct ep_call *op)
{
	const struct mori_ep_array *records = &op->call->in_slot[MORI_EP_IN_ROWS];
	uint32_t *arrived = op->shared->tile;

	detour_claim(op, MORI_EP_KIND_COMBINE);
	MORI_NO_UNROLL
	for (uint32_t spare = 0; spare < ep_spares(op); spare++) {
		uint32_t relay = ep_spare_user(op, op->link->rank, spare, MORI_EP_KIND_COMBINE);
		uint32_t source, tokens = 0;

		if (relay == MORI_EP_NOWHERE)
			continue;
		source = ep_holder(op, relay);
		if (!ep_await_tokens(op, EP_FORWARD, MORI_PHASE_DISPATCH_ROWS,
				     (struct ep_team){ source, 1, 1 }, EP_ALL_TOKENS))
			return false;
		if (*arrived) {
			MORI_GLOBAL char *batch =
				op->shared->peers[source] + ep_slot(op, *arrived % EP_SLOTS);

			tokens = ep_header(op, batch)[MORI_EP_BATCH] % (1u << MORI_EP_SIZE_BITS);
			/* What is queued for a masked holder may still be read from the spare. */
			if (ep_parcel_of(op, spare).rank != MORI_EP_NOWHERE)
				mori_copy(op->link->heap + ep_slot(op, spare), batch,
					  records->start + (uint64_t)tokens * records->pitch,
					  op->self.index, op->self.threads, false);
		}
		mori_wave_drain();
		mori_block_sync();
		if (op->self.index == 0) {
			ep_take_notice(op, source, 0);
			*arrived = !ep_is_silent(op, source);
			if (!*arrived)
				detour_refuse(op, relay);
		}
		mori_block_sync();
		if (*arrived)
			ep_send_chunk(op, spare, 1, 0, EP_ALL_TOKENS, op->shape->max_tokens);
		mori_block_sync();
	}
	return true;
}

/* Block 0 waits for the batches or the sums that come to its spares, and tells its group. */
MORI_INLINE bool detour_pass_on(const struct ep_call *op, enum mori_phase phase)
{
	MORI_NO_UNROLL
	for (uint32_t spare = 0; spare < ep_spares(op); spare++) {
		uint32_t rank = ep_spare_user(op, op->link->rank, spare, op->kind);
		struct ep_team peer = { ep_relay(op, ep_group_of(op, rank)), 1, 1 };

		if (rank == MORI_EP_NOWHERE)
			continue;
		if (!ep_await_tokens(op, EP_BETWEEN, phase, peer, EP_ALL_TOKENS))
			return false;
		ep_tell_group(op, op->shape->flags.arrived[op->kind],
			      MORI_EP_DETOUR * op->shape->ranks + rank,
			      op->shared->tile[0] ? op->shared->tile[0] : EP_NOTHING, true);
		mori_block_sync();
	}
	return true;
}

/*
 * The end of a call, for its last block, which waits for its group to free the call if it @waits.
 * Only then is the rail told, since the group reads this rank's inbound slots. False on a failure.
 */
MORI_INLINE bool ep_end(const struct ep_call *op, bool ok, bool waits, enum mori_phase phase)
{
	uint32_t epoch = op->shared->ctx.epoch;

	if (ok && waits)
		ep_await_freed(op, EP_FREED, phase, ep_group(op), epoch);
	ok = ep_announce_mask(op);
	EP_EACH(op, turn, ep_spans(op) && ok ? op->shape->groups - 1 : 0) {
		uint32_t rank = ep_relay(op, (op->group + 1 + turn) % op->shape->groups);

		if (!ep_is_silent(op, rank))
			ep_signal(op, rank, op->shape->flags.freed[op->kind],
				  ep_flag(op, detour_request(op, rank)), true);
	}
	if (op->self.index == 0) {
		ep_control(op)->calls[op->kind] = epoch == UINT32_MAX ? 0 : epoch;
		ep_control(op)->unfreed[op->kind] = waits && !ep_spans(op) ? 0 : epoch;
		if (ep_spans(op) && !ok && !ep_masks(op))
			mori_net_spread_fault(op->link);
	}
	return ok;
}

#endif
