/*
 * All-reduce across nodes. Each rank adds one slice of its node's inputs, swaps that sum with its
 * rail in fp32, adds the nodes' sums in order, and stores the total in its node's outputs.
 *
 * Calls use the halves of the scratch memory in turn. No rank gets two calls ahead of another,
 * since it needs every sum of its rail to end a call.
 */
#ifndef MORI_KERNELS_SHMEM_NET_REDUCE_H
#define MORI_KERNELS_SHMEM_NET_REDUCE_H

#include "kernels/shmem/reduce.h"

struct net_reduce {
	enum mori_row_format format;
	const struct mori_shmem_launch *launch;
	const struct mori_link *link;
	struct mori_block_ctx *ctx;
	struct mori_thread self;
	uint32_t begin, end; /* this rank's slice */
};

MORI_INLINE uint64_t net_reduce_sums(const struct net_reduce *op, uint32_t node)
{
	uint32_t nodes = mori_nodes(op->link);

	return mori_port_of(op->link)->scratch +
	       (uint64_t)(op->ctx->epoch % 2 * nodes + node) * MORI_REDUCE_ROOM(nodes);
}

/* Nodes may differ in the size of their packs, so the sums lie in an order that does not. */
MORI_INLINE MORI_GLOBAL char *net_reduce_part(const struct net_reduce *op, uint32_t node,
					      uint32_t at, uint32_t part)
{
	return op->link->heap + net_reduce_sums(op, node) +
	       part * (MORI_REDUCE_ROOM(mori_nodes(op->link)) / 2) + (at - op->begin);
}

MORI_INLINE void net_reduce_own_node(enum mori_row_format format, const struct net_reduce *op)
{
	const struct mori_link *link = op->link;
	uint64_t in = op->launch->from - link->heap;

	for (uint32_t at = op->begin + mori_scope_index(MORI_GRID, op->self) * MORI_PACK_BYTES;
	     at < op->end; at += mori_scope_size(MORI_GRID, op->self) * MORI_PACK_BYTES) {
		struct mori_values total = { 0 };

		MORI_NO_UNROLL
		for (uint32_t i = 0; i < link->node_ranks; i++)
			mori_accumulate(
				&total, format, false,
				mori_load_some(link->peers[mori_node_peer(link, i)] + in + at,
					       op->end - at),
				false, 0);
		MORI_UNROLL
		for (uint32_t part = 0; part < 2; part++)
			if (part < mori_format_parts(format))
				mori_store(net_reduce_part(op, mori_own_node(link), at, part),
					   (mori_pack)total.part[part]);
	}
}

MORI_INLINE void net_reduce_all_nodes(enum mori_row_format format, const struct net_reduce *op)
{
	const struct mori_link *link = op->link;
	uint64_t out = op->launch->to - link->heap;

	for (uint32_t at = op->begin + mori_scope_index(MORI_GRID, op->self) * MORI_PACK_BYTES;
	     at < op->end; at += mori_scope_size(MORI_GRID, op->self) * MORI_PACK_BYTES) {
		struct mori_values total = { 0 };
		mori_pack pack;

		MORI_NO_UNROLL
		for (uint32_t node = 0; node < mori_nodes(link); node++) {
			MORI_UNROLL
			for (uint32_t part = 0; part < 2; part++)
				if (part < mori_format_parts(format))
					total.part[part] += (mori_floats)mori_load(
						net_reduce_part(op, node, at, part));
		}
		pack = mori_encode(format, false, &total);
		MORI_NO_UNROLL
		for (uint32_t i = 0; i < link->node_ranks; i++)
			mori_store_some(link->peers[mori_node_peer(link, i)] + out + at, pack,
					op->end - at);
	}
}

#define NET_REDUCE_AS_FORMAT(step, op)                                                             \
	((op)->format == MORI_FORMAT_F32    ? step(MORI_FORMAT_F32, op)                            \
	 : (op)->format == MORI_FORMAT_BF16 ? step(MORI_FORMAT_BF16, op)                           \
					    : step(MORI_FORMAT_F16, op))

