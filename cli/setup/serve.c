/*
 * A node's end of a fleet run. One process answers one request, whose "action" is one of:
 *   look     who the node is, and which runs it remembers
 *   plan     a dry run of the change or of the undo
 *   begin    note the run as this node's last, whether or not it comes to change the node
 *   change   apply or undo, and save the reply
 *   outcome  that saved reply, for a coordinator that has lost it
 * A reply has the exit "status", and in "out" what --json would print.
 */
#include "cli/model/profile.h"
#include "cli/setup/fleet.h"
#include "cli/setup/journal.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"

/* JSON: "run", its "time", whether it "changed" this node, and the last "attempt"'s "reply". */
#define FLEET_FILE MORI_STORE "/fleet.json"
#define OWN_PROFILE "/etc/mori/mori.conf"
#define SEND_SECONDS 20

/* New JSON; NULL if the file is missing or damaged. */
static json_t *read_json(const struct mori_setup *setup, const char *path)
{
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	json_t *value;

	mori_store_read(setup, path, &text);
	value = json_loads(mori_text_get(&text), 0, NULL);
	mori_json_clean(value);
	if (json_is_object(value))
		return value;
	json_decref(value);
	return NULL;
}

static bool save_record(const struct mori_setup *setup, const json_t *record)
{
	MORI_AUTO_FREE char *text = json_dumps(record, JSON_COMPACT);

	return text && mori_store_save(setup, FLEET_FILE, text);
}

static int look(struct mori_setup *setup, const json_t *request MORI_UNUSED, json_t *reply)
{
	const char *root = setup->target.node.root, *path = mori_journal_to_undo(setup);
	MORI_AUTO_JSON json_t *record = read_json(setup, FLEET_FILE),
			      *journal = read_json(setup, path);
	json_t *identity = mori_json_add_object(reply, "identity");

	mori_fact_set_text(identity, NODE_ID, mori_fact_text(setup->node, NODE_ID, NULL));
	mori_fact_set_text(identity, HOST_NETWORK_NAMESPACE,
			   mori_fact_text(setup->node, HOST_NETWORK_NAMESPACE, NULL));
	json_object_del(record, "reply");
	json_object_set(reply, "record", record);
	mori_json_set_bool(reply, "record_is_damaged",
			   !mori_json_text(record, "run", NULL) &&
				   mori_root_exists(root, FLEET_FILE));
	mori_json_set_bool(reply, "has_journal", mori_root_exists(root, "%s", path));
	mori_json_set_bool(reply, "has_boot_files", mori_json(journal, "boot"));
	mori_json_set_text(reply, "journal_run", mori_json_text(journal, "fleet_run", NULL));
	return MORI_EXIT_OK;
}

static bool has_other_profile(const struct mori_setup *setup)
{
	MORI_AUTO_FREE char *path = mori_format("%s" OWN_PROFILE, setup->target.node.root);
	MORI_AUTO_JSON json_t *own = NULL;

	return mori_root_exists(setup->target.node.root, OWN_PROFILE) &&
	       (mori_profile_load(path, "", &own) ||
		!json_equal(mori_json(own, "values"), mori_json(setup->profile, "values")));
}

static int plan(struct mori_setup *setup, const json_t *request, json_t *reply)
{
	bool undo = mori_json_true(request, "undo");
	int status;

	setup->dry_run = true;
	setup->rehearsal = !mori_json_true(request, "dry_run");
	status = setup->rehearsal ? mori_store_lock(setup) : MORI_EXIT_OK;
	if (status || undo)
		return status ?: mori_setup_undo(setup);
	status = mori_setup_change(setup);
	if (mori_json(setup->out, "class"))
		json_object_set_new(reply, "class", mori_fleet_describe_class(setup));
	mori_json_set_bool(reply, "has_other_profile", has_other_profile(setup));
	return status;
}

static int begin(struct mori_setup *setup, const json_t *request, json_t *reply MORI_UNUSED)
{
	MORI_AUTO_JSON json_t *record = json_pack("{ss?sI}", "run", setup->fleet_run, "time",
						  (json_int_t)mori_json_int(request, "time", 0));
	int status = mori_store_lock(setup);

	return status ?: save_record(setup, record) ? MORI_EXIT_OK : MORI_EXIT_FAILED;
}

/* The journal has the last word, also after a run that could not say how it ended. */
static void correct_result(const struct mori_setup *setup, bool undo)
{
	MORI_AUTO_JSON json_t *pending = read_json(setup, MORI_PENDING_JOURNAL),
			      *journal = read_json(setup, MORI_JOURNAL);

	if (mori_json_is(pending, "fleet_run", setup->fleet_run))
		mori_setup_set_result(setup, "not-restored");
	else if (!undo && mori_json_is(journal, "fleet_run", setup->fleet_run))
		mori_setup_set_result(setup, "applied");
}

