/* The flags that a container needs to use a node's GPUs and fabric NICs. */
#include "cli/report/diagnosis.h"
#include "vendors/vendor.h"

static void add_bind_mount(struct mori_text *flags, const char *from, const char *to)
{
	MORI_AUTO_FREE char *mount = mori_format("%s:%s:ro", from, to);

	mori_text_add(flags, " -v ");
	mori_text_quote(flags, mount);
}

/* An image's own provider takes only the upstream kernel ABI, which is 1 for every vendor. */
static void add_provider_mounts(const json_t *node, const char *vendor, struct mori_text *flags)
{
	json_t *provider =
		json_array_get(json_object_get(mori_fact(node, VERBS_PROVIDERS), vendor), 0);
	const char *library = mori_fact_text(node, VERBS_LIBRARY, "");
	const char *release = strstr(library, ".so.1.");
	MORI_AUTO_FREE char *soname = NULL;

	if (!provider || !release)
		return;
	soname = mori_format("%.*s.so.1", (int)(release - library), library);
	if (!strstr(flags->data, soname)) {
		add_bind_mount(flags, library, soname);
		add_bind_mount(flags, "/etc/libibverbs.d", "/etc/libibverbs.d");
	}
	add_bind_mount(flags, mori_fact_text(provider, PROVIDER_FILE, ""),
		       mori_fact_text(provider, PROVIDER_PATH, ""));
}

char *mori_docker_flags(const json_t *node)
{
	struct mori_text flags = { 0 };
	bool any_nic = mori_count_fabric_nics(node);

	if (!any_nic && !mori_fact(node, NODE_KFD))
		return NULL;
	mori_text_add(&flags, "--network host --ipc host --ulimit memlock=-1");
	if (mori_fact(node, NODE_KFD))
		mori_text_add(&flags, " --device /dev/kfd --device /dev/dri"
				      " --group-add \"$(stat -c %%g /dev/kfd)\"");
	if (any_nic)
		mori_text_add(&flags, " --device /dev/infiniband");
	mori_each_vendor(vendor) {
		bool present = false, own_abi = false;

		mori_each_fabric_nic(nic, node) {
			bool theirs = mori_fact_is(nic, NIC_VENDOR, vendor->name);

			present |= theirs;
			own_abi |= theirs && mori_fact_int(nic, NIC_KERNEL_ABI, 1) != 1;
		}
		if (present && vendor->needs_mounts)
			mori_text_add(&flags, " -v /sys/kernel/config:/sys/kernel/config"
					      " -v /sys/kernel/debug:/sys/kernel/debug");
		/* Inside a container, the paths are not the host's. */
		if ((own_abi || (present && vendor->provider_is_rare)) &&
		    !mori_fact(node, HOST_CONTAINER))
			add_provider_mounts(node, vendor->name, &flags);
	}
	return flags.data;
}
