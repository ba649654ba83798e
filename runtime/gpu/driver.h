/* The part of a back end that HIP and CUDA share. */
#ifndef MORI_GPU_DRIVER_H
#define MORI_GPU_DRIVER_H

#include "runtime/gpu/backend.h"

/** mori_hip_library_open() - find and open the HIP runtime; NULL with the reason in @why */
void *mori_hip_library_open(char *why, size_t why_size);

/** mori_driver_start() - resolve the symbols in gpu->library and count devices, as load() does */
int mori_driver_start(struct mori_gpu *gpu, char *why, size_t why_size);

int mori_driver_pci_address(struct mori_gpu *gpu, int index, char pci[16]);

/** mori_driver_describe() - fill gpu->info, given the vendor's numbers for two attributes */
int mori_driver_describe(struct mori_gpu *gpu, unsigned processors, unsigned lanes);

gpu_result mori_driver_free_bytes(struct mori_gpu *gpu, size_t *bytes);
gpu_result mori_driver_free(struct mori_gpu *gpu, enum mori_gpu_memory memory, void *pointer);
gpu_result mori_driver_range(struct mori_gpu *gpu, const void *pointer, void **base, size_t *size);
gpu_result mori_driver_ipc_export(struct mori_gpu *gpu, void *base, gpu_ipc_handle *handle);
gpu_result mori_driver_ipc_close(struct mori_gpu *gpu, void *base);

#endif
