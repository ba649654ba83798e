#include "cli/util/output.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "common/text.h"

/* These return 0 or an errno. */
static int write_and_close(int fd, const char *data, size_t size, bool durable)
{
	int err = fd < 0 ? errno : 0;

	while (size && !err) {
		ssize_t written = write(fd, data, size);

		if (written < 0 && errno != EINTR)
			err = errno;
		data += MAX(written, 0);
		size -= MAX(written, 0);
	}
	if (!err && durable && fsync(fd))
		err = errno;
	if (fd >= 0 && close(fd) && !err)
		err = errno;
	return err;
}

static int replace_file(const char *path, const struct stat *old, const void *data, size_t size)
{
	unsigned int luck = 0; /* a pid would be the same in every container */
	MORI_AUTO_FREE char *temporary = NULL;
	int fd, err;

	mori_random(&luck, sizeof(luck));
	temporary = mori_format("%s.%08x.tmp", path, luck);
	fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
	if (fd >= 0 && old)
		fchmod(fd, old->st_mode & 0777);
	err = write_and_close(fd, data, size, true);
	if (!err && rename(temporary, path))
		err = errno;
	if (err && fd >= 0)
		unlink(temporary);
	return err;
}

/* The room is taken first, so that a full disk leaves the old contents. */
static int overwrite_file(const char *path, off_t old_size, const void *data, size_t size)
{
	struct rlimit limit;
	int fd, err;

	if (!getrlimit(RLIMIT_FSIZE, &limit) && size > limit.rlim_cur)
		return EFBIG;
	fd = open(path, O_WRONLY | O_CLOEXEC);
	if (fd < 0)
		return errno;
	err = size && fallocate(fd, 0, 0, (off_t)size) && errno != EOPNOTSUPP ? errno : 0;
	if (ftruncate(fd, err ? old_size : (off_t)size) && !err)
		err = errno;
	if (!err)
		return write_and_close(fd, data, size, true);
	close(fd);
	return err;
}

bool mori_write_file(const char *path, const void *data, size_t size)
{
	MORI_AUTO_FREE char *target = realpath(path, NULL);
	struct stat old;
	bool exists = !stat(path, &old);
	int err;

	if (exists && (!S_ISREG(old.st_mode) || mori_starts_with(path, "/dev/std")))
		err = write_and_close(open(path, O_WRONLY | O_APPEND | O_CLOEXEC), data, size,
				      false);
	else
		err = replace_file(target ? target : path, exists ? &old : NULL, data, size);
	/* A file that is mounted into a container can be written, but not replaced. */
	if (exists && S_ISREG(old.st_mode) && (err == EBUSY || err == EACCES || err == EROFS))
		err = overwrite_file(path, old.st_size, data, size);
	if (err)
		mori_complain("cannot write %s: %s", path, strerror(err));
	return !err;
}
