/* A path, which is the QPs between two NICs: opening, posting, completions and failure. */
#include <stdlib.h>

#include "runtime/io/peer.h"

#define OPENING_TIME (20 * MORI_SECOND)
#define SHORTEST_STALL (2 * MORI_SECOND)
#define TCP_CHUNK (1 << 20)
#define SMALLEST_CHUNK (16 << 10)
/* A write expires this long after its deadline, so that a running initiator times out first. */
#define EXPIRY_GRACE (MORI_IO_TICK + 10 * MORI_MILLISECOND)
#define MAX_PATHS (1 << 16)
#define POLL_BATCH 32
/* A transfer that keeps failing paths is the cause, and must not block the others for ever. */
#define MAX_BLAME 4

/* A completion may outlive its QP, so its id has a slot and the serial of the path in that slot. */
#define SERIAL_MASK 0x7ff
static_assert(MORI_IO_MAX_QPS <= 32, "a completion's id has 5 bits for the QP");

static uint64_t wr_id(const struct mori_io_path *path, int qp, uint32_t number)
{
	return (uint64_t)path->slot << 48 | (path->serial & SERIAL_MASK) << 37 |
	       (uint64_t)qp << 32 | number;
}

static struct mori_io_rail *rail_of(const struct mori_io_path *path)
{
	return &path->peer->engine->rails[path->local];
}

static struct mori_io_sent_wr *sent_at(const struct mori_io_path *path, int qp, uint32_t number)
{
	return &path->sqs[qp].ring[number & path->mask];
}

static void track_wr(struct mori_io_path *path, int qp, struct mori_io_sent_wr sent)
{
	*sent_at(path, qp, path->sqs[qp].posted++) = sent;
	path->bytes += sent.size;
	rail_of(path)->bytes += sent.size;
	rail_of(path)->requests++;
	if (sent.transfer)
		sent.transfer->in_flight++;
}

static const struct mori_io_sent_wr *untrack_oldest(struct mori_io_path *path, int qp)
{
	const struct mori_io_sent_wr *sent = sent_at(path, qp, path->sqs[qp].done++);

	path->bytes -= sent->size;
	rail_of(path)->bytes -= sent->size;
	rail_of(path)->requests--;
	if (sent->transfer)
		sent->transfer->in_flight--;
	return sent;
}

/* Everything after a lost work request is sent again too, so no list of losses is needed. */
static void rewind_to(const struct mori_io_sent_wr *sent)
{
	struct mori_io_status *transfer = sent->transfer;

	if (transfer->err)
		return;
	if (sent->at.range < transfer->next.range ||
	    (sent->at.range == transfer->next.range && sent->at.offset < transfer->next.offset))
		transfer->next = sent->at;
	if (!transfer->queue)
		mori_io_path_set_add(transfer->route->set, transfer, true);
}

/* Sent data may still be in a switch or a socket, until the target has closed its QPs too. */
static void send_close(const struct mori_io_path *path)
{
	struct mori_io_peer *peer = path->peer;
	const uint64_t fields[] = { path->local, path->remote, ++peer->closes };

	mori_io_send(peer->engine, &peer->channel, MORI_IO_CLOSE, fields, ARRAY_SIZE(fields));
}

static void abandon_wr(const struct mori_io_path *path, const struct mori_io_sent_wr *sent,
		       int64_t raw_now)
{
	struct mori_io_status *transfer = sent->transfer;
	int64_t fenced_at;

	if (!transfer)
		return;
	rewind_to(sent);
	/* A read lands locally, and cannot once its QP is destroyed. */
	if (transfer->read)
		return;
	fenced_at = path->local == MORI_IO_TCP_RAIL ? transfer->expiry + MORI_NET_EXPIRY_GRACE
						    : raw_now + MORI_NET_TIMEWAIT;
	transfer->fence = path->peer->closes;
	transfer->fenced_at = MAX(transfer->fenced_at, fenced_at);
}

/* Only a loaded path shows its limit. Otherwise the measured rate is a lower bound. */
static void end_timing(struct mori_io_rate *rate)
{
	int64_t time = MAX(mori_now() - rate->posted_at, 1);
	double seen = (double)MAX(rate->completed, rate->bytes) / (double)time;

	if (rate->backlog || time > rate->slow_after ||
	    (rate->bytes_per_ns && seen > rate->bytes_per_ns))
		rate->bytes_per_ns = seen;
	rate->posted_at = 0;
}

