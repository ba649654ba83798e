/* What check and diagnose share: their options, and the way from a run to an exit status. */
#ifndef MORI_COMMANDS_SHARED_JUDGING_H
#define MORI_COMMANDS_SHARED_JUDGING_H

#include "cli/collect/node.h"
#include "cli/model/run.h"
#include "cli/report/report.h"
#include "cli/util/command.h"

struct mori_judging {
	struct mori_target target;
	struct mori_rule_filter filter;
	const struct mori_output_format *format;
	const char *require, *output, *save, *from, *baseline;
	const char **snapshots; /* every --from; the first is also in @from */
	int snapshot_count;
	bool format_given;
	struct mori_run baseline_run;
};

/* Child parsers. Each one's input is the struct above; mori_judging_argp includes the other. */
extern const struct argp mori_target_argp, mori_judging_argp;

/**
 * mori_judging_begin() - start @run with the profile, and with --from load it from the snapshot
 *
 * It frees @options->snapshots. It loads --baseline too, which mori_judging_end() frees.
 * Return: MORI_EXIT_OK, or the status to exit with after an error that has been printed.
 */
int mori_judging_begin(struct mori_judging *options, struct mori_run *run);

/** mori_judging_has_folders() - whether those of -o and --save exist; prints an error if not */
bool mori_judging_has_folders(const struct mori_judging *options);

/** mori_judging_print() - print to the terminal or to -o; false after printing an error */
bool mori_judging_print(const struct mori_judging *options, mori_printer *print,
			const struct mori_report *report);

/**
 * mori_judging_end() - save, judge, print and free @run
 * @print_text: the command's own text report
 * Return: the exit status.
 */
int mori_judging_end(struct mori_judging *options, struct mori_run *run, mori_printer *print_text);

#endif
