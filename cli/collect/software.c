/* How the kernel was built and started, and the GPU software on top of it. */
#include <errno.h>

#include "cli/collect/node.h"
#include "cli/util/lines.h"
#include "runtime/base/env.h"
#include "runtime/base/root.h"

static const enum mori_fact build_options[] = { SOFTWARE_P2PDMA, SOFTWARE_MOVE_NOTIFY };

/* The rest of a command line can hold passwords, as for iSCSI. */
static void read_boot_options(const char *root, json_t *facts)
{
	static const char *const kept[] = { "iommu", "amd_iommu=", "intel_iommu=",   "pci=",
					    "pcie_", "amdgpu.",	   "numa_balancing=" };
	MORI_AUTO_TEXT struct mori_text options = { 0 };
	char line[4096];
	int err = mori_root_read(root, line, sizeof(line), "/proc/cmdline");

	mori_each_word(word, line, " ")
		for (size_t i = 0; i < ARRAY_SIZE(kept); i++)
			if (mori_starts_with(word, kept[i]))
				mori_text_item(&options, " ", "%s", word);
	if (err)
		mori_fact_set_unread(facts, SOFTWARE_BOOT_OPTIONS, "/proc/cmdline: %s",
				     strerror(-err));
	else
		mori_fact_set_text(facts, SOFTWARE_BOOT_OPTIONS, mori_text_get(&options));
}

static bool read_build_file(const char *root, char *path, json_t *facts)
{
	MORI_AUTO_FREE char *any = mori_find_line(root, path, "CONFIG_");
	bool readable = any;

	for (size_t i = 0; readable && i < ARRAY_SIZE(build_options); i++) {
		MORI_AUTO_FREE char *prefix = mori_format("%s=", mori_fact_key(build_options[i]));
		MORI_AUTO_FREE char *value = mori_find_line(root, path, prefix);

		mori_fact_set_bool(facts, build_options[i], mori_same(value, "y"));
	}
	free(path);
	return readable;
}

static bool read_build_options(const char *root, const char *release, json_t *facts)
{
	for (size_t i = 0; i < ARRAY_SIZE(build_options); i++)
		mori_fact_set_unread(facts, build_options[i], "/boot/config-%s cannot be read",
				     release);
	return read_build_file(root, mori_format("/boot/config-%s", release), facts) ||
	       read_build_file(root, mori_format("/lib/modules/%s/config", release), facts) ||
	       read_build_file(root, mori_format("/lib/modules/%s/build/.config", release), facts);
}

/* The kernel takes about 0.1 s to list its symbols, so this is the last resort. */
static void read_symbols(const char *root, bool for_build, json_t *facts)
{
	MORI_AUTO_CLOSE FILE *file = mori_root_stream(root, "/proc/kallsyms");
	bool any = false, peer = false, p2p = false, notify = false;
	char line[512];

	while (file && fgets(line, sizeof(line), file)) {
		any = true;
		peer |= !!strstr(line, " ib_register_peer_memory_client");
		p2p |= !!strstr(line, " pci_p2pdma");
		notify |= strstr(line, " dma_buf_move_notify") ||
			  strstr(line, " dma_buf_invalidate_mappings");
	}
	if (!any)
		return;
	/* The symbol is only the RDMA half, and the in-tree amdgpu does not call it. */
	if (!mori_fact_true(facts, SOFTWARE_PEER_MEMORY))
		mori_fact_set_bool(facts, SOFTWARE_PEER_MEMORY,
				   peer && !mori_fact_is(facts, SOFTWARE_AMDGPU, "in-tree"));
	if (for_build)
		mori_fact_set_bool(facts, SOFTWARE_P2PDMA, p2p);
	/* Kernels without the option have this symbol too, so only a missing symbol is evidence. */
	if (for_build && !notify)
		mori_fact_set_bool(facts, SOFTWARE_MOVE_NOTIFY, false);
}

