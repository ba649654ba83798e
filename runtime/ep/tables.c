/* Tables about a batch: where it will go, and what has arrived. */
#include "runtime/ep/ep.h"

static int read_tally(const struct mori_shmem *shmem, const struct mori_ep_tally_args *given,
		      struct mori_ep_tally_args *args)
{
	int err = MORI_SIZED_READ(mori_ep_tally_args, in_rank, args, given);

	if (!err)
		err = mori_check_range("tally: top_k", args->top_k, 1, MORI_EP_MAX_TOP_K);
	if (!err)
		err = mori_check_range("tally: tokens", args->tokens, 0,
				       INT32_MAX / MAX(args->top_k, shmem->ranks));
	if (!err)
		err = mori_check_range("tally: experts", args->experts, 1,
				       MORI_EP_TALLY_WORDS - 2 * MORI_MAX_RANKS);
	if (!err && args->experts % shmem->ranks)
		return mori_log_error(EINVAL, "tally: %d experts do not divide among %d ranks",
				      args->experts, shmem->ranks);
	if (!err)
		err = mori_ep_check_array("tally", "ids", args->ids, args->tokens,
					  args->ids_64 ? sizeof(int64_t) : sizeof(int32_t));
	if (!err)
		err = mori_ep_check_array("tally", "counts", args->counts, true, sizeof(uint64_t));
	return err ? err : mori_ep_check_array("tally", "in_rank", args->in_rank, args->tokens, 1);
}

int mori_ep_tally(struct mori_shmem *shmem, const struct mori_ep_tally_args *given, void *stream)
{
	struct mori_ep_tally_launch launch;
	struct mori_ep_tally_args args;
	struct mori_gpu_kernel kernel;
	int threads, err;
	long blocks;

	if (!shmem)
		return mori_log_error(EINVAL, "tally: shmem is NULL");
	err = read_tally(shmem, given, &args);
	if (!err)
		err = mori_ep_find_kernel(shmem, "mori_k_tally", &kernel);
	if (err)
		return err;
	launch = (struct mori_ep_tally_launch){
		.ids = args.ids,
		.counts = (uint64_t *)args.counts,
		.in_rank = args.in_rank,
		.tokens = args.tokens,
		.top_k = args.top_k,
		.experts = args.experts,
		.ranks = shmem->ranks,
		.nodes = shmem->ranks / shmem->network.node_ranks,
		.wide_ids = args.ids_64,
	};
	threads = mori_gpu_info(shmem->gpu)->max_threads;
	blocks = (long)args.tokens * MAX(args.top_k, shmem->ranks) / threads + 1;
	err = mori_gpu_fill_async(
		shmem->gpu, args.counts, 0,
		roundup(launch.experts + launch.ranks + launch.nodes, 2) * sizeof(int32_t), stream);
	return err ? err
		   : mori_gpu_launch(shmem->gpu, &kernel,
				     MIN(blocks, mori_shmem_default_blocks(shmem)), threads,
				     &launch, stream);
}

static int read_export(struct mori_ep *ep, const struct mori_ep_export_args *given,
		       struct mori_ep_export_args *args)
{
	int err = mori_ep_check_health(ep);

	if (!err)
		err = MORI_SIZED_READ(mori_ep_export_args, in_rank, args, given);
	if (err)
		return err;
	if (ep->shape.layout != MORI_EP_FLAT || !ep->latest.made || ep->dispatch.pending)
		return mori_log_error(EINVAL,
				      "export: no dispatch has been received in the flat layout");
	if (args->weights && !ep->latest.weighted)
		return mori_log_error(EINVAL, "export: the latest dispatch sent no weights");
	if ((args->rows && ep->latest.into) ||
	    (args->scales && (ep->latest.by_column || ep->latest.dense_scales)))
		return mori_log_error(
			EINVAL, "export: the rows or scales are not in the buffers, row by row");
	if (args->in_rank && ep->shape.masks)
		return mori_log_error(EINVAL,
				      "export: in_rank cannot be compared if ranks may be masked");
	err = mori_check_range("export: room", args->room, 0, INT32_MAX);
	if (!err)
		err = mori_ep_check_array("export", "ids", args->ids, false, sizeof(int64_t));
	return err ? err
		   : mori_ep_check_array("export", "weights", args->weights, false, sizeof(float));
}

int mori_ep_open_export(struct mori_ep *ep)
{
	size_t slots = (size_t)MORI_EP_EXPORT_BLOCKS * ep->shape.local_experts;
	size_t bytes = sizeof(*ep->exported) + slots * sizeof(uint32_t);
	int err =
		mori_gpu_alloc(ep->shmem->gpu, MORI_GPU_MEMORY_HOST, bytes, (void **)&ep->exported);

	if (!err)
		memset(ep->exported, 0, bytes);
	return err;
}

/* Each finding of a kernel is returned once. */
static int check_report(struct mori_ep *ep)
{
	uint32_t overflow = __atomic_exchange_n(&ep->exported->overflow, 0, __ATOMIC_RELAXED);

	if (overflow)
		return mori_log_error(
			EOVERFLOW,
			"rank %u: export: %u rows came, which is more than there was room for",
			ep->link.rank, overflow);
	if (__atomic_exchange_n(&ep->exported->misrouted, 0, __ATOMIC_RELAXED))
		return mori_log_error(
			EINVAL,
			"rank %u: export: the table of the tokens' ranks does not agree with their ids",
			ep->link.rank);
	return 0;
}

int mori_ep_export(struct mori_ep *ep, const struct mori_ep_export_args *given, void *stream)
{
	struct mori_ep_export_launch launch;
	struct mori_ep_export_args args;
	struct mori_ep_run run;
	int err = read_export(ep, given, &args);

	if (!err)
		err = check_report(ep);
	if (err)
		return err;
	launch = (struct mori_ep_export_launch){
		.shape = ep->shape,
		.link = ep->link,
		.routes = ep->routes,
		.report = ep->exported,
		.ids = args.ids,
		.weights = args.weights,
		.origins = (char *)args.origins,
		.scales = args.scales,
		.rows = args.rows,
		.in_rank = args.in_rank,
		.room = args.room,
		.row_bytes = mori_dtype_bytes(ep->latest.dtype, ep->latest.hidden),
		.pads = args.pads,
	};
	ep->export_blocks = MIN(mori_shmem_default_blocks(ep->shmem), MORI_EP_EXPORT_BLOCKS);
	run = (struct mori_ep_run){ MORI_K_EXPORT, ep->export_blocks,
				    mori_gpu_info(ep->shmem->gpu)->max_threads };
	return mori_ep_launch(ep, run, &launch, stream);
}

int mori_ep_export_wait(struct mori_ep *ep, int32_t *counts, void *stream)
{
	uint32_t experts;
	int err, found;

	if (!ep || !counts || !ep->export_blocks)
		return mori_log_error(
			EINVAL,
			"mori_ep_export_wait() must follow mori_ep_export(), and needs counts");
	err = mori_ep_synchronize(ep, stream);
	if (err && err != -ERANGE)
		return err;
	experts = ep->shape.local_experts;
	memset(counts, 0, (1 + experts) * sizeof(*counts));
	counts[0] = (int32_t)ep->exported->rows;
	for (uint32_t i = 0; i < ep->export_blocks * experts; i++)
		counts[1 + i % experts] += (int32_t)ep->exported->slots[i];
	found = check_report(ep);
	return found ? found : err;
}
