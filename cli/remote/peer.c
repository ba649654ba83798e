#include "cli/remote/peer.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cli/util/hosts.h"
#include "cli/util/invoker.h"
#include "cli/util/lines.h"
#include "runtime/base/clock.h"

/* A working agent sends keepalives far more often than this. */
#define KEEPALIVE_TIMEOUT 20
/* No request takes this long unless a driver has hung. */
#define REQUEST_SECONDS 120
#define CLOSE_SECONDS 5
#define LOOK_AGAIN_SECONDS 0.1

void mori_peer_lose(struct mori_peer *peer, const char *fix, const char *format, ...)
{
	if (peer->error)
		return;
	peer->error = mori_make_printable(MORI_FORMAT_ARGUMENTS(format));
	peer->fix = mori_format("%s", fix);
	mori_peer_hang_up(peer);
}

char *mori_peer_last_lines(const struct mori_peer *peer)
{
	MORI_AUTO_FREE char *output = mori_child_output(peer->child);

	return mori_last_lines(output);
}

void mori_peer_lose_to(struct mori_peer *peer, int err, const char *when)
{
	MORI_AUTO_FREE char *lines = NULL;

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
		mori_child_wait(peer->child, mori_deadline_in(1));
		lines = mori_peer_last_lines(peer);
		mori_peer_lose(peer,
			       "see whether it is up, and what ended mori there ('sudo dmesg')",
			       "the connection was lost %s%s%s", when, *lines ? ": " : "", lines);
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
		mori_peer_lose_to(peer, -EBADMSG, "before its banner");
	else if (strcmp(line + strlen(MORI_BANNER), mori_build_id))
		mori_peer_lose(peer, "run the same build of mori on both nodes",
			       "its mori is another build (%.16s, and this one is %s)",
			       line + strlen(MORI_BANNER), mori_build_id);
}

static void expect_banner(struct mori_peer *peer)
{
	MORI_AUTO_FREE char *line = NULL;
	int err = mori_channel_read_line(&peer->channel, &line,
					 MIN(peer->deadline, mori_deadline_in(KEEPALIVE_TIMEOUT)));

	if (err)
		mori_peer_lose_to(peer, err, "before its banner");
	else
		mori_peer_check_banner(peer, line);
}

/* Returns the agent's socket, or -errno. */
static int open_pair(struct mori_peer *peer)
{
	int fd = mori_channel_open_pair(&peer->channel);

	if (fd < 0)
		mori_peer_lose(peer, "raise 'ulimit -n'", "socketpair: %s", strerror(-fd));
	return fd;
}

/* ssh stays in our process group so that it can prompt, and so gets the terminal's signals too. */
void mori_peer_spawn(struct mori_peer *peer, const char *const *argv,
		     const struct mori_reach *reach, bool as_invoker)
{
	struct mori_child_options options = { open_pair(peer), .dies_with_mori = true,
					      .outlives_interrupts = reach->handles_signals };
	struct mori_invoker *invoker;
	int err;

	if (options.stream < 0)
		return;
	invoker = as_invoker ? mori_invoker_find() : NULL;
	if (invoker) {
		options.user = &invoker->user;
		options.variables = invoker->variables;
	}
	err = mori_child_start(argv, &options, &peer->child);
	if (err)
		mori_peer_lose(peer, "install ssh here; or run 'mori check --listen' there",
			       "it was not reached: %s: it is not installed, or cannot be run: %s",
			       argv[0], strerror(-err));
	close(options.stream);
	mori_invoker_free(invoker);
}

struct agent_thread {
	int fd;
	const struct mori_agent_service *service;
};

static void *run_agent_thread(void *argument)
{
	struct agent_thread *thread = argument;

	mori_agent_serve(thread->fd, thread->fd, MORI_AGENT_THREAD, thread->service);
	close(thread->fd);
	free(thread);
	return NULL;
}

static void start_thread(struct mori_peer *peer, const struct mori_agent_service *service)
{
	struct agent_thread *thread;
	int fd = open_pair(peer);

	if (fd < 0)
		return;
	thread = mori_alloc(1, sizeof(*thread));
	*thread = (struct agent_thread){ fd, service };
	peer->is_local = !pthread_create(&peer->thread, NULL, run_agent_thread, thread);
	if (!peer->is_local) {
		close(fd);
		free(thread);
	}
	expect_banner(peer);
}

static void start_child(struct mori_peer *peer, const struct mori_reach *reach)
{
	mori_peer_spawn(peer, (const char *[]){ "/proc/self/exe", "agent", NULL }, reach, false);
	peer->is_local = peer->child;
	if (!peer->error)
		expect_banner(peer);
}

