/* An open NIC, as verbs_device.c finds it and verbs.c uses it. */
#ifndef MORI_NET_VERBS_DEVICE_H
#define MORI_NET_VERBS_DEVICE_H

#include <fcntl.h>
#include <infiniband/verbs.h>

#include "runtime/net/net.h"

struct mori_verbs_device {
	struct mori_net_device base;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct mori_net_path path;
	int port;
	uint16_t lid;
	enum ibv_mtu mtu;
	bool infiniband;
	int max_sge, max_sge_rd;
	int max_rd_atomic, max_dest_rd_atomic; /* outstanding reads of one QP */
	bool broken;
	int state; /* the result of mori_net_check() */
};

extern const struct mori_net_ops mori_verbs_ops;

void mori_verbs_close(struct mori_net_device *base);
int mori_verbs_check(struct mori_net_device *base);

static inline int mori_verbs_make_nonblocking(int fd)
{
	return fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
}

#endif
