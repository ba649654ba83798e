#include "cli/probe/ladder.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "cli/util/interrupt.h"
#include "common/json.h"
#include "common/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/topo/quirks.h"

#define POLL_SECONDS 0.1
#define TERM_SECONDS 5
#define JUDGING_SECONDS 60
#define MAX_WORDS 48

struct command {
	char *words[MAX_WORDS];
	int count;
	struct mori_text shown;
};

#define CONCLUDE(result, value, ...)                                                               \
	((result)->outcome = (value),                                                              \
	 snprintf((result)->detail, sizeof((result)->detail), __VA_ARGS__))

static bool is_own(const struct mori_ladder_step *step)
{
	return mori_starts_with(step->command, "mori ");
}

static bool is_on_path(const char *tool)
{
	mori_each_word(folder, getenv("PATH") ?: "", ":") {
		MORI_AUTO_FREE char *path = mori_format("%s/%s", folder, tool);

		if (*folder && !access(path, X_OK))
			return true;
	}
	return false;
}

static bool has_nic(const char *type)
{
	struct mori_topo_config config = { "", mori_env_text("MORI_RDMA_DEVICES") };
	struct mori_topo topo;
	bool found = false;

	/* The step then fails, and says why. */
	if (mori_topo_read(&config, &topo))
		return true;
	for (size_t i = 0; i < topo.nic_count; i++)
		found |= !topo.nics[i].incidental &&
			 mori_same(mori_nic_quirks_of(&topo.nics[i])->name, type);
	mori_topo_free(&topo);
	return found;
}

static bool went_wrong(const struct mori_ladder *ladder, const char *name)
{
	for (size_t i = 0; i < ladder->count; i++)
		if (mori_same(ladder->results[i].step->name, name))
			return ladder->results[i].outcome == MORI_STEP_FAILED ||
			       ladder->results[i].outcome == MORI_STEP_INCOMPLETE;
	return false;
}

static bool is_left_out(const struct mori_ladder *ladder, struct mori_step_result *result)
{
	const struct mori_ladder_step *step = result->step;

	if (step->scope == MORI_WITH_PEER && !ladder->peer)
		CONCLUDE(result, MORI_STEP_SKIPPED, "no peer was given");
	else if (step->tool && !is_on_path(step->tool))
		CONCLUDE(result, MORI_STEP_SKIPPED, "%s is not on PATH", step->tool);
	else if (step->nic && !has_nic(step->nic))
		CONCLUDE(result, MORI_STEP_SKIPPED, "it needs an %s NIC", step->nic);
	else if (mori_interrupts())
		CONCLUDE(result, MORI_STEP_INCOMPLETE, "not run: interrupted");
	else if (went_wrong(ladder, step->after))
		CONCLUDE(result, MORI_STEP_INCOMPLETE, "not run, since %s did not pass",
			 step->after);
	return result->detail[0];
}

/* Takes over @word. */
static void add_word(struct command *command, char *word, const char *shown)
{
	command->words[command->count++] = word;
	mori_text_item(&command->shown, " ", "%s", shown);
}

static void add_words(const struct mori_ladder *ladder, struct command *command, const char *words)
{
	mori_each_word(word, words ?: "", " ") {
		if (*word == '@')
			add_word(command, mori_archive_path(&ladder->archive, word + 1), word + 1);
		else if (*word)
			add_word(command, mori_format("%s", word), word);
	}
}

static void build_command(const struct mori_ladder *ladder, const struct mori_ladder_step *step,
			  struct command *command)
{
	bool has_ranks = strstr(step->command, " bench-ep ") || strstr(step->command, " trace ");

