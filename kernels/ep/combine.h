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

/* For one thread. A barrier must follow. */
MORI_INLINE void combine_describe_fields(const struct combine *c)
{
	const struct mori_ep_shape *shape = c->op.shape;
	const struct mori_ep_combine_call *call = c->call;
	/* Only what leaves the group goes on the wire, unless there is only one group. */
	struct mori_quant none = { 0 }, staged_as = shape->groups == 1 ? call->wire : none;
	bool shares = shape->groups == 1 || shape->group_ranks > 1;
	uint32_t slots = shape->top_k * sizeof(float);

	c->shared->fields[0] = (struct combine_field){
		c->mine->rows,
		c->mine->out,
		!call->external ? shape->results
		: shares	? shape->staged_rows
				: 0,
		call->row_bytes,
		mori_wire_bytes(staged_as, call->row_bytes),
		0,
		call->format,
		call->wire,
		staged_as,
		call->external && shares,
	};
	c->shared->fields[1] = (struct combine_field){
		c->mine->weights,
		c->mine->out_weights,
		shares ? shape->staged_weights : 0,
		slots,
		slots,
		mori_ep_sum_bytes(shape, mori_wire_bytes(call->wire, call->row_bytes), false),
		MORI_FORMAT_F32,
		none,
		none,
		call->with_weights && shares,
	};
}

/* For one thread. @tokens and @end are the dispatch's. */
MORI_INLINE void combine_check_routes(const struct combine *c, uint32_t tokens, uint32_t end)
{
	const struct ep_call *op = &c->op;

	if (end > c->mine->rows_given)
		ep_fail(op, MORI_FAULT_SHORT_INPUT, MORI_PHASE_COMBINE_ROWS, op->link->rank, end,
			c->mine->rows_given, true);
	if (tokens != c->mine->tokens)
		ep_fail(op, MORI_FAULT_TOKENS, MORI_PHASE_COMBINE_ROWS, op->link->rank, tokens,
			c->mine->tokens, true);
}

/* While the flags travel, memory can fetch the routes, and the first rows that peers read here. */
MORI_INLINE void combine_prefetch(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	uint64_t rows = MORI_MIN(c->mine->tokens * shape->fanout / 2, shape->capacity);
	uint64_t bytes = rows * c->call->row_bytes,
		 at = (uint64_t)op->self.block * MORI_PREFETCH_BYTES;

	mori_prefetch_range(
		c->mine->routes,
		shape->routes.entries * 4 +
			(uint64_t)MORI_MIN(c->mine->tokens, REDUCE_TILE_TOKENS * op->self.blocks) *
				shape->fanout * sizeof(struct mori_ep_entry),
		op->self);
	if (!c->call->external && shape->layout != MORI_EP_PADDED && at < bytes)
		mori_prefetch_range(op->link->heap + shape->results + at, bytes - at, op->self);
}

MORI_INLINE bool combine_begin(struct combine *c)
{
	MORI_GLOBAL const uint32_t *routes = c->mine->routes;
	bool checks = c->op.self.index == c->op.self.threads / 4, ok;
	uint32_t tokens = 0, end = 0;

	combine_prefetch(c);
	if (checks) {
		tokens = routes[MORI_EP_TOKENS_SENT];
		end = routes[MORI_EP_ROWS_END];
		/* A digest of all that the ranks must agree on; never 0. */
		c->shared->agreement =
			(c->call->signature * 0x9e3779b1u + routes[MORI_EP_DISPATCH_NUMBER]) << 1 |
			1;
	}
	if (c->op.self.index == 0)
		combine_describe_fields(c);
	ok = ep_begin(&c->op);
	if (ok && checks)
		combine_check_routes(c, tokens, end);
	return mori_block_ok(&c->op.shared->ctx);
}

