#include "runtime/net/path.h"

#include <ifaddrs.h>

#include "runtime/base/env.h"
#include "runtime/topo/class.h"

/* RCCL ignores a value that it cannot use, and -1 is its default. */
static void take_rccl_value(const char *name, long max, int *out)
{
	const char *text = mori_env_text(name);
	long value;

	if (text && !mori_parse_long(text, 0, max, &value))
		*out = (int)value;
}

/* A container often lacks the record of setup, and has RCCL's variables. Class 0 would be lossy. */
static void follow_rccl(struct mori_net_path *path)
{
	path->service_level = path->traffic_class = 0;
	if (mori_env_text("MORI_RDMA_TC") || mori_env_text("MORI_RDMA_SL"))
		return;
	take_rccl_value("NCCL_IB_SL", 15, &path->service_level);
	take_rccl_value("NCCL_IB_TC", 255, &path->traffic_class);
}

int mori_net_read_path(struct mori_net_path *out)
{
	*out = (struct mori_net_path){ .gid_index = MORI_GID_BEST };
	if (mori_class_recorded("", &out->service_level, &out->traffic_class))
		follow_rccl(out);
	if (mori_env_int("MORI_RDMA_SL", 0, 15, &out->service_level) ||
	    mori_env_int("MORI_RDMA_TC", 0, 255, &out->traffic_class) ||
	    mori_env_int("MORI_IB_GID_INDEX", MORI_GID_BEST, 255, &out->gid_index) ||
	    mori_env_int("MORI_IB_PKEY_INDEX", 0, UINT16_MAX, &out->pkey_index) ||
	    mori_env_int("MORI_IB_PATH_MTU", 256, 4096, &out->mtu))
		return -EINVAL;
	return 0;
}

/* Higher is better, and 0 is unusable. */
static int score_address(const struct ifaddrs *entry, const char *named,
			 const struct mori_netdevs *routed)
{
	const struct sockaddr_in6 *v6 = (const void *)entry->ifa_addr;
	int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;

	if (!(entry->ifa_flags & IFF_UP) || (named && !mori_list_has(named, entry->ifa_name)) ||
	    (family != AF_INET && (family != AF_INET6 || IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr))))
		return 0;
	return 1 + (family == AF_INET) + 2 * !(entry->ifa_flags & IFF_LOOPBACK) +
	       4 * mori_netdevs_has(routed, entry->ifa_name);
}

int mori_net_own_address(struct mori_endpoint *out)
{
	const char *named = mori_env_text("MORI_SOCKET_IFNAME");
	struct mori_netdevs routed;
	struct ifaddrs *list;
	int best = 0;

	if (getifaddrs(&list))
		return mori_log_errno(errno, "list this node's addresses");
	mori_netdevs_of_default_route("", &routed);
	for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
		if (score_address(entry, named, &routed) <= best)
			continue;
		best = score_address(entry, named, &routed);
		mori_endpoint_from_sockaddr(entry->ifa_addr, out);
	}
	freeifaddrs(list);
	if (best)
		return 0;
	return mori_log_error(EADDRNOTAVAIL, "no interface%s is up and has an address",
			      named ? " in MORI_SOCKET_IFNAME" : "");
}
