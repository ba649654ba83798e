/* Going back to what a journal holds: for --undo, a rollback, and a run that did not finish. */
#include <time.h>

#include "cli/setup/boot.h"
#include "runtime/base/root.h"

static const char *time_of(const json_t *journal, char text[32])
{
	time_t seconds = mori_json_int(journal, "time", 0);
	struct tm parts = { 0 };

	gmtime_r(&seconds, &parts);
	strftime(text, 32, "%F %T UTC", &parts);
	return text;
}

bool mori_setup_go_back(struct mori_setup *setup, json_t *states, const json_t *class)
{
	bool whole = mori_setup_restore(setup, states);

	if (mori_store_record_class(setup, class) && whole)
		return true;
	mori_setup_set_result(setup, "not-restored");
	mori_setup_fail(setup,
			"the earlier settings stay in %s%s, and 'mori setup --undo' tries again",
			setup->target.node.root, MORI_PENDING_JOURNAL);
	return false;
}

bool mori_setup_report_unread(const struct mori_setup *setup, json_t *states)
{
	MORI_AUTO_TEXT struct mori_text names = { 0 };

	mori_each(state, states)
		if (mori_json_true(state, "qos_unread"))
			mori_text_item(&names, ", ", "%s", mori_json_text(state, "name", "?"));
	if (!names.length)
		return false;
	mori_setup_fail(
		setup,
		"%s: the QoS from before that run could not be read, so it is not restored; "
		"run the site's own script again, or reboot",
		names.data);
	return true;
}

/* An undo works on the journal's NICs, not on the NICs that this run would choose. */
static void turn_to_nics_of(struct mori_setup *setup, const json_t *journal)
{
	struct mori_reading *reading = &setup->reading;
	MORI_AUTO_JSON json_t *node = json_deep_copy(setup->node);

	mori_each_fact(nic, node, NODE_NICS)
		mori_fact_set_bool(nic, NIC_FABRIC,
				   mori_json_find(mori_json(journal, "nics"), "pci",
						  mori_fact_text(nic, DEVICE_PCI, "")));
	mori_reading_free(reading);
	mori_reading_start(&setup->target.node, node, reading);
	reading->for_setup = true;
}

static bool execute(struct mori_setup *setup, const char *path, const json_t *journal)
{
	json_t *states = mori_json(journal, "nics"), *boot = mori_json(journal, "boot");
	bool has_boot_files;

	if (setup->dry_run)
		return !boot || mori_boot_restore_files(setup, boot);
	mori_setup_defer_signals();
	mori_links_expect(setup, states);
	/* An undo that is cut short is an unfinished run too. */
	if (!mori_store_rename(setup, path, MORI_PENDING_JOURNAL))
		return false;
	/* These come first: a NIC that is gone can never be restored, and must not hold them up. */
	has_boot_files = !boot || mori_boot_restore_files(setup, boot);
	if (!has_boot_files)
		mori_setup_set_result(setup, "not-restored");
	return mori_setup_go_back(setup, states, mori_json(journal, "class")) && has_boot_files &&
	       mori_journal_close(setup, journal);
}

static int revert(struct mori_setup *setup, const char *path, const json_t *journal)
{
	struct mori_plan plan = { .force = true };
	bool done;

	turn_to_nics_of(setup, journal);
	mori_setup_read(setup);
	mori_setup_plan(setup, mori_json(journal, "nics"), &plan);
	done = mori_setup_propose(setup, &plan) && execute(setup, path, journal);
	mori_plan_free(&plan);
	return done ? MORI_EXIT_OK : MORI_EXIT_FAILED;
}

static int undo_run(struct mori_setup *setup, const char *path, json_t *journal)
{
	char when[32];
	int status;

	mori_setup_info(setup, "Undoing the %srun of %s",
			strcmp(path, MORI_JOURNAL) ? "unfinished " : "", time_of(journal, when));
	mori_journal_infer_boot_files(setup, path, journal);
	status = revert(setup, path, journal);
	if (!status)
		mori_setup_set_result(setup, setup->dry_run ? "planned" : "undone");
	if (!status && mori_setup_report_unread(setup, mori_json(journal, "nics")))
		status = MORI_EXIT_INCOMPLETE;
	if (!mori_links_await(setup))
		return MORI_EXIT_FAILED;
	if (status || setup->dry_run)
		return status;
	mori_setup_info(setup, "The NICs are as they were before that run.");
	if (mori_root_exists(setup->target.node.root, MORI_UNIT))
		mori_setup_info(setup, "The boot unit of an earlier run stays; with no run left to "
				       "undo, --undo removes it.");
	return status;
}

static int remove_boot_files(const struct mori_setup *setup)
{
	MORI_AUTO_JSON json_t *none = json_object();

	mori_setup_info(setup, "There is no change to undo.");
	mori_setup_set_result(setup, setup->dry_run ? "planned" : "unchanged");
	return mori_boot_restore_files(setup, none) ? MORI_EXIT_OK : MORI_EXIT_FAILED;
}

int mori_setup_undo(struct mori_setup *setup)
{
	int status = setup->dry_run ? MORI_EXIT_OK : mori_store_lock(setup);
	const char *path;
	MORI_AUTO_JSON json_t *journal = NULL;

	if (status)
		return status;
	path = mori_journal_to_undo(setup);
	if (!mori_journal_load(setup, path, &journal))
		return MORI_EXIT_INCOMPLETE;
	if (setup->coordinator && !mori_json_is(journal, "fleet_run", setup->fleet_run)) {
		mori_setup_fail(setup, "its journal is no longer of that run; nothing was changed");
		return MORI_EXIT_FAILED;
	}
	return journal ? undo_run(setup, path, journal) : remove_boot_files(setup);
}

/* A half-applied class must not pass for the site's own, so an unfinished run is undone first. */
int mori_setup_recover(struct mori_setup *setup)
{
	MORI_AUTO_JSON json_t *journal = NULL;
	char when[32];
	int status;

	if (!mori_journal_load(setup, MORI_PENDING_JOURNAL, &journal))
		return MORI_EXIT_INCOMPLETE;
	if (!journal)
		return MORI_EXIT_OK;
	mori_json_set_bool(setup->out, "unfinished_run", true);
	mori_setup_warn(setup, "the run of %s, or its undo, did not finish; %s",
			time_of(journal, when),
			setup->dry_run ? "a real run would first undo it" : "undoing it first");
	if (setup->dry_run)
		return MORI_EXIT_OK;
	status = revert(setup, MORI_PENDING_JOURNAL, journal);
	if (status)
		setup->unrestored = json_incref(mori_json(journal, "nics"));
	else
		mori_setup_report_unread(setup, mori_json(journal, "nics"));
	/*
	 * A NIC that has been replaced can never be restored, and must not block every later run.
	 */
	if (setup->tool_was_left)
		return status;
	if (status && !setup->force)
		mori_setup_fail(setup, "--force goes on from the state that the NICs are in now");
	if (status && !(setup->force && mori_journal_commit(setup)))
		return status;
	mori_setup_set_result(setup, "refused");
	mori_setup_info(setup, "%s", "");
	json_array_clear(json_object_get(setup->out, "steps"));
	return MORI_EXIT_OK;
}
