/* The flags that a container needs to use a node's GPUs and fabric NICs. */
#include <stdlib.h>

#include "cli/report/diagnosis.h"
#include "vendors/vendor.h"

static void add_bind_mount(struct mori_text *flags, const char *from, const char *to)
{
	char *mount = mori_format("%s:%s:ro", from, to);

	mori_text_add(flags, " -v ");
	mori_text_quote(flags, mount);
	free(mount);
}

/* An image's own provider takes only the upstream kernel ABI, which is 1 for every vendor. */
static void add_provider_mounts(const json_t *node, const char *vendor, struct mori_text *flags)
{
	json_t *provider =
		json_array_get(json_object_get(mori_json(node, "verbs.providers"), vendor), 0);
	const char *library = mori_json_text(node, "verbs.library", "");
	const char *release = strstr(library, ".so.1.");
	char *soname;

	if (!provider || !release)
		return;
	soname = mori_format("%.*s.so.1", (int)(release - library), library);
	if (!strstr(flags->data, soname)) {
		add_bind_mount(flags, library, soname);
		add_bind_mount(flags, "/etc/libibverbs.d", "/etc/libibverbs.d");
	}
	add_bind_mount(flags, mori_json_text(provider, "file", ""),
		       mori_json_text(provider, "path", ""));
	free(soname);
}

char *mori_docker_flags(const json_t *node)
{
	struct mori_text flags = { 0 };
	bool any_nic = false;

	mori_each_fabric_nic(nic, node)
		any_nic = true;
	if (!any_nic && !mori_json(node, "kfd"))
		return NULL;
	mori_text_add(&flags, "--network host --ipc host --ulimit memlock=-1");
	if (mori_json(node, "kfd"))
		mori_text_add(&flags, " --device /dev/kfd --device /dev/dri"
				      " --group-add \"$(stat -c %%g /dev/kfd)\"");
	if (any_nic)
		mori_text_add(&flags, " --device /dev/infiniband");
	for (const struct mori_vendor_ops *const *vendor = mori_vendors; *vendor; vendor++) {
		bool present = false, own_abi = false;

		mori_each_fabric_nic(nic, node) {
			bool theirs = mori_json_is(nic, "vendor", (*vendor)->name);

			present |= theirs;
			own_abi |= theirs && mori_json_int(nic, "kernel_abi", 1) != 1;
		}
		if (present && (*vendor)->needs_mounts)
			mori_text_add(&flags, " -v /sys/kernel/config:/sys/kernel/config"
					      " -v /sys/kernel/debug:/sys/kernel/debug");
		/* Inside a container, the paths are not the host's. */
		if ((own_abi || (present && (*vendor)->provider_is_rare)) &&
		    !mori_json(node, "host.container"))
			add_provider_mounts(node, (*vendor)->name, &flags);
	}
	return flags.data;
}
