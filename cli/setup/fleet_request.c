/* The coordinator's requests in a fleet run, and what it keeps of the replies. */
#include "cli/remote/workers.h"
#include "cli/setup/fleet.h"
#include "runtime/base/env.h"

#define READ_SECONDS 420
/* With MORI_TOOL_TIMEOUT: a node reads its NICs a few times, and may wait for an earlier tool. */
#define TOOL_CALLS 10
#define CHANGE_SECONDS 3600
/* For the NICs, two locks, and the links after a recovery and after the change. */
#define WAITS 5
#define SILENCE_SECONDS 60

void mori_fleet_fail(struct mori_fleet_node *node, int status, const char *result,
		     const char *format, ...)
{
	MORI_AUTO_FREE char *text = MORI_FORMAT_ARGUMENTS(format);

	json_array_append_new(mori_json(node->out, "errors"), mori_json_new_text(text));
	node->status = mori_worst_status(node->status, status);
	if (result)
		mori_json_set_text(node->out, "result", result);
}

void mori_fleet_remark(struct mori_fleet_node *node, const char *kind, const char *format, ...)
{
	MORI_AUTO_FREE char *text = MORI_FORMAT_ARGUMENTS(format);

	json_array_append_new(
		mori_json(node->out, "remarks"),
		json_pack("{sssnso}", "kind", kind, "device", "message", mori_json_new_text(text)));
}

static double read_seconds(const struct mori_fleet *fleet)
{
	return READ_SECONDS + WAITS * fleet->setup->wait_seconds +
	       TOOL_CALLS * (double)mori_tool_seconds(0);
}

double mori_fleet_change_seconds(const struct mori_fleet *fleet)
{
	return CHANGE_SECONDS + read_seconds(fleet);
}

/* A node with an unfinished run first undoes that, so its steps are not known yet. */
static json_t *describe_approval(const struct mori_fleet *fleet, const struct mori_fleet_node *node)
{
	bool unfinished = mori_json_true(node->out, "unfinished_run");

	return json_pack("{so*so*}", "class",
			 node->class ? json_deep_copy(mori_json(fleet->setup->out, "class")) : NULL,
			 "steps",
			 unfinished ? NULL : json_deep_copy(mori_json(node->out, "steps")));
}

static json_t *make_request(const struct mori_fleet *fleet, const struct mori_fleet_node *node,
			    const char *action)
{
	const struct mori_setup *setup = fleet->setup;
	const struct mori_node_options *target = &setup->target.node;
	json_t *request = json_pack("{sssssIsbsbsbsbsbsbsbso*}", "action", action, "attempt",
				    fleet->attempt, "time", (json_int_t)fleet->time, "undo",
				    fleet->undo, "dry_run", setup->dry_run, "force", setup->force,
				    "persist", setup->persist, "live", target->live, "needs_root",
				    target->live && !setup->dry_run, "is_copy", node->peer->is_copy,
				    "profile", json_deep_copy(node->profile ?: setup->profile));
	json_t *variables = mori_json_add_object(request, "variables");

	mori_json_set_text(request, "run", fleet->run);
	mori_json_set_text(request, "root", target->root);
	mori_json_set_text(request, "devices", target->devices);
	if (mori_same(action, "outcome"))
		mori_json_set_real(request, "wait", CHANGE_SECONDS);
	else if (setup->wait_given)
		mori_json_set_real(request, "wait", setup->wait_seconds);
	if (mori_same(action, "change"))
		json_object_set_new(request, "approved", describe_approval(fleet, node));
	mori_each_word(name, MORI_SETUP_VARIABLES, ",")
		mori_json_set_text(variables, name, mori_env_text(name));
	return request;
}

static int count_interrupts(void)
{
	return MAX(mori_setup_signals(), mori_setup_reason_to_stop() != NULL);
}

json_t *mori_fleet_ask(const struct mori_fleet *fleet, struct mori_fleet_node *node,
		       const char *action)
{
	struct mori_peer_wait wait = { read_seconds(fleet) };
	json_t *reply;

	/* The connection may cross a link that flaps, and TCP then backs off for as long again. */
	if (mori_list_has("change,outcome", action))
		wait = (struct mori_peer_wait){ mori_fleet_change_seconds(fleet),
						SILENCE_SECONDS +
							2 * mori_links_seconds(fleet->setup),
						count_interrupts };
	mori_peer_request(node->peer, "setup", make_request(fleet, node, action));
	reply = mori_peer_await(node->peer, &wait);
	if (json_is_object(mori_json(reply, "out")))
		return reply;
	if (node->peer->error)
		mori_fleet_fail(node, MORI_EXIT_INCOMPLETE, "unreached", "%s; %s",
				node->peer->error, node->peer->fix);
	else
		mori_fleet_fail(node,
				mori_json_true(reply, "lacks_root") ? MORI_EXIT_FAILED
								    : MORI_EXIT_INCOMPLETE,
				"refused", "%s",
				mori_json_text(reply, "failure", "it sent no plan"));
	json_decref(reply);
	return NULL;
}

void mori_fleet_take_reply(struct mori_fleet_node *node, const json_t *reply)
{
	const json_t *out = mori_json(reply, "out");
	const char *result = mori_json_text(out, "result", "");
	long status = mori_json_int(reply, "status", -1);
	bool known = mori_list_has(
		"planned,applied,unchanged,undone,refused,rolled-back,not-restored", result);

	mori_each_word(key, "steps,remarks,errors,resets", ",")
		json_array_extend(mori_json_add_array(node->out, key), mori_json(out, key));
	mori_each_word(key, "class,unit,unfinished_run", ",")
		json_object_set(node->out, key, mori_json(out, key));
	mori_json_set_text(node->out, "result", known ? result : "unknown");
	node->status =
		known && (!status || status == MORI_EXIT_INCOMPLETE || status == MORI_EXIT_USAGE)
			? (int)status
			: MORI_EXIT_FAILED;
	/* Such as a file that could not be written. */
	if (node->status == MORI_EXIT_FAILED && !json_array_size(mori_json(node->out, "errors")))
		mori_fleet_fail(node, MORI_EXIT_FAILED, NULL, "it failed: %s",
				mori_json_text(reply, "stderr", ""));
}
