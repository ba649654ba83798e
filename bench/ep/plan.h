/* The shape of a dispatch and combine workload. */
#ifndef MORI_BENCH_EP_PLAN_H
#define MORI_BENCH_EP_PLAN_H

#include <mori/ep.h>
#include <stdbool.h>

enum mori_ep_pattern {
	MORI_EP_RANDOM, /* top_k different experts, while there are that many */
	MORI_EP_ROUND_ROBIN,
	MORI_EP_REMOTE_ROUND_ROBIN, /* never the token's own rank */
	MORI_EP_SPREAD,		    /* each slot on another rank */
	MORI_EP_ALL_TO_ONE,
};

struct mori_ep_plan {
	int ranks;
	int node_ranks; /* 0 if all are on one node */
	struct mori_ep_config config;
	enum mori_ep_pattern pattern;
	enum mori_ep_wire wire;
	enum mori_dtype wire_dtype;
	bool zero_copy, sum_weights, count_experts, split;
	bool ragged; /* ranks have different numbers of tokens, some none, and some slots are -1 */
	struct mori_ep_grid dispatch_grid, combine_grid;
	uint64_t seed;
};

static inline int mori_ep_node_ranks(const struct mori_ep_plan *plan)
{
	return plan->node_ranks ? plan->node_ranks : plan->ranks;
}

static inline bool mori_ep_is_multi_node(const struct mori_ep_plan *plan)
{
	return mori_ep_node_ranks(plan) < plan->ranks;
}

static inline int mori_ep_plan_heap_bytes(const struct mori_ep_plan *plan, size_t *bytes)
{
	return mori_ep_heap_bytes_across(&plan->config, plan->ranks, mori_ep_node_ranks(plan),
					 bytes);
}

static inline size_t mori_ep_row_bytes(const struct mori_ep_plan *plan)
{
	return mori_dtype_bytes(plan->config.dispatch_dtype, plan->config.hidden);
}

static inline size_t mori_ep_result_bytes(const struct mori_ep_plan *plan)
{
	return mori_dtype_bytes(plan->config.combine_dtype, plan->config.hidden);
}

#endif
