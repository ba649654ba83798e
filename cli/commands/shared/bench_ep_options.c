#include "cli/commands/shared/bench_ep_options.h"

#include <stdlib.h>

#include "cli/report/bench_ep.h"
#include "cli/util/command.h"
#include "kernels/ep/args.h"
#include "runtime/shmem/shmem.h"

#define DEFAULT_EXPERTS 256

static const char *const devices[] = { "auto", "cpu", "gpu", NULL };
static const char *const launches[] = { "auto", "processes", "threads", NULL };
/* In the order of enum mori_dtype, which starts at 1. */
#define DTYPE(choice) ((choice) + 1)
static const char *const dtypes[] = { "f32",	       "bf16", "fp16", "fp8_e4m3",
				      "fp8_e4m3_fnuz", "fp4",  NULL };

#define AT(field) offsetof(struct mori_ep_options, field)
/* clang-format off */
static const struct setting {
	const char *name, *value;
	size_t offset;
	int initial, min, max;
	const char *help;
	const char *const *choices;
} settings[] = {
	{ "cmd", "NAME", AT(command), MORI_EP_BENCH, 0, 0,
	  "bench (default), sweep (1, 2, 4 ... tokens), stress, overlap, trace or plan",
	  mori_ep_command_names },
	{ "world-size", "N", AT(ranks), MORI_NOT_GIVEN, 1, MORI_MAX_RANKS,
	  "Ranks (default: one for each GPU, 8 on a lone GPU, 2 on the CPU)" },
	{ "gpu-per-node", "N", AT(node_ranks), MORI_NOT_GIVEN, 1, MORI_MAX_RANKS,
	  "Ranks per node. A smaller value emulates several nodes on one host" },
	{ "mode", "NAME", AT(mode), MORI_EP_MODE_AUTO, 0, 0,
	  "Between nodes: auto (default), throughput or latency", mori_ep_mode_names },
	{ "path", "NAME", AT(path), MORI_EP_PATH_AUTO, 0, 0,
	  "To another node's ranks: auto (default), relay or direct", mori_ep_path_names },
	{ "device", "KIND", AT(device), MORI_EP_ON_AUTO, 0, 0, "auto (default), cpu or gpu", devices },
	{ "launch", "HOW", AT(launch), MORI_EP_LAUNCH_AUTO, 0, 0,
	  "auto (default), processes, or threads of one process on one device", launches },
	{ "max-tokens", "N", AT(tokens), MORI_NOT_GIVEN, 1, 1 << 25,
	  "Tokens a rank (default: 4096, or 1024 on the CPU, or what fits)" },
	{ "hidden-dim", "N", AT(hidden), 7168, 1, 1 << 24, "Elements in a token (7168)" },
	{ "num-experts-per-rank", "N", AT(local_experts), MORI_NOT_GIVEN, 1, MORI_EP_MAX_LOCAL_EXPERTS,
	  "Experts on each rank (256 / ranks)" },
	{ "num-experts-per-token", "N", AT(top_k), 8, 1, MORI_EP_MAX_TOP_K, "Top-k (8)" },
	{ "routing", "NAME", AT(pattern), MORI_EP_RANDOM, 0, 0,
	  "random (default), round_robin, remote_round_robin, spread, all_to_one or repeating",
	  mori_ep_pattern_names },
	{ "dtype", "TYPE", AT(dtype), MORI_DTYPE_BF16 - 1, 0, 0,
	  "Dispatch's data type: f32, bf16 (default), fp16, fp8_e4m3, fp8_e4m3_fnuz or fp4", dtypes },
	{ "combine-dtype", "TYPE", AT(combine_dtype), MORI_NOT_GIVEN, 0, 0,
	  "Combine's data type (default: bf16 after fp8 and fp4, else the same)", dtypes },
	{ "dispatch-quant", "NAME", AT(quant), MORI_EP_QUANT_NONE, 0, 0,
	  "Quantise bf16 in dispatch: none (default), fp8_blockwise, mxfp8 or mxfp4",
	  mori_ep_quant_names },
	{ "scale-format", "NAME", AT(scale_format), MORI_NOT_GIVEN, 0, 0,
	  "Its scales: f32 (default), pow2, or e8m0 (always, for mxfp8 and mxfp4)",
	  mori_ep_scale_format_names },
	{ "quant-type", "NAME", AT(wire), MORI_EP_WIRE_PLAIN, 0, 0,
	  "Quantise what combine sends: none (default), fp8_direct_cast, fp8_blockwise or fp4_blockwise",
	  mori_ep_wire_names },
	{ "zero-copy", "0|1", AT(zero_copy), MORI_NOT_GIVEN, 0, 1,
	  "Combine from the registered buffer (1, but 0 with a --quant-type)" },
	{ "scale-dim", "N", AT(scale_dim), 32, 0, 1 << 16, "Scales for each token (32)" },
	{ "scale-type-size", "N", AT(scale_size), 4, 1, 8, "Bytes in a scale (4)" },
	{ "layout", "NAME", AT(layout), MORI_EP_LAYOUT_FLAT, 0, 0,
	  "flat (default), expert (packed by expert) or padded ([experts][rows])",
	  mori_ep_layout_names },
	{ "expert-alignment", "N", AT(expert_alignment), 0, 1, 1 << 16,
	  "In the expert layout, each expert starts at a multiple of N rows (1)" },
	{ "expert-rows", "N", AT(expert_rows), 0, 1, INT32_MAX,
	  "In the padded layout, room for each expert (default: for all tokens)" },
	{ "scale-layout", "NAME", AT(scale_layout), MORI_EP_SCALES_BY_ROW, 0, 0,
	  "Received scales: rows (default), or columns of 4-byte words", mori_ep_scale_layout_names },
	{ "max-recv-total-tokens", "N", AT(max_received), 0, 0, INT32_MAX,
	  "Room for received rows (default: for the most that can arrive)" },
	{ "local-expert-count", NULL, AT(count_experts), 0, 0, 1, "Count tokens by expert too" },
	{ "combine-weights", NULL, AT(sum_weights), 0, 0, 1, "Combine the weights too" },
	{ "split", NULL, AT(split), 0, 0, 1, "Make each call as a send and a receive" },
	{ "mask-late-ranks", NULL, AT(mask), 0, 0, 1, "Carry on without a rank that is dead or late" },
	{ "dispatch-block-num", "N", AT(dispatch_blocks), 0, 0, 4096, "Blocks a rank in dispatch" },
	{ "dispatch-warp-per-block", "N", AT(dispatch_waves), 0, 0, 32, "Waves a block in dispatch" },
	{ "combine-block-num", "N", AT(combine_blocks), 0, 0, 4096, "Blocks a rank in combine" },
	{ "combine-warp-per-block", "N", AT(combine_waves), 0, 0, 32, "Waves a block in combine" },
	{ "warmup", "N", AT(warmup), 1, 0, 1000000, "Rounds that are not counted (1)" },
	{ "iters", "N", AT(rounds), MORI_NOT_GIVEN, 1, 1000000, "Rounds (10; 100 in stress; 5 in trace)" },
	{ "graph-replay-iters", "N", AT(replays), MORI_NOT_GIVEN, 1, MORI_EP_MAX_REPLAYS,
	  "Graph replays averaged in each round (10; 3 on the CPU)" },
	{ "graph", "0|1", AT(graph), 1, 0, 1, "Replay captured graphs (1)" },
	{ "flush-cache", "0|1", AT(flush), MORI_NOT_GIVEN, 0, 1,
	  "Empty the cache before each timed call (1; 0 on the CPU)" },
	{ "verify", "0|1", AT(verify), 1, 0, 1, "Check the data (1)" },
	{ "slow-rank", "N", AT(slow_rank), MORI_NOT_GIVEN, 0, MORI_MAX_RANKS - 1,
	  "Inject a delay on this rank (default: the last in stress, none in trace)" },
	{ "seed", "N", AT(seed), 123, 0, INT32_MAX, "Seed of the data and the routing (123)" },
	{ "json", NULL, AT(json), 0, 0, 1, "Print the results as JSON" },
};
/* clang-format on */

