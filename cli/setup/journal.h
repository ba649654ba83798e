/*
 * What setup keeps on disk. Every function here prints its own failure.
 *
 * A run writes the state before it to the pending journal ahead of its first change, and renames
 * that once all is read back. So a pending journal is a run that did not end, and a run that was
 * rolled back leaves the journal of the one before it.
 */
#ifndef MORI_SETUP_JOURNAL_H
#define MORI_SETUP_JOURNAL_H

#include "cli/setup/setup.h"

#define MORI_STATE_FOLDER "/var/lib/mori"
#define MORI_JOURNAL MORI_STATE_FOLDER "/journal.json"
#define MORI_PENDING_JOURNAL MORI_STATE_FOLDER "/pending.json"

/* Files under the run's root. Saving is atomic and durable, and makes the folders it needs. */
bool mori_state_save(const struct mori_setup *setup, const char *path, const char *text);
/** mori_state_update() - save, unless the file has @text already */
bool mori_state_update(const struct mori_setup *setup, const char *path, const char *text);
/** mori_state_read() - add the file's bytes to @text; false, and silent, if it cannot be opened */
bool mori_state_read(const struct mori_setup *setup, const char *path, struct mori_text *text);
bool mori_state_remove(const struct mori_setup *setup, const char *path);
bool mori_state_make_folders(const struct mori_setup *setup, const char *path);

/**
 * mori_state_lock() - keep other runs out, and wait for a tool that a killed run has left behind
 * Return: an exit status.
 */
int mori_state_lock(struct mori_setup *setup);
void mori_state_unlock(const struct mori_setup *setup);

/** mori_state_is_fleeting() - whether the folder ends with the container that we are in */
bool mori_state_is_fleeting(const struct mori_setup *setup);

/** mori_state_record_class() - record {"sl", "tc", "origin"} for jobs; NULL removes the record */
bool mori_state_record_class(const struct mori_setup *setup, const json_t *class);

/**
 * mori_journal_begin() - write the pending journal, with the states @before
 *
 * Without any, the run changes only the boot files, and the last journal is kept inside this one.
 */
bool mori_journal_begin(const struct mori_setup *setup, json_t *before);
bool mori_journal_commit(const struct mori_setup *setup);
/** mori_journal_close() - remove the pending journal, and bring back one inside @journal */
bool mori_journal_close(const struct mori_setup *setup, const json_t *journal);
/** mori_journal_reopen() - make the journal at @path the pending one */
bool mori_journal_reopen(const struct mori_setup *setup, const char *path);

/** mori_journal_infer_boot_files() - add "boot" to a journal of 0.1, which is the file at @path */
void mori_journal_infer_boot_files(const struct mori_setup *setup, const char *path,
				   json_t *journal);

/**
 * mori_journal_load() - read the journal at @path
 * @journal: set to new JSON with "nics" (states) and "class", or to NULL if there is no such file
 */
bool mori_journal_load(const struct mori_setup *setup, const char *path, json_t **journal);

#endif
