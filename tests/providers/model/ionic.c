/* AMD's Pollara, with version 2 of its firmware's formats, one DMA engine, and rings in host
 * memory. */
#include "model.h"

#define DRIVER_IONIC 21
#define PAGE_ENTRIES (1 << 20)
#define MAX_DEPTH 0xffff
#define CQ_GRACE 100
#define MAX_STRIDE_LOG2 9
#define MAX_SPECULATED 8

/* The kernel's ionic-abi.h, which Debian 12 lacks. */
struct context_response {
	uint32_t reserved, page_shift;
	uint64_t doorbell_offset;
	uint16_t version;
	uint8_t qp_opcodes, admin_opcodes, sq_type, rq_type, cq_type, admin_type;
	uint8_t max_stride, max_speculated, engines;
};
struct queue {
	uint64_t address;
	uint32_t size;
	uint16_t mask;
	uint8_t depth_log2, stride_log2;
};
struct cq_response {
	uint32_t ids[2];
	uint8_t engine_mask;
};
/* Each type of queue has a doorbell register. */
enum {
	SQ_TYPE = 3,
	RQ_TYPE,
	CQ_TYPE
};
enum {
	ARM_ALL = 1 << 16,
	ARM_SOLICITED = 1 << 17
};

/* The NIC's formats: big-endian, but for the indices. */
struct sge {
	uint64_t address;
	uint32_t length, lkey;
};
struct wqe {
	uint64_t index;
	uint8_t opcode, sge_count;
	uint16_t flags;
	uint32_t immediate, address[2], rkey;
	union {
		uint32_t length;
		uint32_t operand_high;
	};
	union {
		struct sge sges[MAX_WQE / 16 - 2];
		struct {
			uint32_t operand_low, compare[2], lkey;
			uint64_t address;
		} atomic;
	};
};
enum {
	FENCE = 1,
	SOLICITED = 2,
	INLINE = 4,
	SIGNALED = 8,
	COLOR = 0x10,
	SPECULATED = 0xf000
};

struct cqe {
	union {
		struct {
			uint64_t index;
			uint32_t opcode_and_source;
			uint8_t mac_and_vlan[8];
			uint32_t immediate;
		} receive;
		struct {
			uint32_t reserved, sequence;
		} send;
	};
	uint32_t status_or_length, queue_and_flags;
};
_Static_assert(sizeof(struct wqe) == MAX_WQE && sizeof(struct cqe) == 32, "the NIC's formats");
#define CQE_ERROR 2
enum {
	CQE_RECEIVE = 1,
	CQE_SEQUENCE,
	CQE_LOCAL
};

static int open_context(struct context *context, struct driver_data *data)
{
	*(struct context_response *)data->out = (struct context_response){
		.page_shift = 12,
		.version = 2,
		.qp_opcodes = 16,
		.sq_type = SQ_TYPE,
		.rq_type = RQ_TYPE,
		.cq_type = CQ_TYPE,
		.max_stride = MAX_STRIDE_LOG2,
		.max_speculated = MAX_SPECULATED,
		.engines = 1,
	};
	/* In this order, since the provider makes room in the CQ before it posts. */
	add_register(context, CQ_TYPE * 8);
	add_register(context, RQ_TYPE * 8);
	add_register(context, SQ_TYPE * 8);
	return 0;
}

static int page_at(uint64_t offset)
{
	return offset ? -1 : 0;
}

static int take_ring(const struct context *context, const struct queue *queue, struct ring *ring)
{
	if (queue->depth_log2 > 16 || queue->stride_log2 > MAX_STRIDE_LOG2 ||
	    queue->mask != (1 << queue->depth_log2) - 1 || queue->address % PAGE ||
	    queue->size != 1u << (queue->depth_log2 + queue->stride_log2))
		return reject(context, EINVAL, "a ring's size or alignment is wrong");
	*ring = (struct ring){ queue->address, .entries = queue->mask + 1,
			       .stride = 1 << queue->stride_log2 };
	return 0;
}

static int create_cq(struct cq *cq, uint32_t *cqe, struct driver_data *data)
{
	(void)cqe;
	*(struct cq_response *)data->out = (struct cq_response){ { cq->object.id }, 1 };
	return take_ring(cq->object.context, (struct queue *)data->in, &cq->ring);
}

static int create_qp_rings(struct qp *qp, struct driver_data *data)
{
	const struct queue *queues = (void *)data->in;
	int err = take_ring(qp->object.context, &queues[0], &qp->sq);

	*(uint32_t *)data->out = qp->object.id;
	return err ? err : take_ring(qp->object.context, &queues[1], &qp->rq);
}