/* In --help, each stands over the settings from its own to the next one's. */
static const struct heading {
	const char *first, *text;
} headings[] = {
	{ "world-size", "Ranks:" },	{ "max-tokens", "Tokens:" },
	{ "layout", "Received rows:" }, { "local-expert-count", "The calls:" },
	{ "warmup", "The run:" },
};

static int *field_of(struct mori_ep_options *options, const struct setting *setting)
{
	return (int *)((char *)options + setting->offset);
}

static void check_quant(struct argp_state *state, struct mori_ep_options *options)
{
	enum mori_dtype dtype = DTYPE(options->dtype);
	bool is_mx = options->quant > MORI_EP_QUANT_FP8_BLOCKWISE,
	     is_fp8 = dtype == MORI_DTYPE_FP8_E4M3 || dtype == MORI_DTYPE_FP8_E4M3_FNUZ;
	const char *name = mori_ep_quant_names[options->quant];
	int block = mori_ep_quant_block(options->quant);

	if (!options->quant && options->scale_format != MORI_NOT_GIVEN)
		mori_usage_error(state, "--scale-format needs --dispatch-quant");
	options->scale_format = mori_given_or(options->scale_format,
					      is_mx ? MORI_EP_SCALE_E8M0 : MORI_EP_SCALE_F32);
	if (!options->quant)
		return;
	if (is_mx && options->scale_format != MORI_EP_SCALE_E8M0)
		mori_usage_error(state, "%s has only e8m0 scales; leave out --scale-format", name);
	if (dtype != MORI_DTYPE_BF16 && !is_fp8)
		mori_usage_error(
			state,
			"--dispatch-quant takes bf16, so --dtype can only choose the kind of fp8");
	if (options->hidden % block)
		mori_usage_error(state, "--hidden-dim is %d, and %s needs a multiple of %d",
				 options->hidden, name, block);
}

