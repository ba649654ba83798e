/* GPU memory on a network device, and finding out why a registration fails. */
#ifndef MORI_NET_GPU_MR_H
#define MORI_NET_GPU_MR_H

#include "runtime/net/net.h"

#define MORI_NET_DIAGNOSIS_SIZE 768

enum mori_net_gpu_method {
	/* Whichever works: peer memory first, unless MORI_ENABLE_DMABUF_REG is set. */
	MORI_NET_GPU_ANY,
	MORI_NET_GPU_PEER_MEMORY,
	MORI_NET_GPU_DMABUF,
	MORI_NET_GPU_STAGED, /* through host memory: what TCP does, whatever is asked for */
};

/** mori_net_gpu_method_name() - such as "peer memory" or "dma-buf" */
const char *mori_net_gpu_method_name(enum mori_net_gpu_method method);

/**
 * mori_net_gpu_mr_try() - register host or GPU memory, which may lie inside a larger allocation
 * @config: start, size and gpu, with the access wanted; the dma-buf fields are ignored
 * @method: the one to use, or MORI_NET_GPU_ANY; on success, the one that was used
 *
 * Requests name the memory by its GPU address under either method. A refusal is not logged.
 */
int mori_net_gpu_mr_try(struct mori_net_device *device, const struct mori_net_mr_config *config,
			enum mori_net_gpu_method *method, struct mori_net_mr **out);

/* The one change that makes a failed registration work. */
enum mori_net_cause {
	MORI_NET_CAUSE_NONE, /* registration works unchanged */
	MORI_NET_CAUSE_METHOD,
	MORI_NET_CAUSE_ACCESS,
	MORI_NET_CAUSE_SIZE,
	MORI_NET_CAUSE_MEMORY, /* other host memory registers */
	MORI_NET_CAUSE_DEVICE, /* no memory registers */
};

/**
 * mori_net_mr_diagnose() - repeat a failed registration, varying one thing at a time
 * @config: of GPU or host memory
 * @diagnosis: receives what was found, without the device's name or a full stop
 */
enum mori_net_cause mori_net_mr_diagnose(struct mori_net_device *device,
					 const struct mori_net_mr_config *config,
					 enum mori_net_gpu_method method,
					 char diagnosis[MORI_NET_DIAGNOSIS_SIZE]);

/** mori_net_mr_diagnose_total() - the diagnosis if any MR fails once @bytes are registered */
void mori_net_mr_diagnose_total(const struct mori_net_device *device, uint64_t bytes,
				char diagnosis[MORI_NET_DIAGNOSIS_SIZE]);

#endif
