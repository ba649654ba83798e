/* What a fleet run of setup tells its user. What holds for several nodes or NICs is said once. */
#include "cli/report/setup.h"

/* Of the remarks, errors or resets that differ between nodes. */
#define MAX_LINES 12
#define MAX_PLACES 8

/* A fold has, for each thing to say, each node's devices that it holds for. */
static void add_to_fold(json_t *fold, const char *what, const char *node, const char *device)
{
	json_t *nodes = json_object_get(fold, what) ?: mori_json_add_object(fold, what);
	json_t *devices = json_object_get(nodes, node) ?: mori_json_add_array(nodes, node);

	if (device && !mori_json_find(devices, "", device))
		json_array_append_new(devices, mori_json_new_text(device));
}

/* New text, such as "node[1-7] ionic_[0-7]; node8 ionic_3". */
static char *name_places(json_t *nodes, size_t most)
{
	MORI_AUTO_JSON json_t *groups = json_object();
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	size_t named = 0, unnamed = 0;
	const char *key;
	json_t *members;

	json_object_foreach(nodes, key, members) {
		MORI_AUTO_TEXT struct mori_text devices = { 0 };

		mori_hosts_compress(members, &devices);
		mori_group_add(groups, mori_text_get(&devices), key);
	}
	json_object_foreach(groups, key, members) {
		MORI_AUTO_TEXT struct mori_text names = { 0 };

		mori_hosts_compress(members, &names);
		if (named++ < most)
			mori_text_item(&text, "; ", "%s%s%s", names.data, *key ? " " : "", key);
		else
			unnamed += json_array_size(members);
	}
	if (unnamed)
		mori_text_add(&text, "; and some on %zu more", unnamed);
	return mori_format("%s", mori_text_get(&text));
}

/* Without a @prefix, the lines go to stderr. */
static void print_fold(const struct mori_setup *setup, json_t *fold, const char *prefix)
{
	size_t count = json_object_size(fold), shown = 0;
	const char *what;
	json_t *nodes;

	json_object_foreach(fold, what, nodes) {
		MORI_AUTO_FREE char *places = name_places(nodes, MAX_PLACES);
		MORI_AUTO_FREE char *line =
			shown < MAX_LINES
				? mori_format("%s: %s", places, what)
				: mori_format("and %zu more, which --json lists", count - shown);

		if (prefix)
			mori_setup_info(setup, "%s%s", prefix, line);
		else
			mori_complain("%s", line);
		if (shown++ == MAX_LINES)
			break;
	}
}

static void print_class(const struct mori_setup *setup)
{
	const char *path = mori_json_text(setup->profile, "path", NULL);
	const char *source = mori_json_text(setup->out, "class.source", NULL);
	MORI_AUTO_TEXT struct mori_text line = { 0 }, from = { 0 };

	if (!source)
		return;
	mori_hosts_compress(mori_json(setup->out, "class.from"), &from);
	mori_text_add(&line, "Profile: %s", path ?: "none");
	if (path && !mori_same(source, "profile"))
		mori_text_add(&line, " states no QoS for these NICs");
	if (from.length)
		mori_text_add(&line, "; all nodes get the class %s %s",
			      mori_same(source, "record") ? "that is recorded or forced on" : "of",
			      from.data);
	else if (!mori_same(source, "profile"))
		mori_text_add(&line, "; the defaults apply");
	mori_setup_info(setup, "%s", line.data);
	mori_print_switch_needs(setup);
}

/* A NIC's steps, without its name and as JSON text, are what is folded. */
static void fold_steps(const struct mori_fleet_node *node, json_t *fold)
{
	MORI_AUTO_JSON json_t *by_device = json_object();
	const char *device;
	json_t *steps;

	mori_each(step, mori_json(node->out, "steps")) {
		json_t *copy = json_deep_copy(step);

		device = mori_json_text(step, "device", "?");
		json_object_del(copy, "device");
		json_array_append_new(json_object_get(by_device, device)
					      ?: mori_json_add_array(by_device, device),
				      copy);
	}
	json_object_foreach(by_device, device, steps) {
		MORI_AUTO_FREE char *key = json_dumps(steps, JSON_COMPACT);

		add_to_fold(fold, key, node->name, device);
	}
}

static void print_steps(const struct mori_fleet *fleet)
{
	const struct mori_setup *setup = fleet->setup;
	MORI_AUTO_JSON json_t *fold = json_object();
	size_t total = 0, changed = 0;
	const char *key;
	json_t *nodes;

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++) {
		total += json_array_size(mori_json(node->out, "steps"));
		changed += json_array_size(mori_json(node->out, "steps")) > 0;
		fold_steps(node, fold);
	}
	mori_setup_info(setup, "%s", "");
	if (total)
		mori_setup_info(setup, "Plan: %zu step%s on %zu of %d node%s", total,
				total == 1 ? "" : "s", changed, fleet->count,
				fleet->count == 1 ? "" : "s");
	else
		mori_setup_info(setup, "Plan: nothing to change in the NICs that could be read");
	json_object_foreach(fold, key, nodes) {
		MORI_AUTO_JSON json_t *steps = json_loads(key, 0, NULL);
		MORI_AUTO_FREE char *places = name_places(nodes, SIZE_MAX);

		mori_setup_info(setup, "  %s", places);
		mori_each(step, steps)
			mori_print_step(setup, step);
	}
}

