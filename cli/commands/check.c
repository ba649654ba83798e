#include "cli/commands/shared/judging.h"
#include "cli/commands/shared/listen.h"
#include "cli/commands/shared/scope.h"
#include "cli/probe/gather.h"
#include "cli/probe/prober.h"
#include "cli/remote/launcher.h"
#include "cli/remote/targets.h"
#include "cli/rules/addresses.h"
#include "cli/util/duration.h"
#include "cli/util/interrupt.h"
#include "cli/util/watchdog.h"
#include "runtime/base/clock.h"

#define DEFAULT_SECONDS 300
#define LOGINS_PER_SECOND 4.0
#define LONG_RUN_SECONDS 3600
#define WATCHDOG_GRACE_SECONDS 20
#define WEEK (7 * 24 * 3600)
#define TRANSPORT_TCP 2

struct options {
	struct mori_judging judging;
	struct mori_gathering gathering;
	struct mori_targets targets;
	bool passive, full, incast, rccl;
	const char *soak;
	double soak_seconds;
	int transport, perftest, node_scope; /* the index of the choice */
	double min_gbps, max_usec, timeout;
};

static void check_combination(struct argp_state *state, struct options *options)
{
	const struct mori_targets *targets = &options->targets;
	bool offline = options->judging.from || *options->judging.target.node.root;

	options->gathering.tcp = options->transport == TRANSPORT_TCP;
	if (offline && (targets->hosts.count || targets->reach.listen))
		mori_usage_error(state, "--root and --from send no traffic, so they take no peer");
	if (options->incast && (offline || options->passive || options->gathering.tcp))
		mori_usage_error(
			state,
			"--incast sends RDMA traffic, so it does not go with --passive, --root, --from or TCP");
	if ((options->soak || options->rccl) && (offline || options->passive))
		mori_usage_error(
			state,
			"--%s loads the nodes, so it does not go with --passive, --root or --from",
			options->soak ? "soak" : "rccl");
	options->soak_seconds = options->soak ? mori_duration_parse(options->soak) : 0;
	if (options->soak && (options->soak_seconds < 1 || options->soak_seconds > WEEK))
		mori_usage_error(state,
				 "--soak is '%s'; expected 1 s to 7 days, such as 90s, 10m or 2h",
				 options->soak);
	if (options->perftest && options->gathering.tcp)
		mori_usage_error(state, "--engine perftest cannot use --transport tcp");
}

static error_t parse(int key, char *value MORI_UNUSED, struct argp_state *state)
{
	struct options *options = state->input;

	if (key == ARGP_KEY_INIT) {
		state->child_inputs[0] = &options->targets;
		state->child_inputs[1] = &options->judging;
	} else if (key == ARGP_KEY_END) {
		check_combination(state, options);
	}
	return ARGP_ERR_UNKNOWN;
}

