/* Which paths carry a transfer, and whose turn it is. */
#include <stdlib.h>

#include "runtime/io/peer.h"

#define FIRST_REST (250 * MORI_MILLISECOND)
/* A failed path rests for twice as long each time: up to a minute, or a second if none is left. */
#define MAX_DOUBLINGS 8
#define MAX_DOUBLINGS_IN_NEED 2
/* One such part of a timeout is allowed for what is in flight, and one is kept to spare. */
#define TIMEOUT_MRS 8
#define RATE_MARGIN 1.25

enum rank {
	NEAR_BOTH,
	NEAR_FIRST,
	NEAR_SECOND,
	SAME_NODE,
	SAME_RAIL,
	ACROSS_RAILS, /* not every fabric connects these */
	RANKS
};

struct choice {
	uint8_t local, remote, rank;
};

struct mori_io_lane {
	LIST_ENTRY(mori_io_lane) link;
	TAILQ_ENTRY(mori_io_lane) in_busy;
	struct mori_io_peer *peer;
	struct mori_io_ends ends;
	struct mori_io_transfers queue;
	struct mori_io_transfers
		deferred; /* they have waited so long that they may not end in time */
	int64_t timeout;  /* of the latest transfer */
	bool busy;
	unsigned int turn;
	int width, count; /* paths to use at a time, and choices */
	struct choice choices[MORI_IO_MAX_RAILS * MORI_IO_MAX_RAILS];
};

static bool on_one_rail(const struct mori_io_ends *ends, int local, int remote)
{
	int remote_nics = 32 - __builtin_clz(ends->remote_rails) - MORI_IO_FIRST_NIC;

	return local == MORI_IO_TCP_RAIL ||
	       (local - MORI_IO_FIRST_NIC) % remote_nics == remote - MORI_IO_FIRST_NIC;
}

static enum rank rank_of(const struct mori_io_engine *engine, const struct mori_io_ends *ends,
			 int local, int remote)
{
	const struct mori_net_device *near = engine->rails[ends->local_near].device;
	bool near_local = local == ends->local_near, near_remote = remote == ends->remote_near;
	bool same_rail = on_one_rail(ends, local, remote);
	bool remote_first = ends->remote_gpu && !ends->local_gpu;

	if (!same_rail && engine->rail_only)
		return RANKS;
	if (near_local && near_remote && ends->local_gpu && ends->remote_gpu)
		return NEAR_BOTH;
	if (!same_rail)
		return ACROSS_RAILS;
	if (remote_first ? near_remote : near_local)
		return NEAR_FIRST;
	if (near_remote && ends->remote_gpu)
		return NEAR_SECOND;
	return near && near->numa == engine->rails[local].device->numa ? SAME_NODE : SAME_RAIL;
}

static void rank_choices(struct mori_io_lane *lane)
{
	const struct mori_io_engine *engine = lane->peer->engine;
	const struct mori_io_ends *ends = &lane->ends;
	int on_node = 0;

	for (enum rank rank = 0; rank < RANKS; rank++) {
		for (int i = 0; i < MORI_IO_MAX_RAILS; i++) {
			/* Starting at the near one spreads the GPUs whose own NICs have failed. */
			int local = (ends->local_near + i) % MORI_IO_MAX_RAILS;

			for (int remote = 0; remote < MORI_IO_MAX_RAILS; remote++)
				if (ends->local_rails >> local & ends->remote_rails >> remote & 1 &&
				    rank_of(engine, ends, local, remote) == rank)
					lane->choices[lane->count++] =
						(struct choice){ local, remote, rank };
		}
		if (rank == SAME_NODE)
			on_node = lane->count;
	}
	/* A GPU's link is no wider than one NIC's, and the others are further from it. */
	lane->width = ends->local_gpu || ends->remote_gpu ? 1 : MAX(on_node, 1);
	if (engine->tuning.nics)
		lane->width = engine->tuning.nics;
}

