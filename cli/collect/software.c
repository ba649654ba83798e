/* How the kernel was built and started, and the GPU software on top of it. */
#include <stdlib.h>

#include "cli/collect/node.h"
#include "cli/util/lines.h"
#include "runtime/base/env.h"
#include "runtime/base/root.h"

static const char *const build_options[] = { "CONFIG_PCI_P2PDMA", "CONFIG_DMABUF_MOVE_NOTIFY" };

/* The rest of a command line can hold passwords, as for iSCSI. */
static void read_boot_options(const char *root, json_t *software)
{
	static const char *const kept[] = { "iommu", "amd_iommu=", "intel_iommu=",   "pci=",
					    "pcie_", "amdgpu.",	   "numa_balancing=" };
	struct mori_text options = { 0 };
	char line[4096], *rest = line, *word;
	int err = mori_root_read(root, line, sizeof(line), "/proc/cmdline");

	while ((word = strsep(&rest, " ")))
		for (size_t i = 0; i < ARRAY_SIZE(kept); i++)
			if (mori_starts_with(word, kept[i]))
				mori_text_item(&options, " ", "%s", word);
	if (err)
		mori_json_set_unread(software, "boot_options", "/proc/cmdline: %s", strerror(-err));
	else
		mori_json_set_text(software, "boot_options", mori_text_get(&options));
	mori_text_free(&options);
}

static bool read_build_file(const char *root, char *path, json_t *build)
{
	char *any = mori_find_line(root, path, "CONFIG_");
	bool readable = any;

	for (size_t i = 0; readable && i < ARRAY_SIZE(build_options); i++) {
		char *prefix = mori_format("%s=", build_options[i]);
		char *value = mori_find_line(root, path, prefix);

		mori_json_set_bool(build, build_options[i], mori_same(value, "y"));
		free(value);
		free(prefix);
	}
	free(any);
	free(path);
	return readable;
}

static bool read_build_options(const char *root, const char *release, json_t *build)
{
	for (size_t i = 0; i < ARRAY_SIZE(build_options); i++)
		mori_json_set_unread(build, build_options[i], "/boot/config-%s cannot be read",
				     release);
	return read_build_file(root, mori_format("/boot/config-%s", release), build) ||
	       read_build_file(root, mori_format("/lib/modules/%s/config", release), build) ||
	       read_build_file(root, mori_format("/lib/modules/%s/build/.config", release), build);
}

/* The kernel takes about 0.1 s to list its symbols, so this is the last resort. */
static void read_symbols(const char *root, bool for_build, json_t *software)
{
	FILE *file = mori_root_stream(root, "/proc/kallsyms");
	bool any = false, peer = false, p2p = false, notify = false;
	json_t *build = mori_json(software, "build");
	char line[512];

	while (file && fgets(line, sizeof(line), file)) {
		any = true;
		peer |= !!strstr(line, " ib_register_peer_memory_client");
		p2p |= !!strstr(line, " pci_p2pdma");
		notify |= strstr(line, " dma_buf_move_notify") ||
			  strstr(line, " dma_buf_invalidate_mappings");
	}
	if (file)
		fclose(file);
	if (!any)
		return;
	/* The symbol is only the RDMA half, and the in-tree amdgpu does not call it. */
	if (!mori_json_true(software, "peer_memory"))
		mori_json_set_bool(software, "peer_memory",
				   peer && !mori_json_is(software, "amdgpu", "in-tree"));
	if (for_build)
		mori_json_set_bool(build, "CONFIG_PCI_P2PDMA", p2p);
	/* Kernels without the option have this symbol too, so only its absence tells. */
	if (for_build && !notify)
		mori_json_set_bool(build, "CONFIG_DMABUF_MOVE_NOTIFY", false);
}

/* Linux 7.1 dropped the option, and always does what it chose. */
static bool always_notifies(const char *release)
{
	unsigned int major, minor;

	return sscanf(release, "%4u.%4u", &major, &minor) == 2 &&
	       (major > 7 || (major == 7 && minor >= 1));
}

static void read_gpu_direct(const struct mori_collection *node, json_t *software)
{
	static const char *const folders[] = { "/sys/kernel/mm", "/sys/kernel", "/sys" };
	bool built = read_build_options(node->root, mori_json_text(node->facts, "host.kernel", ""),
					mori_json_add_object(software, "build"));

	mori_json_set_unread(software, "peer_memory", "/proc/kallsyms cannot be read");
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++)
		if (mori_root_exists(node->root, "%s/memory_peers/amdkfd/version", folders[i]))
			mori_json_set_bool(software, "peer_memory", true);
	if (!built || !mori_json_true(software, "peer_memory"))
		read_symbols(node->root, !built, software);
	if (always_notifies(mori_json_text(node->facts, "host.kernel", "")))
		mori_json_set_bool(mori_json(software, "build"), "CONFIG_DMABUF_MOVE_NOTIFY", true);
}

static void read_versions(const char *root, json_t *software)
{
	const char *chosen = *root ? NULL : mori_env_text("ROCM_PATH");

	mori_json_read_text(software, "rocm", root, "%s/.info/version",
			    chosen ? chosen : "/opt/rocm");
	if (mori_root_exists(root, "/sys/module/amdgpu/version"))
		mori_json_read_text(software, "amdgpu", root, "/sys/module/amdgpu/version");
	else if (mori_root_exists(root, "/sys/module/amdgpu"))
		mori_json_set_text(software, "amdgpu", "in-tree");
}

static bool has_entries(const char *root, const char *folder)
{
	struct mori_names names;
	int err = mori_root_list(root, &names, "%s", folder);
	/* Only a mounted debugfs refuses to be listed. */
	bool any = names.count || (err && mori_root_exists(root, "%s", folder));

	mori_names_free(&names);
	return any;
}

void mori_collect_software(const struct mori_collection *node)
{
	json_t *software = mori_json_add_object(node->facts, "software");
	const char *balancing = "/proc/sys/kernel/numa_balancing";

	read_boot_options(node->root, software);
	if (mori_root_exists(node->root, "%s", balancing) || !mori_json(node->facts, "host.kernel"))
		mori_json_read_int(software, "numa_balancing", node->root, "%s", balancing);
	else
		mori_json_set_int(software, "numa_balancing", 0);
	mori_json_set_bool(software, "configfs", has_entries(node->root, "/sys/kernel/config"));
	mori_json_set_bool(software, "debugfs", has_entries(node->root, "/sys/kernel/debug"));
	if (!mori_json(node->facts, "kfd"))
		return;
	read_versions(node->root, software);
	read_gpu_direct(node, software);
}
