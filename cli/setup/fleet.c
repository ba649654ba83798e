/* A fleet run up to its plan, which finds every obstacle while no node has been changed. */
#include "cli/setup/fleet.h"

#include <time.h>

#include "cli/remote/workers.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"

#define AT_ONCE 256
#define LONGEST_RUN_SECONDS (30 * 86400.0)
#define YEAR_9999 253402214400

static void log_in(void *context, int index)
{
	struct mori_fleet *fleet = context;
	struct mori_fleet_node *node = &fleet->nodes[index];

	node->peer = mori_peer_open(node->name, &fleet->reach);
}

static void look(void *context, int index)
{
	struct mori_fleet *fleet = context;
	struct mori_fleet_node *node = &fleet->nodes[index];

	node->look = mori_fleet_ask(fleet, node, "look");
	if (node->look && mori_json_int(node->look, "status", -1))
		mori_fleet_take_reply(node, node->look);
	else if (node->look && fleet->setup->persist && node->peer->is_copy)
		mori_fleet_fail(
			node, MORI_EXIT_FAILED, "refused",
			"--persist needs a mori that stays there, and it has only a temporary copy; install this build there, on the PATH or in /usr/local/bin");
}

static void plan(void *context, int index)
{
	struct mori_fleet *fleet = context;
	struct mori_fleet_node *node = &fleet->nodes[index];
	MORI_AUTO_JSON json_t *reply = NULL;

	if (!mori_fleet_node_is(node, "untouched") && !node->profile)
		return;
	reply = mori_fleet_ask(fleet, node, "plan");
	if (!reply)
		return;
	mori_fleet_take_reply(node, reply);
	if (!node->profile) {
		node->class = json_incref(mori_json(reply, "class"));
		node->has_other_profile = mori_json_true(reply, "has_other_profile");
	}
	if (node->has_other_profile)
		mori_fleet_remark(node, "note",
				  "its own /etc/mori/mori.conf differs, and is not used");
	if (mori_json_true(node->out, "unfinished_run"))
		mori_fleet_remark(
			node, "note",
			"a run there did not finish; that is undone first, so its steps may differ");
	if (fleet->undo && mori_json_true(node->look, "has_boot_files"))
		mori_fleet_remark(node, "note",
				  "its boot unit and that unit's profile go back as they were too");
}

static void free_node(struct mori_fleet_node *node)
{
	mori_peer_close(node->peer);
	json_decref(node->out);
	json_decref(node->look);
	json_decref(node->class);
	json_decref(node->profile);
	json_decref(node->facts);
}

/* Two names for one node would change it twice, and count twice for the class. */
static void drop_second_names(struct mori_fleet *fleet)
{
	MORI_AUTO_JSON json_t *seen = json_object();
	int kept = 0;

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		const json_t *identity = mori_json(node->look, "identity");
		MORI_AUTO_FREE char *key =
			mori_format("%s %s", mori_fact_text(identity, NODE_ID, node->name),
				    mori_fact_text(identity, HOST_NETWORK_NAMESPACE, ""));
		const char *first = json_string_value(json_object_get(seen, key));

		if (first) {
			mori_setup_warn(fleet->setup, "%s is the same node as %s", node->name,
					first);
			free_node(node);
			continue;
		}
		mori_json_set_text(seen, key, node->name);
		fleet->nodes[kept++] = *node;
	}
	fleet->count = kept;
	fleet->end = fleet->nodes + kept;
}

static void reach_nodes(struct mori_fleet *fleet)
{
	const struct mori_hosts *hosts = &fleet->targets->hosts;

	fleet->reach = fleet->targets->reach;
	fleet->reach.needs_login = fleet->reach.handles_signals = true;
	fleet->reach.deadline = mori_deadline_in(
		MIN((hosts->count + 2) * mori_fleet_change_seconds(fleet), LONGEST_RUN_SECONDS));
	fleet->count = hosts->count;
	fleet->nodes = mori_alloc(fleet->count, sizeof(*fleet->nodes));
	fleet->end = fleet->nodes + fleet->count;
	for (int i = 0; i < fleet->count; i++)
		fleet->nodes[i] = (struct mori_fleet_node){
			hosts->names[i],
			.out = json_pack("{sssss[]s[]s[]s[]}", "name", hosts->names[i], "result",
					 "untouched", "steps", "remarks", "errors", "resets")
		};
	mori_progress("Reaching %d node%s", fleet->count, fleet->count == 1 ? "" : "s");
	mori_parallel(fleet->count, MORI_LOGINS_AT_ONCE, log_in, fleet);
	mori_parallel(fleet->count, AT_ONCE, look, fleet);
	mori_progress_end();
	drop_second_names(fleet);
}

