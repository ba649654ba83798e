/* The programs that start a job's ranks, and the variables that each sets. */
#ifndef MORI_BOOTSTRAP_LAUNCHER_H
#define MORI_BOOTSTRAP_LAUNCHER_H

#include <stdbool.h>
#include <stdint.h>

/* Every string but the name is a variable or an option, or NULL. */
struct mori_launcher_kind {
	const char *name;
	const char *rank, *ranks, *local_rank, *local_ranks;
	const char *job[2];	/* the same on all ranks, and different in the next job */
	const char *job_option; /* an option of the launcher's process that identifies the job */
	const char *nodes;	/* a list such as gpu[07-09], with rank 0's node first */
	const char *shell;	/* set if the rank is an interactive shell, with no peers */
	const char *unless;	/* set if its variables are those of an outer launcher */
	bool ambient;		/* pods and scripts set its variables for whatever runs in them */
	bool reuses_ids;	/* ids repeat, but the launchers connect before any rank starts */
};

/**
 * mori_launcher_find() - the innermost launcher whose variables are set, or NULL
 * @ambient: whether ambient launchers count
 */
const struct mori_launcher_kind *mori_launcher_find(bool ambient);

/** mori_launcher_text() - the value of @variable; "" if the name is NULL or it is unset */
const char *mori_launcher_text(const char *variable);

/** mori_launcher_is_shell() - whether the rank is a shell from srun --pty, or was typed in one */
bool mori_launcher_is_shell(const struct mori_launcher_kind *kind);

/** mori_launcher_is_local() - whether the launcher puts all ranks on this machine */
bool mori_launcher_is_local(const struct mori_launcher_kind *kind);

/* What tells a rank's job from others. */
struct mori_job {
	char id[512];	   /* from MORI_JOB_ID or the launcher; "" if there is none */
	bool is_unique;	   /* no other job has that id */
	char launcher[96]; /* the process that started this node's ranks, or "" */
	int64_t started_ms, launcher_started_ms; /* since the boot */
};

void mori_launcher_read_job(const struct mori_launcher_kind *kind, struct mori_job *out);

#endif
