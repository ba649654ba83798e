#include "cli/analysis/shape.h"
#include "cli/report/health.h"

#define SCHEMA 1

static void add_finding(const struct mori_findings *all, const struct mori_finding *finding,
			json_t *out)
{
	mori_json_set_text(out, "rule", finding->rule->id);
	mori_json_set_text(out, "status", mori_severity_names[finding->status]);
	mori_json_set_text(out, "node", finding->node);
	mori_json_set_text(out, "device", finding->device);
	/* What a GPU does not have is left out. */
	json_object_set(out, "gpu_index", mori_fact(finding->gpu, GPU_INDEX));
	json_object_set(out, "gpu_serial", mori_fact(finding->gpu, GPU_SERIAL));
	json_object_set(out, "gpu_unique_id", mori_fact(finding->gpu, GPU_UNIQUE_ID));
	mori_json_set_text(out, "message", finding->message);
	mori_json_set_text(out, "fix", finding->fix);
	if (finding->culprit)
		mori_json_set_text(out, "culprit", finding->culprit);
	if (finding->cause >= 0)
		mori_json_set_text(out, "cause", all->items[finding->cause].rule->id);
}

static void set_figure(json_t *out, const char *key, bool applies, double figure)
{
	json_object_set_new(out, key, applies && figure > 0 ? json_real(figure) : json_null());
}

static void add_probe(const struct mori_run *run, const struct mori_probe *probe, json_t *out)
{
	const struct mori_port *ports = run->mesh.ports;
	bool latency = probe->kind == MORI_LATENCY;

	mori_json_set_text(out, "kind", latency ? "latency" : "bandwidth");
	mori_json_set_text(out, "memory", probe->gpu ? "gpu" : "host");
	mori_json_set_format(out, "from", "%s/%s", mori_port_node(run, probe->from),
			     ports[probe->from].name);
	mori_json_set_format(out, "to", "%s/%s", mori_port_node(run, probe->to),
			     ports[probe->to].name);
	mori_json_set_bool(out, "ok", probe->outcome == MORI_ARRIVED);
	set_figure(out, "gbps", !latency, probe->figure);
	set_figure(out, "usec", latency, probe->figure);
	mori_json_set_int(out, "step",
			  latency				   ? 6
			  : mori_probe_is_local(&run->mesh, probe) ? 4
								   : 5);
	mori_json_set_bool(out, "rail", probe->rail);
	mori_json_set_text(out, "outcome", mori_outcome_names[probe->outcome]);
	mori_json_set_text(out, "detail", probe->detail);
}

json_t *mori_report_to_json(const struct mori_report *report)
{
	const struct mori_mesh *mesh = &report->run->mesh;
	json_t *out = json_object(), *findings, *probes;

	mori_json_set_int(out, "schema", SCHEMA);
	mori_json_set_text(out, "verdict", mori_severity_names[report->verdict]);
	json_object_set(out, "env", report->env);
	if (mesh->agent_count) {
		mori_json_set_text(out, "transport", mesh->tcp ? "tcp" : "verbs");
		mori_json_set_text(out, "engine", mesh->perftest ? "perftest" : "native");
	}
	if (mesh->agent_count > 1)
		mori_json_set_text(out, "fabric", mori_shape_names[mori_fabric_read(mesh).state]);
	json_object_set_new(out, "healthy", mori_nodes_in_health(report, MORI_HEALTHY));
	json_object_set_new(out, "untested", mori_nodes_in_health(report, MORI_UNTESTED));
	findings = mori_json_add_array(out, "findings");
	for (int i = 0; i < report->findings.count; i++)
		add_finding(&report->findings, &report->findings.items[i],
			    mori_json_append_object(findings));
	probes = mori_json_add_array(out, "probes");
	for (int i = 0; i < mesh->probe_count; i++)
		add_probe(report->run, &mesh->probes[i], mori_json_append_object(probes));
	return out;
}

void mori_print_json(struct mori_page *page, const struct mori_report *report)
{
	mori_page_json(page, mori_report_to_json(report));
}
