/* Symmetric memory as kernels see it, and the arguments of the kernels behind the host's calls. */
#ifndef MORI_KERNELS_SHMEM_ARGS_H
#define MORI_KERNELS_SHMEM_ARGS_H

#include "kernels/comm/link.h"

/* The same values as enum mori_shmem_op and enum mori_shmem_compare in <mori/shmem.h>. */
enum mori_op {
	MORI_OP_FETCH,
	MORI_OP_SET,
	MORI_OP_ADD,
	MORI_OP_AND,
	MORI_OP_OR,
	MORI_OP_XOR,
	MORI_OP_COMPARE_SWAP,
};

enum mori_compare {
	MORI_EQ,
	MORI_NE,
	MORI_GT,
	MORI_GE,
	MORI_LT,
	MORI_LE
};

/* At offset 0 of every heap. */
struct mori_shmem_control {
	struct mori_sync sync;
	uint32_t barriers, reductions;
	uint64_t padding[15];
	/* Flags, indexed by their writer. */
	uint64_t at_barrier[MORI_MAX_RANKS];
	uint64_t reduce_started[MORI_MAX_RANKS];
	uint64_t reduce_swapped[MORI_MAX_RANKS];
	uint64_t reduce_ended[MORI_MAX_RANKS];
};

/* What mori_shmem_device_view() points to. */
struct mori_shmem_view {
	struct mori_link link;
	uint64_t heap_size;
};

struct mori_shmem_launch {
	struct mori_shmem_view view;
	MORI_GLOBAL char *to;
	MORI_GLOBAL const char *from;
	MORI_GLOBAL uint64_t *word, *result;
	uint64_t bytes, value, expected;
	uint32_t peer;
	uint32_t how; /* an enum mori_op, mori_compare or mori_format */
};

#endif
