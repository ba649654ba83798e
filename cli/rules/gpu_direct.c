/* The software between a NIC and a GPU's memory: ROCm, amdgpu, and the kernel's build. */
#include "cli/rules/devices.h"
#include "runtime/base/env.h"
#include "runtime/topo/quirks.h"
#include "vendors/vendor.h"

#define FIRST_KERNEL_WITH_RDMA_DMABUF "5.12"
#define FIRST_KERNEL_THAT_PINS_IN_VRAM "6.15"
#define SMALL_PAGE 4096
#define IPC_MODE "HSA_ENABLE_IPC_MODE_LEGACY"

static bool is_between(const char *version, const char *first, const char *last)
{
	return mori_version_compare(version, first) >= 0 &&
	       mori_version_compare(version, last) <= 0;
}

static void rocm_knows_the_gpus(struct mori_case *c)
{
	static const struct {
		long gfx;
		const char *name, *first_rocm;
	} targets[] = { { 90402, "gfx942", "6.0" }, { 90500, "gfx950", "7.0" } };
	const char *rocm = mori_fact_text(c->node, SOFTWARE_ROCM, NULL);

	if (!mori_has_amd_gpu(c))
		return;
	if (!rocm) {
		mori_info(c, "no ROCm is installed here (%s), so jobs must bring their own",
			  mori_fact_why(c->node, SOFTWARE_ROCM));
		return;
	}
	mori_pass(c, "ROCm %s", rocm);
	mori_each_amd_gpu(gpu, c) {
		for (size_t i = 0; i < ARRAY_SIZE(targets); i++) {
			if (mori_fact_int(gpu, GPU_GFX, -1) != targets[i].gfx ||
			    mori_version_compare(rocm, targets[i].first_rocm) >= 0)
				continue;
			mori_warn(c, "ROCm %s is older than these GPUs (%s)", rocm,
				  targets[i].name);
			mori_fix(c, "install ROCm %s or later, or run jobs in an image that has it",
				 targets[i].first_rocm);
		}
	}
}

static bool registers_through_dmabuf(const json_t *node)
{
	bool asked = false;

	mori_parse_bool(mori_node_env(node, "MORI_ENABLE_DMABUF_REG", "0"), &asked);
	return asked || !mori_fact_true(node, SOFTWARE_PEER_MEMORY);
}

static void driver_counts_memory_once(struct mori_case *c)
{
	const char *driver = mori_fact_text(c->node, SOFTWARE_AMDGPU, NULL);
	const char *kernel = mori_fact_text(c->node, HOST_KERNEL, "0");
	bool in_tree = mori_same(driver, "in-tree"), always, with_dmabuf;

	if (!driver || !mori_has_amd_gpu(c))
		return;
	always = in_tree ? is_between(kernel, "6.9", "7.3.3") &&
				   !is_between(kernel, "6.18.63", "6.18")
			 : is_between(driver, "6.18.4", "7.1.9") &&
				   mori_version_compare(driver, "6.19.14.31400101");
	with_dmabuf = !in_tree && is_between(driver, "6.14.14", "6.16.13");
	if (always || (with_dmabuf && registers_through_dmabuf(c->node)))
		mori_warn(c, "amdgpu %s%s%s counts GPU memory twice once it is registered for RDMA",
			  driver, in_tree ? " of Linux " : "", in_tree ? kernel : "");
	else if (with_dmabuf)
		mori_info(c,
			  "amdgpu %s counts GPU memory twice if it is registered through dma-buf; "
			  "here peer memory comes first",
			  driver);
	else
		mori_pass(c, "amdgpu %s has no known fault", driver);
}

static void gpu_memory_can_be_registered(struct mori_case *c)
{
	const char *kernel = mori_fact_text(c->node, HOST_KERNEL, "0");

	if (!mori_has_amd_gpu(c) || !mori_has_hardware_nic(c->node) ||
	    !mori_fact(c->node, SOFTWARE_AMDGPU))
		return;
	if (mori_fact_true(c->node, SOFTWARE_PEER_MEMORY))
		mori_pass(c, "the kernel has peer memory");
	else if (mori_version_compare(kernel, FIRST_KERNEL_WITH_RDMA_DMABUF) >= 0 &&
		 mori_fact_true(c->node, SOFTWARE_P2PDMA) &&
		 mori_fact_true(c->node, SOFTWARE_MOVE_NOTIFY))
		mori_info(c,
			  "no peer memory was found, so GPU memory is registered through dma-buf");
	else if (mori_known(c, c->node, SOFTWARE_PEER_MEMORY, "whether there is peer memory") &&
		 (mori_fact_false(c->node, SOFTWARE_P2PDMA) ||
		  mori_known(c, c->node, SOFTWARE_MOVE_NOTIFY,
			     "whether dma-buf can replace peer memory")))
		mori_warn(c,
			  "no peer memory was found, and Linux %s was not built to use dma-buf in "
			  "its place",
			  kernel);
}

static const struct mori_nic_quirks *quirks_of(const json_t *nic)
{
	return mori_nic_quirks_of_vendor(strtol(mori_fact_text(nic, DEVICE_MODEL, ""), NULL, 16));
}

static void page_table_holds_host_memory(struct mori_case *c)
{
	uint64_t entries = 0;

	mori_each_fabric_nic(nic, c->node)
		entries = MAX(entries, quirks_of(nic)->page_table_entries);
	if (!entries ||
	    !mori_known(c, c->node, SOFTWARE_HUGE_PAGES, "whether there are huge pages"))
		return;
	if (mori_fact_is(c->node, SOFTWARE_HUGE_PAGES, "always"))
		mori_pass(c, "private host memory gets transparent huge pages");
	else
		mori_info(
			c,
			"transparent huge pages are set to %s, and each NIC registers only about %d GiB of small pages for all processes together",
			mori_fact_text(c->node, SOFTWARE_HUGE_PAGES, ""),
			(int)(entries * SMALL_PAGE >> 30));
}