struct mori_io_lane *mori_io_lane_get(struct mori_io_peer *peer, const struct mori_io_ends *ends)
{
	struct mori_io_lane *lane;

	LIST_FOREACH(lane, &peer->lanes, link)
		if (!memcmp(&lane->ends, ends, sizeof(*ends)))
			return lane;
	lane = calloc(1, sizeof(*lane));
	if (!lane)
		return NULL;
	lane->peer = peer;
	lane->ends = *ends;
	TAILQ_INIT(&lane->queue);
	TAILQ_INIT(&lane->deferred);
	rank_choices(lane);
	LIST_INSERT_HEAD(&peer->lanes, lane, link);
	return lane;
}

static void set_busy(struct mori_io_lane *lane, bool busy)
{
	if (busy && !lane->busy)
		TAILQ_INSERT_TAIL(&lane->peer->engine->busy_lanes, lane, in_busy);
	else if (!busy && lane->busy)
		TAILQ_REMOVE(&lane->peer->engine->busy_lanes, lane, in_busy);
	lane->busy = busy;
}

void mori_io_lanes_free(struct mori_io_peer *peer)
{
	LIST_FOREACH_SAFE(lane, &peer->lanes, link) {
		set_busy(lane, false);
		free(lane);
	}
	LIST_INIT(&peer->lanes);
}

void mori_io_lane_add(struct mori_io_lane *lane, struct mori_io_status *transfer, bool first)
{
	if (first)
		TAILQ_INSERT_HEAD(&lane->queue, transfer, in_queue);
	else
		TAILQ_INSERT_TAIL(&lane->queue, transfer, in_queue);
	transfer->queue = &lane->queue;
	lane->timeout = transfer->deadline - transfer->started;
	set_busy(lane, true);
}

int64_t mori_io_lane_horizon(const struct mori_io_lane *lane)
{
	return lane->timeout / TIMEOUT_MRS;
}

/* The time that it would need from now on, behind what is in flight. */
static double time_needed(const struct mori_io_lane *lane, const struct mori_io_path *path,
			  struct mori_io_status *transfer)
{
	double rate = path->rate.bytes_per_ns;

	return rate ? ((double)path->bytes + (double)mori_io_bytes(transfer) / lane->width) / rate
		    : 0;
}

/* One that has begun or has hardly waited always goes, since the rate is only an estimate. */
static bool is_in_good_time(const struct mori_io_lane *lane, const struct mori_io_path *path,
			    struct mori_io_status *transfer, int64_t now)
{
	int64_t part = (transfer->deadline - transfer->started) / TIMEOUT_MRS;

	return transfer->next.range || transfer->next.offset || now - transfer->started < part ||
	       RATE_MARGIN * time_needed(lane, path, transfer) <=
		       (double)(transfer->deadline - now - part);
}

/* Of those that are short of time, the newest has the best chance. */
static struct mori_io_status *best_deferred(struct mori_io_lane *lane,
					    const struct mori_io_path *path, int64_t now)
{
	struct mori_io_status *oldest = TAILQ_FIRST(&lane->deferred);
	struct mori_io_status *newest = TAILQ_LAST(&lane->deferred, mori_io_transfers);
	double drained_in_horizon = path->rate.bytes_per_ns * (double)mori_io_lane_horizon(lane);

	if (!oldest || is_in_good_time(lane, path, oldest, now))
		return oldest;
	if (now >= newest->deadline)
		return NULL;
	/* On a link that is nearly idle, a try costs nothing. */
	return time_needed(lane, path, newest) <= (double)(newest->deadline - now) ||
			       (double)path->bytes < drained_in_horizon / 4
		       ? newest
		       : NULL;
}

/*
 * In order, unless the link is overloaded. A transfer that misses its deadline in flight has wasted
 * the link, and closes its path under the others. So those that may, go only if no other waits.
 */
