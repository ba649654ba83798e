#include "runtime/net/dmabuf_probe.h"

#include <stdlib.h>
#include <unistd.h>

#include "runtime/gpu/gpu.h"

/* ROCr gives an allocation of this size a buffer object of its own. */
#define SCRATCH_BYTES (6L << 20)
/* Other processes change the GPU's count of host memory too, so one rise proves nothing. */
#define RISES_NEEDED 3
#define MAX_TRIALS 12

/* How much the GPU's host memory grows during a registration. @refused: dma-buf does not work. */
static int measure_rise(struct mori_net_device *device, struct mori_gpu *gpu, long *rise,
			bool *refused)
{
	struct mori_net_mr_config config = {
		.size = SCRATCH_BYTES, .strict_order = true, .gpu = gpu, .dmabuf = true
	};
	struct mori_net_mr *mr = NULL;
	long before = 0, after = 0;
	int err = mori_gpu_alloc(gpu, MORI_GPU_MEMORY_DEVICE, config.size, &config.start);

	if (!err) {
		err = mori_gpu_dmabuf_export(gpu, config.start, config.size, &config.dmabuf_fd,
					     &config.dmabuf_offset);
		*refused = err;
	}
	if (!err) {
		err = mori_gpu_gtt_bytes(gpu, &before);
		if (!err) {
			err = mori_net_mr_try(device, &config, &mr);
			*refused = err;
		}
		err = err ? err : mori_gpu_gtt_bytes(gpu, &after);
		mori_net_mr_deregister(mr);
		close(config.dmabuf_fd);
	}
	mori_gpu_free(gpu, MORI_GPU_MEMORY_DEVICE, config.start);
	*rise = after - before;
	return err;
}

bool mori_net_dmabuf_moves_memory(struct mori_net_device *device, struct mori_gpu *gpu)
{
	uint64_t bit = UINT64_C(1) << mori_gpu_info(gpu)->index % 64;
	bool refused = false;
	int rises = 0;

	if (mori_gpu_info(gpu)->kind != MORI_DEVICE_HIP || device->dmabuf_stays & bit)
		return false;
	for (int trial = 0; trial < MAX_TRIALS && !(device->dmabuf_moves & bit); trial++) {
		long rise;

		if (measure_rise(device, gpu, &rise, &refused))
			break;
		if (labs(rise) < SCRATCH_BYTES / 2) {
			device->dmabuf_stays |= bit;
			return false;
		}
		rises += labs(rise - SCRATCH_BYTES) < SCRATCH_BYTES / 2;
		if (rises == RISES_NEEDED)
			device->dmabuf_moves |= bit;
	}
	/* After a refusal the caller's own registration fails, and says why. */
	if (device->dmabuf_moves & bit || refused)
		return device->dmabuf_moves & bit;
	device->dmabuf_stays |= bit;
	mori_log_notice(
		"%s: it is unknown whether a dma-buf stays on GPU %s; if kernels become slow, see its mem_info_gtt_used",
		device->name, mori_gpu_info(gpu)->pci);
	return false;
}
