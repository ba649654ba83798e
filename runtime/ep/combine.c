#include "runtime/ep/ep.h"

static int check_mode(const struct mori_ep *ep, struct mori_ep_combine_args *args)
{
	bool zero_copy = args->flags & MORI_EP_ZERO_COPY;

	if (!args->wire_dtype)
		args->wire_dtype = MORI_DTYPE_FP8_E4M3;
	if (args->flags & ~(MORI_EP_ZERO_COPY | MORI_EP_SUM_WEIGHTS | MORI_EP_WEIGH |
			    MORI_EP_SLOT_IDS_64 | MORI_EP_COMBINE_GRADIENT))
		return mori_log_error(EINVAL, "combine: unknown flags in %#x", args->flags);
	if (mori_row_format_of(args->dtype) == MORI_FORMATS)
		return mori_log_error(EINVAL, "combine: %s rows cannot be added",
				      mori_dtype_name(args->dtype));
	if (zero_copy ? !ep->shape.results : !ep->shape.staged_rows)
		return mori_log_error(EINVAL, "combine: the config's combine_modes leaves out %s",
				      zero_copy ? "zero-copy" : "external buffers");
	if (zero_copy && args->rows && args->rows != ep->link.heap + ep->shape.results)
		return mori_log_error(
			EINVAL, "combine: with zero-copy, rows is NULL or the buffers' results");
	if ((unsigned)args->wire > MORI_EP_WIRE_FP4_BLOCKWISE ||
	    mori_row_format_of(args->wire_dtype) != MORI_FORMAT_FP8)
		return mori_log_error(
			EINVAL,
			"combine: wire is not an enum mori_ep_wire, or wire_dtype no kind of fp8");
	if (args->wire && (zero_copy || args->dtype != MORI_DTYPE_BF16))
		return mori_log_error(
			EINVAL,
			"combine: fp8 or fp4 on the wire needs bf16 rows in an external buffer");
	return 0;
}

static int check_order(const struct mori_ep *ep, const struct mori_ep_combine_args *args)
{
	const struct mori_ep_routing *routing = args->routing;

	if (ep->combine.pending)
		return mori_log_error(
			EBUSY, "combine: the last one still needs mori_ep_combine_receive()");
	if (routing && routing->ep != ep)
		return mori_log_error(EINVAL, "combine: the routing belongs to another handle");
	if (routing ? routing->tokens < 0 : !ep->latest.made)
		return mori_log_error(EINVAL, "combine: there is no dispatch to answer");
	/* A rank that was masked at that dispatch has no rows to return. */
	if (routing && routing->mask_clears != ep->mask_clears)
		return mori_log_error(EINVAL,
				      "combine: the routing is from before the mask was cleared");
	if (ep->dispatch.pending && (!routing || routing->routes == ep->dispatch.launch.rank.kept))
		return mori_log_error(
			EBUSY, "combine: its dispatch still needs mori_ep_dispatch_receive()");
	if (routing && routing->tokens != args->tokens)
		return mori_log_error(EINVAL,
				      "combine was given %d tokens, and its dispatch had %d",
				      args->tokens, routing->tokens);
	return mori_check_range("combine: tokens", args->tokens, 0, ep->config.max_tokens);
}

static int check_weighing(const struct mori_ep *ep, const struct mori_ep_combine_args *args)
{
	size_t id_bytes = args->flags & MORI_EP_SLOT_IDS_64 ? sizeof(int64_t) : sizeof(int32_t);
	int err;

	if (ep->shape.layout == MORI_EP_FLAT)
		return mori_log_error(EINVAL, "combine: MORI_EP_WEIGH needs a layout by expert");
	if (ep->shape.groups > 1 && !args->routing)
		return mori_log_error(EINVAL,
				      "combine: across nodes, MORI_EP_WEIGH needs a routing");
	if (ep->shape.groups > 1 && ep->dispatch.pending)
		return mori_log_error(
			EBUSY,
			"combine: across nodes, MORI_EP_WEIGH cannot come between the halves of a dispatch");
	err = mori_ep_check_array("combine", "slot_ids", args->slot_ids, args->tokens, id_bytes);
	return err ? err
		   : mori_ep_check_array("combine", "slot_weights", args->slot_weights,
					 args->tokens, sizeof(float));
}

