/* The RDMA transport: reliable connections through libibverbs. */
#include <endian.h>
#include <stdlib.h>

#include "runtime/base/socket.h"
#include "runtime/net/verbs.h"
#include "runtime/net/verbs_device.h"

/* Some providers default to 1, which dies at the first router. */
#define HOP_LIMIT 255
#define RETRIES 7
/* Soft-RoCE takes 7 to mean for ever, so that a dead path would never be reported. */
#define SOFTWARE_RETRIES 6
#define RNR_TIMER 12
#define INLINE_BYTES 32
#define PSN_MASK 0xffffff
#define POLL_BATCH 32
#define POLL_TRIES 64

struct mr {
	struct mori_net_mr base;
	struct ibv_mr *ibv;
};

struct cq {
	struct mori_net_cq base;
	struct ibv_cq *ibv;
	struct ibv_comp_channel *channel;
};

struct qp {
	struct mori_net_qp base;
	struct ibv_qp *ibv;
	uint32_t psn, inline_bytes;
	int gid_index, max_sge;
	bool reads;
};

struct qp_address {
	uint8_t gid[16];
	uint32_t qpn_be, psn_be;
	uint16_t lid_be;
	uint8_t mtu, infiniband, max_dest_rd_atomic, unused[3];
};
static_assert(sizeof(struct qp_address) == 32, "the address is sent as bytes");
static_assert(sizeof(struct qp_address) <= sizeof(struct mori_net_address), "and must fit");

static int verbs_mr_register(struct mori_net_device *base, const struct mori_net_mr_config *config,
			     struct mori_net_mr **out)
{
	/* Relaxed ordering is optional: a device without it ignores the bit. */
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
		     (config->readable ? IBV_ACCESS_REMOTE_READ : 0) |
		     (config->atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0) |
		     (config->strict_order ? 0 : IBV_ACCESS_RELAXED_ORDERING);
	struct ibv_pd *pd = ((struct mori_verbs_device *)base)->pd;
	struct mr *mr = calloc(1, sizeof(*mr));
	int err;

	if (!mr)
		return -ENOMEM;
	/* Either way, requests name the memory by its address in this process. */
	if (config->dmabuf)
		mr->ibv = ibv_reg_dmabuf_mr(pd, config->dmabuf_offset, config->size,
					    (uintptr_t)config->start, config->dmabuf_fd, access);
	else
		mr->ibv = ibv_reg_mr(pd, config->start, config->size, access);
	if (!mr->ibv) {
		err = mori_negative_errno(errno);
		free(mr);
		return err;
	}
	mr->base = (struct mori_net_mr){ base, mr->ibv->lkey, mr->ibv->rkey, config->gpu };
	*out = &mr->base;
	return 0;
}

static void verbs_mr_deregister(struct mori_net_mr *base)
{
	ibv_dereg_mr(((struct mr *)base)->ibv);
	free(base);
}

static void verbs_cq_destroy(struct mori_net_cq *base)
{
	struct cq *cq = (struct cq *)base;

	if (cq->ibv)
		ibv_destroy_cq(cq->ibv);
	if (cq->channel)
		ibv_destroy_comp_channel(cq->channel);
	free(cq);
}

static int verbs_cq_create(struct mori_net_device *base, int depth, bool waitable,
			   struct mori_net_cq **out)
{
	struct ibv_context *context = ((struct mori_verbs_device *)base)->context;
	struct cq *cq = calloc(1, sizeof(*cq));
	int err;

	if (!cq)
		return mori_log_errno(ENOMEM, "%s: allocate a CQ", base->name);
	if (waitable)
		cq->channel = ibv_create_comp_channel(context);
	if (!waitable || (cq->channel && !mori_verbs_make_nonblocking(cq->channel->fd)))
		cq->ibv = ibv_create_cq(context, depth, NULL, cq->channel, 0);
	if (!cq->ibv) {
		err = mori_log_errno(errno, "%s: %s, depth %d", base->name,
				     waitable && !cq->channel ? "ibv_create_comp_channel"
							      : "ibv_create_cq",
				     depth);
		verbs_cq_destroy(&cq->base);
		return err;
	}
	cq->base = (struct mori_net_cq){ .device = base,
					 .progress_fd = -1,
					 .wait_fd = waitable ? cq->channel->fd : -1 };
	*out = &cq->base;
	return 0;
}

