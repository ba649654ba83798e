/* bench-ep's options: from the command line or another node, and the plan that they ask for. */
#ifndef MORI_COMMANDS_SHARED_BENCH_EP_OPTIONS_H
#define MORI_COMMANDS_SHARED_BENCH_EP_OPTIONS_H

#include "bench/ep/plan.h"
#include "cli/commands/shared/bench_ep_nodes.h"

#define MORI_NOT_GIVEN (-1)

enum mori_ep_device {
	MORI_EP_ON_AUTO,
	MORI_EP_ON_CPU,
	MORI_EP_ON_GPU
};
enum mori_ep_launch_kind {
	MORI_EP_LAUNCH_AUTO,
	MORI_EP_LAUNCH_PROCESSES,
	MORI_EP_LAUNCH_THREADS
};

/* Numbers and indices of choices. One whose default depends on others may be MORI_NOT_GIVEN. */
struct mori_ep_options {
	int command, ranks, device, launch, tokens, hidden, local_experts, top_k, pattern;
	int dtype, combine_dtype, wire, zero_copy, scale_dim, scale_size, max_received;
	int node_ranks, mode, path, quant, scale_format, scale_layout;
	int layout, expert_alignment, expert_rows;
	int count_experts, sum_weights, split, mask;
	int dispatch_blocks, dispatch_waves, combine_blocks, combine_waves;
	int warmup, rounds, replays, graph, flush, verify, slow_rank, seed, json;
	double timeout;
	const char *trace_path;
	struct mori_targets targets;
	struct mori_channel *agent; /* of a worker, which sends its reports there; or NULL */
};

static inline int mori_given_or(int value, int fallback)
{
	return value == MORI_NOT_GIVEN ? fallback : value;
}

/** mori_ep_options_read() - parse the command line; exits after wrong usage */
void mori_ep_options_read(int argc, char **argv, struct mori_ep_options *options);

/** mori_ep_options_to_json() - what a worker needs of @options */
json_t *mori_ep_options_to_json(struct mori_ep_options *options);
/** mori_ep_options_from_json() - false, after a complaint, if a value is out of range */
bool mori_ep_options_from_json(const json_t *values, struct mori_ep_options *options);

struct mori_ep_plan mori_ep_options_plan(const struct mori_ep_options *options,
					 enum mori_device_kind kind);

#endif
