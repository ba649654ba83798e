/* Step 1: whether a process here can use the NICs: libraries, device nodes and locked memory. */
#include "cli/model/qos.h"
#include "cli/rules/devices.h"

#define GIB (1L << 30)
/* The default symmetric heap, and what KV caches commonly pin. */
#define LEAST_MEMLOCK (4 * GIB)
#define AMPLE_MEMLOCK (128 * GIB)

static void library_is_installed(struct mori_case *c)
{
	if (!mori_count_fabric_nics(c->node))
		return;
	if (mori_fact_false(c->node, VERBS_INSTALLED))
		mori_fail(c, "libibverbs is not installed");
	else if (mori_known(c, c->node, VERBS_VERSION, "rdma-core's version"))
		mori_pass(c, "rdma-core %s", mori_fact_text(c->node, VERBS_VERSION, "?"));
}

static void library_suits_model(struct mori_case *c)
{
	long release = strtol(mori_fact_text(c->node, VERBS_VERSION, "0"), NULL, 10);
	const struct mori_vendor_ops *vendor = mori_vendor_of(c->nic);
	const struct mori_rdma_core_fault *fault = vendor ? vendor->rdma_core_fault : NULL;

	if (!release || !fault ||
	    !mori_starts_with(mori_fact_text(c->nic, DEVICE_MODEL, ""), fault->models))
		return;
	if (release > fault->last_release)
		mori_pass(c, "rdma-core %ld has no known fault with it", release);
	else
		mori_info(c, "%s", fault->symptom);
}

static void device_node_opens(struct mori_case *c)
{
	const char *path = mori_fact_text(c->nic, DEVICE_NODE, NULL);

	if (!path) {
		mori_fail(c, "the kernel gives it no verbs device node");
		mori_fix(c, "on the host: sudo modprobe ib_uverbs");
	} else if (mori_fact_is(c->nic, DEVICE_ACCESS, "ok")) {
		mori_pass(c, "its device node can be opened");
	} else if (mori_fact_is(c->nic, DEVICE_ACCESS, "forbidden")) {
		mori_fail(c, "this user may not open its node in /dev/infiniband");
		mori_fix(c, "sudo chmod 666 /dev/infiniband/uverbs*, as rdma-core's udev rules do");
	} else {
		mori_fail(c, "its node in /dev/infiniband is %s",
			  mori_fact_text(c->nic, DEVICE_ACCESS, "unusable"));
		mori_fix(
			c, "%s, or name the NICs that jobs are meant to have with --devices",
			mori_advice_for(
				c,
				mori_fact_is(c->nic, DEVICE_ACCESS, "blocked")
					? "allow /dev/infiniband in the device cgroup of this job or service"
					: "on the host: sudo udevadm trigger --subsystem-match=infiniband_verbs",
				"start the container with --device /dev/infiniband",
				"ask for the RDMA device plugin's resource in the pod's limits"));
	}
}

/* The N of libNAME-rdmavN.so that a release of rdma-core loads; 0 if we do not know. */
static long provider_interface(const json_t *node)
{
	long release = strtol(mori_fact_text(node, VERBS_VERSION, "0"), NULL, 10);

	return release < 34 || release > 61 ? 0 : release >= 59 ? 59 : release >= 57 ? 57 : 34;
}

static json_t *providers_of(const struct mori_case *c)
{
	return json_object_get(mori_fact(c->node, VERBS_PROVIDERS),
			       mori_fact_text(c->nic, NIC_VENDOR, ""));
}

static json_t *fitting_provider(const struct mori_case *c)
{
	long wanted = provider_interface(c->node);

	mori_each(provider, providers_of(c))
		if (!wanted || mori_fact_int(provider, PROVIDER_INTERFACE, -1) == wanted)
			return provider;
	return NULL;
}

