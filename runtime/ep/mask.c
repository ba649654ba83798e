/* Reading and clearing the mask of a handle. */
#include "runtime/ep/ep.h"

int mori_ep_get_mask(const struct mori_ep *ep, uint8_t *masked, size_t room)
{
	struct mori_rank_set mask;

	if (!ep || (masked && room < ep->link.ranks))
		return mori_log_error(EINVAL, "the mask needs a handle, and room for every rank");
	mask = mori_rank_set_load(&ep->link.report->masked);
	for (uint32_t rank = 0; masked && rank < ep->link.ranks; rank++)
		masked[rank] = mori_rank_set_has(&mask, rank);
	return (int)mori_rank_set_count(&mask);
}

/* The trace pointer and the count of bad ids, which lie between the two ranges, are kept. */
static int reset_handle(struct mori_ep *ep)
{
	size_t calls = ep->link.sync + offsetof(struct mori_ep_control, calls);
	struct mori_gpu *gpu = ep->shmem->gpu;
	int err = mori_gpu_fill(gpu, ep->symmetric, 0, offsetof(struct mori_sync, trace));

	if (!err)
		err = mori_gpu_fill(gpu, ep->link.heap + calls, 0, ep->shape.flags.end - calls);
	if (err)
		return err;
	ep->link.report->filled = 0;
	ep->link.report->masked = (struct mori_rank_set){ 0 };
	ep->dispatching = ep->combining = ep->latest.made = false;
	ep->mask_clears++;
	return 0;
}

int mori_ep_clear_mask(struct mori_ep *ep)
{
	struct mori_shmem *shmem;
	int err;

	if (!ep || !ep->shape.masks)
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
