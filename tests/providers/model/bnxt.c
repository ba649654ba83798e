/*
 * Broadcom's Thor2, with WQEs of variable size. A provider that does not ask for those is older
 * than the chip, and gets Thor with its static WQEs.
 */
#include "model.h"

#define SLOT 16
#define HEADER_SLOTS 2
#define STATIC_SLOTS 8
#define STATIC_SGES (STATIC_SLOTS - HEADER_SLOTS)
/* WQEs that the NIC keeps free in a send queue. */
#define RESERVED_WQES 128
#define CHIP_THOR 0x1750
#define CHIP_THOR2 0x1760
#define DOORBELL_PAGE 1

/* The kernel's bnxt_re-abi.h, which Debian 12 has only in an older form. */
enum {
	WANTS_ANY_DEPTH = 1,
	WANTS_VARIABLE = 2
};
enum {
	HAS_CHIP = 1,
	HAS_MODE = 2,
	HAS_ANY_DEPTH = 0x10,
	HAS_MSN_TABLE = 0x40
};
struct context_response {
	uint32_t device, max_qp, page_size, cqe_size, max_cq_depth, reserved;
	uint64_t mask;
	uint32_t chip[2], variable;
};
struct pd_response {
	uint32_t id, doorbell_index;
	uint64_t doorbell_offset;
};
struct cq_response {
	uint32_t id, tail, phase;
};
struct qp_request {
	uint64_t sq, rq, handle, mask;
	uint32_t sq_slots;
};

/* The NIC's formats, all little-endian. */
struct wqe {
	uint8_t opcode, flags, slots, reserved;
	uint32_t immediate; /* or the key of an atomic */
	uint64_t length;    /* or the address of an atomic */
	union {
		struct {
			uint64_t address;
			uint32_t rkey;
		};
		struct {
			uint64_t operand, compare;
		};
	};
	struct {
		uint64_t address;
		uint32_t lkey, length;
	} sges[MAX_WQE / SLOT - HEADER_SLOTS];
};
enum {
	SIGNALED = 1,
	FENCES = 2 | 4,
	SOLICITED = 8,
	INLINE = 0x10
};
#define OPCODE_RECEIVE 0x80

struct cqe {
	union {
		struct {
			uint64_t handle;
			uint32_t consumer;
		} send;
		struct {
			uint32_t length, immediate;
			uint64_t handle, mr;
		} receive;
	};
	uint8_t type_and_phase, status;
	uint16_t flags;
	uint32_t index;
};
_Static_assert(sizeof(struct wqe) == MAX_WQE && sizeof(struct cqe) == 32, "the NIC's formats");
enum {
	CQE_SEND,
	CQE_RECEIVE,
	CQE_TERMINAL = 0xe
};
enum {
	CQE_IMMEDIATE = 2,
	CQE_RDMA = 8
};
enum {
	RING_SQ,
	RING_RQ,
	RING_CQ = 4,
	ARM_SOLICITED,
	ARM_ALL
};

static int open_context(struct context *context, struct driver_data *data)
{
	bool variable = data->in[0] & WANTS_VARIABLE;

	context->mode = data->in[0];
	if (!variable)
		model.card.limits.max_sge = model.card.limits.max_sge_rd = STATIC_SGES;
	*(struct context_response *)data->out = (struct context_response){
		.max_qp = model.card.limits.max_qp,
		.page_size = PAGE,
		.cqe_size = sizeof(struct cqe),
		.max_cq_depth = model.card.limits.max_cqe,
		.mask = HAS_CHIP | HAS_MODE | (variable ? HAS_MSN_TABLE : 0) |
			(context->mode & WANTS_ANY_DEPTH ? HAS_ANY_DEPTH : 0),
		.chip = { variable ? CHIP_THOR2 : CHIP_THOR },
		.variable = variable,
	};
	add_register(context, DOORBELL_PAGE * PAGE);
	return 0;
}

/* The first page is one that the driver shares, for address handles. */
static int page_at(uint64_t offset)
{
	return offset / PAGE <= DOORBELL_PAGE ? (int)(offset / PAGE) : -1;
}

static void alloc_pd(struct object *pd, struct driver_data *data)
{
	*(struct pd_response *)data->out = (struct pd_response){ pd->id, 1, DOORBELL_PAGE * PAGE };
}

static uint32_t depth(const struct context *context, uint32_t entries)
{
	uint32_t power = 1;

	while (power < entries)
		power *= 2;
	return context->mode & WANTS_ANY_DEPTH ? entries : power;
}

static int create_cq(struct cq *cq, uint32_t *cqe, struct driver_data *data)
{
	*cqe = MIN(depth(cq->object.context, *cqe + 1), model.card.limits.max_cqe + 1);
	cq->ring = (struct ring){ *(uint64_t *)data->in, .entries = *cqe,
				  .stride = sizeof(struct cqe) };
	*(struct cq_response *)data->out = (struct cq_response){ cq->object.id, .phase = 1 };
	return 0;
}

