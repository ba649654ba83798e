/*
 * The module's view, and the two long steps that every call across nodes takes. Each of those is
 * compiled once, and finds the view itself, since a pointer to it would need local memory.
 */
#ifndef MORI_KERNELS_BITCODE_VIEW_H
#define MORI_KERNELS_BITCODE_VIEW_H

#include "kernels/bitcode/intrinsics.h"
#include "kernels/comm/mlx5.h"

#define mori_ibgda_post(link, rank, index, wr, rows)                                               \
	shared_post(rank, index, (wr).op, (wr).fenced, (wr).lkey, (wr).bytes, (wr).local,          \
		    (wr).remote, (wr).value, (wr).expected, rows)
#define mori_channel_finish(link, done, peer) shared_finish(done, peer)

static uint64_t shared_post(uint32_t rank, uint32_t index, enum mori_wr_op op, uint32_t fenced,
			    uint32_t lkey, uint32_t bytes, uint64_t local, uint64_t remote,
			    uint64_t value, uint64_t expected, uint32_t rows);
static uint32_t shared_finish(uint64_t done, uint32_t peer);

#include "kernels/shmem.h"

#define AT(address) ((MORI_GLOBAL void *)(address))

/* mori_shmem_bind_module() sets it. */
__attribute__((visibility("protected"))) MORI_GLOBAL uint64_t mori_module_view;

MORI_INLINE struct mori_shmem_view bound_view(void)
{
	/* With no view there is nowhere to report, and going on would give wrong answers. */
	if (!mori_module_view)
		__builtin_trap();
	return mori_dev_view(AT(mori_module_view));
}

static __attribute__((noinline)) uint64_t shared_post(uint32_t rank, uint32_t index,
						      enum mori_wr_op op, uint32_t fenced,
						      uint32_t lkey, uint32_t bytes, uint64_t local,
						      uint64_t remote, uint64_t value,
						      uint64_t expected, uint32_t rows)
{
	struct mori_shmem_view view = bound_view();
	struct mori_wr wr = { op, fenced, lkey, 0, bytes, local, remote, value, expected };

	return mori_ibgda_post_here(&view.link, rank, index, wr, rows);
}

static __attribute__((noinline)) uint32_t shared_finish(uint64_t done, uint32_t peer)
{
	struct mori_shmem_view view = bound_view();

	return mori_channel_finish_here(&view.link, done, peer);
}

#endif
