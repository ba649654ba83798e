#include "cli/report/fold.h"

#include "cli/util/hosts.h"

#define MAX_NAMED 8
/* Up to here, names are easier to read and to search for than a range. */
#define MAX_SPELT_OUT 3
#define BEFORE_REASON " unknown: "

void mori_add_device_name(struct mori_text *text, const struct mori_finding *finding)
{
	const char *serial = mori_fact_text(finding->gpu, GPU_SERIAL, NULL);
	const char *id = mori_fact_text(finding->gpu, GPU_UNIQUE_ID, NULL);
	long index = mori_fact_int(finding->gpu, GPU_INDEX, -1);
	MORI_AUTO_TEXT struct mori_text names = { 0 };

	if (index >= 0)
		mori_text_item(&names, ", ", "GPU %ld", index);
	if (serial || id)
		mori_text_item(&names, ", ", "%s %s", serial ? "serial" : "id",
			       serial ? serial : id);
	mori_text_add(text, "%s", finding->device);
	if (names.length)
		mori_text_add(text, " (%s)", names.data);
}

/* The number of the fold that says the same as @finding, or else of the next one. */
static int fold_number(json_t *numbers, const struct mori_finding *finding)
{
	MORI_AUTO_FREE char *key = mori_format("%s %d %d %s", finding->rule->id, finding->status,
					       !finding->device, finding->message);

	if (!json_object_get(numbers, key))
		json_object_set_new_nocheck(numbers, key,
					    json_integer((long)json_object_size(numbers)));
	return (int)json_integer_value(json_object_get(numbers, key));
}

static int count_with_rule(const struct mori_report *report, const struct mori_finding *like)
{
	int count = 0;

	for (int i = 0; i < report->findings.count; i++)
		count += report->findings.items[i].rule == like->rule &&
			 !report->findings.items[i].device == !like->device;
	return count;
}

static const char *plural_noun(const struct mori_report *report, const struct mori_finding *finding)
{
	json_t *node = mori_fact_find(report->run->facts, RUN_NODES, NODE_NAME, finding->node);

	if (mori_node_nic(node, finding->device))
		return "NICs";
	return finding->gpu ? "GPUs" : "devices";
}

static void add_names(struct mori_text *text, json_t *names)
{
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	if (json_array_size(names) > MAX_SPELT_OUT)
		mori_hosts_compress(names, &list);
	/* Names that make no range, such as PCI addresses, need blanks to wrap at. */
	if (!strchr(mori_text_get(&list), '[')) {
		mori_text_free(&list);
		mori_json_join(&list, ", ", names);
	}
	mori_text_add(text, "%s", mori_text_get(&list));
}

/* Adds the members from @first on that are of its node to @groups. Returns the one after them. */
static int add_to_group(const struct mori_fold *fold, int first, json_t *groups)
{
	const char *node = fold->members[first]->node;
	MORI_AUTO_JSON json_t *devices = json_array();
	MORI_AUTO_TEXT struct mori_text list = { 0 }, in_full = { 0 };
	bool any_gpu = false;
	int i;

	for (i = first; i < fold->count && mori_same_or_null(fold->members[i]->node, node); i++) {
		if (!fold->members[i]->device)
			continue;
		json_array_append_new(devices, mori_json_new_text(fold->members[i]->device));
		mori_text_item(&in_full, ", ", "%s", "");
		mori_add_device_name(&in_full, fold->members[i]);
		any_gpu |= !!fold->members[i]->gpu;
	}
	add_names(&list, devices);
	if (!json_object_get(groups, list.data))
		json_object_set_new(groups, list.data,
				    json_pack("{s[]ss}", "nodes", "in_full",
					      any_gpu ? in_full.data : list.data));
	json_array_append_new(mori_json(json_object_get(groups, list.data), "nodes"),
			      mori_json_new_text(node ? node : "?"));
	return i;
}

