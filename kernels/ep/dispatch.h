/*
 * Dispatch: route, pack, plan and unpack. docs/ep-protocol.md draws it.
 *
 * On one node without a mask, a source pushes straight into the rows that it is granted. Otherwise
 * it packs a batch in its own heap, and only the destination writes its rows.
 */
#ifndef MORI_KERNELS_EP_DISPATCH_H
#define MORI_KERNELS_EP_DISPATCH_H

#include "kernels/ep/count.h"
#include "kernels/ep/detour.h"
#include "kernels/ep/route.h"

MORI_INLINE void dispatch_use_slot(const struct ep_call *op, uint32_t slot)
{
	op->shared->own_slot = slot;
	op->shared->batch = op->link->heap + ep_slot(op, slot);
}

/*
 * What is queued for a peer that is cut off may still be sent, so each such loss moves the batch to
 * a fresh slot. The first block to get here chooses for all.
 */
MORI_INLINE bool dispatch_choose_slot(const struct ep_call *op)
{
	MORI_GLOBAL uint64_t *choice = &ep_control(op)->own_slot;
	uint32_t *losses = &op->shared->cut_off;

	EP_EACH(op, group, op->shape->groups)
		if (!ep_is_mapped(op, ep_relay(op, group)) &&
		    ep_mask_of(op, ep_relay(op, group)) & (EP_CUT_OFF | EP_EVICTED_BY))
			mori_shared_add(losses, 1);
	mori_block_sync();
	if (op->self.index == 0) {
		uint64_t old = mori_flag_load(choice);

		if (old >> 32 != op->shared->ctx.epoch)
			mori_atomic_compare_swap(choice, old, ep_flag(op, *losses));
		*losses = mori_flag_load(choice);
		if (*losses >= op->shape->own_slots)
			ep_fail_as_out(op, *losses, 0);
		else if (*losses)
			dispatch_use_slot(op, op->shape->inbound + *losses - 1);
	}
	return mori_block_ok(&op->shared->ctx);
}

/* A small batch's blocks move the tokens that they have routed. */
MORI_INLINE void dispatch_prepare(const struct ep_call *op, uint32_t first, uint32_t end)
{
	const struct route *route = &op->shared->routing;

	first = MORI_MAX(first, route->alone ? route->begin : 0);
	end = MORI_MIN(end, route->alone ? route->end : op->mine->tokens);
	if (ep_is_last_thread(op))
		move_prepare(op, MOVE_PACK, route->alone, first, MORI_MAX(end, first));
}

/* Waves take any token of a large batch, so they wait for all routers. */
MORI_INLINE void dispatch_push(struct ep_call *op)
{
	const struct mori_ep_shape *shape = op->shape;
	bool is_last = op->self.block == op->self.blocks - 1;
	enum mori_phase phase = MORI_PHASE_DISPATCH_COUNTS;

	ep_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (op->shared->routing.alone)
		mori_block_sync();
	else if (!route_meet(op, 1, op->shared->routing.routers))
		return;
	dispatch_prepare(op, 0, EP_ALL_TOKENS);
	if ((is_last || shape->broadcasts) &&
	    (!ep_await_words(op, EP_COUNTS, phase, ep_job(op), shape->flags.counts,
			     shape->count_words) ||
	     !dispatch_plan(op, is_last)))
		return;
	if (!shape->broadcasts &&
	    !ep_await_words(op, EP_GRANTS, phase, ep_job(op), shape->flags.grants, shape->buckets))
		return;
	ep_step(op, MORI_TRACE_DISPATCH_COPY);
	move_tokens(op, MOVE_PUSH);
}

/* The last block to finish a chunk puts it, and tells each neighbour. */
MORI_INLINE void dispatch_pack(struct ep_call *op)
{
	uint32_t tokens = op->mine->tokens, chunk = ep_chunk_tokens(op, tokens), first = 0;

	ep_step(op, MORI_TRACE_DISPATCH_PACK);
	MORI_NO_UNROLL
	for (MORI_GLOBAL uint32_t *counter = ep_control(op)->past_chunk;; counter++) {
		dispatch_prepare(op, first, first + chunk);
		mori_block_sync();
		move_tokens(op, MOVE_PACK);
		if (ep_arrive(op, counter)) {
			if (ep_spans(op))
				ep_send_chunk(op, op->shape->spares, op->shape->groups, first,
					      first + chunk, tokens);
			ep_tell_group(op, op->shape->flags.arrived[op->kind], op->link->rank,
				      ep_progress(first + chunk, tokens, op->shared->own_slot),
				      true);
		}
		first += chunk;
		if (op->self.index == 0)
			op->shared->ctx.traces_waits = op->self.block == 0;
		if (!ep_spans(op) || first >= tokens)
			return;
	}
}

