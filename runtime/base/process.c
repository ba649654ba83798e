#include "runtime/base/process.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/base/root.h"

struct mori_process mori_process_self(void)
{
	struct {
		char boot[64];
		uint64_t inode;
	} place = { 0 };
	struct stat namespace;

	if (mori_root_read("", place.boot, sizeof(place.boot), "/proc/sys/kernel/random/boot_id") ||
	    stat("/proc/self/ns/pid", &namespace))
		return (struct mori_process){ 0, getpid() };
	place.inode = namespace.st_ino;
	return (struct mori_process){ mori_hash(&place, sizeof(place)), getpid() };
}

int mori_process_open(struct mori_process process)
{
	long pidfd;

	if (!process.pid_namespace || process.pid > INT_MAX ||
	    process.pid_namespace != mori_process_self().pid_namespace)
		return -ESRCH;
	pidfd = syscall(SYS_pidfd_open, (pid_t)process.pid, 0);
	return pidfd < 0 ? -errno : (int)pidfd;
}

bool mori_process_has_ended(int pidfd)
{
	return poll(&(struct pollfd){ pidfd, POLLIN }, 1, 0) > 0;
}

int mori_process_read(int pid, int *parent, int64_t *started_ms)
{
	enum {
		PARENT_FIELD = 4,
		START_FIELD = 22
	};
	char text[1024], *rest;
	int err = mori_root_read("", text, sizeof(text), "/proc/%d/stat", pid);

	/* The second field is the process's name, in brackets, and may hold anything. */
	rest = err ? NULL : strrchr(text, ')');
	for (int field = 2; rest; field++) {
		const char *value = strsep(&rest, " ");

		if (field == PARENT_FIELD)
			*parent = (int)strtol(value, NULL, 10);
		if (field == START_FIELD) {
			*started_ms = strtoll(value, NULL, 10) * 1000 / sysconf(_SC_CLK_TCK);
			return 0;
		}
	}
	return err ? err : -EPROTO;
}

bool mori_process_find_text(int pid, const char *file, const char *text, char *next, size_t size)
{
	FILE *stream = mori_root_stream("", "/proc/%d/%s", pid, file);
	bool found = false;
	char *entry = NULL;
	size_t room = 0;

	while (stream && !found && getdelim(&entry, &room, '\0', stream) > 0)
		found = !strcmp(entry, text);
	if (found && next && getdelim(&entry, &room, '\0', stream) > 0)
		snprintf(next, size, "%s", entry);
	free(entry);
	if (stream)
		fclose(stream);
	return found;
}
