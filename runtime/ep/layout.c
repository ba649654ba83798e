/* Checking a config, and placing its arrays in the heap. */
#include "runtime/ep/ep.h"

/* Ranks compare the bytes of a row in 26 bits. */
#define MAX_HIDDEN (1 << 23)
#define MAX_SCALE_BYTES (1 << 20)
/* Kernels number rows in MORI_EP_ROW_BITS, and slots in 31 bits. */
#define MAX_ROWS (1 << 25)
#define WIRE_ALIGNMENT 128
#define AUTO_LATENCY_TOKENS 256

static int check_config(const struct mori_ep_config *config, int ranks)
{
	const struct {
		const char *name;
		long value, min, max;
	} limits[] = {
		{ "the number of ranks", ranks, 1, MORI_EP_MAX_RANKS },
		{ "max_tokens", config->max_tokens, 1, MAX_ROWS / MAX(ranks, 1) },
		{ "hidden", config->hidden, 1, MAX_HIDDEN },
		{ "local_experts", config->local_experts, 1, MORI_EP_MAX_LOCAL_EXPERTS },
		{ "top_k", config->top_k, 1, MORI_EP_MAX_TOP_K },
		{ "dispatch_dtype", config->dispatch_dtype, MORI_DTYPE_F32, MORI_DTYPE_FP4 },
		{ "combine_dtype", config->combine_dtype, MORI_DTYPE_F32,
		  MORI_DTYPE_FP8_E4M3_FNUZ },
		{ "scale_bytes", config->scale_bytes, 0, MAX_SCALE_BYTES },
		{ "max_received", config->max_received, 0, INT32_MAX },
		{ "combine_modes", config->combine_modes, 0, MORI_EP_EXTERNAL_ONLY },
		{ "mode", config->mode, 0, MORI_EP_MODE_LATENCY },
		{ "mask_late_ranks", config->mask_late_ranks, 0, 1 },
		{ "reserved", config->reserved, 0, 0 },
	};
	int err = 0;

	for (size_t i = 0; i < ARRAY_SIZE(limits) && !err; i++)
		err = mori_check_range(limits[i].name, limits[i].value, limits[i].min,
				       limits[i].max);
	if (!err &&
	    !(config->timeout_seconds >= 0 && config->timeout_seconds <= MORI_LONGEST_TIMEOUT))
		return mori_log_error(EINVAL, "timeout_seconds is %g; expected 0 to %g",
				      config->timeout_seconds, MORI_LONGEST_TIMEOUT);
	return err;
}

uint32_t mori_ep_staged_bytes(enum mori_row_format format, uint32_t row_bytes)
{
	uint32_t blocks = howmany(row_bytes / 2, MORI_SCALE_BLOCK);

	if (format == MORI_FORMAT_WIRE_DIRECT)
		return blocks * MORI_SCALE_BLOCK;
	if (format == MORI_FORMAT_WIRE_BLOCKS)
		return roundup(blocks * (MORI_SCALE_BLOCK + sizeof(float)), WIRE_ALIGNMENT);
	return row_bytes;
}

/* A short row grows on the wire, which takes whole blocks. */
size_t mori_ep_widest_staged(const struct mori_ep_config *config)
{
	size_t bytes = mori_dtype_bytes(config->combine_dtype, config->hidden);

	return MAX(bytes, mori_ep_staged_bytes(MORI_FORMAT_WIRE_BLOCKS, roundup(bytes, 2)));
}

uint64_t mori_ep_place(size_t *end, size_t rows, size_t row_bytes)
{
	size_t offset = roundup(*end, MORI_HEAP_ALIGNMENT);

	*end = offset + rows * row_bytes;
	return offset;
}

