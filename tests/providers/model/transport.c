/* The requester of an RC QP: when each request is executed, retried and completed. */
#include "model.h"

/* Requests that a QP has read from its ring, and those of them that may pass each other. */
#define MAX_FETCHED 128
#define REORDER_WINDOW 32
/* Chunks that one QP moves before the next has its turn. */
#define TURN 8
#define RNR_FOREVER 7
/* mlx5 has no doorbell for receives, so a QP in error is looked at this often. */
#define FLUSH_PERIOD (SECOND / 100)

static TAILQ_HEAD(, qp) active = TAILQ_HEAD_INITIALIZER(active);

void activate(struct qp *qp)
{
	if (!qp->active)
		TAILQ_INSERT_TAIL(&active, qp, active_link);
	qp->active = true;
	if (qp->state == IBV_QPS_ERR)
		qp->retry_at = 0;
}

static bool has_response(const struct request *request)
{
	return request->opcode == READ || request->opcode == COMPARE_SWAP ||
	       request->opcode == FETCH_ADD;
}

static void drop_first(struct qp *qp)
{
	struct request *request = STAILQ_FIRST(&qp->requests);

	STAILQ_REMOVE_HEAD(&qp->requests, link);
	qp->request_count--;
	qp->reads -= has_response(request);
	free(request);
}

void deactivate(struct qp *qp)
{
	while (qp->request_count)
		drop_first(qp);
	if (qp->active)
		TAILQ_REMOVE(&active, qp, active_link);
	qp->active = false;
}

/*
 * Any QP may let a write pass a read or an atomic. Packets that take several paths let writes and
 * reads pass each other too, but those between two QPs of one context meet no switch.
 */
static bool has_several_paths(const struct qp *qp)
{
	return model.reorder && !find_object(qp->object.context, QP, qp->attr.dest_qp_num);
}

/* Most packets are quick, and one in four is held up. */
static int64_t jitter(void)
{
	return model.reorder && nrand48(model.random) % 4 == 0
		       ? erand48(model.random) * model.reorder
		       : 0;
}

static void fetch_one(struct qp *qp)
{
	struct request *request = allocate(sizeof(*request));
	uint64_t posted = qp->sq.produced - qp->sq.consumed, mtu = 128 << qp->attr.path_mtu;
	const char *problem;

	request->position = qp->sq.consumed;
	request->entries = 1;
	problem = model.card.decode_send(qp, request);
	if (!problem && request->entries > posted)
		problem = "it is longer than what the doorbell announced";
	if (!problem && request->is_inline && has_response(request))
		problem = "a read or an atomic has inline data";
	if (problem) {
		request->status = IBV_WC_LOC_QP_OP_ERR;
		request->entries = MAX(1, MIN(request->entries, posted));
		request->opcode = NOP;
	}
	if (problem && qp->state != IBV_QPS_ERR && is_alive(qp->object.context)) {
		qp->counters.rejected++;
		reject(qp->object.context, 0, "QP %#x: the WQE at %llu: %s", qp->object.id,
		       (unsigned long long)request->position, problem);
	}
	for (int i = 0; i < request->sge_count; i++)
		request->length += request->sges[i].length;
	request->due = model.now + model.delay + jitter();
	request->in_order = !model.reorder || !(request->opcode == WRITE ||
						(request->opcode == READ && has_several_paths(qp)));
	if (!request->in_order && has_several_paths(qp) && request->length > mtu)
		request->first = nrand48(model.random) % howmany(request->length, mtu) * mtu;
	if (qp->state != IBV_QPS_ERR)
		count_for_faults(qp, request);
	request->in_order |= request->status != IBV_WC_SUCCESS;
	qp->sq.consumed += request->entries;
	qp->request_count++;
	qp->reads += has_response(request);
	STAILQ_INSERT_TAIL(&qp->requests, request, link);
}

static void complete_first(struct qp *qp)
{
	struct request *request = STAILQ_FIRST(&qp->requests);

	if (request->status) {
		qp->counters.errors++;
	} else {
		qp->counters.requests[request->opcode]++;
		qp->counters.bytes[request->opcode] += request->length;
	}
	if (model.card.complete_send(qp, request)) {
		qp->counters.completions++;
		qp->reported = request->position + request->entries;
	}
	drop_first(qp);
}

static void flush(struct qp *qp)
{
	struct request receive;

	while (qp->request_count || qp->sq.consumed < qp->sq.produced) {
		if (!qp->request_count)
			fetch_one(qp);
		STAILQ_FIRST(&qp->requests)->status = IBV_WC_WR_FLUSH_ERR;
		complete_first(qp);
	}
	while (fetch_receive(qp, &receive)) {
		receive.status = IBV_WC_WR_FLUSH_ERR;
		model.card.complete_receive(qp, &receive);
	}
	qp->retry_at = model.now + FLUSH_PERIOD;
}

