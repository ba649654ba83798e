/*
 * How kernels reach a peer on another node. Any thread may call. Addresses are heap offsets.
 *
 * Puts to a peer land in any order. A signal lands after the puts that its thread made before it,
 * and after those of threads that a barrier separates from it. Calls return before they take
 * effect, so a put's source is free only once the peer has answered, or after a flush.
 *
 * A channel is a ring to the proxy, or the NIC's own queues. blocking.h has the calls that wait.
 */
#ifndef MORI_KERNELS_COMM_CHANNEL_H
#define MORI_KERNELS_COMM_CHANNEL_H

#include "kernels/comm/ibgda.h"
#include "kernels/comm/ring.h"

MORI_INLINE uint32_t mori_nodes(const struct mori_link *link)
{
	return link->ranks / link->node_ranks;
}

MORI_INLINE uint32_t mori_own_node(const struct mori_link *link)
{
	return link->rank / link->node_ranks;
}

/* Rank number @local of this rank's node. */
MORI_INLINE uint32_t mori_node_peer(const struct mori_link *link, uint32_t local)
{
	return mori_own_node(link) * link->node_ranks + local;
}

/* The rank of @node that is on this rank's rail. */
MORI_INLINE uint32_t mori_rail_peer(const struct mori_link *link, uint32_t node)
{
	return node * link->node_ranks + link->rank % link->node_ranks;
}

/* Whether @peer, which is a rank, is on another node and can be reached. */
MORI_INLINE bool mori_is_connected(const struct mori_link *link, uint32_t peer)
{
	return link->port && mori_port_of(link)->connected.words[peer / 64] & mori_rank_bit(peer);
}

/* For a remote @peer only. */
MORI_INLINE void mori_channel_put(const struct mori_link *link, uint32_t peer, uint64_t remote,
				  uint64_t local, uint64_t bytes)
{
	if (mori_uses_ibgda(link))
		mori_ibgda_move(link, MORI_WR_WRITE, peer, remote, local, bytes);
	else
		mori_ring_post(link, MORI_RING_PUT, peer, 0, remote, local, bytes);
}

/* Of 32 rows of @stride bytes, puts those that have a bit in @rows: a request for each run. */
MORI_APART void mori_channel_put_rows(const struct mori_link *link, uint32_t peer, uint64_t remote,
				      uint64_t local, uint64_t stride, uint32_t rows)
{
	if (!rows || !stride)
		return;
	if (mori_uses_ibgda(link))
		mori_ibgda_move_rows(link, MORI_WR_WRITE, peer, remote, local, stride, rows);
	else
		mori_ring_put_rows(link, peer, remote, local, stride, rows);
}

/* Sets the word at @flag on a mapped or remote @peer, after this thread's stores and puts. */
MORI_INLINE void mori_channel_signal(const struct mori_link *link, uint32_t peer, uint64_t flag,
				     uint64_t value)
{
	if (link->peers[peer])
		mori_flag_publish((MORI_GLOBAL uint64_t *)(link->peers[peer] + flag), value);
	else if (mori_uses_ibgda(link))
		mori_ibgda_store(link, peer, MORI_IBGDA_DATA_QP, flag, value, sizeof(value));
	else
		mori_ring_post(link, MORI_RING_SIGNAL, peer, 0, flag, value, 0);
}

/* The same for a credit, a keepalive or a fault: it overtakes queued data, and orders none. */
MORI_INLINE void mori_channel_signal_urgent(const struct mori_link *link, uint32_t peer,
					    uint64_t flag, uint64_t value)
{
	if (link->peers[peer])
		mori_flag_store((MORI_GLOBAL uint64_t *)(link->peers[peer] + flag), value);
	else if (mori_uses_ibgda(link))
		mori_ibgda_store(link, peer, MORI_IBGDA_CONTROL_QP, flag, value, sizeof(value));
	else
		mori_ring_post(link, MORI_RING_SIGNAL | MORI_RING_URGENT, peer, 0, flag, value, 0);
}

/*
 * Until @peer gets another ordered signal, what is queued for it has no deadline, and no quiet
 * waits for it. It stays queued, so that a peer that was only slow can rejoin.
 */
MORI_INLINE void mori_channel_suspend(const struct mori_link *link, uint32_t peer)
{
	if (link->peers[peer])
		return;
	if (mori_uses_ibgda(link))
		mori_flag_store(&mori_ibgda_peer_of(link, peer)->is_suspended, 1);
	else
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
	bool remote = mori_is_connected(link, peer);

	if (!mori_rank_set_poll(remote ? &mori_port_of(link)->status->lost : &link->report->ended,
				peer))
		return MORI_PEER_UP;
	mori_acquire();
	return !remote || mori_rank_set_poll(&link->report->ended, peer) ||
			       mori_rank_set_poll(&mori_port_of(link)->status->closed, peer)
		       ? MORI_PEER_ENDED
		       : MORI_PEER_UNREACHABLE;
}

#endif
