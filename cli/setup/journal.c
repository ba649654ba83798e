#include "cli/setup/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "cli/collect/setup_records.h"
#include "cli/setup/boot.h"
#include "cli/util/input.h"
#include "cli/util/output.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"
#include "runtime/topo/class.h"

#define JOURNAL_FORMAT "mori-journal"
#define JOURNAL_VERSION 1
#define MAX_JOURNAL_SIZE (4 << 20)
#define LOCK MORI_STATE_FOLDER "/lock"
#define TOOL_LOCK MORI_STATE_FOLDER "/tool/lock"
#define LOCK_SECONDS 5
#define LOCK_RETRY_MS 50

static char *under_root(const struct mori_setup *setup, const char *path)
{
	return mori_format("%s%s", setup->target.node.root, path);
}

/* Those above the file at @path. Jobs of every user read what is in them. */
bool mori_state_make_folders(const struct mori_setup *setup, const char *path)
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

bool mori_state_save(const struct mori_setup *setup, const char *path, const char *text)
{
	char *full = under_root(setup, path);
	bool saved =
		mori_state_make_folders(setup, path) && mori_write_file(full, text, strlen(text));

	sync_folder_of(full);
	free(full);
	return saved;
}

bool mori_state_remove(const struct mori_setup *setup, const char *path)
{
	char *full = under_root(setup, path);
	bool gone = !unlink(full) || errno == ENOENT;

	if (!gone)
		mori_setup_fail(setup, "cannot remove %s: %s", full, strerror(errno));
	sync_folder_of(full);
	free(full);
	return gone;
}

/* Returns an exit status. @holder says who has the lock, if it cannot be had. */
static int take_lock(const struct mori_setup *setup, const char *name, double seconds,
		     const char *holder, int *fd)
{
	int64_t deadline = mori_deadline_in(MAX(setup->wait_seconds, seconds));
	char *path;
	int err;

	if (!mori_state_make_folders(setup, name))
		return MORI_EXIT_INCOMPLETE;
	path = under_root(setup, name);
	/* Whoever can open it can hold it, so only its owner may. */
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
				holder, path);
	else if (err)
		mori_setup_fail(setup, "cannot lock %s: %s; nothing was changed", path,
				strerror(err));
	free(path);
	return err == EWOULDBLOCK ? MORI_EXIT_FAILED : err ? MORI_EXIT_INCOMPLETE : MORI_EXIT_OK;
}

int mori_state_lock(struct mori_setup *setup)
{
	int fd, status = take_lock(setup, LOCK, LOCK_SECONDS, "another mori setup is running", &fd);

	return status ? status
		      : take_lock(setup, TOOL_LOCK, setup->reading.machine.tool_seconds,
				  "a vendor's tool that an earlier run started is still running",
				  &setup->tool_lock);
}

void mori_state_unlock(const struct mori_setup *setup)
{
	/* A daemon that a tool has started would keep the lock for good. */
	if (setup->tool_lock > 0 && !setup->tool_was_left)
		flock(setup->tool_lock, LOCK_UN);
}

bool mori_state_is_fleeting(const struct mori_setup *setup)
{
	char *line = NULL, point[PATH_MAX];
	bool fleeting = mori_fact(setup->node, HOST_CONTAINER);
	FILE *mounts =
		fleeting ? mori_root_stream(setup->target.node.root, "/proc/self/mountinfo") : NULL;
	size_t size = 0;

	while (mounts && getline(&line, &size, mounts) > 0)
		if (sscanf(line, "%*s %*s %*s %*s %4095s", point) == 1 &&
		    mori_list_has("/var,/var/lib," MORI_STATE_FOLDER, point))
			fleeting = strstr(line, " - tmpfs ") || strstr(line, " - overlay ");
	if (mounts)
		fclose(mounts);
	free(line);
	return fleeting;
}

bool mori_state_read(const struct mori_setup *setup, const char *path, struct mori_text *text)
{
	FILE *file = mori_root_stream(setup->target.node.root, "%s", path);
	char block[4096];
	size_t size;

	if (!file)
		return false;
	while (text->length < MAX_JOURNAL_SIZE && (size = fread(block, 1, sizeof(block), file)))
		mori_text_append(text, block, size);
	fclose(file);
	return true;
}

bool mori_state_update(const struct mori_setup *setup, const char *path, const char *text)
{
	struct mori_text old = { 0 };
	bool same = mori_state_read(setup, path, &old) && !strcmp(mori_text_get(&old), text);

	mori_text_free(&old);
	return same || mori_state_save(setup, path, text);
}

bool mori_state_record_class(const struct mori_setup *setup, const json_t *class)
{
	struct mori_text text = { 0 };
	bool saved;

	if (!class)
		return mori_state_remove(setup, MORI_CLASS_FILE);
	mori_text_add(&text, MORI_CLASS_FORMAT, (int)MAX(mori_fact_int(class, CLASS_SL, -1), 0),
		      (int)MAX(mori_fact_int(class, CLASS_TC, -1), 0));
	if (mori_fact_text(class, CLASS_ORIGIN, NULL))
		mori_text_add(&text, MORI_CLASS_ORIGIN "%s\n",
			      mori_fact_text(class, CLASS_ORIGIN, ""));
	saved = mori_state_update(setup, MORI_CLASS_FILE, text.data);
	mori_text_free(&text);
	return saved;
}

/* What an unfinished run found is older than @before, and is still the state to go back to. */
static json_t *with_unrestored(const struct mori_setup *setup, const json_t *before)
{
	json_t *states = json_deep_copy(before);

	mori_each(old, setup->unrestored) {
		const char *pci = mori_json_text(old, "pci", "");
		json_t *state = mori_json_find(states, "pci", pci);

		if (!mori_fact_is(mori_fact_find(setup->node, NODE_NICS, DEVICE_PCI, pci),
				  NIC_VENDOR, mori_json_text(old, "vendor", "")))
			continue;
		if (!state) {
			json_array_append(states, old);
			continue;
		}
		json_object_update(mori_json(state, "settings"), mori_json(old, "settings"));
		json_object_update_missing(state, old);
	}
	return states;
}

