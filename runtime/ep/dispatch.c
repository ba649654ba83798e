#include "runtime/ep/ep.h"

static int check_routing(const struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	const struct mori_ep_routing *routing = args->routing;

	if (routing && routing->ep != ep)
		return mori_log_error(EINVAL, "dispatch: the routing belongs to another handle");
	if (!(args->flags & MORI_EP_REPLAY))
		return mori_ep_check_array("dispatch", "ids", args->ids, args->tokens,
					   sizeof(int32_t));
	if (!routing || routing->tokens < 0)
		return mori_log_error(
			EINVAL, "dispatch: a replay needs the routing of an earlier dispatch");
	if (routing->tokens != args->tokens)
		return mori_log_error(EINVAL, "dispatch: a replay of %d tokens was given %d",
				      routing->tokens, args->tokens);
	return 0;
}

static int read_args(const struct mori_ep *ep, const struct mori_ep_dispatch_args *given,
		     struct mori_ep_dispatch_args *args)
{
	int err = MORI_SIZED_READ(mori_ep_dispatch_args, grid, args, given);

	if (err)
		return err;
	if (ep->dispatching)
		return mori_log_error(
			EBUSY, "dispatch: the last one still needs mori_ep_dispatch_receive()");
	if (ep->combining && ep->combine.ranks[0].routes.places == ep->routes.places)
		return mori_log_error(
			EBUSY,
			"dispatch: a combine that uses the latest routing still needs mori_ep_combine_receive()");
	if (ep->combining && args->routing && !(args->flags & MORI_EP_REPLAY) &&
	    ep->combine.ranks[0].routes.places == args->routing->routes.places)
		return mori_log_error(
			EBUSY,
			"dispatch: a combine that uses this routing still needs mori_ep_combine_receive()");
	if (args->flags & ~(MORI_EP_COUNT_EXPERTS | MORI_EP_REPLAY))
		return mori_log_error(EINVAL, "dispatch: unknown flags in %#x", args->flags);
	if (args->scales && !ep->shape.scale_bytes)
		return mori_log_error(
			EINVAL, "dispatch: there are scales, and the config's scale_bytes is 0");
	err = mori_check_range("dispatch: tokens", args->tokens, 0, ep->config.max_tokens);
	if (!err)
		err = mori_ep_check_row(ep, "dispatch", ep->config.dispatch_dtype, &args->dtype,
					&args->hidden);
	if (!err)
		err = mori_ep_check_array("dispatch", "rows", args->rows, args->tokens, 1);
	if (!err)
		err = mori_ep_check_array("dispatch", "weights", args->weights, false,
					  sizeof(float));
	return err ? err : check_routing(ep, args);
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

/* The order of rows follows from the ids alone, so a replay is a dispatch with the same ids. */
static struct mori_ep_dispatch_rank rank_args(const struct mori_ep *ep,
					      const struct mori_ep_dispatch_args *args)
{
	struct mori_ep_dispatch_rank rank = {
		.link = ep->link,
		.routes = ep->routes,
		.rows = args->rows,
		.weights = (const char *)args->weights,
		.scales = args->scales,
		.ids = args->ids,
		.expert_counts = args->flags & MORI_EP_COUNT_EXPERTS ? ep->expert_counts : NULL,
		.tokens = args->tokens,
	};

	if (args->routing && args->flags & MORI_EP_REPLAY)
		rank.ids = args->routing->routes.ids;
	else if (args->routing)
		rank.kept = args->routing->routes;
	return rank;
}

static void record_dispatch(struct mori_ep *ep, const struct mori_ep_dispatch_args *args)
{
	ep->latest.made = true;
	ep->latest.weighted = args->weights || !args->tokens;
	ep->latest.hidden = args->hidden;
	ep->latest.dtype = args->dtype;
	ep->latest.group_rows = 0;
	if (args->routing && !(args->flags & MORI_EP_REPLAY)) {
		args->routing->tokens = args->tokens;
		args->routing->mask_clears = ep->mask_clears;
	}
}

static int dispatch(struct mori_ep *const *eps, const struct mori_ep_dispatch_args *const *given,
		    int count, unsigned halves, void *stream)
{
	struct mori_ep_dispatch_args args[MORI_EP_LAUNCH_RANKS];
	struct mori_ep_dispatch_launch *launch;
	struct mori_ep *first;
	int largest_batch = 1, err = mori_ep_check_launch_group(eps, given, count);

	for (int i = 0; i < count && !err; i++) {
		err = read_args(eps[i], given[i], &args[i]);
		if (!err)
			err = check_not_received(eps[i], &args[i]);
		if (!err && (args[i].hidden != args[0].hidden || args[i].dtype != args[0].dtype))
			err = mori_log_error(
				EINVAL,
				"dispatch: the ranks of a launch differ in hidden or dtype");
	}
	if (err || count < 1)
		return err;
	first = eps[0];
	launch = &first->dispatch;
	err = mori_ep_plan_run(first, MORI_K_DISPATCH, args[0].grid, &first->dispatch_run);
	if (err)
		return err;
	for (int i = 0; i < count; i++) {
		launch->ranks[i] = rank_args(eps[i], &args[i]);
		largest_batch = MAX(largest_batch, args[i].tokens);
	}
	/* On one node, a block takes whole tokens. */
	if (!first->shape.net.words)
		first->dispatch_run.blocks = MIN(first->dispatch_run.blocks, largest_batch);
	launch->shape = first->shape;
	launch->blocks = first->dispatch_run.blocks;
	launch->halves = halves;
	launch->row_bytes = mori_dtype_bytes(args[0].dtype, args[0].hidden);
	launch->dtype = args[0].dtype;
	launch->streaming = mori_ep_streams(first, largest_batch, launch->row_bytes);
	err = mori_ep_launch(first, first->dispatch_run, count, launch, stream);
	for (int i = 0; i < count && !err; i++)
		record_dispatch(eps[i], &args[i]);
	first->dispatching = !err && halves == MORI_EP_SEND;
	return mori_ep_end_call(first, err, halves, stream);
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

int mori_ep_dispatch_receive(struct mori_ep *ep, unsigned flags, void *stream)
{
	int err, failure = mori_ep_check_health(ep);

	if (!ep || (failure && !ep->dispatching))
		return failure;
	if (!ep->dispatching)
		return mori_log_error(
			EINVAL, "mori_ep_dispatch_receive() must follow mori_ep_dispatch_send()");
	if (flags & ~MORI_EP_COUNT_EXPERTS)
		return mori_log_error(EINVAL, "dispatch: unknown flags in %#x", flags);
	if (flags)
		ep->dispatch.ranks[0].expert_counts = ep->expert_counts;
	ep->dispatch.halves = MORI_EP_RECEIVE;
	/* On one node, the rows are in place, and this half only waits. */
	if (!ep->shape.net.words)
		ep->dispatch.blocks = ep->dispatch_run.blocks = 1;
	/* Even after a failure: this half is what sets the count to 0. */
	err = mori_ep_launch(ep, ep->dispatch_run, 1, &ep->dispatch, stream);
	ep->dispatching = err;
	err = mori_ep_end_call(ep, err, MORI_EP_RECEIVE, stream);
	return err ? err : failure;
}