void enter_error(struct qp *qp)
{
	if (qp->state == IBV_QPS_ERR)
		return;
	qp->state = IBV_QPS_ERR;
	if (model.card.read_qp_record)
		model.card.read_qp_record(qp, true);
	activate(qp);
	flush(qp);
	if (model.card.flushed)
		model.card.flushed(qp);
}

/* The first request that may go now. Otherwise NULL, and @due is when to look again. */
static struct request *choose(struct qp *qp, int64_t *due)
{
	bool unfinished = false, awaits_response = false;
	struct request *request;
	int waiting = 0;

	STAILQ_FOREACH(request, &qp->requests, link)
	{
		/* A fence holds up its request, and so all that follow. */
		if ((request->fenced && awaits_response) || (request->status && unfinished))
			break;
		if (!request->done && !(request->in_order && unfinished)) {
			if (request->due <= model.now) {
				qp->counters.reordered += unfinished && !request->moved;
				return request;
			}
			*due = MIN(*due, request->due);
		}
		if (request->status ||
		    (!request->done && (!model.reorder || ++waiting == REORDER_WINDOW ||
					(!has_response(request) && !has_several_paths(qp)))))
			break;
		unfinished |= !request->done;
		awaits_response |= has_response(request);
	}
	return NULL;
}

/* In units of 10 us, by the table in 9.7.5.2.8: 1, 2, 3, 4, 6, 8, 12, and so on, and 0 is last. */
static int64_t rnr_wait(int timer)
{
	timer = timer ? timer : 32;
	return (timer == 1 ? 1 : (2LL + timer % 2) << (timer / 2 - 1)) * 10000;
}

static void finish(struct qp *qp, struct request *request)
{
	request->done = true;
	request->due = model.now + model.delay;
	qp->timeouts = qp->rnr_naks = 0;
}

static void fail_first_unfinished(struct qp *qp, enum ibv_wc_status status)
{
	struct request *request = STAILQ_FIRST(&qp->requests);

	while (request->done)
		request = STAILQ_NEXT(request, link);
	request->status = status;
	finish(qp, request);
}

static void step(struct qp *qp, struct request *request)
{
	if (qp->timeouts > qp->attr.retry_cnt) {
		fail_first_unfinished(qp, IBV_WC_RETRY_EXC_ERR);
		return;
	}
	switch (request->status ? FINISHED : execute(qp, request)) {
	case FINISHED:
		finish(qp, request);
		break;
	case UNFINISHED:
		qp->timeouts = 0;
		if (request->first && request->first + request->moved == request->length)
			request->due = model.now + jitter();
		break;
	case UNANSWERED:
		qp->counters.retries++;
		qp->timeouts++;
		qp->retry_at = qp->attr.timeout ? model.now + (4096LL << qp->attr.timeout) : NEVER;
		break;
	case NOT_READY:
		qp->counters.retries++;
		if (qp->attr.rnr_retry != RNR_FOREVER && qp->rnr_naks++ == qp->attr.rnr_retry)
			fail_first_unfinished(qp, IBV_WC_RNR_RETRY_EXC_ERR);
		else
			qp->retry_at = model.now + rnr_wait(responder_of(qp)->attr.min_rnr_timer);
	}
}

/* Completions keep the order of the send queue. Returns when the next is due. */
static int64_t complete(struct qp *qp)
{
	struct request *request;

	while ((request = STAILQ_FIRST(&qp->requests)) && request->done) {
		bool failed = request->status;

		if (request->due > model.now)
			return request->due;
		complete_first(qp);
		if (qp->send_cq->broken)
			raise_event(qp->object.context, &qp->object, IBV_EVENT_QP_FATAL);
		if (failed || qp->send_cq->broken)
			enter_error(qp);
	}
	return NEVER;
}

static int64_t run_qp(struct qp *qp)
{
	for (int turn = 0; turn < TURN; turn++) {
		int64_t due = complete(qp);
		struct request *request;

		if (qp->retry_at > model.now)
			return MIN(due, qp->retry_at);
		if (qp->state == IBV_QPS_ERR) {
			flush(qp);
			return qp->retry_at;
		}
		while (qp->request_count < MAX_FETCHED && qp->sq.consumed < qp->sq.produced)
			fetch_one(qp);
		request = choose(qp, &due);
		if (!request)
			return due;
		step(qp, request);
	}
	return model.now;
}

int64_t run_transport(void)
{
	int64_t due = NEVER;
	struct qp *qp, *next;

	for (qp = TAILQ_FIRST(&active); qp; qp = next) {
		const struct nic *nic = qp->object.context->nic;

		if (!nic->stalled && !nic->dead) {
			int64_t own = run_qp(qp);

			due = MIN(due, own);
		}
		next = TAILQ_NEXT(qp, active_link);
		if (qp->state != IBV_QPS_ERR && !qp->request_count &&
		    qp->sq.consumed == qp->sq.produced)
			deactivate(qp);
	}
	return due;
}
