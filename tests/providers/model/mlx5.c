/* ConnectX-7, with the static UARs that mlx5_ib gives a context, and without DEVX. */
#include <infiniband/mlx5dv.h>
#include <rdma/mlx5-abi.h>

#include "model.h"

#define WQEBB 64
#define SEGMENT 16
#define CQE_DATA 32
#define MAX_WQEBBS 32768
#define COUNTER_PERIOD (1 << 16)
#define CQ_COUNTER_PERIOD (1 << 24)
#define NUMBER_MASK 0xffffff
/* A page has two registers, each with two halves that are written in turn. */
#define REGISTERS 16
#define REGISTER_SIZE 512
#define FIRST_REGISTER 0x800
/* libmlx5 takes no lock for the first register and the last four, so QPs share only the others. */
#define SHARED_REGISTERS 11

static uint32_t register_offset(uint32_t index)
{
	return index / 2 * PAGE + FIRST_REGISTER + index % 2 * REGISTER_SIZE;
}

static int open_context(struct context *context, struct driver_data *data)
{
	const struct mlx5_ib_alloc_ucontext_req_v2 *in = (void *)data->in;

	if (in->flags & MLX5_IB_ALLOC_UCTX_DEVX)
		return EOPNOTSUPP;
	*(struct mlx5_ib_alloc_ucontext_resp *)data->out = (struct mlx5_ib_alloc_ucontext_resp){
		.qp_tab_size = model.card.limits.max_qp,
		.bf_reg_size = REGISTER_SIZE,
		.tot_bfregs = REGISTERS,
		.cache_line_size = 64,
		.max_sq_desc_sz = MAX_WQE,
		.max_rq_desc_sz = 512,
		.max_send_wqebb = MAX_WQEBBS,
		.max_recv_wr = MAX_WQEBBS,
		.num_ports = 1,
		.response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
		.cqe_version = 1,
		.log_uar_size = 12,
		.num_uars_per_page = 1,
	};
	add_register(context, MLX5_CQ_DOORBELL);
	for (uint32_t i = 1; i <= SHARED_REGISTERS; i++) {
		add_register(context, register_offset(i));
		add_register(context, register_offset(i) + REGISTER_SIZE / 2);
	}
	return 0;
}

static int page_at(uint64_t offset)
{
	uint64_t command = offset / PAGE >> 8, index = offset / PAGE & 0xff;

	return (command == MLX5_IB_MMAP_REGULAR_PAGE || command == MLX5_IB_MMAP_NC_PAGE) &&
			       index < REGISTERS / 2
		       ? (int)index
		       : -1;
}

static void alloc_pd(struct object *pd, struct driver_data *data)
{
	((struct mlx5_ib_alloc_pd_resp *)data->out)->pdn = pd->id;
}

static int check_record(const struct context *context, uint64_t record)
{
	return record % 8 || !can_pin(context, record, 8, false, NULL)
		       ? reject(context, EFAULT,
				"a doorbell record is unaligned or cannot be pinned")
		       : 0;
}

static int create_cq(struct cq *cq, uint32_t *cqe, struct driver_data *data)
{
	const struct mlx5_ib_create_cq *in = (void *)data->in;

	if (in->cqe_comp_en || (in->cqe_size != 64 && in->cqe_size != 128) || in->buf_addr % 64)
		return reject(cq->object.context, EINVAL,
			      "ibv_create_cq: the CQE's format or the ring's alignment is wrong");
	cq->ring = (struct ring){ in->buf_addr, .entries = *cqe + 1, .stride = in->cqe_size };
	cq->record = in->db_addr;
	((struct mlx5_ib_create_cq_resp *)data->out)->cqn = cq->object.id;
	return check_record(cq->object.context, cq->record);
}