static void dmabuf_stays_on_the_gpu(struct mori_case *c)
{
	const char *kernel = mori_fact_text(c->node, HOST_KERNEL, NULL);

	if (!mori_has_amd_gpu(c) || !mori_fact_is(c->node, SOFTWARE_AMDGPU, "in-tree") ||
	    mori_fact_true(c->node, SOFTWARE_PEER_MEMORY) || !quirks_of(c->nic)->pins_dmabuf ||
	    !mori_known(c, c->node, HOST_KERNEL, "the kernel's release"))
		return;
	if (mori_version_compare(kernel, FIRST_KERNEL_THAT_PINS_IN_VRAM) >= 0)
		mori_pass(c, "amdgpu can pin a dma-buf in GPU memory");
	else
		mori_warn(
			c,
			"its driver pins dma-bufs, and the amdgpu of Linux %s moves those to host memory",
			kernel);
}

static void processes_can_share_gpu_memory(struct mori_case *c)
{
	const char *mode = mori_node_env(c->node, IPC_MODE, NULL);

	if (!mori_has_amd_gpu(c) || !mori_fact(c->node, SOFTWARE_AMDGPU))
		return;
	if (!mori_fact_is(c->node, SOFTWARE_AMDGPU, "in-tree"))
		mori_pass(c, "amdgpu-dkms has both of ROCm's IPC modes");
	else if (mori_same(mode, "0"))
		mori_pass(c, "GPU memory is shared through dma-buf");
	else if (mode)
		mori_fail(c, IPC_MODE "=%s needs ioctls that the kernel's own amdgpu lacks", mode);
	else
		mori_info(c, "with the kernel's own amdgpu, most ROCm releases need " IPC_MODE
			     "=0; mori sets it, "
			     "but too late where PyTorch or RCCL starts HIP first");
}

static void kernel_is_built_for_peers(struct mori_case *c)
{
	static const enum mori_fact options[] = { SOFTWARE_P2PDMA, SOFTWARE_MOVE_NOTIFY };
	MORI_AUTO_TEXT struct mori_text missing = { 0 };

	if (!mori_has_amd_gpu(c))
		return;
	for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
		const char *name = mori_fact_key(options[i]);

		if (mori_fact_false(c->node, options[i]))
			mori_text_item(&missing, " and ", "%s", name);
		else if (!mori_known(c, c->node, options[i], name) &&
			 mori_fact(c->node, HOST_CONTAINER))
			mori_fix(c, "start the container with -v /boot:/boot:ro");
	}
	if (missing.length)
		mori_warn(c, "the kernel lacks %s; a host can be fine without", missing.data);
	else
		mori_pass(c, "the kernel has CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY");
}

static void nic_has_atomics(struct mori_case *c)
{
	if (mori_fact_true(c->nic, NIC_ATOMICS))
		mori_pass(c, "it has RDMA atomics");
	else if (mori_fact_false(c->nic, NIC_ATOMICS))
		mori_info(c, "it has no RDMA atomics, so a job that asks for them gets errno 22");
}

const struct mori_rule mori_gpu_direct_rules[] = {
	{ "gpu.rocm", MORI_PER_NODE, rocm_knows_the_gpus,
	  "a ROCm that is older than the GPU has no code for it", "install a newer ROCm" },
	{ "gpu.amdgpu", MORI_PER_NODE, driver_counts_memory_once,
	  "with some drivers, allocations fail after the first transfer although GPU memory is free",
	  "keep other use plus twice the registered size within GPU memory, or install amdgpu "
	  "6.19.14.31400101 (in-tree: Linux 6.18.63 or 7.3.4) and reboot " MORI_ENDS_JOBS },
	{ "gpu.peer_memory", MORI_PER_NODE, gpu_memory_can_be_registered,
	  "without peer memory or dma-buf, a server starts and then dies at its first KV transfer",
	  "try it with 'mori bench-io --backend rdma --mem-type gpu'; if that fails, install amdgpu-dkms after the "
	  "NIC's own drivers, or a kernel built for dma-buf, and reboot " MORI_ENDS_JOBS },
	{ "gpu.dmabuf", MORI_PER_NIC, dmabuf_stays_on_the_gpu,
	  "registering would move a heap or a KV cache to host memory, so mori refuses to",
	  "try it with 'mori bench-io --backend rdma --mem-type gpu'; if that fails, install amdgpu-dkms or Linux " FIRST_KERNEL_THAT_PINS_IN_VRAM
	  ", and reboot " MORI_ENDS_JOBS },
	{ "gpu.ipc", MORI_PER_NODE, processes_can_share_gpu_memory,
	  "without IPC, a job of several ranks does not start, and transfers within a node take the network",
	  "export " IPC_MODE "=0" },
	{ "gpu.kernel_config", MORI_PER_NODE, kernel_is_built_for_peers,
	  "without these options, memory shared between GPUs can land in host memory, ten times slower",
	  "measure with 'mori bench-ep'; if it is slow, install a kernel that has both options and "
	  "reboot " MORI_ENDS_JOBS },
	{ "nic.page_table", MORI_PER_NODE, page_table_holds_host_memory,
	  "a Pensando NIC has one page table for all MRs, and registering gives errno 22 once it is full",
	  "if jobs register more host memory than that, allocate it in huge pages" },
	{ "nic.atomics", MORI_PER_NIC, nic_has_atomics,
	  "some libraries signal with RDMA atomics, or ask for them on every MR" },
	{ 0 },
};
