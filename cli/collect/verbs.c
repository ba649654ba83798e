/* rdma-core: its version, each NIC's provider library, and which devices it can open. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/collect/node.h"
#include "cli/model/qos.h"
#include "runtime/base/root.h"

#define LIBRARY "libibverbs.so.1"

static const char *const library_folders[] = {
	"/usr/local/lib",
	"/usr/local/lib64",
	"/usr/lib/x86_64-linux-gnu",
	"/usr/lib/aarch64-linux-gnu",
	"/usr/lib64",
	"/usr/lib",
};

static bool find_library(const char *root, char path[PATH_MAX])
{
	Dl_info loaded;

	if (!*root && dladdr(dlsym(RTLD_DEFAULT, "ibv_fork_init"), &loaded) &&
	    strstr(loaded.dli_fname, LIBRARY))
		return !mori_root_resolve(root, path, "%s", loaded.dli_fname);
	for (size_t i = 0; i < ARRAY_SIZE(library_folders); i++)
		if (!mori_root_resolve(root, path, "%s/" LIBRARY, library_folders[i]))
			return true;
	return false;
}

/* The file is libibverbs.so.1.MINOR.RELEASE.PATCH, and RELEASE is rdma-core's. */
static void describe_library(const char *path, json_t *facts)
{
	const char *minor = strstr(path, LIBRARY "."), *release = NULL;

	if (minor)
		release = strchr(minor + strlen(LIBRARY "."), '.');
	mori_fact_set_text(facts, VERBS_LIBRARY, path);
	if (release)
		mori_fact_set_text(facts, VERBS_VERSION, release + 1);
	else
		mori_fact_set_unread(facts, VERBS_VERSION, "the name of %s does not give it", path);
}

static void add_providers(const char *root, const char *folder, const char *prefix, json_t *found)
{
	MORI_AUTO_NAMES struct mori_names files = { 0 };
	char target[PATH_MAX];

	mori_root_list(root, &files, "%s", folder);
	for (size_t i = 0; i < files.count; i++) {
		const char *name = files.names[i];
		json_t *provider;
		char *end;
		long interface;

		if (!mori_starts_with(name, prefix))
			continue;
		interface = strtol(name + strlen(prefix), &end, 10);
		if (strcmp(end, ".so") || mori_root_resolve(root, target, "%s/%s", folder, name) ||
		    mori_json_find(found, mori_fact_key(PROVIDER_FILE), target))
			continue;
		provider = mori_json_append_object(found);
		mori_fact_set_format(provider, PROVIDER_PATH, "%s/%s", folder, name);
		mori_fact_set_text(provider, PROVIDER_FILE, target);
		mori_fact_set_int(provider, PROVIDER_INTERFACE, interface);
	}
}

static json_t *find_providers(const char *root, const char *library, const char *provider)
{
	MORI_AUTO_FREE char *prefix = mori_format("lib%s-rdmav", provider);
	MORI_AUTO_FREE char *beside =
		mori_format("%.*slibibverbs", (int)(basename(library) - library), library);
	json_t *found = json_array();

	add_providers(root, beside, prefix, found);
	for (size_t i = 0; i < ARRAY_SIZE(library_folders); i++) {
		MORI_AUTO_FREE char *folder = mori_format("%s/libibverbs", library_folders[i]);

		add_providers(root, folder, prefix, found);
		add_providers(root, library_folders[i], prefix, found);
	}
	return found;
}

/* ibv_get_device_list() explains a dropped device only on stderr, and only in its first call. */
static struct ibv_device **list_devices(json_t *warnings)
{
	int capture = memfd_create("warnings", MFD_CLOEXEC), saved = dup(STDERR_FILENO);
	bool capturing = capture >= 0 && saved >= 0 && dup2(capture, STDERR_FILENO) >= 0;
	struct ibv_device **list = ibv_get_device_list(NULL);
	char text[16384] = "";

	if (capturing) {
		dup2(saved, STDERR_FILENO);
		if (pread(capture, text, sizeof(text) - 1, 0) < 0)
			text[0] = '\0';
	}
	if (capture >= 0)
		close(capture);
	if (saved >= 0)
		close(saved);
	mori_each_word(line, text, "\n")
		if (*line)
			json_array_append_new(warnings, mori_json_new_text(line));
	return list;
}

static void query_device(struct ibv_device *device, int port, json_t *facts)
{
	struct ibv_context *context = ibv_open_device(device);
	struct ibv_device_attr limits;
	struct ibv_port_attr state;

	if (!context) {
		mori_fact_set_format(facts, NIC_OPEN_ERROR, "%m");
		return;
	}
	if (!ibv_query_port(context, port, &state) && state.active_mtu)
		mori_fact_set_int(facts, NIC_MTU, 128 << state.active_mtu);
	if (!ibv_query_device(context, &limits))
		mori_fact_set_bool(facts, NIC_ATOMICS, limits.atomic_cap != IBV_ATOMIC_NONE);
	ibv_close_device(context);
}

static void ask_verbs(const struct mori_collection *node)
{
	struct ibv_device **list =
		list_devices(mori_fact_set(node->facts, VERBS_WARNINGS, json_array()));

	for (size_t i = 0; i < node->topo->nic_count; i++) {
		const struct mori_nic *nic = &node->topo->nics[i];
		json_t *facts = mori_collection_nic(node, i);
		struct ibv_device **found = list;

		while (found && *found && strcmp(ibv_get_device_name(*found), nic->name))
			found++;
		mori_fact_set_bool(facts, NIC_IN_VERBS, found && *found);
		if (found && *found && !nic->incidental)
			query_device(*found, nic->port, facts);
	}
	if (list)
		ibv_free_device_list(list);
}

void mori_collect_verbs(const struct mori_collection *node)
{

	json_t *providers = mori_fact_set(node->facts, VERBS_PROVIDERS, json_object());
	char library[PATH_MAX];
	bool installed = find_library(node->root, library);

	mori_fact_set_bool(node->facts, VERBS_INSTALLED, installed);
	if (installed)
		describe_library(library, node->facts);
	for (size_t i = 0; i < node->topo->nic_count; i++) {
		json_t *facts = mori_collection_nic(node, i);
		const struct mori_vendor_ops *vendor = mori_vendor_of(facts);

		if (installed && vendor && !json_object_get(providers, vendor->name))
			json_object_set_new(providers, vendor->name,
					    find_providers(node->root, library, vendor->provider));
		if (*node->root)
			mori_fact_set_unread(facts, NIC_IN_VERBS,
					     "verbs is not asked under --root");
	}
	if (!*node->root && node->topo->nic_count)
		ask_verbs(node);
}
