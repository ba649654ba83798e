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

/* What @op makes of a word that was @old. */
MORI_ANYWHERE uint64_t mori_op_applied(enum mori_op op, uint64_t old, uint64_t value,
				       uint64_t expected)
{
	switch (op) {
	case MORI_OP_SET:
		return value;
	case MORI_OP_ADD:
		return old + value;
	case MORI_OP_AND:
		return old & value;
	case MORI_OP_OR:
		return old | value;
	case MORI_OP_XOR:
		return old ^ value;
	case MORI_OP_COMPARE_SWAP:
		return old == expected ? value : old;
	default:
		return old;
	}
}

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
};

/* What mori_shmem_device_view() points to. */
struct mori_shmem_view {
	struct mori_link link;
	uint64_t heap_size;
};

/* Arrays of flags, indexed by their writer. They follow the heap, as their size is the job's. */
enum mori_shmem_flags {
	MORI_FLAGS_BARRIER,
	MORI_FLAGS_REDUCE_STARTED,
	MORI_FLAGS_REDUCE_SWAPPED,
	MORI_FLAGS_REDUCE_ENDED,
	MORI_FLAGS_END
};

#define MORI_FLAGS_ALIGNMENT 128

/* The heap offset of an array of flags. */
MORI_ANYWHERE uint64_t mori_shmem_flags_at(uint64_t heap_size, uint32_t ranks,
					   enum mori_shmem_flags which)
{
	uint64_t mask = MORI_FLAGS_ALIGNMENT - 1;

	return ((heap_size + mask) & ~mask) +
	       (uint32_t)which * ((ranks * sizeof(uint64_t) + mask) & ~mask);
}

#define MORI_SHMEM_FLAGS(view, which)                                                              \
	mori_shmem_flags_at((view)->heap_size, (view)->link.ranks, MORI_FLAGS_##which)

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
