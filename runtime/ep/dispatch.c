#include "runtime/ep/ep.h"

static int check_routing(const struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	const struct mori_ep_routing *routing = args->routing;

	if (routing && routing->ep != ep)
		return mori_log_error(EINVAL, "dispatch: the routing belongs to another handle");
	if (!(args->flags & MORI_EP_REPLAY))
		return mori_ep_check_array("dispatch", "ids", args->ids, args->tokens,
					   args->flags & MORI_EP_IDS_64 ? sizeof(int64_t)
									: sizeof(int32_t));
	if (!routing || routing->tokens < 0)
		return mori_log_error(
			EINVAL, "dispatch: a replay needs the routing of an earlier dispatch");
	if (routing->tokens != args->tokens)
		return mori_log_error(EINVAL, "dispatch: a replay of %d tokens was given %d",
				      routing->tokens, args->tokens);
	return 0;
}

/* A replay changes a routing only through its weights or the mask. */
static bool writes_routing(const struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	return args->routing && (!(args->flags & MORI_EP_REPLAY) || ep->shape.masks ||
				 ep->shape.layout != MORI_EP_FLAT);
}

static int check_order(const struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	if (ep->dispatch.pending)
		return mori_log_error(
			EBUSY, "dispatch: the last one still needs mori_ep_dispatch_receive()");
	if (ep->combine.pending && ep->combine.launch.rank.routes == ep->routes)
		return mori_log_error(
			EBUSY,
			"dispatch: a combine that uses the latest routing still needs mori_ep_combine_receive()");
	if (ep->combine.pending && writes_routing(ep, args) &&
	    ep->combine.launch.rank.routes == args->routing->routes)
		return mori_log_error(
			EBUSY,
			"dispatch: a combine that uses this routing still needs mori_ep_combine_receive()");
	return 0;
}

/* Makes @args' dtype that of the rows which arrive. */
static int check_quant(const struct mori_ep *ep, struct mori_ep_dispatch_args *args,
		       struct mori_quant *quant)
{
	bool fnuz = (args->quant_dtype ? args->quant_dtype : ep->config.dispatch_dtype) ==
		    MORI_DTYPE_FP8_E4M3_FNUZ;
	bool fp8 = args->quant && args->quant != MORI_EP_QUANT_MXFP4;
	int hidden = args->hidden ? args->hidden : ep->config.hidden;
	int err = args->quant || args->scale_format
			  ? mori_ep_quant_of(args->quant, args->scale_format, hidden, quant)
			  : 0;

	if (!err && args->quant_dtype &&
	    (!fp8 || mori_row_format_of(args->quant_dtype) != MORI_FORMAT_FP8))
		return mori_log_error(EINVAL,
				      "dispatch: quant_dtype is the kind of fp8 that quant makes");
	if (err || !args->quant)
		return err;
	if ((args->dtype && args->dtype != MORI_DTYPE_BF16) || args->scales)
		return mori_log_error(EINVAL, "dispatch: quant takes bf16 rows, and no scales");
	if (mori_quant_scale_bytes(*quant, hidden) > ep->shape.scale_bytes)
		return mori_log_error(
			EINVAL,
			"dispatch: quant makes %u bytes of scales, and the config's scale_bytes is %u",
			mori_quant_scale_bytes(*quant, hidden), ep->shape.scale_bytes);
	quant->fnuz = fp8 && fnuz;
	args->dtype = !fp8 ? MORI_DTYPE_FP4 : fnuz ? MORI_DTYPE_FP8_E4M3_FNUZ : MORI_DTYPE_FP8_E4M3;
	return 0;
}

static int check_scales(const struct mori_ep *ep, const struct mori_ep_dispatch_args *args,
			struct mori_quant quant)
{
	bool in_words = args->scale_layout || (quant.kind && quant.scale_format != MORI_SCALE_E8M0);
	int err = mori_check_range("dispatch: scale_layout", args->scale_layout, 0,
				   MORI_EP_SCALES_BY_COLUMN);

	if (err)
		return err;
	if (args->scales && !ep->shape.scale_bytes)
		return mori_log_error(
			EINVAL, "dispatch: there are scales, and the config's scale_bytes is 0");
	if (in_words && ep->shape.scale_bytes % sizeof(uint32_t))
		return mori_log_error(
			EINVAL,
			"dispatch: scales in fp32 or by column need a scale_bytes that is a multiple of 4, not %u",
			ep->shape.scale_bytes);
	return mori_ep_check_array("dispatch", "scales", args->scales, false,
				   in_words ? sizeof(uint32_t) : 1);
}

