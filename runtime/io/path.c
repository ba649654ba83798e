/* The queues between two NICs: opening them, posting, completions, and failure. */
#include <stdlib.h>

#include "runtime/io/peer.h"

#define OPENING_TIME (20 * MORI_SECOND)
#define SHORTEST_STALL (2 * MORI_SECOND)
#define TCP_CHUNK (1 << 20)
#define SMALLEST_CHUNK (16 << 10)
/* A write expires this long after its deadline, so that an initiator that runs gives up first. */
#define EXPIRY_GRACE (MORI_IO_TICK + 10 * MORI_MILLISECOND)
#define MAX_PATHS (1 << 16)
#define POLL_BATCH 32
/* A transfer on which paths keep failing is the cause, and must not stop the others for ever. */
#define MAX_BLAME 4

/* A completion may outlive its queue, so it names a slot and the serial of the path there. */
#define SERIAL_MASK 0x7ff
static_assert(MORI_IO_MAX_QUEUES <= 32, "a completion's id has 5 bits for the queue");

static uint64_t request_id(const struct mori_io_path *path, int link, uint32_t number)
{
	return (uint64_t)path->slot << 48 | (path->serial & SERIAL_MASK) << 37 |
	       (uint64_t)link << 32 | number;
}

static struct mori_io_rail *rail_of(const struct mori_io_path *path)
{
	return &path->peer->engine->rails[path->local];
}

static struct mori_io_piece *piece_at(const struct mori_io_path *path, int link, uint32_t number)
{
	return &path->links[link].ring[number & path->mask];
}

static void hold(struct mori_io_path *path, int link, struct mori_io_piece piece)
{
	*piece_at(path, link, path->links[link].posted++) = piece;
	path->bytes += piece.size;
	rail_of(path)->bytes += piece.size;
	rail_of(path)->requests++;
	if (piece.transfer)
		piece.transfer->in_flight++;
}

static const struct mori_io_piece *drop_oldest(struct mori_io_path *path, int link)
{
	const struct mori_io_piece *piece = piece_at(path, link, path->links[link].done++);

	path->bytes -= piece->size;
	rail_of(path)->bytes -= piece->size;
	rail_of(path)->requests--;
	if (piece->transfer)
		piece->transfer->in_flight--;
	return piece;
}

/* Everything after a lost piece is sent again too, which needs no list of what was lost. */
static void rewind_to(const struct mori_io_piece *piece)
{
	struct mori_io_status *transfer = piece->transfer;

	if (transfer->err)
		return;
	if (piece->at.range < transfer->next.range ||
	    (piece->at.range == transfer->next.range && piece->at.offset < transfer->next.offset))
		transfer->next = piece->at;
	if (!transfer->queue)
		mori_io_lane_add(transfer->route->lane, transfer, true);
}

/* What was sent may still be in a switch or a socket, until the target has closed its end too. */
static void close_far_end(const struct mori_io_path *path)
{
	struct mori_io_channel *channel = &path->peer->channel;
	struct mori_codec out = mori_io_channel_begin(channel, MORI_IO_CLOSE, 3 * sizeof(uint64_t));

	mori_put(&out, path->local);
	mori_put(&out, path->remote);
	mori_put(&out, ++path->peer->closes);
	mori_io_send(path->peer->engine, channel, &out);
}

static void give_up(const struct mori_io_path *path, const struct mori_io_piece *piece,
		    int64_t raw_now)
{
	struct mori_io_status *transfer = piece->transfer;
	int64_t fenced_at;

	if (!transfer)
		return;
	rewind_to(piece);
	/* A read lands here, and so not once its queue has gone. */
	if (transfer->read)
		return;
	fenced_at = path->local == MORI_IO_TCP_RAIL ? transfer->expiry + MORI_NET_EXPIRY_GRACE
						    : raw_now + MORI_NET_TIMEWAIT;
	transfer->fence = path->peer->closes;
	transfer->fenced_at = MAX(transfer->fenced_at, fenced_at);
}

/* Only a path under load shows its limit. Otherwise it can carry at least what it did. */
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
		mori_net_qp_destroy(path->queues[i]);
	if (path->count)
		close_far_end(path);
	raw_now = mori_raw_now();
	for (int i = 0; i < path->count; i++) {
		while (path->links[i].done != path->links[i].posted)
			give_up(path, drop_oldest(path, i), raw_now);
		free(path->links[i].ring);
		path->queues[i] = NULL;
		path->links[i] = (struct mori_io_link){ 0 };
	}
	if (path->rate.posted_at && mori_now() - path->rate.posted_at > path->rate.slow_after)
		end_timing(&path->rate);
	path->rate.posted_at = 0;
	if (path->slot < engine->path_slots && engine->paths[path->slot] == path)
		engine->paths[path->slot] = NULL;
	path->count = 0;
	path->state = MORI_IO_PATH_CLOSED;
	mori_io_wake(&engine->control_alarm);
}

