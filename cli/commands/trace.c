/* bench-ep, which has the ranks and their options, records. The summary is read from the file. */
#include <errno.h>
#include <unistd.h>

#include "bench/ep/bench.h"
#include "cli/report/trace.h"
#include "cli/util/command.h"
#include "common/text.h"
#include "runtime/bootstrap/bootstrap.h"

extern const struct mori_subcommand mori_bench_ep_command;

struct options {
	const char *output, *summary;
	bool json;
};

static error_t parse(int key, char *value, struct argp_state *state)
{
	struct options *options = state->input;

	if (key == 'o')
		options->output = value;
	else if (key != ARGP_KEY_END)
		return ARGP_ERR_UNKNOWN;
	else if (options->summary && options->output)
		mori_usage_error(state, "--summary reads a trace and writes none, so leave out -o");
	else if (options->output && !*options->output)
		mori_usage_error(state, "-o needs a file name");
	return 0;
}

static const struct argp argp = {
	(const struct argp_option[]){
		{ "output", 'o', "FILE", 0, "Where the trace goes (" MORI_EP_TRACE_FILE ")" },
		{ 0 } },
	parse, "[BENCH-EP'S OPTIONS] [PEER...]\n--summary FILE",
	"Trace dispatch and combine on every rank, write one file for Perfetto, and show where the "
	"time went and who waited for whom. The workload takes the options of mori bench-ep.\v"
	"Examples:\n"
	"  mori trace\n"
	"  mori trace -o decode.json --max-tokens 128 --iters 20\n"
	"  mori trace --slow-rank 1\n"
	"  MORI_TRACE_FILE=job.json torchrun ... && mori trace --summary job.json\n"
};

static bool is_option(const char *word, const char *name)
{
	return mori_starts_with(word, name) && (!word[strlen(name)] || word[strlen(name)] == '=');
}

/* As argp reads it, which takes any start of a name. */
static bool abbreviates(const char *word, const char *name)
{
	size_t length = strcspn(word, "=");

	return length > strlen("--x") && !strncmp(word, name, length);
}

/* How many words from @word on are this command's own, and not the workload's. */
static int own_words(const char *word)
{
	static const char *const names[] = { "--output", "--summary", "--json", "--help",
					     "--usage",	 "-?",	      "-h" };

	if (mori_same(word, "-o") || mori_same(word, names[0]) || mori_same(word, names[1]))
		return 2;
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (is_option(word, names[i]))
			return 1;
	return mori_starts_with(word, "-o");
}

/* Returns the number of words in @workload, which begins with the command's name. */
static int read_options(int argc, char **argv, struct options *options, char **workload)
{
	MORI_AUTO_FREE char **own = mori_alloc(argc + 1, sizeof(*own));
	const struct mori_option table[] = {
		{ "summary", "FILE", "Run nothing, and sum up this trace",
		  .text = &options->summary },
		{ "json", NULL, "Print the summary as JSON", .flag = &options->json },
		{ 0 },
	};
	int owned = 1, left = 1;

	own[0] = workload[0] = argv[0];
	for (int i = 1; i < argc;) {
		int words = own_words(argv[i]);

		if (!words)
			workload[left++] = argv[i++];
		for (; words && i < argc; words--)
			own[owned++] = argv[i++];
	}
	mori_parse_options(&argp, table, owned, own, options);
	return left;
}

static int summarise(const char *path, bool json)
{
	struct mori_summary *summary = mori_summary_read(path);

	if (!summary)
		return MORI_EXIT_INCOMPLETE;
	(json ? mori_summary_print_json : mori_summary_print_text)(stdout, summary, path);
	mori_summary_free(summary);
	return MORI_EXIT_OK;
}

/* What the workload prints is progress here. */
static int run_workload(int count, char **words)
{
	int status, results = dup(STDOUT_FILENO);

	if (results < 0 || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) {
		mori_complain("set the standard output aside: %s", strerror(errno));
		return MORI_EXIT_INCOMPLETE;
	}
	status = mori_bench_ep_command.run(count, words);
	fflush(stdout);
	dup2(results, STDOUT_FILENO);
	close(results);
	return status;
}

static int record(const struct options *options, int count, char **words)
{
	const char *path = options->output ? options->output : MORI_EP_TRACE_FILE;
	struct mori_launcher launcher;
	bool follower = !mori_launcher_read(&launcher) && launcher.rank;
	MORI_AUTO_FREE char *file_option = mori_format("--trace-file=%s", path);
	int status;

	for (int i = 1; i < count; i++) {
		if (abbreviates(words[i], "--cmd")) {
			mori_complain("trace has its own workload, so leave out --cmd");
			return MORI_EXIT_USAGE;
		}
		if (abbreviates(words[i], "--trace-file")) {
			mori_complain("trace names its file with -o, and not with --trace-file");
			return MORI_EXIT_USAGE;
		}
	}
	memmove(words + 3, words + 1, (count - 1) * sizeof(*words));
	words[1] = "--cmd=trace";
	words[2] = file_option;
	status = run_workload(count + 2, words);
	return status || follower ? status : summarise(path, options->json);
}

static int run_trace(int argc, char **argv)
{
	MORI_AUTO_FREE char **workload = mori_alloc(argc + 3, sizeof(*workload));
	struct options options = { 0 };
	int count = read_options(argc, argv, &options, workload);

	if (!options.summary)
		return record(&options, count, workload);
	if (count == 1)
		return summarise(options.summary, options.json);
	mori_complain("--summary runs nothing, so leave out %s", workload[1]);
	return MORI_EXIT_USAGE;
}

const struct mori_subcommand mori_trace_command = {
	"trace", "Trace dispatch and combine for Perfetto, and name the slow rank", run_trace
};
