/* What sysfs says of each NIC. */
#include <ifaddrs.h>

#include "cli/collect/links.h"
#include "runtime/base/root.h"
#include "runtime/base/socket.h"
#include "vendors/vendor.h"

#define PORT "/sys/class/infiniband/%s/ports/%d"
/* What RoCE adds to a payload, at most. */
#define ROCE_HEADERS 96

/* Turns "4: ACTIVE" into "ACTIVE". */
static void read_state(const char *root, const struct mori_nic *nic, json_t *facts,
		       enum mori_fact fact)
{
	const char *text;

	mori_fact_read(facts, fact, root, PORT "/%s", nic->name, nic->port, mori_fact_key(fact));
	text = strstr(mori_fact_text(facts, fact, ""), ": ");
	if (text)
		mori_fact_set_text(facts, fact, text + 2);
}

static void read_rate(const char *root, const struct mori_nic *nic, json_t *facts)
{
	const char *text;

	mori_fact_read(facts, NIC_GBPS, root, PORT "/rate", nic->name, nic->port);
	text = json_string_value(mori_fact(facts, NIC_GBPS));
	/* "400 Gb/sec (4X NDR)". On Ethernet the width is made up. */
	if (text && nic->infiniband && strchr(text, '(') && strchr(text, 'X'))
		mori_fact_set_int(facts, NIC_WIDTH, strtol(strchr(text, '(') + 1, NULL, 10));
	if (text && strtod(text, NULL) > 0)
		mori_fact_set_real(facts, NIC_GBPS, strtod(text, NULL));
	else if (text)
		mori_fact_set_unread(facts, NIC_GBPS, "its rate reads '%s'", text);
}

/*
 * Some drivers squeeze an Ethernet speed into InfiniBand's widths and lose it. A bond need not
 * carry RDMA on all its members, so there the RDMA rate stays an upper bound.
 */
static void prefer_netdev_speed(const char *root, const struct mori_nic *nic, json_t *facts)
{
	double sum = 0, fastest = 0;

	for (int i = 0; i < nic->ports.count && nic->pci && !nic->infiniband; i++) {
		double gbps = mori_link_speed_read(root, nic->ports.names[i]);

		sum += gbps;
		fastest = MAX(fastest, gbps);
	}
	if (sum > 0)
		mori_fact_set_real(facts, NIC_GBPS,
				   MIN(sum, MAX(fastest, mori_fact_real(facts, NIC_GBPS, -1))));
}

/* An estimate from the interface's MTU. ibv_query_port() replaces it where that can be called. */
static void derive_mtu(const char *root, const struct mori_nic *nic, json_t *facts)
{
	long frame, mtu = 4096;

	if (nic->netdev[0])
		mori_fact_read(facts, NIC_NETDEV_MTU, root, "/sys/class/net/%s/mtu", nic->netdev);
	frame = mori_fact_int(facts, NIC_NETDEV_MTU, -1);
	if (nic->infiniband || frame <= 0) {
		mori_fact_set_unread(facts, NIC_MTU, "only verbs can tell it for this port");
		return;
	}
	while (mtu > 256 && mtu + ROCE_HEADERS > frame)
		mtu /= 2;
	mori_fact_set_int(facts, NIC_MTU, mtu);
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
		mori_fact_set_format(facts, GID_SUBNET, "%s/%d",
				     mori_address_text(address.address, text), bits);
	}
}

static void describe_gid(const struct ifaddrs *addresses, const struct mori_gid *gid, json_t *facts)
{
	char text[INET6_ADDRSTRLEN];

	mori_fact_set_int(facts, GID_INDEX, gid->index);
	mori_fact_set_text(facts, GID_ADDRESS, mori_address_text(gid->bytes, text));
	mori_fact_set_bool(facts, GID_ROCE_V2, gid->roce_v2);
	mori_fact_set_bool(facts, GID_LINK_LOCAL, mori_gid_is_link_local(gid));
	describe_subnet(addresses, gid, facts);
}

static void describe_slot(const char *root, const struct ifaddrs *addresses,
			  const struct mori_nic *nic, long long index, json_t *facts)
{
	struct mori_gid gid;

	if (index >= INT_MAX || mori_gid_read(root, nic->name, nic->port, (int)index, &gid))
		mori_fact_set_int(facts, GID_INDEX, index);
	else
		describe_gid(addresses, &gid, facts);
}