static int verbs_arm(struct mori_net_cq *base)
{
	struct cq *cq = (struct cq *)base;
	struct ibv_cq *woken;
	void *context;
	int err;

	while (!ibv_get_cq_event(cq->channel, &woken, &context))
		ibv_ack_cq_events(woken, 1);
	err = ibv_req_notify_cq(cq->ibv, 0);
	return err ? mori_log_errno(err, "%s: ibv_req_notify_cq", base->device->name) : 0;
}

static void verbs_qp_destroy(struct mori_net_qp *base)
{
	struct qp *qp = (struct qp *)base;

	if (qp->ibv)
		ibv_destroy_qp(qp->ibv);
	free(qp);
}

static bool try_create_qp(struct mori_verbs_device *device, struct qp *qp, struct ibv_cq *cq,
			  const struct mori_net_qp_config *config, uint32_t inline_bytes)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = config->depth,
			 .max_recv_wr = MAX(config->receives, 1),
			 .max_send_sge = qp->max_sge,
			 .max_recv_sge = 1,
			 .max_inline_data = inline_bytes },
	};

	qp->ibv = ibv_create_qp(device->pd, &attr);
	qp->inline_bytes = attr.cap.max_inline_data;
	return qp->ibv;
}

/* The limits that a NIC reports do not all hold at once: on mlx5, wider WQEs make a shorter ring.
 */
static int create_qp(struct mori_verbs_device *device, struct qp *qp, struct ibv_cq *cq,
		     const struct mori_net_qp_config *config)
{
	for (;; qp->max_sge /= 2) {
		if (try_create_qp(device, qp, cq, config, INLINE_BYTES) ||
		    (errno == EINVAL && try_create_qp(device, qp, cq, config, 0)))
			return 0;
		if (errno != EINVAL || qp->max_sge == 1)
			return mori_log_errno(errno, "%s: ibv_create_qp, depth %d",
					      device->base.name, config->depth);
	}
}

/* Takes a new QP to INIT, and gives it its address. */
static int start_qp(struct mori_net_cq *cq, struct qp *qp, int access)
{
	struct mori_verbs_device *device = (struct mori_verbs_device *)cq->device;
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT,
				    .pkey_index = device->path.pkey_index,
				    .port_num = device->port,
				    .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | access };
	struct qp_address address;
	int err =
		ibv_modify_qp(qp->ibv, &init,
			      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);

	if (err)
		return mori_log_errno(err, "%s: ibv_modify_qp to INIT, P_Key index %d",
				      device->base.name, device->path.pkey_index);
	err = mori_random(&qp->psn, sizeof(qp->psn));
	if (err)
		return err;
	qp->reads = access & IBV_ACCESS_REMOTE_READ;
	qp->gid_index = device->base.gid_index;
	qp->psn &= PSN_MASK;
	address = (struct qp_address){ .qpn_be = htobe32(qp->ibv->qp_num),
				       .psn_be = htobe32(qp->psn),
				       .lid_be = htobe16(device->lid),
				       .mtu = device->mtu,
				       .infiniband = device->infiniband,
				       .max_dest_rd_atomic =
					       qp->reads ? device->max_dest_rd_atomic : 1 };
	memcpy(address.gid, device->base.address, sizeof(address.gid));
	memcpy(&qp->base.address, &address, sizeof(address));
	qp->base.cq = cq;
	return 0;
}

static int verbs_qp_create(struct mori_net_cq *cq, const struct mori_net_qp_config *config,
			   struct mori_net_qp **out)
{
	struct mori_verbs_device *device = (struct mori_verbs_device *)cq->device;
	struct qp *qp = calloc(1, sizeof(*qp));
	int err;

	if (!qp)
		return mori_log_errno(ENOMEM, "%s: allocate a QP", device->base.name);
	qp->max_sge = MAX(1, MIN(config->max_sge, device->max_sge));
	err = create_qp(device, qp, ((struct cq *)cq)->ibv, config);
	if (!err)
		err = start_qp(cq, qp, config->reads ? IBV_ACCESS_REMOTE_READ : 0);
	if (err)
		verbs_qp_destroy(&qp->base);
	else
		*out = &qp->base;
	return err;
}

