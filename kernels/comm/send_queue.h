/*
 * Posting to one of the NIC's send queues, from any number of threads, and polling its CQ.
 *
 * A thread first waits for room, and only then takes its tickets, so no thread ever waits while a
 * slot is unwritten. The last one to finish writing rings the doorbell for all. Nobody waits for
 * another thread, which on AMD could be a lane of the same wave.
 */
#ifndef MORI_KERNELS_COMM_SEND_QUEUE_H
#define MORI_KERNELS_COMM_SEND_QUEUE_H

#include "kernels/comm/mlx5.h"
#include "kernels/device.h"

MORI_INLINE uint32_t mori_sq_next_ticket(MORI_GLOBAL struct mori_ibgda_qp *qp)
{
	return mori_flag_peek(&qp->posting) >> 32;
}

/* One poll: whether all tickets below @end have completed well. It acquires nothing. */
MORI_INLINE bool mori_sq_has_completed(MORI_GLOBAL struct mori_ibgda_qp *qp, uint32_t end)
{
	uint32_t depth = qp->queue.depth, next;

	if ((int32_t)((uint32_t)mori_flag_peek(&qp->completed) - end) >= 0)
		return true;
	next = mori_sq_next_ticket(qp);
	/* Its slot has been used again, or it has not been posted. */
	if (next - end >= depth)
		return (int32_t)(next - end) > 0;
	/* The CQ is across PCIe. If the newest request is done, that saves a whole lap of polls. */
	MORI_NO_UNROLL
	for (;; next = end) {
		if (mori_mlx5_cqe_is(mori_flag_load(mori_mlx5_cqe_end(&qp->queue, next - 1)), depth,
				     next - 1, MORI_MLX5_CQE_SUCCESS)) {
			mori_flag_store(&qp->completed, next);
			return true;
		}
		if (next == end)
			return false;
	}
}

/* Asks for room for @count requests. There is room once the tickets below the result complete. */
MORI_INLINE uint32_t mori_sq_admit(MORI_GLOBAL struct mori_ibgda_qp *qp, uint32_t count)
{
	return (uint32_t)mori_atomic_add(&qp->admitted, count) + count - qp->queue.depth;
}

/* With room, takes @count tickets. The caller writes their WQEs and calls mori_sq_submit(). */
MORI_INLINE uint32_t mori_sq_take(MORI_GLOBAL struct mori_ibgda_qp *qp, uint32_t count)
{
	return mori_atomic_add(&qp->posting, (uint64_t)count << 32 | 1) >> 32;
}

/*
 * The NIC may read the WQEs once the record is written, and the record once the doorbell rings.
 * libmlx5 gives many QPs one register, and a lost store would leave its QP's requests unsent.
 */
MORI_INLINE void mori_sq_ring(MORI_GLOBAL const struct mori_ibgda_queue *queue, uint32_t end,
			      uint32_t own_end, uint64_t head)
{
	MORI_GLOBAL uint64_t *record = queue->record, *doorbell = queue->doorbell;

	if (end != own_end) {
		mori_fence_locally();
		head = mori_flag_peek(mori_mlx5_last_wqe(queue, end));
	}
	mori_fence();
	mori_flag_store(record, mori_mlx5_record(end));
	mori_register_publish(doorbell, head);
}

/*
 * The caller has written the WQEs below @end, of which the last begins with @head. The thread that
 * rings counts as a writer again, so doorbells never overtake each other.
 */
MORI_INLINE void mori_sq_submit(MORI_GLOBAL struct mori_ibgda_qp *qp, uint32_t end, uint64_t head)
{
	uint64_t rung = 1;

	MORI_NO_UNROLL
	for (;;) {
		uint64_t left;

		mori_fence_locally();
		left = mori_atomic_add(&qp->posting, UINT64_MAX) - 1;
		if ((uint32_t)left || left == rung ||
		    mori_atomic_compare_swap(&qp->posting, left, left + 1) != left)
			return;
		rung = left;
		mori_sq_ring(&qp->queue, left >> 32, end, head);
	}
}

#endif