static void describe_gids(const struct mori_collection *node, const struct ifaddrs *addresses,
			  const struct mori_nic *nic, json_t *facts)
{
	/* As RCCL reads it. */
	long long rccl = strtoll(mori_node_env(node->facts, "NCCL_IB_GID_INDEX", "-1"), NULL, 0);
	long own;

	if (nic->has_gid)
		describe_gid(addresses, &nic->gid, mori_fact_set(facts, NIC_GID, json_object()));
	if (!mori_parse_long(mori_node_env(node->facts, "MORI_IB_GID_INDEX", ""), 0, INT_MAX - 1,
			     &own))
		describe_slot(node->root, addresses, nic, own,
			      mori_fact_set(facts, NIC_FORCED_GID, json_object()));
	if (rccl >= 0)
		describe_slot(node->root, addresses, nic, rccl,
			      mori_fact_set(facts, NIC_RCCL_GID, json_object()));
}

static void describe_function(const char *root, const struct mori_pci *function, json_t *facts)
{
	const struct mori_vendor_ops *vendor = mori_vendor_of_pci(function->vendor);

	mori_fact_set_text(facts, DEVICE_PCI, function->address);
	mori_fact_set_format(facts, DEVICE_MODEL, "%04x:%04x", function->vendor, function->device);
	mori_fact_set_text(facts, DEVICE_DRIVER, function->driver[0] ? function->driver : NULL);
	mori_fact_read(facts, NIC_SUBSYSTEM, root, "%s/subsystem_device", function->path);
	mori_fact_set_int(facts, DEVICE_NUMA, function->numa);
	mori_fact_set_bool(facts, NIC_VIRTUAL_FUNCTION, function->virtual_function);
	/* A vendor has other families too, such as mlx4. */
	if (!vendor || (function->driver[0] && strcmp(function->driver, vendor->ethernet_module) &&
			!mori_vendor_is_rdma_model(function->vendor, function->device)))
		return;
	mori_fact_set_text(facts, NIC_VENDOR, vendor->name);
	mori_fact_set_bool(facts, NIC_RDMA_MODULE_LOADED,
			   mori_root_exists(root, "/sys/module/%s", vendor->rdma_module));
}

static void describe_device(const char *root, const struct mori_nic *nic, json_t *facts)
{
	mori_fact_set_int(facts, NIC_PORT, nic->port);
	mori_fact_set_bool(facts, NIC_INFINIBAND, nic->infiniband);
	read_state(root, nic, facts, NIC_STATE);
	read_state(root, nic, facts, NIC_PHYS_STATE);
	read_rate(root, nic, facts);
	prefer_netdev_speed(root, nic, facts);
	mori_fact_read(facts, NIC_GUID, root, "/sys/class/infiniband/%s/node_guid", nic->name);
	derive_mtu(root, nic, facts);
	if (nic->uverbs[0]) {
		MORI_AUTO_FREE char *path = mori_format("/dev/infiniband/%s", nic->uverbs);

		mori_fact_set_text(facts, DEVICE_NODE, path);
		mori_fact_set_text(facts, DEVICE_ACCESS, mori_device_access(root, path));
		mori_fact_read(facts, NIC_KERNEL_ABI, root,
			       "/sys/class/infiniband_verbs/%s/abi_version", nic->uverbs);
	}
}

void mori_collect_nics(const struct mori_collection *node)
{
	json_t *nics = mori_fact_set(node->facts, NODE_NICS, json_array());
	struct ifaddrs *addresses = NULL;

	if (node->options->live && getifaddrs(&addresses))
		addresses = NULL;
	for (size_t i = 0; i < node->topo->nic_count; i++) {
		const struct mori_nic *nic = &node->topo->nics[i];
		json_t *facts = mori_json_append_object(nics), *ports;

		mori_fact_set_text(facts, NIC_NAME, nic->name);
		mori_fact_set_bool(facts, NIC_HAS_DEVICE, nic->has_device);
		mori_fact_set_bool(facts, NIC_FABRIC, !nic->incidental);
		mori_fact_set_text(facts, NIC_INCIDENTAL, nic->incidental);
		mori_fact_set_bool(facts, NIC_SOFTWARE, !nic->pci);
		mori_fact_set_text(facts, NIC_NETDEV, nic->netdev[0] ? nic->netdev : NULL);
		ports = mori_fact_set(facts, NIC_PORTS, json_array());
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
