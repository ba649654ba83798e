/* The host's settings, and what a container was started without. */
#include "cli/rules/devices.h"
#include "vendors/vendor.h"

/* What NCCL asks of a container. Docker gives 64 MiB. */
#define LEAST_SHM (1L << 30)

static void numa_balancing_is_off(struct mori_case *c)
{
	if (!mori_has_amd_gpu(c) ||
	    !mori_known(c, c->node, "software.numa_balancing", "NUMA balancing"))
		return;
	if (mori_json_int(c->node, "software.numa_balancing", 0))
		mori_warn(c, "automatic NUMA balancing is on");
	else
		mori_pass(c, "automatic NUMA balancing is off");
}

static void shm_is_ample(struct mori_case *c)
{
	long size = mori_json_int(c->node, "host.shm", -1);

	if ((!mori_has_amd_gpu(c) && !mori_has_hardware_nic(c->node)) ||
	    !mori_known(c, c->node, "host.shm", "the size of /dev/shm"))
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
			(struct mori_advice){
				.host = "sudo mount -o remount,size=50% /dev/shm, and raise it in /etc/fstab; in a container, use --shm-size 16g",
				.container =
					"start the container with --ipc host, or --shm-size 16g",
				.pod = "mount an emptyDir with 'medium: Memory' on /dev/shm" }));
}

static bool shares_subnet(const struct mori_case *c)
{
	mori_each_fabric_nic(other, c->node)
		if (!mori_json_is(other, "netdev", mori_json_text(c->nic, "netdev", NULL)) &&
		    !mori_json_true(other, "ip.in_vrf") &&
		    mori_json_is(other, "gid.subnet", mori_json_text(c->nic, "gid.subnet", NULL)))
			return true;
	return false;
}

static void judge_shared_subnet(struct mori_case *c, const char *subnet)
{
	long ignore = mori_json_int(c->nic, "ip.arp_ignore", 0);
	/* Either makes a port answer only when the route back leaves through it. */
	bool follows_routes = mori_json_int(c->nic, "ip.arp_filter", 0) ||
			      mori_json_int(c->nic, "ip.rp_filter", 0) == 1;

	if (follows_routes && !mori_known(c, c->nic, "ip.source_routed", "its source routing"))
		return;
	if (follows_routes && mori_json_true(c->nic, "ip.source_routed"))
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
	if (follows_routes && mori_json_false(c->nic, "ip.source_routed"))
		mori_fix(c,
			 "sudo sysctl -w net.ipv4.conf.all.{arp_ignore=2,rp_filter=2,arp_filter=0} "
			 "net/ipv4/conf/%s/arp_filter=0",
			 mori_shell_word(c, mori_json_text(c->nic, "netdev", "INTERFACE")));
}

static void arp_answers_from_the_right_port(struct mori_case *c)
{
	if (!mori_json(c->nic, "ip") || mori_json_true(c->nic, "infiniband"))
		return;
	if (mori_json_true(c->nic, "ip.in_vrf"))
		mori_pass(c, "it is in a VRF");
	else if (!mori_json(c->nic, "gid.subnet"))
		mori_unknown(c, "its subnet is unknown: no route in the main table gives it");
	else if (!shares_subnet(c))
		mori_pass(c, "it has a subnet of its own");
	else if (mori_known(c, c->nic, "ip.arp_ignore", "its ARP setting"))
		judge_shared_subnet(c, mori_json_text(c->nic, "gid.subnet", ""));
}

static void container_sees_the_interfaces(struct mori_case *c)
{
	int hidden = 0, count = 0;

	if (!mori_json(c->node, "host.container"))
		return;
	mori_each_fabric_nic(nic, c->node) {
		count += !mori_json_true(nic, "infiniband");
		hidden += !mori_json_true(nic, "infiniband") && !mori_json(nic, "netdev");
	}
	if (hidden)
		mori_fail(c, "the interfaces of %d of %d fabric NICs are outside this container",
			  hidden, count);
	else if (count)
		mori_pass(c, "the container sees the fabric NICs' interfaces");
	if (hidden && mori_json_is(c->node, "host.container", "kubernetes"))
		mori_fix(c, "set hostNetwork: true in the pod, or attach virtual functions to it");
}

static void container_has_the_mounts(struct mori_case *c)
{
	bool configfs = mori_json_true(c->node, "software.configfs");
	bool debugfs = mori_json_true(c->node, "software.debugfs"), needed = false;

	mori_each_fabric_nic(nic, c->node) {
		const struct mori_vendor_ops *vendor =
			mori_vendor_named(mori_json_text(nic, "vendor", NULL));

		needed |=
			vendor && vendor->needs_mounts && !mori_json_true(nic, "virtual_function");
	}
	if (!needed || !mori_json(c->node, "host.container"))
		return;
	if (configfs && debugfs) {
		mori_pass(c, "configfs and debugfs are mounted");
		return;
	}
	mori_info(c, "the container has no %s%s%s, where bnxt_re keeps its congestion control",
		  configfs ? "" : "configfs", configfs || debugfs ? "" : " and no ",
		  debugfs ? "" : "debugfs");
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