static void read_options(int argc, char **argv, struct options *options)
{
	static const char *const transports[] = { "auto", "verbs", [TRANSPORT_TCP] = "tcp", NULL };
	static const char *const scopes[] = { "job", "node", NULL };
	static const char *const engines[] = { "native", "perftest", NULL };
	const struct mori_option table[] = {
		{ .help = "Probes:", .group = 1 },
		{ "passive", NULL, "Read the nodes, and send no probes",
		  .flag = &options->passive },
		{ "full", NULL, "Among many nodes, probe every pair and not a few for each",
		  .flag = &options->full },
		{ "incast", NULL, "Also send many to one, to see whether the switches drop packets",
		  .flag = &options->incast },
		{ "soak", "DURATION",
		  "Then load all rails and GPUs at once for so long, such as 10m or 2h",
		  .text = &options->soak },
		{ "rccl", NULL, "Also run a verified all-reduce and all-to-all in RCCL or NCCL",
		  .flag = &options->rccl },
		{ "transport", "NAME",
		  "verbs, tcp, or auto (default), which is verbs and never falls back to TCP",
		  .integer = &options->transport, .choices = transports },
		{ "engine", "NAME", "native (default), or perftest for a second opinion",
		  .integer = &options->perftest, .choices = engines },
		{ "no-gpu-mem", NULL, "Do not send from GPU memory",
		  .flag = &options->gathering.no_gpu_memory },
		{ "force", NULL,
		  "Time the probes and load the GPUs although the NICs or GPUs are in use",
		  .flag = &options->gathering.force },
		{ "timeout", "SECONDS",
		  "Deadline for the whole run but a soak (default: about 300, or 3600 with perftest, --full or --listen)",
		  .real = &options->timeout, .min = 0.01, .max = WEEK },
		{ "scope", "SCOPE",
		  "job (default), or node: only what is the node's own fault, in one line, for a scheduler",
		  .integer = &options->node_scope, .choices = scopes, .group = MORI_HELP_VERDICT },
		{ "min-bw", "GBPS",
		  "Fail a rail below this (default: 75% of what its port and PCIe link allow)",
		  .real = &options->min_gbps, .min = 1e-6, .max = 1e6 },
		{ "max-lat", "US", "Fail a rail above this (default: warn above 10)",
		  .real = &options->max_usec, .min = 1e-3, .max = 1e9 },
		{ 0 },
	};
	static const struct argp_child children[] = { { &mori_targets_argp },
						      { &mori_judging_argp },
						      { 0 } };
	static const struct argp argp = {
		NULL, parse, "[PEER...]",
		"Tell whether RDMA traffic will work here and to each PEER, and if not, which NIC is at fault. Changes no setting."
		"\vExamples:\n"
		"  mori check 192.0.2.7                  both nodes and the fabric between them\n"
		"  mori check 'node[01-64]'              a cluster, by ssh\n"
		"  srun -N 64 mori check                 the same through Slurm, or mpirun\n"
		"  mori check 'node[01-64]' --soak 2h    then two hours under full load\n"
		"  mori check --passive --json           this node, without traffic\n"
		"  mori check node2 --remote-exec 'docker exec -i vllm'\n"
		"  mori check --listen                   on a peer that has no ssh\n"
		"  mori check --transport tcp localhost  on a machine without RDMA\n\n"
		"Exit status: 0 nothing failed, 1 a failure, 2 incomplete, 64 wrong usage.\n",
		children
	};

	mori_parse_options(&argp, table, argc, argv, options);
}

/* Limits that are given outrank a snapshot's. */
static void record_settings(const struct options *options, struct mori_run *run)
{
	if (options->min_gbps > 0)
		mori_fact_set_real(run->facts, RUN_MIN_GBPS, options->min_gbps);
	if (options->max_usec > 0)
		mori_fact_set_real(run->facts, RUN_MAX_USEC, options->max_usec);
	if (options->judging.from)
		return;
	mori_fact_set_bool(run->facts, RUN_INCAST, options->incast);
	mori_fact_set_bool(run->facts, RUN_RCCL, options->rccl);
	mori_fact_set_bool(run->facts, RUN_TCP, options->gathering.tcp);
	mori_fact_set_bool(run->facts, RUN_NO_GPU_MEMORY, options->gathering.no_gpu_memory);
}

/* Whether any rule that matches @patterns will be judged. */
static bool wants(const struct mori_rule_filter *filter, const char *patterns)
{
	for (const struct mori_rule_table *table = mori_rule_tables; table->rules; table++)
		for (const struct mori_rule *rule = table->rules; rule->id; rule++)
			if (table->section == MORI_SECTION_RUNTIME &&
			    mori_rule_matches(rule->id, patterns) &&
			    !mori_rule_matches(rule->id, filter->skip) &&
			    (!filter->only || mori_rule_matches(rule->id, filter->only)))
				return true;
	return false;
}

/* The soak needs the probes' ports, which the later steps close. */
static void load(const struct options *options, struct mori_survey *survey)
{
	const struct mori_rule_filter *filter = &options->judging.filter;

	if (options->soak)
		mori_survey_soak(survey, options->soak_seconds);
	if (!mori_interrupts() && wants(filter, "runtime.gpu_*"))
		mori_survey_gpus(survey);
	if (!mori_interrupts() &&
	    wants(filter,
		  "runtime.start,runtime.ordering,runtime.dispatch,runtime.transfer,runtime.ibgda"))
		mori_survey_selftest(survey);
	if (!mori_interrupts() && options->rccl)
		mori_survey_rccl(survey);
}

