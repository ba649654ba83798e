/* Which of the neighbours on a port is its switch. */
#include "cli/collect/lldp.h"

/* A NIC's embedded switch can hand back what its firmware, or lldpd on another function, sent. */
static bool is_own(const struct mori_lldp *lldp, const struct mori_neighbour *neighbour)
{
	MORI_AUTO_FREE char *host =
		mori_format("%.*s", (int)strcspn(neighbour->name, "."), neighbour->name);

	return json_object_get(lldp->own, neighbour->chassis) ||
	       json_object_get(lldp->own, neighbour->port_id) || json_object_get(lldp->own, host);
}

/* Capabilities are optional. A NIC's firmware leaves them out, and names its port by a MAC. */
static bool may_be_switch(const struct mori_neighbour *neighbour)
{
	return (neighbour->chassis[0] || neighbour->name[0]) &&
	       (neighbour->forwards || (!neighbour->has_capabilities && !neighbour->port_is_mac));
}

void mori_lldp_note(const struct mori_lldp *lldp, struct mori_lldp_port *port,
		    const struct mori_neighbour *neighbour)
{
	for (int i = 0; i < port->switch_count; i++)
		if (!strcmp(port->switches[i].chassis, neighbour->chassis) &&
		    !strcmp(port->switches[i].port_id, neighbour->port_id))
			port->switches[i] = port->switches[--port->switch_count];
	if (!neighbour->leaving && may_be_switch(neighbour) && !is_own(lldp, neighbour) &&
	    port->switch_count < MORI_MAX_NEIGHBOURS)
		port->switches[port->switch_count++] = *neighbour;
}

const struct mori_neighbour *mori_lldp_switch(const struct mori_lldp_port *port)
{
	const struct mori_neighbour *found = NULL;

	if (port->switch_count == 1)
		return port->switches;
	for (int i = 0; i < port->switch_count; i++) {
		if (found && port->switches[i].forwards)
			return NULL;
		if (port->switches[i].forwards)
			found = &port->switches[i];
	}
	return found;
}
