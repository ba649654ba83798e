/* What the host gives the kernels that write, copy and compare a pattern, to load a GPU. */
#ifndef MORI_KERNELS_TOOLS_PATTERN_H
#define MORI_KERNELS_TOOLS_PATTERN_H

#include "kernels/comm/link.h"

/* What a block takes at a time. Buffers are a whole number of chunks. */
#define MORI_PATTERN_CHUNK 16384
#define MORI_PATTERN_THREADS 256
/* Between the seeds of the terms of a sum. */
#define MORI_PATTERN_STRIDE 0x61c88647u

/* Word i of a pattern depends on seed + i alone, and no two words are equal. */
struct mori_pattern_launch {
	MORI_GLOBAL char *to;
	MORI_GLOBAL const char *from;
	MORI_GLOBAL uint64_t *wrong; /* compare adds the number of words that differ */
	uint32_t chunks, seed;
	uint32_t passes; /* copy: how often */
	uint32_t terms;	 /* compare: how many patterns each word is the sum of */
};

#endif
