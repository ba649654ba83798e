#include "cli/report/diagnosis.h"

#include "cli/report/fold.h"

static bool is_note(const struct mori_finding *finding, const void *unused MORI_UNUSED)
{
	return finding->status == MORI_INFO;
}

static void print_notes(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_FOLDS struct mori_folds folds = mori_fold(report, is_note, NULL);

	if (folds.count)
		mori_page_heading(page, "Notes");
	for (int i = 0; i < folds.count; i++) {
		const struct mori_finding *first = folds.items[i].members[0];

		mori_page_wrap(page, fprintf(page->out, "  - "), "%s%s (%s)%s%s",
			       folds.items[i].subject, first->message, first->rule->id,
			       first->fix ? ": " : "", first->fix ? first->fix : "");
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

static void print_workaround(struct mori_page *page, const json_t *failures, const json_t *node)
{
	MORI_AUTO_TEXT struct mori_text sound = list_sound_nics(failures, node), word = { 0 };

	if (!sound.length)
		return;
	mori_text_quote(&word, sound.data);
	mori_page_heading(page, "To run on %s without the NICs that failed",
			  mori_fact_text(node, NODE_NAME, "?"));
	fprintf(page->out, "  export MORI_RDMA_DEVICES=%s\n", word.data);
}

static void print_what_root_adds(struct mori_page *page, const struct mori_report *report)
{
	const struct mori_rule *previous = NULL;
	MORI_AUTO_TEXT struct mori_text rules = { 0 };

	if (mori_fact_int(mori_run_node(report->run, 0), HOST_UID, -1) <= 0)
		return;
	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];

		if (finding->status != MORI_UNKNOWN || finding->rule == previous ||
		    !finding->needs_root)
			continue;
		previous = finding->rule;
		mori_text_item(&rules, ", ", "%s", finding->rule->id);
	}
	if (rules.length)
		mori_page_wrap(page, fprintf(page->out, "  - "),
			       "root would add %s: sudo -E mori diagnose", rules.data);
}

void mori_print_diagnosis(struct mori_page *page, const struct mori_report *report)
{
	json_t *nodes = mori_fact(report->run->facts, RUN_NODES),
	       *failures = index_failures(report);
	MORI_AUTO_TEXT struct mori_text names = { 0 };

	mori_each(node, nodes)
		mori_text_item(&names, ", ", "%s", mori_fact_text(node, NODE_NAME, "?"));
	mori_page_wrap(page, 0, "mori diagnose: %s", mori_text_get(&names));
	mori_print_causes(page, report);
	mori_each(node, nodes)
		print_workaround(page, failures, node);
	json_decref(failures);
	print_notes(page, report);
	mori_each(node, nodes) {
		MORI_AUTO_JSON json_t *inventory = mori_inventory_make(node);

		mori_inventory_print(page, inventory);
	}
	mori_print_exports(page, report);
	mori_print_unchecked(page, report);
	print_what_root_adds(page, report);
	mori_print_verdict(page, report);
}

void mori_print_diagnosis_json(struct mori_page *page, const struct mori_report *report)
{
	json_t *out = mori_report_to_json(report), *all = mori_json_add_array(out, "inventory");

	mori_each_node(node, report->run)
		json_array_append_new(all, mori_inventory_make(node));
	mori_page_json(page, out);
}
