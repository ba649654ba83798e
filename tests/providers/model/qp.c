/* Making RC QPs, and their state machine (InfiniBand specification, 10.3 and 11.2.4). */
#include "model.h"

#define PATH (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define SETTINGS (IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_CUR_STATE | PATH)
#define PORT (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)

/* Any state may also go to RESET, and any but RESET to ERR. SQD is not modelled. */
static const struct transition {
	enum ibv_qp_state from, to;
	uint32_t required, optional;
} transitions[] = {
	{ IBV_QPS_RESET, IBV_QPS_INIT, PORT },
	{ IBV_QPS_INIT, IBV_QPS_INIT, 0, PORT },
	{ IBV_QPS_INIT, IBV_QPS_RTR,
	  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	  IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX },
	{ IBV_QPS_RTR, IBV_QPS_RTS,
	  IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
		  IBV_QP_MAX_QP_RD_ATOMIC,
	  SETTINGS },
	{ IBV_QPS_RTS, IBV_QPS_RTS, 0, SETTINGS },
};

static bool ring_can_be_pinned(const struct context *context, const struct ring *ring)
{
	return !ring->entries ||
	       can_pin(context, ring->address, (uint64_t)ring->entries * ring->stride, false, NULL);
}

int create_qp(struct context *context, const struct ib_uverbs_ex_create_qp *in,
	      struct ib_uverbs_create_qp_resp *out, struct driver_data *data)
{
	const struct ib_uverbs_query_device_resp *limits = &model.card.limits;
	struct object *pd = find_object(context, PD, in->pd_handle);
	struct cq *send_cq = find_object(context, CQ, in->send_cq_handle);
	struct cq *recv_cq = find_object(context, CQ, in->recv_cq_handle);
	struct qp *qp;
	int err;

	if (in->qp_type != IBV_QPT_RC || in->is_srq || in->create_flags)
		return reject(context, EOPNOTSUPP, "ibv_create_qp: only plain RC QPs are modelled");
	if (!pd || !send_cq || !recv_cq)
		return reject(context, EINVAL, "ibv_create_qp: there is no such PD or CQ");
	if (MAX(in->max_send_wr, in->max_recv_wr) > limits->max_qp_wr)
		return reject(context, EINVAL, "ibv_create_qp: %u requests, and the limit is %u",
			      MAX(in->max_send_wr, in->max_recv_wr), limits->max_qp_wr);
	qp = create_object(context, QP, sizeof(*qp));
	if (!qp)
		return ENOMEM;
	qp->object.user_handle = in->user_handle;
	qp->made = *in;
	qp->pd = pd;
	qp->send_cq = send_cq;
	qp->recv_cq = recv_cq;
	pd->users++;
	send_cq->object.users++;
	recv_cq->object.users++;
	STAILQ_INIT(&qp->requests);
	err = model.card.create_qp(qp, data);
	if (!err && !(ring_can_be_pinned(context, &qp->sq) && ring_can_be_pinned(context, &qp->rq)))
		err = reject(context, EFAULT, "ibv_create_qp: its rings cannot be pinned");
	if (err) {
		destroy_object(&qp->object);
		return err;
	}
	context->qps_made++;
	*out = (struct ib_uverbs_create_qp_resp){ qp->object.id,	   qp->object.id,
						  qp->made.max_send_wr,	   qp->made.max_recv_wr,
						  qp->made.max_send_sge,   qp->made.max_recv_sge,
						  qp->made.max_inline_data };
	return 0;
}

static bool is_allowed(enum ibv_qp_state from, enum ibv_qp_state to, uint32_t mask)
{
	mask &= ~IBV_QP_STATE;
	if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
		return !mask;
	for (const struct transition *row = transitions; row < transitions + COUNT_OF(transitions);
	     row++)
		if (row->from == from && row->to == to)
			return (mask & ~row->optional) == row->required;
	return false;
}

static const char *wrong_attribute(const struct nic *nic, const struct ib_uverbs_modify_qp *in)
{
	const struct ib_uverbs_query_device_resp *limits = &model.card.limits;
	uint32_t mask = in->attr_mask;

	if (((mask & IBV_QP_PORT) && in->port_num != 1) ||
	    ((mask & IBV_QP_AV) && in->dest.port_num != 1))
		return "there is no such port";
	if ((mask & IBV_QP_PKEY_INDEX) && in->pkey_index)
		return "there is no such P_Key";
	if ((mask & IBV_QP_AV) && !in->dest.is_global)
		return "RoCE needs a GRH";
	if ((mask & IBV_QP_AV) &&
	    (in->dest.sgid_index >= GID_SLOTS || !nic->gids[in->dest.sgid_index].used))
		return "the source GID's slot is empty";
	if ((mask & IBV_QP_PATH_MTU) && (in->path_mtu < IBV_MTU_256 || in->path_mtu > IBV_MTU_4096))
		return "there is no such MTU";
	if ((mask & IBV_QP_MAX_QP_RD_ATOMIC) && in->max_rd_atomic > limits->max_qp_init_rd_atom)
		return "max_rd_atomic is over the limit";
	if ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) && in->max_dest_rd_atomic > limits->max_qp_rd_atom)
		return "max_dest_rd_atomic is over the limit";
	if (((mask & IBV_QP_TIMEOUT) && in->timeout > 31) ||
	    ((mask & IBV_QP_MIN_RNR_TIMER) && in->min_rnr_timer > 31) ||
	    ((mask & IBV_QP_RETRY_CNT) && in->retry_cnt > 7) ||
	    ((mask & IBV_QP_RNR_RETRY) && in->rnr_retry > 7))
		return "a timer or a retry count does not fit its field";
	return NULL;
}

