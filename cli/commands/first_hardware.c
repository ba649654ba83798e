/* Each step is a process of its own, so that a crash or a hang costs only that step. */
#include <fnmatch.h>
#include <time.h>

#include "cli/report/ladder.h"
#include "cli/util/command.h"
#include "cli/util/hosts.h"
#include "cli/util/interrupt.h"
#include "cli/util/output.h"
#include "runtime/bootstrap/bootstrap.h"

#define FOLDER "mori-first-hardware"

struct options {
	struct mori_ladder ladder;
	const char *output, *only, *skip;
	int device;
	bool json, list;
};

static bool matches(const char *patterns, const char *name)
{
	mori_each_word(pattern, patterns, ",")
		if (!fnmatch(pattern, name, 0))
			return true;
	return false;
}

static bool is_chosen(const struct options *options, const struct mori_ladder_step *step)
{
	return (!options->only || matches(options->only, step->name)) &&
	       !(options->skip && matches(options->skip, step->name));
}

static void check_patterns(struct argp_state *state, const char *patterns)
{
	mori_each_word(pattern, patterns ?: "*", ",") {
		const struct mori_ladder_step *step = mori_ladder_steps;

		while (step->name && !matches(pattern, step->name))
			step++;
		if (!step->name)
			mori_usage_error(state, "'%s' is no step; --list names them", pattern);
	}
}

static error_t parse(int key, char *value, struct argp_state *state)
{
	struct options *options = state->input;
	struct mori_launcher launcher;

	switch (key) {
	case 'o':
		if (!*value)
			mori_usage_error(state, "-o needs a file name");
		options->output = value;
		return 0;
	case ARGP_KEY_ARG:
		if (options->ladder.peer || strpbrk(value, ",["))
			mori_usage_error(state, "give one peer; mori check takes many");
		if (mori_host_name_problem(value))
			mori_usage_error(state, "'%s' cannot name a host: %s", value,
					 mori_host_name_problem(value));
		options->ladder.peer = value;
		return 0;
	case ARGP_KEY_END:
		check_patterns(state, options->only);
		check_patterns(state, options->skip);
		if (options->ladder.remote_exec && !options->ladder.peer)
			mori_usage_error(state, "--remote-exec needs a peer");
		if (!mori_launcher_read(&launcher) && launcher.ranks > 1)
			mori_usage_error(
				state,
				"this starts its own ranks, so run it once, without a launcher");
		return 0;
	default:
		return ARGP_ERR_UNKNOWN;
	}
}

static const struct argp argp = {
	(const struct argp_option[]){
		{ "output", 'o', "FILE", 0, "The archive (" FOLDER "-DATE-TIME.tar.gz)" }, { 0 } },
	parse, "[PEER]",
	"Try mori on this hardware, from the ordering test to two nodes on the proxy and on IBGDA, "
	"and leave one archive to attach to a bug report. It changes no setting, and needs idle "
	"nodes.\v"
	"Examples:\n"
	"  mori first-hardware node2\n"
	"  mori first-hardware --quick -o results.tar.gz\n"
	"  mori first-hardware node2 --only 'ibgda-*'\n"
};

static void read_options(int argc, char **argv, struct options *options)
{
	static const char *const devices[] = { "gpu", "cpu", NULL };
	const struct mori_option table[] = {
		{ "list", NULL, "Run nothing, and list the steps", .flag = &options->list },
		{ "only", "STEPS", "Run only these: names or globs, with commas between",
		  .text = &options->only },
		{ "skip", "STEPS", "Leave these out", .text = &options->skip },
		{ "quick", NULL, "Use small sizes and few rounds", .flag = &options->ladder.quick },
		{ "device", "KIND", "Where ranks and buffers are: gpu (default) or cpu",
		  .integer = &options->device, .choices = devices },
		{ "timeout", "SECONDS", "Each step's deadline (its own, from 60 to 3600)",
		  .real = &options->ladder.timeout, .min = 0.01, .max = 86400 },
		{ "remote-exec", "COMMAND", "Put this before the peer's command, as for mori check",
		  .text = &options->ladder.remote_exec },
		{ "json", NULL, "Print the results as JSON", .flag = &options->json },
		{ 0 },
	};

	mori_parse_options(&argp, table, argc, argv, options);
	options->ladder.on_cpu = options->device;
}

static bool add_file(struct mori_ladder ladder, const char *name,
		     void (*print)(FILE *out, const struct mori_ladder *ladder))
{
	MORI_AUTO_FREE char *path = mori_archive_path(&ladder.archive, name);
	MORI_AUTO_FREE char *text = NULL;
	size_t size = 0;
	FILE *out = open_memstream(&text, &size);

	if (!out)
		return false;
	/* Where the archive lies is none of its readers' business. */
	ladder.archive.output = NULL;
	print(out, &ladder);
	return !fclose(out) && mori_write_file(path, text, size);
}

static int exit_status(const struct mori_ladder *ladder, bool archived)
{
	bool seen[MORI_STEP_OUTCOMES] = { 0 };

	for (size_t i = 0; i < ladder->count; i++)
		seen[ladder->results[i].outcome] = true;
	if (seen[MORI_STEP_FAILED])
		return MORI_EXIT_FAILED;
	return archived && !seen[MORI_STEP_INCOMPLETE] &&
			       (seen[MORI_STEP_PASSED] || seen[MORI_STEP_RECORDED])
		       ? MORI_EXIT_OK
		       : MORI_EXIT_INCOMPLETE;
}

static int run_first_hardware(int argc, char **argv)
{
	struct options options = { 0 };
	struct mori_ladder *ladder = &options.ladder;
	char dated[64];
	bool archived;
	int status;

	read_options(argc, argv, &options);
	if (options.list) {
		mori_ladder_print_steps(stdout, options.json);
		return MORI_EXIT_OK;
	}
	strftime(dated, sizeof(dated), FOLDER "-%Y%m%d-%H%M%S.tar.gz",
		 localtime(&(time_t){ time(NULL) }));
	if (!mori_archive_open(&ladder->archive, options.output ?: dated, FOLDER))
		return MORI_EXIT_INCOMPLETE;
	ladder->archive.secret = ladder->remote_exec;
	mori_interrupt_catch();
	for (const struct mori_ladder_step *step = mori_ladder_steps; step->name; step++)
		if (is_chosen(&options, step))
			mori_ladder_print_result(options.json ? stderr : stdout,
						 mori_ladder_run(ladder, step));
	archived = add_file(*ladder, "README.txt", mori_ladder_print_readme);
	archived &= add_file(*ladder, "summary.json", mori_ladder_print_json);
	if (!mori_archive_close(&ladder->archive)) {
		ladder->archive.output = NULL;
		archived = false;
	}
	if (options.json)
		mori_ladder_print_json(stdout, ladder);
	else if (ladder->archive.output)
		mori_ladder_print_summary(stdout, ladder);
	status = exit_status(ladder, archived);
	mori_ladder_free(ladder);
	return status;
}

const struct mori_subcommand mori_first_hardware_command = {
	"first-hardware", "Try everything on new hardware, and leave an archive for a bug report",
	run_first_hardware
};
