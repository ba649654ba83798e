/* Opening a proxy, and replacing its peers. Each step is collective, so all ranks fail alike. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/numa.h"
#include "runtime/proxy/state.h"

/* Soft-RoCE drops what its socket cannot hold, and takes a quarter of a second to notice. */
#define SOFTWARE_RDMA_WINDOW (1 << 20)

/* What a rank tells one peer. Its QPs' addresses follow, and then its heap's rkeys. */
struct peer_info {
	uint64_t heap, mr_size, mrs;
	uint64_t msg_buffer, msg_rkey, message_window;
	struct mori_net_address addresses[];
};

/* One run of the collective steps, which connects this rank to @count peers. */
struct handshake {
	struct mori_proxy *proxy;
	struct mori_bootstrap *bootstrap;
	int count, ranks[MORI_MAX_RANKS];
	size_t max_mrs, info_bytes;
};

static int register_memory(struct mori_proxy *proxy)
{
	const struct mori_proxy_config *config = &proxy->config;
	bool on_host = mori_gpu_info(config->gpu)->kind == MORI_DEVICE_CPU;
	struct mori_net_mr_config heap = { config->heap, config->heap_bytes, .readable = true,
					   .strict_order = !config->flush,
					   .gpu = on_host ? NULL : config->gpu };
	struct mori_net_mr_config messages = { proxy->msg_buffers, proxy->msg_buffer_bytes,
					       .strict_order = true };
	size_t max_bytes = 0;
	int err = mori_env_size("MORI_IO_MAX_REGION_BYTES", &max_bytes);

	/* No word may cross two MRs. */
	max_bytes = MIN(max_bytes ? max_bytes : UINT64_MAX, config->device->limits.max_mr_size);
	if (!err)
		err = mori_net_mr_set_register(
			config->device, &heap,
			MAX(max_bytes - max_bytes % MORI_NET_PAGE, MORI_NET_PAGE),
			&proxy->heap_mrs);
	if (err)
		return err;
	err = mori_net_mr_try(config->device, &messages, &proxy->msg_mr);
	return err ? mori_log_errno(err, "%s: cannot register %zu bytes of control messages",
				    config->device->name, messages.size)
		   : 0;
}

static int allocate(struct mori_proxy *proxy)
{
	const struct mori_proxy_config *config = &proxy->config;
	int err = mori_gpu_alloc(config->gpu, MORI_GPU_MEMORY_HOST, sizeof(*proxy->ring),
				 (void **)&proxy->ring);

	if (err)
		return err;
	memset(proxy->ring, 0, sizeof(*proxy->ring));
	proxy->msg_buffer_bytes = mori_rank_set_count(&config->peers) * sizeof(*proxy->msg_buffers);
	proxy->msg_buffers = mori_numa_alloc(proxy->msg_buffer_bytes, config->device->numa);
	return proxy->msg_buffers ? register_memory(proxy) : -ENOMEM;
}

static int create_cq(struct mori_proxy *proxy)
{
	const struct mori_proxy_config *config = &proxy->config;
	int err = mori_net_cq_create(config->device, proxy->sizes.cq_depth, &proxy->cq);

	if (err)
		return err;
	if (proxy->tasks && !config->device->rdma)
		proxy->cq->stage = mori_task_queue_stage(proxy->tasks);
	if (proxy->tasks || proxy->cq->progress_fd < 0)
		return 0;
	proxy->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	return proxy->doorbell < 0 ? mori_log_errno(errno, "rank %d: eventfd", config->rank) : 0;
}

static int prepare(struct mori_proxy *proxy)
{
	const struct mori_net_device *device = proxy->config.device;
	int err = allocate(proxy);

	proxy->window_bytes = device->software && device->rdma
				      ? MIN(device->limits.window_bytes, SOFTWARE_RDMA_WINDOW)
				      : device->limits.window_bytes;
	proxy->max_unsignaled = proxy->sizes.qp_depth / 4;
	mori_proxy_allow_stall(proxy, proxy->config.timeout);
	if (!err)
		err = mori_own_heap_open(proxy);
	return err ? err : create_cq(proxy);
}

