/*
 * The device calls of kernels/shmem.h, for a peer on another node. Each returns when it has
 * arrived there, so that its source is free again, as it is after a call to a mapped peer.
 */
#ifndef MORI_KERNELS_SHMEM_NET_H
#define MORI_KERNELS_SHMEM_NET_H

#include "kernels/comm/blocking.h"
#include "kernels/device/pack.h"
#include "kernels/device/scope.h"
#include "kernels/shmem/args.h"

struct mori_remote_range {
	bool get;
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

/* Whether a range is valid, and @peer is reached through the network. */
MORI_INLINE bool mori_dev_is_remote(const struct mori_shmem_view *view,
				    MORI_GLOBAL const void *pointer, uint64_t bytes, uint32_t peer)
{
	return peer < view->link.ranks && mori_is_connected(&view->link, peer) &&
	       mori_dev_in_heap(view, pointer, bytes);
}

MORI_INLINE void mori_fail_address(const struct mori_link *link, MORI_GLOBAL const void *pointer,
				   uint64_t bytes, uint32_t peer)
{
	mori_fail(link,
		  (struct mori_fault){ MORI_FAULT_ADDRESS, MORI_PHASE_ACCESS, (int32_t)link->rank,
				       (int32_t)peer, bytes, (uint64_t)pointer },
		  true);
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

/* The scope holds @cell, and bounces @bytes from offset @at through it. */
MORI_INLINE void mori_remote_bounce(const struct mori_link *link,
				    const struct mori_remote_range *copy, uint32_t cell,
				    uint64_t at, uint64_t bytes, enum mori_scope scope,
				    struct mori_thread self)
{
	uint64_t offset = mori_port_of(link)->cells + (uint64_t)cell * MORI_CELL_BYTES;
	uint32_t index = mori_scope_index(scope, self), count = mori_scope_size(scope, self);

	if (!copy->get)
		mori_copy(link->heap + offset, copy->local + at, bytes, index, count, false);
	mori_wave_release();
	mori_scope_sync(scope);
	if (index == 0)
		mori_channel_copy(link, copy->get, copy->peer, copy->remote + at, offset, bytes,
				  true);
	mori_scope_sync(scope);
	if (copy->get)
		mori_copy(copy->local + at, link->heap + offset, bytes, index, count, false);
	mori_scope_sync(scope);
}

/*
 * Only the heap is registered, so other memory is bounced through a cell. On AMD a wave's lanes
 * leave a loop together, so a lone thread must use and unlock its cell inside the locking loop.
 */
MORI_INLINE void mori_remote_copy_outside(const struct mori_link *link,
					  const struct mori_remote_range *copy,
					  enum mori_scope scope, struct mori_thread self)
{
	uint32_t cell =
		mori_scope_index(MORI_GRID, self) / mori_scope_size(scope, self) % MORI_CELLS;
	bool leads = mori_scope_index(scope, self) == 0;
	uint64_t at = 0;

	for (uint32_t polls = 1; at < copy->bytes; polls++) {
		uint64_t bytes = MORI_MIN(copy->bytes - at, MORI_CELL_BYTES);
		bool held = !leads || mori_cell_trylock(link, cell);

		while (scope != MORI_THREAD && !held && mori_cell_backoff(link, polls++))
			held = mori_cell_trylock(link, cell);
		mori_scope_sync(scope);
		if (held || scope != MORI_THREAD)
			mori_remote_bounce(link, copy, cell, at, bytes, scope, self);
		else
			bytes = mori_cell_backoff(link, polls) ? 0 : copy->bytes - at;
		if (held && leads)
			mori_cell_unlock(link, cell);
		at += bytes;
	}
}

/* False if the rank has failed. */
MORI_APART bool mori_remote_copy(const struct mori_shmem_view *view, bool get,
				 MORI_GLOBAL const void *remote, MORI_GLOBAL const void *local,
				 uint64_t bytes, uint32_t peer, bool signalled,
				 enum mori_scope scope, struct mori_thread self)
{
	const struct mori_link *link = &view->link;
	struct mori_remote_range copy = {
		get,	  mori_heap_offset(link, remote), (MORI_GLOBAL char *)local, bytes, peer,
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
		mori_remote_copy_outside(link, &copy, scope, self);
	} else if (copy.bytes) {
		mori_wave_release();
		mori_scope_sync(scope);
		if (mori_scope_index(scope, self) == 0)
			mori_channel_copy(link, get, peer, copy.remote, copy.local - link->heap,
					  copy.bytes, !copy.signalled);
		mori_scope_sync(scope);
	}
	return !mori_has_failed(link);
}

/*
 * Whether an atomic on a valid word goes through the network. For a proxy, the peer's own GPU
 * applies it. A NIC's atomics exclude only each other, so with IBGDA the node's own take the NIC
 * too.
 */
MORI_INLINE bool mori_dev_atomic_is_remote(const struct mori_shmem_view *view,
					   MORI_GLOBAL const void *word, uint64_t bytes,
					   uint32_t peer)
{
	return mori_uses_ibgda(&view->link)
		       ? peer < view->link.ranks && mori_dev_in_heap(view, word, bytes)
		       : mori_dev_is_remote(view, word, bytes, peer);
}

MORI_APART uint64_t mori_remote_atomic(const struct mori_link *link, MORI_GLOBAL uint64_t *word,
				       enum mori_op op, uint64_t value, uint64_t expected,
				       uint32_t peer)
{
	uint32_t cell = (uint64_t)word / sizeof(uint64_t) + peer;
	uint64_t old = 0;
	bool pending = true;

	if (mori_uses_ibgda(link) && !mori_ibgda_peer_of(link, peer)->data_qps) {
		mori_fail_address(link, word, sizeof(*word), peer);
		return 0;
	}
	for (uint32_t polls = 1; mori_any_lane(pending); polls++) {
		if (!pending)
			continue;
		cell = (cell + 1) % MORI_CELLS;
		if (mori_cell_trylock(link, cell)) {
			old = mori_channel_atomic(link, peer, cell, mori_heap_offset(link, word),
						  op, value, expected);
			mori_cell_unlock(link, cell);
			pending = false;
		}
		pending = pending && mori_cell_backoff(link, polls);
	}
	return old;
}

#endif
