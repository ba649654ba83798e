/* Finding the nodes, and connecting each rank to the others. */
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/base/identity.h"
#include "runtime/base/text.h"
#include "runtime/shmem/shmem.h"

#define PAGE 4096
/* One QP does not saturate every NIC. */
#define HARDWARE_DATA_QPS 2
/* Between two nodes a NIC's QPs are its only flows, and two flows often hash to one uplink. */
#define TWO_NODE_DATA_QPS 4
/* Kernels may have a short timeout, but a connection is kept for at least this long. */
#define MIN_PROXY_SECONDS 5.0
#define EXPIRY_MARGIN_SECONDS 1.0
#define SERVING_BLOCKS 8
#define SENDS_IDLE_SECONDS 1.0

struct location {
	char machine[MORI_NODE_ID_SIZE];
	char host[MORI_HOST_NAME_SIZE];
	int32_t node_ranks;
};

struct settings {
	int32_t data_qps, rail_only;
	int32_t running; /* its proxy is open already, and keeps its number of QPs */
};

static bool same_machine(const struct location *a, const struct location *b)
{
	return !strncmp(a->machine, b->machine, sizeof(a->machine));
}

/* Unless @asked is set, a node is a machine, and rank 0's machine gives the ranks per node. */
static int divide_into_nodes(struct mori_shmem *shmem, const struct location *places, int asked)
{
	struct mori_network *network = &shmem->network;
	int size = asked;

	for (int rank = 0; rank < shmem->ranks; rank++) {
		if (places[rank].node_ranks != asked)
			return mori_log_error(EINVAL,
					      "ranks_per_node is %d on rank %d, and %d on rank %d",
					      asked, shmem->rank, places[rank].node_ranks, rank);
		size += !asked && same_machine(&places[rank], &places[0]);
	}
	if (shmem->ranks % size)
		return mori_log_error(
			EINVAL, "%d ranks do not make nodes of %d each; every node needs as many",
			shmem->ranks, size);
	for (int rank = 0; rank < shmem->ranks; rank++)
		if (!same_machine(&places[rank], &places[rank - rank % size]))
			return mori_log_error(
				EINVAL,
				"ranks %d and %d are on different machines, %s and %s; with %d ranks a node, each node needs that many in a row",
				rank - rank % size, rank, network->hosts[rank - rank % size],
				network->hosts[rank], size);
	network->node_ranks = size;
	return 0;
}

int mori_network_find_nodes(struct mori_shmem *shmem, int node_ranks)
{
	struct mori_network *network = &shmem->network;
	struct location mine = { .node_ranks = node_ranks }, places[MORI_MAX_RANKS];
	int err = 0;

	gethostname(mine.host, sizeof(mine.host) - 1);
	if (node_ranks < 0 || node_ranks > shmem->ranks)
		err = mori_log_error(EINVAL, "ranks_per_node is %d; expected 0 to %d", node_ranks,
				     shmem->ranks);
	else if (mori_node_id("", mine.machine))
		err = mori_log_error(ENOENT, "this machine has no boot id; set MORI_NODE_ID");
	err = mori_bootstrap_gather(shmem->bootstrap, "init", err, &mine, sizeof(mine), places);
	if (err)
		return err;
	network->machine = (struct mori_rank_set){ 0 };
	for (int rank = 0; rank < shmem->ranks; rank++) {
		/* Another machine's bytes end up in messages. */
		places[rank].host[sizeof(mine.host) - 1] = 0;
		mori_scrub_ascii(places[rank].host);
		/* While ranks are replaced, the proxy reads these names. */
		if (strcmp(network->hosts[rank], places[rank].host))
			MORI_COPY_TEXT(network->hosts[rank], places[rank].host);
		if (same_machine(&places[rank], &mine))
			mori_rank_set_add(&network->machine, rank);
	}
	network->one_machine = (int)mori_rank_set_count(&network->machine) == shmem->ranks;
	return divide_into_nodes(shmem, places, node_ranks);
}

