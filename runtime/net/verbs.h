/* For IBGDA, which creates its CQs and QPs itself, on a device of the RDMA transport. */
#ifndef MORI_NET_VERBS_H
#define MORI_NET_VERBS_H

#include <infiniband/verbs.h>

#include "runtime/net/net.h"

struct ibv_pd *mori_net_verbs_pd(struct mori_net_device *device);

/**
 * mori_net_verbs_adopt() - make a new RC QP one that mori_net_qp_connect() takes
 * @cq: only names the device, and outlives the QP
 * @ibv: gets remote reads and atomics; destroyed with @out, or here on failure
 */
int mori_net_verbs_adopt(struct mori_net_cq *cq, struct ibv_qp *ibv, struct mori_net_qp **out);

#endif
