#include "bench/ep/reference.h"

#include <math.h>
#include <stdlib.h>

#include "bench/ep/numbers.h"
#include "runtime/base/log.h"

#define BLOCK 128

uint64_t mori_ep_mix(uint64_t seed, uint64_t value)
{
	uint64_t bits = seed + (value + 1) * UINT64_C(0x9e3779b97f4a7c15);

	bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
	return bits ^ bits >> 31;
}

static uint64_t seed_of(const struct mori_ep_truth *truth, enum mori_ep_field field, int64_t index)
{
	return mori_ep_mix(mori_ep_mix(truth->seed, field), index);
}

static int32_t draw_expert(uint64_t seed, int experts, const int32_t *taken, int count)
{
	for (uint64_t attempt = 0;; attempt++) {
		int32_t id = mori_ep_mix(seed, attempt) % experts;
		bool repeats = false;

		for (int i = 0; i < count; i++)
			repeats |= taken[i] == id;
		if (!repeats || count >= experts)
			return id;
	}
}

static int32_t choose_expert(const struct mori_ep_truth *truth, int32_t origin, int slot,
			     const int32_t *taken)
{
	const struct mori_ep_plan *plan = truth->plan;
	int local = plan->config.local_experts, experts = plan->ranks * local,
	    rank = origin / plan->config.max_tokens;
	uint64_t seed = mori_ep_mix(seed_of(truth, MORI_EP_FIELD_IDS, origin), slot);
	int64_t turn = (int64_t)origin * plan->config.top_k + slot;

	if (plan->ragged && seed % 8 == 0)
		return -1;
	switch (plan->pattern) {
	case MORI_EP_ROUND_ROBIN:
		return turn % experts;
	case MORI_EP_REMOTE_ROUND_ROBIN:
		return ((rank + 1) * local + turn % MAX(experts - local, 1)) % experts;
	case MORI_EP_SPREAD:
		return (origin + slot) % plan->ranks * local + (seed >> 8) % local;
	case MORI_EP_ALL_TO_ONE:
		return 0;
	default:
		return draw_expert(seed, experts, taken, slot);
	}
}

static void route_rank(struct mori_ep_truth *truth, int rank, int tokens)
{
	const struct mori_ep_config *config = &truth->plan->config;
	uint64_t noise = seed_of(truth, MORI_EP_FIELD_ORIGIN, rank);

	if (truth->plan->ragged && noise % 4)
		tokens = noise % 4 == 1 ? 0 : (noise >> 8) % (tokens + 1);
	truth->tokens[rank] = tokens;
	for (int token = 0; token < tokens; token++) {
		int32_t origin = rank * config->max_tokens + token,
			*ids = truth->ids + (size_t)origin * config->top_k;

		for (int slot = 0; slot < config->top_k; slot++) {
			ids[slot] = choose_expert(truth, origin, slot, ids);
			if (ids[slot] >= 0)
				truth->destinations[origin] |= UINT64_C(1)
							       << ids[slot] / config->local_experts;
		}
	}
}

/* fp8 gets all its codes. The wider types get values from below fp8's range to above it. */
static void make_experts(struct mori_ep_truth *truth, int rank)
{
	enum mori_dtype dtype = truth->plan->config.combine_dtype;
	uint64_t seed = seed_of(truth, MORI_EP_FIELD_RESULT, rank);

	for (int byte = 0; byte < 256; byte++) {
		uint64_t noise = mori_ep_mix(seed, byte);
		float value = ldexpf((int32_t)noise, (int)((noise >> 32) % 26) - 47);

		truth->codes[rank][byte] = mori_dtype_bytes(dtype, 1) == 1
						   ? (byte * (seed | 1) + (seed >> 8)) % 256
						   : mori_reference_encode(dtype, value);
		truth->values[rank][byte] = mori_reference_decode(dtype, truth->codes[rank][byte]);
	}
}

