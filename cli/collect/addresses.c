/* The IP addresses of each RDMA NIC, and which of the node's interfaces have any. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/if_addr.h>
#include <netpacket/packet.h>

#include "cli/collect/node.h"
#include "cli/util/lines.h"
#include "runtime/base/root.h"
#include "runtime/base/socket.h"

/* A GID table has up to 1024 slots, and the kernel fills it from the start. */
#define LONGEST_GAP 16

static bool is_link_local(const struct mori_gid *gid)
{
	static const uint8_t ipv4[] = { [10] = 0xff, 0xff, 169, 254 };

	return mori_gid_is_link_local(gid) || !memcmp(gid->bytes, ipv4, sizeof(ipv4));
}

static void describe_vrf(const char *root, const char *netdev, json_t *entry)
{
	char name[IF_NAMESIZE];

	if (mori_netdev_is_in_vrf(root, netdev) &&
	    !mori_root_link_name(root, name, sizeof(name), "/sys/class/net/%s/master", netdev))
		mori_fact_set_text(entry, ADDRESS_VRF, name);
}

/* The GID table has the addresses of the port's VLANs and bond too, each once for a RoCE version.
 */
static void read_addresses(const char *root, const struct mori_nic *nic, json_t *facts)
{
	json_t *addresses = mori_fact_set(facts, NIC_ADDRESSES, json_array());
	char text[INET6_ADDRSTRLEN];
	struct mori_gid gid;

	for (int slot = 0, gap = 0; gap < LONGEST_GAP; slot++, gap++) {
		json_t *entry;

		if (mori_gid_read(root, nic->name, nic->port, slot, &gid))
			continue;
		gap = -1;
		mori_address_text(gid.bytes, text);
		if (is_link_local(&gid) || mori_fact_find(facts, NIC_ADDRESSES, ADDRESS_IP, text))
			continue;
		entry = mori_json_append_object(addresses);
		mori_fact_set_text(entry, ADDRESS_IP, text);
		mori_fact_set_text(entry, ADDRESS_NETDEV, gid.netdev);
		describe_vrf(root, gid.netdev, entry);
	}
}

/* IPv6 asks the link before it takes an address, so it knows of owners outside the run. */
static void mark_refused(const struct mori_collection *node)
{
	MORI_AUTO_CLOSE FILE *file = mori_root_stream(node->root, "/proc/net/if_inet6");
	char line[128], hex[33], name[IF_NAMESIZE + 1], text[INET6_ADDRSTRLEN];
	unsigned int flags;
	uint8_t bytes[16];

	while (file && fgets(line, sizeof(line), file)) {
		if (sscanf(line, "%32s %*s %*s %*s %8x %16s", hex, &flags, name) != 3 ||
		    !(flags & IFA_F_DADFAILED) || !mori_from_hex(hex, bytes, sizeof(bytes)))
			continue;
		mori_each_fact(nic, node->facts, NODE_NICS) {
			json_t *entry = mori_fact_find(nic, NIC_ADDRESSES, ADDRESS_IP,
						       mori_address_text(bytes, text));

			if (mori_fact_is(entry, ADDRESS_NETDEV, name))
				mori_fact_set_bool(entry, ADDRESS_DAD_FAILED, true);
		}
	}
}

static json_t *interface_named(json_t *by_name, const char *name)
{
	if (!json_object_get(by_name, name))
		json_object_set_new_nocheck(by_name, name, json_object());
	mori_fact_set_text(json_object_get(by_name, name), INTERFACE_NAME, name);
	return json_object_get(by_name, name);
}

static bool ask_kernel(json_t *by_name)
{
	struct ifaddrs *list;

	if (getifaddrs(&list))
		return false;
	for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
		json_t *interface = interface_named(by_name, entry->ifa_name);
		int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
		const struct sockaddr_in6 *v6 = (const void *)entry->ifa_addr;
		const struct sockaddr_ll *link = (const void *)entry->ifa_addr;

		mori_fact_set_bool(interface, INTERFACE_UP, entry->ifa_flags & IFF_RUNNING);
		mori_fact_set_bool(interface, INTERFACE_IPV4,
				   family == AF_INET || mori_fact_true(interface, INTERFACE_IPV4));
		mori_fact_set_bool(interface, INTERFACE_IPV6,
				   (family == AF_INET6 && !IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr)) ||
					   mori_fact_true(interface, INTERFACE_IPV6));
		if (family == AF_PACKET)
			mori_fact_set_int(interface, INTERFACE_INDEX, link->sll_ifindex);
	}
	freeifaddrs(list);
	return true;
}

/* Files show only that an interface with a route has an IPv4 address, and never that one has none.
 */
static bool read_files(const char *root, json_t *by_name)
{
	MORI_AUTO_NAMES struct mori_names names = { 0 };
	int err = mori_root_list(root, &names, "/sys/class/net");

	for (size_t i = 0; i < names.count; i++) {
		const char *name = names.names[i];
		char *prefix = mori_format("%s\t", name), state[32];
		MORI_AUTO_FREE char *route = mori_find_line(root, "/proc/net/route", prefix);
		json_t *interface = interface_named(by_name, name);

		if (!mori_root_read(root, state, sizeof(state), "/sys/class/net/%s/operstate",
				    name))
			mori_fact_set_bool(interface, INTERFACE_UP,
					   mori_list_has("up,unknown", state));
		if (route || !strcmp(name, "lo"))
			mori_fact_set_bool(interface, INTERFACE_IPV4, true);
		mori_fact_read(interface, INTERFACE_INDEX, root, "/sys/class/net/%s/ifindex", name);
		free(prefix);
	}
	return !err;
}

static void describe_interfaces(const struct mori_collection *node)
{
	json_t *interfaces = mori_fact_set(node->facts, NODE_INTERFACES, json_array());
	json_t *by_name = json_object(), *interface;
	const char *name;

	if (!(node->options->live ? ask_kernel(by_name) : read_files(node->root, by_name)))
		mori_fact_set_unread(node->facts, NODE_INTERFACES, "they could not be listed");
	json_object_foreach(by_name, name, interface)
		json_array_append(interfaces, interface);
	json_decref(by_name);
}

void mori_collect_addresses(const struct mori_collection *node)
{
	for (size_t i = 0; i < node->topo->nic_count; i++)
		if (node->topo->nics[i].has_device && !node->topo->nics[i].infiniband)
			read_addresses(node->root, &node->topo->nics[i],
				       mori_collection_nic(node, i));
	mark_refused(node);
	describe_interfaces(node);
}