MORI_INLINE void dispatch_send(struct ep_call *op)
{
	ep_step(op, MORI_TRACE_DISPATCH_COUNT);
	if (!ep_await_freed(op, EP_ROOM, MORI_PHASE_DISPATCH_COUNTS, ep_job(op),
			    op->shared->unfreed))
		return;
	if (ep_spans(op) && ep_masks(op) && !dispatch_choose_slot(op))
		return;
	if (op->self.block < op->shared->routing.routers && !dispatch_route(op))
		return;
	/* Gets memory moving while the counts are on their way. */
	MORI_UNROLL
	for (uint32_t field = 0; field < MORI_EP_INPUTS; field++)
		if (field != MORI_EP_IN_IDS)
			ep_prefetch(op, op->mine->inputs[field],
				    (uint64_t)op->mine->tokens * ep_input_bytes(op, field));
	if (ep_pushes(op))
		dispatch_push(op);
	else
		dispatch_pack(op);
}

/* Block 0 passes on the flags of the sources held here, so every rank polls only its own memory. */
MORI_INLINE bool dispatch_relay(const struct ep_call *op, enum mori_phase phase, uint32_t end)
{
	uint32_t size = op->shape->group_ranks;

	if (!ep_await_tokens(op, EP_RELAY, phase, ep_rail(op), end))
		return false;
	EP_EACH(op, i, op->shape->ranks) {
		uint32_t source = ep_relay(op, i / size), rank = ep_group(op).first + i % size;
		uint32_t arrived = ep_has_parted(op, source) ? 0 : op->shared->tile[i / size];

		if (rank != op->link->rank && source != op->link->rank && !ep_was_silent(op, rank))
			mori_flag_publish(
				&ep_flags_on(op, rank, op->shape->flags.arrived[op->kind])[source],
				ep_flag(op, arrived ? arrived : EP_NOTHING));
	}
	mori_block_sync();
	return true;
}

/* Reads the header and this rank's counts from each batch that has arrived. */
MORI_INLINE void dispatch_read_counts(const struct ep_call *op)
{
	const struct mori_ep_shape *shape = op->shape;

	EP_EACH(op, i, shape->ranks * shape->count_words) {
		uint32_t source = i / shape->count_words, word = i % shape->count_words;
		uint32_t arrived = op->shared->tile[source], slot = arrived % EP_SLOTS;
		uint32_t at = word < MORI_EP_HEADER_WORDS ? shape->header / 4 + word
							  : op->link->rank * shape->buckets + word -
								    MORI_EP_HEADER_WORDS;

		op->shared->payloads[i] =
			arrived ? mori_load_32(move_batch_of(op, source, slot) + at * 4) : 0;
		if (!word)
			op->shared->slots[source] = slot;
	}
}

/* Combine needs the entries of the batches that this rank holds, after those are gone. */
MORI_INLINE void dispatch_note_held(const struct ep_call *op)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t most = MORI_MAX(op->shared->most_tokens, 1) * shape->fanout;

	MORI_NO_UNROLL
	for (uint32_t i = op->self.block * op->self.threads + op->self.index;
	     i < shape->inbound * most; i += op->self.blocks * op->self.threads) {
		uint32_t slot = i / most, entry = i % most;
		uint32_t source = slot < shape->spares
					  ? ep_spare_user(op, op->link->rank, slot, op->kind)
					  : ep_relay(op, slot - shape->spares);
		uint32_t tokens = source == MORI_EP_NOWHERE ? 0 : plan_tokens(op, source);

		if (!entry && !dispatch_reweighs(op))
			dispatch_note(op, shape->routes.held_tokens + slot, tokens);
		if (entry < tokens * shape->fanout)
			dispatch_note_entry(
				op, shape->routes.held,
				(uint64_t)slot * shape->max_tokens * shape->fanout + entry,
				ep_batch_entries(op,
						 move_batch_of(op, source,
							       op->shared->slots[source]))[entry]);
	}
}

/*
 * Plans and unpacks, a chunk at a time. The first is the same on all ranks, so all get every
 * header. Once the mask has changed the step will be repeated, and only the relay's work is left.
 */
MORI_INLINE void dispatch_receive(struct ep_call *op)
{
	uint32_t first = 0, end = ep_chunk_tokens(op, 0);

	MORI_NO_UNROLL
	for (;;) {
		enum mori_phase phase =
			first ? MORI_PHASE_DISPATCH_ROWS : MORI_PHASE_DISPATCH_COUNTS;
		bool stale;

		if ((ep_spans(op) && op->self.block == 0 && !dispatch_relay(op, phase, end)) ||
		    !ep_await_tokens(op, EP_ARRIVED, phase, ep_job(op), end))
			return;
		if (!first)
			dispatch_read_counts(op);
		/* A peer that has failed leaves its batch, in which this rank may find why. */
		stale = ep_mask_has_changed(op, EP_ENDED);
		if (!stale && !first) {
			if (!dispatch_plan(op, op->self.block == 0 && !dispatch_reweighs(op)))
				return;
			ep_step(op, MORI_TRACE_DISPATCH_FORWARD);
			if (ep_spans(op))
				dispatch_note_held(op);
		}
		if (!stale && !dispatch_reweighs(op))
			move_unpack(op, first, MORI_MIN(end, op->shared->most_tokens));
		if (!ep_spans(op) || end >= (stale ? EP_ALL_TOKENS : op->shared->most_tokens))
			return;
		first = end;
		end = stale ? EP_ALL_TOKENS : end + ep_chunk_tokens(op, op->shared->most_tokens);
	}
}

