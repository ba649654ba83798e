/* Handles that mask late ranks: their staging slots, their launches, and the mask. */
#include <stdlib.h>

#include "kernels/ep/mask_args.h"
#include "runtime/ep/ep.h"

enum kernel {
	DISPATCH_SEND,
	DISPATCH_AWAIT,
	DISPATCH_TAKE,
	COMBINE_SEND,
	COMBINE_AWAIT,
	COMBINE_TAKE_BF16,
	COMBINE_TAKE_ANY,
	KERNELS
};

static const char *const kernel_names[KERNELS] = {
	"mori_k_mask_dispatch_send", "mori_k_mask_dispatch_await", "mori_k_mask_dispatch_take",
	"mori_k_mask_combine_send",  "mori_k_mask_combine_await",  "mori_k_mask_combine_bf16",
	"mori_k_mask_combine_any",
};

struct mori_ep_mask {
	struct mori_mask_shape shape;
	struct mori_gpu_kernel kernels[KERNELS];
};

extern const struct mori_program mori_ep_mask_program;

static struct mori_mask_shape lay_out(const struct mori_ep_config *config, size_t ranks,
				      bool spans_nodes, const struct mori_ep_shape *shape,
				      size_t *end)
{
	struct mori_mask_shape mask = { mori_ep_place(end, 1, sizeof(struct mori_mask_control)),
					.staged = *shape };
	struct mori_ep_shape *staged = &mask.staged;
	size_t rows = shape->max_tokens, slot_bytes = shape->top_k * sizeof(int32_t);
	size_t sizes[MORI_MASK_CALLS] = { sizeof(struct mori_staging_header) };
	size_t *sent = &sizes[MORI_MASK_DISPATCH], *returned = &sizes[MORI_MASK_COMBINE];

	/* The origins come first, so that they travel with the header. */
	staged->origins = mori_ep_place(sent, rows, sizeof(int32_t));
	staged->returns = mori_ep_place(sent, rows, sizeof(uint32_t));
	staged->ids = mori_ep_place(sent, rows, slot_bytes);
	staged->weights = mori_ep_place(sent, rows, slot_bytes);
	staged->scales = mori_ep_place(sent, rows, shape->scale_bytes);
	staged->rows =
		mori_ep_place(sent, rows, mori_dtype_bytes(config->dispatch_dtype, config->hidden));
	staged->staged_weights = mori_ep_place(returned, rows, slot_bytes);
	staged->staged_rows = mori_ep_place(returned, rows, mori_ep_widest_staged(config));
	for (int call = 0; call < MORI_MASK_CALLS; call++) {
		mask.staging_bytes[call] = roundup(sizes[call], MORI_HEAP_ALIGNMENT);
		mask.staging[call] =
			mori_ep_place(end, (spans_nodes ? 4 : 2) * ranks, mask.staging_bytes[call]);
	}
	return mask;
}

void mori_ep_mask_lay_out(const struct mori_ep_config *config, int ranks, bool spans_nodes,
			  struct mori_ep_shape *shape, size_t *end)
{
	shape->mask = lay_out(config, ranks, spans_nodes, shape, end).control;
}

static int clear_control(struct mori_ep *ep)
{
	return mori_gpu_fill(ep->shmem->gpu, ep->link.heap + ep->shape.mask, 0,
			     sizeof(struct mori_mask_control));
}

int mori_ep_mask_open(struct mori_ep *ep)
{
	struct mori_shmem *shmem = ep->shmem;
	size_t start = ep->shape.mask;
	int err = 0;

	for (int peer = 0; peer < shmem->ranks; peer++)
		if (!shmem->peers[peer] && !mori_rank_set_has(&shmem->network.connected, peer))
			return mori_log_error(
				EOPNOTSUPP,
				"mask_late_ranks needs a path between all ranks, and with MORI_ENABLE_RAIL_ONLY rank %d has none to rank %d",
				shmem->rank, peer);
	ep->mask = calloc(1, sizeof(*ep->mask));
	if (!ep->mask)
		return mori_log_errno(ENOMEM, "create dispatch and combine");
	ep->mask->shape = lay_out(&ep->config, shmem->ranks, ep->link.port, &ep->shape, &start);
	if (!shmem->ep_mask_module)
		err = mori_gpu_module_load(shmem->gpu, &mori_ep_mask_program,
					   &shmem->ep_mask_module);
	for (int i = 0; i < KERNELS && !err; i++)
		err = mori_gpu_kernel_find(shmem->gpu, shmem->ep_mask_module, kernel_names[i],
					   &ep->mask->kernels[i]);
	return err ? err : clear_control(ep);
}

