/* Placing a handle's arrays in the heap, and in its routes. */
#include <assert.h>

#include "runtime/ep/ep.h"

#define AUTO_LATENCY_TOKENS 256
/* What the direct path may add to the heap before a masking handle takes relays instead. */
#define AUTO_DIRECT_BYTES ((size_t)2 << 30)
/* A grant takes a round trip, which up to this many ranks do without. */
#define BROADCAST_RANKS 16
/* Arrays of flags start on their own cache line. */
#define FLAG_ALIGNMENT 128

static_assert((int)MORI_EP_LAYOUT_EXPERT == MORI_EP_PACKED &&
		      (int)MORI_EP_LAYOUT_PADDED == MORI_EP_PADDED &&
		      (int)MORI_EP_SCALE_POW2 == MORI_SCALE_POW2 &&
		      (int)MORI_EP_SCALE_E8M0 == MORI_SCALE_E8M0,
	      "kernels take the public values");

/* The offset of @bytes that are put at *@end, which moves past them. */
static uint64_t place(size_t *end, size_t bytes, size_t alignment)
{
	size_t offset = roundup(*end, alignment);

	*end = offset + bytes;
	return offset;
}

static uint64_t place_rows(size_t *end, size_t rows, size_t row_bytes)
{
	return place(end, rows * row_bytes, MORI_HEAP_ALIGNMENT);
}

static uint64_t place_flags(size_t *end, size_t count)
{
	return place(end, count * sizeof(uint64_t), FLAG_ALIGNMENT);
}

/* Users see some of these arrays, so each is as well aligned as an allocation. */
static uint64_t place_words(size_t *end, size_t count)
{
	return place(end, count, MORI_HEAP_ALIGNMENT / sizeof(uint32_t));
}

static struct mori_ep_slots place_slots(size_t *end, size_t count, size_t bytes)
{
	bytes = roundup(bytes, MORI_HEAP_ALIGNMENT);
	return (struct mori_ep_slots){ place_rows(end, count, bytes), bytes };
}

/* A short row grows on the wire, which takes whole blocks. */
static size_t widest_wire(size_t row_bytes)
{
	size_t widest = row_bytes;

	for (int wire = MORI_EP_WIRE_FP8_DIRECT; wire <= MORI_EP_WIRE_FP4_BLOCKWISE; wire++)
		widest = MAX(widest,
			     mori_wire_bytes(mori_ep_wire_of(wire, false), roundup(row_bytes, 2)));
	return widest;
}

static void describe(const struct mori_ep_config *config, int ranks, int group_ranks,
		     struct mori_ep_shape *shape)
{
	int buckets = config->layout == MORI_EP_LAYOUT_FLAT ? 1 : config->local_experts;

	/* Handles' shapes are compared as bytes. */
	memset(shape, 0, sizeof(*shape));
	shape->ranks = ranks;
	shape->max_tokens = config->max_tokens;
	shape->capacity = config->max_received;
	shape->top_k = config->top_k;
	shape->local_experts = config->local_experts;
	shape->scale_bytes = config->scale_bytes;
	shape->layout = config->layout;
	shape->alignment = config->expert_alignment;
	shape->expert_rows = config->expert_rows ? config->expert_rows : config->max_received;
	/* GEMMs load a column 16 bytes at a time. */
	shape->scale_rows = roundup(shape->expert_rows, 4);
	shape->buckets = buckets;
	shape->groups = ranks / group_ranks;
	shape->group_ranks = group_ranks;
	shape->fanout = MIN(config->top_k, ranks * buckets);
	shape->group_fanout = MIN(config->top_k, group_ranks * buckets);
	while (config->max_tokens > 1 << shape->token_bits)
		shape->token_bits++;
	shape->latency_tokens = config->mode == MORI_EP_MODE_AUTO      ? AUTO_LATENCY_TOKENS
				: config->mode == MORI_EP_MODE_LATENCY ? config->max_tokens
								       : 0;
	shape->masks = config->mask_late_ranks;
	shape->pushes = shape->groups == 1 && !shape->masks;
	shape->broadcasts =
		shape->pushes && config->layout == MORI_EP_LAYOUT_FLAT && ranks <= BROADCAST_RANKS;
	shape->expert_inverse = howmany(UINT64_C(1) << 32, config->local_experts);
	shape->bucket_inverse = howmany(UINT64_C(1) << 32, buckets);
}

