#include "cli/remote/peer.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cli/remote/agent.h"
#include "cli/util/command.h"
#include "cli/util/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"

/* A working agent gives a sign of life far more often than this. */
#define SILENCE_SECONDS 20
/* No request takes this long unless a driver has hung. */
#define REQUEST_SECONDS 120
#define FAREWELL_SECONDS 5
#define MAX_NAME_LENGTH 320

enum {
	OPTION_REMOTE_EXEC = 0x200,
	OPTION_TOKEN,
	OPTION_LISTEN,
};

static const struct argp_option reach_options[] = {
	{ "remote-exec", OPTION_REMOTE_EXEC, "CMD", 0,
	  "Put CMD before the remote command, such as 'docker exec -i NAME'", MORI_HELP_PEER },
	{ "listen", OPTION_LISTEN, "[ADDRESS][:PORT]", OPTION_ARG_OPTIONAL,
	  "Where there is no ssh: wait for the other side, and print what to run there" },
	{ "token", OPTION_TOKEN, "TOKEN", 0,
	  "Reach the peer at its --listen, not by ssh (default: MORI_TOKEN)" },
	{ 0 },
};

static error_t parse_reach(int key, char *value, struct argp_state *state)
{
	struct mori_reach *reach = state->input;

	switch (key) {
	case OPTION_REMOTE_EXEC:
		reach->remote_exec = value;
		break;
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

const struct argp mori_reach_argp = { reach_options, parse_reach };

const char *mori_peer_name_problem(const char *destination)
{
	if (!*destination)
		return "it is empty";
	if (*destination == '-' || strstr(destination, "@-"))
		return "it starts with '-'";
	if (strlen(destination) > MAX_NAME_LENGTH)
		return "it is too long";
	/* ssh hands the name to a shell in ProxyCommand and Match exec. */
	if (destination[strspn(destination, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
					    "0123456789.-_@:%[]/+")])
		return "it has a character that no host name has";
	return NULL;
}

void mori_peer_lose(struct mori_peer *peer, const char *fix, const char *format, ...)
{
	if (peer->error)
		return;
	peer->error = mori_make_printable(MORI_FORMAT_ARGUMENTS(format));
	peer->fix = mori_format("%s", fix);
	mori_peer_hang_up(peer);
}

void mori_peer_lose_to(struct mori_peer *peer, int err, const char *when)
{
	char *words;

	if (err == -ETIMEDOUT && mori_deadline_passed(peer->deadline)) {
		mori_peer_lose(peer, "raise --timeout", "the deadline passed %s", when);
	} else if (err == -ETIMEDOUT) {
		mori_peer_lose(peer,
			       "see whether it is up, and whether 'sudo dmesg' there shows a hang",
			       "it stopped answering %s", when);
	} else if (err == -EBADMSG || err == -EMSGSIZE) {
		mori_peer_lose(peer, "see that nothing else there writes to the connection",
			       "it sent something that is no answer %s", when);
	} else {
		if (peer->child)
			mori_child_wait(peer->child, mori_deadline_in(1));
		words = peer->child ? mori_child_last_words(peer->child) : NULL;
		mori_peer_lose(peer,
			       "see whether it is up, and what ended mori there ('sudo dmesg')",
			       "the connection was lost %s%s%s", when, words && *words ? ": " : "",
			       words ? words : "");
		free(words);
	}
}

static struct mori_peer *make_peer(const char *name, int64_t deadline)
{
	struct mori_peer *peer = mori_alloc(1, sizeof(*peer));

	*peer = (struct mori_peer){ mori_make_printable(mori_format("%s", name)),
				    .channel = { -1, -1 }, .deadline = deadline };
	return peer;
}

void mori_peer_check_banner(struct mori_peer *peer, const char *line)
{
	if (!mori_starts_with(line, MORI_BANNER))
		mori_peer_lose_to(peer, -EBADMSG, "before it greeted");
	else if (strcmp(line + strlen(MORI_BANNER), mori_build_id))
		mori_peer_lose(peer, "run the same build of mori on both sides",
			       "its mori is another build (%.16s, and this one is %s)",
			       line + strlen(MORI_BANNER), mori_build_id);
}

static void expect_banner(struct mori_peer *peer)
{
	char *line = NULL;
	int err = mori_channel_read_line(&peer->channel, &line,
					 MIN(peer->deadline, mori_deadline_in(SILENCE_SECONDS)));

	if (err)
		mori_peer_lose_to(peer, err, "before it greeted");
	else
		mori_peer_check_banner(peer, line);
	free(line);
}

/* Returns the far end, or -1. */
static int open_pair(struct mori_peer *peer)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) {
		mori_peer_lose(peer, "raise 'ulimit -n'", "no socket could be made for it: %m");
		return -1;
	}
	peer->channel = mori_channel_open(ends[0], ends[0]);
	return ends[1];
}

void mori_peer_spawn(struct mori_peer *peer, const char *const *argv, bool as_invoker)
{
	struct mori_child_options options = { open_pair(peer), as_invoker };

	if (options.stream < 0)
		return;
	peer->child = mori_child_start(argv, &options);
	close(options.stream);
}

static void *serve_here(void *argument)
{
	int fd = (int)(intptr_t)argument;

	mori_agent_serve(fd, fd, MORI_AGENT_THREAD);
	close(fd);
	return NULL;
}

static void start_thread(struct mori_peer *peer)
{
	int far = open_pair(peer);

	if (far < 0)
		return;
	peer->is_thread = !pthread_create(&peer->thread, NULL, serve_here, (void *)(intptr_t)far);
	if (!peer->is_thread)
		close(far);
	expect_banner(peer);
}