static void ring_cq(struct cq *cq, uint64_t value)
{
	uint64_t announced = cq->announced;

	if (!(value & (ARM_ALL | ARM_SOLICITED))) {
		cq->ring.consumed =
			unwrap_back(cq->ring.produced, value & 0xffff, cq->ring.entries);
		return;
	}
	/*
	 * The provider writes its consumer index and then this, in one call and to one register, so
	 * the index is lost. It may have taken every CQE, or none since the last event.
	 */
	announced = MAX(announced, cq->ring.consumed);
	cq->ring.consumed = cq->ring.produced;
	arm_cq(cq, value & ARM_SOLICITED, announced);
}

static void ring_doorbell(struct context *context, struct doorbell doorbell)
{
	uint64_t value = le64toh(doorbell.value);
	uint32_t type = doorbell.offset / 8, id = value >> 24 & 0xffffff;
	struct qp *qp = find_object(context, QP, id);
	struct cq *cq = find_object(context, CQ, id);

	if (qp && type == SQ_TYPE) {
		qp->counters.doorbells++;
		ring_send_queue(qp, unwrap(qp->sq.produced, value & 0xffff, qp->sq.entries));
	} else if (qp && type == RQ_TYPE) {
		qp->rq.produced = unwrap(qp->rq.produced, value & 0xffff, qp->rq.entries);
	} else if (cq && type == CQ_TYPE) {
		ring_cq(cq, value);
	}
}

static const char *decode_sges(struct request *request, const struct wqe *wqe, uint32_t stride)
{
	/* With more than two, their lengths come first, in the place of two. */
	const struct sge *sge = wqe->sges + (be16toh(wqe->flags) & SPECULATED ? 2 : 0);

	if ((const char *)(sge + wqe->sge_count) > (const char *)wqe + stride)
		return "its SGEs do not fit in it";
	for (; request->sge_count < wqe->sge_count; sge++)
		request->sges[request->sge_count++] =
			(struct ibv_sge){ be64toh(sge->address), be32toh(sge->length),
					  be32toh(sge->lkey) };
	return NULL;
}

static uint64_t join(uint32_t high, uint32_t low)
{
	return (uint64_t)be32toh(high) << 32 | be32toh(low);
}

static const char *decode_send(struct qp *qp, struct request *request)
{
	static const uint8_t opcodes[NOP] = {
		[SEND] = 0x20, [SEND_IMM] = 0x60,  [WRITE] = 0x21, [WRITE_IMM] = 0x61,
		[READ] = 2,    [COMPARE_SWAP] = 4, [FETCH_ADD] = 5
	};
	const uint8_t *opcode;
	struct wqe wqe;
	uint16_t flags;

	if (!read_ring(qp->object.context, &qp->sq, request->position, 1, &wqe))
		return "the ring is not mapped";
	flags = be16toh(wqe.flags);
	if (le64toh(wqe.index) != request->position % qp->sq.entries ||
	    (flags & COLOR) != (request->position / qp->sq.entries % 2 ? 0 : COLOR))
		return "its index or its colour is wrong";
	opcode = memchr(opcodes, wqe.opcode, sizeof(opcodes));
	if (!opcode)
		return "its opcode is not modelled";
	request->opcode = opcode - opcodes;
	request->signaled = flags & SIGNALED;
	request->fenced = flags & FENCE;
	request->solicited = flags & SOLICITED;
	request->is_inline = flags & INLINE;
	request->immediate = wqe.immediate;
	request->remote_address = join(wqe.address[0], wqe.address[1]);
	request->rkey = be32toh(wqe.rkey);
	if (request->opcode == COMPARE_SWAP || request->opcode == FETCH_ADD) {
		request->operand = join(wqe.operand_high, wqe.atomic.operand_low);
		request->compare = join(wqe.atomic.compare[0], wqe.atomic.compare[1]);
		request->sges[request->sge_count++] =
			(struct ibv_sge){ be64toh(wqe.atomic.address), 8,
					  be32toh(wqe.atomic.lkey) };
		return NULL;
	}
	if (!request->is_inline)
		return decode_sges(request, &wqe, qp->sq.stride);
	request->length = be32toh(wqe.length);
	if (offsetof(struct wqe, sges) + request->length > qp->sq.stride)
		return "its inline data does not fit in it";
	memcpy(request->data, wqe.sges, request->length);
	return NULL;
}

