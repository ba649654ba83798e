/* Init and finalize: the ranks connect, and map each other's heaps. */
#include <assert.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/base/identity.h"
#include "runtime/shmem/shmem.h"
#include "runtime/shmem/sized.h"
#include "runtime/trace/trace.h"

#define DEFAULT_HEAP_BYTES ((size_t)4 << 30)
#define DEFAULT_SECONDS 100
#define LARGEST_HEAP ((size_t)1 << 46)

static_assert(sizeof(struct mori_rendezvous) <= sizeof(struct mori_shmem_id), "an id holds one");
static_assert(sizeof(struct mori_shmem_control) <= MORI_SHMEM_RESERVED, "it starts the heap");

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

struct mori_shmem_id mori_shmem_id_of(const struct mori_rendezvous *rendezvous)
{
	struct mori_shmem_id id = { 0 };

	memcpy(id.bytes, rendezvous, sizeof(*rendezvous));
	return id;
}

int mori_shmem_create_id(struct mori_shmem_id *id)
{
	struct mori_rendezvous rendezvous;
	int err = id ? mori_rendezvous_create(false, &rendezvous)
		     : mori_log_error(EINVAL, "the id is NULL");

	if (!err)
		*id = mori_shmem_id_of(&rendezvous);
	return err;
}

int mori_shmem_read_launcher(struct mori_shmem_config *config)
{
	struct mori_launcher launcher;
	struct mori_shmem_config known;
	int devices, err = MORI_SIZED_READ(mori_shmem_config, timeout_seconds, &known, config);

	if (!err)
		err = mori_launcher_read(&launcher);
	if (!err)
		err = mori_device_find(&known.device, &devices);
	if (err)
		return err;
	config->id = mori_shmem_id_of(&launcher.rendezvous);
	config->rank = launcher.rank;
	config->ranks = launcher.ranks;
	/* A scheduler may show each rank only its own GPU. */
	config->device_index = launcher.local_rank % devices;
	return 0;
}

int mori_read_seconds(const char *variable, double *seconds)
{
	const char *text = mori_env_text(variable);
	char *end;

	if (!text)
		return 0;
	*seconds = strtod(text, &end);
	if (*end || !(*seconds > 0 && *seconds <= MORI_LONGEST_TIMEOUT))
		return mori_log_error(EINVAL,
				      "%s is '%s'; expected seconds above 0, and at most %g",
				      variable, text, MORI_LONGEST_TIMEOUT);
	return 0;
}

static int resolve_config(struct mori_shmem_config *config, double *bootstrap_seconds)
{
	int err = 0;

	if (mori_check_range("ranks", config->ranks, 1, MORI_MAX_RANKS))
		return -EINVAL;
	if (!(config->timeout_seconds >= 0 && config->timeout_seconds <= MORI_LONGEST_TIMEOUT))
		return mori_log_error(EINVAL, "timeout_seconds is %g; expected 0 to %g",
				      config->timeout_seconds, MORI_LONGEST_TIMEOUT);
	if (config->reserved)
		return mori_log_error(EINVAL, "reserved is %d; expected 0", config->reserved);
	if (!config->timeout_seconds) {
		config->timeout_seconds = DEFAULT_SECONDS;
		err = mori_read_seconds("MORI_SHMEM_TIMEOUT", &config->timeout_seconds);
	}
	*bootstrap_seconds = config->timeout_seconds;
	if (!err)
		err = mori_read_seconds("MORI_BOOTSTRAP_TIMEOUT", bootstrap_seconds);
	if (!err && !config->heap_bytes) {
		config->heap_bytes = DEFAULT_HEAP_BYTES;
		err = mori_env_size("MORI_SHMEM_HEAP_SIZE", &config->heap_bytes);
	}
	if (!err && (config->heap_bytes < MORI_SHMEM_RESERVED || config->heap_bytes > LARGEST_HEAP))
		return mori_log_error(EINVAL,
				      "a heap of %zu bytes was asked for; expected %d to %zu",
				      config->heap_bytes, MORI_SHMEM_RESERVED, LARGEST_HEAP);
	return err;
}

/* Containers repeat process ids, so the kernel's random bytes for this program are mixed in. */
static uint64_t process_token(void)
{
	uint64_t random[2];

	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	memcpy(random, (const void *)getauxval(AT_RANDOM), sizeof(random));
	/* These bytes also seed the stack canary, so neither half may be revealed. */
	return (random[0] | 1) * (random[1] | 1) + getpid();
}

static int open_device(struct mori_shmem *shmem, const struct mori_shmem_config *config,
		       struct rank_info *rank_info)
{
	struct mori_link *link = &shmem->view.link;
	const struct mori_gpu_info *info;
	int err = mori_gpu_open(config->device, config->device_index, &shmem->gpu);

