/* Dispatch with a mask. A flag's payload is the rows in the staging slot. See mask.h. */
#ifndef MORI_KERNELS_EP_MASK_DISPATCH_H
#define MORI_KERNELS_EP_MASK_DISPATCH_H

#include "kernels/ep/mask.h"
#include "kernels/ep/signature.h"

/* Sending is the plain dispatch, into staging slots in which every rank's rows start at 0. */
MORI_INLINE void mask_dispatch_tiles(const struct dispatch *op, uint64_t masked, uint32_t first,
				     uint32_t end)
{
	uint32_t tile = MORI_MIN(DISPATCH_TILE, DISPATCH_PLACES / op->shape->fanout), bad = 0;

	for (uint32_t start = first; start < end; start += tile) {
		uint32_t count = MORI_MIN(tile, end - start);

		/* With no tokens it marks none, and only moves on to the next rows. */
		dispatch_next_tile(op, start, 0);
		for (uint32_t member = op->self.index; member < count; member += op->self.threads)
			dispatch_mark(op, member,
				      dispatch_destinations(op, start + member, &bad) & ~masked);
		mori_block_sync();
		dispatch_assign(op, start, count);
		mori_block_sync();
		dispatch_copy_tile(op, start, count);
	}
}

MORI_INLINE void mask_dispatch_flush(const struct mask *mask, const struct dispatch *op,
				     uint32_t peer)
{
	MORI_GLOBAL struct mori_staging_header *header =
		(MORI_GLOBAL struct mori_staging_header *)mask->ctx->peers[peer];
	uint64_t rows = mask_control(mask)->sending[peer];
	uint32_t fields = 0;

	MORI_NO_UNROLL
	for (uint32_t i = 0; i < DISPATCH_FIELDS; i++) {
		struct dispatch_field field = op->shared->fields[i];

		fields |= (uint32_t)(field.from != 0) << i;
		mask_put(mask, peer, field.to, field.from ? rows * field.bytes : 0);
	}
	header->signature = dispatch_signature(op);
	header->fields = fields;
	mask_put(mask, peer, 0, op->shape->origins + rows * sizeof(uint32_t));
	mask_put(mask, peer, op->shape->rows, rows * op->launch->row_bytes);
	mask_signal(mask, peer, rows);
}