void mori_io_path_close(struct mori_io_path *path)
{
	struct mori_io_engine *engine = path->peer->engine;
	int64_t raw_now;

	for (int i = 0; i < path->count; i++)
		mori_net_qp_destroy(path->qps[i]);
	if (path->count)
		send_close(path);
	raw_now = mori_raw_now();
	for (int i = 0; i < path->count; i++) {
		while (path->sqs[i].done != path->sqs[i].posted)
			abandon_wr(path, untrack_oldest(path, i), raw_now);
		free(path->sqs[i].ring);
		path->qps[i] = NULL;
		path->sqs[i] = (struct mori_io_send_queue){ 0 };
	}
	if (path->rate.posted_at && mori_now() - path->rate.posted_at > path->rate.slow_after)
		end_timing(&path->rate);
	path->rate.posted_at = 0;
	if (path->slot < engine->path_slots && engine->paths[path->slot] == path)
		engine->paths[path->slot] = NULL;
	path->count = 0;
	path->state = MORI_IO_PATH_CLOSED;
	mori_io_wake(&engine->control_wakeup);
}

static void fail_path(struct mori_io_path *path, int err, const char *why)
{
	struct mori_io_peer *peer = path->peer;

	if (path->local == MORI_IO_TCP_RAIL)
		snprintf(peer->last_path_error, sizeof(peer->last_path_error), "TCP: %s", why);
	else
		snprintf(peer->last_path_error, sizeof(peer->last_path_error),
			 "%s to its NIC %d: %s", rail_of(path)->device->name,
			 path->remote - MORI_IO_FIRST_NIC, why);
	mori_log(path->suspect ? MORI_LOG_DEBUG : MORI_LOG_WARN, "peer %s: %s", peer->name,
		 peer->last_path_error);
	if (!path->suspect && !rail_of(path)->err)
		mori_io_failure_add(peer->engine, peer, rail_of(path), err, peer->last_path_error);
	peer->engine->stats.path_failures++;
	mori_trace_record(peer->engine->trace, MORI_TRACE_IO_PATH_FAILED, MORI_TRACE_INSTANT);
	path->failures++;
	path->suspect = true;
	path->since = mori_now();
	/* The NIC may fail a flush too, so unflushed reads through it are repeated. */
	TAILQ_FOREACH_SAFE(transfer, &peer->engine->active, in_engine) {
		if (transfer->route->peer != peer ||
		    !(transfer->unflushed_rails >> path->local & 1))
			continue;
		transfer->unflushed_rails &= ~(1u << path->local);
		transfer->flushing = false;
		mori_io_dequeue(transfer);
		rewind_to(&(struct mori_io_sent_wr){ transfer });
	}
	mori_io_path_close(path);
}

static bool carries(const struct mori_io_path *path, const struct mori_io_status *transfer)
{
	for (int i = 0; i < path->count; i++)
		for (uint32_t n = path->sqs[i].done; n != path->sqs[i].posted; n++)
			if (sent_at(path, i, n)->transfer == transfer)
				return true;
	return false;
}

void mori_io_paths_withdraw(struct mori_io_status *transfer)
{
	struct mori_io_path *path;

	LIST_FOREACH(path, &transfer->route->peer->paths, link)
		if (transfer->in_flight && carries(path, transfer))
			mori_io_path_close(path);
}

static int take_slot(struct mori_io_engine *engine, struct mori_io_path *path)
{
	size_t slot = 0;

	while (slot < engine->path_slots && engine->paths[slot])
		slot++;
	if (slot == engine->path_slots) {
		struct mori_io_path **paths =
			slot < MAX_PATHS ? reallocarray(engine->paths, slot + 1, sizeof(*paths))
					 : NULL;

		if (!paths)
			return mori_log_errno(ENOMEM, "make room for path %zu", slot);
		engine->paths = paths;
		engine->path_slots++;
	}
	engine->paths[slot] = path;
	path->slot = slot;
	return 0;
}