	if (!err)
		err = mori_shmem_find_kernels(shmem);
	if (!err)
		err = mori_link_open(link, shmem->gpu, shmem->timeout);
	if (!err)
		err = mori_gpu_alloc(shmem->gpu, MORI_GPU_MEMORY_DEVICE,
				     sizeof(shmem->view) + sizeof(shmem->peers),
				     (void **)&shmem->device_view);
	if (!err)
		err = mori_gpu_alloc(shmem->gpu, MORI_GPU_MEMORY_SHARED,
				     mori_network_heap_bytes(shmem, config->heap_bytes),
				     (void **)&link->heap);
	if (!err)
		mori_node_id("", rank_info->node);
	if (!err && shmem->ranks > 1)
		err = mori_gpu_ipc_export(shmem->gpu, link->heap, &rank_info->ipc);
	if (err)
		return err;
	info = mori_gpu_info(shmem->gpu);
	link->peers = (char **)(shmem->device_view + 1);
	link->rank = shmem->rank;
	link->ranks = shmem->ranks;
	shmem->view.heap_size = config->heap_bytes;
	shmem->heap = (struct mori_heap){ MORI_SHMEM_RESERVED, config->heap_bytes };
	MORI_COPY_TEXT(rank_info->version, MORI_VERSION);
	MORI_COPY_TEXT(rank_info->pci, info->pci);
	rank_info->process = process_token();
	rank_info->owner = mori_process_self();
	rank_info->heap = (uintptr_t)link->heap;
	rank_info->heap_bytes = config->heap_bytes;
	rank_info->kind = info->kind;
	rank_info->index = info->index;
	return 0;
}

static int map_peer(struct mori_shmem *shmem, int peer, const struct rank_info *mine,
		    const struct rank_info *rank_info)
{
	int err;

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
	if (strncmp(rank_info->node, mine->node, sizeof(rank_info->node)))
		return 0;
	shmem->sharers += !strncmp(rank_info->pci, mine->pci, sizeof(rank_info->pci));
	if (rank_info->process == mine->process)
		shmem->own_process_heaps[peer] = (char *)(uintptr_t)rank_info->heap;
	if (peer / shmem->network.node_ranks != shmem->rank / shmem->network.node_ranks)
		return 0;
	if (rank_info->process == mine->process) {
		shmem->peers[peer] = shmem->own_process_heaps[peer];
		return mori_gpu_enable_peer(shmem->gpu, rank_info->index);
	}
	err = mori_gpu_ipc_open(shmem->gpu, &rank_info->ipc, &shmem->mappings[peer]);
	if (!err)
		shmem->peers[peer] = (char *)shmem->mappings[peer] + rank_info->ipc.offset;
	return err;
}

static int start_monitor(struct mori_shmem *shmem, const struct mori_rendezvous *rendezvous,
			 const struct rank_info *infos)
{
	struct mori_process processes[MORI_MAX_RANKS] = { 0 };
	struct mori_bootstrap *connections;
	int err;

	if (shmem->ranks == 1)
		return 0;
	for (int peer = 0; peer < shmem->ranks; peer++)
		if (!strncmp(infos[peer].node, infos[shmem->rank].node, sizeof(infos->node)))
			processes[peer] = infos[peer].owner;
	err = mori_monitor_open(shmem, &shmem->monitor);
	if (!err)
		err = mori_bootstrap_open(rendezvous, shmem->rank, shmem->ranks,
					  shmem->bootstrap_timeout, &connections);
	if (!err)
		err = mori_monitor_watch(shmem->monitor, connections, processes);
	return err ? err : mori_monitor_add(shmem->monitor, shmem->view.link.report);
}

static int connect_peers(struct mori_shmem *shmem, const struct mori_shmem_config *config,
			 const struct mori_rendezvous *rendezvous)
{
	struct rank_info mine = { 0 }, infos[MORI_MAX_RANKS];
	int err = open_device(shmem, config, &mine);

	err = mori_bootstrap_gather(shmem->bootstrap, "open the device", err, &mine, sizeof(mine),
				    infos);
	if (err)
		return err;
	for (int peer = 0; peer < shmem->ranks && !err; peer++)
		err = map_peer(shmem, peer, &mine, &infos[peer]);
	err = mori_bootstrap_gather(shmem->bootstrap, "map the heaps", err, NULL, 0, NULL);
	if (!err)
		err = mori_network_open(shmem);
	if (err)
		return err;
	err = start_monitor(shmem, rendezvous, infos);
	if (!err)
		err = mori_gpu_copy(shmem->gpu, shmem->device_view, &shmem->view,
				    sizeof(shmem->view));
	if (!err)
		err = mori_gpu_copy(shmem->gpu, shmem->view.link.peers, shmem->peers,
				    sizeof(shmem->peers));
	if (!err)
		err = mori_trace_attach_shmem(shmem);
	err = mori_bootstrap_gather(shmem->bootstrap, "tell the devices", err, NULL, 0, NULL);
	for (int peer = 0; peer < shmem->ranks && !err; peer++)
		shmem->heap_is_lent |=
			peer != shmem->rank && shmem->peers[peer] && !shmem->mappings[peer];
	return err;
}

