#include "cli/collect/timed_read.h"

#include <errno.h>
#include <pthread.h>
#include <sys/queue.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/root.h"

#define MAX_FILE_SIZE (4 << 20)

struct reader {
	char *root, *folder;
	json_t *names, *files;
	pthread_cond_t finished;
	bool done, late; /* a late reader frees itself */
	LIST_ENTRY(reader) link;
};

/* Guards the list, and each reader's files and flags. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, reader) late_readers;

static json_t *read_file(const struct reader *reader, const char *name)
{
	int fd = mori_root_open(reader->root, "%s/%s", reader->folder, name),
	    err = fd < 0 ? -fd : 0;
	MORI_AUTO_TEXT struct mori_text bytes = { 0 };
	/* Always a whole page: amdgpu takes a buffer too short for one row as the end of a list. */
	char page[4096];

	for (ssize_t got; !err && (got = read(fd, page, sizeof(page)));) {
		if (got > 0)
			mori_text_append(&bytes, page, got);
		else if (errno != EINTR)
			err = errno;
		if (bytes.length > MAX_FILE_SIZE)
			err = EFBIG;
	}
	if (fd >= 0)
		close(fd);
	return err ? json_integer(err) : json_stringn_nocheck(mori_text_get(&bytes), bytes.length);
}

static void free_reader(struct reader *reader)
{
	pthread_cond_destroy(&reader->finished);
	json_decref(reader->names);
	json_decref(reader->files);
	free(reader->root);
	free(reader->folder);
	free(reader);
}

static void *read_files(void *argument)
{
	struct reader *reader = argument;
	bool late = false;

	for (size_t i = 0; !late && i < json_array_size(reader->names); i++) {
		const char *name = json_string_value(json_array_get(reader->names, i));
		json_t *content = read_file(reader, name);

		pthread_mutex_lock(&lock);
		json_object_set_new(reader->files, name, content);
		late = reader->late;
		pthread_mutex_unlock(&lock);
	}
	pthread_mutex_lock(&lock);
	reader->done = true;
	if (reader->late) {
		LIST_REMOVE(reader, link);
		free_reader(reader);
	} else {
		pthread_cond_signal(&reader->finished);
	}
	pthread_mutex_unlock(&lock);
	return NULL;
}

static bool has_late_reader(const char *root, const char *folder)
{
	struct reader *reader;
	bool found = false;

	pthread_mutex_lock(&lock);
	LIST_FOREACH(reader, &late_readers, link)
		found |= !strcmp(reader->root, root) && !strcmp(reader->folder, folder);
	pthread_mutex_unlock(&lock);
	return found;
}

static struct reader *new_reader(const char *root, const char *folder, const json_t *names)
{
	struct reader *reader = mori_alloc(1, sizeof(*reader));
	pthread_condattr_t monotonic;

	reader->root = mori_format("%s", root);
	reader->folder = mori_format("%s", folder);
	reader->names = json_deep_copy(names);
	reader->files = json_object();
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&reader->finished, &monotonic);
	pthread_condattr_destroy(&monotonic);
	return reader;
}

/* Takes @reader, and moves to @files what it has read by @deadline. Returns the errno of the rest.
 */
static int run_reader(struct reader *reader, int64_t deadline, json_t *files)
{
	struct timespec end = mori_timespec(deadline);
	pthread_t thread;
	int err = pthread_create(&thread, NULL, read_files, reader);
	bool late;

	if (err) {
		free_reader(reader);
		return err;
	}
	pthread_mutex_lock(&lock);
	while (!reader->done && !err)
		err = pthread_cond_timedwait(&reader->finished, &lock, &end);
	json_object_update(files, reader->files);
	json_object_clear(reader->files);
	late = reader->late = !reader->done;
	if (late)
		LIST_INSERT_HEAD(&late_readers, reader, link);
	pthread_mutex_unlock(&lock);
	if (late) {
		pthread_detach(thread);
	} else {
		pthread_join(thread, NULL);
		free_reader(reader);
	}
	return ETIMEDOUT;
}

json_t *mori_timed_read(const char *root, const char *folder, json_t *names, int64_t deadline)
{
	json_t *files = json_object();
	int err = has_late_reader(root, folder)
			  ? ETIMEDOUT
			  : run_reader(new_reader(root, folder, names), deadline, files);

	mori_each(name, names)
		if (!json_object_get(files, json_string_value(name)))
			mori_json_set_int(files, json_string_value(name), err);
	return files;
}
