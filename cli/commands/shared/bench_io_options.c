#include "cli/commands/shared/bench_io_options.h"

#include <unistd.h>

#include "cli/remote/interfaces.h"
#include "common/text.h"
#include "runtime/base/socket.h"

#define MAX_SIZE (1L << 40)
#define MAX_BATCH (1 << 20)
#define LAST_SWEPT_BATCH 32768
#define MAX_ROWS 10000
#define MAX_GPU 63

enum {
	BACKEND = 0x100,
	MEM_TYPE,
	INITIATOR_MEM_TYPE,
	TARGET_MEM_TYPE,
	OWN_MEMORY,
	OP_TYPE,
	BUFFER_SIZE,
	BATCH_SIZE,
	ITERS,
	ALL,
	ALL_BATCH,
	SWEEP_START,
	SWEEP_MAX,
	SWEEP_STEP,
	CONTIGUOUS,
	ENABLE_BATCH,
	DISABLE_BATCH,
	ENABLE_SESSION,
	DISABLE_SESSION,
	SRC_GPU,
	DST_GPU,
	INITIATOR_DEVICES,
	TARGET_DEVICES,
	TARGET_OFFSET,
	DEVICES,
	QUEUES,
	NICS,
	CHUNK_BYTES,
	DISABLE_CHUNKING,
	MAX_SEND_WR,
	MAX_MSG_SGE,
	POLL_MODE,
	HOST,
	TARGET_HOST,
	TIMEOUT,
	LOG_LEVEL,
	JSON,
};

static const struct argp_option option_table[] = {
	{ 0, 0, 0, 0, "What to move:", 1 },
	{ "op-type", OP_TYPE, "OP", 0, "read (default) or write" },
	{ "buffer-size", BUFFER_SIZE, "BYTES", 0,
	  "The size of each message, such as 1M (default 32768)" },
	{ "transfer-batch-size", BATCH_SIZE, "N", 0, "Messages in a batch (default 256)" },
	{ "iters", ITERS, "N", 0, "Timed batches in each row (default 128)" },
	{ "all", ALL, 0, 0, "Sweep the message size" },
	{ "sweep-start-size", SWEEP_START, "BYTES", 0, "The first size of --all (default 8)" },
	{ "sweep-max-size", SWEEP_MAX, "BYTES", 0, "The last size of --all (default 1M)" },
	{ "sweep-step", SWEEP_STEP, "BYTES", 0,
	  "What --all adds to the size (default 0: doubling)" },
	{ "all-batch", ALL_BATCH, 0, 0, "Sweep the batch from 1 to 32768" },
	{ "batch-contiguous", CONTIGUOUS, 0, 0,
	  "Leave no gap between messages, so that they merge" },
	{ "enable-batch-transfer", ENABLE_BATCH, 0, 0, "Submit a batch in one call (default)" },
	{ "disable-batch-transfer", DISABLE_BATCH, 0, 0, "Submit each message by itself" },
	{ "enable-sess", ENABLE_SESSION, 0, 0, "Submit through a session (default)" },
	{ "disable-sess", DISABLE_SESSION, 0, 0, "Name both buffers in every call" },

	{ 0, 0, 0, 0, "Memory:", 2 },
	{ "mem-type", MEM_TYPE, "TYPE", 0, "cpu or gpu (default: gpu where there is one)" },
	{ "initiator-mem-type", INITIATOR_MEM_TYPE, "TYPE", 0,
	  "--mem-type for the initiator alone" },
	{ "target-mem-type", TARGET_MEM_TYPE, "TYPE", 0, "--mem-type for the target alone" },
	{ "own-memory", OWN_MEMORY, 0, 0, "Register ordinary host memory, not the engine's" },
	{ "src-gpu", SRC_GPU, "N", 0, "The initiator's first GPU (default 0)" },
	{ "dst-gpu", DST_GPU, "N", 0,
	  "The target's first GPU (default: 0 on a peer; here 1, if there is one)" },
	{ "target-dev-offset", TARGET_OFFSET, "N", 0, "--dst-gpu, counted from --src-gpu" },
	{ "num-initiator-dev", INITIATOR_DEVICES, "N", 0, "Pairs of buffers at once (default 1)" },
	{ "num-target-dev", TARGET_DEVICES, "N", 0, "Must equal --num-initiator-dev" },

	{ 0, 0, 0, 0, "The path:", 3 },
	{ "backend", BACKEND, "NAME", 0, "auto (default), rdma, xgmi (one host) or tcp" },
	{ "devices", DEVICES, "LIST", 0, "The NICs, as a,b or ^a,b (default: MORI_RDMA_DEVICES)" },
	{ "num-qp-per-transfer", QUEUES, "N", 0, "QPs between two NICs (default 4)" },
	{ "num-nics-per-transfer", NICS, "N", 0, "NICs to stripe over (default: the nearest)" },
	{ "chunk-bytes", CHUNK_BYTES, "BYTES", 0,
	  "Bytes on one QP before the next is used (default 256K)" },
	{ "disable-chunking", DISABLE_CHUNKING, 0, 0, "Split only where the NIC needs it" },
	{ "max-send-wr", MAX_SEND_WR, "N", 0, "A QP's send queue depth (default 512)" },
	{ "max-msg-sge", MAX_MSG_SGE, "N", 0, "SGEs in one work request (default 4)" },
	{ "poll_cq_mode", POLL_MODE, "MODE", 0, "polling (default) or event" },
	{ "host", HOST, "ADDRESS", 0, "Where the initiator's engine listens" },
	{ "target-host", TARGET_HOST, "ADDRESS", 0, "Where the target's engine listens" },
	{ "timeout", TIMEOUT, "SECONDS", 0, "For each batch and each reply (default 60)" },

	{ 0, 0, 0, 0, "Output:", MORI_HELP_OUTPUT },
	{ "json", JSON, 0, 0, "Print one JSON object, with medians" },
	{ "log-level", LOG_LEVEL, "LEVEL", 0, "trace, debug, info, warning, error or critical" },
	{ 0 },
};

