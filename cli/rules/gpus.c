/* Whether every GPU is there, may be used, and reaches the others. */
#include <stdlib.h>

#include "cli/rules/devices.h"

/*
 * MI300X, MI308X, MI325X, MI350X and MI355X come eight to a board, each linked to all the others.
 */
#define BOARD_MODELS "1002:74a1, 1002:74a2, 1002:74a5, 1002:75a0, 1002:75a3"
#define BOARD_SIZE 8
#define POWER_CYCLE                                                                                \
	"read the kernel log with 'sudo mori diagnose', then power cycle the node through its "    \
	"BMC " MORI_ENDS_JOBS

static bool is_on_board(const struct mori_case *c, const json_t *gpu)
{
	return !mori_json_true(c->node, "host.virtual_machine") &&
	       mori_list_has(BOARD_MODELS, mori_json_text(gpu, "model", "?"));
}

static void driver_is_bound(struct mori_case *c)
{
	bool any_bound = false;

	mori_each_amd_gpu(gpu, c) any_bound |= mori_json_is(gpu, "driver", "amdgpu");
	if (mori_has_amd_gpu(c) && !any_bound && !mori_json_true(c->node, "kfd.loaded")) {
		mori_fail(c, "the GPU driver amdgpu is not loaded");
		mori_fix(c, "on the host: sudo modprobe amdgpu");
		return;
	}
	mori_each_amd_gpu(gpu, c)
	{
		mori_case_at_gpu(c, gpu);
		if (mori_json_is(gpu, "driver", "amdgpu"))
			mori_pass(c, "amdgpu drives it");
		else
			mori_fail(c, "amdgpu is loaded, but did not take this GPU");
	}
}

static void count_on_bus(struct mori_case *c)
{
	long expected = mori_json_int(c->run->facts, "profile.values.EXPECT_GPUS", -1), count = 0;
	long on_board = 0;

	mori_each(gpu, mori_json(c->node, "gpus")) {
		count += mori_gpu_serves_jobs(c->run, c->node, gpu);
		on_board += is_on_board(c, gpu);
	}
	if (expected >= 0 && count != expected)
		mori_fail(c, "%ld GPUs are on the PCI bus, but the profile expects %ld", count,
			  expected);
	else if (expected < 0 && on_board > BOARD_SIZE / 2 && on_board < BOARD_SIZE)
		mori_fail(c, "%ld GPUs are on the PCI bus, but their model comes %d to a board",
			  on_board, BOARD_SIZE);
	else if (count)
		mori_pass(c, "%ld GPU%s on the PCI bus", count, count == 1 ? " is" : "s are");
	if (expected >= 0 && count > expected)
		mori_fix(c, "correct EXPECT_GPUS in the profile");
}

static bool is_out_of_reach(const json_t *gpu)
{
	return mori_json_is(gpu, "driver", "amdgpu") && !mori_json(gpu, "partitions") &&
	       !mori_json_is(gpu, "device_access", "ok");
}

static long most_partitions(const struct mori_case *c, const json_t *like)
{
	long most = 0;

	mori_each_amd_gpu(gpu,
			  c) if (mori_json_is(gpu, "partitioning",
					      mori_json_text(like, "partitioning", NULL)) &&
				 mori_json_is(gpu, "model", mori_json_text(like, "model", NULL)))
		most = MAX(most, mori_json_int(gpu, "partitions", 0));
	return most;
}

