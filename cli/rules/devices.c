#include "cli/rules/devices.h"

struct mori_path mori_path_of(const json_t *node, const json_t *device)
{
	const char *address = mori_json_text(device, "pci", NULL);
	struct mori_path path = { .length = 0 };
	json_t *function;

	while (address && path.length < MORI_MAX_PCI_DEPTH &&
	       (function = json_object_get(mori_json(node, "pci"), address))) {
		path.addresses[path.length] = address;
		path.functions[path.length++] = function;
		address = mori_json_text(function, "parent", NULL);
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

double mori_link_gbps(double gigatransfers, double lanes)
{
	return gigatransfers * lanes * (gigatransfers < 8 ? 0.8 : 128.0 / 130);
}

bool mori_has_hardware_nic(const json_t *node)
{
	mori_each(nic, mori_json(node, "nics"))
		if (mori_json_true(nic, "fabric") && mori_json(nic, "pci"))
			return true;
	return false;
}

bool mori_is_of_fabric_model(const json_t *node, const json_t *nic)
{
	mori_each(other, mori_json(node, "nics"))
		if (mori_json_true(other, "fabric") &&
		    mori_same_or_null(mori_json_text(other, "model", NULL),
				      mori_json_text(nic, "model", NULL)))
			return true;
	return false;
}

bool mori_gpu_serves_jobs(const struct mori_run *run, const json_t *node, const json_t *gpu)
{
	if (mori_list_has("vfio-pci,pci-stub", mori_json_text(gpu, "driver", "none")))
		return false;
	if (!mori_json_true(gpu, "display"))
		return mori_has_hardware_nic(node) || !mori_json_true(run->facts, "settings.tcp");
	mori_each(other, mori_json(node, "gpus"))
		if (!mori_json_true(other, "display"))
			return false;
	return mori_has_hardware_nic(node);
}

bool mori_gpu_is_amd(const json_t *gpu)
{
	return mori_starts_with(mori_json_text(gpu, "model", ""), "1002:");
}

bool mori_has_amd_gpu(const struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c) return true;
	return false;
}

const char *mori_advice_for(const struct mori_case *c, struct mori_advice advice)
{
	const char *container = mori_json_text(c->node, "host.container", NULL);

	if (!container || mori_same(container, "apptainer"))
		return advice.host;
	return mori_same(container, "kubernetes") ? advice.pod : advice.container;
}

void mori_case_at_gpu(struct mori_case *c, const json_t *gpu)
{
	c->nic = NULL;
	c->device = mori_json_text(gpu, "pci", NULL);
}

void mori_judge_pci_devices(struct mori_case *c,
			    void (*judge)(struct mori_case *c, const json_t *device,
					  const struct mori_path *path))
{
	mori_each(nic, mori_json(c->node, "nics")) {
		struct mori_path path = mori_path_of(c->node, nic);

		mori_case_at_nic(c, c->node, nic);
		if (path.length && mori_json_true(nic, "fabric"))
			judge(c, nic, &path);
	}
	mori_each(gpu, mori_json(c->node, "gpus")) {
		struct mori_path path = mori_path_of(c->node, gpu);

		mori_case_at_gpu(c, gpu);
		if (path.length && mori_gpu_serves_jobs(c->run, c->node, gpu))
			judge(c, gpu, &path);
	}
}
