/* Whether every GPU is there, may be used, and reaches the others. */
#include "cli/rules/gpus.h"

#include "cli/rules/xgmi.h"

/* MI300X, MI308X, MI325X, MI350X and MI355X */
#define BOARD_MODELS "1002:74a1, 1002:74a2, 1002:74a5, 1002:75a0, 1002:75a3"

bool mori_gpu_is_board_model(const json_t *gpu)
{
	return mori_list_has(BOARD_MODELS, mori_fact_text(gpu, DEVICE_MODEL, "?"));
}

bool mori_gpu_is_on_board(const struct mori_case *c, const json_t *gpu)
{
	return !mori_fact_true(c->node, HOST_VIRTUAL_MACHINE) && mori_gpu_is_board_model(gpu);
}

int mori_count_on_board(const struct mori_case *c)
{
	int count = 0;

	mori_each_fact(gpu, c->node, NODE_GPUS)
		count += mori_gpu_is_on_board(c, gpu);
	return count;
}

static long count_serving(const struct mori_case *c)
{
	long count = 0;

	mori_each_fact(gpu, c->node, NODE_GPUS)
		count += mori_gpu_serves_jobs(c->run, c->node, gpu);
	return count;
}

bool mori_nic_lost_gpu(const struct mori_case *c, const json_t *nic)
{
	const char *name = mori_fact_text(nic, NIC_NAME, "?");
	long expected = mori_fact_int(c->run->facts, RUN_EXPECT_GPUS, MORI_BOARD_SIZE);
	int on_board;

	/* In a node that has all its GPUs, a further NIC is for storage. */
	if ((long)json_array_size(mori_fact(c->node, NODE_GPUS)) >= expected ||
	    mori_fact_true(c->node, HOST_VIRTUAL_MACHINE) || !mori_is_of_fabric_model(c->node, nic))
		return false;
	if (mori_json_find(mori_fact(c->node, NODE_NICS_WITHOUT_GPU), "", name))
		return true;
	/* A switch that had two GPUs still has one, so there the NIC is only left over. */
	on_board = mori_count_on_board(c);
	return on_board && on_board < MORI_BOARD_SIZE && mori_fact_true(nic, NIC_FABRIC) &&
	       mori_fact_is(c->node, CHOICE_BASIS, "nearest") &&
	       mori_count_fabric_functions(c->node) == MORI_BOARD_SIZE &&
	       !mori_fact_find(c->node, NODE_GPUS, GPU_NIC, name);
}

