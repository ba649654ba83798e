/*
 * The calls of a channel that wait: flush, quiet, and the puts, gets, stores and atomics of SHMEM.
 *
 * Each takes effect by the job's timeout or never. False means that the sticky status is set. A
 * rank that has failed starts nothing, so only one wait runs out of time.
 */
#ifndef MORI_KERNELS_COMM_BLOCKING_H
#define MORI_KERNELS_COMM_BLOCKING_H

#include "kernels/comm/net_wait.h"

MORI_INLINE bool mori_has_failed(const struct mori_link *link)
{
	return mori_word_load(&mori_sync_of(link)->failed);
}

MORI_INLINE bool mori_channel_is_done(const struct mori_link *link, uint64_t done, uint32_t peer)
{
	return mori_uses_ibgda(link)
		       ? mori_ibgda_is_done(link, peer, done)
		       : mori_flag_load(&mori_port_of(link)->ring->peer_done[peer]) >= done;
}

/*
 * Waits for requests to @peer. @done is what the post of the last one returned.
 *
 * The wait continues after this rank fails, so that the source buffer is always free on return. At
 * the deadline it abandons the peer, and waits for the host to confirm that nothing can land. A
 * stopped proxy confirms nothing, but the commands that it has taken expire.
 */
MORI_APART bool mori_channel_finish_here(const struct mori_link *link, uint64_t done, uint32_t peer)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(link);
	struct mori_awaited awaited = { 0, done, peer, MORI_PHASE_NETWORK, false };
	bool lost = false, sent_keepalive = false, abandoned = false;
	uint64_t start = mori_clock();

	if (!done)
		return false;
	for (uint32_t polls = 1; !mori_channel_is_done(link, done, peer); polls++) {
		uint64_t waited;

		if (lost) {
			mori_net_fail_wait(link, &awaited, 0);
			mori_net_spread_fault(link);
			return false;
		}
		mori_channel_progress(link, polls);
		mori_pause(polls);
		if (polls % MORI_POLLS_PER_CHECK)
			continue;
		lost = mori_rank_set_poll(&port->status->lost, peer);
		mori_acquire();
		waited = mori_clock() - start;
		if (abandoned && !lost && waited > port->expiry) {
			awaited.phase = MORI_PHASE_PROXY;
			awaited.peer = link->rank;
			lost = true;
		} else if (!abandoned && waited > link->timeout) {
			mori_flag_publish(&port->status->abandoned[peer], done);
			abandoned = true;
			start = mori_clock();
		} else if (!sent_keepalive && waited > link->timeout / 2) {
			sent_keepalive = true;
			mori_net_send_keepalive(link);
		}
	}
	mori_acquire();
	return true;
}

/* The bitcode has one copy of this for all its calls. */
#ifndef mori_channel_finish
#define mori_channel_finish mori_channel_finish_here
#endif

/* The same for a call that changes the peer's heap. With IBGDA, the next quiet flushes it. */
MORI_INLINE bool mori_channel_finish_change(const struct mori_link *link, uint64_t done,
					    uint32_t peer)
{
	bool ok = mori_channel_finish(link, done, peer);

	if (mori_uses_ibgda(link))
		mori_atomic_add(&mori_ibgda_peer_of(link, peer)->finished, 1);
	return ok;
}

MORI_INLINE uint64_t mori_ring_post_flush(const struct mori_link *link, uint32_t peer)
{
	return mori_ring_post(link, MORI_RING_FLUSH | MORI_RING_TIMED, peer, 0, 0, 0, 0);
}

/* Waits until all that this rank has posted to @peer so far is visible there. */
MORI_INLINE bool mori_channel_flush(const struct mori_link *link, uint32_t peer)
{
	mori_fence();
	return link->peers[peer] ||
	       mori_channel_finish(link,
				   mori_uses_ibgda(link) ? mori_ibgda_flush(link, peer, false)
							 : mori_ring_post_flush(link, peer),
				   peer);
}

/* Between heap offsets. Without @wait, a store or an atomic must follow, and waits for the put. */
MORI_APART bool mori_channel_copy(const struct mori_link *link, bool get, uint32_t peer,
				  uint64_t remote, uint64_t local, uint64_t bytes, bool wait)
{
	uint64_t done;

	if (mori_has_failed(link))
		return false;
	if (mori_uses_ibgda(link)) {
		mori_ibgda_move(link, get ? MORI_WR_READ : MORI_WR_WRITE, peer, remote, local,
				bytes);
		done = !wait ? MORI_IBGDA_POSTED
		       : get ? mori_ibgda_flush(link, peer, true)
			     : mori_ibgda_end_puts(link, peer);
	} else {
		done = mori_ring_post(link, (get ? MORI_RING_GET : MORI_RING_PUT) | MORI_RING_TIMED,
				      peer, 0, remote, local, bytes);
		if (done && wait && !get)
			done = mori_ring_post_flush(link, peer);
	}
	return wait ? mori_channel_finish_change(link, done, peer) : done;
}

