/* Combine with a mask. Row i of a staging slot is the result for dispatch's row i. */
#ifndef MORI_KERNELS_EP_MASK_COMBINE_H
#define MORI_KERNELS_EP_MASK_COMBINE_H

#include "kernels/ep/combine.h"
#include "kernels/ep/mask.h"

struct mask_push {
	struct mori_block_ctx ctx;
	uint32_t rows[MORI_EP_MAX_RANKS]; /* for each origin */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): it makes declarations */
#define MASK_COMBINE_START(ctx)                                                                    \
	const struct mori_ep_combine_rank *mine =                                                  \
		&launch->call.ranks[ep_split_launch(&self, launch->call.blocks)];                  \
	const struct mask mask = { &launch->mask, &mine->link, ctx, MORI_MASK_COMBINE, self }
/* NOLINTEND(bugprone-macro-parentheses) */

/* A wave takes a row at a time. */
MORI_INLINE void mask_combine_push(const struct mask *mask,
				   const struct mori_mask_combine_launch *launch,
				   const struct mori_ep_combine_rank *mine)
{
	const struct mori_ep_combine_launch *call = &launch->call;
	const struct mori_ep_shape *staged = &launch->mask.staged;
	enum mori_row_format format = (enum mori_row_format)launch->format;
	MORI_GLOBAL const char *rows =
		call->push ? mine->rows
			   : (MORI_GLOBAL const char *)mine->link.heap + call->shape.results;
	uint32_t waves = mori_waves(mask->self), lane = mori_lane(mask->self);
	uint32_t weight_bytes = staged->top_k * sizeof(float);
	uint64_t masked = mask_of(mask);

	MORI_NO_UNROLL
	for (uint64_t row = mask->self.block * waves + mori_wave(mask->self);
	     row < mine->routes.sizes[0]; row += mask->self.blocks * waves) {
		uint32_t place = mine->routes.returns[row];
		MORI_GLOBAL char *to =
			ep_row_at(mask->ctx, place, staged->staged_rows, call->staged_bytes);

		if (masked >> (place >> MORI_EP_ROW_BITS) & 1)
			continue;
		if (mori_is_wire(format))
			mori_wire_pack(format, call->fnuz, to, rows + row * call->row_bytes,
				       call->row_bytes, 0, call->row_bytes, lane);
		else
			mori_copy(to, rows + row * call->row_bytes, call->row_bytes, lane,
				  MORI_LANES, false);
		if (call->with_weights)
			mori_copy_narrow(
				ep_row_at(mask->ctx, place, staged->staged_weights, weight_bytes),
				(MORI_GLOBAL const char *)mine->weights + row * weight_bytes,
				weight_bytes, lane, MORI_LANES);
	}
}

MORI_INLINE void mask_combine_flush(const struct mask *mask,
				    const struct mori_ep_combine_launch *call,
				    const struct mori_ep_combine_rank *mine, uint32_t *rows)
{
	const struct mori_ep_routes *routes = &mine->routes;
	const struct mori_ep_shape *staged = &mask->shape->staged;
	struct mori_thread self = mask->self;
	uint32_t received = mask->link->port ? routes->sizes[0] : 0;

	for (uint32_t peer = self.index; peer < mask->link->ranks; peer += self.threads)
		rows[peer] = 0;
	mori_block_sync();
	for (uint32_t row = self.index; row < received; row += self.threads)
		mori_shared_add(&rows[routes->returns[row] >> MORI_EP_ROW_BITS], 1);
	mori_block_sync();
	for (uint32_t peer = self.index; peer < mask->link->ranks; peer += self.threads) {
		uint64_t count = rows[peer];

		if (mask_of(mask) >> peer & 1)
			continue;
		mask_put(mask, peer, staged->staged_rows, count * call->staged_bytes);
		mask_put(mask, peer, staged->staged_weights,
			 call->with_weights ? count * staged->top_k * sizeof(float) : 0);
		mask_signal(mask, peer, combine_agreement(call, mine));
	}
}

MORI_INLINE void ep_mask_combine_send(const struct mori_mask_combine_launch *launch,
				      struct mori_thread self, struct mask_push *shared)
{
	MASK_COMBINE_START(&shared->ctx);
	bool ok = mask_start(&mask, MORI_TRACE_COMBINE_PUSH);
	uint32_t dispatched = mine->routes.sizes[1], received = mine->routes.sizes[0];
	uint32_t held = launch->call.shape.capacity - mine->rows_lacking;

	if (received > held && self.index == 0) {
		mask_fail(&mask, MORI_FAULT_SHORT_INPUT, mine->link.rank, received, held);
		mori_block_fail(mask.ctx);
	}
	if (dispatched != mine->tokens && self.index == 0) {
		mask_fail(&mask, MORI_FAULT_TOKENS, mine->link.rank, dispatched, mine->tokens);
		mori_block_fail(mask.ctx);
	}
	mask_redirect_peers(&mask);
	if (ok && received <= held)
		mask_combine_push(&mask, launch, mine);
	if (mori_block_arrive(mask.ctx, &ep_control(mask.link)->sync.sent, self) &&
	    !mask.ctx->failed)
		mask_combine_flush(&mask, &launch->call, mine, shared->rows);
	mask_end(&mask);
}

