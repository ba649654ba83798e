/* The text report of check: each step's findings and figures, then the summary. */
#include "cli/report/fold.h"
#include "cli/report/health.h"
#include "cli/report/rails.h"
#include "cli/util/hosts.h"

#define RULE_WIDTH 22

static const char *const titles[MORI_SECTION_COUNT] = {
	[MORI_SECTION_DEVICES] = "Step 1: devices, firmware and drivers",
	[MORI_SECTION_QOS] = "Step 2: QoS",
	[MORI_SECTION_DCQCN] = "Step 3: DCQCN",
	[MORI_SECTION_LOCAL_BANDWIDTH] = "Step 4: bandwidth between a node's own NICs",
	[MORI_SECTION_PEER_BANDWIDTH] = "Step 5: bandwidth to the peer",
	[MORI_SECTION_LATENCY] = "Step 6: latency to the peer",
	[MORI_SECTION_SOAK] = "Soak",
	[MORI_SECTION_RUNTIME] = "Step 7: the GPUs, and a small job",
	[MORI_SECTION_NODE] = "PCIe, GPUs and host",
	[MORI_SECTION_AGREEMENT] = "Comparison",
};

static bool is_in_section(const struct mori_finding *finding, const void *section)
{
	return finding->section == *(const enum mori_section *)section;
}

static void print_figures(struct mori_page *page, const struct mori_report *report,
			  enum mori_section section)
{
	const struct mori_run *run = report->run;

	if (mori_mesh_is_fleet(&run->mesh)) {
		if (section == MORI_SECTION_PEER_BANDWIDTH)
			mori_print_fleet_rails(page, report);
		return;
	}
	if (section == MORI_SECTION_LOCAL_BANDWIDTH && run->mesh.agent_count)
		mori_print_matrix(page, run, 0);
	for (int agent = 1; agent < run->mesh.agent_count; agent++) {
		if (section == MORI_SECTION_PEER_BANDWIDTH) {
			mori_print_matrix(page, run, agent);
			mori_print_rails(page, run, agent, MORI_BANDWIDTH);
		} else if (section == MORI_SECTION_LATENCY) {
			mori_print_rails(page, run, agent, MORI_LATENCY);
		}
	}
}

/* There are dozens of rules for the node, which would bury the steps. */
static bool is_only_counted(const struct mori_finding *finding)
{
	return finding->section == MORI_SECTION_NODE && finding->status == MORI_PASS;
}

static void print_count(struct mori_page *page, const struct mori_folds *folds)
{
	const struct mori_rule *last = NULL;
	int count = 0;

	for (int i = 0; i < folds->count; i++) {
		const struct mori_finding *first = folds->items[i].members[0];

		count += is_only_counted(first) && first->rule != last;
		last = is_only_counted(first) ? first->rule : last;
	}
	if (!count)
		return;
	fputs("  ", page->out);
	mori_page_status(page, MORI_PASS);
	fprintf(page->out, "%d rule%s; --json has each\n", count, count == 1 ? "" : "s");
}

static bool is_unchecked_alike(const struct mori_fold *a, const struct mori_fold *b)
{
	enum mori_severity status = a->members[0]->status;

	return (status == MORI_SKIP || status == MORI_UNKNOWN) && b->members[0]->status == status &&
	       mori_folds_share_reason(a, b);
}

/*
 * Neighbours that were not checked for one reason share a line; "Not checked" names each. Returns
 * how many do, and sets @next to the fold after them.
 */
static int count_on_line(const struct mori_folds *folds, int first, int *next)
{
	int count = 1;

	for (*next = first + 1; *next < folds->count; ++*next) {
		if (is_unchecked_alike(&folds->items[first], &folds->items[*next]))
			count++;
		else if (!is_only_counted(folds->items[*next].members[0]))
			break;
	}
	return count;
}

void mori_print_section(struct mori_page *page, const struct mori_report *report,
			enum mori_section section)
{
	MORI_AUTO_FOLDS struct mori_folds folds = mori_fold(report, is_in_section, &section);

	if (folds.count) {
		mori_page_heading(page, "%s", titles[section]);
		print_figures(page, report, section);
		print_count(page, &folds);
	}
	for (int i = 0, next; i < folds.count; i = next) {
		const struct mori_finding *first = folds.items[i].members[0];
		int column = 2 + MORI_STATUS_WIDTH, count = count_on_line(&folds, i, &next);
		char several[RULE_WIDTH];

		snprintf(several, sizeof(several), "%d rules", count);
		if (is_only_counted(first))
			continue;
		fputs("  ", page->out);
		mori_page_status(page, first->status);
		column += fprintf(page->out, "%-*s ", RULE_WIDTH,
				  count > 1 ? several : first->rule->id);
		mori_page_wrap(page, column, "%s%s", folds.items[i].subject,
			       count > 1 ? folds.items[i].reason : first->message);
	}
}

void mori_print_steps(struct mori_page *page, const struct mori_report *report)
{
	const struct mori_mesh *mesh = &report->run->mesh;
	bool many = mori_run_size(report->run) +
			    json_array_size(mori_fact(report->run->facts, RUN_PROBLEMS)) >
		    2;
	MORI_AUTO_TEXT struct mori_text names = { 0 };
	MORI_AUTO_JSON json_t *all = json_array();

	mori_each_node(node, report->run)
		json_array_append(all, mori_fact(node, NODE_NAME));
	if (many)
		mori_hosts_compress(all, &names);
	else
		mori_json_join(&names, ", ", all);
	if (mesh->agent_count)
		mori_text_add(&names, ", over %s%s", mesh->tcp ? "TCP" : "RDMA",
			      mesh->perftest ? " with perftest" : "");
	mori_page_wrap(page, 0, "mori check: %s", mori_text_get(&names));
	for (int section = 0; section < MORI_SECTION_COUNT; section++)
		mori_print_section(page, report, section);
	mori_print_verdict(page, report);
	if (many)
		mori_print_healthy(page, report);
	mori_print_exports(page, report);
	mori_print_unchecked(page, report);
	mori_print_remedies(page, report);
}