/* The kernel resolves the peer's MAC address, which fails if nobody answers. */
static struct nic *resolve(const struct nic *own, const uint8_t gid[16])
{
	for (struct nic *nic = model.nics; nic < model.nics + model.nic_count; nic++)
		for (int i = 0; i < GID_SLOTS; i++)
			if (nic->gids[i].used && !memcmp(nic->gids[i].bytes, gid, 16))
				return !model.rail_only || nic->index == own->index ? nic : NULL;
	return NULL;
}

static void reset(struct qp *qp)
{
	deactivate(qp);
	qp->sq.produced = qp->sq.consumed = qp->rq.produced = qp->rq.consumed = 0;
	qp->reported = qp->sends_done = 0;
	qp->timeouts = qp->rnr_naks = qp->retry_at = 0;
	qp->attr = (struct ib_uverbs_modify_qp){ 0 };
}

int modify_qp(struct qp *qp, struct ib_uverbs_modify_qp *in)
{
	static const char *const states[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };
	struct context *context = qp->object.context;
	enum ibv_qp_state to = in->attr_mask & IBV_QP_STATE ? in->qp_state : qp->state;
	const char *problem;
	int err;

	if (to > IBV_QPS_ERR || !is_allowed(qp->state, to, in->attr_mask))
		return reject(context, EINVAL, "ibv_modify_qp: %s to %s with the attributes %#x",
			      states[qp->state], to > IBV_QPS_ERR ? "no state" : states[to],
			      in->attr_mask);
	err = model.card.modify_qp ? model.card.modify_qp(qp, in) : 0;
	if (err)
		return err;
	problem = wrong_attribute(context->nic, in);
	if (problem)
		return reject(context, EINVAL, "ibv_modify_qp: %s", problem);
	if ((in->attr_mask & IBV_QP_AV) && !(qp->peer_nic = resolve(context->nic, in->dest.dgid)))
		return ETIMEDOUT;
#define TAKE(bit, field)                                                                           \
	(qp->attr.field = in->attr_mask & IBV_QP_##bit ? in->field : qp->attr.field)
	TAKE(AV, dest);
	TAKE(PORT, port_num);
	TAKE(ACCESS_FLAGS, qp_access_flags);
	TAKE(PATH_MTU, path_mtu);
	TAKE(DEST_QPN, dest_qp_num);
	TAKE(RQ_PSN, rq_psn);
	TAKE(SQ_PSN, sq_psn);
	TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic);
	TAKE(MIN_RNR_TIMER, min_rnr_timer);
	TAKE(TIMEOUT, timeout);
	TAKE(RETRY_CNT, retry_cnt);
	TAKE(RNR_RETRY, rnr_retry);
	if (to == IBV_QPS_ERR)
		enter_error(qp);
	else if (to == IBV_QPS_RESET)
		reset(qp);
	qp->state = to;
	return 0;
}

void query_qp(const struct qp *qp, struct ib_uverbs_query_qp_resp *out)
{
	const struct ib_uverbs_modify_qp *attr = &qp->attr;

	*out = (struct ib_uverbs_query_qp_resp){
		.dest = attr->dest,
		.max_send_wr = qp->made.max_send_wr,
		.max_recv_wr = qp->made.max_recv_wr,
		.max_send_sge = qp->made.max_send_sge,
		.max_recv_sge = qp->made.max_recv_sge,
		.max_inline_data = qp->made.max_inline_data,
		.rq_psn = attr->rq_psn,
		.sq_psn = attr->sq_psn,
		.dest_qp_num = attr->dest_qp_num,
		.qp_access_flags = attr->qp_access_flags,
		.qp_state = qp->state,
		.cur_qp_state = qp->state,
		.path_mtu = attr->path_mtu,
		.max_rd_atomic = attr->max_rd_atomic,
		.max_dest_rd_atomic = attr->max_dest_rd_atomic,
		.min_rnr_timer = attr->min_rnr_timer,
		.port_num = attr->port_num,
		.timeout = attr->timeout,
		.retry_cnt = attr->retry_cnt,
		.rnr_retry = attr->rnr_retry,
		.sq_sig_all = qp->made.sq_sig_all,
	};
}
