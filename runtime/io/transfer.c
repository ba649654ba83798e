/* A transfer's life, from submitting to releasing, and sessions. */
#include <stdarg.h>
#include <stdlib.h>

#include "runtime/io/peer.h"

void mori_io_transfer_settle(struct mori_io_status *transfer)
{
	struct mori_io_route *route = transfer->route;

	if (transfer->in_flight || (!transfer->err && !mori_io_all_sent(transfer)))
		return;
	if (transfer->unflushed_rails && !transfer->err) {
		mori_io_enqueue(&transfer->engine->unflushed, transfer);
		mori_io_wake(&transfer->engine->control_wakeup);
		return;
	}
	if (transfer->copying) {
		mori_io_gate_leave(route->peer->gate);
		if (!--route->copies && route->state == MORI_IO_ROUTE_CLOSING)
			mori_io_peer_mark(route->peer);
	}
	transfer->route = NULL;
	mori_io_result_begin(transfer, route);
	mori_io_memory_put(route->local);
	mori_io_route_put(route);
}

void mori_io_transfer_set_error(struct mori_io_status *transfer, const struct mori_io_peer *peer,
				int err, const char *why)
{
	if (transfer->err)
		return;
	snprintf(transfer->message, sizeof(transfer->message), "peer %.64s: %s", peer->name, why);
	mori_log(MORI_LOG_INFO, "a transfer failed: %s", transfer->message);
	transfer->err = err;
}

void mori_io_transfer_fail(struct mori_io_status *transfer, int err, const char *format, ...)
{
	char why[sizeof(transfer->message)];
	va_list args;

	va_start(args, format);
	vsnprintf(why, sizeof(why), format, args);
	va_end(args);
	mori_io_transfer_set_error(transfer, transfer->route->peer, err, why);
	mori_io_dequeue(transfer);
	if (!transfer->copying)
		mori_io_paths_withdraw(transfer);
	mori_io_transfer_settle(transfer);
}

static const char *timeout_reason(const struct mori_io_status *transfer)
{
	const struct mori_io_route *route = transfer->route;

	if (transfer->copying)
		return "the copy has not ended";
	if (route->state != MORI_IO_ROUTE_READY)
		return "it does not answer";
	if (route->peer->last_path_error[0])
		return route->peer->last_path_error;
	if (transfer->in_flight || transfer->fenced_at)
		return "what was sent is not acknowledged";
	return "no path to it was open and had room";
}

void mori_io_transfer_time_out(struct mori_io_status *transfer)
{
	transfer->overdue = transfer->copying;
	mori_io_transfer_fail(
		transfer, -ETIMEDOUT, "no end after %lld ms: %s",
		(long long)((transfer->deadline - transfer->started) / MORI_MILLISECOND),
		timeout_reason(transfer));
}

static bool can_extend(const struct mori_io_status *transfer, int64_t now, int64_t timeout)
{
	return now < transfer->deadline && transfer->deadline < now + timeout && !transfer->err &&
	       !transfer->own_deadline;
}

static void extend(struct mori_io_status *transfer, int64_t deadline)
{
	/* Writes that carry the old expiry may be refused, and are then sent again. */
	if (transfer->expiry)
		transfer->expiry += deadline - transfer->deadline;
	transfer->deadline = deadline;
}

/* Short waits extend nothing, or a loop of them would keep a transfer alive for ever. */
void mori_io_transfer_extend(struct mori_io_status *transfer, int64_t now, int64_t timeout)
{
	if (timeout <= transfer->engine->timeout)
		return;
	mori_io_lock(transfer->engine);
	if (can_extend(transfer, now, timeout))
		extend(transfer, now + timeout);
	mori_io_unlock(transfer->engine);
}

void mori_io_status_extend(struct mori_io_status *status, int timeout_ms)
{
	int64_t now = mori_now(), timeout = timeout_ms * MORI_MILLISECOND;

	if (!status)
		return;
	mori_io_lock(status->engine);
	/* Once the bytes have ended, only an ack is awaited, and the route may be gone. */
	if (can_extend(status, now, timeout) &&
	    !(status->route && status->route->peer && status->route->peer->last_path_error[0]))
		extend(status, now + timeout);
	mori_io_unlock(status->engine);
}

