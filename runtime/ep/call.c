/* What dispatch and combine share: checks, the choice of a grid, and the launch. */
#include "runtime/ep/ep.h"

/* The blocks of a rank count their arrivals in 16 bits. */
#define MAX_BLOCKS 4096
/* More than a core's own cache holds. */
#define STREAMING_BYTES (2 << 20)

int mori_ep_check_health(struct mori_ep *ep)
{
	if (!ep)
		return mori_log_error(EINVAL, "the dispatch and combine handle is NULL");
	return mori_link_status(&ep->link, ep->config.timeout_seconds, NULL);
}

int mori_ep_report_bad_ids(struct mori_ep *ep)
{
	uint64_t count = __atomic_load_n(&ep->link.report->bad_ids, __ATOMIC_RELAXED);
	uint64_t reported = __atomic_exchange_n(&ep->bad_ids_reported, count, __ATOMIC_RELAXED);

	if (count <= reported)
		return 0;
	return mori_log_error(
		ERANGE,
		"rank %u: dispatch: %llu expert ids were neither -1 nor 0 to %u, so their tokens' results lack those experts",
		ep->link.rank, (unsigned long long)(count - reported),
		ep->link.ranks * ep->shape.local_experts - 1);
}

int mori_ep_check_row(const struct mori_ep *ep, const char *call, enum mori_dtype widest,
		      enum mori_dtype *dtype, int *hidden)
{
	size_t room = mori_dtype_bytes(widest, ep->config.hidden);

	if (!*dtype)
		*dtype = widest;
	if (!*hidden)
		*hidden = ep->config.hidden;
	if (!mori_dtype_bytes(*dtype, 1))
		return mori_log_error(EINVAL, "%s: %d is not an enum mori_dtype", call, *dtype);
	if (*hidden < 0 || mori_dtype_bytes(*dtype, *hidden) > room)
		return mori_log_error(EINVAL,
				      "%s: a row of %d %s does not fit in the config's %d %s", call,
				      *hidden, mori_dtype_name(*dtype), ep->config.hidden,
				      mori_dtype_name(widest));
	return 0;
}

int mori_ep_check_array(const char *call, const char *name, const void *pointer, bool needed,
			size_t alignment)
{
	if (needed && !pointer)
		return mori_log_error(EINVAL, "%s: %s is NULL", call, name);
	if ((uintptr_t)pointer % alignment)
		return mori_log_error(EINVAL, "%s: %s is not aligned to %zu bytes", call, name,
				      alignment);
	return 0;
}

static bool have_same_shape(const struct mori_ep *a, const struct mori_ep *b)
{
	/* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the padding is cleared */
	return !memcmp(&a->shape, &b->shape, sizeof(a->shape));
}

int mori_ep_check_launch_group(struct mori_ep *const *eps, const void *args, int count)
{
	struct mori_rank_set ranks = { 0 };
	int err =
		mori_check_range("the number of ranks in a launch", count, 1, MORI_EP_LAUNCH_RANKS);

	if (!err && (!eps || !args))
		return mori_log_error(EINVAL, "the list of handles or of arguments is NULL");
	for (int i = 0; i < count && !err; i++) {
		const struct mori_ep *ep = eps[i], *first = eps[0];

		err = mori_ep_check_health(eps[i]);
		if (err || count == 1)
			break;
		if (mori_rank_set_has(&ranks, ep->link.rank) ||
		    first->shmem->own_process_heaps[ep->link.rank] != ep->link.heap ||
		    !have_same_shape(ep, first) ||
		    mori_shmem_device_index(ep->shmem) != mori_shmem_device_index(first->shmem))
			return mori_log_error(
				EINVAL,
				"handle %d of a launch is not another rank, on the same device, of the first's operation",
				i);
		mori_rank_set_add(&ranks, ep->link.rank);
	}
	return err;
}

int mori_ep_plan_run(struct mori_ep *ep, enum mori_ep_kernel kernel, struct mori_ep_grid grid,
		     struct mori_ep_run *run)
{
	const struct mori_gpu_info *info = mori_gpu_info(ep->shmem->gpu);
	bool on_cpu = info->kind == MORI_DEVICE_CPU;
	int blocks = grid.blocks ? grid.blocks : ep->config.grid.blocks;
	int waves = grid.waves ? grid.waves : ep->config.grid.waves;
	int err = mori_check_range("the grid's blocks", blocks, 0, MAX_BLOCKS), threads;

