#include "cli/remote/agent.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "runtime/base/clock.h"

#define IDLE_SECONDS 600
#define GRACE_SECONDS 10
#define KEEPALIVE_MS 2000

/* Sends keepalives during a long request, and ends an agent whose coordinator has gone. */
static void *run_watchdog(void *argument)
{
	struct mori_agent *agent = argument;
	struct pollfd watched[] = { { agent->stop[0], POLLIN }, { agent->channel.in, POLLRDHUP } };

	while (poll(watched, ARRAY_SIZE(watched), KEEPALIVE_MS) < 0 || !watched[0].revents) {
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

static void set_working(struct mori_agent *agent, bool working)
{
	pthread_mutex_lock(&agent->lock);
	agent->working = working;
	pthread_mutex_unlock(&agent->lock);
}

int mori_agent_await_stop(struct mori_agent *agent, int64_t deadline)
{
	MORI_AUTO_JSON json_t *message = NULL;
	int err = mori_channel_receive(&agent->channel, &message, deadline);

	return err || mori_json_is(message, "do", "stop") ? err : -EBADMSG;
}

static int reply_to(struct mori_agent *agent, const json_t *request,
		    const struct mori_agent_service *service, void *state)
{
	const char *refusal = "it is not known here";
	MORI_AUTO_JSON json_t *reply = json_object();

	agent->deadline = mori_deadline_in(MAX(mori_json_real(request, "seconds_left", 0), 0) +
					   GRACE_SECONDS);
	set_working(agent, true);
	if (mori_json_is(request, "do", "plan-workers"))
		refusal = mori_agent_plan_workers(agent, request, reply);
	else if (mori_json_is(request, "do", "run-workers"))
		refusal = mori_agent_run_workers(agent, request);
	else if (mori_json_is(request, "do", "setup"))
		refusal = mori_agent_run_setup(agent, request, reply);
	else if (service)
		refusal = service->handle(state, request, reply);
	set_working(agent, false);
	/* A benchmark has no deadline of its own, and its coordinator may vanish without a FIN. */
	if (strstr(mori_json_text(request, "do", ""), "-workers"))
		agent->deadline = MIN(agent->deadline, mori_deadline_in(IDLE_SECONDS));
	if (refusal)
		mori_json_set_text(reply, "refused", refusal);
	return mori_channel_send(&agent->channel, reply, agent->deadline);
}

static int serve(struct mori_agent *agent, const struct mori_agent_service *service)
{
	void *state = service ? service->open(agent) : NULL;
	MORI_AUTO_FREE char *banner = mori_format(MORI_BANNER "%s\n", mori_build_id);
	int err = mori_channel_write(&agent->channel, banner, strlen(banner), agent->deadline);

	while (!err) {
		MORI_AUTO_JSON json_t *request = NULL;

		if (service && !agent->channel.pending.length)
			service->idle(state, agent->deadline);
		err = mori_channel_receive(&agent->channel, &request, agent->deadline);
		/* These have no reply, and may cross the reply to the request that they are for. */
		if (!err && !mori_json_is(request, "do", "to-workers") &&
		    !mori_json_is(request, "do", "stop"))
			err = reply_to(agent, request, service, state);
	}
	if (service)
		service->close(state);
	return err == -ECONNRESET ? agent->worker_status : MORI_EXIT_INCOMPLETE;
}

int mori_agent_serve(int in, int out, enum mori_agent_kind kind,
		     const struct mori_agent_service *service)
{
	struct mori_agent agent = { mori_channel_open(in, out), kind,
				    mori_deadline_in(IDLE_SECONDS), PTHREAD_MUTEX_INITIALIZER };
	pthread_t watchdog;
	int status;

	if (pipe2(agent.stop, O_CLOEXEC) || pthread_create(&watchdog, NULL, run_watchdog, &agent))
		return MORI_EXIT_INCOMPLETE;
	status = serve(&agent, service);
	close(agent.stop[1]);
	pthread_join(watchdog, NULL);
	close(agent.stop[0]);
	mori_channel_free(&agent.channel);
	return status;
}
