/* Which ranges of a heap are in use. The same calls give the same offsets on every rank. */
#ifndef MORI_SHMEM_HEAP_H
#define MORI_SHMEM_HEAP_H

#include <stddef.h>

#define MORI_HEAP_ALIGNMENT 256

/* Starts zeroed, except for start and end. */
struct mori_heap {
	size_t start, end;
	struct mori_heap_range *used; /* by offset */
};

/** mori_heap_alloc() - the first gap that fits; 0 or -ENOMEM (not logged) */
int mori_heap_alloc(struct mori_heap *heap, size_t bytes, size_t alignment, size_t *offset);

/** mori_heap_alloc_at() - this very range; 0, or -ENOMEM (not logged) if it is not free */
int mori_heap_alloc_at(struct mori_heap *heap, size_t bytes, size_t offset);

/** mori_heap_free() - 0, or -EINVAL (not logged) if no range starts at @offset */
int mori_heap_free(struct mori_heap *heap, size_t offset);

size_t mori_heap_used(const struct mori_heap *heap);
void mori_heap_clear(struct mori_heap *heap);

#endif
