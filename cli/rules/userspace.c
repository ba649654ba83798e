/* Step 1: whether a process here can use the NICs: libraries, device nodes and locked memory. */
#include <stdlib.h>

#include "cli/rules/devices.h"
#include "vendors/vendor.h"

#define GIB (1L << 30)
/* The default symmetric heap, and what KV caches commonly pin. */
#define LEAST_MEMLOCK (4 * GIB)
#define AMPLE_MEMLOCK (128 * GIB)
#define LAST_SUSPECT_ON_THOR2 50

static bool has_devices(const json_t *node)
{
	mori_each_fabric_nic(nic, node)
		return true;
	return false;
}

static void library_is_installed(struct mori_case *c)
{
	if (!has_devices(c->node))
		return;
	if (mori_json_false(c->node, "verbs.installed"))
		mori_fail(c, "libibverbs is not installed");
	else if (mori_known(c, c->node, "verbs.version", "rdma-core's version"))
		mori_pass(c, "rdma-core %s", mori_json_text(c->node, "verbs.version", "?"));
}

static void library_suits_thor2(struct mori_case *c)
{
	long release = strtol(mori_json_text(c->node, "verbs.version", "0"), NULL, 10);

	if (!release || !mori_starts_with(mori_json_text(c->nic, "model", ""), "14e4:176"))
		return;
	if (release > LAST_SUSPECT_ON_THOR2)
		mori_pass(c, "rdma-core %ld has no known fault with it", release);
	else
		mori_info(c,
			  "with rdma-core 39 and 50, jobs have had EFAULT when their threads made "
			  "queue pairs on this model; 63 cured it");
}

static void device_node_opens(struct mori_case *c)
{
	const char *path = mori_json_text(c->nic, "device_node", NULL);

	if (!path) {
		mori_fail(c, "the kernel gives it no verbs device node");
		mori_fix(c, "on the host: sudo modprobe ib_uverbs");
	} else if (mori_json_is(c->nic, "device_access", "ok")) {
		mori_pass(c, "its device node can be opened");
	} else if (mori_json_is(c->nic, "device_access", "forbidden")) {
		mori_fail(c, "this user may not open its node in /dev/infiniband");
		mori_fix(c, "sudo chmod 666 /dev/infiniband/uverbs*, as rdma-core's udev rules do");
	} else {
		mori_fail(c, "its node in /dev/infiniband is %s",
			  mori_json_text(c->nic, "device_access", "unusable"));
		mori_fix(
			c, "%s, or name the NICs that jobs are meant to have with --devices",
			mori_advice_for(
				c,
				(struct mori_advice){
					.host = mori_json_is(c->nic, "device_access", "blocked")
							? "allow /dev/infiniband in the device cgroup of this job or service"
							: "on the host: sudo udevadm trigger --subsystem-match=infiniband_verbs",
					.container =
						"start the container with --device /dev/infiniband",
					.pod = "ask for the RDMA device plugin's resource in the pod's limits" }));
	}
}

/* The N of libNAME-rdmavN.so that a release of rdma-core loads; 0 if we do not know. */
static long provider_interface(const json_t *node)
{
	long release = strtol(mori_json_text(node, "verbs.version", "0"), NULL, 10);

	return release < 34 || release > 61 ? 0 : release >= 59 ? 59 : release >= 57 ? 57 : 34;
}

static json_t *providers_of(const struct mori_case *c)
{
	return json_object_get(mori_json(c->node, "verbs.providers"),
			       mori_json_text(c->nic, "vendor", ""));
}

static json_t *fitting_provider(const struct mori_case *c)
{
	long wanted = provider_interface(c->node);

	mori_each(provider, providers_of(c))
		if (!wanted || mori_json_int(provider, "interface", 0) == wanted)
			return provider;
	return NULL;
}

static void advise_provider(struct mori_case *c)
{
	const struct mori_vendor_ops *vendor =
		mori_vendor_named(mori_json_text(c->nic, "vendor", NULL));

	if (vendor)
		mori_fix(c, "install %s%s", vendor->provider_source,
			 mori_json(c->node, "host.container")
				 ? ", or bind-mount the host's libibverbs, its provider and "
				   "/etc/libibverbs.d into the container"
				 : "");
}

static void provider_is_installed(struct mori_case *c)
{
	json_t *fitting = fitting_provider(c), *other = json_array_get(providers_of(c), 0);

	if (!providers_of(c))
		return;
	if (fitting) {
		mori_pass(c, "its provider is %s", mori_json_text(fitting, "file", "?"));
		return;
	}
	/* It may be somewhere that we do not look; a device that verbs lists has one. */
	if (mori_json_true(c->nic, "in_verbs")) {
		mori_pass(c, "libibverbs found a provider for it");
		return;
	}
	if (other)
		mori_fail(c, "%s is built for another rdma-core; version %s loads -rdmav%ld.so",
			  mori_json_text(other, "path", "?"),
			  mori_json_text(c->node, "verbs.version", "?"),
			  provider_interface(c->node));
	else
		mori_fail(c, "no provider library is installed for it");
	advise_provider(c);
}

