#include "runtime/net/mr_set.h"

#include <stdlib.h>

#include "runtime/gpu/chunks.h"

/* A refusal at this size is not about the size of one MR. */
#define MIN_MR_SIZE (1 << 20)
/* If some MRs register and a later one does not, at this many sizes, the limit is on their total.
 */
#define PARTIAL_SIZES 2

/* The state of a search for a size of MR that the NIC takes. */
struct search {
	struct mori_net_device *device;
	const struct mori_net_mr_config *config;
	struct mori_net_mr_config refused; /* the first MR that failed */
	uint64_t most_bytes;		   /* that were registered at one time */
	int partial_sizes;
};

void mori_net_mr_set_deregister(struct mori_net_mr_set *set)
{
	for (size_t i = 0; i < set->count; i++)
		mori_net_mr_deregister(set->mrs[i]);
	free(set->mrs);
	*set = (struct mori_net_mr_set){ 0 };
}

static int register_mrs(struct search *search, struct mori_net_mr_grid grid,
			struct mori_net_mr_set *set)
{
	const struct mori_net_mr_config *config = search->config;
	size_t count = mori_net_mr_count(grid, config->size);
	struct mori_net_mr_config one = *config;
	uint64_t offset = 0;
	int err = 0;

	*set = (struct mori_net_mr_set){ calloc(count, sizeof(*set->mrs)), 0, grid.mr_size,
					 grid.lead };
	if (!set->mrs)
		return -ENOMEM;
	for (; set->count < count; set->count++, offset += one.size) {
		one.start = (char *)config->start + offset;
		one.size = MIN(mori_net_mr_room(grid, offset), config->size - offset);
		err = mori_net_gpu_mr_try(search->device, &one, &set->method,
					  &set->mrs[set->count]);
		if (err)
			break;
	}
	if (!err)
		return 0;
	if (!search->refused.size)
		search->refused = one;
	search->most_bytes = MAX(search->most_bytes, offset);
	search->partial_sizes += offset >= grid.mr_size;
	mori_net_mr_set_deregister(set);
	return err;
}

static int explain(const struct search *search, int err, size_t chunks)
{
	const struct mori_net_mr_config *config = search->config;
	char diagnosis[MORI_NET_DIAGNOSIS_SIZE], kind[96] = "";

	if (search->partial_sizes >= PARTIAL_SIZES)
		mori_net_mr_diagnose_total(search->device, search->most_bytes, diagnosis);
	else
		mori_net_mr_diagnose(search->device, chunks ? &search->refused : config,
				     MORI_NET_GPU_ANY, diagnosis);
	if (chunks)
		snprintf(kind, sizeof(kind),
			 " in %zu chunks, as from PyTorch's expandable_segments", chunks);
	return mori_log_error(err, "%s: cannot register %zu bytes of %s memory%s; %s",
			      search->device->name, config->size, config->gpu ? "GPU" : "host",
			      kind, diagnosis);
}

static uint64_t power_of_two_below(uint64_t size)
{
	return UINT64_C(1) << (63 - __builtin_clzll(size - 1));
}

static uint64_t largest_mr(const struct mori_net_device *device, uint64_t max_mr_size)
{
	return MIN(device->limits.max_mr_size, max_mr_size ? max_mr_size : UINT64_MAX);
}

static bool is_usable(struct mori_net_mr_grid grid, size_t size)
{
	return grid.mr_size && mori_net_mr_count(grid, size) <= MORI_NET_MAX_MRS;
}

static int refuse_grid(const struct search *search, struct mori_net_mr_grid grid)
{
	return mori_log_error(EINVAL, "%s: %zu bytes do not make 1 to %d MRs of %llu",
			      search->device->name, search->config->size, MORI_NET_MAX_MRS,
			      (unsigned long long)grid.mr_size);
}

int mori_net_mr_set_register(struct mori_net_device *device,
			     const struct mori_net_mr_config *config, uint64_t max_mr_size,
			     struct mori_net_mr_set *set)
{
	struct mori_net_mr_grid grid = { MIN(config->size, largest_mr(device, max_mr_size)) };
	struct search search = { device, config };
	int err;

	if (!is_usable(grid, config->size))
		return refuse_grid(&search, grid);
	/* The true limit may be in pages, and below the advertised one. */
	while ((err = register_mrs(&search, grid, set))) {
		if (grid.mr_size <= MIN_MR_SIZE || search.partial_sizes == PARTIAL_SIZES)
			break;
		grid.mr_size = power_of_two_below(grid.mr_size);
		if (!is_usable(grid, config->size))
			break;
	}
	return err ? explain(&search, err, 0) : 0;
}

/* The largest size of which every chunk but the last is a multiple. */
static uint64_t common_size(const struct mori_gpu_chunks *chunks)
{
	uint64_t common = chunks->sizes[0];

	for (size_t i = 1; i + 1 < chunks->count; i++)
		for (uint64_t other = chunks->sizes[i], rest; other; common = other, other = rest)
			rest = common % other;
	return common;
}

static struct mori_net_mr_grid halve(struct mori_net_mr_grid grid)
{
	uint64_t half = grid.mr_size % 2 ? 0 : grid.mr_size / 2;

	return (struct mori_net_mr_grid){ half, half ? grid.lead % half : 0 };
}

int mori_net_mr_set_register_chunks(struct mori_net_device *device,
				    const struct mori_net_mr_config *config,
				    const struct mori_gpu_chunks *chunks, uint64_t max_mr_size,
				    struct mori_net_mr_set *set)
{
	struct mori_net_mr_grid grid = { MIN(config->size, largest_mr(device, max_mr_size)) };
	struct search search = { device, config };
	int err;

	if (!chunks->count)
		return mori_net_mr_set_register(device, config, max_mr_size, set);
	/* NVIDIA's driver lets an MR span chunks. AMD's makes a dma-buf of each. */
	if (is_usable(grid, config->size) && !register_mrs(&search, grid, set))
		return 0;
	search = (struct search){ device, config };
	grid.mr_size = common_size(chunks);
	grid.lead = ((char *)config->start - chunks->base) % grid.mr_size;
	while (grid.mr_size > largest_mr(device, max_mr_size))
		grid = halve(grid);
	if (!is_usable(grid, config->size))
		return refuse_grid(&search, grid);
	while ((err = register_mrs(&search, grid, set))) {
		if (grid.mr_size <= MIN_MR_SIZE || search.partial_sizes == PARTIAL_SIZES)
			break;
		grid = halve(grid);
		if (!is_usable(grid, config->size))
			break;
	}
	return err ? explain(&search, err, chunks->count) : 0;
}
