/* libibverbs finds devices by netlink, and only there learns the driver's id that ionic needs. */
#include <netlink/msg.h>
#include <netlink/netlink.h>
#include <sys/param.h>

#include "preload.h"

static _Thread_local struct reply *answer;

static int send_request(struct nl_sock *socket, struct nl_msg *message)
{
	struct call call = { CALL_NETLINK, rig_node() };
	struct nlmsghdr *header = nlmsg_hdr(message);
	int fd = connect_to_model(rig_folder()), err = ENOMEM;

	(void)socket;
	if (fd < 0)
		return -NLE_BAD_SOCK;
	memcpy(call.data, header, MIN(header->nlmsg_len, sizeof(call.data)));
	free(answer);
	answer = calloc(1, sizeof(*answer));
	if (answer)
		err = call_model(fd, &call, NULL, 0, answer, NULL);
	close(fd);
	return err ? -NLE_OPNOTSUPP : (int)header->nlmsg_len;
}

static int receive_answer(struct nl_sock *socket, struct sockaddr_nl *sender, unsigned char **bytes,
			  struct ucred **credentials)
{
	int size;

	(void)socket, (void)sender, (void)credentials;
	if (!answer)
		return 0;
	size = answer->value;
	*bytes = memmove(answer, answer->data, size); /* libnl frees it */
	answer = NULL;
	return size;
}

REPLACE(int, nl_connect, struct nl_sock *socket, int protocol)
{
	struct nl_cb *callbacks;

	if (protocol != NETLINK_RDMA || !*rig_folder())
		return NEXT(nl_connect)(socket, protocol);
	callbacks = nl_socket_get_cb(socket);
	nl_cb_overwrite_send(callbacks, send_request);
	nl_cb_overwrite_recv(callbacks, receive_answer);
	nl_cb_put(callbacks);
	return 0;
}
