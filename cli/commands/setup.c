#include <sys/stat.h>
#include <unistd.h>

#include "cli/commands/shared/judging.h"
#include "cli/model/profile.h"
#include "cli/remote/workers.h"
#include "cli/report/setup.h"
#include "runtime/base/env.h"

#define SCHEMA 1
#define MAX_WAIT_SECONDS 86400
#define DEFAULT_AT_ONCE 16
#define MAX_AT_ONCE 1024
#define OPTION_VARIABLE 0x200

struct arguments {
	struct mori_setup setup;
	struct mori_targets targets;
	const char *run;
	int at_once;
	bool undo, env, path;
};

static const struct argp_option variable_option[] = {
	{ "variable", OPTION_VARIABLE, "NAME=VALUE", OPTION_HIDDEN },
	{ 0 },
};

/* What the class and the exports depend on, and sudo would drop. */
static const char *const job_variables[] = { "MORI_RDMA_TC", "NCCL_IB_TC", "NCCL_IB_HCA" };

static void take_variable(struct argp_state *state, char *assignment)
{
	const char *name = strsep(&assignment, "=");

	for (size_t i = 0; assignment && i < ARRAY_SIZE(job_variables); i++)
		if (!strcmp(name, job_variables[i]) && !setenv(name, assignment, 1))
			return;
	mori_usage_error(state, "--variable does not take %s", name);
}

static void check_combination(struct argp_state *state, const struct arguments *given)
{
	const struct mori_setup *setup = &given->setup;

	if (given->undo + given->env + given->path > 1)
		mori_usage_error(state, "--undo, --env and --path do not go together");
	if (setup->persist && (given->undo || given->env))
		mori_usage_error(state, "--persist does not go with --undo or --env");
	if (setup->dry_run && (given->env || given->path))
		mori_usage_error(state, "--dry-run does not go with --env or --path");
	if (given->undo && setup->target.node.devices)
		mori_usage_error(state,
				 "--undo restores every NIC of the last run, so it does not go "
				 "with --devices");
	if (given->targets.hosts.count && (given->env || given->path))
		mori_usage_error(
			state, "--env and --path are for this node's shell, so they take no peer");
	if (given->run && (!given->undo || !*given->run))
		mori_usage_error(state, "--run names the run that --undo takes back");
	if ((given->run || given->at_once) && !given->targets.hosts.count)
		mori_usage_error(state, "--run and --at-once need peers");
}

