/* The far end of a peer connection. It replies to requests, and runs workers (workers.h). */
#ifndef MORI_REMOTE_AGENT_H
#define MORI_REMOTE_AGENT_H

#include <pthread.h>

#include "cli/util/jsonl.h"

enum mori_agent_kind {
	MORI_AGENT_THREAD,
	MORI_AGENT_LOGIN,    /* exits as soon as its coordinator is gone, even in mid-request */
	MORI_AGENT_LISTENER, /* the same, but its coordinator has only a token, and no shell here */
	MORI_AGENT_RANK, /* like a listener, but exits with 0, or the launcher would end rank 0 too
			  */
};

struct mori_agent;

/* Further requests, which a higher layer implements. */
struct mori_agent_service {
	/* Returns the state for the other calls. */
	void *(*open)(struct mori_agent *agent);
	void (*close)(void *state);
	/* Fills @reply. Returns NULL, or why the request is refused. */
	const char *(*handle)(void *state, const json_t *request, json_t *reply);
	/* Works until a request is waiting. */
	void (*idle)(void *state, int64_t deadline);
};

struct mori_agent {
	struct mori_channel channel;
	enum mori_agent_kind kind;
	_Atomic int64_t deadline;
	pthread_mutex_t lock; /* over working, and writes to the channel */
	bool working;
	int stop[2];
	int worker_status; /* the worst exit status of a benchmark's workers */
};

/* Only a coordinator that could run any command here may name a file, or change the node. */
static inline bool mori_agent_is_logged_in(const struct mori_agent *agent)
{
	return agent->kind == MORI_AGENT_THREAD || agent->kind == MORI_AGENT_LOGIN;
}

/**
 * mori_agent_await_stop() - during a request, wait for the coordinator to ask for an early end
 * Return: 0 if it has asked, -ETIMEDOUT at @deadline, or another -errno if it has gone.
 */
int mori_agent_await_stop(struct mori_agent *agent, int64_t deadline);

/**
 * mori_agent_serve() - send the banner, and reply to requests until the stream ends
 * @service: may be NULL
 * Return: the exit status.
 */
int mori_agent_serve(int in, int out, enum mori_agent_kind kind,
		     const struct mori_agent_service *service);

/* The requests of workers.h. Each returns NULL, or why the request is refused. */
const char *mori_agent_plan_workers(struct mori_agent *agent, const json_t *request, json_t *reply);
const char *mori_agent_run_workers(struct mori_agent *agent, const json_t *request);

/** mori_agent_run_setup() - pass a request of cli/setup/serve.c on to a process with root */
const char *mori_agent_run_setup(struct mori_agent *agent, const json_t *request, json_t *reply);

#endif