static void check_layout(struct argp_state *state, const struct mori_ep_options *options)
{
	int scale_bytes = options->scale_dim * options->scale_size;

	if (options->expert_alignment && options->layout != MORI_EP_LAYOUT_EXPERT)
		mori_usage_error(state, "--expert-alignment needs --layout expert");
	if (options->expert_rows && options->layout != MORI_EP_LAYOUT_PADDED)
		mori_usage_error(state, "--expert-rows needs --layout padded");
	if (options->scale_layout && !options->quant && scale_bytes % 4)
		mori_usage_error(state,
				 "a token has %d bytes of scales, and columns need a multiple of 4",
				 scale_bytes);
}

static void check_together(struct argp_state *state, struct mori_ep_options *options)
{
	check_quant(state, options);
	check_layout(state, options);
	if (options->combine_dtype == MORI_NOT_GIVEN)
		options->combine_dtype = DTYPE(options->dtype) < MORI_DTYPE_FP8_E4M3
						 ? options->dtype
						 : MORI_DTYPE_BF16 - 1;
	options->zero_copy = mori_given_or(options->zero_copy, !options->wire);
	if (DTYPE(options->combine_dtype) == MORI_DTYPE_FP4)
		mori_usage_error(state, "--combine-dtype is fp4, whose rows cannot be added");
	if (options->wire &&
	    (options->zero_copy || DTYPE(options->combine_dtype) != MORI_DTYPE_BF16))
		mori_usage_error(state,
				 "--quant-type needs --zero-copy 0 and --combine-dtype bf16");
}

static error_t parse(int key, char *value MORI_UNUSED, struct argp_state *state)
{
	struct mori_ep_options *options = state->input;

	if (key == ARGP_KEY_INIT)
		state->child_inputs[0] = &options->targets;
	else if (key == ARGP_KEY_END)
		check_together(state, options);
	return ARGP_ERR_UNKNOWN;
}

void mori_ep_options_read(int argc, char **argv, struct mori_ep_options *options)
{
	struct mori_option table[ARRAY_SIZE(settings) + ARRAY_SIZE(headings) + 3] = { 0 };
	struct mori_option *next = table;
	const struct argp_child children[] = { { &mori_targets_argp }, { 0 } };
	const struct argp argp = {
		NULL, parse, "[PEER...]",
		"Run expert-parallel dispatch and combine, check every byte, and time them.\v"
		"Examples:\n"
		"  mori bench-ep\n"
		"  mori bench-ep --dtype fp8_e4m3_fnuz --max-tokens 128 --json\n"
		"  mori bench-ep --dispatch-quant mxfp8 --layout expert --expert-alignment 128\n"
		"  mori bench-ep --cmd sweep\n"
		"  mori bench-ep --cmd stress --max-tokens 64 --iters 1000\n"
		"  mori bench-ep node2 node3\n"
		"  mori bench-ep --world-size 8 --gpu-per-node 4\n"
		"  mpirun -n 8 mori bench-ep\n",
		children
	};

	options->timeout = 100;
	if (mori_read_seconds("MORI_SHMEM_TIMEOUT", &options->timeout))
		exit(MORI_EXIT_USAGE);
	options->trace_path = MORI_EP_TRACE_FILE;
	for (const struct setting *at = settings; at < settings + ARRAY_SIZE(settings); at++) {
		for (size_t h = 0; h < ARRAY_SIZE(headings); h++)
			if (mori_same(headings[h].first, at->name))
				*next++ = (struct mori_option){ .help = headings[h].text };
		*next++ = (struct mori_option){ at->name,   at->value,
						at->help,   .integer = field_of(options, at),
						at->min,    at->max,
						at->choices };
		*field_of(options, at) = at->initial;
	}
	*next++ = (struct mori_option){ "timeout",
					"SECONDS",
					"How long a rank waits for another (100)",
					.real = &options->timeout,
					.min = 0.001,
					.max = MORI_LONGEST_TIMEOUT };
	*next = (struct mori_option){ "trace-file", "FILE",
				      "What --cmd trace writes (" MORI_EP_TRACE_FILE ")",
				      .text = &options->trace_path };
	mori_parse_options(&argp, table, argc, argv, options);
}

