/* How the libraries of a job word each event. What an event means is in cli/rules/job_causes_*.c.
 */
#ifndef MORI_COLLECT_JOB_WORDINGS_H
#define MORI_COLLECT_JOB_WORDINGS_H

#include <stddef.h>

#define MORI_JOB_NO_CODE (-1)

/* What is read from the line besides its host, NIC and peer. */
enum mori_job_detail {
	MORI_JOB_PLAIN,
	MORI_JOB_OPENING, /* as plain, but the rest of a wrapped line may tell more */
	MORI_JOB_CONTEXT, /* nothing at all: working jobs print it all the time */
	MORI_JOB_CODE,	  /* the row gives the completion status or the asynchronous event */
	MORI_JOB_NUMBER,  /* a status other than success follows the text, or the row does not match
			   */
	MORI_JOB_ERRNO,
	MORI_JOB_CALL, /* the errno, and the verbs call unless the row names it */
	MORI_JOB_NAME, /* a provider's name follows the text's first plain part */
};

struct mori_job_wording {
	const char *event; /* snapshots keep it, so it is permanent */
	const char *text;  /* as in struct mori_log_pattern */
	enum mori_job_detail detail;
	int code;
	const char *call;
};

/* Of several that match a line, the first counts. */
extern const struct mori_job_wording mori_job_wordings[];
extern const size_t mori_job_wording_count;

#endif