static size_t size_option(struct argp_state *state, const char *option, const char *text,
			  size_t min, size_t max)
{
	size_t size;

	if (mori_parse_size(text, &size) || size < min || size > max)
		mori_usage_error(state, "%s is '%s'; use %zu to %zu bytes, such as 4096 or 1M",
				 option, text, min, max);
	return size;
}

static enum mori_bench_io_memory memory_option(struct argp_state *state, const char *option,
					       const char *text)
{
	static const char *const names[] = { "auto", "cpu", "gpu", NULL };

	return mori_option_choice(state, option, text, names);
}

static bool parse_work(int key, const char *value, struct argp_state *state)
{
	static const char *const ops[] = { "write", "read", NULL };
	struct mori_bench_io_options *options = state->input;
	struct mori_bench_io_plan *plan = &options->plan;

	if (key == OP_TYPE)
		plan->op = MORI_IO_WRITE + mori_option_choice(state, "--op-type", value, ops);
	else if (key == BUFFER_SIZE)
		options->size = size_option(state, "--buffer-size", value, 1, MAX_SIZE);
	else if (key == BATCH_SIZE)
		options->batch =
			mori_option_long(state, "--transfer-batch-size", value, 1, MAX_BATCH);
	else if (key == ITERS)
		plan->iterations = mori_option_long(state, "--iters", value, 1, 100000000);
	else if (key == ALL)
		options->sweep_sizes = true;
	else if (key == ALL_BATCH)
		options->sweep_batches = true;
	else if (key == SWEEP_START)
		options->first_size = size_option(state, "--sweep-start-size", value, 1, MAX_SIZE);
	else if (key == SWEEP_MAX)
		options->last_size = size_option(state, "--sweep-max-size", value, 1, MAX_SIZE);
	else if (key == SWEEP_STEP)
		options->size_step = size_option(state, "--sweep-step", value, 0, MAX_SIZE);
	else if (key == CONTIGUOUS)
		options->contiguous = true;
	else if (key == ENABLE_BATCH || key == DISABLE_BATCH)
		plan->one_at_a_time = key == DISABLE_BATCH;
	else if (key == ENABLE_SESSION || key == DISABLE_SESSION)
		plan->no_session = key == DISABLE_SESSION;
	else
		return false;
	return true;
}