static bool spans_nodes(const struct mori_shmem *shmem)
{
	return shmem->network.node_ranks < shmem->ranks;
}

static uint64_t end_of_flags(const struct mori_shmem *shmem, size_t heap_bytes)
{
	return mori_shmem_flags_at(heap_bytes, shmem->ranks, MORI_FLAGS_END);
}

static struct mori_port place_port(const struct mori_shmem *shmem, size_t heap_bytes,
				   uint64_t *offset)
{
	struct mori_port port = { 0 };

	*offset = roundup(end_of_flags(shmem, heap_bytes), PAGE);
	port.cells = *offset + roundup(sizeof(port), PAGE);
	port.scratch = port.cells + (uint64_t)MORI_CELLS * MORI_CELL_BYTES;
	return port;
}

/* The last page is only for the flush. */
size_t mori_network_heap_bytes(const struct mori_shmem *shmem, size_t bytes)
{
	uint64_t offset;

	return spans_nodes(shmem) ? place_port(shmem, bytes, &offset).scratch +
					    MORI_REDUCE_SCRATCH_BYTES + PAGE
				  : end_of_flags(shmem, bytes);
}

/* Runs on the proxy's launch thread. */
static int launch_tasks(void *context, uint64_t first, uint64_t end)
{
	struct mori_shmem *shmem = context;
	struct mori_shmem_launch args = { .view = shmem->view, .value = first, .expected = end };

	return mori_gpu_launch(shmem->gpu, &shmem->kernels[MORI_K_TASKS], (int)(end - first),
			       mori_gpu_info(shmem->gpu)->lanes, &args,
			       mori_gpu_own_stream(shmem->gpu));
}

static int read_settings(const struct mori_shmem *shmem, struct settings *settings, bool *flush)
{
	long data_qps = shmem->network.device->software			? 1
			: shmem->ranks <= 2 * shmem->network.node_ranks ? TWO_NODE_DATA_QPS
									: HARDWARE_DATA_QPS;
	bool rail_only = false, proxy = true;
	int err = mori_env_long("MORI_NUM_QP_PER_PE", 1, INT32_MAX, &data_qps);

	if (!err)
		err = mori_env_bool("MORI_ENABLE_RAIL_ONLY", &rail_only);
	if (!err)
		err = mori_env_bool("MORI_PROXY_FLUSH", flush);
	if (!err)
		err = mori_env_bool("MORI_ENABLE_HOST_PROXY", &proxy);
	if (!proxy)
		mori_log(MORI_LOG_INFO,
			 "MORI_ENABLE_HOST_PROXY is off, but MORI_SHMEM_TRANSPORT decides");
	*settings = (struct settings){ MIN(data_qps, MORI_PROXY_MAX_DATA_QPS), rail_only };
	return err;
}

/* Collective. @all receives every rank's settings. */
static int compare_settings(struct mori_shmem *shmem, int failure, const struct settings *mine,
			    struct settings *all)
{
	int err = mori_bootstrap_gather(shmem->bootstrap, "read the network's settings", failure,
					mine, sizeof(*mine), all);

	for (int rank = 0; rank < shmem->ranks && !err; rank++)
		if (all[rank].rail_only != mine->rail_only)
			err = mori_log_error(
				EINVAL, "MORI_ENABLE_RAIL_ONLY is %d on rank %d, and %d on rank %d",
				mine->rail_only, shmem->rank, all[rank].rail_only, rank);
	return err;
}

/* The fewest that any rank asks for, unless this rank joins a running job. */
static int choose_data_qps(const struct mori_shmem *shmem, const struct settings *all)
{
	int data_qps = MORI_PROXY_MAX_DATA_QPS;

	for (int rank = 0; rank < shmem->ranks; rank++) {
		int asked = MAX(MIN(all[rank].data_qps, MORI_PROXY_MAX_DATA_QPS), 1);

		if (all[rank].running)
			return asked;
		data_qps = MIN(data_qps, asked);
	}
	return data_qps;
}