/* Kernels prefetch all that comes before the keepalives. */
static void place_all_flags(struct mori_ep_shape *shape, size_t ranks, size_t *end)
{
	struct mori_ep_flags *flags = &shape->flags;
	size_t buckets = ranks * shape->buckets, masks = shape->masks ? ranks : 0;

	flags->counts = place_flags(end, buckets + ranks * MORI_EP_HEADER_WORDS);
	flags->grants = place_flags(end, shape->broadcasts ? ranks * ranks
					 : shape->pushes   ? buckets
							   : 0);
	flags->landed = place_flags(end, shape->pushes ? 0 : ranks);
	flags->ready = place_flags(end, buckets + shape->group_ranks);
	flags->returned = place_flags(end, shape->groups > 1 ? ranks : 0);
	for (int kind = 0; kind < MORI_EP_KINDS; kind++)
		flags->freed[kind] = place_flags(end, ranks);
	flags->routed = place_flags(end, MORI_EP_MAX_ROUTERS);
	flags->tallied = place_flags(end, MORI_EP_MAX_ROUTERS);
	flags->masks = place_flags(end, masks);
	flags->silenced = place_flags(end, masks);
	flags->unreached = place_flags(end, masks);
	flags->keepalives = place_flags(end, ranks);
	flags->heard = place_flags(end, ranks);
	flags->end = *end;
}

static void place_routes(struct mori_ep_shape *shape, size_t ranks)
{
	struct mori_ep_routes *routes = &shape->routes;
	size_t entry = sizeof(struct mori_ep_entry) / sizeof(uint32_t), tokens = shape->max_tokens;
	size_t held = shape->groups > 1 ? shape->groups : 0, end = MORI_EP_ROWS_END + 1;

	routes->counts = place_words(&end, shape->buckets);
	routes->offsets = place_words(&end, shape->buckets + 1);
	routes->bases = place_words(&end, ranks * shape->buckets);
	routes->held_tokens = place_words(&end, held);
	routes->entries = place_words(&end, tokens * shape->fanout * entry);
	routes->held = place_words(&end, held * tokens * shape->group_fanout * entry);
	routes->returns = place_words(&end, shape->pushes ? shape->capacity : 0);
	routes->ids = place_words(&end, 0);
}

/* What passes through holders. With a mask, each group is sent its own copy of the records. */
static void place_slots_of_groups(struct mori_ep_shape *shape, size_t row_bytes,
				  size_t result_bytes, size_t *end)
{
	size_t tokens = shape->max_tokens, both_ways = 2 * shape->groups - 1;

	shape->manifests =
		place_slots(end, both_ways,
			    mori_ep_manifest_entries(shape) +
				    tokens * shape->group_fanout * sizeof(struct mori_ep_entry));
	shape->records = place_slots(end, shape->masks ? both_ways : shape->groups,
				     tokens * mori_ep_record_of(shape, row_bytes).bytes);
	if (shape->groups > 1)
		shape->sums = place_slots(
			end, both_ways,
			MORI_EP_SUMS_HEADER +
				tokens * mori_ep_sum_bytes(shape, widest_wire(result_bytes), true));
}

static size_t lay_out(const struct mori_ep_config *config, int ranks, int group_ranks, size_t start,
		      struct mori_ep_shape *shape)
{
	size_t row_bytes = mori_dtype_bytes(config->dispatch_dtype, config->hidden);
	size_t result_bytes = mori_dtype_bytes(config->combine_dtype, config->hidden);
	size_t slot_bytes = config->top_k * sizeof(int32_t), capacity = config->max_received;
	size_t end = start + sizeof(struct mori_ep_control), staged;