static void print_remarks(const struct mori_fleet *fleet, const char *kind, const char *prefix)
{
	MORI_AUTO_JSON json_t *fold = json_object();

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		mori_each(remark, mori_json(node->out, "remarks"))
			if (mori_json_is(remark, "kind", kind))
				add_to_fold(fold, mori_json_text(remark, "message", "?"),
					    node->name, mori_json_text(remark, "device", NULL));
	print_fold(fleet->setup, fold, prefix);
}

void mori_print_fleet_plan(const struct mori_fleet *fleet)
{
	const struct mori_setup *setup = fleet->setup;

	if (fleet->undo && fleet->run)
		mori_setup_info(setup, "Undoing the run %s", fleet->run);
	else if (fleet->undo)
		mori_setup_info(setup, "No node that answered has been in a fleet run.");
	print_class(setup);
	/* Without one class, each node's steps are toward its own. */
	if (!json_array_size(mori_json(setup->out, "errors")))
		print_steps(fleet);
	if (setup->persist)
		mori_setup_info(setup, "--persist also installs mori-setup.service on each node.");
	if (fleet->leaves_out_coordinator)
		mori_setup_info(
			setup,
			"Note: this node is not named, so it stays as it is; add localhost to include it");
	print_remarks(fleet, "note", "Note: ");
	print_remarks(fleet, "gap", NULL);
	print_remarks(fleet, "obstacle", NULL);
}

/* New JSON: a fold of the strings in each node's array @key. */
static json_t *fold_texts(const struct mori_fleet *fleet, const char *key)
{
	json_t *fold = json_object();

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		mori_each(text, mori_json(node->out, key))
			add_to_fold(fold, mori_json_text(text, "", "?"), node->name, NULL);
	return fold;
}

/* Takes @names. */
static void print_names(const struct mori_setup *setup, const char *title, json_t *names)
{
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	mori_hosts_compress(names, &list);
	if (list.length)
		mori_setup_info(setup, "%s (%zu): %s", title, json_array_size(names), list.data);
	json_decref(names);
}

static void print_units(const struct mori_fleet *fleet)
{
	json_t *with = json_array(), *without = json_array();

	for (struct mori_fleet_node *node = fleet->nodes; node < fleet->end; node++)
		if (mori_json(node->out, "unit") && mori_fleet_node_is(node, "applied,unchanged"))
			json_array_append_new(mori_json_true(node->out, "unit.installed") ? with
											  : without,
					      mori_json_new_text(node->name));
	print_names(fleet->setup, "Boot unit installed and enabled", with);
	print_names(fleet->setup, "No boot unit installed, as without systemd; --json has its text",
		    without);
}

static void print_next_steps(const struct mori_fleet *fleet)
{
	const struct mori_setup *setup = fleet->setup;
	const char *undo = mori_json_text(setup->out, "undo", NULL);
	MORI_AUTO_JSON json_t *resets = fold_texts(fleet, "resets");

	if (json_object_size(resets))
		mori_setup_info(
			setup,
			"The firmware options take effect after a reboot, or after this, which takes the NIC down:");
	print_fold(setup, resets, "  ");
	if (mori_json_is(setup->out, "result", "applied") && !setup->persist)
		mori_setup_info(setup, "Without --persist, these settings last until a reboot.");
	if (mori_json_is(setup->out, "result", "stopped") && !fleet->undo)
		mori_setup_info(
			setup,
			"To go on, mend the fault or leave that node out, and run this again.");
	if (undo)
		mori_setup_info(setup, "To %s: %s", fleet->undo ? "go on" : "undo", undo);
}

void mori_print_fleet_outcome(const struct mori_fleet *fleet)
{
	static const char *const titles[][2] = {
		{ "applied", "Changed" },
		{ "undone", "Undone" },
		{ "unchanged", "Nothing to change" },
		{ "skipped", "Nothing of that run to undo" },
		{ "rolled-back", "Rolled back" },
		{ "not-restored", "Failed, and not wholly restored" },
		{ "unknown", "Lost while being changed" },
		{ "refused", "Refused, and not touched" },
		{ "unreached", "Not reached" },
		{ "untouched,planned", "Not touched" },
	};
	const struct mori_setup *setup = fleet->setup;
	MORI_AUTO_JSON json_t *errors = fold_texts(fleet, "errors");

	print_fold(setup, errors, NULL);
	if (fleet->ready && setup->dry_run) {
		mori_setup_info(setup, "This was a dry run; nothing was changed.");
		return;
	}
	if (!fleet->ready)
		mori_setup_fail(setup, "no node was changed");
	else if (!fleet->finished)
		mori_setup_fail(setup, "the run has stopped");
	mori_setup_info(setup, "%s", "");
	for (size_t i = 0; i < ARRAY_SIZE(titles); i++)
		print_names(setup, titles[i][1], mori_fleet_names(fleet, titles[i][0]));
	print_units(fleet);
	print_next_steps(fleet);
}