/* The waves stage @count rows from @first on. @done items came before, and it gives the new sum. */
MORI_INLINE uint32_t combine_stage_rows(const struct combine *c, const struct combine_field *field,
					uint32_t first, uint32_t count, uint32_t done)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t span = mori_send_span_bytes(field->staged_as),
		 spans = mori_divide_up(field->bytes, span);
	uint32_t streams = shape->pushes ? COMBINE_STREAMS : 1,
		 run = mori_divide_up(count, streams);
	uint32_t waves = ep_waves(op), origin_rows = shape->max_tokens * shape->fanout;

	MORI_NO_UNROLL
	for (uint32_t item = (ep_wave(op) + waves - done % waves) % waves;
	     item < run * streams * spans; item += waves) {
		uint32_t turn = item / spans, at = item % spans * span;
		uint32_t row = first + turn % streams * run + turn / streams, place;
		MORI_GLOBAL char *to = op->link->heap;
		const struct mori_targets targets = { &to,
						      0,
						      1,
						      0,
						      mori_wire_scales_at(field->staged_as,
									  field->bytes),
						      c->call->streaming,
						      field->staged_bytes % 16 == 0 };

		if (row >= first + count)
			continue;
		place = shape->pushes ? c->mine->returns[row] : row;
		if (shape->pushes) {
			to = op->shared->ctx.peers[place / origin_rows];
			place %= origin_rows;
		}
		to += field->staged + (uint64_t)place * field->staged_bytes;
		mori_send_span(field->staged_as, &targets,
			       field->input + (uint64_t)row * field->bytes, at,
			       MORI_MIN(at + span, field->bytes), mori_lane(op->self));
	}
	return done + run * streams * spans;
}

MORI_INLINE void combine_stage(const struct combine *c)
{
	const struct mori_ep_shape *shape = c->op.shape;
	uint32_t *counts = c->shared->payloads, *offsets = counts + shape->buckets, done = 0;

	EP_EACH(&c->op, bucket, shape->buckets) {
		counts[bucket] = c->mine->routes[shape->routes.counts + bucket];
		offsets[bucket] = c->mine->routes[shape->routes.offsets + bucket];
	}
	mori_block_sync();
	MORI_NO_UNROLL
	for (uint32_t i = 0; i < 2 * shape->buckets; i++)
		if (c->shared->fields[i % 2].stages)
			done = combine_stage_rows(c, &c->shared->fields[i % 2], offsets[i / 2],
						  counts[i / 2], done);
}

/* One block tells each holder of its group where its sources' rows start, plus 1. */
MORI_INLINE void combine_signal_ready(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t words = combine_ready_words(shape);

	EP_EACH(op, i, shape->group_ranks * words) {
		uint32_t member = i % shape->group_ranks, word = i / shape->group_ranks;
		uint32_t rank = ep_rank_of(ep_group(op), member);
		uint32_t source = (word - 1) / shape->buckets * shape->group_ranks + member;
		MORI_GLOBAL uint64_t *flag =
			ep_flags_on(op, rank, shape->flags.ready) + op->member * words + word;
		uint32_t base =
			word ? c->mine->routes[shape->routes.bases + source * shape->buckets +
					       (word - 1) % shape->buckets]
			     : 0;

		if (ep_is_silent(op, rank))
			continue;
		if (word)
			mori_flag_store(flag, ep_flag(op, base + 1));
		else
			mori_flag_publish(flag, ep_flag(op, c->shared->agreement));
	}
}

/* Makes this rank's rows readable for its group. */
MORI_INLINE void combine_offer(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	bool signals = op->self.block == 0;

	if (c->shared->fields[0].stages || c->shared->fields[1].stages) {
		combine_stage(c);
		signals = mori_block_arrive(&op->shared->ctx, &ep_control(op)->sync.sent, op->self);
	}
	if (signals)
		combine_signal_ready(c);
}

/* Compares the agreements of the ranks that were just waited for. That of a masked rank is 0. */
MORI_INLINE bool combine_agrees(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	const struct ep_wait *wait = &op->shared->wait;

	EP_EACH(op, i, wait->team.count) {
		uint32_t agreement = c->shared->payloads[i * wait->words];

		if (agreement && c->kind == REDUCE_SUMS_TO_OUTPUT)
			agreement = *(MORI_GLOBAL uint32_t *)(op->link->heap +
							      ep_slot_from(op->shape->sums, i));
		if (agreement && agreement != c->shared->agreement)
			ep_fail(op, MORI_FAULT_MISMATCH, wait->phase, ep_rank_of(wait->team, i),
				c->shared->agreement, agreement, true);
	}
	return mori_block_ok(&op->shared->ctx);
}

