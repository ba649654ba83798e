/*
 * Combine. Either each origin reads its rows where the experts left them (zero-copy), or each
 * rank pushes its rows into staging at their origins, which add them there.
 *
 * "ready" means that a rank's rows may be read, and "drained" that it has finished reading. A
 * zero-copy call ends only when all have drained, so the caller may then reuse the buffer; a push
 * begins only when all have drained the call before, so staging needs no second buffer.
 */
#ifndef MORI_KERNELS_EP_COMBINE_H
#define MORI_KERNELS_EP_COMBINE_H

#include "kernels/ep/ep.h"
#include "kernels/reduce/wire.h"

#define COMBINE_SOURCES 4096

struct combine_shared {
	struct mori_block_ctx ctx;
	uint32_t agreement; /* from combine_agreement() */
	/* For each token of a tile, the rows to add. */
	MORI_GLOBAL const char *sources[COMBINE_SOURCES];
};

struct combine {
	enum mori_row_format format;
	const struct mori_ep_combine_launch *launch;
	const struct mori_ep_shape *shape;
	const struct mori_ep_combine_rank *mine;
	const struct mori_link *link;
	struct combine_shared *shared;
	struct mori_thread self;
};

/* Spans are the pieces of rows that waves take. A block has a run of them, across some tokens. */
struct combine_share {
	uint32_t spans; /* in a row */
	uint32_t room;	/* sources for each token */
	uint32_t first, end, tile;
	uint32_t first_span, end_span;
};

/* A digest of the call's signature and of the matching dispatch's number; never 0. */
MORI_INLINE uint32_t combine_agreement(const struct mori_ep_combine_launch *launch,
				       const struct mori_ep_combine_rank *mine)
{
	return (launch->signature * 0x9e3779b1u + mine->routes.sizes[2]) << 1 | 1;
}

MORI_INLINE bool combine_pushes_rows(const struct combine *op)
{
	return mori_is_wire(op->format) || op->launch->push;
}

/* While the flags travel, memory can fetch the first of the rows that peers will read here. */
MORI_INLINE void combine_prefetch_results(const struct combine *op)
{
	uint64_t rows = MORI_MIN(op->mine->tokens * op->shape->fanout / 2, op->shape->capacity);
	uint64_t bytes = rows * op->launch->row_bytes,
		 at = (uint64_t)op->self.block * MORI_PREFETCH_BYTES;

	if (!combine_pushes_rows(op) && at < bytes)
		mori_prefetch_range(op->link->heap + op->shape->results + at, bytes - at, op->self);
}

MORI_INLINE void combine_prefetch_routing(const struct combine *op)
{
	uint32_t ranks = op->link->ranks, tokens = op->mine->tokens;

	mori_prefetch_range(
		op->mine->routes.places +
			mori_share(tokens, op->self.block, op->self.blocks) * op->shape->fanout,
		mori_divide_up(tokens, op->self.blocks) * op->shape->fanout * 4, op->self);
	mori_prefetch_range(ep_control(op->link)->ready, ranks * sizeof(uint64_t), op->self);
	mori_prefetch_range(ep_control(op->link)->drained, ranks * sizeof(uint64_t), op->self);
}

MORI_INLINE bool combine_check_tokens(const struct combine *op, uint32_t dispatched)
{
	const struct mori_link *link = op->link;
	uint32_t held = op->launch->shape.capacity - op->mine->rows_lacking;

	if (op->mine->rows_lacking && op->self.index == 0 && op->mine->routes.sizes[0] > held) {
		mori_fail(link,
			  (struct mori_fault){ MORI_FAULT_SHORT_INPUT, MORI_PHASE_COMBINE_ROWS,
					       link->rank, link->rank, op->mine->routes.sizes[0],
					       held },
			  true);
		mori_block_fail(&op->shared->ctx);
	}
	if (dispatched != op->mine->tokens) {
		mori_fail(link,
			  (struct mori_fault){ MORI_FAULT_TOKENS, MORI_PHASE_COMBINE_ROWS,
					       link->rank, link->rank, dispatched,
					       op->mine->tokens },
			  true);
		mori_block_fail(&op->shared->ctx);
	}
	return mori_block_ok(&op->shared->ctx);
}

