/* The host's settings, and what a container was started without. */
#include "cli/model/qos.h"
#include "cli/rules/devices.h"

/* What NCCL asks of a container. Docker gives 64 MiB. */
#define LEAST_SHM (1L << 30)

static void numa_balancing_is_off(struct mori_case *c)
{
	long mode;

	if (!mori_has_amd_gpu(c) ||
	    !mori_known_int(c, c->node, SOFTWARE_NUMA_BALANCING, "NUMA balancing", &mode))
		return;
	if (mode)
		mori_warn(c, "automatic NUMA balancing is on");
	else
		mori_pass(c, "automatic NUMA balancing is off");
}

static void shm_is_ample(struct mori_case *c)
{
	long size;

	if ((!mori_has_amd_gpu(c) && !mori_has_hardware_nic(c->node)) ||
	    !mori_known_int(c, c->node, HOST_SHM, "the size of /dev/shm", &size))
		return;
	if (size < 0 || size >= LEAST_SHM) {
		mori_pass(c, "/dev/shm is not limited to under 1 GiB");
		return;
	}
	mori_warn(c, "/dev/shm holds only %ld MiB, and a job's ranks need 1 GiB or more",
		  size >> 20);
	mori_fix(
		c, "%s",
		mori_advice_for(
			c,
			"sudo mount -o remount,size=50% /dev/shm, and raise it in /etc/fstab; in a container, use --shm-size 16g",
			"start the container with --ipc host, or --shm-size 16g",
			"mount an emptyDir with 'medium: Memory' on /dev/shm"));
}

static bool shares_subnet(const struct mori_case *c)
{
	mori_each_fabric_nic(other, c->node)
		if (!mori_fact_same(other, c->nic, NIC_NETDEV) &&
		    !mori_fact_true(other, NIC_IN_VRF) &&
		    mori_fact_is(mori_fact(other, NIC_GID), GID_SUBNET,
				 mori_fact_text(mori_fact(c->nic, NIC_GID), GID_SUBNET, NULL)))
			return true;
	return false;
}

static void judge_shared_subnet(struct mori_case *c, const char *subnet, long ignore)
{
	/* Either makes a port answer only when the route back leaves through it. */
	bool follows_routes = mori_fact_int(c->nic, NIC_ARP_FILTER, -1) > 0 ||
			      mori_fact_int(c->nic, NIC_RP_FILTER, -1) == 1;

	if (follows_routes && !mori_known(c, c->nic, NIC_SOURCE_ROUTED, "its source routing"))
		return;
	if (follows_routes && mori_fact_true(c->nic, NIC_SOURCE_ROUTED))
		mori_pass(c, "it shares %s, and has a routing table of its own", subnet);
	else if (follows_routes)
		mori_warn(c,
			  "it shares %s with other NICs and has no source routing, so rp_filter or "
			  "arp_filter lets only one of them answer ARP",
			  subnet);
	else if (ignore == 1 || ignore == 2)
		mori_pass(c, "it shares %s, and answers ARP only for itself", subnet);
	else
		mori_warn(
			c,
			"it shares %s with other NICs and arp_ignore is %ld, so it answers ARP for "
			"them too",
			subnet, ignore);
	if (follows_routes && mori_fact_false(c->nic, NIC_SOURCE_ROUTED))
		mori_fix(c,
			 "sudo sysctl -w net.ipv4.conf.all.{arp_ignore=2,rp_filter=2,arp_filter=0} "
			 "net/ipv4/conf/%s/arp_filter=0",
			 mori_shell_word(c, mori_fact_text(c->nic, NIC_NETDEV, "INTERFACE")));
}

