/* The kernel's log patterns: the vendors', and those of GPUs, PCIe and the host. */
#ifndef MORI_COLLECT_LOG_PATTERNS_H
#define MORI_COLLECT_LOG_PATTERNS_H

#include <stddef.h>

#include "vendors/log_pattern.h"

/** mori_log_table() - table @index, which ends with an empty row; NULL after the last table */
const struct mori_log_pattern *mori_log_table(size_t index);

/* Loops over every pattern. Of several that match a line, the first counts. */
#define mori_each_log_pattern(pattern)                                                             \
	for (size_t pattern##_table = 0; mori_log_table(pattern##_table); pattern##_table++)       \
		for (const struct mori_log_pattern *(pattern) = mori_log_table(pattern##_table);   \
		     (pattern)->id; (pattern)++)

/** mori_log_pattern_named() - NULL for an id that only a newer mori knows */
const struct mori_log_pattern *mori_log_pattern_named(const char *id);

#endif
