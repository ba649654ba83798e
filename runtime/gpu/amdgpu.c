#include "runtime/gpu/amdgpu.h"

#include "runtime/base/env.h"
#include "runtime/base/root.h"

/* At 0, ROCr shares memory as dma-bufs. Otherwise it uses ioctls that only amdgpu-dkms has. */
#define IPC_MODE "HSA_ENABLE_IPC_MODE_LEGACY"
#define ALLOCATION_GRANULE (UINT64_C(2) << 20)
#define SIGN_BIT (UINT64_C(1) << 31)

/* Only the out-of-tree driver has a version. */
static bool is_in_tree(void)
{
	return mori_root_exists("", "/sys/module/amdgpu") &&
	       !mori_root_exists("", "/sys/module/amdgpu/version");
}

void mori_amdgpu_choose_ipc_mode(void)
{
	if (!mori_env_text(IPC_MODE) && is_in_tree())
		mori_env_add(IPC_MODE "=0");
}

/* In the dma-buf mode, ROCr kept an allocation's size in an int until ROCm 7.12. */
static bool size_overflows(const struct mori_gpu *gpu, size_t size)
{
	return gpu->hip_version < MORI_HIP_VERSION(7, 12) &&
	       (size | roundup(size, ALLOCATION_GRANULE)) & SIGN_BIT;
}

size_t mori_amdgpu_ipc_size(const struct mori_gpu *gpu, size_t size)
{
	return size_overflows(gpu, size) && mori_same(mori_env_text(IPC_MODE), "0")
		       ? roundup(size, 2 * SIGN_BIT)
		       : size;
}

const char *mori_amdgpu_ipc_advice(const struct mori_gpu *gpu, size_t size)
{
	if (size_overflows(gpu, size) && !mori_same(mori_env_text(IPC_MODE), "1"))
		return "with " IPC_MODE
		       "=0, ROCm before 7.12 cannot share an allocation of 2 to 4 GiB, 6 to 8 GiB and so on";
	if (is_in_tree())
		return "the kernel's own amdgpu shares memory only if every process starts with " IPC_MODE
		       "=0";
	return NULL;
}

int mori_gpu_gtt_bytes(const struct mori_gpu *gpu, long *bytes)
{
	const char *pci = gpu->info.pci;

	/* A partition has a function number that sysfs lacks. */
	if (mori_root_exists("", "/sys/bus/pci/devices/%s", pci))
		return mori_root_read_long("", bytes, "/sys/bus/pci/devices/%s/mem_info_gtt_used",
					   pci);
	return mori_root_read_long("", bytes, "/sys/bus/pci/devices/%.*s0/mem_info_gtt_used",
				   (int)strlen(pci) - 1, pci);
}