/* Only the device knows how many rows arrived, so inputs are needed even if there may be none. */
static int read_args(const struct mori_ep *ep, const struct mori_ep_combine_args *given,
		     struct mori_ep_combine_args *args)
{
	int err = MORI_SIZED_READ(mori_ep_combine_args, grid, args, given);
	bool weights = args->flags & MORI_EP_SUM_WEIGHTS;

	if (!err)
		err = mori_ep_check_row(ep, "combine", ep->config.combine_dtype, &args->dtype,
					&args->hidden);
	if (!err)
		err = check_mode(ep, args);
	if (!err)
		err = check_order(ep, args);
	if (!err && args->flags & MORI_EP_WEIGH)
		err = check_weighing(ep, args);
	if (!err)
		err = mori_ep_check_array("combine", "rows", args->rows,
					  !(args->flags & MORI_EP_ZERO_COPY), 1);
	if (!err)
		err = mori_ep_check_array("combine", "out", args->out, args->tokens, 1);
	if (!err)
		err = mori_ep_check_array("combine", "weights", args->weights, weights,
					  sizeof(float));
	if (!err)
		err = mori_ep_check_array("combine", "out_weights", args->out_weights,
					  weights && args->tokens, sizeof(float));
	return err;
}

static bool is_fnuz(const struct mori_ep_combine_args *args)
{
	return (args->wire ? args->wire_dtype : args->dtype) == MORI_DTYPE_FP8_E4M3_FNUZ;
}

static uint32_t signature_of(const struct mori_ep_combine_args *args)
{
	bool fnuz = is_fnuz(args) && args->wire != MORI_EP_WIRE_FP4_BLOCKWISE;
	/* The kernel's digest is twice an odd multiple, so only its top bit changes. */
	uint32_t gradient =
		args->flags & MORI_EP_COMBINE_GRADIENT ? MORI_COMBINE_GRADIENT_BIT / 2 : 0;

	return ((uint32_t)args->hidden << 7 ^ gradient) | mori_row_format_of(args->dtype) << 5 |
	       args->wire << 3 | fnuz << 2 |
	       (args->flags & (MORI_EP_ZERO_COPY | MORI_EP_SUM_WEIGHTS));
}

/* Only what leaves the group goes on the wire, unless there is only one group. */
static void describe(const struct mori_ep *ep, const struct mori_ep_combine_args *args,
		     struct mori_ep_call *call)
{
	const struct mori_ep_shape *shape = &ep->shape;
	struct mori_quant wire = mori_ep_wire_of(args->wire, is_fnuz(args));
	uint32_t row_bytes = mori_dtype_bytes(args->dtype, args->hidden), slots = shape->top_k * 4;
	bool external = !(args->flags & MORI_EP_ZERO_COPY),
	     weights = args->flags & MORI_EP_SUM_WEIGHTS;
	bool spans = shape->groups > 1, shares = !spans || shape->group_ranks > 1;

	*call = (struct mori_ep_call){
		.shape = *shape,
		.row_bytes = row_bytes,
		.quant = wire,
		.streaming = mori_ep_streams(ep, args->tokens, row_bytes),
		.weighs = args->flags & MORI_EP_WEIGH,
		.wide_slot_ids = args->flags & MORI_EP_SLOT_IDS_64,
		.in_heap = { { !external ? shape->results
			       : shares	 ? shape->staged_rows
					 : 0,
			       spans ? row_bytes : mori_wire_bytes(wire, row_bytes) },
			     { shares ? shape->staged_weights : 0, slots } },
		.format = mori_row_format_of(args->dtype),
		.signature = signature_of(args),
		.external = external,
		.with_weights = weights,
		.fnuz = is_fnuz(args),
		.stages = { external && shares, weights && shares },
	};
	mori_ep_place_sums(shape, mori_wire_bytes(wire, row_bytes), weights, call->in_slot);
}

