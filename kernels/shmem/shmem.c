/* The kernels of symmetric memory. The build compiles this file once for each target. */
#include "kernels/shmem/calls.h"
#include "kernels/shmem/net_reduce.h"

/* clang-format off */
#define KERNELS(X) \
	X(mori_k_put, shmem_put, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_get, shmem_get, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_put_signal, shmem_put_signal, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_atomic, shmem_atomic, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_wait, shmem_wait, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_fence, shmem_fence, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_quiet, shmem_quiet, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_barrier, shmem_barrier, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_try_qps, shmem_try_qps, struct mori_shmem_launch, struct mori_crew) \
	X(mori_k_tasks, shmem_tasks, struct mori_shmem_launch, uint64_t) \
	X(mori_k_serve_proxy, shmem_serve_proxy, struct mori_shmem_launch, uint64_t) \
	X(mori_k_all_reduce, shmem_all_reduce, struct mori_shmem_launch, struct reduce_shared) \
	X(mori_k_net_all_reduce, shmem_net_all_reduce, struct mori_shmem_launch, struct mori_block_ctx)
/* clang-format on */

MORI_PROGRAM(KERNELS)
