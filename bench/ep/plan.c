#include "bench/ep/plan.h"

#include "runtime/ep/ep.h"

bool mori_ep_is_direct(const struct mori_ep_plan *plan)
{
	struct mori_ep_job job = { plan->ranks, mori_ep_node_ranks(plan), plan->rail_only };
	struct mori_ep_config config = plan->config;

	return !mori_ep_resolve_config(&config, job) && mori_ep_goes_direct(&config, job);
}

size_t mori_ep_expert_rows(const struct mori_ep_plan *plan)
{
	return plan->config.expert_rows ? (size_t)plan->config.expert_rows
					: (size_t)plan->ranks * plan->config.max_tokens;
}

int mori_ep_quant_block(enum mori_ep_quant quant)
{
	return quant == MORI_EP_QUANT_FP8_BLOCKWISE ? 128 : 32;
}

enum mori_dtype mori_ep_row_dtype(const struct mori_ep_plan *plan)
{
	if (!plan->quant)
		return plan->config.dispatch_dtype;
	if (plan->quant == MORI_EP_QUANT_MXFP4)
		return MORI_DTYPE_FP4;
	return plan->quant_dtype ? plan->quant_dtype : MORI_DTYPE_FP8_E4M3;
}

size_t mori_ep_own_scale_bytes(const struct mori_ep_plan *plan)
{
	bool floats = plan->quant == MORI_EP_QUANT_FP8_BLOCKWISE &&
		      plan->scale_format != MORI_EP_SCALE_E8M0;

	if (!plan->quant)
		return plan->config.scale_bytes;
	return howmany(plan->config.hidden, mori_ep_quant_block(plan->quant)) *
	       (floats ? sizeof(float) : 1);
}

void mori_ep_plan_quant_room(struct mori_ep_plan *plan)
{
	if (!plan->quant)
		return;
	plan->config.dispatch_dtype = mori_ep_row_dtype(plan);
	plan->config.scale_bytes = roundup(mori_ep_own_scale_bytes(plan), 4);
}
