/* Allocating, sharing and copying device memory. */
#include "runtime/base/clock.h"
#include "runtime/gpu/backend.h"

#define COPY_SECONDS 100

int mori_gpu_free_bytes(struct mori_gpu *gpu, size_t *bytes)
{
	return MORI_GPU_CALL(gpu, gpu->backend->free_bytes(gpu, bytes), "read the free memory");
}

size_t mori_gpu_ipc_size(const struct mori_gpu *gpu, size_t size)
{
	return gpu->backend->ipc_size ? gpu->backend->ipc_size(gpu, size) : size;
}

int mori_gpu_alloc(struct mori_gpu *gpu, enum mori_gpu_memory memory, size_t size, void **out)
{
	size_t padded = memory == MORI_GPU_MEMORY_SHARED ? mori_gpu_ipc_size(gpu, size) : size;
	void *pointer = NULL;
	int err = MORI_GPU_CALL(gpu, gpu->backend->alloc(gpu, memory, MAX(padded, 1), &pointer),
				"allocate %zu bytes", padded);

	if (err)
		return err;
	/* The CPU's pages start as zeros, and take no room until they are touched. */
	if (memory == MORI_GPU_MEMORY_SHARED && gpu->info.kind != MORI_DEVICE_CPU)
		err = mori_gpu_fill(gpu, pointer, 0, size);
	if (err)
		mori_gpu_free(gpu, memory, pointer);
	else
		*out = pointer;
	return err;
}

void mori_gpu_free(struct mori_gpu *gpu, enum mori_gpu_memory memory, void *pointer)
{
	if (pointer)
		MORI_GPU_CALL(gpu, gpu->backend->free(gpu, memory, pointer), "free %p", pointer);
}

int mori_gpu_map_registers(struct mori_gpu *gpu, void *pages, size_t size, void **on_device)
{
	int err;

	*on_device = pages;
	if (gpu->info.kind == MORI_DEVICE_CPU)
		return 0;
	err = MORI_GPU_CALL(
		gpu,
		MORI_CALL(gpu, driver.host_register, pages, size, gpu->backend->register_flags),
		"map %p", pages);
	if (err)
		return err;
	err = MORI_GPU_CALL(gpu, MORI_CALL(gpu, driver.host_address, on_device, pages, 0), "map %p",
			    pages);
	if (err)
		mori_gpu_unmap_registers(gpu, pages);
	return err;
}

void mori_gpu_unmap_registers(struct mori_gpu *gpu, void *pages)
{
	if (pages && gpu->info.kind != MORI_DEVICE_CPU)
		MORI_GPU_CALL(gpu, MORI_CALL(gpu, driver.host_unregister, pages), "unmap %p",
			      pages);
}

/* The drivers say only "invalid argument". @size is the allocation's, or 0 if it cannot matter. */
static int check_ipc(struct mori_gpu *gpu, gpu_result result, size_t size, const char *what)
{
	const char *advice =
		result && gpu->backend->ipc_advice ? gpu->backend->ipc_advice(gpu, size) : NULL;
	int err;

	if (!advice)
		return mori_gpu_check(gpu, result, "%s", what);
	mori_log_expect_failure(true);
	err = mori_gpu_check(gpu, result, "%s", what);
	mori_log_expect_failure(false);
	return mori_log_error(err, "%s; %s", mori_last_error(), advice);
}

int mori_gpu_ipc_export(struct mori_gpu *gpu, const void *pointer, struct mori_gpu_ipc *out)
{
	gpu_ipc_handle handle = { 0 };
	void *base = NULL;
	size_t size = 0;
	/* On the CPU, only shared memory can be found. */
	int err = MORI_GPU_CALL(gpu, gpu->backend->range(gpu, pointer, &base, &size),
				"find the allocation that holds %p", pointer);

	if (!err)
		err = check_ipc(gpu,
				MORI_ON_DEVICE(gpu, gpu->backend->ipc_export(gpu, base, &handle)),
				0, "make an IPC handle");
	if (err)
		return err;
	memcpy(out->handle, &handle, sizeof(out->handle));
	out->size = size;
	out->offset = (const char *)pointer - (const char *)base;
	return 0;
}

int mori_gpu_ipc_open(struct mori_gpu *gpu, const struct mori_gpu_ipc *ipc, void **base)
{
	gpu_ipc_handle handle;

	memcpy(&handle, ipc->handle, sizeof(handle));
	return check_ipc(gpu, MORI_ON_DEVICE(gpu, gpu->backend->ipc_open(gpu, &handle, base)),
			 ipc->size, "map another process's memory");
}

void mori_gpu_ipc_close(struct mori_gpu *gpu, void *base)
{
	if (base)
		MORI_GPU_CALL(gpu, gpu->backend->ipc_close(gpu, base), "unmap %p", base);
}

int mori_gpu_enable_peer(struct mori_gpu *gpu, int index)
{
	gpu_result result;

	if (index == gpu->info.index || !gpu->backend->enable_peer)
		return 0;
	result = MORI_ON_DEVICE(gpu, gpu->backend->enable_peer(gpu, index));
	if (result == GPU_PEER_ALREADY_ENABLED)
		return 0;
	return mori_gpu_check(gpu, result, "reach the memory of device %d", index);
}

int mori_gpu_dmabuf_export(struct mori_gpu *gpu, const void *pointer, size_t size, int *fd,
			   uint64_t *offset)
{
	gpu_result result;

	if (!gpu->backend->dmabuf_export)
		return -EOPNOTSUPP;
	result = MORI_ON_DEVICE(gpu, gpu->backend->dmabuf_export(gpu, pointer, size, fd, offset));
	if (result == GPU_NOT_FOUND)
		return -EOPNOTSUPP;
	return mori_gpu_check(gpu, result, "export %zu bytes at %p as a dma-buf", size, pointer);
}

int mori_gpu_copy_async(struct mori_gpu *gpu, void *to, const void *from, size_t size, void *stream)
{
	if (!size)
		return 0;
	return MORI_GPU_CALL(gpu, gpu->backend->copy(gpu, to, from, size, stream),
			     "copy %zu bytes from %p to %p", size, from, to);
}

int mori_gpu_fill_async(struct mori_gpu *gpu, void *to, int byte, size_t size, void *stream)
{
	if (!size)
		return 0;
	return MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.fill, to, byte, size, stream),
			     "fill %zu bytes at %p", size, to);
}

void *mori_gpu_own_stream(const struct mori_gpu *gpu)
{
	return gpu->own_stream;
}

int mori_gpu_own_wait(struct mori_gpu *gpu)
{
	return mori_gpu_stream_wait(gpu, gpu->own_stream, mori_deadline_in(COPY_SECONDS));
}

int mori_gpu_copy(struct mori_gpu *gpu, void *to, const void *from, size_t size)
{
	int err = mori_gpu_copy_async(gpu, to, from, size, gpu->own_stream);

	return err ? err : mori_gpu_own_wait(gpu);
}

int mori_gpu_fill(struct mori_gpu *gpu, void *to, int byte, size_t size)
{
	int err = mori_gpu_fill_async(gpu, to, byte, size, gpu->own_stream);

	return err ? err : mori_gpu_own_wait(gpu);
}
