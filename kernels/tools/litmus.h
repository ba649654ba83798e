/* check's test of ordering: a rank that sees a flag must see the data before it. */
#ifndef MORI_KERNELS_TOOLS_LITMUS_H
#define MORI_KERNELS_TOOLS_LITMUS_H

#include "kernels/shmem/args.h"

/* Several packets, and several lines of cache. */
#define MORI_LITMUS_WORDS 2048

/* In the heap. The peer cannot be two rounds ahead, so two of each buffer are enough. */
struct mori_litmus {
	uint64_t sent[2][MORI_LITMUS_WORDS], received[2][MORI_LITMUS_WORDS];
	uint64_t flag, padding[15];
	uint64_t rounds;		   /* that were finished */
	uint64_t stale[MORI_LITMUS_WORDS]; /* how often each word was not yet there */
};

/* For one block, on two ranks that name each other. */
struct mori_litmus_launch {
	MORI_GLOBAL const struct mori_shmem_view *view;
	MORI_GLOBAL struct mori_litmus *state;
	uint32_t peer, rounds;
};

#endif