/* The stream ends when the agent has let go of its NICs, so the next run finds them free. */
static bool await_end(struct mori_peer *peer)
{
	int64_t deadline = mori_deadline_in(peer->error ? 0.2 : FAREWELL_SECONDS);
	char *line;
	int err;

	while (!(err = mori_channel_read_line(&peer->channel, &line, deadline))) {
		free(line);
		if (mori_deadline_passed(deadline))
			return false;
	}
	if (peer->child)
		mori_child_wait(peer->child, deadline);
	return err == -ECONNRESET;
}

static void disconnect(struct mori_peer *peer)
{
	bool ended;

	mori_peer_hang_up(peer);
	ended = peer->channel.in >= 0 && await_end(peer);
	if (peer->is_thread && ended)
		pthread_join(peer->thread, NULL);
	else if (peer->is_thread && peer->channel.in >= 0)
		pthread_detach(peer->thread);
	mori_child_free(peer->child);
	if (peer->channel.in >= 0)
		close(peer->channel.in);
	mori_channel_free(&peer->channel);
	peer->child = NULL;
	peer->channel = (struct mori_channel){ -1, -1 };
}

static bool is_here(const char *destination, const struct mori_reach *reach)
{
	return !destination || (!reach->token && !strcmp(destination, "localhost"));
}

struct mori_peer *mori_peer_open(const char *destination, const struct mori_reach *reach)
{
	struct mori_peer *peer =
		make_peer(destination ? destination : "localhost", reach->deadline);
	const char *problem = mori_peer_name_problem(peer->name);

	if (problem)
		mori_peer_lose(peer, "give a host name or address", "that is no host: %s", problem);
	else if (is_here(destination, reach) && !(destination && reach->remote_exec))
		start_thread(peer);
	else if (reach->token)
		mori_peer_by_token(peer, reach);
	else
		mori_peer_by_ssh(peer, reach);
	/* Thousands of hosts may be unreachable, and each would keep two descriptors. */
	if (peer->error)
		disconnect(peer);
	return peer;
}

struct mori_peer *mori_peer_adopt(const char *name, int fd, int64_t deadline)
{
	struct mori_peer *peer = make_peer(name, deadline);

	if (fd < 0)
		return peer;
	peer->channel = mori_channel_open(fd, fd);
	expect_banner(peer);
	return peer;
}

void mori_peer_become(struct mori_peer *peer, const char *const *arguments)
{
	json_t *request = json_object(), *words = mori_json_add_array(request, "arguments");

	for (; *arguments; arguments++)
		json_array_append_new(words, mori_json_new_text(*arguments));
	json_object_set_new(request, "env", mori_node_job_env());
	json_decref(mori_peer_call(peer, "become", request));
	/* The command waits for this, so that nothing it writes is read along with the answer. */
	if (!peer->error)
		mori_channel_write(&peer->channel, "\n", 1, peer->deadline);
}

struct mori_peer *mori_peer_start(const char *destination, const struct mori_reach *reach,
				  const char *const *arguments)
{
	struct mori_peer *peer;

	if (is_here(destination, reach) && !reach->remote_exec) {
		peer = make_peer("localhost", reach->deadline);
		mori_peer_spawn(peer, (const char *[]){ "/proc/self/exe", "agent", NULL }, false);
		expect_banner(peer);
	} else {
		peer = mori_peer_open(destination, reach);
	}
	mori_peer_become(peer, arguments);
	return peer;
}

void mori_peer_ask(struct mori_peer *peer, const char *operation, json_t *arguments)
{
	json_t *request = arguments ? arguments : json_object();
	int err;

	mori_json_set_text(request, "do", operation);
	mori_json_set_real(request, "seconds_left", (peer->deadline - mori_now()) / 1e9);
	if (peer->error)
		err = 0;
	else if (mori_deadline_passed(peer->deadline))
		err = -ETIMEDOUT;
	else
		err = mori_channel_send(&peer->channel, request,
					MIN(peer->deadline, mori_deadline_in(SILENCE_SECONDS)));
	if (err)
		mori_peer_lose_to(peer, err, "during the run");
	json_decref(request);
}

json_t *mori_peer_answer(struct mori_peer *peer)
{
	int64_t limit = MIN(peer->deadline, mori_deadline_in(REQUEST_SECONDS));
	json_t *answer = NULL;
	int err = -EAGAIN;

	if (peer->error)
		return NULL;
	while (err == -EAGAIN)
		err = mori_deadline_passed(limit)
			      ? -ETIMEDOUT
			      : mori_channel_receive(&peer->channel, &answer,
						     MIN(limit, mori_deadline_in(SILENCE_SECONDS)));
	if (err) {
		mori_peer_lose_to(peer, err, "during the run");
	} else if (mori_json(answer, "refused")) {
		mori_peer_lose(peer, "install the same version of mori on both sides",
			       "it refused a request: %s", mori_json_text(answer, "refused", "?"));
		json_decref(answer);
	}
	return peer->error ? NULL : answer;
}

json_t *mori_peer_call(struct mori_peer *peer, const char *operation, json_t *arguments)
{
	mori_peer_ask(peer, operation, arguments);
	return mori_peer_answer(peer);
}

void mori_peer_hang_up(struct mori_peer *peer)
{
	if (peer->channel.out >= 0)
		shutdown(peer->channel.out, SHUT_WR);
}

void mori_peer_close(struct mori_peer *peer)
{
	if (!peer)
		return;
	disconnect(peer);
	free(peer->name);
	free(peer->error);
	free(peer->fix);
	free(peer);
}