	for (int i = 0; step->variables[i]; i++)
		mori_text_item(&command->shown, " ", "%s", step->variables[i]);
	add_words(ladder, command, step->command);
	add_words(ladder, command, ladder->quick ? step->quick_size : step->size);
	if (is_own(step)) {
		/* The steps copy their program to the peer, so it must be known by its real name.
		 */
		free(command->words[0]);
		command->words[0] =
			realpath("/proc/self/exe", NULL) ?: mori_format("/proc/self/exe");
	}
	/* Named, so that a machine whose GPU is absent does not pass on its CPU. */
	if (has_ranks)
		add_words(ladder, command, ladder->on_cpu ? "--device cpu" : "--device gpu");
	else if (strstr(step->command, " bench-io ") && !strstr(step->command, "--mem-type"))
		add_words(ladder, command, ladder->on_cpu ? "--mem-type cpu" : "--mem-type gpu");
	if (step->scope == MORI_ANY_NODES)
		return;
	if (!ladder->peer) {
		add_words(ladder, command, has_ranks ? "--world-size 2 --gpu-per-node 1" : NULL);
		return;
	}
	if (ladder->remote_exec)
		add_word(command, mori_format("--remote-exec=%s", ladder->remote_exec),
			 "--remote-exec=...");
	add_word(command, mori_format("%s", ladder->peer), ladder->peer);
}

