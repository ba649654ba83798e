/* The expert-parallel kernels. The build compiles this file once for each target. */
#include "kernels/ep/combine.h"
#include "kernels/ep/count.h"
#include "kernels/ep/dispatch.h"
#include "kernels/ep/experts.h"
#include "kernels/ep/router.h"
#include "kernels/ep/tables.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): it makes definitions */
#define FOR_SCOPE(kernel, name, scope)                                                             \
	MORI_INLINE void kernel##_##name(const struct mori_ep_launch *launch,                      \
					 struct mori_thread self, struct ep_shared *shared)        \
	{                                                                                          \
		ep_##kernel(scope, launch, self, shared);                                          \
	}
/* NOLINTEND(bugprone-macro-parentheses) */
FOR_SCOPE(dispatch, pushing, MORI_EP_PUSHING)
FOR_SCOPE(dispatch, masking, MORI_EP_MASKING)
FOR_SCOPE(dispatch, spanning, MORI_EP_SPANNING)
FOR_SCOPE(combine, pushing, MORI_EP_PUSHING)
FOR_SCOPE(combine, masking, MORI_EP_MASKING)
FOR_SCOPE(combine, spanning, MORI_EP_SPANNING)

/* clang-format off */
#define KERNELS(X) \
	X(mori_k_dispatch_pushing, dispatch_pushing, struct mori_ep_launch, struct ep_shared) \
	X(mori_k_dispatch_masking, dispatch_masking, struct mori_ep_launch, struct ep_shared) \
	X(mori_k_dispatch_spanning, dispatch_spanning, struct mori_ep_launch, struct ep_shared) \
	X(mori_k_combine_pushing, combine_pushing, struct mori_ep_launch, struct ep_shared) \
	X(mori_k_combine_masking, combine_masking, struct mori_ep_launch, struct ep_shared) \
	X(mori_k_combine_spanning, combine_spanning, struct mori_ep_launch, struct ep_shared) \
	X(mori_k_fill_table, ep_fill_table, struct mori_ep_table_launch, uint32_t) \
	X(mori_k_experts_index, ep_experts_index, struct mori_ep_experts_launch, struct experts_shared) \
	X(mori_k_experts_scatter, ep_experts_scatter, struct mori_ep_experts_launch, struct experts_shared) \
	X(mori_k_experts_gather, ep_experts_gather, struct mori_ep_experts_launch, struct experts_shared) \
	X(mori_k_tally, ep_tally, struct mori_ep_tally_launch, struct tables_shared) \
	X(mori_k_export, ep_export, struct mori_ep_export_launch, struct tables_shared) \
	X(mori_k_mark_masked, ep_mark_masked, struct mori_ep_mark_launch, uint32_t) \
	X(mori_k_count, ep_count, struct mori_ep_count_launch, struct count_shared) \
	X(mori_k_router, ep_router, struct mori_ep_router_launch, struct router_shared)
/* clang-format on */

MORI_PROGRAM(KERNELS)
