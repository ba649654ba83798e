#include "cli/report/diagnosis.h"

#include "cli/report/fold.h"
#include "cli/report/health.h"
#include "cli/util/hosts.h"

/* Among many nodes, where each may have its own. */
#define MAX_NOTES_OF_RULE 4
#define MAX_WORKAROUNDS 4

static bool has_many_nodes(const struct mori_run *run)
{
	return mori_run_size(run) + json_array_size(mori_fact(run->facts, RUN_PROBLEMS)) > 2;
}

static bool is_note(const struct mori_finding *finding, const void *unused MORI_UNUSED)
{
	return finding->status == MORI_INFO;
}

static void print_notes(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_FOLDS struct mori_folds folds = mori_fold(report, is_note, NULL);

	if (folds.count)
		mori_page_heading(page, "Notes");
	for (int i = 0, of_rule = 1; i < folds.count; i++, of_rule++) {
		const struct mori_finding *first = folds.items[i].members[0];
		bool last =
			i + 1 == folds.count || folds.items[i + 1].members[0]->rule != first->rule;

		if (of_rule <= MAX_NOTES_OF_RULE || !has_many_nodes(report->run))
			mori_page_wrap(page, fprintf(page->out, "  - "), "%s%s (%s)%s%s",
				       folds.items[i].subject, first->message, first->rule->id,
				       first->fix ? ": " : "", first->fix ? first->fix : "");
		else if (last)
			fprintf(page->out, "  - and %d more of %s, which --json lists\n",
				of_rule - MAX_NOTES_OF_RULE, first->rule->id);
		if (last)
			of_rule = 0;
	}
}

/* For each node's name, an object whose keys are its devices that failed. */
static json_t *index_failures(const struct mori_report *report)
{
	json_t *failures = json_object();

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];

		/* A job's log names another host's NICs, or ones that work again. */
		if (finding->status != MORI_FAIL || !finding->node || !finding->device ||
		    !strcmp(finding->rule->id, "runtime.log"))
			continue;
		if (!json_object_get(failures, finding->node))
			mori_json_add_object(failures, finding->node);
		mori_json_set_bool(json_object_get(failures, finding->node), finding->device, true);
	}
	return failures;
}

/* The fabric NICs without a failure, if some have one and some do not; otherwise empty. */
static struct mori_text list_sound_nics(const json_t *failures, const json_t *node)
{
	json_t *failed = json_object_get(failures, mori_fact_text(node, NODE_NAME, NULL));
	struct mori_text sound = { 0 };
	bool any_failed = false;

	mori_each_fabric_nic(nic, node) {
		if (json_object_get(failed, mori_fact_text(nic, NIC_NAME, NULL)))
			any_failed = true;
		else
			mori_text_item(&sound, ",", "%s", mori_fact_text(nic, NIC_NAME, "?"));
	}
	if (!any_failed || !sound.length)
		mori_text_free(&sound);
	return sound;
}

static void print_workarounds(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_JSON json_t *failures = index_failures(report), *groups = json_object();
	size_t shown = 0, others = 0;
	const char *list;
	json_t *names;

	mori_each_node(node, report->run) {
		MORI_AUTO_TEXT struct mori_text sound = list_sound_nics(failures, node);

		if (sound.length)
			mori_group_add(groups, sound.data, mori_fact_text(node, NODE_NAME, "?"));
	}
	json_object_foreach(groups, list, names) {
		MORI_AUTO_TEXT struct mori_text hosts = { 0 }, word = { 0 };

		if (shown++ >= MAX_WORKAROUNDS) {
			others += json_array_size(names);
			continue;
		}
		mori_hosts_compress(names, &hosts);
		mori_text_quote(&word, list);
		mori_page_heading(page, "To run on %s without the NICs that failed", hosts.data);
		fprintf(page->out, "  export MORI_RDMA_DEVICES=%s\n", word.data);
	}
	if (others)
		fprintf(page->out,
			"  and other lists for %zu more; diagnose each node alone for its own\n",
			others);
}

/* NULL if root has read every node. */
static const char *way_to_root(const struct mori_run *run)
{
	const char *way = NULL;

	mori_each_node(node, run) {
		if (mori_fact_int(node, HOST_UID, -1) <= 0)
			continue;
		if (mori_fact(node, NODE_REACHED_AS))
			return "log in as root (SSH_USER=root), or add --remote-exec 'sudo -n'";
		way = "sudo -E mori diagnose";
	}
	return way;
}

static void print_what_root_adds(struct mori_page *page, const struct mori_report *report)
{
	const char *way = way_to_root(report->run);
	const struct mori_rule *previous = NULL;
	MORI_AUTO_TEXT struct mori_text rules = { 0 };

	for (int i = 0; way && i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];

		if (finding->status != MORI_UNKNOWN || finding->rule == previous ||
		    !finding->needs_root)
			continue;
		previous = finding->rule;
		mori_text_item(&rules, ", ", "%s", finding->rule->id);
	}
	if (rules.length)
		mori_page_wrap(page, fprintf(page->out, "  - "), "root would add %s: %s",
			       rules.data, way);
}

static void print_title(struct mori_page *page, const struct mori_run *run)
{
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	MORI_AUTO_JSON json_t *names = json_array();

	mori_each_node(node, run)
		json_array_append(names, mori_fact(node, NODE_NAME));
	if (has_many_nodes(run))
		mori_hosts_compress(names, &text);
	else
		mori_json_join(&text, ", ", names);
	mori_page_wrap(page, 0, "mori diagnose: %s", text.length ? text.data : "no node was read");
}

static void print_list(struct mori_page *page, const char *title, json_t *names)
{
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	mori_hosts_compress(names, &list);
	if (!list.length)
		return;
	mori_page_heading(page, "%s: %zu", title, json_array_size(names));
	fprintf(page->out, "  %s\n", list.data);
}

/* These are named even if --only leaves out the rule that gives the reasons. */
static void print_lost_nodes(struct mori_page *page, const struct mori_run *run)
{
	MORI_AUTO_JSON json_t *names = json_array();

	mori_each_fact(problem, run->facts, RUN_PROBLEMS)
		json_array_append(names, mori_fact(problem, PROBLEM_NODE));
	print_list(page, "Nodes that were not reached, or were lost", names);
}

static void print_inventories(struct mori_page *page, const struct mori_run *run)
{
	if (has_many_nodes(run)) {
		mori_inventories_print(page, run);
		return;
	}
	mori_each_node(node, run) {
		MORI_AUTO_JSON json_t *inventory = mori_inventory_make(node);

		mori_inventory_print(page, inventory);
	}
}

void mori_print_diagnosis(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_JSON json_t *unfit =
		has_many_nodes(report->run) ? mori_nodes_in_health(report, MORI_UNFIT) : NULL;

	print_title(page, report->run);
	mori_print_causes(page, report);
	print_workarounds(page, report);
	print_notes(page, report);
	print_inventories(page, report->run);
	mori_print_exports(page, report);
	mori_print_unchecked(page, report);
	print_what_root_adds(page, report);
	print_list(page, "Nodes that failed or are slow", unfit);
	print_lost_nodes(page, report->run);
	mori_print_verdict(page, report);
}

void mori_print_diagnosis_json(struct mori_page *page, const struct mori_report *report)
{
	json_t *out = mori_report_to_json(report), *all = mori_json_add_array(out, "inventory");

	mori_each_node(node, report->run)
		json_array_append_new(all, mori_inventory_make(node));
	mori_page_json(page, out);
}
