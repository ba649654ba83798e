/* The libraries that write a job's log: how to tell each one's lines, and its settings. */
#ifndef MORI_COLLECT_JOB_LIBRARIES_H
#define MORI_COLLECT_JOB_LIBRARIES_H

/* A fix names a setting by its word in braces, as in "set {gid}". */
enum mori_job_setting {
	MORI_JOB_GID,
	MORI_JOB_NICS,
	MORI_JOB_INTERFACE,
	MORI_JOB_RAILS,
	MORI_JOB_DMABUF,
	MORI_JOB_SETTING_COUNT,
};

struct mori_job_library {
	const char *name;  /* snapshots keep it */
	const char *marks; /* as the text of struct mori_log_pattern, with 4 plain bytes */
	const char *settings[MORI_JOB_SETTING_COUNT]; /* NULL where the last row's serves */
};

/* The first whose mark a line has is its writer. The last row has no name, and stands for any. */
extern const struct mori_job_library mori_job_libraries[];

/** mori_job_fill_in() - new text: @fix with the settings of the library @name, which may be NULL */
char *mori_job_fill_in(const char *fix, const char *name);

#endif
