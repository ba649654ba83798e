/* Carrying out a fleet's plans: one node, then as many at a time as have gone well. */
#include <poll.h>

#include "cli/remote/workers.h"
#include "cli/rules/rules.h"
#include "cli/setup/fleet.h"
#include "cli/util/parallel.h"
#include "runtime/base/clock.h"

#define AT_ONCE 256
#define LOG_IN_AGAIN_MS 1000

struct wave {
	struct mori_fleet *fleet;
	struct mori_fleet_node **nodes;
};

static void begin(void *context, int index)
{
	struct mori_fleet *fleet = context;
	struct mori_fleet_node *node = &fleet->nodes[index];
	MORI_AUTO_JSON json_t *reply = mori_fleet_ask(fleet, node, "begin");

	if (reply && mori_json_int(reply, "status", -1))
		mori_fleet_take_reply(node, reply);
}

static void log_in_again(const struct mori_fleet *fleet, struct mori_fleet_node *node)
{
	int64_t deadline = mori_deadline_in(mori_links_seconds(fleet->setup));

	mori_setup_print(fleet->setup, MORI_SETUP_PROGRESS,
			 "%s: %s; it goes on by itself, and is asked again for up to %g s",
			 node->name, node->peer->error, mori_links_seconds(fleet->setup));
	while (true) {
		mori_peer_close(node->peer);
		node->peer = mori_peer_open(node->name, &fleet->reach);
		if (!node->peer->error || mori_deadline_passed(deadline) ||
		    mori_setup_signals() > 1)
			return;
		poll(NULL, 0, LOG_IN_AGAIN_MS);
	}
}

static void change(void *context, int index)
{
	const struct wave *wave = context;
	struct mori_fleet_node *node = wave->nodes[index];
	MORI_AUTO_JSON json_t *reply = mori_fleet_ask(wave->fleet, node, "change");

	/* sudo has refused, as when its ticket has run out, so nothing was started. */
	if (!reply && node->status == MORI_EXIT_FAILED)
		return;
	if (!reply && mori_setup_signals() < 2) {
		if (node->peer->error)
			log_in_again(wave->fleet, node);
		reply = mori_fleet_ask(wave->fleet, node, "outcome");
	}
	if (!reply) {
		mori_fleet_fail(
			node, MORI_EXIT_FAILED, "unknown",
			"it finishes its change or rolls back by itself, and has not said which");
		return;
	}
	mori_fleet_take_reply(node, reply);
	if (json_object_get(mori_json(reply, "node"), "nics"))
		node->facts = json_incref(mori_json(reply, "node"));
	mori_fact_set_text(node->facts, NODE_NAME, node->name);
	if (!node->facts && !wave->fleet->undo && mori_fleet_node_is(node, "applied,unchanged") &&
	    node->status != MORI_EXIT_FAILED)
		mori_fleet_fail(node, MORI_EXIT_FAILED, NULL, "it sent no facts to judge it by");
}

static void start_run(const struct mori_fleet *fleet, struct mori_run *run)
{
	mori_run_start(run);
	mori_fact_set(run->facts, RUN_PROFILE, json_incref(fleet->setup->profile));
}

void mori_fleet_final_run(const struct mori_fleet *fleet, struct mori_run *run)
{
	start_run(fleet, run);
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		mori_run_add_node(run, json_incref(node->facts), node->name);
}

/* DCQCN that waits for a firmware reset fails on every node, and must not stop the others. */
static void judge(const struct mori_fleet *fleet, struct mori_fleet_node *node)
{
	bool awaits_reset = json_array_size(mori_json(node->out, "resets"));
	struct mori_rule_filter filter = { .only = MORI_SETUP_RULES,
					   .skip = awaits_reset ? "dcqcn" : NULL };
	struct mori_findings findings;
	struct mori_run run;

	start_run(fleet, &run);
	mori_run_add_node(&run, json_incref(node->facts), node->name);
	findings = mori_judge(&run, &filter);
	for (int i = 0; i < findings.count; i++) {
		const struct mori_finding *finding = &findings.items[i];

		if (finding->status == MORI_FAIL && finding->cause < 0)
			mori_fleet_fail(node, MORI_EXIT_FAILED, NULL,
					"%s fails after the change: %s%s%s; %s", finding->rule->id,
					finding->device ?: "", finding->device ? ": " : "",
					finding->message, finding->fix ?: "run 'mori check' there");
	}
	mori_findings_free(&findings);
	mori_run_free(&run);
}