struct mori_io_status *mori_io_lane_next(struct mori_io_lane *lane, const struct mori_io_path *path,
					 int64_t now)
{
	struct mori_io_status *transfer;

	while ((transfer = TAILQ_FIRST(&lane->queue))) {
		if (is_in_good_time(lane, path, transfer, now))
			return transfer;
		mori_io_dequeue(transfer);
		mori_io_enqueue(&lane->deferred, transfer);
	}
	transfer = best_deferred(lane, path, now);
	if (transfer) {
		mori_io_dequeue(transfer);
		mori_io_enqueue(&lane->queue, transfer);
	}
	return transfer;
}

static bool has_work(const struct mori_io_lane *lane)
{
	return !TAILQ_EMPTY(&lane->queue) || !TAILQ_EMPTY(&lane->deferred);
}

static struct mori_io_path *path_of(struct mori_io_peer *peer, const struct choice *choice)
{
	struct mori_io_path **path = &peer->path_table[choice->local][choice->remote];

	if (!*path) {
		*path = calloc(1, sizeof(**path));
		if (!*path)
			return NULL;
		(*path)->peer = peer;
		(*path)->local = choice->local;
		(*path)->remote = choice->remote;
		LIST_INSERT_HEAD(&peer->paths, *path, link);
	}
	return *path;
}

static void ask_for(struct mori_io_path *path, int max_doublings)
{
	if (path->state != MORI_IO_PATH_CLOSED ||
	    (path->suspect &&
	     mori_now() - path->since < FIRST_REST << MIN(path->failures - 1, max_doublings)))
		return;
	path->state = MORI_IO_PATH_WANTED;
	mori_io_wake(&path->peer->engine->control_alarm);
}

/*
 * Returns how many of the best paths are ready. One that is opening is waited for, unless it has
 * failed before: then the next best stands in until it has proved itself.
 */
static int choose_paths(struct mori_io_lane *lane, struct mori_io_path **ready)
{
	struct mori_io_peer *peer = lane->peer;
	int chosen = 0, count = 0;

	for (int i = 0; i < lane->count && chosen < lane->width; i++) {
		struct mori_io_path *path;

		if (chosen && lane->choices[i].rank == ACROSS_RAILS)
			break;
		if (peer->engine->rails[lane->choices[i].local].err)
			continue;
		path = path_of(peer, &lane->choices[i]);
		if (!path)
			continue;
		ask_for(path, MAX_DOUBLINGS);
		chosen += !path->suspect;
		if (path->state == MORI_IO_PATH_READY)
			ready[count++] = path;
	}
	for (int i = 0; i < lane->count && !chosen; i++) {
		const struct choice *choice = &lane->choices[i];
		struct mori_io_path *path = peer->path_table[choice->local][choice->remote];

		if (path && !peer->engine->rails[choice->local].err)
			ask_for(path, MAX_DOUBLINGS_IN_NEED);
	}
	return count;
}

static bool post_once(struct mori_io_lane *lane)
{
	struct mori_io_path *ready[MORI_IO_MAX_RAILS];
	int count = choose_paths(lane, ready);

	for (int i = 0; i < count; i++)
		if (mori_io_path_post(ready[lane->turn++ % count], lane))
			return true;
	return false;
}

/* A lane that has posted goes last, so that a NIC's window is shared out evenly. */
void mori_io_lanes_pump(struct mori_io_engine *engine)
{
	struct mori_io_lane *lane = TAILQ_FIRST(&engine->busy_lanes), *next;

	for (; lane; lane = next) {
		bool posted = has_work(lane) && post_once(lane);

		next = TAILQ_NEXT(lane, in_busy);
		if (posted || !has_work(lane))
			set_busy(lane, false);
		if (posted && has_work(lane)) {
			set_busy(lane, true);
			next = next ? next : lane;
		}
		if (posted)
			mori_io_wake_poller(engine);
	}
}
