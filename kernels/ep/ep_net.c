/* Dispatch and combine across nodes, under the names of the kernels that they stand in for. */
#include "kernels/ep/net_combine.h"
#include "kernels/ep/net_dispatch.h"

/* clang-format off */
#define KERNELS(X) \
	X(mori_k_dispatch, ep_net_dispatch, struct mori_ep_dispatch_launch, struct net_dispatch_shared) \
	X(mori_k_combine_f32, ep_net_combine_f32, struct mori_ep_combine_launch, struct combine_shared) \
	X(mori_k_combine_bf16, ep_net_combine_bf16, struct mori_ep_combine_launch, struct combine_shared) \
	X(mori_k_combine_f16, ep_net_combine_f16, struct mori_ep_combine_launch, struct combine_shared) \
	X(mori_k_combine_fp8, ep_net_combine_fp8, struct mori_ep_combine_launch, struct combine_shared) \
	X(mori_k_combine_direct, ep_net_combine_direct, struct mori_ep_combine_launch, struct combine_shared) \
	X(mori_k_combine_blocks, ep_net_combine_blocks, struct mori_ep_combine_launch, struct combine_shared)
/* clang-format on */

MORI_PROGRAM(KERNELS)