static void measure(struct options *options, struct mori_run *run)
{
	struct mori_survey survey = { run,
				      options->perftest ? &mori_perftest_engine
							: &mori_native_engine,
				      .full = options->full, .lock = PTHREAD_MUTEX_INITIALIZER };
	int count;

	options->gathering.devices = options->judging.target.node.devices;
	options->gathering.lldp_seconds = options->judging.target.node.lldp_seconds;
	count = mori_gather_facts(&options->gathering, &survey);
	if (options->passive) {
		mori_fact_set_text(run->facts, RUN_UNPROBED, "--passive sends no traffic");
	} else {
		run->mesh.tcp = options->gathering.tcp;
		run->mesh.perftest = options->perftest;
		if (!mori_rule_is_waived(run, &options->judging.filter, MORI_ADDRESS_RULE))
			options->gathering.duplicates = mori_duplicate_addresses(run);
		mori_gather_ports(&options->gathering, &survey, count);
		json_decref(options->gathering.duplicates);
		mori_survey_run(&survey);
		if (options->incast)
			mori_survey_incast(&survey);
		load(options, &survey);
	}
	mori_gather_end(&survey, count);
}

static int check(struct options *options)
{
	struct mori_judging *judging = &options->judging;
	struct mori_run run;
	int status = mori_judging_begin(judging, &run);

	if (status)
		return status;
	record_settings(options, &run);
	judging->target.node.tcp = options->gathering.tcp;
	if (*judging->target.node.root) {
		mori_run_add_node(&run, mori_node_collect(&judging->target.node), "localhost");
		mori_fact_set_text(run.facts, RUN_UNPROBED, "--root sends no traffic");
	} else if (!judging->from) {
		measure(options, &run);
	}
	mori_watchdog_stop();
	if (options->node_scope)
		mori_scope_narrow(&run, &judging->filter);
	return mori_judging_end(judging, &run,
				options->node_scope && !judging->format_given ? mori_print_line
									      : mori_print_steps);
}

static int check_or_follow(struct options *options)
{
	struct mori_gathering *gathering = &options->gathering;
	const struct mori_targets *targets = &options->targets;
	struct mori_launch launch;

	/* A mistyped folder would otherwise cost the whole run. */
	if (targets->hosts.count && !mori_judging_has_folders(&options->judging))
		return MORI_EXIT_INCOMPLETE;
	gathering->reach = targets->reach;
	gathering->destinations = (const char *const *)targets->hosts.names;
	gathering->destination_count = targets->hosts.count;
	gathering->only_listed = targets->from_file;
	if (targets->hosts.count || options->node_scope || options->judging.from ||
	    *options->judging.target.node.root || !mori_launch_find(&launch))
		return check(options);
	/* A launcher signals all ranks, and rank 0 needs the others to end a soak. */
	if (launch.rank && options->soak)
		mori_interrupt_catch();
	if (launch.rank)
		return mori_launch_follow(&launch, &targets->reach);
	gathering->destination_count =
		mori_launch_lead(&launch, &targets->reach, &gathering->joined);
	return gathering->destination_count < 0 ? MORI_EXIT_INCOMPLETE : check(options);
}

static int run_check(int argc, char **argv)
{
	struct options options = { 0 };
	struct mori_reach *reach = &options.targets.reach;
	bool brief;
	int status;

	read_options(argc, argv, &options);
	brief = options.node_scope && options.passive && !options.targets.hosts.count &&
		options.timeout <= 0;
	if (options.node_scope)
		mori_scope_drop_environment();
	if (brief)
		options.timeout = mori_scope_make_brief();
	if (options.timeout <= 0)
		options.timeout =
			options.perftest || options.full || reach->listen
				? LONG_RUN_SECONDS
				: DEFAULT_SECONDS + options.targets.hosts.count / LOGINS_PER_SECOND;
	/* This node listens for LLDP first, and then its peers. */
	options.timeout += 2 * options.judging.target.node.lldp_seconds + options.soak_seconds;
	reach->handles_signals = options.soak;
	/* When a GPU is reset, ROCm aborts every process that has opened one. */
	reach->forks_local_agent = !options.passive;
	reach->service = &mori_probe_service;
	reach->deadline = mori_deadline_in(options.timeout);
	if (reach->listen)
		return mori_listen(reach, "check",
				   options.judging.format->print == mori_print_json);
	mori_watchdog_start(options.timeout + (brief ? 0.5 : WATCHDOG_GRACE_SECONDS));
	status = check_or_follow(&options);
	mori_hosts_free(&options.targets.hosts);
	free(options.gathering.joined);
	return status;
}

const struct mori_subcommand mori_check_command = {
	"check", "Tell whether RDMA traffic will work here and to a peer, and if not, why",
	run_check
};