static int create_qp_rings(struct qp *qp, struct driver_data *data)
{
	const struct context *context = qp->object.context;
	const struct qp_request *in = (void *)data->in;
	const struct ib_uverbs_ex_create_qp *made = &qp->made;
	uint32_t max_sge = model.card.limits.max_sge;

	if (MAX(made->max_send_sge, made->max_recv_sge) > max_sge ||
	    made->max_inline_data > max_sge * SLOT)
		return reject(context, EINVAL, "ibv_create_qp: too many SGEs or inline bytes");
	qp->sq = (struct ring){ in->sq, .stride = STATIC_SLOTS * SLOT,
				.entries = depth(context, made->max_send_wr + 1 + RESERVED_WQES) };
	qp->rq = (struct ring){ in->rq, .stride = STATIC_SLOTS * SLOT,
				.entries = depth(context, made->max_recv_wr + 1) };
	if (context->mode & WANTS_VARIABLE) {
		qp->sq = (struct ring){ in->sq, .entries = in->sq_slots, .stride = SLOT };
		qp->rq.stride = (HEADER_SLOTS + made->max_recv_sge) * SLOT;
	}
	qp->cookie = in->handle;
	*(uint32_t *)data->out = qp->object.id;
	return qp->sq.entries ? 0 : EINVAL;
}

/* bnxt_re holds each of the two counts against the other's limit. */
static int adjust_attributes(struct qp *qp, struct ib_uverbs_modify_qp *attr)
{
	const struct ib_uverbs_query_device_resp *limits = &model.card.limits;

	attr->max_rd_atomic =
		MIN(attr->max_rd_atomic, MIN(limits->max_qp_rd_atom, limits->max_qp_init_rd_atom));
	if ((attr->attr_mask & IBV_QP_MAX_DEST_RD_ATOMIC) &&
	    attr->max_dest_rd_atomic > limits->max_qp_init_rd_atom)
		return reject(qp->object.context, EINVAL,
			      "ibv_modify_qp: max_dest_rd_atomic is over max_qp_init_rd_atom");
	return 0;
}

static void ring_doorbell(struct context *context, struct doorbell doorbell)
{
	uint64_t value = le64toh(doorbell.value);
	uint32_t index = value & 0xffffff, id = value >> 32 & 0xfffff, type = value >> 60;
	struct qp *qp = find_object(context, QP, id);
	struct cq *cq = find_object(context, CQ, id);

	if (qp && type == RING_SQ) {
		qp->counters.doorbells++;
		ring_send_queue(qp, unwrap(qp->sq.produced, index, qp->sq.entries));
	} else if (qp && type == RING_RQ) {
		qp->rq.produced = unwrap(qp->rq.produced, index, qp->rq.entries);
	} else if (cq) {
		cq->ring.consumed = unwrap_back(cq->ring.produced, index, cq->ring.entries);
		if (type == ARM_SOLICITED || type == ARM_ALL)
			arm_cq(cq, type == ARM_SOLICITED, cq->ring.consumed);
	}
}

static void decode_sges(struct request *request, const struct wqe *wqe)
{
	for (request->sge_count = 0; request->sge_count < wqe->slots - HEADER_SLOTS;
	     request->sge_count++) {
		__typeof__(wqe->sges[0]) sge = wqe->sges[request->sge_count];

		request->sges[request->sge_count] =
			(struct ibv_sge){ le64toh(sge.address), le32toh(sge.length),
					  le32toh(sge.lkey) };
	}
}

static const char *decode_send(struct qp *qp, struct request *request)
{
	static const uint8_t opcodes[NOP] = {
		[SEND] = 0, [SEND_IMM] = 1,	[WRITE] = 4,	  [WRITE_IMM] = 5,
		[READ] = 6, [COMPARE_SWAP] = 8, [FETCH_ADD] = 0xb
	};
	const struct context *context = qp->object.context;
	const uint8_t *opcode;
	uint32_t length;
	struct wqe wqe;

	if (!read_ring(context, &qp->sq, request->position, 1, &wqe))
		return "the ring is not mapped";
	request->entries = howmany(wqe.slots * SLOT, qp->sq.stride);
	if (wqe.slots < HEADER_SLOTS || wqe.slots > HEADER_SLOTS + model.card.limits.max_sge ||
	    (request->entries > 1 &&
	     !read_ring(context, &qp->sq, request->position, request->entries, &wqe)))
		return "its size is wrong";
	opcode = memchr(opcodes, wqe.opcode, sizeof(opcodes));
	if (!opcode)
		return "its opcode is not modelled";
	request->opcode = opcode - opcodes;
	request->signaled = wqe.flags & SIGNALED;
	request->fenced = wqe.flags & FENCES;
	request->solicited = wqe.flags & SOLICITED;
	request->is_inline = wqe.flags & INLINE;
	length = le64toh(wqe.length);
	if (request->opcode == COMPARE_SWAP || request->opcode == FETCH_ADD) {
		request->rkey = le32toh(wqe.immediate);
		request->remote_address = le64toh(wqe.length);
		request->operand = le64toh(wqe.operand);
		request->compare = le64toh(wqe.compare);
		length = 8;
	} else {
		request->immediate = htobe32(le32toh(wqe.immediate));
		request->rkey = le32toh(wqe.rkey);
		request->remote_address = le64toh(wqe.address);
	}
	if (!request->is_inline) {
		if (length)
			decode_sges(request, &wqe);
		return NULL;
	}
	if (length > (wqe.slots - HEADER_SLOTS + 0u) * SLOT)
		return "its size does not match its inline data";
	request->length = length;
	memcpy(request->data, wqe.sges, length);
	return NULL;
}