static bool parse_memory(int key, const char *value, struct argp_state *state)
{
	struct mori_bench_io_options *options = state->input;
	struct mori_bench_io_settings *initiator = &options->plan.initiator,
				      *target = &options->plan.target;

	if (key == MEM_TYPE)
		options->memory = memory_option(state, "--mem-type", value);
	else if (key == INITIATOR_MEM_TYPE)
		initiator->memory = memory_option(state, "--initiator-mem-type", value);
	else if (key == TARGET_MEM_TYPE)
		target->memory = memory_option(state, "--target-mem-type", value);
	else if (key == OWN_MEMORY)
		initiator->own_memory = target->own_memory = true;
	else if (key == SRC_GPU)
		initiator->first_gpu = mori_option_long(state, "--src-gpu", value, 0, MAX_GPU);
	else if (key == DST_GPU)
		target->first_gpu = mori_option_long(state, "--dst-gpu", value, 0, MAX_GPU);
	else if (key == TARGET_OFFSET)
		options->target_offset =
			mori_option_long(state, "--target-dev-offset", value, 0, MAX_GPU);
	else if (key == INITIATOR_DEVICES)
		initiator->pairs = mori_option_long(state, "--num-initiator-dev", value, 1,
						    MORI_BENCH_IO_MAX_PAIRS);
	else if (key == TARGET_DEVICES)
		target->pairs = mori_option_long(state, "--num-target-dev", value, 1,
						 MORI_BENCH_IO_MAX_PAIRS);
	else
		return false;
	return true;
}

static bool parse_path(int key, const char *value, struct argp_state *state)
{
	static const char *const names[] = { "auto", "rdma", "xgmi", "tcp", NULL };
	static const unsigned int backends[] = { 0, MORI_IO_RDMA, MORI_IO_LOCAL, MORI_IO_TCP };
	static const char *const modes[] = { "polling", "event", NULL };
	struct mori_bench_io_options *options = state->input;
	struct mori_bench_io_settings *initiator = &options->plan.initiator;
	struct mori_io_tuning *tuning = &initiator->tuning;

	if (key == BACKEND)
		initiator->backends =
			backends[mori_option_choice(state, "--backend", value, names)];
	else if (key == DEVICES && !value[strspn(value, ",^ \t")])
		mori_usage_error(state, "--devices names no NIC");
	else if (key == DEVICES)
		options->devices = value;
	else if (key == QUEUES)
		tuning->queues = mori_option_long(state, "--num-qp-per-transfer", value, 1, 32);
	else if (key == NICS)
		tuning->nics = mori_option_long(state, "--num-nics-per-transfer", value, 1, 16);
	else if (key == CHUNK_BYTES)
		tuning->chunk_bytes = size_option(state, "--chunk-bytes", value, 256, 1L << 31);
	else if (key == DISABLE_CHUNKING)
		tuning->chunk_bytes = 1L << 31;
	else if (key == MAX_SEND_WR)
		tuning->queue_depth = mori_option_long(state, "--max-send-wr", value, 0, 1 << 20);
	else if (key == MAX_MSG_SGE)
		tuning->gather = mori_option_long(state, "--max-msg-sge", value, 0, 64);
	else if (key == POLL_MODE)
		tuning->never_spin = mori_option_choice(state, "--poll_cq_mode", value, modes);
	else if (key == HOST)
		initiator->host = value;
	else if (key == TARGET_HOST)
		options->plan.target.host = value;
	else if (key == TIMEOUT)
		initiator->timeout_ms =
			1000 * mori_option_double(state, "--timeout", value, 0.1, 86400);
	else
		return false;
	return true;
}

static void add_shape(struct argp_state *state, size_t size, size_t batch)
{
	struct mori_bench_io_options *options = state->input;
	struct mori_bench_io_plan *plan = &options->plan;

	if (plan->shape_count == MAX_ROWS)
		mori_usage_error(state, "the sweep has more than %d rows", MAX_ROWS);
	plan->shapes = mori_grow(plan->shapes, plan->shape_count, sizeof(*plan->shapes));
	plan->shapes[plan->shape_count++] =
		(struct mori_bench_io_shape){ size, batch, size + !options->contiguous };
}

static void plan_shapes(struct argp_state *state)
{
	const struct mori_bench_io_options *options = state->input;
	size_t first = options->sweep_sizes ? options->first_size : options->size;
	size_t last = options->sweep_sizes ? options->last_size : options->size;

	if (first > last)
		mori_usage_error(state, "--sweep-start-size is above --sweep-max-size");
	for (size_t size = first; size <= last; size += options->size_step ?: size) {
		if (!options->sweep_batches)
			add_shape(state, size, options->batch);
		for (size_t batch = 1; options->sweep_batches && batch <= LAST_SWEPT_BATCH;
		     batch *= 2)
			add_shape(state, size, batch);
	}
}

