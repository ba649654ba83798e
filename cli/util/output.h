/* Files that are written whole or not at all. */
#ifndef MORI_UTIL_OUTPUT_H
#define MORI_UTIL_OUTPUT_H

#include <stdbool.h>
#include <stddef.h>

/**
 * mori_write_file() - replace @path with @data, so that a reader sees the old or the new
 *
 * A link is followed, and a device or a pipe is written in place.
 * Return: false after an error that has been printed.
 */
bool mori_write_file(const char *path, const void *data, size_t size);

#endif
