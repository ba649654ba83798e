/* Opening the connections, and replacing peers. Each step is collective, so all ranks fail alike.
 */
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/ibgda/state.h"

/* So that a batch of 4096 tokens never waits for room, unless that would take over 32 MiB. */
#define DEFAULT_DEPTH 4096
#define DEFAULT_REQUESTS (1 << 18)
/* For QPs that carry only signals or atomics, and the least default. */
#define SHALLOW_DEPTH 256
/* Above a low-latency batch, whose signal then waits for no other QP. */
#define DEFAULT_STRIPE_BYTES (2 << 20)
#define MAX_STRIPE_BYTES (1 << 30)

/* What a rank tells one peer. */
struct peer_info {
	uint64_t heap, rkey;
	struct mori_net_address addresses[MORI_IBGDA_QPS];
};

static int read_power_of_two(const char *variable, size_t min, size_t max, size_t *value)
{
	int err = mori_env_size(variable, value);

	if (!err && (*value < min || *value > max || *value & (*value - 1)))
		return mori_log_error(EINVAL, "%s is %zu; expected a power of two from %zu to %zu",
				      variable, *value, min, max);
	return err;
}

static int read_settings(struct mori_ibgda *ibgda)
{
	size_t data_qps =
		(size_t)mori_rank_set_count(&ibgda->config.peers) * ibgda->config.data_qps;
	size_t depth = DEFAULT_DEPTH, stripe = DEFAULT_STRIPE_BYTES;
	int err;

	while (depth > SHALLOW_DEPTH && depth * data_qps > DEFAULT_REQUESTS)
		depth /= 2;
	err = read_power_of_two("MORI_IBGDA_QUEUE_DEPTH", MORI_IBGDA_MIN_DEPTH,
				MORI_IBGDA_MAX_DEPTH, &depth);
	if (!err)
		err = read_power_of_two("MORI_IBGDA_STRIPE_BYTES", 1024, MAX_STRIPE_BYTES, &stripe);
	ibgda->depth = depth;
	ibgda->stripe_shift = err ? 0 : __builtin_ctzll(stripe);
	return err;
}

static int data_qps_of(const struct mori_ibgda *ibgda, int rank)
{
	return mori_rank_set_has(&ibgda->config.peers, rank) ? ibgda->config.data_qps : 1;
}

/* 0 if @rank has no such QP. */
static uint32_t depth_of(const struct mori_ibgda *ibgda, int rank, int index)
{
	bool is_remote = mori_rank_set_has(&ibgda->config.peers, rank);
	uint32_t shallow = MIN(ibgda->depth, SHALLOW_DEPTH);

	if (index == MORI_IBGDA_CONTROL_QP)
		return is_remote ? shallow : 0;
	if (index >= MORI_IBGDA_DATA_QP + data_qps_of(ibgda, rank))
		return 0;
	return is_remote ? ibgda->depth : shallow;
}

/* Before Linux 5.12, a fork() moves a process off private pages, and leaves the NIC on them. */
static enum mori_gpu_memory memory_of_queues(const struct mori_ibgda *ibgda)
{
	return mori_gpu_info(ibgda->config.gpu)->kind == MORI_DEVICE_CPU ? MORI_GPU_MEMORY_SHARED
									 : MORI_GPU_MEMORY_HOST;
}

static int allocate(struct mori_ibgda *ibgda)
{
	const struct mori_ibgda_config *config = &ibgda->config;
	size_t page = getpagesize(), head = roundup(sizeof(*ibgda->shared), page), bytes = head;
	char *at;
	int err;

	mori_each_rank(rank, &ibgda->all_peers) {
		struct mori_queue_memory *memory = &ibgda->connections[rank].memory;

		memory->size = page;
		for (int i = 0; i < MORI_IBGDA_QPS; i++)
			memory->size += mori_mlx5_queue_bytes(depth_of(ibgda, rank, i));
		bytes += memory->size;
	}
	err = mori_gpu_alloc(config->gpu, memory_of_queues(ibgda), bytes + page, &ibgda->pinned);
	if (err)
		return err;
	at = (char *)ibgda->pinned + -(uintptr_t)ibgda->pinned % page;
	ibgda->shared = memset(at, 0, head);
	at += head;
	mori_each_rank(rank, &ibgda->all_peers) {
		ibgda->connections[rank].memory.start = at;
		at += ibgda->connections[rank].memory.size;
	}
	return mori_gpu_alloc(config->gpu, MORI_GPU_MEMORY_SHARED,
			      config->ranks * sizeof(*ibgda->device_peers),
			      (void **)&ibgda->device_peers);
}

