/* Which run a fleet's --undo takes back, and on which nodes. */
#include "cli/setup/fleet.h"
#include "runtime/base/env.h"

/* Every node of a run remembers it, so a part of the fleet knows the last run too. */
static const char *find_last_run(struct mori_fleet *fleet)
{
	const char *run = NULL;
	long latest = -1;

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		if (mori_json_true(node->look, "record_is_damaged"))
			mori_fleet_fail(
				node, MORI_EXIT_INCOMPLETE, "refused",
				"its /var/lib/mori/fleet.json is damaged, so its last run is unknown; name the run with --run");
		if (mori_json_text(node->look, "record.run", NULL) &&
		    mori_json_int(node->look, "record.time", 0) > latest) {
			latest = mori_json_int(node->look, "record.time", 0);
			run = mori_json_text(node->look, "record.run", NULL);
		}
	}
	return run;
}

static void skip(const struct mori_fleet *fleet, struct mori_fleet_node *node)
{
	const char *other = mori_json_text(node->look, "journal_run", NULL);
	MORI_AUTO_TEXT struct mori_text word = { 0 };

	mori_json_set_text(node->out, "result", "skipped");
	if (!mori_json_true(node->look, "has_journal"))
		return;
	if (fleet->run && mori_json_is(node->look, "record.run", fleet->run) &&
	    mori_json_true(node->look, "record.changed")) {
		mori_fleet_remark(
			node, "gap",
			"that run changed it, but its journal has since been replaced or damaged, so it is left as it is");
		node->status = MORI_EXIT_INCOMPLETE;
	} else if (other) {
		mori_text_quote(&word, other);
		mori_fleet_remark(
			node, "note",
			"its last change is of another run, and stays; --run %s takes that back",
			word.data);
	} else {
		mori_fleet_remark(
			node, "note",
			"its last change was made on the node itself, and stays; 'mori setup --undo' there takes that back");
	}
}

bool mori_fleet_choose_run(struct mori_fleet *fleet)
{
	bool known = !fleet->run;

	if (!fleet->run)
		fleet->run = find_last_run(fleet);
	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		bool has_it = fleet->run && mori_json_is(node->look, "journal_run", fleet->run);

		/* A node that did not answer may have it. */
		known = known || has_it || !node->look ||
			mori_json_is(node->look, "record.run", fleet->run);
		if (!has_it && mori_fleet_node_is(node, "untouched"))
			skip(fleet, node);
	}
	if (!known)
		mori_setup_fail(fleet->setup, "none of these nodes has a journal of the run %s",
				fleet->run);
	return known;
}

static void add_word(struct mori_text *command, const char *before, const char *word)
{
	mori_text_add(command, "%s", before);
	mori_text_quote(command, word);
}

char *mori_fleet_undo_command(const struct mori_fleet *fleet, json_t *names)
{
	const struct mori_node_options *target = &fleet->setup->target.node;
	MORI_AUTO_TEXT struct mori_text command = { 0 }, list = { 0 };

	if (mori_env_text("SSH_USER"))
		add_word(&command, "SSH_USER=", mori_env_text("SSH_USER"));
	mori_text_item(&command, " ", "mori setup --undo");
	add_word(&command, " --run ", fleet->run ?: "");
	if (*target->root)
		add_word(&command, target->live ? " --live --root " : " --root ", target->root);
	if (fleet->reach.remote_exec)
		add_word(&command, " --remote-exec ", fleet->reach.remote_exec);
	mori_hosts_compress(names, &list);
	add_word(&command, " ", mori_text_get(&list));
	return mori_format("%s", command.data);
}
