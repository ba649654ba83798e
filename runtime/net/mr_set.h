/* Memory of any size on one device, as equal MRs that each keep within the device's limit. */
#ifndef MORI_NET_MR_SET_H
#define MORI_NET_MR_SET_H

#include "runtime/net/gpu_mr.h"

#define MORI_NET_MAX_MRS 4096

/* The byte at an offset is in mrs[offset / mr_size]. No work request may cross two MRs. */
struct mori_net_mr_set {
	struct mori_net_mr **mrs;
	size_t count; /* 0 until registered */
	uint64_t mr_size;
	enum mori_net_gpu_method method;
};

/**
 * mori_net_mr_set_register() - register host or GPU memory, in smaller MRs if large ones fail
 * @max_mr_size: a limit below the device's, or 0
 * Return: 0, or -errno logged with the diagnosis.
 */
int mori_net_mr_set_register(struct mori_net_device *device,
			     const struct mori_net_mr_config *config, uint64_t max_mr_size,
			     struct mori_net_mr_set *set);

/* Accepts a zeroed set, and leaves the set zeroed. */
void mori_net_mr_set_deregister(struct mori_net_mr_set *set);

#endif
