/* What GPUs of one model should have alike, in a node and across a fleet. No reading is among it.
 */
#ifndef MORI_RULES_GPU_TRAITS_H
#define MORI_RULES_GPU_TRAITS_H

#include "cli/rules/rules.h"

/* Bits, so that a rule can take several. */
enum mori_gpu_trait_kind {
	MORI_GPU_CAPACITY = 1, /* more is better */
	MORI_GPU_PARTITIONS = 2,
	MORI_GPU_POWER = 4,
	MORI_GPU_VERSIONS = 8,
};

struct mori_gpu_trait {
	const char *words; /* after "its" */
	enum mori_fact fact;
	enum mori_gpu_trait_kind kind;
	const char *unit; /* of a number */
	double scale;	  /* the fact's units in one of these */
};

/* Ends with an empty row. */
extern const struct mori_gpu_trait mori_gpu_traits[];

struct mori_gpu_value {
	char text[80];
	char group[48]; /* only GPUs of one group are compared */
};

/** mori_gpu_trait_value() - @gpu's value of @trait; false if it is absent */
bool mori_gpu_trait_value(const struct mori_gpu_trait *trait, const json_t *gpu,
			  struct mori_gpu_value *value);

#endif
