/* The events of a job's log, one for each wording, call and code, however many ranks repeat it. */
#ifndef MORI_COLLECT_JOB_EVENTS_H
#define MORI_COLLECT_JOB_EVENTS_H

#include "cli/collect/job_line.h"
#include "cli/model/facts.h"

/* An event lists at most so many hosts, NICs and peers. */
#define MORI_JOB_MAX_NAMES 64

struct mori_job_events *mori_job_events_new(void);

/** mori_job_events_add() - read and count @text; @line has its wording, at and end */
void mori_job_events_add(struct mori_job_events *events, const struct mori_haystack *text,
			 struct mori_job_line *line);

/** mori_job_events_finish() - free @events, appending them to @out in order of first appearance */
void mori_job_events_finish(struct mori_job_events *events, json_t *out);

/** mori_job_events_repeat() - count @text if it is a line that was added before; false if not */
bool mori_job_events_repeat(struct mori_job_events *events, const struct mori_haystack *text);

#endif
