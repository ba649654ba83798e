/*
 * Every rank's input, and what dispatch and combine must make of it, worked out naively from a
 * seed. No rank has to trust another's word for any of it.
 */
#ifndef MORI_BENCH_EP_REFERENCE_H
#define MORI_BENCH_EP_REFERENCE_H

#include "bench/ep/plan.h"
#include "kernels/comm/link.h"

/* A token is known by its origin: rank * max_tokens + its index there. */
struct mori_ep_truth {
	const struct mori_ep_plan *plan;
	uint64_t seed;
	int tokens[MORI_MAX_RANKS];
	int32_t *ids;		/* [origin][top_k] */
	uint64_t *destinations; /* [origin]: a bit for each rank */
	/* A rank's experts turn each byte of a row into an element, by that rank's table. */
	uint32_t codes[MORI_MAX_RANKS][256];
	float values[MORI_MAX_RANKS][256];
};

enum mori_ep_field {
	MORI_EP_FIELD_ROW,
	MORI_EP_FIELD_IDS,
	MORI_EP_FIELD_WEIGHTS,
	MORI_EP_FIELD_SCALES,
	MORI_EP_FIELD_ORIGIN,
	MORI_EP_FIELD_RESULT, /* from the experts of one rank */
	MORI_EP_FIELD_SUM,
	MORI_EP_FIELD_WEIGHT_SUM, /* when every rank sends back the weights that it got */
};

/** mori_ep_truth_create() - each @round has other data; NULL (logged) if memory runs out */
struct mori_ep_truth *mori_ep_truth_create(const struct mori_ep_plan *plan, int tokens, int round);
void mori_ep_truth_free(struct mori_ep_truth *truth);

/** mori_ep_truth_arrivals() - count the tokens that reach @rank; @origins, if set, lists them */
size_t mori_ep_truth_arrivals(const struct mori_ep_truth *truth, int rank, int32_t *origins);

size_t mori_ep_field_bytes(const struct mori_ep_plan *plan, enum mori_ep_field field);

/**
 * mori_ep_truth_field() - write one field of a token
 * @rank: whose result is wanted
 * @scratch: room for mori_ep_row_bytes()
 */
void mori_ep_truth_field(const struct mori_ep_truth *truth, enum mori_ep_field field,
			 int32_t origin, int rank, void *out, uint8_t *scratch);

/** mori_ep_mix() - a hash of @seed and @value */
uint64_t mori_ep_mix(uint64_t seed, uint64_t value);

#endif
