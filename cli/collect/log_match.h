/* Finding which of the kernel's patterns or the jobs' wordings a line matches, in one pass over it.
 */
#ifndef MORI_COLLECT_LOG_MATCH_H
#define MORI_COLLECT_LOG_MATCH_H

#include <stdbool.h>

#include "cli/collect/job_line.h"
#include "cli/collect/log_patterns.h"

#define MORI_LOG_DEVICE_SIZE 64

struct mori_log_match {
	const struct mori_log_pattern *pattern; /* NULL for a job's line, which only starts @job */
	const char *at;
	char device[MORI_LOG_DEVICE_SIZE]; /* a PCI address, an RDMA name, or "" */
	bool our_driver;		   /* the driver of an RDMA NIC or a GPU is named */
	long errors;			   /* that the line counts, with MORI_LINE_IF_MANY */
	bool in_total;			   /* those include the earlier lines' */
	struct mori_job_line job;
};

struct mori_log_matcher *mori_log_matcher_new(void);
void mori_log_matcher_free(struct mori_log_matcher *matcher);

/** mori_log_vocabulary() - the words that matter in a line; borrowed from @matcher */
const struct mori_needles *mori_log_vocabulary(const struct mori_log_matcher *matcher);

/** mori_log_match() - whether anything matches @line; if so, sets @match */
bool mori_log_match(struct mori_log_matcher *matcher, const struct mori_haystack *line,
		    struct mori_log_match *match);

#endif