static const char *decode_receive(struct qp *qp, struct request *request)
{
	struct wqe wqe;

	if (!read_ring(qp->object.context, &qp->rq, request->position, 1, &wqe) ||
	    wqe.opcode != OPCODE_RECEIVE)
		return "it is no receive";
	wqe.slots = MIN(wqe.slots, qp->rq.stride / SLOT);
	decode_sges(request, &wqe);
	return NULL;
}

static bool complete(struct cq *cq, struct cqe cqe, int type, bool solicited)
{
	cqe.type_and_phase = type << 1 | !(cq->ring.produced / cq->ring.entries & 1);
	write_cqe(cq, &cqe, sizeof(cqe), solicited);
	return true;
}

/* The provider flushes by itself, after an error or a terminal CQE. */
static bool complete_send(struct qp *qp, const struct request *request)
{
	static const uint8_t statuses[] = {
		[IBV_WC_BAD_RESP_ERR] = 1,    [IBV_WC_LOC_LEN_ERR] = 2,
		[IBV_WC_LOC_QP_OP_ERR] = 3,   [IBV_WC_LOC_PROT_ERR] = 4,
		[IBV_WC_REM_INV_REQ_ERR] = 6, [IBV_WC_REM_ACCESS_ERR] = 7,
		[IBV_WC_REM_OP_ERR] = 8,      [IBV_WC_RNR_RETRY_EXC_ERR] = 9,
		[IBV_WC_RETRY_EXC_ERR] = 10,
	};
	struct cqe cqe = { .send = { htole64(qp->cookie),
				     htole32(++qp->sends_done % qp->sq.entries) },
			   .status = statuses[request->status] };

	return request->status != IBV_WC_WR_FLUSH_ERR && (request->signaled || request->status) &&
	       complete(qp->send_cq, cqe, CQE_SEND, request->status);
}

static bool complete_receive(struct qp *qp, const struct request *request)
{
	static const uint8_t statuses[] = {
		[IBV_WC_LOC_LEN_ERR] = 2, [IBV_WC_LOC_PROT_ERR] = 3, [IBV_WC_LOC_QP_OP_ERR] = 4
	};
	static const uint16_t flags[OPCODES] = {
		[WRITE_IMM] = CQE_IMMEDIATE | CQE_RDMA, [SEND_IMM] = CQE_IMMEDIATE
	};

	if (request->status == IBV_WC_WR_FLUSH_ERR)
		return false;
	return complete(qp->recv_cq,
			(struct cqe){ .receive = { htole32(request->length),
						   htole32(be32toh(request->immediate)),
						   htole64(qp->cookie) },
				      .status = statuses[request->status],
				      .flags = htole16(flags[request->opcode]),
				      .index = htole32(request->position % qp->rq.entries) },
			CQE_RECEIVE, request->status || request->solicited);
}

static void write_terminal(struct qp *qp)
{
	struct cqe cqe = { .send = { htole64(qp->cookie) } };

	complete(qp->send_cq, cqe, CQE_TERMINAL, true);
	if (qp->recv_cq != qp->send_cq)
		complete(qp->recv_cq, cqe, CQE_TERMINAL, true);
}

/* The counts of QPs, CQs, CQEs and MRs come from firmware, and are guesses here. */
const struct card bnxt_card = {
	.name = "bnxt",
	.driver_id = RDMA_DRIVER_BNXT_RE,
	.abi_version = 1,
	.max_message = 1 << 30,
	.limits = { .fw_ver = 237 | 1 << 8 | 137 << 16,
		    .max_mr_size = 1ULL << 39,
		    .page_size_cap = 0x7ffff000,
		    .vendor_id = 0x14e4,
		    .vendor_part_id = CHIP_THOR2,
		    .max_qp = 1 << 17,
		    .max_qp_wr = 4351,
		    .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT,
		    .max_sge = 13,
		    .max_sge_rd = 13,
		    .max_cq = 1 << 18,
		    .max_cqe = (1 << 20) - 1,
		    .max_mr = 1 << 18,
		    .max_pd = 1 << 16,
		    .max_qp_rd_atom = 126,
		    .max_qp_init_rd_atom = 126,
		    .atomic_cap = IBV_ATOMIC_HCA },
	.open = open_context,
	.page_at = page_at,
	.alloc_pd = alloc_pd,
	.create_cq = create_cq,
	.create_qp = create_qp_rings,
	.modify_qp = adjust_attributes,
	.doorbell = ring_doorbell,
	.decode_send = decode_send,
	.decode_receive = decode_receive,
	.complete_send = complete_send,
	.complete_receive = complete_receive,
	.flushed = write_terminal,
};
