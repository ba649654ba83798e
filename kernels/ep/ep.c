/* The expert-parallel kernels. The build compiles this file once for each target. */
#include "kernels/ep/combine.h"
#include "kernels/ep/dispatch.h"
#include "kernels/ep/experts.h"
#include "kernels/ep/router.h"

/* clang-format off */
#define KERNELS(X) \
	X(mori_k_dispatch, ep_dispatch, struct mori_ep_dispatch_launch, struct dispatch_shared) \
	X(mori_k_combine, ep_combine, struct mori_ep_combine_launch, struct combine_shared) \
	X(mori_k_fill_table, ep_fill_table, struct mori_ep_table_launch, uint32_t) \
	X(mori_k_experts_index, ep_experts_index, struct mori_ep_experts_launch, struct experts_shared) \
	X(mori_k_experts_scatter, ep_experts_scatter, struct mori_ep_experts_launch, struct experts_shared) \
	X(mori_k_experts_gather, ep_experts_gather, struct mori_ep_experts_launch, struct experts_shared) \
	X(mori_k_router, ep_router, struct mori_ep_router_launch, struct router_shared)
/* clang-format on */

MORI_PROGRAM(KERNELS)
