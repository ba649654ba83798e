/* How a text report ends: the verdict, the exports, what was not checked, and what to do. */
#include "cli/report/fixes.h"

#define INDENT 5

static const char *const verdict_words[] = {
	[MORI_PASS] = "PASS", [MORI_UNKNOWN] = "UNKNOWN", [MORI_WARN] = "WARN", [MORI_FAIL] = "FAIL"
};

void mori_print_verdict(struct mori_page *page, const struct mori_report *report)
{
	const int *counts = report->counts;

	fputs("\nVerdict: ", page->out);
	mori_page_paint(page, report->verdict, 0, verdict_words[report->verdict]);
	fprintf(page->out, " (%d passed, %d failed, %d warned, %d unknown, %d skipped)%s\n",
		counts[MORI_PASS], counts[MORI_FAIL], counts[MORI_WARN], counts[MORI_UNKNOWN],
		counts[MORI_SKIP], report->incomplete ? "; the check is incomplete" : "");
}

void mori_print_exports(struct mori_page *page, const struct mori_report *report)
{
	const char *name;
	json_t *value;

	if (json_object_size(report->env))
		mori_page_heading(page, "For jobs");
	json_object_foreach(report->env, name, value) {
		MORI_AUTO_TEXT struct mori_text word = { 0 };

		mori_text_quote(&word, mori_json_text(value, "", ""));
		fprintf(page->out, "  export %s=%s\n", name, mori_text_get(&word));
	}
}

static bool is_unchecked(const struct mori_finding *finding, const void *unused MORI_UNUSED)
{
	return finding->status == MORI_SKIP || finding->status == MORI_UNKNOWN;
}

/* Prints the fold at @first together with the later ones that give the same reason. */
static void print_reason(struct mori_page *page, const struct mori_folds *folds, int first,
			 bool *printed)
{
	const struct mori_fold *fold = &folds->items[first];
	const struct mori_finding *finding = fold->members[0];
	MORI_AUTO_TEXT struct mori_text rules = { 0 };
	bool one_message = true;

	for (int i = first; i < folds->count; i++) {
		const struct mori_finding *other = folds->items[i].members[0];

		if (printed[i] || !mori_folds_share_reason(fold, &folds->items[i]))
			continue;
		printed[i] = true;
		one_message &= !strcmp(other->message, finding->message);
		mori_text_item(&rules, ", ", "%s", other->rule->id);
	}
	mori_page_wrap(page, fprintf(page->out, "  - "), "%s%s (%s)%s%s", fold->subject,
		       one_message ? finding->message : fold->reason, rules.data,
		       finding->fix ? ". To check it: " : "", finding->fix ? finding->fix : "");
}

void mori_print_unchecked(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_FOLDS struct mori_folds folds = mori_fold(report, is_unchecked, NULL);
	MORI_AUTO_FREE bool *printed = mori_alloc(folds.count, sizeof(*printed));

	mori_page_heading(page, "Not checked");
	for (int i = 0; i < folds.count; i++)
		if (!printed[i])
			print_reason(page, &folds, i, printed);
	if (report->filter->only)
		fprintf(page->out, "  - the rules that --only leaves out\n");
	mori_page_wrap(page, fprintf(page->out, "  - "), "%s", mori_never_exercised(report));
}

static bool is_cause(const struct mori_finding *finding, const void *status)
{
	return finding->status == *(const enum mori_severity *)status && finding->cause < 0;
}

struct explanation {
	const struct mori_findings *all;
	const struct mori_fold *cause;
};

static bool is_symptom(const struct mori_finding *finding, const void *argument)
{
	const struct explanation *explanation = argument;

	for (int i = 0; finding->cause >= 0 && i < explanation->cause->count; i++)
		if (explanation->cause->members[i] == &explanation->all->items[finding->cause])
			return true;
	return false;
}

static void print_symptoms(struct mori_page *page, const struct mori_report *report,
			   const struct mori_fold *cause)
{
	struct explanation explanation = { &report->findings, cause };
	MORI_AUTO_FOLDS struct mori_folds folds = mori_fold(report, is_symptom, &explanation);

	for (int i = 0; i < folds.count; i++)
		mori_page_wrap(page, fprintf(page->out, "%*sso   ", INDENT, ""), "%s%s",
			       folds.items[i].subject, folds.items[i].members[0]->message);
}

/* What kept the job from being done, such as a peer that was not reached. */
static bool blocks_the_run(const struct mori_finding *finding, const void *report)
{
	return finding->status == MORI_UNKNOWN && finding->fix &&
	       mori_report_needs(report, finding);
}

/* Findings that name their own devices never fold, but may share a number and a fix. */
static bool continues(const struct mori_folds *folds, const struct mori_fold *fold)
{
	const struct mori_finding *own, *previous;

	if (fold == folds->items || fold == folds->items + folds->count)
		return false;
	own = fold->members[0];
	previous = fold[-1].members[0];
	return own->names_itself && own->rule == previous->rule &&
	       mori_same(own->fix, previous->fix);
}

/* Numbers @folds on from *@number, and frees them. */
static void print_remedies(struct mori_page *page, const struct mori_report *report,
			   struct mori_folds folds, int *number)
{
	for (struct mori_fold *fold = folds.items; fold < folds.items + folds.count; fold++) {
		const struct mori_finding *first = fold->members[0];
		const char *word = verdict_words[first->status];

		if (continues(&folds, fold))
			fprintf(page->out, "%*s", INDENT, "");
		else
			fprintf(page->out, "%*d. ", INDENT - 2, ++*number);
		mori_page_paint(page, first->status, 0, word);
		fputc(' ', page->out);
		mori_page_wrap(page, INDENT + (int)strlen(word) + 1, "%s%s (%s)", fold->subject,
			       first->message, first->rule->id);
		print_symptoms(page, report, fold);
		if (!continues(&folds, fold + 1))
			mori_print_fixes(page, "     fix  ", fold, 1);
	}
	mori_folds_free(&folds);
}

void mori_print_remedies(struct mori_page *page, const struct mori_report *report)
{
	static const enum mori_severity fail = MORI_FAIL, warn = MORI_WARN;
	int number = 0;

	mori_page_heading(page, "What to do");
	print_remedies(page, report, mori_fold(report, is_cause, &fail), &number);
	print_remedies(page, report, mori_fold(report, blocks_the_run, report), &number);
	print_remedies(page, report, mori_fold(report, is_cause, &warn), &number);
	if (number)
		return;
	if (report->incomplete)
		fputs("  Clear up what was not checked, and run this again.\n", page->out);
	else if (report->counts[MORI_UNKNOWN] || !report->counts[MORI_PASS])
		fputs("  No fault was found in what could be judged; see \"Not checked\".\n",
		      page->out);
	else
		fputs("  Nothing: no fault was found.\n", page->out);
}