struct mori_ep_plan mori_ep_options_plan(const struct mori_ep_options *options,
					 enum mori_device_kind kind)
{
	bool fnuz = DTYPE(options->dtype) == MORI_DTYPE_FP8_E4M3_FNUZ ||
		    (DTYPE(options->dtype) != MORI_DTYPE_FP8_E4M3 && kind == MORI_DEVICE_HIP);
	enum mori_dtype fp8 = fnuz ? MORI_DTYPE_FP8_E4M3_FNUZ : MORI_DTYPE_FP8_E4M3;
	struct mori_ep_plan plan = {
		.ranks = options->ranks,
		.node_ranks = mori_given_or(options->node_ranks, 0),
		.config = {
			.size = sizeof(struct mori_ep_config),
			.max_tokens = mori_given_or(options->tokens, kind == MORI_DEVICE_CPU ? 1024 : 4096),
			.hidden = options->hidden,
			.local_experts = mori_given_or(options->local_experts, MAX(DEFAULT_EXPERTS / options->ranks, 1)),
			.top_k = options->top_k,
			.dispatch_dtype = DTYPE(options->dtype),
			.combine_dtype = DTYPE(options->combine_dtype),
			.scale_bytes = options->scale_dim * options->scale_size,
			.mode = options->mode,
			.path = options->path,
			.layout = options->layout,
			.expert_alignment = options->expert_alignment,
			.expert_rows = options->expert_rows,
			.max_received = options->max_received,
			.mask_late_ranks = options->mask,
			.combine_modes = options->zero_copy ? MORI_EP_ZERO_COPY_ONLY : MORI_EP_EXTERNAL_ONLY,
		},
		.pattern = options->pattern,
		.quant = options->quant,
		.scale_format = mori_given_or(options->scale_format, MORI_EP_SCALE_F32),
		.scale_layout = options->scale_layout,
		.wire = options->wire,
		.quant_dtype = fp8,
		.wire_dtype = fp8,
		.zero_copy = options->zero_copy,
		.sum_weights = options->sum_weights,
		.count_experts = options->count_experts,
		.split = options->split,
		.ragged = options->command == MORI_EP_STRESS,
		.dispatch_grid = { options->dispatch_blocks, options->dispatch_waves },
		.combine_grid = { options->combine_blocks, options->combine_waves },
		.seed = options->seed,
	};

	mori_ep_plan_quant_room(&plan);
	return plan;
}

json_t *mori_ep_options_to_json(struct mori_ep_options *options)
{
	json_t *values = json_pack("{sf}", "timeout", options->timeout);

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		mori_json_set_int(values, settings[i].name, *field_of(options, &settings[i]));
	return values;
}

static bool is_valid(const struct setting *setting, long value)
{
	long max = setting->max;

	while (setting->choices && setting->choices[max + 1])
		max++;
	return value == setting->initial || (value >= setting->min && value <= max);
}

bool mori_ep_options_from_json(const json_t *values, struct mori_ep_options *options)
{
	options->timeout = mori_json_real(values, "timeout", 0);
	for (const struct setting *at = settings; at < settings + ARRAY_SIZE(settings); at++) {
		long value = mori_json_int(values, at->name, at->initial);

		if (!is_valid(at, value)) {
			mori_complain("another node may not ask for '--%s=%ld'", at->name, value);
			return false;
		}
		*field_of(options, at) = (int)value;
	}
	return true;
}