/* Counting a process's descriptors is slow, so only its first rank checks them. */
static void count_proxies(const struct mori_shmem *shmem, const struct settings *all,
			  struct mori_proxy_config *config)
{
	bool first = true;

	mori_each_rank(rank, &shmem->network.machine) {
		if (all[rank].running)
			continue;
		config->machine_proxies++;
		first &= (int)rank >= shmem->rank || !shmem->own_process_heaps[rank];
		config->process_proxies += first && shmem->own_process_heaps[rank];
	}
}

static int agree_on_settings(struct mori_shmem *shmem, struct mori_proxy_config *config)
{
	struct settings mine, all[MORI_MAX_RANKS];
	int size = shmem->network.node_ranks, err = read_settings(shmem, &mine, &config->flush);

	err = compare_settings(shmem, err, &mine, all);
	if (err)
		return err;
	config->data_qps = choose_data_qps(shmem, all);
	config->rail_only = mine.rail_only;
	count_proxies(shmem, all, config);
	for (int rank = 0; rank < shmem->ranks; rank++)
		if (rank / size != shmem->rank / size &&
		    (!mine.rail_only || rank % size == shmem->rank % size))
			mori_rank_set_add(&config->peers, rank);
	return 0;
}

/* In one process, a kernel that is queued behind a waiting one may hold back a peer's launch. */
static bool calls_must_serve_proxy(const struct mori_shmem *shmem)
{
	for (int rank = 0; rank < shmem->ranks; rank++)
		if (rank != shmem->rank && shmem->own_process_heaps[rank])
			return false;
	return !shmem->network.device->rdma && mori_gpu_info(shmem->gpu)->kind != MORI_DEVICE_CPU;
}

/* A NIC's atomics exclude only each other, so the node's ranks are peers too, where a link may be.
 */
static int open_ibgda(struct mori_shmem *shmem, const struct mori_proxy_config *agreed)
{
	int size = shmem->network.node_ranks, first = shmem->rank - shmem->rank % size;
	struct mori_ibgda_config config = {
		.rank = shmem->rank,
		.ranks = shmem->ranks,
		.peers = agreed->peers,
		.hosts = agreed->hosts,
		.device = agreed->device,
		.gpu = shmem->gpu,
		.heap = agreed->heap,
		.heap_bytes = agreed->heap_bytes,
		.data_qps = agreed->data_qps,
		.rail_only = agreed->rail_only,
	};

	static_assert(MORI_IBGDA_MAX_DATA_QPS == MORI_PROXY_MAX_DATA_QPS, "one variable sets both");
	for (int rank = first; rank < first + size; rank++)
		if (!agreed->rail_only || rank == shmem->rank)
			mori_rank_set_add(&config.node_peers, rank);
	return mori_ibgda_open(&config, shmem->bootstrap, &shmem->network.ibgda);
}

/* The last step of opening and of replacing. @ranks are the new peers, or NULL for all. */
static int start(struct mori_shmem *shmem, int failure, const struct mori_rank_set *ranks)
{
	double seconds = mori_bootstrap_timeout(shmem->bootstrap) / 2;

	if (!failure && shmem->network.ibgda)
		failure = mori_network_try_ibgda(shmem, ranks, seconds);
	return mori_bootstrap_gather(shmem->bootstrap, "start the network", failure, NULL, 0, NULL);
}

