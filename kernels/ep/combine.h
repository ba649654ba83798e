/*
 * Combine: stage, add and return. docs/ep-protocol.md draws it.
 *
 * Holders read zero-copy rows where the experts left them. Other rows are staged first: at their
 * origin if sources push, and otherwise in the heap of the rank that has them.
 */
#ifndef MORI_KERNELS_EP_COMBINE_H
#define MORI_KERNELS_EP_COMBINE_H

#include "kernels/ep/detour.h"
#include "kernels/ep/reduce.h"
#include "kernels/reduce/send.h"

/* Pushed rows go to this many origins in turn, which keeps every link busy. */
#define COMBINE_STREAMS 8

MORI_INLINE bool combine_begin(struct ep_call *op)
{
	const struct mori_ep_rank *mine = op->mine;
	uint32_t tokens = 0, end = 0, number = 0, slot_bytes = mine->tokens * op->shape->top_k * 4;

	if (ep_is_last_thread(op)) {
		tokens = mine->routes[MORI_EP_TOKENS_SENT];
		end = mine->routes[MORI_EP_ROWS_END];
		number = mine->routes[MORI_EP_DISPATCH_NUMBER];
	}
	ep_prefetch(op, mine->routes, op->shape->routes.entries * 4 + 2 * (uint64_t)slot_bytes);
	if (op->call->weighs) {
		ep_prefetch(op, mine->slot_ids, (uint64_t)slot_bytes << op->call->wide_slot_ids);
		ep_prefetch(op, mine->slot_weights, slot_bytes);
	}
	ep_begin(op);
	if (ep_is_last_thread(op)) {
		bool lacks = end > mine->rows_given;

		op->shared->number = number;
		op->shared->agreement = (op->call->signature * 0x9e3779b1u + number) << 1 | 1;
		if (MORI_RARELY(lacks || tokens != mine->tokens))
			ep_fail(op, lacks ? MORI_FAULT_SHORT_INPUT : MORI_FAULT_TOKENS,
				MORI_PHASE_COMBINE_ROWS, op->link->rank, lacks ? end : tokens,
				lacks ? mine->rows_given : mine->tokens, true);
	}
	return ep_enter(op, MORI_TRACE_COMBINE);
}

/* A wave stages the span at @at of a @row. */
MORI_INLINE void combine_stage_span(const struct ep_call *op, uint32_t field, uint32_t row,
				    uint32_t at)
{
	struct mori_quant wire = combine_wire_if(op, field, !ep_spans(op));
	struct mori_ep_array staged = op->call->in_heap[field];
	uint32_t bytes = ep_input_bytes(op, field), place = row;
	MORI_GLOBAL char *to = op->link->heap;
	const struct mori_targets targets = { &to,
					      0,
					      1,
					      0,
					      mori_wire_scales_at(wire, bytes),
					      op->call->streaming,
					      staged.pitch % 16 == 0 };

	if (ep_pushes(op)) {
		uint32_t origin_rows = op->shape->max_tokens * op->shape->fanout;

		place = op->mine->returns[row];
		to = op->shared->peers[place / origin_rows];
		place %= origin_rows;
	}
	to += staged.start + (uint64_t)place * staged.pitch;
	mori_send_span(wire, &targets, op->mine->inputs[field] + (uint64_t)row * bytes, at,
		       MORI_MIN(at + MORI_COPY_SPAN, bytes), mori_lane(op->self));
}

/* The waves take the spans of each bucket's rows in turn, and go on where the last bucket ended. */
MORI_INLINE void combine_stage(const struct ep_call *op, uint32_t field)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t spans = mori_divide_up(ep_input_bytes(op, field), MORI_COPY_SPAN);
	uint32_t streams = ep_pushes(op) ? COMBINE_STREAMS : 1;
	uint32_t item = mori_wave(op->self) * op->self.blocks + op->self.block;

	MORI_NO_UNROLL
	for (uint32_t bucket = 0; op->call->stages[field] && bucket < shape->buckets; bucket++) {
		uint32_t count = op->mine->routes[shape->routes.counts + bucket];
		uint32_t first = op->mine->routes[shape->routes.offsets + bucket];
		uint32_t run = mori_divide_up(count, streams);

		MORI_NO_UNROLL
		for (; item < run * streams * spans;
		     item += mori_waves(op->self) * op->self.blocks) {
			uint32_t turn = item / spans, row = turn % streams * run + turn / streams;

			if (row < count)
				combine_stage_span(op, field, first + row,
						   item % spans * MORI_COPY_SPAN);
		}
		item -= run * streams * spans;
	}
}

