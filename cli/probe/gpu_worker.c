/* The workers that load GPUs: one measures all of a node's, and one soaks a single GPU. */
#include <pthread.h>
#include <unistd.h>

#include "bench/gpu/load.h"
#include "cli/model/facts.h"
#include "cli/probe/workloads.h"
#include "cli/util/command.h"
#include "cli/util/parallel.h"
#include "runtime/base/log.h"
#include "runtime/base/numa.h"
#include "runtime/base/root.h"

#define LINK_BYTES ((size_t)64 << 20)
/* Long enough to span many of the time slices that another process would get. */
#define MEMORY_SECONDS 0.05
#define LINK_SECONDS 0.01
#define SOAK_MEMORY_SECONDS 0.7
#define SOAK_LINK_SECONDS 0.1
#define SLOT_LENGTH (sizeof("0000:00:00") - 1)

struct gpu {
	struct mori_load load;
	json_t *record;
	bool usable;
	int spoiled_copies; /* to and from other GPUs */
};

struct node {
	struct mori_channel *agent;
	pthread_mutex_t lock; /* over the channel */
	enum mori_device_kind kind;
	int indexes[MORI_MAX_LOADED_GPUS], count;
	struct gpu gpus[MORI_MAX_LOADED_GPUS];
	json_t *spoiled; /* each such copy: from, to, and the error */
};

/* A GPU's further partitions have its address, or a function number that is not on the bus. */
int mori_gpus_to_load(enum mori_device_kind kind, int *indexes)
{
	char addresses[MORI_MAX_LOADED_GPUS][16];
	int devices = mori_gpu_count(kind, NULL, 0), count = 0;

	for (int index = 0; index < devices && count < MORI_MAX_LOADED_GPUS; index++) {
		char *own = addresses[count];
		bool again = false;

		if (mori_gpu_pci_address(kind, index, own))
			snprintf(own, sizeof(*addresses), "device %d", index);
		for (int i = 0; i < count; i++)
			again |= !strncmp(addresses[i], own, SLOT_LENGTH) &&
				 (!strcmp(addresses[i], own) ||
				  !mori_root_exists("", "/sys/bus/pci/devices/%s", own));
		if (!again)
			indexes[count++] = index;
	}
	return count;
}

static void send_record(struct node *node, const struct gpu *gpu)
{
	pthread_mutex_lock(&node->lock);
	mori_worker_emit(node->agent, "gpu", json_pack("{sO}", "record", gpu->record));
	pthread_mutex_unlock(&node->lock);
}

static void describe(const struct node *node, int index, struct gpu *gpu)
{
	char address[16] = "?";

	mori_gpu_pci_address(node->kind, node->indexes[index], address);
	gpu->record = json_object();
	mori_fact_set_text(gpu->record, SPEED_PCI, address);
}

static void open_gpu(struct node *node, int index)
{
	struct gpu *gpu = &node->gpus[index];
	int err = mori_load_open(&gpu->load, node->kind, node->indexes[index], 0);

	gpu->usable = !err;
	if (err) {
		mori_fact_set_text(gpu->record, err == -EBUSY ? SPEED_BUSY : SPEED_UNOPENED,
				   mori_last_error());
		return;
	}
	mori_fact_set_format(gpu->record, SPEED_MODEL, "%s, %d processors",
			     mori_gpu_info(gpu->load.gpu)->name,
			     mori_gpu_info(gpu->load.gpu)->processors);
}

/* After a fault the GPU is left alone, or each of its peers would be blamed for it too. */
static int note(struct gpu *gpu, int err, const char *what, const char *peer)
{
	if (!err)
		return 0;
	mori_fact_set_format(gpu->record, err == -EILSEQ ? SPEED_WRONG : SPEED_ERROR,
			     "in a copy %s%s, %s", what, peer, mori_last_error());
	gpu->usable = false;
	return err;
}

static struct mori_load_path memory_path(struct mori_load *load)
{
	return (struct mori_load_path){ load, load, load->buffers[1], load->buffers[0],
					load->bytes };
}

/* Pages come from the NUMA node of the thread that pins them. */
static int allocate_on_host(struct gpu *gpu, char **out)
{
	char text[16] = "";
	cpu_set_t allowed;
	long numa = -1;
	int err;

	mori_root_read("", text, sizeof(text), "/sys/bus/pci/devices/%s/numa_node",
		       mori_fact_text(gpu->record, SPEED_PCI, ""));
	mori_parse_long(text, 0, INT_MAX, &numa);
	sched_getaffinity(0, sizeof(allowed), &allowed);
	mori_numa_run_on((int)numa, &allowed);
	err = mori_gpu_alloc(gpu->load.gpu, MORI_GPU_MEMORY_HOST, MIN(LINK_BYTES, gpu->load.bytes),
			     (void **)out);
	sched_setaffinity(0, sizeof(allowed), &allowed);
	return err;
}

