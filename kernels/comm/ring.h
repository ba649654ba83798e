/* Posting commands to the proxy, from any thread. Commands to a peer start in ticket order. */
#ifndef MORI_KERNELS_COMM_RING_H
#define MORI_KERNELS_COMM_RING_H

#include "kernels/comm/tasks.h"

/*
 * Takes @count tickets, and waits until their slots are free. The proxy cannot skip an unfilled
 * slot, so this wait, unlike others, continues after the rank has failed.
 */
MORI_INLINE bool mori_ring_reserve(const struct mori_link *link, uint32_t count, uint64_t *first)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(link);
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

/* See mori_channel_put_rows(). */
MORI_INLINE void mori_ring_put_rows(const struct mori_link *link, uint32_t peer, uint64_t remote,
				    uint64_t local, uint64_t stride, uint32_t rows)
{
	uint32_t starts = rows & ~(rows << 1), lasts = rows & ~(rows >> 1);
	uint32_t runs = __builtin_popcount(starts);
	uint64_t ticket;

	if (!mori_ring_reserve(link, runs, &ticket))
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
