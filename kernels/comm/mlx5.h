/*
 * The formats of ConnectX's queues, for host and kernels. Every request takes one entry of 64
 * bytes. tests/ibgda/formats.c compares them with libmlx5's.
 */
#ifndef MORI_KERNELS_COMM_MLX5_H
#define MORI_KERNELS_COMM_MLX5_H

#include "kernels/comm/ibgda_args.h"

#define MORI_MLX5_ENTRY_BYTES 64

enum mori_wr_op {
	MORI_WR_WRITE,
	MORI_WR_WRITE_INLINE, /* of 1 to 8 bytes, which are in value */
	MORI_WR_READ,	      /* of 0 bytes too */
	MORI_WR_FETCH_ADD,
	MORI_WR_COMPARE_SWAP,
};

/* A work request, as ibv_post_send() takes one. It is always signaled. */
struct mori_wr {
	enum mori_wr_op op;
	bool fenced; /* it starts once the QP's earlier reads and atomics have completed */
	uint32_t lkey, rkey, bytes;
	uint64_t local, remote, value, expected;
};

struct __attribute__((aligned(16))) mori_mlx5_segment {
	uint64_t low, high;
};

enum {
	MORI_MLX5_WRITE = 0x08,
	MORI_MLX5_READ = 0x10,
	MORI_MLX5_COMPARE_SWAP = 0x11,
	MORI_MLX5_FETCH_ADD = 0x12,
	MORI_MLX5_SIGNALED = 0x08,
	MORI_MLX5_FENCED = 0x80,
	MORI_MLX5_CQE_SUCCESS = 0x0,
	MORI_MLX5_CQE_ERROR = 0xd,
};

/* The NIC is big-endian, and every host and GPU of ours little-endian. */
MORI_ANYWHERE uint64_t mori_be32(uint32_t word)
{
	return word << 24 | (word & 0xff00) << 8 | (word >> 8 & 0xff00) | word >> 24;
}

MORI_ANYWHERE uint64_t mori_be32_pair(uint32_t first, uint32_t second)
{
	return mori_be32(first) | mori_be32(second) << 32;
}

MORI_ANYWHERE uint64_t mori_be64(uint64_t word)
{
	return mori_be32_pair(word >> 32, word);
}

MORI_ANYWHERE struct mori_mlx5_segment mori_mlx5_segment_of(uint64_t low, uint64_t high)
{
	return (struct mori_mlx5_segment){ low, high };
}

MORI_ANYWHERE MORI_GLOBAL char *mori_mlx5_entry(MORI_GLOBAL char *entries, uint32_t depth,
						uint32_t ticket)
{
	return entries + (uint64_t)(ticket & (depth - 1)) * MORI_MLX5_ENTRY_BYTES;
}

/* Gives the first 8 bytes, which the doorbell takes if no later WQE is written. */
MORI_ANYWHERE uint64_t mori_mlx5_write_wqe(MORI_GLOBAL const struct mori_ibgda_queue *queue,
					   uint32_t ticket, struct mori_wr wr)
{
	MORI_GLOBAL struct mori_mlx5_segment *wqe =
		(MORI_GLOBAL struct mori_mlx5_segment *)mori_mlx5_entry(queue->wqes, queue->depth,
									ticket);
	bool is_atomic = wr.op >= MORI_WR_FETCH_ADD;
	uint32_t segments = is_atomic ? 4 : wr.bytes ? 3 : 2;
	uint32_t opcode = wr.op == MORI_WR_COMPARE_SWAP ? MORI_MLX5_COMPARE_SWAP
			  : wr.op == MORI_WR_FETCH_ADD	? MORI_MLX5_FETCH_ADD
			  : wr.op == MORI_WR_READ	? MORI_MLX5_READ
							: MORI_MLX5_WRITE;
	uint64_t head =
		mori_be32_pair((ticket & 0xffff) << 8 | opcode, queue->number << 8 | segments);

	wqe[0] = mori_mlx5_segment_of(
		head, mori_be32(MORI_MLX5_SIGNALED | (wr.fenced ? MORI_MLX5_FENCED : 0)));
	wqe[1] = mori_mlx5_segment_of(mori_be64(wr.remote), mori_be32(wr.rkey));
	if (is_atomic)
		wqe[2] = mori_mlx5_segment_of(mori_be64(wr.value), mori_be64(wr.expected));
	if (wr.op == MORI_WR_WRITE_INLINE)
		wqe[2] = mori_mlx5_segment_of(mori_be32(1u << 31 | wr.bytes) | wr.value << 32,
					      wr.value >> 32);
	else if (wr.bytes)
		wqe[segments - 1] = mori_mlx5_segment_of(mori_be32_pair(wr.bytes, wr.lkey),
							 mori_be64(wr.local));
	return head;
}

/* The doorbell record once all tickets below @end are written. Its first word is for receives. */
MORI_ANYWHERE uint64_t mori_mlx5_record(uint32_t end)
{
	return mori_be32_pair(0, end & 0xffff);
}

MORI_ANYWHERE MORI_GLOBAL uint64_t *
mori_mlx5_last_wqe(MORI_GLOBAL const struct mori_ibgda_queue *queue, uint32_t end)
{
	return (MORI_GLOBAL uint64_t *)mori_mlx5_entry(queue->wqes, queue->depth, end - 1);
}

/* The last 8 bytes of a CQE have its request's counter, its outcome and the lap's owner bit. */
MORI_ANYWHERE MORI_GLOBAL uint64_t *
mori_mlx5_cqe_end(MORI_GLOBAL const struct mori_ibgda_queue *queue, uint32_t ticket)
{
	return (MORI_GLOBAL uint64_t *)(mori_mlx5_entry(queue->cqes, queue->depth, ticket) +
					MORI_MLX5_ENTRY_BYTES) -
	       1;
}

/* Whether those bytes are @ticket's completion, with @outcome. */
MORI_ANYWHERE bool mori_mlx5_cqe_is(uint64_t cqe_end, uint32_t depth, uint32_t ticket,
				    uint32_t outcome)
{
	return (mori_be32(cqe_end >> 32) & 0xffff00f1) ==
	       ((ticket & 0xffff) << 16 | outcome << 4 | !!(ticket & depth));
}

#endif