static struct mori_load_path link_path(struct mori_load *load, char *to, char *from)
{
	return (struct mori_load_path){ load, load, to, from, MIN(LINK_BYTES, load->bytes) };
}

static void measure_memory(void *context, int index)
{
	struct node *node = context;
	struct gpu *gpu = &node->gpus[index];
	struct mori_load_rates rates;
	struct mori_load_path path;

	open_gpu(node, index);
	path = memory_path(&gpu->load);
	if (gpu->usable &&
	    !note(gpu, mori_load_measure(&path, MEMORY_SECONDS, &rates), "within its memory", "")) {
		mori_fact_set_real(gpu->record, SPEED_MEMORY, 2 * rates.sustained);
		mori_fact_set_real(gpu->record, SPEED_MEMORY_PEAK, 2 * rates.peak);
	}
	send_record(node, gpu);
}

static void measure_host(struct gpu *gpu)
{
	struct mori_load *load = &gpu->load;
	char *host = NULL;

	if (allocate_on_host(gpu, &host)) {
		mori_fact_set_unread(gpu->record, SPEED_TO_HOST, "%s", mori_last_error());
		return;
	}
	for (int back = 0; back < 2 && gpu->usable; back++) {
		struct mori_load_path path = back ? link_path(load, load->buffers[1], host)
						  : link_path(load, host, load->buffers[0]);
		struct mori_load_rates rates;

		if (!note(gpu, mori_load_measure(&path, LINK_SECONDS, &rates),
			  back ? "from the host" : "to the host", ""))
			mori_fact_set_real(gpu->record, back ? SPEED_FROM_HOST : SPEED_TO_HOST,
					   rates.sustained);
	}
	if (gpu->usable)
		mori_gpu_free(load->gpu, MORI_GPU_MEMORY_HOST, host);
}

static void blame_end(struct gpu *gpu, const struct gpu *peer, const char *way, const char *error)
{
	if (gpu->spoiled_copies >= peer->spoiled_copies && !mori_fact(gpu->record, SPEED_WRONG))
		mori_fact_set_format(gpu->record, SPEED_WRONG, "in a copy %s the GPU at %s, %s",
				     way, mori_fact_text(peer->record, SPEED_PCI, "?"), error);
}

/*
 * Wrong bytes between two GPUs are held against the end that has more such copies, or against both.
 * That is settled anew each time, since this process may be killed before its last copy.
 */
static void note_spoiled_copy(struct node *node, struct gpu *from, struct gpu *to)
{
	json_array_append_new(node->spoiled, json_pack("{sisiso}", "from", (int)(from - node->gpus),
						       "to", (int)(to - node->gpus), "error",
						       mori_json_new_text(mori_last_error())));
	from->spoiled_copies++;
	to->spoiled_copies++;
	for (int i = 0; i < node->count; i++)
		if (node->gpus[i].spoiled_copies)
			mori_fact_delete(node->gpus[i].record, SPEED_WRONG);
	mori_each(copy, node->spoiled) {
		struct gpu *sender = &node->gpus[mori_json_int(copy, "from", 0)];
		struct gpu *receiver = &node->gpus[mori_json_int(copy, "to", 0)];

		blame_end(sender, receiver, "to", mori_json_text(copy, "error", "?"));
		blame_end(receiver, sender, "from", mori_json_text(copy, "error", "?"));
	}
	for (int i = 0; i < node->count; i++)
		send_record(node, &node->gpus[i]);
}

static void measure_pair(struct node *node, struct gpu *gpu, struct gpu *peer, json_t *peers)
{
	const char *address = mori_fact_text(peer->record, SPEED_PCI, "?");
	struct mori_load_path path =
		link_path(&gpu->load, peer->load.buffers[1], gpu->load.buffers[0]);
	struct mori_load_rates rates;
	int err;

	path.receiver = &peer->load;
	path.bytes = MIN(path.bytes, peer->load.bytes);
	if (mori_gpu_enable_peer(gpu->load.gpu, mori_gpu_info(peer->load.gpu)->index))
		return;
	err = mori_load_measure(&path, LINK_SECONDS, &rates);
	if (err == -EILSEQ)
		note_spoiled_copy(node, gpu, peer);
	else if (!note(gpu, err, "to the GPU at ", address))
		mori_json_set_real(peers, address, rates.sustained);
}