/* One block tells each holder of its group where the rows of its inbound slots start, plus 1. */
MORI_INLINE void combine_signal_ready(const struct ep_call *op, bool staged)
{
	const struct mori_ep_shape *shape = op->shape;

	EP_EACH(op, i, shape->group_ranks * shape->ready_words) {
		uint32_t member = i / shape->ready_words, word = i % shape->ready_words;
		uint32_t rank = ep_group(op).first + member, base = 0, source;
		uint32_t slot = ep_spans(op) ? (word - 1) * shape->bucket_inverse >> 32 : 0;
		MORI_GLOBAL uint64_t *flag = ep_flags_on(op, rank, shape->flags.ready) +
					     op->member * shape->ready_words + word;

		if (ep_was_silent(op, rank))
			continue;
		if (!word) {
			if (staged)
				mori_flag_publish(flag, ep_flag(op, op->shared->agreement));
			else
				mori_flag_publish_earlier(flag, ep_flag(op, op->shared->agreement));
			continue;
		}
		source = slot < ep_spares(op)
				 ? ep_spare_user(op, rank, slot, MORI_EP_KIND_DISPATCH)
				 : (slot - ep_spares(op)) * shape->group_ranks + member;
		if (source != MORI_EP_NOWHERE)
			base = op->mine->routes[shape->routes.bases +
						((source - slot) * shape->buckets + word - 1)] +
			       1;
		mori_flag_store(flag, ep_flag(op, base));
	}
}

/* Makes this rank's rows readable for its group. False if the rank has failed. */
MORI_INLINE bool combine_offer(struct ep_call *op)
{
	bool stages = op->call->stages[MORI_EP_IN_ROWS] || op->call->stages[MORI_EP_IN_WEIGHTS];

	ep_step(op, MORI_TRACE_COMBINE_PUSH);
	if (!ep_await_freed(op, EP_ROOM, MORI_PHASE_COMBINE_ROOM, ep_job(op), op->shared->unfreed))
		return false;
	if (stages) {
		combine_stage(op, MORI_EP_IN_WEIGHTS);
		combine_stage(op, MORI_EP_IN_ROWS);
	}
	if (stages ? mori_block_arrive(&op->shared->ctx, &ep_control(op)->sync.sent, op->self)
		   : op->self.block == 0)
		combine_signal_ready(op, stages);
	return true;
}

/*
 * Compares the agreements of the ranks that were just waited for; that of a masked rank is 0. The
 * sums need not wait for this, since they stay within the arrays, and are poisoned after a failure.
 */
MORI_INLINE void combine_compare(const struct ep_call *op, bool of_sums)
{
	struct ep_team team = of_sums ? ep_rail(op) : ep_group(op);

	EP_EACH(op, i, op->self.block == op->self.blocks - 1 ? team.count : 0) {
		MORI_GLOBAL const char *sums = of_sums ? combine_sums_from(op, i) : 0;
		uint32_t agreement = !of_sums ? op->shared->payloads[i * op->shape->ready_words]
				     : sums   ? mori_load_32(sums)
					      : 0;
		uint32_t rank = team.first + i * team.stride, via = rank;

		if (!MORI_RARELY(agreement && agreement != op->shared->agreement))
			continue;
		if (of_sums && op->shared->tile[i] % EP_SLOTS < ep_spares(op))
			via = ep_detour_of(op, rank).via;
		/* A rank that has evicted this one may be in a later call. */
		if (!ep_has_parted(op, via))
			ep_fail(op, MORI_FAULT_MISMATCH,
				of_sums ? MORI_PHASE_COMBINE_SUMS : MORI_PHASE_COMBINE_ROWS, rank,
				op->shared->agreement, agreement, true);
	}
}

/* Waits for what tokens @first to @end - 1 add, a @chunk at a time, and adds it. */
MORI_INLINE void combine_add(struct ep_call *op, enum reduce_kind kind, uint32_t first,
			     uint32_t end, uint32_t chunk)
{
	bool of_sums = kind == REDUCE_SUMS_TO_OUTPUT;

	MORI_NO_UNROLL
	for (;; first += chunk) {
		ep_step(op, MORI_TRACE_COMBINE_RECEIVE);
		if (op->self.index == op->self.threads / 2)
			reduce_prepare(op, kind, first, MORI_MIN(chunk, end - first));
		if (of_sums ? !ep_await_tokens(op, EP_ARRIVED, MORI_PHASE_COMBINE_SUMS, ep_rail(op),
					       first + chunk)
			    : !ep_await_words(op, EP_READY, MORI_PHASE_COMBINE_ROWS, ep_group(op),
					      op->shape->flags.ready, op->shape->ready_words))
			return;
		ep_step(op, kind == REDUCE_ROWS_TO_SUMS ? MORI_TRACE_COMBINE_NODE_SUM
							: MORI_TRACE_COMBINE_SUM);
		reduce_field(op, kind, MORI_EP_IN_ROWS);
		if (MORI_RARELY(op->call->with_weights))
			reduce_field(op, kind, MORI_EP_IN_WEIGHTS);
		combine_compare(op, of_sums);
		if (!of_sums || first + chunk >= end)
			return;
		mori_block_sync();
	}
}