/* While the lock is held, so that whoever waits for the lock then finds the reply. */
static int save_reply(const struct mori_setup *setup, const json_t *request, json_t *record,
		      json_t *reply, int status)
{
	correct_result(setup, mori_json_true(request, "undo"));
	mori_json_set_int(reply, "status", status);
	if (mori_json_is(record, "run", setup->fleet_run) &&
	    !mori_json_is(setup->out, "result", "refused"))
		mori_json_set_bool(record, "changed",
				   mori_json_is(setup->out, "result", "applied"));
	json_object_set(record, "attempt", mori_json(request, "attempt"));
	json_object_set(record, "reply", reply);
	save_record(setup, record);
	return status;
}

static bool is_answered(const json_t *record, const json_t *request)
{
	return mori_json_is(record, "attempt", mori_json_text(request, "attempt", NULL));
}

static int change(struct mori_setup *setup, const json_t *request, json_t *reply)
{
	bool undo = mori_json_true(request, "undo");
	int status = mori_store_lock(setup);
	MORI_AUTO_JSON json_t *record = read_json(setup, FLEET_FILE);
	struct mori_run run;

	if (status)
		return status;
	if (is_answered(record, request) ||
	    (!undo && !mori_json_is(record, "run", setup->fleet_run))) {
		mori_setup_fail(
			setup,
			"another fleet run has begun there, or this one was given up; nothing was changed");
		return MORI_EXIT_FAILED;
	}
	status = undo ? mori_setup_undo(setup) : mori_setup_change(setup);
	if (setup->finished) {
		mori_setup_final_run(setup, &run);
		json_object_set(reply, "node", mori_run_node(&run, 0));
		mori_run_free(&run);
	}
	return save_reply(setup, request, record, reply, status);
}

static int outcome(struct mori_setup *setup, const json_t *request, json_t *reply)
{
	bool undo = mori_json_true(request, "undo");
	int status = mori_store_lock(setup);
	MORI_AUTO_JSON json_t *record = read_json(setup, FLEET_FILE), *journal = NULL;

	if (status) {
		mori_setup_set_result(setup, "unknown");
		return status;
	}
	if (is_answered(record, request)) {
		json_object_update(reply, mori_json(record, "reply"));
		return (int)mori_json_int(reply, "status", MORI_EXIT_FAILED);
	}
	journal = read_json(setup, MORI_JOURNAL);
	if (undo && !mori_json_is(journal, "fleet_run", setup->fleet_run))
		mori_setup_set_result(setup, "undone");
	mori_setup_fail(setup, "its mori setup did not start, or was killed");
	/* This also turns away the request, should it still be on its way. */
	return save_reply(setup, request, record, reply, MORI_EXIT_FAILED);
}

static void take_options(struct mori_setup *setup, const json_t *request)
{
	setup->target.node = (struct mori_node_options){ mori_json_text(request, "root", ""),
							 mori_json_true(request, "live"),
							 mori_json_text(request, "devices", NULL) };
	setup->force = mori_json_true(request, "force");
	setup->persist = mori_json_true(request, "persist");
	setup->profile = json_incref(mori_json(request, "profile"));
	setup->fleet_run = mori_json_text(request, "run", NULL);
	setup->approved = mori_json(request, "approved");
	/* The coordinator's variables hold for every node, and so do those that it lacks. */
	mori_each_word(name, MORI_SETUP_VARIABLES, ",") {
		const char *value = mori_json_text(mori_json(request, "variables"), name, NULL);

		if (value)
			setenv(name, value, 1);
		else
			unsetenv(name);
	}
}

static int act(struct mori_setup *setup, const json_t *request, json_t *reply)
{
	static const struct {
		const char *name;
		int (*run)(struct mori_setup *setup, const json_t *request, json_t *reply);
	} actions[] = { { "look", look },
			{ "plan", plan },
			{ "begin", begin },
			{ "change", change },
			{ "outcome", outcome } };
	const char *root = setup->target.node.root;
	double wait = MAX(mori_json_real(request, "wait", 0), 0);
	int status;

	if (*root && !mori_root_exists(root, "/.")) {
		mori_setup_fail(setup, "it has no such folder as --root names");
		return MORI_EXIT_INCOMPLETE;
	}
	/* NICs that are not up yet are waited for once, ahead of the plan. */
	setup->wait_seconds = mori_json_is(request, "action", "plan") ? wait : 0;
	status = mori_setup_find_any_nics(setup);
	setup->wait_seconds = wait;
	setup->wait_given = mori_json(request, "wait");
	for (size_t i = 0; i < ARRAY_SIZE(actions); i++)
		if (mori_json_is(request, "action", actions[i].name))
			return status ?: actions[i].run(setup, request, reply);
	mori_setup_fail(setup, "the request is not known here");
	return MORI_EXIT_USAGE;
}

int mori_setup_serve(struct mori_setup *setup, struct mori_channel *coordinator,
		     const json_t *request)
{
	MORI_AUTO_JSON json_t *reply = json_pack("{sO}", "out", setup->out);
	int status;

	setup->coordinator = coordinator;
	take_options(setup, request);
	status = act(setup, request, reply);
	mori_json_set_int(reply, "status", status);
	mori_channel_send(coordinator, reply, mori_deadline_in(SEND_SECONDS));
	return status;
}
