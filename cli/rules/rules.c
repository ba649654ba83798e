/* Applying the rule tables, and linking each symptom to its cause. */
#include "cli/rules/rules.h"

#include <fnmatch.h>

#include "cli/rules/devices.h"
#include "cli/rules/switch_fixes.h"

bool mori_rule_matches(const char *id, const char *patterns)
{
	mori_each_word(pattern, patterns ? patterns : "", ", \t")
		if (!fnmatch(pattern, id, 0) ||
		    (mori_starts_with(id, pattern) && id[strlen(pattern)] == '.'))
			return true;
	return false;
}

bool mori_rule_is_waived(const struct mori_run *run, const struct mori_rule_filter *filter,
			 const char *id)
{
	return mori_rule_matches(id, filter->skip) ||
	       mori_rule_matches(id, mori_fact_text(run->facts, RUN_SILENCE, NULL));
}

static bool matches_any_rule(const char *pattern)
{
	for (const struct mori_rule_table *table = mori_rule_tables; table->rules; table++)
		for (const struct mori_rule *rule = table->rules; rule->id; rule++)
			if (mori_rule_matches(rule->id, pattern))
				return true;
	return false;
}

char *mori_pattern_without_rule(const char *patterns)
{
	mori_each_word(pattern, patterns, ", \t")
		if (*pattern && !matches_any_rule(pattern))
			return mori_format("%s", pattern);
	return NULL;
}

/* In a guest, PCIe's settings are the hypervisor's, which pcie.link reports for all such rules. */
static bool is_bare_metal(const json_t *node)
{
	return !mori_fact_true(node, HOST_VIRTUAL_MACHINE) && mori_has_hardware_nic(node);
}

static void judge_case(struct mori_case *c, json_t *node, json_t *nic)
{
	mori_case_at_nic(c, node, nic);
	c->everywhere = c->rule->scope == MORI_PER_RUN;
	mori_case_next(c);
	if (c->rule->scope != MORI_PER_PCI_DEVICE && c->rule->scope != MORI_PER_BARE_METAL_DEVICE)
		c->rule->judge(c);
	else if (c->rule->scope == MORI_PER_PCI_DEVICE || is_bare_metal(node))
		mori_judge_pci_devices(c, c->rule->judge);
	json_array_clear(c->words);
}

static void apply_rule(struct mori_case *c)
{
	json_object_clear(c->memo);
	if (c->rule->scope == MORI_PER_RUN) {
		judge_case(c, mori_run_node(c->run, 0), NULL);
		return;
	}
	mori_each_node(node, c->run) {
		if (c->rule->scope != MORI_PER_NIC) {
			judge_case(c, node, NULL);
			continue;
		}
		mori_each_fabric_nic(nic, node)
			judge_case(c, node, nic);
	}
}

static void leave_out(struct mori_case *c, const char *why)
{
	mori_case_at_nic(c, mori_run_node(c->run, 0), NULL);
	c->everywhere = true;
	mori_case_next(c);
	mori_skip(c, "%s", why);
}

static bool explains(const struct mori_finding *cause, const struct mori_finding *symptom)
{
	if (cause->rule == symptom->rule)
		return mori_same(cause->device, symptom->follows);
	return cause->status >= symptom->status &&
	       (!cause->device || mori_same(cause->device, symptom->device)) &&
	       mori_rule_matches(cause->rule->id,
				 symptom->causes ? symptom->causes : symptom->rule->causes);
}

static int root_cause(const struct mori_findings *all, int index)
{
	while (all->items[index].cause >= 0)
		index = all->items[index].cause;
	return index;
}

static int by_node_and_place(const void *left, const void *right)
{
	const struct mori_finding *a = *(struct mori_finding *const *)left,
				  *b = *(struct mori_finding *const *)right;
	int order = strcmp(a->node ? a->node : "", b->node ? b->node : "");

	return order ? order : (a > b) - (a < b);
}