	if (!err)
		err = mori_check_range("the grid's waves", waves, 0,
				       MORI_MAX_THREADS / info->lanes);
	if (err)
		return err;
	threads = waves && !on_cpu ? waves * info->lanes : info->max_threads;
	if (!blocks)
		blocks = mori_shmem_default_blocks(ep->shmem);
	if (ep->resident[kernel].threads != threads) {
		err = mori_gpu_kernel_capacity(ep->shmem->gpu, &ep->kernels[kernel], threads,
					       &ep->resident[kernel].blocks);
		if (err)
			return err;
		ep->resident[kernel].threads = threads;
	}
	/* Blocks wait for each other, so a block that could not start would hang the rest. */
	if (!on_cpu && blocks * ep->shmem->sharers > ep->resident[kernel].blocks)
		return mori_log_error(
			EINVAL,
			"%d blocks of %d threads for each of the %d ranks on %s are too many: it runs %d at once",
			blocks, threads, ep->shmem->sharers, info->name,
			ep->resident[kernel].blocks);
	*run = (struct mori_ep_run){ kernel, blocks, threads };
	return 0;
}

int mori_ep_plan_call(struct mori_ep *ep, enum mori_ep_kind kind, struct mori_ep_grid grid,
		      struct mori_ep_launched *call)
{
	enum mori_ep_kernel first = MORI_K_DISPATCH;
	struct mori_ep_call plain;

	memcpy(&plain, &call->launch.call, sizeof(plain));
	mori_ep_make_plain(&plain, kind, ep->shape.pushes);
	/* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the padding was copied */
	if (!memcmp(&plain, &call->launch.call, sizeof(plain)))
		first = MORI_K_PLAIN_DISPATCH;
	return mori_ep_plan_run(ep, first + kind, grid, &call->run);
}

int mori_ep_enqueue(struct mori_ep *ep, struct mori_ep_launched *call,
		    const struct mori_ep_rank *ranks, int count, int blocks, unsigned halves,
		    void *stream)
{
	struct mori_ep_run run = { MORI_K_FILL_TABLE, 1,
				   mori_gpu_info(ep->shmem->gpu)->max_threads };
	int err = 0;

	if (count > 1) {
		struct mori_ep_table_launch fill = { ep->table, count * MORI_EP_RANK_WORDS };

		memcpy(fill.words, ranks, count * sizeof(*ranks));
		err = mori_ep_launch(ep, run, &fill, stream);
	}
	run = (struct mori_ep_run){ call->run.kernel, blocks * count, call->run.threads };
	call->launch.call.blocks = blocks;
	call->launch.call.halves = halves;
	call->launch.rank = *ranks;
	call->launch.table = count > 1 ? ep->table : NULL;
	if (!err)
		err = mori_ep_launch(ep, run, &call->launch, stream);
	if (err)
		return err;
	call->pending = halves == MORI_EP_SEND;
	return call->pending ? 0
			     : mori_network_end_call(ep->shmem, ep->config.timeout_seconds, stream);
}

/* It is launched even after a failure, since it sets the count to 0, or the output to NaN. */
int mori_ep_receive(struct mori_ep *ep, struct mori_ep_launched *call, const char *name,
		    void *stream)
{
	int err, failure = mori_ep_check_health(ep);

	if (!call->pending)
		return failure ? failure
			       : mori_log_error(
					 EINVAL,
					 "mori_ep_%s_receive() must follow mori_ep_%s_send()", name,
					 name);
	err = mori_ep_enqueue(ep, call, &call->launch.rank, 1, call->run.blocks, MORI_EP_RECEIVE,
			      stream);
	return err ? err : failure;
}

bool mori_ep_streams(const struct mori_ep *ep, size_t tokens, size_t row_bytes)
{
	return tokens * row_bytes * ep->shape.fanout > STREAMING_BYTES;
}