static void plan_settings(struct argp_state *state)
{
	struct mori_bench_io_options *options = state->input;
	struct mori_bench_io_settings *initiator = &options->plan.initiator,
				      *target = &options->plan.target;

	if (initiator->pairs && target->pairs && initiator->pairs != target->pairs)
		mori_usage_error(state, "--num-initiator-dev and --num-target-dev must be equal");
	initiator->pairs = target->pairs = MAX(1, MAX(initiator->pairs, target->pairs));
	initiator->memory = initiator->memory ?: options->memory;
	target->memory = target->memory ?: options->memory;
	target->backends = initiator->backends;
	target->timeout_ms = initiator->timeout_ms;
	target->tuning = initiator->tuning;
	if (options->target_offset >= 0 && target->first_gpu >= 0)
		mori_usage_error(state, "give --dst-gpu or --target-dev-offset, not both");
	if (options->target_offset >= 0)
		target->first_gpu = initiator->first_gpu + options->target_offset;
	if (options->peer || options->launched) {
		target->first_gpu = MAX(target->first_gpu, 0);
	} else {
		initiator->host = initiator->host ?: "127.0.0.1";
		target->host = target->host ?: initiator->host;
	}
}

static bool names_this_node(const char *destination)
{
	const char *host = strchr(destination, '@') ? strrchr(destination, '@') + 1 : destination;
	struct mori_interface own;
	char name[256] = "", address[INET6_ADDRSTRLEN];

	gethostname(name, sizeof(name) - 1);
	if (mori_interface_toward(host, &own))
		return !strcmp(host, mori_address_text(own.address, address));
	return strcspn(host, ".") == strcspn(name, ".") &&
	       !strncasecmp(host, name, strcspn(name, "."));
}

/* A host file usually has this node in it too. */
static void choose_peer(struct argp_state *state)
{
	struct mori_bench_io_options *options = state->input;
	const struct mori_hosts *hosts = &options->targets.hosts;

	for (int i = 0; i < hosts->count; i++) {
		if (hosts->count > 1 && names_this_node(hosts->names[i]))
			continue;
		if (options->peer)
			mori_usage_error(state, "name one peer, or none");
		options->peer = hosts->names[i];
	}
	options->launched = !hosts->count && !options->targets.reach.listen &&
			    mori_launch_find(&options->launch);
}

static error_t parse(int key, char *value, struct argp_state *state)
{
	static const char *const levels[] = { "trace", "debug",	   "info", "warning",
					      "error", "critical", NULL };
	struct mori_bench_io_options *options = state->input;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &options->targets;
		return 0;
	case JSON:
		options->json = true;
		return 0;
	case LOG_LEVEL:
		options->log_level = mori_option_choice(state, "--log-level", value, levels);
		return 0;
	case ARGP_KEY_END:
		choose_peer(state);
		plan_settings(state);
		plan_shapes(state);
		return 0;
	default:
		return parse_work(key, value, state) || parse_memory(key, value, state) ||
				       parse_path(key, value, state)
			       ? 0
			       : ARGP_ERR_UNKNOWN;
	}
}

void mori_bench_io_parse(int argc, char **argv, struct mori_bench_io_options *options)
{
	static const struct argp_child children[] = { { &mori_targets_argp }, { 0 } };
	static const struct argp argp = {
		option_table, parse, "[PEER]",
		"Measure the IO engine's transfers to PEER, or between two processes here, and verify "
		"the bytes.\vExamples:\n"
		"  mori bench-io node2 --op-type write --all\n"
		"  mori bench-io --backend tcp --buffer-size 1M --json\n",
		children
	};

	*options = (struct mori_bench_io_options){
		.plan = { .initiator.timeout_ms = 60000,
			  .target.first_gpu = -1,
			  .op = MORI_IO_READ,
			  .iterations = 128 },
		.size = 32768,
		.batch = 256,
		.first_size = 8,
		.last_size = 1 << 20,
		.target_offset = -1,
		.log_level = -1,
	};
	mori_parse_options(&argp, argc, argv, options);
}