MORI_INLINE void ep_mask_combine_await(const struct mori_mask_combine_launch *launch,
				       struct mori_thread self, struct mask_watch *watch)
{
	MASK_COMBINE_START(&watch->ctx);

	if (mask_start(&mask, MORI_TRACE_COMBINE_RECEIVE)) {
		uint64_t masked = mask_await(&mask, watch);
		uint32_t agreement = combine_agreement(&launch->call, mine);

		for (uint32_t peer = self.index; peer < mask.link->ranks; peer += self.threads) {
			uint32_t seen = mori_flag_load(mask_flag(&mask, peer));

			if (!mask.ctx->failed && !(masked >> peer & 1) && seen != agreement)
				mask_fail(&mask, MORI_FAULT_MISMATCH, peer, agreement, seen);
		}
	}
	mask_end(&mask);
}

/* The result for entry @index of the routing's places, in the array at @array, or NULL. */
MORI_INLINE MORI_GLOBAL const char *mask_result(const struct mask *mask, const struct combine *op,
						uint64_t masked, uint32_t index, uint64_t array,
						uint32_t bytes)
{
	uint32_t place = op->mine->routes.places[index], rank = place >> MORI_EP_ROW_BITS;

	if (place == MORI_EP_NOWHERE || masked >> rank & 1)
		return 0;
	return op->link->heap + mask_staging_slot(mask, rank, false) + array +
	       (uint64_t)(place & MORI_EP_ROW_MASK) * bytes;
}

/* A sum ends at the first NULL source, so masked ranks must leave no gaps. */
MORI_INLINE void mask_find_sources(const struct mask *mask, const struct combine *op,
				   const struct combine_share *share, uint32_t first)
{
	uint32_t count = MORI_MIN(share->tile, share->end - first), fanout = op->shape->fanout;
	uint64_t masked = mask_of(mask);

	for (uint32_t member = op->self.index; member < count; member += op->self.threads) {
		MORI_GLOBAL const char **sources = &op->shared->sources[member * share->room];
		uint32_t found = 0;

		MORI_NO_UNROLL
		for (uint32_t order = 0; order < fanout; order++) {
			sources[found] =
				mask_result(mask, op, masked, (first + member) * fanout + order,
					    op->shape->staged_rows, op->launch->staged_bytes);
			found += sources[found] != 0;
		}
		MORI_NO_UNROLL
		for (; found < share->room; found++)
			sources[found] = 0;
	}
}

MORI_INLINE void mask_sum_weights(const struct mask *mask, const struct combine *op)
{
	uint32_t top_k = op->shape->top_k, fanout = op->shape->fanout;
	uint64_t masked = mask_of(mask);

	for (uint32_t i = op->self.block * op->self.threads + op->self.index;
	     i < op->mine->tokens * top_k; i += op->self.blocks * op->self.threads) {
		float total = 0;

		MORI_NO_UNROLL
		for (uint32_t order = 0; order < fanout; order++) {
			MORI_GLOBAL const char *row =
				mask_result(mask, op, masked, i / top_k * fanout + order,
					    op->shape->staged_weights, top_k * sizeof(float));

			total += row ? ((MORI_GLOBAL const float *)row)[i % top_k] : 0;
		}
		op->mine->out_weights[i] = total;
	}
}

MORI_INLINE void mask_combine_take(enum mori_row_format format,
				   const struct mori_mask_combine_launch *launch,
				   struct mori_thread self, struct combine_shared *shared)
{
	MASK_COMBINE_START(&shared->ctx);
	const struct combine op = { format, &launch->call, &launch->mask.staged, mine, &mine->link,
				    shared, self };
	struct combine_share share = combine_share_of(&op);
	bool ok = mask_start(&mask, MORI_TRACE_COMBINE_SUM);

	for (uint32_t first = share.first; ok && first < share.end; first += share.tile) {
		mask_find_sources(&mask, &op, &share, first);
		mori_block_sync();
		combine_sum_tile(&op, &share, first);
		mori_block_sync();
	}
	if (ok && launch->call.with_weights)
		mask_sum_weights(&mask, &op);
	if (mori_block_arrive(mask.ctx, &ep_control(op.link)->sync.finished, self)) {
		if (mask.ctx->failed)
			combine_poison(&op);
		if (self.index == 0)
			ep_control(op.link)->combines = mask.ctx->epoch;
	}
	mask_end(&mask);
}

MORI_INLINE void ep_mask_combine_bf16(const struct mori_mask_combine_launch *launch,
				      struct mori_thread self, struct combine_shared *shared)
{
	mask_combine_take(MORI_FORMAT_BF16, launch, self, shared);
}

/* The other formats share one kernel, which is slower, and keeps the library small. */
MORI_INLINE void ep_mask_combine_any(const struct mori_mask_combine_launch *launch,
				     struct mori_thread self, struct combine_shared *shared)
{
	mask_combine_take((enum mori_row_format)launch->format, launch, self, shared);
}

#endif
