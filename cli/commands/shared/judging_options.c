/* The options that check and diagnose share; setup takes those that choose the node. */
#include <sys/stat.h>
#include <unistd.h>

#include "cli/collect/lldp.h"
#include "cli/commands/shared/judging.h"

enum {
	OPTION_DEVICES = 0x100,
	OPTION_CONFIG,
	OPTION_ROOT,
	OPTION_LIVE,
	OPTION_LLDP,
	OPTION_ONLY,
	OPTION_SKIP,
	OPTION_REQUIRE,
	OPTION_FAIL_ON,
	OPTION_STRICT,
	OPTION_JSON,
	OPTION_FORMAT,
	OPTION_SAVE,
	OPTION_FROM,
	OPTION_BASELINE,
};

static const struct argp_option target_options[] = {
	{ 0, 0, 0, 0, "The node:", MORI_HELP_NODE },
	{ "devices", OPTION_DEVICES, "LIST", 0,
	  "The fabric NICs, as a,b or, for all but some, ^a,b (default: MORI_RDMA_DEVICES, else "
	  "those nearest to the GPUs)" },
	{ "config", OPTION_CONFIG, "FILE", 0,
	  "The profile (default: MORI_QOS_CONFIG, ~/.mori/mori.conf or /etc/mori/mori.conf)" },
	{ "root", OPTION_ROOT, "DIR", 0, "Work on the machine whose files are under DIR" },
	{ "live", OPTION_LIVE, 0, 0, "With --root, use netlink and the installed vendor tools" },
	{ 0 },
};

static const char *resolve_root(const char *given)
{
	static char root[PATH_MAX];
	struct stat status;

	if (!realpath(given, root) || stat(root, &status) || !S_ISDIR(status.st_mode)) {
		mori_complain("--root %s is not a folder that can be read", given);
		exit(MORI_EXIT_INCOMPLETE);
	}
	return root;
}

