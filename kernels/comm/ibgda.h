/*
 * The channel over the NIC's own queues. docs/ibgda.md has the design.
 *
 * Under adaptive routing, a write may land before an earlier one of its QP. So what must follow
 * the puts is fenced behind an empty read, which completes only once they are acknowledged.
 *
 * A wait here ends at half the timeout, before the healthy ranks give up on this one. The peer is
 * then lost for good, so that no later signal can vouch for a put that was dropped.
 */
#ifndef MORI_KERNELS_COMM_IBGDA_H
#define MORI_KERNELS_COMM_IBGDA_H

#include "kernels/comm/send_queue.h"
#include "kernels/comm/tasks.h"

/* A post gives the ticket after its own in the low half, or this if the peer has failed. */
#define MORI_IBGDA_NEVER UINT64_MAX
#define MORI_IBGDA_POSTED (UINT64_C(1) << 32)
/* A peer for which a signal waits longer than this share of the timeout is slow. */
#define MORI_IBGDA_SLOW_SHARE 64

MORI_INLINE bool mori_uses_ibgda(const struct mori_link *link)
{
	return link->port && mori_port_of(link)->ibgda.peers;
}

MORI_INLINE MORI_GLOBAL struct mori_ibgda_peer *mori_ibgda_peer_of(const struct mori_link *link,
								   uint32_t rank)
{
	return &mori_port_of(link)->ibgda.peers[rank];
}

/*
 * Follows a failed poll of @rank's CQ; @start begins as 0. After false, the caller polls once more,
 * in case this thread was stopped. The host counts a stall from its start, so a thread that turns
 * to several dead peers waits only once.
 */
MORI_INLINE bool mori_ibgda_keep_waiting(const struct mori_link *link, uint32_t rank,
					 uint32_t polls, uint64_t *start)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(link);
	uint64_t now;

	mori_pause(polls);
	if (polls % MORI_POLLS_PER_CHECK)
		return true;
	now = mori_clock();
	if (!*start)
		*start = now;
	if (now - *start > link->timeout / MORI_IBGDA_SLOW_SHARE)
		mori_flag_store(&mori_ibgda_peer_of(link, rank)->is_slow, 1);
	return now - *start <= link->timeout / 2 &&
	       mori_flag_load(&port->ibgda.stalls[rank]) <= link->timeout / 2 &&
	       !mori_rank_set_poll(&port->status->lost, rank);
}

MORI_INLINE void mori_ibgda_give_up(const struct mori_link *link, uint32_t rank)
{
	mori_flag_store(&mori_ibgda_peer_of(link, rank)->has_failed, 1);
	mori_flag_publish(&mori_port_of(link)->status->abandoned[rank], MORI_IBGDA_NEVER);
}

/* Waits for what was posted to @rank's data QPs but the first. False if the peer has failed. */
MORI_INLINE bool mori_ibgda_await_stripes(const struct mori_link *link, uint32_t rank)
{
	MORI_GLOBAL struct mori_ibgda_peer *peer = mori_ibgda_peer_of(link, rank);
	uint64_t start = 0;

	mori_flag_store(&peer->ordered_bytes, mori_flag_peek(&peer->bytes));
	MORI_NO_UNROLL
	for (uint32_t i = 1; i < peer->data_qps; i++) {
		MORI_GLOBAL struct mori_ibgda_qp *qp = &peer->qps[MORI_IBGDA_DATA_QP + i];
		uint32_t end = mori_sq_next_ticket(qp);

		for (uint32_t polls = 1, waiting = 1; !mori_sq_has_completed(qp, end); polls++) {
			if (!waiting || mori_flag_peek(&peer->has_failed)) {
				mori_ibgda_give_up(link, rank);
				return false;
			}
			waiting = mori_ibgda_keep_waiting(link, rank, polls, &start);
		}
	}
	return true;
}

