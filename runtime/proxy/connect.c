/* Opening and closing a proxy. Each step ends in a gather, so all ranks fail alike. */
#include <stdlib.h>
#include <sys/mman.h>

#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/numa.h"
#include "runtime/proxy/state.h"

/* Soft-RoCE drops what its socket cannot hold, and takes a quarter of a second to notice. */
#define SOFTWARE_RDMA_WINDOW (1 << 20)

struct heap_info {
	uint64_t heap, mr_size, mrs;
	uint64_t msg_buffers, msg_rkey;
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
	proxy->msg_buffer_bytes = config->ranks * sizeof(*proxy->msg_buffers);
	proxy->msg_buffers = mori_numa_alloc(proxy->msg_buffer_bytes, config->device->numa);
	return proxy->msg_buffers ? register_memory(proxy) : -ENOMEM;
}

/* The control QP takes urgent messages, and the acks of both flows. */
static int receives_of(const struct mori_proxy *proxy, int qp)
{
	return MORI_PROXY_MESSAGES * (qp < proxy->config.data_qps ? 1 : 1 + MORI_FLOWS);
}

static int qps_per_peer(const struct mori_proxy *proxy)
{
	return proxy->config.data_qps + 1;
}

static int create_qps(struct mori_proxy *proxy, struct mori_net_address *addresses)
{
	const struct mori_proxy_config *config = &proxy->config;
	const struct mori_net_limits *limits = &config->device->limits;
	int peers = __builtin_popcountll(config->peers.words[0]), qps = qps_per_peer(proxy);
	int receives = peers * (config->data_qps * receives_of(proxy, 0) +
				receives_of(proxy, config->data_qps));
	int depth = MIN(MIN(MORI_PROXY_DEPTH, limits->max_qp_wr),
			MAX((limits->max_cqe - receives) / (peers * qps), 1));
	int err = mori_net_cq_create(config->device, peers * qps * depth + receives, &proxy->cq);

	if (err)
		return err;
	proxy->max_unsignaled = depth / 4;
	if (proxy->tasks && !config->device->rdma)
		proxy->cq->stage = mori_task_queue_stage(proxy->tasks);
	mori_each_bit(rank, config->peers.words[0]) {
		struct mori_proxy_peer *peer = &proxy->peers[rank];

		*peer = (struct mori_proxy_peer){ .rank = rank,
						  .msg_buffer = &proxy->msg_buffers[rank],
						  .qps = calloc(qps, sizeof(*peer->qps)),
						  .reply_cell = -1 };
		if (!peer->qps)
			return mori_log_errno(ENOMEM, "rank %d: allocate the proxy", config->rank);
		for (int i = 0; i < qps; i++) {
			struct mori_net_qp_config qp_config = { depth, .reads = true,
								.receives = receives_of(proxy, i) };

			err = mori_net_qp_create_with(proxy->cq, &qp_config, &peer->qps[i].net_qp);
			if (!err)
				err = mori_proxy_post_recv(peer, i, qp_config.receives);
			if (err)
				return err;
			peer->qps[i].room = depth;
			addresses[rank * qps + i] = peer->qps[i].net_qp->address;
		}
	}
	return 0;
}

/* Logs an unreachable peer, with advice. */
static int unreachable(const struct mori_proxy *proxy, int err, const char *what)
{
	char text[512];

	MORI_COPY_TEXT(text, what);
	return mori_log_error(
		err, "rank %d on %s cannot reach %s%s", proxy->config.rank,
		proxy->config.hosts[proxy->config.rank], text,
		proxy->config.rail_only
			? "; run mori check"
			: "; if only NICs of the same rail are linked, set MORI_ENABLE_RAIL_ONLY=1");
}

/* A rank's entry holds its rkeys, and then the addresses of its QPs to each rank. */
static int connect_peer(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			const struct heap_info *heap_info, const char *entry, size_t key_bytes)
{
	const struct mori_proxy_config *config = &proxy->config;
	const struct mori_net_address *addresses = (const void *)(entry + key_bytes);
	char text[400];
	int err = 0;

	if (!heap_info->mr_size ||
	    heap_info->mrs != howmany(config->heap_bytes, heap_info->mr_size))
		return mori_log_error(EPROTO, "rank %d's MRs do not cover its heap", peer->rank);
	peer->rkeys = malloc(key_bytes);
	if (!peer->rkeys)
		return mori_log_errno(ENOMEM, "rank %d: allocate the proxy", config->rank);
	memcpy(peer->rkeys, entry, key_bytes);
	peer->heap = heap_info->heap;
	peer->mr_size = heap_info->mr_size;
	peer->msg_buffer_address =
		heap_info->msg_buffers + config->rank * sizeof(struct mori_message_buffer);
	peer->msg_buffer_rkey = heap_info->msg_rkey;
	for (int i = 0; i < qps_per_peer(proxy) && !err; i++)
		err = mori_net_qp_connect(peer->qps[i].net_qp,
					  &addresses[config->rank * qps_per_peer(proxy) + i]);
	if (!err)
		return 0;
	snprintf(text, sizeof(text), "rank %d on %s: %.300s", peer->rank, config->hosts[peer->rank],
		 mori_last_error());
	return unreachable(proxy, err, text);
}

