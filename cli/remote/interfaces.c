#include "cli/remote/interfaces.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/base/socket.h"
#include "runtime/base/util.h"
#include "runtime/topo/netdev.h"

/* 0 rules an address out. With neither @name nor @address, any running interface will do. */
static int score(const struct ifaddrs *entry, const char *name, const uint8_t *address)
{
	int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
	struct mori_endpoint own;

	if (family != AF_INET && family != AF_INET6)
		return 0;
	mori_endpoint_from_sockaddr(entry->ifa_addr, &own);
	if (own.address[0] == 0xfe && (own.address[1] & 0xc0) == 0x80)
		return 0;
	if ((name && strcmp(name, entry->ifa_name)) ||
	    (address && memcmp(address, own.address, sizeof(own.address))) ||
	    (!name && !address && !(entry->ifa_flags & IFF_RUNNING)))
		return 0;
	return 1 + (family == AF_INET) + 2 * !(entry->ifa_flags & IFF_LOOPBACK);
}

static bool find(const char *name, const uint8_t *address, struct mori_interface *out)
{
	struct ifaddrs *all;
	int best = 0;

	if (getifaddrs(&all))
		return false;
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
		struct mori_endpoint own;

		if (score(entry, name, address) <= best)
			continue;
		best = score(entry, name, address);
		mori_endpoint_from_sockaddr(entry->ifa_addr, &own);
		MORI_COPY_TEXT(out->name, entry->ifa_name);
		memcpy(out->address, own.address, sizeof(own.address));
	}
	freeifaddrs(all);
	return best;
}

bool mori_interface_by_name(const char *name, struct mori_interface *out)
{
	return find(name, NULL, out);
}

static bool find_by_socket(int fd, struct mori_interface *out)
{
	struct sockaddr_storage address = { 0 };
	socklen_t size = sizeof(address);
	struct mori_endpoint own;

	if (getsockname(fd, (struct sockaddr *)&address, &size) ||
	    (address.ss_family != AF_INET && address.ss_family != AF_INET6))
		return false;
	mori_endpoint_from_sockaddr((struct sockaddr *)&address, &own);
	return find(NULL, own.address, out);
}

bool mori_interface_toward(const char *address, struct mori_interface *out)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM }, *target;
	bool found;
	int fd;

	if (getaddrinfo(address, "9", &hints, &target))
		return false;
	fd = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	found = fd >= 0 && !connect(fd, target->ai_addr, target->ai_addrlen) &&
		find_by_socket(fd, out);
	if (fd >= 0)
		close(fd);
	freeaddrinfo(target);
	return found;
}

void mori_interface_for_control(int fd, struct mori_interface *out)
{
	const char *login = mori_env_text("SSH_CONNECTION");
	struct mori_netdevs routed = { 0 };
	char client[64];

	if (find_by_socket(fd, out) ||
	    (login && sscanf(login, "%63s", client) == 1 && mori_interface_toward(client, out)))
		return;
	mori_netdevs_of_default_route("", &routed);
	if ((!routed.count || !find(routed.names[0], NULL, out)) && !find(NULL, NULL, out))
		*out = (struct mori_interface){ "lo", { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
}