static struct mori_ep_rank rank_args(const struct mori_ep *ep,
				     const struct mori_ep_combine_args *args)
{
	const struct mori_ep_routing *routing = args->routing;

	return (struct mori_ep_rank){
		.link = ep->link,
		.routes = routing ? routing->routes : ep->routes,
		.returns = routing ? routing->routes + ep->shape.routes.returns
				   : (const uint32_t *)(ep->link.heap + ep->shape.returns),
		.inputs = { args->rows, (const char *)args->weights },
		.outputs = { args->out, (char *)args->out_weights },
		.slot_ids = args->slot_ids,
		.slot_weights = args->slot_weights,
		.tokens = args->tokens,
		.rows_given = ep->shape.capacity - MIN(args->rows_lacking, ep->shape.capacity),
	};
}

static int combine(struct mori_ep *const *eps, const struct mori_ep_combine_args *const *given,
		   int count, unsigned halves, void *stream)
{
	struct mori_ep_combine_args args[MORI_EP_LAUNCH_RANKS];
	struct mori_ep_rank ranks[MORI_EP_LAUNCH_RANKS];
	struct mori_ep_launched *call;
	int err = mori_ep_check_launch_group(eps, given, count);
	bool only_flags;

	for (int i = 0; i < count && !err; i++) {
		err = read_args(eps[i], given[i], &args[i]);
		if (err)
			return err;
		if (signature_of(&args[i]) != signature_of(args) || args[i].flags != args->flags)
			return mori_log_error(
				EINVAL,
				"combine: the ranks of a launch differ in size, type or mode");
		ranks[i] = rank_args(eps[i], &args[i]);
	}
	if (err || count < 1)
		return err;
	call = &eps[0]->combine;
	describe(eps[0], args, &call->launch.call);
	err = mori_ep_plan_call(eps[0], MORI_EP_KIND_COMBINE, args->grid, call);
	if (!err && args->flags & MORI_EP_WEIGH && eps[0]->shape.groups > 1)
		err = count > 1
			      ? mori_log_error(
					EINVAL,
					"combine: across nodes, MORI_EP_WEIGH takes a launch for each rank")
			      : mori_ep_reweigh(eps[0], args, stream);
	if (err)
		return err;
	/* Nothing is staged or added in such a sending half. */
	only_flags = halves == MORI_EP_SEND && eps[0]->shape.groups == 1 &&
		     (args->flags & (MORI_EP_ZERO_COPY | MORI_EP_SUM_WEIGHTS)) == MORI_EP_ZERO_COPY;
	err = mori_ep_enqueue(eps[0], call, ranks, count, only_flags ? 1 : call->run.blocks, halves,
			      stream);
	/* Not sooner: a rank that left the round there would be out of step with its peers. */
	for (int i = 0; i < count && !err && halves & MORI_EP_RECEIVE; i++)
		err = mori_ep_report_bad_ids(eps[i]);
	return err;
}

int mori_ep_combine(struct mori_ep *ep, const struct mori_ep_combine_args *args, void *stream)
{
	return combine(&ep, &args, 1, MORI_EP_SEND | MORI_EP_RECEIVE, stream);
}

int mori_ep_combine_together(struct mori_ep *const *eps,
			     const struct mori_ep_combine_args *const *args, int count,
			     void *stream)
{
	return combine(eps, args, count, MORI_EP_SEND | MORI_EP_RECEIVE, stream);
}

int mori_ep_combine_send(struct mori_ep *ep, const struct mori_ep_combine_args *args, void *stream)
{
	return combine(&ep, &args, 1, MORI_EP_SEND, stream);
}

int mori_ep_combine_receive(struct mori_ep *ep, void *stream)
{
	int err = ep ? mori_ep_receive(ep, &ep->combine, "combine", stream)
		     : mori_ep_check_health(ep);

	return err || !ep ? err : mori_ep_report_bad_ids(ep);
}
