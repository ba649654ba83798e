/* Memory of any size on one device, as equal MRs that each keep within the device's limit. */
#ifndef MORI_NET_MR_SET_H
#define MORI_NET_MR_SET_H

#include "runtime/net/gpu_mr.h"

#define MORI_NET_MAX_MRS 16384

struct mori_gpu_chunks;

/* Where memory is cut into MRs. The first is shorter by @lead. No work request may cross two. */
struct mori_net_mr_grid {
	uint64_t mr_size, lead;
};

static inline uint64_t mori_net_mr_index(struct mori_net_mr_grid grid, uint64_t offset)
{
	return (grid.lead + offset) / grid.mr_size;
}

/* The bytes from @offset to the end of its MR. */
static inline uint64_t mori_net_mr_room(struct mori_net_mr_grid grid, uint64_t offset)
{
	return grid.mr_size - (grid.lead + offset) % grid.mr_size;
}

static inline uint64_t mori_net_mr_count(struct mori_net_mr_grid grid, uint64_t size)
{
	return mori_net_mr_index(grid, size - 1) + 1;
}

/* Unless it is of chunks, lead is 0, and the byte at an offset is in mrs[offset / mr_size]. */
struct mori_net_mr_set {
	struct mori_net_mr **mrs;
	size_t count; /* 0 until registered */
	uint64_t mr_size, lead;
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

/** mori_net_mr_set_register_chunks() - the same, but cut at @chunks if the GPU's driver needs that
 */
int mori_net_mr_set_register_chunks(struct mori_net_device *device,
				    const struct mori_net_mr_config *config,
				    const struct mori_gpu_chunks *chunks, uint64_t max_mr_size,
				    struct mori_net_mr_set *set);

/* Accepts a zeroed set, and leaves the set zeroed. */
void mori_net_mr_set_deregister(struct mori_net_mr_set *set);

#endif