static int create_qps(struct mori_io_path *path)
{
	const struct mori_io_tuning *tuning = &path->peer->engine->tuning;
	struct mori_io_rail *rail = rail_of(path);
	struct mori_net_qp_config config = {
		MIN(tuning->queue_depth, rail->device->limits.max_qp_wr), true, tuning->gather
	};
	int err = take_slot(path->peer->engine, path);

	/* TCP has one stream, so that opening the next path shuts out the old path's late bytes. */
	path->count = rail->device->rdma ? tuning->queues : 1;
	path->depth = config.depth;
	for (path->mask = 0; path->mask < path->depth - 1;)
		path->mask = 2 * path->mask + 1;
	for (int i = 0; i < path->count && !err; i++) {
		path->sqs[i].ring = calloc(path->mask + 1, sizeof(struct mori_io_sent_wr));
		err = path->sqs[i].ring ? mori_net_qp_create_with(rail->cq, &config, &path->qps[i])
					: mori_log_errno(ENOMEM, "allocate a QP");
	}
	return err;
}

static void begin_opening(struct mori_io_path *path)
{
	struct mori_io_channel *channel = &path->peer->channel;
	struct mori_codec out;

	path->state = MORI_IO_PATH_OPENING;
	path->since = mori_now();
	path->serial = ++path->peer->engine->serial;
	if (create_qps(path)) {
		fail_path(path, -EIO, mori_last_error());
		return;
	}
	out = mori_io_channel_begin(channel, MORI_IO_OPEN, MORI_IO_SMALL_MESSAGE);
	mori_put(&out, path->serial);
	mori_put(&out, path->local);
	mori_put(&out, path->remote);
	mori_put(&out, path->count);
	for (int i = 0; i < path->count; i++)
		mori_put_bytes(&out, &path->qps[i]->address, sizeof(struct mori_net_address));
	mori_io_channel_end(channel, &out);
}

/* A NIC may neither complete nor fail its work. Giving up early leaves time to try another NIC. */
static bool has_stalled(struct mori_io_path *path)
{
	int64_t now = mori_now(), limit = MAX(path->peer->engine->timeout / 3, SHORTEST_STALL);
	bool stalled = false;

	for (int i = 0; i < path->count; i++) {
		struct mori_io_send_queue *sq = &path->sqs[i];

		if (sq->done != sq->done_before || sq->done == sq->posted || !sq->progress_at)
			sq->progress_at = now;
		sq->done_before = sq->done;
		stalled |= now - sq->progress_at > limit;
	}
	return stalled;
}

void mori_io_path_service(struct mori_io_path *path)
{
	if (path->state == MORI_IO_PATH_CLOSED)
		return;
	if (rail_of(path)->err)
		fail_path(path, rail_of(path)->err, "the NIC is down");
	else if (path->state == MORI_IO_PATH_WANTED)
		begin_opening(path);
	else if (path->state == MORI_IO_PATH_OPENING && mori_now() - path->since > OPENING_TIME)
		fail_path(path, -EHOSTUNREACH, "it did not open in time");
	else if (path->local != MORI_IO_TCP_RAIL && has_stalled(path))
		fail_path(path, -ETIMEDOUT, "the NIC neither completes nor fails its work");
}

/* A path that connects may still drop packets, so each QP first writes a probe. */
static int probe(struct mori_io_path *path, uint64_t address, uint64_t key)
{
	struct mori_io_rail *rail = rail_of(path);
	struct mori_net_wr wr = { rail->scratch, rail->scratch_mr,	 address,
				  key,		 sizeof(*rail->scratch), true };
	int err = 0;

	path->probes = path->count;
	for (int i = 0; i < path->count && !err; i++) {
		wr.id = wr_id(path, i, path->sqs[i].posted);
		track_wr(path, i, (struct mori_io_sent_wr){ 0 });
		err = mori_net_post_send(path->qps[i], &wr, 1);
	}
	mori_io_wake_poller(path->peer->engine);
	return err;
}

void mori_io_path_on_opened(struct mori_io_peer *peer, struct mori_codec *in)
{
	struct mori_net_address addresses[MORI_IO_MAX_QPS];
	uint64_t serial = mori_get(in), address, key;
	char why[MORI_IO_TEXT_SIZE];
	struct mori_io_path *path;

	LIST_FOREACH(path, &peer->paths, link)
		if (path->serial == serial && path->state == MORI_IO_PATH_OPENING &&
		    !path->sqs[0].posted)
			break;
	if (!path)
		return;
	if (mori_io_get_error(in, why)) {
		fail_path(path, -EHOSTUNREACH, why);
		return;
	}
	address = mori_get(in);
	key = mori_get(in);
	mori_get_bytes(in, addresses, path->count * sizeof(*addresses));
	if (in->bad)
		return;
	if (mori_io_rail_connect(peer->engine, path->local, path->qps, addresses, path->count) ||
	    probe(path, address, key))
		fail_path(path, -EIO, mori_last_error());
}

