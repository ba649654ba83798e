/* The arguments of the kernels in kernels.c. */
#ifndef MORI_TESTS_EP_KERNELS_H
#define MORI_TESTS_EP_KERNELS_H

#include "kernels/reduce/quant_args.h"
#include "kernels/shmem/args.h"

#define RING_WORDS 301

/* In the heap. */
struct ring {
	uint64_t inbox[RING_WORDS], outbox[RING_WORDS], fetched[RING_WORDS];
	uint64_t signal, tickets, mistakes;
};

struct ring_launch {
	MORI_GLOBAL const struct mori_shmem_view *view;
	MORI_GLOBAL struct ring *ring;
	uint32_t laps;
	uint32_t stray_peer; /* if not 0, only put to this rank */
};

#define ROUNDS_THREADS 128
#define ROUNDS_ROWS 32

/* A block's, in the heap. Rounds take the two halves in turn. */
struct rounds {
	uint64_t inbox[2][ROUNDS_THREADS][ROUNDS_ROWS], outbox[2][ROUNDS_THREADS][ROUNDS_ROWS];
	uint64_t signal, mistakes, requests, posting_ticks;
};

struct rounds_launch {
	MORI_GLOBAL const struct mori_shmem_view *view;
	MORI_GLOBAL struct rounds *blocks;
	uint32_t rounds, grid;
	uint32_t posters; /* of each block */
	uint32_t rows; /* that a poster may put; it puts the first, and a random half of the others
			*/
};

struct phases_launch {
	MORI_GLOBAL const struct mori_shmem_view *view;
	uint32_t whole, load, store, miss; /* from mori_trace_name_phase() */
};

#define MOST_ROWS 64

/* Rows that are a fixed distance apart. */
struct spaced_rows {
	MORI_GLOBAL char *first;
	uint32_t distance;
};

/* One row is sent to @count targets, or @count sources are added into it. */
struct spans_launch {
	MORI_GLOBAL char *row;
	struct spaced_rows many, scales;
	MORI_GLOBAL const float *weights;
	uint32_t row_bytes, count, scale_stride;
	enum mori_row_format format;
	struct mori_quant from, to;
	bool fnuz, streaming;
};

#endif
