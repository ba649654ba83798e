/*
 * Publishing a transfer's result. A result is final: none of the transfer's bytes lands after it.
 * Success also waits for the ack of the notification, which is therefore never lost.
 */
#include "runtime/io/peer.h"

/* For a transfer whose CLOSE was sent on a connection that has ended. */
#define NEVER_ACKNOWLEDGED UINT64_MAX

static void trace_end(const struct mori_io_status *transfer)
{
	struct mori_trace *trace = mori_trace_active(&transfer->engine->trace);

	if (!trace || !transfer->traced)
		return;
	mori_trace_span(trace, transfer->read ? MORI_TRACE_IO_READ : MORI_TRACE_IO_WRITE,
			transfer->started, -1, transfer->bytes);
	if (transfer->err)
		mori_trace_record(trace, MORI_TRACE_IO_FAILED, MORI_TRACE_INSTANT);
}

static bool is_fenced(const struct mori_io_status *transfer, const struct mori_io_peer *peer)
{
	return !transfer->fenced_at || transfer->fence <= peer->closed ||
	       mori_raw_now() >= transfer->fenced_at;
}

static void publish_when_fenced(struct mori_io_status *transfer, struct mori_io_peer *peer)
{
	struct mori_io_engine *engine = transfer->engine;

	mori_io_dequeue(transfer);
	if (!is_fenced(transfer, peer)) {
		mori_io_enqueue(&peer->unfenced, transfer);
		return;
	}
	trace_end(transfer);
	engine->stats.failed += transfer->err != 0;
	atomic_store_explicit(&transfer->result, transfer->err, memory_order_release);
	mori_io_wake_waiters(engine, transfer);
	if (transfer->released) {
		TAILQ_REMOVE(&engine->ended, transfer, in_engine);
		TAILQ_INSERT_HEAD(&engine->spare, transfer, in_engine);
	}
}

/* The notification follows any CLOSE, so the target has shut out late bytes when it arrives. */
static void notify(struct mori_io_status *transfer, const struct mori_io_route *route)
{
	struct mori_io_peer *peer = route->peer;
	bool flush = !transfer->err && route->remote_gpu >= 0;
	const uint64_t fields[] = { transfer->id, transfer->err != 0,
				    flush ? transfer->written_rails : 0,
				    flush ? route->remote_gpu : 0 };
	bool queued = mori_io_send(transfer->engine, &peer->channel, MORI_IO_NOTIFY, fields,
				   ARRAY_SIZE(fields));

	peer->notifications += queued;
	transfer->notification = peer->notifications;
	if (!queued)
		mori_io_transfer_set_error(transfer, peer, peer->channel.err,
					   "the bytes landed, but it could not be notified");
}

void mori_io_result_begin(struct mori_io_status *transfer, struct mori_io_route *route)
{
	struct mori_io_engine *engine = transfer->engine;

	TAILQ_REMOVE(&engine->active, transfer, in_engine);
	TAILQ_INSERT_HEAD(&engine->ended, transfer, in_engine);
	if (route->fallback[0])
		MORI_COPY_TEXT(transfer->fallback, route->fallback);
	engine->stats.fallbacks += transfer->fallback[0] && transfer->count;
	if (transfer->notify)
		notify(transfer, route);
	if (transfer->notify && !transfer->err)
		mori_io_enqueue(&route->peer->unnotified, transfer);
	else
		publish_when_fenced(transfer, route->peer);
}

static void publish_fenced(struct mori_io_peer *peer)
{
	TAILQ_FOREACH_SAFE(transfer, &peer->unfenced, in_queue)
		if (is_fenced(transfer, peer))
			publish_when_fenced(transfer, peer);
}

void mori_io_on_closed(struct mori_io_peer *peer, struct mori_codec *in)
{
	uint64_t serial = mori_get_below(in, peer->closes + 1);

	peer->closed = MAX(peer->closed, serial);
	publish_fenced(peer);
}

void mori_io_on_notified(struct mori_io_peer *peer, struct mori_codec *in)
{
	uint64_t count = mori_get_below(in, peer->notifications + 1);

	peer->notified = MAX(peer->notified, count);
	TAILQ_FOREACH_SAFE(transfer, &peer->unnotified, in_queue) {
		if (transfer->notification > peer->notified)
			break;
		publish_when_fenced(transfer, peer);
	}
}

void mori_io_results_fail_unnotified(struct mori_io_peer *peer, int err, const char *why)
{
	TAILQ_FOREACH_SAFE(transfer, &peer->unnotified, in_queue) {
		mori_io_transfer_set_error(transfer, peer, err, why);
		publish_when_fenced(transfer, peer);
	}
}

void mori_io_results_disconnect(struct mori_io_peer *peer, bool by_target)
{
	struct mori_io_status *transfer;

	TAILQ_FOREACH(transfer, &peer->unfenced, in_queue) {
		if (by_target && transfer->fence != NEVER_ACKNOWLEDGED)
			transfer->fenced_at = 0;
		transfer->fence = NEVER_ACKNOWLEDGED;
	}
	publish_fenced(peer);
	peer->notifications = peer->notified = 0;
}

void mori_io_results_expire(struct mori_io_peer *peer)
{
	int64_t now = mori_now();

	TAILQ_FOREACH_SAFE(transfer, &peer->unnotified, in_queue) {
		if (now < transfer->deadline)
			continue;
		mori_io_transfer_set_error(
			transfer, peer, -ETIMEDOUT,
			"the bytes landed, but the notification was not acknowledged in time: it is stopped or cut off, or its inbox is full");
		publish_when_fenced(transfer, peer);
	}
	publish_fenced(peer);
}

static const struct mori_io_peer *peer_with_unfenced(const struct mori_io_engine *engine)
{
	const struct mori_io_peer *peer;

	LIST_FOREACH(peer, &engine->peers, link)
		if (!TAILQ_EMPTY(&peer->unfenced))
			break;
	return peer;
}

int mori_io_results_await(struct mori_io_engine *engine)
{
	int64_t deadline = mori_now() + engine->timeout + MORI_NET_TIMEWAIT + 2 * MORI_IO_TICK;
	const struct mori_io_peer *peer;

	while ((peer = peer_with_unfenced(engine)))
		if (!mori_io_await(engine, &engine->changed, deadline))
			return mori_log_error(
				EBUSY,
				"peer %.64s does not answer, and writes to it may still land",
				peer->name);
	return 0;
}
