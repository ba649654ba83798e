#include "cli/report/health.h"

#include "cli/report/rails.h"
#include "cli/util/hosts.h"

/* A job runs on a node with one of these warnings, and every other node then waits for it. */
static const char slow_rules[] =
	"nic.rate,nic.bond,nic.fec_errors,nic.watch_throughput,pcie.link,kernel.heat,"
	"fabric.*bandwidth,fabric.latency,fabric.counters,fabric.baseline,"
	"runtime.gpu_*,rccl.bandwidth,soak.speed,soak.heat,"
	"gpu.temperature,gpu.throttling,gpu.xgmi_state,gpu.xgmi_width,gpu.capacity,gpu.power";
/* With one of these, a GPU is missing, holds bad data, or has no room for the job. */
static const char sick_rules[] = "nic.gpu,gpu.ras,gpu.bad_pages,gpu.memory_held";

static enum mori_health health_of(const json_t *healths, const char *name)
{
	return json_integer_value(json_object_get(healths, name));
}

static void mark(json_t *healths, const char *name, enum mori_health health)
{
	if (name)
		mori_json_set_int(healths, name, MAX(health, health_of(healths, name)));
}

static void mark_untested(const struct mori_run *run, json_t *healths)
{
	MORI_AUTO_FREE struct mori_port_figures *figures = mori_port_figures(&run->mesh);
	MORI_AUTO_JSON json_t *probed = json_object();

	for (int port = 0; port < run->mesh.port_count; port++) {
		mori_json_set_bool(probed, mori_port_node(run, port), true);
		if (figures[port].gbps <= 0)
			mark(healths, mori_port_node(run, port), MORI_UNTESTED);
	}
	mori_each_node(node, run)
		if (!json_object_get(probed, mori_fact_text(node, NODE_NAME, "?")))
			mark(healths, mori_fact_text(node, NODE_NAME, "?"), MORI_UNTESTED);
}

static enum mori_health weigh(const struct mori_report *report, const struct mori_finding *finding)
{
	if (finding->status == MORI_FAIL)
		return MORI_UNFIT;
	if (report->filter->strict && finding->status >= MORI_UNKNOWN)
		return finding->status == MORI_WARN ? MORI_UNFIT : MORI_UNTESTED;
	/* A warning about all nodes is no reason to prefer any node. */
	if (finding->status == MORI_WARN && !finding->everywhere &&
	    (mori_rule_matches(finding->rule->id, slow_rules) ||
	     mori_rule_matches(finding->rule->id, sick_rules)))
		return MORI_UNFIT;
	return MORI_HEALTHY;
}

/* Several snapshots may hold one machine. A fault in any of them counts, and so does a test. */
static json_t *find_healths(const struct mori_report *report)
{
	enum mori_health shared = MORI_HEALTHY;
	json_t *healths = json_object();

	mark_untested(report->run, healths);
	mori_each_fact(problem, report->run->facts, RUN_PROBLEMS)
		mark(healths, mori_fact_text(problem, PROBLEM_NODE, NULL), MORI_UNFIT);
	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];
		enum mori_health health = weigh(report, finding);

		if (finding->everywhere)
			shared = MAX(shared, health);
		else if (health != MORI_HEALTHY)
			mark(healths, finding->node, health);
	}
	mori_each_node(node, report->run) {
		const char *name = mori_fact_text(node, NODE_NAME, "?");
		const char *first = mori_fact_text(node, NODE_TWIN, name);
		enum mori_health own = health_of(healths, name), other = health_of(healths, first);

		mori_json_set_int(healths, first,
				  MAX(own, other) == MORI_UNFIT ? MORI_UNFIT
								: MAX(shared, MIN(own, other)));
	}
	return healths;
}

json_t *mori_nodes_in_health(const struct mori_report *report, enum mori_health health)
{
	json_t *healths = find_healths(report), *names = json_array();

	mori_each_node(node, report->run) {
		const char *name = mori_fact_text(node, NODE_NAME, "?");
		const char *host = mori_fact_text(node, NODE_REACHED_AS, name);

		host = host != name && strchr(host, '@') ? strrchr(host, '@') + 1 : host;
		if (!mori_fact(node, NODE_TWIN) && health_of(healths, name) == health)
			json_array_append_new(names, mori_json_new_text(host));
	}
	json_decref(healths);
	return names;
}

static void print_nodes(struct mori_page *page, const struct mori_report *report,
			enum mori_health health, const char *title)
{
	MORI_AUTO_JSON json_t *names = mori_nodes_in_health(report, health);
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	mori_hosts_compress(names, &list);
	if (list.length || health == MORI_HEALTHY)
		mori_page_heading(page, "%s: %zu", title, json_array_size(names));
	if (list.length)
		fprintf(page->out, "  %s\n", list.data);
}

void mori_print_healthy(struct mori_page *page, const struct mori_report *report)
{
	print_nodes(page, report, MORI_HEALTHY, "Healthy nodes");
	print_nodes(page, report, MORI_UNTESTED, "Nodes without a fault, but not fully tested");
}
