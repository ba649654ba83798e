#include "runtime/shmem/peers.h"

#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "runtime/base/identity.h"
#include "runtime/base/log.h"

/* What a rank tells the others about itself. */
struct rank_info {
	char version[16];
	char node[MORI_NODE_ID_SIZE];
	char pci[16];
	uint64_t process;
	struct mori_process owner;
	uint64_t heap, heap_bytes;
	int32_t kind, index;
	struct mori_gpu_ipc ipc;
};

struct mori_peers {
	struct mori_rank_set ranks; /* whose heaps are new */
	int sharers;
	struct mori_bootstrap *connections; /* for the monitor */
	char *heaps[MORI_MAX_RANKS], *own_process_heaps[MORI_MAX_RANKS];
	void *mappings[MORI_MAX_RANKS];
	struct mori_process processes[MORI_MAX_RANKS]; /* zeros for those of other machines */
};

/* Containers repeat process ids, so the kernel's random bytes for this program are mixed in. */
static uint64_t process_token(void)
{
	uint64_t random[2];

	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	memcpy(random, (const void *)getauxval(AT_RANDOM), sizeof(random));
	/* These bytes also seed the stack canary, so neither half may be revealed. */
	return (random[0] | 1) * (random[1] | 1) + getpid();
}

static int describe_self(const struct mori_shmem *shmem, struct rank_info *rank_info)
{
	const struct mori_gpu_info *info = mori_gpu_info(shmem->gpu);
	char *heap = shmem->view.link.heap;

	mori_node_id("", rank_info->node);
	MORI_COPY_TEXT(rank_info->version, MORI_VERSION);
	MORI_COPY_TEXT(rank_info->pci, info->pci);
	rank_info->process = process_token();
	rank_info->owner = mori_process_self();
	rank_info->heap = (uintptr_t)heap;
	rank_info->heap_bytes = shmem->view.heap_size;
	rank_info->kind = info->kind;
	rank_info->index = info->index;
	return shmem->ranks > 1 ? mori_gpu_ipc_export(shmem->gpu, heap, &rank_info->ipc) : 0;
}

static int check_peer(const struct mori_shmem *shmem, int peer, const struct rank_info *mine,
		      const struct rank_info *rank_info)
{
	if (memcmp(rank_info->version, mine->version, sizeof(rank_info->version)))
		return mori_log_error(EPROTO, "rank %d runs libmori %.16s, and rank %d runs %s",
				      peer, rank_info->version, shmem->rank, mine->version);
	if (rank_info->heap_bytes != mine->heap_bytes)
		return mori_log_error(EINVAL, "rank %d has a heap of %zu bytes, and rank %d of %zu",
				      peer, (size_t)rank_info->heap_bytes, shmem->rank,
				      (size_t)mine->heap_bytes);
	if (rank_info->kind != mine->kind)
		return mori_log_error(EINVAL, "rank %d has a %s device, and rank %d a %s device",
				      peer, mori_gpu_kind_name(rank_info->kind), shmem->rank,
				      mori_gpu_kind_name(mine->kind));
	return 0;
}

static int map_peer(const struct mori_shmem *shmem, struct mori_peers *peers, int peer,
		    const struct rank_info *mine, const struct rank_info *rank_info)
{
	int err;

	if (strncmp(rank_info->node, mine->node, sizeof(rank_info->node)))
		return 0;
	peers->processes[peer] = rank_info->owner;
	peers->sharers += !strncmp(rank_info->pci, mine->pci, sizeof(rank_info->pci));
	if (rank_info->process == mine->process)
		peers->own_process_heaps[peer] = (char *)(uintptr_t)rank_info->heap;
	if (peer / shmem->network.node_ranks != shmem->rank / shmem->network.node_ranks ||
	    !mori_rank_set_has(&peers->ranks, peer))
		return 0;
	if (rank_info->process == mine->process) {
		peers->heaps[peer] = peers->own_process_heaps[peer];
		return mori_gpu_enable_peer(shmem->gpu, rank_info->index);
	}
	err = mori_gpu_ipc_open(shmem->gpu, &rank_info->ipc, &peers->mappings[peer]);
	if (!err)
		peers->heaps[peer] = (char *)peers->mappings[peer] + rank_info->ipc.offset;
	return err;
}

