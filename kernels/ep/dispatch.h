/*
 * Dispatch: route, pack, plan and unpack. docs/ep-protocol.md draws it.
 *
 * On one node without a mask, a source packs straight into the rows that it is granted, and nothing
 * is left to unpack. Otherwise it packs records, and only the destination writes its rows.
 */
#ifndef MORI_KERNELS_EP_DISPATCH_H
#define MORI_KERNELS_EP_DISPATCH_H

#include "kernels/ep/move.h"
#include "kernels/ep/route.h"

/* Gets memory moving while the counts are on their way. */
MORI_INLINE void dispatch_prefetch_share(const struct dispatch *d, MORI_GLOBAL const void *array,
					 uint32_t row_bytes)
{
	uint32_t blocks = d->op.self.blocks;
	uint32_t bytes =
		MORI_MIN((uint64_t)d->mine->tokens * row_bytes, blocks * MORI_PREFETCH_BYTES);
	uint32_t share = mori_divide_up(bytes, blocks), at = d->op.self.block * share;

	if (array && at < bytes)
		mori_prefetch_range((MORI_GLOBAL const char *)array + at,
				    MORI_MIN(share, bytes - at), d->op.self);
}

MORI_INLINE void dispatch_prefetch(const struct dispatch *d)
{
	dispatch_prefetch_share(d, d->mine->ids, d->op.shape->top_k * 4);
	dispatch_prefetch_share(d, d->mine->weights, d->op.shape->top_k * 4);
	dispatch_prefetch_share(d, d->mine->scales, d->op.shape->scale_bytes);
	dispatch_prefetch_share(d, d->mine->rows, d->call->input_bytes);
}

/* One block puts the chunk that all blocks have packed, and tells each neighbour. */
MORI_INLINE void dispatch_send_chunk(const struct dispatch *d, uint32_t first, uint32_t chunk)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t others = shape->groups - 1, tokens = d->mine->tokens;
	uint32_t words = mori_divide_up(MORI_MAX(MORI_MIN(chunk, tokens - first), 1), EP_WORD);

	EP_EACH(op, i, words * others) {
		uint32_t group = ep_other_group(op, i % others),
			 rank = ep_rank_of(ep_rail(op), group);
		const struct ep_parcel parcel = {
			dispatch_manifest_for(d, group),
			ep_slot_from(shape->manifests, op->group),
			mori_ep_manifest_entries(shape) + (uint64_t)tokens * shape->group_fanout *
								  sizeof(struct mori_ep_entry),
			move_records_for(op, group),
			ep_slot_from(shape->records, op->group),
			d->shared->arrays[FORM_RECORD][FIELD_ROW].stride,
			route_entries_for(d, group),
			tokens,
		};

		if (ep_has_word(op, rank, first + i / others * EP_WORD, tokens))
			ep_put_word(op, rank, &parcel, first + i / others * EP_WORD);
	}
	mori_block_sync();
	EP_EACH(op, i, op->link->ranks) {
		uint32_t rank = move_source_of(d, i);

		if (ep_is_neighbour(op, rank) && !ep_is_silent(op, rank))
			mori_channel_signal(op->link, rank,
					    shape->flags.landed + op->link->rank * sizeof(uint64_t),
					    ep_flag(op, ep_progress(first, first + chunk, tokens)));
	}
}

/*
 * One block passes on to its group the flags of the sources that this rank holds, the first time
 * with their counts. So every rank polls only its own memory.
 */
MORI_INLINE void dispatch_relay(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	const uint32_t *landed = &d->shared->move.payloads[EP_PAYLOADS];
	uint32_t words = d->unpacked ? 1 : dispatch_count_words(d) + 1;

	EP_EACH(op, i, op->link->ranks * words) {
		uint32_t group = i / words / shape->group_ranks,
			 member = i / words % shape->group_ranks;
		uint32_t source = ep_rank_of(ep_rail(op), group), word = i % words;
		uint32_t rank = ep_rank_of(ep_group(op), member);

		if (ep_is_mapped(op, source) || ep_is_silent(op, rank))
			continue;
		if (word && landed[group])
			mori_flag_store(
				&ep_flags_on(op, rank,
					     shape->flags.counts)[source * (words - 1) + word - 1],
				ep_flag(op, ((MORI_GLOBAL uint32_t *)dispatch_manifest_of(
						    d, source))[dispatch_manifest_word(d, member,
										       word - 1)]));
		else if (!word && member != op->member && landed[group])
			mori_flag_publish(&ep_flags_on(op, rank, shape->flags.landed)[source],
					  ep_flag(op, landed[group]));
		else if (!word && member != op->member)
			mori_flag_store(&ep_flags_on(op, rank, shape->flags.silenced)[source],
					ep_derived_reason(ep_mask_of(op, source)));
	}
}

