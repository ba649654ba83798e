/*
 * For LD_PRELOAD: a driver whose reads block, which O_NONBLOCK does not prevent in sysfs. A read of
 * a file that matches the pattern SLOW_READ_FILES first takes SLOW_READ_MS.
 */
#include <fnmatch.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t read(int fd, void *buffer, size_t size)
{
	const char *pattern = getenv("SLOW_READ_FILES"), *delay = getenv("SLOW_READ_MS");
	char link[32], path[PATH_MAX] = "";

	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	if (pattern && delay && readlink(link, path, sizeof(path) - 1) > 0 &&
	    !fnmatch(pattern, path, 0) && !lseek(fd, 0, SEEK_CUR))
		poll(NULL, 0, (int)strtol(delay, NULL, 10));
	return syscall(SYS_read, fd, buffer, size);
}
