/* Finding a pair of buffers' route, and choosing its backend from what the peer offers. */
#include <stdlib.h>

#include "runtime/base/text.h"
#include "runtime/io/peer.h"

#define TCP_BIT (1u << MORI_IO_TCP_RAIL)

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
	route->cancelled = true;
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

void mori_io_route_close(struct mori_io_route *route)
{
	if (!mori_io_route_unmap(route))
		return;
	for (int r = 0; r < MORI_IO_MAX_RAILS; r++)
		free(route->rkeys[r].rkeys);
	memset(route->rkeys, 0, sizeof(route->rkeys));
	route->mapped = NULL;
	route->needed_rails = route->asked_rails = 0;
	route->set = NULL;
	route->state = MORI_IO_ROUTE_IDLE;
	mori_io_send(route->engine, &route->peer->channel, MORI_IO_RELEASE, &route->serial, 1);
}

static void get_rkeys(struct mori_codec *in, uint64_t size, struct mori_io_rkeys *rkeys)
{
	struct mori_net_mr_grid *grid = &rkeys->grid;
	uint64_t count;

	grid->mr_size = mori_get_below(in, PTRDIFF_MAX);
	grid->lead = mori_get_below(in, MAX(grid->mr_size, 1));
	count = grid->mr_size && size <= PTRDIFF_MAX ? mori_net_mr_count(*grid, size) : 0;
	if (count && count <= MORI_NET_MAX_MRS)
		rkeys->rkeys = calloc(count, sizeof(*rkeys->rkeys));
	in->bad |= !rkeys->rkeys;
	for (uint64_t i = 0; i < count && !in->bad; i++)
		rkeys->rkeys[i] = mori_get(in);
}

static void get_offer(struct mori_codec *in, struct mori_io_route *route)
{
	struct mori_io_offer *offer = &route->offer;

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
	offer->nics = mori_get_below(in, 1u << MORI_IO_MAX_RAILS) & ~TCP_BIT;
	offer->narrow = mori_get(in);
	mori_get_text(in, offer->why, sizeof(offer->why));
	mori_scrub_ascii(offer->why);
	offer->rails = mori_get_below(in, 1u << MORI_IO_MAX_RAILS);
	for (int r = 0; r < MORI_IO_MAX_RAILS && !in->bad; r++)
		if (offer->rails >> r & 1)
			get_rkeys(in, route->remote.size, &route->rkeys[r]);
}

bool mori_io_route_is_registered(struct mori_io_route *route, int local, int remote)
{
	const uint64_t fields[] = { route->serial, remote };

	route->needed_rails |= 1u << local;
	mori_io_memory_register_on(route->local, local);
	if (!route->rkeys[remote].rkeys && !(route->asked_rails >> remote & 1)) {
		route->asked_rails |= 1u << remote;
		mori_io_send(route->engine, &route->peer->channel, MORI_IO_REGISTER, fields,
			     ARRAY_SIZE(fields));
	}
	return route->local->rails >> local & 1 && route->rkeys[remote].rkeys;
}

void mori_io_route_on_registered(struct mori_io_peer *peer, struct mori_codec *in)
{
	uint64_t serial = mori_get(in);
	int rail = (int)mori_get_below(in, MORI_IO_MAX_RAILS);
	char why[MORI_IO_TEXT_SIZE], at_peer[MORI_IO_TEXT_SIZE + 16];
	int err = mori_io_get_error(in, why);
	struct mori_io_rkeys rkeys = { 0 };
	struct mori_io_route *route;

	LIST_FOREACH(route, &peer->routes, in_peer)
		if (route->serial == serial && route->state == MORI_IO_ROUTE_READY)
			break;
	if (in->bad || !route || !(route->asked_rails >> rail & 1))
		return;
	route->asked_rails &= ~(1u << rail);
	if (err) {
		snprintf(at_peer, sizeof(at_peer), "at the peer, %s", why);
		mori_io_route_avoid(route, 0, 1u << rail, err, at_peer);
		return;
	}
	get_rkeys(in, route->remote.size, &rkeys);
	if (in->bad)
		free(rkeys.rkeys);
	else
		route->rkeys[rail] = rkeys;
}

/* The first reason stays. */
static void fall_back(struct mori_io_route *route, const char *instead, const char *why)
{
	if (route->fallback[0])
		return;
	snprintf(route->fallback, sizeof(route->fallback), "transfers take a slower path (%s): %s",
		 instead, why);
	mori_io_peer_log_fallback(route->peer, route->fallback);
}

static void join_path_set(struct mori_io_route *route, int err, const char *why)
{
	struct mori_io_path_set *set = mori_io_path_set_get(route->peer, &route->placement);

	if (!set)
		mori_io_route_kill(route, -ENOMEM, "there is no memory for a route to it");
	else if (!mori_io_path_set_join(set, route))
		mori_io_route_kill(route, err, why);
}

