/* What setup tells its user. Text goes out as the run goes on; JSON is gathered for the end. */
#include <stdlib.h>

#include "cli/report/fold.h"
#include "cli/report/report.h"
#include "cli/setup/setup.h"

static const char *const remark_names[] = { "note", "gap", "obstacle" };

void mori_setup_say(const struct mori_setup *setup, const char *format, ...)
{
	char *text = MORI_FORMAT_ARGUMENTS(format);

	if (!setup->json) {
		puts(mori_make_printable(text));
		fflush(stdout);
	}
	free(text);
}

void mori_setup_fail(const struct mori_setup *setup, const char *format, ...)
{
	char *text = MORI_FORMAT_ARGUMENTS(format);

	mori_complain("%s", text);
	json_array_append_new(json_object_get(setup->out, "errors"), mori_json_new_text(text));
	free(text);
}

static void show_source(const struct mori_setup *setup, const struct mori_aim *aim)
{
	const char *path = mori_json_text(setup->profile, "path", NULL);
	struct mori_text line = { 0 };

	mori_text_add(&line, "Profile: %s", path ? path : "none");
	if (path && aim->source != MORI_AIM_PROFILE)
		mori_text_add(&line, " states no QoS for these NICs");
	if (aim->source == MORI_AIM_SITE)
		mori_text_add(&line, "; the NICs' own lossless class is kept (%s)",
			      mori_choice_reason(&aim->choice));
	else if (aim->source == MORI_AIM_DEFAULTS)
		mori_text_add(&line, "; %sthe defaults apply",
			      aim->choice.found ? "the NICs agree on no usable class, so " : "");
	mori_setup_say(setup, "%s", line.data);
	mori_text_free(&line);
}

void mori_setup_show_aim(const struct mori_setup *setup, const struct mori_aim *aim)
{
	static const char *const sources[] = { "profile", "site", "defaults" };
	const struct mori_policy *policy = &aim->policy;

	json_object_set_new(setup->out, "class",
			    json_pack("{sssisisisi}", "source", sources[aim->source], "roce_dscp",
				      policy->roce_dscp, "roce_priority", policy->roce_priority,
				      "cnp_dscp", policy->cnp_dscp, "cnp_priority",
				      policy->cnp_priority));
	mori_json_set_bool(mori_json(setup->out, "class"), "guess",
			   aim->source == MORI_AIM_SITE && aim->choice.guess);
	show_source(setup, aim);
	mori_setup_say(setup, "%s", "");
	mori_setup_say(setup,
		       "PFC is hop by hop, so every switch port on the way must trust DSCP, with:");
	mori_setup_say(setup, "  RoCE  DSCP %d on priority %d, with PFC and ECN marking",
		       policy->roce_dscp, policy->roce_priority);
	mori_setup_say(setup, "  CNPs  DSCP %d on priority %d, strict", policy->cnp_dscp,
		       policy->cnp_priority);
}

static size_t count_steps_of_nic(const struct mori_plan *plan, size_t first)
{
	size_t end = first;

	while (end < plan->step_count && plan->steps[end].nic == plan->steps[first].nic)
		end++;
	return end - first;
}

static bool have_same_steps(const struct mori_plan *plan, size_t a, size_t b)
{
	size_t count = count_steps_of_nic(plan, a);

	if (count != count_steps_of_nic(plan, b))
		return false;
	for (size_t i = 0; i < count; i++)
		if (strcmp(plan->steps[a + i].text, plan->steps[b + i].text) ||
		    plan->steps[a + i].flags != plan->steps[b + i].flags)
			return false;
	return true;
}

/* Shows the steps that start at @first for all the NICs that have them, unless an earlier did. */
static void show_steps_of_nic(const struct mori_setup *setup, const struct mori_plan *plan,
			      size_t first)
{
	struct mori_text names = { 0 };

	for (size_t i = 0; i < plan->step_count; i += count_steps_of_nic(plan, i)) {
		if (!have_same_steps(plan, i, first))
			continue;
		if (i < first)
			return;
		mori_text_item(&names, ", ", "%s", plan->steps[i].nic->name);
	}
	mori_setup_say(setup, "  %s", mori_text_get(&names));
	for (size_t i = first; i < first + count_steps_of_nic(plan, first); i++)
		mori_setup_say(setup, "    %s%s%s", plan->steps[i].text,
			       plan->steps[i].flags & MORI_STEP_FLAPS ? "  [flaps the link]" : "",
			       plan->steps[i].flags & MORI_STEP_NEEDS_RESET
				       ? "  [needs a firmware reset]"
				       : "");
	mori_text_free(&names);
}

static void show_remark(const struct mori_setup *setup, const struct mori_plan *plan, size_t first)
{
	const struct mori_remark *remark = &plan->remarks[first];
	struct mori_text names = { 0 };

	for (size_t i = 0; i < plan->remark_count; i++) {
		const struct mori_remark *other = &plan->remarks[i];

		if (strcmp(other->text, remark->text))
			continue;
		if (i < first)
			return;
		if (!mori_list_has(mori_text_get(&names), other->device))
			mori_text_item(&names, ", ", "%s", other->device);
	}
	if (names.length)
		mori_text_add(&names, ": ");
	if (remark->kind == MORI_REMARK_NOTE)
		mori_setup_say(setup, "Note: %s%s", mori_text_get(&names), remark->text);
	else
		mori_complain("%s%s", mori_text_get(&names), remark->text);
	mori_text_free(&names);
}

