/* Comparing the ranks' dispatch signatures, once all have arrived. */
#ifndef MORI_KERNELS_EP_SIGNATURE_H
#define MORI_KERNELS_EP_SIGNATURE_H

#include "kernels/ep/dispatch.h"

/*
 * @signatures is in shared memory, filled before a barrier. Every rank detects a mismatch itself. A
 * rank with no tokens compares the others with the first rank that has some.
 */
MORI_INLINE void ep_compare_signatures(struct mori_block_ctx *ctx, const struct mori_link *link,
				       const uint32_t *signatures, struct mori_thread self)
{
	uint32_t own = signatures[link->rank], sizes = (1u << DISPATCH_DTYPE_SHIFT) - 1;

	MORI_NO_UNROLL
	for (uint32_t source = 0; !(own >> DISPATCH_PARTS_SHIFT) && source < link->ranks; source++)
		if (dispatch_signatures_agree(own, signatures[source]))
			own = signatures[source];
	for (uint32_t source = self.index; source < link->ranks; source += self.threads) {
		if (dispatch_signatures_agree(own, signatures[source]))
			continue;
		mori_fail(link,
			  (struct mori_fault){ MORI_FAULT_MISMATCH, MORI_PHASE_DISPATCH_COUNTS,
					       (int32_t)link->rank, (int32_t)source, own & sizes,
					       signatures[source] & sizes },
			  false);
		mori_block_fail(ctx);
	}
}

#endif
