/* Doorbells, rings and CQs, as far as they are the same on every card. */
#include "model.h"

void add_register(struct context *context, uint32_t offset)
{
	struct doorbells *doorbells = context->doorbells;

	doorbells->registers[doorbells->register_count++] = offset;
}

static bool take_queued(struct context *context)
{
	struct doorbells *doorbells = context->doorbells;
	uint32_t head = doorbells->head;
	bool any = doorbells->tail != head;

	for (; doorbells->tail != head; doorbells->tail++)
		model.card.doorbell(context, doorbells->queue[doorbells->tail % DOORBELL_QUEUE]);
	return any;
}

bool take_doorbells(struct context *context)
{
	struct doorbells *doorbells = context->doorbells;
	struct doorbell taken[COUNT_OF(doorbells->registers)];
	bool any = take_queued(context), written = false;
	int count = 0;

	for (uint32_t i = 0; i < doorbells->register_count; i++)
		written |= doorbells->pages[doorbells->registers[i] / 8] != 0;
	/* Whoever holds the lock will queue them. */
	if (!written || atomic_exchange(&doorbells->locked, true))
		return any;
	take_queued(context);
	for (uint32_t i = 0; i < doorbells->register_count; i++) {
		taken[count].offset = doorbells->registers[i];
		taken[count].value = take_register(doorbells, doorbells->registers[i]);
		count += taken[count].value != 0;
	}
	doorbells->locked = false;
	for (int i = 0; i < count; i++)
		model.card.doorbell(context, taken[i]);
	return true;
}

bool read_ring(const struct context *context, const struct ring *ring, uint64_t position,
	       uint32_t count, void *data)
{
	uint64_t index = position % ring->entries, first = MIN(count, ring->entries - index);

	return count <= ring->entries &&
	       read_memory(context, ring->address + index * ring->stride, data,
			   first * ring->stride) &&
	       (first == count ||
		read_memory(context, ring->address, (char *)data + first * ring->stride,
			    (count - first) * ring->stride));
}

uint64_t unwrap(uint64_t from, uint64_t index, uint64_t period)
{
	return from + (index % period + period - from % period) % period;
}

uint64_t unwrap_back(uint64_t to, uint64_t index, uint64_t period)
{
	return to - (to % period + period - index % period) % period;
}

static void kill_qp(struct qp *qp)
{
	if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_RESET)
		return;
	raise_event(qp->object.context, &qp->object, IBV_EVENT_QP_FATAL);
	enter_error(qp);
}

void ring_send_queue(struct qp *qp, uint64_t produced)
{
	const char *problem = NULL;

	if (produced == qp->sq.produced)
		return;
	/* A NIC may read a WQE again until it completes, and only a CQE tells that it has. */
	if (produced - qp->reported > qp->sq.entries)
		problem = "the send queue is overrun, or its counter went back";
	else if (qp->state < IBV_QPS_RTS)
		problem = "a request was posted before RTS";
	if (!problem) {
		qp->sq.produced = produced;
		activate(qp);
	} else if (qp->state != IBV_QPS_ERR) {
		qp->counters.rejected++;
		reject(qp->object.context, 0, "QP %#x: %s", qp->object.id, problem);
		kill_qp(qp);
	}
}

static void notify(struct cq *cq)
{
	struct ib_uverbs_comp_event_desc event = { cq->object.user_handle };

	cq->armed = UNARMED;
	cq->announced = cq->ring.produced;
	if (cq->channel && send(cq->channel->ends[1], &event, sizeof(event), MSG_DONTWAIT) > 0)
		cq->events++;
}

void arm_cq(struct cq *cq, bool solicited, uint64_t seen)
{
	cq->armed = solicited && cq->armed != ARMED ? ARMED_SOLICITED : ARMED;
	if (!solicited && seen < cq->ring.produced)
		notify(cq);
}

static bool is_full(const struct cq *cq)
{
	return !cq->ignores_overrun && cq->ring.produced - cq->ring.consumed >= cq->ring.entries;
}

void write_cqe(struct cq *cq, const void *cqe, size_t size, bool solicited)
{
	struct context *context = cq->object.context;
	struct ring *ring = &cq->ring;
	uint64_t address =
		ring->address + (ring->produced % ring->entries + 1) * ring->stride - size;
	/* The last 8 bytes hold the owner bit on every card, and are one write. */
	size_t last = size - 8;

	if (cq->broken)
		return;
	if (is_full(cq) && model.card.read_cq_record)
		model.card.read_cq_record(cq);
	if (is_full(cq)) {
		cq->broken = true;
		reject(context, 0, "CQ %#x: overrun, with %u entries", cq->object.id,
		       ring->entries);
		raise_event(context, &cq->object, IBV_EVENT_CQ_ERR);
		return;
	}
	write_memory(context, address, cqe, last);
	write_memory(context, address + last, (const char *)cqe + last, size - last);
	ring->produced++;
	if (cq->armed == ARMED || (cq->armed && solicited))
		notify(cq);
}
