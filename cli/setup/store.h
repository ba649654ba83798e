/* Setup's files under the run's root. Every function here reports its own failure. */
#ifndef MORI_SETUP_STORE_H
#define MORI_SETUP_STORE_H

#include "cli/setup/setup.h"

#define MORI_STORE "/var/lib/mori"
#define MORI_STORE_MAX_SIZE (4 << 20)

/* Saving is atomic and durable, and makes the folders it needs. */
bool mori_store_save(const struct mori_setup *setup, const char *path, const char *text);
/** mori_store_update() - save, unless the file has @text already */
bool mori_store_update(const struct mori_setup *setup, const char *path, const char *text);
/** mori_store_read() - add the file's bytes to @text; false, and silent, if it cannot be opened */
bool mori_store_read(const struct mori_setup *setup, const char *path, struct mori_text *text);
bool mori_store_remove(const struct mori_setup *setup, const char *path);
bool mori_store_rename(const struct mori_setup *setup, const char *from, const char *to);
bool mori_store_make_folders(const struct mori_setup *setup, const char *path);

/**
 * mori_store_lock() - keep other runs out, and wait for a tool that a killed run has left behind
 * Return: an exit status. Once it has succeeded, it may be repeated.
 */
int mori_store_lock(struct mori_setup *setup);
void mori_store_unlock(const struct mori_setup *setup);

/** mori_store_is_ephemeral() - whether the folder ends with the container that we are in */
bool mori_store_is_ephemeral(const struct mori_setup *setup);

/** mori_store_record_class() - record {"sl", "tc", "origin"} for jobs; NULL removes the record */
bool mori_store_record_class(const struct mori_setup *setup, const json_t *class);

#endif