/* From "... does not support the kernel ABI of 8 (supports 1 to 1) for device PATH". */
static char *supported_abi(const struct mori_case *c)
{
	mori_each(warning, mori_json(c->node, "verbs.warnings")) {
		const char *text = mori_json_text(warning, "", ""),
			   *range = strstr(text, "(supports ");

		if (range && mori_same(basename(text), c->device))
			return mori_format("supports ABI %.*s", (int)strcspn(range + 10, ")"),
					   range + 10);
	}
	return mori_format("did not take it");
}

static void verbs_can_open_it(struct mori_case *c)
{
	long abi = mori_json_int(c->nic, "kernel_abi", -1);
	char *supported;

	if (!mori_json_is(c->nic, "device_access", "ok") ||
	    !mori_known(c, c->nic, "in_verbs", "whether the provider fits the kernel's ABI"))
		return;
	if (mori_json(c->nic, "open_error")) {
		mori_fail(c, "libibverbs lists it but cannot open it: %s",
			  mori_json_text(c->nic, "open_error", "?"));
		mori_fix(c, "see whether its driver says why: sudo mori diagnose --only kernel");
	} else if (mori_json_true(c->nic, "in_verbs")) {
		mori_pass(c, "libibverbs opens it (kernel ABI %ld)", abi);
	} else {
		supported = supported_abi(c);
		mori_fail(
			c,
			"it is in sysfs but missing from verbs: the kernel's ABI is %ld, and %s %s",
			abi, mori_json_text(fitting_provider(c), "file", "the provider"),
			supported);
		free(supported);
	}
	advise_provider(c);
}

static void advise_memlock(struct mori_case *c)
{
	mori_fix(
		c, "%s",
		mori_advice_for(
			c,
			(struct mori_advice){
				.host = "add '* - memlock unlimited' to /etc/security/limits.conf and log in again; for slurmd or another service, set LimitMEMLOCK=infinity",
				.container = "start the container with --ulimit memlock=-1",
				.pod = "set LimitMEMLOCK=infinity for containerd on the host, or run the pod as root with the capability IPC_LOCK" }));
}

static void memlock_is_ample(struct mori_case *c)
{
	long limit = mori_json_int(c->node, "host.memlock", 0);

	if (!has_devices(c->node) || !mori_known(c, c->node, "host.memlock", "the memlock limit"))
		return;
	if (limit < 0)
		mori_pass(c, "locked memory is unlimited");
	else if (mori_json_true(c->node, "host.ipc_lock") &&
		 mori_json_false(c->node, "host.user_namespace"))
		mori_pass(c, "CAP_IPC_LOCK lifts the limit on locked memory");
	else if (limit >= AMPLE_MEMLOCK)
		mori_pass(c, "locked memory is limited to %ld GiB", limit / GIB);
	else if (limit >= LEAST_MEMLOCK)
		mori_warn(c, "locked memory is limited to %ld GiB, less than a large KV cache",
			  limit / GIB);
	else
		mori_fail(c, "locked memory is limited to %ld KiB; jobs register gigabytes",
			  limit / 1024);
	if (limit >= 0 && c->findings->items[c->latest].status >= MORI_WARN)
		advise_memlock(c);
}

const struct mori_rule mori_userspace_rules[] = {
	{ "nic.rdma_core", MORI_PER_NODE, library_is_installed,
	  "jobs reach the NICs through libibverbs",
	  "install libibverbs1 and ibverbs-providers (apt) or libibverbs (dnf)" },
	{ "nic.rdma_core_faults", MORI_PER_NIC, library_suits_thor2,
	  "an old rdma-core can list a NIC and still fail to drive it" },
	{ "nic.node", MORI_PER_NIC, device_node_opens,
	  "sysfs shows NICs that a process still cannot open" },
	{ "nic.provider", MORI_PER_NIC, provider_is_installed,
	  "libibverbs hides a NIC that it has no provider library for", "install ibverbs-providers",
	  "nic.rdma_core" },
	{ "nic.abi", MORI_PER_NIC, verbs_can_open_it,
	  "a provider that does not fit the kernel driver drops the NIC from every job's list",
	  "install a provider that fits the kernel's driver: ibverbs-providers (apt) or libibverbs (dnf)",
	  "nic.provider" },
	{ "host.memlock", MORI_PER_NODE, memlock_is_ample,
	  "registering memory fails past the limit, and some libraries then fall back to TCP" },
	{ 0 },
};