static int create_qp_rings(struct qp *qp, struct driver_data *data)
{
	const struct mlx5_ib_create_qp *in = (void *)data->in;
	struct context *context = qp->object.context;
	uint32_t index = 1 + context->qps_made % SHARED_REGISTERS;

	if (in->flags & ~(MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_ALLOW_SCATTER_CQE))
		return reject(context, EOPNOTSUPP, "ibv_create_qp: the flags %#x are not modelled",
			      in->flags);
	if (in->sq_wqe_count > MAX_WQEBBS || !powerof2(in->sq_wqe_count) || in->buf_addr % 64)
		return reject(context, EINVAL,
			      "ibv_create_qp: the ring's size or alignment is wrong");
	qp->rq = (struct ring){ in->buf_addr, .entries = in->rq_wqe_count,
				.stride = 1u << in->rq_wqe_shift };
	qp->sq = (struct ring){ in->buf_addr + (uint64_t)qp->rq.entries * qp->rq.stride,
				.entries = in->sq_wqe_count, .stride = WQEBB };
	qp->record = in->db_addr;
	qp->cookie = in->uidx;
	qp->scatters_to_cqe = (in->flags & MLX5_QP_FLAG_SCATTER_CQE) &&
			      (qp->made.sq_sig_all || (in->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE));
	qp->doorbell = register_offset(index);
	/* libmlx5 counts four to a page, of which two are for the kernel's own use. */
	((struct mlx5_ib_create_qp_resp *)data->out)->bfreg_index = index / 2 * 4 + index % 2;
	return check_record(context, qp->record);
}

static void read_qp_record(struct qp *qp, bool send)
{
	struct ring *ring = send ? &qp->sq : &qp->rq;
	uint32_t record[2];
	uint64_t produced;

	if (!read_memory(qp->object.context, qp->record, record, sizeof(record)))
		return;
	produced = unwrap(ring->produced, be32toh(record[send ? MLX5_SND_DBR : MLX5_RCV_DBR]),
			  COUNTER_PERIOD);
	if (send) {
		qp->counters.doorbells += produced != ring->produced && qp->state != IBV_QPS_ERR;
		ring_send_queue(qp, produced);
	} else if (produced - ring->consumed <= ring->entries) {
		ring->produced = produced;
	}
}

static uint64_t cq_count(const struct cq *cq, uint32_t index)
{
	return unwrap_back(cq->ring.produced, index, CQ_COUNTER_PERIOD);
}

static void read_cq_record(struct cq *cq)
{
	uint32_t index;

	if (read_memory(cq->object.context, cq->record, &index, sizeof(index)))
		cq->ring.consumed = cq_count(cq, be32toh(index));
}

static void ring_doorbell(struct context *context, struct doorbell doorbell)
{
	uint32_t high = be64toh(doorbell.value) >> 32, low = be64toh(doorbell.value);
	uint32_t offset = doorbell.offset & ~(REGISTER_SIZE / 2);
	struct object *object;
	struct qp *qp;
	struct cq *cq;

	if (doorbell.offset == MLX5_CQ_DOORBELL) {
		cq = find_object(context, CQ, low & NUMBER_MASK);
		if (cq)
			arm_cq(cq, high & MLX5_CQ_DB_REQ_NOT_SOL, cq_count(cq, high));
		return;
	}
	qp = find_object(context, QP, low >> 8);
	if (!qp || qp->doorbell / PAGE != offset / PAGE) {
		reject(context, 0, "a doorbell names QP %#x, which does not use its page",
		       low >> 8);
		return;
	}
	/* The write may have replaced another QP's, so every record behind the register is read. */
	LIST_FOREACH(object, &context->objects, link)
		if (object->kind == QP &&
		    (object == &qp->object || ((struct qp *)object)->doorbell == offset))
			read_qp_record((struct qp *)object, true);
}

static struct ibv_sge decode_sge(const struct mlx5_wqe_data_seg *segment)
{
	uint32_t length = be32toh(segment->byte_count);

	/* A count of 0 means 2 GiB. */
	return (struct ibv_sge){ be64toh(segment->addr), length ? length : 1u << 31,
				 be32toh(segment->lkey) };
}