/* @peers may be NULL if there is a @failure. */
static int map_heaps(struct mori_shmem *shmem, int failure, struct mori_peers *peers)
{
	struct rank_info mine = { 0 }, *infos = calloc(shmem->ranks, sizeof(*infos));
	int err = failure;

	if (!err)
		err = infos ? describe_self(shmem, &mine)
			    : mori_log_errno(ENOMEM, "rank %d: meet the other ranks", shmem->rank);
	err = mori_bootstrap_gather(shmem->bootstrap, "open the device", err, &mine, sizeof(mine),
				    infos);
	if (err || !infos || !peers) {
		free(infos);
		return mori_negative_errno(err);
	}
	for (int peer = 0; peer < shmem->ranks && !err; peer++) {
		err = check_peer(shmem, peer, &mine, &infos[peer]);
		if (!err)
			err = map_peer(shmem, peers, peer, &mine, &infos[peer]);
	}
	free(infos);
	return mori_bootstrap_gather(shmem->bootstrap, "map the heaps", err, NULL, 0, NULL);
}

static int connect_monitors(struct mori_shmem *shmem, const struct mori_rendezvous *rendezvous,
			    struct mori_peers *peers)
{
	int err =
		mori_bootstrap_open(rendezvous, shmem->rank, shmem->ranks,
				    mori_bootstrap_timeout(shmem->bootstrap), &peers->connections);

	if (!err && !shmem->monitor) {
		err = mori_monitor_open(shmem, &shmem->monitor);
		if (!err)
			err = mori_monitor_add(shmem->monitor, shmem->view.link.report);
	}
	return mori_bootstrap_gather(shmem->bootstrap, "connect the monitors", err, NULL, 0, NULL);
}

int mori_peers_meet(struct mori_shmem *shmem, int failure, const struct mori_rendezvous *rendezvous,
		    const struct mori_rank_set *ranks, struct mori_peers **out)
{
	struct mori_peers *peers = calloc(1, sizeof(*peers));
	int err;

	if (!peers && !failure)
		failure = mori_log_errno(ENOMEM, "rank %d: meet the other ranks", shmem->rank);
	for (int rank = 0; peers && rank < shmem->ranks; rank++)
		if (!ranks || mori_rank_set_has(ranks, rank))
			mori_rank_set_add(&peers->ranks, rank);
	err = map_heaps(shmem, failure, peers);
	if (!err && shmem->ranks > 1)
		err = connect_monitors(shmem, rendezvous, peers);
	if (err)
		mori_peers_free(shmem, peers);
	else
		*out = peers;
	return err;
}

/* The device's table is changed in place, since launches and graphs hold its address. */
int mori_peers_adopt(struct mori_shmem *shmem, struct mori_peers *peers)
{
	shmem->sharers = peers->sharers;
	mori_each_rank(rank, &peers->ranks) {
		void *old = shmem->mappings[rank];

		shmem->peers[rank] = peers->heaps[rank];
		shmem->own_process_heaps[rank] = peers->own_process_heaps[rank];
		shmem->mappings[rank] = peers->mappings[rank];
		peers->mappings[rank] = old;
	}
	return mori_gpu_copy(shmem->gpu, shmem->view.link.peers, shmem->peers,
			     shmem->ranks * sizeof(shmem->peers[0]));
}

int mori_peers_watch(struct mori_shmem *shmem, struct mori_peers *peers)
{
	struct mori_bootstrap *connections = peers->connections;

	peers->connections = NULL;
	return mori_monitor_watch(shmem->monitor, connections, peers->processes);
}

void mori_peers_free(struct mori_shmem *shmem, struct mori_peers *peers)
{
	if (!peers)
		return;
	for (int rank = 0; rank < shmem->ranks; rank++)
		mori_gpu_ipc_close(shmem->gpu, peers->mappings[rank]);
	mori_bootstrap_close(peers->connections);
	free(peers);
}

bool mori_peers_share_process(const struct mori_shmem *shmem)
{
	for (int peer = 0; peer < shmem->ranks; peer++)
		if (peer != shmem->rank && shmem->peers[peer] && !shmem->mappings[peer])
			return true;
	return false;
}
