/* Init and finalize. */
#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/shmem/peers.h"
#include "runtime/shmem/sized.h"
#include "runtime/trace/trace.h"

#define DEFAULT_HEAP_BYTES ((size_t)4 << 30)
#define DEFAULT_SECONDS 100
#define LARGEST_HEAP ((size_t)1 << 46)

static_assert(sizeof(struct mori_rendezvous) <= sizeof(struct mori_shmem_id), "an id holds one");
static_assert(MORI_MAX_RANKS == MORI_BOOTSTRAP_MAX_RANKS, "it refuses a larger job");
static_assert(sizeof(struct mori_shmem_control) <= MORI_SHMEM_RESERVED, "it starts the heap");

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

int mori_check_timeout(double seconds)
{
	if (!(seconds >= 0 && seconds <= MORI_LONGEST_TIMEOUT))
		return mori_log_error(EINVAL, "timeout_seconds is %g; expected 0 to %g", seconds,
				      MORI_LONGEST_TIMEOUT);
	return 0;
}

static int resolve_config(struct mori_shmem_config *config, double *bootstrap_seconds)
{
	int err = 0;

	if (mori_check_range("ranks", config->ranks, 1, MORI_MAX_RANKS) ||
	    mori_check_timeout(config->timeout_seconds) ||
	    mori_check_range("replacement", config->replacement, 0, 1))
		return -EINVAL;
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

static int open_device(struct mori_shmem *shmem, const struct mori_shmem_config *config)
{
	struct mori_link *link = &shmem->view.link;
	int err = mori_gpu_open(config->device, config->device_index, &shmem->gpu);

	if (!err)
		err = mori_shmem_find_kernels(shmem);
	if (!err)
		err = mori_link_open(link, shmem->gpu, shmem->timeout);
	if (!err)
		err = mori_gpu_alloc(shmem->gpu, MORI_GPU_MEMORY_DEVICE,
				     sizeof(shmem->view) + shmem->ranks * sizeof(shmem->peers[0]),
				     (void **)&shmem->device_view);
	if (!err)
		err = mori_gpu_alloc(shmem->gpu, MORI_GPU_MEMORY_SHARED,
				     mori_network_heap_bytes(shmem, config->heap_bytes),
				     (void **)&link->heap);
	if (err)
		return err;
	link->peers = (char **)(shmem->device_view + 1);
	link->rank = shmem->rank;
	link->ranks = shmem->ranks;
	shmem->view.heap_size = config->heap_bytes;
	return 0;
}

static int tell_device(struct mori_shmem *shmem, struct mori_peers *peers)
{
	int err = mori_peers_watch(shmem, peers);

	if (!err)
		err = mori_gpu_copy(shmem->gpu, shmem->device_view, &shmem->view,
				    sizeof(shmem->view));
	return err ? err : mori_trace_attach_shmem(shmem);
}

static int connect_peers(struct mori_shmem *shmem, const struct mori_shmem_config *config,
			 const struct mori_rendezvous *rendezvous)
{
	struct mori_peers *peers;
	int adopt_err,
		err = mori_peers_meet(shmem, open_device(shmem, config), rendezvous, NULL, &peers);

	if (err)
		return err;
	adopt_err = mori_peers_adopt(shmem, peers);
	err = mori_network_open(shmem);
	if (!err) {
		err = adopt_err ? adopt_err : tell_device(shmem, peers);
		/* The survivors keep this rank's heap even if a replacement's last steps fail. */
		shmem->heap_is_lent = config->replacement && mori_peers_share_process(shmem);
		err = config->replacement
			      ? mori_replacement_end(shmem, err)
			      : mori_bootstrap_gather(shmem->bootstrap, "tell the devices", err,
						      NULL, 0, NULL);
	}
	if (!err)
		shmem->heap_is_lent = mori_peers_share_process(shmem);
	mori_peers_free(shmem, peers);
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
		if (!shmem->heap_is_lent)
			mori_gpu_close(shmem->gpu);
	}
	mori_heap_clear(&shmem->heap);
	free(shmem->allocations.all);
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
	shmem->heap = (struct mori_heap){ MORI_SHMEM_RESERVED, config.heap_bytes };
	memcpy(&rendezvous, config.id.bytes, sizeof(rendezvous));
	err = mori_bootstrap_open(&rendezvous, config.rank, config.ranks, seconds,
				  &shmem->bootstrap);
	if (!err)
		err = config.replacement ? mori_replacement_begin(shmem, config.ranks_per_node)
					 : mori_network_find_nodes(shmem, config.ranks_per_node);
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
	mori_network_linger(&shmem->network);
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
