/* Posting commands to the proxy, from any thread. Commands to a peer start in ticket order. */
#ifndef MORI_KERNELS_COMM_RING_H
#define MORI_KERNELS_COMM_RING_H

#include "kernels/comm/tasks.h"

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

/* Whether @peer, which is a rank, is reached through the proxy. */
MORI_INLINE bool mori_ring_reaches(const struct mori_link *link, uint32_t peer)
{
	return link->port && mori_port_of(link)->connected.words[peer / 64] & mori_rank_bit(peer);
}

/*
 * Takes @count tickets, and waits until their slots are free. The proxy cannot skip an unfilled
 * slot, so this wait, unlike others, continues after the rank has failed.
 */
MORI_INLINE bool mori_ring_reserve(const struct mori_link *link, uint32_t count, uint64_t *first)
{
	MORI_GLOBAL struct mori_ring_port *port = mori_port_of(link);
	uint64_t end, start;

	*first = mori_atomic_add(&port->tickets, count);
	end = *first + count;
	if (end <= mori_flag_load(&port->known_taken) + MORI_RING_SLOTS)
		return true;
	start = mori_clock();
	for (uint32_t polls = 1; mori_clock() - start <= port->full_timeout; polls++) {
		uint64_t taken = mori_flag_load(&port->ring->taken);

		if (end <= taken + MORI_RING_SLOTS) {
			mori_flag_store(&port->known_taken, taken);
			return true;
		}
		mori_tasks_help(link, polls, true);
		mori_pause(polls);
	}
	mori_fail(link,
		  (struct mori_fault){ MORI_FAULT_TIMEOUT, MORI_PHASE_PROXY, (int32_t)link->rank,
				       (int32_t)link->rank, 0, 0 },
		  true);
	return false;
}

MORI_INLINE MORI_GLOBAL struct mori_ring_command *mori_ring_slot(const struct mori_link *link,
								 uint64_t ticket)
{
	return &mori_port_of(link)->ring->commands[ticket % MORI_RING_SLOTS];
}

MORI_INLINE void mori_ring_fill(MORI_GLOBAL struct mori_ring_command *slot, uint64_t remote,
				uint64_t local, uint64_t bytes)
{
	slot->remote = remote;
	slot->local = local;
	slot->bytes = bytes;
}

/* Posts one command. Returns the ring's done value after it, or 0 if the rank has failed. */
MORI_APART uint64_t mori_ring_post(const struct mori_link *link, uint32_t op, uint32_t peer,
				   uint32_t cell, uint64_t remote, uint64_t local, uint64_t bytes)
{
	MORI_GLOBAL struct mori_ring_command *slot;
	uint64_t ticket;

	if (!mori_ring_reserve(link, 1, &ticket))
		return 0;
	slot = mori_ring_slot(link, ticket);
	mori_ring_fill(slot, remote, local, bytes);
	mori_flag_publish(&slot->tag, mori_ring_tag(ticket, op, peer, cell));
	mori_wake_host(&mori_port_of(link)->ring->doorbell);
	return ticket + 1;
}

#endif