/* Logs an unreachable peer, with advice. */
static int unreachable(const struct mori_proxy *proxy, int err, const char *what)
{
	char text[512];

	MORI_COPY_TEXT(text, what);
	return mori_log_error(err, "rank %d on %s cannot reach %s; %s", proxy->config.rank,
			      proxy->config.hosts[proxy->config.rank], text,
			      mori_advice_on_reach(proxy->config.rail_only));
}

static struct peer_info *info_at(const struct handshake *handshake, char *infos, int index)
{
	return (struct peer_info *)(infos + index * handshake->info_bytes);
}

static uint64_t *rkeys_of(const struct mori_proxy *proxy, struct peer_info *info)
{
	return (uint64_t *)&info->addresses[mori_proxy_qps(&proxy->config)];
}

static void describe(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer,
		     struct peer_info *info)
{
	*info = (struct peer_info){ (uintptr_t)proxy->config.heap, proxy->heap_mrs.mr_size,
				    proxy->heap_mrs.count,	   (uintptr_t)peer->msg_buffer,
				    proxy->msg_mr->rkey,	   proxy->sizes.message_window };
	for (int i = 0; i < mori_proxy_qps(&proxy->config); i++)
		info->addresses[i] = peer->qps[i].net_qp->address;
	for (size_t i = 0; i < proxy->heap_mrs.count; i++)
		rkeys_of(proxy, info)[i] = proxy->heap_mrs.mrs[i]->rkey;
}

static int create_qps(const struct handshake *handshake, char *infos)
{
	struct mori_proxy *proxy = handshake->proxy;
	struct mori_message_buffer *msg_buffer = proxy->msg_buffers;
	int created = 0;

	mori_each_rank(rank, &proxy->config.peers) {
		if (created < handshake->count && handshake->ranks[created] == (int)rank) {
			int err = mori_proxy_open_peer(proxy, rank, msg_buffer);

			if (err)
				return err;
			describe(proxy, proxy->peers[rank], info_at(handshake, infos, created++));
		}
		msg_buffer++;
	}
	return 0;
}

static int connect_peer(const struct handshake *handshake, struct mori_proxy_peer *peer,
			struct peer_info *info)
{
	const struct mori_proxy *proxy = handshake->proxy;
	const struct mori_proxy_config *config = &proxy->config;
	char text[400];
	int err = 0;

	if (!info->mr_size || !info->mrs || info->mrs > handshake->max_mrs ||
	    info->mrs != howmany(config->heap_bytes, info->mr_size))
		return mori_log_error(EPROTO, "rank %d's MRs do not cover its heap", peer->rank);
	if (!info->message_window)
		return mori_log_error(EPROTO, "rank %d takes no control messages", peer->rank);
	peer->rkeys = malloc(info->mrs * sizeof(*peer->rkeys));
	if (!peer->rkeys)
		return mori_log_errno(ENOMEM, "rank %d: allocate the proxy", config->rank);
	memcpy(peer->rkeys, rkeys_of(proxy, info), info->mrs * sizeof(*peer->rkeys));
	peer->heap = info->heap;
	peer->mr_size = info->mr_size;
	peer->msg_buffer_address = info->msg_buffer;
	peer->msg_buffer_rkey = info->msg_rkey;
	peer->message_window = MIN(info->message_window, (uint64_t)proxy->sizes.message_window);
	for (int i = 0; i < mori_proxy_qps(config) && !err; i++)
		err = mori_net_qp_connect(peer->qps[i].net_qp, &info->addresses[i]);
	if (!err)
		return 0;
	snprintf(text, sizeof(text), "rank %d on %s: %.300s", peer->rank, config->hosts[peer->rank],
		 mori_last_error());
	return unreachable(proxy, err, text);
}

