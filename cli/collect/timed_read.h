/* Reading files of a driver that may not return from a read. */
#ifndef MORI_COLLECT_TIMED_READ_H
#define MORI_COLLECT_TIMED_READ_H

#include "common/json.h"

/**
 * mori_timed_read() - read the files @names of @folder under @root in turn, until @deadline
 *
 * A thread reads them, and is left behind if it is late. Until its read returns, further calls for
 * that folder give up at once, so that threads do not pile up. Any thread may call this.
 * Return: a new object that has for each name the file's bytes as a string, which need not be
 * UTF-8, or else an errno as an integer; ETIMEDOUT from the late file on.
 */
json_t *mori_timed_read(const char *root, const char *folder, json_t *names, int64_t deadline);

#endif
