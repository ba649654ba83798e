#ifndef MORI_COLLECT_LOG_H
#define MORI_COLLECT_LOG_H

#include "cli/model/facts.h"

/**
 * mori_log_read_files() - the fact "log" from files that a user gives; "-" is standard input
 * Return: new facts, or NULL after an error that has been printed.
 */
json_t *mori_log_read_files(char *const *paths, size_t count);

#endif
