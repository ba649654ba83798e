#include "runtime/base/resources.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "runtime/base/log.h"
#include "runtime/base/root.h"

/* For what is opened later: pidfds, a replacement's bootstraps, and the application's files. */
#define SPARE_DESCRIPTORS 512

int mori_available_memory(size_t *bytes)
{
	char text[512];
	const char *line;
	long limit;
	int err = mori_root_read("", text, sizeof(text), "/proc/meminfo");

	line = err ? NULL : strstr(text, "MemAvailable:");
	if (!line)
		return -ENOENT;
	*bytes = strtoull(strchr(line, ':') + 1, NULL, 10) * 1024;
	/* A container's limit does not show in meminfo. */
	if (!mori_root_read_long("", &limit, "/sys/fs/cgroup/memory.max"))
		*bytes = MIN(*bytes, (size_t)limit);
	return 0;
}

/* 0 if /proc is not mounted. */
static long open_descriptors(void)
{
	DIR *folder = opendir("/proc/self/fd");
	long count = 0;

	if (!folder)
		return 0;
	for (const struct dirent *entry; (entry = readdir(folder));)
		count += entry->d_name[0] != '.';
	closedir(folder);
	return count - 1;
}

int mori_reserve_descriptors(int count)
{
	rlim_t needed = open_descriptors() + count;
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) || needed + SPARE_DESCRIPTORS <= limit.rlim_cur)
		return 0;
	if (needed <= limit.rlim_max &&
	    !setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max }))
		return 0;
	if (needed <= limit.rlim_cur)
		return 0;
	return mori_log_error(EMFILE, "this process needs %lu descriptors, and ulimit -Hn is %lu",
			      (unsigned long)needed, (unsigned long)limit.rlim_max);
}
