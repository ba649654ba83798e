/*
 * The device calls of kernels/shmem.h, for a peer on another node. Each returns when it has taken
 * effect there, so that its source is free again, as it is after a call to a mapped peer.
 */
#ifndef MORI_KERNELS_SHMEM_NET_H
#define MORI_KERNELS_SHMEM_NET_H

#include "kernels/comm/net_wait.h"
#include "kernels/device/pack.h"
#include "kernels/device/scope.h"
#include "kernels/shmem/args.h"

struct mori_proxied_range {
	enum mori_ring_op op;
	uint64_t remote;
	MORI_GLOBAL char *local;
	uint64_t bytes;
	uint32_t peer;
	bool signalled; /* a signal follows, and the wait is for that signal */
};

MORI_INLINE uint64_t mori_heap_offset(const struct mori_link *link, MORI_GLOBAL const void *pointer)
{
	return (uint64_t)pointer - (uint64_t)link->heap;
}

MORI_INLINE bool mori_dev_in_heap(const struct mori_shmem_view *view,
				  MORI_GLOBAL const void *pointer, uint64_t bytes)
{
	uint64_t offset = mori_heap_offset(&view->link, pointer);

	return offset <= view->heap_size && bytes <= view->heap_size - offset;
}

/* Whether a range is valid, and @peer is reached through the proxy. */
MORI_INLINE bool mori_dev_is_proxied(const struct mori_shmem_view *view,
				     MORI_GLOBAL const void *pointer, uint64_t bytes, uint32_t peer)
{
	return peer < view->link.ranks && mori_ring_reaches(&view->link, peer) &&
	       mori_dev_in_heap(view, pointer, bytes);
}

MORI_INLINE bool mori_cell_trylock(const struct mori_link *link, uint32_t cell)
{
	bool taken = !mori_atomic_swap(&mori_port_of(link)->locks[cell], 1);

	mori_fence();
	return taken;
}

MORI_INLINE void mori_cell_unlock(const struct mori_link *link, uint32_t cell)
{
	mori_flag_publish(&mori_port_of(link)->locks[cell], 0);
}

/* No timeout here: the cell's owner has one, and fails the whole rank when it passes. */
MORI_INLINE bool mori_cell_backoff(const struct mori_link *link, uint32_t polls)
{
	uint64_t never = 0;

	return mori_backoff(link, polls, &never) != MORI_ALREADY_FAILED;
}

/* As mori_ring_post(). A rank that has failed starts nothing, so only one wait runs out of time. */
MORI_INLINE uint64_t mori_proxied_post(const struct mori_link *link, uint32_t op, uint32_t peer,
				       uint32_t cell, uint64_t remote, uint64_t local,
				       uint64_t bytes)
{
	if (mori_word_load(&mori_sync_of(link)->failed))
		return 0;
	return mori_ring_post(link, op | MORI_RING_TIMED, peer, cell, remote, local, bytes);
}

MORI_INLINE bool mori_proxied_move(const struct mori_link *link,
				   const struct mori_proxied_range *copy, uint64_t remote,
				   uint64_t local, uint64_t bytes, bool wait)
{
	uint64_t done = mori_proxied_post(link, copy->op, copy->peer, 0, remote, local, bytes);

	if (!wait)
		return done;
	if (done && copy->op == MORI_RING_PUT)
		done = mori_ring_post(link, MORI_RING_FLUSH | MORI_RING_TIMED, copy->peer, 0, 0, 0,
				      0);
	return mori_ring_finish(link, done, copy->peer);
}

/* The scope holds @cell, and bounces @bytes from offset @at through it. */
MORI_INLINE void mori_proxied_bounce(const struct mori_link *link,
				     const struct mori_proxied_range *copy, uint32_t cell,
				     uint64_t at, uint64_t bytes, enum mori_scope scope,
				     struct mori_thread self)
{
	uint64_t offset = mori_port_of(link)->cells + (uint64_t)cell * MORI_CELL_BYTES;
	uint32_t index = mori_scope_index(scope, self), count = mori_scope_size(scope, self);

	if (copy->op == MORI_RING_PUT)
		mori_copy(link->heap + offset, copy->local + at, bytes, index, count, false);
	mori_wave_release();
	mori_scope_sync(scope);
	if (index == 0)
		mori_proxied_move(link, copy, copy->remote + at, offset, bytes, true);
	mori_scope_sync(scope);
	if (copy->op == MORI_RING_GET)
		mori_copy(copy->local + at, link->heap + offset, bytes, index, count, false);
	mori_scope_sync(scope);
}

/*
 * Only the heap is registered, so other memory is bounced through a cell. On AMD a wave's lanes
 * leave a loop together, so a lone thread must use and unlock its cell inside the locking loop.
 */
MORI_INLINE void mori_proxied_copy_outside(const struct mori_link *link,
					   const struct mori_proxied_range *copy,
					   enum mori_scope scope, struct mori_thread self)
{
	uint32_t cell =
		mori_scope_index(MORI_GRID, self) / mori_scope_size(scope, self) % MORI_RING_CELLS;
	bool leads = mori_scope_index(scope, self) == 0;
	uint64_t at = 0;

