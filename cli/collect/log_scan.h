/* Boiling a log of any size down to its events: one for each pattern and device. */
#ifndef MORI_COLLECT_LOG_SCAN_H
#define MORI_COLLECT_LOG_SCAN_H

#include "cli/model/facts.h"

struct mori_log_scan *mori_log_scan_new(void);

/** mori_log_scan_feed() - take the next bytes, which may end in the middle of a line */
void mori_log_scan_feed(struct mori_log_scan *scan, const char *bytes, size_t size);

/**
 * mori_log_scan_finish() - free @scan, adding its "lines" and "events" to those of @log
 * @uptime: the node's, if the log is its own and of this boot; otherwise negative
 */
void mori_log_scan_finish(struct mori_log_scan *scan, double uptime, json_t *log);

#endif
