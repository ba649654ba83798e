/*
 * Combine: stage, add and return. docs/ep-protocol.md draws it.
 *
 * Holders read zero-copy rows where the experts left them. Other rows are staged first: at their
 * origin if sources push, and otherwise in the heap of the rank that has them.
 */
#ifndef MORI_KERNELS_EP_COMBINE_H
#define MORI_KERNELS_EP_COMBINE_H

#include "kernels/ep/reduce.h"
#include "kernels/reduce/send.h"

/* Pushed rows go to this many origins in turn, which keeps every link busy. */
#define COMBINE_STREAMS 8

/* For one thread. @tokens and @end are the dispatch's. */
MORI_INLINE void combine_check_routes(const struct combine *c, uint32_t tokens, uint32_t end)
{
	bool lacks = end > c->mine->rows_given;

	if (MORI_RARELY(lacks || tokens != c->mine->tokens))
		ep_fail(&c->op, lacks ? MORI_FAULT_SHORT_INPUT : MORI_FAULT_TOKENS,
			MORI_PHASE_COMBINE_ROWS, c->op.link->rank, lacks ? end : tokens,
			lacks ? c->mine->rows_given : c->mine->tokens, true);
}

/* While the flags travel, memory can fetch the first rows that peers will read here. */
MORI_INLINE void combine_prefetch_results(const struct combine *c)
{
	const struct mori_ep_shape *shape = c->op.shape;
	uint64_t rows = MORI_MIN(c->mine->tokens * shape->fanout / 2, shape->capacity);

	if (!c->call->external && shape->layout != MORI_EP_PADDED)
		ep_prefetch(&c->op, c->op.link->heap + shape->results,
			    rows * c->call->fields[MORI_EP_OPERAND_ROWS].bytes);
}

MORI_INLINE bool combine_begin(struct combine *c)
{
	const struct mori_ep_shape *shape = c->op.shape;
	MORI_GLOBAL const uint32_t *routes = c->mine->routes;
	bool checks = c->op.self.index == c->op.self.threads - 1;
	uint32_t tokens = 0, end = 0, number = 0;

	if (checks) {
		tokens = routes[MORI_EP_TOKENS_SENT];
		end = routes[MORI_EP_ROWS_END];
		number = routes[MORI_EP_DISPATCH_NUMBER];
	}
	ep_prefetch(&c->op, routes,
		    shape->routes.entries * 4 + (uint64_t)c->mine->tokens * shape->fanout *
							sizeof(struct mori_ep_entry));
	if (c->call->weighs) {
		uint32_t bytes = c->mine->tokens * shape->top_k * 4;

		ep_prefetch(&c->op, c->mine->slot_ids, (uint64_t)bytes << c->call->wide_slot_ids);
		ep_prefetch(&c->op, c->mine->slot_weights, bytes);
	}
	ep_begin(&c->op);
	if (checks) {
		/* A digest of all that the ranks must agree on; never 0. */
		c->shared->agreement = (c->call->signature * 0x9e3779b1u + number) << 1 | 1;
		combine_check_routes(c, tokens, end);
	}
	return ep_enter(&c->op);
}

/* The waves stage @count rows from @first on. @done items came before, and it gives the new sum. */
MORI_INLINE uint32_t combine_stage_rows(const struct combine *c, uint32_t index, uint32_t first,
					uint32_t count, uint32_t done)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_operand *field = &c->call->fields[index];
	struct mori_quant wire = combine_wire_if(c, index, !ep_spans(op));
	uint32_t spans = mori_divide_up(field->bytes, MORI_COPY_SPAN);
	uint32_t streams = ep_pushes(op) ? COMBINE_STREAMS : 1,
		 run = mori_divide_up(count, streams);
	uint32_t waves = mori_waves(op->self), all = waves * op->self.blocks;
	uint32_t origin_rows = op->shape->max_tokens * op->shape->fanout,
		 items = run * streams * spans;

	MORI_NO_UNROLL
	for (uint32_t item =
		     (mori_wave(op->self) * op->self.blocks + op->self.block + all - done % all) %
		     all;
	     item < items; item += all) {
		uint32_t turn = item / spans, at = item % spans * MORI_COPY_SPAN;
		uint32_t row = first + turn % streams * run + turn / streams, place = row;
		MORI_GLOBAL char *to = op->link->heap;
		const struct mori_targets targets = { &to,
						      0,
						      1,
						      0,
						      mori_wire_scales_at(wire, field->bytes),
						      c->call->streaming,
						      field->staged_bytes % 16 == 0 };

		if (row >= first + count)
			continue;
		if (ep_pushes(op)) {
			place = c->mine->returns[row];
			to = op->shared->peers[place / origin_rows];
			place %= origin_rows;
		}
		to += field->staged + (uint64_t)place * field->staged_bytes;
		mori_send_span(wire, &targets,
			       c->mine->inputs[index] + (uint64_t)row * field->bytes, at,
			       MORI_MIN(at + MORI_COPY_SPAN, field->bytes), mori_lane(op->self));
	}
	return done + items;
}

