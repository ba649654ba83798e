/*
 * How kernels reach a peer on another node. Any thread may call. Addresses are heap offsets.
 *
 * Puts to a peer land in any order. A signal lands after the puts that its thread made before it,
 * and after those of threads that a barrier separates from it. Calls return before they take
 * effect, so a put's source is free only once the peer has answered, or after a flush.
 * mori_channel_flush() waits, so it is in net_wait.h.
 */
#ifndef MORI_KERNELS_COMM_CHANNEL_H
#define MORI_KERNELS_COMM_CHANNEL_H

#include "kernels/comm/ring.h"

/* For a remote @peer only. */
MORI_INLINE void mori_channel_put(const struct mori_link *link, uint32_t peer, uint64_t remote,
				  uint64_t local, uint64_t bytes)
{
	mori_ring_post(link, MORI_RING_PUT, peer, 0, remote, local, bytes);
}

/* Of 32 rows of @stride bytes, puts those that have a bit in @rows: a command for each run. */
MORI_APART void mori_channel_put_rows(const struct mori_link *link, uint32_t peer, uint64_t remote,
				      uint64_t local, uint64_t stride, uint32_t rows)
{
	uint32_t starts = rows & ~(rows << 1), lasts = rows & ~(rows >> 1);
	uint32_t runs = __builtin_popcount(starts);
	uint64_t ticket;

	if (!runs || !mori_ring_reserve(link, runs, &ticket))
		return;
	MORI_NO_UNROLL
	for (uint32_t i = 0; i < runs; i++, starts &= starts - 1, lasts &= lasts - 1) {
		uint32_t first = __builtin_ctzll(starts), last = __builtin_ctzll(lasts);

		mori_ring_fill(mori_ring_slot(link, ticket + i), remote + first * stride,
			       local + first * stride, (last + 1 - first) * stride);
	}
	mori_fence();
	MORI_NO_UNROLL
	for (uint32_t i = 0; i < runs; i++)
		mori_flag_store(&mori_ring_slot(link, ticket + i)->tag,
				mori_ring_tag(ticket + i, MORI_RING_PUT, peer, 0));
	mori_wake_host(&mori_port_of(link)->ring->doorbell);
}

/* Sets the word at @flag on a mapped or remote @peer, after this thread's stores and puts. */
MORI_INLINE void mori_channel_signal(const struct mori_link *link, uint32_t peer, uint64_t flag,
				     uint64_t value)
{
	if (link->peers[peer])
		mori_flag_publish((MORI_GLOBAL uint64_t *)(link->peers[peer] + flag), value);
	else
		mori_ring_post(link, MORI_RING_SIGNAL, peer, 0, flag, value, 0);
}

/* The same for a credit, a keepalive or a fault: it overtakes queued data, and orders none. */
MORI_INLINE void mori_channel_signal_urgent(const struct mori_link *link, uint32_t peer,
					    uint64_t flag, uint64_t value)
{
	if (link->peers[peer])
		mori_flag_store((MORI_GLOBAL uint64_t *)(link->peers[peer] + flag), value);
	else
		mori_ring_post(link, MORI_RING_SIGNAL | MORI_RING_URGENT, peer, 0, flag, value, 0);
}

/*
 * Until @peer gets another put or ordered signal, what is queued for it has no deadline, and no
 * quiet waits for it. It stays queued, so that a peer that was only slow can rejoin.
 */
MORI_INLINE void mori_channel_suspend(const struct mori_link *link, uint32_t peer)
{
	if (!link->peers[peer])
		mori_ring_post(link, MORI_RING_SUSPEND, peer, 0, 0, 0, 0);
}

/* Every wait calls this after each poll, with the count of polls from 1. */
MORI_INLINE void mori_channel_progress(const struct mori_link *link, uint32_t polls)
{
	mori_tasks_help(link, polls, false);
}

enum mori_peer_state {
	MORI_PEER_UP,
	MORI_PEER_ENDED,       /* its process has ended, or it closed the connection */
	MORI_PEER_UNREACHABLE, /* the connection has failed for another reason */
};

/*
 * Unless the peer is up, a load that follows sees the last flag that it will ever set. This reads
 * host memory, so call it once in MORI_POLLS_PER_CHECK polls.
 */
MORI_INLINE enum mori_peer_state mori_peer_state(const struct mori_link *link, uint32_t peer)
{
	bool remote = mori_ring_reaches(link, peer);

	if (!mori_rank_set_poll(remote ? &mori_port_of(link)->ring->lost : &link->report->ended,
				peer))
		return MORI_PEER_UP;
	mori_acquire();
	return !remote || mori_rank_set_poll(&link->report->ended, peer) ||
			       mori_rank_set_poll(&mori_port_of(link)->ring->closed, peer)
		       ? MORI_PEER_ENDED
		       : MORI_PEER_UNREACHABLE;
}

#endif