/* Peers write the receive buffers while this rank still reads its input. */
static int check_not_received(const struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	const void *const inputs[] = { args->rows, args->ids, args->weights, args->scales };
	size_t row_bytes = mori_dtype_bytes(ep->config.dispatch_dtype, ep->config.hidden);

	for (size_t i = 0; i < ARRAY_SIZE(inputs) && args->tokens; i++) {
		size_t offset = (uintptr_t)inputs[i] - (uintptr_t)ep->link.heap;

		if (offset >= ep->link.sync &&
		    offset < ep->shape.rows + ep->shape.capacity * row_bytes)
			return mori_log_error(
				EINVAL,
				"dispatch: an input is one of the buffers that it fills; copy it first");
	}
	return 0;
}

static int check_into(const struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	size_t offset = (uintptr_t)args->into - (uintptr_t)ep->link.heap, end = ep->shmem->heap.end;
	size_t row_bytes = mori_dtype_bytes(args->dtype, args->hidden);
	size_t given = args->tokens * (args->quant ? args->hidden * sizeof(uint16_t) : row_bytes);
	uintptr_t into = (uintptr_t)args->into, rows = (uintptr_t)args->rows;

	if (!args->into)
		return 0;
	if (ep->shape.layout != MORI_EP_FLAT)
		return mori_log_error(EINVAL, "dispatch: into is for the flat layout only");
	if (offset > end || args->into_rows > (end - offset) / row_bytes)
		return mori_log_error(EINVAL, "dispatch: %zu rows at into are not in the heap",
				      args->into_rows);
	if (MAX(into, rows) < MIN(into + args->into_rows * row_bytes, rows + given))
		return mori_log_error(EINVAL, "dispatch: rows overlaps into; copy it first");
	return mori_ep_check_array("dispatch", "into", args->into, true, 16);
}

/* A call's arguments, checked and with the defaults filled in. */
struct request {
	struct mori_ep_dispatch_args args;
	struct mori_quant quant;
};

static int read_request(const struct mori_ep *ep, const struct mori_ep_dispatch_args *given,
			struct request *request)
{
	struct mori_ep_dispatch_args *args = &request->args;
	int err = MORI_SIZED_READ(mori_ep_dispatch_args, grid, args, given);

	request->quant = (struct mori_quant){ 0 };
	if (!err)
		err = check_order(ep, args);
	if (!err && args->flags & ~(MORI_EP_COUNT_EXPERTS | MORI_EP_REPLAY | MORI_EP_IDS_64 |
				    MORI_EP_DENSE_SCALES | MORI_EP_DISPATCH_GRADIENT))
		return mori_log_error(EINVAL, "dispatch: unknown flags in %#x", args->flags);
	if (!err)
		err = mori_check_range("dispatch: tokens", args->tokens, 0, ep->config.max_tokens);
	if (!err)
		err = check_quant(ep, args, &request->quant);
	if (!err)
		err = check_scales(ep, args, request->quant);
	if (!err)
		err = mori_ep_check_row(ep, "dispatch", ep->config.dispatch_dtype, &args->dtype,
					&args->hidden);
	if (!err)
		err = mori_ep_check_array("dispatch", "rows", args->rows, args->tokens,
					  args->quant ? sizeof(uint16_t) : 1);
	if (!err)
		err = mori_ep_check_array("dispatch", "weights", args->weights, false,
					  sizeof(float));
	if (!err)
		err = check_routing(ep, args);
	if (!err)
		err = check_into(ep, args);
	return err ? err : check_not_received(ep, args);
}

static bool are_alike(const struct request *a, const struct request *b)
{
	return a->args.hidden == b->args.hidden && a->args.dtype == b->args.dtype &&
	       a->args.scale_layout == b->args.scale_layout &&
	       a->args.into_rows == b->args.into_rows &&
	       !((a->args.flags ^ b->args.flags) & MORI_EP_DENSE_SCALES) &&
	       !memcmp(&a->quant, &b->quant, sizeof(a->quant));
}

/* The layouts by expert always have their counts. */
static int32_t *slot_counts(const struct mori_ep *ep, unsigned flags)
{
	return flags & MORI_EP_COUNT_EXPERTS && ep->shape.layout == MORI_EP_FLAT ? ep->slot_counts
										 : NULL;
}

