/*
 * Files of a machine, read under a root folder: "" for the running one.
 *
 * Paths are printf formats and are absolute as that machine sees them. Calls return 0 or -errno
 * and log nothing, because a missing file is usually a fact and not a failure.
 */
#ifndef MORI_BASE_ROOT_H
#define MORI_BASE_ROOT_H

#include <limits.h>
#include <sys/stat.h>

#include "runtime/base/util.h"

struct mori_names {
	char **names;
	size_t count;
};

/** mori_root_open() - open a file for reading; returns a descriptor or -errno */
int mori_root_open(const char *root, const char *format, ...) MORI_PRINTF(2, 3);

/** mori_root_stream() - the same as a stream; NULL with errno set on failure */
FILE *mori_root_stream(const char *root, const char *format, ...) MORI_PRINTF(2, 3);

/** mori_root_read() - read at most @size - 1 bytes of text, without the white space at its end */
int mori_root_read(const char *root, char *text, size_t size, const char *format, ...)
	MORI_PRINTF(4, 5);

/** mori_root_read_long() - read a file that holds one number, decimal or 0x hex */
int mori_root_read_long(const char *root, long *value, const char *format, ...) MORI_PRINTF(3, 4);

int mori_root_stat(const char *root, struct stat *status, const char *format, ...)
	MORI_PRINTF(3, 4);
bool mori_root_exists(const char *root, const char *format, ...) MORI_PRINTF(2, 3);

/** mori_root_resolve() - follow every link as that machine would; @path excludes the root */
int mori_root_resolve(const char *root, char path[PATH_MAX], const char *format, ...)
	MORI_PRINTF(3, 4);

/** mori_root_link_name() - the last component of a link's target, such as a device's driver */
int mori_root_link_name(const char *root, char *name, size_t size, const char *format, ...)
	MORI_PRINTF(4, 5);

/**
 * mori_root_list() - the names in a folder in natural order (nic2 before nic10), without dot files
 * @list: empty on failure; release with mori_names_free() either way
 */
int mori_root_list(const char *root, struct mori_names *list, const char *format, ...)
	MORI_PRINTF(3, 4);
void mori_names_free(struct mori_names *list);

#endif
