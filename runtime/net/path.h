/* Traffic settings from a job's environment. Calls return 0 or a logged -errno. */
#ifndef MORI_NET_PATH_H
#define MORI_NET_PATH_H

#include "runtime/base/socket.h"
#include "runtime/net/net.h"

/** mori_net_read_path() - the job's traffic class, else that of mori setup, else RCCL's */
int mori_net_read_path(struct mori_net_path *out);

/** mori_net_own_address() - the best address to be reached at, within MORI_SOCKET_IFNAME */
int mori_net_own_address(struct mori_endpoint *out);

#endif
