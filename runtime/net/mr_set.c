#include "runtime/net/mr_set.h"

#include <stdlib.h>

/* A refusal at this size is not about the size of one region. */
#define SMALLEST_PART (1 << 20)

void mori_net_span_deregister(struct mori_net_span *span)
{
	for (size_t i = 0; i < span->count; i++)
		mori_net_region_deregister(span->parts[i]);
	free(span->parts);
	*span = (struct mori_net_span){ 0 };
}

static uint64_t parts_needed(size_t size, uint64_t part_bytes)
{
	return (size - 1) / part_bytes + 1;
}

static int register_parts(struct mori_net_device *device,
			  const struct mori_net_region_config *config, uint64_t part_bytes,
			  struct mori_net_span *span)
{
	size_t count = parts_needed(config->size, part_bytes);
	struct mori_net_region_config part = *config;
	int err = 0;

	*span = (struct mori_net_span){ calloc(count, sizeof(*span->parts)), 0, part_bytes };
	if (!span->parts)
		return -ENOMEM;
	while (span->count < count && !err) {
		part.start = (char *)config->start + span->count * part_bytes;
		part.size = MIN(part_bytes, config->size - span->count * part_bytes);
		err = mori_net_gpu_region_try(device, &part, &span->method,
					      &span->parts[span->count]);
		span->count += !err;
	}
	if (err)
		mori_net_span_deregister(span);
	return err;
}

static uint64_t power_of_two_below(uint64_t size)
{
	return UINT64_C(1) << (63 - __builtin_clzll(size - 1));
}

int mori_net_span_register(struct mori_net_device *device,
			   const struct mori_net_region_config *config, uint64_t max_part,
			   struct mori_net_span *span)
{
	uint64_t part = MIN(config->size,
			    MIN(device->limits.region_bytes, max_part ? max_part : UINT64_MAX));
	char sentence[MORI_NET_DIAGNOSIS_SIZE];
	int err;

	if (!part || parts_needed(config->size, part) > MORI_NET_MAX_PARTS)
		return mori_log_error(EINVAL, "%s: %zu bytes do not make 1 to %d regions of %llu",
				      device->name, config->size, MORI_NET_MAX_PARTS,
				      (unsigned long long)part);
	/* The true limit may be in pages, and below the advertised one. */
	for (;;) {
		err = register_parts(device, config, part, span);
		if (!err)
			return 0;
		if (part <= SMALLEST_PART)
			break;
		part = power_of_two_below(part);
		if (parts_needed(config->size, part) > MORI_NET_MAX_PARTS)
			break;
	}
	mori_net_region_diagnose(device, config, MORI_NET_GPU_ANY, sentence);
	return mori_log_error(err, "%s: cannot register %zu bytes of %s memory; %s", device->name,
			      config->size, config->gpu ? "GPU" : "host", sentence);
}
