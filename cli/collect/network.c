/* How IP treats the fabric NICs: their subnets, ARP settings and routing rules. */
#include <arpa/inet.h>
#include <netlink/route/rule.h>

#include "cli/collect/node.h"
#include "cli/util/lines.h"
#include "runtime/base/root.h"

#define NETLINK_SECONDS 2

/* Where netlink may not be asked, the interface's own route gives its subnet. */
static void read_subnet(const char *root, const char *netdev, in_addr_t address, json_t *gid)
{
	MORI_AUTO_CLOSE FILE *file = mori_root_stream(root, "/proc/net/route");
	char line[256], name[IF_NAMESIZE + 1], text[INET_ADDRSTRLEN];
	unsigned int network, gateway, mask;

	while (file && !mori_fact(gid, GID_SUBNET) && fgets(line, sizeof(line), file))
		if (sscanf(line, "%16s %x %x %*x %*d %*d %*d %x", name, &network, &gateway,
			   &mask) == 4 &&
		    !strcmp(name, netdev) && mask && !gateway && (address & mask) == network)
			mori_fact_set_format(gid, GID_SUBNET, "%s/%d",
					     inet_ntop(AF_INET, &network, text, sizeof(text)),
					     __builtin_popcount(mask));
}

/* The kernel uses the higher of an interface's setting and that of "all". */
static void read_setting(const char *root, const char *netdev, enum mori_fact setting, json_t *nic)
{
	const char *name = mori_fact_key(setting);
	long all;

	mori_fact_read(nic, setting, root, "/proc/sys/net/ipv4/conf/%s/%s", netdev, name);
	if (!mori_root_read_long(root, &all, "/proc/sys/net/ipv4/conf/all/%s", name))
		mori_fact_set_int(nic, setting, MAX(all, mori_fact_int(nic, setting, all)));
}

static struct nl_cache *read_rules(void)
{
	struct timeval limit = { .tv_sec = NETLINK_SECONDS };
	struct nl_sock *socket = nl_socket_alloc();
	struct nl_cache *rules = NULL;

	if (socket && !nl_connect(socket, NETLINK_ROUTE)) {
		setsockopt(nl_socket_get_fd(socket), SOL_SOCKET, SO_RCVTIMEO, &limit,
			   sizeof(limit));
		if (rtnl_rule_alloc_cache(socket, AF_INET, &rules))
			rules = NULL;
	}
	nl_socket_free(socket);
	return rules;
}

static bool has_source_rule(struct nl_cache *rules, in_addr_t address)
{
	for (struct nl_object *rule = nl_cache_get_first(rules); rule;
	     rule = nl_cache_get_next(rule)) {
		struct nl_addr *source = rtnl_rule_get_src((struct rtnl_rule *)rule);

		/* A rule for the whole subnet would send every NIC's replies the same way. */
		if (source && nl_addr_get_prefixlen(source) == 32 &&
		    !memcmp(nl_addr_get_binary_addr(source), &address, sizeof(address)))
			return true;
	}
	return false;
}

bool mori_netdev_is_in_vrf(const char *root, const char *netdev)
{
	MORI_AUTO_FREE char *path = mori_format("/sys/class/net/%s/master/uevent", netdev);
	MORI_AUTO_FREE char *master = mori_find_line(root, path, "DEVTYPE=");

	return mori_same(master, "vrf");
}

static void describe_ip(const char *root, struct nl_cache *rules, json_t *nic)
{

	const char *netdev = mori_fact_text(nic, NIC_NETDEV, NULL);
	in_addr_t address;

	if (!netdev || inet_pton(AF_INET, mori_fact_text(mori_fact(nic, NIC_GID), GID_ADDRESS, ""),
				 &address) != 1)
		return;
	read_subnet(root, netdev, address, mori_fact(nic, NIC_GID));
	for (enum mori_fact setting = NIC_ARP_IGNORE; setting <= NIC_RP_FILTER; setting++)
		read_setting(root, netdev, setting, nic);
	if (rules)
		mori_fact_set_bool(nic, NIC_SOURCE_ROUTED, has_source_rule(rules, address));
	else
		mori_fact_set_unread(nic, NIC_SOURCE_ROUTED,
				     "netlink did not list the routing rules");
	mori_fact_set_bool(nic, NIC_IN_VRF, mori_netdev_is_in_vrf(root, netdev));
}

static void find_ports_down(const char *root, json_t *nic)
{
	json_t *down = mori_fact_set(nic, NIC_PORTS_DOWN, json_array());
	char state[32];

	mori_each_fact(port, nic, NIC_PORTS) {
		int err = mori_root_read(root, state, sizeof(state), "/sys/class/net/%s/operstate",
					 mori_json_text(port, "", ""));

		if (err) {
			mori_fact_set_unread(nic, NIC_PORTS_DOWN, "operstate: %s", strerror(-err));
			return;
		}
		if (strstr(state, "down"))
			json_array_append(down, port);
	}
}

/* Ranks rendezvous over TCP, on MORI_SOCKET_IFNAME or else where the default route goes. */
static void describe_control_interface(const struct mori_collection *node)
{
	const char *named = mori_node_env(node->facts, "MORI_SOCKET_IFNAME", NULL);
	struct mori_netdevs routed;
	MORI_AUTO_NAMES struct mori_names all = { 0 };

	if (!named) {
		mori_netdevs_of_default_route(node->root, &routed);
		mori_fact_set_text(node->facts, CONTROL_INTERFACE,
				   routed.count ? routed.names[0] : NULL);
		return;
	}
	mori_fact_set_text(node->facts, CONTROL_STATE, "absent");
	mori_root_list(node->root, &all, "/sys/class/net");
	for (size_t i = 0; i < all.count && !mori_fact_is(node->facts, CONTROL_STATE, "up"); i++) {
		if (!mori_list_has(named, all.names[i]))
			continue;
		mori_fact_set_text(node->facts, CONTROL_INTERFACE, all.names[i]);
		mori_fact_read(node->facts, CONTROL_STATE, node->root,
			       "/sys/class/net/%s/operstate", all.names[i]);
	}
}

void mori_collect_network(const struct mori_collection *node)
{
	struct nl_cache *rules = node->options->live && node->topo->nic_count ? read_rules() : NULL;

	mori_each_fabric_nic(nic, node->facts) {
		describe_ip(node->root, rules, nic);
		find_ports_down(node->root, nic);
	}
	if (rules)
		nl_cache_free(rules);
	describe_control_interface(node);
}
