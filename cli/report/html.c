/* The report as one page that needs no other file and runs no script. */
#include <ctype.h>
#include <time.h>

#include "cli/report/fixes.h"
#include "cli/report/health.h"
#include "cli/report/html.h"
#include "cli/report/rails.h"
#include "cli/util/hosts.h"

#define MAX_FIXES 8
#define MAX_LABEL 4
#define MAX_FAULT_ROWS 24 /* for one rule and status */
#define MAX_OTHER_ROWS 4
#define MAX_CELLS 256 /* for one rail */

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
	".wide{overflow-x:auto}.list td,.list th{overflow-wrap:normal}.list td{overflow-wrap:break-word;max-width:22rem}.devices{margin-bottom:.8rem}.cabling .quiet{display:block}\n"
	".nodes{display:flex;flex-wrap:wrap;gap:0 1.2rem}.node[open]{width:100%;margin-bottom:1rem}.node summary{margin:.2rem 0}.node .status,.cabling .status{font-size:.72rem}\n"
	"b.status{padding:.05rem .45rem;border-radius:.2rem;text-transform:uppercase}\n"
	".map{display:grid;grid-template-columns:repeat(auto-fill,2.15rem);gap:2px}\n"
	".map span,.key span{font-size:.72rem;text-align:center;line-height:1.25rem}.key span{padding:.1rem .5rem}\n"
	".pass,.info{background:#d6e6f7}.slower{background:#fff0c2}.slow,.warn{background:#ffc46b}\n"
	".fail{background:#b3261e;color:#fff;font-weight:700}.unknown,.skip{background:#e3e5e8;font-style:italic}\n"
	"</style>\n";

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
		mori_html_text(page, mori_json_text(fix, "text", ""));
		mori_json_join(&others, ", ", mori_json(fix, "others"));
		if (others.length)
			fputs("<br>Likewise for ", page->out);
		mori_html_list(page, others.data);
		fputs("</div>", page->out);
	}
}

static void start_finding(struct mori_page *page, const struct mori_finding *finding)
{
	fputs("<tr><td>", page->out);
	mori_html_status(page, finding->status);
	fprintf(page->out, "</td><td>%s</td><td><b>", finding->rule->id);
}

static void put_fold(struct mori_page *page, const struct mori_report *report,
		     const struct mori_fold *fold)
{
	const struct mori_finding *first = fold->members[0];

	start_finding(page, first);
	mori_html_text(page, fold->subject);
	fputs("</b>", page->out);
	mori_html_text(page, first->message);
	if (first->cause >= 0)
		fprintf(page->out, "<div class=\"quiet\">This follows from %s.</div>",
			report->findings.items[first->cause].rule->id);
	else
		put_fixes(page, fold);
	fputs("</td></tr>\n", page->out);
}

/* One row for the folds from @first up to @end, which are of one rule. */
static void put_remainder(struct mori_page *page, const struct mori_fold *first,
			  const struct mori_fold *end)
{
	MORI_AUTO_JSON json_t *nodes = json_array(), *seen = json_object();
	int count = 0;

	for (const struct mori_fold *fold = first; fold < end; fold++) {
		count += fold->count;
		for (int i = 0; i < fold->count; i++) {
			const char *node = fold->members[i]->node;

			if (node && !json_object_get(seen, node)) {
				mori_json_set_bool(seen, node, true);
				json_array_append_new(nodes, mori_json_new_text(node));
			}
		}
	}
	start_finding(page, first->members[0]);
	if (first->members[0]->status >= MORI_UNKNOWN && json_array_size(nodes)) {
		mori_html_names(page, nodes);
		fputs(": ", page->out);
	}
	fprintf(page->out, "</b>%d more findings of this rule, which --json has</td></tr>\n",
		count);
}

/* Messages that hold a reading do not fold, so each rule gets only so many rows. */
static void put_findings(struct mori_page *page, const struct mori_report *report,
			 enum mori_severity status, bool symptoms)
{
	MORI_AUTO_FOLDS struct mori_folds folds =
		mori_fold(report, is_of_kind, &(struct kind){ status, symptoms });
	int most = status >= MORI_WARN && !symptoms ? MAX_FAULT_ROWS : MAX_OTHER_ROWS;