/* No flush stands between a row and its flag, so PCIe must keep their order. */
static int register_memory(struct mori_ibgda *ibgda)
{
	const struct mori_ibgda_config *config = &ibgda->config;
	bool on_host = mori_gpu_info(config->gpu)->kind == MORI_DEVICE_CPU;
	struct mori_net_mr_config heap = {
		config->heap,	 config->heap_bytes,   .readable = true,
		.atomics = true, .strict_order = true, .gpu = on_host ? NULL : config->gpu
	};
	struct mori_net_mr_config shared = { ibgda->shared, sizeof(*ibgda->shared),
					     .strict_order = true };
	int err = mori_net_mr_set_register(config->device, &heap, 0, &ibgda->heap_mrs);

	if (err)
		return err;
	if (ibgda->heap_mrs.count != 1)
		return mori_log_error(
			E2BIG,
			"%s: IBGDA needs the heap's %zu bytes in one MR, and it takes %zu at most",
			config->device->name, heap.size, (size_t)ibgda->heap_mrs.mr_size);
	err = mori_net_mr_try(config->device, &shared, &ibgda->shared_mr);
	return err ? mori_log_errno(err, "%s: ibv_reg_mr, %zu bytes of pinned memory",
				    config->device->name, shared.size)
		   : 0;
}

static int prepare(struct mori_ibgda *ibgda)
{
	int err = read_settings(ibgda);

	if (!err)
		err = mori_mlx5_open(&ibgda->mlx5, ibgda->config.device);
	if (!err)
		err = allocate(ibgda);
	if (!err)
		err = register_memory(ibgda);
	return err ? err : mori_ibgda_start_watching(ibgda);
}

static int explain_doorbell(const struct mori_ibgda *ibgda, int err)
{
	char cause[256];

	MORI_COPY_TEXT(cause, mori_last_error());
	return mori_log_error(
		err, "%s: IBGDA cannot map the NIC's doorbell page: %s; %s",
		ibgda->config.device->name, cause,
		mori_gpu_info(ibgda->config.gpu)->kind == MORI_DEVICE_HIP
			? "that needs AMD's amdgpu-dkms, not the kernel's own amdgpu"
			: "load nvidia with NVreg_RegistryDwords=\"PeerMappingOverride=1;\"");
}

/* Changes @doorbell to its address on the device. QPs share pages. */
static int map_doorbell(struct mori_ibgda *ibgda, uint64_t **doorbell)
{
	size_t offset = (uintptr_t)*doorbell % getpagesize();
	char *page = (char *)*doorbell - offset;

	for (int i = 0; i < MORI_IBGDA_DOORBELL_PAGES; i++) {
		char **on_host = &ibgda->doorbell_pages[i].on_host;
		char **on_device = &ibgda->doorbell_pages[i].on_device;

		if (!*on_host) {
			int err = mori_gpu_map_registers(ibgda->config.gpu, page, getpagesize(),
							 (void **)on_device);

			if (err)
				return explain_doorbell(ibgda, err);
			*on_host = page;
		}
		if (*on_host == page) {
			*doorbell = (uint64_t *)(*on_device + offset);
			return 0;
		}
	}
	return mori_log_error(ENOSPC,
			      "%s: its QPs have over %d doorbell pages; lower MLX5_TOTAL_UUARS",
			      ibgda->config.device->name, MORI_IBGDA_DOORBELL_PAGES);
}

static void destroy_qps(struct mori_ibgda_connection *connection)
{
	for (int i = 0; i < MORI_IBGDA_QPS; i++)
		mori_mlx5_qp_destroy(&connection->qps[i]);
}

/* Nothing of an earlier process lands afterwards. The peer stays lost until it is connected. */
static int create_qps(struct mori_ibgda *ibgda, int rank, struct peer_info *info)
{
	struct mori_ibgda_connection *connection = &ibgda->connections[rank];
	struct mori_queue_memory *memory = &connection->memory;
	int err = 0;

	pthread_mutex_lock(&ibgda->lock);
	destroy_qps(connection);
	memset(memory->start, 0, memory->size);
	memory->used = memory->records_used = 0;
	memset(connection->awaited_since, 0, sizeof(connection->awaited_since));
	*info = (struct peer_info){ (uintptr_t)ibgda->config.heap, ibgda->heap_mrs.mrs[0]->rkey };
	for (int i = 0; i < MORI_IBGDA_QPS && !err; i++) {
		if (!depth_of(ibgda, rank, i))
			continue;
		err = mori_mlx5_qp_create(&ibgda->mlx5, depth_of(ibgda, rank, i), memory,
					  &connection->qps[i]);
		if (!err)
			info->addresses[i] = connection->qps[i].net->address;
	}
	pthread_mutex_unlock(&ibgda->lock);
	return err;
}

