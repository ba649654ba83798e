#include "bench/ep/member.h"

#include <stdlib.h>

#include "runtime/base/log.h"

#define ALIGNMENT 256

/* Before there is a handle to ask, this is an estimate. */
static size_t capacity_of(const struct mori_ep_member *member)
{
	const struct mori_ep_plan *plan = member->plan;
	const struct mori_ep_config *config = &plan->config;
	size_t rows = (size_t)plan->ranks * config->max_tokens;

	if (member->ep)
		return member->buffers.capacity;
	if (config->layout == MORI_EP_LAYOUT_PADDED)
		return config->local_experts * mori_ep_expert_rows(plan);
	if (config->layout == MORI_EP_LAYOUT_EXPERT)
		rows = rows * MIN(config->top_k, config->local_experts) +
		       (size_t)config->local_experts * MAX(config->expert_alignment - 1, 0);
	return config->max_received ? MIN(rows, (size_t)config->max_received) : rows;
}

static void *carve(const struct mori_ep_member *member, size_t *used, size_t rows,
		   enum mori_ep_field field)
{
	size_t start = *used, bytes = rows * mori_ep_field_bytes(member->plan, field);

	*used += roundup(bytes, ALIGNMENT);
	return member->arrays && bytes ? member->arrays + start : NULL;
}

/* Fills in the calls' arguments, and returns the size of the arrays. */
static size_t lay_out(struct mori_ep_member *member)
{
	const struct mori_ep_plan *plan = member->plan;
	size_t used = 0, tokens = plan->config.max_tokens;

	member->dispatch = (struct mori_ep_dispatch_args){
		.size = sizeof(member->dispatch),
		.flags = plan->count_experts ? MORI_EP_COUNT_EXPERTS : 0,
		.grid = plan->dispatch_grid,
		.dtype = plan->quant ? MORI_DTYPE_BF16 : 0,
		.quant = plan->quant,
		.quant_dtype = plan->quant && plan->quant != MORI_EP_QUANT_MXFP4
				       ? mori_ep_row_dtype(plan)
				       : 0,
		.scale_format = plan->scale_format,
		.scale_layout = plan->scale_layout,
	};
	member->combine = (struct mori_ep_combine_args){
		.size = sizeof(member->combine),
		.flags = (plan->zero_copy ? MORI_EP_ZERO_COPY : 0) |
			 (plan->sum_weights ? MORI_EP_SUM_WEIGHTS : 0),
		.wire = plan->wire,
		.wire_dtype = plan->wire_dtype,
		.weights = member->buffers.weights,
		.grid = plan->combine_grid,
	};
	member->dispatch.rows = carve(member, &used, tokens, MORI_EP_FIELD_INPUT);
	member->dispatch.ids = carve(member, &used, tokens, MORI_EP_FIELD_IDS);
	member->dispatch.weights = carve(member, &used, tokens, MORI_EP_FIELD_WEIGHTS);
	member->dispatch.scales =
		carve(member, &used, plan->quant ? 0 : tokens, MORI_EP_FIELD_SCALES);
	member->combine.rows =
		plan->zero_copy ? member->buffers.results
				: carve(member, &used, capacity_of(member), MORI_EP_FIELD_RESULT);
	member->combine.out = carve(member, &used, tokens, MORI_EP_FIELD_SUM);
	member->combine.out_weights = carve(member, &used, tokens, MORI_EP_FIELD_WEIGHT_SUM);
	return used;
}

size_t mori_ep_member_bytes(const struct mori_ep_plan *plan)
{
	return lay_out(&(struct mori_ep_member){ .plan = plan });
}

int mori_ep_member_init(struct mori_ep_member *member, const struct mori_ep_plan *plan)
{
	int err = mori_ep_create(member->shmem, &plan->config, &member->ep);

	member->plan = plan;
	member->buffers.size = sizeof(member->buffers);
	if (!err)
		err = mori_ep_get_buffers(member->ep, &member->buffers);
	if (!err)
		err = mori_gpu_alloc(member->gpu, MORI_GPU_MEMORY_DEVICE,
				     mori_ep_member_bytes(plan), (void **)&member->arrays);
	if (err)
		return err;
	lay_out(member);
	member->checker = mori_ep_checker_create(member);
	return member->checker ? 0
			       : mori_log_errno(ENOMEM, "rank %d: make room to check results",
						member->rank);
}

void mori_ep_member_release(struct mori_ep_member *member)
{
	mori_gpu_free(member->gpu, MORI_GPU_MEMORY_DEVICE, member->arrays);
	mori_ep_destroy(member->ep);
	free(member->checker);
	member->ep = NULL;
	member->arrays = NULL;
	member->checker = NULL;
}

int mori_ep_member_begin(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream)
{
	bool split = member->plan->split;

	if (phase == MORI_EP_DISPATCH)
		return (split ? mori_ep_dispatch_send
			      : mori_ep_dispatch)(member->ep, &member->dispatch, stream);
	return (split ? mori_ep_combine_send : mori_ep_combine)(member->ep, &member->combine,
								stream);
}

int mori_ep_member_end(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream)
{
	if (!member->plan->split)
		return 0;
	return phase == MORI_EP_DISPATCH ? mori_ep_dispatch_receive(member->ep, 0, stream)
					 : mori_ep_combine_receive(member->ep, stream);
}

int mori_ep_member_call(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream)
{
	int err = mori_ep_member_begin(member, phase, stream);

	return err ? err : mori_ep_member_end(member, phase, stream);
}
