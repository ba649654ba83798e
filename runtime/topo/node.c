#include <mori/node.h>
#include <stdlib.h>

#include "runtime/base/env.h"
#include "runtime/base/log.h"
#include "runtime/base/root.h"
#include "runtime/gpu/gpu.h"
#include "runtime/topo/quirks.h"
#include "runtime/topo/topo.h"

#define KFD_NODES "/sys/class/kfd/kfd/topology/nodes"
#define VERSION_KEY "gfx_target_version "

/* Such as 90402, or 0. In a container, the nodes of GPUs that it was not given cannot be read. */
static long first_gfx_version(const char *root)
{
	struct mori_names nodes;
	char properties[4096];
	long version = 0;

	mori_root_list(root, &nodes, KFD_NODES);
	for (size_t i = 0; i < nodes.count && version <= 0; i++) {
		const char *found;

		if (mori_root_read(root, properties, sizeof(properties), KFD_NODES "/%s/properties",
				   nodes.names[i]))
			continue;
		found = strstr(properties, VERSION_KEY);
		version = found ? strtol(found + strlen(VERSION_KEY), NULL, 10) : 0;
	}
	mori_names_free(&nodes);
	return version;
}

int mori_node_gpu_arch(const char *root, char arch[MORI_NODE_NAME_SIZE])
{
	char pci[16];
	long gfx;
	int capability, err = 0;

	if (!arch)
		return mori_log_error(EINVAL, "mori_node_gpu_arch: arch is NULL");
	root = root ? root : "";
	gfx = first_gfx_version(root);
	if (gfx > 0) {
		snprintf(arch, MORI_NODE_NAME_SIZE, "gfx%ld%lx%lx", gfx / 10000, gfx / 100 % 100,
			 gfx % 100);
	} else if (!*root && mori_gpu_count(MORI_DEVICE_CUDA, NULL, 0)) {
		err = mori_gpu_cuda_capability(0, &capability);
		if (!err)
			snprintf(arch, MORI_NODE_NAME_SIZE, "sm_%d", capability);
	} else if (mori_gpu_on_bus(root, pci)) {
		err = mori_log_error(ENODEV, "the GPU at %s has no driver that can be used", pci);
	} else {
		snprintf(arch, MORI_NODE_NAME_SIZE, "cpu");
	}
	return err;
}

static int count_fabric_nics(const struct mori_topo *topo, const struct mori_nic_quirks *vendor)
{
	int count = 0;

	for (size_t i = 0; i < topo->nic_count; i++)
		count += !topo->nics[i].incidental && mori_nic_quirks_of(&topo->nics[i]) == vendor;
	return count;
}

int mori_node_nic_type(const char *root, char type[MORI_NODE_NAME_SIZE])
{
	const struct mori_topo_config config = { root ? root : "",
						 mori_env_text("MORI_RDMA_DEVICES") };
	const struct mori_nic_quirks *commonest = NULL;
	int most = 0;
	struct mori_topo topo;
	int err = type ? mori_topo_read(&config, &topo)
		       : mori_log_error(EINVAL, "mori_node_nic_type: type is NULL");

	if (err)
		return err;
	for (size_t i = 0; i < topo.nic_count; i++) {
		const struct mori_nic_quirks *vendor = mori_nic_quirks_of(&topo.nics[i]);
		int count = count_fabric_nics(&topo, vendor);

		/* In a tie, the earlier row of the table wins. */
		if (count > most || (count && count == most && vendor < commonest)) {
			commonest = vendor;
			most = count;
		}
	}
	mori_topo_free(&topo);
	snprintf(type, MORI_NODE_NAME_SIZE, "%s", commonest ? commonest->name : "none");
	return 0;
}
