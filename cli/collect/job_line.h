/* Reading an event's particulars from a line of a job's log, whichever library wrote it. */
#ifndef MORI_COLLECT_JOB_LINE_H
#define MORI_COLLECT_JOB_LINE_H

#include <stdbool.h>

#include "cli/collect/job_libraries.h"
#include "cli/collect/job_wordings.h"
#include "cli/collect/needles.h"

#define MORI_JOB_NAME_SIZE 64

/* Texts are ASCII without blanks or quotes, and "" where the line does not say. */
struct mori_job_line {
	const struct mori_job_wording *wording;
	const char *at, *end; /* of the wording in the line */

	/* What happened */
	int code;     /* an errno, a completion status, an event's type, or MORI_JOB_NO_CODE */
	bool retried; /* the library logs it as less than an error, or tries again */
	char name[MORI_JOB_NAME_SIZE]; /* of the call or the provider */

	/* Where */
	const struct mori_job_library *library; /* or NULL */
	const char *message; /* where the library's words start, after any prefix */
	long size;	     /* of an MR; 0 if not given */
	char host[MORI_JOB_NAME_SIZE], nic[MORI_JOB_NAME_SIZE], peer[MORI_JOB_NAME_SIZE];
	char gid[MORI_JOB_NAME_SIZE], peer_gid[MORI_JOB_NAME_SIZE];
};

/** mori_job_teach_fields() - make the words around the particulars familiar to @needles */
void mori_job_teach_fields(struct mori_needles *needles);

struct mori_job_reader *mori_job_reader_new(void);
void mori_job_reader_free(struct mori_job_reader *reader);

/* Each fills in its part of @event, whose wording, at and end are set. The second is slower. */
void mori_job_read_what(struct mori_job_reader *reader, const struct mori_haystack *line,
			struct mori_job_line *event);
void mori_job_read_where(struct mori_job_reader *reader, const struct mori_haystack *line,
			 struct mori_job_line *event);

#endif