MORI_INLINE void combine_stage_field(const struct combine *c, uint32_t field)
{
	MORI_NO_UNROLL
	for (uint32_t i = 0, done = 0; c->call->fields[field].stages && i < c->op.shape->buckets;
	     i++)
		done = combine_stage_rows(c, field, c->shared->buckets[1][i],
					  c->shared->buckets[0][i], done);
}

MORI_INLINE void combine_stage(const struct combine *c)
{
	const struct mori_ep_shape *shape = c->op.shape;

	EP_EACH(&c->op, bucket, shape->buckets) {
		c->shared->buckets[0][bucket] = c->mine->routes[shape->routes.counts + bucket];
		c->shared->buckets[1][bucket] = c->mine->routes[shape->routes.offsets + bucket];
	}
	mori_block_sync();
	combine_stage_field(c, MORI_EP_OPERAND_WEIGHTS);
	combine_stage_field(c, MORI_EP_OPERAND_ROWS);
}

/* One block tells each holder of its group where its sources' rows start, plus 1. */
MORI_INLINE void combine_signal_ready(const struct combine *c, bool staged)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t buckets = shape->ranks * shape->buckets;

	EP_EACH(op, i, buckets + shape->group_ranks) {
		uint32_t source = i < buckets ? ep_rank_of_bucket(op, i) : i - buckets;
		uint32_t group = ep_group_of(op, source), bucket = i - source * shape->buckets;
		uint32_t rank = ep_rank_of(ep_group(op), source - group * shape->group_ranks);
		uint32_t base = i < buckets ? c->mine->routes[shape->routes.bases + i] : 0;
		MORI_GLOBAL uint64_t *flags = ep_flags_on(op, rank, shape->flags.ready) +
					      op->member * combine_ready_words(op);

		if (ep_is_silent(op, rank))
			continue;
		if (i < buckets)
			mori_flag_store(&flags[1 + group * shape->buckets + bucket],
					ep_flag(op, base + 1));
		else if (staged)
			mori_flag_publish(flags, ep_flag(op, c->shared->agreement));
		else
			mori_flag_publish_earlier(flags, ep_flag(op, c->shared->agreement));
	}
}

/* Makes this rank's rows readable for its group. */
MORI_INLINE void combine_offer(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	bool stages = c->call->fields[MORI_EP_OPERAND_ROWS].stages ||
		      c->call->fields[MORI_EP_OPERAND_WEIGHTS].stages;
	bool signals = op->self.block == 0;

	if (stages) {
		combine_stage(c);
		signals = mori_block_arrive(&op->shared->ctx, &ep_control(op)->sync.sent, op->self);
	}
	if (signals)
		combine_signal_ready(c, stages);
	combine_prefetch_results(c);
}

/*
 * Compares the agreements of the ranks that were just waited for; that of a masked rank is 0. The
 * sums need not wait for this, since they stay within the arrays, and are poisoned after a failure.
 */
