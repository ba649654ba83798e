/* AMD GPUs, through the HIP runtime. */
#include <dlfcn.h>

#include "runtime/gpu/amdgpu.h"
#include "runtime/gpu/driver.h"

#define DEFAULT_CLOCK_KHZ 100000

enum {
	MORI_HIP_VALUES(MORI_VALUE) MORI_HIP_6_VALUES(MORI_VALUE)
};

#define QUEUE(field, symbol, ...) { #symbol, offsetof(struct mori_gpu, queue.field) },
#define DRIVER(field, symbol, ...) { #symbol, offsetof(struct mori_gpu, driver.field) },
#define VMM(field, symbol, ...) { #symbol, offsetof(struct mori_gpu, vmm.field), true },
#define OWN(field, symbol, ...) { #symbol, offsetof(struct mori_gpu, hip.field) },
static const struct mori_driver_symbol symbols[] = { MORI_QUEUE_CALLS(QUEUE) MORI_DRIVER_CALLS(
	DRIVER) MORI_VMM_CALLS(VMM) MORI_HIP_CALLS(OWN){ NULL } };

static int hip_load(struct mori_gpu *gpu, char *why, size_t why_size)
{
	mori_amdgpu_choose_ipc_mode();
	gpu->library = mori_hip_library_open(why, why_size);
	return gpu->library ? mori_driver_start(gpu, why, why_size) : 0;
}

static int hip_open(struct mori_gpu *gpu)
{
	int err = mori_driver_describe(gpu, HIP_PROCESSORS, HIP_LANES), khz = 0;

	if (err)
		return err;
	if (gpu->driver.device_attribute(&khz, HIP_CLOCK_KHZ, gpu->device))
		gpu->hip.clear_error();
	gpu->info.clock_hz = (khz > 0 ? khz : DEFAULT_CLOCK_KHZ) * INT64_C(1000);
	err = mori_gpu_check(gpu, MORI_CALL(gpu, hip.version, &gpu->hip_version),
			     "read HIP's version");
	gpu->imports_fd_by_address = gpu->hip_version < MORI_HIP_VERSION(7, 1);
	return err;
}

static const char *hip_explain(struct mori_gpu *gpu, gpu_result result)
{
	return gpu->hip.error_text(result);
}

static gpu_result hip_enter(struct mori_gpu *gpu, int *previous)
{
	gpu_result result = MORI_CALL(gpu, hip.get_device, previous);

	if (result || *previous == gpu->info.index)
		return result;
	return MORI_CALL(gpu, hip.set_device, gpu->info.index);
}

/* HIP keeps a thread's last error, which the application would take for its own. */
static void hip_leave(struct mori_gpu *gpu, int previous, gpu_result result)
{
	if (result)
		gpu->hip.clear_error();
	if (previous != gpu->info.index)
		gpu->hip.set_device(previous);
}

static gpu_result hip_alloc(struct mori_gpu *gpu, enum mori_gpu_memory memory, size_t size,
			    void **out)
{
	gpu_result result;

	if (memory == MORI_GPU_MEMORY_DEVICE)
		return MORI_CALL(gpu, driver.device_alloc, out, size);
	if (memory == MORI_GPU_MEMORY_HOST)
		return MORI_CALL(gpu, driver.host_alloc, out, size,
				 GPU_HOST_PORTABLE | GPU_HOST_MAPPED | HIP_HOST_COHERENT);
	result = MORI_CALL(gpu, hip.alloc_with_flags, out, size, HIP_UNCACHED);
	if (result != GPU_INVALID_VALUE)
		return result;
	gpu->hip.clear_error();
	return MORI_CALL(gpu, hip.alloc_with_flags, out, size, HIP_FINE_GRAINED);
}

static gpu_result hip_ipc_open(struct mori_gpu *gpu, const gpu_ipc_handle *handle, void **base)
{
	gpu_result result = MORI_CALL(gpu, driver.ipc_open, base, *handle, HIP_IPC_ENABLE_PEER);

	/* HIP 5 defines the flag as 0, and refuses any other. */
	if (result != GPU_INVALID_VALUE)
		return result;
	gpu->hip.clear_error();
	return MORI_CALL(gpu, driver.ipc_open, base, *handle, 0);
}

static gpu_result hip_enable_peer(struct mori_gpu *gpu, int index)
{
	return MORI_CALL(gpu, hip.enable_peer, index, 0);
}