static int connect_qps(const struct handshake *handshake, int failure)
{
	struct mori_proxy *proxy = handshake->proxy;
	char *mine = calloc(2 * handshake->count + 1, handshake->info_bytes);
	char *theirs = mine ? mine + handshake->count * handshake->info_bytes : NULL;
	int err = failure;

	if (!err)
		err = mine ? create_qps(handshake, mine)
			   : mori_log_errno(ENOMEM, "rank %d: allocate the proxy",
					    proxy->config.rank);
	err = mori_bootstrap_exchange(handshake->bootstrap, "create the QPs", err, handshake->ranks,
				      handshake->count, mine, handshake->info_bytes, theirs);
	if (!err && mine) {
		for (int i = 0; i < handshake->count && !err; i++)
			err = connect_peer(handshake, proxy->peers[handshake->ranks[i]],
					   info_at(handshake, theirs, i));
		err = mori_bootstrap_gather(handshake->bootstrap, "connect the QPs", err, NULL, 0,
					    NULL);
	}
	free(mine);
	return err;
}

/*
 * Sends a message on every QP, so that a path that drops packets fails now and not as a hang. The
 * loop loses a silent peer at its timeout, which ends the wait. A newcomer's message also makes
 * this rank flush the last writes that the NIC had accepted from its predecessor.
 */
static int test_connections(const struct handshake *handshake)
{
	struct mori_proxy *proxy = handshake->proxy;
	struct mori_proxy_command flush = { .ticket = proxy->taken, .op = MORI_RING_FLUSH };

	for (int i = 0; i < handshake->count; i++) {
		struct mori_proxy_peer *peer = proxy->peers[handshake->ranks[i]];

		peer->used_qps = (1u << proxy->config.data_qps) - 1;
		mori_proxy_queue(proxy, peer, MORI_ORDERED, &flush);
	}
	for (int i = 0; i < handshake->count; i++) {
		const struct mori_proxy_peer *peer = proxy->peers[handshake->ranks[i]];

		while (mori_rank_set_has(&proxy->busy, peer->rank))
			mori_proxy_turn(proxy);
		if (!peer->alive)
			return unreachable(proxy, EHOSTUNREACH, peer->loss);
	}
	return 0;
}

/* Every rank's item in the exchange must have the same size. */
static int agree_on_info_bytes(struct handshake *handshake, int failure)
{
	const struct mori_proxy *proxy = handshake->proxy;
	uint32_t mrs = proxy->heap_mrs.count, all[MORI_MAX_RANKS];
	int err = mori_bootstrap_gather(handshake->bootstrap, "register the heap", failure, &mrs,
					sizeof(mrs), all);

	for (int rank = 0; rank < proxy->config.ranks && !err; rank++)
		handshake->max_mrs = MAX(handshake->max_mrs, MIN(all[rank], MORI_NET_MAX_MRS));
	handshake->info_bytes = sizeof(struct peer_info) +
				mori_proxy_qps(&proxy->config) * sizeof(struct mori_net_address) +
				handshake->max_mrs * sizeof(uint64_t);
	return err;
}

/* With the thread stopped. It runs afterwards, unless the QPs could not be connected. */
static int connect_and_start(const struct handshake *handshake, int failure)
{
	struct mori_proxy *proxy = handshake->proxy;
	int err = connect_qps(handshake, failure), start_err;

	if (err)
		return err;
	err = test_connections(handshake);
	/* Also after an error, or the peers' tests would time out and name this rank. */
	start_err = mori_proxy_start(proxy);
	return mori_bootstrap_gather(handshake->bootstrap, "try the network", err ? err : start_err,
				     NULL, 0, NULL);
}

static void choose_peers(struct handshake *handshake, const struct mori_rank_set *ranks)
{
	mori_each_rank(rank, ranks)
		if (mori_rank_set_has(&handshake->proxy->config.peers, rank))
			handshake->ranks[handshake->count++] = rank;
}

/* A step of its own, since the checks count what is free before any rank has allocated. */
static int agree_on_plans(struct mori_bootstrap *bootstrap, int failure)
{
	return mori_bootstrap_gather(bootstrap, "plan the connections", failure, NULL, 0, NULL);
}

