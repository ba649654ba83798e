/* Step 1: each NIC's port and address. */
#include "cli/rules/devices.h"
#include "cli/rules/links.h"
#include "cli/rules/siblings.h"

#define FULL_MTU 4096

static const char *netdev_word(struct mori_case *c)
{
	return mori_shell_word(c, mori_fact_text(c->nic, NIC_NETDEV, "INTERFACE"));
}

static bool is_active(const struct mori_case *c)
{
	return mori_fact_is(c->nic, NIC_STATE, "ACTIVE");
}

static void port_is_active(struct mori_case *c)
{
	if (!mori_known(c, c->nic, NIC_STATE, "the port's state"))
		return;
	if (is_active(c)) {
		mori_pass(c, "the port is active");
		return;
	}
	mori_fail(c, "the port is %s (physical state %s), not ACTIVE",
		  mori_fact_text(c->nic, NIC_STATE, "?"),
		  mori_fact_text(c->nic, NIC_PHYS_STATE, "unknown"));
	if (mori_fact_true(c->nic, NIC_INFINIBAND) && mori_fact_is(c->nic, NIC_STATE, "INIT"))
		mori_fix(c, "start a subnet manager on this fabric");
	else if (mori_fact_true(c->nic, NIC_ADMIN_DOWN))
		mori_fix(c,
			 "its card's port is administratively down; sudo mori setup brings it up");
	else if (!mori_fact_true(c->nic, NIC_INFINIBAND))
		mori_fix(
			c,
			"sudo ip link set %s up; if it stays down, check its cable, optic and switch "
			"port; if it is unused, leave it out with --devices",
			netdev_word(c));
}

static void rate_is_full(struct mori_case *c)
{
	double rate = mori_fact_real(c->nic, NIC_GBPS, -1), best;

	if (!is_active(c) || mori_fact_true(c->nic, NIC_SOFTWARE) ||
	    !mori_known(c, c->nic, NIC_GBPS, "the port's rate"))
		return;
	best = mori_best_of_siblings(c, NIC_GBPS, true);
	if (rate < best) {
		mori_warn(c, "the link runs at %g Gb/s, and others of its model at %g", rate, best);
		return;
	}
	mori_pass(c, "the link runs at %g Gb/s", rate);
	mori_judge_top_speed(c);
}

static void mtu_is_full_and_even(struct mori_case *c)
{
	long mtu, best = (long)mori_best_of_siblings(c, NIC_MTU, false);
	long frame = (long)mori_best_of_siblings(c, NIC_NETDEV_MTU, false);
	json_t *ports = mori_fact(c->nic, NIC_PORTS);
	const char *port = mori_json_text(json_array_get(ports, 0), "", "INTERFACE");

	if (!is_active(c) || !mori_known_int(c, c->nic, NIC_MTU, "the MTU", &mtu))
		return;
	if (mtu >= FULL_MTU) {
		mori_pass(c, "the RDMA MTU is %ld", mtu);
		return;
	}
	if (mtu < best)
		mori_fail(
			c,
			"the RDMA MTU is %ld, but other NICs have %ld and send packets too large for it",
			mtu, best);
	else
		mori_warn(c, "the RDMA MTU is %ld; %d is faster", mtu, FULL_MTU);
	/* A bond raises its members' MTU, but a VLAN cannot exceed its port's. */
	if (!mori_fact_true(c->nic, NIC_INFINIBAND) && json_array_size(ports) == 1 &&
	    !mori_fact_is(c->nic, NIC_NETDEV, port))
		mori_fix(c, "sudo ip link set %s mtu %ld", mori_shell_word(c, port),
			 best >= FULL_MTU ? frame : 9000);
	if (!mori_fact_true(c->nic, NIC_INFINIBAND))
		mori_fix(c, "sudo ip link set %s mtu %ld, and allow that size on its switch port",
			 netdev_word(c), best >= FULL_MTU ? frame : 9000);
}

static bool is_routable(const json_t *gid)
{
	return mori_fact_true(gid, GID_ROCE_V2) && mori_fact_false(gid, GID_LINK_LOCAL);
}

static const char *kind_of(const json_t *gid)
{
	if (!mori_fact_true(gid, GID_ROCE_V2))
		return "RoCE v1";
	if (mori_fact_true(gid, GID_LINK_LOCAL))
		return "RoCE v2, link-local";
	return strchr(mori_fact_text(gid, GID_ADDRESS, ""), ':') ? "RoCE v2, IPv6"
								 : "RoCE v2, IPv4";
}

