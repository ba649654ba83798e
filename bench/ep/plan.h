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
	MORI_EP_REPEATING, /* at random, and a token often names an expert again */
};

struct mori_ep_plan {
	int ranks;
	int node_ranks; /* 0 if all are on one node */
	bool rail_only; /* as the job's network is */
	struct mori_ep_config config;
	enum mori_ep_pattern pattern;
	enum mori_ep_quant quant;
	enum mori_ep_scale_format scale_format;
	enum mori_ep_scale_layout scale_layout;
	enum mori_ep_wire wire;
	enum mori_dtype quant_dtype, wire_dtype; /* kinds of fp8; default: E4M3 */
	bool zero_copy, sum_weights, count_experts, split;
	bool unweighted; /* dispatch sends no weights */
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

static inline bool mori_ep_is_by_expert(const struct mori_ep_plan *plan)
{
	return plan->config.layout != MORI_EP_LAYOUT_FLAT;
}

/** mori_ep_is_direct() - whether tokens reach other nodes' ranks with no relay */
bool mori_ep_is_direct(const struct mori_ep_plan *plan);

/** mori_ep_expert_rows() - the room for each expert in the padded layout */
size_t mori_ep_expert_rows(const struct mori_ep_plan *plan);

/** mori_ep_quant_block() - the elements that share a scale */
int mori_ep_quant_block(enum mori_ep_quant quant);

/** mori_ep_row_dtype() - the type of the rows that arrive */
enum mori_dtype mori_ep_row_dtype(const struct mori_ep_plan *plan);

/** mori_ep_own_scale_bytes() - the bytes of a row's scales that dispatch fills */
size_t mori_ep_own_scale_bytes(const struct mori_ep_plan *plan);

/** mori_ep_plan_quant_room() - size the config's rows and scales for the plan's quant */
void mori_ep_plan_quant_room(struct mori_ep_plan *plan);

static inline size_t mori_ep_row_bytes(const struct mori_ep_plan *plan)
{
	return mori_dtype_bytes(mori_ep_row_dtype(plan), plan->config.hidden);
}

static inline size_t mori_ep_input_bytes(const struct mori_ep_plan *plan)
{
	return plan->quant ? mori_dtype_bytes(MORI_DTYPE_BF16, plan->config.hidden)
			   : mori_ep_row_bytes(plan);
}

static inline size_t mori_ep_result_bytes(const struct mori_ep_plan *plan)
{
	return mori_dtype_bytes(plan->config.combine_dtype, plan->config.hidden);
}

#endif