static void kfd_has_them_all(struct mori_case *c)
{
	/* KFD hides the GPUs that a device cgroup withholds, and their render nodes do not open. */
	long hidden = MAX(mori_json_int(c->node, "kfd.hidden", 0), 0), unexplained = hidden;
	bool container = mori_json(c->node, "host.container");

	mori_each_amd_gpu(gpu, c) unexplained -= is_out_of_reach(gpu);
	mori_each_amd_gpu(gpu, c)
	{
		long partitions = mori_json_int(gpu, "partitions", 0);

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
		else if (mori_json_is(gpu, "driver", "amdgpu") && unexplained-- > 0)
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
	static const struct mori_advice group = {
		.host = "sudo usermod -a -G render,video \"$USER\"  # then log in again",
		.container = "start the container with --group-add \"$(stat -c %g /dev/kfd)\"",
		.pod = "add the group of the host's /dev/kfd to the pod's supplementalGroups",
	};
	struct mori_advice device = {
		.host = mori_same(access, "blocked")
				? "ask the scheduler for GPUs, as with: srun --gpus-per-node=8"
				: c->rule->fix,
		.container = "start the container with --device /dev/kfd --device /dev/dri",
		.pod = "ask for amd.com/gpu in the pod's limits",
	};

	mori_fix(c, "%s", mori_advice_for(c, mori_same(access, "forbidden") ? group : device));
}

static void nodes_open(struct mori_case *c)
{
	const char *kfd = mori_json_text(c->node, "kfd.device_access", "absent");
	bool any_usable = false, container = mori_json(c->node, "host.container");

	if (!mori_has_amd_gpu(c))
		return;
	if (strcmp(kfd, "ok")) {
		mori_fail(c, "/dev/kfd is %s for this user", kfd);
		advise_access(c, kfd);
		return;
	}
	mori_each_amd_gpu(gpu, c) any_usable |= mori_json_is(gpu, "device_access", "ok");
	mori_each_amd_gpu(gpu, c)
	{
		const char *access = mori_json_text(gpu, "device_access", "absent");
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
	return a != b && mori_json(a, "xgmi") && mori_json(b, "xgmi") &&
	       (mori_json_is(a, "hive", mori_json_text(b, "hive", NULL)) ||
		(is_on_board(c, a) && is_on_board(c, b)));
}

static bool lacks_link(const struct mori_case *c, const json_t *a, const json_t *b)
{
	return should_be_linked(c, a, b) &&
	       (!mori_json_find(mori_json(a, "xgmi"), "", mori_json_text(b, "pci", "")) ||
		!mori_json_find(mori_json(b, "xgmi"), "", mori_json_text(a, "pci", "")));
}

static int count_missing_links(const struct mori_case *c, const json_t *gpu)
{
	int count = 0;

	mori_each_amd_gpu(other, c) count += lacks_link(c, gpu, other);
	return count;
}

/* Returns whether several GPUs should be linked and none is, which is one fault of the node. */
static bool report_no_xgmi(struct mori_case *c)
{
	int unlinked = 0;

	mori_each_amd_gpu(gpu, c)
	{
		if (json_array_size(mori_json(gpu, "xgmi")))
			return false;
		unlinked += count_missing_links(c, gpu) > 0;
	}
	if (!unlinked)
		return false;
	mori_fail(c, "none of its %d GPUs has an xGMI link", unlinked);
	if (mori_list_has(mori_json_text(c->node, "software.boot_options", ""),
			  "amdgpu.use_xgmi_p2p=0"))
		mori_fix(
			c,
			"take amdgpu.use_xgmi_p2p=0 off the kernel command line and reboot " MORI_ENDS_JOBS);
	else
		mori_fix(
			c,
			"see that /sys/module/amdgpu/parameters/use_xgmi_p2p is 1; if it is, " POWER_CYCLE);
	return true;
}

static void xgmi_is_whole(struct mori_case *c)
{
	int *missing;

	if (report_no_xgmi(c))
		return;
	missing = mori_alloc(json_array_size(mori_json(c->node, "gpus")), sizeof(*missing));
	mori_each_amd_gpu(gpu, c) missing[gpu_index] = count_missing_links(c, gpu);
	mori_each_amd_gpu(gpu, c)
	{
		int own = missing[gpu_index], peers = 0;
		struct mori_text lost = { 0 };

		mori_case_at_gpu(c, gpu);
		mori_each_amd_gpu(other, c)
		{
			peers += should_be_linked(c, gpu, other);
			/* The end that lost more links is the one at fault. */
			if (lacks_link(c, gpu, other) && own >= missing[other_index])
				mori_text_item(&lost, ", ", "%s",
					       mori_json_text(other, "pci", "?"));
		}
		if (lost.length)
			mori_fail(c, "it has no xGMI link to %s", lost.data);
		else if (peers)
			mori_pass(c, "xGMI links it to %d other GPU%s", peers - own,
				  peers - own == 1 ? "" : "s");
		mori_text_free(&lost);
	}
	free(missing);
}

static void memory_is_reachable(struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c)
	{
		long total = mori_json_int(gpu, "vram", 0);
		long visible = mori_json_int(gpu, "visible_vram", 0);

		mori_case_at_gpu(c, gpu);
		if (!mori_json_is(gpu, "driver", "amdgpu") ||
		    !mori_known(c, gpu, "vram", "the size of its memory") ||
		    !mori_known(c, gpu, "visible_vram", "the size of its BAR"))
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
	  POWER_CYCLE, "kernel.gpu,pcie.present" },
	{ "gpu.count", MORI_PER_NODE, count_on_bus,
	  "a job that expects eight GPUs does not start on seven",
	  POWER_CYCLE "; if it is built this way, set EXPECT_GPUS in the profile" },
	{ "gpu.kfd", MORI_PER_NODE, kfd_has_them_all, "ROCm uses only the GPUs that KFD shows",
	  POWER_CYCLE, "gpu.driver,kernel.gpu,pcie.present" },
	{ "gpu.access", MORI_PER_NODE, nodes_open,
	  "a process that cannot open /dev/kfd and a render node finds no GPU",
	  "on the host: sudo udevadm trigger --subsystem-match=kfd --subsystem-match=drm",
	  "gpu.driver,gpu.kfd" },
	{ "gpu.xgmi", MORI_PER_NODE, xgmi_is_whole,
	  "expert-parallel kernels write straight into the other GPUs' memory", POWER_CYCLE,
	  "kernel.gpu" },
	{ "gpu.bar", MORI_PER_NODE, memory_is_reachable,
	  "GPU memory outside the BAR cannot be registered for RDMA",
	  "enable above-4G decoding and resizable BAR in the BIOS, and reboot " MORI_ENDS_JOBS,
	  "kernel.gpu" },
	{ 0 },
};
