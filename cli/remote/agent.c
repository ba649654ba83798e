#include "cli/remote/agent.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/probe/prober.h"
#include "cli/util/command.h"
#include "cli/util/jsonl.h"
#include "runtime/base/clock.h"
#include "runtime/base/socket.h"

#define FIRST_REQUEST_SECONDS 600
#define GRACE_SECONDS 10
#define HEARTBEAT_MS 2000
#define MAX_ARGUMENTS 64

struct agent {
	struct mori_channel channel;
	enum mori_agent_kind kind;
	_Atomic int64_t deadline;
	pthread_mutex_t lock; /* over working, and writes to the channel */
	bool working;
	int stop[2];
	struct mori_prober prober;
};

static const struct operation {
	const char *name;
	mori_operation *run;
} operations[] = {
	{ "facts", mori_prober_facts },
	{ "open", mori_prober_open },
	{ "count", mori_prober_count },
	{ "open-gpus", mori_prober_open_gpus },
	{ "prepare", mori_prober_prepare },
	{ "connect", mori_prober_connect },
	{ "touch", mori_prober_touch },
	{ "stream", mori_prober_stream },
	{ "verify", mori_prober_verify },
	{ "echo", mori_prober_echo },
	{ "ping", mori_prober_ping },
	{ "perftest-serve", mori_prober_perftest_serve },
	{ "perftest-run", mori_prober_perftest_run },
	{ "plan-ranks", mori_prober_plan_ranks },
	{ "run-ranks", mori_prober_run_ranks },
};

/* Tells the caller that a long request is still alive, and ends an agent that nobody waits for. */
static void *keep_watch(void *argument)
{
	struct agent *agent = argument;
	struct pollfd watched[] = { { agent->stop[0], POLLIN }, { agent->channel.in, POLLRDHUP } };

	while (poll(watched, ARRAY_SIZE(watched), HEARTBEAT_MS) < 0 || !watched[0].revents) {
		bool abandoned = watched[1].revents || mori_deadline_passed(agent->deadline);

		pthread_mutex_lock(&agent->lock);
		if (abandoned && agent->working && agent->kind != MORI_AGENT_THREAD)
			_exit(agent->kind == MORI_AGENT_RANK ? MORI_EXIT_OK : MORI_EXIT_INCOMPLETE);
		if (agent->working)
			mori_channel_write(&agent->channel, "\n", 1, 0);
		pthread_mutex_unlock(&agent->lock);
		if (abandoned)
			poll(watched, 1, 100);
	}
	return NULL;
}

static void set_working(struct agent *agent, bool working)
{
	pthread_mutex_lock(&agent->lock);
	agent->working = working;
	pthread_mutex_unlock(&agent->lock);
}

static void adopt_environment(json_t *variables)
{
	const char *name;
	json_t *value;

	json_object_foreach(variables, name, value)
		if (mori_starts_with(name, "MORI_") && json_is_string(value))
			setenv(name, json_string_value(value), 1);
}

/* Returns only if it could not be done. */
static const char *become(struct agent *agent, const json_t *request)
{
	const char *argv[MAX_ARGUMENTS + 2] = { "mori" };
	json_t *words = mori_json(request, "arguments");
	char go;

	for (size_t i = 0; i < MIN(json_array_size(words), MAX_ARGUMENTS); i++)
		argv[i + 1] = json_string_value(json_array_get(words, i));
	/* A token is good for a benchmark's serving end, and not for setup or for writing files. */
	if (agent->kind == MORI_AGENT_THREAD || !argv[1] ||
	    !mori_list_has("bench-io,bench-ep", argv[1]) || !mori_same(argv[2], "--serve"))
		return "only a benchmark's --serve can be started";
	adopt_environment(mori_json(request, "env"));
	if (mori_channel_write(&agent->channel, "{}\n", 3, agent->deadline) ||
	    mori_fd_wait(agent->channel.in, POLLIN, agent->deadline) ||
	    read(agent->channel.in, &go, 1) != 1)
		return "the caller left";
	dup2(agent->channel.in, STDIN_FILENO);
	dup2(agent->channel.out, STDOUT_FILENO);
	execv("/proc/self/exe", (char *const *)argv);
	return "mori could not be started again";
}

static json_t *answer(struct agent *agent, const json_t *request)
{
	const char *refusal = "it is not known here";
	json_t *reply = json_object();

	if (mori_json_is(request, "do", "become"))
		refusal = become(agent, request);
	set_working(agent, true);
	for (size_t i = 0; i < ARRAY_SIZE(operations); i++)
		if (mori_json_is(request, "do", operations[i].name))
			refusal = operations[i].run(&agent->prober, request, reply);
	set_working(agent, false);
	if (!refusal)
		return reply;
	/* The next request must not find ends that this one left half made. */
	mori_prober_release_ends(&agent->prober);
	mori_json_set_text(reply, "refused", refusal);
	return reply;
}

static int serve(struct agent *agent)
{
	char *banner = mori_format(MORI_BANNER "%s\n", mori_build_id);
	int err = mori_channel_write(&agent->channel, banner, strlen(banner), agent->deadline);

	free(banner);
	while (!err) {
		json_t *request, *reply;

		if (!agent->channel.pending.length)
			mori_prober_idle(&agent->prober, agent->deadline);
		err = mori_channel_receive(&agent->channel, &request, agent->deadline);
		if (err)
			break;
		agent->deadline = mori_deadline_in(
			MAX(mori_json_real(request, "seconds_left", 0), 0) + GRACE_SECONDS);
		reply = answer(agent, request);
		err = mori_channel_send(&agent->channel, reply, agent->deadline);
		json_decref(request);
		json_decref(reply);
	}
	return err == -ECONNRESET ? MORI_EXIT_OK : MORI_EXIT_INCOMPLETE;
}

int mori_agent_serve(int in, int out, enum mori_agent_kind kind)
{
	struct agent agent = { mori_channel_open(in, out), kind,
			       mori_deadline_in(FIRST_REQUEST_SECONDS), PTHREAD_MUTEX_INITIALIZER };
	pthread_t watcher;
	int status;

	/* Failures go back in the answers. */
	mori_log_set_level(MORI_LOG_OFF);
	if (pipe2(agent.stop, O_CLOEXEC) || pthread_create(&watcher, NULL, keep_watch, &agent))
		return MORI_EXIT_INCOMPLETE;
	mori_prober_start(&agent.prober, in);
	status = serve(&agent);
	mori_prober_free(&agent.prober);
	close(agent.stop[1]);
	pthread_join(watcher, NULL);
	close(agent.stop[0]);
	mori_channel_free(&agent.channel);
	return status;
}
