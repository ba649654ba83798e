#include "cli/report/report.h"

#include "cli/analysis/class.h"
#include "cli/analysis/shape.h"
#include "cli/util/command.h"

const struct mori_output_format mori_output_formats[] = {
	{ "text" },
	{ "json", mori_print_json, ".json" },
	{ "prometheus", mori_print_prometheus, ".prom" },
	{ "html", mori_print_html, ".html" },
	{ "line", mori_print_line },
	{ 0 },
};

bool mori_report_needs(const struct mori_report *report, const struct mori_finding *finding)
{
	return finding->rule->required || mori_rule_matches(finding->rule->id, report->require);
}

static bool exercised_ibgda(const struct mori_findings *findings)
{
	for (int i = 0; i < findings->count; i++)
		if (mori_same(findings->items[i].rule->id, "runtime.ibgda") &&
		    findings->items[i].status != MORI_SKIP)
			return true;
	return false;
}

const char *mori_never_exercised(const struct mori_report *report)
{
	bool incast = mori_fact_true(report->run->facts, RUN_INCAST);

	if (exercised_ibgda(&report->findings))
		return incast ? "no server was started"
			      : "the switches' PFC and ECN (see check's --incast) were not exercised";
	if (incast)
		return "GPU-driven RDMA was not exercised (see MORI_SHMEM_TRANSPORT=ibgda)";
	return "the switches' PFC and ECN (see check's --incast), and GPU-driven RDMA (IBGDA), were not exercised";
}

void mori_report_make(struct mori_report *report, const struct mori_run *run,
		      const struct mori_rule_filter *filter, const char *require)
{
	*report = (struct mori_report){ .run = run,
					.filter = filter,
					.require = require,
					.findings = mori_judge(run, filter),
					.incomplete = json_array_size(
						mori_fact(run->facts, RUN_PROBLEMS)),
					.env = json_object() };
	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];

		report->counts[finding->status]++;
		report->incomplete |=
			finding->status == MORI_UNKNOWN && mori_report_needs(report, finding);
	}
	if (report->counts[MORI_FAIL])
		report->verdict = MORI_FAIL;
	else if (report->incomplete)
		report->verdict = MORI_UNKNOWN;
	else
		report->verdict = report->counts[MORI_WARN] ? MORI_WARN : MORI_PASS;
	mori_class_exports(run, report->env);
	mori_fabric_exports(run, report->env);
}

void mori_report_free(struct mori_report *report)
{
	mori_findings_free(&report->findings);
	json_decref(report->env);
}

int mori_report_status(const struct mori_report *report)
{
	if (report->verdict == MORI_FAIL)
		return MORI_EXIT_FAILED;
	if (report->incomplete)
		return MORI_EXIT_INCOMPLETE;
	if (report->filter->strict && (report->counts[MORI_WARN] || report->counts[MORI_UNKNOWN]))
		return MORI_EXIT_FAILED;
	return MORI_EXIT_OK;
}
