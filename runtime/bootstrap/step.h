/*
 * A collective step. Each rank sends its part to its leader. The leaders send each other what the
 * other's group needs of their own, and each then answers its ranks.
 */
#ifndef MORI_BOOTSTRAP_STEP_H
#define MORI_BOOTSTRAP_STEP_H

#include "runtime/bootstrap/state.h"

/* An item of an exchange travels behind the numbers of its sender and its receiver. */
#define MORI_ITEM_HEADER (2 * sizeof(uint32_t))

struct mori_part {
	char *data;
	size_t size;
};

struct mori_step {
	const char *name;
	enum {
		MORI_STEP_GATHER,
		MORI_STEP_FETCH,
		MORI_STEP_BROADCAST,
		MORI_STEP_REDUCE,
		MORI_STEP_EXCHANGE,
	} kind;
	size_t size; /* of a rank's part, or of an item with its header */
	int from;    /* of a fetch or a broadcast */
	void (*merge)(void *sum, const void *next, size_t size);
};

/** mori_step_bytes() - what ranks @from give to ranks @to; in an exchange, the most they may */
size_t mori_step_bytes(const struct mori_step *step, struct mori_rank_range from,
		       struct mori_rank_range to);

/** mori_step_route() - what ranks @to need of @count @parts, to free(); 0 or -ENOMEM */
int mori_step_route(const struct mori_step *step, const struct mori_part *parts, int count,
		    struct mori_rank_range to, struct mori_part *out);

/**
 * mori_step_lead() - a leader's side of a step
 * @outcome: starts with this rank's own failure, if it has one
 * Return: this rank's result, to free(), unless @outcome has an error.
 */
struct mori_part mori_step_lead(struct mori_bootstrap *bootstrap, const struct mori_step *step,
				struct mori_part own, struct mori_bootstrap_outcome *outcome);

#endif