static int find_gpus(struct node *node)
{
	int devices;

	mori_log_set_level(MORI_LOG_OFF);
	if (mori_device_find(&node->kind, &devices) || node->kind == MORI_DEVICE_CPU)
		return -ENODEV;
	node->count = mori_gpus_to_load(node->kind, node->indexes);
	return 0;
}

/* GPUs share PCIe switches and the host's memory, so only their own memories are timed at once. */
int mori_gpu_speed_worker(struct mori_channel *agent, json_t *request MORI_UNUSED)
{
	struct node node = { agent, PTHREAD_MUTEX_INITIALIZER };
	struct gpu *end;

	if (find_gpus(&node))
		return MORI_EXIT_INCOMPLETE;
	end = node.gpus + node.count;
	node.spoiled = json_array();
	for (int i = 0; i < node.count; i++) {
		describe(&node, i, &node.gpus[i]);
		send_record(&node, &node.gpus[i]);
	}
	mori_parallel(node.count, node.count, measure_memory, &node);
	for (struct gpu *gpu = node.gpus; gpu < end; gpu++) {
		if (gpu->usable)
			measure_host(gpu);
		send_record(&node, gpu);
	}
	for (struct gpu *gpu = node.gpus; gpu < end; gpu++) {
		json_t *peers = json_object();

		for (struct gpu *peer = node.gpus; peer < end && gpu->usable; peer++)
			if (peer != gpu && peer->usable)
				measure_pair(&node, gpu, peer, peers);
		mori_fact_set(gpu->record, SPEED_PEERS, peers);
		send_record(&node, gpu);
	}
	/* Freeing a hung GPU's memory would wait for it. */
	_exit(MORI_EXIT_OK);
}

/* Memory on the host, and on each other GPU that this one can reach. */
struct target {
	char *memory;
	const char *what;
	char address[16];
};

static int find_targets(struct node *node, int own, struct target *targets)
{
	struct gpu *gpu = &node->gpus[own];
	int count = !allocate_on_host(gpu, &targets[0].memory);

	targets[0].what = "to the host";
	for (int i = 1; i < node->count; i++) {
		int index = node->indexes[(own + i) % node->count];
		struct target *target = &targets[count];
		struct mori_gpu *peer;

		if (mori_gpu_open(node->kind, index, &peer) ||
		    mori_gpu_enable_peer(gpu->load.gpu, index) ||
		    mori_gpu_alloc(peer, MORI_GPU_MEMORY_DEVICE, MIN(LINK_BYTES, gpu->load.bytes),
				   (void **)&target->memory))
			continue;
		target->what = "to the GPU at ";
		MORI_COPY_TEXT(target->address, mori_gpu_info(peer)->pci);
		count++;
	}
	return count;
}

/* Wrong bytes are reported, and the load goes on. Any other error ends it. */
static bool soak_once(struct gpu *gpu, const struct target *target)
{
	struct mori_load_path path = memory_path(&gpu->load);
	double rate = 0;

	mori_fact_delete(gpu->record, SPEED_WRONG);
	mori_fact_delete(gpu->record, SPEED_MEMORY);
	/* A pattern is written, read, written and read. */
	if (!note(gpu, mori_load_sustain(&path, SOAK_MEMORY_SECONDS, &rate), "within its memory",
		  ""))
		mori_fact_set_real(gpu->record, SPEED_MEMORY, 4 * rate);
	if (target && !mori_fact(gpu->record, SPEED_ERROR)) {
		path = link_path(&gpu->load, target->memory, gpu->load.buffers[0]);
		note(gpu, mori_load_sustain(&path, SOAK_LINK_SECONDS, &rate), target->what,
		     target->address);
	}
	return !mori_fact(gpu->record, SPEED_ERROR);
}

int mori_gpu_soak_worker(struct mori_channel *agent, json_t *request)
{
	struct node node = { agent, PTHREAD_MUTEX_INITIALIZER };
	struct target targets[MORI_MAX_LOADED_GPUS] = { 0 };
	long own = mori_json_int(request, "gpu", -1);
	struct gpu *gpu;
	int count;

	if (find_gpus(&node) || own < 0 || own >= node.count)
		return MORI_EXIT_INCOMPLETE;
	gpu = &node.gpus[own];
	describe(&node, (int)own, gpu);
	open_gpu(&node, (int)own);
	if (gpu->usable) {
		count = find_targets(&node, (int)own, targets);
		for (long turn = 0; soak_once(gpu, count ? &targets[turn % count] : NULL); turn++)
			send_record(&node, gpu);
	}
	send_record(&node, gpu);
	_exit(MORI_EXIT_OK);
}
