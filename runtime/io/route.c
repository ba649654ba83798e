/* Finding a pair of buffers' route, and choosing its backend from what the peer offers. */
#include <stdlib.h>

#include "runtime/io/peer.h"

#define TCP_BIT (1u << MORI_IO_TCP_RAIL)

struct offer {
	bool gpu;
	enum mori_io_sharing sharing;
	struct mori_process process;
	int device, near_rail;
	uint64_t secret_address;
	struct mori_gpu_ipc ipc, gate;
	uint32_t rails;
};

static struct mori_io_routes *bucket_of(const struct mori_io_memory *local,
					const struct mori_io_memory_desc *remote)
{
	uint64_t hash =
		(remote->instance + remote->id + (local->desc.id << 20)) * 0x9e3779b97f4a7c15;

	return &local->engine->routes[(hash >> 40) % MORI_IO_ROUTE_BUCKETS];
}

static bool joins(const struct mori_io_route *route, const struct mori_io_memory *local,
		  const struct mori_io_memory_desc *remote)
{
	const struct mori_io_memory_desc *known = &route->remote;

	return !route->err && route->local == local && known->instance == remote->instance &&
	       known->id == remote->id && known->address == remote->address &&
	       known->size == remote->size &&
	       !memcmp(known->secret, remote->secret, sizeof(known->secret));
}

static int make_route(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
		      struct mori_io_route **out)
{
	struct mori_io_engine *engine = local->engine;
	struct mori_io_peer *peer = mori_io_peer_find(engine, remote->engine_key);
	struct mori_io_route *route;

	if (local->closing)
		return mori_log_error(ESTALE, "the local memory is being deregistered");
	if (!peer && remote->instance == engine->desc.instance) {
		int err = mori_io_peer_add_self(engine, &peer);

		if (err)
			return err;
	}
	if (!peer)
		return mori_log_error(ENOENT, "the remote memory's engine was not added as a peer");
	if (peer->desc.instance != remote->instance)
		return mori_log_error(
			ESTALE,
			"peer %s: its engine and memory descriptors are from different "
			"runs; after a restart, fetch both again",
			peer->name);
	route = malloc(sizeof(*route));
	if (!route)
		return mori_log_errno(ENOMEM, "allocate a route");
	*route = (struct mori_io_route){
		.engine = engine, .peer = peer, .local = local, .gpu = local->gpu, .remote = *remote
	};
	TAILQ_INIT(&route->waiting);
	LIST_INSERT_HEAD(bucket_of(local, remote), route, in_bucket);
	LIST_INSERT_HEAD(&peer->routes, route, in_peer);
	*out = route;
	return 0;
}

int mori_io_route_get(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
		      struct mori_io_route **out)
{
	struct mori_io_route *route;
	int err;

	LIST_FOREACH(route, bucket_of(local, remote), in_bucket)
		if (joins(route, local, remote))
			break;
	err = route ? 0 : make_route(local, remote, &route);
	if (err)
		return err;
	route->users++;
	*out = route;
	return 0;
}

void mori_io_route_put(struct mori_io_route *route)
{
	if (--route->users)
		return;
	if (!route->peer) {
		LIST_REMOVE(route, in_bucket);
		free(route);
	} else if (route->state == MORI_IO_ROUTE_IDLE) {
		mori_io_peer_mark(route->peer);
	}
}

void mori_io_route_detach(struct mori_io_route *route)
{
	LIST_REMOVE(route, in_bucket);
	LIST_REMOVE(route, in_peer);
	route->peer = NULL;
	if (route->users)
		LIST_INSERT_HEAD(&route->engine->orphans, route, in_bucket);
	else
		free(route);
}

void mori_io_route_kill(struct mori_io_route *route, int err, const char *why)
{
	if (route->err)
		return;
	route->err = err;
	snprintf(route->why, sizeof(route->why), "peer %.64s: %s", route->peer->name, why);
	if (route->state == MORI_IO_ROUTE_READY)
		route->state = MORI_IO_ROUTE_CLOSING;
	TAILQ_FOREACH_SAFE(transfer, &route->engine->active, in_engine)
		if (transfer->route == route)
			mori_io_transfer_fail(transfer, err, "%s", why);
	mori_io_peer_mark(route->peer);
}

static bool may_be_local(const struct mori_io_route *route)
{
	return route->engine->backends & MORI_IO_LOCAL &&
	       !strcmp(route->engine->desc.node_id, route->peer->desc.node_id);
}

