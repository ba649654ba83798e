/* Judging a run that came from an input. */
#include "cli/report/diagnosis.h"
#include "tests/fuzz/fuzz.h"

static void print_with(mori_printer *print, const struct mori_report *report)
{
	char *text;
	size_t size;
	struct mori_page page = { open_memstream(&text, &size), .width = 60 };

	print(&page, report);
	fclose(page.out);
	fuzz_require_printable(text);
	if (print == mori_print_json || print == mori_print_diagnosis_json)
		fuzz_require_json(text);
	free(text);
}

void fuzz_report(const struct mori_run *run)
{
	struct mori_rule_filter filter = { 0 };
	struct mori_report report;

	mori_report_make(&report, run, &filter, NULL);
	for (const struct mori_output_format *format = mori_output_formats; format->name; format++)
		print_with(format->print ? format->print : mori_print_steps, &report);
	print_with(mori_print_diagnosis, &report);
	print_with(mori_print_diagnosis_json, &report);
	mori_report_free(&report);
}