static const char *decode_receive(struct qp *qp, struct request *request)
{
	struct wqe wqe;

	if (!read_ring(qp->object.context, &qp->rq, request->position, 1, &wqe))
		return "the ring is not mapped";
	request->tag = wqe.index;
	return decode_sges(request, &wqe, qp->rq.stride);
}

static bool complete(struct qp *qp, struct cqe cqe, uint32_t type, const struct request *request)
{
	static const uint8_t statuses[] = {
		[IBV_WC_LOC_LEN_ERR] = 1,    [IBV_WC_LOC_QP_OP_ERR] = 2,
		[IBV_WC_LOC_PROT_ERR] = 3,   [IBV_WC_WR_FLUSH_ERR] = 4,
		[IBV_WC_BAD_RESP_ERR] = 6,   [IBV_WC_REM_INV_REQ_ERR] = 8,
		[IBV_WC_REM_ACCESS_ERR] = 9, [IBV_WC_REM_OP_ERR] = 10,
		[IBV_WC_RETRY_EXC_ERR] = 11, [IBV_WC_RNR_RETRY_EXC_ERR] = 12,
	};
	struct cq *cq = type == CQE_RECEIVE ? qp->recv_cq : qp->send_cq;
	bool color = !(cq->ring.produced / cq->ring.entries & 1), failed = request->status;

	cqe.status_or_length = htobe32(failed ? statuses[request->status] : request->length);
	cqe.queue_and_flags =
		htobe32(qp->object.id << 8 | type << 5 | (failed ? CQE_ERROR : 0) | color);
	write_cqe(cq, &cqe, sizeof(cqe), failed || (type == CQE_RECEIVE && request->solicited));
	return true;
}

/* The provider flushes by itself, after an error or one CQE that tells it to. */
static bool complete_send(struct qp *qp, const struct request *request)
{
	struct cqe cqe = { .send = { .sequence = htobe32(++qp->sends_done & 0xffffff) } };

	return request->status != IBV_WC_WR_FLUSH_ERR && (request->signaled || request->status) &&
	       complete(qp, cqe, CQE_SEQUENCE, request);
}

static bool complete_receive(struct qp *qp, const struct request *request)
{
	static const uint32_t opcodes[OPCODES] = { [SEND_IMM] = 2, [WRITE_IMM] = 3 };
	struct cqe cqe = { .receive = {
				   request->tag,
				   htobe32(opcodes[request->opcode] << 24 | qp->attr.dest_qp_num),
				   .immediate = request->immediate } };

	return request->status != IBV_WC_WR_FLUSH_ERR && complete(qp, cqe, CQE_RECEIVE, request);
}

static void announce_flush(struct qp *qp)
{
	static const struct request flush = { .status = IBV_WC_WR_FLUSH_ERR };

	complete(qp, (struct cqe){ 0 }, CQE_LOCAL, &flush);
	complete(qp, (struct cqe){ 0 }, CQE_RECEIVE, &flush);
}

/* The counts of QPs, CQs and MRs come from firmware, and are guesses here. */
const struct card ionic_card = {
	.name = "ionic",
	.driver_id = DRIVER_IONIC,
	.abi_version = 1,
	.max_message = 1u << 31,
	.page_entries = PAGE_ENTRIES,
	.limits = { .max_mr_size = 1ULL * PAGE_ENTRIES * PAGE / 2,
		    .page_size_cap = 0x40201000,
		    .vendor_id = 0x1dd8,
		    .vendor_part_id = 0x1002,
		    .max_qp = 1 << 14,
		    .max_qp_wr = MAX_DEPTH,
		    .max_sge = MAX_SPECULATED,
		    .max_sge_rd = MAX_SPECULATED,
		    .max_cq = 1 << 14,
		    .max_cqe = MAX_DEPTH - CQ_GRACE,
		    .max_mr = 1 << 17,
		    .max_pd = 1024,
		    .max_qp_rd_atom = 16,
		    .max_res_rd_atom = 16,
		    .max_qp_init_rd_atom = 16,
		    .atomic_cap = IBV_ATOMIC_HCA },
	.open = open_context,
	.page_at = page_at,
	.create_cq = create_cq,
	.create_qp = create_qp_rings,
	.doorbell = ring_doorbell,
	.decode_send = decode_send,
	.decode_receive = decode_receive,
	.complete_send = complete_send,
	.complete_receive = complete_receive,
	.flushed = announce_flush,
};
