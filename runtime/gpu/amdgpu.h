/* What the kernel's amdgpu driver and ROCr add to HIP's behaviour. */
#ifndef MORI_GPU_AMDGPU_H
#define MORI_GPU_AMDGPU_H

#include "runtime/gpu/backend.h"

/* As hipRuntimeGetVersion() counts. */
#define MORI_HIP_VERSION(major, minor) ((major)*10000000 + (minor)*100000)

/** mori_amdgpu_choose_ipc_mode() - call before hipInit(), which is when ROCr reads the mode */
void mori_amdgpu_choose_ipc_mode(void);

size_t mori_amdgpu_ipc_size(const struct mori_gpu *gpu, size_t size);
const char *mori_amdgpu_ipc_advice(const struct mori_gpu *gpu, size_t size);

#endif
