#include "cli/rules/switch_fixes.h"

#include "cli/analysis/cabling.h"

struct map {
	struct mori_cabling cabling;
	json_t *nodes; /* their indexes, by name */
};

/* The words decide, so that no rule or log pattern has to ask for it. */
static bool points_at_cable(const struct mori_finding *finding)
{
	const char *fix = finding->fix;

	if (!fix || finding->status < MORI_WARN || !finding->node ||
	    (!finding->device && !mori_same(finding->culprit, "node")))
		return false;
	return (strstr(fix, "cable") && !strstr(fix, "power cable")) || strstr(fix, "optic") ||
	       strstr(fix, "switch port");
}

static struct map read_map(const struct mori_run *run)
{
	struct map map = { 0 };

	if (!run)
		return map;
	map = (struct map){ mori_cabling_of(run), json_object() };
	mori_each_node(node, run)
		mori_json_set_int(map.nodes, mori_fact_text(node, NODE_NAME, ""), (long)node_index);
	return map;
}

/* Adds the finding's cables to @text, but those whose interface is in the set @named. */
static void add_cables(const struct map *map, const struct mori_finding *finding, const char *when,
		       json_t *named, struct mori_text *text)
{
	json_t *node = json_object_get(map->nodes, finding->node);

	if (!node || !map->cabling.cable_count)
		return;
	mori_each_cable(cable, &map->cabling, json_integer_value(node))
	{
		if (json_object_get(named, cable->netdev) ||
		    (finding->device && !mori_fact_is(cable->nic, NIC_NAME, finding->device)))
			continue;
		mori_json_set_bool(named, cable->netdev, true);
		mori_cable_describe(&map->cabling, cable, text);
		mori_text_add(text, "%s", when);
	}
}

void mori_name_switch_ports(const struct mori_run *run, struct mori_findings *findings)
{
	struct map now = { 0 }, before = { 0 };

	for (int i = 0; i < findings->count; i++) {
		struct mori_finding *finding = &findings->items[i];
		MORI_AUTO_TEXT struct mori_text ports = { 0 };
		MORI_AUTO_JSON json_t *named = NULL;
		MORI_AUTO_FREE char *fix = NULL;

		if (!points_at_cable(finding))
			continue;
		if (!now.nodes) {
			now = read_map(run);
			before = read_map(run->baseline);
		}
		named = json_object();
		add_cables(&now, finding, "", named, &ports);
		/* No switch is heard on a link that is down, which is when its port is wanted most.
		 */
		add_cables(&before, finding, " in the baseline", named, &ports);
		if (!ports.length)
			continue;
		fix = finding->fix;
		finding->fix = mori_format("%s" MORI_SWITCH_PORT_MARK "%s", fix, ports.data);
	}
	mori_cabling_free(&now.cabling);
	mori_cabling_free(&before.cabling);
	json_decref(now.nodes);
	json_decref(before.nodes);
}