/* The next work request of @transfer. It crosses neither a local nor a remote MR. */
static struct mori_net_wr next_wr(const struct mori_io_path *path,
				  const struct mori_io_status *transfer, uint64_t chunk)
{
	const struct mori_io_route *route = transfer->route;
	const struct mori_net_mr_set *mrs = &route->local->mr_sets[path->local];
	const struct mori_io_rkeys *rkeys = &route->rkeys[path->remote];
	struct mori_io_range range = mori_io_peek(transfer, chunk);
	struct mori_net_mr_grid grid = { mrs->mr_size, mrs->lead };
	uint64_t local_mr = mori_net_mr_index(grid, range.local_offset);
	uint64_t remote_mr = mori_net_mr_index(rkeys->grid, range.remote_offset);

	range.size = MIN(range.size, mori_net_mr_room(grid, range.local_offset));
	range.size = MIN(range.size, mori_net_mr_room(rkeys->grid, range.remote_offset));
	return (struct mori_net_wr){ .local = route->local->start + range.local_offset,
				     .mr = mrs->mrs[local_mr],
				     .remote_address = route->remote.address + range.remote_offset,
				     .rkey = rkeys->rkeys[remote_mr],
				     .size = range.size,
				     .opcode = transfer->read ? MORI_NET_READ : MORI_NET_WRITE,
				     .expiry = transfer->expiry };
}

/* One doorbell and one completion, for up to @room requests of @chunk bytes together. */
static bool post_chain(struct mori_io_path *path, int qp, struct mori_io_path_set *set, int room,
		       uint64_t chunk)
{
	struct mori_io_stats *stats = &path->peer->engine->stats;
	struct mori_net_wr wrs[MORI_NET_MAX_POST];
	int64_t now = mori_now();
	struct mori_io_status *transfer = mori_io_path_set_next(set, path, now);
	uint64_t bytes = 0;
	int count = 0;

	for (; transfer && count < room; count++) {
		struct mori_net_wr *wr = &wrs[count];

		if (path->local == MORI_IO_TCP_RAIL && !transfer->read && !transfer->expiry)
			transfer->expiry = mori_raw_now() + transfer->deadline - now + EXPIRY_GRACE;
		*wr = next_wr(path, transfer, chunk);
		if (count && bytes + wr->size > chunk)
			break;
		bytes += wr->size;
		wr->id = wr_id(path, qp, path->sqs[qp].posted);
		track_wr(path, qp, (struct mori_io_sent_wr){ transfer, transfer->next, wr->size });
		transfer->written_rails |= (uint32_t)!transfer->read << path->remote;
		mori_io_advance(transfer, wr->size);
		if (mori_io_all_sent(transfer)) {
			mori_io_dequeue(transfer);
			transfer = mori_io_path_set_next(set, path, now);
		}
	}
	if (!count)
		return false;
	if (!path->rate.posted_at)
		path->rate = (struct mori_io_rate){ .bytes_per_ns = path->rate.bytes_per_ns,
						    .posted_at = now,
						    .slow_after = mori_io_path_set_horizon(set) / 4,
						    .qp = qp,
						    .number = path->sqs[qp].posted - 1,
						    .bytes = bytes,
						    .backlog = transfer };
	wrs[count - 1].signaled = true;
	stats->requests += count;
	stats->posts++;
	stats->most_bytes_in_flight = MAX(stats->most_bytes_in_flight, rail_of(path)->bytes);
	if (mori_net_post_send(path->qps[qp], wrs, count))
		fail_path(path, -EIO, mori_last_error());
	return true;
}

/* Work in flight cannot be overtaken by more urgent work, so a slow path gets a small window. */
static uint64_t max_in_flight(const struct mori_io_path *path, const struct mori_io_path_set *set)
{
	double bytes = path->rate.bytes_per_ns * (double)mori_io_path_set_horizon(set);

	return bytes && bytes < (double)INT64_MAX ? MAX((uint64_t)bytes, 2 * SMALLEST_CHUNK)
						  : UINT64_MAX;
}

