/* The report as one page that needs no other file and runs no script. */
#include <ctype.h>
#include <time.h>

#include "cli/report/diagnosis.h"
#include "cli/report/fixes.h"
#include "cli/report/health.h"
#include "cli/report/rails.h"
#include "cli/util/hosts.h"

#define MAX_FIXES 8
#define MAX_LABEL 4

/* Blue against orange, and a mark besides the colour, so that it reads without colour vision. */
static const char head[] =
	"<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
	"<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n"
	"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
	"<style>\n"
	"body{font:15px/1.45 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:78rem;margin:1.5rem auto;padding:0 1rem;overflow-wrap:anywhere}\n"
	"h1{font-size:1.6rem;margin:0}h2{font-size:1.2rem;margin:1.8rem 0 .5rem}h3{font-size:1rem;margin:1rem 0 .3rem}\n"
	"h3 span,.quiet{font-weight:400;color:#57606a}code{background:#f1f3f5;padding:.1rem .3rem}\n"
	"table{border-collapse:collapse;width:100%}td{border-top:1px solid #d8dee4;padding:.35rem .6rem .35rem 0;vertical-align:top}\n"
	"td:nth-child(-n+2){white-space:nowrap;width:1%}summary{cursor:pointer;margin-top:1.5rem;font-weight:600}\n"
	"table.list{font-size:.85rem}.list td,.list th{width:auto;white-space:normal;text-align:left;padding-right:.6rem}h4{margin:1rem 0 .2rem}\n"
	"b.status{padding:.05rem .45rem;border-radius:.2rem;text-transform:uppercase}\n"
	".map{display:grid;grid-template-columns:repeat(auto-fill,2.15rem);gap:2px}\n"
	".map span,.key span{font-size:.72rem;text-align:center;line-height:1.25rem}.key span{padding:.1rem .5rem}\n"
	".pass,.info{background:#d6e6f7}.slower{background:#fff0c2}.slow,.warn{background:#ffc46b}\n"
	".fail{background:#b3261e;color:#fff;font-weight:700}.unknown,.skip{background:#e3e5e8;font-style:italic}\n"
	"</style>\n";

static void put(struct mori_page *page, const char *text)
{
	for (; text && *text; text++) {
		if (strchr("<>&\"'", *text))
			fprintf(page->out, "&#%d;", *text);
		else
			fputc(*text, page->out);
	}
}

static void put_status(struct mori_page *page, enum mori_severity status)
{
	fprintf(page->out, "<b class=\"status %s\">%s</b>", mori_severity_names[status],
		mori_severity_names[status]);
}

struct kind {
	enum mori_severity status;
	bool symptom;
};

static bool is_of_kind(const struct mori_finding *finding, const void *argument)
{
	const struct kind *kind = argument;

	return finding->status == kind->status && (finding->cause >= 0) == kind->symptom;
}

static void put_fixes(struct mori_page *page, const struct mori_fold *fold)
{
	MORI_AUTO_JSON json_t *fixes = mori_fold_fixes(fold, 1);

	for (size_t i = 0; i < MIN(json_array_size(fixes), MAX_FIXES); i++) {
		const json_t *fix = json_array_get(fixes, i);
		MORI_AUTO_TEXT struct mori_text others = { 0 };

		fputs("<div class=\"quiet\">Fix: ", page->out);
		put(page, mori_json_text(fix, "text", ""));
		mori_json_join(&others, ", ", mori_json(fix, "others"));
		if (others.length)
			fputs("<br>Likewise for ", page->out);
		put(page, others.data);
		fputs("</div>", page->out);
	}
}

static void put_findings(struct mori_page *page, const struct mori_report *report,
			 enum mori_severity status, bool symptoms)
{
	MORI_AUTO_FOLDS struct mori_folds folds =
		mori_fold(report, is_of_kind, &(struct kind){ status, symptoms });

	for (const struct mori_fold *fold = folds.items; fold < folds.items + folds.count; fold++) {
		const struct mori_finding *first = fold->members[0];

		fputs("<tr><td>", page->out);
		put_status(page, status);
		fprintf(page->out, "</td><td>%s</td><td><b>", first->rule->id);
		put(page, fold->subject);
		fputs("</b>", page->out);
		put(page, first->message);
		if (first->cause >= 0)
			fprintf(page->out, "<div class=\"quiet\">This follows from %s.</div>",
				report->findings.items[first->cause].rule->id);
		else
			put_fixes(page, fold);
		fputs("</td></tr>\n", page->out);
	}
}

/* Returns a set of "node" and "node/device" with a failure. */
static json_t *find_failed(const struct mori_report *report)
{
	json_t *failed = json_object();

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];
		MORI_AUTO_FREE char *key = NULL;

		if (finding->status != MORI_FAIL ||
		    (!finding->device && !mori_same(finding->culprit, "node")))
			continue;
		key = mori_format("%s/%s", finding->node, finding->device ? finding->device : "");
		json_object_set_new(failed, key, json_true());
	}
	return failed;
}

