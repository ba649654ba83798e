/* Opening and closing a proxy. Every step that can fail ends where all ranks learn of it. */
#include <stdlib.h>
#include <sys/mman.h>

#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/numa.h"
#include "runtime/proxy/state.h"

/* Soft-RoCE drops what its socket cannot hold, and takes a quarter of a second to notice. */
#define SOFTWARE_RDMA_WINDOW (1 << 20)

struct card {
	uint64_t heap, mr_size, mrs;
	uint64_t mailboxes, mail_key;
};

static int register_memory(struct mori_proxy *proxy)
{
	const struct mori_proxy_config *config = &proxy->config;
	bool on_host = mori_gpu_info(config->gpu)->kind == MORI_DEVICE_CPU;
	struct mori_net_mr_config heap = { config->heap, config->heap_bytes, .readable = true,
					   .strict_order = !config->flush,
					   .gpu = on_host ? NULL : config->gpu };
	struct mori_net_mr_config mail = { proxy->mailboxes, proxy->mailbox_bytes,
					   .strict_order = true };
	size_t most = 0;
	int err = mori_env_size("MORI_IO_MAX_REGION_BYTES", &most);

	/* No word may lie in two parts. */
	most = MIN(most ? most : UINT64_MAX, config->device->limits.max_mr_size);
	if (!err)
		err = mori_net_mr_set_register(config->device, &heap,
					       MAX(most - most % MORI_NET_PAGE, MORI_NET_PAGE),
					       &proxy->span);
	if (err)
		return err;
	err = mori_net_mr_try(config->device, &mail, &proxy->mail_mr);
	return err ? mori_log_errno(err, "%s: register the proxy's %zu bytes", config->device->name,
				    mail.size)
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
	proxy->mailbox_bytes = config->ranks * sizeof(*proxy->mailboxes);
	proxy->mailboxes = mori_numa_alloc(proxy->mailbox_bytes, config->device->numa);
	return proxy->mailboxes ? register_memory(proxy) : -ENOMEM;
}

/* The control QP takes urgent messages, and the acks of both classes. */
static int receives_of(const struct mori_proxy *proxy, int lane)
{
	return MORI_PROXY_MESSAGES * (lane < proxy->config.lanes ? 1 : 1 + MORI_CLASSES);
}

static int qps_per_peer(const struct mori_proxy *proxy)
{
	return proxy->config.lanes + 1;
}

static int create_lanes(struct mori_proxy *proxy, struct mori_net_address *addresses)
{
	const struct mori_proxy_config *config = &proxy->config;
	const struct mori_net_limits *limits = &config->device->limits;
	int peers = __builtin_popcountll(config->peers), qps = qps_per_peer(proxy);
	int receives =
		peers * (config->lanes * receives_of(proxy, 0) + receives_of(proxy, config->lanes));
	int depth = MIN(MIN(MORI_PROXY_DEPTH, limits->max_qp_wr),
			MAX((limits->max_cqe - receives) / (peers * qps), 1));
	int err = mori_net_cq_create(config->device, peers * qps * depth + receives, &proxy->cq);

	if (err)
		return err;
	proxy->most_unsignalled = depth / 4;
	if (proxy->tasks && !config->device->rdma)
		proxy->cq->stage = mori_task_queue_stage(proxy->tasks);
	mori_each_bit(rank, config->peers) {
		struct mori_proxy_peer *peer = &proxy->peers[rank];

		*peer = (struct mori_proxy_peer){ .rank = rank,
						  .mailbox = &proxy->mailboxes[rank],
						  .lanes = calloc(qps, sizeof(*peer->lanes)),
						  .reply_cell = -1 };
		if (!peer->lanes)
			return mori_log_errno(ENOMEM, "rank %d: make a proxy", config->rank);
		for (int i = 0; i < qps; i++) {
			struct mori_net_qp_config queue = { depth, .reads = true,
							    .receives = receives_of(proxy, i) };

			err = mori_net_qp_create_with(proxy->cq, &queue, &peer->lanes[i].queue);
			if (!err)
				err = mori_proxy_post_receives(peer, i, queue.receives);
			if (err)
				return err;
			peer->lanes[i].room = depth;
			addresses[rank * qps + i] = peer->lanes[i].queue->address;
		}
	}
	return 0;
}

/* Adds what to try, if the peer is on another rail. */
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

/* A rank's entry is its keys, and then the addresses of its queues to each rank. */
static int meet_peer(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
		     const struct card *card, const char *entry, size_t key_bytes)
{
	const struct mori_proxy_config *config = &proxy->config;
	const struct mori_net_address *addresses = (const void *)(entry + key_bytes);
	char text[400];
	int err = 0;

	if (!card->mr_size || card->mrs != howmany(config->heap_bytes, card->mr_size))
		return mori_log_error(EPROTO, "rank %d's regions do not cover its heap",
				      peer->rank);
	peer->keys = malloc(key_bytes);
	if (!peer->keys)
		return mori_log_errno(ENOMEM, "rank %d: make a proxy", config->rank);
	memcpy(peer->keys, entry, key_bytes);
	peer->heap = card->heap;
	peer->mr_size = card->mr_size;
	peer->mailbox_address = card->mailboxes + config->rank * sizeof(struct mori_mailbox);
	peer->mailbox_key = card->mail_key;
	for (int i = 0; i < qps_per_peer(proxy) && !err; i++)
		err = mori_net_qp_connect(peer->lanes[i].queue,
					  &addresses[config->rank * qps_per_peer(proxy) + i]);
	if (!err)
		return 0;
	snprintf(text, sizeof(text), "rank %d on %s: %.300s", peer->rank, config->hosts[peer->rank],
		 mori_last_error());
	return unreachable(proxy, err, text);
}

