/* What many nodes are, in a few lines: nodes that are alike share theirs. */
#include "cli/report/diagnosis.h"
#include "cli/util/hosts.h"

#define MAX_KINDS 6

static void count_line(json_t *lines, const char *line)
{
	mori_json_set_int(lines, line, json_integer_value(json_object_get(lines, line)) + 1);
}

static void count_device(json_t *lines, const json_t *row, const char *noun)
{
	MORI_AUTO_TEXT struct mori_text line = { 0 };

	mori_text_add(&line, "%s", mori_json_text(row, "model_name", noun));
	if (mori_json(row, "model"))
		mori_text_add(&line, " [%s]", mori_json_text(row, "model", "?"));
	if (mori_json(row, "firmware"))
		mori_text_add(&line, ", firmware %s", mori_json_text(row, "firmware", "?"));
	if (mori_json_is(row, "role", "incidental"))
		mori_text_add(&line, ", incidental");
	count_line(lines, line.data);
}

/* New JSON: the part of @inventory that nodes of one kind share. */
static json_t *describe_kind(const json_t *inventory)
{
	static const char *const keys[] = { "system",	 "kernel", "container", "virtual_machine",
					    "rdma_core", "amdgpu", "rocm" };
	json_t *kind = json_object(), *devices = mori_json_add_object(kind, "devices");

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		json_object_set(kind, keys[i], json_object_get(inventory, keys[i]));
	mori_each(gpu, mori_json(inventory, "gpus"))
		count_device(devices, gpu, "GPU");
	mori_each(nic, mori_json(inventory, "nics"))
		count_device(devices, nic, "NIC");
	return kind;
}

static void print_kind(struct mori_page *page, json_t *kind, json_t *names)
{
	MORI_AUTO_TEXT struct mori_text list = { 0 };
	const char *line;
	json_t *count;

	mori_hosts_compress(names, &list);
	mori_json_set_text(kind, "name", list.data);
	mori_inventory_print(page, kind);
	json_object_foreach(mori_json(kind, "devices"), line, count)
		fprintf(page->out, "  %ld x %s\n", mori_json_int(count, "", 0), line);
}

/* The commonest kinds come first. */
static void print_kinds(struct mori_page *page, json_t *groups, const json_t *kinds)
{
	for (int shown = 0; shown < MAX_KINDS && json_object_size(groups); shown++) {
		const char *key, *best = NULL;
		size_t most = 0;
		json_t *names;

		json_object_foreach(groups, key, names) {
			if (json_array_size(names) > most) {
				most = json_array_size(names);
				best = key;
			}
		}
		print_kind(page, json_object_get(kinds, best), json_object_get(groups, best));
		json_object_del(groups, best);
	}
	if (json_object_size(groups))
		fprintf(page->out, "\nThere are %zu more kinds of node, which --json lists.\n",
			json_object_size(groups));
}

struct rate {
	double value;
	const json_t *row;
};

static int compare_rates(const void *a, const void *b)
{
	double left = ((const struct rate *)a)->value, right = ((const struct rate *)b)->value;

	return (left > right) - (left < right);
}

static void describe_spread(json_t *watched, const char *key, const char *title, json_t *rows)
{
	MORI_AUTO_FREE struct rate *rates = mori_alloc(json_array_size(watched), sizeof(*rates));
	size_t count = 0;
	json_t *row;

	mori_each(nic, watched)
		if (mori_json_real(nic, key, -1) >= 0)
			rates[count++] = (struct rate){ mori_json_real(nic, key, 0), nic };
	if (!count)
		return;
	qsort(rates, count, sizeof(*rates), compare_rates);
	row = mori_json_append_object(rows);
	mori_json_set_text(row, "title", title);
	mori_json_set_int(row, "nics", (long)count);
	mori_json_set_real(row, "least", rates[0].value);
	mori_json_set_real(row, "median", rates[count / 2].value);
	mori_json_set_real(row, "most", rates[count - 1].value);
	if (rates[0].value < rates[count / 2].value)
		json_object_set(row, "least_at", mori_json(rates[0].row, "place"));
	if (rates[count - 1].value > rates[count / 2].value)
		json_object_set(row, "most_at", mori_json(rates[count - 1].row, "place"));
}

static void print_watched(struct mori_page *page, json_t *watched)
{
	static const char *const measures[][2] = {
		{ "tx_gbps", "Gb/s out" },	 { "rx_gbps", "Gb/s in" },
		{ "pause_sent", "Pauses out" },	 { "pause_received", "Pauses in" },
		{ "cnp_sent", "CNPs out" },	 { "cnp_received", "CNPs in" },
		{ "retransmits", "Retransmits" }
	};
	static const char *const columns[] = { "title",	 "",	  "nics",    "NICs",	 "median",
					       "Median", "least", "Least",   "least_at", "At",
					       "most",	 "Most",  "most_at", "At",	 NULL };
	MORI_AUTO_JSON json_t *rows = json_array();

	for (size_t i = 0; i < ARRAY_SIZE(measures); i++)
		describe_spread(watched, measures[i][0], measures[i][1], rows);
	if (!json_array_size(rows))
		return;
	mori_page_heading(page, "Watched, per second and NIC; --json has each NIC");
	mori_print_table(page, rows, columns);
}

void mori_inventories_print(struct mori_page *page, const struct mori_run *run)
{
	MORI_AUTO_JSON json_t *groups = json_object(), *kinds = json_object();
	MORI_AUTO_JSON json_t *watched = json_array();

	mori_each_node(node, run) {
		MORI_AUTO_JSON json_t *inventory = mori_inventory_make(node);
		json_t *kind = describe_kind(inventory);
		MORI_AUTO_FREE char *key = json_dumps(kind, JSON_COMPACT | JSON_SORT_KEYS);
		const char *name = mori_fact_text(node, NODE_NAME, "?");

		mori_group_add(groups, key, name);
		json_object_set_new(kinds, key, kind);
		mori_each(nic, mori_json(inventory, "watch")) {
			mori_json_set_format(nic, "place", "%s %s", name,
					     mori_json_text(nic, "name", "?"));
			json_array_append(watched, nic);
		}
	}
	print_watched(page, watched);
	print_kinds(page, groups, kinds);
}