static bool has_failed(const json_t *failed, const char *node, const char *device)
{
	MORI_AUTO_FREE char *key = mori_format("%s/%s", node, device);

	return json_object_get(failed, key);
}

/* The number that a node's name ends in, or else its place in the run. */
static void put_label(struct mori_page *page, const char *name, int agent)
{
	int end = (int)strcspn(name, "."), start = end;

	while (start && end - start < MAX_LABEL && isdigit((unsigned char)name[start - 1]))
		start--;
	if (start < end && start)
		fprintf(page->out, "%.*s", end - start, name + start);
	else
		fprintf(page->out, "%d", agent + 1);
}

struct map {
	const struct mori_run *run;
	struct mori_port_figures *figures;
	json_t *failed;
	double median; /* of the best rail */
};

static void put_cell(struct mori_page *page, const struct map *map, int port)
{
	const struct mori_port *own = &map->run->mesh.ports[port];
	const struct mori_port_figures *figures = &map->figures[port];
	const char *node = mori_port_node(map->run, port), *shade = "unknown";

	if (has_failed(map->failed, node, own->name) || has_failed(map->failed, node, ""))
		shade = "fail";
	else if (figures->gbps > 0)
		shade = figures->gbps >= 0.9 * map->median    ? "pass"
			: figures->gbps >= 0.75 * map->median ? "slower"
							      : "slow";
	fprintf(page->out, "<span class=\"%s\" title=\"", shade);
	put(page, node);
	fputc(' ', page->out);
	put(page, own->name);
	if (figures->gbps > 0)
		fprintf(page->out, ": %.3g Gb/s", figures->gbps);
	else
		fprintf(page->out, ": %s", own->reached ? "not timed" : "reached nothing");
	if (figures->usec > 0)
		fprintf(page->out, ", %.3g us", figures->usec);
	fputs("\">", page->out);
	put_label(page, node, own->agent);
	fputs("</span>", page->out);
}

static void put_maps(struct mori_page *page, const struct mori_report *report)
{
	const struct mori_mesh *mesh = &report->run->mesh;
	struct map map = { report->run, mori_port_figures(mesh), find_failed(report) };
	struct mori_rail_summary rail;

	for (int position = 0; (rail = mori_rail_summary(mesh, map.figures, position)).name;
	     position++)
		map.median = MAX(map.median, rail.median_gbps);
	fputs("<h2>Bandwidth by rail</h2><p class=\"key\">One cell for each node", page->out);
	if (map.median > 0)
		fprintf(page->out,
			", with its best partner, against the best rail's median of %.3g Gb/s",
			map.median);
	fputs(": <span class=\"pass\">90% or more</span> <span class=\"slower\">75 to 90%</span> <span class=\"slow\">below 75%</span> "
	      "<span class=\"fail\">failed</span> <span class=\"unknown\">no figure</span></p>\n",
	      page->out);
	for (int position = 0; (rail = mori_rail_summary(mesh, map.figures, position)).name;
	     position++) {
		fprintf(page->out, "<h3>Rail %d <span>", position);
		put(page, rail.name);
		if (rail.timed) {
			fprintf(page->out, ": median %.3g Gb/s", rail.median_gbps);
			if (rail.median_usec > 0)
				fprintf(page->out, " and %.3g us", rail.median_usec);
			fprintf(page->out, "; slowest %.3g Gb/s, on ",
				map.figures[rail.slowest].gbps);
			put(page, mori_port_node(report->run, rail.slowest));
		}
		fputs("</span></h3><div class=\"map\">", page->out);
		for (int agent = 0; agent < mesh->agent_count; agent++)
			if (position < mesh->agents[agent].port_count)
				put_cell(page, &map, mesh->agents[agent].first_port + position);
		fputs("</div>\n", page->out);
	}
	free(map.figures);
	json_decref(map.failed);
}

static void put_nodes_in_health(struct mori_page *page, const struct mori_report *report,
				enum mori_health health, const char *title)
{
	MORI_AUTO_JSON json_t *names = mori_nodes_in_health(report, health);
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	mori_hosts_compress(names, &list);
	if (list.length || health == MORI_HEALTHY) {
		fprintf(page->out, "<p>%s (%zu): <code>", title, json_array_size(names));
		put(page, list.length ? list.data : "none");
		fputs("</code></p>\n", page->out);
	}
}

static void put_for_jobs(struct mori_page *page, const struct mori_report *report)
{
	const char *name;
	json_t *value;

	fputs("<h2>For jobs</h2>", page->out);
	put_nodes_in_health(page, report, MORI_HEALTHY, "Healthy nodes");
	put_nodes_in_health(page, report, MORI_UNTESTED, "Without a fault, but not fully tested");
	json_object_foreach(report->env, name, value) {
		MORI_AUTO_TEXT struct mori_text word = { 0 };

		mori_text_quote(&word, mori_json_text(value, "", ""));
		fprintf(page->out, "<div><code>export %s=", name);
		put(page, word.data);
		fputs("</code></div>\n", page->out);
	}
}