int mori_network_open(struct mori_shmem *shmem)
{
	struct mori_network *network = &shmem->network;
	struct mori_link *link = &shmem->view.link;
	struct mori_proxy_config config = {
		.rank = shmem->rank,
		.ranks = shmem->ranks,
		.hosts = (const char(*)[MORI_HOST_NAME_SIZE])network->hosts,
		.gpu = shmem->gpu,
		.heap = link->heap,
		.heap_bytes = mori_network_heap_bytes(shmem, shmem->view.heap_size),
		.timeout = MAX(shmem->timeout, MIN_PROXY_SECONDS),
		.flush = true,
		.op_timeout = shmem->timeout,
		.launch_tasks = launch_tasks,
		.context = shmem,
		.trace = &shmem->trace,
	};
	struct mori_port places, port;
	int err;

	link->node_ranks = network->node_ranks;
	if (!spans_nodes(shmem))
		return 0;
	places = place_port(shmem, shmem->view.heap_size, &link->port);
	link->report->network = (uintptr_t)network;
	err = mori_network_open_device(shmem);
	config.device = network->device;
	if (!err)
		err = agree_on_settings(shmem, &config);
	if (!err)
		err = network->wants_ibgda
			      ? open_ibgda(shmem, &config)
			      : mori_proxy_open(&config, shmem->bootstrap, &network->proxy);
	if (err)
		return err;
	MORI_COPY_TEXT(shmem->nic, network->device->name);
	network->connected = config.peers;
	network->rail_only = config.rail_only;
	network->data_qps = config.data_qps;
	network->calls_serve_proxy = calls_must_serve_proxy(shmem);
	port = network->ibgda ? mori_ibgda_port(network->ibgda) : mori_proxy_port(network->proxy);
	port.cells = places.cells;
	port.scratch = places.scratch;
	port.expiry =
		(config.op_timeout + EXPIRY_MARGIN_SECONDS) * mori_gpu_info(shmem->gpu)->clock_hz;
	port.full_timeout = 2 * config.timeout * mori_gpu_info(shmem->gpu)->clock_hz;
	return start(shmem, mori_gpu_copy(shmem->gpu, link->heap + link->port, &port, sizeof(port)),
		     NULL);
}

int mori_network_replace(struct mori_shmem *shmem, const struct mori_rank_set *ranks)
{
	struct mori_network *network = &shmem->network;
	struct settings mine = { network->data_qps, network->rail_only, true }, all[MORI_MAX_RANKS];
	int err;

	if (!spans_nodes(shmem))
		return 0;
	err = mori_network_open_device(shmem);
	if (!err)
		err = compare_settings(shmem, 0, &mine, all);
	if (!err)
		err = network->ibgda ? mori_ibgda_replace(network->ibgda, shmem->bootstrap, ranks)
				     : mori_proxy_replace(network->proxy, shmem->bootstrap, ranks);
	return err ? err : start(shmem, 0, ranks);
}

void mori_network_close(struct mori_shmem *shmem)
{
	mori_ibgda_close(shmem->network.ibgda);
	mori_proxy_close(shmem->network.proxy);
	mori_net_close(shmem->network.device);
}

int mori_network_end_call(struct mori_shmem *shmem, double timeout, void *stream)
{
	const struct mori_gpu_info *info = mori_gpu_info(shmem->gpu);
	struct mori_shmem_launch args;

	if (!shmem->network.calls_serve_proxy)
		return 0;
	args = (struct mori_shmem_launch){
		.view = shmem->view,
		.value = MIN(timeout / 8, SENDS_IDLE_SECONDS) * info->clock_hz,
		.expected = timeout / 2 * info->clock_hz,
	};
	return mori_gpu_launch(shmem->gpu, &shmem->kernels[MORI_K_SERVE_PROXY],
			       MIN(mori_shmem_default_blocks(shmem), SERVING_BLOCKS), info->lanes,
			       &args, stream);
}

int mori_network_check_peer(const struct mori_shmem *shmem, int peer)
{
	if (shmem->peers[peer] || mori_rank_set_has(&shmem->network.connected, peer))
		return 0;
	return mori_log_error(
		ENETUNREACH,
		"with MORI_ENABLE_RAIL_ONLY, rank %d cannot reach rank %d, which is on another node and rail",
		shmem->rank, peer);
}