/* @wr is for one row, and is repeated for each run of bits in @rows. Gives the last's head. */
MORI_INLINE uint64_t mori_ibgda_write_wqes(MORI_GLOBAL const struct mori_ibgda_queue *queue,
					   uint32_t ticket, struct mori_wr wr, uint32_t rows)
{
	uint32_t starts = rows & ~(rows << 1), lasts = rows & ~(rows >> 1);
	uint64_t head = 0;

	if (wr.fenced)
		mori_mlx5_write_wqe(queue, ticket++,
				    (struct mori_wr){ .op = MORI_WR_READ,
						      .rkey = wr.rkey,
						      .remote = wr.remote });
	MORI_NO_UNROLL
	for (; starts; starts &= starts - 1, lasts &= lasts - 1) {
		uint32_t first = __builtin_ctzll(starts), last = __builtin_ctzll(lasts);
		struct mori_wr run = wr;

		run.remote += (uint64_t)first * wr.bytes;
		run.local += (uint64_t)first * wr.bytes;
		run.bytes *= last + 1 - first;
		head = mori_mlx5_write_wqe(queue, ticket++, run);
	}
	return head;
}

/* @wr's remote address is a heap offset. A lane that has room writes while its wave still waits. */
MORI_INLINE uint64_t mori_ibgda_post_here(const struct mori_link *link, uint32_t rank,
					  uint32_t index, struct mori_wr wr, uint32_t rows)
{
	MORI_GLOBAL struct mori_ibgda_peer *peer = mori_ibgda_peer_of(link, rank);
	MORI_GLOBAL struct mori_ibgda_qp *qp = &peer->qps[index];
	uint32_t count = __builtin_popcount(rows & ~(rows << 1)) + wr.fenced;
	uint32_t room = mori_sq_admit(qp, count);
	uint64_t done = 0, start = 0;

	MORI_NO_UNROLL
	for (uint32_t polls = 1, waiting = 1; mori_any_lane(!done); polls++) {
		bool has_failed, has_room;

		if (done)
			continue;
		has_failed = mori_flag_peek(&peer->has_failed);
		has_room = mori_sq_has_completed(qp, room);
		if (has_failed || (!has_room && !waiting)) {
			mori_ibgda_give_up(link, rank);
			done = MORI_IBGDA_NEVER;
		} else if (has_room) {
			uint32_t ticket = mori_sq_take(qp, count);
			struct mori_wr placed = wr;

			placed.remote += peer->heap;
			placed.rkey = peer->rkey;
			mori_sq_submit(qp, ticket + count,
				       mori_ibgda_write_wqes(&qp->queue, ticket, placed, rows));
			done = MORI_IBGDA_POSTED | (ticket + count);
		} else {
			waiting = mori_ibgda_keep_waiting(link, rank, polls, &start);
		}
	}
	return done;
}

/* The bitcode has one copy of this for all its calls. */
#ifndef mori_ibgda_post
#define mori_ibgda_post mori_ibgda_post_here
#endif

/*
 * Starts a write or a read of @rows. The first stripe after a signal takes the signals' own QP, so
 * the signal after a small batch waits for nothing.
 */
MORI_INLINE void mori_ibgda_move_rows(const struct mori_link *link, enum mori_wr_op op,
				      uint32_t rank, uint64_t remote, uint64_t local,
				      uint32_t row_bytes, uint32_t rows)
{
	MORI_GLOBAL struct mori_ibgda_port *ibgda = &mori_port_of(link)->ibgda;
	MORI_GLOBAL struct mori_ibgda_peer *peer = mori_ibgda_peer_of(link, rank);
	uint64_t ordered = mori_flag_peek(&peer->ordered_bytes);
	bool is_slow = mori_flag_peek(&peer->is_slow);
	uint64_t before =
		mori_atomic_add(&peer->bytes, (uint64_t)row_bytes * __builtin_popcount(rows));
	uint32_t stripe = is_slow ? 0 : (before - ordered) >> ibgda->stripe_shift;
	struct mori_wr wr = { .op = op,
			      .lkey = ibgda->heap_lkey,
			      .bytes = row_bytes,
			      .local = (uint64_t)link->heap + local,
			      .remote = remote };

	mori_ibgda_post(link, rank, MORI_IBGDA_DATA_QP + stripe % peer->data_qps, wr, rows);
}

/* The same for a range of any size, a stripe at a time. */
MORI_APART void mori_ibgda_move(const struct mori_link *link, enum mori_wr_op op, uint32_t rank,
				uint64_t remote, uint64_t local, uint64_t bytes)
{
	uint32_t stripe = 1u << mori_port_of(link)->ibgda.stripe_shift;

	if (op == MORI_WR_READ)
		mori_atomic_add(&mori_ibgda_peer_of(link, rank)->got_bytes, bytes);
	MORI_NO_UNROLL
	for (uint64_t at = 0; at < bytes; at += stripe)
		mori_ibgda_move_rows(link, op, rank, remote + at, local + at,
				     MORI_MIN(bytes - at, stripe), 1);
}