int mori_net_verbs_adopt(struct mori_net_cq *cq, struct ibv_qp *ibv, struct mori_net_qp **out)
{
	struct qp *qp = calloc(1, sizeof(*qp));
	int err;

	if (!qp) {
		ibv_destroy_qp(ibv);
		return mori_log_errno(ENOMEM, "%s: allocate a QP", cq->device->name);
	}
	qp->ibv = ibv;
	err = start_qp(cq, qp, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
	if (err)
		verbs_qp_destroy(&qp->base);
	else
		*out = &qp->base;
	return err;
}

struct ibv_pd *mori_net_verbs_pd(struct mori_net_device *device)
{
	return ((struct mori_verbs_device *)device)->pd;
}

static int verbs_qp_connect(struct mori_net_qp *base, const struct mori_net_address *bytes)
{
	struct mori_verbs_device *device = (struct mori_verbs_device *)base->cq->device;
	struct qp *qp = (struct qp *)base;
	char text[INET6_ADDRSTRLEN];
	struct qp_address remote;
	struct ibv_qp_attr attr;
	int err;

	memcpy(&remote, bytes, sizeof(remote));
	if (remote.infiniband != device->infiniband)
		return mori_log_error(ENETUNREACH, "%s: one end is InfiniBand, the other Ethernet",
				      device->base.name);
	attr = (struct ibv_qp_attr){
		.qp_state = IBV_QPS_RTR,
		/* Both QPs must use the same MTU. */
		.path_mtu = MIN(device->mtu, (enum ibv_mtu)remote.mtu),
		.dest_qp_num = be32toh(remote.qpn_be),
		.rq_psn = be32toh(remote.psn_be),
		.max_dest_rd_atomic = qp->reads ? device->max_dest_rd_atomic : 1,
		.min_rnr_timer = RNR_TIMER,
		.ah_attr = { .is_global = !device->infiniband ||
					  memcmp(remote.gid, device->base.address, 8),
			     .dlid = be16toh(remote.lid_be),
			     .sl = device->path.service_level,
			     .port_num = device->port,
			     .grh = { .sgid_index = qp->gid_index,
				      .hop_limit = HOP_LIMIT,
				      .traffic_class = device->path.traffic_class } },
	};
	memcpy(attr.ah_attr.grh.dgid.raw, remote.gid, sizeof(remote.gid));
	err = ibv_modify_qp(qp->ibv, &attr,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				    IBV_QP_MIN_RNR_TIMER);
	if (err)
		return mori_log_errno(err, "%s: ibv_modify_qp to RTR, peer GID %s",
				      device->base.name, mori_address_text(remote.gid, text));
	attr = (struct ibv_qp_attr){
		.qp_state = IBV_QPS_RTS,
		.timeout = device->path.ack_timeout,
		.retry_cnt = device->base.software ? SOFTWARE_RETRIES : RETRIES,
		.rnr_retry = RETRIES,
		.sq_psn = qp->psn,
		.max_rd_atomic = MAX(1, MIN(device->max_rd_atomic, remote.max_dest_rd_atomic)),
	};
	err = ibv_modify_qp(qp->ibv, &attr,
			    IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
	return err ? mori_log_errno(err, "%s: ibv_modify_qp to RTS", device->base.name) : 0;
}

/* Whether @wr can be another SGE of @send_wr, which carries @size bytes so far. */
static bool continues(const struct qp *qp, const struct ibv_send_wr *send_wr, uint64_t size,
		      const struct mori_net_wr *wr)
{
	const struct mori_verbs_device *device = (struct mori_verbs_device *)qp->base.cq->device;

	return send_wr->num_sge < qp->max_sge &&
	       wr->remote_address == send_wr->wr.rdma.remote_addr + size &&
	       wr->rkey == send_wr->wr.rdma.rkey && size && wr->size &&
	       send_wr->opcode != IBV_WR_RDMA_WRITE_WITH_IMM &&
	       mori_net_is_read(wr) == (send_wr->opcode == IBV_WR_RDMA_READ) &&
	       (!mori_net_is_read(wr) || send_wr->num_sge < device->max_sge_rd) &&
	       !(send_wr->send_flags & IBV_SEND_SIGNALED) && !wr->fenced &&
	       size + wr->size <= device->base.limits.max_msg_size;
}

static int verbs_post_send(struct mori_net_qp *base, const struct mori_net_wr *wrs, int count)
{
	struct ibv_send_wr send_wrs[MORI_NET_MAX_POST], *send_wr = NULL, *bad_wr;
	struct qp *qp = (struct qp *)base;
	struct ibv_sge sges[MORI_NET_MAX_POST];
	bool on_host = true;
	uint64_t size = 0;
	int err;

	if (count < 1 || count > MORI_NET_MAX_POST)
		return mori_log_error(EINVAL, "cannot post %d work requests at once", count);
	for (int i = 0; i < count; i++) {
		const struct mori_net_wr *wr = &wrs[i];

		if (!send_wr || !continues(qp, send_wr, size, wr)) {
			send_wr = send_wr ? send_wr + 1 : send_wrs;
			*send_wr = (struct ibv_send_wr){
				.next = send_wr + 1,
				.sg_list = &sges[i],
				.opcode =
					mori_net_is_read(wr) ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
				.wr.rdma = { wr->remote_address, wr->rkey },
			};
			size = 0;
			on_host = true;
		}
		sges[i] = (struct ibv_sge){ (uintptr_t)wr->local, wr->size, wr->mr->lkey };
		size += wr->size;
		/* The CPU copies inline bytes, and it cannot read a GPU's memory. */
		on_host &= !wr->mr->gpu;
		send_wr->wr_id = wr->id;
		send_wr->num_sge++;
		if (wr->immediate) {
			send_wr->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
			send_wr->imm_data = htobe32(wr->immediate);
		}
		send_wr->send_flags = wr->signaled ? IBV_SEND_SIGNALED : 0;
		if (wr->fenced)
			send_wr->send_flags |= IBV_SEND_FENCE;
		if (size <= qp->inline_bytes && on_host && !mori_net_is_read(wr))
			send_wr->send_flags |= IBV_SEND_INLINE;
	}
	send_wr->next = NULL;
	err = ibv_post_send(qp->ibv, send_wrs, &bad_wr);
	return err ? mori_log_errno(err, "%s: ibv_post_send", base->cq->device->name) : 0;
}

static int verbs_post_recv(struct mori_net_qp *base, uint64_t id, int count)
{
	struct ibv_recv_wr recv_wr = { .wr_id = id }, *bad_wr;
	int err = 0;

	for (int i = 0; i < count && !err; i++)
		err = ibv_post_recv(((struct qp *)base)->ibv, &recv_wr, &bad_wr);
	return err ? mori_log_errno(err, "%s: ibv_post_recv", base->cq->device->name) : 0;
}

static int verbs_poll(struct mori_net_cq *base, struct mori_net_completion *completions, int max)
{
	struct ibv_wc wcs[POLL_BATCH];
	int count = -EIO;

	/*
	 * rdma-core 65's ionic gives -EIO once for a failed QP whose receives it cannot flush, and
	 * the CQ is sound. A CQE that it cannot read gives -EIO every time.
	 */
	for (int tries = 0; count == -EIO && tries < POLL_TRIES; tries++)
		count = ibv_poll_cq(((struct cq *)base)->ibv, MIN(max, POLL_BATCH), wcs);
	if (count < 0)
		return mori_log_errno(EIO, "%s: ibv_poll_cq", base->device->name);
	for (int i = 0; i < count; i++) {
		completions[i] = (struct mori_net_completion){ .id = wcs[i].wr_id };
		if (wcs[i].status == IBV_WC_SUCCESS) {
			if (wcs[i].opcode == IBV_WC_RECV_RDMA_WITH_IMM)
				completions[i].immediate = be32toh(wcs[i].imm_data);
			continue;
		}
		completions[i].err = wcs[i].status == IBV_WC_RETRY_EXC_ERR ? -EHOSTUNREACH : -EIO;
		completions[i].reason = ibv_wc_status_str(wcs[i].status);
	}
	return count;
}

const struct mori_net_ops mori_verbs_ops = {
	.close = mori_verbs_close,
	.check = mori_verbs_check,
	.mr_register = verbs_mr_register,
	.mr_deregister = verbs_mr_deregister,
	.cq_create = verbs_cq_create,
	.cq_destroy = verbs_cq_destroy,
	.qp_create = verbs_qp_create,
	.qp_connect = verbs_qp_connect,
	.qp_destroy = verbs_qp_destroy,
	.post_send = verbs_post_send,
	.post_recv = verbs_post_recv,
	.poll = verbs_poll,
	.arm = verbs_arm,
};