	describe(config, ranks, group_ranks, shape);
	place_routes(shape, ranks);
	place_all_flags(shape, ranks, &end);
	shape->tallies =
		place_rows(&end, MORI_EP_MAX_ROUTERS, sizeof(uint32_t) * ranks * shape->buckets);
	if (!shape->pushes)
		place_slots_of_groups(shape, row_bytes, result_bytes, &end);
	/* A rank that is a group by itself reads combine's input where it is. */
	staged = shape->pushes				 ? (size_t)shape->max_tokens * shape->fanout
		 : shape->groups > 1 && group_ranks == 1 ? 0
							 : capacity;
	shape->ids = place_rows(&end, capacity, slot_bytes);
	shape->weights = place_rows(&end, capacity, slot_bytes);
	shape->origins = place_rows(&end, capacity, sizeof(int32_t));
	shape->returns = place_rows(&end, shape->pushes ? capacity : 0, sizeof(uint32_t));
	shape->scales = place_rows(&end, capacity / shape->expert_rows * shape->scale_rows,
				   shape->scale_bytes);
	shape->staged_weights = place_rows(&end, staged, slot_bytes);
	shape->rows = place_rows(&end, capacity, row_bytes);
	if (config->combine_modes != MORI_EP_EXTERNAL_ONLY)
		shape->results = place_rows(&end, capacity, result_bytes);
	if (config->combine_modes != MORI_EP_ZERO_COPY_ONLY)
		shape->staged_rows = place_rows(
			&end, staged, shape->groups > 1 ? result_bytes : widest_wire(result_bytes));
	return end;
}

/* On the direct path a dead rank takes no other with it, so a masking handle prefers that path. */
static bool goes_direct(const struct mori_ep_config *config, struct mori_ep_job job)
{
	struct mori_ep_shape shape;

	if (job.node_ranks == job.ranks || job.rail_only)
		return false;
	if (config->path != MORI_EP_PATH_AUTO || !config->mask_late_ranks)
		return config->path == MORI_EP_PATH_DIRECT;
	return lay_out(config, job.ranks, 1, 0, &shape) <=
	       lay_out(config, job.ranks, job.node_ranks, 0, &shape) + AUTO_DIRECT_BYTES;
}

size_t mori_ep_lay_out(const struct mori_ep_config *config, struct mori_ep_job job, size_t start,
		       struct mori_ep_shape *shape)
{
	return lay_out(config, job.ranks, goes_direct(config, job) ? 1 : job.node_ranks, start,
		       shape);
}

int mori_ep_heap_bytes(const struct mori_ep_config *given, int ranks, size_t *bytes)
{
	return mori_ep_heap_bytes_across(given, ranks, ranks, bytes);
}

int mori_ep_heap_bytes_across(const struct mori_ep_config *given, int ranks, int ranks_per_node,
			      size_t *bytes)
{
	struct mori_ep_job job = { ranks, ranks_per_node };
	struct mori_ep_config config;
	struct mori_ep_shape shape;
	int err = MORI_SIZED_READ(mori_ep_config, timeout_seconds, &config, given);

	if (!err && !bytes)
		return mori_log_error(EINVAL, "bytes is NULL");
	if (!err)
		err = mori_ep_resolve_config(&config, job);
	if (err)
		return err;
	*bytes = mori_ep_lay_out(&config, job, MORI_SHMEM_RESERVED, &shape);
	/* The job may turn out to be rail-only. */
	job.rail_only = config.path == MORI_EP_PATH_AUTO;
	*bytes = MAX(*bytes, mori_ep_lay_out(&config, job, MORI_SHMEM_RESERVED, &shape));
	return 0;
}
