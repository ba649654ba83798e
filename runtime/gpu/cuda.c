/* NVIDIA GPUs, through the driver API and the primary context, which the CUDA runtime uses too. */
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/gpu/driver.h"

#define REGISTERS_PER_BLOCK 65536

enum {
	MORI_CUDA_VALUES(MORI_VALUE)
};

#define QUEUE(field, hip, symbol, ...) { #symbol, offsetof(struct mori_gpu, queue.field) },
#define DRIVER(field, hip, symbol, ...) { #symbol, offsetof(struct mori_gpu, driver.field) },
#define VMM(field, hip, symbol, ...) { #symbol, offsetof(struct mori_gpu, vmm.field), true },
#define OWN(field, symbol, ...) { #symbol, offsetof(struct mori_gpu, cuda.field) },
static const struct mori_driver_symbol symbols[] = { MORI_QUEUE_CALLS(QUEUE) MORI_DRIVER_CALLS(
	DRIVER) MORI_VMM_CALLS(VMM) MORI_CUDA_CALLS(OWN){ NULL } };

static int cuda_load(struct mori_gpu *gpu, char *why, size_t why_size)
{
	gpu->library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
	if (gpu->library)
		return mori_driver_start(gpu, why, why_size);
	snprintf(why, why_size, "%s", dlerror());
	return 0;
}

static int cuda_open(struct mori_gpu *gpu)
{
	int err = mori_driver_describe(gpu, CUDA_PROCESSORS, CUDA_LANES);

	if (err)
		return err;
	gpu->info.clock_hz = MORI_SECOND;
	return mori_gpu_check(gpu, MORI_CALL(gpu, cuda.retain, &gpu->context, gpu->device),
			      "make a context");
}

static void cuda_close(struct mori_gpu *gpu)
{
	gpu->cuda.release(gpu->device);
}

static const char *cuda_explain(struct mori_gpu *gpu, gpu_result result)
{
	const char *text = NULL;

	return !gpu->cuda.error_text(result, &text) && text ? text : "unknown error";
}

static gpu_result cuda_enter(struct mori_gpu *gpu, int *previous MORI_UNUSED)
{
	return MORI_CALL(gpu, cuda.push, gpu->context);
}

static void cuda_leave(struct mori_gpu *gpu, int previous MORI_UNUSED,
		       gpu_result result MORI_UNUSED)
{
	gpu_context ours;

	gpu->cuda.pop(&ours);
}

static gpu_result cuda_alloc(struct mori_gpu *gpu, enum mori_gpu_memory memory, size_t size,
			     void **out)
{
	if (memory == MORI_GPU_MEMORY_HOST)
		return MORI_CALL(gpu, driver.host_alloc, out, size,
				 GPU_HOST_PORTABLE | GPU_HOST_MAPPED);
	return MORI_CALL(gpu, driver.device_alloc, out, size);
}

static gpu_result cuda_ipc_open(struct mori_gpu *gpu, const gpu_ipc_handle *handle, void **base)
{
	return MORI_CALL(gpu, driver.ipc_open, base, *handle, CUDA_IPC_ENABLE_PEER);
}

static gpu_result cuda_enable_peer(struct mori_gpu *gpu, int index)
{
	gpu_context context;
	int device;
	gpu_result result = MORI_CALL(gpu, driver.device_get, &device, index);

	if (!result)
		result = MORI_CALL(gpu, cuda.retain, &context, device);
	if (result)
		return result;
	result = MORI_CALL(gpu, cuda.enable_peer, context, 0);
	gpu->cuda.release(device);
	return result;
}

