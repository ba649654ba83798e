/* Opening the engine's network devices, and which of them is nearest to some memory. */
#include <stdlib.h>

#include "runtime/base/env.h"
#include "runtime/io/engine.h"

#define CQ_DEPTH 16384
#define SCRATCH_SIZE MORI_NET_PAGE
#define FLUSH_TIME (2 * MORI_SECOND)

static void close_rail(struct mori_io_rail *rail)
{
	mori_loopback_close(rail->loopback);
	mori_net_mr_deregister(rail->scratch_mr);
	mori_net_cq_destroy(rail->cq);
	mori_net_close(rail->device);
	free(rail->scratch);
	*rail = (struct mori_io_rail){ .nic = rail->nic };
}

/* Closes the device if it fails. */
static int init_rail(struct mori_io_rail *rail)
{
	int depth = MIN(CQ_DEPTH, rail->device->limits.max_cqe);
	int err = mori_net_cq_create_waitable(rail->device, depth, &rail->cq);

	/* The other half is for idle paths, probes, and completions of destroyed QPs. */
	rail->max_requests = rail->device->rdma ? MAX(depth / 2, 1) : UINT32_MAX;
	rail->scratch = aligned_alloc(SCRATCH_SIZE, SCRATCH_SIZE);
	if (rail->scratch)
		memset(rail->scratch, 0, SCRATCH_SIZE);
	else if (!err)
		err = mori_log_errno(ENOMEM, "%s: allocate a page", rail->device->name);
	if (!err)
		err = mori_net_mr_register(rail->device, rail->scratch, SCRATCH_SIZE,
					   &rail->scratch_mr);
	if (err)
		close_rail(rail);
	return err;
}

int mori_io_rail_open_tcp(struct mori_io_engine *engine, const uint8_t address[16])
{
	struct mori_io_rail *rail = &engine->rails[MORI_IO_TCP_RAIL];
	int err = mori_net_open_tcp("TCP", address, &(struct mori_net_path){ 0 }, &rail->device);

	engine->rail_count = MORI_IO_FIRST_NIC;
	return err ? err : init_rail(rail);
}

int mori_io_rails_open_nics(struct mori_io_engine *engine, bool required)
{
	struct mori_topo_config config = { "", mori_env_text("MORI_RDMA_DEVICES") };
	struct mori_io_rail rails[MORI_IO_MAX_RAILS] = { 0 };
	int count = MORI_IO_FIRST_NIC, opened = 0;
	char why[MORI_IO_TEXT_SIZE];
	struct mori_net_path path;
	int err = mori_io_resolve_path(&path);

	if (!err)
		err = mori_topo_read(&config, &engine->topo);
	if (err)
		return err;
	MORI_COPY_TEXT(why,
		       config.devices ? "MORI_RDMA_DEVICES leaves none" : "this node has none");
	for (size_t i = 0; i < engine->topo.nic_count && count < MORI_IO_MAX_RAILS; i++) {
		const struct mori_nic *nic = &engine->topo.nics[i];
		struct mori_io_rail *rail = &rails[count];

		if (nic->incidental || !nic->has_device)
			continue;
		count++;
		rail->nic = nic;
		if (mori_net_open_verbs(nic, &path, &rail->device) || init_rail(rail))
			MORI_COPY_TEXT(why, mori_last_error());
		else
			opened++;
	}
	if (!opened) {
		mori_topo_free(&engine->topo);
		return required ? mori_log_error(ENODEV, "no RDMA NIC is active: %s", why) : 0;
	}
	mori_io_lock(engine);
	for (int r = MORI_IO_FIRST_NIC; r < count; r++)
		engine->rails[r] = rails[r];
	engine->rail_count = count;
	mori_io_unlock(engine);
	return 0;
}

void mori_io_rails_close(struct mori_io_engine *engine)
{
	for (int r = 0; r < engine->rail_count; r++)
		close_rail(&engine->rails[r]);
	mori_topo_free(&engine->topo);
}

