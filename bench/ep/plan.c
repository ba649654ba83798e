#include "bench/ep/plan.h"

#include "runtime/base/util.h"

#define MOST_HEAP_FOR_DIRECT ((size_t)2 << 30)

bool mori_ep_is_direct(const struct mori_ep_plan *plan)
{
	struct mori_ep_plan relay = *plan, direct = *plan;
	size_t relay_bytes, direct_bytes;

	if (plan->config.path != MORI_EP_PATH_AUTO)
		return plan->config.path == MORI_EP_PATH_DIRECT;
	relay.config.path = MORI_EP_PATH_RELAY;
	direct.config.path = MORI_EP_PATH_DIRECT;
	return plan->config.mask_late_ranks && !plan->rail_only &&
	       !mori_ep_plan_heap_bytes(&relay, &relay_bytes) &&
	       !mori_ep_plan_heap_bytes(&direct, &direct_bytes) &&
	       direct_bytes <= relay_bytes + MOST_HEAP_FOR_DIRECT;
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