static void fail_path(struct mori_io_path *path, const char *why)
{
	struct mori_io_peer *peer = path->peer;

	if (path->local == MORI_IO_TCP_RAIL)
		snprintf(peer->trouble, sizeof(peer->trouble), "TCP: %s", why);
	else
		snprintf(peer->trouble, sizeof(peer->trouble), "%s to its NIC %d: %s",
			 rail_of(path)->device->name, path->remote - MORI_IO_FIRST_NIC, why);
	mori_log(path->suspect ? MORI_LOG_DEBUG : MORI_LOG_WARN, "peer %s: %s", peer->name,
		 peer->trouble);
	peer->engine->stats.path_failures++;
	mori_trace_record(peer->engine->trace, MORI_TRACE_IO_PATH_FAILED, MORI_TRACE_INSTANT);
	path->failures++;
	path->suspect = true;
	path->since = mori_now();
	/* Such a NIC may fail a flush too, so what was read through it is read again. */
	TAILQ_FOREACH_SAFE(transfer, &peer->engine->active, in_engine) {
		if (transfer->route->peer != peer ||
		    !(transfer->unflushed_rails >> path->local & 1))
			continue;
		transfer->unflushed_rails &= ~(1u << path->local);
		transfer->flushing = false;
		mori_io_dequeue(transfer);
		rewind_to(&(struct mori_io_piece){ transfer });
	}
	mori_io_path_close(path);
}

