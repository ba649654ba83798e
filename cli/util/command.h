/* What subcommands share: their shape, the exit statuses, and reading option values. */
#ifndef MORI_UTIL_COMMAND_H
#define MORI_UTIL_COMMAND_H

#include <argp.h>

#include "runtime/base/util.h"

enum mori_exit {
	MORI_EXIT_OK = 0,
	MORI_EXIT_FAILED = 1, /* a finding failed, data arrived wrong, or a change was refused */
	MORI_EXIT_INCOMPLETE = 2, /* the job could not be done */
	MORI_EXIT_USAGE = 64,	  /* wrong usage or configuration; nothing was done */
};

struct mori_subcommand {
	const char *name;
	const char *summary;		   /* NULL keeps it out of the help */
	int (*run)(int argc, char **argv); /* argv[0] is "mori NAME"; returns an exit status */
};

/* The groups of options that commands share. A command's own come first, numbered from 1. */
enum mori_help_group {
	MORI_HELP_NODE = 10,
	MORI_HELP_PEER,
	MORI_HELP_VERDICT,
	MORI_HELP_SNAPSHOTS,
	MORI_HELP_OUTPUT,
};

/* An option that is only stored. A row with just @help is a heading, and an empty row ends. */
struct mori_option {
	const char *name;
	const char *value; /* what the help calls it; NULL if the option takes none */
	const char *help;
	/* One of these receives the value. */
	bool *flag;
	const char **text;
	double *real;
	size_t *size;
	int *integer;
	double min, max;
	const char *const *choices; /* ends with NULL; @integer receives the index */
	const char *implied;	    /* the value of an option that takes none; by default "1" */
	int group;		    /* in the help; by default that of the row before */
};

/**
 * mori_parse_options() - read the command line; wrong usage ends the program
 * @argp: the help's text, the child parsers, and the options that need code. It gets @input.
 * @table: the other options
 */
void mori_parse_options(const struct argp *argp, const struct mori_option *table, int argc,
			char **argv, void *input);

void mori_usage_error(struct argp_state *state, const char *format, ...) MORI_PRINTF(2, 3)
	__attribute__((noreturn));

/** mori_complain() - print "mori: message" on stderr, made safe for a terminal */
void mori_complain(const char *format, ...) MORI_PRINTF(1, 2);

#endif