/* A fault often hits the same devices on many nodes, so nodes are grouped by their devices. */
static void name_members(const struct mori_fold *fold, bool with_nodes, struct mori_text *text)
{
	MORI_AUTO_JSON json_t *groups = json_object();
	size_t named = 0, unnamed = 0;
	const char *devices;
	json_t *group;

	for (int i = 0; i < fold->count;)
		i = add_to_group(fold, i, groups);
	json_object_foreach(groups, devices, group) {
		json_t *nodes = mori_json(group, "nodes");

		if (named++ >= MAX_NAMED) {
			unnamed += json_array_size(nodes);
			continue;
		}
		mori_text_item(text, "; ", "%s", "");
		if (with_nodes)
			add_names(text, nodes);
		/* A serial number is of one node's GPU. */
		mori_text_add(text, "%s%s", with_nodes && *devices ? " " : "",
			      json_array_size(nodes) > 1
				      ? devices
				      : mori_json_text(group, "in_full", devices));
	}
	if (unnamed)
		mori_text_add(text, "; and some on %zu more nodes", unnamed);
}

static char *describe_subject(const struct mori_report *report, const struct mori_fold *fold)
{
	const struct mori_finding *first = fold->members[0];
	size_t nodes = json_array_size(mori_fact(report->run->facts, RUN_NODES));
	MORI_AUTO_TEXT struct mori_text text = { 0 };

	if (first->names_itself)
		return mori_format("%s", "");
	/* Counting is enough for the devices that pass; those with a fault are named. */
	if (first->device && fold->count > 2 &&
	    (first->status <= MORI_PASS ||
	     (first->status <= MORI_UNKNOWN && fold->count == count_with_rule(report, first))))
		mori_text_add(&text, "each of %d %s", fold->count, plural_noun(report, first));
	else if (first->device || (first->node && !first->everywhere &&
				   (fold->count < (int)nodes || first->status > MORI_PASS)))
		name_members(fold, nodes > 1 || first->rule->scope == MORI_PER_RUN, &text);
	return mori_format("%s%s", mori_text_get(&text), text.length ? ": " : "");
}

/* The R of "A is unknown: R", or of "A is unknown: R; B is unknown: R"; or else all of @message. */
static const char *reason_in(const char *message)
{
	const char *reason = message;

	for (const char *mark; (mark = strstr(reason, BEFORE_REASON));)
		reason = mark + strlen(BEFORE_REASON);
	mori_each_word(part, message, ";") {
		const char *mark = strstr(part, BEFORE_REASON);

		if (!mark || strcmp(mark + strlen(BEFORE_REASON), reason))
			return message;
	}
	return reason;
}

bool mori_folds_share_reason(const struct mori_fold *a, const struct mori_fold *b)
{
	const struct mori_finding *one = a->members[0], *other = b->members[0];

	return !strcmp(a->reason, b->reason) && !strcmp(a->subject, b->subject) &&
	       (mori_same_or_null(one->fix, other->fix) || !strcmp(one->message, other->message));
}

struct mori_folds mori_fold(const struct mori_report *report,
			    bool (*wanted)(const struct mori_finding *finding,
					   const void *argument),
			    const void *argument)
{
	struct mori_folds folds = { 0 };
	MORI_AUTO_JSON json_t *numbers = json_object();

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];
		struct mori_fold *fold;
		int at;

		if (!wanted(finding, argument))
			continue;
		at = fold_number(numbers, finding);
		if (!folds.items || at == folds.count)
			folds.items = mori_grow(folds.items, folds.count++, sizeof(*folds.items));
		fold = &folds.items[at];
		fold->members = mori_grow(fold->members, fold->count, sizeof(*fold->members));
		fold->members[fold->count++] = finding;
	}
	for (int i = 0; i < folds.count; i++) {
		folds.items[i].subject = describe_subject(report, &folds.items[i]);
		folds.items[i].reason = reason_in(folds.items[i].members[0]->message);
	}
	return folds;
}

void mori_folds_free(struct mori_folds *folds)
{
	for (int i = 0; i < folds->count; i++) {
		free(folds->items[i].members);
		free(folds->items[i].subject);
	}
	free(folds->items);
}
