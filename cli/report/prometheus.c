/* The report as metrics for the node exporter's textfile collector. */
#include <stdlib.h>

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

/* Prints the fact at @path of each fabric NIC that has it, times @scale. */
static void print_nic_fact(struct mori_page *page, const struct mori_run *run, const char *name,
			   const char *help, const char *path, double scale)
{
	json_t *samples = json_object();

	mori_each(node, mori_json(run->facts, "nodes")) {
		mori_each_fabric_nic(nic, node) {
			struct mori_text labels = { 0 };

			if (mori_json_real(nic, path, -1) < 0)
				continue;
			add_label(&labels, "node", mori_json_text(node, "name", NULL));
			add_label(&labels, "device", mori_json_text(nic, "name", NULL));
			add_sample(samples, &labels, scale * mori_json_real(nic, path, 0));
		}
	}
	print_metric(page, name, help, samples);
}

static void print_counters(struct mori_page *page, const struct mori_run *run)
{
	static const char *const counters[][2] = {
		{ "tx_bytes", "RDMA bytes sent" },
		{ "rx_bytes", "RDMA bytes received" },
		{ "retransmits", "Retransmissions" },
		{ "resent_packets", "Packets sent again" },
		{ "out_of_sequence", "Packets received after a gap" },
		{ "retries_exhausted", "Transfers that ran out of retries" },
		{ "link_errors", "Damaged frames" },
		{ "link_recoveries", "InfiniBand link error recoveries" },
		{ "integrity_errors", "InfiniBand link integrity errors" },
		{ "link_downs", "Losses of the link" },
		{ "drops", "Dropped frames" },
		{ "pause_sent", "Pause frames sent" },
		{ "pause_received", "Pause frames received" },
		{ "cnp_sent", "CNPs sent" },
		{ "cnp_received", "CNPs received" },
		{ "ecn_marks", "Packets received with an ECN mark" },
	};
	static const char *const periods[][3] = {
		{ "counters", "total", "since the driver was loaded" },
		{ "watch", "per_second", "during --watch" },
	};
	char name[64], help[96], path[64];

	for (size_t p = 0; p < ARRAY_SIZE(periods); p++) {
		for (size_t i = 0; i < ARRAY_SIZE(counters); i++) {
			snprintf(path, sizeof(path), "%s.%s", periods[p][0], counters[i][0]);
			snprintf(name, sizeof(name), "mori_nic_%s_%s", counters[i][0],
				 periods[p][1]);
			snprintf(help, sizeof(help), "%s, %s.", counters[i][1], periods[p][2]);
			print_nic_fact(page, run, name, help, path, 1);
		}
	}
}

void mori_print_prometheus(struct mori_page *page, const struct mori_report *report)
{
	struct mori_port_figures *figures = mori_port_figures(&report->run->mesh);
	json_t *bandwidth = json_object(), *latency = json_object();

	for (int port = 0; port < report->run->mesh.port_count; port++) {
		sample_port(bandwidth, report->run, port, "host", figures[port].gbps * 1e9 / 8);
		sample_port(bandwidth, report->run, port, "gpu", figures[port].gpu_gbps * 1e9 / 8);
		sample_port(latency, report->run, port, "host", figures[port].usec / 1e6);
	}
	free(figures);
	print_metric(page, "mori_verdict", "The run's verdict: 0 pass, 1 unknown, 2 warn, 3 fail.",
		     json_pack("{sf}", "", level_of(report->verdict)));
	print_metric(page, "mori_last_run_timestamp_seconds", "When the facts were collected.",
		     json_pack("{sf}", "", mori_json_real(report->run->facts, "time", 0)));
	print_metric(page, "mori_rule_status",
		     "A rule's finding: 0 pass, 1 unknown, 2 warn, 3 fail.",
		     sample_findings(report));
	print_metric(page, "mori_nic_bandwidth_bytes_per_second",
		     "A NIC's bandwidth with its best partner, in its slower direction.",
		     bandwidth);
	print_metric(page, "mori_nic_latency_seconds",
		     "A NIC's median half round trip with its best partner.", latency);
	print_nic_fact(page, report->run, "mori_nic_link_bytes_per_second",
		       "The rate of a NIC's link.", "gbps", 1e9 / 8);
	print_counters(page, report->run);
}
