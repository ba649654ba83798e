/* One request's way: the checks at both ends, and the bytes between them. */
#include "model.h"

#define PSN_MASK 0xffffff

static uint8_t chunk[CHUNK];

static bool passes_packets(const struct nic *nic)
{
	return !nic->down && !nic->dropping && !nic->dead;
}

/* NULL if packets to it, or its acks, would be lost or dropped. */
struct qp *responder_of(const struct qp *qp)
{
	struct qp *peer = find_object(NULL, QP, qp->attr.dest_qp_num);
	const struct nic *nic = qp->object.context->nic;

	if (!peer || (peer->state != IBV_QPS_RTR && peer->state != IBV_QPS_RTS) ||
	    peer->object.context->nic != qp->peer_nic || peer->peer_nic != nic ||
	    peer->attr.dest_qp_num != qp->object.id ||
	    ((peer->attr.rq_psn ^ qp->attr.sq_psn) & PSN_MASK))
		return NULL;
	if (nic->gids[qp->attr.dest.sgid_index].roce_v2 !=
	    qp->peer_nic->gids[peer->attr.dest.sgid_index].roce_v2)
		return NULL;
	return passes_packets(nic) && passes_packets(qp->peer_nic) ? peer : NULL;
}

static bool has_receive(struct qp *qp)
{
	if (qp->rq.entries && qp->rq.consumed == qp->rq.produced && model.card.read_qp_record)
		model.card.read_qp_record(qp, false);
	return qp->rq.consumed < qp->rq.produced;
}

static bool peek_receive(struct qp *qp, struct request *request)
{
	if (!has_receive(qp))
		return false;
	*request = (struct request){ .position = qp->rq.consumed, .entries = 1 };
	if (model.card.decode_receive(qp, request))
		request->status = IBV_WC_LOC_QP_OP_ERR;
	for (int i = 0; i < request->sge_count; i++)
		request->length += request->sges[i].length;
	return true;
}

bool fetch_receive(struct qp *qp, struct request *request)
{
	if (!peek_receive(qp, request))
		return false;
	qp->rq.consumed += request->entries;
	return true;
}

static const char *check_sges(const struct qp *qp, const struct request *request, uint32_t access)
{
	const char *problem = NULL;

	for (int i = 0; i < request->sge_count && !problem; i++) {
		struct ibv_sge sge = request->sges[i];

		if (sge.length)
			problem = translate(qp, sge.lkey, access, sge.length, &sge.addr);
	}
	return problem;
}

/* Copies between the chunk and a part of the request's own buffers, which have been checked. */
static bool copy_local(const struct qp *qp, struct request *request, uint64_t offset, size_t size,
		       bool write)
{
	const struct context *context = qp->object.context;
	uint8_t *data = chunk;

	if (request->is_inline)
		memcpy(chunk, request->data + offset, size);
	if (request->returns_in_cqe)
		memcpy(request->data + offset, chunk, size);
	for (int i = 0; i < request->sge_count && size; i++) {
		struct ibv_sge sge = request->sges[i];
		size_t part = offset < sge.length ? MIN(sge.length - offset, size) : 0;

		sge.addr += offset;
		if (part && (translate(qp, sge.lkey, 0, part, &sge.addr) ||
			     !(write ? write_memory(context, sge.addr, data, part)
				     : read_memory(context, sge.addr, data, part))))
			return false;
		offset -= MIN(offset, sge.length);
		data += part;
		size -= part;
	}
	return true;
}

/*
 * An error is reported in order: until the requests before it have been executed, this one only
 * loses its right to pass them. @peer, unless NULL, is the responder, which fails too.
 */
static enum outcome refuse(struct qp *qp, struct qp *peer, struct request *request,
			   enum ibv_wc_status status, const char *problem)
{
	if (!request->in_order) {
		request->in_order = true;
		return UNFINISHED;
	}
	if (!is_alive(qp->object.context) || (peer && !is_alive(peer->object.context)))
		return UNANSWERED;
	qp->counters.rejected++;
	request->status = status;
	reject(qp->object.context, 0, "QP %#x: the request at %llu: %s %s", qp->object.id,
	       (unsigned long long)request->position, peer ? "at the responder," : "locally,",
	       problem);
	if (peer && peer != qp) {
		raise_event(peer->object.context, &peer->object,
			    status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR
							    : IBV_EVENT_QP_REQ_ERR);
		enter_error(peer);
	}
	return FINISHED;
}

static enum outcome refuse_receive(struct qp *qp, struct qp *peer, struct request *request,
				   struct request *receive, enum ibv_wc_status status,
				   const char *problem)
{
	receive->status = status;
	peer->rq.consumed += receive->entries;
	model.card.complete_receive(peer, receive);
	return refuse(qp, peer, request,
		      status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR,
		      problem);
}

static uint32_t remote_access(enum opcode opcode)
{
	static const uint32_t access[OPCODES] = {
		[WRITE] = IBV_ACCESS_REMOTE_WRITE,	   [WRITE_IMM] = IBV_ACCESS_REMOTE_WRITE,
		[READ] = IBV_ACCESS_REMOTE_READ,	   [FETCH_ADD] = IBV_ACCESS_REMOTE_ATOMIC,
		[COMPARE_SWAP] = IBV_ACCESS_REMOTE_ATOMIC,
	};

	return access[opcode];
}