struct mori_ep_truth *mori_ep_truth_create(const struct mori_ep_plan *plan, int tokens, int round)
{
	struct mori_ep_truth *truth = calloc(1, sizeof(*truth));
	size_t origins = (size_t)plan->ranks * plan->config.max_tokens;

	if (truth) {
		truth->ids = calloc(origins, plan->config.top_k * sizeof(*truth->ids));
		truth->destinations = calloc(origins, sizeof(*truth->destinations));
	}
	if (!truth || !truth->ids || !truth->destinations) {
		mori_ep_truth_free(truth);
		mori_log_failure(ENOMEM, "work out the expected results");
		return NULL;
	}
	truth->plan = plan;
	truth->seed = mori_ep_mix(plan->seed, round);
	for (int rank = 0; rank < plan->ranks; rank++) {
		route_rank(truth, rank, tokens);
		make_experts(truth, rank);
	}
	return truth;
}

void mori_ep_truth_free(struct mori_ep_truth *truth)
{
	if (!truth)
		return;
	free(truth->ids);
	free(truth->destinations);
	free(truth);
}

size_t mori_ep_truth_arrivals(const struct mori_ep_truth *truth, int rank, int32_t *origins)
{
	size_t count = 0;

	for (int32_t origin = 0; origin < truth->plan->ranks * truth->plan->config.max_tokens;
	     origin++) {
		if (!(truth->destinations[origin] >> rank & 1))
			continue;
		if (origins)
			origins[count] = origin;
		count++;
	}
	return count;
}

size_t mori_ep_field_bytes(const struct mori_ep_plan *plan, enum mori_ep_field field)
{
	switch (field) {
	case MORI_EP_FIELD_ROW:
		return mori_ep_row_bytes(plan);
	case MORI_EP_FIELD_SCALES:
		return plan->config.scale_bytes;
	case MORI_EP_FIELD_ORIGIN:
		return sizeof(int32_t);
	case MORI_EP_FIELD_RESULT:
	case MORI_EP_FIELD_SUM:
		return mori_ep_result_bytes(plan);
	default:
		return plan->config.top_k * sizeof(int32_t);
	}
}

static void fill_randomly(uint64_t seed, uint8_t *bytes, size_t size)
{
	uint64_t last = mori_ep_mix(seed, size / 8);

	for (size_t i = 0; i < size / 8; i++)
		memcpy(bytes + i * 8, &(uint64_t){ mori_ep_mix(seed, i) }, 8);
	memcpy(bytes + size / 8 * 8, &last, size % 8);
}

static void store_code(void *array, size_t size, size_t index, uint32_t code)
{
	if (size == 1)
		((uint8_t *)array)[index] = code;
	else if (size == 2)
		((uint16_t *)array)[index] = code;
	else
		((uint32_t *)array)[index] = code;
}

/* The bytes that make elements @first on. fp4 has fewer bytes than elements, so they repeat. */
static void pick_bytes(const uint8_t *row, size_t row_bytes, size_t first, int count,
		       uint8_t *picked)
{
	for (size_t i = 0, at = first % row_bytes; i < (size_t)count;
	     i++, at = at + 1 < row_bytes ? at + 1 : 0)
		picked[i] = row[at];
}

static void send_over_wire(const struct mori_ep_plan *plan, float *values, int count)
{
	float largest = plan->wire_dtype == MORI_DTYPE_FP8_E4M3_FNUZ ? 240 : 448, peak = 0x1p-100f;

	for (int i = 0; i < count; i++)
		peak = fmaxf(peak, fabsf(values[i]));
	if (plan->wire == MORI_EP_WIRE_FP8_DIRECT)
		peak = largest;
	for (int i = 0; i < count; i++)
		values[i] =
			mori_reference_decode(plan->wire_dtype,
					      mori_reference_encode(plan->wire_dtype,
								    values[i] * (largest / peak))) *
			(peak / largest);
}