MORI_INLINE void combine_compare(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	bool of_sums = combine_is(c, REDUCE_SUMS_TO_OUTPUT);
	struct ep_team team = of_sums ? ep_rail(op) : ep_group(op);

	EP_EACH(op, i, op->self.block == op->self.blocks - 1 ? team.count : 0) {
		uint32_t agreement = c->shared->payloads[of_sums ? i : i * combine_ready_words(op)];

		if (agreement && of_sums)
			agreement = *(MORI_GLOBAL uint32_t *)(op->link->heap +
							      ep_slot_from(op->shape->sums, i));
		if (MORI_RARELY(agreement && agreement != c->shared->agreement))
			ep_fail(op, MORI_FAULT_MISMATCH,
				of_sums ? MORI_PHASE_COMBINE_SUMS : MORI_PHASE_COMBINE_ROWS,
				ep_rank_of(team, i), c->shared->agreement, agreement, true);
	}
}

/* One block puts the sums of a chunk, and tells each origin. */
MORI_INLINE void combine_return_chunk(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	MORI_GLOBAL const uint32_t *tokens = c->mine->routes + shape->routes.held_tokens;
	uint32_t groups = ep_groups(op), most = c->end, first = c->first, chunk = c->chunk;

	EP_EACH(op, group, first ? 0 : groups)
		if (!ep_is_silent(op, ep_rank_of(ep_rail(op), group)))
			*(MORI_GLOBAL uint32_t *)combine_sums_for(c, group) = c->shared->agreement;
	mori_wave_drain();
	mori_block_sync();
	EP_EACH(op, i,
		mori_divide_up(MORI_MAX(MORI_MIN(chunk, most - first), 1), EP_WORD) * groups) {
		uint32_t group = ep_other_group(op, i % groups),
			 rank = ep_rank_of(ep_rail(op), group);
		uint64_t from = ep_slot_for(op, shape->sums, op->group, group);
		uint64_t to = ep_slot_from(shape->sums, op->group);
		const struct ep_parcel parcel = { from,
						  to,
						  sizeof(uint32_t),
						  from + MORI_EP_SUMS_HEADER,
						  to + MORI_EP_SUMS_HEADER,
						  c->call->sum_bytes,
						  combine_held_entries(c, group),
						  tokens[group] };

		if (ep_has_word(op, rank, first + i / groups * EP_WORD, parcel.tokens))
			ep_put_word(op, rank, &parcel, first + i / groups * EP_WORD);
	}
	mori_block_sync();
	EP_EACH(op, turn, groups) {
		uint32_t group = ep_other_group(op, turn), rank = ep_rank_of(ep_rail(op), group);
		uint32_t progress = ep_progress(first, first + chunk, tokens[group]);

		if (progress && !ep_is_silent(op, rank))
			mori_channel_signal(op->link, rank,
					    shape->flags.returned +
						    op->link->rank * sizeof(uint64_t),
					    ep_flag(op, progress));
	}
}

/* Without a mask, a peer that timed out on this rank may have overwritten the rows read here. */
MORI_INLINE void combine_check_notice(const struct combine *c)
{
	if (!ep_masks(&c->op) && !c->call->external && c->op.self.index == c->op.self.threads - 1 &&
	    mori_check_notice(c->op.link))
		mori_block_fail(&c->op.shared->ctx);
}

/* A replayed graph cannot return an error, so the output must not pass for a result. */
MORI_INLINE void combine_poison(const struct combine *c)
{
	MORI_NO_UNROLL
	for (uint32_t field = 0; field <= c->call->with_weights; field++)
		mori_fill(c->mine->outputs[field],
			  mori_nan_byte(combine_format(c, field), c->call->fnuz),
			  (uint64_t)c->mine->tokens * c->call->fields[field].bytes, c->op.self);
}

enum combine_step {
	COMBINE_OFFER, /* after room */
	COMBINE_ADD,   /* after the group's rows, or the groups' sums */
	COMBINE_ARRIVE,
	COMBINE_FINISH, /* of a chunk of sums; or of the call, after the group has freed it */
	COMBINE_END
};

MORI_INLINE struct ep_wait combine_wait(const struct combine *c, uint32_t step)
{
	const struct ep_call *op = &c->op;
	struct ep_wait wait;

	if (step == COMBINE_OFFER)
		return ep_wait_for_room(op, MORI_PHASE_COMBINE_ROOM);
	if (step == COMBINE_FINISH)
		return ep_wait_for_group(op, MORI_PHASE_COMBINE_READERS);
	if (!combine_is(c, REDUCE_SUMS_TO_OUTPUT))
		return ep_wait_for_words(op, EP_READY, MORI_PHASE_COMBINE_ROWS, ep_group(op),
					 op->shape->flags.ready, combine_ready_words(op));
	wait = ep_wait_for(op, EP_SUMS, MORI_PHASE_COMBINE_SUMS, ep_rail(op),
			   op->shape->flags.returned, ep_flag(op, c->first + c->chunk));
	wait.payloads = 0;
	return wait;
}

