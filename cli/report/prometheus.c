/* The report as metrics for the node exporter's textfile collector. */
#include "cli/report/metrics.h"
#include "cli/report/rails.h"

static double level_of(enum mori_severity status)
{
	return status < MORI_UNKNOWN ? 0 : status - MORI_UNKNOWN + 1;
}

static void print_run(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_JSON json_t *samples = json_object();
	double time = mori_fact_real(report->run->facts, RUN_TIME, -1);

	mori_sample_add(samples, "", level_of(report->verdict));
	mori_metric_print(page, "mori_verdict",
			  "The run's verdict: 0 pass, 1 unknown, 2 warn, 3 fail.", samples);
	if (time >= 0)
		mori_sample_add(samples, "", time);
	mori_metric_print(page, "mori_last_run_timestamp_seconds", "When the facts were collected.",
			  samples);
}

/* Returns the set of the rules that have an unknown, a warning or a failure. */
static json_t *find_troubled_rules(const struct mori_report *report)
{
	json_t *rules = json_object();

	for (int i = 0; i < report->findings.count; i++)
		if (report->findings.items[i].status >= MORI_UNKNOWN)
			mori_json_set_bool(rules, report->findings.items[i].rule->id, true);
	return rules;
}

/* What passes shares a series, or a fleet has tens of thousands that say nothing. */
static void print_findings(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_JSON json_t *samples = json_object(), *troubled = find_troubled_rules(report);
	bool alone = mori_run_size(report->run) == 1;

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];
		MORI_AUTO_TEXT struct mori_text labels = { 0 };

		if (finding->status == MORI_SKIP)
			continue;
		mori_label_add(&labels, "rule", finding->rule->id);
		mori_label_add(&labels, "node",
			       alone || json_object_get(troubled, finding->rule->id) ? finding->node
										     : NULL);
		mori_label_add(&labels, "device",
			       finding->status < MORI_UNKNOWN ? NULL : finding->device);
		mori_sample_add(samples, labels.data, level_of(finding->status));
	}
	mori_metric_print(page, "mori_rule_status",
			  "A rule's finding: 0 pass, 1 unknown, 2 warn, 3 fail.", samples);
}

static void sample_port(json_t *samples, const struct mori_run *run, int port, const char *memory,
			double value)
{
	MORI_AUTO_TEXT struct mori_text labels = { 0 };

	if (value <= 0)
		return;
	mori_label_add(&labels, "node", mori_port_node(run, port));
	mori_label_add(&labels, "device", run->mesh.ports[port].name);
	mori_label_add(&labels, "memory", memory);
	mori_sample_add(samples, labels.data, value);
}

static void print_probes(struct mori_page *page, const struct mori_run *run)
{
	MORI_AUTO_FREE struct mori_port_figures *figures = mori_port_figures(&run->mesh);
	MORI_AUTO_JSON json_t *bandwidth = json_object(), *latency = json_object();

	for (int port = 0; port < run->mesh.port_count; port++) {
		sample_port(bandwidth, run, port, "host", figures[port].gbps * 1e9 / 8);
		sample_port(bandwidth, run, port, "gpu", figures[port].gpu_gbps * 1e9 / 8);
		sample_port(latency, run, port, "host", figures[port].usec / 1e6);
	}
	mori_metric_print(page, "mori_nic_bandwidth_bytes_per_second",
			  "A NIC's bandwidth with its best partner, in its slower direction.",
			  bandwidth);
	mori_metric_print(page, "mori_nic_latency_seconds",
			  "A NIC's median half round trip with its best partner.", latency);
}

void mori_print_prometheus(struct mori_page *page, const struct mori_report *report)
{
	print_run(page, report);
	print_findings(page, report);
	print_probes(page, report->run);
	mori_print_device_metrics(page, report);
}