static int connect_lanes(struct mori_proxy *proxy, const struct card *cards)
{
	const struct mori_proxy_config *config = &proxy->config;
	size_t key_bytes = sizeof(uint64_t), size;
	char *entries;
	int err;

	for (int rank = 0; rank < config->ranks; rank++)
		key_bytes =
			MAX(key_bytes, MIN(cards[rank].mrs, MORI_NET_MAX_MRS) * sizeof(uint64_t));
	size = key_bytes + sizeof(struct mori_net_address) * config->ranks * qps_per_peer(proxy);
	entries = calloc(1 + config->ranks, size);
	err = entries ? create_lanes(proxy, (struct mori_net_address *)(entries + key_bytes))
		      : mori_log_errno(ENOMEM, "rank %d: make a proxy", config->rank);
	for (size_t i = 0; entries && i < proxy->span.count; i++)
		((uint64_t *)entries)[i] = proxy->span.mrs[i]->rkey;
	err = mori_bootstrap_gather(config->bootstrap, "create the queues", err, entries, size,
				    entries ? entries + size : NULL);
	if (!err && entries) {
		mori_each_bit(rank, config->peers) {
			if (!err)
				err = meet_peer(proxy, &proxy->peers[rank], &cards[rank],
						entries + (1 + rank) * size, key_bytes);
		}
		err = mori_bootstrap_gather(config->bootstrap, "connect the queues", err, NULL, 0,
					    NULL);
	}
	free(entries);
	return err;
}

/* A message on every lane, so that a path that drops packets is named now, and not by a hang. */
static int greet(struct mori_proxy *proxy)
{
	/* The thread gives up on a silent peer before this. */
	int64_t deadline = mori_deadline_in(2 * proxy->config.timeout + 1);
	int err;

	mori_each_bit(rank, proxy->config.peers) {
		proxy->peers[rank].used_lanes = (1u << proxy->config.lanes) - 1;
		proxy->ring->commands[proxy->first_ticket].tag =
			(proxy->first_ticket + 1) << 32 | rank << 8 | MORI_RING_FLUSH;
		proxy->first_ticket++;
	}
	proxy->alive = proxy->config.peers;
	err = mori_proxy_start(proxy);
	while (!err &&
	       __atomic_load_n(&proxy->ring->done, __ATOMIC_ACQUIRE) < proxy->first_ticket) {
		if (mori_deadline_passed(deadline))
			return mori_log_error(ETIMEDOUT, "rank %d: its proxy is stuck",
					      proxy->config.rank);
		nanosleep(&(struct timespec){ .tv_nsec = MORI_MILLISECOND }, NULL);
	}
	if (!err && __atomic_load_n(&proxy->ring->lost, __ATOMIC_ACQUIRE))
		return unreachable(proxy, EHOSTUNREACH, proxy->first_loss);
	return err;
}

static int prepare(struct mori_proxy *proxy, const struct mori_proxy_config *config,
		   struct card *card)
{
	const struct mori_net_device *device = config->device;
	int err;

	proxy->config = *config;
	proxy->window_bytes = device->software && device->rdma
				      ? MIN(device->limits.window_bytes, SOFTWARE_RDMA_WINDOW)
				      : device->limits.window_bytes;
	err = allocate(proxy);
	if (!err)
		err = mori_own_heap_open(proxy);
	if (!err)
		*card = (struct card){ (uintptr_t)config->heap, proxy->span.mr_size,
				       proxy->span.count, (uintptr_t)proxy->mailboxes,
				       proxy->mail_mr->rkey };
	return err;
}

int mori_proxy_open(const struct mori_proxy_config *config, struct mori_proxy **out)
{
	struct mori_proxy *proxy = calloc(1, sizeof(*proxy));
	struct card mine = { 0 }, cards[MORI_MAX_RANKS];
	int err = proxy ? prepare(proxy, config, &mine)
			: mori_log_errno(ENOMEM, "rank %d: make a proxy", config->rank);

	err = mori_bootstrap_gather(config->bootstrap, "register the heap", err, &mine,
				    sizeof(mine), cards);
	if (!err && proxy)
		err = connect_lanes(proxy, cards);
	if (!err && proxy)
		err = mori_bootstrap_gather(config->bootstrap, "try the network", greet(proxy),
					    NULL, 0, NULL);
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
	for (struct mori_proxy_peer *peer = proxy->peers; peer < proxy->peers + MORI_MAX_RANKS;
	     peer++) {
		for (int i = 0; peer->lanes && i < qps_per_peer(proxy); i++)
			mori_net_qp_destroy(peer->lanes[i].queue);
		for (int i = 0; i < MORI_CLASSES; i++)
			free(peer->flows[i].commands);
		free(peer->lanes);
		free(peer->keys);
	}
	mori_net_cq_destroy(proxy->cq);
	mori_own_heap_close(proxy);
	mori_net_mr_deregister(proxy->mail_mr);
	mori_net_mr_set_deregister(&proxy->span);
	if (proxy->mailboxes)
		munmap(proxy->mailboxes, proxy->mailbox_bytes);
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
