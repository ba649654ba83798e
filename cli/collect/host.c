/* The kernel, the container or virtual machine around us, and what this process may do. */
#include <linux/capability.h>
#include <mntent.h>

#include "cli/collect/node.h"
#include "cli/collect/setup_records.h"
#include "cli/util/lines.h"
#include "runtime/base/root.h"
#include "runtime/topo/class.h"

static const char *find_container(const char *root)
{
	char text[4096];

	if (mori_root_exists(root, "/var/run/secrets/kubernetes.io") ||
	    mori_root_exists(root, "/run/secrets/kubernetes.io") ||
	    (!*root && getenv("KUBERNETES_SERVICE_HOST")))
		return "kubernetes";
	if (mori_root_exists(root, "/.dockerenv"))
		return "docker";
	if (mori_root_exists(root, "/run/.containerenv"))
		return "podman";
	if (mori_root_exists(root, "/.singularity.d"))
		return "apptainer";
	mori_root_read(root, text, sizeof(text), "/proc/1/cgroup");
	if (strstr(text, "kubepods"))
		return "kubernetes";
	if (strstr(text, "/docker") || mori_root_exists(root, "/run/systemd/container"))
		return "other";
	return NULL;
}

static void read_memlock(const char *root, json_t *facts)
{
	MORI_AUTO_FREE char *limit = mori_find_line(root, "/proc/self/limits", "Max locked memory");
	char *end = limit;
	long bytes = limit ? strtol(limit, &end, 10) : 0;

	if (limit && mori_starts_with(limit, "unlimited"))
		mori_fact_set_int(facts, HOST_MEMLOCK, -1);
	else if (end != limit)
		mori_fact_set_int(facts, HOST_MEMLOCK, bytes);
	else
		mori_fact_set_unread(facts, HOST_MEMLOCK, "/proc/self/limits does not give it");
}

/* Returns bytes, or -1 for no limit. A tmpfs shows no size while it has the default, half the RAM.
 */
static long size_of_mount(const struct mntent *mount)
{
	const char *option = strcmp(mount->mnt_type, "tmpfs") && strcmp(mount->mnt_type, "devtmpfs")
				     ? NULL
				     : hasmntopt(mount, "size");
	char text[32];
	size_t bytes;

	if (!option || sscanf(option, "size=%31[^,]", text) != 1 || mori_parse_size(text, &bytes) ||
	    !bytes)
		return -1;
	return (long)MIN(bytes, LONG_MAX);
}

/* The last mount hides the earlier ones. Without one of its own, /dev/shm is a folder of /dev. */
static void read_shared_memory(const char *root, json_t *facts)
{
	MORI_AUTO_CLOSE FILE *file = mori_root_stream(root, "/proc/self/mounts");
	char line[4096];
	struct mntent mount;
	bool own = false;

	mori_fact_set_unread(facts, HOST_SHM, "/proc/self/mounts does not show it");
	while (file && getmntent_r(file, &mount, line, sizeof(line))) {
		own |= !strcmp(mount.mnt_dir, "/dev/shm");
		if (!strcmp(mount.mnt_dir, own ? "/dev/shm" : "/dev"))
			mori_fact_set_int(facts, HOST_SHM, size_of_mount(&mount));
	}
}

static void read_privileges(const char *root, json_t *facts)
{
	MORI_AUTO_FREE char *users = mori_find_line(root, "/proc/self/status", "Uid:");
	MORI_AUTO_FREE char *capabilities = mori_find_line(root, "/proc/self/status", "CapEff:");
	char map[256], *second;

	/* A capability held inside a user namespace does not lift the limit. */
	mori_root_read(root, map, sizeof(map), "/proc/self/uid_map");
	mori_fact_set_bool(facts, HOST_USER_NAMESPACE, *map && !strstr(map, " 4294967295"));
	if (users) {
		(void)strtol(users, &second, 10);
		mori_fact_set_int(facts, HOST_UID, strtol(second, NULL, 10));
	}
	if (capabilities)
		mori_fact_set_bool(facts, HOST_IPC_LOCK,
				   strtoull(capabilities, NULL, 16) >> CAP_IPC_LOCK & 1);
}

static void read_recorded_class(const char *root, json_t *facts)
{
	int level, class, err = mori_class_recorded(root, &level, &class);

	if (!err)
		mori_fact_set(facts, HOST_RECORDED_CLASS, mori_class_record(level, class));
	else
		mori_fact_set_unread(facts, HOST_RECORDED_CLASS, MORI_CLASS_FILE ": %s",
				     strerror(-err));
}

void mori_collect_host(const struct mori_collection *node)
{
	json_t *facts = node->facts;
	MORI_AUTO_FREE char *flags = mori_find_line(node->root, "/proc/cpuinfo", "flags");
	MORI_AUTO_FREE char *system =
		mori_find_line(node->root, "/etc/os-release", "PRETTY_NAME=\"");
	char namespace[64];

	mori_fact_read(facts, HOST_KERNEL, node->root, "/proc/sys/kernel/osrelease");
	if (system)
		mori_fact_set_format(facts, HOST_SYSTEM, "%.*s", (int)strcspn(system, "\""),
				     system);
	mori_fact_set_text(facts, HOST_CONTAINER, find_container(node->root));
	mori_fact_set_bool(facts, HOST_VIRTUAL_MACHINE,
			   flags && mori_list_has(flags, "hypervisor"));
	if (!mori_root_link_name(node->root, namespace, sizeof(namespace), "/proc/self/ns/net"))
		mori_fact_set_text(facts, HOST_NETWORK_NAMESPACE, namespace);
	read_memlock(node->root, facts);
	read_shared_memory(node->root, facts);
	read_privileges(node->root, facts);
	read_recorded_class(node->root, facts);
}
