/* The GPUs on the PCI bus, and how KFD, the compute driver, lists them. */
#include "cli/collect/gpus.h"

#include <errno.h>

#include "runtime/base/root.h"

#define KFD_NODES "/sys/class/kfd/kfd/topology/nodes"
#define XGMI_LINK 11
#define CLASS_VGA 0x0300

/* Lines are "key decimal"; a key that is missing reads 0. */
static unsigned long long property(const char *text, const char *key)
{
	for (const char *at = text; (at = strstr(at, key)); at++)
		if ((at == text || at[-1] == '\n') && at[strlen(key)] == ' ')
			return strtoull(at + strlen(key), NULL, 10);
	return 0;
}

static void describe_render_node(const char *root, unsigned long minor, json_t *gpu)
{
	MORI_AUTO_FREE char *path = mori_format("/dev/dri/renderD%lu", minor);

	/* One usable partition makes the GPU usable. */
	if (!mori_fact_is(gpu, DEVICE_ACCESS, "ok")) {
		mori_fact_set_text(gpu, DEVICE_NODE, path);
		mori_fact_set_text(gpu, DEVICE_ACCESS, mori_device_access(root, path));
	}
}

static void find_render_node(const char *root, const struct mori_pci *function, json_t *gpu)
{
	MORI_AUTO_NAMES struct mori_names names = { 0 };

	mori_root_list(root, &names, "%s/drm", function->path);
	for (size_t i = 0; i < names.count; i++)
		if (mori_starts_with(names.names[i], "renderD"))
			describe_render_node(
				root, strtoul(names.names[i] + strlen("renderD"), NULL, 10), gpu);
}

/* The reason leaves out the GPU's address, so that reports can fold it. */
static void read_word(const char *root, const struct mori_pci *function, const char *file,
		      json_t *gpu, enum mori_fact fact)
{
	char text[64];
	int err = mori_root_read(root, text, sizeof(text), "%s/%s", function->path, file);

	if (err == -ENOENT)
		mori_fact_set_unread(gpu, fact, "amdgpu gives it no file %s", file);
	else if (err)
		mori_fact_set_unread(gpu, fact, "%s: %s", file, strerror(-err));
	else if (!*text || !strcmp(text, "UNKNOWN"))
		mori_fact_set_unread(gpu, fact, "%s reads '%s'", file, text);
	else
		mori_fact_set_text(gpu, fact, text);
}

/* The driver has these at hand, so a GPU that hangs still has its name. */
static void read_identity(const char *root, const struct mori_pci *function, json_t *gpu)
{
	long version;

	read_word(root, function, "serial_number", gpu, GPU_SERIAL);
	if (!mori_fact(gpu, GPU_SERIAL))
		read_word(root, function, "unique_id", gpu, GPU_UNIQUE_ID);
	read_word(root, function, "vbios_version", gpu, GPU_VBIOS);
	/* A part that the GPU lacks has no file, or the version 0. */
	for (enum mori_fact part = GPU_FIRMWARE_SMC; part <= GPU_FIRMWARE_XGMI; part++)
		if (!mori_root_read_long(root, &version, "%s/fw_version/%s_fw_version",
					 function->path, mori_fact_key(part)) &&
		    version > 0)
			mori_fact_set_format(gpu, part, "0x%08lx", version);
	if (!mori_fact(gpu, GPU_FIRMWARE))
		mori_fact_set_unread(gpu, GPU_FIRMWARE,
				     "amdgpu gives it no version in fw_version/");
}

