#include "cli/commands/shared/bench_io_options.h"

#include <unistd.h>

#include "cli/remote/interfaces.h"
#include "common/text.h"
#include "runtime/base/socket.h"

#define MAX_SIZE (1L << 40)
#define MAX_CHUNK (1L << 31)
#define MAX_BATCH (1 << 20)
#define LAST_SWEPT_BATCH 32768
#define MAX_ROWS 10000
#define MAX_GPU 63

/* The options from which the plan is worked out. Choices are held as their index. */
struct given {
	struct mori_bench_io_options *options;
	bool sweep_sizes, sweep_batches, contiguous;
	size_t size, first_size, last_size, size_step;
	int batch, op, backend, memory, initiator_memory, target_memory, target_offset;
	double timeout;
};

static const char *const ops[] = { "write", "read", NULL };
static const char *const memories[] = { "auto", "cpu", "gpu", NULL };
static const char *const backends[] = { "auto", "rdma", "xgmi", "tcp", NULL };
static const unsigned int backend_masks[] = { 0, MORI_IO_RDMA, MORI_IO_LOCAL, MORI_IO_TCP };
static const char *const poll_modes[] = { "polling", "event", NULL };
static const char *const levels[] = {
	"trace", "debug", "info", "warning", "error", "critical", NULL
};

static void add_shape(struct argp_state *state, size_t size, size_t batch)
{
	const struct given *given = state->input;
	struct mori_bench_io_plan *plan = &given->options->plan;

	if (plan->shape_count == MAX_ROWS)
		mori_usage_error(state, "the sweep has more than %d rows", MAX_ROWS);
	plan->shapes = mori_grow(plan->shapes, plan->shape_count, sizeof(*plan->shapes));
	plan->shapes[plan->shape_count++] =
		(struct mori_bench_io_shape){ size, batch, size + !given->contiguous };
}

static void plan_shapes(struct argp_state *state)
{
	const struct given *given = state->input;
	size_t first = given->sweep_sizes ? given->first_size : given->size;
	size_t last = given->sweep_sizes ? given->last_size : given->size;

	if (first > last)
		mori_usage_error(state, "--sweep-start-size is above --sweep-max-size");
	for (size_t size = first; size <= last; size += given->size_step ?: size) {
		if (!given->sweep_batches)
			add_shape(state, size, given->batch);
		for (size_t batch = 1; given->sweep_batches && batch <= LAST_SWEPT_BATCH;
		     batch *= 2)
			add_shape(state, size, batch);
	}
}