bool mori_io_path_post(struct mori_io_path *path, struct mori_io_path_set *set)
{
	const struct mori_io_tuning *tuning = &path->peer->engine->tuning;
	const struct mori_io_rail *rail = rail_of(path);
	const struct mori_net_limits *limits = &rail->device->limits;
	bool rdma = rail->device->rdma;
	uint64_t window =
		rdma && tuning->window_bytes ? tuning->window_bytes : limits->window_bytes;
	uint64_t chunk = MIN(rdma ? tuning->chunk_bytes : TCP_CHUNK, limits->max_msg_size);
	uint32_t room = rdma ? tuning->post_batch : MORI_NET_MAX_POST;
	uint64_t max_requests =
		(uint64_t)rail->max_requests + (path->bytes ? 0 : rail->max_requests / 2);
	uint64_t own_window = max_in_flight(path, set);

	chunk = MIN(chunk, MIN(window, own_window / 2));
	/* An idle path may always send one chunk, so dead peers cannot hold the whole NIC. */
	if ((path->bytes && (rdma ? rail->bytes : path->bytes) + chunk > window) ||
	    path->bytes + chunk > own_window || rail->requests >= max_requests)
		return false;
	room = MIN(room, max_requests - rail->requests);
	for (int i = 0; i < path->count; i++) {
		int qp = path->turn = (path->turn + 1) % path->count;
		uint32_t vacant = path->depth - (path->sqs[qp].posted - path->sqs[qp].done);

		if (vacant)
			return post_chain(path, qp, set, (int)MIN(room, vacant), chunk);
	}
	return false;
}

static bool needs_flush(const struct mori_io_path *path, const struct mori_io_status *transfer)
{
	return transfer->read && transfer->route->gpu && path->local != MORI_IO_TCP_RAIL &&
	       transfer->engine->flushes;
}

static void complete_through(struct mori_io_path *path, int qp, uint32_t number)
{
	while (path->sqs[qp].done != number + 1) {
		const struct mori_io_sent_wr *sent = untrack_oldest(path, qp);

		rail_of(path)->bytes_done += sent->size;
		path->rate.completed += sent->size;
		if (sent->transfer) {
			path->failures = 0;
			if (needs_flush(path, sent->transfer))
				sent->transfer->unflushed_rails |= 1u << path->local;
			mori_io_transfer_settle(sent->transfer);
		} else if (!--path->probes) {
			path->state = MORI_IO_PATH_READY;
			if (path->suspect)
				path->peer->last_path_error[0] = '\0';
			path->suspect = false;
		}
	}
	if (path->rate.posted_at && path->rate.qp == qp && path->rate.number == number)
		end_timing(&path->rate);
}

static void complete(struct mori_io_engine *engine, const struct mori_net_completion *completion)
{
	size_t slot = completion->id >> 48;
	struct mori_io_path *path = slot < engine->path_slots ? engine->paths[slot] : NULL;
	int qp = (int)(completion->id >> 32 & 31);
	uint32_t number = (uint32_t)completion->id;
	struct mori_io_status *transfer;

	if (!path || qp >= path->count || completion->id != wr_id(path, qp, number) ||
	    number - path->sqs[qp].done >= path->sqs[qp].posted - path->sqs[qp].done)
		return;
	if (!completion->err) {
		complete_through(path, qp, number);
		return;
	}
	transfer = sent_at(path, qp, number)->transfer;
	fail_path(path, completion->err, completion->reason);
	if (transfer && completion->err != -EHOSTUNREACH && ++transfer->blamed == MAX_BLAME)
		mori_io_transfer_fail(transfer, completion->err, "%s", path->peer->last_path_error);
}

bool mori_io_rail_poll(struct mori_io_engine *engine, struct mori_io_rail *rail)
{
	struct mori_net_completion completions[POLL_BATCH];
	uint64_t activity = rail->cq->activity;
	bool any = false;
	int count;

	do {
		count = mori_net_poll(rail->cq, completions, POLL_BATCH);
		for (int i = 0; i < count; i++)
			complete(engine, &completions[i]);
		any |= count > 0;
	} while (count == POLL_BATCH);
	if (count < 0 && !rail->err) {
		rail->err = count;
		mori_io_wake(&engine->control_wakeup);
	}
	return any || activity != rail->cq->activity;
}