/* Moving ends in the sending half if sources push, and else in the receiving half. */
MORI_INLINE bool dispatch_arrive(struct ep_call *op, bool ok)
{
	if (!ep_pushes(op))
		ep_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (ok && op->self.block == 0 && MORI_RARELY(ep_spares(op)))
		ok = detour_forward(op) && detour_pass_on(op, MORI_PHASE_DISPATCH_ROWS);
	MORI_NO_UNROLL
	do {
		if (ok && !ep_pushes(op))
			dispatch_receive(op);
		ep_step(op, MORI_TRACE_DISPATCH_ARRIVE);
		if (!ep_arrive(op, &ep_control(op)->sync.sent))
			return false;
	} while (ep_must_repeat(op));
	if (ep_spares(op) && op->mask_changes)
		detour_claim(op, MORI_EP_KIND_DISPATCH);
	if (!op->shared->ctx.failed)
		ep_tell_group(op, op->shape->flags.freed[op->kind], op->link->rank, 0,
			      ep_pushes(op));
	return true;
}

/* For the last block. Pushed rows must have arrived. A call that failed leaves counts of 0. */
MORI_INLINE void dispatch_finish(struct ep_call *op)
{
	const struct mori_ep_shape *shape = op->shape;
	const struct mori_ep_rank *mine = op->mine;
	bool ok;

	ep_step(op, MORI_TRACE_DISPATCH_RECEIVE);
	/* Only large batches set these, and one as old as the count of calls would look new. */
	EP_EACH(op, i, op->shared->routing.alone ? 0 : 2 * MORI_EP_MAX_ROUTERS)
		ep_flags(op, shape->flags.routers)[i] = 0;
	if (ep_is_last_thread(op) && !dispatch_reweighs(op)) {
		dispatch_note(op, MORI_EP_TOKENS_SENT, mine->tokens);
		dispatch_note(op, MORI_EP_DISPATCH_NUMBER, op->shared->number);
	}
	ok = ep_end(op, mori_block_ok(&op->shared->ctx),
		    ep_pushes(op) || (ep_spans(op) && shape->group_ranks > 1),
		    MORI_PHASE_DISPATCH_ROWS);
	EP_EACH(op, i, MORI_RARELY(!ok) ? shape->buckets + 1 : 0)
		dispatch_note(op, i ? shape->routes.counts + i - 1 : MORI_EP_ROWS_RECEIVED, 0);
	if (ep_pushes(op) && MORI_RARELY(mine->kept) && ok)
		mori_copy((MORI_GLOBAL char *)(mine->kept + shape->routes.returns),
			  op->link->heap + shape->returns,
			  mine->routes[MORI_EP_ROWS_END] * sizeof(uint32_t), op->self.index,
			  op->self.threads, false);
	if (MORI_RARELY(mine->slot_counts)) {
		const struct mori_ep_count_launch count = { (MORI_GLOBAL int32_t *)(op->link->heap +
										    shape->ids),
							    0,
							    mine->slot_counts,
							    op->link->rank * shape->local_experts,
							    shape->local_experts,
							    shape->top_k };

		ep_count_slots(&count, ok ? mine->routes[MORI_EP_ROWS_RECEIVED] : 0, op->self,
			       op->shared->payloads);
	}
}

MORI_APART void ep_dispatch(enum mori_ep_scope scope, const struct mori_ep_launch *launch,
			    struct mori_thread self, struct ep_shared *shared)
{
	struct ep_call call = ep_call_of(MORI_EP_KIND_DISPATCH, scope, launch, self, shared);
	struct ep_call *op = &call;
	bool sends = op->call->halves & MORI_EP_SEND, receives = op->call->halves & MORI_EP_RECEIVE;

	ep_prefetch(op, op->mine->inputs[MORI_EP_IN_IDS],
		    sends ? (uint64_t)op->mine->tokens * op->shape->top_k * 4 << op->mine->wide_ids
			  : 0);
	ep_begin(op);
	/* A thread of another wave than the last, if there are several. */
	if (op->self.index == op->self.threads / 2) {
		shared->routing = route_of(op);
		if (!ep_pushes(op))
			dispatch_use_slot(op, ep_spares(op) + op->group);
		shared->cut_off = 0;
	}
	if (ep_is_last_thread(op))
		shared->number = shared->ctx.epoch;
	if (ep_enter(op, MORI_TRACE_DISPATCH) && sends)
		dispatch_send(op);
	if ((!(ep_pushes(op) ? sends : receives) ||
	     dispatch_arrive(op, ep_pushes(op) || mori_block_ok(&shared->ctx))) &&
	    receives)
		dispatch_finish(op);
	ep_leave(op, MORI_TRACE_DISPATCH);
}

#endif