static void advise_provider(struct mori_case *c)
{
	const struct mori_vendor_ops *vendor = mori_vendor_of(c->nic);

	if (vendor)
		mori_fix(c, "install %s%s", vendor->provider_source,
			 mori_fact(c->node, HOST_CONTAINER)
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
		mori_pass(c, "its provider is %s", mori_fact_text(fitting, PROVIDER_FILE, "?"));
		return;
	}
	/* The provider may be in a folder that was not searched: verbs lists no device without it.
	 */
	if (mori_fact_true(c->nic, NIC_IN_VERBS)) {
		mori_pass(c, "libibverbs found a provider for it");
		return;
	}
	if (other)
		mori_fail(c, "%s is built for another rdma-core; version %s loads -rdmav%ld.so",
			  mori_fact_text(other, PROVIDER_PATH, "?"),
			  mori_fact_text(c->node, VERBS_VERSION, "?"), provider_interface(c->node));
	else
		mori_fail(c, "no provider library is installed for it");
	advise_provider(c);
}

/* From "... does not support the kernel ABI of 8 (supports 1 to 1) for device PATH". */
static char *supported_abi(const struct mori_case *c)
{
	mori_each_fact(warning, c->node, VERBS_WARNINGS) {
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
	long abi = mori_fact_int(c->nic, NIC_KERNEL_ABI, -1);
	MORI_AUTO_FREE char *supported = NULL;

	if (!mori_fact_is(c->nic, DEVICE_ACCESS, "ok") ||
	    !mori_known(c, c->nic, NIC_IN_VERBS, "whether the provider fits the kernel's ABI"))
		return;
	if (mori_fact(c->nic, NIC_OPEN_ERROR)) {
		mori_fail(c, "libibverbs lists it but cannot open it: %s",
			  mori_fact_text(c->nic, NIC_OPEN_ERROR, "?"));
		mori_fix(c, "see whether its driver says why: sudo mori diagnose --only kernel");
	} else if (mori_fact_true(c->nic, NIC_IN_VERBS)) {
		mori_pass(c, "libibverbs opens it (kernel ABI %ld)", abi);
	} else {
		supported = supported_abi(c);
		mori_fail(
			c,
			"it is in sysfs but missing from verbs: the kernel's ABI is %ld, and %s %s",
			abi, mori_fact_text(fitting_provider(c), PROVIDER_FILE, "the provider"),
			supported);
	}
	advise_provider(c);
}

static void advise_memlock(struct mori_case *c)
{
	mori_fix(
		c, "%s",
		mori_advice_for(
			c,
			"add '* - memlock unlimited' to /etc/security/limits.conf and log in again; for slurmd or another service, set LimitMEMLOCK=infinity",
			"start the container with --ulimit memlock=-1",
			"set LimitMEMLOCK=infinity for containerd on the host, or run the pod as root with the capability IPC_LOCK"));
}

static void memlock_is_ample(struct mori_case *c)
{
	long limit;

	if (!mori_count_fabric_nics(c->node) ||
	    !mori_known_int(c, c->node, HOST_MEMLOCK, "the memlock limit", &limit))
		return;
	if (limit < 0)
		mori_pass(c, "locked memory is unlimited");
	else if (mori_fact_true(c->node, HOST_IPC_LOCK) &&
		 mori_fact_false(c->node, HOST_USER_NAMESPACE))
		mori_pass(c, "CAP_IPC_LOCK lifts the limit on locked memory");
	else if (limit >= AMPLE_MEMLOCK)
		mori_pass(c, "locked memory is limited to %ld GiB", limit / GIB);
	else if (limit >= LEAST_MEMLOCK)
		mori_warn(c, "locked memory is limited to %ld GiB, less than a large KV cache",
			  limit / GIB);
	else
		mori_fail(c, "locked memory is limited to %ld KiB; jobs register gigabytes",
			  limit / 1024);
	if (mori_latest_status(c) >= MORI_WARN)
		advise_memlock(c);
}

const struct mori_rule mori_userspace_rules[] = {
	{ "nic.rdma_core", MORI_PER_NODE, library_is_installed,
	  "jobs reach the NICs through libibverbs",
	  "install libibverbs1 and ibverbs-providers (apt) or libibverbs (dnf)" },
	{ "nic.rdma_core_faults", MORI_PER_NIC, library_suits_model,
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
