/*
 * A network namespace for each node, and the driver's own as the router between them. Node n is
 * 10.1.n.2 on its link "data", and 10.0.n.2 on its link "boot".
 */
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>

#include "tests/faults/faults.h"

static int router, namespaces[MOST_WORKERS];

static MORI_PRINTF(1, 2) void shell(const char *format, ...)
{
	char command[800] = "set -e; ";
	va_list args;

	va_start(args, format);
	vsnprintf(command + strlen(command), sizeof(command) - strlen(command), format, args);
	va_end(args);
	/* NOLINTNEXTLINE(cert-env33-c): the text is this file's own */
	if (system(command))
		not_staged(command);
}

static int own_namespace(void)
{
	int fd = open("/proc/self/ns/net", O_RDONLY);

	STAGE(fd < 0);
	return fd;
}

void network_enter(int node)
{
	STAGE(setns(node < 0 ? router : namespaces[node], CLONE_NEWNET));
}

void network_make(int nodes)
{
	/* Never in the machine's own namespace. */
	STAGE(unshare(CLONE_NEWNET));
	router = own_namespace();
	shell("echo 1 >/proc/sys/net/ipv4/ip_forward");
	for (int node = 0; node < nodes; node++) {
		STAGE(unshare(CLONE_NEWNET));
		namespaces[node] = own_namespace();
		shell("ip link set lo up; n=%d net=0; for link in boot data; do "
		      "ip link add $link type veth peer name $link$n netns /proc/self/fd/%d; "
		      "ip address add 10.$net.$n.2/24 dev $link; ip link set $link up; "
		      "ip route add 10.$net.0.0/16 via 10.$net.$n.1; net=1; done",
		      node, router);
		network_enter(-1);
		shell("n=%d net=0; for link in boot$n data$n; do "
		      "ip address add 10.$net.$n.1/24 dev $link; ip link set $link up; net=1; done",
		      node);
	}
	/* A link is running only once the kernel has got round to it. */
	for (int node = 0; node < nodes; node++) {
		network_enter(node);
		shell("for try in $(seq 200); do [ $(ip link | grep -c 'state UP') != 2 ] || exit 0; "
		      "sleep 0.05; done; exit 1");
	}
	network_enter(-1);
}

void network_harm(const struct fault *fault, int node, bool begin)
{
	if (fault->kind == LINK_DOWN)
		shell("ip link set data%d %s", node, begin ? "down" : "up");
	else if (fault->kind == ONE_WAY)
		shell("ip route %s blackhole 10.1.%d.2", begin ? "add" : "del", node);
	else if (begin)
		shell("tc qdisc add dev data%d root tbf rate %dkbit burst %d latency 200ms", node,
		      fault->amount, MAX(fault->amount, 16000));
	else
		shell("tc qdisc del dev data%d root", node);
}
