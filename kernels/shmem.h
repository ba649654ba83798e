/*
 * Symmetric memory from inside a kernel. docs/shmem.md has the rules of ordering.
 *
 * A remote address is given as this rank's own pointer into the heap, and a peer. A bad peer or
 * range moves nothing and sets the sticky status. Every thread of a scope makes the same call.
 */
#ifndef MORI_KERNELS_SHMEM_H
#define MORI_KERNELS_SHMEM_H

#include "kernels/comm/team.h"
#include "kernels/shmem/net.h"

/** mori_dev_view() - this thread's copy of what mori_shmem_device_view() points to */
MORI_INLINE struct mori_shmem_view mori_dev_view(MORI_GLOBAL const struct mori_shmem_view *view)
{
	return *view;
}

/** mori_dev_peer_pointer() - where @peer's copy of a range is mapped, or NULL */
MORI_INLINE MORI_GLOBAL char *mori_dev_peer_pointer(const struct mori_shmem_view *view,
						    MORI_GLOBAL const void *pointer, uint64_t bytes,
						    uint32_t peer)
{
	uint64_t offset = (uint64_t)pointer - (uint64_t)view->link.heap;

	if (peer >= view->link.ranks || offset > view->heap_size ||
	    bytes > view->heap_size - offset || !view->link.peers[peer])
		return 0;
	return view->link.peers[peer] + offset;
}

MORI_INLINE MORI_GLOBAL char *mori_dev_reach(const struct mori_shmem_view *view,
					     MORI_GLOBAL const void *pointer, uint64_t bytes,
					     uint32_t peer)
{
	MORI_GLOBAL char *remote = mori_dev_peer_pointer(view, pointer, bytes, peer);

	if (!remote)
		mori_fail_address(&view->link, pointer, bytes, peer);
	return remote;
}

MORI_INLINE bool mori_copy_to_peer(const struct mori_shmem_view *view, MORI_GLOBAL void *to,
				   MORI_GLOBAL const void *from, uint64_t bytes, uint32_t peer,
				   bool signalled, enum mori_scope scope, struct mori_thread self)
{
	MORI_GLOBAL char *remote;

	if (mori_dev_is_remote(view, to, bytes, peer))
		return mori_remote_copy(view, false, to, from, bytes, peer, signalled, scope, self);
	remote = mori_dev_reach(view, to, bytes, peer);
	if (remote)
		mori_copy(remote, (MORI_GLOBAL const char *)from, bytes,
			  mori_scope_index(scope, self), mori_scope_size(scope, self), false);
	return remote;
}

/** mori_dev_put() - start copying to @peer; false if the address is bad */
MORI_INLINE bool mori_dev_put(const struct mori_shmem_view *view, MORI_GLOBAL void *to,
			      MORI_GLOBAL const void *from, uint64_t bytes, uint32_t peer,
			      enum mori_scope scope, struct mori_thread self)
{
	return mori_copy_to_peer(view, to, from, bytes, peer, false, scope, self);
}

/** mori_dev_get() - copy from @peer; the whole scope, unless it is the grid, may then read @to */
MORI_INLINE bool mori_dev_get(const struct mori_shmem_view *view, MORI_GLOBAL void *to,
			      MORI_GLOBAL const void *from, uint64_t bytes, uint32_t peer,
			      enum mori_scope scope, struct mori_thread self)
{
	MORI_GLOBAL char *remote;

	if (mori_dev_is_remote(view, from, bytes, peer))
		return mori_remote_copy(view, true, from, to, bytes, peer, false, scope, self);
	remote = mori_dev_reach(view, from, bytes, peer);
	if (remote)
		mori_copy((MORI_GLOBAL char *)to, remote, bytes, mori_scope_index(scope, self),
			  mori_scope_size(scope, self), false);
	mori_scope_sync(scope);
	return remote;
}

/** mori_dev_fence() - order this thread's puts and atomics to each peer */
MORI_INLINE void mori_dev_fence(const struct mori_shmem_view *view __attribute__((unused)))
{
	mori_fence();
}

/** mori_dev_quiet() - wait until this thread's earlier puts and atomics are visible to all */
MORI_INLINE void mori_dev_quiet(const struct mori_shmem_view *view)
{
	mori_fence();
	if (view->link.port)
		mori_channel_quiet(&view->link);
}

MORI_INLINE uint64_t mori_mapped_atomic(const struct mori_shmem_view *view,
					MORI_GLOBAL uint64_t *word, enum mori_op op, uint64_t value,
					uint64_t expected, uint32_t peer)
{
	MORI_GLOBAL uint64_t *mapped =
		(MORI_GLOBAL uint64_t *)mori_dev_reach(view, word, sizeof(*word), peer);

	return mapped ? mori_atomic_as(mapped, op, value, expected) : 0;
}

/** mori_dev_atomic() - change a word on @peer, and give its old value; it orders nothing else */
MORI_INLINE uint64_t mori_dev_atomic(const struct mori_shmem_view *view, MORI_GLOBAL uint64_t *word,
				     enum mori_op op, uint64_t value, uint64_t expected,
				     uint32_t peer)
{
	return mori_dev_atomic_is_remote(view, word, sizeof(*word), peer)
		       ? mori_remote_atomic(&view->link, word, op, value, expected, peer)
		       : mori_mapped_atomic(view, word, op, value, expected, peer);
}