static bool carries(const struct mori_io_path *path, const struct mori_io_status *transfer)
{
	for (int i = 0; i < path->count; i++)
		for (uint32_t n = path->links[i].done; n != path->links[i].posted; n++)
			if (piece_at(path, i, n)->transfer == transfer)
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

static int create_queues(struct mori_io_path *path)
{
	const struct mori_io_tuning *tuning = &path->peer->engine->tuning;
	struct mori_io_rail *rail = rail_of(path);
	struct mori_net_qp_config config = {
		MIN(tuning->queue_depth, rail->device->limits.max_qp_wr), true, tuning->gather
	};
	int err = take_slot(path->peer->engine, path);

	/* One stream: the next one's opening then keeps late bytes out. */
	path->count = rail->device->rdma ? tuning->queues : 1;
	path->depth = config.depth;
	for (path->mask = 0; path->mask < path->depth - 1;)
		path->mask = 2 * path->mask + 1;
	for (int i = 0; i < path->count && !err; i++) {
		path->links[i].ring = calloc(path->mask + 1, sizeof(struct mori_io_piece));
		err = path->links[i].ring
			      ? mori_net_qp_create_with(rail->cq, &config, &path->queues[i])
			      : mori_log_errno(ENOMEM, "allocate a queue");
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
	if (create_queues(path)) {
		fail_path(path, mori_last_error());
		return;
	}
	out = mori_io_channel_begin(channel, MORI_IO_OPEN, MORI_IO_SMALL_MESSAGE);
	mori_put(&out, path->serial);
	mori_put(&out, path->local);
	mori_put(&out, path->remote);
	mori_put(&out, path->count);
	for (int i = 0; i < path->count; i++)
		mori_put_bytes(&out, &path->queues[i]->address, sizeof(struct mori_net_address));
	mori_io_channel_end(channel, &out);
}

/* A NIC may neither complete nor fail its work. Giving up on it leaves time to try another. */
static bool has_stalled(struct mori_io_path *path)
{
	int64_t now = mori_now(), limit = MAX(path->peer->engine->timeout / 3, SHORTEST_STALL);
	bool stalled = false;

	for (int i = 0; i < path->count; i++) {
		struct mori_io_link *link = &path->links[i];

		if (link->done != link->done_before || link->done == link->posted ||
		    !link->moved_at)
			link->moved_at = now;
		link->done_before = link->done;
		stalled |= now - link->moved_at > limit;
	}
	return stalled;
}

void mori_io_path_tend(struct mori_io_path *path)
{
	if (path->state == MORI_IO_PATH_CLOSED)
		return;
	if (rail_of(path)->err)
		fail_path(path, "the NIC is down");
	else if (path->state == MORI_IO_PATH_WANTED)
		begin_opening(path);
	else if (path->state == MORI_IO_PATH_OPENING && mori_now() - path->since > OPENING_TIME)
		fail_path(path, "it did not open in time");
	else if (path->local != MORI_IO_TCP_RAIL && has_stalled(path))
		fail_path(path, "the NIC neither completes nor fails its work");
}

/* A path that connects may still carry nothing, so each queue first proves itself. */
static int probe(struct mori_io_path *path, uint64_t address, uint64_t key)
{
	struct mori_io_rail *rail = rail_of(path);
	struct mori_net_wr wr = { rail->scratch, rail->scratch_mr,	 address,
				  key,		 sizeof(*rail->scratch), true };
	int err = 0;

	path->probes = path->count;
	for (int i = 0; i < path->count && !err; i++) {
		wr.id = request_id(path, i, path->links[i].posted);
		hold(path, i, (struct mori_io_piece){ 0 });
		err = mori_net_post_send(path->queues[i], &wr, 1);
	}
	mori_io_wake_poller(path->peer->engine);
	return err;
}

void mori_io_path_answered(struct mori_io_peer *peer, struct mori_codec *in)
{
	struct mori_net_address addresses[MORI_IO_MAX_QUEUES];
	uint64_t serial = mori_get(in), address, key;
	char why[MORI_IO_TEXT_SIZE];
	struct mori_io_path *path;

	LIST_FOREACH(path, &peer->paths, link)
		if (path->serial == serial && path->state == MORI_IO_PATH_OPENING &&
		    !path->links[0].posted)
			break;
	if (!path)
		return;
	if (mori_io_get_error(in, why)) {
		fail_path(path, why);
		return;
	}
	address = mori_get(in);
	key = mori_get(in);
	mori_get_bytes(in, addresses, path->count * sizeof(*addresses));
	if (in->bad)
		return;
	if (mori_io_rail_connect(peer->engine, path->local, path->queues, addresses, path->count) ||
	    probe(path, address, key))
		fail_path(path, mori_last_error());
}

/* The next request of @transfer: it stays within one region at each end. */
static struct mori_net_wr next_request(const struct mori_io_path *path,
				       const struct mori_io_status *transfer, uint64_t chunk)
{
	const struct mori_io_route *route = transfer->route;
	const struct mori_net_mr_set *span = &route->local->spans[path->local];
	const struct mori_io_keys *keys = &route->keys[path->remote];
	struct mori_io_range range = mori_io_peek(transfer, chunk);
	uint64_t local_part = range.local_offset / span->mr_size;
	uint64_t remote_part = range.remote_offset / keys->mr_size;

	range.size = MIN(range.size, span->mr_size - range.local_offset % span->mr_size);
	range.size = MIN(range.size, keys->mr_size - range.remote_offset % keys->mr_size);
	return (struct mori_net_wr){ .local = route->local->start + range.local_offset,
				     .mr = span->mrs[local_part],
				     .remote_address = route->remote.address + range.remote_offset,
				     .rkey = keys->keys[remote_part],
				     .size = range.size,
				     .opcode = transfer->read ? MORI_NET_READ : MORI_NET_WRITE,
				     .expiry = transfer->expiry };
}

/* One doorbell and one completion, for up to @room requests of @chunk bytes together. */
static bool post_chain(struct mori_io_path *path, int link, struct mori_io_lane *lane, int room,
		       uint64_t chunk)
{
	struct mori_io_stats *stats = &path->peer->engine->stats;
	struct mori_net_wr wrs[MORI_NET_MAX_POST];
	int64_t now = mori_now();
	struct mori_io_status *transfer = mori_io_lane_next(lane, path, now);
	uint64_t bytes = 0;
	int count = 0;

	for (; transfer && count < room; count++) {
		struct mori_net_wr *wr = &wrs[count];

		if (path->local == MORI_IO_TCP_RAIL && !transfer->read && !transfer->expiry)
			transfer->expiry = mori_raw_now() + transfer->deadline - now + EXPIRY_GRACE;
		*wr = next_request(path, transfer, chunk);
		if (count && bytes + wr->size > chunk)
			break;
		bytes += wr->size;
		wr->id = request_id(path, link, path->links[link].posted);
		hold(path, link, (struct mori_io_piece){ transfer, transfer->next, wr->size });
		transfer->written_rails |= (uint32_t)!transfer->read << path->remote;
		mori_io_advance(transfer, wr->size);
		if (mori_io_all_sent(transfer)) {
			mori_io_dequeue(transfer);
			transfer = mori_io_lane_next(lane, path, now);
		}
	}
	if (!count)
		return false;
	if (!path->rate.posted_at)
		path->rate = (struct mori_io_rate){ .bytes_per_ns = path->rate.bytes_per_ns,
						    .posted_at = now,
						    .slow_after = mori_io_lane_horizon(lane) / 4,
						    .link = link,
						    .number = path->links[link].posted - 1,
						    .bytes = bytes,
						    .backlog = transfer };
	wrs[count - 1].signaled = true;
	stats->requests += count;
	stats->posts++;
	stats->most_bytes_in_flight = MAX(stats->most_bytes_in_flight, rail_of(path)->bytes);
	if (mori_net_post_send(path->queues[link], wrs, count))
		fail_path(path, mori_last_error());
	return true;
}

/* What is in flight cannot be put behind more urgent work, so a slow path gets little of it. */
static uint64_t most_in_flight(const struct mori_io_path *path, const struct mori_io_lane *lane)
{
	double bytes = path->rate.bytes_per_ns * (double)mori_io_lane_horizon(lane);

	return bytes && bytes < (double)INT64_MAX ? MAX((uint64_t)bytes, 2 * SMALLEST_CHUNK)
						  : UINT64_MAX;
}

bool mori_io_path_post(struct mori_io_path *path, struct mori_io_lane *lane)
{
	const struct mori_io_tuning *tuning = &path->peer->engine->tuning;
	const struct mori_io_rail *rail = rail_of(path);
	const struct mori_net_limits *limits = &rail->device->limits;
	bool rdma = rail->device->rdma;
	uint64_t window =
		rdma && tuning->window_bytes ? tuning->window_bytes : limits->window_bytes;
	uint64_t chunk = MIN(rdma ? tuning->chunk_bytes : TCP_CHUNK, limits->max_msg_size);
	uint32_t room = rdma ? tuning->post_batch : MORI_NET_MAX_POST;
	uint64_t most = (uint64_t)rail->max_requests + (path->bytes ? 0 : rail->max_requests / 2);
	uint64_t own_window = most_in_flight(path, lane);

	chunk = MIN(chunk, MIN(window, own_window / 2));
	/* An idle path may always send one chunk, so dead peers cannot hold the whole NIC. */
	if ((path->bytes && (rdma ? rail->bytes : path->bytes) + chunk > window) ||
	    path->bytes + chunk > own_window || rail->requests >= most)
		return false;
	room = MIN(room, most - rail->requests);
	for (int i = 0; i < path->count; i++) {
		int link = path->turn = (path->turn + 1) % path->count;
		uint32_t vacant = path->depth - (path->links[link].posted - path->links[link].done);

		if (vacant)
			return post_chain(path, link, lane, (int)MIN(room, vacant), chunk);
	}
	return false;
}

static bool needs_flush(const struct mori_io_path *path, const struct mori_io_status *transfer)
{
	return transfer->read && transfer->route->gpu && path->local != MORI_IO_TCP_RAIL &&
	       transfer->engine->flushes;
}

static void complete_through(struct mori_io_path *path, int link, uint32_t number)
{
	while (path->links[link].done != number + 1) {
		const struct mori_io_piece *piece = drop_oldest(path, link);

		rail_of(path)->bytes_done += piece->size;
		path->rate.completed += piece->size;
		if (piece->transfer) {
			path->failures = 0;
			if (needs_flush(path, piece->transfer))
				piece->transfer->unflushed_rails |= 1u << path->local;
			mori_io_transfer_settle(piece->transfer);
		} else if (!--path->probes) {
			path->state = MORI_IO_PATH_READY;
			if (path->suspect)
				path->peer->trouble[0] = '\0';
			path->suspect = false;
		}
	}
	if (path->rate.posted_at && path->rate.link == link && path->rate.number == number)
		end_timing(&path->rate);
}

static void complete(struct mori_io_engine *engine, const struct mori_net_completion *completion)
{
	size_t slot = completion->id >> 48;
	struct mori_io_path *path = slot < engine->path_slots ? engine->paths[slot] : NULL;
	int link = (int)(completion->id >> 32 & 31);
	uint32_t number = (uint32_t)completion->id;
	struct mori_io_status *transfer;

	if (!path || link >= path->count || completion->id != request_id(path, link, number) ||
	    number - path->links[link].done >= path->links[link].posted - path->links[link].done)
		return;
	if (!completion->err) {
		complete_through(path, link, number);
		return;
	}
	transfer = piece_at(path, link, number)->transfer;
	fail_path(path, completion->reason);
	if (transfer && completion->err != -EHOSTUNREACH && ++transfer->blamed == MAX_BLAME)
		mori_io_transfer_fail(transfer, completion->err, "%s", path->peer->trouble);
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
		mori_io_wake(&engine->control_alarm);
	}
	return any || activity != rail->cq->activity;
}