void mori_io_route_avoid(struct mori_io_route *route, uint32_t local, uint32_t remote, int err,
			 const char *why)
{
	struct mori_io_placement *placement = &route->placement;

	if (!route->set || !(placement->local_rails & local || placement->remote_rails & remote))
		return;
	placement->local_rails &= ~local;
	placement->remote_rails &= ~remote;
	join_path_set(route, err, why);
	if (!route->err)
		fall_back(route, "other NICs", why);
}

static void choose_rdma(struct mori_io_route *route)
{
	const struct mori_io_offer *offer = &route->offer;
	const struct mori_io_memory *local = route->local;

	route->backend = MORI_IO_RDMA;
	route->method = !local->gpu			       ? "RDMA"
			: local->method == MORI_NET_GPU_DMABUF ? "RDMA with dma-buf"
							       : "RDMA with peer memory";
	route->placement =
		(struct mori_io_placement){ local->nics,
					    offer->nics,
					    local->near_rail,
					    offer->near_rail,
					    local->gpu || local->narrow,
					    offer->gpu || offer->narrow,
					    32 - __builtin_clz(offer->nics) - MORI_IO_FIRST_NIC };
	if (offer->why[0])
		fall_back(route, route->method, offer->why);
	if (!(local->nics >> local->near_rail & offer->nics >> offer->near_rail & 1))
		fall_back(route, "other NICs",
			  "a GPU's nearest NIC was down when its engine started");
	if ((local->narrow || offer->narrow) && !local->gpu && !offer->gpu &&
	    !route->engine->tuning.nics && local->nics & (local->nics - 1))
		fall_back(
			route, "one NIC",
			"this much host memory would fill the other NICs' page tables; if it has huge pages, set MORI_IO_NUM_NICS_PER_TRANSFER");
}

static void choose_tcp(struct mori_io_route *route)
{
	const struct mori_io_offer *offer = &route->offer;

	route->backend = MORI_IO_TCP;
	route->method = "TCP";
	route->placement = (struct mori_io_placement){ TCP_BIT, TCP_BIT };
	if (offer->why[0])
		fall_back(route, "TCP", offer->why);
	if (offer->sharing && offer->gpu != (route->gpu != NULL))
		fall_back(route, "TCP",
			  "the local backend does not copy between host and GPU memory");
	if (route->engine->backends & MORI_IO_RDMA && route->local->nics)
		fall_back(route, "TCP",
			  "the peer has no active RDMA NIC, or its RDMA backend is off");
	if (offer->nics && !route->engine->backends_named)
		fall_back(route, "TCP",
			  "the peer has RDMA, but this engine has no active RDMA NIC");
}

static void choose_network(struct mori_io_route *route)
{
	unsigned int backends = route->engine->backends;

	if (route->offer.sharing)
		mori_io_send(route->engine, &route->peer->channel, MORI_IO_BY_WIRE, &route->serial,
			     1);
	if (backends & MORI_IO_RDMA && route->local->nics && route->offer.nics)
		choose_rdma(route);
	else if ((backends & MORI_IO_TCP || may_be_local(route)) && route->offer.rails & TCP_BIT)
		choose_tcp(route);
	else
		mori_io_route_kill(route, -EOPNOTSUPP,
				   "no backend of both engines fits this memory");
	if (!route->err)
		join_path_set(route, -EOPNOTSUPP, "the engines have no NICs on a common rail");
}

void mori_io_route_choose(struct mori_io_route *route)
{
	bool wanted = !route->err && route->state == MORI_IO_ROUTE_ASKING;

	route->remote_gpu = route->offer.gpu ? route->offer.device : -1;
	if (wanted && route->direct_method) {
		route->backend = MORI_IO_LOCAL;
		route->method = route->direct_method;
		if (route->offer.why[0])
			fall_back(route, route->method, route->offer.why);
	} else if (wanted) {
		choose_network(route);
	}
	if (!wanted || route->err) {
		route->state = MORI_IO_ROUTE_CLOSING;
		mori_io_peer_mark(route->peer);
		return;
	}
	route->state = MORI_IO_ROUTE_READY;
	mori_io_route_resume(route);
}

void mori_io_route_on_found(struct mori_io_route *route, struct mori_codec *in)
{
	const struct mori_io_offer *offer = &route->offer;
	char why[MORI_IO_TEXT_SIZE];
	int err = mori_io_get_error(in, why);

	route->offer = (struct mori_io_offer){ 0 };
	route->direct_method = NULL;
	route->fallback[0] = '\0';
	if (err)
		mori_io_route_kill(route, err, why);
	else
		get_offer(in, route);
	if (in->bad)
		return;
	if (!route->err && offer->sharing && may_be_local(route) &&
	    offer->gpu == (route->gpu != NULL))
		mori_io_route_map(route);
	else
		mori_io_route_choose(route);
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
