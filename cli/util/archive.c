#include "cli/util/archive.h"

#include <errno.h>
#include <ftw.h>
#include <libgen.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "cli/util/output.h"
#include "common/json.h"
#include "common/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"

#define TAR_SECONDS 120
#define SECRET_WORDS "TOKEN,SECRET,PASS,KEY,CREDENTIAL,AUTH,COOKIE,MORI_JOB_ID,MORI_UNIQUE_ID"
/* A shorter value is a setting, such as 1, and removing it would spoil every figure. */
#define SHORTEST_SECRET 6
#define REMOVED "[removed]"

static bool has_word(const char *text, const char *words)
{
	mori_each_word(word, words, ",")
		if (strcasestr(text, word))
			return true;
	return false;
}

static bool run_tar(const char *const *words)
{
	struct mori_child_options options = { .dies_with_mori = true, .outlives_interrupts = true };
	struct mori_child *child = NULL;
	int err = mori_child_start(words, &options, &child);
	int status = mori_child_wait(child, mori_deadline_in(TAR_SECONDS));
	MORI_AUTO_FREE char *output = mori_child_output(child);

	if (status)
		mori_complain("cannot run tar: %s", err		 ? strerror(-err)
						    : status < 0 ? "it does not end"
								 : output);
	mori_child_free(child);
	return !status;
}

static bool can_write(const char *output)
{
	MORI_AUTO_FREE char *copy = mori_format("%s", output);
	struct stat file;

	if (!stat(output, &file) && S_ISDIR(file.st_mode))
		errno = EISDIR;
	else if (!access(dirname(copy), W_OK | X_OK))
		return true;
	mori_complain("cannot write %s: %m", output);
	return false;
}

bool mori_archive_open(struct mori_archive *archive, const char *output, const char *name)
{
	const char *temporary = getenv("TMPDIR");
	MORI_AUTO_FREE char *folder = NULL;

	if (!can_write(output) || !run_tar((const char *[]){ "tar", "--version", NULL }))
		return false;
	*archive = (struct mori_archive){
		output, mori_format("%s/mori-XXXXXX", temporary && *temporary ? temporary : "/tmp"),
		name
	};
	if (mkdtemp(archive->parent)) {
		folder = mori_archive_path(archive, "");
		if (!mkdir(folder, 0755))
			return true;
	}
	mori_complain("cannot make the folder %s: %m", archive->parent);
	free(archive->parent);
	return false;
}

char *mori_archive_path(const struct mori_archive *archive, const char *file)
{
	return mori_format("%s/%s/%s", archive->parent, archive->name, file);
}

static bool read_file(const char *path, struct mori_text *text)
{
	MORI_AUTO_CLOSE FILE *file = fopen(path, "re");
	char block[BUFSIZ];

	for (size_t size; file && (size = fread(block, 1, sizeof(block), file));)
		mori_text_append(text, block, size);
	if (file && !ferror(file))
		return true;
	mori_complain("cannot read %s: %m", path);
	return false;
}

void mori_archive_keep_lines(const struct mori_archive *archive, const char *file,
			     const char *words)
{
	MORI_AUTO_FREE char *path = mori_archive_path(archive, file);
	MORI_AUTO_TEXT struct mori_text all = { 0 }, kept = { 0 };

	read_file(path, &all);
	/* The kernel's command line can hold passwords, as for iSCSI. */
	mori_each_word(line, mori_text_get(&all), "\n")
		if (has_word(line, words) && !strcasestr(line, "command line"))
			mori_text_add(&kept, "%s\n", line);
	unlink(path);
	mori_write_file(path, mori_text_get(&kept), kept.length);
}

/* With @json, only inside strings: a count of tokens may equal a figure, which must stay one. */
static void replace(struct mori_text *text, const char *secret, size_t size, bool json)
{
	const char *at = mori_text_get(text), *end = at + text->length, *copied = at;
	struct mori_text clean = { 0 };
	bool in_string = false;

	while (at < end) {
		if ((in_string || !json) && (size_t)(end - at) >= size && *at == *secret &&
		    !memcmp(at, secret, size)) {
			mori_text_append(&clean, copied, at - copied);
			mori_text_add(&clean, REMOVED);
			copied = at += size;
			continue;
		}
		in_string ^= *at == '"';
		at += json && in_string && *at == '\\' && at + 1 < end ? 2 : 1;
	}
	mori_text_append(&clean, copied, end - copied);
	mori_text_free(text);
	*text = clean;
}

/* As it is, and as JSON spells it. */
static void remove_secret(struct mori_text *text, const char *secret, bool json)
{
	MORI_AUTO_JSON json_t *string = NULL;
	MORI_AUTO_FREE char *quoted = NULL;

	if (!secret || strlen(secret) < SHORTEST_SECRET)
		return;
	string = mori_json_new_text(secret);
	quoted = json_dumps(string, JSON_ENCODE_ANY);
	if (quoted)
		replace(text, quoted + 1, strlen(quoted) - 2, json);
	replace(text, secret, strlen(secret), json);
}

static bool scrub(const struct mori_archive *archive, const char *file)
{
	MORI_AUTO_FREE char *path = mori_archive_path(archive, file);
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	bool json = mori_same(strrchr(file, '.'), ".json");

	if (!read_file(path, &text))
		return false;
	if (!text.length)
		return !unlink(path);
	remove_secret(&text, archive->secret, json);
	for (char **entry = environ; *entry; entry++) {
		MORI_AUTO_FREE char *name = mori_format("%s", *entry);
		char *value = strchr(name, '=');

		if (value)
			*value++ = '\0';
		if (has_word(name, SECRET_WORDS))
			remove_secret(&text, value, json);
	}
	return mori_write_file(path, text.data, text.length);
}

static int remove_entry(const char *path, const struct stat *file MORI_UNUSED, int type MORI_UNUSED,
			struct FTW *where MORI_UNUSED)
{
	return remove(path);
}

bool mori_archive_close(struct mori_archive *archive)
{
	MORI_AUTO_FREE char *packed = mori_format("%s/packed.tar.gz", archive->parent);
	MORI_AUTO_FREE char *folder = mori_archive_path(archive, "");
	MORI_AUTO_NAMES struct mori_names files = { 0 };
	MORI_AUTO_TEXT struct mori_text bytes = { 0 };
	bool done = !mori_root_list("", &files, "%s", folder);

	for (size_t i = 0; i < files.count && done; i++)
		done = scrub(archive, files.names[i]);
	done = done &&
	       run_tar((const char *[]){ "tar", "--force-local", "--owner=0", "--group=0", "-czf",
					 packed, "-C", archive->parent, archive->name, NULL }) &&
	       read_file(packed, &bytes) &&
	       mori_write_file(archive->output, bytes.data, bytes.length);
	if (done)
		nftw(archive->parent, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
	else
		mori_complain("no archive was written; the files are in %s", folder);
	free(archive->parent);
	return done;
}