/* Sets a word after the puts so far. Only IBGDA takes fewer than 8 @bytes. */
MORI_APART bool mori_channel_store(const struct mori_link *link, uint32_t peer, uint64_t remote,
				   uint64_t value, uint32_t bytes)
{
	return !mori_has_failed(link) &&
	       mori_channel_finish_change(
		       link,
		       mori_uses_ibgda(link)
			       ? mori_ibgda_store(link, peer, MORI_IBGDA_DATA_QP, remote, value,
						  bytes)
			       : mori_ring_post(link, MORI_RING_SIGNAL | MORI_RING_TIMED, peer, 0,
						remote, value, 0),
		       peer);
}

/*
 * Changes a word after the puts so far, and gives its old value, or 0. The caller holds @cell.
 *
 * A NIC only adds and swaps, so the other ops swap until their guess is right. A swap fails only
 * when another has succeeded, and each has a deadline. A fetch is a read, since an add of 0 would
 * undo a signal. A read also flushes a change to a mapped peer, which a store could overtake.
 */
MORI_INLINE uint64_t mori_channel_atomic(const struct mori_link *link, uint32_t peer, uint32_t cell,
					 uint64_t remote, enum mori_op op, uint64_t value,
					 uint64_t expected)
{
	enum mori_wr_op request = op == MORI_OP_FETCH ? MORI_WR_READ
				  : op == MORI_OP_ADD ? MORI_WR_FETCH_ADD
						      : MORI_WR_COMPARE_SWAP;
	bool guesses = request == MORI_WR_COMPARE_SWAP && op != MORI_OP_COMPARE_SWAP;
	uint64_t old = op == MORI_OP_COMPARE_SWAP ? expected : 0;

	MORI_NO_UNROLL
	while (!mori_has_failed(link)) {
		uint64_t guess = old, done;

		done = mori_uses_ibgda(link)
			       ? mori_ibgda_atomic(link, peer, cell, request, remote,
						   mori_op_applied(op, guess, value, expected),
						   guess)
			       : mori_ring_post(link,
						(MORI_RING_ATOMIC + (uint32_t)op) | MORI_RING_TIMED,
						peer, cell, remote, value, expected);
		if (!mori_channel_finish_change(link, done, peer))
			break;
		if (request != MORI_WR_READ || op == MORI_OP_FETCH)
			old = mori_flag_load(&mori_port_of(link)->status->replies[cell]);
		if (!mori_uses_ibgda(link) || request == MORI_WR_READ)
			return old;
		if (guesses && old != guess)
			continue;
		if (!link->peers[peer])
			return old;
		request = MORI_WR_READ;
	}
	return 0;
}

/* The lowest peer with a timed command that was dropped, or the number of ranks. */
MORI_INLINE uint32_t mori_ring_first_dropped(const struct mori_link *link)
{
	MORI_NO_UNROLL
	for (uint32_t i = 0; i * 64 < link->ranks; i++) {
		uint64_t dropped = mori_flag_load(&mori_port_of(link)->status->dropped.words[i]);

		if (dropped)
			return i * 64 + MORI_LOWEST_BIT(dropped);
	}
	return link->ranks;
}

MORI_INLINE void mori_ring_quiet(const struct mori_link *link)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(link);
	struct mori_awaited awaited = { &port->ring->done, mori_atomic_add(&port->tickets, 0),
					link->rank, MORI_PHASE_PROXY, false };
	uint64_t seen, missed;
	enum mori_arrival arrival = mori_poll_flag(link, &awaited, &seen, &missed);
	uint32_t dropped = mori_ring_first_dropped(link);

	if (arrival == MORI_GAVE_UP || (arrival == MORI_ARRIVED && dropped == link->ranks))
		return;
	/* Blame a peer only if this rank's proxy has taken the commands. */
	if (mori_flag_load(&port->ring->taken) >= awaited.value) {
		awaited.peer =
			dropped < link->ranks ? dropped : mori_flag_load(&port->ring->slowest);
		awaited.phase = MORI_PHASE_NETWORK;
	}
	mori_net_fail_wait(link, &awaited, seen);
	mori_net_spread_fault(link);
}

/* For every @step-th peer from @first. With @all, it also waits for dispatch's and combine's puts.
 */
MORI_APART void mori_ibgda_quiet(const struct mori_link *link, uint32_t first, uint32_t step,
				 bool all)
{
	MORI_NO_UNROLL
	for (uint32_t rank = first; rank < link->ranks && !mori_has_failed(link); rank += step) {
		MORI_GLOBAL struct mori_ibgda_peer *peer = mori_ibgda_peer_of(link, rank);
		uint64_t finished = mori_flag_load(&peer->finished);
		bool flushes = finished != mori_flag_load(&peer->flushed);

		if (!(flushes || all) || !peer->data_qps || mori_flag_load(&peer->is_suspended) ||
		    mori_rank_set_poll(&mori_port_of(link)->status->lost, rank))
			continue;
		if (mori_channel_finish(link,
					flushes ? mori_ibgda_flush(link, rank, false)
						: mori_ibgda_end_puts(link, rank),
					rank))
			mori_flag_store(&peer->flushed, finished);
	}
}

/* Waits for every request so far, including dispatch's and combine's, except to masked ranks. */
MORI_INLINE void mori_channel_quiet(const struct mori_link *link)
{
	if (mori_uses_ibgda(link))
		mori_ibgda_quiet(link, 0, 1, true);
	else
		mori_ring_quiet(link);
}

#endif