/* combine_add(), for a block that is @ok. True in the last block to arrive at @counter. */
MORI_INLINE bool combine_add_and_arrive(struct ep_call *op, enum reduce_kind kind, bool ok,
					uint32_t first, uint32_t end, uint32_t chunk,
					MORI_GLOBAL uint32_t *counter)
{
	MORI_NO_UNROLL
	do {
		if (ok)
			combine_add(op, kind, first, end, chunk);
		ep_step(op, kind == REDUCE_ROWS_TO_SUMS ? MORI_TRACE_COMBINE_SEND
							: MORI_TRACE_COMBINE_FINISH);
		if (!ep_arrive(op, counter))
			return false;
	} while (ep_must_repeat(op));
	return true;
}

/* Without a mask, a peer that timed out on this rank may have overwritten the rows read here. */
MORI_INLINE void combine_check_notice(const struct ep_call *op)
{
	if (!ep_masks(op) && !op->call->external && ep_is_last_thread(op) &&
	    mori_check_notice(op->link))
		mori_block_fail(&op->shared->ctx);
}

/* Adds the tokens that this rank held. The last block to finish a chunk returns its sums. */
MORI_INLINE bool combine_return(const struct ep_call *op)
{
	MORI_GLOBAL uint32_t *counter = ep_control(op)->past_chunk;
	uint32_t most = 0, first = 0, chunk;

	for (uint32_t slot = 0; slot < op->shape->inbound; slot++)
		most = MORI_MAX(most, op->mine->routes[op->shape->routes.held_tokens + slot]);
	chunk = ep_chunk_tokens(op, most);
	EP_EACH(op, slot, op->self.block == 0 ? op->shape->inbound : 0) {
		MORI_GLOBAL char *sums = combine_sums_for(op, slot);

		if (sums)
			*(MORI_GLOBAL uint32_t *)sums = op->shared->agreement;
	}
	MORI_NO_UNROLL
	do {
		/* A block that repeats a chunk alone then rejoins the others. */
		struct ep_call step = *op;

		if (combine_add_and_arrive(&step, REDUCE_ROWS_TO_SUMS, true, first, most, chunk,
					   counter++)) {
			combine_check_notice(op);
			if (ep_announce_mask(&step))
				ep_send_chunk(op, 0, op->shape->inbound, first, first + chunk,
					      most);
		}
		if (!mori_block_ok(&op->shared->ctx))
			return false;
	} while ((first += chunk) < most);
	return true;
}

/*
 * Adds this rank's own tokens. A zero-copy call ends once the group has read its rows, so that the
 * caller may write them again. The group may also read the sums in this rank's spares.
 */
MORI_INLINE void combine_receive(struct ep_call *op, bool ok)
{
	MORI_GLOBAL uint32_t *unfreed = &ep_control(op)->unfreed[MORI_EP_KIND_DISPATCH];
	uint32_t tokens = op->mine->tokens;

	if (ok && op->self.block == 0 && MORI_RARELY(ep_spares(op)))
		ok = detour_pass_on(op, MORI_PHASE_COMBINE_SUMS);
	if (!combine_add_and_arrive(
		    op, ep_spans(op) ? REDUCE_SUMS_TO_OUTPUT : REDUCE_ROWS_TO_OUTPUT, ok, 0, tokens,
		    ep_chunk_tokens(op, tokens), &ep_control(op)->sync.finished))
		return;
	ok = mori_block_ok(&op->shared->ctx);
	if (ok)
		ep_tell_group(op, op->shape->flags.freed[op->kind], op->link->rank, 0, false);
	if (!ep_spans(op))
		combine_check_notice(op);
	/* Ranks that answer a dispatch have freed it, so the next need not wait. */
	if (ep_masks(op) && !ep_spans(op) && ep_is_last_thread(op) &&
	    *unfreed == op->shared->number)
		*unfreed = 0;
	ok = ep_end(op, ok, !op->call->external || ep_spares(op), MORI_PHASE_COMBINE_READERS);
	/* A replayed graph cannot return an error, so the output must not pass for a result. */
	MORI_NO_UNROLL
	for (uint32_t field = 0; MORI_RARELY(!ok) && field <= op->call->with_weights; field++)
		mori_fill(op->mine->outputs[field],
			  mori_nan_byte(combine_format(op, field), op->call->fnuz),
			  (uint64_t)tokens * ep_input_bytes(op, field), op->self);
}

MORI_APART void ep_combine(enum mori_ep_scope scope, const struct mori_ep_launch *launch,
			   struct mori_thread self, struct ep_shared *shared)
{
	struct ep_call op = ep_call_of(MORI_EP_KIND_COMBINE, scope, launch, self, shared);
	bool ok = combine_begin(&op);

	if (ok && op.call->halves & MORI_EP_SEND)
		ok = combine_offer(&op) && (!ep_spans(&op) || combine_return(&op));
	if (op.call->halves & MORI_EP_RECEIVE)
		combine_receive(&op, ok);
	ep_leave(&op, MORI_TRACE_COMBINE);
}

#endif
