/*
 * Lays the described node's files over the machine's. A mount namespace would be shorter, but needs
 * a privilege that containers often lack.
 */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>

#include "preload.h"

#define UVERBS "/dev/infiniband/uverbs"

static char folder[PATH_MAX], root[PATH_MAX];
static int node;

/* Once, since a program may clear its environment later. */
static void read_environment(void)
{
	const char *text = getenv("PROVIDERS_NODE");

	node = text ? atoi(text) : 0;
	text = getenv("PROVIDERS_FOLDER");
	snprintf(folder, sizeof(folder), "%s", text ? text : "");
	snprintf(root, sizeof(root), "%s/node%d", folder, node);
}

const char *rig_folder(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, read_environment);
	return folder;
}

int rig_node(void)
{
	rig_folder();
	return node;
}

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/* The machine's own RDMA devices are hidden. Its other files show where the node has none. */
static const char *redirect(const char *path, char buffer[PATH_MAX])
{
	static const char *const hidden[] = { "/sys/class/infiniband", "/dev/infiniband",
					      "/etc/libibverbs.d" };
	static const char *const overlaid[] = { "/sys/class/",	  "/sys/bus/pci/", "/sys/devices/",
						"/sys/module/",	  "/sys/kernel/",  "/proc/sys/",
						"/proc/net/route" };
	bool always = false, if_there = false;
	int saved = errno;

	if (!path || *path != '/' || !*rig_folder())
		return path;
	for (size_t i = 0; i < COUNT_OF(hidden); i++)
		always |= starts_with(path, hidden[i]);
	for (size_t i = 0; i < COUNT_OF(overlaid); i++)
		if_there |= starts_with(path, overlaid[i]);
	if ((!always && !if_there) || snprintf(buffer, PATH_MAX, "%s%s", root, path) >= PATH_MAX)
		return path;
	always = always || !syscall(SYS_faccessat, AT_FDCWD, buffer, F_OK);
	errno = saved;
	return always ? buffer : path;
}

#define UNPACK(...) __VA_ARGS__
#define BY_PATH(type, name, parameters, arguments)                                                 \
	REPLACE(type, name, UNPACK parameters)                                                     \
	{                                                                                          \
		char buffer[PATH_MAX];                                                             \
                                                                                                   \
		path = redirect(path, buffer);                                                     \
		return NEXT(name)(UNPACK arguments);                                               \
	}
#define BY_PATH_64(type, name, parameters, arguments)                                              \
	BY_PATH(type, name, parameters, arguments)                                                 \
	BY_PATH(type, name##64, parameters, arguments)

/* clang-format off */
BY_PATH_64(FILE *, fopen, (const char *path, const char *mode), (path, mode))
BY_PATH_64(int, stat, (const char *path, void *status), (path, status))
BY_PATH_64(int, lstat, (const char *path, void *status), (path, status))
BY_PATH_64(int, fstatat, (int at, const char *path, void *status, int flags), (at, path, status, flags))
BY_PATH_64(int, scandir, (const char *path, void *list, void *keep, void *order), (path, list, keep, order))
BY_PATH(int, statx, (int at, const char *path, int flags, int mask, void *status), (at, path, flags, mask, status))
BY_PATH(DIR *, opendir, (const char *path), (path))
BY_PATH(int, chdir, (const char *path), (path))
BY_PATH(int, access, (const char *path, int mode), (path, mode))
BY_PATH(int, faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
BY_PATH(ssize_t, readlink, (const char *path, char *text, size_t size), (path, text, size))
BY_PATH(ssize_t, readlinkat, (int at, const char *path, char *text, size_t size), (at, path, text, size))
BY_PATH(ssize_t, getxattr, (const char *path, char *name, void *value, size_t size), (path, name, value, size))
BY_PATH(ssize_t, lgetxattr, (const char *path, char *name, void *value, size_t size), (path, name, value, size))
/* clang-format on */

REPLACE(char *, realpath, const char *path, char *out)
{
	char buffer[PATH_MAX];
	char *resolved = NEXT(realpath)(redirect(path, buffer), out);

	if (resolved && *rig_folder() && starts_with(resolved, root) &&
	    resolved[strlen(root)] == '/')
		memmove(resolved, resolved + strlen(root), strlen(resolved) - strlen(root) + 1);
	return resolved;
}

static int open_file(int at, const char *path, int flags, mode_t mode);

#define MODE(flags)                                                                                \
	__extension__({                                                                            \
		mode_t mode = 0;                                                                   \
		va_list rest;                                                                      \
		va_start(rest, flags);                                                             \
		if (((flags)&O_CREAT) || ((flags)&O_TMPFILE) == O_TMPFILE)                         \
			mode = va_arg(rest, mode_t);                                               \
		va_end(rest);                                                                      \
		mode;                                                                              \
	})

/* Programs built for a glibc before 2.33, as conda-forge's are, call the forms with a version. */
#define OPEN_AND_STAT(bits)                                                                        \
	REPLACE(int, openat##bits, int at, const char *path, int flags, ...)                       \
	{                                                                                          \
		return open_file(at, path, flags, MODE(flags));                                    \
	}                                                                                          \
	REPLACE(int, open##bits, const char *path, int flags, ...)                                 \
	{                                                                                          \
		return open_file(AT_FDCWD, path, flags, MODE(flags));                              \
	}                                                                                          \
	REPLACE(int, __open##bits##_2, const char *path, int flags)                                \
	{                                                                                          \
		return open_file(AT_FDCWD, path, flags, 0);                                        \
	}                                                                                          \
	REPLACE(int, fstat##bits, int fd, struct stat *status)                                     \
	{                                                                                          \
		int failed = NEXT(fstat##bits)(fd, status);                                        \
                                                                                                   \
		if (!failed)                                                                       \
			describe_uverbs(fd, status);                                               \
		return failed;                                                                     \
	}                                                                                          \
	REPLACE(int, __fxstat##bits, int version, int fd, struct stat *status)                     \
	{                                                                                          \
		return (void)version, replaced_fstat(fd, status);                                  \
	}                                                                                          \
	REPLACE(int, __xstat##bits, int version, const char *path, struct stat *status)            \
	{                                                                                          \
		return (void)version, replaced_stat(path, status);                                 \
	}                                                                                          \
	REPLACE(int, __lxstat##bits, int version, const char *path, struct stat *status)           \
	{                                                                                          \
		return (void)version, replaced_lstat(path, status);                                \
	}

OPEN_AND_STAT()
OPEN_AND_STAT(64)

static int open_file(int at, const char *path, int flags, mode_t mode)
{
	char buffer[PATH_MAX];
	const char *actual = redirect(path, buffer);

	if (actual != path && starts_with(path, UVERBS) && !replaced_access(path, F_OK))
		return open_uverbs(atoi(path + strlen(UVERBS)));
	return NEXT(openat)(at, actual, flags, mode);
}
