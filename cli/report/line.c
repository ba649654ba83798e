/* The whole report in one line, as a scheduler's reason for draining a node. */
#include "cli/report/fold.h"

#define MAX_MESSAGE 160

static int weight_of(const struct mori_report *report, const struct mori_finding *finding)
{
	if (finding->cause >= 0 || finding->status < MORI_UNKNOWN)
		return 0;
	if (finding->status == MORI_UNKNOWN)
		return mori_report_needs(report, finding) ? 2 : 0;
	return finding->status == MORI_FAIL ? 3 : 1;
}

/* Cuts between characters, not inside one. */
static int length_to_show(const char *text)
{
	int length = (int)strnlen(text, MAX_MESSAGE);

	while (length && (text[length] & 0xc0) == 0x80)
		length--;
	return length;
}

void mori_print_line(struct mori_page *page, const struct mori_report *report)
{
	const struct mori_finding *worst = NULL;
	MORI_AUTO_TEXT struct mori_text device = { 0 };
	int others = 0;

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];
		int weight = weight_of(report, finding),
		    most = worst ? weight_of(report, worst) : 0;

		others = weight > most ? 0 : others + (weight && weight == most);
		worst = weight > most ? finding : worst;
	}
	fprintf(page->out, "mori: %s", mori_severity_names[report->verdict]);
	if (worst) {
		fprintf(page->out, " %s", worst->rule->id);
		if (worst->node && !worst->everywhere && mori_run_size(report->run) > 1)
			fprintf(page->out, " %s", worst->node);
		if (worst->device) {
			mori_add_device_name(&device, worst);
			fprintf(page->out, " %s", device.data);
		}
		fprintf(page->out, ": %.*s", length_to_show(worst->message), worst->message);
	} else if (report->counts[MORI_UNKNOWN]) {
		fprintf(page->out, " (%d unknown)", report->counts[MORI_UNKNOWN]);
	}
	if (others)
		fprintf(page->out, " (and %d more)", others);
	fputc('\n', page->out);
}