static void plan_settings(struct argp_state *state)
{
	const struct given *given = state->input;
	struct mori_bench_io_options *options = given->options;
	struct mori_bench_io_settings *initiator = &options->plan.initiator,
				      *target = &options->plan.target;

	if (initiator->pairs && target->pairs && initiator->pairs != target->pairs)
		mori_usage_error(state, "--num-initiator-dev and --num-target-dev must be equal");
	initiator->pairs = target->pairs = MAX(1, MAX(initiator->pairs, target->pairs));
	initiator->memory = given->initiator_memory ?: given->memory;
	target->memory = given->target_memory ?: given->memory;
	target->backends = initiator->backends = backend_masks[given->backend];
	target->timeout_ms = initiator->timeout_ms = 1000 * given->timeout;
	target->own_memory = initiator->own_memory;
	target->tuning = initiator->tuning;
	if (given->target_offset >= 0 && target->first_gpu >= 0)
		mori_usage_error(state, "give --dst-gpu or --target-dev-offset, not both");
	if (given->target_offset >= 0)
		target->first_gpu = initiator->first_gpu + given->target_offset;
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
static void choose_peer(struct argp_state *state, struct mori_bench_io_options *options)
{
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

static error_t parse(int key, char *value MORI_UNUSED, struct argp_state *state)
{
	const struct given *given = state->input;
	struct mori_bench_io_options *options = given->options;

	if (key == ARGP_KEY_INIT) {
		state->child_inputs[0] = &options->targets;
	} else if (key == ARGP_KEY_END) {
		if (options->devices && !options->devices[strspn(options->devices, ",^ \t")])
			mori_usage_error(state, "--devices names no NIC");
		options->plan.op = MORI_IO_WRITE + given->op;
		choose_peer(state, options);
		plan_settings(state);
		plan_shapes(state);
	}
	return ARGP_ERR_UNKNOWN;
}

void mori_bench_io_parse(int argc, char **argv, struct mori_bench_io_options *options)
{
	static const struct argp_child children[] = { { &mori_targets_argp }, { 0 } };
	static const struct argp argp = {
		NULL, parse, "[PEER]",
		"Measure the IO engine's transfers to PEER, or between two processes here, and verify "
		"the bytes.\vExamples:\n"
		"  mori bench-io node2 --op-type write --all\n"
		"  mori bench-io --backend tcp --buffer-size 1M --json\n",
		children
	};
	struct given given = { options,
			       .size = 32768,
			       .first_size = 8,
			       .last_size = 1 << 20,
			       .batch = 256,
			       .op = MORI_IO_READ - MORI_IO_WRITE,
			       .target_offset = -1,
			       .timeout = 60 };
	struct mori_bench_io_plan *plan = &options->plan;
	struct mori_io_tuning *tuning = &plan->initiator.tuning;
	const struct mori_option table[] = {
		{ .help = "What to move:", .group = 1 },
		{ "op-type", "OP", "read (default) or write", .integer = &given.op,
		  .choices = ops },
		{ "buffer-size", "BYTES", "The size of each message, such as 1M (default 32768)",
		  .size = &given.size, .min = 1, .max = MAX_SIZE },
		{ "transfer-batch-size", "N", "Messages in a batch (default 256)",
		  .integer = &given.batch, .min = 1, .max = MAX_BATCH },
		{ "iters", "N", "Timed batches in each row (default 128)",
		  .integer = &plan->iterations, .min = 1, .max = 100000000 },
		{ "all", NULL, "Sweep the message size", .flag = &given.sweep_sizes },
		{ "sweep-start-size", "BYTES", "The first size of --all (default 8)",
		  .size = &given.first_size, .min = 1, .max = MAX_SIZE },
		{ "sweep-max-size", "BYTES", "The last size of --all (default 1M)",
		  .size = &given.last_size, .min = 1, .max = MAX_SIZE },
		{ "sweep-step", "BYTES", "What --all adds to the size (default 0: doubling)",
		  .size = &given.size_step, .max = MAX_SIZE },
		{ "all-batch", NULL, "Sweep the batch from 1 to 32768",
		  .flag = &given.sweep_batches },
		{ "batch-contiguous", NULL, "Leave no gap between messages, so that they merge",
		  .flag = &given.contiguous },
		{ "enable-batch-transfer", NULL, "Submit a batch in one call (default)",
		  .flag = &plan->one_at_a_time, .implied = "0" },
		{ "disable-batch-transfer", NULL, "Submit each message by itself",
		  .flag = &plan->one_at_a_time },
		{ "enable-sess", NULL, "Submit through a session (default)",
		  .flag = &plan->no_session, .implied = "0" },
		{ "disable-sess", NULL, "Name both buffers in every call",
		  .flag = &plan->no_session },

		{ .help = "Memory:", .group = 2 },
		{ "mem-type", "TYPE", "cpu or gpu (default: gpu where there is one)",
		  .integer = &given.memory, .choices = memories },
		{ "initiator-mem-type", "TYPE", "--mem-type for the initiator alone",
		  .integer = &given.initiator_memory, .choices = memories },
		{ "target-mem-type", "TYPE", "--mem-type for the target alone",
		  .integer = &given.target_memory, .choices = memories },
		{ "own-memory", NULL, "Register ordinary host memory, not the engine's",
		  .flag = &plan->initiator.own_memory },
		{ "src-gpu", "N", "The initiator's first GPU (default 0)",
		  .integer = &plan->initiator.first_gpu, .max = MAX_GPU },
		{ "dst-gpu", "N",
		  "The target's first GPU (default: 0 on a peer; here 1, if there is one)",
		  .integer = &plan->target.first_gpu, .max = MAX_GPU },
		{ "target-dev-offset", "N", "--dst-gpu, counted from --src-gpu",
		  .integer = &given.target_offset, .max = MAX_GPU },
		{ "num-initiator-dev", "N", "Pairs of buffers at once (default 1)",
		  .integer = &plan->initiator.pairs, .min = 1, .max = MORI_BENCH_IO_MAX_PAIRS },
		{ "num-target-dev", "N", "Must equal --num-initiator-dev",
		  .integer = &plan->target.pairs, .min = 1, .max = MORI_BENCH_IO_MAX_PAIRS },

		{ .help = "The path:", .group = 3 },
		{ "backend", "NAME", "auto (default), rdma, xgmi (one host) or tcp",
		  .integer = &given.backend, .choices = backends },
		{ "devices", "LIST", "The NICs, as a,b or ^a,b (default: MORI_RDMA_DEVICES)",
		  .text = &options->devices },
		{ "num-qp-per-transfer", "N", "QPs between two NICs (default 4)",
		  .integer = &tuning->queues, .min = 1, .max = 32 },
		{ "num-nics-per-transfer", "N", "NICs to stripe over (default: the nearest)",
		  .integer = &tuning->nics, .min = 1, .max = 16 },
		{ "chunk-bytes", "BYTES", "Bytes on one QP before the next is used (default 256K)",
		  .size = &tuning->chunk_bytes, .min = 256, .max = MAX_CHUNK },
		{ "disable-chunking", NULL, "Split only where the NIC needs it",
		  .size = &tuning->chunk_bytes, .max = MAX_CHUNK, .implied = "2G" },
		{ "max-send-wr", "N", "A QP's send queue depth (default 512)",
		  .integer = &tuning->queue_depth, .max = 1 << 20 },
		{ "max-msg-sge", "N", "SGEs in one work request (default 4)",
		  .integer = &tuning->gather, .max = 64 },
		{ "poll_cq_mode", "MODE", "polling (default) or event",
		  .integer = &tuning->never_spin, .choices = poll_modes },
		{ "host", "ADDRESS", "Where the initiator's engine listens",
		  .text = &plan->initiator.host },
		{ "target-host", "ADDRESS", "Where the target's engine listens",
		  .text = &plan->target.host },
		{ "timeout", "SECONDS", "For each batch and each reply (default 60)",
		  .real = &given.timeout, .min = 0.1, .max = 86400 },

		{ .help = "Output:", .group = MORI_HELP_OUTPUT },
		{ "json", NULL, "Print one JSON object, with medians", .flag = &options->json },
		{ "log-level", "LEVEL", "trace, debug, info, warning, error or critical",
		  .integer = &options->log_level, .choices = levels },
		{ 0 },
	};

	*options = (struct mori_bench_io_options){
		.plan = { .target.first_gpu = -1, .iterations = 128 }, .log_level = -1
	};
	mori_parse_options(&argp, table, argc, argv, &given);
}