/* Combine needs the entries of the tokens that this rank holds, after their manifests are gone. */
MORI_INLINE void dispatch_note_held(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	uint32_t groups = op->shape->groups, fanout = op->shape->group_fanout;
	uint32_t most = d->shared->most_tokens * fanout;

	MORI_NO_UNROLL
	for (uint32_t i = op->self.block * op->self.threads + op->self.index; i < groups * most;
	     i += op->self.blocks * op->self.threads) {
		uint32_t source = ep_rank_of(ep_rail(op), i / most);

		if (i % most < plan_tokens(d, source) * fanout)
			dispatch_note_entry(
				d, op->shape->routes.held,
				(uint64_t)(i / most) * op->shape->max_tokens * fanout + i % most,
				dispatch_entries_in(d, dispatch_manifest_of(d, source))[i % most]);
	}
}

MORI_INLINE void dispatch_count_slots(const struct dispatch *d, uint32_t rows)
{
	const struct ep_call *op = &d->op;
	MORI_GLOBAL const int32_t *ids =
		(MORI_GLOBAL const int32_t *)(op->link->heap + op->shape->ids);
	uint32_t *counts = d->shared->move.payloads, experts = op->shape->local_experts;

	EP_EACH(op, expert, experts)
		counts[expert] = 0;
	mori_block_sync();
	for (uint32_t i = op->self.index; i < rows * op->shape->top_k; i += op->self.threads) {
		uint32_t expert = ep_local_expert(op->shape, op->link->rank, ids[i]);

		if (expert < experts)
			mori_shared_add(&counts[expert], 1);
	}
	mori_block_sync();
	EP_EACH(op, expert, experts)
		d->mine->slot_counts[expert] = counts[expert];
}

/* Rows must have arrived, and a relay's records are free only once its group has read them. */
MORI_INLINE bool dispatch_awaits_group(const struct mori_ep_shape *shape)
{
	return shape->pushes || (shape->groups > 1 && shape->group_ranks > 1);
}

/* For the last block. A call that failed leaves counts of 0. */
MORI_INLINE void dispatch_finish(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t rows = d->mine->routes[MORI_EP_ROWS_PLANNED],
		 end = d->mine->routes[MORI_EP_ROWS_END];
	uint64_t bad_ids = ep_control(op)->bad_ids;
	bool ok = ep_announce_mask(op);

	ep_end(op, ok, dispatch_awaits_group(shape));
	if (!ok) {
		rows = end = 0;
		EP_EACH(op, bucket, shape->buckets)
			dispatch_note(d, shape->routes.counts + bucket, 0);
	}
	if (op->self.index == 0) {
		dispatch_note(d, MORI_EP_ROWS_RECEIVED, rows);
		dispatch_note(d, MORI_EP_TOKENS_SENT, d->mine->tokens);
		dispatch_note(d, MORI_EP_DISPATCH_NUMBER, op->shared->ctx.epoch);
		if (bad_ids)
			mori_flag_store(&op->link->report->bad_ids, bad_ids);
	}
	if (d->mine->kept && shape->pushes)
		mori_copy((MORI_GLOBAL char *)(d->mine->kept + shape->routes.returns),
			  op->link->heap + shape->returns, end * sizeof(uint32_t), op->self.index,
			  op->self.threads, false);
	if (d->mine->slot_counts)
		dispatch_count_slots(d, rows);
}

enum dispatch_step {
	DISPATCH_TALLY,	 /* after room */
	DISPATCH_ROUTE,	 /* after the earlier routers' tallies */
	DISPATCH_ROUTED, /* only the wait for all routers */
	DISPATCH_PACK,	 /* after the grants */
	DISPATCH_RELAY,	 /* after the flags of the sources held here */
	DISPATCH_PLAN,	 /* after all counts */
	DISPATCH_UNPACK, /* after the flags of all sources */
	DISPATCH_ARRIVE,
	DISPATCH_FINISH, /* after the group has freed the call */
	DISPATCH_END
};

