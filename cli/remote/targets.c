#include "cli/remote/targets.h"

#include <stdlib.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "runtime/base/env.h"

enum {
	OPTION_REMOTE_EXEC = 0x200,
	OPTION_TOKEN,
	OPTION_LISTEN,
	OPTION_HOSTS = 0x280,
};

static const struct argp_option token_options[] = {
	{ "listen", OPTION_LISTEN, "[ADDRESS][:PORT]", OPTION_ARG_OPTIONAL,
	  "Where there is no ssh: wait for the other node, and print what to run there",
	  MORI_HELP_PEER },
	{ "token", OPTION_TOKEN, "TOKEN", 0,
	  "Reach the peer at its --listen, not by ssh (default: MORI_TOKEN)" },
	{ 0 },
};

static error_t parse_token(int key, char *value, struct argp_state *state)
{
	struct mori_reach *reach = state->input;

	switch (key) {
	case OPTION_TOKEN:
		if (!*value)
			mori_usage_error(state, "--token is empty");
		reach->token = value;
		break;
	case OPTION_LISTEN:
		reach->listen = value ? value : "";
		break;
	case ARGP_KEY_END:
		if (reach->remote_exec && (reach->token || reach->listen))
			mori_usage_error(state,
					 "--remote-exec is for ssh, which --listen and --token "
					 "do without");
		if (!reach->token && !reach->remote_exec)
			reach->token = mori_env_text("MORI_TOKEN");
		break;
	default:
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

static const struct argp token_argp = { token_options, parse_token };

static const struct argp_option options[] = {
	{ 0, 0, 0, 0, "Peers:", MORI_HELP_PEER },
	{ "hosts", OPTION_HOSTS, "FILE", 0,
	  "Take the nodes, and only those, from FILE, such as an MPI host file" },
	{ "remote-exec", OPTION_REMOTE_EXEC, "CMD", 0,
	  "Put CMD before the remote command, such as 'docker exec -i NAME'" },
	{ 0 },
};

/* Mistakes that ssh would take for a host: it reads 8 as the address 0.0.0.8. */
static void refuse_mistyped_peer(struct argp_state *state, const char *peer)
{
	const char *suffix = strrchr(peer, '.');

	if (*peer && !peer[strspn(peer, "0123456789")])
		mori_usage_error(state,
				 "'%s' is a number, and no peer; is an option missing before it?",
				 peer);
	if ((strchr(peer, '/') ||
	     (suffix && mori_list_has(".json,.txt,.conf,.log,.out", suffix))) &&
	    !access(peer, F_OK))
		mori_usage_error(
			state,
			"'%s' is a file, and no peer; it goes after an option, such as --hosts or --from",
			peer);
}

static void read_arguments(struct argp_state *state, struct mori_targets *targets)
{
	targets->hosts.with_ports = targets->reach.token;
	for (int i = 0; i < targets->argument_count; i++) {
		const struct mori_target_argument *argument = &targets->arguments[i];
		char *problem =
			argument->is_file ? NULL : mori_hosts_add(&targets->hosts, argument->text);
		int status =
			argument->is_file ? mori_hosts_load(&targets->hosts, argument->text) : 0;

		if (problem)
			mori_usage_error(state, "%s", problem);
		if (status)
			exit(status);
		targets->from_file |= argument->is_file;
	}
	free(targets->arguments);
	targets->arguments = NULL;
	if (targets->reach.listen && targets->hosts.count)
		mori_usage_error(
			state,
			"--listen waits for the other node and takes no peer; an address goes after '=', as in --listen=:18520");
	if (targets->reach.remote_exec && !targets->hosts.count)
		mori_usage_error(state, "--remote-exec needs a peer");
}

static error_t parse(int key, char *value, struct argp_state *state)
{
	struct mori_targets *targets = state->input;

	switch (key) {
	case OPTION_REMOTE_EXEC:
		targets->reach.remote_exec = value;
		break;
	case ARGP_KEY_ARG:
	case OPTION_HOSTS:
		if (key == ARGP_KEY_ARG)
			refuse_mistyped_peer(state, value);
		targets->arguments = mori_grow(targets->arguments, targets->argument_count,
					       sizeof(*targets->arguments));
		targets->arguments[targets->argument_count++] =
			(struct mori_target_argument){ value, key == OPTION_HOSTS };
		break;
	case ARGP_KEY_END:
		read_arguments(state, targets);
		break;
	default:
		return ARGP_ERR_UNKNOWN;
	}
	return 0;
}

static error_t parse_with_token(int key, char *value, struct argp_state *state)
{
	if (key == ARGP_KEY_INIT)
		state->child_inputs[0] = &((struct mori_targets *)state->input)->reach;
	return parse(key, value, state);
}

static const struct argp_child children[] = { { &token_argp }, { 0 } };
const struct argp mori_targets_argp = { options, parse_with_token, .children = children };
const struct argp mori_login_targets_argp = { options, parse };