static error_t parse(int key, char *value, struct argp_state *state)
{
	struct arguments *given = state->input;

	switch (key) {
	case OPTION_VARIABLE:
		take_variable(state, value);
		break;
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &given->setup.target;
		state->child_inputs[1] = &given->targets;
		break;
	case ARGP_KEY_END:
		check_combination(state, given);
		break;
	default:
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

/* sudo drops the variables that chose the profile and the NICs, so they become options. */
static int run_as_root(const struct mori_setup *setup, bool undo, int argc, char **argv)
{
	const char *profile = mori_json_text(setup->profile, "path", NULL);
	const char *devices = mori_env_text("MORI_RDMA_DEVICES");
	char sudo[PATH_MAX], program[PATH_MAX], *passed[ARRAY_SIZE(job_variables)] = { 0 };
	MORI_AUTO_FREE const char **words = NULL;
	struct stat file;
	int count = 0;

	/* Root would find a pipe empty, and apply the defaults. */
	if (profile && !stat(profile, &file) &&
	    (S_ISFIFO(file.st_mode) || S_ISSOCK(file.st_mode))) {
		mori_setup_fail(setup,
				"setup needs root, and the profile %s can be read only once; run "
				"this through sudo, or save it in a file. Nothing was changed",
				profile);
		return MORI_EXIT_USAGE;
	}
	words = mori_alloc(argc + 8 + ARRAY_SIZE(job_variables), sizeof(*words));
	if (mori_tool_find(&setup->reading.machine, "sudo", sudo) &&
	    mori_own_path(setup, program)) {
		words[count++] = sudo;
		words[count++] = "-n";
		words[count++] = program;
		words[count++] = "setup";
		if (profile) {
			words[count++] = "--config";
			words[count++] = profile;
		}
		if (devices && !undo) {
			words[count++] = "--devices";
			words[count++] = devices;
		}
		for (size_t i = 0; i < ARRAY_SIZE(job_variables) && !undo; i++)
			if (mori_env_text(job_variables[i]))
				words[count++] = passed[i] =
					mori_format("--variable=%s=%s", job_variables[i],
						    mori_env_text(job_variables[i]));
		memcpy(words + count, argv + 1, (argc - 1) * sizeof(*words));
		mori_setup_warn(setup,
				"setup needs root, and goes on through 'sudo -n'; if that wants a "
				"password, run 'sudo -v' first");
		execv(sudo, (char **)words);
	}
	for (size_t i = 0; i < ARRAY_SIZE(passed); i++)
		free(passed[i]);
	mori_setup_fail(setup, "setup needs root, and sudo cannot be run; nothing was changed");
	return MORI_EXIT_FAILED;
}

static int act_on_fleet(struct arguments *given)
{
	struct mori_setup *setup = &given->setup;
	struct mori_fleet fleet = { setup, &given->targets, given->undo, given->run,
				    given->at_once ?: DEFAULT_AT_ONCE };
	int status = mori_fleet_plan(&fleet);
	struct mori_run run;

	mori_print_fleet_plan(&fleet);
	if (fleet.ready && !setup->dry_run)
		status = mori_fleet_change(&fleet);
	mori_fleet_end(&fleet);
	mori_print_fleet_outcome(&fleet);
	if (fleet.finished && !fleet.undo) {
		mori_fleet_final_run(&fleet, &run);
		status = mori_print_setup_verdict(setup, &run, status);
		mori_run_free(&run);
	}
	mori_fleet_free(&fleet);
	return status;
}

static int act(struct arguments *given, int argc, char **argv)
{
	struct mori_setup *setup = &given->setup;
	int status;

	if (given->path)
		return mori_setup_print_path(setup);
	/* The journal is all that an undo needs, so a broken profile does not stand in its way. */
	status = given->undo ? MORI_EXIT_OK
			     : mori_profile_load(setup->target.config, setup->target.node.root,
						 &setup->profile);
	if (status)
		return status;
	mori_json_set_text(setup->out, "profile", mori_json_text(setup->profile, "path", NULL));
	if (given->targets.hosts.count)
		return act_on_fleet(given);
	status = given->undo ? mori_setup_find_any_nics(setup) : mori_setup_find_nics(setup);
	if (status)
		return status;
	if (given->env)
		return mori_setup_print_env(setup);
	if (geteuid() && setup->target.node.live && !setup->dry_run &&
	    (given->undo || setup->reading.count))
		return run_as_root(setup, given->undo, argc, argv);
	return given->undo ? mori_setup_undo(setup) : mori_setup_change(setup);
}

static void start(struct mori_setup *setup)
{
	/* Jobs of every user read the class that is recorded, whatever root's umask. */
	umask(022);
	setup->out =
		json_pack("{sisssns{}s[]s[]s[]s[]s[]}", "schema", SCHEMA, "result", "refused",
			  "profile", "env", "steps", "remarks", "errors", "resets", "findings");
}

static int serve(struct mori_channel *agent, json_t *request)
{
	struct mori_setup setup = { &mori_setup_printer, .json = true };
	int status;

	start(&setup);
	status = mori_setup_serve(&setup, agent, request);
	mori_setup_free(&setup);
	return status;
}

static int run_setup(int argc, char **argv)
{
	static const struct argp_child children[] = { { &mori_target_argp },
						      { &mori_login_targets_argp },
						      { 0 } };
	static const struct argp argp = {
		variable_option, parse, "[PEER...]",
		"Give the fabric NICs a lossless class for RoCE, and turn DCQCN on. Only what differs "
		"is changed; it is read back, and a failure is rolled back. With PEERs, those nodes are changed and no others, one of them first.\v"
		"Examples:\n"
		"  mori setup --dry-run            show the plan\n"
		"  sudo mori setup --persist       apply it, now and at each boot\n"
		"  sudo mori setup --undo          take it back\n"
		"  source $(mori setup --path)     apply it, and export SL and TC\n"
		"  eval \"$(mori setup --env)\"      only export them\n"
		"  mori setup 'node[01-64]'        a cluster, by ssh\n",
		children
	};
	struct arguments given = { .setup.printer = &mori_setup_printer };
	struct mori_setup *setup = &given.setup;
	double wait = -1;
	const struct mori_option table[] = {
		{ "dry-run", NULL, "Print the plan, and change nothing", .flag = &setup->dry_run },
		{ "undo", NULL,
		  "Restore the state before the last run that changed something, boot unit included",
		  .flag = &given.undo },
		{ "persist", NULL, "Also install a systemd unit that does this at boot",
		  .flag = &setup->persist },
		{ "env", NULL, "Only print the exports for jobs", .flag = &given.env },
		{ "path", NULL, "Print the path of a script that applies and exports",
		  .flag = &given.path },
		{ "force", NULL,
		  "Go on although the NICs are in use, lldpad runs, mlx5 firmware owns the QoS, a bnxt may have QoS that cannot be read, --persist drops NICs from the boot unit, or an unfinished run cannot be undone",
		  .flag = &setup->force },
		{ "wait", "SECONDS",
		  "Wait this long for the NICs to come up, for flapped links to return (60), and for another run to end",
		  .real = &wait, .max = MAX_WAIT_SECONDS },
		{ "json", NULL, "Print one JSON object", .flag = &setup->json },
		{ "at-once", "N",
		  "After the first few nodes, change up to N at a time (default: 16)",
		  .integer = &given.at_once, .min = 1, .max = MAX_AT_ONCE,
		  .group = MORI_HELP_PEER },
		{ "run", "ID",
		  "With --undo, the run to take back (default: the last one on these nodes)",
		  .text = &given.run },
		{ 0 },
	};
	struct mori_run run;
	int status;

	/* An agent starts this, with root, for each request of a fleet run. */
	if (argc == 2 && mori_same(argv[1], "--serve") && !isatty(STDIN_FILENO))
		return mori_worker_run(serve);
	mori_parse_options(&argp, table, argc, argv, &given);
	setup->wait_given = wait >= 0;
	setup->wait_seconds = MAX(wait, 0);
	start(setup);
	status = act(&given, argc, argv);
	if (setup->finished) {
		mori_setup_final_run(setup, &run);
		status = mori_print_setup_verdict(setup, &run, status);
		mori_run_free(&run);
	}
	if (!status && (given.env || given.path))
		mori_json_set_text(setup->out, "result", "unchanged");
	if (setup->json)
		mori_print_setup_json(setup);
	mori_setup_free(setup);
	mori_hosts_free(&given.targets.hosts);
	return status;
}

const struct mori_subcommand mori_setup_command = {
	"setup", "Give the fabric NICs a lossless class and DCQCN, with a plan and an undo",
	run_setup
};
