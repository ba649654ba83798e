/*
 * The journal: the settings from before a run. Every function here reports its own failure.
 *
 * A run writes the state before it to the pending journal ahead of its first change, and renames
 * that once all is read back. So a pending journal is a run that did not end, and a run that was
 * rolled back leaves the journal of the one before it.
 */
#ifndef MORI_SETUP_JOURNAL_H
#define MORI_SETUP_JOURNAL_H

#include "cli/setup/store.h"

#define MORI_JOURNAL MORI_STORE "/journal.json"
#define MORI_PENDING_JOURNAL MORI_STORE "/pending.json"

/**
 * mori_journal_begin() - write the pending journal, with the states @before
 *
 * Without any, the run changes only the boot files, and the last journal is kept inside this one.
 */
bool mori_journal_begin(const struct mori_setup *setup, json_t *before);
bool mori_journal_commit(const struct mori_setup *setup);
/** mori_journal_close() - remove the pending journal, and bring back one inside @journal */
bool mori_journal_close(const struct mori_setup *setup, const json_t *journal);
/** mori_journal_infer_boot_files() - add "boot" to a journal of 0.1, which is the file at @path */
void mori_journal_infer_boot_files(const struct mori_setup *setup, const char *path,
				   json_t *journal);

/** mori_journal_to_undo() - the path of the journal that an undo would take; it may not exist */
const char *mori_journal_to_undo(const struct mori_setup *setup);

/**
 * mori_journal_load() - read the journal at @path
 * @journal: set to new JSON with "nics" (states) and "class", or to NULL if there is no such file
 */
bool mori_journal_load(const struct mori_setup *setup, const char *path, json_t **journal);

#endif
