/* Comparing what the ranks dispatch, once each one's dispatch_form() has come. */
#ifndef MORI_KERNELS_EP_SIGNATURE_H
#define MORI_KERNELS_EP_SIGNATURE_H

#include "kernels/ep/dispatch.h"

/*
 * @forms is in shared memory, and a barrier has followed its filling. Every rank finds a difference
 * for itself: one with no tokens holds the others to the first that has some.
 */
MORI_INLINE void ep_compare_forms(struct mori_crew *crew, const struct mori_link *link,
				  const uint32_t *forms, struct mori_thread self)
{
	uint32_t own = forms[link->rank], sizes = (1u << DISPATCH_DTYPE_SHIFT) - 1;

	MORI_NO_UNROLL
	for (uint32_t source = 0; !(own >> DISPATCH_PARTS_SHIFT) && source < link->ranks; source++)
		if (dispatch_forms_agree(own, forms[source]))
			own = forms[source];
	for (uint32_t source = self.index; source < link->ranks; source += self.threads) {
		if (dispatch_forms_agree(own, forms[source]))
			continue;
		mori_fail(link,
			  (struct mori_fault){ MORI_FAULT_MISMATCH, MORI_PHASE_DISPATCH_COUNTS,
					       (int32_t)link->rank, (int32_t)source, 0, own & sizes,
					       forms[source] & sizes },
			  false);
		mori_crew_fail(crew);
	}
}

#endif
