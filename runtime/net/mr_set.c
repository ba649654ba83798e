#include "runtime/net/mr_set.h"

#include <stdlib.h>

/* A refusal at this size is not about the size of one MR. */
#define MIN_MR_SIZE (1 << 20)

void mori_net_mr_set_deregister(struct mori_net_mr_set *set)
{
	for (size_t i = 0; i < set->count; i++)
		mori_net_mr_deregister(set->mrs[i]);
	free(set->mrs);
	*set = (struct mori_net_mr_set){ 0 };
}

static uint64_t mrs_needed(size_t size, uint64_t mr_size)
{
	return (size - 1) / mr_size + 1;
}

static int register_mrs(struct mori_net_device *device, const struct mori_net_mr_config *config,
			uint64_t mr_size, struct mori_net_mr_set *set)
{
	size_t count = mrs_needed(config->size, mr_size);
	struct mori_net_mr_config one = *config;
	int err = 0;

	*set = (struct mori_net_mr_set){ calloc(count, sizeof(*set->mrs)), 0, mr_size };
	if (!set->mrs)
		return -ENOMEM;
	while (set->count < count && !err) {
		one.start = (char *)config->start + set->count * mr_size;
		one.size = MIN(mr_size, config->size - set->count * mr_size);
		err = mori_net_gpu_mr_try(device, &one, &set->method, &set->mrs[set->count]);
		set->count += !err;
	}
	if (err)
		mori_net_mr_set_deregister(set);
	return err;
}

static uint64_t power_of_two_below(uint64_t size)
{
	return UINT64_C(1) << (63 - __builtin_clzll(size - 1));
}

int mori_net_mr_set_register(struct mori_net_device *device,
			     const struct mori_net_mr_config *config, uint64_t max_mr_size,
			     struct mori_net_mr_set *set)
{
	uint64_t mr_size = MIN(config->size, MIN(device->limits.max_mr_size,
						 max_mr_size ? max_mr_size : UINT64_MAX));
	char diagnosis[MORI_NET_DIAGNOSIS_SIZE];
	int err;

	if (!mr_size || mrs_needed(config->size, mr_size) > MORI_NET_MAX_MRS)
		return mori_log_error(EINVAL, "%s: %zu bytes do not make 1 to %d MRs of %llu",
				      device->name, config->size, MORI_NET_MAX_MRS,
				      (unsigned long long)mr_size);
	/* The true limit may be in pages, and below the advertised one. */
	for (;;) {
		err = register_mrs(device, config, mr_size, set);
		if (!err)
			return 0;
		if (mr_size <= MIN_MR_SIZE)
			break;
		mr_size = power_of_two_below(mr_size);
		if (mrs_needed(config->size, mr_size) > MORI_NET_MAX_MRS)
			break;
	}
	mori_net_mr_diagnose(device, config, MORI_NET_GPU_ANY, diagnosis);
	return mori_log_error(err, "%s: cannot register %zu bytes of %s memory; %s", device->name,
			      config->size, config->gpu ? "GPU" : "host", diagnosis);
}
