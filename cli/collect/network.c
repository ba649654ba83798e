/* How IP treats the fabric NICs: their subnets, ARP settings and routing rules. */
#include <arpa/inet.h>
#include <netlink/route/rule.h>
#include <stdlib.h>

#include "cli/collect/node.h"
#include "cli/util/lines.h"
#include "runtime/base/root.h"

#define NETLINK_SECONDS 2

/* Where netlink may not be asked, the interface's own route gives its subnet. */
static void read_subnet(const char *root, const char *netdev, in_addr_t address, json_t *gid)
{
	FILE *file = mori_root_stream(root, "/proc/net/route");
	char line[256], name[IF_NAMESIZE + 1], text[INET_ADDRSTRLEN];
	unsigned int network, gateway, mask;

	while (file && !mori_json(gid, "subnet") && fgets(line, sizeof(line), file))
		if (sscanf(line, "%16s %x %x %*x %*d %*d %*d %x", name, &network, &gateway,
			   &mask) == 4 &&
		    !strcmp(name, netdev) && mask && !gateway && (address & mask) == network)
			mori_json_set_format(gid, "subnet", "%s/%d",
					     inet_ntop(AF_INET, &network, text, sizeof(text)),
					     __builtin_popcount(mask));
	if (file)
		fclose(file);
}

/* The kernel uses the higher of an interface's setting and that of "all". */
static void read_setting(const char *root, const char *netdev, const char *name, json_t *ip)
{
	long all;

	mori_json_read_int(ip, name, root, "/proc/sys/net/ipv4/conf/%s/%s", netdev, name);
	if (!mori_root_read_long(root, &all, "/proc/sys/net/ipv4/conf/all/%s", name))
		mori_json_set_int(ip, name, MAX(all, mori_json_int(ip, name, 0)));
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
	char *path = mori_format("/sys/class/net/%s/master/uevent", netdev);
	char *master = mori_find_line(root, path, "DEVTYPE=");
	bool is = mori_same(master, "vrf");

	free(master);
	free(path);
	return is;
}

static void describe_ip(const char *root, struct nl_cache *rules, json_t *nic)
{
	static const char *const settings[] = { "arp_ignore", "arp_announce", "arp_filter",
						"rp_filter" };
	const char *netdev = mori_json_text(nic, "netdev", NULL);
	in_addr_t address;
	json_t *ip;

	if (!netdev || inet_pton(AF_INET, mori_json_text(nic, "gid.address", ""), &address) != 1)
		return;
	read_subnet(root, netdev, address, mori_json(nic, "gid"));
	ip = mori_json_add_object(nic, "ip");
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		read_setting(root, netdev, settings[i], ip);
	if (rules)
		mori_json_set_bool(ip, "source_routed", has_source_rule(rules, address));
	else
		mori_json_set_unread(ip, "source_routed", "netlink did not list the routing rules");
	mori_json_set_bool(ip, "in_vrf", mori_netdev_is_in_vrf(root, netdev));
}

static void find_ports_down(const char *root, json_t *nic)
{
	json_t *down = mori_json_add_array(nic, "ports_down");
	char state[32];

	mori_each(port, mori_json(nic, "ports")) {
		int err = mori_root_read(root, state, sizeof(state), "/sys/class/net/%s/operstate",
					 mori_json_text(port, "", ""));

		if (err) {
			mori_json_set_unread(nic, "ports_down", "operstate: %s", strerror(-err));
			return;
		}
		if (strstr(state, "down"))
			json_array_append(down, port);
	}
}

/* Jobs meet over TCP, on MORI_SOCKET_IFNAME or else where the default route goes. */
static void describe_control_interface(const struct mori_collection *node)
{
	const char *named = mori_json_text(node->facts, "env.MORI_SOCKET_IFNAME", NULL);
	json_t *control = mori_json_add_object(node->facts, "control");
	struct mori_netdevs routed;
	struct mori_names all;

	if (!named) {
		mori_netdevs_of_default_route(node->root, &routed);
		mori_json_set_text(control, "interface", routed.count ? routed.names[0] : NULL);
		return;
	}
	mori_json_set_text(control, "state", "absent");
	mori_root_list(node->root, &all, "/sys/class/net");
	for (size_t i = 0; i < all.count && !mori_json_is(control, "state", "up"); i++) {
		if (!mori_list_has(named, all.names[i]))
			continue;
		mori_json_set_text(control, "interface", all.names[i]);
		mori_json_read_text(control, "state", node->root, "/sys/class/net/%s/operstate",
				    all.names[i]);
	}
	mori_names_free(&all);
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
