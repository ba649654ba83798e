/* Counting the slots that name each local expert, in ids that need not be a handle's. */
#include "runtime/ep/ep.h"

static int read_args(const struct mori_ep_count_args *given, struct mori_ep_count_args *args)
{
	int err = MORI_SIZED_READ(mori_ep_count_args, counts, args, given);

	if (!err)
		err = mori_check_range("count: rank", args->rank, 0, MORI_MAX_RANKS - 1);
	if (!err)
		err = mori_check_range("count: local_experts", args->local_experts, 1,
				       MORI_EP_MAX_LOCAL_EXPERTS);
	if (!err)
		err = mori_check_range("count: top_k", args->top_k, 1, MORI_EP_MAX_TOP_K);
	if (!err)
		err = mori_check_range("count: reserved", args->reserved, 0, 0);
	if (!err)
		err = mori_ep_check_array("count", "ids", args->ids, true, sizeof(int32_t));
	if (!err)
		err = mori_ep_check_array("count", "rows", args->rows, true, sizeof(int32_t));
	return err ? err
		   : mori_ep_check_array("count", "counts", args->counts, true, sizeof(int32_t));
}

int mori_ep_count(struct mori_shmem *shmem, const struct mori_ep_count_args *given, void *stream)
{
	struct mori_ep_count_launch launch;
	struct mori_ep_count_args args;
	struct mori_gpu_kernel kernel;
	int err;

	if (!shmem)
		return mori_log_error(EINVAL, "mori_ep_count: shmem is NULL");
	err = read_args(given, &args);
	if (!err)
		err = mori_ep_find_kernel(shmem, "mori_k_count", &kernel);
	if (err)
		return err;
	launch = (struct mori_ep_count_launch){
		.ids = args.ids,
		.rows = args.rows,
		.counts = args.counts,
		.first_expert = args.rank * args.local_experts,
		.experts = args.local_experts,
		.top_k = args.top_k,
	};
	return mori_gpu_launch(shmem->gpu, &kernel, 1, mori_gpu_info(shmem->gpu)->max_threads,
			       &launch, stream);
}
