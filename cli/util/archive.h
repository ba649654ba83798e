/* Files that are gathered in a private folder, and packed for a bug report without secrets. */
#ifndef MORI_UTIL_ARCHIVE_H
#define MORI_UTIL_ARCHIVE_H

#include "common/text.h"

struct mori_archive {
	const char *output;
	char *parent;	    /* the private folder */
	const char *name;   /* of the one folder in it, and in the archive */
	const char *secret; /* to remove, beside those of the environment; or NULL */
};

/* Those that return bool have printed the error. */

/** mori_archive_open() - make the folder, having seen that tar runs and @output can be written */
bool mori_archive_open(struct mori_archive *archive, const char *output, const char *name);

/** mori_archive_path() - new text: where the archive's @file is gathered */
char *mori_archive_path(const struct mori_archive *archive, const char *file);

/** mori_archive_keep_lines() - drop the lines of @file that have none of the comma-separated @words
 */
void mori_archive_keep_lines(const struct mori_archive *archive, const char *file,
			     const char *words);

/**
 * mori_archive_close() - remove secrets and empty files, write the archive, and delete the folder
 *
 * A secret is the value of a variable whose name has TOKEN, SECRET or the like in it. If the
 * archive cannot be written, the folder stays, and the error names it.
 */
bool mori_archive_close(struct mori_archive *archive);

#endif
