/* Where the tokens go. fields.c has what they hold. */
#include "bench/ep/reference.h"

#include <math.h>
#include <stdlib.h>

#include "bench/ep/numbers.h"
#include "runtime/base/log.h"

uint64_t mori_ep_mix(uint64_t seed, uint64_t value)
{
	uint64_t bits = seed + (value + 1) * UINT64_C(0x9e3779b97f4a7c15);

	bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
	return bits ^ bits >> 31;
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
	uint64_t seed = mori_ep_mix(mori_ep_seed_of(truth, MORI_EP_FIELD_IDS, origin), slot);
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
	case MORI_EP_REPEATING:
		if (slot && (seed >> 8) % 3 == 0)
			return taken[(seed >> 16) % slot];
		return (seed >> 16) % experts;
	default:
		return draw_expert(seed, experts, taken, slot);
	}
}

static void route_rank(struct mori_ep_truth *truth, int rank, int tokens)
{
	const struct mori_ep_config *config = &truth->plan->config;
	uint64_t noise = mori_ep_seed_of(truth, MORI_EP_FIELD_ORIGIN, rank);

	if (truth->plan->ragged && noise % 4)
		tokens = noise % 4 == 1 ? 0 : (noise >> 8) % (tokens + 1);
	truth->ranks[rank].tokens = tokens;
	for (int token = 0; token < tokens; token++) {
		int32_t origin = rank * config->max_tokens + token,
			*ids = truth->ids + (size_t)origin * config->top_k;

		for (int slot = 0; slot < config->top_k; slot++)
			ids[slot] = choose_expert(truth, origin, slot, ids);
	}
}

/* fp8 gets all its codes. The wider types get values from below fp8's range to above it. */
static void make_results(struct mori_ep_truth *truth, size_t count)
{
	enum mori_dtype dtype = truth->plan->config.combine_dtype;
	uint64_t seed = mori_ep_seed_of(truth, MORI_EP_FIELD_RESULT, -1);

	for (size_t i = 0; i < count; i++) {
		uint64_t noise = mori_ep_mix(seed, i);
		float value = ldexpf((int32_t)noise, (int)((noise >> 32) % 26) - 47);

		truth->codes[i] = mori_dtype_bytes(dtype, 1) == 1
					  ? (i * (seed | 1) + (seed >> 8)) % 256
					  : mori_reference_encode(dtype, value);
		truth->values[i] = mori_reference_decode(dtype, truth->codes[i]);
	}
}

struct mori_ep_truth *mori_ep_truth_create(const struct mori_ep_plan *plan, int tokens, int round)
{
	struct mori_ep_truth *truth = calloc(1, sizeof(*truth));
	size_t origins = (size_t)plan->ranks * plan->config.max_tokens,
	       results = (size_t)plan->ranks * mori_ep_rank_owners(plan) + UINT8_MAX;

	if (truth) {
		truth->ranks = calloc(plan->ranks, sizeof(*truth->ranks));
		truth->ids = calloc(origins, plan->config.top_k * sizeof(*truth->ids));
		truth->codes = calloc(results, sizeof(*truth->codes));
		truth->values = calloc(results, sizeof(*truth->values));
	}
	if (!truth || !truth->ranks || !truth->ids || !truth->codes || !truth->values) {
		mori_ep_truth_free(truth);
		mori_log_failure(ENOMEM, "work out the expected results");
		return NULL;
	}
	truth->plan = plan;
	truth->seed = mori_ep_mix(plan->seed, round);
	truth->direct = mori_ep_is_multi_node(plan) && mori_ep_is_direct(plan);
	for (int rank = 0; rank < plan->ranks; rank++)
		route_rank(truth, rank, tokens);
	make_results(truth, results);
	return truth;
}

void mori_ep_truth_free(struct mori_ep_truth *truth)
{
	if (!truth)
		return;
	free(truth->ranks);
	free(truth->ids);
	free(truth->codes);
	free(truth->values);
	free(truth);
}

/* The owners of a token's rows on the ranks from @first up to @end. */
static int list_owners(const struct mori_ep_truth *truth, int32_t origin, int first, int end,
		       int32_t *owners)
{
	const struct mori_ep_config *config = &truth->plan->config;
	const struct mori_ep_truth_rank *source = &truth->ranks[origin / config->max_tokens];
	int local = config->local_experts, count = 0;

	if (source->sends_nothing || origin % config->max_tokens >= source->tokens)
		return 0;
	for (int slot = 0; slot < config->top_k; slot++) {
		int32_t id = truth->ids[(size_t)origin * config->top_k + slot], owner;
		int at = 0;

		if (id < first * local || id >= end * local ||
		    truth->ranks[id / local].owns_nothing)
			continue;
		owner = mori_ep_is_by_expert(truth->plan) ? id : id / local;
		while (at < count && owners[at] < owner)
			at++;
		if (at < count && owners[at] == owner)
			continue;
		memmove(owners + at + 1, owners + at, (count++ - at) * sizeof(*owners));
		owners[at] = owner;
	}
	return count;
}

int mori_ep_truth_owners(const struct mori_ep_truth *truth, int32_t origin,
			 int32_t owners[MORI_EP_MOST_OWNERS])
{
	return list_owners(truth, origin, 0, truth->plan->ranks, owners);
}

size_t mori_ep_truth_arrivals(const struct mori_ep_truth *truth, int rank, size_t *ends,
			      int32_t *origins)
{
	const struct mori_ep_plan *plan = truth->plan;
	int32_t owners[MORI_EP_MOST_OWNERS];
	size_t rows = 0;

	for (int32_t origin = 0; origin < plan->ranks * plan->config.max_tokens; origin++) {
		int count = list_owners(truth, origin, rank, rank + 1, owners);

		for (int i = 0; ends && i < count; i++) {
			size_t at = ends[owners[i] % mori_ep_rank_owners(plan)]++;

			if (origins)
				origins[at] = origin;
		}
		rows += count;
	}
	return rows;
}