void mori_io_route_send_lookup(struct mori_io_route *route)
{
	struct mori_io_channel *channel = &route->peer->channel;
	struct mori_codec out =
		mori_io_channel_begin(channel, MORI_IO_LOOKUP, MORI_IO_SMALL_MESSAGE);

	route->state = MORI_IO_ROUTE_ASKING;
	route->serial = ++route->engine->serial;
	TAILQ_INSERT_TAIL(&route->peer->asking, route, in_asking);
	mori_put(&out, route->serial);
	mori_put(&out, route->remote.id);
	mori_put(&out, route->remote.address);
	mori_put(&out, route->remote.size);
	mori_put_bytes(&out, route->remote.secret, sizeof(route->remote.secret));
	mori_put(&out, may_be_local(route));
	mori_put(&out, route->engine->address_space);
	mori_put(&out, route->engine->process.pid_namespace);
	mori_put(&out, route->engine->process.pid);
	mori_io_channel_end(channel, &out);
}

static struct mori_gpu *mapper_of(const struct mori_io_route *route)
{
	return route->gpu ? route->gpu->gpu : route->engine->cpu;
}

void mori_io_route_close(struct mori_io_route *route)
{
	if (route->mapping) {
		mori_io_unlock(route->engine);
		mori_gpu_ipc_close(mapper_of(route), route->mapping);
		mori_io_lock(route->engine);
	}
	for (int r = 0; r < MORI_IO_MAX_RAILS; r++)
		free(route->rkeys[r].rkeys);
	memset(route->rkeys, 0, sizeof(route->rkeys));
	route->mapping = route->mapped = NULL;
	route->set = NULL;
	route->state = MORI_IO_ROUTE_IDLE;
	mori_io_send(route->engine, &route->peer->channel, MORI_IO_RELEASE, &route->serial, 1);
}

static void get_rkeys(struct mori_codec *in, uint64_t size, struct mori_io_rkeys *rkeys)
{
	uint64_t count;

	rkeys->mr_size = mori_get(in);
	count = rkeys->mr_size ? (size - 1) / rkeys->mr_size + 1 : 0;
	if (count && count <= MORI_NET_MAX_MRS)
		rkeys->rkeys = calloc(count, sizeof(*rkeys->rkeys));
	in->bad |= !rkeys->rkeys;
	for (uint64_t i = 0; i < count && !in->bad; i++)
		rkeys->rkeys[i] = mori_get(in);
}

static void get_offer(struct mori_codec *in, struct mori_io_route *route, struct offer *offer)
{
	offer->gpu = mori_get(in);
	offer->sharing = mori_get_below(in, MORI_IO_SHARINGS);
	offer->process.pid_namespace = mori_get(in);
	offer->process.pid = mori_get_below(in, INT_MAX);
	offer->secret_address = mori_get(in);
	offer->device = (int)mori_get_below(in, MORI_IO_MAX_GPUS);
	mori_get_bytes(in, offer->ipc.handle, sizeof(offer->ipc.handle));
	offer->ipc.size = mori_get(in);
	offer->ipc.offset = mori_get(in);
	mori_get_bytes(in, offer->gate.handle, sizeof(offer->gate.handle));
	offer->near_rail = (int)mori_get_below(in, MORI_IO_MAX_RAILS);
	offer->rails = mori_get_below(in, 1u << MORI_IO_MAX_RAILS);
	for (int r = 0; r < MORI_IO_MAX_RAILS && !in->bad; r++)
		if (offer->rails >> r & 1)
			get_rkeys(in, route->remote.size, &route->rkeys[r]);
}

static bool map(struct mori_io_route *route, const struct mori_gpu_ipc *ipc)
{
	if (ipc->offset > ipc->size || route->remote.size > ipc->size - ipc->offset ||
	    mori_gpu_ipc_open(mapper_of(route), ipc, &route->mapping))
		return false;
	route->mapped = (char *)route->mapping + ipc->offset;
	return true;
}

/* Only before the connection's first copy, since the gate must count them all. */
static void attach_process(struct mori_io_peer *peer, const struct offer *offer)
{
	if (peer->gate_tried || offer->sharing == MORI_IO_SAME_PROCESS)
		return;
	peer->gate_tried = true;
	peer->pid = (int)offer->process.pid;
	peer->pidfd = MAX(mori_process_open(offer->process), -1);
	if (!mori_gpu_ipc_open(peer->engine->cpu, &offer->gate, (void **)&peer->gate))
		peer->gate->in_use = true;
}