/* Returns whether the slot is a fault. */
static bool judge_slot(struct mori_case *c, const char *variable, const json_t *forced)
{
	json_t *best = mori_fact(c->nic, NIC_GID);
	long index = mori_fact_int(forced, GID_INDEX, -1);

	if (!mori_fact(forced, GID_ADDRESS)) {
		mori_fail(c, "%s is %ld, and that slot is empty", variable, index);
	} else if (!is_routable(forced) && is_routable(best)) {
		mori_fail(c, "%s is %ld, which is %s and cannot cross a router; %ld can", variable,
			  index, kind_of(forced), mori_fact_int(best, GID_INDEX, -1));
	} else {
		mori_pass(c, "%s is %ld, which is as good as its best GID", variable, index);
		return false;
	}
	return true;
}

static void forced_gid_is_routable(struct mori_case *c)
{
	json_t *own = mori_fact(c->nic, NIC_FORCED_GID);

	if (own && is_active(c) && judge_slot(c, "MORI_IB_GID_INDEX", own))
		mori_fix(c, "unset MORI_IB_GID_INDEX, so that each NIC's best GID is used");
	if (strtoll(mori_node_env(c->node, "NCCL_IB_GID_INDEX", "-1"), NULL, 0) >= 0 &&
	    !mori_fact_true(c->nic, NIC_INFINIBAND) && mori_rccl_uses_nic(c->node, c->nic) &&
	    mori_known(c, c->nic, NIC_RCCL_GID, "the GID at NCCL_IB_GID_INDEX") &&
	    judge_slot(c, "NCCL_IB_GID_INDEX", mori_fact(c->nic, NIC_RCCL_GID)))
		mori_fix(
			c,
			"unset NCCL_IB_GID_INDEX, so that RCCL 2.21 or later finds each NIC's GID; for an older one, export NCCL_IB_GID_INDEX=%ld",
			MAX(mori_fact_int(mori_fact(c->nic, NIC_GID), GID_INDEX, -1), 0));
}

static void bond_is_whole(struct mori_case *c)
{
	size_t members = json_array_size(mori_fact(c->nic, NIC_PORTS));
	MORI_AUTO_TEXT struct mori_text down = { 0 };

	if (members < 2 ||
	    !mori_known(c, c->nic, NIC_PORTS_DOWN, "the state of its bond's members"))
		return;
	mori_json_join(&down, ", ", mori_fact(c->nic, NIC_PORTS_DOWN));
	if (down.length)
		mori_warn(c, "its bond has lost %s", down.data);
	else
		mori_pass(c, "all %zu members of its bond are up", members);
}

static void gid_is_routable(struct mori_case *c)
{
	json_t *best = mori_fact(c->nic, NIC_GID);

	if (!is_active(c))
		return;
	if (mori_fact_true(c->nic, NIC_INFINIBAND)) {
		mori_pass(c, "InfiniBand addresses it by LID");
		return;
	}
	if (is_routable(best)) {
		mori_pass(c, "GID %ld is %s", mori_fact_int(best, GID_INDEX, -1), kind_of(best));
		return;
	}
	if (best)
		mori_warn(c, "its best GID is %s, which cannot cross a router", kind_of(best));
	else
		mori_fail(c, "it has no GID, so it cannot send");
	if (!mori_fact(c->nic, NIC_NETDEV) && mori_fact(c->node, HOST_CONTAINER))
		mori_fix(c, "its interface is outside this container: %s",
			 mori_advice_for(c, "start it without --net",
					 "start it with --network host",
					 "set hostNetwork: true in the pod"));
	else
		mori_fix(c, "give it an address: sudo ip address add ADDRESS/PREFIX dev %s",
			 netdev_word(c));
}

const struct mori_rule mori_port_rules[] = {
	{ "nic.port", MORI_PER_NIC, port_is_active, "a port that is not active carries nothing",
	  "check its cable, optic and switch port",
	  "kernel.link,kernel.nic_firmware,kernel.pcie,pcie.present" },
	{ "nic.rate", MORI_PER_NIC, rate_is_full, "collectives run at the pace of the slowest rail",
	  "check its cable and optic, and the speed and FEC of its switch port",
	  "nic.bond,nic.expected_rate" },
	{ "nic.mtu", MORI_PER_NIC, mtu_is_full_and_even,
	  "between unequal MTUs small messages arrive and large ones hang; a small MTU is slow",
	  "raise the MTU in the subnet manager" },
	{ "nic.gid", MORI_PER_NIC, gid_is_routable,
	  "a connection from a missing or link-local GID times out", "give it an IP address",
	  "host.network" },
	{ "nic.gid_index", MORI_PER_NIC, forced_gid_is_routable,
	  "GID slots differ between NICs and move after a flap, so a fixed index goes stale", NULL,
	  "nic.gid" },
	{ "nic.bond", MORI_PER_NIC, bond_is_whole,
	  "a bond that has lost a member stays active, at half its rate",
	  "check that member's cable, optic and switch port", "nic.port,kernel.link" },
	{ 0 },
};