/* The driver takes whole host pages only. */
static gpu_result cuda_dmabuf_export(struct mori_gpu *gpu, const void *pointer, size_t size,
				     int *fd, uint64_t *offset)
{
	const char *name = "cuMemGetHandleForAddressRange";
	gpu_result (*export)(void *, const void *, size_t, unsigned, unsigned long long) =
		dlsym(gpu->library, name);
	size_t page = sysconf(_SC_PAGESIZE), lead = (uintptr_t)pointer % page;

	if (!export)
		return GPU_NOT_FOUND;
	*offset = lead;
	mori_gpu_failed_function = name;
	return export(fd, (const char *)pointer - lead, roundup(lead + size, page),
		      CUDA_RANGE_DMABUF, 0);
}

static gpu_result cuda_chunk_export(struct mori_gpu *gpu, void *base, int *fd)
{
	gpu_allocation allocation;
	gpu_result result;

	if (!gpu->vmm.retain || !gpu->vmm.export || !gpu->vmm.release)
		return GPU_NOT_FOUND;
	result = MORI_CALL(gpu, vmm.retain, &allocation, base);
	if (result)
		return result;
	if (fd)
		result = MORI_CALL(gpu, vmm.export, fd, allocation, GPU_HANDLE_IS_FD, 0);
	gpu->vmm.release(allocation);
	return result;
}

static gpu_result cuda_copy(struct mori_gpu *gpu, void *to, const void *from, size_t size,
			    gpu_stream stream)
{
	return MORI_CALL(gpu, cuda.copy, to, (void *)from, size, stream);
}

/* The PTX for the newest architecture that the device has, or else for the oldest, or NULL. */
static const char *choose_image(const struct mori_program *program, int capability)
{
	const char *chosen = NULL;
	long best = LONG_MIN;

	for (const struct mori_program_image *image = program->images; image->target; image++) {
		long needed, merit;

		if (!mori_starts_with(image->target, "sm_"))
			continue;
		needed = strtol(image->target + strlen("sm_"), NULL, 10);
		merit = needed <= capability ? needed : -needed;
		if (merit > best) {
			best = merit;
			chosen = image->bytes;
		}
	}
	return chosen;
}

/* C cannot state a kernel's largest block, so the register limit that it implies is set here. */
static gpu_result cuda_module_load(struct mori_gpu *gpu, const struct mori_program *program,
				   gpu_module *module, char *why, size_t why_size)
{
	unsigned options[] = { CUDA_JIT_MAX_REGISTERS, CUDA_JIT_LOG, CUDA_JIT_LOG_SIZE };
	void *values[] = { (void *)(REGISTERS_PER_BLOCK / MORI_MAX_THREADS), why,
			   (void *)why_size };
	const char *image;
	int major, minor;
	gpu_result result =
		MORI_CALL(gpu, driver.device_attribute, &major, CUDA_MAJOR, gpu->device);

	if (!result)
		result = MORI_CALL(gpu, driver.device_attribute, &minor, CUDA_MINOR, gpu->device);
	if (result)
		return result;
	image = choose_image(program, major * 10 + minor);
	if (image)
		return MORI_CALL(gpu, cuda.module_load, module, image, ARRAY_SIZE(options), options,
				 values);
	snprintf(why, why_size, "this build has none for NVIDIA; build with clang 19 or later");
	return GPU_NOT_FOUND;
}

const struct mori_gpu_backend mori_cuda_backend = {
	.symbols = symbols,
	.register_flags = GPU_REGISTER_MAPPED | CUDA_REGISTER_IO,
	.load = cuda_load,
	.open = cuda_open,
	.close = cuda_close,
	.explain = cuda_explain,
	.enter = cuda_enter,
	.leave = cuda_leave,
	.free_bytes = mori_driver_free_bytes,
	.alloc = cuda_alloc,
	.free = mori_driver_free,
	.range = mori_driver_range,
	.ipc_export = mori_driver_ipc_export,
	.ipc_open = cuda_ipc_open,
	.ipc_close = mori_driver_ipc_close,
	.enable_peer = cuda_enable_peer,
	.dmabuf_export = cuda_dmabuf_export,
	.chunk_export = cuda_chunk_export,
	.copy = cuda_copy,
	.module_load = cuda_module_load,
};