/* A journal of 0.1 has no "boot". Its run installed the boot files if they are the newer. */
void mori_journal_infer_boot_files(const struct mori_setup *setup, const char *path,
				   json_t *journal)
{
	const char *root = setup->target.node.root;
	struct stat own, profile;

	if (json_object_get(journal, "boot") || mori_root_stat(root, &own, "%s", path) ||
	    mori_root_stat(root, &profile, MORI_BOOT_PROFILE))
		return;
	if (profile.st_mtim.tv_sec != own.st_mtim.tv_sec
		    ? profile.st_mtim.tv_sec > own.st_mtim.tv_sec
		    : profile.st_mtim.tv_nsec >= own.st_mtim.tv_nsec)
		mori_json_add_object(journal, "boot");
}

/* New JSON: the last journal that changed a NIC, or NULL. */
static json_t *load_earlier(const struct mori_setup *setup)
{
	struct mori_text text = { 0 };
	json_t *journal, *earlier;

	mori_state_read(setup, MORI_JOURNAL, &text);
	journal = json_loads(mori_text_get(&text), 0, NULL);
	mori_journal_infer_boot_files(setup, MORI_JOURNAL, journal);
	earlier = json_incref(json_array_size(mori_json(journal, "nics"))
				      ? journal
				      : json_object_get(journal, "earlier"));
	json_decref(journal);
	mori_text_free(&text);
	return earlier;
}

bool mori_journal_begin(const struct mori_setup *setup, json_t *before)
{
	json_t *journal = json_pack("{sssisIsO?soso?so*}", "format", JOURNAL_FORMAT, "version",
				    JOURNAL_VERSION, "time", (json_int_t)time(NULL), "class",
				    mori_fact(setup->node, HOST_RECORDED_CLASS), "nics",
				    with_unrestored(setup, before), "boot",
				    setup->persist ? mori_boot_files(setup) : NULL, "earlier",
				    json_array_size(before) ? NULL : load_earlier(setup));
	char *text = json_dumps(journal, JSON_COMPACT);
	bool saved = text && mori_state_save(setup, MORI_PENDING_JOURNAL, text);

	if (!saved)
		mori_setup_fail(setup, "without a journal, nothing was changed");
	free(text);
	json_decref(journal);
	return saved;
}

static bool move(const struct mori_setup *setup, const char *from, const char *to)
{
	char *old = under_root(setup, from), *new = under_root(setup, to);
	bool renamed = !rename(old, new);

	if (!renamed)
		mori_setup_fail(setup, "cannot write %s: %s", new, strerror(errno));
	sync_folder_of(new);
	free(old);
	free(new);
	return renamed;
}

bool mori_journal_commit(const struct mori_setup *setup)
{
	return move(setup, MORI_PENDING_JOURNAL, MORI_JOURNAL);
}

bool mori_journal_reopen(const struct mori_setup *setup, const char *path)
{
	return move(setup, path, MORI_PENDING_JOURNAL);
}

bool mori_journal_close(const struct mori_setup *setup, const json_t *journal)
{
	char *earlier = json_dumps(json_object_get(journal, "earlier"), JSON_COMPACT);
	bool saved = !earlier || mori_root_exists(setup->target.node.root, MORI_JOURNAL) ||
		     mori_state_save(setup, MORI_JOURNAL, earlier);

	free(earlier);
	return saved && mori_state_remove(setup, MORI_PENDING_JOURNAL);
}

static bool is_whole(const json_t *journal)
{
	mori_each(state, mori_json(journal, "nics"))
		if (!mori_json_text(state, "pci", NULL) || !mori_json_text(state, "vendor", NULL) ||
		    (!json_object_size(mori_json(state, "settings")) &&
		     !mori_json_true(state, "qos_unread")))
			return false;
	if (mori_json(journal, "boot") && !mori_boot_files_are_whole(mori_json(journal, "boot")))
		return false;
	return mori_json_is(journal, "format", JOURNAL_FORMAT) &&
	       mori_json_int(journal, "version", 0) == JOURNAL_VERSION &&
	       (json_array_size(mori_json(journal, "nics")) || mori_json(journal, "boot"));
}

bool mori_journal_load(const struct mori_setup *setup, const char *path, json_t **out)
{
	const char *root = setup->target.node.root;
	FILE *file = mori_root_stream(root, "%s", path);
	struct mori_input *input;
	json_t *journal;
	bool read;

	*out = NULL;
	if (!file && errno == ENOENT)
		return true;
	input = mori_input_open(file, MAX_JOURNAL_SIZE);
	journal = mori_input_json(input, NULL);
	read = !*input->problem;
	if (!read)
		mori_setup_fail(setup, "cannot read %s%s: %s", root, path, input->problem);
	mori_input_close(input);
	if (!read)
		return false;
	mori_json_clean(journal);
	if (is_whole(journal)) {
		*out = journal;
		return true;
	}
	if (mori_json_int(journal, "version", 0) > JOURNAL_VERSION)
		mori_setup_fail(
			setup,
			"%s%s is a journal of version %ld, from a newer mori; this one reads up "
			"to version %d. Nothing was changed",
			root, path, mori_json_int(journal, "version", 0), JOURNAL_VERSION);
	else
		mori_setup_fail(setup,
				"%s%s is damaged; move it away to go on. Nothing was changed", root,
				path);
	json_decref(journal);
	return false;
}