/* One block puts the sums of a chunk, and tells each origin. */
MORI_INLINE void combine_return_chunk(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	MORI_GLOBAL const uint32_t *tokens = c->mine->routes + shape->routes.held_tokens;
	uint32_t groups = shape->groups, most = c->end, first = c->first, chunk = c->chunk;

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
						  combine_sum_bytes(c),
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
	if (!c->op.shape->masks && !c->call->external &&
	    c->op.self.index == c->op.self.threads - 1 && mori_check_notice(c->op.link))
		mori_block_fail(&c->op.shared->ctx);
}

/* A replayed graph cannot return an error, so the output must not pass for a result. */
MORI_INLINE void combine_poison(const struct combine *c)
{
	MORI_NO_UNROLL
	for (uint32_t index = 0; index <= c->call->with_weights; index++) {
		const struct combine_field *field = &c->shared->fields[index];

		mori_fill(field->out,
			  mori_nan_byte((enum mori_row_format)field->format, c->call->fnuz),
			  (uint64_t)c->mine->tokens * field->bytes, c->op.self);
	}
}

enum combine_step {
	COMBINE_OFFER, /* after room */
	COMBINE_LOAD,
	COMBINE_ADD, /* after the group's rows, or the groups' sums */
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
	if (c->kind != REDUCE_SUMS_TO_OUTPUT)
		return ep_wait_for_words(op, EP_READY, MORI_PHASE_COMBINE_ROWS, ep_group(op),
					 op->shape->flags.ready, combine_ready_words(op->shape));
	wait = ep_wait_for(op, EP_SUMS, MORI_PHASE_COMBINE_SUMS, ep_rail(op),
			   op->shape->flags.returned, ep_flag(op, c->first + c->chunk));
	wait.payloads = 0;
	return wait;
}

/* The receiving half adds this rank's own tokens. A block that has failed still arrives. */
MORI_INLINE uint32_t combine_begin_receive(struct combine *c, bool ok)
{
	bool alone = c->op.shape->groups == 1;

	if (!(c->call->halves & MORI_EP_RECEIVE))
		return COMBINE_END;
	c->kind = alone ? REDUCE_ROWS_TO_OUTPUT : REDUCE_SUMS_TO_OUTPUT;
	c->first = 0;
	c->end = c->mine->tokens;
	c->chunk = alone ? EP_ALL_TOKENS : ep_chunk_tokens(&c->op, c->end);
	return ok ? COMBINE_LOAD : COMBINE_ARRIVE;
}

/* With several groups, the sending half adds the tokens that this rank held. */
MORI_INLINE uint32_t combine_begin_return(struct combine *c)
{
	const struct ep_call *op = &c->op;

	if (op->self.index == 0) {
		uint32_t most = 0;

		for (uint32_t group = 0; group < op->shape->groups; group++)
			most = MORI_MAX(most,
					c->mine->routes[op->shape->routes.held_tokens + group]);
		c->shared->most_held = most;
	}
	mori_block_sync();
	c->kind = REDUCE_ROWS_TO_SUMS;
	c->end = c->shared->most_held;
	c->chunk = ep_chunk_tokens(op, c->end);
	return COMBINE_LOAD;
}

/* A block that repeated the last chunk alone rejoins the others, which may know less of the mask.
 */
MORI_INLINE uint32_t combine_next_return(struct combine *c)
{
	bool ok = mori_block_ok(&c->op.shared->ctx);

	c->op.self.block = c->op.launch_block;
	c->op.self.blocks = c->call->blocks;
	c->op.mask_changes = c->op.shared->announced;
	c->first += c->chunk;
	if (c->first >= c->end)
		return combine_begin_receive(c, ok);
	return ok ? COMBINE_LOAD : COMBINE_ARRIVE;
}

MORI_INLINE uint32_t combine_add(struct combine *c)
{
	const struct reduce reduce = reduce_of(c);
	bool returns = c->kind == REDUCE_ROWS_TO_SUMS;

	if (!combine_agrees(c))
		return COMBINE_ARRIVE;
	ep_trace_step(&c->op, returns ? MORI_TRACE_COMBINE_NODE_SUM : MORI_TRACE_COMBINE_SUM);
	combine_reduce(c, &reduce);
	if (returns || c->first + c->chunk >= c->end)
		return COMBINE_ARRIVE;
	c->first += c->chunk;
	return COMBINE_LOAD;
}