/* What a rank, or across nodes the @size ranks of a node, send back; false if nothing. */
static bool answer_block(const struct mori_ep_truth *truth, int32_t origin, int first, int size,
			 const uint8_t *bytes, int count, float *values)
{
	const struct mori_ep_plan *plan = truth->plan;
	enum mori_dtype dtype = plan->config.combine_dtype;
	bool any = false;

	for (int rank = first; rank < first + size; rank++) {
		if (!(truth->destinations[origin] >> rank & 1))
			continue;
		for (int i = 0; i < count; i++)
			values[i] = (any ? values[i] : 0) + truth->values[rank][bytes[i]];
		any = true;
	}
	for (int i = 0; any && size > 1 && i < count; i++)
		values[i] = mori_reference_decode(dtype, mori_reference_encode(dtype, values[i]));
	if (any && plan->wire)
		send_over_wire(plan, values, count);
	return any;
}

static void sum_block(const struct mori_ep_truth *truth, int32_t origin, const uint8_t *bytes,
		      int count, float *sums)
{
	const struct mori_ep_plan *plan = truth->plan;
	int size =
		mori_ep_is_multi_node(plan) && !plan->config.mask_late_ranks ? plan->node_ranks : 1;
	float values[BLOCK];

	memset(sums, 0, count * sizeof(*sums));
	for (int first = 0; first < truth->plan->ranks; first += size)
		if (answer_block(truth, origin, first, size, bytes, count, values))
			for (int i = 0; i < count; i++)
				sums[i] += values[i];
}

static void write_elements(const struct mori_ep_truth *truth, enum mori_ep_field field,
			   int32_t origin, int rank, void *out, uint8_t *row)
{
	const struct mori_ep_config *config = &truth->plan->config;
	size_t size = mori_dtype_bytes(config->combine_dtype, 1),
	       row_bytes = mori_ep_row_bytes(truth->plan);
	uint8_t bytes[BLOCK];
	float sums[BLOCK];

	fill_randomly(seed_of(truth, MORI_EP_FIELD_ROW, origin), row, row_bytes);
	for (int first = 0; first < config->hidden; first += BLOCK) {
		int count = MIN(BLOCK, config->hidden - first);

		pick_bytes(row, row_bytes, first, count, bytes);
		if (field == MORI_EP_FIELD_RESULT) {
			for (int i = 0; i < count; i++)
				store_code(out, size, first + i, truth->codes[rank][bytes[i]]);
			continue;
		}
		sum_block(truth, origin, bytes, count, sums);
		for (int i = 0; i < count; i++)
			store_code(out, size, first + i,
				   mori_reference_encode(config->combine_dtype, sums[i]));
	}
}

/* Multiples of 2^-16, whose sums are exact. */
static void write_weights(const struct mori_ep_truth *truth, int32_t origin, int times, float *out)
{
	for (int slot = 0; slot < truth->plan->config.top_k; slot++)
		out[slot] =
			times * 0x1p-16f *
			(mori_ep_mix(seed_of(truth, MORI_EP_FIELD_WEIGHTS, origin), slot) % 65536);
}

void mori_ep_truth_field(const struct mori_ep_truth *truth, enum mori_ep_field field,
			 int32_t origin, int rank, void *out, uint8_t *scratch)
{
	size_t bytes = mori_ep_field_bytes(truth->plan, field);

	switch (field) {
	case MORI_EP_FIELD_IDS:
		memcpy(out, truth->ids + (size_t)origin * truth->plan->config.top_k, bytes);
		break;
	case MORI_EP_FIELD_ORIGIN:
		memcpy(out, &origin, bytes);
		break;
	case MORI_EP_FIELD_WEIGHTS:
		write_weights(truth, origin, 1, out);
		break;
	case MORI_EP_FIELD_WEIGHT_SUM:
		write_weights(truth, origin, __builtin_popcountll(truth->destinations[origin]),
			      out);
		break;
	case MORI_EP_FIELD_RESULT:
	case MORI_EP_FIELD_SUM:
		write_elements(truth, field, origin, rank, out, scratch);
		break;
	default:
		fill_randomly(seed_of(truth, field, origin), out, bytes);
	}
}
