/* Memory of any size on one device: as many equal regions as the device's limit calls for. */
#ifndef MORI_NET_SPAN_H
#define MORI_NET_SPAN_H

#include "runtime/net/gpu_mr.h"

#define MORI_NET_MAX_PARTS 4096

/* The byte at an offset is in parts[offset / part_bytes], and no request may leave its part. */
struct mori_net_span {
	struct mori_net_region **parts;
	size_t count; /* 0 if it is not registered */
	uint64_t part_bytes;
	enum mori_net_gpu_method method;
};

/**
 * mori_net_span_register() - register host or GPU memory, in smaller parts if large ones fail
 * @max_part: a limit below the device's, or 0
 * Return: 0, or -errno logged with the diagnosis.
 */
int mori_net_span_register(struct mori_net_device *device,
			   const struct mori_net_region_config *config, uint64_t max_part,
			   struct mori_net_span *span);

/* Takes a zeroed span, and leaves one. */
void mori_net_span_deregister(struct mori_net_span *span);

#endif