MORI_INLINE uint32_t combine_next_add(const struct combine *c)
{
	ep_trace_step(&c->op, MORI_TRACE_COMBINE_RECEIVE);
	return COMBINE_ADD | EP_WAITS;
}

/* The receiving half adds this rank's own tokens. A block that has failed still arrives. */
MORI_INLINE uint32_t combine_begin_receive(struct combine *c, bool ok)
{
	bool alone = !ep_spans(&c->op);

	if (!(c->call->halves & MORI_EP_RECEIVE))
		return COMBINE_END;
	c->kind = alone ? REDUCE_ROWS_TO_OUTPUT : REDUCE_SUMS_TO_OUTPUT;
	c->first = 0;
	c->end = c->mine->tokens;
	c->chunk = alone ? EP_ALL_TOKENS : ep_chunk_tokens(&c->op, c->end);
	return ok ? combine_next_add(c) : COMBINE_ARRIVE;
}

/* With several groups, the sending half adds the tokens that this rank held. */
MORI_INLINE uint32_t combine_begin_return(struct combine *c)
{
	const struct ep_call *op = &c->op;

	if (op->self.index == 0) {
		uint32_t most = 0;

		for (uint32_t group = 0; group < ep_groups(op); group++)
			most = MORI_MAX(most,
					c->mine->routes[op->shape->routes.held_tokens + group]);
		c->shared->most_held = most;
	}
	mori_block_sync();
	c->kind = REDUCE_ROWS_TO_SUMS;
	c->end = c->shared->most_held;
	c->chunk = ep_chunk_tokens(op, c->end);
	return combine_next_add(c);
}

/* A block that repeated a chunk alone rejoins the others, which may know less of the mask. */
MORI_INLINE uint32_t combine_next_return(struct combine *c)
{
	bool ok = mori_block_ok(&c->op.shared->ctx);

	c->op.self.block = c->op.launch_block;
	c->op.self.blocks = c->call->blocks;
	c->op.mask_changes = c->op.shared->announced;
	c->first += c->chunk;
	if (c->first >= c->end)
		return combine_begin_receive(c, ok);
	return ok ? combine_next_add(c) : COMBINE_ARRIVE;
}

MORI_INLINE uint32_t combine_add(struct combine *c)
{
	bool returns = combine_is(c, REDUCE_ROWS_TO_SUMS);

	ep_trace_step(&c->op, returns ? MORI_TRACE_COMBINE_NODE_SUM : MORI_TRACE_COMBINE_SUM);
	combine_reduce(c, MORI_EP_OPERAND_ROWS);
	if (MORI_RARELY(c->call->with_weights))
		combine_reduce(c, MORI_EP_OPERAND_WEIGHTS);
	combine_compare(c);
	if (!combine_is(c, REDUCE_SUMS_TO_OUTPUT) || c->first + c->chunk >= c->end)
		return COMBINE_ARRIVE;
	c->first += c->chunk;
	mori_block_sync();
	return combine_next_add(c);
}

/* A zero-copy call ends once the group has read its rows, so the caller may write them again. */
MORI_INLINE uint32_t combine_arrive(struct combine *c)
{
	struct ep_call *op = &c->op;
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op);
	bool returns = combine_is(c, REDUCE_ROWS_TO_SUMS), ok;

	ep_trace_step(op, returns ? MORI_TRACE_COMBINE_SEND : MORI_TRACE_COMBINE_FINISH);
	if (!mori_block_arrive(&op->shared->ctx,
			       returns ? &control->past_chunk[c->first / c->chunk]
				       : &control->sync.finished,
			       op->self))
		return returns ? combine_next_return(c) : COMBINE_END;
	if (!ep_spans(op))
		ep_reset_tickets(op);
	if (ep_must_repeat(op)) {
		c->first = returns ? c->first : 0;
		return combine_next_add(c);
	}
	ok = mori_block_ok(&op->shared->ctx);
	if (ok && combine_is(c, REDUCE_ROWS_TO_OUTPUT))
		ep_free_group(op, false);
	if (!combine_is(c, REDUCE_SUMS_TO_OUTPUT))
		combine_check_notice(c);
	return COMBINE_FINISH | (ok && !returns && !c->call->external ? EP_WAITS : 0);
}

