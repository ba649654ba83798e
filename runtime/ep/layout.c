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
#define RECORD_ALIGNMENT 64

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
	while (config->max_tokens > 1 << shape->token_bits)
		shape->token_bits++;
	shape->latency_tokens = config->mode == MORI_EP_MODE_AUTO      ? AUTO_LATENCY_TOKENS
				: config->mode == MORI_EP_MODE_LATENCY ? config->max_tokens
								       : 0;
	shape->masks = config->mask_late_ranks;
	shape->pushes = shape->groups == 1 && !shape->masks;
	shape->broadcasts =
		shape->pushes && config->layout == MORI_EP_LAYOUT_FLAT && ranks <= BROADCAST_RANKS;
	shape->count_words = MORI_EP_HEADER_WORDS + (shape->broadcasts ? ranks : buckets);
	/* The sources behind one lost relay take a spare each, on the other ranks of its node. */
	if (shape->masks && shape->groups > 1 && group_ranks > 1)
		shape->spares = howmany(shape->groups, group_ranks - 1);
	shape->inbound = shape->spares + shape->groups;
	/* One more for each peer that may be cut off. With relays, a rank that loses all is out. */
	shape->own_slots = !shape->masks ? 1 : shape->groups - (shape->spares && shape->groups > 2);
	shape->ready_words = 1 + shape->inbound * buckets;
	shape->header = roundup(ranks * buckets * sizeof(uint32_t), sizeof(struct mori_ep_entry));
	shape->top_k_inverse = howmany(UINT64_C(1) << 32, config->top_k);
	shape->expert_inverse = howmany(UINT64_C(1) << 32, config->local_experts);
	shape->bucket_inverse = howmany(UINT64_C(1) << 32, buckets);
}

static void place_all_flags(struct mori_ep_shape *shape, size_t ranks, size_t *end)
{
	struct mori_ep_flags *flags = &shape->flags;
	size_t masks = shape->masks ? ranks : 0,
	       ways = shape->spares ? MORI_EP_WAYS : !shape->pushes;

	flags->counts = place_flags(end, shape->pushes ? ranks * shape->count_words : 0);
	flags->grants = place_flags(end, shape->pushes ? ranks * shape->buckets : 0);
	flags->ready = place_flags(end, (size_t)shape->group_ranks * shape->ready_words);
	for (int kind = 0; kind < MORI_EP_KINDS; kind++) {
		flags->arrived[kind] = place_flags(end, ways * ranks);
		flags->freed[kind] = place_flags(end, ranks);
	}
	flags->routers = place_flags(end, (size_t)2 * MORI_EP_MAX_ROUTERS);
	flags->masks = place_flags(end, masks);
	flags->evictions = place_flags(end, masks);
	flags->unreached = place_flags(end, masks);
	flags->spares = place_flags(end, shape->spares);
	flags->keepalives = place_flags(end, ranks);
	flags->heard = place_flags(end, ranks);
	flags->end = *end;
}

static void place_routes(struct mori_ep_shape *shape, size_t ranks)
{
	struct mori_ep_routes *routes = &shape->routes;
	size_t entry = sizeof(struct mori_ep_entry) / sizeof(uint32_t), tokens = shape->max_tokens;
	size_t held = shape->groups > 1 ? shape->inbound : 0, end = MORI_EP_ROWS_END + 1;

	routes->counts = place_words(&end, shape->buckets);
	routes->offsets = place_words(&end, shape->buckets + 1);
	routes->bases = place_words(&end, ranks * shape->buckets);
	routes->held_tokens = place_words(&end, held);
	routes->entries = place_words(&end, tokens * shape->fanout * entry);
	routes->held = place_words(&end, held * tokens * shape->fanout * entry);
	routes->returns = place_words(&end, shape->pushes ? shape->capacity : 0);
	routes->ids = place_words(&end, 0);
}

/* Fields of these @bytes lie side by side for each token, from @start on. Gives where they end. */
static size_t place_fields(const struct mori_ep_shape *shape, size_t start, const size_t *bytes,
			   struct mori_ep_array *fields)
{
	size_t end = start = roundup(start, RECORD_ALIGNMENT);

	for (int i = 0; i < MORI_EP_INPUTS; i++)
		fields[i].start = place(&end, bytes[i], 16);
	for (int i = 0; i < MORI_EP_INPUTS; i++)
		fields[i].pitch = roundup(end - start, RECORD_ALIGNMENT);
	return start + (size_t)shape->max_tokens * fields->pitch;
}

size_t mori_ep_place_records(const struct mori_ep_shape *shape, size_t row_bytes,
			     struct mori_ep_array *fields)
{
	size_t slots = shape->top_k * sizeof(int32_t),
	       entries = (size_t)shape->max_tokens * shape->fanout;
	const size_t bytes[] = { roundup(row_bytes, RECORD_ALIGNMENT), slots, slots,
				 shape->scale_bytes };

	return place_fields(shape, shape->header + (1 + entries) * sizeof(struct mori_ep_entry),
			    bytes, fields);
}

size_t mori_ep_place_sums(const struct mori_ep_shape *shape, size_t wire_bytes, bool with_weights,
			  struct mori_ep_array *fields)
{
	const size_t bytes[] = { wire_bytes, with_weights ? shape->top_k * sizeof(float) : 0, 0,
				 0 };

	/* They follow the sender's agreement. */
	return place_fields(shape, sizeof(uint32_t), bytes, fields);
}

static size_t lay_out(const struct mori_ep_config *config, int ranks, int group_ranks, size_t start,
		      struct mori_ep_shape *shape)
{
	size_t row_bytes = mori_dtype_bytes(config->dispatch_dtype, config->hidden);
	size_t result_bytes = mori_dtype_bytes(config->combine_dtype, config->hidden);
	size_t slot_bytes = config->top_k * sizeof(int32_t), capacity = config->max_received;
	size_t end = start + sizeof(struct mori_ep_control), staged;
	struct mori_ep_array fields[MORI_EP_INPUTS];

	describe(config, ranks, group_ranks, shape);
	place_routes(shape, ranks);
	place_all_flags(shape, ranks, &end);
	shape->tallies =
		place_rows(&end, MORI_EP_MAX_ROUTERS, sizeof(uint32_t) * ranks * shape->buckets);
	if (!shape->pushes)
		shape->batches = place_slots(&end, shape->inbound + shape->own_slots - 1,
					     mori_ep_place_records(shape, row_bytes, fields));
	if (shape->groups > 1)
		shape->sums = place_slots(
			&end, shape->inbound + shape->groups - 1,
			mori_ep_place_sums(shape, widest_wire(result_bytes), true, fields));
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

/* On the direct path a dead rank holds up no other's tokens, so a masking handle prefers it. */
bool mori_ep_goes_direct(const struct mori_ep_config *config, struct mori_ep_job job)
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
	return lay_out(config, job.ranks, mori_ep_goes_direct(config, job) ? 1 : job.node_ranks,
		       start, shape);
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