static int connect_qps(struct mori_proxy *proxy, const struct heap_info *infos)
{
	const struct mori_proxy_config *config = &proxy->config;
	size_t key_bytes = sizeof(uint64_t), size;
	char *entries;
	int err;

	for (int rank = 0; rank < config->ranks; rank++)
		key_bytes =
			MAX(key_bytes, MIN(infos[rank].mrs, MORI_NET_MAX_MRS) * sizeof(uint64_t));
	size = key_bytes + sizeof(struct mori_net_address) * config->ranks * qps_per_peer(proxy);
	entries = calloc(1 + config->ranks, size);
	err = entries ? create_qps(proxy, (struct mori_net_address *)(entries + key_bytes))
		      : mori_log_errno(ENOMEM, "rank %d: allocate the proxy", config->rank);
	for (size_t i = 0; entries && i < proxy->heap_mrs.count; i++)
		((uint64_t *)entries)[i] = proxy->heap_mrs.mrs[i]->rkey;
	err = mori_bootstrap_gather(config->bootstrap, "create the QPs", err, entries, size,
				    entries ? entries + size : NULL);
	if (!err && entries) {
		mori_each_bit(rank, config->peers.words[0]) {
			if (!err)
				err = connect_peer(proxy, &proxy->peers[rank], &infos[rank],
						   entries + (1 + rank) * size, key_bytes);
		}
		err = mori_bootstrap_gather(config->bootstrap, "connect the QPs", err, NULL, 0,
					    NULL);
	}
	free(entries);
	return err;
}

/* Sends a message on every QP, so that a path that drops packets fails now and not as a hang. */
static int test_connections(struct mori_proxy *proxy)
{
	/* The proxy thread times a silent peer out before this. */
	int64_t deadline = mori_deadline_in(2 * proxy->config.timeout + 1);
	int err;

	mori_each_bit(rank, proxy->config.peers.words[0]) {
		proxy->peers[rank].used_qps = (1u << proxy->config.data_qps) - 1;
		proxy->ring->commands[proxy->first_ticket].tag =
			mori_ring_tag(proxy->first_ticket, MORI_RING_FLUSH, rank, 0);
		proxy->first_ticket++;
	}
	proxy->alive = proxy->config.peers.words[0];
	err = mori_proxy_start(proxy);
	while (!err &&
	       __atomic_load_n(&proxy->ring->done, __ATOMIC_ACQUIRE) < proxy->first_ticket) {
		if (mori_deadline_passed(deadline))
			return mori_log_error(ETIMEDOUT, "rank %d: its proxy is stuck",
					      proxy->config.rank);
		nanosleep(&(struct timespec){ .tv_nsec = MORI_MILLISECOND }, NULL);
	}
	if (!err && __atomic_load_n(&proxy->ring->lost.words[0], __ATOMIC_ACQUIRE))
		return unreachable(proxy, EHOSTUNREACH, proxy->first_loss);
	return err;
}

static int prepare(struct mori_proxy *proxy, const struct mori_proxy_config *config,
		   struct heap_info *heap_info)
{
	const struct mori_net_device *device = config->device;
	int err;

	proxy->config = *config;
	if (mori_check_range("ranks across nodes", config->ranks, 2, 64))
		return -EINVAL;
	proxy->window_bytes = device->software && device->rdma
				      ? MIN(device->limits.window_bytes, SOFTWARE_RDMA_WINDOW)
				      : device->limits.window_bytes;
	err = allocate(proxy);
	if (!err)
		err = mori_own_heap_open(proxy);
	if (!err)
		*heap_info =
			(struct heap_info){ (uintptr_t)config->heap, proxy->heap_mrs.mr_size,
					    proxy->heap_mrs.count, (uintptr_t)proxy->msg_buffers,
					    proxy->msg_mr->rkey };
	return err;
}

int mori_proxy_open(const struct mori_proxy_config *config, struct mori_proxy **out)
{
	struct mori_proxy *proxy = calloc(1, sizeof(*proxy));
	struct heap_info mine = { 0 }, infos[MORI_MAX_RANKS];
	int err = proxy ? prepare(proxy, config, &mine)
			: mori_log_errno(ENOMEM, "rank %d: allocate the proxy", config->rank);

	err = mori_bootstrap_gather(config->bootstrap, "register the heap", err, &mine,
				    sizeof(mine), infos);
	if (!err && proxy)
		err = connect_qps(proxy, infos);
	if (!err && proxy)
		err = mori_bootstrap_gather(config->bootstrap, "try the network",
					    test_connections(proxy), NULL, 0, NULL);
	if (err)
		mori_proxy_close(proxy);
	else
		*out = proxy;
	return err;
}

void mori_proxy_close(struct mori_proxy *proxy)
{
	if (!proxy)
		return;
	mori_proxy_stop(proxy);
	for (struct mori_proxy_peer *peer = proxy->peers; peer < proxy->peers + 64; peer++) {
		for (int i = 0; peer->qps && i < qps_per_peer(proxy); i++)
			mori_net_qp_destroy(peer->qps[i].net_qp);
		for (int i = 0; i < MORI_FLOWS; i++)
			free(peer->flows[i].commands);
		free(peer->qps);
		free(peer->rkeys);
	}
	mori_net_cq_destroy(proxy->cq);
	mori_own_heap_close(proxy);
	mori_net_mr_deregister(proxy->msg_mr);
	mori_net_mr_set_deregister(&proxy->heap_mrs);
	if (proxy->msg_buffers)
		munmap(proxy->msg_buffers, proxy->msg_buffer_bytes);
	mori_gpu_free(proxy->config.gpu, MORI_GPU_MEMORY_HOST, proxy->ring);
	free(proxy);
}

struct mori_ring_port mori_proxy_port(const struct mori_proxy *proxy)
{
	return (struct mori_ring_port){ .ring = proxy->ring,
					.tasks = proxy->tasks ? mori_task_queue_shared(proxy->tasks)
							      : NULL,
					.connected = proxy->config.peers,
					.tickets = proxy->first_ticket };
}