MORI_INLINE bool combine_start(const struct combine *op)
{
	const struct mori_link *link = op->link;
	uint32_t dispatched = op->self.index ? op->mine->tokens : op->mine->routes.sizes[1];

	combine_prefetch_routing(op);
	mori_block_start(&op->shared->ctx, link, &ep_control(link)->combines, op->self);
	if (op->self.index == 0)
		op->shared->agreement = combine_agreement(op->launch, op->mine);
	mori_block_sync();
	combine_prefetch_results(op);
	mori_trace_enter(&op->shared->ctx.tracer, op->self, MORI_TRACE_COMBINE);
	return combine_check_tokens(op, dispatched);
}

MORI_INLINE void combine_push_rows(const struct combine *op, uint32_t rows)
{
	const struct mori_ep_combine_launch *launch = op->launch;
	uint32_t spans = mori_divide_up(launch->row_bytes, MORI_COPY_SPAN), ranks = op->link->ranks;
	uint32_t run = mori_divide_up(rows, ranks), waves = mori_waves(op->self);

	for (uint32_t item = op->self.block * waves + mori_wave(op->self);
	     item < run * ranks * spans; item += op->self.blocks * waves) {
		/* Rows lie in order of origin; striding through them keeps every link busy. */
		uint32_t turn = item / spans, row = turn % ranks * run + turn / ranks;
		uint32_t begin = item % spans * MORI_COPY_SPAN;
		uint32_t end = MORI_MIN(begin + MORI_COPY_SPAN, launch->row_bytes);
		MORI_GLOBAL const char *from;
		MORI_GLOBAL char *to;

		if (row >= rows)
			continue;
		from = op->mine->rows + (uint64_t)row * launch->row_bytes;
		to = ep_row_at(&op->shared->ctx, op->mine->routes.returns[row],
			       op->shape->staged_rows, launch->staged_bytes);
		if (mori_is_wire(op->format))
			mori_wire_pack(op->format, launch->fnuz, to, from, launch->row_bytes, begin,
				       end, mori_lane(op->self));
		else
			mori_copy(to + begin, from + begin, end - begin, mori_lane(op->self),
				  MORI_LANES, launch->streaming);
	}
}

MORI_INLINE void combine_push_weights(const struct combine *op, uint32_t rows)
{
	uint32_t top_k = op->shape->top_k;

	for (uint32_t i = op->self.block * op->self.threads + op->self.index; i < rows * top_k;
	     i += op->self.blocks * op->self.threads) {
		MORI_GLOBAL char *to =
			ep_row_at(&op->shared->ctx, op->mine->routes.returns[i / top_k],
				  op->shape->staged_weights, top_k * sizeof(float));

		((MORI_GLOBAL float *)to)[i % top_k] = op->mine->weights[i];
	}
}

MORI_INLINE void combine_send(const struct combine *op, bool ok)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	const struct mori_link *link = op->link;
	bool signals = op->self.block == 0;

	mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_PUSH);
	if (combine_pushes_rows(op) || op->launch->with_weights) {
		uint32_t rows = op->mine->routes.sizes[0];

		ok = ok && mori_block_wait(ctx, link, MORI_EP_AT(link, drained),
					   mori_flag(ctx->epoch - 1, 0), MORI_PHASE_COMBINE_ROOM,
					   op->self);
		if (ok && combine_pushes_rows(op))
			combine_push_rows(op, rows);
		if (ok && op->launch->with_weights)
			combine_push_weights(op, rows);
		signals = mori_block_arrive(ctx, &ep_control(link)->sync.sent, op->self);
		ok = mori_block_ok(ctx);
	}
	if (ok && signals)
		mori_block_signal(ctx, link, MORI_EP_AT(link, ready),
				  mori_flag(ctx->epoch, op->shared->agreement), true, op->self);
}

