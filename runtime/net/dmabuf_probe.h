/* Whether a dma-buf registration leaves an AMD GPU's memory on the GPU. */
#ifndef MORI_NET_DMABUF_PROBE_H
#define MORI_NET_DMABUF_PROBE_H

#include "runtime/net/net.h"

/**
 * mori_net_dmabuf_moves_memory() - register scratch memory, and see whether it moves to the host
 *
 * amdgpu moves it if the NIC's driver pins it (before Linux 6.15), or if the NIC cannot reach the
 * GPU over PCIe. The registration then succeeds, but every kernel's access crosses PCIe. The memory
 * does not come back, so the application's own is not tried. The device keeps the answer. If
 * none can be had, that is logged once, and counts as staying.
 */
bool mori_net_dmabuf_moves_memory(struct mori_net_device *device, struct mori_gpu *gpu);

#endif
