/* diagnose --watch on many nodes at once: the agent's request, and the coordinator's wait. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>

#include "cli/probe/gather.h"
#include "cli/probe/prober.h"
#include "cli/util/command.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"

#define LOOK_AGAIN_MS 20
#define MAX_SECONDS 86400
/* For reading the counters, before and after. */
#define SAMPLE_SECONDS 60
#define AT_ONCE 1024

struct sampling {
	const struct mori_prober *prober;
	double seconds;
	atomic_bool done;
};

static void *sample(void *argument)
{
	struct sampling *sampling = argument;
	struct mori_node_options options = mori_prober_options(sampling->prober);

	mori_counters_watch(&options, sampling->prober->facts, sampling->seconds);
	sampling->done = true;
	return NULL;
}

/* seconds -> node */
const char *mori_prober_watch(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	struct sampling sampling = { prober, mori_json_real(request, "seconds", 0) };
	struct sigaction ignore = { .sa_handler = SIG_IGN }, previous;
	bool stopped = false, started;
	pthread_t thread;

	if (!prober->facts || sampling.seconds <= 0 || sampling.seconds > MAX_SECONDS)
		return "the node has not been read, or the time is out of range";
	/* SIGINT ends the watch. One that comes before its handler is set is lost, so we repeat it.
	 */
	sigaction(SIGINT, &ignore, &previous);
	started = !pthread_create(&thread, NULL, sample, &sampling);
	while (started && !sampling.done) {
		stopped = stopped || mori_agent_await_stop(prober->agent, 0) != -ETIMEDOUT;
		if (stopped)
			pthread_kill(thread, SIGINT);
		poll(NULL, 0, LOOK_AGAIN_MS);
	}
	if (started)
		pthread_join(thread, NULL);
	sigaction(SIGINT, &previous, NULL);
	json_object_set(reply, "node", prober->facts);
	return started ? NULL : "no thread could be started";
}

static atomic_int interrupts;

static void note_interrupt(int signal MORI_UNUSED)
{
	interrupts++;
}

static int count_interrupts(void)
{
	return interrupts;
}

struct watching {
	const struct mori_survey *survey;
	struct mori_peer_wait wait;
	json_t **replies;
};

static void await_member(void *context, int index)
{
	struct watching *watching = context;
	struct mori_peer *peer = watching->survey->members[index].peer;

	if (!peer->is_thread)
		watching->replies[index] = mori_peer_await(peer, &watching->wait);
}

/* The watch has SIGINT to itself meanwhile, so only its early end tells of a Ctrl-C. */
static void watch_here(const struct mori_node_options *own, json_t *node, double seconds)
{
	int64_t end = mori_deadline_in(seconds);

	mori_counters_watch(own, node, interrupts ? 0 : seconds);
	if (!interrupts && mori_count_fabric_nics(node) && !mori_deadline_passed(end))
		interrupts++;
}

static void take_facts(struct mori_peer *peer, json_t *facts, json_t *node)
{
	if (!json_object_get(facts, "nics")) {
		mori_peer_lose(peer, "install the same version of mori on both nodes",
			       "it sent no facts");
		return;
	}
	/* The run may have given it another name. */
	mori_fact_delete(facts, NODE_NAME);
	json_object_update(node, facts);
}

void mori_gather_watch(struct mori_survey *survey, int count, const struct mori_node_options *own,
		       double seconds)
{
	struct sigaction action = { .sa_handler = note_interrupt, .sa_flags = SA_RESTART },
			 previous;
	MORI_AUTO_FREE json_t **replies = mori_alloc(count, sizeof(*replies));
	struct watching watching = { survey,
				     { seconds + SAMPLE_SECONDS, .interrupts = count_interrupts },
				     replies };
	const struct mori_member *members = survey->members;
	int others = 0;

	sigaction(SIGINT, &action, &previous);
	for (int i = 0; i < count; i++) {
		if (members[i].peer->is_thread)
			continue;
		mori_peer_request(members[i].peer, "watch", json_pack("{sf}", "seconds", seconds));
		others++;
	}
	mori_progress_end();
	if (others)
		mori_complain("watching %d other node%s for %g s; Ctrl-C reports early", others,
			      others == 1 ? "" : "s", seconds);
	for (int i = 0; i < count; i++)
		if (members[i].peer->is_thread)
			watch_here(own, mori_run_node(survey->run, members[i].node), seconds);
	mori_parallel(count, AT_ONCE, await_member, &watching);
	sigaction(SIGINT, &previous, NULL);
	for (int i = 0; i < count; i++) {
		if (replies[i])
			take_facts(members[i].peer, mori_json(replies[i], "node"),
				   mori_run_node(survey->run, members[i].node));
		json_decref(replies[i]);
	}
}
