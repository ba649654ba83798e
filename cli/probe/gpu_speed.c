/* Measuring each node's GPUs, in a process that can be killed. */
#include <errno.h>

#include "cli/probe/teams.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"

#define WORKER_SECONDS 9
/* The agent reports a worker that not even SIGKILL ends 10 s later. */
#define REPLY_SECONDS 30
#define KEEPALIVE_TIMEOUT 20
#define MAX_LOG_BYTES (64 << 10)

static void record_gpu(json_t *gpus, json_t *record)
{
	mori_each(known, gpus) {
		if (mori_fact_same(known, record, SPEED_PCI)) {
			json_array_set(gpus, known_index, record);
			return;
		}
	}
	if (json_is_object(record))
		json_array_append(gpus, record);
}

static void record_events(struct mori_workers *workers, json_t *node)
{
	json_t *gpus = mori_fact_set(node, SPEED_GPUS, json_array()), *event;
	int64_t deadline = mori_deadline_in(REPLY_SECONDS);
	MORI_AUTO_TEXT struct mori_text log = { 0 };
	int from;

	while (!mori_deadline_passed(deadline) &&
	       (event = mori_workers_next(workers, deadline, &from))) {
		MORI_AUTO_FREE char *ended = mori_describe_exit(event, &log);

		if (mori_json_is(event, "event", "gpu"))
			record_gpu(gpus, mori_json(event, "record"));
		else if (mori_json_true(event, "timed_out"))
			mori_fact_set_format(node, SPEED_ENDED, "the %d s for it ran out",
					     WORKER_SECONDS);
		else if (ended)
			mori_fact_set_text(node, SPEED_CRASHED, ended);
		else if (log.length < MAX_LOG_BYTES)
			mori_text_add(&log, "%s\n", mori_json_text(event, "text", ""));
		json_decref(event);
	}
	if (workers->nodes->running)
		mori_peer_lose_to(workers->nodes->peer, -ETIMEDOUT, "during the run");
	if (workers->nodes->peer->error)
		mori_fact_set_text(node, SPEED_ENDED, "the node was lost");
}

static void measure_node(const struct mori_team *team)
{
	struct mori_worker_node node = { mori_team_peer(team, 0) };
	struct mori_workers workers = { &node, 1, KEEPALIVE_TIMEOUT };
	MORI_AUTO_JSON json_t *request =
		json_pack("{sisb}", "timeout", WORKER_SECONDS, "forward_logs", true);

	mori_team_close_ports(team);
	mori_workers_plan(&workers, MORI_DEVICE_AUTO, false);
	if (mori_json(node.plan, "error")) {
		mori_fact_set_unread(mori_team_node(team, 0), NODE_GPU_SPEED, "%s",
				     mori_json_text(node.plan, "error", "?"));
	} else if (json_array_size(mori_json(node.plan, "gpus"))) {
		mori_workers_start(&workers, MORI_WORKLOAD_GPU_SPEED, 1, request);
		record_events(&workers, mori_team_node(team, 0));
	}
	mori_workers_free(&workers);
}

void mori_survey_gpus(struct mori_survey *survey)
{
	mori_progress("Measuring the GPUs");
	mori_teams_run(survey, &(struct mori_teamwork){ measure_node, .skipped = SPEED_SKIPPED,
							.alone = true });
}
