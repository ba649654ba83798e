/* The steps of `mori first-hardware`, the simplest first. Each is a command that changes nothing.
 */
#ifndef MORI_PROBE_LADDER_H
#define MORI_PROBE_LADDER_H

#include "cli/util/archive.h"

enum mori_step_scope {
	MORI_ANY_NODES,
	MORI_WITH_PEER,
	MORI_WITH_NETWORK, /* the peer, or else emulated nodes on this node's NICs */
};

struct mori_ladder_step {
	const char *name;
	const char *purpose; /* what a pass proves, or what its files hold */
	/*
	 * Words with blanks between them. "mori" is this program, and @FILE a file of the archive.
	 * With --json, the report is judged too. With rules and no --json, @NAME.json is a
	 * snapshot.
	 */
	const char *command;
	const char *size, *quick_size; /* more words, without and with --quick */
	const char *variables[3];      /* NAME=VALUE */
	enum mori_step_scope scope;
	int seconds;
	const char *after;     /* a step that must not have gone wrong */
	const char *tool;      /* without it on PATH, the step does not apply */
	const char *nic;       /* nor without a NIC of this type */
	const char *transport; /* that its report must name */
	/* That check must have tested, with commas between them; and more of them, on a GPU. */
	const char *rules, *gpu_rules;
	bool only_records; /* any exit status will do */
	const char *keep;  /* only lines with one of these words, with commas between them */
};

/* Ends with a NULL name. */
extern const struct mori_ladder_step mori_ladder_steps[];

enum mori_step_outcome {
	MORI_STEP_PASSED,
	MORI_STEP_RECORDED,
	MORI_STEP_FAILED,
	MORI_STEP_INCOMPLETE, /* it could not run to its end, or was held back by an earlier step */
	MORI_STEP_SKIPPED,    /* it does not apply here */
	MORI_STEP_OUTCOMES
};

struct mori_step_result {
	const struct mori_ladder_step *step;
	enum mori_step_outcome outcome;
	char detail[512];
	char *command; /* as it ran, or NULL */
	double seconds;
};

struct mori_ladder {
	const char *peer, *remote_exec; /* or NULL */
	bool quick, on_cpu;
	double timeout; /* for each step; 0 for the step's own */
	struct mori_archive archive;
	struct mori_step_result *results;
	size_t count;
};

/** mori_ladder_run() - run one step, or say why not; the result is added to the ladder's */
const struct mori_step_result *mori_ladder_run(struct mori_ladder *ladder,
					       const struct mori_ladder_step *step);

void mori_ladder_free(struct mori_ladder *ladder);

#endif
