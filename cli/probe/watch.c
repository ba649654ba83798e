/* diagnose --watch on many nodes at once: the agent's request, and the coordinator's wait. */
#include "cli/probe/gather.h"
#include "cli/probe/prober.h"
#include "cli/util/command.h"
#include "cli/util/interrupt.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"

#define MAX_SECONDS 86400
/* For reading the counters, before and after. */
#define SAMPLE_SECONDS 60
#define AT_ONCE 1024

struct sampling {
	struct mori_agent *agent;
	double seconds;
};

static void wait_for_stop(void *context)
{
	const struct sampling *sampling = context;

	mori_agent_await_stop(sampling->agent, mori_deadline_in(sampling->seconds));
}

/* seconds -> node */
const char *mori_prober_watch(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	struct sampling sampling = { prober->agent, mori_json_real(request, "seconds", 0) };
	struct mori_node_options options = mori_prober_options(prober);

	if (!prober->facts || sampling.seconds <= 0 || sampling.seconds > MAX_SECONDS)
		return "the node has not been read, or the time is out of range";
	mori_counters_watch_until(&options, prober->facts, wait_for_stop, &sampling);
	json_object_set(reply, "node", prober->facts);
	return NULL;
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

	if (!peer->is_local)
		watching->replies[index] = mori_peer_await(peer, &watching->wait);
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
	MORI_AUTO_FREE json_t **replies = mori_alloc(count, sizeof(*replies));
	struct watching watching = { survey,
				     { seconds + SAMPLE_SECONDS, .interrupts = mori_interrupts },
				     replies };
	const struct mori_member *members = survey->members;
	int others = 0;

	mori_interrupt_catch();
	for (int i = 0; i < count; i++) {
		if (members[i].peer->is_local)
			continue;
		mori_peer_request(members[i].peer, "watch", json_pack("{sf}", "seconds", seconds));
		others++;
	}
	mori_progress_end();
	if (others)
		mori_complain("watching %d other node%s for %g s; Ctrl-C reports early", others,
			      others == 1 ? "" : "s", seconds);
	for (int i = 0; i < count; i++)
		if (members[i].peer->is_local)
			mori_counters_watch(own, mori_run_node(survey->run, members[i].node),
					    seconds);
	mori_parallel(count, AT_ONCE, await_member, &watching);
	for (int i = 0; i < count; i++) {
		if (replies[i])
			take_facts(members[i].peer, mori_json(replies[i], "node"),
				   mori_run_node(survey->run, members[i].node));
		json_decref(replies[i]);
	}
}