/* Writes a peer's state for kernels, and keeps its counts of bytes. NULL: it is out of reach. */
static int tell_kernels(struct mori_ibgda *ibgda, int rank, const struct peer_info *info)
{
	struct mori_ibgda_peer old,
		peer = { .data_qps = data_qps_of(ibgda, rank), .has_failed = !info };
	int err = mori_gpu_copy(ibgda->config.gpu, &old, &ibgda->device_peers[rank], sizeof(old));

	if (err)
		return err;
	peer.bytes = peer.ordered_bytes = old.bytes;
	peer.got_bytes = old.got_bytes;
	peer.heap = info ? info->heap : 0;
	peer.rkey = info ? info->rkey : 0;
	for (int i = 0; i < MORI_IBGDA_QPS && !err; i++) {
		peer.qps[i] = (struct mori_ibgda_qp){
			.admitted = MORI_IBGDA_FIRST_TICKET,
			.posting = (uint64_t)MORI_IBGDA_FIRST_TICKET << 32,
			.completed = MORI_IBGDA_FIRST_TICKET,
		};
		if (info)
			peer.qps[i].queue = ibgda->connections[rank].qps[i].queue;
		if (peer.qps[i].queue.depth)
			err = map_doorbell(ibgda, &peer.qps[i].queue.doorbell);
	}
	return err ? err
		   : mori_gpu_copy(ibgda->config.gpu, &ibgda->device_peers[rank], &peer,
				   sizeof(peer));
}

int mori_ibgda_unreachable(const struct mori_ibgda *ibgda, int rank, const char *why)
{
	const struct mori_ibgda_config *config = &ibgda->config;
	char text[256];

	MORI_COPY_TEXT(text, why);
	return mori_log_error(EHOSTUNREACH,
			      "rank %d on %s cannot reach rank %d on %s with IBGDA: %s; %s",
			      config->rank, config->hosts[config->rank], rank, config->hosts[rank],
			      text, mori_advice_on_reach(config->rail_only));
}

static int connect_peer(struct mori_ibgda *ibgda, int rank, const struct peer_info *info)
{
	struct mori_peer_status *status = &ibgda->shared->status;
	struct mori_mlx5_qp *qps = ibgda->connections[rank].qps;
	int err = 0;

	for (int i = 0; i < MORI_IBGDA_QPS && !err; i++)
		if (qps[i].net)
			err = mori_net_qp_connect(qps[i].net, &info->addresses[i]);
	if (err)
		return mori_ibgda_unreachable(ibgda, rank, mori_last_error());
	err = tell_kernels(ibgda, rank, info);
	if (err)
		return err;
	pthread_mutex_lock(&ibgda->lock);
	status->abandoned[rank] = ibgda->shared->stalls[rank] = 0;
	mori_rank_set_remove_atomic(&status->late, rank);
	mori_rank_set_remove_atomic(&status->lost, rank);
	pthread_mutex_unlock(&ibgda->lock);
	return 0;
}

/* This rank's own QP is connected to itself, so it comes last and is left out of the exchange. */
static int list_peers(const struct mori_ibgda *ibgda, const struct mori_rank_set *set, int *ranks)
{
	int count = 0;

	mori_each_rank(rank, set)
		if (mori_rank_set_has(&ibgda->all_peers, rank) && (int)rank != ibgda->config.rank)
			ranks[count++] = rank;
	ranks[count] = ibgda->config.rank;
	return count;
}

static int connect_peers(struct mori_ibgda *ibgda, struct mori_bootstrap *bootstrap,
			 const struct mori_rank_set *set)
{
	int ranks[MORI_MAX_RANKS], others = list_peers(ibgda, set, ranks);
	int count = others + mori_rank_set_has(set, ibgda->config.rank);
	struct peer_info *infos = calloc(others + 1, sizeof(*infos));
	int err = infos ? 0 : mori_log_errno(ENOMEM, "rank %d: list its QPs", ibgda->config.rank);

	for (int i = 0; i < count && infos && !err; i++)
		err = create_qps(ibgda, ranks[i], &infos[i]);
	err = mori_bootstrap_exchange(bootstrap, "create the QPs", err, ranks, others, infos,
				      sizeof(*infos), infos);
	if (!err && infos) {
		for (int i = 0; i < count && !err; i++)
			err = connect_peer(ibgda, ranks[i], &infos[i]);
		err = mori_bootstrap_gather(bootstrap, "connect the QPs", err, NULL, 0, NULL);
	}
	free(infos);
	return err;
}

