/* What setup tells its user. Text goes out as the run goes on; JSON is gathered for the end. */
#include "cli/report/setup.h"

#include "cli/report/report.h"

static const char *const remark_names[] = { "note", "gap", "obstacle" };

static void print_message(const struct mori_setup *setup, enum mori_setup_message kind, char *text)
{
	if (kind == MORI_SETUP_ERROR)
		json_array_append_new(json_object_get(setup->out, "errors"),
				      mori_json_new_text(text));
	if (kind >= MORI_SETUP_WARNING)
		mori_complain("%s", text);
	else if (kind == MORI_SETUP_PROGRESS)
		fprintf(stderr, "%s\n", mori_make_printable(text));
	else if (!setup->json && kind == MORI_SETUP_INFO)
		puts(mori_make_printable(text));
	else if (!setup->json)
		fputs(text, stdout);
	fflush(stdout);
}

static void print_source(const struct mori_setup *setup, const struct mori_desired *desired)
{
	const char *path = mori_json_text(setup->profile, "path", NULL);
	MORI_AUTO_TEXT struct mori_text line = { 0 };

	mori_text_add(&line, "Profile: %s", path ? path : "none");
	if (path && desired->source != MORI_DESIRED_PROFILE)
		mori_text_add(&line, " states no QoS for these NICs");
	if (desired->source == MORI_DESIRED_SITE)
		mori_text_add(&line, "; the NICs' own lossless class is kept (%s)",
			      mori_choice_reason(&desired->choice));
	else if (desired->source == MORI_DESIRED_DEFAULTS)
		mori_text_add(&line, "; %sthe defaults apply",
			      desired->choice.found ? "the NICs agree on no usable class, so "
						    : "");
	mori_setup_info(setup, "%s", line.data);
}

void mori_print_switch_needs(const struct mori_setup *setup)
{
	const json_t *class = mori_json(setup->out, "class");

	mori_setup_info(setup, "%s", "");
	mori_setup_info(
		setup, "PFC is hop by hop, so every switch port on the way must trust DSCP, with:");
	mori_setup_info(setup, "  RoCE  DSCP %ld on priority %ld, with PFC and ECN marking",
			mori_json_int(class, "roce_dscp", -1),
			mori_json_int(class, "roce_priority", -1));
	mori_setup_info(setup, "  CNPs  DSCP %ld on priority %ld, strict",
			mori_json_int(class, "cnp_dscp", -1),
			mori_json_int(class, "cnp_priority", -1));
}

static void print_desired(const struct mori_setup *setup, const struct mori_desired *desired)
{
	static const char *const sources[] = { "profile", "site", "defaults" };
	const struct mori_policy *policy = &desired->policy;

	json_object_set_new(setup->out, "class",
			    json_pack("{sssisisisi}", "source", sources[desired->source],
				      "roce_dscp", policy->roce_dscp, "roce_priority",
				      policy->roce_priority, "cnp_dscp", policy->cnp_dscp,
				      "cnp_priority", policy->cnp_priority));
	mori_json_set_bool(mori_json(setup->out, "class"), "guess",
			   desired->source == MORI_DESIRED_SITE && desired->choice.guess);
	print_source(setup, desired);
	mori_print_switch_needs(setup);
}

static json_t *step_to_json(const struct mori_step *step)
{
	json_t *out = json_object();

	mori_json_set_text(out, "device", step->nic->name);
	mori_json_set_text(out, "change", step->text);
	mori_json_set_bool(out, "flaps", step->flags & MORI_STEP_FLAPS);
	mori_json_set_bool(out, "needs_reset", step->flags & MORI_STEP_NEEDS_RESET);
	return out;
}