/* A run is later than all that the nodes remember, even if another coordinator's clock is ahead. */
static void name_attempt(struct mori_fleet *fleet)
{
	time_t seconds = time(NULL);
	struct tm parts = { 0 };
	uint32_t luck = 0;
	size_t length;

	fleet->time = seconds;
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		fleet->time = MAX(fleet->time,
				  MIN(mori_json_int(node->look, "record.time", 0), YEAR_9999) + 1);
	mori_random(&luck, sizeof(luck));
	gmtime_r(&seconds, &parts);
	length = strftime(fleet->attempt, sizeof(fleet->attempt), "%Y%m%d-%H%M%S", &parts);
	snprintf(fleet->attempt + length, sizeof(fleet->attempt) - length, "-%06x", luck >> 8);
	if (!fleet->undo)
		fleet->run = fleet->attempt;
}

static void find_coordinator(struct mori_fleet *fleet, struct mori_setup *own)
{
	bool named = false;

	mori_setup_find_any_nics(own);
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		node->is_coordinator =
			node->peer->is_local ||
			mori_nodes_are_one(own->node, mori_json(node->look, "identity"));
		named |= node->is_coordinator;
	}
	fleet->leaves_out_coordinator = !named && own->gpu_count && own->reading.count;
}

static void make_plans(struct mori_fleet *fleet)
{
	mori_progress("Reading the NICs of %d node%s", fleet->count, fleet->count == 1 ? "" : "s");
	mori_parallel(fleet->count, AT_ONCE, plan, fleet);
	mori_progress_end();
}

static bool plan_change(struct mori_fleet *fleet, struct mori_setup *own)
{
	make_plans(fleet);
	if (!mori_fleet_choose_class(fleet, fleet->leaves_out_coordinator ? own : NULL))
		return false;
	make_plans(fleet);
	return mori_fleet_has_one_class(fleet);
}

int mori_fleet_plan(struct mori_fleet *fleet)
{
	struct mori_setup *setup = fleet->setup;
	struct mori_setup own = { setup->printer, setup->target, .json = true,
				  .profile = json_incref(setup->profile) };
	int status = MORI_EXIT_OK, refusal;

	reach_nodes(fleet);
	name_attempt(fleet);
	find_coordinator(fleet, &own);
	fleet->ready = fleet->undo ? mori_fleet_choose_run(fleet) : plan_change(fleet, &own);
	if (fleet->undo && fleet->ready)
		make_plans(fleet);
	mori_setup_free(&own);
	refusal = fleet->ready ? MORI_EXIT_OK : MORI_EXIT_FAILED;
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		status = mori_worst_status(status, node->status);
		if (!mori_fleet_node_is(node, "planned,skipped")) {
			refusal = mori_worst_status(refusal, node->status ?: MORI_EXIT_FAILED);
			fleet->ready = false;
		} else if (!setup->dry_run && mori_fleet_node_is(node, "planned")) {
			mori_json_set_text(node->out, "result", "untouched");
		}
	}
	if (fleet->ready && setup->dry_run)
		mori_setup_set_result(setup, "planned");
	return refusal ?: status;
}

json_t *mori_fleet_names(const struct mori_fleet *fleet, const char *results)
{
	json_t *names = json_array();

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		if (mori_fleet_node_is(node, results))
			json_array_append_new(names, mori_json_new_text(node->name));
	return names;
}

static void hang_up(void *context, int index)
{
	struct mori_fleet_node *node = &((struct mori_fleet *)context)->nodes[index];

	mori_peer_close(node->peer);
	node->peer = NULL;
}

void mori_fleet_end(struct mori_fleet *fleet)
{
	json_t *out = fleet->setup->out, *nodes = mori_json_add_array(out, "nodes");
	bool began = fleet->ready && !fleet->setup->dry_run;
	MORI_AUTO_JSON json_t *to_undo =
		mori_fleet_names(fleet, fleet->undo ? "not-restored,unknown,refused,untouched"
						    : "applied,not-restored,unknown");
	MORI_AUTO_FREE char *command =
		began && json_array_size(to_undo) ? mori_fleet_undo_command(fleet, to_undo) : NULL;

	mori_parallel(fleet->count, AT_ONCE, hang_up, fleet);
	mori_each_word(key, "steps,remarks,resets", ",")
		json_object_del(out, key);
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		json_array_append(nodes, node->out);
	mori_json_set_text(out, "run", began || fleet->undo ? fleet->run : NULL);
	mori_json_set_text(out, "undo", command);
}

void mori_fleet_free(struct mori_fleet *fleet)
{
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		free_node(node);
	free(fleet->nodes);
}
