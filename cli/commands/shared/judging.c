#include "cli/commands/shared/judging.h"

#include <libgen.h>
#include <unistd.h>

#include "cli/model/profile.h"
#include "cli/util/output.h"

/* A pattern that matches nothing would keep a node that the site wants drained. */
static bool fail_on_names_rules(const json_t *profile)
{
	MORI_AUTO_FREE char *stray =
		mori_pattern_without_rule(mori_json_text(profile, "values.FAIL_ON", ""));

	if (stray)
		mori_complain(
			"%s:%ld: FAIL_ON's '%s' matches no rule; 'mori diagnose --rules' lists them",
			mori_json_text(profile, "path", "?"),
			mori_json_int(profile, "lines.FAIL_ON", 0), stray);
	return !stray;
}

int mori_judging_begin(struct mori_judging *options, struct mori_run *run)
{
	MORI_AUTO_FREE const char **snapshots = options->snapshots;
	json_t *profile = NULL;

	/* A snapshot brings its own profile; the reader's is for another site. */
	if (!options->from || options->target.config) {
		int status = mori_profile_load(options->target.config, options->target.node.root,
					       &profile);

		if (status)
			return status;
		if (!fail_on_names_rules(profile)) {
			json_decref(profile);
			return MORI_EXIT_USAGE;
		}
	}
	if (!options->from) {
		mori_run_start(run);
	} else if (!mori_run_load_all(run, snapshots, options->snapshot_count)) {
		json_decref(profile);
		return MORI_EXIT_INCOMPLETE;
	}
	if (profile)
		mori_fact_set(run->facts, RUN_PROFILE, profile);
	if (options->baseline &&
	    !mori_run_load_all(&options->baseline_run, &options->baseline, 1)) {
		mori_run_free(run);
		return MORI_EXIT_INCOMPLETE;
	}
	if (options->baseline)
		run->baseline = &options->baseline_run;
	return MORI_EXIT_OK;
}

static bool has_folder(const char *path)
{
	MORI_AUTO_FREE char *copy = mori_format("%s", path ? path : ".");
	bool has = !access(dirname(copy), F_OK);

	if (!has)
		mori_complain("cannot write %s: %m", path);
	return has;
}

bool mori_judging_has_folders(const struct mori_judging *options)
{
	return has_folder(options->output) && has_folder(options->save);
}

bool mori_judging_print(const struct mori_judging *options, mori_printer *print,
			const struct mori_report *report)
{
	struct mori_page page = { .out = stdout };
	MORI_AUTO_FREE char *text = NULL;
	size_t size = 0;

	if (!options->output) {
		mori_page_fit_terminal(&page);
		print(&page, report);
		return true;
	}
	page.out = open_memstream(&text, &size);
	if (page.out)
		print(&page, report);
	return page.out && !fclose(page.out) && mori_write_file(options->output, text, size);
}

int mori_judging_end(struct mori_judging *options, struct mori_run *run, mori_printer *print_text)
{
	bool written = !options->save || mori_run_save(run, options->save);
	struct mori_rule_filter filter = options->filter;
	MORI_AUTO_FREE char *fail_on = mori_format("%s,%s", filter.fail_on ? filter.fail_on : "",
						   mori_fact_text(run->facts, RUN_FAIL_ON, ""));
	struct mori_report report;
	int status;

	filter.fail_on = fail_on;
	mori_report_make(&report, run, &filter, options->require);
	written &= mori_judging_print(
		options, options->format->print ? options->format->print : print_text, &report);
	status = mori_report_status(&report);
	mori_report_free(&report);
	if (options->baseline)
		mori_run_free(&options->baseline_run);
	mori_run_free(run);
	return status == MORI_EXIT_OK && !written ? MORI_EXIT_INCOMPLETE : status;
}