static void unmap_peers(struct mori_shmem *shmem)
{
	for (int peer = 0; peer < shmem->ranks; peer++)
		mori_gpu_ipc_close(shmem->gpu, shmem->mappings[peer]);
}

static void release(struct mori_shmem *shmem)
{
	mori_monitor_close(shmem->monitor);
	mori_network_close(shmem);
	mori_trace_detach_shmem(shmem);
	if (shmem->gpu) {
		/* Another rank of this process that has not finalized may still write there. */
		if (!shmem->heap_is_lent)
			mori_gpu_free(shmem->gpu, MORI_GPU_MEMORY_SHARED, shmem->view.link.heap);
		mori_gpu_free(shmem->gpu, MORI_GPU_MEMORY_DEVICE, shmem->device_view);
		mori_link_close(&shmem->view.link, shmem->gpu);
		mori_gpu_module_unload(shmem->gpu, shmem->module);
		mori_gpu_module_unload(shmem->gpu, shmem->ep_module);
		mori_gpu_module_unload(shmem->gpu, shmem->ep_mask_module);
		mori_gpu_module_unload(shmem->gpu, shmem->ep_net_module);
		if (!shmem->heap_is_lent)
			mori_gpu_close(shmem->gpu);
	}
	mori_heap_clear(&shmem->heap);
	mori_bootstrap_close(shmem->bootstrap);
	free(shmem);
}

int mori_shmem_init(const struct mori_shmem_config *given, struct mori_shmem **out)
{
	struct mori_shmem_config config;
	struct mori_rendezvous rendezvous;
	struct mori_shmem *shmem;
	double seconds = 0;
	int err = MORI_SIZED_READ(mori_shmem_config, timeout_seconds, &config, given);

	if (!err)
		err = out ? resolve_config(&config, &seconds)
			  : mori_log_error(EINVAL, "out is NULL");
	if (err)
		return err;
	shmem = calloc(1, sizeof(*shmem));
	if (!shmem)
		return mori_log_errno(ENOMEM, "start symmetric memory");
	shmem->rank = config.rank;
	shmem->ranks = config.ranks;
	shmem->timeout = config.timeout_seconds;
	shmem->bootstrap_timeout = seconds;
	shmem->owner = getpid();
	memcpy(&rendezvous, config.id.bytes, sizeof(rendezvous));
	err = mori_bootstrap_open(&rendezvous, config.rank, config.ranks, seconds,
				  &shmem->bootstrap);
	if (!err)
		err = mori_network_find_nodes(shmem, config.ranks_per_node);
	if (!err)
		err = connect_peers(shmem, &config, &rendezvous);
	if (err) {
		unmap_peers(shmem);
		release(shmem);
		return err;
	}
	*out = shmem;
	return 0;
}

void mori_shmem_finalize(struct mori_shmem *shmem)
{
	if (!shmem || shmem->owner != getpid())
		return;
	mori_trace_write_at_end(shmem->trace);
	mori_proxy_linger(shmem->network.proxy);
	/* A heap must outlive its mappings in other processes. */
	unmap_peers(shmem);
	if (!mori_bootstrap_ended(shmem->bootstrap) &&
	    !mori_bootstrap_gather(shmem->bootstrap, "finalize", 0, NULL, 0, NULL))
		shmem->heap_is_lent = false;
	release(shmem);
}

int mori_shmem_rank(const struct mori_shmem *shmem)
{
	return shmem->rank;
}

int mori_shmem_ranks(const struct mori_shmem *shmem)
{
	return shmem->ranks;
}

enum mori_device_kind mori_shmem_device(const struct mori_shmem *shmem)
{
	return mori_gpu_info(shmem->gpu)->kind;
}

int mori_shmem_device_index(const struct mori_shmem *shmem)
{
	return mori_gpu_info(shmem->gpu)->index;
}

const void *mori_shmem_device_view(const struct mori_shmem *shmem)
{
	return shmem->device_view;
}