static void driver_is_bound(struct mori_case *c)
{
	bool any_bound = false;

	mori_each_amd_gpu(gpu, c)
		any_bound |= mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu");
	if (mori_has_amd_gpu(c) && !any_bound && !mori_fact_true(c->node, KFD_LOADED)) {
		mori_fail(c, "the GPU driver amdgpu is not loaded");
		mori_fix(c, "on the host: sudo modprobe amdgpu");
		return;
	}
	mori_each_amd_gpu(gpu, c) {
		mori_case_at_gpu(c, gpu);
		if (mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu"))
			mori_pass(c, "amdgpu drives it");
		else
			mori_fail(c, "amdgpu is loaded, but did not take this GPU");
	}
}

static int count_nics_without_gpu(const struct mori_case *c)
{
	int count = 0;

	mori_each_fact(nic, c->node, NODE_NICS)
		count += mori_nic_lost_gpu(c, nic);
	return count;
}

static void count_on_bus(struct mori_case *c)
{
	long expected = mori_fact_int(c->run->facts, RUN_EXPECT_GPUS, -1), count = count_serving(c);
	int on_board = mori_count_on_board(c), left_over = count_nics_without_gpu(c);

	if (expected >= 0 && count != expected)
		mori_fail(c, "%ld GPUs are on the PCI bus, but the profile expects %ld", count,
			  expected);
	else if (expected < 0 && on_board > MORI_BOARD_SIZE / 2 && on_board < MORI_BOARD_SIZE)
		mori_fail(c, "%d GPUs are on the PCI bus, but their model comes %d to a board",
			  on_board, MORI_BOARD_SIZE);
	else if (expected < 0 && left_over && (on_board || !count))
		mori_fail(c, "%ld GPU%s on the PCI bus, and %d NIC%s lost theirs", count,
			  count == 1 ? " is" : "s are", left_over,
			  left_over == 1 ? " has" : "s have");
	else if (count)
		mori_pass(c, "%ld GPU%s on the PCI bus", count, count == 1 ? " is" : "s are");
	if (expected >= 0 && count > expected)
		mori_fix(c, "correct EXPECT_GPUS in the profile");
}

static bool is_out_of_reach(const json_t *gpu)
{
	return mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu") && !mori_fact(gpu, GPU_PARTITIONS) &&
	       !mori_fact_is(gpu, DEVICE_ACCESS, "ok");
}

static long most_partitions(const struct mori_case *c, const json_t *like)
{
	long most = 0;

	mori_each_amd_gpu(gpu, c)
		if (mori_fact_same(gpu, like, GPU_PARTITIONING) &&
		    mori_fact_same(gpu, like, DEVICE_MODEL))
			most = MAX(most, mori_fact_count(gpu, GPU_PARTITIONS));
	return most;
}

static void kfd_has_them_all(struct mori_case *c)
{
	/* KFD hides the GPUs that a device cgroup withholds, and their render nodes do not open. */
	long hidden = MAX(mori_fact_int(c->node, KFD_HIDDEN, -1), 0), unexplained = hidden;
	bool container = mori_fact(c->node, HOST_CONTAINER);

	mori_each_amd_gpu(gpu, c)
		unexplained -= is_out_of_reach(gpu);
	mori_each_amd_gpu(gpu, c) {
		long partitions = mori_fact_count(gpu, GPU_PARTITIONS);

		mori_case_at_gpu(c, gpu);
		if (partitions && partitions < most_partitions(c, gpu))
			mori_info(
				c,
				"KFD shows only %ld of its %ld partitions: the rest were withheld, or the kernel has no render node left for them",
				partitions, most_partitions(c, gpu));
		else if (partitions > 1)
			mori_pass(c, "KFD shows it as %ld partitions", partitions);
		else if (partitions)
			mori_pass(c, "KFD shows it");
		else if (is_out_of_reach(gpu) && (container || hidden-- > 0))
			mori_info(c, "it was not given to this container or job");
		else if (mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu") && unexplained-- > 0)
			mori_unknown(c,
				     "KFD has a node that cannot be read, which may be this GPU");
		else
			mori_fail(
				c,
				"it is on the PCI bus, but missing from KFD, so ROCm has no such GPU");
	}
}

static void advise_access(struct mori_case *c, const char *access)
{
	const char *scheduler = "ask the scheduler for GPUs, as with: srun --gpus-per-node=8";
	const char *group = mori_advice_for(
		c, "sudo usermod -a -G render,video \"$USER\"  # then log in again",
		"start the container with --group-add \"$(stat -c %g /dev/kfd)\"",
		"add the group of the host's /dev/kfd to the pod's supplementalGroups");
	const char *device =
		mori_advice_for(c, mori_same(access, "blocked") ? scheduler : c->rule->fix,
				"start the container with --device /dev/kfd --device /dev/dri",
				"ask for amd.com/gpu in the pod's limits");

	mori_fix(c, "%s", mori_same(access, "forbidden") ? group : device);
}

static void nodes_open(struct mori_case *c)
{
	const char *kfd = mori_fact_text(c->node, KFD_ACCESS, "absent");
	bool any_usable = false, container = mori_fact(c->node, HOST_CONTAINER);

	if (!mori_has_amd_gpu(c))
		return;
	if (strcmp(kfd, "ok")) {
		mori_fail(c, "/dev/kfd is %s for this user", kfd);
		advise_access(c, kfd);
		return;
	}
	mori_each_amd_gpu(gpu, c)
		any_usable |= mori_fact_is(gpu, DEVICE_ACCESS, "ok");
	mori_each_amd_gpu(gpu, c) {
		const char *access = mori_fact_text(gpu, DEVICE_ACCESS, "absent");
		bool withheld =
			!strcmp(access, "blocked") || (container && !strcmp(access, "absent"));

		mori_case_at_gpu(c, gpu);
		if (!strcmp(access, "ok")) {
			mori_pass(c, "/dev/kfd and its render node can be opened");
		} else if (!withheld || !any_usable) {
			mori_fail(c, "its render node in /dev/dri is %s for this user", access);
			advise_access(c, access);
		}
	}
}

static bool should_be_linked(const struct mori_case *c, const json_t *a, const json_t *b)
{
	return a != b && mori_fact(a, GPU_XGMI) && mori_fact(b, GPU_XGMI) &&
	       (mori_fact_same(a, b, GPU_HIVE) ||
		(mori_gpu_is_on_board(c, a) && mori_gpu_is_on_board(c, b)));
}

static bool lacks_link(const struct mori_case *c, const json_t *a, const json_t *b)
{
	return should_be_linked(c, a, b) &&
	       (!mori_json_find(mori_fact(a, GPU_XGMI), "", mori_fact_text(b, DEVICE_PCI, "")) ||
		!mori_json_find(mori_fact(b, GPU_XGMI), "", mori_fact_text(a, DEVICE_PCI, "")));
}

static int count_missing_links(const struct mori_case *c, const json_t *gpu)
{
	int count = 0;

	mori_each_amd_gpu(other, c)
		count += lacks_link(c, gpu, other);
	return count;
}

/* Returns whether several GPUs should be linked and none is, which is one fault of the node. */
static bool report_no_xgmi(struct mori_case *c)
{
	int unlinked = 0;

	mori_each_amd_gpu(gpu, c) {
		if (json_array_size(mori_fact(gpu, GPU_XGMI)))
			return false;
		unlinked += count_missing_links(c, gpu) > 0;
	}
	if (!unlinked)
		return false;
	mori_fail(c, "none of its %d GPUs has an xGMI link", unlinked);
	if (mori_list_has(mori_fact_text(c->node, SOFTWARE_BOOT_OPTIONS, ""),
			  "amdgpu.use_xgmi_p2p=0"))
		mori_fix(
			c,
			"take amdgpu.use_xgmi_p2p=0 off the kernel command line and reboot " MORI_ENDS_JOBS);
	else
		mori_fix(
			c,
			"see that /sys/module/amdgpu/parameters/use_xgmi_p2p is 1; if it is, " MORI_POWER_CYCLE);
	return true;
}

static void xgmi_is_whole(struct mori_case *c)
{
	MORI_AUTO_FREE int *missing = NULL;

	if (report_no_xgmi(c))
		return;
	missing = mori_alloc(json_array_size(mori_fact(c->node, NODE_GPUS)), sizeof(*missing));
	mori_each_amd_gpu(gpu, c)
		missing[gpu_index] = count_missing_links(c, gpu);
	mori_each_amd_gpu(gpu, c) {
		int own = missing[gpu_index], peers = 0;
		MORI_AUTO_TEXT struct mori_text lost = { 0 };

		mori_case_at_gpu(c, gpu);
		mori_each_amd_gpu(other, c) {
			peers += should_be_linked(c, gpu, other);
			/* The end that lost more links is the one at fault. */
			if (lacks_link(c, gpu, other) && own >= missing[other_index])
				mori_text_item(&lost, ", ", "%s",
					       mori_fact_text(other, DEVICE_PCI, "?"));
		}
		if (lost.length)
			mori_fail(c, "it has no xGMI link to %s", lost.data);
		else if (peers)
			mori_pass(c, "xGMI links it to %d other GPU%s", peers - own,
				  peers - own == 1 ? "" : "s");
	}
}

static void memory_is_reachable(struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c) {
		long total, visible;

		mori_case_at_gpu(c, gpu);
		if (!mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu") ||
		    !mori_known_int(c, gpu, GPU_VRAM, "the size of its memory", &total) ||
		    !mori_known_int(c, gpu, GPU_VISIBLE_VRAM, "the size of its BAR", &visible))
			continue;
		/* Firmware keeps a little for itself. */
		if (visible < total - total / 10)
			mori_fail(c, "NICs can reach only %ld MiB of its %ld MiB", visible >> 20,
				  total >> 20);
		else
			mori_pass(c, "NICs can reach all of its %ld GiB", total >> 30);
	}
}

const struct mori_rule mori_gpu_rules[] = {
	{ "gpu.driver", MORI_PER_NODE, driver_is_bound, "a GPU without its driver runs nothing",
	  MORI_POWER_CYCLE, "kernel.gpu,pcie.present" },
	{ "gpu.count", MORI_PER_NODE, count_on_bus,
	  "a job that expects eight GPUs does not start on seven",
	  MORI_POWER_CYCLE "; if it is built this way, set EXPECT_GPUS in the profile" },
	{ "gpu.kfd", MORI_PER_NODE, kfd_has_them_all, "ROCm uses only the GPUs that KFD shows",
	  MORI_POWER_CYCLE, "gpu.driver,kernel.gpu,pcie.present" },
	{ "gpu.access", MORI_PER_NODE, nodes_open,
	  "a process that cannot open /dev/kfd and a render node finds no GPU",
	  "on the host: sudo udevadm trigger --subsystem-match=kfd --subsystem-match=drm",
	  "gpu.driver,gpu.kfd" },
	{ "gpu.xgmi", MORI_PER_NODE, xgmi_is_whole,
	  "expert-parallel kernels write straight into the other GPUs' memory", MORI_POWER_CYCLE,
	  "kernel.gpu" },
	{ "gpu.xgmi_state", MORI_PER_NODE, mori_judge_xgmi_state,
	  "traffic between two GPUs stops, or takes a slow way round, when their link is down",
	  MORI_POWER_CYCLE "; if it stays down, have the GPU or its board replaced",
	  "gpu.count,gpu.xgmi,kernel.gpu" },
	{ "gpu.xgmi_width", MORI_PER_NODE, mori_judge_xgmi_width,
	  "the slowest xGMI link sets the pace of every collective in the node",
	  MORI_POWER_CYCLE "; if it stays slow, have the GPU or its board replaced", "kernel.gpu" },
	{ "gpu.bar", MORI_PER_NODE, memory_is_reachable,
	  "GPU memory outside the BAR cannot be registered for RDMA",
	  "enable above-4G decoding and resizable BAR in the BIOS, and reboot " MORI_ENDS_JOBS,
	  "kernel.gpu" },
	{ 0 },
};