static const char *decode_data(const struct qp *qp, struct request *request, const uint8_t *next,
			       const uint8_t *end)
{
	const struct mlx5_wqe_data_seg *segment = (const void *)next;

	if (next < end && (be32toh(segment->byte_count) & MLX5_INLINE_SEG)) {
		request->is_inline = true;
		request->length = be32toh(segment->byte_count) & ~MLX5_INLINE_SEG;

		if (roundup(4 + request->length, SEGMENT) != (uint64_t)(end - next))
			return "its size does not match its inline data";
		memcpy(request->data, next + 4, request->length);
		return NULL;
	}
	for (; (const uint8_t *)segment < end; segment++)
		request->sges[request->sge_count++] = decode_sge(segment);
	/* A short response may come in the CQE, and whoever polls must copy it. */
	if (qp->scatters_to_cqe && request->signaled && request->opcode >= READ &&
	    request->sge_count == 1 && request->sges[0].length <= CQE_DATA) {
		request->returns_in_cqe = true;
		request->length = request->sges[0].length;
		request->sge_count = 0;
	}
	return NULL;
}

static const char *decode_send(struct qp *qp, struct request *request)
{
	static const uint8_t opcodes[OPCODES] = {
		MLX5_OPCODE_RDMA_WRITE, MLX5_OPCODE_RDMA_WRITE_IMM,
		MLX5_OPCODE_SEND,	MLX5_OPCODE_SEND_IMM,
		MLX5_OPCODE_RDMA_READ,	MLX5_OPCODE_ATOMIC_CS,
		MLX5_OPCODE_ATOMIC_FA,	MLX5_OPCODE_NOP
	};
	_Alignas(8) uint8_t wqe[MAX_WQE];
	const struct mlx5_wqe_ctrl_seg *control = (void *)wqe;
	const struct mlx5_wqe_raddr_seg *remote = (void *)(wqe + SEGMENT);
	const struct mlx5_wqe_atomic_seg *operands = (void *)(wqe + 2 * SEGMENT);
	const struct context *context = qp->object.context;
	uint32_t first, segments, headers;
	const uint8_t *opcode;

	if (!read_ring(context, &qp->sq, request->position, 1, wqe))
		return "the ring is not mapped";
	first = be32toh(control->opmod_idx_opcode);
	segments = be32toh(control->qpn_ds) & 0x3f;
	request->tag = first & 0xff;
	request->entries = howmany(segments * SEGMENT, WQEBB);
	if ((first >> 8 & 0xffff) != request->position % COUNTER_PERIOD)
		return "its index is wrong";
	if (be32toh(control->qpn_ds) >> 8 != qp->object.id)
		return "its QP number is wrong";
	opcode = memchr(opcodes, request->tag, sizeof(opcodes));
	if (!opcode || first >> 24)
		return "its opcode is not modelled";
	request->opcode = opcode - opcodes;
	if (request->opcode == COMPARE_SWAP || request->opcode == FETCH_ADD)
		headers = 3;
	else
		headers = request->opcode == SEND || request->opcode == SEND_IMM ||
					  request->opcode == NOP
				  ? 1
				  : 2;
	if (segments < headers || (headers == 3 && segments != 4) ||
	    (request->entries > 1 &&
	     !read_ring(context, &qp->sq, request->position, request->entries, wqe)))
		return "its size is wrong";
	request->signaled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
	request->solicited = control->fm_ce_se & MLX5_WQE_CTRL_SOLICITED;
	/* Mode 2 is the kernel's name for the fence, and 4 adds the small fence, as libmlx5 does.
	 */
	request->fenced = control->fm_ce_se >> 5 >= 2;
	request->immediate = control->imm;
	request->remote_address = be64toh(remote->raddr);
	request->rkey = be32toh(remote->rkey);
	request->operand = be64toh(operands->swap_add);
	request->compare = be64toh(operands->compare);
	return request->opcode == NOP ? NULL
				      : decode_data(qp, request, wqe + headers * SEGMENT,
						    wqe + segments * SEGMENT);
}

static const char *decode_receive(struct qp *qp, struct request *request)
{
	struct mlx5_wqe_data_seg segments[MAX_WQE / SEGMENT];

	if (qp->rq.stride > MAX_WQE ||
	    !read_ring(qp->object.context, &qp->rq, request->position, 1, segments))
		return "the ring is not mapped";
	for (uint32_t i = 0;
	     i < qp->rq.stride / SEGMENT && be32toh(segments[i].lkey) != MLX5_INVALID_LKEY; i++)
		request->sges[request->sge_count++] = decode_sge(&segments[i]);
	return NULL;
}

