#include "cli/setup/store.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <unistd.h>

#include "cli/collect/setup_records.h"
#include "cli/util/output.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"
#include "runtime/topo/class.h"

#define LOCK MORI_STORE "/lock"
#define TOOL_LOCK MORI_STORE "/tool/lock"
#define LOCK_SECONDS 5
#define LOCK_RETRY_MS 50

static char *under_root(const struct mori_setup *setup, const char *path)
{
	return mori_format("%s%s", setup->target.node.root, path);
}

/* Makes the folders above @path. Every user's jobs read the files in them. */
bool mori_store_make_folders(const struct mori_setup *setup, const char *path)
{
	char *full = under_root(setup, path), *slash = full + strlen(setup->target.node.root);
	bool made = true;

	while (made && (slash = strchr(slash + 1, '/'))) {
		*slash = '\0';
		made = !mkdir(full, 0755) || errno == EEXIST;
		if (!made)
			mori_setup_fail(setup, "cannot make %s: %s", full, strerror(errno));
		*slash = '/';
	}
	free(full);
	return made;
}

/* A rename or a removal lasts through a power cut only once its folder is on the disk. */
static void sync_folder_of(char *path)
{
	int fd;

	*strrchr(path, '/') = '\0';
	fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd >= 0) {
		fsync(fd);
		close(fd);
	}
}

bool mori_store_save(const struct mori_setup *setup, const char *path, const char *text)
{
	MORI_AUTO_FREE char *full = under_root(setup, path);
	bool saved =
		mori_store_make_folders(setup, path) && mori_write_file(full, text, strlen(text));

	sync_folder_of(full);
	return saved;
}

bool mori_store_remove(const struct mori_setup *setup, const char *path)
{
	MORI_AUTO_FREE char *full = under_root(setup, path);
	bool gone = !unlink(full) || errno == ENOENT;

	if (!gone)
		mori_setup_fail(setup, "cannot remove %s: %s", full, strerror(errno));
	sync_folder_of(full);
	return gone;
}

/* Returns an exit status. @owner says who has the lock, if it cannot be had. */
static int take_lock(const struct mori_setup *setup, const char *name, double seconds,
		     const char *owner, int *fd)
{
	int64_t deadline = mori_deadline_in(MAX(setup->wait_seconds, seconds));
	MORI_AUTO_FREE char *path = NULL;
	int err;

	if (!mori_store_make_folders(setup, name))
		return MORI_EXIT_INCOMPLETE;
	path = under_root(setup, name);
	/* Any user who can open the lock can hold it, so only its owner may open it. */
	*fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
	do {
		err = *fd < 0 || flock(*fd, LOCK_EX | LOCK_NB) ? errno : 0;
		if (err == EWOULDBLOCK)
			poll(NULL, 0, LOCK_RETRY_MS);
	} while (err == EWOULDBLOCK && !mori_deadline_passed(deadline));
	if (err == EWOULDBLOCK)
		mori_setup_fail(setup,
				"%s and holds %s ('sudo fuser -v' names it); nothing was changed "
				"(--wait waits longer)",
				owner, path);
	else if (err)
		mori_setup_fail(setup, "cannot lock %s: %s; nothing was changed", path,
				strerror(err));
	return err == EWOULDBLOCK ? MORI_EXIT_FAILED : err ? MORI_EXIT_INCOMPLETE : MORI_EXIT_OK;
}

int mori_store_lock(struct mori_setup *setup)
{
	int fd, status;

	if (setup->tool_lock > 0)
		return MORI_EXIT_OK;
	status = take_lock(setup, LOCK, LOCK_SECONDS, "another mori setup is running", &fd);
	return status ? status
		      : take_lock(setup, TOOL_LOCK, setup->reading.machine.tool_seconds,
				  "a vendor's tool that an earlier run started is still running",
				  &setup->tool_lock);
}

void mori_store_unlock(const struct mori_setup *setup)
{
	/* A daemon that a tool has started would keep the lock for good. */
	if (setup->tool_lock > 0 && !setup->tool_was_left)
		flock(setup->tool_lock, LOCK_UN);
}

bool mori_store_is_ephemeral(const struct mori_setup *setup)
{
	char *line = NULL, point[PATH_MAX];
	bool ephemeral = mori_fact(setup->node, HOST_CONTAINER);
	MORI_AUTO_CLOSE FILE *mounts =
		ephemeral ? mori_root_stream(setup->target.node.root, "/proc/self/mountinfo")
			  : NULL;
	size_t size = 0;

	while (mounts && getline(&line, &size, mounts) > 0)
		if (sscanf(line, "%*s %*s %*s %*s %4095s", point) == 1 &&
		    mori_list_has("/var,/var/lib," MORI_STORE, point))
			ephemeral = strstr(line, " - tmpfs ") || strstr(line, " - overlay ");
	free(line);
	return ephemeral;
}

bool mori_store_read(const struct mori_setup *setup, const char *path, struct mori_text *text)
{
	FILE *file = mori_root_stream(setup->target.node.root, "%s", path);
	char block[4096];
	size_t size;

	if (!file)
		return false;
	while (text->length < MORI_STORE_MAX_SIZE && (size = fread(block, 1, sizeof(block), file)))
		mori_text_append(text, block, size);
	fclose(file);
	return true;
}

bool mori_store_update(const struct mori_setup *setup, const char *path, const char *text)
{
	MORI_AUTO_TEXT struct mori_text old = { 0 };
	bool same = mori_store_read(setup, path, &old) && !strcmp(mori_text_get(&old), text);

	return same || mori_store_save(setup, path, text);
}

bool mori_store_record_class(const struct mori_setup *setup, const json_t *class)
{
	MORI_AUTO_TEXT struct mori_text text = { 0 };

	if (!class)
		return mori_store_remove(setup, MORI_CLASS_FILE);
	mori_text_add(&text, MORI_CLASS_FORMAT, (int)MAX(mori_fact_int(class, CLASS_SL, -1), 0),
		      (int)MAX(mori_fact_int(class, CLASS_TC, -1), 0));
	if (mori_fact_text(class, CLASS_ORIGIN, NULL))
		mori_text_add(&text, MORI_CLASS_ORIGIN "%s\n",
			      mori_fact_text(class, CLASS_ORIGIN, ""));
	return mori_store_update(setup, MORI_CLASS_FILE, text.data);
}

bool mori_store_rename(const struct mori_setup *setup, const char *from, const char *to)
{
	MORI_AUTO_FREE char *old = under_root(setup, from), *new = under_root(setup, to);
	bool renamed = !rename(old, new);

	if (!renamed)
		mori_setup_fail(setup, "cannot write %s: %s", new, strerror(errno));
	sync_folder_of(new);
	return renamed;
}
