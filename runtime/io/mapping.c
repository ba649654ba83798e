/*
 * Reaching the memory of an engine on this node directly. A GPU's memory is mapped and unmapped in
 * jobs, since HIP does either only once the application's streams have run dry.
 */
#include "runtime/io/peer.h"

/* A short timeout is meant for transfers, and an idle driver needs some time too. */
#define MIN_UNMAP_WAIT (2 * MORI_SECOND)

static struct mori_gpu *mapper_of(const struct mori_io_route *route)
{
	return route->gpu ? route->gpu->gpu : route->engine->cpu;
}

static int map(struct mori_io_route *route)
{
	const struct mori_gpu_ipc *ipc = &route->offer.ipc;
	bool chunks = route->offer.sharing != MORI_IO_MAPPABLE;
	int err;

	if (ipc->offset > ipc->size || route->remote.size > ipc->size - ipc->offset ||
	    (chunks && !route->gpu))
		return mori_log_error(EFAULT, "it does not lie within one allocation");
	err = chunks ? mori_io_chunks_map(route)
		     : mori_gpu_ipc_open(mapper_of(route), ipc, &route->mapping);
	if (!err)
		route->mapped =
			(chunks ? route->chunks.base : (char *)route->mapping) + ipc->offset;
	return err;
}

/* Returns the method, or NULL with the reason in mori_last_error(). */
static const char *reach_gpu(struct mori_io_route *route)
{
	const struct mori_io_offer *offer = &route->offer;
	/* Peer access does not cover chunks, so another GPU maps them as another process would. */
	bool in_place = offer->sharing == MORI_IO_SAME_PROCESS ||
			(offer->sharing == MORI_IO_SAME_PROCESS_CHUNKS &&
			 offer->device == mori_gpu_info(route->gpu->gpu)->index);

	if (in_place ? mori_gpu_enable_peer(route->gpu->gpu, offer->device) : map(route))
		return NULL;
	if (!in_place)
		return offer->sharing == MORI_IO_MAPPABLE ? "GPU IPC" : "GPU IPC by chunks";
	route->mapped = (char *)(uintptr_t)route->remote.address;
	return "GPU copy in one process";
}

static const char *reach_host(struct mori_io_route *route)
{
	const struct mori_io_offer *offer = &route->offer;

	if (offer->sharing == MORI_IO_SAME_PROCESS) {
		route->mapped = (char *)(uintptr_t)route->remote.address;
		return "copy in one process";
	}
	if (offer->sharing == MORI_IO_MAPPABLE && !map(route))
		return "shared memory";
	if (offer->sharing == MORI_IO_MAPPABLE)
		MORI_COPY_TEXT(route->offer.why, mori_last_error());
	if (mori_io_host_reaches(route->peer, offer->secret_address, route->remote.secret))
		return "cross-memory attach";
	mori_log_failure(
		0,
		"process_vm_readv or process_vm_writev is denied, as by seccomp, Yama or a PID namespace");
	return NULL;
}

/* Without the lock. */
static void reach(void *argument)
{
	struct mori_io_route *route = argument;

	mori_log_expect_failure(true);
	route->direct_method = route->gpu ? reach_gpu(route) : reach_host(route);
	mori_log_expect_failure(false);
	if (!route->direct_method)
		MORI_COPY_TEXT(route->offer.why, mori_last_error());
}

static void end_reaching(void *argument)
{
	struct mori_io_route *route = argument;

	route->has_job = false;
	pthread_cond_broadcast(&route->engine->changed);
	mori_io_route_choose(route);
}

/* Only before the connection's first copy, since the gate must count them all. */
static void attach_process(struct mori_io_peer *peer, const struct mori_io_offer *offer)
{
	if (peer->gate_tried || !mori_io_is_other_process(offer->sharing))
		return;
	peer->gate_tried = true;
	peer->pid = (int)offer->process.pid;
	peer->pidfd = mori_process_open(offer->process);
	mori_log_expect_failure(true);
	if (!mori_gpu_ipc_open(peer->engine->cpu, &offer->gate, (void **)&peer->gate))
		peer->gate->in_use = true;
	mori_log_expect_failure(false);
}

static void submit(struct mori_io_route *route, struct mori_io_worker *worker, void (*run)(void *),
		   void (*end)(void *))
{
	route->has_job = true;
	route->job = (struct mori_io_job){ run, end, route };
	mori_io_job_submit(route->engine, worker, &route->job);
}

void mori_io_route_map(struct mori_io_route *route)
{
	attach_process(route->peer, &route->offer);
	route->cancelled = false;
	if (route->gpu) {
		submit(route, &route->peer->mapper, reach, end_reaching);
		return;
	}
	mori_io_unlock(route->engine);
	reach(route);
	mori_io_lock(route->engine);
	mori_io_route_choose(route);
}

static bool maps_gpu_memory(const struct mori_io_engine *engine)
{
	const struct mori_io_route *route;
	const struct mori_io_peer *peer;

	LIST_FOREACH(peer, &engine->peers, link)
		LIST_FOREACH(route, &peer->routes, in_peer)
			if (route->gpu && (route->has_job || route->mapping || route->chunks.base))
				return true;
	return false;
}

int mori_io_mappings_await(struct mori_io_engine *engine)
{
	int64_t deadline = mori_now() + MAX(engine->timeout, MIN_UNMAP_WAIT);

	while (maps_gpu_memory(engine))
		if (!mori_io_await(engine, &engine->changed, deadline))
			return mori_log_error(
				EBUSY,
				"a peer's GPU memory is still mapped: the driver waits for this process's streams");
	return 0;
}

/* Without the lock. */
static void unmap(void *argument)
{
	struct mori_io_route *route = argument;

	mori_gpu_ipc_close(mapper_of(route), route->mapping);
	mori_gpu_chunks_unmap(mapper_of(route), &route->chunks);
	route->mapping = NULL;
}

static void end_unmapping(void *argument)
{
	struct mori_io_route *route = argument;

	route->has_job = false;
	pthread_cond_broadcast(&route->engine->changed);
	mori_io_peer_mark(route->peer);
}

bool mori_io_route_unmap(struct mori_io_route *route)
{
	if (!route->mapping && !route->chunks.base)
		return true;
	if (route->gpu) {
		submit(route, &route->gpu->unmapper, unmap, end_unmapping);
		return false;
	}
	mori_io_unlock(route->engine);
	unmap(route);
	mori_io_lock(route->engine);
	return true;
}