MORI_INLINE void mask_dispatch_send(const struct mask *mask, const struct dispatch *op)
{
	struct mori_thread self = op->self;
	uint32_t first = mori_share(op->mine->tokens, self.block, self.blocks);
	uint32_t end = mori_share(op->mine->tokens, self.block + 1, self.blocks);
	uint64_t masked = mask_of(mask);

	dispatch_prepare(op);
	mask_redirect_peers(mask);
	dispatch_count(op, first, first);
	mori_block_sync();
	for (uint32_t peer = self.index; !self.block && peer < op->link->ranks;
	     peer += self.threads)
		mask_control(mask)->sending[peer] = op->shared->sending[peer];
	if (!self.block)
		dispatch_report_bad_ids(op);
	mask_dispatch_tiles(op, masked, first, end);
	if (op->mine->kept.ids)
		dispatch_keep_ids(op, first, end);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it makes declarations */
#define MASK_DISPATCH_START(ctx)                                                                   \
	const struct mori_ep_dispatch_rank *mine =                                                 \
		&launch->call.ranks[ep_split_launch(&self, launch->call.blocks)];                  \
	const struct mask mask = { &launch->mask, &mine->link, ctx, MORI_MASK_DISPATCH, self }
/* NOLINTEND(bugprone-macro-parentheses) */

MORI_INLINE void ep_mask_dispatch_send(const struct mori_mask_dispatch_launch *launch,
				       struct mori_thread self, struct dispatch_shared *shared)
{
	MASK_DISPATCH_START(&shared->ctx);
	const struct dispatch op = { &launch->call, &launch->mask.staged, mine, &mine->link, shared,
				     self };

	if (mask_start(&mask, MORI_TRACE_DISPATCH_COPY))
		mask_dispatch_send(&mask, &op);
	if (mori_block_arrive(mask.ctx, &ep_control(op.link)->sync.sent, self) && !mask.ctx->failed)
		for (uint32_t peer = self.index; peer < op.link->ranks; peer += self.threads)
			if (!(mask_of(&mask) >> peer & 1))
				mask_dispatch_flush(&mask, &op, peer);
	mask_end(&mask);
}

MORI_INLINE MORI_GLOBAL const struct mori_staging_header *mask_header(const struct mask *mask,
								      uint32_t source)
{
	return (MORI_GLOBAL const struct mori_staging_header *)(mask->link->heap +
								mask_staging_slot(mask, source,
										  false));
}

MORI_INLINE uint32_t mask_rows_from(const struct mask *mask, uint64_t masked, uint32_t source)
{
	return masked >> source & 1 ? 0 : (uint32_t)mori_flag_load(mask_flag(mask, source));
}

MORI_INLINE void mask_dispatch_check(const struct mask *mask, struct mask_watch *watch,
				     uint64_t masked, uint32_t capacity)
{
	const struct mori_link *link = mask->link;
	uint32_t rows = 0;

	for (uint32_t source = mask->self.index; source < link->ranks;
	     source += mask->self.threads) {
		watch->rows[source] = mask_rows_from(mask, masked, source);
		watch->signatures[source] =
			mask_header(mask, masked >> source & 1 ? link->rank : source)->signature;
	}
	mori_block_sync();
	ep_compare_signatures(mask->ctx, link, watch->signatures, mask->self);
	if (mask->self.index)
		return;
	MORI_NO_UNROLL
	for (uint32_t source = 0; source < link->ranks; source++)
		rows += watch->rows[source];
	if (rows > capacity)
		mask_fail(mask, MORI_FAULT_OVERFLOW, link->rank, capacity, rows);
}

MORI_INLINE void ep_mask_dispatch_await(const struct mori_mask_dispatch_launch *launch,
					struct mori_thread self, struct mask_watch *watch)
{
	MASK_DISPATCH_START(&watch->ctx);

	if (mask_start(&mask, MORI_TRACE_DISPATCH_RECEIVE)) {
		uint64_t masked = mask_await(&mask, watch);

		if (!mask.ctx->failed)
			mask_dispatch_check(&mask, watch, masked, launch->call.shape.capacity);
	}
	mask_end(&mask);
}

struct mask_take {
	struct dispatch_shared common;
	/* Choosing among the launch's own offsets would make every thread copy the whole launch. */
	uint64_t staged_offsets[DISPATCH_FIELDS];
	uint32_t rows[MORI_EP_MAX_RANKS], fields[MORI_EP_MAX_RANKS]; /* for each source */
};

/* A barrier must follow. */
MORI_INLINE void mask_read_headers(const struct mask *mask, struct mask_take *take)
{
	if (mask->self.index == 0) {
		take->staged_offsets[0] = mask->shape->staged.ids;
		take->staged_offsets[1] = mask->shape->staged.weights;
		take->staged_offsets[2] = mask->shape->staged.scales;
	}
	for (uint32_t source = mask->self.index; source < mask->link->ranks;
	     source += mask->self.threads) {
		take->rows[source] = mask_rows_from(mask, mask_of(mask), source);
		take->fields[source] = take->rows[source] ? mask_header(mask, source)->fields : 0;
	}
}

/*
 * Staging slots and buffers both hold each array densely, so the grid moves an array in one copy.
 * Each source's copies start at another block, or block 0 would get all the short copies.
 */
MORI_INLINE void mask_unpack(const struct mask *mask, const struct dispatch *op,
			     const struct mask_take *take, uint32_t source, uint64_t first)
{
	const struct mori_ep_shape *from = &mask->shape->staged, *to = op->shape;
	MORI_GLOBAL char *heap = op->link->heap,
			 *staged = heap + mask_staging_slot(mask, source, false);
	uint32_t block = (op->self.block + source) % op->self.blocks;
	uint32_t index = block * op->self.threads + op->self.index;
	uint32_t count = op->self.blocks * op->self.threads, rows = take->rows[source];

	MORI_NO_UNROLL
	for (uint32_t i = 0; i < DISPATCH_FIELDS; i++) {
		struct dispatch_field field = op->shared->fields[i];

		if (take->fields[source] >> i & 1)
			mori_copy_narrow(heap + field.to + first * field.bytes,
					 staged + take->staged_offsets[i],
					 (uint64_t)rows * field.bytes, index, count);
	}
	MORI_NO_UNROLL
	for (uint32_t row = index; row < rows; row += count) {
		((MORI_GLOBAL uint32_t *)(heap + to->origins))[first + row] =
			((MORI_GLOBAL const uint32_t *)(staged + from->origins))[row];
		op->mine->routes.returns[first + row] = ep_place(source, row);
	}
	mori_copy(heap + to->rows + first * op->launch->row_bytes, staged + from->rows,
		  (uint64_t)rows * op->launch->row_bytes, index, count, false);
}

MORI_INLINE void ep_mask_dispatch_take(const struct mori_mask_dispatch_launch *launch,
				       struct mori_thread self, struct mask_take *take)
{
	MASK_DISPATCH_START(&take->common.ctx);
	const struct dispatch op = { &launch->call, &launch->call.shape, mine,
				     &mine->link,   &take->common,	 self };
	uint32_t taken = 0;
	bool ok;

	dispatch_prepare(&op);
	ok = mask_start(&mask, MORI_TRACE_DISPATCH_PACK);
	if (ok)
		mask_read_headers(&mask, take);
	mori_block_sync();
	MORI_NO_UNROLL
	for (uint32_t source = 0; ok && source < op.link->ranks; source++) {
		if (take->rows[source])
			mask_unpack(&mask, &op, take, source, taken);
		taken += take->rows[source];
	}
	if (mori_block_arrive(mask.ctx, &ep_control(op.link)->sync.sent, self))
		dispatch_finish(&op, taken);
	mask_end(&mask);
}

#endif