static void describe_gpu(const struct mori_collection *node, size_t index, json_t *gpu)
{
	const struct mori_topo *topo = node->topo;
	const struct mori_nic *own = mori_topo_nic_of_gpu(topo, index);
	const struct mori_pci *function = topo->gpus[index];
	json_t *near = mori_fact_set(gpu, GPU_NEAR, json_array());

	mori_fact_set_text(gpu, DEVICE_PCI, function->address);
	mori_fact_set_format(gpu, DEVICE_MODEL, "%04x:%04x", function->vendor, function->device);
	mori_fact_set_text(gpu, DEVICE_DRIVER, function->driver[0] ? function->driver : NULL);
	mori_fact_set_int(gpu, DEVICE_NUMA, function->numa);
	mori_fact_set_bool(gpu, GPU_DISPLAY, function->class_code >> 8 == CLASS_VGA);
	mori_fact_set_text(gpu, GPU_NIC, own ? own->name : NULL);
	for (size_t i = 0; i < topo->nic_count; i++)
		if (topo->nics[i].pci && mori_pci_closeness(function, topo->nics[i].pci))
			json_array_append_new(near, mori_json_new_text(topo->nics[i].name));
	if (function->vendor != MORI_PCI_AMD)
		return;
	mori_fact_read(gpu, GPU_VRAM, node->root, "%s/mem_info_vram_total", function->path);
	mori_fact_read(gpu, GPU_VISIBLE_VRAM, node->root, "%s/mem_info_vis_vram_total",
		       function->path);
	read_word(node->root, function, "current_compute_partition", gpu, GPU_PARTITIONING);
	read_word(node->root, function, "current_memory_partition", gpu, GPU_MEMORY_PARTITIONING);
	read_identity(node->root, function, gpu);
	mori_fact_set_unread(gpu, GPU_COMPUTE_UNITS, "KFD does not show the GPU");
	find_render_node(node->root, function, gpu);
}

static json_t *gpu_of_kfd_node(json_t *gpus, const char *properties)
{
	unsigned long long location = property(properties, "location_id");
	MORI_AUTO_FREE char *slot =
		mori_format("%04llx:%02llx:%02llx.", property(properties, "domain"), location >> 8,
			    location >> 3 & 0x1f);
	json_t *found = NULL;

	/* A partition's number takes the function's place, so an exact match only breaks a tie. */
	mori_each(gpu, gpus) {
		const char *address = mori_fact_text(gpu, DEVICE_PCI, "");

		if (mori_starts_with(address, slot) &&
		    (!found || address[strlen(slot)] == '0' + (int)(location & 7)))
			found = gpu;
	}
	return found;
}

static void add_partition(const char *root, const char *properties, json_t *gpu)
{
	unsigned long long simds_per_unit = property(properties, "simd_per_cu");
	long units =
		simds_per_unit ? (long)(property(properties, "simd_count") / simds_per_unit) : 0;

	if (units > 0 && units < mori_fact_int(gpu, GPU_COMPUTE_UNITS, LONG_MAX))
		mori_fact_set_int(gpu, GPU_COMPUTE_UNITS, units);
	mori_fact_set_int(gpu, GPU_PARTITIONS, mori_fact_count(gpu, GPU_PARTITIONS) + 1);
	mori_fact_set_int(gpu, GPU_GFX, (long)property(properties, "gfx_target_version"));
	if (property(properties, "hive_id"))
		mori_fact_set_format(gpu, GPU_HIVE, "%llx", property(properties, "hive_id"));
	if (!mori_fact(gpu, GPU_XGMI)) {
		mori_fact_set(gpu, GPU_XGMI, json_array());
		mori_fact_set(gpu, GPU_XGMI_MBPS, json_array());
	}
	describe_render_node(root, property(properties, "drm_render_minor"), gpu);
}

/* ROCm counts the partitions whose render nodes open, in KFD's order. */
static void add_device(const char *root, const char *properties, json_t *gpu, json_t *devices)
{
	MORI_AUTO_FREE char *path =
		mori_format("/dev/dri/renderD%llu", property(properties, "drm_render_minor"));
	unsigned long long id = property(properties, "unique_id");

	if (strcmp(mori_device_access(root, path), "ok"))
		return;
	if (!mori_fact(gpu, GPU_INDEX))
		mori_fact_set_int(gpu, GPU_INDEX, (long)json_array_size(devices));
	json_array_append_new(devices, id ? json_sprintf("GPU-%016llx", id) : json_string(""));
}