MORI_INLINE struct combine_share combine_share_of(const struct combine *op)
{
	struct combine_share share;
	uint32_t items;

	share.spans = mori_divide_up(op->launch->row_bytes, MORI_SUM_SPAN);
	share.room = mori_divide_up(op->shape->fanout, MORI_SUM_DEPTH) * MORI_SUM_DEPTH;
	share.tile = COMBINE_SOURCES / share.room;
	items = op->mine->tokens * share.spans;
	share.first_span = mori_share(items, op->self.block, op->self.blocks);
	share.end_span = mori_share(items, op->self.block + 1, op->self.blocks);
	share.first = share.first_span / share.spans;
	share.end = mori_divide_up(share.end_span, share.spans);
	return share;
}

MORI_INLINE void combine_find_sources(const struct combine *op, const struct combine_share *share,
				      uint32_t first)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t count = MORI_MIN(share->tile, share->end - first);

	for (uint32_t i = op->self.index; i < count * share->room; i += op->self.threads) {
		uint32_t order = i % share->room,
			 index = (first + i / share->room) * shape->fanout + order;
		uint32_t place =
			order < shape->fanout ? op->mine->routes.places[index] : MORI_EP_NOWHERE;
		MORI_GLOBAL const char *row = 0;

		if (place != MORI_EP_NOWHERE && combine_pushes_rows(op))
			row = op->link->heap + shape->staged_rows +
			      (uint64_t)index * op->launch->staged_bytes;
		else if (place != MORI_EP_NOWHERE)
			row = ep_row_at(&op->shared->ctx, place, shape->results,
					op->launch->row_bytes);
		op->shared->sources[i] = row;
	}
}

MORI_INLINE void combine_sum_tile(const struct combine *op, const struct combine_share *share,
				  uint32_t first)
{
	uint32_t row_bytes = op->launch->row_bytes, base = first * share->spans;
	uint32_t begin = share->first_span > base ? share->first_span - base : 0;
	uint32_t end = MORI_MIN(share->end_span - base, share->tile * share->spans);
	bool aligned = mori_packs_fit((uint64_t)op->mine->out | row_bytes);
	uint32_t packed = aligned ? row_bytes - row_bytes % MORI_PACK_BYTES : 0;

	for (uint32_t item = begin + mori_wave(op->self); item < end;
	     item += mori_waves(op->self)) {
		uint32_t member = item / share->spans, start = item % share->spans * MORI_SUM_SPAN;
		uint32_t stop = MORI_MIN(start + MORI_SUM_SPAN, row_bytes);
		MORI_GLOBAL char *out = op->mine->out + (uint64_t)(first + member) * row_bytes;
		struct mori_old_sum sum = { op->format, op->launch->fnuz,
					    &op->shared->sources[member * share->room],
					    share->room };

		MORI_NO_UNROLL
		for (uint32_t at = start + mori_lane(op->self) * MORI_PACK_BYTES; at < stop;
		     at += MORI_WAVE_BYTES) {
			if (mori_is_wire(op->format))
				mori_store_some(out + at, mori_old_sum_pack(&sum, row_bytes, at),
						row_bytes - at);
			else if (at < packed)
				mori_store_as(op->launch->streaming, out + at,
					      mori_old_sum_pack(&sum, row_bytes, at));
			else
				mori_store_some(out + at,
						mori_old_sum_some(&sum, at, row_bytes - at),
						row_bytes - at);
		}
	}
}

MORI_INLINE void combine_sum_weights(const struct combine *op)
{
	MORI_GLOBAL const float *staged =
		(MORI_GLOBAL const float *)(op->link->heap + op->shape->staged_weights);
	uint32_t top_k = op->shape->top_k, fanout = op->shape->fanout;

	for (uint32_t i = op->self.block * op->self.threads + op->self.index;
	     i < op->mine->tokens * top_k; i += op->self.blocks * op->self.threads) {
		uint32_t first = i / top_k * fanout;
		float total = 0;

		MORI_NO_UNROLL
		for (uint32_t index = first; index < first + fanout; index++)
			if (op->mine->routes.places[index] != MORI_EP_NOWHERE)
				total += staged[(uint64_t)index * top_k + i % top_k];
		op->mine->out_weights[i] = total;
	}
}