/* Without the lock. Returns the method, or NULL if the memory is out of reach. */
static const char *reach_directly(struct mori_io_route *route, const struct offer *offer)
{
	if (offer->sharing == MORI_IO_SAME_PROCESS) {
		if (route->gpu && mori_gpu_enable_peer(route->gpu->gpu, offer->device))
			return NULL;
		route->mapped = (char *)(uintptr_t)route->remote.address;
		return route->gpu ? "GPU copy in one process" : "copy in one process";
	}
	if (offer->sharing == MORI_IO_MAPPABLE && map(route, &offer->ipc))
		return route->gpu ? "GPU IPC" : "shared memory";
	if (!route->gpu &&
	    mori_io_host_reaches(route->peer, offer->secret_address, route->remote.secret))
		return "cross-memory attach";
	return NULL;
}

static const char *rdma_method(const struct mori_io_memory *local)
{
	const struct mori_net_mr_set *mrs = &local->mr_sets[local->near_rail];

	if (!local->gpu || !mrs->count)
		return "RDMA";
	return mrs->method == MORI_NET_GPU_DMABUF ? "RDMA with dma-buf" : "RDMA with peer memory";
}

static void choose_network(struct mori_io_route *route, const struct offer *offer)
{
	unsigned int backends = route->engine->backends;
	struct mori_io_placement placement = { route->local->rails & ~TCP_BIT,
					       offer->rails & ~TCP_BIT,
					       route->local->near_rail,
					       offer->near_rail,
					       route->gpu != NULL,
					       offer->gpu };

	if (backends & MORI_IO_RDMA && placement.local_rails && placement.remote_rails) {
		route->backend = MORI_IO_RDMA;
		route->method = rdma_method(route->local);
	} else if ((backends & MORI_IO_TCP || may_be_local(route)) && offer->rails & TCP_BIT) {
		placement = (struct mori_io_placement){ TCP_BIT, TCP_BIT };
		route->backend = MORI_IO_TCP;
		route->method = "TCP";
	} else {
		mori_io_route_kill(route, -EOPNOTSUPP,
				   "no backend of both engines fits this memory");
		return;
	}
	route->set = mori_io_path_set_get(route->peer, &placement);
	if (!route->set)
		mori_io_route_kill(route, -ENOMEM, "there is no memory for a route to it");
}

void mori_io_route_on_found(struct mori_io_route *route, struct mori_codec *in)
{
	char why[MORI_IO_TEXT_SIZE];
	int err = mori_io_get_error(in, why);
	const char *method = NULL;
	struct offer offer = { 0 };

	if (err)
		mori_io_route_kill(route, err, why);
	else
		get_offer(in, route, &offer);
	if (in->bad)
		return;
	if (!route->err && offer.sharing && may_be_local(route) &&
	    offer.gpu == (route->gpu != NULL)) {
		/* If direct access is denied, the network is used. */
		mori_log_expect_failure(true);
		attach_process(route->peer, &offer);
		mori_io_unlock(route->engine);
		method = reach_directly(route, &offer);
		mori_io_lock(route->engine);
		mori_log_expect_failure(false);
	}
	route->remote_gpu = offer.gpu ? offer.device : -1;
	if (method) {
		route->backend = MORI_IO_LOCAL;
		route->method = method;
	} else if (!route->err) {
		if (offer.sharing)
			mori_io_send(route->engine, &route->peer->channel, MORI_IO_BY_WIRE,
				     &route->serial, 1);
		choose_network(route, &offer);
	}
	if (route->err) {
		route->state = MORI_IO_ROUTE_CLOSING;
		mori_io_peer_mark(route->peer);
		return;
	}
	route->state = MORI_IO_ROUTE_READY;
	mori_io_route_resume(route);
}

void mori_io_route_resume(struct mori_io_route *route)
{
	struct mori_io_status *transfer;

	while (route->state == MORI_IO_ROUTE_READY && (transfer = TAILQ_FIRST(&route->waiting))) {
		mori_io_dequeue(transfer);
		mori_io_transfer_start(transfer);
		/* Another revocation is on its way. */
		if (transfer->queue == &route->waiting)
			break;
	}
}
