/* Reading, setting and clearing the mask of a handle. */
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
	ep->dispatch.pending = ep->combine.pending = ep->latest.made = false;
	ep->mask_clears++;
	return 0;
}

static int check_masks(const struct mori_ep *ep, const char *verb)
{
	if (!ep || !ep->shape.masks)
		return mori_log_error(EINVAL, "only a handle with mask_late_ranks has a mask to %s",
				      verb);
	return 0;
}

int mori_ep_mark_masked(struct mori_ep *ep, int32_t *masked, void *stream)
{
	struct mori_ep_mark_launch launch;
	int err = check_masks(ep, "mark");

	if (!err)
		err = mori_ep_check_array("mark", "masked", masked, true, sizeof(*masked));
	if (err)
		return err;
	launch = (struct mori_ep_mark_launch){ ep->shape.flags.evictions, ep->link, masked };
	return mori_ep_launch(
		ep,
		(struct mori_ep_run){ MORI_K_MARK_MASKED, 1, mori_gpu_info(ep->shmem->gpu)->lanes },
		&launch, stream);
}

static bool is_neighbour(const struct mori_ep *ep, uint32_t rank)
{
	uint32_t size = ep->shape.group_ranks;

	return rank / size == ep->link.rank / size || rank % size == ep->link.rank % size;
}

/*
 * It leaves the notice that a failed peer sends, on which the next kernel acts. A rank behind a
 * relay is masked by that relay, which would otherwise add rows that were left out here.
 */
int mori_ep_mask_rank(struct mori_ep *ep, int rank)
{
	/* It may live, and be sent what is queued for it. So it is also cut off. */
	const uint64_t notice = EP_ENDED | EP_CUT_OFF;
	int err = check_masks(ep, "set");

	if (!err)
		err = mori_check_range("the rank to mask", rank, 0, ep->link.ranks - 1);
	if (!err && rank == (int)ep->link.rank)
		return mori_log_error(EINVAL, "rank %d cannot mask itself", rank);
	if (!err && is_neighbour(ep, rank))
		err = mori_gpu_copy(ep->shmem->gpu,
				    ep->link.heap + ep->shape.flags.evictions +
					    rank * sizeof(notice),
				    &notice, sizeof(notice));
	if (!err)
		mori_rank_set_add(&ep->link.report->masked, rank);
	return err;
}

int mori_ep_restart(struct mori_ep *ep)
{
	int err = check_masks(ep, "clear");

	if (err)
		return err;
	/* Only what was sent to a stalled rank stays queued, and that rank is masked again. */
	mori_shmem_drain(ep->shmem);
	return reset_handle(ep);
}

int mori_ep_clear_mask(struct mori_ep *ep)
{
	struct mori_shmem *shmem;
	int err = check_masks(ep, "clear");

	if (err)
		return err;
	shmem = ep->shmem;
	/* Nothing that a late rank has sent may land after the flags are cleared. */
	err = mori_bootstrap_gather(shmem->bootstrap, "clear the mask", mori_shmem_drain(shmem),
				    NULL, 0, NULL);
	return err ? err
		   : mori_bootstrap_gather(shmem->bootstrap, "start afresh", reset_handle(ep), NULL,
					   0, NULL);
}