MORI_INLINE void combine_reduce(const struct combine *op)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	struct combine_share share = combine_share_of(op);

	mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_RECEIVE);
	combine_find_sources(op, &share, share.first);
	if (!mori_block_wait(ctx, op->link, MORI_EP_AT(op->link, ready),
			     mori_flag(ctx->epoch, op->shared->agreement), MORI_PHASE_COMBINE_ROWS,
			     op->self))
		return;
	mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_SUM);
	for (uint32_t first = share.first; first < share.end; first += share.tile) {
		if (first != share.first) {
			mori_block_sync();
			combine_find_sources(op, &share, first);
			mori_block_sync();
		}
		combine_sum_tile(op, &share, first);
	}
	if (op->launch->with_weights)
		combine_sum_weights(op);
}

/* A replayed graph cannot return an error, so the output must not pass for a result. */
MORI_INLINE void combine_poison(const struct combine *op)
{
	uint64_t tokens = op->mine->tokens;

	mori_fill(op->mine->out, mori_nan_byte(op->format, op->launch->fnuz),
		  tokens * op->launch->row_bytes, op->self);
	if (op->launch->with_weights)
		mori_fill((MORI_GLOBAL char *)op->mine->out_weights,
			  mori_nan_byte(MORI_FORMAT_F32, false),
			  tokens * op->shape->top_k * sizeof(float), op->self);
}

MORI_INLINE void combine_finish(const struct combine *op)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	const struct mori_link *link = op->link;
	uint64_t drained = mori_flag(ctx->epoch, 0);
	bool ok = mori_block_ok(ctx);

	/* This flag orders only loads, whose values have all arrived, so it needs no release. */
	if (ok)
		mori_block_signal(ctx, link, MORI_EP_AT(link, drained), drained, false, op->self);
	/* A peer that timed out on this rank may have overwritten the rows read here. */
	if (ok && !combine_pushes_rows(op) && op->self.index == op->self.threads - 1 &&
	    mori_check_notice(link))
		mori_block_fail(ctx);
	if (ok && !combine_pushes_rows(op))
		ok = mori_block_wait(ctx, link, MORI_EP_AT(link, drained), drained,
				     MORI_PHASE_COMBINE_READERS, op->self);
	if (!ok)
		combine_poison(op);
	if (op->self.index == 0)
		ep_control(link)->combines = ctx->epoch;
}

MORI_INLINE void ep_combine(enum mori_row_format format,
			    const struct mori_ep_combine_launch *launch, struct mori_thread self,
			    struct combine_shared *shared)
{
	const struct mori_ep_combine_rank *mine =
		&launch->ranks[ep_split_launch(&self, launch->blocks)];
	const struct combine op = {
		format, launch, &launch->shape, mine, &mine->link, shared, self
	};
	bool ok = combine_start(&op);

	if (launch->halves & MORI_EP_SEND)
		combine_send(&op, ok);
	if (launch->halves & MORI_EP_RECEIVE) {
		if (mori_block_ok(&shared->ctx))
			combine_reduce(&op);
		mori_trace_step(&shared->ctx.tracer, self, MORI_TRACE_COMBINE_FINISH);
		if (mori_block_arrive(&shared->ctx, &ep_control(op.link)->sync.finished, self))
			combine_finish(&op);
	}
	mori_trace_leave(&shared->ctx.tracer, self, MORI_TRACE_COMBINE);
}

/* A kernel for each format, so that each has its registers to itself. */
#define COMBINE_FOR(name, format)                                                                  \
	MORI_INLINE void name(const struct mori_ep_combine_launch *launch,                         \
			      struct mori_thread self, struct combine_shared *shared)              \
	{                                                                                          \
		ep_combine(format, launch, self, shared);                                          \
	}
COMBINE_FOR(ep_combine_f32, MORI_FORMAT_F32)
COMBINE_FOR(ep_combine_bf16, MORI_FORMAT_BF16)
COMBINE_FOR(ep_combine_f16, MORI_FORMAT_F16)
COMBINE_FOR(ep_combine_fp8, MORI_FORMAT_FP8)
COMBINE_FOR(ep_combine_direct, MORI_FORMAT_WIRE_DIRECT)
COMBINE_FOR(ep_combine_blocks, MORI_FORMAT_WIRE_BLOCKS)

#endif