static int agree_to_connect(struct mori_bootstrap *bootstrap, int failure)
{
	return mori_bootstrap_gather(bootstrap, "set up IBGDA", failure, NULL, 0, NULL);
}

int mori_ibgda_open(const struct mori_ibgda_config *config, struct mori_bootstrap *bootstrap,
		    struct mori_ibgda **out)
{
	struct mori_ibgda *ibgda =
		calloc(1, sizeof(*ibgda) + config->ranks * sizeof(ibgda->connections[0]));
	int err;

	if (!ibgda)
		return agree_to_connect(
			bootstrap, mori_log_errno(ENOMEM, "rank %d: set up IBGDA", config->rank));
	ibgda->config = *config;
	ibgda->all_peers = config->peers;
	mori_each_rank(rank, &config->node_peers)
		mori_rank_set_add(&ibgda->all_peers, rank);
	pthread_mutex_init(&ibgda->lock, NULL);
	mori_condition_init(&ibgda->changed);
	err = agree_to_connect(bootstrap, prepare(ibgda));
	if (!err)
		err = connect_peers(ibgda, bootstrap, &ibgda->all_peers);
	if (err)
		mori_ibgda_close(ibgda);
	else
		*out = ibgda;
	return err;
}

static int drop_peers(struct mori_ibgda *ibgda, const struct mori_rank_set *set, const char *why)
{
	int ranks[MORI_MAX_RANKS], count = list_peers(ibgda, set, ranks), err = 0;

	for (int i = 0; i < count && !err; i++) {
		pthread_mutex_lock(&ibgda->lock);
		mori_ibgda_lose(ibgda, ranks[i], why);
		pthread_mutex_unlock(&ibgda->lock);
		err = tell_kernels(ibgda, ranks[i], NULL);
	}
	return err;
}

int mori_ibgda_replace(struct mori_ibgda *ibgda, struct mori_bootstrap *bootstrap,
		       const struct mori_rank_set *ranks)
{
	int err = agree_to_connect(bootstrap, drop_peers(ibgda, ranks, "it is being replaced"));

	if (!err)
		err = connect_peers(ibgda, bootstrap, ranks);
	if (err)
		drop_peers(ibgda, ranks, "its replacement has failed");
	return err;
}

void mori_ibgda_close(struct mori_ibgda *ibgda)
{
	if (!ibgda)
		return;
	mori_ibgda_stop_watching(ibgda);
	for (int i = 0; i < MORI_IBGDA_DOORBELL_PAGES; i++)
		mori_gpu_unmap_registers(ibgda->config.gpu, ibgda->doorbell_pages[i].on_host);
	mori_each_rank(rank, &ibgda->all_peers)
		destroy_qps(&ibgda->connections[rank]);
	mori_net_mr_deregister(ibgda->shared_mr);
	mori_net_mr_set_deregister(&ibgda->heap_mrs);
	mori_mlx5_close(&ibgda->mlx5);
	mori_gpu_free(ibgda->config.gpu, MORI_GPU_MEMORY_SHARED, ibgda->device_peers);
	mori_gpu_free(ibgda->config.gpu, memory_of_queues(ibgda), ibgda->pinned);
	pthread_cond_destroy(&ibgda->changed);
	pthread_mutex_destroy(&ibgda->lock);
	free(ibgda);
}

struct mori_port mori_ibgda_port(const struct mori_ibgda *ibgda)
{
	struct mori_ibgda_port port = {
		.peers = ibgda->device_peers,
		.stalls = ibgda->shared->stalls,
		.sink = &ibgda->shared->sink,
		.spare = ibgda->config.heap_bytes - MORI_NET_PAGE,
		.heap_lkey = ibgda->heap_mrs.mrs[0]->lkey,
		.host_lkey = ibgda->shared_mr->lkey,
		.stripe_shift = ibgda->stripe_shift,
	};

	return (struct mori_port){ .status = &ibgda->shared->status,
				   .ibgda = port,
				   .connected = ibgda->config.peers };
}

int mori_ibgda_count(const struct mori_ibgda *ibgda, uint64_t *put_bytes, uint64_t *got_bytes)
{
	*put_bytes = *got_bytes = 0;
	mori_each_rank(rank, &ibgda->config.peers) {
		struct mori_ibgda_peer peer;
		int err = mori_gpu_copy(ibgda->config.gpu, &peer, &ibgda->device_peers[rank],
					offsetof(struct mori_ibgda_peer, qps));

		if (err)
			return err;
		*put_bytes += peer.bytes - MIN(peer.got_bytes, peer.bytes);
		*got_bytes += peer.got_bytes;
	}
	return 0;
}