MORI_INLINE struct ep_wait dispatch_wait(const struct dispatch *d, uint32_t step)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_flags *flags = &op->shape->flags;
	enum mori_phase counts = MORI_PHASE_DISPATCH_COUNTS, rows = MORI_PHASE_DISPATCH_ROWS;
	uint64_t landed = ep_flag(op, d->unpacked + d->shared->chunk);
	struct ep_wait wait;

	switch (step) {
	case DISPATCH_TALLY:
		return ep_wait_for_room(op, counts);
	case DISPATCH_ROUTE:
		return route_wait(op, flags->tallied, op->self.block);
	case DISPATCH_ROUTED:
		return route_wait(op, flags->routed, d->shared->routing.routers);
	case DISPATCH_PACK:
		return ep_wait_for_words(op, EP_GRANTS, counts, ep_job(op), flags->grants,
					 op->shape->buckets);
	case DISPATCH_RELAY:
		wait = ep_wait_for(op, EP_RELAY, d->unpacked ? rows : counts, ep_rail(op),
				   flags->landed, landed);
		wait.payloads = EP_PAYLOADS;
		return wait;
	case DISPATCH_PLAN:
		return ep_wait_for_words(op, EP_COUNTS, counts, ep_job(op), flags->counts,
					 dispatch_count_words(d));
	case DISPATCH_UNPACK:
		return ep_wait_for(op, EP_LANDED, rows, ep_job(op), flags->landed, landed);
	default:
		return ep_wait_for_group(op, rows);
	}
}

/*
 * The network gets every chunk at once. Within a node, packing stays one chunk ahead of unpacking,
 * so that records are read from the cache.
 */
MORI_INLINE uint32_t dispatch_next_move(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	bool receives = d->call->halves & MORI_EP_RECEIVE && !op->shape->pushes;

	if (d->packed < EP_ALL_TOKENS &&
	    (!receives || op->shape->groups > 1 || d->packed <= d->unpacked + d->shared->chunk))
		return DISPATCH_PACK;
	if (!receives)
		return DISPATCH_ARRIVE;
	if (!d->unpacked)
		ep_trace_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (op->shape->groups > 1 && op->self.block == 0)
		return DISPATCH_RELAY | EP_WAITS;
	return (d->unpacked ? DISPATCH_UNPACK : DISPATCH_PLAN) | EP_WAITS;
}

/* If sources push, the last block plans for the whole rank. */
MORI_INLINE uint32_t dispatch_after_routing(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;

	if (op->shape->pushes)
		ep_trace_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (op->shape->pushes && op->self.block == op->self.blocks - 1)
		return DISPATCH_PLAN | EP_WAITS;
	return move_packs_by_entries(op->shape) ? DISPATCH_ROUTED | EP_WAITS : DISPATCH_PACK;
}

MORI_INLINE uint32_t dispatch_pack_chunk(struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	uint32_t first = d->packed, end = first + d->shared->chunk;

	if (!first)
		ep_trace_step(op, op->shape->pushes ? MORI_TRACE_DISPATCH_COPY
						    : MORI_TRACE_DISPATCH_PACK);
	dispatch_pack(d, first, MORI_MIN(end, d->mine->tokens));
	if (!op->shape->pushes) {
		if (mori_block_arrive(&op->shared->ctx,
				      &ep_control(op)->past_chunk[first / d->shared->chunk],
				      op->self))
			dispatch_send_chunk(d, first, d->shared->chunk);
		if (op->self.index == 0)
			op->shared->ctx.traces_waits = op->self.block == 0;
	}
	d->packed = end < d->mine->tokens ? end : EP_ALL_TOKENS;
	return dispatch_next_move(d);
}

MORI_INLINE uint32_t dispatch_unpack_chunk(struct dispatch *d)
{
	uint32_t first = d->unpacked;

	if (!first && d->op.shape->groups > 1)
		dispatch_note_held(d);
	d->unpacked += d->shared->chunk;
	dispatch_unpack(d, first, MORI_MIN(d->unpacked, d->shared->most_tokens));
	return d->unpacked < d->shared->most_tokens ? dispatch_next_move(d) : DISPATCH_ARRIVE;
}

MORI_INLINE uint32_t dispatch_await_group(const struct dispatch *d, bool ok)
{
	ep_trace_step(&d->op, MORI_TRACE_DISPATCH_RECEIVE);
	return DISPATCH_FINISH | (ok && dispatch_awaits_group(d->op.shape) ? EP_WAITS : 0);
}

