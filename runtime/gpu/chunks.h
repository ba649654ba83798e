/*
 * GPU memory from the virtual memory calls, such as PyTorch's expandable segments: separate
 * allocations, called chunks, at adjacent addresses. It has no IPC handle. Each chunk is shared as
 * a file descriptor. Calls return 0 or a logged -errno.
 */
#ifndef MORI_GPU_CHUNKS_H
#define MORI_GPU_CHUNKS_H

#include "runtime/gpu/gpu.h"

struct mori_gpu_chunks {
	char *base;
	uint64_t size; /* of the address range; a mapping's chunks may not fill it yet */
	uint64_t *sizes;
	size_t count; /* 0 for ordinary memory */
};

/**
 * mori_gpu_chunks_find() - the chunks that a range touches, if it is such memory
 * @out: the caller frees its sizes
 */
int mori_gpu_chunks_find(struct mori_gpu *gpu, const void *start, size_t size,
			 struct mori_gpu_chunks *out);

/** mori_gpu_chunk_export() - a descriptor of the chunk that begins at @base; the caller closes it
 */
int mori_gpu_chunk_export(struct mori_gpu *gpu, void *base, int *fd);

/** mori_gpu_chunks_reserve() - begin a mapping of @size bytes, with no chunk in it yet */
int mori_gpu_chunks_reserve(struct mori_gpu *gpu, uint64_t size, struct mori_gpu_chunks *out);

/** mori_gpu_chunks_map() - append exported chunks to @mapping; @fds stay the caller's */
int mori_gpu_chunks_map(struct mori_gpu *gpu, struct mori_gpu_chunks *mapping, const int *fds,
			const uint64_t *sizes, size_t count);

/** mori_gpu_chunks_unmap() - release a mapping, whole or partial, and leave it zeroed */
void mori_gpu_chunks_unmap(struct mori_gpu *gpu, struct mori_gpu_chunks *mapping);

#endif
