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

/** mori_parse_options() - argp_parse(), with -h for --help; wrong usage ends the program */
void mori_parse_options(const struct argp *argp, int argc, char **argv, void *input);

/* These end the program with MORI_EXIT_USAGE and a message that gives the valid values. */
long mori_option_long(struct argp_state *state, const char *option, const char *text, long min,
		      long max);
double mori_option_double(struct argp_state *state, const char *option, const char *text,
			  double min, double max);
/* @choices ends with NULL; returns the index of the one given. */
int mori_option_choice(struct argp_state *state, const char *option, const char *text,
		       const char *const *choices);
void mori_usage_error(struct argp_state *state, const char *format, ...) MORI_PRINTF(2, 3)
	__attribute__((noreturn));

/** mori_complain() - print "mori: message" on stderr, made safe for a terminal */
void mori_complain(const char *format, ...) MORI_PRINTF(1, 2);

#endif