MORI_INLINE void net_reduce_swap(const struct net_reduce *op, uint64_t flag)
{
	const struct mori_link *link = op->link;
	uint32_t bytes = mori_divide_up(op->end - op->begin, REDUCE_UNIT) * REDUCE_UNIT;

	for (uint32_t node = op->self.index; node < mori_nodes(link); node += op->self.threads) {
		for (uint32_t part = 0;
		     node != mori_own_node(link) && part < mori_format_parts(op->format); part++) {
			uint64_t sums = net_reduce_part(op, mori_own_node(link), op->begin, part) -
					link->heap;

			mori_channel_put(link, mori_rail_peer(link, node), sums, sums, bytes);
		}
	}
	mori_team_signal(link, MORI_OWN_RAIL, MORI_SHMEM_FLAGS(&op->launch->view, REDUCE_SWAPPED),
			 flag, op->self);
}

MORI_INLINE void net_reduce_finish(const struct net_reduce *op, uint64_t flag)
{
	const struct mori_link *link = op->link;

	if (mori_block_ok(op->ctx)) {
		if (op->self.index == 0)
			((MORI_GLOBAL struct mori_shmem_control *)link->heap)->reductions =
				op->ctx->epoch;
		mori_team_signal(link, MORI_OWN_NODE,
				 MORI_SHMEM_FLAGS(&op->launch->view, REDUCE_ENDED), flag, op->self);
		if (mori_team_wait(op->ctx, link, MORI_OWN_NODE,
				   MORI_SHMEM_FLAGS(&op->launch->view, REDUCE_ENDED), flag,
				   MORI_PHASE_REDUCE_END, op->self))
			return;
	}
	if (op->self.index == 0)
		mori_net_spread_fault(link);
	mori_fill(op->launch->to, mori_nan_byte(MORI_FORMAT_F32, false), op->launch->bytes,
		  op->self);
}

MORI_INLINE void shmem_net_all_reduce(const struct mori_shmem_launch *launch,
				      struct mori_thread self, struct mori_block_ctx *ctx)
{
	const struct mori_link *link = &launch->view.link;
	MORI_GLOBAL struct mori_shmem_control *control =
		(MORI_GLOBAL struct mori_shmem_control *)link->heap;
	uint32_t bytes = launch->bytes, units = mori_divide_up(bytes, REDUCE_UNIT);
	uint32_t local = link->rank % link->node_ranks;
	uint32_t begin = MORI_MIN(mori_share(units, local, link->node_ranks) * REDUCE_UNIT, bytes);
	uint32_t end =
		MORI_MIN(mori_share(units, local + 1, link->node_ranks) * REDUCE_UNIT, bytes);
	const struct net_reduce op = {
		(enum mori_row_format)launch->how, launch, link, ctx, self, begin, end
	};
	uint64_t flag;
	bool ok;

	mori_block_start(ctx, link, &control->reductions, self);
	ok = mori_block_ok(ctx);
	mori_trace_enter(&ctx->tracer, self, MORI_TRACE_REDUCE);
	flag = mori_flag(ctx->epoch, launch->value);
	if (ok && self.block == 0)
		mori_team_signal(link, MORI_OWN_NODE,
				 MORI_SHMEM_FLAGS(&launch->view, REDUCE_STARTED), flag, self);
	if (ok && mori_team_wait(ctx, link, MORI_OWN_NODE,
				 MORI_SHMEM_FLAGS(&launch->view, REDUCE_STARTED), flag,
				 MORI_PHASE_REDUCE_START, self))
		NET_REDUCE_AS_FORMAT(net_reduce_own_node, &op);
	if (mori_block_arrive(ctx, &control->sync.sent, self) && !ctx->failed)
		net_reduce_swap(&op, flag);
	if (mori_block_ok(ctx) && mori_team_wait(ctx, link, MORI_OWN_RAIL,
						 MORI_SHMEM_FLAGS(&launch->view, REDUCE_SWAPPED),
						 flag, MORI_PHASE_REDUCE_START, self))
		NET_REDUCE_AS_FORMAT(net_reduce_all_nodes, &op);
	if (mori_block_arrive(ctx, &control->sync.finished, self))
		net_reduce_finish(&op, flag);
	mori_trace_leave(&ctx->tracer, self, MORI_TRACE_REDUCE);
}

#endif