/* A completion goes to the host, and so does not order relaxed writes to the GPU. */
void mori_io_transfers_flush(struct mori_io_engine *engine)
{
	struct mori_io_status *first = TAILQ_FIRST(&engine->unflushed);
	uint32_t rails = 0;
	struct mori_io_gpu *gpu;
	int err;

	if (!first)
		return;
	gpu = first->route->gpu;
	TAILQ_FOREACH_SAFE(transfer, &engine->unflushed, in_queue) {
		transfer->flushing = transfer->route->gpu == gpu;
		rails |= transfer->flushing ? transfer->unflushed_rails : 0;
	}
	err = mori_io_rails_flush(engine, rails, gpu);
	TAILQ_FOREACH_SAFE(transfer, &engine->unflushed, in_queue) {
		if (!transfer->flushing)
			continue;
		transfer->unflushed_rails = 0;
		mori_io_dequeue(transfer);
		if (err)
			mori_io_transfer_fail(transfer, err, "%s", mori_last_error());
		else
			mori_io_transfer_settle(transfer);
	}
	if (!TAILQ_EMPTY(&engine->unflushed))
		mori_io_wake(&engine->control_wakeup);
}

void mori_io_transfers_expire(struct mori_io_engine *engine)
{
	int64_t now = mori_now();

	TAILQ_FOREACH_SAFE(transfer, &engine->active, in_engine)
		if (now >= transfer->deadline)
			mori_io_transfer_time_out(transfer);
}

void mori_io_transfers_free(struct mori_io_engine *engine)
{
	TAILQ_CONCAT(&engine->spare, &engine->active, in_engine);
	TAILQ_CONCAT(&engine->spare, &engine->ended, in_engine);
	TAILQ_FOREACH_SAFE(transfer, &engine->spare, in_engine) {
		free(transfer->storage);
		free(transfer);
	}
}

/* False if the copy must wait for a revocation from the target, which may be of this memory. */
static bool begin_copy(struct mori_io_status *transfer)
{
	struct mori_io_route *route = transfer->route;

	if (!mori_io_gate_enter(route->peer->gate, route->peer->revocations)) {
		mori_io_enqueue(&route->waiting, transfer);
		return false;
	}
	transfer->copying = true;
	route->copies++;
	return true;
}

void mori_io_transfer_start(struct mori_io_status *transfer)
{
	struct mori_io_engine *engine = transfer->engine;
	struct mori_io_route *route = transfer->route;

	if (!transfer->count) {
		mori_io_transfer_settle(transfer);
	} else if (route->backend != MORI_IO_LOCAL) {
		mori_io_path_set_add(route->set, transfer, false);
		mori_io_path_sets_pump(engine);
	} else if (!begin_copy(transfer)) {
		return;
	} else if (route->gpu) {
		mori_io_copier_add(route->gpu->copier, transfer);
	} else {
		mori_io_enqueue(&engine->host_copies, transfer);
		mori_io_wake(&engine->progress_wakeup);
	}
}

static struct mori_io_status *take_status(struct mori_io_engine *engine)
{
	struct mori_io_status *transfer = TAILQ_FIRST(&engine->spare);

	if (transfer)
		TAILQ_REMOVE(&engine->spare, transfer, in_engine);
	else
		transfer = calloc(1, sizeof(*transfer));
	return transfer;
}