static const char *invalid_request(const struct qp *qp, const struct qp *peer,
				   const struct request *request)
{
	uint32_t access = remote_access(request->opcode);

	if (qp->attr.path_mtu != peer->attr.path_mtu &&
	    request->length > 128u << MIN(qp->attr.path_mtu, peer->attr.path_mtu))
		return "the path MTU is another";
	if (access == IBV_ACCESS_REMOTE_ATOMIC && request->remote_address % 8)
		return "the address of an atomic is not aligned";
	if ((access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)) &&
	    MIN(qp->reads, MAX(qp->attr.max_rd_atomic, 1u)) > peer->attr.max_dest_rd_atomic)
		return "more reads and atomics are outstanding than max_dest_rd_atomic";
	return NULL;
}

/* As with IBV_ATOMIC_HCA, this is atomic among the NIC's operations, and not against a CPU's. */
static bool apply_atomic(const struct context *context, const struct request *request,
			 uint64_t address)
{
	uint64_t old, new;

	if (!read_memory(context, address, &old, sizeof(old)))
		return false;
	memcpy(chunk, &old, sizeof(old));
	if (request->opcode == COMPARE_SWAP && old != request->compare)
		return true;
	new = request->opcode == FETCH_ADD ? old + request->operand : request->operand;
	return write_memory(context, address, &new, sizeof(new));
}

enum outcome execute(struct qp *qp, struct request *request)
{
	uint32_t access = remote_access(request->opcode);
	bool atomic = access == IBV_ACCESS_REMOTE_ATOMIC,
	     returns = atomic || request->opcode == READ;
	bool receives = !access || request->opcode == WRITE_IMM, reached = true;
	uint64_t length = request->length, address = request->remote_address;
	uint64_t offset = length ? (request->first + request->moved) % length : 0;
	size_t size = MIN(MIN(length - offset, length - request->moved), CHUNK);
	const char *problem;
	struct request receive;
	struct qp *peer;

	if (request->opcode == NOP)
		return FINISHED;
	if (length > model.card.max_message || (atomic && length != 8))
		return refuse(qp, NULL, request, IBV_WC_LOC_LEN_ERR, "the length is not allowed");
	problem = check_sges(qp, request, returns ? IBV_ACCESS_LOCAL_WRITE : 0);
	if (problem)
		return refuse(qp, NULL, request, IBV_WC_LOC_PROT_ERR, problem);
	peer = responder_of(qp);
	if (!peer || (!length && !is_alive(peer->object.context)))
		return UNANSWERED;
	problem = invalid_request(qp, peer, request);
	if (problem)
		return refuse(qp, peer, request, IBV_WC_REM_INV_REQ_ERR, problem);
	/* The key of a request with no bytes is not looked at (9.3.3.3). */
	if (access & ~peer->attr.qp_access_flags)
		problem = "the QP does not allow the access";
	else if (access && length)
		problem = translate(peer, request->rkey, access, length, &address);
	if (problem)
		return refuse(qp, peer, request, IBV_WC_REM_ACCESS_ERR, problem);
	if (receives && !peek_receive(peer, &receive))
		return is_alive(peer->object.context) ? NOT_READY : UNANSWERED;
	if (!access && length > receive.length)
		return refuse_receive(qp, peer, request, &receive, IBV_WC_LOC_LEN_ERR,
				      "the receive buffer is too short");
	if (!access && (problem = check_sges(peer, &receive, IBV_ACCESS_LOCAL_WRITE)))
		return refuse_receive(qp, peer, request, &receive, IBV_WC_LOC_PROT_ERR, problem);

	if (!returns && !copy_local(qp, request, offset, size, false))
		return refuse(qp, NULL, request, IBV_WC_LOC_PROT_ERR, "the memory was unmapped");
	if (returns && size)
		reached = atomic ? apply_atomic(peer->object.context, request, address)
				 : read_memory(peer->object.context, address + offset, chunk, size);
	if (size && take_corruption(qp))
		chunk[size / 2] ^= 1;
	if (!returns && size)
		reached = access ? write_memory(peer->object.context, address + offset, chunk, size)
				 : copy_local(peer, &receive, offset, size, true);
	if (!reached)
		return refuse(qp, peer, request, IBV_WC_REM_OP_ERR, "the memory was unmapped");
	if (returns && !copy_local(qp, request, offset, size, true))
		return refuse(qp, NULL, request, IBV_WC_LOC_PROT_ERR, "the memory was unmapped");
	request->moved += size;
	if (request->moved < length)
		return UNFINISHED;
	if (receives) {
		receive.opcode = request->opcode;
		receive.length = length;
		receive.immediate = request->immediate;
		receive.solicited = request->solicited;
		peer->rq.consumed += receive.entries;
		model.card.complete_receive(peer, &receive);
	}
	return FINISHED;
}