/* The order of rows follows from the ids alone, so a replay is a dispatch with the same ids. */
static struct mori_ep_rank rank_args(const struct mori_ep *ep, const struct request *request)
{
	const struct mori_ep_dispatch_args *args = &request->args;
	uint32_t *kept_ids = args->routing ? args->routing->routes + ep->shape.routes.ids : NULL;
	uint32_t parts = args->tokens ? 1 + !!args->weights + 2 * (args->scales || args->quant) : 0;
	/* Dense scales count as further kinds of quantisation, since the header has no bit left. */
	uint32_t kind =
		args->quant +
		(args->quant && args->flags & MORI_EP_DENSE_SCALES ? MORI_EP_QUANT_MXFP4 : 0);
	uint32_t scales = kind << 3 | request->quant.scale_format << 1 | args->scale_layout;
	uint32_t size = mori_dtype_bytes(args->dtype, args->hidden) ^
			(args->flags & MORI_EP_DISPATCH_GRADIENT ? MORI_DISPATCH_GRADIENT_BIT : 0);
	bool replays = args->flags & MORI_EP_REPLAY;

	return (struct mori_ep_rank){
		.link = ep->link,
		.routes = ep->routes,
		.inputs = { args->rows, (const char *)args->weights,
			    replays ? (const char *)kept_ids : (const char *)args->ids,
			    args->scales },
		.tokens = args->tokens,
		.wide_ids = args->flags & MORI_EP_IDS_64 && !replays,
		.kept = writes_routing(ep, args) ? args->routing->routes : NULL,
		.kept_ids = replays ? NULL : kept_ids,
		.slot_counts = slot_counts(ep, args->flags),
		.header = { size | args->dtype << MORI_EP_SIZE_BITS | parts << MORI_EP_PARTS_SHIFT,
			    args->tokens | scales << MORI_EP_SIZE_BITS },
	};
}

static void describe(const struct mori_ep *ep, const struct request *request, int tokens,
		     struct mori_ep_call *call)
{
	const struct mori_ep_dispatch_args *args = &request->args;
	struct mori_ep_shape *shape = &call->shape;
	uint32_t row_bytes = mori_dtype_bytes(args->dtype, args->hidden),
		 slots = ep->shape.top_k * 4;
	uint32_t scale_bytes = args->quant ? mori_quant_scale_bytes(request->quant, args->hidden)
					   : ep->shape.scale_bytes;

	*call = (struct mori_ep_call){
		.shape = ep->shape,
		.row_bytes = args->quant ? args->hidden * sizeof(uint16_t) : row_bytes,
		.quant = request->quant,
		.streaming = mori_ep_streams(ep, tokens, row_bytes),
		.in_heap = { { args->into ? (uint64_t)((char *)args->into - ep->link.heap)
					  : ep->shape.rows,
			       row_bytes },
			     { ep->shape.weights, slots },
			     { ep->shape.ids, slots } },
		/* A GEMM reads whole words of scales, and a stale byte could be NaN. */
		.scale_bytes = MIN(roundup(scale_bytes, sizeof(uint32_t)), ep->shape.scale_bytes),
		.scale_stride = args->scale_layout ? ep->shape.scale_rows * 4 : 4,
	};
	mori_ep_place_records(shape, row_bytes, call->in_slot);
	call->scale_padding = call->scale_bytes - scale_bytes;
	if (args->quant && args->flags & MORI_EP_DENSE_SCALES)
		shape->scale_bytes = call->scale_bytes;
	call->in_heap[MORI_EP_IN_SCALES] =
		(struct mori_ep_array){ shape->scales,
					args->scale_layout ? 4 : shape->scale_bytes };
	if (args->scale_layout && shape->layout == MORI_EP_PADDED)
		call->scale_gap = (uint64_t)shape->scale_bytes * shape->scale_rows -
				  shape->expert_rows * UINT64_C(4);
	if (args->into)
		shape->capacity = shape->expert_rows = MIN(args->into_rows, shape->capacity);
}

static void record_dispatch(struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	ep->latest.made = true;
	ep->latest.into = args->into;
	ep->latest.dense_scales = args->flags & MORI_EP_DENSE_SCALES;
	ep->latest.weighted = args->weights || !args->tokens;
	ep->latest.by_column = args->scale_layout == MORI_EP_SCALES_BY_COLUMN;
	ep->latest.hidden = args->hidden;
	ep->latest.dtype = args->dtype;
	ep->latest.group_rows = 0;
	if (writes_routing(ep, args)) {
		args->routing->tokens = args->tokens;
		args->routing->mask_clears = ep->mask_clears;
	}
}