/* Send and take have as much work as a whole call, however few tokens this rank has. */
static int run_kernels(struct mori_ep *ep, const enum kernel steps[3], unsigned halves,
		       struct mori_ep_run run, int ranks, const void *args, uint32_t *blocks,
		       void *stream)
{
	const struct mori_gpu_info *info = mori_gpu_info(ep->shmem->gpu);
	int err = 0;

	for (int i = 0; i < 3 && !err; i++) {
		bool awaits = i == 1;

		if (!(halves & (i ? MORI_EP_RECEIVE : MORI_EP_SEND)))
			continue;
		*blocks = awaits ? 1 : run.asked_blocks;
		err = mori_gpu_launch(ep->shmem->gpu, &ep->mask->kernels[steps[i]], *blocks * ranks,
				      awaits ? MIN(run.threads, MAX(info->lanes, MORI_EP_MAX_RANKS))
					     : run.threads,
				      args, stream);
	}
	return err;
}

int mori_ep_mask_launch(struct mori_ep *ep, struct mori_ep_run run, int ranks, void *stream)
{
	if (run.kernel == MORI_K_DISPATCH) {
		static const enum kernel steps[] = { DISPATCH_SEND, DISPATCH_AWAIT, DISPATCH_TAKE };
		struct mori_mask_dispatch_launch launch = { ep->mask->shape, ep->dispatch };

		return run_kernels(ep, steps, launch.call.halves, run, ranks, &launch,
				   &launch.call.blocks, stream);
	}
	struct mori_mask_combine_launch launch = { ep->mask->shape, run.kernel - MORI_K_COMBINE,
						   ep->combine };
	const enum kernel steps[] = { COMBINE_SEND, COMBINE_AWAIT,
				      launch.format == MORI_FORMAT_BF16 ? COMBINE_TAKE_BF16
									: COMBINE_TAKE_ANY };

	return run_kernels(ep, steps, launch.call.halves, run, ranks, &launch, &launch.call.blocks,
			   stream);
}

int mori_ep_get_mask(const struct mori_ep *ep, uint8_t *masked, size_t room)
{
	uint64_t mask;

	if (!ep || (masked && room < ep->link.ranks))
		return mori_log_error(EINVAL, "the mask needs a handle, and room for every rank");
	mask = __atomic_load_n(&ep->link.report->masked.words[0], __ATOMIC_RELAXED);
	for (uint32_t rank = 0; masked && rank < ep->link.ranks; rank++)
		masked[rank] = mask >> rank & 1;
	return __builtin_popcountll(mask);
}

/* The trace pointer, which follows the failure flags in the heap, is kept. */
static int reset_handle(struct mori_ep *ep)
{
	struct mori_gpu *gpu = ep->shmem->gpu;
	int err = mori_gpu_fill(gpu, ep->symmetric, 0, offsetof(struct mori_sync, trace));

	if (!err)
		err = mori_gpu_fill(gpu, ep->symmetric + sizeof(struct mori_sync), 0,
				    offsetof(struct mori_ep_control, bad_ids) -
					    sizeof(struct mori_sync));
	if (!err)
		err = clear_control(ep);
	if (err)
		return err;
	ep->link.report->filled = ep->link.report->masked.words[0] = 0;
	ep->dispatching = ep->combining = ep->latest.made = false;
	ep->mask_clears++;
	return 0;
}

int mori_ep_clear_mask(struct mori_ep *ep)
{
	struct mori_shmem *shmem;
	int err;

	if (!ep || !ep->mask)
		return mori_log_error(EINVAL,
				      "only a handle with mask_late_ranks has a mask to clear");
	shmem = ep->shmem;
	/* Nothing that a late rank has sent may land after the flags are cleared. */
	err = mori_bootstrap_gather(shmem->bootstrap, "clear the mask", mori_shmem_drain(shmem),
				    NULL, 0, NULL);
	return err ? err
		   : mori_bootstrap_gather(shmem->bootstrap, "start afresh", reset_handle(ep), NULL,
					   0, NULL);
}
