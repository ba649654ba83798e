/* What sysfs says of each NIC. */
#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>

#include "cli/collect/access.h"
#include "cli/collect/node.h"
#include "runtime/base/root.h"
#include "runtime/base/socket.h"
#include "vendors/vendor.h"

#define PORT "/sys/class/infiniband/%s/ports/%d"
/* What RoCE adds to a payload, at most. */
#define ROCE_HEADERS 96

/* Turns "4: ACTIVE" into "ACTIVE". */
static void read_state(const char *root, const struct mori_nic *nic, json_t *facts, const char *key)
{
	const char *text;

	mori_json_read_text(facts, key, root, PORT "/%s", nic->name, nic->port, key);
	text = strstr(mori_json_text(facts, key, ""), ": ");
	if (text)
		mori_json_set_text(facts, key, text + 2);
}

static void read_rate(const char *root, const struct mori_nic *nic, json_t *facts)
{
	const char *text;

	mori_json_read_text(facts, "gbps", root, PORT "/rate", nic->name, nic->port);
	text = mori_json_text(facts, "gbps", NULL);
	if (text && strtod(text, NULL) > 0)
		mori_json_set_real(facts, "gbps", strtod(text, NULL));
	else if (text)
		mori_json_set_unread(facts, "gbps", "its rate reads '%s'", text);
}

/*
 * Some drivers squeeze an Ethernet speed into InfiniBand's widths and lose it. A bond need not
 * carry RDMA on all its members, so there the RDMA rate stays an upper bound.
 */
static void prefer_netdev_speed(const char *root, const struct mori_nic *nic, json_t *facts)
{
	double sum = 0, fastest = 0;
	long mbps;

	for (int i = 0; i < nic->ports.count && nic->pci && !nic->infiniband; i++) {
		/* An unknown speed reads -1, or all ones from older kernels. */
		if (mori_root_read_long(root, &mbps, "/sys/class/net/%s/speed",
					nic->ports.names[i]) ||
		    mbps <= 0 || mbps >= INT_MAX || mbps == UINT16_MAX)
			continue;
		sum += (double)mbps / 1000;
		fastest = MAX(fastest, (double)mbps / 1000);
	}
	if (sum > 0)
		mori_json_set_real(facts, "gbps",
				   MIN(sum, MAX(fastest, mori_json_real(facts, "gbps", 0))));
}

/* Verbs, where it can be asked, replaces this with the port's own answer. */
static void derive_mtu(const char *root, const struct mori_nic *nic, json_t *facts)
{
	long frame, mtu = 4096;

	if (nic->netdev[0])
		mori_json_read_int(facts, "netdev_mtu", root, "/sys/class/net/%s/mtu", nic->netdev);
	frame = mori_json_int(facts, "netdev_mtu", 0);
	if (nic->infiniband || !frame) {
		mori_json_set_unread(facts, "mtu", "only verbs can tell it for this port");
		return;
	}
	while (mtu > 256 && mtu + ROCE_HEADERS > frame)
		mtu /= 2;
	mori_json_set_int(facts, "mtu", mtu);
}

static void describe_subnet(const struct ifaddrs *addresses, const struct mori_gid *gid,
			    json_t *facts)
{
	for (const struct ifaddrs *entry = addresses; entry; entry = entry->ifa_next) {
		struct mori_endpoint address, mask;
		char text[INET6_ADDRSTRLEN];
		int family = entry->ifa_addr && entry->ifa_netmask ? entry->ifa_addr->sa_family : 0;
		int bits = 0;

		if (family != AF_INET && family != AF_INET6)
			continue;
		mori_endpoint_from_sockaddr(entry->ifa_addr, &address);
		if (memcmp(address.address, gid->bytes, sizeof(gid->bytes)))
			continue;
		mori_endpoint_from_sockaddr(entry->ifa_netmask, &mask);
		for (int i = family == AF_INET ? 12 : 0; i < 16; i++) {
			address.address[i] &= mask.address[i];
			bits += __builtin_popcount(mask.address[i]);
		}
		mori_json_set_format(facts, "subnet", "%s/%d",
				     mori_address_text(address.address, text), bits);
	}
}

static void describe_gid(const struct ifaddrs *addresses, const struct mori_gid *gid, json_t *facts)
{
	char text[INET6_ADDRSTRLEN];

	mori_json_set_int(facts, "index", gid->index);
	mori_json_set_text(facts, "address", mori_address_text(gid->bytes, text));
	mori_json_set_bool(facts, "roce_v2", gid->roce_v2);
	mori_json_set_bool(facts, "link_local", mori_gid_is_link_local(gid));
	describe_subnet(addresses, gid, facts);
}

