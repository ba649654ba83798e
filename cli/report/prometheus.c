/* The report as metrics for the node exporter's textfile collector. */
#include "cli/report/rails.h"

static void add_label(struct mori_text *labels, const char *name, const char *value)
{
	mori_text_item(labels, ",", "%s=\"", name);
	for (; value && *value; value++) {
		if (*value == '"' || *value == '\\')
			mori_text_add(labels, "\\");
		mori_text_append(labels, value, 1);
	}
	mori_text_add(labels, "\"");
}

/* A series may stand only once, so the highest value for its labels stays. Frees @labels. */
static void add_sample(json_t *samples, struct mori_text *labels, double value)
{
	json_t *earlier = json_object_get(samples, mori_text_get(labels));

	if (!earlier || value > json_real_value(earlier))
		json_object_set_new(samples, mori_text_get(labels), json_real(value));
	mori_text_free(labels);
}

/* Takes @samples. */
static void print_metric(struct mori_page *page, const char *name, const char *help,
			 json_t *samples)
{
	const char *labels;
	json_t *value;

	if (json_object_size(samples))
		fprintf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name,
			mori_same(strrchr(name, '_'), "_total") ? "counter" : "gauge");
	json_object_foreach(samples, labels, value)
		fprintf(page->out, *labels ? "%s{%s} %.15g\n" : "%s%s %.15g\n", name, labels,
			json_number_value(value));
	json_decref(samples);
}

static double level_of(enum mori_severity status)
{
	return status < MORI_UNKNOWN ? 0 : status - MORI_UNKNOWN + 1;
}

static json_t *sample_findings(const struct mori_report *report)
{
	json_t *samples = json_object();

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];
		struct mori_text labels = { 0 };

		if (finding->status == MORI_SKIP)
			continue;
		add_label(&labels, "rule", finding->rule->id);
		add_label(&labels, "node", finding->node);
		/* The devices that pass share their node's series, or a fleet has tens of
		 * thousands. */
		add_label(&labels, "device",
			  finding->status < MORI_UNKNOWN ? NULL : finding->device);
		add_sample(samples, &labels, level_of(finding->status));
	}
	return samples;
}

static void sample_port(json_t *samples, const struct mori_run *run, int port, const char *memory,
			double value)
{
	struct mori_text labels = { 0 };

	if (value <= 0)
		return;
	add_label(&labels, "node", mori_port_node(run, port));
	add_label(&labels, "device", run->mesh.ports[port].name);
	add_label(&labels, "memory", memory);
	add_sample(samples, &labels, value);
}

/* @fact times @scale, of each fabric NIC that has it. @record is the object that has it, if any. */
static json_t *sample_nics(const struct mori_run *run, enum mori_fact record, enum mori_fact fact,
			   double scale)
{
	json_t *samples = json_object();

	mori_each_node(node, run) {
		mori_each_fabric_nic(nic, node) {
			double value =
				mori_fact_real(record ? mori_fact(nic, record) : nic, fact, -1);
			struct mori_text labels = { 0 };

			if (value < 0)
				continue;
			add_label(&labels, "node", mori_fact_text(node, NODE_NAME, NULL));
			add_label(&labels, "device", mori_fact_text(nic, NIC_NAME, NULL));
			add_sample(samples, &labels, scale * value);
		}
	}
	return samples;
}

/* @record is NIC_COUNTERS or NIC_WATCH. */
static void print_counters(struct mori_page *page, const struct mori_run *run,
			   enum mori_fact record, const char *suffix, const char *period)
{
	for (enum mori_fact counter = COUNTER_TX_BYTES; counter <= COUNTER_ECN_MARKS; counter++) {
		MORI_AUTO_FREE char *name =
			mori_format("mori_nic_%s_%s", mori_fact_key(counter), suffix);
		MORI_AUTO_FREE char *help =
			mori_format("%s, %s.", mori_schema[counter].help, period);

		print_metric(page, name, help, sample_nics(run, record, counter, 1));
	}
}

void mori_print_prometheus(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_FREE struct mori_port_figures *figures = mori_port_figures(&report->run->mesh);
	json_t *bandwidth = json_object(), *latency = json_object();

	for (int port = 0; port < report->run->mesh.port_count; port++) {
		sample_port(bandwidth, report->run, port, "host", figures[port].gbps * 1e9 / 8);
		sample_port(bandwidth, report->run, port, "gpu", figures[port].gpu_gbps * 1e9 / 8);
		sample_port(latency, report->run, port, "host", figures[port].usec / 1e6);
	}
	print_metric(page, "mori_verdict", "The run's verdict: 0 pass, 1 unknown, 2 warn, 3 fail.",
		     json_pack("{sf}", "", level_of(report->verdict)));
	print_metric(page, "mori_last_run_timestamp_seconds", "When the facts were collected.",
		     json_pack("{sf}", "", mori_fact_real(report->run->facts, RUN_TIME, -1)));
	print_metric(page, "mori_rule_status",
		     "A rule's finding: 0 pass, 1 unknown, 2 warn, 3 fail.",
		     sample_findings(report));
	print_metric(page, "mori_nic_bandwidth_bytes_per_second",
		     "A NIC's bandwidth with its best partner, in its slower direction.",
		     bandwidth);
	print_metric(page, "mori_nic_latency_seconds",
		     "A NIC's median half round trip with its best partner.", latency);
	print_metric(page, "mori_nic_link_bytes_per_second", "The rate of a NIC's link.",
		     sample_nics(report->run, NO_FACT, NIC_GBPS, 1e9 / 8));
	print_counters(page, report->run, NIC_COUNTERS, "total", "since the driver was loaded");
	print_counters(page, report->run, NIC_WATCH, "per_second", "during --watch");
}