int mori_io_rail_near_gpu(const struct mori_io_engine *engine, const struct mori_gpu_info *gpu)
{
	const struct mori_nic *nic = mori_topo_nic_of_pci(&engine->topo, gpu->pci);

	for (int r = MORI_IO_FIRST_NIC; nic && r < engine->rail_count; r++)
		if (engine->rails[r].nic == nic)
			return r;
	return mori_io_rail_near_node(engine, -1, gpu->index);
}

int mori_io_rail_near_node(const struct mori_io_engine *engine, int numa, uint64_t turn)
{
	int near[MORI_IO_MAX_RAILS], open[MORI_IO_MAX_RAILS], near_count = 0, open_count = 0;

	for (int r = MORI_IO_FIRST_NIC; r < engine->rail_count; r++) {
		const struct mori_net_device *device = engine->rails[r].device;

		if (device)
			open[open_count++] = r;
		if (device && device->numa == numa)
			near[near_count++] = r;
	}
	if (near_count)
		return near[turn % near_count];
	return open_count ? open[turn % open_count] : MORI_IO_TCP_RAIL;
}

int mori_io_rail_connect(struct mori_io_engine *engine, int rail, struct mori_net_qp *const *qps,
			 const struct mori_net_address *addresses, int count)
{
	int err = 0;

	if (rail != MORI_IO_TCP_RAIL)
		mori_io_unlock(engine);
	for (int i = 0; i < count && !err; i++)
		err = mori_net_qp_connect(qps[i], &addresses[i]);
	if (rail != MORI_IO_TCP_RAIL)
		mori_io_lock(engine);
	return err;
}

static int flush(struct mori_io_rail *rail, struct mori_io_gpu *gpu, struct mori_net_mr_set *mrs)
{
	struct mori_net_mr_config config = {
		.size = SCRATCH_SIZE, .readable = true, .strict_order = true, .gpu = gpu->gpu
	};
	/* A dma-buf is made of whole pages. */
	int err = gpu->scratch ? 0
			       : mori_gpu_alloc(gpu->gpu, MORI_GPU_MEMORY_DEVICE, 2 * SCRATCH_SIZE,
						&gpu->scratch);

	config.start = (char *)gpu->scratch + -(uintptr_t)gpu->scratch % SCRATCH_SIZE;
	if (!err && !mrs->count)
		err = mori_net_mr_set_register(rail->device, &config, 0, mrs);
	if (!err && !rail->loopback)
		err = mori_loopback_open(rail->device, FLUSH_TIME, &rail->loopback);
	if (!err)
		err = mori_loopback_flush(rail->loopback, mrs->mrs[0], config.start);
	if (err) {
		mori_loopback_close(rail->loopback);
		rail->loopback = NULL;
	}
	return err;
}

int mori_io_rails_flush(struct mori_io_engine *engine, uint32_t rails, struct mori_io_gpu *gpu)
{
	int err = 0;

	for (int r = MORI_IO_FIRST_NIC; r < engine->rail_count && !err; r++) {
		if (!(rails >> r & 1))
			continue;
		mori_io_unlock(engine);
		err = flush(&engine->rails[r], gpu, &gpu->scratch_mrs[r]);
		mori_io_lock(engine);
	}
	return err;
}

int mori_io_engine_nic_stats(struct mori_io_engine *engine, int index,
			     struct mori_io_nic_stats *out)
{
	int err = -ENOENT;

	mori_io_lock(engine);
	if (index >= 0 && index < engine->rail_count - MORI_IO_FIRST_NIC) {
		const struct mori_io_rail *rail = &engine->rails[MORI_IO_FIRST_NIC + index];

		*out = (struct mori_io_nic_stats){ .bytes = rail->bytes_done };
		MORI_COPY_TEXT(out->name, rail->nic->name);
		err = 0;
	}
	mori_io_unlock(engine);
	return err;
}
