/* The expert-parallel kernels. The build compiles this file once for each target. */
#include "kernels/ep/combine.h"
#include "kernels/ep/count.h"
#include "kernels/ep/dispatch.h"
#include "kernels/ep/experts.h"
#include "kernels/ep/router.h"
#include "kernels/ep/tables.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): it makes definitions */
#define COPY(name, kernel, kind, scope, plain)                                                     \
	MORI_INLINE void name(const struct mori_ep_launch *given, struct mori_thread self,         \
			      struct ep_shared *shared)                                            \
	{                                                                                          \
		struct mori_ep_launch launch = *given;                                             \
                                                                                                   \
		mori_ep_make_plain(&launch.call, kind, (scope) == MORI_EP_PUSHING);                \
		kernel(scope, (plain) ? &launch : given, self, shared);                            \
	}
#define COPIES(name, scope, plain)                                                                 \
	COPY(dispatch_##name, ep_dispatch, MORI_EP_KIND_DISPATCH, scope, plain)                    \
	COPY(combine_##name, ep_combine, MORI_EP_KIND_COMBINE, scope, plain)
/* NOLINTEND(bugprone-macro-parentheses) */
COPIES(pushing, MORI_EP_PUSHING, false)
COPIES(pushing_plain, MORI_EP_PUSHING, true)
COPIES(masking, MORI_EP_MASKING, false)
COPIES(masking_plain, MORI_EP_MASKING, true)
COPIES(spanning, MORI_EP_SPANNING, false)

/* clang-format off */
#define BOTH(X, name) \
	X(mori_k_dispatch_##name, dispatch_##name, struct mori_ep_launch, struct ep_shared) \
	X(mori_k_combine_##name, combine_##name, struct mori_ep_launch, struct ep_shared)
#define KERNELS(X) \
	BOTH(X, pushing) BOTH(X, pushing_plain) BOTH(X, masking) BOTH(X, masking_plain) BOTH(X, spanning) \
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
