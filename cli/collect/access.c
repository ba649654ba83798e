#include "cli/collect/node.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <unistd.h>

#include "cli/util/lines.h"
#include "runtime/base/root.h"

static bool status_lists(const char *root, const char *key, unsigned int id)
{
	MORI_AUTO_FREE char *line = mori_find_line(root, "/proc/self/status", key),
			    *text = mori_format("%u", id);

	return line && mori_list_has(line, text);
}

/* Under a root the user is the one in its proc/self, so the kernel cannot be asked. */
static bool mode_allows(const char *root, const struct stat *status)
{
	MORI_AUTO_FREE char *capabilities = mori_find_line(root, "/proc/self/status", "CapEff:");
	bool overrides = capabilities && strtoull(capabilities, NULL, 16) >> CAP_DAC_OVERRIDE & 1;
	int shift = 0;

	if (status_lists(root, "Uid:", status->st_uid))
		shift = 6;
	else if (status_lists(root, "Gid:", status->st_gid) ||
		 status_lists(root, "Groups:", status->st_gid))
		shift = 3;
	return overrides || (status->st_mode >> shift & 6) == 6;
}

const char *mori_device_access(const char *root, const char *path)
{
	struct stat status;
	int err = mori_root_stat(root, &status, "%s", path), fd;

	if (err)
		return err == -EACCES ? "forbidden" : "absent";
	if (*root)
		return mode_allows(root, &status) ? "ok" : "forbidden";
	fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
	if (fd < 0)
		return errno == EACCES ? "forbidden" : "blocked";
	close(fd);
	return "ok";
}
