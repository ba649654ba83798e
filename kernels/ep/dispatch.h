/*
 * Dispatch: route, pack, plan and unpack. docs/ep-protocol.md draws it.
 *
 * On one node without a mask, a source packs straight into the rows that it is granted, and nothing
 * is left to unpack. Otherwise it packs records, and only the destination writes its rows.
 */
#ifndef MORI_KERNELS_EP_DISPATCH_H
#define MORI_KERNELS_EP_DISPATCH_H

#include "kernels/ep/route.h"

/* One block puts the chunk that all blocks have packed, and tells each neighbour. */
MORI_INLINE void dispatch_send_chunk(const struct dispatch *d, uint32_t first, uint32_t chunk)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t others = ep_groups(op) - 1, tokens = d->mine->tokens;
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
			d->call->record.bytes,
			route_entries_for(d, group),
			tokens,
		};

		if (ep_has_word(op, rank, first + i / others * EP_WORD, tokens))
			ep_put_word(op, rank, &parcel, first + i / others * EP_WORD);
	}
	mori_block_sync();
	EP_EACH(op, i, op->shape->ranks) {
		uint32_t rank = ep_spans(op) ? (op->link->rank + 1 + i) % shape->ranks : i;

		if (ep_is_neighbour(op, rank) && !ep_is_silent(op, rank))
			ep_signal(op, rank, shape->flags.landed + op->link->rank * sizeof(uint64_t),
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

	EP_EACH(op, i, op->shape->ranks * words) {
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
	uint32_t groups = ep_groups(op), fanout = op->shape->group_fanout;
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
MORI_INLINE bool dispatch_awaits_group(const struct ep_call *op)
{
	return ep_pushes(op) || (ep_spans(op) && op->shape->group_ranks > 1);
}

/* For the last block. A call that failed leaves counts of 0. */
MORI_INLINE void dispatch_finish(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	bool ok = ep_announce_mask(op);

	ep_end(op, ok, dispatch_awaits_group(op));
	if (op->self.index == 0) {
		dispatch_note(d, MORI_EP_TOKENS_SENT, d->mine->tokens);
		dispatch_note(d, MORI_EP_DISPATCH_NUMBER, op->shared->ctx.epoch);
	}
	EP_EACH(op, bucket, MORI_RARELY(!ok) ? shape->buckets : 0) {
		dispatch_note(d, shape->routes.counts + bucket, 0);
		if (!bucket)
			dispatch_note(d, MORI_EP_ROWS_RECEIVED, 0);
	}
	if (d->mine->kept && ep_pushes(op) && ok)
		mori_copy((MORI_GLOBAL char *)(d->mine->kept + shape->routes.returns),
			  op->link->heap + shape->returns,
			  d->mine->routes[MORI_EP_ROWS_END] * sizeof(uint32_t), op->self.index,
			  op->self.threads, false);
	if (d->mine->slot_counts)
		dispatch_count_slots(d, ok ? d->mine->routes[MORI_EP_ROWS_RECEIVED] : 0);
}

enum dispatch_step {
	DISPATCH_TALLY,	 /* after room */
	DISPATCH_ROUTE,	 /* after the earlier routers' tallies */
	DISPATCH_GRANT,	 /* after all counts */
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
					 ep_broadcasts(op) ? op->shape->ranks : op->shape->buckets);
	case DISPATCH_RELAY:
		wait = ep_wait_for(op, EP_RELAY, d->unpacked ? rows : counts, ep_rail(op),
				   flags->landed, landed);
		wait.payloads = EP_PAYLOADS;
		return wait;
	case DISPATCH_GRANT:
	case DISPATCH_PLAN:
		return ep_wait_for_words(op, EP_COUNTS, counts, ep_job(op), flags->counts,
					 dispatch_count_words(d));
	case DISPATCH_UNPACK:
		return ep_wait_for(op, EP_LANDED, rows, ep_job(op), flags->landed, landed);
	default:
		return ep_wait_for_group(op, rows);
	}
}

/* Every chunk is packed before the first is awaited. */
MORI_INLINE uint32_t dispatch_next_move(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;

	if (ep_spans(op) && d->packed < EP_ALL_TOKENS)
		return DISPATCH_PACK;
	if (!(d->call->halves & MORI_EP_RECEIVE))
		return DISPATCH_ARRIVE;
	if (!d->unpacked)
		ep_trace_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (ep_spans(op) && op->self.block == 0)
		return DISPATCH_RELAY | EP_WAITS;
	return (d->unpacked ? DISPATCH_UNPACK : DISPATCH_PLAN) | EP_WAITS;
}

MORI_INLINE uint32_t dispatch_await_entries(const struct dispatch *d)
{
	const struct route *route = &d->shared->routing;

	if (!route->alone && move_packs_by_entries(&d->op))
		return DISPATCH_ROUTED | EP_WAITS;
	/* An idle rank's first block waits too, and so finds an overflow. */
	if (ep_pushes(&d->op) && d->op.self.block && route->begin == route->end)
		return DISPATCH_ARRIVE;
	return DISPATCH_PACK | (ep_pushes(&d->op) ? EP_WAITS : 0);
}

/* If sources push, the last block plans for the whole rank. */
MORI_INLINE uint32_t dispatch_after_routing(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;

	if (ep_pushes(op))
		ep_trace_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (ep_pushes(op) && op->self.block == op->self.blocks - 1)
		return DISPATCH_GRANT | EP_WAITS;
	return dispatch_await_entries(d);
}

MORI_INLINE uint32_t dispatch_pack_chunk(struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	uint32_t first = d->packed, end = first + d->shared->chunk;

	if (ep_spans(op) && first) {
		if (op->self.index == 0)
			dispatch_prepare_pack(d);
		mori_block_sync();
	}
	if (!first)
		ep_trace_step(op,
			      ep_pushes(op) ? MORI_TRACE_DISPATCH_COPY : MORI_TRACE_DISPATCH_PACK);
	move_tokens(d, MOVE_PACK);
	if (ep_pushes(op))
		return DISPATCH_ARRIVE;
	if (mori_block_arrive(&op->shared->ctx,
			      &ep_control(op)->past_chunk[first / d->shared->chunk], op->self)) {
		/* A combine may come between the halves. */
		if (!ep_spans(op))
			ep_reset_tickets(op);
		dispatch_send_chunk(d, first, d->shared->chunk);
	}
	if (op->self.index == 0)
		op->shared->ctx.traces_waits = op->self.block == 0;
	d->packed = end < d->mine->tokens ? end : EP_ALL_TOKENS;
	return dispatch_next_move(d);
}

MORI_INLINE uint32_t dispatch_unpack_chunk(struct dispatch *d)
{
	uint32_t first = d->unpacked;
	/* Its plan may differ from the other blocks', and the last block will repeat the step. */
	bool skips = d->op.self.blocks > 1 && d->op.shared->gave_up;

	if (!first && ep_spans(&d->op) && !skips)
		dispatch_note_held(d);
	d->unpacked += d->shared->chunk;
	if (!skips && !dispatch_reweighs(d))
		dispatch_unpack(d, first, MORI_MIN(d->unpacked, d->shared->most_tokens));
	return ep_spans(&d->op) && d->unpacked < d->shared->most_tokens ? dispatch_next_move(d)
									: DISPATCH_ARRIVE;
}

MORI_INLINE uint32_t dispatch_await_group(const struct dispatch *d, bool ok)
{
	ep_trace_step(&d->op, MORI_TRACE_DISPATCH_RECEIVE);
	return DISPATCH_FINISH | (ok && dispatch_awaits_group(&d->op) ? EP_WAITS : 0);
}

/* Moving ends in the sending half if sources push, and otherwise in the receiving half. */
MORI_INLINE uint32_t dispatch_arrive(struct dispatch *d)
{
	struct ep_call *op = &d->op;
	bool receives = d->call->halves & MORI_EP_RECEIVE, ok;

	ep_trace_step(op, MORI_TRACE_DISPATCH_ARRIVE);
	if ((!ep_pushes(op) && !receives) ||
	    !mori_block_arrive(&op->shared->ctx, &ep_control(op)->sync.sent, op->self))
		return DISPATCH_END;
	if (!ep_spans(op))
		ep_reset_tickets(op);
	if (ep_must_repeat(op)) {
		d->unpacked = 0;
		return dispatch_next_move(d);
	}
	ok = !op->shared->ctx.failed;
	if (ok)
		ep_free_group(op, ep_pushes(op));
	/* No wave may fail in the wait before the others have read ok. */
	mori_block_sync();
	return receives ? dispatch_await_group(d, ok) : DISPATCH_END;
}

/* Gives the next step. */
MORI_INLINE uint32_t dispatch_do(struct dispatch *d, uint32_t step)
{
	const struct ep_call *op = &d->op;
	bool pushes = ep_pushes(op);

	switch (step) {
	case DISPATCH_TALLY:
		if (op->self.block >= d->shared->routing.routers)
			return DISPATCH_ROUTE;
		dispatch_tally(d);
		return DISPATCH_ROUTE |
		       (op->self.block && !d->shared->routing.alone ? EP_WAITS : 0);
	case DISPATCH_ROUTE:
		dispatch_route(d);
		return dispatch_after_routing(d);
	case DISPATCH_ROUTED:
		return DISPATCH_PACK | (pushes ? EP_WAITS : 0);
	case DISPATCH_PACK:
		if (ep_broadcasts(op) && !dispatch_plan_own_rows(d))
			return DISPATCH_ARRIVE;
		return dispatch_pack_chunk(d);
	case DISPATCH_RELAY:
		dispatch_relay(d);
		return (d->unpacked ? DISPATCH_UNPACK : DISPATCH_PLAN) | EP_WAITS;
	case DISPATCH_GRANT:
		return pushes && dispatch_plan(d, true) ? dispatch_await_entries(d)
							: DISPATCH_ARRIVE;
	case DISPATCH_PLAN:
		if (!dispatch_plan(d, op->self.block == 0 && !dispatch_reweighs(d)))
			return DISPATCH_ARRIVE;
		ep_trace_step(op, MORI_TRACE_DISPATCH_FORWARD);
		return DISPATCH_UNPACK | EP_WAITS;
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

	if (sends)
		ep_prefetch(op, d->mine->ids,
			    (uint64_t)d->mine->tokens * op->shape->top_k * 4 << d->mine->wide_ids);
	ep_begin(op);
	/* Threads of different waves, if there are several. */
	if (op->self.index == op->self.threads / 4)
		d->shared->routing = route_of(d);
	if (op->self.index == op->self.threads / 2) {
		d->shared->waves =
			MORI_MIN(mori_waves(op->self), DISPATCH_PLACES / (op->shape->fanout + 1));
		d->shared->tile =
			ep_pushes(op) ? 0 : MORI_MIN(MOVE_TILE, EP_TILE / op->shape->group_fanout);
		d->shared->chunk =
			ep_pushes(op) ? EP_ALL_TOKENS : ep_chunk_tokens(op, d->mine->tokens);
	}
	ok = ep_enter(op);
	d->packed = sends ? 0 : EP_ALL_TOKENS;
	if (!sends && ep_pushes(op))
		return dispatch_await_group(d, ok);
	if (!ok)
		return DISPATCH_ARRIVE;
	if (!sends)
		return dispatch_next_move(d);
	ep_trace_step(op, MORI_TRACE_DISPATCH_COUNT);
	return DISPATCH_TALLY | (ep_has_room(op) ? 0 : EP_WAITS);
}

/* Waits if @step asks for it, and then does @work, which is the same step. */
MORI_INLINE uint32_t dispatch_step(struct dispatch *d, uint32_t step, uint32_t work)
{
	if (step % EP_WAITS != work)
		return step;
	ep_forget_thread(&d->op);
	if (step & EP_WAITS &&
	    !ep_await_step(&d->op, dispatch_wait(d, work), d->shared->move.payloads) &&
	    work != DISPATCH_FINISH)
		return DISPATCH_ARRIVE;
	return dispatch_do(d, work);
}

/* On one node the steps are spelled out, so that each runs into the next. */
MORI_INLINE void dispatch_run(struct dispatch *d, uint32_t step)
{
	MORI_NO_UNROLL
	while (ep_spans(&d->op) && step != DISPATCH_END)
		step = dispatch_step(d, step, step % EP_WAITS);
	if (ep_spans(&d->op))
		return;
	step = dispatch_step(d, step, DISPATCH_TALLY);
	step = dispatch_step(d, step, DISPATCH_ROUTE);
	if (ep_pushes(&d->op)) {
		step = dispatch_step(d, step, DISPATCH_GRANT);
		step = dispatch_step(d, step, DISPATCH_ROUTED);
	}
	step = dispatch_step(d, step, DISPATCH_PACK);
	MORI_NO_UNROLL
	do {
		if (!ep_pushes(&d->op)) {
			step = dispatch_step(d, step, DISPATCH_PLAN);
			step = dispatch_step(d, step, DISPATCH_UNPACK);
		}
		step = dispatch_step(d, step, DISPATCH_ARRIVE);
	} while (!ep_pushes(&d->op) && step % EP_WAITS < DISPATCH_FINISH);
	dispatch_step(d, step, DISPATCH_FINISH);
}

MORI_APART void ep_dispatch(enum mori_ep_scope scope, const struct mori_ep_dispatch_launch *launch,
			    struct mori_thread self, struct dispatch_shared *shared)
{
	struct dispatch d = { .call = &launch->call, .mine = &shared->mine, .shared = shared };

	ep_touch_launch(launch, sizeof(*launch), self, shared->common.masked);
	ep_load_rank((uint64_t *)&shared->mine, (const uint64_t *)&launch->rank, launch->table,
		     sizeof(launch->rank) / sizeof(uint64_t), launch->call.blocks, &self);
	d.op = ep_call_of(MORI_EP_KIND_DISPATCH, scope, &d.call->shape, &d.mine->link,
			  &shared->common, self);
	dispatch_run(&d, dispatch_begin(&d));
	ep_leave(&d.op);
}

#endif