void mori_print_step(const struct mori_setup *setup, const json_t *step)
{
	mori_setup_info(setup, "    %s%s%s", mori_json_text(step, "change", "?"),
			mori_json_true(step, "flaps") ? "  [flaps the link]" : "",
			mori_json_true(step, "needs_reset") ? "  [needs a firmware reset]" : "");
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
static void print_steps_of_nic(const struct mori_setup *setup, const struct mori_plan *plan,
			       size_t first)
{
	MORI_AUTO_TEXT struct mori_text names = { 0 };

	for (size_t i = 0; i < plan->step_count; i += count_steps_of_nic(plan, i)) {
		if (!have_same_steps(plan, i, first))
			continue;
		if (i < first)
			return;
		mori_text_item(&names, ", ", "%s", plan->steps[i].nic->name);
	}
	mori_setup_info(setup, "  %s", mori_text_get(&names));
	for (size_t i = first; i < first + count_steps_of_nic(plan, first); i++) {
		MORI_AUTO_JSON json_t *step = step_to_json(&plan->steps[i]);

		mori_print_step(setup, step);
	}
}

static void print_remark(const struct mori_setup *setup, const struct mori_plan *plan, size_t first)
{
	const struct mori_remark *remark = &plan->remarks[first];
	MORI_AUTO_TEXT struct mori_text names = { 0 };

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
		mori_setup_info(setup, "Note: %s%s", mori_text_get(&names), remark->text);
	else
		mori_complain("%s%s", mori_text_get(&names), remark->text);
}

static void add_plan_to_json(const struct mori_plan *plan, json_t *out)
{
	for (size_t i = 0; i < plan->step_count; i++)
		json_array_append_new(json_object_get(out, "steps"), step_to_json(&plan->steps[i]));
	for (size_t i = 0; i < plan->remark_count; i++) {
		json_t *remark = mori_json_append_object(json_object_get(out, "remarks"));

		mori_json_set_text(remark, "kind", remark_names[plan->remarks[i].kind]);
		mori_json_set_text(remark, "device",
				   *plan->remarks[i].device ? plan->remarks[i].device : NULL);
		mori_json_set_text(remark, "message", plan->remarks[i].text);
	}
}

static void print_plan(const struct mori_setup *setup, const struct mori_plan *plan)
{
	add_plan_to_json(plan, setup->out);
	mori_setup_info(setup, "%s", "");
	if (plan->step_count)
		mori_setup_info(setup, "Plan: %zu step%s", plan->step_count,
				plan->step_count == 1 ? "" : "s");
	else
		mori_setup_info(setup, "Plan: nothing to change%s",
				mori_plan_has_remark(plan, MORI_REMARK_GAP)
					? " in what could be read"
					: "");
	for (size_t i = 0; i < plan->step_count; i += count_steps_of_nic(plan, i))
		print_steps_of_nic(setup, plan, i);
	for (size_t i = 0; i < plan->remark_count; i++)
		print_remark(setup, plan, i);
}

static void print_resets(const struct mori_setup *setup, const struct mori_plan *plan)
{
	const struct mori_vendor_nic *last = NULL;

	for (const struct mori_step *step = plan->steps; step < plan->steps + plan->step_count;
	     step++) {
		MORI_AUTO_FREE char *command = NULL;

		if (!(step->flags & MORI_STEP_NEEDS_RESET) || step->nic == last)
			continue;
		if (!last)
			mori_setup_info(setup,
					"The firmware options take effect after a reboot, or after "
					"this, which takes the NIC down:");
		last = step->nic;
		command = mori_format(last->vendor->reset_command, last->pci);
		mori_setup_info(setup, "  %s", command);
		json_array_append_new(json_object_get(setup->out, "resets"),
				      mori_json_new_text(command));
	}
}

const struct mori_setup_printer mori_setup_printer = { print_message, print_desired, print_plan,
						       print_resets };

int mori_print_setup_verdict(const struct mori_setup *setup, const struct mori_run *run, int status)
{
	struct mori_rule_filter filter = { .only = MORI_SETUP_RULES };
	struct mori_page page = { .out = stdout };
	struct mori_report report;
	MORI_AUTO_JSON json_t *judged = NULL;
	bool passed;

	mori_report_make(&report, run, &filter, NULL);
	judged = mori_report_to_json(&report);
	json_object_set(setup->out, "findings", json_object_get(judged, "findings"));
	json_object_set(setup->out, "env", report.env);
	passed = report.verdict != MORI_FAIL;
	if (status == MORI_EXIT_FAILED)
		report.verdict = MORI_FAIL;
	else if (passed && status)
		report.verdict = MORI_UNKNOWN;
	if (!setup->json) {
		mori_page_fit_terminal(&page);
		mori_print_section(&page, &report, MORI_SECTION_QOS);
		mori_print_section(&page, &report, MORI_SECTION_DCQCN);
		mori_print_section(&page, &report, MORI_SECTION_AGREEMENT);
		mori_print_verdict(&page, &report);
		mori_print_exports(&page, &report);
		if (!passed || report.counts[MORI_WARN])
			mori_print_remedies(&page, &report);
	}
	mori_report_free(&report);
	return passed ? status : MORI_EXIT_FAILED;
}

void mori_print_setup_json(const struct mori_setup *setup)
{
	mori_page_json(&(struct mori_page){ stdout }, json_incref(setup->out));
}