static int open_file(const struct mori_ladder *ladder, const char *step, const char *suffix)
{
	MORI_AUTO_FREE char *name = mori_format("%s.%s", step, suffix);
	MORI_AUTO_FREE char *path = mori_archive_path(&ladder->archive, name);

	return open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

/* Returns the child's status, or -1 if it had to be ended. */
static int await(struct mori_child *child, int64_t deadline)
{
	int status;

	while ((status = mori_child_wait(child, MIN(deadline, mori_deadline_in(POLL_SECONDS)))) <
		       0 &&
	       !mori_deadline_passed(deadline) && !mori_interrupts())
		;
	if (status >= 0)
		return status;
	mori_child_signal(child, SIGTERM);
	mori_child_wait(child, mori_deadline_in(TERM_SECONDS));
	mori_child_signal(child, SIGKILL);
	return -1;
}

/* Why @rule was not tested everywhere, or NULL. */
static const char *why_untested(json_t *report, const char *rule, bool on_cpu)
{
	const char *why = "see its report";

	mori_each(finding, mori_json(report, "findings")) {
		const char *message = mori_json_text(finding, "message", "");

		if (!mori_json_is(finding, "rule", rule))
			continue;
		if (mori_json_is(finding, "status", "unknown") ||
		    mori_json_is(finding, "status", "skip"))
			return message;
		/* check takes the CPU where it finds no GPU. */
		if (!on_cpu && strstr(message, " CPU rank"))
			return "no GPU was found, and its ranks ran on the CPU";
		why = NULL;
	}
	return why;
}

static void judge_rules(const struct mori_ladder *ladder, struct mori_step_result *result,
			json_t *report)
{
	const struct mori_ladder_step *step = result->step;
	MORI_AUTO_FREE char *rules =
		mori_format("%s,%s", ladder->on_cpu ? "" : step->gpu_rules ?: "", step->rules);

	mori_each_word(rule, rules, ",") {
		const char *why = *rule ? why_untested(report, rule, ladder->on_cpu) : NULL;

		if (why && !result->detail[0])
			CONCLUDE(result, MORI_STEP_INCOMPLETE, "%s was not tested: %s", rule, why);
	}
}

/* The step has printed its report for people, so its snapshot is judged again. */
static json_t *report_of_snapshot(const struct mori_ladder *ladder, const char *step)
{
	MORI_AUTO_FREE char *name = mori_format("%s.json", step);
	MORI_AUTO_FREE char *path = mori_archive_path(&ladder->archive, name);
	const char *words[] = { "/proc/self/exe", "check", "--json", "--from", path, NULL };
	struct mori_child_options options = { memfd_create("report", MFD_CLOEXEC),
					      .dies_with_mori = true, .outlives_interrupts = true };
	struct mori_child *child = NULL;
	json_t *report = NULL;

	if (options.stream < 0)
		return NULL;
	if (!mori_child_start(words, &options, &child) &&
	    mori_child_wait(child, mori_deadline_in(JUDGING_SECONDS)) >= 0 &&
	    !lseek(options.stream, 0, SEEK_SET))
		report = json_loadfd(options.stream, 0, NULL);
	mori_child_free(child);
	close(options.stream);
	return report;
}

static void judge_report(struct mori_step_result *result, json_t *report)
{
	const struct mori_ladder_step *step = result->step;

	if (!mori_json_true(report, "verified"))
		CONCLUDE(result, MORI_STEP_INCOMPLETE,
			 "its report does not say that the data was verified");
	else if (step->transport && !mori_json_is(report, "network.transport", step->transport))
		CONCLUDE(result, MORI_STEP_FAILED, "its transport was %s, and not %s",
			 mori_json_text(report, "network.transport", "none"), step->transport);
	else if (mori_json_text(report, "fallback", NULL))
		CONCLUDE(result, MORI_STEP_FAILED, "%s", mori_json_text(report, "fallback", ""));
}

/* A status of 0 is not enough: the step may have left its test out, or taken another path. */
static void judge(const struct mori_ladder *ladder, struct mori_step_result *result, int status,
		  double seconds, int report_fd)
{
	MORI_AUTO_JSON json_t *report = report_fd > 0 && !lseek(report_fd, 0, SEEK_SET)
						? json_loadfd(report_fd, 0, NULL)
						: NULL;
	const char *error = mori_json_text(report, "error", NULL);

	if (!status && result->step->rules && !report_fd)
		report = report_of_snapshot(ladder, result->step->name);
	if (status && mori_interrupts())
		CONCLUDE(result, MORI_STEP_INCOMPLETE, "interrupted");
	else if (status < 0)
		CONCLUDE(result, MORI_STEP_INCOMPLETE, "it was ended after %g s", seconds);
	else if (status > MORI_CHILD_SIGNALED)
		CONCLUDE(result, MORI_STEP_FAILED, "it died: %s",
			 strsignal(status - MORI_CHILD_SIGNALED));
	else if (result->step->only_records && status)
		CONCLUDE(result, MORI_STEP_RECORDED, "exit status %d", status);
	else if (result->step->only_records)
		result->outcome = MORI_STEP_RECORDED;
	else if (status)
		CONCLUDE(result,
			 status == MORI_EXIT_FAILED ? MORI_STEP_FAILED : MORI_STEP_INCOMPLETE,
			 "%s%ssee %s.%s", error ?: "", error ? "; " : "", result->step->name,
			 report && !error ? "json" : "log");
	else if (result->step->rules)
		judge_rules(ladder, result, report);
	else if (report_fd > 0)
		judge_report(result, report);
	mori_make_printable(result->detail);
}

static void execute(struct mori_ladder *ladder, struct mori_step_result *result, char **words)
{
	const struct mori_ladder_step *step = result->step;
	/* A tool may be a script, so it gets a process group. mori ends its own children. */
	struct mori_child_options options = {
		strstr(step->command, "--json") ? open_file(ladder, step->name, "json") : 0,
		open_file(ladder, step->name, "log"), (char *const *)step->variables,
		.dies_with_mori = is_own(step)
	};
	double seconds = ladder->timeout ?: step->seconds;
	struct mori_child *child = NULL;
	int64_t start = mori_now();
	int err = options.stream < 0 || options.output < 0
			  ? -errno
			  : mori_child_start((const char *const *)words, &options, &child);

	if (err)
		CONCLUDE(result, MORI_STEP_INCOMPLETE, "it did not start: %s", strerror(-err));
	else
		judge(ladder, result, await(child, mori_deadline_in(seconds)), seconds,
		      options.stream);
	mori_child_free(child);
	result->seconds = (double)(mori_now() - start) / MORI_SECOND;
	if (options.stream > 0)
		close(options.stream);
	if (options.output > 0)
		close(options.output);
}

const struct mori_step_result *mori_ladder_run(struct mori_ladder *ladder,
					       const struct mori_ladder_step *step)
{
	struct mori_step_result result = { step };
	struct command command = { 0 };

	if (!is_left_out(ladder, &result)) {
		MORI_AUTO_FREE char *log = mori_format("%s.log", step->name);

		build_command(ladder, step, &command);
		execute(ladder, &result, command.words);
		result.command = command.shown.data;
		if (step->keep)
			mori_archive_keep_lines(&ladder->archive, log, step->keep);
	}
	for (int i = 0; i < command.count; i++)
		free(command.words[i]);
	ladder->results = mori_grow(ladder->results, ladder->count, sizeof(result));
	ladder->results[ladder->count] = result;
	return &ladder->results[ladder->count++];
}

void mori_ladder_free(struct mori_ladder *ladder)
{
	for (size_t i = 0; i < ladder->count; i++)
		free(ladder->results[i].command);
	free(ladder->results);
}
