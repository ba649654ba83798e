/* The arguments of the example's two kernels. Matrices are dense bf16, a row for each output. */
#ifndef MORI_EXAMPLES_MOE_LAYER_KERNELS_H
#define MORI_EXAMPLES_MOE_LAYER_KERNELS_H

#include "kernels/comm/link.h"

#define EXPERT_TILE 32
#define EXPERT_GPU_THREADS 256

struct expert_launch {
	MORI_GLOBAL const int32_t *counts;     /* [experts]: the rows in each group */
	MORI_GLOBAL const uint16_t *in;	       /* [experts][group_rows][hidden] */
	MORI_GLOBAL const uint16_t *gate, *up; /* [experts][inner][hidden] */
	MORI_GLOBAL const uint16_t *down;      /* [experts][hidden][inner] */
	MORI_GLOBAL uint16_t *middle;	       /* [experts][group_rows][inner] */
	MORI_GLOBAL uint16_t *out;	       /* [experts][group_rows][hidden] */
	uint32_t experts, group_rows, hidden, inner;
};

extern const struct mori_program expert_program;

#endif