/* @sum_bytes is the most that a row takes on the wire. */
static void lay_out_network(const struct mori_ep_config *config, size_t ranks, size_t node_ranks,
			    size_t sum_bytes, struct mori_ep_shape *shape, size_t *end)
{
	struct mori_ep_net_shape *net = &shape->net;
	size_t nodes = ranks / node_ranks, slot_bytes = shape->top_k * sizeof(int32_t);
	size_t row_bytes = mori_dtype_bytes(config->dispatch_dtype, config->hidden);

	net->words = howmany(shape->max_tokens, MORI_EP_WORD);
	net->latency_tokens = config->mode == MORI_EP_MODE_AUTO	     ? AUTO_LATENCY_TOKENS
			      : config->mode == MORI_EP_MODE_LATENCY ? shape->max_tokens
								     : 0;
	net->manifest_bytes = MORI_EP_RECORD_ROOM(sizeof(struct mori_ep_manifest) +
						  net->words * node_ranks * sizeof(uint32_t));
	net->staging_bytes =
		shape->max_tokens * MORI_EP_RECORD_ROOM(MORI_EP_RECORD_ROOM(row_bytes) +
							2 * slot_bytes + shape->scale_bytes);
	net->sums_bytes = shape->max_tokens *
			  (MORI_EP_RECORD_ROOM(sum_bytes) + MORI_EP_RECORD_ROOM(slot_bytes));
	net->control = mori_ep_place(end, 1, sizeof(struct mori_ep_net_control));
	net->manifests = mori_ep_place(end, 4 * nodes, net->manifest_bytes);
	net->maps = mori_ep_place(end, ranks * net->words, sizeof(uint64_t));
	net->staging = mori_ep_place(end, 2 * nodes, net->staging_bytes);
	net->sums = mori_ep_place(end, 2 * (2 * nodes - 1), net->sums_bytes);
}

int mori_ep_lay_out(struct mori_ep_config *config, int ranks, int node_ranks, size_t start,
		    struct mori_ep_shape *shape, size_t *end)
{
	size_t capacity, staged, slot_bytes, result_bytes, staged_bytes;
	int err = check_config(config, ranks);

	if (err)
		return err;
	if (node_ranks < 1 || ranks % node_ranks)
		return mori_log_error(EINVAL, "%d ranks do not make nodes of %d each", ranks,
				      node_ranks);
	if (!config->max_received || config->max_received > ranks * config->max_tokens)
		config->max_received = ranks * config->max_tokens;
	*shape = (struct mori_ep_shape){
		.max_tokens = config->max_tokens,
		.capacity = config->max_received,
		.top_k = config->top_k,
		.local_experts = config->local_experts,
		.fanout = MIN(config->top_k, ranks),
		.scale_bytes = config->scale_bytes,
		.expert_inverse = howmany(UINT64_C(1) << 32, config->local_experts),
	};
	capacity = shape->capacity;
	staged = (size_t)shape->max_tokens * shape->fanout;
	slot_bytes = shape->top_k * sizeof(int32_t);
	result_bytes = mori_dtype_bytes(config->combine_dtype, config->hidden);
	staged_bytes = mori_ep_widest_staged(config);

	*end = start + sizeof(struct mori_ep_control);
	if (config->mask_late_ranks) {
		mori_ep_mask_lay_out(config, ranks, node_ranks < ranks, shape, end);
		staged = 0;
	} else if (node_ranks < ranks) {
		/* Across nodes, rows are staged at the experts' rank, and not at their origin. */
		lay_out_network(config, ranks, node_ranks, staged_bytes, shape, end);
		staged = capacity;
		staged_bytes = result_bytes;
	}
	shape->ids = mori_ep_place(end, capacity, slot_bytes);
	shape->weights = mori_ep_place(end, capacity, slot_bytes);
	shape->origins = mori_ep_place(end, capacity, sizeof(int32_t));
	shape->returns = mori_ep_place(end, capacity, sizeof(uint32_t));
	shape->scales = mori_ep_place(end, capacity, shape->scale_bytes);
	shape->staged_weights = mori_ep_place(end, staged, slot_bytes);
	shape->rows = mori_ep_place(end, capacity,
				    mori_dtype_bytes(config->dispatch_dtype, config->hidden));
	if (config->combine_modes != MORI_EP_EXTERNAL_ONLY)
		shape->results = mori_ep_place(end, capacity, result_bytes);
	if (config->combine_modes != MORI_EP_ZERO_COPY_ONLY)
		shape->staged_rows = mori_ep_place(end, staged, staged_bytes);
	return 0;
}

int mori_ep_heap_bytes(const struct mori_ep_config *given, int ranks, size_t *bytes)
{
	return mori_ep_heap_bytes_across(given, ranks, ranks, bytes);
}

int mori_ep_heap_bytes_across(const struct mori_ep_config *given, int ranks, int ranks_per_node,
			      size_t *bytes)
{
	struct mori_ep_config config;
	struct mori_ep_shape shape;
	int err = MORI_SIZED_READ(mori_ep_config, timeout_seconds, &config, given);

	if (!err && !bytes)
		return mori_log_error(EINVAL, "bytes is NULL");
	return err ? err
		   : mori_ep_lay_out(&config, ranks, ranks_per_node, MORI_SHMEM_RESERVED, &shape,
				     bytes);
}