/*
 * Through HSA: hipMemRetainAllocationHandle() crashes on ordinary memory, and takes no reference
 * for hipMemRelease() to drop. The descriptor is a dma-buf.
 */
static gpu_result hip_chunk_export(struct mori_gpu *gpu, void *base, int *fd)
{
	unsigned (*retain)(uint64_t *, void *) =
		dlsym(gpu->library, "hsa_amd_vmem_retain_alloc_handle");
	unsigned (*release)(uint64_t) = dlsym(gpu->library, "hsa_amd_vmem_handle_release");
	const char *name = "hsa_amd_vmem_export_shareable_handle";
	unsigned (*export)(int *, uint64_t, uint64_t) = dlsym(gpu->library, name);
	uint64_t handle;
	unsigned status;

	mori_gpu_failed_function = name;
	if (!retain || !release || !export || retain(&handle, base))
		return GPU_NOT_FOUND;
	status = fd ? export(fd, handle, 0) : 0;
	release(handle);
	return status ? GPU_INVALID_VALUE : 0;
}

/* HSA, which HIP links, has had this call for longer than HIP, and it reports the true offset. */
static gpu_result hip_dmabuf_export(struct mori_gpu *gpu, const void *pointer, size_t size, int *fd,
				    uint64_t *offset)
{
	const char *name = "hsa_amd_portable_export_dmabuf";
	unsigned (*export)(const void *, size_t, int *, uint64_t *) = dlsym(gpu->library, name);
	size_t chunk_size;
	unsigned status;
	void *base;

	if (!mori_driver_range(gpu, pointer, &base, &chunk_size) &&
	    !hip_chunk_export(gpu, base, NULL)) {
		*offset = (const char *)pointer - (char *)base;
		return size > chunk_size - *offset ? GPU_INVALID_VALUE
						   : hip_chunk_export(gpu, base, fd);
	}
	if (!export)
		return GPU_NOT_FOUND;
	mori_gpu_failed_function = name;
	status = export(pointer, size, fd, offset);
	if (status)
		mori_log(MORI_LOG_DEBUG, "%s gave status %#x", name, status);
	return status ? GPU_INVALID_VALUE : 0;
}

static gpu_result hip_copy(struct mori_gpu *gpu, void *to, const void *from, size_t size,
			   gpu_stream stream)
{
	return MORI_CALL(gpu, hip.copy, to, from, size, HIP_COPY_ANY, stream);
}

/* The chip's name is only in a struct that changes between versions, so each image is tried. */
static gpu_result hip_module_load(struct mori_gpu *gpu, const struct mori_program *program,
				  gpu_module *module, char *why, size_t why_size)
{
	gpu_result result = GPU_NOT_FOUND;
	char tried[64] = "";

	for (const struct mori_program_image *image = program->images; image->target; image++) {
		if (!mori_starts_with(image->target, "gfx"))
			continue;
		result = MORI_CALL(gpu, hip.module_load, module, image->bytes);
		if (!result)
			return 0;
		gpu->hip.clear_error();
		snprintf(tried + strlen(tried), sizeof(tried) - strlen(tried), " %s",
			 image->target);
	}
	if (*tried)
		snprintf(why, why_size, "this build has them for%s", tried);
	else
		snprintf(why, why_size,
			 "this build has none for AMD; build with clang 19 or later");
	return result;
}

const struct mori_gpu_backend mori_hip_backend = {
	.symbols = symbols,
	.register_flags = GPU_REGISTER_MAPPED,
	.load = hip_load,
	.open = hip_open,
	.explain = hip_explain,
	.ipc_size = mori_amdgpu_ipc_size,
	.ipc_advice = mori_amdgpu_ipc_advice,
	.enter = hip_enter,
	.leave = hip_leave,
	.free_bytes = mori_driver_free_bytes,
	.alloc = hip_alloc,
	.free = mori_driver_free,
	.range = mori_driver_range,
	.ipc_export = mori_driver_ipc_export,
	.ipc_open = hip_ipc_open,
	.ipc_close = mori_driver_ipc_close,
	.enable_peer = hip_enable_peer,
	.dmabuf_export = hip_dmabuf_export,
	.chunk_export = hip_chunk_export,
	.copy = hip_copy,
	.module_load = hip_module_load,
};
