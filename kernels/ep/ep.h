/* What the expert-parallel kernels share. */
#ifndef MORI_KERNELS_EP_EP_H
#define MORI_KERNELS_EP_EP_H

#include "kernels/comm/wait.h"
#include "kernels/device/pack.h"
#include "kernels/ep/args.h"

/* The heap offset of a field of the operation's struct mori_ep_control. */
#define MORI_EP_AT(link, field) ((link)->sync + offsetof(struct mori_ep_control, field))

MORI_INLINE MORI_GLOBAL struct mori_ep_control *ep_control(const struct mori_link *link)
{
	return (MORI_GLOBAL struct mori_ep_control *)(link->heap + link->sync);
}

MORI_INLINE uint32_t ep_place(uint32_t rank, uint32_t row)
{
	return rank << MORI_EP_ROW_BITS | row;
}

/* The address of @place in the array of @row_bytes rows at heap offset @array. */
MORI_INLINE MORI_GLOBAL char *ep_row_at(const struct mori_block_ctx *ctx, uint32_t place,
					uint64_t array, uint32_t row_bytes)
{
	return ctx->peers[place >> MORI_EP_ROW_BITS] + array +
	       (uint64_t)(place & MORI_EP_ROW_MASK) * row_bytes;
}

/* One launch may serve several ranks, @blocks each. Gives which, and renumbers @self within it. */
MORI_INLINE uint32_t ep_split_launch(struct mori_thread *self, uint32_t blocks)
{
	uint32_t member = self->block / blocks;

	self->block %= blocks;
	self->blocks = blocks;
	return member;
}

/* An id's number among this rank's experts; local_experts or more if it is not one of them. */
MORI_INLINE uint32_t ep_local_expert(const struct mori_ep_shape *shape, uint32_t rank, int32_t id)
{
	return (uint32_t)id - rank * shape->local_experts;
}

#endif
