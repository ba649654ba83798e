/*
 * Every rank's input, and what dispatch and combine must make of it, worked out naively from a
 * seed. No rank has to trust another's word for any of it.
 *
 * A token is known by its origin: rank * max_tokens + its index there. Each of its received rows
 * has an owner: a rank, or in the layouts by expert an expert.
 */
#ifndef MORI_BENCH_EP_REFERENCE_H
#define MORI_BENCH_EP_REFERENCE_H

#include "bench/ep/plan.h"

#define MORI_EP_MOST_OWNERS 64 /* of one token: the largest top_k */

struct mori_ep_truth {
	const struct mori_ep_plan *plan;
	uint64_t seed;
	bool direct;
	struct mori_ep_truth_rank {
		int tokens;
		/* For a masked rank: its tokens reach no rank; no token has a row on it. */
		bool sends_nothing, owns_nothing;
	} * ranks;
	int32_t *ids; /* [origin][top_k] */
	/* Each element of a token has a random byte. An owner's result is entry owner + byte. */
	uint32_t *codes;
	float *values;
};

enum mori_ep_field {
	MORI_EP_FIELD_ROW, /* as it arrives */
	MORI_EP_FIELD_IDS,
	MORI_EP_FIELD_WEIGHTS,
	MORI_EP_FIELD_SCALES,
	MORI_EP_FIELD_ORIGIN,
	MORI_EP_FIELD_INPUT,  /* the row before it is quantised */
	MORI_EP_FIELD_RESULT, /* of one owner */
	MORI_EP_FIELD_SUM,
	MORI_EP_FIELD_WEIGHT_SUM, /* when every owner sends back the weights that it got */
};

/** mori_ep_truth_create() - each @round has other data; NULL (logged) if memory runs out */
struct mori_ep_truth *mori_ep_truth_create(const struct mori_ep_plan *plan, int tokens, int round);
void mori_ep_truth_free(struct mori_ep_truth *truth);

static inline int mori_ep_rank_owners(const struct mori_ep_plan *plan)
{
	return mori_ep_is_by_expert(plan) ? plan->config.local_experts : 1;
}

/** mori_ep_truth_owners() - list a token's owners in rising order, and return how many */
int mori_ep_truth_owners(const struct mori_ep_truth *truth, int32_t origin,
			 int32_t owners[MORI_EP_MOST_OWNERS]);

/**
 * mori_ep_truth_arrivals() - count the rows that reach @rank
 * @ends: NULL, or an index into @origins for each of the rank's owners, which each row advances
 * @origins: NULL, or where each row's origin is stored
 */
size_t mori_ep_truth_arrivals(const struct mori_ep_truth *truth, int rank, size_t *ends,
			      int32_t *origins);

size_t mori_ep_field_bytes(const struct mori_ep_plan *plan, enum mori_ep_field field);

/** mori_ep_truth_field() - write one field of a token; only a result depends on @owner */
void mori_ep_truth_field(const struct mori_ep_truth *truth, enum mori_ep_field field,
			 int32_t origin, int owner, void *out);

/** mori_ep_mix() - a hash of @seed and @value */
uint64_t mori_ep_mix(uint64_t seed, uint64_t value);

static inline uint64_t mori_ep_seed_of(const struct mori_ep_truth *truth, enum mori_ep_field field,
				       int64_t index)
{
	return mori_ep_mix(mori_ep_mix(truth->seed, field), index);
}

#endif