	for (int first = 0, end = 0; first < folds.count; first = end) {
		int shown;

		while (end < folds.count &&
		       folds.items[end].members[0]->rule == folds.items[first].members[0]->rule)
			end++;
		shown = end - first > most + 1 ? first + most : end;
		for (int i = first; i < shown; i++)
			put_fold(page, report, &folds.items[i]);
		if (shown < end)
			put_remainder(page, &folds.items[shown], &folds.items[end]);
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

/* From worst to best. */
enum shade {
	FAILED,
	SLOW,
	SLOWER,
	UNTIMED,
	FAST,
	SHADE_COUNT
};

static const struct {
	const char *class, *meaning;
} shades[] = {
	[FAILED] = { "fail", "failed" },      [SLOW] = { "slow", "below 75%" },
	[SLOWER] = { "slower", "75 to 90%" }, [UNTIMED] = { "unknown", "no figure" },
	[FAST] = { "pass", "90% or more" },
};

static enum shade shade_of(const struct map *map, int port)
{
	const char *node = mori_port_node(map->run, port);
	double gbps = map->figures[port].gbps;

	if (has_failed(map->failed, node, map->run->mesh.ports[port].name) ||
	    has_failed(map->failed, node, ""))
		return FAILED;
	if (gbps <= 0)
		return UNTIMED;
	if (gbps >= 0.9 * map->median)
		return FAST;
	return gbps >= 0.75 * map->median ? SLOWER : SLOW;
}

static void put_cell(struct mori_page *page, const struct map *map, int port)
{
	const struct mori_port *own = &map->run->mesh.ports[port];
	const struct mori_port_figures *figures = &map->figures[port];
	const char *node = mori_port_node(map->run, port);

	fprintf(page->out, "<span class=\"%s\" title=\"", shades[shade_of(map, port)].class);
	mori_html_text(page, node);
	fputc(' ', page->out);
	mori_html_text(page, own->name);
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

/* In a large run only the worst NICs get a cell, and the others are counted. */
static void put_cells(struct mori_page *page, const struct map *map, int position)
{
	const struct mori_mesh *mesh = &map->run->mesh;
	bool large = mesh->agent_count > MAX_CELLS;
	int counted[SHADE_COUNT] = { 0 }, cells = 0;

	fputs("<div class=\"map\">", page->out);
	for (enum shade turn = FAILED; turn < (large ? SHADE_COUNT : FAILED + 1); turn++) {
		for (int agent = 0; agent < mesh->agent_count; agent++) {
			int port = mesh->agents[agent].first_port + position;

			if (position >= mesh->agents[agent].port_count ||
			    (large && shade_of(map, port) != turn))
				continue;
			if (turn != FAST && cells++ < MAX_CELLS)
				put_cell(page, map, port);
			else
				counted[turn]++;
		}
	}
	fputs("</div><div class=\"key\">", page->out);
	for (enum shade shade = FAILED; shade < SHADE_COUNT; shade++)
		if (counted[shade])
			fprintf(page->out, "<span class=\"%s\">%d without a cell: %s</span> ",
				shades[shade].class, counted[shade], shades[shade].meaning);
	fputs("</div>\n", page->out);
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
	fputc(':', page->out);
	for (enum shade shade = FAILED; shade < SHADE_COUNT; shade++)
		fprintf(page->out, " <span class=\"%s\">%s</span>", shades[shade].class,
			shades[shade].meaning);
	fputs("</p>\n", page->out);
	for (int position = 0; (rail = mori_rail_summary(mesh, map.figures, position)).name;
	     position++) {
		fprintf(page->out, "<h3>Rail %d <span>", position);
		mori_html_text(page, rail.name);
		if (rail.timed) {
			fprintf(page->out, ": median %.3g Gb/s", rail.median_gbps);
			if (rail.median_usec > 0)
				fprintf(page->out, " and %.3g us", rail.median_usec);
			fprintf(page->out, "; slowest %.3g Gb/s, on ",
				map.figures[rail.slowest].gbps);
			mori_html_text(page, mori_port_node(report->run, rail.slowest));
		}
		fputs("</span></h3>", page->out);
		put_cells(page, &map, position);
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
		mori_html_text(page, list.length ? list.data : "none");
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
		mori_html_text(page, word.data);
		fputs("</code></div>\n", page->out);
	}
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
	mori_html_status(page, report->verdict);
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
	mori_html_inventory(page, report);
	mori_html_cabling(page, report);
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
