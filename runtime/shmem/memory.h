/* The job's live allocations, which a rank's replacement repeats. */
#ifndef MORI_SHMEM_MEMORY_H
#define MORI_SHMEM_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MORI_MAX_SETTINGS 24

struct mori_shmem;

/* A value that must be the same on all ranks. */
struct mori_setting {
	const char *name;
	int value;
};

struct mori_allocation_request {
	const char *step; /* names the call in messages; at most 31 bytes */
	size_t bytes, alignment;
	const struct mori_setting *settings;
	int setting_count;
};

/* Safe to send as bytes. */
struct mori_allocation {
	char step[32];
	uint64_t bytes, offset;
	int32_t settings[MORI_MAX_SETTINGS];
};

/* In the order in which they were made. */
struct mori_allocations {
	struct mori_allocation *all;
	size_t count, room;
	size_t made; /* by this rank; a replacement has yet to repeat the rest */
};

/**
 * mori_shmem_allocate() - mori_shmem_malloc() for an object whose settings the ranks must share
 * @failure: as for mori_bootstrap_gather()
 *
 * Collective, unless mori_shmem_is_repeating() was true before the call.
 */
int mori_shmem_allocate(struct mori_shmem *shmem, int failure,
			const struct mori_allocation_request *request, void **out);

/** mori_shmem_is_repeating() - whether this rank is a replacement with allocations to repeat */
bool mori_shmem_is_repeating(const struct mori_shmem *shmem);

/**
 * mori_shmem_pass_allocations() - collective: give replacements the allocations of rank @from
 * @is_new: this rank is a replacement. Any other must have the same allocations as @from.
 *
 * The last error is this rank's alone, so pass it on to the next step.
 */
int mori_shmem_pass_allocations(struct mori_shmem *shmem, int from, bool is_new);

#endif