static error_t parse_target(int key, char *value, struct argp_state *state)
{
	struct mori_target *target = state->input;

	switch (key) {
	case ARGP_KEY_INIT:
		target->node.root = "";
		break;
	case OPTION_DEVICES:
		if (!value[strspn(value, ",^ \t")])
			mori_usage_error(state, "--devices names no NIC");
		target->node.devices = value;
		break;
	case OPTION_CONFIG:
		target->config = value;
		break;
	case OPTION_ROOT:
		target->node.root = resolve_root(value);
		break;
	case OPTION_LIVE:
		target->node.live = true;
		break;
	case ARGP_KEY_END:
		target->node.live |= !*target->node.root;
		break;
	default:
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

const struct argp mori_target_argp = { target_options, parse_target };

static const struct argp_option judging_options[] = {
	{ "lldp", OPTION_LLDP, "SECONDS", OPTION_ARG_OPTIONAL,
	  "Listen up to SECONDS (default: 35) for each NIC's switch and port, unless lldpd knows them",
	  MORI_HELP_NODE },
	{ 0, 0, 0, 0, "The verdict:", MORI_HELP_VERDICT },
	{ "only", OPTION_ONLY, "PATTERN", 0, "Judge only these rules, such as qos,nic.*" },
	{ "skip", OPTION_SKIP, "PATTERN", 0, "Leave these rules out" },
	{ "require", OPTION_REQUIRE, "PATTERN", 0, "Exit 2 if one of these rules is unknown" },
	{ "fail-on", OPTION_FAIL_ON, "PATTERN", 0, "Take a warning of these rules for a failure" },
	{ "strict", OPTION_STRICT, 0, 0, "Exit 1 on a warning or an unknown too" },
	{ 0, 0, 0, 0, "Snapshots:", MORI_HELP_SNAPSHOTS },
	{ "save", OPTION_SAVE, "FILE", 0, "Also save the facts as a snapshot" },
	{ "from", OPTION_FROM, "SNAPSHOT...", 0,
	  "Judge snapshots, or those in a folder, instead of this node; several are compared" },
	{ "baseline", OPTION_BASELINE, "SNAPSHOT", 0,
	  "Report the versions and settings that changed since SNAPSHOT, and rails that lost over 10%" },
	{ 0, 0, 0, 0, "Output:", MORI_HELP_OUTPUT },
	{ "json", OPTION_JSON, 0, 0, "The same as --format json" },
	{ "format", OPTION_FORMAT, "FORMAT", 0, "text (default), json, prometheus, html or line" },
	{ "output", 'o', "FILE", 0,
	  "Write the report to FILE; .json, .html and .prom choose the format" },
	{ 0 },
};

/* A pattern that matches nothing would pass a node without judging it. */
static void add_patterns(struct argp_state *state, const char *option, const char *value,
			 const char **patterns)
{
	char *stray = mori_pattern_without_rule(value);

	if (stray || !value[strspn(value, ", \t")])
		mori_usage_error(state,
				 "%s '%s' matches no rule; 'mori diagnose --rules' lists them",
				 option, stray ? stray : value);
	*patterns = *patterns ? mori_format("%s,%s", *patterns, value) : value;
}

static const struct mori_output_format *find_format(struct argp_state *state, const char *name)
{
	MORI_AUTO_TEXT struct mori_text names = { 0 };

	for (const struct mori_output_format *format = mori_output_formats; format->name;
	     format++) {
		if (!strcmp(name, format->name))
			return format;
		mori_text_item(&names, ", ", "%s", format->name);
	}
	mori_usage_error(state, "--format is '%s'; expected one of %s", name, names.data);
}

static void take_format_from_name(struct mori_judging *options)
{
	const char *suffix = options->output ? strrchr(options->output, '.') : NULL;

	for (const struct mori_output_format *format = mori_output_formats; format->name;
	     format++) {
		if (!options->format_given && mori_same(suffix, format->suffix)) {
			options->format = format;
			options->format_given = true;
		}
	}
}

static void add_snapshot(struct mori_judging *options, const char *path)
{
	options->snapshots = mori_grow(options->snapshots, options->snapshot_count, sizeof(char *));
	options->snapshots[options->snapshot_count++] = path;
	options->from = options->snapshots[0];
}

static double read_lldp_seconds(struct argp_state *state, const char *value)
{
	const char *next = state->next < state->argc ? state->argv[state->next] : "";
	long seconds = MORI_LLDP_SECONDS;

	/* argp takes an optional value only after '=', and a number would pass for a peer. */
	if (!value && *next && !next[strspn(next, "0123456789")])
		value = state->argv[state->next++];
	if (value && mori_parse_long(value, 1, MORI_LLDP_MAX_SECONDS, &seconds))
		mori_usage_error(state, "--lldp is '%s'; expected whole seconds, from 1 to %d",
				 value, MORI_LLDP_MAX_SECONDS);
	return (double)seconds;
}

static error_t parse_judging(int key, char *value, struct argp_state *state)
{
	struct mori_judging *options = state->input;

	switch (key) {
	case ARGP_KEY_INIT:
		state->child_inputs[0] = &options->target;
		options->format = &mori_output_formats[0];
		break;
	case OPTION_LLDP:
		options->target.node.lldp_seconds = read_lldp_seconds(state, value);
		break;
	case OPTION_ONLY:
		add_patterns(state, "--only", value, &options->filter.only);
		break;
	case OPTION_SKIP:
		add_patterns(state, "--skip", value, &options->filter.skip);
		break;
	case OPTION_REQUIRE:
		add_patterns(state, "--require", value, &options->require);
		break;
	case OPTION_FAIL_ON:
		add_patterns(state, "--fail-on", value, &options->filter.fail_on);
		break;
	case OPTION_STRICT:
		options->filter.strict = true;
		break;
	case OPTION_JSON:
	case OPTION_FORMAT:
		options->format_given = true;
		options->format = find_format(state, key == OPTION_JSON ? "json" : value);
		break;
	case 'o':
		options->output = strcmp(value, "-") ? value : NULL;
		break;
	case OPTION_SAVE:
		options->save = value;
		break;
	case OPTION_FROM:
		add_snapshot(options, value);
		/* The rest of a glob. A word that is no file is left to be refused as a peer. */
		while (state->next < state->argc && state->argv[state->next][0] != '-' &&
		       !access(state->argv[state->next], F_OK))
			add_snapshot(options, state->argv[state->next++]);
		break;
	case OPTION_BASELINE:
		options->baseline = value;
		break;
	case ARGP_KEY_END:
		take_format_from_name(options);
		if (options->from && (*options->target.node.root || options->target.node.devices))
			mori_usage_error(state,
					 "--from judges a snapshot as it was taken, so it does "
					 "not go with --root or --devices");
		if (options->target.node.lldp_seconds > 0 &&
		    (options->from || !options->target.node.live))
			mori_usage_error(
				state,
				"--lldp listens on a running node, so it does not go with --from, or with --root without --live");
		break;
	default:
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

static const struct argp_child judging_children[] = { { &mori_target_argp }, { 0 } };
const struct argp mori_judging_argp = { judging_options, parse_judging,
					.children = judging_children };
