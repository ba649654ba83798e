#include "cli/analysis/cabling.h"

#include <ctype.h>

#define MAX_NAME_LENGTH 64

/* Fixes get pasted into shells, and an apostrophe in their prose would undo any quoting. */
static char *plain_text(const json_t *record, enum mori_fact fact)
{
	char *text = mori_format("%.*s", MAX_NAME_LENGTH, mori_fact_text(record, fact, ""));

	for (char *at = mori_scrub_ascii(text); *at; at++)
		if (!isalnum((unsigned char)*at) && !strchr(" +-./:=@_", *at))
			*at = '_';
	return text;
}

static char *name_port(const json_t *lldp)
{
	MORI_AUTO_FREE char *port = plain_text(lldp, LLDP_PORT);
	MORI_AUTO_FREE char *id = plain_text(lldp, LLDP_PORT_ID);

	return *id ? mori_format("%s (id %s)", port, id) : mori_format("%s", *port ? port : "?");
}

/* Factory names repeat, and the two switches of an MLAG pair may share a chassis id. */
static int find_switch(json_t *by_name, json_t *heard, json_t *lldp)
{
	const char *name = mori_fact_text(lldp, LLDP_SWITCH, "");
	const char *chassis = mori_fact_text(lldp, LLDP_CHASSIS, "");
	json_t *namesakes = json_object_get(by_name, name) ?: mori_json_add_object(by_name, name);

	if (!json_object_get(namesakes, chassis)) {
		mori_json_set_int(namesakes, chassis, (long)json_array_size(heard));
		json_array_append(heard, lldp);
	}
	return (int)json_integer_value(json_object_get(namesakes, chassis));
}

static char *name_switch(const json_t *by_name, const json_t *lldp)
{
	MORI_AUTO_FREE char *name = plain_text(lldp, LLDP_SWITCH);
	MORI_AUTO_FREE char *chassis = plain_text(lldp, LLDP_CHASSIS);
	json_t *namesakes = json_object_get(by_name, mori_fact_text(lldp, LLDP_SWITCH, ""));

	if (*name && json_object_size(namesakes) > 1)
		return mori_format("%s (%s)", name, chassis);
	return mori_format("%s", *name ? name : chassis);
}

static void add_cables(struct mori_cabling *cabling, struct mori_cable cable, json_t *by_name,
		       json_t *heard)
{
	json_t *ports = mori_fact(cable.nic, NIC_LLDP);

	cable.bonded = json_array_size(ports) > 1;
	cable.complete = true;
	mori_each(lldp, ports)
		cable.complete &= mori_fact_text(lldp, LLDP_CHASSIS, NULL) != NULL;
	mori_each(lldp, ports) {
		if (!mori_fact_text(lldp, LLDP_CHASSIS, NULL) || lldp_index >= MORI_MAX_PORTS)
			continue;
		cable.netdev = mori_fact_text(lldp, LLDP_NETDEV, "?");
		cable.leaf = find_switch(by_name, heard, lldp);
		cable.port = name_port(lldp);
		cabling->cables = mori_grow(cabling->cables, cabling->cable_count, sizeof(cable));
		cabling->cables[cabling->cable_count++] = cable;
	}
}

struct mori_cabling mori_cabling_of(const struct mori_run *run)
{
	struct mori_cabling cabling = { mori_alloc(1, sizeof(struct mori_cable)),
					mori_alloc(mori_run_size(run) + 1, sizeof(int)) };
	MORI_AUTO_JSON json_t *by_name = json_object(), *heard = json_array();

	mori_each_node(node, run) {
		int rail = 0;

		mori_each_fact(nic, node, NODE_NICS)
			if (mori_fact_true(nic, NIC_FABRIC) && rail < MORI_MAX_PORTS)
				add_cables(&cabling,
					   (struct mori_cable){ cabling.node_count, rail++, nic },
					   by_name, heard);
		cabling.rail_count = MAX(cabling.rail_count, rail);
		cabling.first_cable[++cabling.node_count] = cabling.cable_count;
	}
	cabling.switches = mori_alloc(json_array_size(heard), sizeof(char *));
	mori_each(lldp, heard)
		cabling.switches[cabling.switch_count++] = name_switch(by_name, lldp);
	return cabling;
}

void mori_cabling_free(struct mori_cabling *cabling)
{
	for (int i = 0; i < cabling->cable_count; i++)
		free(cabling->cables[i].port);
	for (int i = 0; i < cabling->switch_count; i++)
		free(cabling->switches[i]);
	free(cabling->cables);
	free(cabling->first_cable);
	free(cabling->switches);
}

void mori_cable_describe(const struct mori_cabling *cabling, const struct mori_cable *cable,
			 struct mori_text *text)
{
	mori_text_item(text, ", ", "%s %s", cabling->switches[cable->leaf], cable->port);
	if (!cable->bonded)
		return;
	mori_text_add(text, " for ");
	mori_text_quote(text, cable->netdev);
}