static void put_row(struct mori_page *page, const json_t *row, const char *const *columns)
{
	for (; *columns; columns += 2) {
		MORI_AUTO_FREE char *text = row ? mori_table_cell(row, columns[0]) : NULL;

		fputs(row ? "<td>" : "<th>", page->out);
		put(page, row ? text : columns[1]);
		fputs(row ? "</td>" : "</th>", page->out);
	}
}

static void put_table(struct mori_page *page, json_t *rows, const char *const *columns)
{
	if (!json_array_size(rows))
		return;
	fputs("<table class=\"list\"><tr>", page->out);
	put_row(page, NULL, columns);
	mori_each(row, rows) {
		fputs("</tr><tr>", page->out);
		put_row(page, row, columns);
	}
	fputs("</tr></table>\n", page->out);
}

/* Returns each node's worst status, by its name. */
static json_t *find_worst(const struct mori_report *report)
{
	json_t *worst = json_object();

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];

		if (finding->node && !finding->everywhere && finding->status != MORI_INFO &&
		    finding->status > json_integer_value(json_object_get(worst, finding->node)))
			mori_json_set_int(worst, finding->node, finding->status);
	}
	return worst;
}

static void put_inventories(struct mori_page *page, const struct mori_report *report)
{
	static const char *const columns[] = { "name",	    "Node",   "worst",	   "Worst finding",
					       "gpu_count", "GPUs",   "nic_count", "Fabric NICs",
					       "kernel",    "Linux",  "rdma_core", "rdma-core",
					       "amdgpu",    "amdgpu", "rocm",	   "ROCm",
					       NULL };
	MORI_AUTO_JSON json_t *rows = json_array(), *worst = find_worst(report);

	mori_each_node(node, report->run) {
		json_t *row = mori_inventory_make(node);

		mori_json_set_int(row, "nic_count", mori_count_fabric_nics(node));
		mori_json_set_int(row, "gpu_count",
				  (long)json_array_size(mori_fact(node, NODE_GPUS)));
		mori_json_set_text(row, "worst",
				   mori_severity_names[json_integer_value(json_object_get(
					   worst, mori_fact_text(node, NODE_NAME, "")))]);
		json_array_append_new(rows, row);
	}
	fputs("<h2>Nodes</h2>", page->out);
	put_table(page, rows, columns);
	fputs("<details><summary>Each node's NICs and GPUs</summary>", page->out);
	mori_each(row, rows) {
		fputs("<h4>", page->out);
		put(page, mori_json_text(row, "name", "?"));
		fputs("</h4>", page->out);
		put_table(page, mori_json(row, "nics"), mori_nic_columns);
		put_table(page, mori_json(row, "gpus"), mori_gpu_columns);
	}
	fputs("</details>\n", page->out);
}

void mori_print_html(struct mori_page *page, const struct mori_report *report)
{
	time_t when = mori_fact_int(report->run->facts, RUN_TIME, -1);
	const int *counts = report->counts;
	char date[64] = "";
	struct tm parts;

	if (gmtime_r(&when, &parts))
		strftime(date, sizeof(date), "%F %R UTC", &parts);
	fprintf(page->out, "%s<title>mori: %s</title></head><body>\n<h1>mori ", head,
		mori_severity_names[report->verdict]);
	put_status(page, report->verdict);
	fprintf(page->out,
		"</h1><p class=\"quiet\">%zu node%s, %s: %d failed, %d warned, %d unknown, %d passed%s.</p>\n",
		mori_run_size(report->run), mori_run_size(report->run) == 1 ? "" : "s", date,
		counts[MORI_FAIL], counts[MORI_WARN], counts[MORI_UNKNOWN], counts[MORI_PASS],
		report->incomplete ? "; the check is incomplete" : "");
	if (counts[MORI_FAIL] + counts[MORI_WARN] + counts[MORI_UNKNOWN])
		fputs("<h2>Findings</h2>", page->out);
	fputs("<table>\n", page->out);
	for (enum mori_severity status = MORI_FAIL; status >= MORI_UNKNOWN; status--)
		put_findings(page, report, status, false);
	fputs("</table>\n", page->out);
	put_for_jobs(page, report);
	if (report->run->mesh.agent_count > 1)
		put_maps(page, report);
	put_inventories(page, report);
	fputs("<details><summary>Symptoms, notes, what was skipped, and what passed</summary><table>\n",
	      page->out);
	put_findings(page, report, MORI_FAIL, true);
	put_findings(page, report, MORI_WARN, true);
	put_findings(page, report, MORI_INFO, false);
	put_findings(page, report, MORI_SKIP, false);
	put_findings(page, report, MORI_PASS, false);
	fprintf(page->out,
		"</table></details><p class=\"quiet\">Not checked: %s.</p></body></html>\n",
		mori_never_exercised(report));
}