/* Posts @wr so that it follows all that was posted to the data QPs, or else to the control QP. */
MORI_APART uint64_t mori_ibgda_post_in_order(const struct mori_link *link, uint32_t rank,
					     uint32_t index, struct mori_wr wr)
{
	if (index == MORI_IBGDA_DATA_QP) {
		mori_flag_store(&mori_ibgda_peer_of(link, rank)->is_suspended, 0);
		if (!mori_ibgda_await_stripes(link, rank))
			return MORI_IBGDA_NEVER;
	}
	wr.fenced = true;
	return mori_ibgda_post(link, rank, index, wr, 1);
}

/* Stores the low @bytes of @value, which are 1 to 8. */
MORI_INLINE uint64_t mori_ibgda_store(const struct mori_link *link, uint32_t rank, uint32_t index,
				      uint64_t remote, uint64_t value, uint32_t bytes)
{
	struct mori_wr wr = {
		.op = MORI_WR_WRITE_INLINE, .bytes = bytes, .remote = remote, .value = value
	};

	return mori_ibgda_post_in_order(link, rank, index, wr);
}

/* What to await for the puts so far to be acknowledged. */
MORI_INLINE uint64_t mori_ibgda_end_puts(const struct mori_link *link, uint32_t rank)
{
	MORI_GLOBAL struct mori_ibgda_peer *peer = mori_ibgda_peer_of(link, rank);

	return mori_ibgda_await_stripes(link, rank) && !mori_flag_peek(&peer->has_failed)
		       ? MORI_IBGDA_POSTED | mori_sq_next_ticket(&peer->qps[MORI_IBGDA_DATA_QP])
		       : MORI_IBGDA_NEVER;
}

/* A read of a word of the peer's heap, which nothing uses. */
MORI_INLINE struct mori_wr mori_ibgda_spare_read(const struct mori_link *link)
{
	MORI_GLOBAL struct mori_ibgda_port *ibgda = &mori_port_of(link)->ibgda;

	return (struct mori_wr){ .op = MORI_WR_READ,
				 .lkey = ibgda->host_lkey,
				 .bytes = sizeof(uint64_t),
				 .local = (uint64_t)ibgda->sink,
				 .remote = ibgda->spare };
}

/*
 * A completion does not mean that the bytes have left PCIe for a GPU's memory. A NIC's read of that
 * memory pushes them there: of the peer's after puts, and of this rank's own after gets.
 */
MORI_INLINE uint64_t mori_ibgda_flush(const struct mori_link *link, uint32_t rank, bool gets)
{
	struct mori_wr wr = mori_ibgda_spare_read(link);

	if (gets) {
		wr.op = MORI_WR_WRITE;
		wr.lkey = mori_port_of(link)->ibgda.heap_lkey;
		wr.local = (uint64_t)link->heap + wr.remote;
	}
	return mori_ibgda_post_in_order(link, rank, MORI_IBGDA_DATA_QP, wr);
}

/* An atomic, or a read of its word. The old value arrives in the reply of @cell. */
MORI_INLINE uint64_t mori_ibgda_atomic(const struct mori_link *link, uint32_t rank, uint32_t cell,
				       enum mori_wr_op op, uint64_t remote, uint64_t value,
				       uint64_t expected)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(link);
	struct mori_wr wr = { .op = op,
			      .lkey = port->ibgda.host_lkey,
			      .bytes = sizeof(uint64_t),
			      .local = (uint64_t)&port->status->replies[cell],
			      .remote = remote,
			      .value = value,
			      .expected = expected };

	/* A NIC executes an atomic only after the earlier requests of its QP. */
	return mori_ibgda_await_stripes(link, rank)
		       ? mori_ibgda_post(link, rank, MORI_IBGDA_DATA_QP, wr, 1)
		       : MORI_IBGDA_NEVER;
}

/* One poll for what a post to the first data QP gave. */
MORI_INLINE bool mori_ibgda_is_done(const struct mori_link *link, uint32_t rank, uint64_t done)
{
	if (done == MORI_IBGDA_NEVER ||
	    !mori_sq_has_completed(&mori_ibgda_peer_of(link, rank)->qps[MORI_IBGDA_DATA_QP], done))
		return false;
	mori_fence();
	return true;
}

#endif
