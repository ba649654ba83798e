#include "cli/collect/node.h"
#include "cli/commands/shared/judging.h"
#include "cli/commands/shared/listen.h"
#include "cli/probe/gather.h"
#include "cli/probe/prober.h"
#include "cli/remote/targets.h"
#include "cli/report/diagnosis.h"
#include "cli/util/watchdog.h"
#include "runtime/base/clock.h"

#define DEFAULT_TIMEOUT 120
#define LISTEN_TIMEOUT 3600
#define LOGINS_PER_SECOND 4.0
#define WATCHDOG_GRACE_SECONDS 20
#define DAY 86400
#define OPTION_LOG 0x200

struct options {
	struct mori_judging judging;
	struct mori_targets targets;
	char **logs;
	size_t log_count;
	bool rules;
	double watch, timeout;
};

static const struct argp_option log_option[] = {
	{ "log", OPTION_LOG, "FILE", 0,
	  "Read a job's or a kernel's log (- for standard input); may be repeated" },
	{ 0 },
};

static const char help[] =
	"Tell why this node or each PEER is broken or slow, and what to do. Sends no traffic and changes nothing."
	"\vExamples:\n"
	"  mori diagnose\n"
	"  sudo dmesg | mori diagnose --log -        the kernel log, without being root\n"
	"  mori diagnose --log job.log               why a job failed, on any host\n"
	"  mori diagnose --save node7.json           then, anywhere: --from node7.json\n"
	"  mori diagnose --baseline tuesday.json     what has changed\n"
	"  mori diagnose --watch 10                  which NIC holds a running job back\n"
	"  mori diagnose 'node[01-64]' --watch 10    the same across a cluster, by ssh\n";

static void check_combination(struct argp_state *state, const struct options *options)
{
	const struct mori_targets *targets = &options->targets;
	const char *root = options->judging.target.node.root;
	int readers =
		mori_same(options->judging.from, "-") + mori_same(options->judging.baseline, "-");

	for (size_t i = 0; i < options->log_count; i++)
		readers += !strcmp(options->logs[i], "-");
	if (readers > 1)
		mori_usage_error(state, "standard input can be read only once");
	if (options->watch && options->judging.from)
		mori_usage_error(state,
				 "--watch samples a running node, so it does not go with --from");
	if ((targets->hosts.count || targets->reach.listen) &&
	    (options->judging.from || options->log_count || options->rules))
		mori_usage_error(
			state,
			"--from, --log and --rules read no other node, so they take no peer");
	if (*root && (targets->reach.listen || (targets->hosts.count && targets->reach.token)))
		mori_usage_error(
			state,
			"--root names a folder on each node, which a token does not allow; use ssh");
}

