#include "runtime/shmem/heap.h"

#include <errno.h>
#include <stdlib.h>

#include "runtime/base/util.h"

struct mori_heap_range {
	struct mori_heap_range *next;
	size_t offset, bytes;
};

static int insert(struct mori_heap_range **link, size_t offset, size_t bytes)
{
	struct mori_heap_range *range = malloc(sizeof(*range));

	if (!range)
		return -ENOMEM;
	*range = (struct mori_heap_range){ *link, offset, bytes };
	*link = range;
	return 0;
}

int mori_heap_alloc(struct mori_heap *heap, size_t bytes, size_t alignment, size_t *offset)
{
	struct mori_heap_range **link = &heap->used;
	size_t at = heap->start;

	bytes = MAX(bytes, 1);
	alignment = MAX(alignment, MORI_HEAP_ALIGNMENT);
	for (;; link = &(*link)->next) {
		size_t end = *link ? (*link)->offset : heap->end;

		at = roundup(at, alignment);
		if (at <= end && bytes <= end - at)
			break;
		if (!*link)
			return -ENOMEM;
		at = (*link)->offset + (*link)->bytes;
	}
	if (insert(link, at, bytes))
		return -ENOMEM;
	*offset = at;
	return 0;
}

int mori_heap_alloc_at(struct mori_heap *heap, size_t bytes, size_t offset)
{
	struct mori_heap_range **link = &heap->used;
	size_t start = heap->start, end;

	bytes = MAX(bytes, 1);
	for (; *link && (*link)->offset < offset; link = &(*link)->next)
		start = (*link)->offset + (*link)->bytes;
	end = *link ? (*link)->offset : heap->end;
	return offset < start || offset > end || bytes > end - offset ? -ENOMEM
								      : insert(link, offset, bytes);
}

int mori_heap_free(struct mori_heap *heap, size_t offset)
{
	struct mori_heap_range **link = &heap->used, *range;

	while (*link && (*link)->offset != offset)
		link = &(*link)->next;
	range = *link;
	if (!range)
		return -EINVAL;
	*link = range->next;
	free(range);
	return 0;
}

size_t mori_heap_used(const struct mori_heap *heap)
{
	size_t bytes = heap->start;

	for (const struct mori_heap_range *range = heap->used; range; range = range->next)
		bytes += range->bytes;
	return bytes;
}

void mori_heap_clear(struct mori_heap *heap)
{
	while (heap->used)
		mori_heap_free(heap, heap->used->offset);
}