static void add_plan_to_json(const struct mori_plan *plan, json_t *out)
{
	for (size_t i = 0; i < plan->step_count; i++) {
		json_t *step = mori_json_append_object(json_object_get(out, "steps"));

		mori_json_set_text(step, "device", plan->steps[i].nic->name);
		mori_json_set_text(step, "change", plan->steps[i].text);
		mori_json_set_bool(step, "flaps", plan->steps[i].flags & MORI_STEP_FLAPS);
		mori_json_set_bool(step, "needs_reset",
				   plan->steps[i].flags & MORI_STEP_NEEDS_RESET);
	}
	for (size_t i = 0; i < plan->remark_count; i++) {
		json_t *remark = mori_json_append_object(json_object_get(out, "remarks"));

		mori_json_set_text(remark, "kind", remark_names[plan->remarks[i].kind]);
		mori_json_set_text(remark, "device",
				   *plan->remarks[i].device ? plan->remarks[i].device : NULL);
		mori_json_set_text(remark, "message", plan->remarks[i].text);
	}
}

void mori_setup_show_plan(const struct mori_setup *setup, const struct mori_plan *plan)
{
	add_plan_to_json(plan, setup->out);
	mori_setup_say(setup, "%s", "");
	if (plan->step_count)
		mori_setup_say(setup, "Plan: %zu step%s", plan->step_count,
			       plan->step_count == 1 ? "" : "s");
	else
		mori_setup_say(setup, "Plan: nothing to change%s",
			       mori_plan_has_remark(plan, MORI_REMARK_GAP)
				       ? " in what could be read"
				       : "");
	for (size_t i = 0; i < plan->step_count; i += count_steps_of_nic(plan, i))
		show_steps_of_nic(setup, plan, i);
	for (size_t i = 0; i < plan->remark_count; i++)
		show_remark(setup, plan, i);
}

void mori_setup_show_resets(const struct mori_setup *setup, const struct mori_plan *plan)
{
	const struct mori_vendor_nic *last = NULL;

	for (const struct mori_step *step = plan->steps; step < plan->steps + plan->step_count;
	     step++) {
		char *command;

		if (!(step->flags & MORI_STEP_NEEDS_RESET) || step->nic == last)
			continue;
		if (!last)
			mori_setup_say(setup,
				       "The firmware options take effect after a reboot, or after "
				       "this, which takes the NIC down:");
		last = step->nic;
		command = mori_format(last->vendor->reset_command, last->pci);
		mori_setup_say(setup, "  %s", command);
		json_array_append_new(json_object_get(setup->out, "resets"),
				      mori_json_new_text(command));
		free(command);
	}
}

static void start_run(const struct mori_setup *setup, struct mori_run *run)
{
	mori_run_start(run);
	mori_fact_set(run->facts, RUN_PROFILE, json_incref(setup->profile));
	mori_run_add_node(run, json_incref(setup->node), "localhost");
}

json_t *mori_setup_exports(const struct mori_setup *setup)
{
	json_t *env = json_object();
	struct mori_run run;

	start_run(setup, &run);
	mori_class_exports(&run, env);
	mori_run_free(&run);
	return env;
}

/* Jobs are judged as they will run after the exports, so the variables that those replace go. */
static void drop_replaced_variables(const struct mori_setup *setup)
{
	json_t *env = mori_fact(setup->node, NODE_ENV), *exports, *value;
	const char *name;
	void *next;

	json_object_del(env, "MORI_RDMA_SL");
	json_object_del(env, "MORI_RDMA_TC");
	exports = mori_setup_exports(setup);
	json_object_foreach_safe(env, next, name, value)
		if (!json_equal(value, json_object_get(exports, name)))
			json_object_del(env, name);
	json_decref(exports);
}

bool mori_setup_judge(const struct mori_setup *setup, bool incomplete, bool failed)
{
	struct mori_rule_filter filter = { .only = "qos,dcqcn" };
	struct mori_page page = { .out = stdout };
	struct mori_report report;
	struct mori_run run;
	json_t *judged;
	bool passed;

	drop_replaced_variables(setup);
	start_run(setup, &run);
	mori_report_make(&report, &run, &filter, NULL);
	judged = mori_report_to_json(&report);
	json_object_set(setup->out, "findings", json_object_get(judged, "findings"));
	json_object_set(setup->out, "env", report.env);
	passed = report.verdict != MORI_FAIL;
	if (failed)
		report.verdict = MORI_FAIL;
	else if (passed && incomplete)
		report.verdict = MORI_UNKNOWN;
	if (!setup->json) {
		mori_page_fit_terminal(&page);
		mori_print_section(&page, &report, MORI_SECTION_QOS);
		mori_print_section(&page, &report, MORI_SECTION_DCQCN);
		mori_print_verdict(&page, &report);
		mori_print_exports(&page, &report);
		if (!passed || report.counts[MORI_WARN])
			mori_print_remedies(&page, &report);
	}
	json_decref(judged);
	mori_report_free(&report);
	mori_run_free(&run);
	return passed && !failed;
}
