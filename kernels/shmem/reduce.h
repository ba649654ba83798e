/*
 * All-reduce. Each rank adds one slice of every rank's input and stores it in every rank's output,
 * so all get the same bits, and the output may be the input.
 */
#ifndef MORI_KERNELS_SHMEM_REDUCE_H
#define MORI_KERNELS_SHMEM_REDUCE_H

#include "kernels/reduce/sum.h"
#include "kernels/shmem.h"

/* Slices are cut at multiples of this, whatever the size of a rank's packs. */
#define REDUCE_UNIT 256

struct reduce_shared {
	struct mori_block_ctx ctx;
	MORI_GLOBAL char *peers[MORI_MAX_RANKS];
	MORI_GLOBAL const char *sources[MORI_MAX_RANKS];
};

MORI_INLINE void reduce_slice(enum mori_row_format format, const struct mori_shmem_launch *launch,
			      struct mori_thread self, const struct reduce_shared *shared)
{
	const struct mori_link *link = &launch->view.link;
	uint32_t bytes = launch->bytes, units = mori_divide_up(bytes, REDUCE_UNIT);
	uint32_t begin = mori_share(units, link->rank, link->ranks) * REDUCE_UNIT;
	uint32_t end =
		MORI_MIN(mori_share(units, link->rank + 1, link->ranks) * REDUCE_UNIT, bytes);
	uint32_t packed = mori_packs_fit((uint64_t)launch->from) ? end - end % MORI_PACK_BYTES : 0;
	struct mori_sum sum = { .format = format,
				.sources = shared->sources,
				.count = link->ranks };
	uint64_t out = launch->to - link->heap;

	for (uint32_t at = begin + mori_scope_index(MORI_GRID, self) * MORI_PACK_BYTES; at < end;
	     at += mori_scope_size(MORI_GRID, self) * MORI_PACK_BYTES) {
		mori_pack total =
			at < packed ? mori_sum_pack(&sum, at) : mori_sum_some(&sum, at, end - at);

		MORI_NO_UNROLL
		for (uint32_t peer = 0; peer < link->ranks; peer++)
			mori_store_some(shared->peers[peer] + out + at, total, end - at);
	}
}

/* Shows the compiler that there is one node, so that the waits have no code for the network. */
MORI_INLINE struct mori_link reduce_link(const struct mori_shmem_launch *launch)
{
	struct mori_link link = launch->view.link;

	link.port = 0;
	link.node_ranks = link.ranks;
	return link;
}

MORI_INLINE void reduce_finish(const struct mori_shmem_launch *launch, uint64_t flag,
			       struct mori_thread self, struct mori_block_ctx *ctx)
{
	const struct mori_link one_node = reduce_link(launch), *link = &one_node;

	if (mori_block_ok(ctx)) {
		if (self.index == 0)
			((MORI_GLOBAL struct mori_shmem_control *)link->heap)->reductions =
				ctx->epoch;
		mori_team_signal(link, MORI_OWN_NODE, MORI_SHMEM_FLAGS(&launch->view, REDUCE_ENDED),
				 flag, self);
		if (mori_team_wait(ctx, link, MORI_OWN_NODE,
				   MORI_SHMEM_FLAGS(&launch->view, REDUCE_ENDED), flag,
				   MORI_PHASE_REDUCE_END, self))
			return;
	}
	mori_fill(launch->to, mori_nan_byte(MORI_FORMAT_F32, false), launch->bytes, self);
}

/* launch->value is a digest of the arguments, which the ranks must agree on. */
MORI_INLINE void shmem_all_reduce(const struct mori_shmem_launch *launch, struct mori_thread self,
				  struct reduce_shared *shared)
{
	const struct mori_link one_node = reduce_link(launch), *link = &one_node;
	MORI_GLOBAL struct mori_shmem_control *control =
		(MORI_GLOBAL struct mori_shmem_control *)link->heap;
	struct mori_block_ctx *ctx = &shared->ctx;
	uint64_t flag;
	bool ok;

	mori_block_start(ctx, link, &control->reductions, self);
	for (uint32_t peer = self.index; peer < link->ranks; peer += self.threads) {
		shared->peers[peer] = link->peers[peer];
		shared->sources[peer] = link->peers[peer] + (launch->from - link->heap);
	}
	ok = mori_block_ok(ctx);
	mori_trace_enter(&ctx->tracer, self, MORI_TRACE_REDUCE);
	flag = mori_flag(ctx->epoch, launch->value);
	if (ok && self.block == 0)
		mori_team_signal(link, MORI_OWN_NODE,
				 MORI_SHMEM_FLAGS(&launch->view, REDUCE_STARTED), flag, self);
	if (ok && mori_team_wait(ctx, link, MORI_OWN_NODE,
				 MORI_SHMEM_FLAGS(&launch->view, REDUCE_STARTED), flag,
				 MORI_PHASE_REDUCE_START, self)) {
		if (launch->how == MORI_FORMAT_F32)
			reduce_slice(MORI_FORMAT_F32, launch, self, shared);
		else if (launch->how == MORI_FORMAT_BF16)
			reduce_slice(MORI_FORMAT_BF16, launch, self, shared);
		else
			reduce_slice(MORI_FORMAT_F16, launch, self, shared);
	}
	if (mori_block_arrive(ctx, &control->sync.finished, self))
		reduce_finish(launch, flag, self, ctx);
	mori_trace_leave(&ctx->tracer, self, MORI_TRACE_REDUCE);
}

#endif