int mori_proxy_open(const struct mori_proxy_config *config, struct mori_bootstrap *bootstrap,
		    struct mori_proxy **out)
{
	struct mori_proxy *proxy = calloc(1, sizeof(*proxy));
	struct handshake handshake = { proxy, bootstrap };
	int err;

	if (!proxy)
		return agree_on_plans(
			bootstrap,
			mori_log_errno(ENOMEM, "rank %d: allocate the proxy", config->rank));
	proxy->config = *config;
	proxy->doorbell = -1;
	choose_peers(&handshake, &config->peers);
	err = agree_on_plans(bootstrap, mori_proxy_plan(config, &proxy->sizes));
	if (!err)
		err = agree_on_info_bytes(&handshake, prepare(proxy));
	if (!err)
		err = connect_and_start(&handshake, 0);
	if (err)
		mori_proxy_close(proxy);
	else
		*out = proxy;
	return err;
}

static void lose_peers(const struct handshake *handshake, const char *why)
{
	for (int i = 0; i < handshake->count; i++)
		mori_proxy_lose(handshake->proxy, handshake->proxy->peers[handshake->ranks[i]],
				why);
}

/* Commands that are still in the ring were meant for the old processes too. */
static int drop_peers(const struct handshake *handshake)
{
	struct mori_proxy *proxy = handshake->proxy;
	int64_t deadline = mori_deadline_in(proxy->config.timeout);
	uint64_t taken;

	/* Its commands are dropped on purpose, which is no error. */
	for (int i = 0; i < handshake->count; i++)
		mori_rank_set_remove(&proxy->ordered, handshake->ranks[i]);
	lose_peers(handshake, "it is being replaced");
	while (!mori_proxy_ring_is_empty(proxy, &taken)) {
		if (mori_deadline_passed(deadline))
			return mori_log_error(EBUSY,
					      "rank %d: its proxy's ring is not empty after %g s",
					      proxy->config.rank, proxy->config.timeout);
		mori_proxy_turn(proxy);
	}
	/* The time without a thread counts against no peer. */
	mori_each_rank(rank, &proxy->busy)
		proxy->peers[rank]->progressed = true;
	return 0;
}

int mori_proxy_replace(struct mori_proxy *proxy, struct mori_bootstrap *bootstrap,
		       const struct mori_rank_set *ranks)
{
	struct handshake handshake = { proxy, bootstrap };
	int err = agree_on_plans(bootstrap, 0);

	choose_peers(&handshake, ranks);
	if (!err)
		err = agree_on_info_bytes(&handshake, 0);
	if (err)
		return err;
	mori_proxy_stop(proxy);
	err = connect_and_start(&handshake, drop_peers(&handshake));
	if (err) {
		mori_proxy_stop(proxy);
		lose_peers(&handshake, "its replacement has failed");
		mori_proxy_start(proxy);
	}
	return err;
}

void mori_proxy_close(struct mori_proxy *proxy)
{
	if (!proxy)
		return;
	mori_proxy_stop(proxy);
	mori_each_rank(rank, &proxy->config.peers)
		mori_proxy_free_peer(proxy, rank);
	mori_net_cq_destroy(proxy->cq);
	mori_fd_close(&proxy->doorbell);
	mori_own_heap_close(proxy);
	mori_net_mr_deregister(proxy->msg_mr);
	mori_net_mr_set_deregister(&proxy->heap_mrs);
	if (proxy->msg_buffers)
		munmap(proxy->msg_buffers, proxy->msg_buffer_bytes);
	mori_gpu_free(proxy->config.gpu, MORI_GPU_MEMORY_HOST, proxy->ring);
	free(proxy);
}

struct mori_port mori_proxy_port(const struct mori_proxy *proxy)
{
	return (struct mori_port){ .status = &proxy->ring->status,
				   .ring = proxy->ring,
				   .tasks = proxy->tasks ? mori_task_queue_shared(proxy->tasks)
							 : NULL,
				   .connected = proxy->config.peers };
}