static int dispatch(struct mori_ep *const *eps, const struct mori_ep_dispatch_args *const *given,
		    int count, unsigned halves, void *stream)
{
	struct request requests[MORI_EP_LAUNCH_RANKS];
	struct mori_ep_rank ranks[MORI_EP_LAUNCH_RANKS];
	struct mori_ep_launched *call;
	int tokens = 0, err = mori_ep_check_launch_group(eps, given, count);

	for (int i = 0; i < count && !err; i++) {
		err = read_request(eps[i], given[i], &requests[i]);
		if (err)
			return err;
		if (!are_alike(&requests[i], &requests[0]))
			return mori_log_error(
				EINVAL,
				"dispatch: the ranks of a launch differ in hidden or dtype, or in their scales' format");
		tokens = MAX(tokens, requests[i].args.tokens);
		ranks[i] = rank_args(eps[i], &requests[i]);
	}
	if (err || count < 1)
		return err;
	call = &eps[0]->dispatch;
	describe(eps[0], &requests[0], tokens, &call->launch.call);
	err = mori_ep_plan_call(eps[0], MORI_EP_KIND_DISPATCH, requests[0].args.grid, call);
	if (err)
		return err;
	/* A rank that pushes has no work but its own tokens, and its plan. */
	if (eps[0]->shape.pushes)
		call->run.blocks = MIN(call->run.blocks, tokens + 1);
	err = mori_ep_enqueue(eps[0], call, ranks, count, call->run.blocks, halves, stream);
	for (int i = 0; i < count && !err; i++)
		record_dispatch(eps[i], &requests[i].args);
	return err;
}

int mori_ep_dispatch(struct mori_ep *ep, const struct mori_ep_dispatch_args *args, void *stream)
{
	return dispatch(&ep, &args, 1, MORI_EP_SEND | MORI_EP_RECEIVE, stream);
}

int mori_ep_dispatch_together(struct mori_ep *const *eps,
			      const struct mori_ep_dispatch_args *const *args, int count,
			      void *stream)
{
	return dispatch(eps, args, count, MORI_EP_SEND | MORI_EP_RECEIVE, stream);
}

int mori_ep_dispatch_send(struct mori_ep *ep, const struct mori_ep_dispatch_args *args,
			  void *stream)
{
	return dispatch(&ep, &args, 1, MORI_EP_SEND, stream);
}

int mori_ep_reweigh(struct mori_ep *ep, const struct mori_ep_combine_args *args, void *stream)
{
	/* Every dispatch packs a row, so a token's first weight stands in for one. */
	const struct request request = { .args = { .tokens = args->tokens,
						   .hidden = 1,
						   .dtype = MORI_DTYPE_F32,
						   .rows = args->slot_weights,
						   .ids = (int32_t *)args->routing->routes +
							  ep->shape.routes.ids } };
	struct mori_ep_rank rank = rank_args(ep, &request);
	struct mori_ep_launched call;
	int err = mori_ep_plan_run(ep, MORI_K_DISPATCH, args->grid, &call.run);

	rank.routes = args->routing->routes;
	rank.slot_ids = args->slot_ids;
	rank.slot_weights = args->slot_weights;
	describe(ep, &request, args->tokens, &call.launch.call);
	call.launch.call.weighs = true;
	call.launch.call.wide_slot_ids = args->flags & MORI_EP_SLOT_IDS_64;
	return err ? err
		   : mori_ep_enqueue(ep, &call, &rank, 1, call.run.blocks,
				     MORI_EP_SEND | MORI_EP_RECEIVE, stream);
}

int mori_ep_dispatch_receive(struct mori_ep *ep, unsigned flags, void *stream)
{
	if (!ep)
		return mori_ep_check_health(ep);
	if (flags & ~MORI_EP_COUNT_EXPERTS)
		return mori_log_error(EINVAL, "dispatch: unknown flags in %#x", flags);
	if (flags)
		ep->dispatch.launch.rank.slot_counts = slot_counts(ep, flags);
	/* Pushed rows are in place, so this half only waits. */
	if (ep->shape.pushes)
		ep->dispatch.run.blocks = 1;
	return mori_ep_receive(ep, &ep->dispatch, "dispatch", stream);
}