static bool complete(struct qp *qp, struct cq *cq, const struct request *request, int kind)
{
	static const uint8_t syndromes[] = {
		[IBV_WC_LOC_LEN_ERR] = MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
		[IBV_WC_LOC_QP_OP_ERR] = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR,
		[IBV_WC_LOC_PROT_ERR] = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
		[IBV_WC_WR_FLUSH_ERR] = MLX5_CQE_SYNDROME_WR_FLUSH_ERR,
		[IBV_WC_BAD_RESP_ERR] = MLX5_CQE_SYNDROME_BAD_RESP_ERR,
		[IBV_WC_REM_INV_REQ_ERR] = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
		[IBV_WC_REM_ACCESS_ERR] = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
		[IBV_WC_REM_OP_ERR] = MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
		[IBV_WC_RETRY_EXC_ERR] = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
		[IBV_WC_RNR_RETRY_EXC_ERR] = MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR,
	};
	union {
		struct mlx5_cqe64 good;
		struct mlx5_err_cqe bad;
	} cqe = { .good = {
			  .srqn_uidx = htobe32(qp->cookie),
			  .imm_inval_pkey = request->immediate,
			  .byte_cnt = htobe32(request->length),
			  .sop_drop_qpn = htobe32(request->tag << 24 | qp->object.id),
			  .wqe_counter = htobe16(request->position),
			  .op_own = kind << 4 | (cq->ring.produced / cq->ring.entries & 1),
		  } };

	cqe.bad.syndrome = syndromes[request->status];
	if (request->returns_in_cqe && !request->status) {
		memcpy(&cqe, request->data, request->length);
		cqe.good.op_own |= MLX5_INLINE_SCATTER_32;
	}
	write_cqe(cq, &cqe, sizeof(cqe),
		  request->status || (kind != MLX5_CQE_REQ && request->solicited));
	return true;
}

static bool complete_send(struct qp *qp, const struct request *request)
{
	return (request->signaled || request->status) &&
	       complete(qp, qp->send_cq, request,
			request->status ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ);
}

static bool complete_receive(struct qp *qp, const struct request *request)
{
	static const uint8_t kinds[OPCODES] = { [WRITE_IMM] = MLX5_CQE_RESP_WR_IMM,
						[SEND] = MLX5_CQE_RESP_SEND,
						[SEND_IMM] = MLX5_CQE_RESP_SEND_IMM };

	return complete(qp, qp->recv_cq, request,
			request->status ? MLX5_CQE_RESP_ERR : kinds[request->opcode]);
}

const struct card mlx5_card = {
	.name = "mlx5",
	.driver_id = RDMA_DRIVER_MLX5,
	.abi_version = MLX5_IB_UVERBS_ABI_VERSION,
	.max_message = 1 << 30,
	.limits = { .fw_ver = 28ULL << 32 | 40 << 16 | 1702,
		    .max_mr_size = UINT64_MAX,
		    .page_size_cap = ~0xfffULL,
		    .vendor_id = 0x2c9,
		    .vendor_part_id = 0x1021,
		    .max_qp = 1 << 17,
		    .max_qp_wr = MAX_WQEBBS,
		    .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT,
		    .max_sge = 30,
		    .max_sge_rd = 30,
		    .max_cq = 1 << 24,
		    .max_cqe = (1 << 22) - 1,
		    .max_mr = 1 << 24,
		    .max_pd = 1 << 23,
		    .max_qp_rd_atom = 16,
		    .max_res_rd_atom = 16 << 17,
		    .max_qp_init_rd_atom = 16,
		    .atomic_cap = IBV_ATOMIC_HCA },
	.open = open_context,
	.page_at = page_at,
	.alloc_pd = alloc_pd,
	.create_cq = create_cq,
	.create_qp = create_qp_rings,
	.doorbell = ring_doorbell,
	.read_qp_record = read_qp_record,
	.read_cq_record = read_cq_record,
	.decode_send = decode_send,
	.decode_receive = decode_receive,
	.complete_send = complete_send,
	.complete_receive = complete_receive,
};
