/* How often a list of ids names each of a rank's experts. One block does it. */
#ifndef MORI_KERNELS_EP_COUNT_H
#define MORI_KERNELS_EP_COUNT_H

#include "kernels/ep/call.h"

struct count_shared {
	uint32_t counts[MORI_EP_MAX_LOCAL_EXPERTS];
};

/* @counts is in shared memory. */
MORI_INLINE void ep_count_slots(const struct mori_ep_count_launch *launch, int64_t rows,
				struct mori_thread self, uint32_t *counts)
{
	for (uint32_t expert = self.index; expert < launch->experts; expert += self.threads)
		counts[expert] = 0;
	mori_block_sync();
	for (int64_t i = self.index; i < rows * launch->top_k; i += self.threads) {
		uint32_t expert = (uint32_t)launch->ids[i] - launch->first_expert;

		if (expert < launch->experts)
			mori_shared_add(&counts[expert], 1);
	}
	mori_block_sync();
	for (uint32_t expert = self.index; expert < launch->experts; expert += self.threads)
		launch->counts[expert] = counts[expert];
}

MORI_INLINE void ep_count(const struct mori_ep_count_launch *launch, struct mori_thread self,
			  struct count_shared *shared)
{
	ep_count_slots(launch, *launch->rows, self, shared->counts);
}

#endif
