/* The GPUs on the PCI bus, and what KFD, the compute driver, makes of them. */
#include <stdlib.h>

#include "cli/collect/access.h"
#include "cli/collect/node.h"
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
	char *path = mori_format("/dev/dri/renderD%lu", minor);

	/* One usable partition makes the GPU usable. */
	if (!mori_json_is(gpu, "device_access", "ok")) {
		mori_json_set_text(gpu, "device_node", path);
		mori_json_set_text(gpu, "device_access", mori_device_access(root, path));
	}
	free(path);
}

static void find_render_node(const char *root, const struct mori_pci *function, json_t *gpu)
{
	struct mori_names names;

	mori_root_list(root, &names, "%s/drm", function->path);
	for (size_t i = 0; i < names.count; i++)
		if (mori_starts_with(names.names[i], "renderD"))
			describe_render_node(
				root, strtoul(names.names[i] + strlen("renderD"), NULL, 10), gpu);
	mori_names_free(&names);
}

static void describe_gpu(const struct mori_collection *node, size_t index, json_t *gpu)
{
	const struct mori_topo *topo = node->topo;
	const struct mori_nic *own = mori_topo_nic_of_gpu(topo, index);
	const struct mori_pci *function = topo->gpus[index];
	json_t *near = mori_json_add_array(gpu, "near");

	mori_json_set_text(gpu, "pci", function->address);
	mori_json_set_format(gpu, "model", "%04x:%04x", function->vendor, function->device);
	mori_json_set_text(gpu, "driver", function->driver[0] ? function->driver : NULL);
	mori_json_set_int(gpu, "numa", function->numa);
	mori_json_set_bool(gpu, "display", function->class_code >> 8 == CLASS_VGA);
	mori_json_set_text(gpu, "nic", own ? own->name : NULL);
	for (size_t i = 0; i < topo->nic_count; i++)
		if (topo->nics[i].pci && mori_pci_closeness(function, topo->nics[i].pci))
			json_array_append_new(near, mori_json_new_text(topo->nics[i].name));
	if (function->vendor != MORI_PCI_AMD)
		return;
	mori_json_read_int(gpu, "vram", node->root, "%s/mem_info_vram_total", function->path);
	mori_json_read_int(gpu, "visible_vram", node->root, "%s/mem_info_vis_vram_total",
			   function->path);
	mori_json_read_text(gpu, "partitioning", node->root, "%s/current_compute_partition",
			    function->path);
	find_render_node(node->root, function, gpu);
}

static json_t *gpu_of_kfd_node(json_t *gpus, const char *properties)
{
	unsigned long long location = property(properties, "location_id");
	char *slot = mori_format("%04llx:%02llx:%02llx.", property(properties, "domain"),
				 location >> 8, location >> 3 & 0x1f);
	json_t *found = NULL;

	/* A partition's number takes the function's place, so an exact match only breaks a tie. */
	mori_each(gpu, gpus) {
		const char *address = mori_json_text(gpu, "pci", "");

		if (mori_starts_with(address, slot) &&
		    (!found || address[strlen(slot)] == '0' + (int)(location & 7)))
			found = gpu;
	}
	free(slot);
	return found;
}

static void add_partition(const char *root, const char *properties, json_t *gpu)
{
	mori_json_set_int(gpu, "partitions", mori_json_int(gpu, "partitions", 0) + 1);
	mori_json_set_int(gpu, "gfx", (long)property(properties, "gfx_target_version"));
	if (property(properties, "hive_id"))
		mori_json_set_format(gpu, "hive", "%llx", property(properties, "hive_id"));
	if (!mori_json(gpu, "xgmi"))
		mori_json_add_array(gpu, "xgmi");
	describe_render_node(root, property(properties, "drm_render_minor"), gpu);
}

/* ROCm counts the partitions whose render nodes open, in KFD's order. */
static void add_device(const char *root, const char *properties, json_t *devices)
{
	char *path = mori_format("/dev/dri/renderD%llu", property(properties, "drm_render_minor"));
	unsigned long long id = property(properties, "unique_id");

	if (!strcmp(mori_device_access(root, path), "ok"))
		json_array_append_new(devices,
				      id ? json_sprintf("GPU-%016llx", id) : json_string(""));
	free(path);
}

/* @owners maps KFD's node numbers to GPUs. */
static void read_links(const char *root, const char *number, json_t *owners)
{
	json_t *gpu = json_object_get(owners, number), *peers = mori_json(gpu, "xgmi");
	struct mori_names links;
	char text[1024], other[32];

	mori_root_list(root, &links, KFD_NODES "/%s/io_links", number);
	for (size_t i = 0; i < links.count; i++) {
		json_t *peer;

		mori_root_read(root, text, sizeof(text), KFD_NODES "/%s/io_links/%s/properties",
			       number, links.names[i]);
		snprintf(other, sizeof(other), "%llu", property(text, "node_to"));
		peer = json_object_get(owners, other);
		if (peer && peer != gpu && property(text, "type") == XGMI_LINK &&
		    !mori_json_find(peers, "", mori_json_text(peer, "pci", "")))
			json_array_append(peers, mori_json(peer, "pci"));
	}
	mori_names_free(&links);
}

static void read_kfd(const char *root, json_t *gpus, json_t *kfd)
{
	json_t *owners = json_object(), *devices = mori_json_add_array(kfd, "devices"), *gpu;
	struct mori_names nodes;
	int err = mori_root_list(root, &nodes, KFD_NODES), hidden = 0;
	const char *number;
	char text[4096];

	for (size_t i = 0; i < nodes.count; i++) {
		/* The kernel refuses to describe a GPU that our device cgroup does not allow. */
		if (mori_root_read(root, text, sizeof(text), KFD_NODES "/%s/properties",
				   nodes.names[i])) {
			hidden++;
		} else if (property(text, "simd_count") && (gpu = gpu_of_kfd_node(gpus, text))) {
			add_partition(root, text, gpu);
			add_device(root, text, devices);
			json_object_set(owners, nodes.names[i], gpu);
		}
	}
	json_object_foreach(owners, number, gpu)
		read_links(root, number, owners);
	if (err)
		mori_json_set_unread(kfd, "hidden", KFD_NODES ": %s", strerror(-err));
	else
		mori_json_set_int(kfd, "hidden", hidden);
	mori_json_set_bool(kfd, "loaded", mori_root_exists(root, "/sys/module/amdgpu"));
	mori_json_set_text(kfd, "device_access", mori_device_access(root, "/dev/kfd"));
	mori_names_free(&nodes);
	json_decref(owners);
}

void mori_collect_gpus(const struct mori_collection *node)
{
	json_t *gpus = mori_json_add_array(node->facts, "gpus");
	bool any_amd = false;

	for (size_t i = 0; i < node->topo->gpu_count; i++) {
		describe_gpu(node, i, mori_json_append_object(gpus));
		any_amd |= node->topo->gpus[i]->vendor == MORI_PCI_AMD;
	}
	if (any_amd)
		read_kfd(node->root, gpus, mori_json_add_object(node->facts, "kfd"));
}
