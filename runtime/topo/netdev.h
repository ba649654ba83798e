/* Network interfaces: how they stack, and which carry the default route. */
#ifndef MORI_TOPO_NETDEV_H
#define MORI_TOPO_NETDEV_H

#include <net/if.h>
#include <stdbool.h>

#define MORI_MAX_NETDEVS 32

struct mori_netdevs {
	char names[MORI_MAX_NETDEVS][IF_NAMESIZE];
	int count;
};

bool mori_netdevs_has(const struct mori_netdevs *set, const char *name);

/** mori_netdevs_add_ports() - add @netdev, or the ports under it if it is a bond, VLAN or bridge */
void mori_netdevs_add_ports(const char *root, const char *netdev, struct mori_netdevs *set);

/** mori_netdevs_of_default_route() - the interfaces of the main table's best default route */
void mori_netdevs_of_default_route(const char *root, struct mori_netdevs *set);

#endif
