#include "runtime/gpu/chunks.h"

#include <stdlib.h>

#include "runtime/gpu/backend.h"

#define LARGE_PAGE (2 << 20)

static int make_room(struct mori_gpu_chunks *chunks, size_t more)
{
	uint64_t *sizes = reallocarray(chunks->sizes, chunks->count + more, sizeof(*sizes));

	if (!sizes)
		return mori_log_errno(ENOMEM, "list %zu chunks of GPU memory",
				      chunks->count + more);
	chunks->sizes = sizes;
	return 0;
}

/* For such memory, both vendors report the one chunk as the allocation. */
static gpu_result find_chunk(struct mori_gpu *gpu, const void *pointer, void **base, size_t *size)
{
	gpu_result result = gpu->backend->range(gpu, pointer, base, size);

	return result ? result : gpu->backend->chunk_export(gpu, *base, NULL);
}

int mori_gpu_chunks_find(struct mori_gpu *gpu, const void *start, size_t size,
			 struct mori_gpu_chunks *out)
{
	struct mori_gpu_chunks chunks = { 0 };
	const char *at = start, *end = at + size;
	int err = 0;

	while (gpu->backend->chunk_export && at < end && !err) {
		size_t chunk_size = 0;
		void *base = NULL;
		bool found = !MORI_ON_DEVICE(gpu, find_chunk(gpu, at, &base, &chunk_size));

		if (!found && !chunks.count)
			break;
		if (!found || !chunk_size || (chunks.count && base != at))
			err = mori_log_error(
				EFAULT,
				"the %zu bytes of GPU memory at %p are not mapped from %p on", size,
				start, (const void *)at);
		else
			err = make_room(&chunks, 1);
		if (err)
			break;
		chunks.base = chunks.count ? chunks.base : base;
		chunks.sizes[chunks.count++] = chunk_size;
		chunks.size += chunk_size;
		at = chunks.base + chunks.size;
	}
	if (err)
		free(chunks.sizes);
	else
		*out = chunks;
	return err;
}

int mori_gpu_chunk_export(struct mori_gpu *gpu, void *base, int *fd)
{
	return MORI_GPU_CALL(
		gpu, gpu->backend->chunk_export(gpu, base, fd),
		"export the chunk at %p as a file descriptor%s", base,
		gpu->info.kind == MORI_DEVICE_CUDA
			? " (PyTorch forbids that if TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC is 0, or if it uses fabric handles)"
			: "");
}

int mori_gpu_chunks_reserve(struct mori_gpu *gpu, uint64_t size, struct mori_gpu_chunks *out)
{
	const struct mori_vmm_calls *vmm = &gpu->vmm;
	void *base = NULL;
	int err;

	if (!vmm->reserve || !vmm->unreserve || !vmm->import || !vmm->release || !vmm->map ||
	    !vmm->unmap || !vmm->set_access)
		return mori_log_error(EOPNOTSUPP, "the %s library has no virtual memory calls",
				      mori_gpu_kind_name(gpu->info.kind));
	err = MORI_GPU_CALL(gpu, MORI_CALL(gpu, vmm.reserve, &base, size, LARGE_PAGE, NULL, 0),
			    "reserve %llu bytes of addresses", (unsigned long long)size);
	if (!err)
		*out = (struct mori_gpu_chunks){ base, size };
	return err;
}

static gpu_result map_chunk(struct mori_gpu *gpu, char *at, int fd, size_t size)
{
	gpu_allocation allocation;
	gpu_result result = MORI_CALL(gpu, vmm.import, &allocation,
				      gpu->imports_fd_by_address ? &fd : (void *)(intptr_t)fd,
				      GPU_HANDLE_IS_FD);

	if (result)
		return result;
	result = MORI_CALL(gpu, vmm.map, at, size, 0, allocation, 0);
	gpu->vmm.release(allocation); /* the mapping holds it */
	return result;
}

static gpu_result allow_access(struct mori_gpu *gpu, char *base, char *begin, char *end)
{
	gpu_access access = { { GPU_LOCATION_DEVICE, gpu->info.index }, GPU_ACCESS_READ_WRITE };

	if (!MORI_CALL(gpu, vmm.set_access, begin, end - begin, &access, 1))
		return 0;
	/* HIP checks the size against the range's first chunks, wherever the call begins. */
	if (gpu->info.kind == MORI_DEVICE_HIP)
		gpu->hip.clear_error();
	return MORI_CALL(gpu, vmm.set_access, base, end - base, &access, 1);
}

/* Some versions of ROCr read the descriptors only when access is allowed, so that happens here. */
int mori_gpu_chunks_map(struct mori_gpu *gpu, struct mori_gpu_chunks *mapping, const int *fds,
			const uint64_t *sizes, size_t count)
{
	char *begin = mapping->base, *at;
	int err = make_room(mapping, count);

	for (size_t i = 0; i < mapping->count; i++)
		begin += mapping->sizes[i];
	at = begin;
	for (size_t i = 0; i < count && !err; at += sizes[i++]) {
		if (!sizes[i] || sizes[i] > mapping->size - (at - mapping->base))
			return mori_log_error(EPROTO,
					      "a chunk of %llu bytes does not fit its range",
					      (unsigned long long)sizes[i]);
		err = MORI_GPU_CALL(gpu, map_chunk(gpu, at, fds[i], sizes[i]),
				    "map a chunk of another process's memory");
		if (!err)
			mapping->sizes[mapping->count++] = sizes[i];
	}
	return err ? err
		   : MORI_GPU_CALL(gpu, allow_access(gpu, mapping->base, begin, at),
				   "allow access to another process's memory");
}

/* One chunk in each call, which is all that HIP 6 takes. */
void mori_gpu_chunks_unmap(struct mori_gpu *gpu, struct mori_gpu_chunks *mapping)
{
	char *at = mapping->base;

	for (size_t i = 0; i < mapping->count; at += mapping->sizes[i++])
		MORI_GPU_CALL(gpu, MORI_CALL(gpu, vmm.unmap, at, mapping->sizes[i]), "unmap %p",
			      (void *)at);
	if (mapping->base)
		MORI_GPU_CALL(gpu, MORI_CALL(gpu, vmm.unreserve, mapping->base, mapping->size),
			      "free the addresses at %p", (void *)mapping->base);
	free(mapping->sizes);
	*mapping = (struct mori_gpu_chunks){ 0 };
}
