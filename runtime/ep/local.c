/* The steps around dispatch and combine that need no other rank: the router, and expert groups. */
#include <assert.h>

#include "runtime/ep/ep.h"

#define ROUTER_WAVES 4

static_assert((int)MORI_EP_SIGMOID == MORI_SCORING_SIGMOID &&
		      (int)MORI_EP_LOGITS == MORI_SCORING_NONE,
	      "the kernel takes the public values");

static int read_groups(struct mori_ep *ep, const char *call, const struct mori_ep_groups *given,
		       struct mori_ep_groups *groups)
{
	int err = mori_ep_check_health(ep);

	if (!err)
		err = MORI_SIZED_READ(mori_ep_groups, scales, groups, given);
	if (err)
		return err;
	if (ep->shape.layout != MORI_EP_FLAT)
		return mori_log_error(EINVAL, "%s: the handle's layout is by expert already", call);
	if (!ep->latest.made || ep->dispatch.pending)
		return mori_log_error(EINVAL, "%s: no dispatch has been received", call);
	if (!groups->group_rows)
		groups->group_rows = ep->shape.capacity;
	if (!groups->hidden)
		groups->hidden = ep->latest.hidden;
	if (!groups->dtype)
		groups->dtype = ep->latest.dtype;
	err = mori_check_range("group_rows", groups->group_rows, 1, INT32_MAX);
	if (!err)
		err = mori_check_range("reserved", groups->reserved, 0, 0);
	return err ? err : mori_ep_check_array(call, "rows", groups->rows, true, 1);
}

static int launch_groups(struct mori_ep *ep, enum mori_ep_kernel kernel,
			 const struct mori_ep_groups *groups, void *out, void *stream)
{
	const struct mori_ep_experts_launch launch = {
		.shape = ep->shape,
		.link = ep->link,
		.sizes = ep->routes,
		.positions = ep->positions,
		.counts = groups->counts,
		.origins = groups->origins,
		.grouped = groups->rows,
		.scales = groups->scales,
		.out = out,
		.expert_rows = groups->group_rows,
		.row_bytes = mori_dtype_bytes(groups->dtype, groups->hidden),
		.format = mori_row_format_of(groups->dtype),
		.fnuz = groups->dtype == MORI_DTYPE_FP8_E4M3_FNUZ,
	};
	struct mori_ep_run run;
	int err = mori_ep_plan_run(ep, kernel, (struct mori_ep_grid){ 0 }, &run);

	return err ? err : mori_ep_launch(ep, run, &launch, stream);
}

int mori_ep_group(struct mori_ep *ep, const struct mori_ep_groups *given, void *stream)
{
	struct mori_ep_groups groups;
	int err = read_groups(ep, "group", given, &groups);

	if (err)
		return err;
	if (groups.hidden != ep->latest.hidden || groups.dtype != ep->latest.dtype)
		return mori_log_error(EINVAL, "group: the rows that were dispatched are %d %s",
				      ep->latest.hidden, mori_dtype_name(ep->latest.dtype));
	if (ep->latest.into || ep->latest.dense_scales)
		return mori_log_error(EINVAL,
				      "group: the dispatch had into or MORI_EP_DENSE_SCALES");
	if (groups.scales && ep->latest.by_column)
		return mori_log_error(
			EINVAL, "group: scales that were received by column cannot be grouped");
	err = mori_ep_check_array("group", "counts", groups.counts, true, sizeof(int32_t));
	if (!err)
		err = mori_ep_check_array("group", "origins", groups.origins, false,
					  sizeof(int32_t));
	if (!err)
		err = launch_groups(ep, MORI_K_EXPERTS_INDEX, &groups, NULL, stream);
	if (!err)
		err = launch_groups(ep, MORI_K_EXPERTS_SCATTER, &groups, NULL, stream);
	if (!err)
		ep->latest.group_rows = groups.group_rows;
	return err;
}

int mori_ep_ungroup(struct mori_ep *ep, const struct mori_ep_groups *given, void *out, void *stream)
{
	struct mori_ep_groups groups;
	int err = read_groups(ep, "ungroup", given, &groups);

	if (err)
		return err;
	if (groups.group_rows != ep->latest.group_rows)
		return mori_log_error(
			EINVAL, "ungroup: the latest dispatch was not grouped with %d group_rows",
			groups.group_rows);
	if (!ep->latest.weighted)
		return mori_log_error(EINVAL, "ungroup: the latest dispatch sent no weights");
	if (mori_row_format_of(groups.dtype) == MORI_FORMATS)
		return mori_log_error(EINVAL, "ungroup: %s rows cannot be added",
				      mori_dtype_name(groups.dtype));
	err = mori_ep_check_row(ep, "ungroup", ep->config.combine_dtype, &groups.dtype,
				&groups.hidden);
	if (!err)
		err = mori_ep_check_array("ungroup", "out", out, true, 1);
	return err ? err : launch_groups(ep, MORI_K_EXPERTS_GATHER, &groups, out, stream);
}

static int read_router_args(struct mori_ep *ep, const struct mori_ep_router_args *given,
			    struct mori_ep_router_args *args)
{
	int err = mori_ep_check_health(ep);

	if (!err)
		err = MORI_SIZED_READ(mori_ep_router_args, weights, args, given);
	if (err)
		return err;
	if (mori_row_format_of(args->dtype) >= MORI_FORMAT_FP8)
		return mori_log_error(EINVAL, "route: logits are f32, bf16 or fp16, not %s",
				      mori_dtype_name(args->dtype));
	err = mori_check_range("route: tokens", args->tokens, 0, INT32_MAX);
	if (!err)
		err = mori_check_range("route: scoring", args->scoring, 0, MORI_EP_LOGITS);
	if (!err)
		err = mori_check_range("route: top_k", ep->shape.top_k, 1,
				       ep->link.ranks * ep->shape.local_experts);
	if (!err)
		err = mori_ep_check_array("route", "logits", args->logits, args->tokens,
					  mori_dtype_bytes(args->dtype, 1));
	if (!err)
		err = mori_ep_check_array("route", "ids", args->ids, args->tokens, sizeof(int32_t));
	return err ? err
		   : mori_ep_check_array("route", "weights", args->weights, args->tokens,
					 sizeof(float));
}

int mori_ep_route(struct mori_ep *ep, const struct mori_ep_router_args *given, void *stream)
{
	struct mori_ep_run run = { MORI_K_ROUTER, 1, 1 };
	struct mori_ep_router_launch launch;
	const struct mori_gpu_info *info;
	struct mori_ep_router_args args;
	int err = read_router_args(ep, given, &args);

	if (err || !args.tokens)
		return err;
	launch = (struct mori_ep_router_launch){
		.logits = args.logits,
		.ids = args.ids,
		.weights = args.weights,
		.tokens = args.tokens,
		.experts = ep->link.ranks * ep->shape.local_experts,
		.top_k = ep->shape.top_k,
		.format = mori_row_format_of(args.dtype),
		.scoring = args.scoring,
		.renormalize = args.renormalize,
	};
	info = mori_gpu_info(ep->shmem->gpu);
	if (info->kind != MORI_DEVICE_CPU) {
		run.blocks = MIN((args.tokens - 1) / ROUTER_WAVES + 1, 16 * info->processors);
		run.threads = ROUTER_WAVES * info->lanes;
	}
	return mori_ep_launch(ep, run, &launch, stream);
}
