#include "cli/setup/journal.h"

#include <errno.h>
#include <time.h>

#include "cli/setup/boot.h"
#include "cli/util/input.h"
#include "runtime/base/root.h"

#define JOURNAL_FORMAT "mori-journal"
#define JOURNAL_VERSION 1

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
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	json_t *journal, *earlier;

	mori_store_read(setup, MORI_JOURNAL, &text);
	journal = json_loads(mori_text_get(&text), 0, NULL);
	mori_journal_infer_boot_files(setup, MORI_JOURNAL, journal);
	earlier = json_incref(json_array_size(mori_json(journal, "nics"))
				      ? journal
				      : json_object_get(journal, "earlier"));
	json_decref(journal);
	return earlier;
}

bool mori_journal_begin(const struct mori_setup *setup, json_t *before)
{
	MORI_AUTO_JSON json_t *journal = json_pack(
		"{sssisIss*sO?soso?so*}", "format", JOURNAL_FORMAT, "version", JOURNAL_VERSION,
		"time", (json_int_t)time(NULL), "fleet_run", setup->fleet_run, "class",
		mori_fact(setup->node, HOST_RECORDED_CLASS), "nics", with_unrestored(setup, before),
		"boot", setup->persist ? mori_boot_files(setup) : NULL, "earlier",
		json_array_size(before) ? NULL : load_earlier(setup));
	MORI_AUTO_FREE char *text = json_dumps(journal, JSON_COMPACT);
	bool saved = text && mori_store_save(setup, MORI_PENDING_JOURNAL, text);

	if (!saved)
		mori_setup_fail(setup, "without a journal, nothing was changed");
	return saved;
}

const char *mori_journal_to_undo(const struct mori_setup *setup)
{
	return mori_root_exists(setup->target.node.root, MORI_PENDING_JOURNAL)
		       ? MORI_PENDING_JOURNAL
		       : MORI_JOURNAL;
}

bool mori_journal_commit(const struct mori_setup *setup)
{
	return mori_store_rename(setup, MORI_PENDING_JOURNAL, MORI_JOURNAL);
}

bool mori_journal_close(const struct mori_setup *setup, const json_t *journal)
{
	MORI_AUTO_FREE char *earlier =
		json_dumps(json_object_get(journal, "earlier"), JSON_COMPACT);
	bool saved = !earlier || mori_root_exists(setup->target.node.root, MORI_JOURNAL) ||
		     mori_store_save(setup, MORI_JOURNAL, earlier);

	return saved && mori_store_remove(setup, MORI_PENDING_JOURNAL);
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
	input = mori_input_open(file, MORI_STORE_MAX_SIZE);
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