static error_t parse(int key, char *value, struct argp_state *state)
{
	struct options *options = state->input;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &options->targets;
		state->child_inputs[1] = &options->judging;
		break;
	case OPTION_LOG:
		options->logs =
			mori_grow(options->logs, options->log_count, sizeof(*options->logs));
		options->logs[options->log_count++] = value;
		break;
	case ARGP_KEY_END:
		check_combination(state, options);
		break;
	default:
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

static int list_rules(const struct mori_judging *judging)
{
	mori_printer *print = judging->format->print == mori_print_json ? mori_print_rules_json
									: mori_print_rules;
	struct mori_report report = { .filter = &judging->filter };

	return mori_judging_print(judging, print, &report) ? MORI_EXIT_OK : MORI_EXIT_INCOMPLETE;
}

static void examine_node(const struct options *options, struct mori_run *run)
{
	const struct mori_node_options *target = &options->judging.target.node;
	json_t *node;

	mori_watchdog_start(options->timeout + options->watch + target->lldp_seconds);
	node = mori_node_collect(target);
	if (options->watch)
		mori_counters_watch(target, node, options->watch);
	mori_run_add_node(run, node, "localhost");
}

static void examine_nodes(const struct options *options, struct mori_run *run)
{
	const struct mori_node_options *target = &options->judging.target.node;
	const struct mori_targets *targets = &options->targets;
	double seconds = options->timeout + options->watch + target->lldp_seconds +
			 targets->hosts.count / LOGINS_PER_SECOND;
	struct mori_gathering gathering = {
		.destinations = (const char *const *)targets->hosts.names,
		.destination_count = targets->hosts.count,
		.only_listed = targets->from_file,
		.reach = targets->reach,
		.devices = target->devices,
		.root = *target->root ? target->root : NULL,
		.live = target->live,
		.reads_only = true,
		.read_seconds = options->timeout,
		.lldp_seconds = target->lldp_seconds,
	};
	struct mori_survey survey = { run };
	int count;

	/* A node that hangs takes the whole timeout, and the others are watched after that. */
	seconds += options->watch ? options->timeout : 0;
	gathering.reach.service = &mori_probe_service;
	gathering.reach.handles_signals = options->watch > 0;
	gathering.reach.deadline = mori_deadline_in(seconds);
	mori_watchdog_start(seconds + WATCHDOG_GRACE_SECONDS);
	count = mori_gather_facts(&gathering, &survey);
	if (options->watch)
		mori_gather_watch(&survey, count, target, options->watch);
	mori_gather_end(&survey, count);
	mori_watchdog_stop();
}

static int serve_other_node(struct options *options)
{
	struct mori_reach *reach = &options->targets.reach;

	reach->deadline = mori_deadline_in(options->timeout);
	return mori_listen(reach, "diagnose", options->judging.format->print == mori_print_json);
}

static int diagnose(struct options *options)
{
	static const struct mori_output_format json = { "json", mori_print_diagnosis_json };
	struct mori_judging *judging = &options->judging;
	json_t *log = judging->target.node.log;
	struct mori_run run;
	int status;

	/* A mistyped folder would otherwise cost the whole run. */
	if (options->targets.hosts.count && !mori_judging_has_folders(judging))
		return MORI_EXIT_INCOMPLETE;
	status = mori_judging_begin(judging, &run);
	if (status)
		return status;
	if (options->targets.hosts.count)
		examine_nodes(options, &run);
	else if (!judging->from)
		examine_node(options, &run);
	else if (log)
		mori_fact_set(mori_run_node(&run, 0), NODE_LOG, json_incref(log));
	if (!judging->from)
		mori_fact_set_text(run.facts, RUN_UNPROBED,
				   "diagnose sends no traffic; 'mori check' does");
	if (judging->format->print == mori_print_json)
		judging->format = &json;
	return mori_judging_end(judging, &run, mori_print_diagnosis);
}

static int run_diagnose(int argc, char **argv)
{
	static const struct argp_child children[] = { { &mori_targets_argp },
						      { &mori_judging_argp },
						      { 0 } };
	static const struct argp argp = { log_option, parse, "[PEER...]", help, children };
	struct options options = { 0 };
	const struct mori_option table[] = {
		{ "watch", "SECONDS", "Sample the NICs' counters while a job runs",
		  .real = &options.watch, .min = 0.1, .max = DAY },
		{ "rules", NULL, "List every rule with its reason", .flag = &options.rules },
		{ "timeout", "SECONDS",
		  "The deadline for reading the nodes (default: 120, or 3600 with --listen)",
		  .real = &options.timeout, .min = 0.1, .max = DAY },
		{ 0 },
	};
	json_t **log = &options.judging.target.node.log;
	int status;

	mori_parse_options(&argp, table, argc, argv, &options);
	if (!options.timeout)
		options.timeout = options.targets.reach.listen ? LISTEN_TIMEOUT : DEFAULT_TIMEOUT;
	if (options.rules)
		status = list_rules(&options.judging);
	else if (options.targets.reach.listen)
		status = serve_other_node(&options);
	else if (options.log_count &&
		 !(*log = mori_log_read_files(options.logs, options.log_count)))
		status = MORI_EXIT_INCOMPLETE;
	else
		status = diagnose(&options);
	json_decref(*log);
	free(options.logs);
	mori_hosts_free(&options.targets.hosts);
	return status;
}

const struct mori_subcommand mori_diagnose_command = {
	"diagnose", "Tell why nodes are broken or slow, and what to do", run_diagnose
};