/* The stream ends when the agent has let go of its NICs, so the next run finds them free. */
static bool await_end(struct mori_peer *peer)
{
	int64_t deadline = mori_deadline_in(peer->error ? 0.2 : CLOSE_SECONDS);
	char *line;
	int err;

	while (!(err = mori_channel_read_line(&peer->channel, &line, deadline))) {
		free(line);
		if (mori_deadline_passed(deadline))
			return false;
	}
	mori_child_wait(peer->child, deadline);
	return err == -ECONNRESET;
}

static void disconnect(struct mori_peer *peer)
{
	bool is_thread = peer->is_local && !peer->child, ended;

	mori_peer_hang_up(peer);
	ended = peer->channel.in >= 0 && await_end(peer);
	if (is_thread && ended)
		pthread_join(peer->thread, NULL);
	else if (is_thread && peer->channel.in >= 0)
		pthread_detach(peer->thread);
	mori_child_free(peer->child);
	peer->child = NULL;
	mori_channel_close(&peer->channel);
}

struct mori_peer *mori_peer_open(const char *destination, const struct mori_reach *reach)
{
	struct mori_peer *peer =
		make_peer(destination ? destination : "localhost", reach->deadline);
	const char *problem = mori_host_name_problem(peer->name);
	bool local = !destination ||
		     (!reach->token && !reach->remote_exec && !strcmp(destination, "localhost"));

	if (problem)
		mori_peer_lose(peer, "give a host name or address", "that is no host: %s", problem);
	else if (local && reach->forks_local_agent)
		start_child(peer, reach);
	else if (local)
		start_thread(peer, reach->service);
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

void mori_peer_request(struct mori_peer *peer, const char *operation, json_t *arguments)
{
	MORI_AUTO_JSON json_t *request = arguments ? arguments : json_object();
	int err = -ETIMEDOUT;

	if (peer->error)
		return;
	mori_json_set_text(request, "do", operation);
	mori_json_set_real(request, "seconds_left", (peer->deadline - mori_now()) / 1e9);
	if (!mori_deadline_passed(peer->deadline))
		err = mori_channel_send(&peer->channel, request,
					MIN(peer->deadline, mori_deadline_in(KEEPALIVE_TIMEOUT)));
	if (err)
		mori_peer_lose_to(peer, err, "during the run");
}

void mori_peer_check_refusal(struct mori_peer *peer, const json_t *reply)
{
	if (mori_json(reply, "refused"))
		mori_peer_lose(peer, "install the same version of mori on both nodes",
			       "it refused a request: %s", mori_json_text(reply, "refused", "?"));
}

json_t *mori_peer_await(struct mori_peer *peer, const struct mori_peer_wait *wait)
{
	double silence = wait->silence ?: KEEPALIVE_TIMEOUT;
	int64_t limit = MIN(peer->deadline, mori_deadline_in(wait->seconds ?: REQUEST_SECONDS));
	int64_t overdue = MIN(limit, mori_deadline_in(silence));
	MORI_AUTO_JSON json_t *reply = NULL;
	bool asked = false;

	while (!peer->error && !reply) {
		int interrupts = wait->interrupts ? wait->interrupts() : 0, err;
		int64_t look = wait->interrupts ? mori_deadline_in(LOOK_AGAIN_SECONDS) : overdue;

		if (interrupts && !asked)
			mori_peer_request(peer, "stop", NULL);
		asked |= interrupts > 0;
		err = mori_deadline_passed(limit)
			      ? -ETIMEDOUT
			      : mori_channel_receive(&peer->channel, &reply, MIN(look, overdue));
		if (err == -EAGAIN)
			overdue = MIN(limit, mori_deadline_in(silence));
		else if (err && (err != -ETIMEDOUT || mori_deadline_passed(overdue)))
			mori_peer_lose_to(peer, err, "during the run");
		else if (err && interrupts > 1)
			mori_peer_lose(peer, "run this again",
				       "a second signal ended the wait for it");
	}
	mori_peer_check_refusal(peer, reply);
	return peer->error ? NULL : json_incref(reply);
}

json_t *mori_peer_reply(struct mori_peer *peer)
{
	return mori_peer_await(peer, &(struct mori_peer_wait){ 0 });
}

json_t *mori_peer_call(struct mori_peer *peer, const char *operation, json_t *arguments)
{
	mori_peer_request(peer, operation, arguments);
	return mori_peer_reply(peer);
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
