/* Findings, summed up and printed. A new format is one file and a row of mori_output_formats. */
#ifndef MORI_REPORT_REPORT_H
#define MORI_REPORT_REPORT_H

#include "cli/report/page.h"

struct mori_report {
	const struct mori_run *run;
	const struct mori_rule_filter *filter;
	const char *require;
	struct mori_findings findings;
	int counts[MORI_FAIL + 1]; /* by status */
	bool incomplete;	   /* the job was not finished, or a required rule is unknown */
	enum mori_severity verdict;
	json_t *env; /* what jobs should export */
};

typedef void mori_printer(struct mori_page *page, const struct mori_report *report);

struct mori_output_format {
	const char *name;
	mori_printer *print; /* NULL for text, which each command lays out in its own way */
	const char *suffix;  /* a file whose name ends so gets this format; or NULL */
};

/* Ends with an empty row. */
extern const struct mori_output_format mori_output_formats[];

/** mori_report_make() - judge @run; @require has patterns of rules that may not be unknown */
void mori_report_make(struct mori_report *report, const struct mori_run *run,
		      const struct mori_rule_filter *filter, const char *require);
void mori_report_free(struct mori_report *report);
int mori_report_status(const struct mori_report *report);

/** mori_report_needs() - whether the job is not done while @finding is unknown */
bool mori_report_needs(const struct mori_report *report, const struct mori_finding *finding);

/** mori_never_exercised() - a sentence on what no rule has looked at */
const char *mori_never_exercised(const struct mori_report *report);

/** mori_report_to_json() - the object that --json prints */
json_t *mori_report_to_json(const struct mori_report *report);

mori_printer mori_print_json, mori_print_steps, mori_print_prometheus, mori_print_html,
	mori_print_line;

/* Parts of text reports. */
mori_printer mori_print_exports, mori_print_verdict, mori_print_unchecked, mori_print_remedies;
void mori_print_section(struct mori_page *page, const struct mori_report *report,
			enum mori_section section);
void mori_print_matrix(struct mori_page *page, const struct mori_run *run, int agent);
void mori_print_rails(struct mori_page *page, const struct mori_run *run, int agent,
		      enum mori_probe_kind kind);

#endif