MORI_INLINE uint32_t combine_finish(struct combine *c)
{
	bool ok = ep_announce_mask(&c->op);

	if (combine_is(c, REDUCE_ROWS_TO_SUMS)) {
		if (ok)
			combine_return_chunk(c);
		if (ok && c->first + c->chunk >= c->end)
			ep_free_group(&c->op, false);
		return combine_next_return(c);
	}
	ep_end(&c->op, ok, !c->call->external);
	if (MORI_RARELY(!ok))
		combine_poison(c);
	return COMBINE_END;
}

/* Gives the next step. */
MORI_INLINE uint32_t combine_do(struct combine *c, uint32_t step)
{
	switch (step) {
	case COMBINE_OFFER:
		combine_offer(c);
		return ep_spans(&c->op) ? combine_begin_return(c) : combine_begin_receive(c, true);
	case COMBINE_ADD:
		return combine_add(c);
	case COMBINE_ARRIVE:
		return combine_arrive(c);
	default:
		return combine_finish(c);
	}
}

/* Waits if @step asks for it, and then does @work, which is the same step. */
MORI_INLINE uint32_t combine_step(struct combine *c, uint32_t step, uint32_t work)
{
	if (step % EP_WAITS != work)
		return step;
	ep_forget_thread(&c->op);
	if (work == COMBINE_ADD && c->op.self.index == c->op.self.threads / 2)
		combine_cut_chunk(c);
	if (step & EP_WAITS && !ep_await_step(&c->op, combine_wait(c, work), c->shared->payloads) &&
	    work != COMBINE_FINISH)
		return work == COMBINE_OFFER ? combine_begin_receive(c, false) : COMBINE_ARRIVE;
	return combine_do(c, work);
}

/* On one node the steps are spelled out, so that each runs into the next. */
MORI_INLINE void combine_run(struct combine *c, uint32_t step)
{
	MORI_NO_UNROLL
	while (ep_spans(&c->op) && step != COMBINE_END)
		step = combine_step(c, step, step % EP_WAITS);
	if (ep_spans(&c->op))
		return;
	step = combine_step(c, step, COMBINE_OFFER);
	MORI_NO_UNROLL
	do {
		step = combine_step(c, step, COMBINE_ADD);
		step = combine_step(c, step, COMBINE_ARRIVE);
	} while (!ep_pushes(&c->op) && step % EP_WAITS < COMBINE_FINISH);
	combine_step(c, step, COMBINE_FINISH);
}

MORI_APART void ep_combine(enum mori_ep_scope scope, const struct mori_ep_combine_launch *launch,
			   struct mori_thread self, struct combine_shared *shared)
{
	struct combine c = { .call = &launch->call, .mine = &shared->mine, .shared = shared };
	uint32_t step;
	bool ok;

	ep_touch_launch(launch, sizeof(*launch), self, shared->common.masked);
	ep_load_rank((uint64_t *)&shared->mine, (const uint64_t *)&launch->rank, launch->table,
		     sizeof(launch->rank) / sizeof(uint64_t), launch->call.blocks, &self);
	c.op = ep_call_of(MORI_EP_KIND_COMBINE, scope, &c.call->shape, &c.mine->link,
			  &shared->common, self);
	ok = combine_begin(&c);
	if (ok && c.call->halves & MORI_EP_SEND) {
		ep_trace_step(&c.op, MORI_TRACE_COMBINE_PUSH);
		step = COMBINE_OFFER | (ep_has_room(&c.op) ? 0 : EP_WAITS);
	} else {
		step = combine_begin_receive(&c, ok);
	}
	combine_run(&c, step);
	ep_leave(&c.op);
}

#endif