/* Moving ends in the sending half if sources push, and otherwise in the receiving half. */
MORI_INLINE uint32_t dispatch_arrive(struct dispatch *d)
{
	struct ep_call *op = &d->op;
	bool receives = d->call->halves & MORI_EP_RECEIVE, ok;

	ep_trace_step(op, MORI_TRACE_DISPATCH_ARRIVE);
	if ((!op->shape->pushes && !receives) ||
	    !mori_block_arrive(&op->shared->ctx, &ep_control(op)->sync.sent, op->self))
		return DISPATCH_END;
	if (ep_must_repeat(op)) {
		d->unpacked = 0;
		return dispatch_next_move(d);
	}
	ok = !op->shared->ctx.failed;
	if (ok)
		ep_free_group(op, op->shape->pushes);
	return receives ? dispatch_await_group(d, ok) : DISPATCH_END;
}

/* Gives the next step. */
MORI_INLINE uint32_t dispatch_do(struct dispatch *d, uint32_t step)
{
	const struct ep_call *op = &d->op;
	bool pushes = op->shape->pushes;

	switch (step) {
	case DISPATCH_TALLY:
		if (op->self.block >= d->shared->routing.routers)
			return dispatch_after_routing(d);
		dispatch_tally(d);
		return DISPATCH_ROUTE | (op->self.block ? EP_WAITS : 0);
	case DISPATCH_ROUTE:
		dispatch_route(d);
		return dispatch_after_routing(d);
	case DISPATCH_ROUTED:
		return DISPATCH_PACK | (pushes ? EP_WAITS : 0);
	case DISPATCH_PACK:
		return dispatch_pack_chunk(d);
	case DISPATCH_RELAY:
		dispatch_relay(d);
		return (d->unpacked ? DISPATCH_UNPACK : DISPATCH_PLAN) | EP_WAITS;
	case DISPATCH_PLAN:
		if (!dispatch_plan(d, pushes || op->self.block == 0))
			return DISPATCH_ARRIVE;
		if (!pushes)
			ep_trace_step(op, MORI_TRACE_DISPATCH_FORWARD);
		return (pushes ? DISPATCH_ROUTED : DISPATCH_UNPACK) | EP_WAITS;
	case DISPATCH_UNPACK:
		return dispatch_unpack_chunk(d);
	case DISPATCH_ARRIVE:
		return dispatch_arrive(d);
	default:
		dispatch_finish(d);
		return DISPATCH_END;
	}
}

/* Gives the first step. */
MORI_INLINE uint32_t dispatch_begin(struct dispatch *d)
{
	struct ep_call *op = &d->op;
	bool sends = d->call->halves & MORI_EP_SEND, ok;

	/* Threads of different waves, if there are several. */
	if (op->self.index == 0)
		move_describe_forms(d);
	if (op->self.index == op->self.threads / 4) {
		d->shared->routing = route_of(d);
		d->shared->chunk =
			op->shape->pushes ? EP_ALL_TOKENS : ep_chunk_tokens(op, d->mine->tokens);
	}
	if (sends)
		dispatch_prefetch(d);
	ok = ep_begin(op);
	d->packed = sends ? 0 : EP_ALL_TOKENS;
	if (!sends && op->shape->pushes)
		return dispatch_await_group(d, ok);
	if (!ok)
		return DISPATCH_ARRIVE;
	if (!sends)
		return dispatch_next_move(d);
	ep_trace_step(op, MORI_TRACE_DISPATCH_COUNT);
	return DISPATCH_TALLY | (ep_has_room(op) ? 0 : EP_WAITS);
}

MORI_INLINE void ep_dispatch(const struct mori_ep_dispatch_launch *launch, struct mori_thread self,
			     struct dispatch_shared *shared)
{
	struct dispatch d = { .call = &shared->launch.call,
			      .mine = &shared->launch.rank,
			      .shared = shared };

	EP_LOAD_LAUNCH(&shared->launch, launch, &self);
	d.op = ep_call_of(MORI_EP_KIND_DISPATCH, &d.call->shape, &d.mine->link, &shared->common,
			  self);
	MORI_NO_UNROLL
	for (uint32_t step = dispatch_begin(&d); step != DISPATCH_END;
	     step = dispatch_do(&d, step)) {
		ep_forget_thread(&d.op);
		if (!(step & EP_WAITS))
			continue;
		step -= EP_WAITS;
		if (d.op.self.index == 0)
			shared->common.wait = dispatch_wait(&d, step);
		if (!ep_await(&d.op, shared->move.payloads) && step != DISPATCH_FINISH)
			step = DISPATCH_ARRIVE;
	}
	ep_leave(&d.op);
}

#endif
