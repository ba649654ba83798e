/* Who shares the work of a call. */
#ifndef MORI_KERNELS_DEVICE_SCOPE_H
#define MORI_KERNELS_DEVICE_SCOPE_H

#include "kernels/device.h"

/* A grid has no barrier, so it can only put and get. */
enum mori_scope {
	MORI_THREAD,
	MORI_WAVE,
	MORI_BLOCK,
	MORI_GRID
};

MORI_INLINE uint32_t mori_scope_size(enum mori_scope scope, struct mori_thread self)
{
	if (scope == MORI_GRID)
		return self.blocks * self.threads;
	/* NOLINTNEXTLINE(bugprone-branch-clone): a wave is one thread on the CPU */
	return scope == MORI_BLOCK ? self.threads : scope == MORI_WAVE ? MORI_LANES : 1;
}

MORI_INLINE uint32_t mori_scope_index(enum mori_scope scope, struct mori_thread self)
{
	if (scope == MORI_GRID)
		return self.block * self.threads + self.index;
	return scope == MORI_BLOCK ? self.index : scope == MORI_WAVE ? mori_lane(self) : 0;
}

MORI_INLINE void mori_scope_sync(enum mori_scope scope)
{
	if (scope == MORI_BLOCK)
		mori_block_sync();
	else if (scope == MORI_WAVE)
		mori_wave_sync();
}

#endif