static void link_on_one_node(struct mori_findings *all, struct mori_finding **faults, int count)
{
	for (int i = 0; i < count; i++) {
		struct mori_finding *symptom = faults[i];

		for (int j = 0; j < count && symptom->rule->causes && symptom->cause < 0; j++)
			if (explains(faults[j], symptom) &&
			    root_cause(all, faults[j] - all->items) != symptom - all->items)
				symptom->cause = faults[j] - all->items;
	}
}

static void link_causes(struct mori_findings *all)
{
	struct mori_finding **faults = mori_alloc(all->count + 1, sizeof(struct mori_finding *));
	int count = 0;

	for (int i = 0; i < all->count; i++)
		if (all->items[i].status >= MORI_WARN)
			faults[count++] = &all->items[i];
	qsort(faults, count, sizeof(struct mori_finding *), by_node_and_place);
	for (int first = 0, end = 0; first < count; first = end) {
		while (end < count && mori_same_or_null(faults[end]->node, faults[first]->node))
			end++;
		link_on_one_node(all, faults + first, end - first);
	}
	free(faults);
	for (int i = 0; i < all->count; i++)
		if (all->items[i].cause >= 0)
			all->items[i].cause = root_cause(all, i);
}

/* Whichever rule reported on a GPU, and however it found it, reports can then give its name. */
static void link_gpus(const struct mori_run *run, struct mori_findings *all)
{
	MORI_AUTO_JSON json_t *gpus_by_node = json_object();

	mori_each_node(node, run) {
		json_t *gpus = mori_fact(node, NODE_GPUS) ? json_object() : NULL;

		mori_each_fact(gpu, node, NODE_GPUS)
			json_object_set(gpus, mori_fact_text(gpu, DEVICE_PCI, NULL), gpu);
		json_object_set_new(gpus_by_node, mori_fact_text(node, NODE_NAME, NULL), gpus);
	}
	for (int i = 0; i < all->count; i++) {
		struct mori_finding *finding = &all->items[i];

		finding->gpu = json_object_get(json_object_get(gpus_by_node, finding->node),
					       finding->device);
	}
}

struct mori_findings mori_judge(const struct mori_run *run, const struct mori_rule_filter *filter)
{
	struct mori_findings all = { 0 };
	struct mori_case c = {
		.run = run, .findings = &all, .words = json_array(), .memo = json_object()
	};

	for (const struct mori_rule_table *table = mori_rule_tables; table->rules; table++) {
		c.section = table->section;
		for (c.rule = table->rules; c.rule->id; c.rule++) {
			if ((filter->only && !mori_rule_matches(c.rule->id, filter->only)) ||
			    (mori_rule_matches(c.rule->id, filter->out_of_scope) &&
			     !mori_rule_matches(c.rule->id, filter->fail_on)))
				continue;
			if (mori_rule_matches(c.rule->id, filter->skip))
				leave_out(&c, "left out by --skip");
			else if (mori_rule_is_waived(run, filter, c.rule->id))
				leave_out(&c, "silenced by the profile");
			else
				apply_rule(&c);
		}
	}
	for (int i = 0; i < all.count; i++) {
		struct mori_finding *finding = &all.items[i];

		if (finding->status >= MORI_WARN && !finding->fix && finding->rule->fix)
			finding->fix = mori_format("%s", finding->rule->fix);
		if (finding->status == MORI_WARN &&
		    mori_rule_matches(finding->rule->id, filter->fail_on))
			finding->status = MORI_FAIL;
	}
	mori_name_switch_ports(run, &all);
	link_causes(&all);
	link_gpus(run, &all);
	json_decref(c.words);
	json_decref(c.memo);
	return all;
}

void mori_findings_free(struct mori_findings *findings)
{
	for (int i = 0; i < findings->count; i++) {
		free(findings->items[i].message);
		free(findings->items[i].fix);
	}
	free(findings->items);
	*findings = (struct mori_findings){ 0 };
}