/* @owners maps KFD's node numbers to GPUs. */
static void read_links(const char *root, const char *number, json_t *owners)
{
	json_t *gpu = json_object_get(owners, number), *peers = mori_fact(gpu, GPU_XGMI);
	MORI_AUTO_NAMES struct mori_names links = { 0 };
	char text[1024], other[32];

	mori_root_list(root, &links, KFD_NODES "/%s/io_links", number);
	for (size_t i = 0; i < links.count; i++) {
		json_t *peer;

		mori_root_read(root, text, sizeof(text), KFD_NODES "/%s/io_links/%s/properties",
			       number, links.names[i]);
		snprintf(other, sizeof(other), "%llu", property(text, "node_to"));
		peer = json_object_get(owners, other);
		if (!peer || peer == gpu || property(text, "type") != XGMI_LINK ||
		    mori_json_find(peers, "", mori_fact_text(peer, DEVICE_PCI, "")))
			continue;
		json_array_append(peers, mori_fact(peer, DEVICE_PCI));
		json_array_append_new(mori_fact(gpu, GPU_XGMI_MBPS),
				      json_integer((long)property(text, "max_bandwidth")));
	}
}

/* Fills @by_id with the GPU of each partition, by KFD's id. */
static void read_kfd(const char *root, json_t *gpus, json_t *facts, json_t *by_id)
{
	json_t *owners = json_object(), *devices = mori_fact_set(facts, KFD_DEVICES, json_array()),
	       *gpu;
	MORI_AUTO_NAMES struct mori_names nodes = { 0 };
	int err = mori_root_list(root, &nodes, KFD_NODES), hidden = 0;
	const char *number;
	char text[4096], id[32];

	for (size_t i = 0; i < nodes.count; i++) {
		/* The kernel refuses to describe a GPU that our device cgroup does not allow. */
		if (mori_root_read(root, text, sizeof(text), KFD_NODES "/%s/properties",
				   nodes.names[i])) {
			hidden++;
		} else if (property(text, "simd_count") && (gpu = gpu_of_kfd_node(gpus, text))) {
			add_partition(root, text, gpu);
			add_device(root, text, gpu, devices);
			json_object_set(owners, nodes.names[i], gpu);
			if (!mori_root_read(root, id, sizeof(id), KFD_NODES "/%s/gpu_id",
					    nodes.names[i]))
				json_object_set(by_id, id, gpu);
		}
	}
	json_object_foreach(owners, number, gpu)
		read_links(root, number, owners);
	if (err)
		mori_fact_set_unread(facts, KFD_HIDDEN, KFD_NODES ": %s", strerror(-err));
	else
		mori_fact_set_int(facts, KFD_HIDDEN, hidden);
	mori_fact_set_bool(facts, KFD_LOADED, mori_root_exists(root, "/sys/module/amdgpu"));
	mori_fact_set_text(facts, KFD_ACCESS, mori_device_access(root, "/dev/kfd"));
	json_decref(owners);
}

void mori_collect_gpus(const struct mori_collection *node)
{
	json_t *gpus = mori_fact_set(node->facts, NODE_GPUS, json_array());
	MORI_AUTO_JSON json_t *by_id = json_object();
	bool any_amd = false;

	for (size_t i = 0; i < node->topo->gpu_count; i++) {
		describe_gpu(node, i, mori_json_append_object(gpus));
		any_amd |= node->topo->gpus[i]->vendor == MORI_PCI_AMD;
	}
	mori_collect_lost_gpus(node);
	if (!any_amd)
		return;
	read_kfd(node->root, gpus, node->facts, by_id);
	mori_collect_gpu_memory(node, by_id);
	mori_collect_gpu_readings(node);
}