static void prepare(struct mori_io_status *transfer, struct mori_io_route *route,
		    const struct mori_io_request *request)
{
	transfer->engine = route->engine;
	transfer->route = route;
	transfer->read = request->op == MORI_IO_READ;
	transfer->notify = request->notify;
	transfer->id = request->id;
	transfer->started = mori_now();
	transfer->deadline =
		transfer->started + (request->timeout_ms ? request->timeout_ms * MORI_MILLISECOND
							 : route->engine->timeout);
	transfer->own_deadline = request->timeout_ms;
	transfer->next = (struct mori_io_cursor){ 0 };
	transfer->blamed = 0;
	transfer->expiry = transfer->fenced_at = 0;
	transfer->bytes = transfer->written_rails = transfer->unflushed_rails = 0;
	atomic_init(&transfer->overdue, false);
	transfer->copying = transfer->released = transfer->flushing = false;
	transfer->message[0] = transfer->fallback[0] = '\0';
	atomic_init(&transfer->err, 0);
	atomic_init(&transfer->result, -EINPROGRESS);
}

static enum mori_io_mover mover_of(const struct mori_io_route *route)
{
	if (route->backend != MORI_IO_LOCAL)
		return MORI_IO_BY_NETWORK;
	return route->gpu ? MORI_IO_BY_GPU : MORI_IO_BY_CPU;
}

static bool memories_overlap(const struct mori_io_memory_desc *a,
			     const struct mori_io_memory_desc *b)
{
	return a->instance == b->instance &&
	       (a->address - b->address < b->size || b->address - a->address < a->size);
}

/* Releases the lock for a while. @route must have a user. */
static int submit(struct mori_io_route *route, const struct mori_io_request *request,
		  struct mori_io_status **out)
{
	struct mori_io_engine *engine = route->engine;
	enum mori_io_mover mover = mover_of(route);
	struct mori_io_status *transfer;
	uint64_t local_size, local_address;
	bool may_overlap;
	int err;

	if (!request || !out || (request->count && !request->ranges) || request->timeout_ms < 0 ||
	    (request->op != MORI_IO_WRITE && request->op != MORI_IO_READ))
		return mori_log_error(EINVAL, "a request needs an operation, its ranges, a timeout "
					      "of 0 or more, and a place for its status");
	if (route->err)
		return mori_log_error(route->err, "%s", route->why);
	if (request->notify &&
	    route->peer->notifications - route->peer->notified >= MORI_IO_INBOX_SIZE)
		return mori_log_error(ENOBUFS, "peer %.64s: it does not take its notifications",
				      route->peer->name);
	transfer = take_status(engine);
	if (!transfer)
		return mori_log_errno(ENOMEM, "allocate a status");
	local_size = route->local->desc.size;
	local_address = route->local->desc.address;
	may_overlap = memories_overlap(&route->local->desc, &route->remote);
	mori_io_unlock(engine);
	prepare(transfer, route, request);
	err = mori_io_ranges_take(transfer, request, local_size, route->remote.size, mover);
	if (!err && may_overlap)
		err = mori_io_overlap_check(request, local_address, route->remote.address);
	mori_io_lock(engine);
	if (!err && route->err)
		err = mori_log_error(route->err, "%s", route->why);
	if (err) {
		TAILQ_INSERT_HEAD(&engine->spare, transfer, in_engine);
		return err;
	}
	TAILQ_INSERT_TAIL(&engine->active, transfer, in_engine);
	engine->stats.transfers++;
	transfer->traced = mori_trace_active(&engine->trace);
	if (transfer->traced)
		mori_io_bytes(transfer); /* the ranges may be gone by the end */
	route->users++;
	route->local->users++;
	*out = transfer;
	if (route->state != MORI_IO_ROUTE_READY) {
		mori_io_enqueue(&route->waiting, transfer);
		mori_io_peer_mark(route->peer);
	} else if (mover_of(route) == MORI_IO_BY_CPU) {
		/* Handing the copy to another thread would take longer than most copies do. */
		if (begin_copy(transfer))
			mori_io_host_copy(transfer);
	} else {
		mori_io_transfer_start(transfer);
	}
	mori_io_ranges_keep(transfer);
	return 0;
}

int mori_io_submit(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
		   const struct mori_io_request *request, struct mori_io_status **out)
{
	struct mori_io_engine *engine;
	struct mori_io_route *route;
	int err;

	if (!local || !remote)
		return mori_log_error(EINVAL, "a transfer needs local and remote memory");
	engine = local->engine;
	mori_io_lock(engine);
	err = mori_io_route_get(local, remote, &route);
	if (!err) {
		err = submit(route, request, out);
		mori_io_route_put(route);
	}
	mori_io_unlock(engine);
	return err;
}

