/* Receiving LLDP frames on several ports at once. Nothing is sent. */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <poll.h>
#include <unistd.h>

#include "cli/collect/lldp.h"
#include "runtime/base/clock.h"

#define MAX_FRAME_SIZE 9216

static bool fails(struct mori_lldp_port *port, const char *call, bool failed)
{
	if (failed) {
		port->failed_call = call;
		port->error = errno;
	}
	return failed;
}

/*
 * A bond or Open vSwitch takes a port's frames before a socket for one EtherType gets them. A
 * socket for all types comes first, and sees frames without their VLAN tag, so it is used with a
 * filter.
 */
static bool tap(int fd, struct mori_lldp_port *port)
{
	struct sock_filter incoming_lldp[] = {
		BPF_STMT(BPF_LD | BPF_H | BPF_ABS, 2 * ETH_ALEN),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MORI_LLDP_ETHERTYPE, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_AD_OFF + SKF_AD_PKTTYPE),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PACKET_OUTGOING, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, MAX_FRAME_SIZE),
		BPF_STMT(BPF_RET | BPF_K, 0),
	};
	struct sock_fprog filter = { ARRAY_SIZE(incoming_lldp), incoming_lldp };
	int index = (int)if_nametoindex(port->netdev);
	struct sockaddr_ll address = { AF_PACKET, htons(ETH_P_ALL), index };
	struct packet_mreq group = { index, PACKET_MR_MULTICAST, ETH_ALEN,
				     MORI_LLDP_NEAREST_BRIDGE };

	return !fails(port, "if_nametoindex", !index) &&
	       !fails(port, "SO_ATTACH_FILTER",
		      setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter))) &&
	       !fails(port, "PACKET_ADD_MEMBERSHIP",
		      setsockopt(fd, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &group, sizeof(group))) &&
	       !fails(port, "bind", bind(fd, (struct sockaddr *)&address, sizeof(address)));
}

static int open_port(struct mori_lldp_port *port)
{
	/* With protocol 0, no frame is queued before the filter and the port are set. */
	int fd = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fails(port, "socket(AF_PACKET)", fd < 0) || tap(fd, port))
		return fd;
	close(fd);
	return -1;
}

static void receive(const struct mori_lldp *lldp, struct mori_lldp_port *port, int fd)
{
	uint8_t frame[MAX_FRAME_SIZE];
	ssize_t size = recv(fd, frame, sizeof(frame), 0);
	struct mori_neighbour neighbour;

	fails(port, "recv", size < 0 && errno != EAGAIN && errno != EINTR);
	if (size > 0 && mori_lldp_decode(frame, size, &neighbour))
		mori_lldp_note(lldp, port, &neighbour);
}

static bool awaits_switch(const struct mori_lldp_port *port)
{
	return !port->switch_count && !port->down && !port->failed_call;
}

static bool any_awaits_switch(const struct mori_lldp *lldp, const struct pollfd *sockets)
{
	for (int i = 0; i < lldp->port_count; i++)
		if (sockets[i].fd >= 0 && awaits_switch(&lldp->ports[i]))
			return true;
	return false;
}

void mori_lldp_listen(struct mori_lldp *lldp, double seconds)
{
	MORI_AUTO_FREE struct pollfd *sockets = mori_alloc(lldp->port_count, sizeof(*sockets));
	int64_t deadline = mori_deadline_in(seconds);

	for (int i = 0; i < lldp->port_count; i++)
		sockets[i] = (struct pollfd){
			awaits_switch(&lldp->ports[i]) ? open_port(&lldp->ports[i]) : -1, POLLIN
		};
	while (any_awaits_switch(lldp, sockets) && !mori_deadline_passed(deadline)) {
		int ready = poll(sockets, lldp->port_count, mori_deadline_ms(deadline));

		for (int i = 0; i < lldp->port_count && ready > 0; i++)
			if (sockets[i].revents)
				receive(lldp, &lldp->ports[i], sockets[i].fd);
	}
	for (int i = 0; i < lldp->port_count; i++)
		if (sockets[i].fd >= 0)
			close(sockets[i].fd);
}
