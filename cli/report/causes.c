/* What is wrong, most serious first: each cause with its evidence, its symptoms and its fix. */
#include "cli/report/diagnosis.h"
#include "cli/report/fixes.h"

#define INDENT 5
#define MAX_LINES 16

/* The findings of one rule and status that nothing else explains. */
struct cause {
	const struct mori_findings *all;
	const struct mori_finding *first;
};

static bool is_evidence(const struct mori_finding *finding, const void *argument)
{
	const struct mori_finding *first = ((const struct cause *)argument)->first;

	return finding->cause < 0 && finding->rule == first->rule &&
	       finding->status == first->status;
}

static bool is_symptom(const struct mori_finding *finding, const void *argument)
{
	const struct cause *cause = argument;

	return finding->cause >= 0 && is_evidence(&cause->all->items[finding->cause], cause);
}

static int print_label(struct mori_page *page, const char *label)
{
	return fprintf(page->out, "%*s%-6s", INDENT, "", label);
}

static void print_folds(struct mori_page *page, const struct mori_folds *folds, bool symptoms)
{
	for (int i = 0; i < MIN(folds->count, MAX_LINES); i++) {
		const struct mori_finding *first = folds->items[i].members[0];

		mori_page_wrap(page, print_label(page, symptoms ? "so" : "seen"), "%s%s%s%s%s",
			       folds->items[i].subject, first->message, symptoms ? " (" : "",
			       symptoms ? first->rule->id : "", symptoms ? ")" : "");
	}
	if (folds->count > MAX_LINES)
		mori_page_wrap(page, print_label(page, ""), "and %d more, which --json lists",
			       folds->count - MAX_LINES);
}

static void print_cause(struct mori_page *page, const struct mori_report *report, int number,
			const struct cause *cause)
{
	MORI_AUTO_FOLDS struct mori_folds evidence = mori_fold(report, is_evidence, cause);
	MORI_AUTO_FOLDS struct mori_folds symptoms = mori_fold(report, is_symptom, cause);

	fprintf(page->out, "%s%*d. ", number > 1 ? "\n" : "", INDENT - 2, number);
	mori_page_paint(page, cause->first->status, -6,
			cause->first->status == MORI_FAIL ? "FAIL" : "WARN");
	fprintf(page->out, "%s\n", cause->first->rule->id);
	print_folds(page, &evidence, false);
	print_folds(page, &symptoms, true);
	mori_page_wrap(page, print_label(page, "why"), "%s", cause->first->rule->why);
	mori_print_fixes(page, "     fix   ", evidence.items, evidence.count);
}

void mori_print_causes(struct mori_page *page, const struct mori_report *report)
{
	const struct mori_findings *all = &report->findings;
	int number = 0;

	mori_page_heading(page, "Causes");
	for (enum mori_severity status = MORI_FAIL; status >= MORI_WARN; status--) {
		const struct mori_rule *previous = NULL;

		/* The findings of a rule stand together. */
		for (int i = 0; i < all->count; i++) {
			struct cause cause = { all, &all->items[i] };

			if (cause.first->status != status || cause.first->cause >= 0 ||
			    cause.first->rule == previous)
				continue;
			previous = cause.first->rule;
			print_cause(page, report, ++number, &cause);
		}
	}
	if (!number)
		fputs("  No fault was found.\n", page->out);
}
