/* The kernels of a handle that masks late ranks. Only such a handle loads them. */
#include "kernels/ep/mask_combine.h"
#include "kernels/ep/mask_dispatch.h"

/* clang-format off */
#define KERNELS(X) \
	X(mori_k_mask_dispatch_send, ep_mask_dispatch_send, struct mori_mask_dispatch_launch, struct dispatch_shared) \
	X(mori_k_mask_dispatch_await, ep_mask_dispatch_await, struct mori_mask_dispatch_launch, struct mask_watch) \
	X(mori_k_mask_dispatch_take, ep_mask_dispatch_take, struct mori_mask_dispatch_launch, struct mask_take) \
	X(mori_k_mask_combine_send, ep_mask_combine_send, struct mori_mask_combine_launch, struct mask_push) \
	X(mori_k_mask_combine_await, ep_mask_combine_await, struct mori_mask_combine_launch, struct mask_watch) \
	X(mori_k_mask_combine_bf16, ep_mask_combine_bf16, struct mori_mask_combine_launch, struct combine_shared) \
	X(mori_k_mask_combine_any, ep_mask_combine_any, struct mori_mask_combine_launch, struct combine_shared)
/* clang-format on */

MORI_PROGRAM(KERNELS)