	for (uint32_t polls = 1; at < copy->bytes; polls++) {
		uint64_t bytes = MORI_MIN(copy->bytes - at, MORI_CELL_BYTES);
		bool held = !leads || mori_cell_trylock(link, cell);

		while (scope != MORI_THREAD && !held && mori_cell_backoff(link, polls++))
			held = mori_cell_trylock(link, cell);
		mori_scope_sync(scope);
		if (held || scope != MORI_THREAD)
			mori_proxied_bounce(link, copy, cell, at, bytes, scope, self);
		else
			bytes = mori_cell_backoff(link, polls) ? 0 : copy->bytes - at;
		if (held && leads)
			mori_cell_unlock(link, cell);
		at += bytes;
	}
}

/* False if the rank has failed. */
MORI_APART bool mori_proxied_copy(const struct mori_shmem_view *view, enum mori_ring_op op,
				  MORI_GLOBAL const void *remote, MORI_GLOBAL const void *local,
				  uint64_t bytes, uint32_t peer, bool signalled,
				  enum mori_scope scope, struct mori_thread self)
{
	const struct mori_link *link = &view->link;
	struct mori_proxied_range copy = {
		op,	  mori_heap_offset(link, remote), (MORI_GLOBAL char *)local, bytes, peer,
		signalled
	};

	if (scope == MORI_GRID) {
		uint64_t share = (copy.bytes / self.blocks / 256 + 1) * 256;
		uint64_t begin = MORI_MIN(share * self.block, copy.bytes);

		copy.remote += begin;
		copy.local += begin;
		copy.bytes = MORI_MIN(share, copy.bytes - begin);
		scope = MORI_BLOCK;
	}
	if (!mori_dev_in_heap(view, copy.local, copy.bytes)) {
		mori_proxied_copy_outside(link, &copy, scope, self);
	} else if (copy.bytes) {
		mori_wave_release();
		mori_scope_sync(scope);
		if (mori_scope_index(scope, self) == 0)
			mori_proxied_move(link, &copy, copy.remote, copy.local - link->heap,
					  copy.bytes, !copy.signalled);
		mori_scope_sync(scope);
	}
	return !mori_word_load(&mori_sync_of(link)->failed);
}

/* The peer's own GPU applies the atomic, so it is atomic with those of mapped ranks. */
MORI_APART uint64_t mori_proxied_atomic(const struct mori_link *link, MORI_GLOBAL uint64_t *word,
					enum mori_op op, uint64_t value, uint64_t expected,
					uint32_t peer)
{
	uint32_t cell = (uint64_t)word / sizeof(uint64_t) + peer;
	uint64_t old = 0;
	bool pending = true;

	for (uint32_t polls = 1; pending; polls++) {
		cell = (cell + 1) % MORI_RING_CELLS;
		if (mori_cell_trylock(link, cell)) {
			uint64_t done =
				mori_proxied_post(link, MORI_RING_ATOMIC + (uint32_t)op, peer, cell,
						  mori_heap_offset(link, word), value, expected);

			if (mori_ring_finish(link, done, peer))
				old = mori_flag_load(&mori_port_of(link)->ring->replies[cell]);
			mori_cell_unlock(link, cell);
			pending = false;
		}
		/* Both ways lead here, which keeps the work above inside the loop. */
		pending &= mori_cell_backoff(link, polls);
	}
	return old;
}

MORI_INLINE void mori_proxied_signal(const struct mori_link *link, MORI_GLOBAL uint64_t *word,
				     enum mori_op op, uint64_t value, uint32_t peer)
{
	if (op == MORI_OP_SET)
		mori_ring_finish(link,
				 mori_proxied_post(link, MORI_RING_SIGNAL, peer, 0,
						   mori_heap_offset(link, word), value, 0),
				 peer);
	else
		mori_proxied_atomic(link, word, op, value, 0, peer);
}

/* The lowest peer with a timed command that was dropped, or the number of ranks. */
MORI_INLINE uint32_t mori_proxied_first_dropped(const struct mori_link *link)
{
	MORI_NO_UNROLL
	for (uint32_t i = 0; i * 64 < link->ranks; i++) {
		uint64_t dropped = mori_flag_load(&mori_port_of(link)->ring->dropped.words[i]);

		if (dropped)
			return i * 64 + MORI_LOWEST_BIT(dropped);
	}
	return link->ranks;
}

/* Waits for every command so far, including dispatch's and combine's, except to masked ranks. */
MORI_INLINE void mori_proxied_quiet(const struct mori_link *link)
{
	MORI_GLOBAL struct mori_ring_port *port = mori_port_of(link);
	struct mori_awaited awaited = { &port->ring->done, mori_atomic_add(&port->tickets, 0),
					link->rank, MORI_PHASE_PROXY, false };
	uint64_t seen, missed;
	enum mori_arrival arrival = mori_poll_flag(link, &awaited, &seen, &missed);
	uint32_t dropped = mori_proxied_first_dropped(link);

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

#endif