const char *mori_io_status_message(const struct mori_io_status *status)
{
	int result = status ? status->result : 0;

	return result && result != -EINPROGRESS ? status->message : "";
}

const char *mori_io_status_fallback(const struct mori_io_status *status)
{
	return status && status->result != -EINPROGRESS ? status->fallback : "";
}

void mori_io_status_release(struct mori_io_status *status)
{
	struct mori_io_engine *engine;

	if (!status)
		return;
	engine = status->engine;
	mori_io_lock(engine);
	status->released = true;
	if (status->result != -EINPROGRESS) {
		TAILQ_REMOVE(&engine->ended, status, in_engine);
		TAILQ_INSERT_HEAD(&engine->spare, status, in_engine);
	}
	mori_io_unlock(engine);
}

/* A session is one more user of a route. */
static struct mori_io_route *route_of(struct mori_io_session *session)
{
	return (struct mori_io_route *)session;
}

int mori_io_session_create(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
			   struct mori_io_session **out)
{
	static const struct mori_io_request nothing = { .op = MORI_IO_WRITE };
	struct mori_io_status *status = NULL;
	struct mori_io_session *session;
	struct mori_io_route *route;
	int err;

	if (!local || !remote || !out)
		return mori_log_error(EINVAL, "a session needs local and remote memory");
	mori_io_lock(local->engine);
	err = mori_io_route_get(local, remote, &route);
	mori_io_unlock(local->engine);
	if (err)
		return err;
	session = (struct mori_io_session *)route;
	err = mori_io_session_submit(session, &nothing, &status);
	if (!err) {
		err = mori_io_status_wait(status, -1);
		if (err)
			mori_log_failure(0, "%s", mori_io_status_message(status));
		mori_io_status_release(status);
	}
	if (err)
		mori_io_session_destroy(session);
	else
		*out = session;
	return err;
}

void mori_io_session_destroy(struct mori_io_session *session)
{
	struct mori_io_engine *engine;

	if (!session)
		return;
	engine = route_of(session)->engine;
	mori_io_lock(engine);
	mori_io_route_put(route_of(session));
	mori_io_unlock(engine);
}

bool mori_io_session_alive(struct mori_io_session *session)
{
	struct mori_io_route *route = route_of(session);
	bool alive;

	if (!session)
		return false;
	mori_io_lock(route->engine);
	alive = !route->err;
	mori_io_unlock(route->engine);
	return alive;
}

enum mori_io_backend mori_io_session_backend(struct mori_io_session *session, const char **method)
{
	struct mori_io_route *route = route_of(session);
	enum mori_io_backend backend;

	mori_io_lock(route->engine);
	backend = route->backend;
	if (method)
		*method = route->method;
	mori_io_unlock(route->engine);
	return backend;
}

int mori_io_session_submit(struct mori_io_session *session, const struct mori_io_request *request,
			   struct mori_io_status **out)
{
	struct mori_io_route *route = route_of(session);
	int err;

	if (!session)
		return mori_log_error(EINVAL, "the session is NULL");
	mori_io_lock(route->engine);
	err = submit(route, request, out);
	mori_io_unlock(route->engine);
	return err;
}

int mori_io_write(struct mori_io_session *session, uint64_t local_offset, uint64_t remote_offset,
		  uint64_t size, struct mori_io_status **out)
{
	struct mori_io_range range = { local_offset, remote_offset, size };

	return mori_io_session_submit(session,
				      &(struct mori_io_request){ MORI_IO_WRITE, &range, 1 }, out);
}

int mori_io_read(struct mori_io_session *session, uint64_t local_offset, uint64_t remote_offset,
		 uint64_t size, struct mori_io_status **out)
{
	struct mori_io_range range = { local_offset, remote_offset, size };

	return mori_io_session_submit(session, &(struct mori_io_request){ MORI_IO_READ, &range, 1 },
				      out);
}
