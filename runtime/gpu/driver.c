#include "runtime/gpu/driver.h"

#include <ctype.h>
#include <dlfcn.h>

int mori_driver_start(struct mori_gpu *gpu, char *why, size_t why_size)
{
	gpu_result result;
	int devices = 0;

	for (const struct mori_driver_symbol *symbol = gpu->backend->symbols; symbol->name;
	     symbol++) {
		void *function = dlsym(gpu->library, symbol->name);

		if (!function && !symbol->optional) {
			snprintf(why, why_size, "the library is too old: it lacks %s",
				 symbol->name);
			return 0;
		}
		memcpy((char *)gpu + symbol->offset, &function, sizeof(function));
	}
	result = gpu->driver.init(0);
	if (!result)
		result = gpu->driver.device_count(&devices);
	if (result || devices < 1) {
		snprintf(why, why_size, "the library finds no device (%s)",
			 result ? gpu->backend->explain(gpu, result) : "it counts none");
		return 0;
	}
	return devices;
}

int mori_driver_pci_address(struct mori_gpu *gpu, int index, char pci[16])
{
	char text[32] = "";
	int device;
	gpu_result result = MORI_CALL(gpu, driver.device_get, &device, index);

	if (!result)
		result = MORI_CALL(gpu, driver.device_pci, text, sizeof(text) - 1, device);
	if (result)
		return mori_gpu_check(gpu, result, "read the PCI address");
	for (char *at = text; *at; at++)
		*at = tolower((unsigned char)*at);
	snprintf(pci, 16, "%.15s", text);
	return 0;
}

int mori_driver_describe(struct mori_gpu *gpu, unsigned processors, unsigned lanes)
{
	struct mori_gpu_info *info = &gpu->info;
	gpu_result result = MORI_CALL(gpu, driver.device_get, &gpu->device, info->index);

	if (!result)
		result = MORI_CALL(gpu, driver.device_name, info->name, sizeof(info->name) - 1,
				   gpu->device);
	if (!result)
		result = MORI_CALL(gpu, driver.device_attribute, &info->processors, processors,
				   gpu->device);
	if (!result)
		result = MORI_CALL(gpu, driver.device_attribute, &info->lanes, lanes, gpu->device);
	if (result)
		return mori_gpu_check(gpu, result, "read the device's properties");
	info->max_threads = MORI_MAX_THREADS;
	return mori_driver_pci_address(gpu, info->index, info->pci);
}

gpu_result mori_driver_free_bytes(struct mori_gpu *gpu, size_t *bytes)
{
	size_t total;

	return MORI_CALL(gpu, driver.memory_info, bytes, &total);
}

gpu_result mori_driver_free(struct mori_gpu *gpu, enum mori_gpu_memory memory, void *pointer)
{
	if (memory == MORI_GPU_MEMORY_HOST)
		return MORI_CALL(gpu, driver.host_free, pointer);
	return MORI_CALL(gpu, driver.device_free, pointer);
}

gpu_result mori_driver_range(struct mori_gpu *gpu, const void *pointer, void **base, size_t *size)
{
	return MORI_CALL(gpu, driver.range, base, size, (void *)pointer);
}

gpu_result mori_driver_ipc_export(struct mori_gpu *gpu, void *base, gpu_ipc_handle *handle)
{
	return MORI_CALL(gpu, driver.ipc_export, handle, base);
}

gpu_result mori_driver_ipc_close(struct mori_gpu *gpu, void *base)
{
	return MORI_CALL(gpu, driver.ipc_close, base);
}