/* Linux 7.1 removed CONFIG_DMABUF_MOVE_NOTIFY, and always notifies. */
static bool always_notifies(const char *release)
{
	unsigned int major, minor;

	return sscanf(release, "%4u.%4u", &major, &minor) == 2 &&
	       (major > 7 || (major == 7 && minor >= 1));
}

static void read_gpu_direct(const struct mori_collection *node)
{
	json_t *facts = node->facts;
	static const char *const folders[] = { "/sys/kernel/mm", "/sys/kernel", "/sys" };
	bool built =
		read_build_options(node->root, mori_fact_text(node->facts, HOST_KERNEL, ""), facts);

	mori_fact_set_unread(facts, SOFTWARE_PEER_MEMORY, "/proc/kallsyms cannot be read");
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++)
		if (mori_root_exists(node->root, "%s/memory_peers/amdkfd/version", folders[i]))
			mori_fact_set_bool(facts, SOFTWARE_PEER_MEMORY, true);
	if (!built || !mori_fact_true(facts, SOFTWARE_PEER_MEMORY))
		read_symbols(node->root, !built, facts);
	if (always_notifies(mori_fact_text(node->facts, HOST_KERNEL, "")))
		mori_fact_set_bool(facts, SOFTWARE_MOVE_NOTIFY, true);
}

static void read_versions(const char *root, json_t *facts)
{
	const char *chosen = *root ? NULL : mori_env_text("ROCM_PATH");

	mori_fact_read(facts, SOFTWARE_ROCM, root, "%s/.info/version",
		       chosen ? chosen : "/opt/rocm");
	if (mori_root_exists(root, "/sys/module/amdgpu/version"))
		mori_fact_read(facts, SOFTWARE_AMDGPU, root, "/sys/module/amdgpu/version");
	else if (mori_root_exists(root, "/sys/module/amdgpu"))
		mori_fact_set_text(facts, SOFTWARE_AMDGPU, "in-tree");
}

/* The file lists every mode, with the chosen one in brackets. A kernel may be built without. */
static void read_huge_pages(const char *root, json_t *facts)
{
	const char *path = "/sys/kernel/mm/transparent_hugepage/enabled";
	char line[128], mode[16];
	int err = mori_root_read(root, line, sizeof(line), "%s", path);

	if (err == -ENOENT && mori_root_exists(root, "/sys/kernel/mm"))
		mori_fact_set_text(facts, SOFTWARE_HUGE_PAGES, "never");
	else if (!err && strchr(line, '[') && sscanf(strchr(line, '['), "[%15[a-z]", mode) == 1)
		mori_fact_set_text(facts, SOFTWARE_HUGE_PAGES, mode);
	else
		mori_fact_set_unread(facts, SOFTWARE_HUGE_PAGES, "%s: %s", path,
				     err ? strerror(-err) : "no mode is chosen");
}

static bool has_entries(const char *root, const char *folder)
{
	MORI_AUTO_NAMES struct mori_names names = { 0 };
	int err = mori_root_list(root, &names, "%s", folder);

	/* Only a mounted debugfs refuses to be listed. */
	return names.count || (err && mori_root_exists(root, "%s", folder));
}

void mori_collect_software(const struct mori_collection *node)
{
	json_t *facts = node->facts;
	const char *balancing = "/proc/sys/kernel/numa_balancing";

	read_boot_options(node->root, facts);
	if (mori_root_exists(node->root, "%s", balancing) || !mori_fact(node->facts, HOST_KERNEL))
		mori_fact_read(facts, SOFTWARE_NUMA_BALANCING, node->root, "%s", balancing);
	else
		mori_fact_set_int(facts, SOFTWARE_NUMA_BALANCING, 0);
	read_huge_pages(node->root, facts);
	mori_fact_set_bool(facts, SOFTWARE_CONFIGFS, has_entries(node->root, "/sys/kernel/config"));
	mori_fact_set_bool(facts, SOFTWARE_DEBUGFS, has_entries(node->root, "/sys/kernel/debug"));
	if (!mori_fact(node->facts, NODE_KFD))
		return;
	read_versions(node->root, facts);
	read_gpu_direct(node);
}
