/* What the tables of causes share. */
#ifndef MORI_RULES_JOB_ROWS_H
#define MORI_RULES_JOB_ROWS_H

#include "cli/rules/devices.h"
#include "cli/rules/job_causes.h"

#define CAUSE MORI_JOB_CAUSE
#define EFFECT MORI_JOB_EFFECT
#define SUSPECT MORI_JOB_SUSPECT
#define NET_SUSPECT MORI_JOB_NET_SUSPECT
#define ECHO MORI_JOB_ECHO
#define NOTE MORI_INFO
#define WARN MORI_WARN
#define FAIL MORI_FAIL
#define SIGN(name) MORI_JOB_##name

#define GPU_MEMORY_RULES "gpu.peer_memory,gpu.bar"
#define CHECK_PATH "test the path with 'mori check PEER'"
#define MEMLOCK                                                                                    \
	"start the job with 'ulimit -l unlimited', or its container with --ulimit memlock=-1"
#define PEER_MEMORY                                                                                \
	"load a GPU driver with peer memory (amdgpu-dkms, nvidia-peermem), or register through "   \
	"dma-buf ({dmabuf}); see gpu.peer_memory"
#define ACS                                                                                        \
	"turn ACS off on the PCIe switches between GPUs and NICs, and boot with iommu=pt; "        \
	"'sudo mori diagnose' on that host names the bridges"
#define OTHER_LOGS                                                                                 \
	"give the logs of all ranks, run with NCCL_DEBUG=INFO, and the hosts' kernel logs, with --log"
#define HOST_LOG "the kernel log of that host has the reason: sudo dmesg | mori diagnose --log -"

#endif
