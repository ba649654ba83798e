/* The kernel, the container or virtual machine around us, and what this process may do. */
#include <linux/capability.h>
#include <mntent.h>
#include <stdlib.h>

#include "cli/collect/node.h"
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

static void read_memlock(const char *root, json_t *host)
{
	char *limit = mori_find_line(root, "/proc/self/limits", "Max locked memory");
	char *end = limit;
	long bytes = limit ? strtol(limit, &end, 10) : 0;

	if (limit && mori_starts_with(limit, "unlimited"))
		mori_json_set_int(host, "memlock", -1);
	else if (end != limit)
		mori_json_set_int(host, "memlock", bytes);
	else
		mori_json_set_unread(host, "memlock", "/proc/self/limits does not give it");
	free(limit);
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
static void read_shared_memory(const char *root, json_t *host)
{
	FILE *file = mori_root_stream(root, "/proc/self/mounts");
	char line[4096];
	struct mntent mount;
	bool own = false;

	mori_json_set_unread(host, "shm", "/proc/self/mounts does not show it");
	while (file && getmntent_r(file, &mount, line, sizeof(line))) {
		own |= !strcmp(mount.mnt_dir, "/dev/shm");
		if (!strcmp(mount.mnt_dir, own ? "/dev/shm" : "/dev"))
			mori_json_set_int(host, "shm", size_of_mount(&mount));
	}
	if (file)
		fclose(file);
}

static void read_privileges(const char *root, json_t *host)
{
	char *users = mori_find_line(root, "/proc/self/status", "Uid:");
	char *capabilities = mori_find_line(root, "/proc/self/status", "CapEff:");
	char map[256], *second;

	/* A capability held inside a user namespace does not lift the limit. */
	mori_root_read(root, map, sizeof(map), "/proc/self/uid_map");
	mori_json_set_bool(host, "user_namespace", *map && !strstr(map, " 4294967295"));
	if (users) {
		(void)strtol(users, &second, 10);
		mori_json_set_int(host, "uid", strtol(second, NULL, 10));
	}
	if (capabilities)
		mori_json_set_bool(host, "ipc_lock",
				   strtoull(capabilities, NULL, 16) >> CAP_IPC_LOCK & 1);
	free(users);
	free(capabilities);
}

static void read_recorded_class(const char *root, json_t *host)
{
	int level, class, err = mori_class_recorded(root, &level, &class);

	if (!err)
		json_object_set_new(host, "recorded_class",
				    json_pack("{sisi}", "sl", level, "tc", class));
	else
		mori_json_set_unread(host, "recorded_class", MORI_CLASS_FILE ": %s",
				     strerror(-err));
}

void mori_collect_host(const struct mori_collection *node)
{
	json_t *host = mori_json_add_object(node->facts, "host");
	char *flags = mori_find_line(node->root, "/proc/cpuinfo", "flags");
	char *system = mori_find_line(node->root, "/etc/os-release", "PRETTY_NAME=\"");
	char namespace[64];

	mori_json_read_text(host, "kernel", node->root, "/proc/sys/kernel/osrelease");
	if (system)
		mori_json_set_format(host, "system", "%.*s", (int)strcspn(system, "\""), system);
	mori_json_set_text(host, "container", find_container(node->root));
	mori_json_set_bool(host, "virtual_machine", flags && mori_list_has(flags, "hypervisor"));
	if (!mori_root_link_name(node->root, namespace, sizeof(namespace), "/proc/self/ns/net"))
		mori_json_set_text(host, "network_namespace", namespace);
	read_memlock(node->root, host);
	read_shared_memory(node->root, host);
	read_privileges(node->root, host);
	read_recorded_class(node->root, host);
	free(flags);
	free(system);
}
