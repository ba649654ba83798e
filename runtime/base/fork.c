#include "runtime/base/fork.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/base/util.h"

/* A fork handler takes no argument, so this has to be global. */
static struct {
	pthread_once_t once;
	pthread_mutex_t lock;
	ino_t *inodes; /* by descriptor; they tell a socket from a later file with its number */
	size_t count;
} own_sockets = { PTHREAD_ONCE_INIT, PTHREAD_MUTEX_INITIALIZER };

static void lock(void)
{
	pthread_mutex_lock(&own_sockets.lock);
}

static void unlock(void)
{
	pthread_mutex_unlock(&own_sockets.lock);
}

static void close_in_child(void)
{
	struct stat file;

	for (size_t fd = 0; fd < own_sockets.count; fd++) {
		if (own_sockets.inodes[fd] && !fstat((int)fd, &file) && S_ISSOCK(file.st_mode) &&
		    file.st_ino == own_sockets.inodes[fd])
			close((int)fd);
		own_sockets.inodes[fd] = 0;
	}
	unlock();
}

static void install_handlers(void)
{
	pthread_atfork(lock, unlock, close_in_child);
}

void mori_fork_block(void)
{
	pthread_once(&own_sockets.once, install_handlers);
	lock();
}

static int remember(int fd)
{
	struct stat file;

	if ((size_t)fd >= own_sockets.count) {
		size_t count = 2 * (size_t)fd + 64;
		ino_t *inodes = reallocarray(own_sockets.inodes, count, sizeof(*inodes));

		if (!inodes)
			return -ENOMEM;
		memset(inodes + own_sockets.count, 0,
		       (count - own_sockets.count) * sizeof(*inodes));
		own_sockets.inodes = inodes;
		own_sockets.count = count;
	}
	if (fstat(fd, &file))
		return -errno;
	own_sockets.inodes[fd] = file.st_ino;
	return 0;
}

int mori_fork_unblock(int fd)
{
	int err = fd < 0 ? -errno : remember(fd);

	if (err && fd >= 0)
		close(fd);
	unlock();
	return err ? err : fd;
}
