/* The example's random model, and the layer's expected output, computed naively. */
#ifndef MORI_EXAMPLES_MOE_LAYER_MODEL_H
#define MORI_EXAMPLES_MOE_LAYER_MODEL_H

#include <stdint.h>

/* No size is a whole number of tiles. Tokens and experts are for each rank. */
enum {
	RANKS = 4,
	TOKENS = 45,
	EXPERTS = 3,
	TOP_K = 4,
	HIDDEN = 200,
	INNER = 136,
	ALL_TOKENS = RANKS * TOKENS,
	ALL_EXPERTS = RANKS * EXPERTS
};

/* All but the logits is bf16. */
struct model {
	uint16_t tokens[ALL_TOKENS][HIDDEN];
	float logits[ALL_TOKENS][ALL_EXPERTS];
	uint16_t gate[ALL_EXPERTS][INNER][HIDDEN], up[ALL_EXPERTS][INNER][HIDDEN];
	uint16_t down[ALL_EXPERTS][HIDDEN][INNER];
	double expected[ALL_TOKENS][HIDDEN];
};

void model_make(struct model *model);

/** model_error() - the largest error of a token, as a share of what the experts add to it */
double model_error(const struct model *model, const uint16_t *out);

#endif
