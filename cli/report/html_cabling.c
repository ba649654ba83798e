/* The page's cabling map: a column for each rail, and a row for nodes that share their switches. */
#include "cli/analysis/cabling.h"
#include "cli/report/html.h"
#include "cli/util/hosts.h"

#define CABLING_RULE "fabric.cabling"
#define MAX_ROWS 128
#define MAX_UNFOLDED 16
#define MAX_PORT_LIST 40

struct map {
	const struct mori_run *run;
	const struct mori_cabling *cabling;
	json_t *doubts; /* by node and device, the status of the cabling rule if it is no pass */
};

static json_t *find_doubts(const struct mori_report *report)
{
	json_t *doubts = json_object();

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];

		if (finding->status >= MORI_UNKNOWN && finding->node && finding->device &&
		    mori_same(finding->rule->id, CABLING_RULE))
			mori_json_set_int(json_object_get(doubts, finding->node)
						  ?: mori_json_add_object(doubts, finding->node),
					  finding->device, finding->status);
	}
	return doubts;
}

static const char *name_of(const struct map *map, int node)
{
	return mori_fact_text(mori_run_node(map->run, node), NODE_NAME, "?");
}

/* MORI_SKIP if there is none. */
static enum mori_severity doubt_of(const struct map *map, const struct mori_cable *cable)
{
	return json_integer_value(
		json_object_get(json_object_get(map->doubts, name_of(map, cable->node)),
				mori_fact_text(cable->nic, NIC_NAME, "")));
}

/* Adds to @rows the nodes that have a doubt, or else those that have none. */
static void fold_nodes(const struct map *map, bool doubted, json_t *rows)
{
	for (int node = 0; node < map->cabling->node_count; node++) {
		MORI_AUTO_TEXT struct mori_text key = { 0 };

		if (doubted != !!json_object_get(map->doubts, name_of(map, node)))
			continue;
		mori_text_add(&key, "%d", map->cabling->node_count > MAX_UNFOLDED ? -1 : node);
		mori_each_cable(cable, map->cabling, node) mori_text_add(
			&key, " %d:%d:%d", cable->rail, cable->leaf, doubt_of(map, cable));
		json_array_append_new(json_object_get(rows, key.data)
					      ?: mori_json_add_array(rows, key.data),
				      json_integer(node));
	}
}

/* All of a row's @nodes have as many cables, and this is about the one at @position. */
static void put_ports(struct mori_page *page, const struct mori_cabling *cabling, json_t *nodes,
		      long position)
{
	MORI_AUTO_JSON json_t *ports = json_array();
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	mori_each(node, nodes) {
		long cable = cabling->first_cable[json_integer_value(node)] + position;

		json_array_append_new(ports, mori_json_new_text(cabling->cables[cable].port));
	}
	mori_hosts_compress(ports, &list);
	if (list.length > MAX_PORT_LIST && json_array_size(ports) > 1)
		fprintf(page->out, "%zu ports", json_array_size(ports));
	else
		mori_html_text(page, list.data);
}

static void put_rail(struct mori_page *page, const struct map *map, json_t *nodes, int rail)
{
	const struct mori_cabling *cabling = map->cabling;
	int first = (int)json_integer_value(json_array_get(nodes, 0));
	bool any = false;

	fputs("<td>", page->out);
	mori_each_cable(cable, cabling, first)
	{
		enum mori_severity doubt;

		if (cable->rail != rail)
			continue;
		doubt = doubt_of(map, cable);
		fputs("<div>", page->out);
		mori_html_text(page, cabling->switches[cable->leaf]);
		fputs(" <span class=\"quiet\">", page->out);
		put_ports(page, cabling, nodes,
			  cable - cabling->cables - cabling->first_cable[first]);
		fputs("</span> ", page->out);
		if (doubt)
			mori_html_status(page, doubt);
		fputs("</div>", page->out);
		any = true;
	}
	fputs(any ? "</td>" : "-</td>", page->out);
}

static void put_row(struct mori_page *page, const struct map *map, json_t *nodes)
{
	MORI_AUTO_JSON json_t *names = json_array();

	mori_each(node, nodes)
		json_array_append_new(
			names, mori_json_new_text(name_of(map, (int)json_integer_value(node))));
	fputs("<tr><td>", page->out);
	mori_html_names(page, names);
	fputs("</td>", page->out);
	for (int rail = 0; rail < map->cabling->rail_count; rail++)
		put_rail(page, map, nodes, rail);
	fputs("</tr>\n", page->out);
}

void mori_html_cabling(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_CABLING struct mori_cabling cabling = mori_cabling_of(report->run);
	MORI_AUTO_JSON json_t *doubts = find_doubts(report), *rows = json_object();
	struct map map = { report->run, &cabling, doubts };
	size_t shown = 0, omitted = 0;
	const char *key;
	json_t *nodes;

	fputs("<h2>Cabling</h2>", page->out);
	if (!cabling.cable_count) {
		fputs("<p class=\"quiet\">No NIC's switch is known. That takes lldpd on the nodes, or --lldp.</p>\n",
		      page->out);
		return;
	}
	fold_nodes(&map, true, rows);
	fold_nodes(&map, false, rows);
	fprintf(page->out,
		"<p class=\"quiet\">The switch and port that LLDP names for each rail: %d cable%s to %d switch%s. A dash is not known.</p>"
		"<div class=\"wide\"><table class=\"list cabling\"><tr><th>Nodes</th>",
		cabling.cable_count, cabling.cable_count == 1 ? "" : "s", cabling.switch_count,
		cabling.switch_count == 1 ? "" : "es");
	for (int rail = 0; rail < cabling.rail_count; rail++)
		fprintf(page->out, "<th>Rail %d</th>", rail);
	fputs("</tr>\n", page->out);
	json_object_foreach(rows, key, nodes) {
		if (shown++ < MAX_ROWS)
			put_row(page, &map, nodes);
		else
			omitted += json_array_size(nodes);
	}
	fputs("</table></div>\n", page->out);
	mori_html_omitted(page, omitted, "nodes");
}