/** mori_dev_put_signal() - put, then set or add to @signal; a peer that sees it sees the data */
MORI_INLINE void mori_dev_put_signal(const struct mori_shmem_view *view, MORI_GLOBAL void *to,
				     MORI_GLOBAL const void *from, uint64_t bytes,
				     MORI_GLOBAL uint64_t *signal, enum mori_op op, uint64_t value,
				     uint32_t peer, enum mori_scope scope, struct mori_thread self)
{
	bool remote = mori_dev_is_remote(view, to, bytes, peer) &&
		      mori_dev_in_heap(view, signal, sizeof(*signal));
	bool sent = mori_copy_to_peer(view, to, from, bytes, peer, remote, scope, self);

	mori_wave_release();
	mori_scope_sync(scope);
	/* After a failed wait, what was sent may be stale, and must not poll good. */
	if (sent && mori_scope_index(scope, self) == 0 &&
	    !mori_word_load(&mori_sync_of(&view->link)->failed)) {
		mori_dev_fence(view);
		if (remote && op == MORI_OP_SET)
			mori_channel_store(&view->link, peer, mori_heap_offset(&view->link, signal),
					   value, sizeof(value));
		else if (op == MORI_OP_SET)
			mori_mapped_atomic(view, signal, op, value, 0, peer);
		else
			mori_dev_atomic(view, signal, op, value, 0, peer);
	}
	if (remote && mori_scope_index(scope, self) == 0 &&
	    mori_word_load(&mori_sync_of(&view->link)->failed))
		mori_channel_flush(&view->link, peer);
	/* The source is free only when the signal has arrived. */
	if (remote)
		mori_scope_sync(scope);
}

MORI_INLINE bool mori_compares(uint64_t seen, enum mori_compare compare, uint64_t value)
{
	if (seen == value)
		return compare == MORI_EQ || compare == MORI_GE || compare == MORI_LE;
	if (compare == MORI_NE)
		return true;
	return seen > value ? compare == MORI_GT || compare == MORI_GE
			    : compare == MORI_LT || compare == MORI_LE;
}

/**
 * mori_dev_wait() - one thread waits until a word of this rank's heap compares with @value
 *
 * On AMD the lanes of a wave move together, so the writer must not be in the waiter's wave.
 * Return: false, with the sticky status set, if the deadline passed or this rank has failed.
 */
MORI_INLINE bool mori_dev_wait(const struct mori_shmem_view *view, MORI_GLOBAL uint64_t *word,
			       enum mori_compare compare, uint64_t value)
{
	enum mori_wait_state state = MORI_KEEP_WAITING;
	uint64_t start = 0, seen = 0;

	for (uint32_t polls = 1; state == MORI_KEEP_WAITING; polls++) {
		seen = mori_flag_load(word);
		if (mori_compares(seen, compare, value)) {
			mori_acquire();
			return true;
		}
		mori_channel_progress(&view->link, polls);
		state = mori_backoff(&view->link, polls, &start);
	}
	/* The awaited writer is unknown, so the peers are not notified. */
	mori_fail(&view->link,
		  (struct mori_fault){ MORI_FAULT_TIMEOUT, MORI_PHASE_WAIT, view->link.rank, -1,
				       value, seen },
		  false);
	return false;
}

/* What mori_dev_barrier() needs of the block's shared memory. */
struct mori_crew {
	struct mori_block_ctx ctx;
};

/** mori_dev_barrier() - a barrier for one block of each rank, after its puts are visible */
MORI_INLINE bool mori_dev_barrier(const struct mori_shmem_view *view, struct mori_crew *shared,
				  struct mori_thread self)
{
	struct mori_block_ctx *ctx = &shared->ctx;
	const struct mori_link *link = &view->link;
	MORI_GLOBAL struct mori_shmem_control *control =
		(MORI_GLOBAL struct mori_shmem_control *)link->heap;
	uint64_t flags = MORI_SHMEM_FLAGS(view, BARRIER), flag;
	bool ok = true;

	mori_block_start(ctx, link, &control->barriers, self);
	mori_wave_release();
	if (!mori_block_ok(ctx))
		return false;
	if (mori_uses_ibgda(link)) {
		mori_ibgda_quiet(link, self.index, self.threads, false);
		if (mori_has_failed(link))
			mori_block_fail(ctx);
		if (!mori_block_ok(ctx))
			return false;
	}
	flag = mori_flag(ctx->epoch, 0);
	if (self.index == 0)
		control->barriers = ctx->epoch;
	/* A rank's flag on its rail means that its whole node has arrived. */
	MORI_NO_UNROLL
	for (uint32_t team = MORI_OWN_NODE; team < mori_teams(link) && ok; team++) {
		mori_team_signal(link, (enum mori_team)team, flags, flag, self);
		ok = mori_team_wait(ctx, link, (enum mori_team)team, flags, flag,
				    MORI_PHASE_BARRIER, self);
	}
	if (!ok && link->port && self.index == 0)
		mori_net_spread_fault(link);
	return ok;
}

#endif