static void describe_slot(const char *root, const struct ifaddrs *addresses,
			  const struct mori_nic *nic, long long index, json_t *facts)
{
	struct mori_gid gid;

	if (index >= INT_MAX || mori_gid_read(root, nic->name, nic->port, (int)index, &gid))
		mori_json_set_int(facts, "index", index);
	else
		describe_gid(addresses, &gid, facts);
}

static void describe_gids(const struct mori_collection *node, const struct ifaddrs *addresses,
			  const struct mori_nic *nic, json_t *facts)
{
	/* As RCCL reads it. */
	long long rccl =
		strtoll(mori_json_text(node->facts, "env.NCCL_IB_GID_INDEX", "-1"), NULL, 0);
	long own;

	if (nic->has_gid)
		describe_gid(addresses, &nic->gid, mori_json_add_object(facts, "gid"));
	if (!mori_parse_long(mori_json_text(node->facts, "env.MORI_IB_GID_INDEX", ""), 0,
			     INT_MAX - 1, &own))
		describe_slot(node->root, addresses, nic, own,
			      mori_json_add_object(facts, "forced_gid"));
	if (rccl >= 0)
		describe_slot(node->root, addresses, nic, rccl,
			      mori_json_add_object(facts, "rccl_gid"));
}

static void describe_function(const char *root, const struct mori_pci *function, json_t *facts)
{
	const struct mori_vendor_ops *vendor = mori_vendor_of_pci(function->vendor);

	mori_json_set_text(facts, "pci", function->address);
	mori_json_set_format(facts, "model", "%04x:%04x", function->vendor, function->device);
	mori_json_set_text(facts, "driver", function->driver[0] ? function->driver : NULL);
	mori_json_read_text(facts, "subsystem", root, "%s/subsystem_device", function->path);
	mori_json_set_int(facts, "numa", function->numa);
	mori_json_set_bool(facts, "virtual_function", function->virtual_function);
	/* A vendor has other families too, such as mlx4. */
	if (!vendor || (function->driver[0] && strcmp(function->driver, vendor->ethernet_module) &&
			!mori_vendor_is_rdma_model(function->vendor, function->device)))
		return;
	mori_json_set_text(facts, "vendor", vendor->name);
	mori_json_set_bool(facts, "rdma_module_loaded",
			   mori_root_exists(root, "/sys/module/%s", vendor->rdma_module));
}

static void describe_device(const char *root, const struct mori_nic *nic, json_t *facts)
{
	mori_json_set_int(facts, "port", nic->port);
	mori_json_set_bool(facts, "infiniband", nic->infiniband);
	read_state(root, nic, facts, "state");
	read_state(root, nic, facts, "phys_state");
	read_rate(root, nic, facts);
	prefer_netdev_speed(root, nic, facts);
	mori_json_read_text(facts, "guid", root, "/sys/class/infiniband/%s/node_guid", nic->name);
	derive_mtu(root, nic, facts);
	if (nic->uverbs[0]) {
		char *path = mori_format("/dev/infiniband/%s", nic->uverbs);

		mori_json_set_text(facts, "device_node", path);
		mori_json_set_text(facts, "device_access", mori_device_access(root, path));
		mori_json_read_int(facts, "kernel_abi", root,
				   "/sys/class/infiniband_verbs/%s/abi_version", nic->uverbs);
		free(path);
	}
}

void mori_collect_nics(const struct mori_collection *node)
{
	json_t *nics = mori_json_add_array(node->facts, "nics");
	struct ifaddrs *addresses = NULL;

	if (node->options->live && getifaddrs(&addresses))
		addresses = NULL;
	for (size_t i = 0; i < node->topo->nic_count; i++) {
		const struct mori_nic *nic = &node->topo->nics[i];
		json_t *facts = mori_json_append_object(nics), *ports;

		mori_json_set_text(facts, "name", nic->name);
		mori_json_set_bool(facts, "has_device", nic->has_device);
		mori_json_set_bool(facts, "fabric", !nic->incidental);
		mori_json_set_text(facts, "incidental", nic->incidental);
		mori_json_set_bool(facts, "software", !nic->pci);
		mori_json_set_text(facts, "netdev", nic->netdev[0] ? nic->netdev : NULL);
		ports = mori_json_add_array(facts, "ports");
		for (int p = 0; p < nic->ports.count; p++)
			json_array_append_new(ports, mori_json_new_text(nic->ports.names[p]));
		if (nic->pci)
			describe_function(node->root, nic->pci, facts);
		if (!nic->has_device)
			continue;
		describe_device(node->root, nic, facts);
		describe_gids(node, addresses, nic, facts);
	}
	if (addresses)
		freeifaddrs(addresses);
}
