#include "cli/rules/devices.h"

struct mori_path mori_path_of(const json_t *node, const json_t *device)
{
	const char *address = mori_fact_text(device, DEVICE_PCI, NULL);
	struct mori_path path = { .length = 0 };
	json_t *function;

	while (address && path.length < MORI_MAX_PCI_DEPTH &&
	       (function = mori_node_pci(node, address))) {
		path.addresses[path.length] = address;
		path.functions[path.length++] = function;
		address = mori_fact_text(function, PCIE_PARENT, NULL);
	}
	return path;
}

int mori_path_find(const struct mori_path *path, const char *address)
{
	for (int i = 0; i < path->length; i++)
		if (mori_same(path->addresses[i], address))
			return i;
	return -1;
}

int mori_path_meets(const struct mori_path *path, const struct mori_path *other)
{
	for (int i = 1; i < path->length; i++)
		if (mori_path_find(other, path->addresses[i]) > 0)
			return i;
	return -1;
}

bool mori_has_hardware_nic(const json_t *node)
{
	mori_each_fact(nic, node, NODE_NICS)
		if (mori_fact_true(nic, NIC_FABRIC) && mori_fact(nic, DEVICE_PCI))
			return true;
	return false;
}

bool mori_is_of_fabric_model(const json_t *node, const json_t *nic)
{
	mori_each_fact(other, node, NODE_NICS)
		if (mori_fact_true(other, NIC_FABRIC) &&
		    mori_same_or_null(mori_fact_text(other, DEVICE_MODEL, NULL),
				      mori_fact_text(nic, DEVICE_MODEL, NULL)))
			return true;
	return false;
}

bool mori_gpu_serves_jobs(const struct mori_run *run, const json_t *node, const json_t *gpu)
{
	if (mori_list_has("vfio-pci,pci-stub", mori_fact_text(gpu, DEVICE_DRIVER, "none")))
		return false;
	if (!mori_fact_true(gpu, GPU_DISPLAY))
		return mori_has_hardware_nic(node) || !mori_fact_true(run->facts, RUN_TCP);
	mori_each_fact(other, node, NODE_GPUS)
		if (!mori_fact_true(other, GPU_DISPLAY))
			return false;
	return mori_has_hardware_nic(node);
}

bool mori_gpu_is_amd(const json_t *gpu)
{
	return mori_starts_with(mori_fact_text(gpu, DEVICE_MODEL, ""), "1002:");
}

bool mori_has_amd_gpu(const struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c)
		return true;
	return false;
}

const char *mori_advice_for(const struct mori_case *c, const char *host, const char *container,
			    const char *pod)
{
	const char *kind = mori_fact_text(c->node, HOST_CONTAINER, NULL);

	if (!kind || mori_same(kind, "apptainer"))
		return host;
	return mori_same(kind, "kubernetes") ? pod : container;
}

void mori_case_at_gpu(struct mori_case *c, const json_t *gpu)
{
	c->nic = NULL;
	c->gpu = gpu;
	c->device = mori_fact_text(gpu, DEVICE_PCI, NULL);
}

void mori_judge_pci_devices(struct mori_case *c, void (*judge)(struct mori_case *c))
{
	struct mori_path path;

	c->path = &path;
	mori_each_fact(nic, c->node, NODE_NICS) {
		path = mori_path_of(c->node, nic);
		mori_case_at_nic(c, c->node, nic);
		if (path.length && mori_fact_true(nic, NIC_FABRIC))
			judge(c);
	}
	mori_each_fact(gpu, c->node, NODE_GPUS) {
		path = mori_path_of(c->node, gpu);
		mori_case_at_gpu(c, gpu);
		if (path.length && mori_gpu_serves_jobs(c->run, c->node, gpu))
			judge(c);
	}
	c->path = NULL;
}