static void arp_answers_from_the_right_port(struct mori_case *c)
{
	long ignore;

	if (!mori_fact(c->nic, NIC_IP) || mori_fact_true(c->nic, NIC_INFINIBAND))
		return;
	if (mori_fact_true(c->nic, NIC_IN_VRF))
		mori_pass(c, "it is in a VRF");
	else if (!mori_fact(mori_fact(c->nic, NIC_GID), GID_SUBNET))
		mori_unknown(c, "its subnet is unknown: no route in the main table gives it");
	else if (!shares_subnet(c))
		mori_pass(c, "it has a subnet of its own");
	else if (mori_known_int(c, c->nic, NIC_ARP_IGNORE, "its ARP setting", &ignore))
		judge_shared_subnet(c, mori_fact_text(mori_fact(c->nic, NIC_GID), GID_SUBNET, ""),
				    ignore);
}

static void container_sees_the_interfaces(struct mori_case *c)
{
	int hidden = 0, count = 0;

	if (!mori_fact(c->node, HOST_CONTAINER))
		return;
	mori_each_fabric_nic(nic, c->node) {
		count += !mori_fact_true(nic, NIC_INFINIBAND);
		hidden += !mori_fact_true(nic, NIC_INFINIBAND) && !mori_fact(nic, NIC_NETDEV);
	}
	if (hidden)
		mori_fail(c, "the interfaces of %d of %d fabric NICs are outside this container",
			  hidden, count);
	else if (count)
		mori_pass(c, "the container sees the fabric NICs' interfaces");
	if (hidden && mori_fact_is(c->node, HOST_CONTAINER, "kubernetes"))
		mori_fix(c, "set hostNetwork: true in the pod, or attach virtual functions to it");
}

static void container_has_the_mounts(struct mori_case *c)
{
	bool configfs = mori_fact_true(c->node, SOFTWARE_CONFIGFS);
	bool debugfs = mori_fact_true(c->node, SOFTWARE_DEBUGFS);
	const char *driver = NULL;

	mori_each_fabric_nic(nic, c->node) {
		const struct mori_vendor_ops *vendor = mori_vendor_of(nic);

		if (vendor && vendor->needs_mounts && !mori_fact_true(nic, NIC_VIRTUAL_FUNCTION))
			driver = vendor->rdma_module;
	}
	if (!driver || !mori_fact(c->node, HOST_CONTAINER))
		return;
	if (configfs && debugfs) {
		mori_pass(c, "configfs and debugfs are mounted");
		return;
	}
	mori_info(c, "the container has no %s%s%s, where %s keeps its congestion control",
		  configfs ? "" : "configfs", configfs || debugfs ? "" : " and no ",
		  debugfs ? "" : "debugfs", driver);
	mori_fix(c, "start it with%s%s",
		 configfs ? "" : " -v /sys/kernel/config:/sys/kernel/config",
		 debugfs ? "" : " -v /sys/kernel/debug:/sys/kernel/debug");
}

const struct mori_rule mori_host_rules[] = {
	{ "host.numa_balancing", MORI_PER_NODE, numa_balancing_is_off,
	  "moving pages between NUMA nodes stalls the GPUs, and makes bandwidth uneven",
	  "sudo sysctl -w kernel.numa_balancing=0" },
	{ "host.shm", MORI_PER_NODE, shm_is_ample,
	  "RCCL and PyTorch share memory through /dev/shm, and die with a bus error when it is full" },
	{ "host.arp", MORI_PER_NIC, arp_answers_from_the_right_port,
	  "when the wrong port answers ARP in a shared subnet, RDMA to the right one times out",
	  "sudo sysctl -w net.ipv4.conf.all.arp_ignore=2 net.ipv4.conf.all.arp_announce=1  # or give "
	  "each NIC a subnet of its own" },
	{ "host.network", MORI_PER_NODE, container_sees_the_interfaces,
	  "RoCE takes its addresses from the interfaces in the container's own network",
	  "start the container with --network host" },
	{ "host.mounts", MORI_PER_NODE, container_has_the_mounts,
	  "without configfs and debugfs, a Broadcom NIC's DCQCN can be neither read nor set" },
	{ 0 },
};
