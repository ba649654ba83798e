/*
 * The agent's part in a fleet setup. Each request goes to a `mori setup --serve` of its own, which
 * can have root, and which outlives the agent and its connection.
 */
#include <errno.h>
#include <unistd.h>

#include "cli/remote/agent.h"
#include "cli/util/lines.h"
#include "common/subprocess.h"
#include "runtime/base/clock.h"

#define SEND_SECONDS 20
#define EXIT_SECONDS 5
#define LOOK_AGAIN_SECONDS 0.02

struct server {
	struct mori_channel channel;
	struct mori_child *child;
	bool through_sudo;
};

static int start_server(struct server *server, const json_t *request)
{
	struct mori_child_options options = { 0 };
	MORI_AUTO_FREE char *libraries = NULL;
	char program[PATH_MAX];
	const char *argv[8] = { 0 }, **next = argv;
	int err;

	if (!realpath("/proc/self/exe", program))
		return -errno;
	if (server->through_sudo) {
		*next++ = "sudo";
		*next++ = "-n";
	}
	/* sudo drops the path of the libraries that came with a copy. */
	if (server->through_sudo && mori_json_true(request, "is_copy") &&
	    getenv("LD_LIBRARY_PATH")) {
		libraries = mori_format("LD_LIBRARY_PATH=%s", getenv("LD_LIBRARY_PATH"));
		*next++ = "env";
		*next++ = libraries;
	}
	*next++ = program;
	*next++ = "setup";
	*next = "--serve";
	options.stream = mori_channel_open_pair(&server->channel);
	if (options.stream < 0)
		return options.stream;
	err = mori_child_start(argv, &options, &server->child);
	close(options.stream);
	return err;
}

/* New JSON; or NULL if the server ends without a reply, or nobody waits for one any more. */
static json_t *await_reply(struct mori_agent *agent, struct server *server)
{
	MORI_AUTO_JSON json_t *stop = json_pack("{ss}", "do", "stop");
	json_t *reply = NULL;

	while (!mori_deadline_passed(agent->deadline)) {
		int err = mori_channel_receive(&server->channel, &reply,
					       mori_deadline_in(LOOK_AGAIN_SECONDS));

		/* sudo's PAM modules may print lines of their own. */
		if (err != -ETIMEDOUT && err != -EAGAIN && err != -EBADMSG)
			break;
		err = mori_agent_await_stop(agent, 0);
		if (!err)
			mori_channel_send(&server->channel, stop, mori_deadline_in(SEND_SECONDS));
		else if (err != -ETIMEDOUT)
			break;
	}
	return reply;
}

static void explain_silence(const struct server *server, int status, const char *lines,
			    json_t *reply)
{
	if (status > MORI_CHILD_SIGNALED)
		mori_json_set_format(reply, "failure", "its mori setup ended with signal %d",
				     status - MORI_CHILD_SIGNALED);
	else if (server->through_sudo)
		mori_json_set_format(
			reply, "failure",
			"setup needs root, and 'sudo -n' failed there: %s; log in as root "
			"(SSH_USER=root), or allow sudo without a password",
			*lines ? lines : "it gave no reason");
	else
		mori_json_set_format(reply, "failure", "its mori setup ended without an answer%s%s",
				     *lines ? ": " : "", lines);
	mori_json_set_bool(reply, "lacks_root", server->through_sudo && status == 1);
}

/* needs_root, is_copy, and the server's own keys -> the server's reply and its stderr, or failure
 */
const char *mori_agent_run_setup(struct mori_agent *agent, const json_t *request, json_t *reply)
{
	struct server server = { { -1, -1 },
				 .through_sudo =
					 geteuid() && mori_json_true(request, "needs_root") };
	MORI_AUTO_FREE char *output = NULL, *lines = NULL;
	MORI_AUTO_JSON json_t *answer = NULL;
	int err, status;

	if (!mori_agent_is_logged_in(agent))
		return "a token is not enough to change this node; setup needs ssh";
	err = start_server(&server, request);
	if (!err && !mori_channel_send(&server.channel, request, mori_deadline_in(SEND_SECONDS)))
		answer = await_reply(agent, &server);
	mori_channel_close(&server.channel);
	/* It holds the node's lock until it has ended. */
	status = mori_child_wait(server.child, mori_deadline_in(EXIT_SECONDS));
	output = mori_child_output(server.child);
	lines = err ? mori_format("%s", strerror(-err)) : mori_last_lines(output);
	mori_child_free(server.child);
	if (answer)
		json_object_update(reply, answer);
	else
		explain_silence(&server, err ? 1 : status, lines, reply);
	mori_json_set_text(reply, "stderr", lines);
	return NULL;
}