/* Returns whether the run may go on. A part that was left out, as on a VF, does not stop it. */
static bool run_wave(struct mori_fleet *fleet, struct mori_fleet_node **nodes, int count, int done,
		     int total)
{
	MORI_AUTO_JSON json_t *names = json_array();
	MORI_AUTO_TEXT struct mori_text list = { 0 };
	bool well = true;

	for (int i = 0; i < count; i++)
		json_array_append_new(names, mori_json_new_text(nodes[i]->name));
	mori_hosts_compress(names, &list);
	mori_setup_print(fleet->setup, MORI_SETUP_PROGRESS, "%s %s (%d of %d done)",
			 fleet->undo ? "undoing on" : "setting up", list.data, done, total);
	mori_parallel(count, count, change, &(struct wave){ fleet, nodes });
	for (int i = 0; i < count; i++) {
		if (nodes[i]->facts && mori_fleet_node_is(nodes[i], "applied"))
			judge(fleet, nodes[i]);
		well &= nodes[i]->status != MORI_EXIT_FAILED &&
			mori_fleet_node_is(nodes[i], fleet->undo ? "undone" : "applied,unchanged");
	}
	return well;
}

enum turn {
	HAS_STEPS, /* so that the first node proves the plan */
	HAS_NONE,
	COORDINATOR /* alone, since every connection may cross its links */
};

static enum turn turn_of(const struct mori_fleet_node *node)
{
	if (node->is_coordinator)
		return COORDINATOR;
	return json_array_size(mori_json(node->out, "steps")) ||
			       mori_json_true(node->out, "unfinished_run")
		       ? HAS_STEPS
		       : HAS_NONE;
}

static bool run_waves(struct mori_fleet *fleet)
{
	MORI_AUTO_FREE struct mori_fleet_node **queue = mori_alloc(fleet->count, sizeof(*queue));
	int total = 0, others = 0;

	for (enum turn turn = HAS_STEPS; turn <= COORDINATOR; turn++) {
		others = total;
		for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
			if (mori_fleet_node_is(node, "untouched") && turn_of(node) == turn)
				queue[total++] = node;
	}
	for (int done = 0, count; done < total; done += count) {
		if (mori_setup_reason_to_stop()) {
			mori_setup_fail(fleet->setup, "%s", mori_setup_reason_to_stop());
			return false;
		}
		count = MAX(MIN(MIN(done, fleet->at_once), others - done), 1);
		if (!run_wave(fleet, queue + done, count, done, total))
			return false;
	}
	return true;
}

int mori_fleet_change(struct mori_fleet *fleet)
{
	const char *result = "unchanged";
	int status = MORI_EXIT_OK;

	if (!fleet->undo)
		mori_parallel(fleet->count, AT_ONCE, begin, fleet);
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		if (!mori_fleet_node_is(node, "untouched,skipped")) {
			fleet->ready = false;
			return node->status ?: MORI_EXIT_FAILED;
		}
	}
	mori_setup_defer_signals();
	fleet->finished = run_waves(fleet);
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		status = mori_worst_status(status, node->status);
		if (mori_fleet_node_is(node, "applied,undone"))
			result = fleet->undo ? "undone" : "applied";
	}
	mori_setup_set_result(fleet->setup, fleet->finished ? result : "stopped");
	return fleet->finished ? status : MORI_EXIT_FAILED;
}
