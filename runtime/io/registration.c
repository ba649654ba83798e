/*
 * A memory's MRs. It is registered on its nearest NIC at once, and on another only when a path
 * needs it there: a Pensando NIC has one page table for all processes, which spare MRs would use
 * up.
 */
#include <stdlib.h>

#include "runtime/io/client.h"
#include "runtime/io/peer.h"

/* The share of such a table that an engine's host memory may take on NICs other than its nearest.
 */
#define STRIPED_FRACTION 16

struct late_registration {
	struct mori_io_job job;
	struct mori_io_memory *memory;
	int rail, err;
	uint64_t region_bytes;
	struct mori_net_mr_set mrs;
	char why[MORI_IO_TEXT_SIZE];
};

static int register_on(const struct mori_io_memory *memory, int rail, uint64_t region_bytes,
		       struct mori_net_mr_set *out)
{
	static const struct mori_gpu_chunks no_chunks;
	const struct mori_io_engine *engine = memory->engine;
	struct mori_net_mr_config config = { memory->start, memory->desc.size, .readable = true,
					     .strict_order = memory->gpu && !engine->flushes,
					     .gpu = memory->gpu ? memory->gpu->gpu : NULL };
	bool tcp = rail == MORI_IO_TCP_RAIL;

	return mori_net_mr_set_register_chunks(engine->rails[rail].device, &config,
					       tcp ? &no_chunks : &memory->chunks,
					       tcp ? 0 : region_bytes, out);
}

/* Pages are counted as small, since nothing cheap tells whether all of them are huge. */
static void limit_striping(struct mori_io_memory *memory)
{
	struct mori_io_engine *engine = memory->engine;
	const struct mori_net_device *near = engine->rails[memory->near_rail].device;
	uint64_t pages = howmany(memory->desc.size, MORI_NET_PAGE);

	if (memory->gpu || engine->tuning.nics || !near->limits.page_table_entries)
		return;
	memory->narrow =
		engine->striped_pages + pages > near->limits.page_table_entries / STRIPED_FRACTION;
	memory->striped_pages = memory->narrow ? 0 : pages;
	engine->striped_pages += memory->striped_pages;
	/* The engines of a node must not all start with the same NIC. */
	if (memory->narrow)
		memory->near_rail = mori_io_rail_near_node(
			engine, memory->desc.numa, engine->registrations + engine->process.pid);
}

/* A refusal by the nearest NIC is an error: going on through a far one would look merely slow. */
static int register_on_nearest(struct mori_io_memory *memory)
{
	struct mori_io_engine *engine = memory->engine;
	const struct mori_io_rail *near = &engine->rails[memory->near_rail];
	int nics = engine->rail_count - MORI_IO_FIRST_NIC, err = -ENODEV;
	bool near_is_down;

	mori_io_lock(engine);
	near_is_down = !near->device || near->err;
	mori_io_unlock(engine);
	for (int i = 0; i < nics; i++) {
		int rail = MORI_IO_FIRST_NIC + (memory->near_rail - MORI_IO_FIRST_NIC + i) % nics;
		const struct mori_net_device *device = engine->rails[rail].device;

		if (!device ||
		    (i && !near_is_down && (memory->gpu || device->numa != near->device->numa)))
			continue;
		err = register_on(memory, rail, engine->tuning.region_bytes,
				  &memory->mr_sets[rail]);
		if (err)
			continue;
		memory->rails |= 1u << rail;
		memory->method = memory->mr_sets[rail].method;
		if (!memory->gpu)
			memory->near_rail = rail;
		break;
	}
	return err;
}

int mori_io_memory_register_first(struct mori_io_memory *memory)
{
	const struct mori_io_engine *engine = memory->engine;
	int err = register_on(memory, MORI_IO_TCP_RAIL, 0, &memory->mr_sets[MORI_IO_TCP_RAIL]);

	memory->rails = 1u << MORI_IO_TCP_RAIL;
	if (err || !(engine->backends & MORI_IO_RDMA))
		return err;
	for (int r = MORI_IO_FIRST_NIC; r < engine->rail_count; r++)
		memory->nics |= (uint32_t)(engine->rails[r].device != NULL) << r;
	limit_striping(memory);
	mori_log_expect_failure(true);
	err = register_on_nearest(memory);
	mori_log_expect_failure(false);
	return err ? mori_log_error(err, "%s", mori_last_error()) : 0;
}

void mori_io_memory_deregister_mrs(struct mori_io_memory *memory)
{
	for (int r = 0; r < MORI_IO_MAX_RAILS; r++)
		mori_net_mr_set_deregister(&memory->mr_sets[r]);
	memory->engine->striped_pages -= memory->striped_pages;
	memory->striped_pages = 0;
}

static void register_late(void *argument)
{
	struct late_registration *late = argument;

	late->err = register_on(late->memory, late->rail, late->region_bytes, &late->mrs);
	if (late->err)
		MORI_COPY_TEXT(late->why, mori_last_error());
}

static void end_late_registration(void *argument)
{
	struct late_registration *late = argument;
	struct mori_io_memory *memory = late->memory;
	struct mori_io_route *route;
	struct mori_io_peer *peer;

	memory->registering &= ~(1u << late->rail);
	if (memory->closing) {
		mori_net_mr_set_deregister(&late->mrs);
	} else if (!late->err) {
		memory->mr_sets[late->rail] = late->mrs;
		memory->rails |= 1u << late->rail;
	}
	mori_io_grants_answer(memory, late->rail, late->err, late->why);
	LIST_FOREACH(peer, &memory->engine->peers, link)
		LIST_FOREACH(route, &peer->routes, in_peer)
			if (late->err && route->needed_rails >> late->rail & 1 &&
			    route->state == MORI_IO_ROUTE_READY && route->local == memory)
				mori_io_route_avoid(route, 1u << late->rail, 0, late->err,
						    late->why);
	mori_io_memory_put(memory);
	free(late);
}

bool mori_io_memory_register_on(struct mori_io_memory *memory, int rail)
{
	struct mori_io_engine *engine = memory->engine;
	struct late_registration *late;

	if ((memory->rails | memory->registering) >> rail & 1)
		return true;
	late = malloc(sizeof(*late));
	if (!late)
		return false;
	*late = (struct late_registration){ { register_late, end_late_registration, late },
					    memory,
					    rail,
					    .region_bytes = engine->tuning.region_bytes };
	memory->registering |= 1u << rail;
	memory->users++;
	mori_io_job_submit(engine, &engine->rails[rail].registrar, &late->job);
	return true;
}