/* A zero-copy call ends only once the group has read its rows, so the caller may write them again.
 */
MORI_INLINE uint32_t combine_arrive(struct combine *c)
{
	struct ep_call *op = &c->op;
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op);
	bool returns = c->kind == REDUCE_ROWS_TO_SUMS, ok;

	ep_trace_step(op, returns ? MORI_TRACE_COMBINE_SEND : MORI_TRACE_COMBINE_FINISH);
	if (!mori_block_arrive(&op->shared->ctx,
			       returns ? &control->past_chunk[c->first / c->chunk]
				       : &control->sync.finished,
			       op->self))
		return returns ? combine_next_return(c) : COMBINE_END;
	if (ep_must_repeat(op)) {
		c->first = returns ? c->first : 0;
		return COMBINE_LOAD;
	}
	ok = mori_block_ok(&op->shared->ctx);
	if (ok && c->kind == REDUCE_ROWS_TO_OUTPUT)
		ep_free_group(op, false);
	if (c->kind != REDUCE_SUMS_TO_OUTPUT)
		combine_check_notice(c);
	return COMBINE_FINISH | (ok && !returns && !c->call->external ? EP_WAITS : 0);
}

MORI_INLINE uint32_t combine_finish(struct combine *c)
{
	bool ok = ep_announce_mask(&c->op);

	if (c->kind == REDUCE_ROWS_TO_SUMS) {
		if (ok)
			combine_return_chunk(c);
		if (ok && c->first + c->chunk >= c->end)
			ep_free_group(&c->op, false);
		return combine_next_return(c);
	}
	ep_end(&c->op, ok, !c->call->external);
	if (!ok)
		combine_poison(c);
	return COMBINE_END;
}

/* Gives the next step. */
MORI_INLINE uint32_t combine_do(struct combine *c, uint32_t step)
{
	switch (step) {
	case COMBINE_OFFER:
		if (!mori_block_ok(&c->op.shared->ctx))
			return combine_begin_receive(c, false);
		combine_offer(c);
		return c->op.shape->groups > 1 ? combine_begin_return(c)
					       : combine_begin_receive(c, true);
	case COMBINE_LOAD:
		ep_trace_step(&c->op, MORI_TRACE_COMBINE_RECEIVE);
		combine_load_first_tile(c);
		return COMBINE_ADD | EP_WAITS;
	case COMBINE_ADD:
		return combine_add(c);
	case COMBINE_ARRIVE:
		return combine_arrive(c);
	default:
		return combine_finish(c);
	}
}

MORI_INLINE void ep_combine(const struct mori_ep_combine_launch *launch, struct mori_thread self,
			    struct combine_shared *shared)
{
	struct combine c = { .call = &shared->launch.call,
			     .mine = &shared->launch.rank,
			     .shared = shared };
	uint32_t step;
	bool ok;

	EP_LOAD_LAUNCH(&shared->launch, launch, &self);
	c.op = ep_call_of(MORI_EP_KIND_COMBINE, &c.call->shape, &c.mine->link, &shared->common,
			  self);
	ok = combine_begin(&c);
	if (ok && c.call->halves & MORI_EP_SEND) {
		ep_trace_step(&c.op, MORI_TRACE_COMBINE_PUSH);
		step = COMBINE_OFFER | (ep_has_room(&c.op) ? 0 : EP_WAITS);
	} else {
		step = combine_begin_receive(&c, ok);
	}
	MORI_NO_UNROLL
	for (; step != COMBINE_END; step = combine_do(&c, step)) {
		ep_forget_thread(&c.op);
		if (!(step & EP_WAITS))
			continue;
		step -= EP_WAITS;
		if (c.op.self.index == 0)
			shared->common.wait = combine_wait(&c, step);
		if (!ep_await(&c.op, shared->payloads) && step == COMBINE_ADD)
			step = COMBINE_ARRIVE;
	}
	ep_leave(&c.op);
}

#endif
