/* Path sets: which paths carry a transfer, and in which order transfers are posted. */
#include <stdlib.h>

#include "runtime/io/peer.h"

#define FIRST_BACKOFF (250 * MORI_MILLISECOND)
/* A failed path's backoff doubles: up to a minute, or up to a second if no other path is left. */
#define MAX_DOUBLINGS 8
#define MAX_DOUBLINGS_IN_NEED 2
/* One such fraction of a timeout is allowed for work in flight, and one is kept as a margin. */
#define TIMEOUT_FRACTION 8
#define RATE_MARGIN 1.25

enum preference {
	NEAR_BOTH,
	NEAR_FIRST,
	NEAR_SECOND,
	SAME_NODE,
	SAME_RAIL,
	ACROSS_RAILS, /* not every fabric connects these */
	PREFERENCES
};

struct choice {
	uint8_t local, remote, preference;
};

struct mori_io_path_set {
	LIST_ENTRY(mori_io_path_set) link;
	TAILQ_ENTRY(mori_io_path_set) in_busy;
	struct mori_io_peer *peer;
	struct mori_io_placement placement;
	struct mori_io_transfers queue;
	struct mori_io_transfers
		deferred; /* transfers that have waited so long that they may time out */
	int64_t timeout;  /* of the latest transfer */
	bool busy;
	bool degraded; /* one of the best paths is out of use */
	unsigned int turn;
	int width, count; /* paths to use at a time, and choices */
	struct choice choices[MORI_IO_MAX_RAILS * MORI_IO_MAX_RAILS];
};

static bool on_one_rail(const struct mori_io_placement *placement, int local, int remote)
{
	return local == MORI_IO_TCP_RAIL ||
	       (local - MORI_IO_FIRST_NIC) % placement->remote_nics == remote - MORI_IO_FIRST_NIC;
}

static enum preference preference_of(const struct mori_io_engine *engine,
				     const struct mori_io_placement *placement, int local,
				     int remote)
{
	const struct mori_net_device *near = engine->rails[placement->local_near].device;
	bool near_local = local == placement->local_near,
	     near_remote = remote == placement->remote_near;
	bool same_rail = on_one_rail(placement, local, remote);
	bool remote_first = placement->remote_bound && !placement->local_bound;

	if (!same_rail && engine->rail_only)
		return PREFERENCES;
	if (near_local && near_remote && placement->local_bound && placement->remote_bound)
		return NEAR_BOTH;
	if (!same_rail)
		return ACROSS_RAILS;
	if (remote_first ? near_remote : near_local)
		return NEAR_FIRST;
	if (near_remote && placement->remote_bound)
		return NEAR_SECOND;
	return near && near->numa == engine->rails[local].device->numa ? SAME_NODE : SAME_RAIL;
}

static void order_choices(struct mori_io_path_set *set)
{
	const struct mori_io_engine *engine = set->peer->engine;
	const struct mori_io_placement *placement = &set->placement;
	int on_node = 0;

	for (enum preference preference = 0; preference < PREFERENCES; preference++) {
		for (int i = 0; i < MORI_IO_MAX_RAILS; i++) {
			/* This order spreads the GPUs whose own NICs have failed. */
			int local = (placement->local_near + i) % MORI_IO_MAX_RAILS;

			for (int remote = 0; remote < MORI_IO_MAX_RAILS; remote++)
				if (placement->local_rails >> local &
					    placement->remote_rails >> remote & 1 &&
				    preference_of(engine, placement, local, remote) == preference)
					set->choices[set->count++] =
						(struct choice){ local, remote, preference };
		}
		if (preference == SAME_NODE)
			on_node = set->count;
	}
	/* A GPU's PCIe link is no faster than one NIC, and the other NICs are further away. */
	set->width = placement->local_bound || placement->remote_bound ? 1 : MAX(on_node, 1);
	if (engine->tuning.nics)
		set->width = engine->tuning.nics;
}

struct mori_io_path_set *mori_io_path_set_get(struct mori_io_peer *peer,
					      const struct mori_io_placement *placement)
{
	struct mori_io_path_set *set;

	LIST_FOREACH(set, &peer->path_sets, link)
		if (!memcmp(&set->placement, placement, sizeof(*placement)))
			return set;
	set = calloc(1, sizeof(*set));
	if (!set)
		return NULL;
	set->peer = peer;
	set->placement = *placement;
	TAILQ_INIT(&set->queue);
	TAILQ_INIT(&set->deferred);
	order_choices(set);
	LIST_INSERT_HEAD(&peer->path_sets, set, link);
	return set;
}

static void set_busy(struct mori_io_path_set *set, bool busy)
{
	if (busy && !set->busy)
		TAILQ_INSERT_TAIL(&set->peer->engine->busy_path_sets, set, in_busy);
	else if (!busy && set->busy)
		TAILQ_REMOVE(&set->peer->engine->busy_path_sets, set, in_busy);
	set->busy = busy;
}

void mori_io_path_sets_free(struct mori_io_peer *peer)
{
	LIST_FOREACH_SAFE(set, &peer->path_sets, link) {
		set_busy(set, false);
		free(set);
	}
	LIST_INIT(&peer->path_sets);
}

void mori_io_path_set_add(struct mori_io_path_set *set, struct mori_io_status *transfer, bool first)
{
	if (first)
		TAILQ_INSERT_HEAD(&set->queue, transfer, in_queue);
	else
		TAILQ_INSERT_TAIL(&set->queue, transfer, in_queue);
	transfer->queue = &set->queue;
	set->timeout = transfer->deadline - transfer->started;
	set_busy(set, true);
}

bool mori_io_path_set_join(struct mori_io_path_set *set, struct mori_io_route *route)
{
	struct mori_io_path_set *old = route->set;
	struct mori_io_status *transfer;

	route->set = set;
	if (old)
		TAILQ_FOREACH(transfer, &route->engine->active, in_engine) {
			if (transfer->route != route ||
			    (transfer->queue != &old->queue && transfer->queue != &old->deferred))
				continue;
			mori_io_dequeue(transfer);
			mori_io_path_set_add(set, transfer, false);
		}
	/* The first transfer then need not wait for these registrations. */
	for (int i = 0; i < MIN(set->width, set->count); i++)
		if (!i || set->choices[i].preference != ACROSS_RAILS)
			mori_io_route_is_registered(route, set->choices[i].local,
						    set->choices[i].remote);
	return set->count;
}

int64_t mori_io_path_set_horizon(const struct mori_io_path_set *set)
{
	return set->timeout / TIMEOUT_FRACTION;
}

/* The time that @transfer would need from now, behind the work in flight. */
static double time_needed(const struct mori_io_path_set *set, const struct mori_io_path *path,
			  struct mori_io_status *transfer)
{
	double rate = path->rate.bytes_per_ns;

	return rate ? ((double)path->bytes + (double)mori_io_bytes(transfer) / set->width) / rate
		    : 0;
}

/* A transfer that has begun or has hardly waited always goes, since the rate is an estimate. */
static bool can_finish_in_time(const struct mori_io_path_set *set, const struct mori_io_path *path,
			       struct mori_io_status *transfer, int64_t now)
{
	int64_t margin = (transfer->deadline - transfer->started) / TIMEOUT_FRACTION;

	return transfer->next.range || transfer->next.offset || now - transfer->started < margin ||
	       RATE_MARGIN * time_needed(set, path, transfer) <=
		       (double)(transfer->deadline - now - margin);
}

/* Of the deferred transfers, the newest has the best chance. */
static struct mori_io_status *best_deferred(struct mori_io_path_set *set,
					    const struct mori_io_path *path, int64_t now)
{
	struct mori_io_status *oldest = TAILQ_FIRST(&set->deferred);
	struct mori_io_status *newest = TAILQ_LAST(&set->deferred, mori_io_transfers);
	double drained_in_horizon = path->rate.bytes_per_ns * (double)mori_io_path_set_horizon(set);

	if (!oldest || can_finish_in_time(set, path, oldest, now))
		return oldest;
	if (now >= newest->deadline)
		return NULL;
	/* On a link that is nearly idle, a try costs nothing. */
	return time_needed(set, path, newest) <= (double)(newest->deadline - now) ||
			       (double)path->bytes < drained_in_horizon / 4
		       ? newest
		       : NULL;
}

/*
 * In order, unless the link is overloaded. A transfer that times out in flight wastes the link, and
 * closes its path for the others. So transfers at risk go only when no other is waiting.
 */
static struct mori_io_status *most_urgent(struct mori_io_path_set *set,
					  const struct mori_io_path *path, int64_t now)
{
	struct mori_io_status *transfer;

	while ((transfer = TAILQ_FIRST(&set->queue))) {
		if (can_finish_in_time(set, path, transfer, now))
			return transfer;
		mori_io_dequeue(transfer);
		mori_io_enqueue(&set->deferred, transfer);
	}
	transfer = best_deferred(set, path, now);
	if (transfer) {
		mori_io_dequeue(transfer);
		mori_io_enqueue(&set->queue, transfer);
	}
	return transfer;
}

struct mori_io_status *mori_io_path_set_next(struct mori_io_path_set *set,
					     const struct mori_io_path *path, int64_t now)
{
	struct mori_io_status *transfer = most_urgent(set, path, now);
	struct mori_io_peer *peer = set->peer;

	if (!transfer || !mori_io_route_is_registered(transfer->route, path->local, path->remote))
		return NULL;
	if (set->degraded && !transfer->fallback[0]) {
		snprintf(transfer->fallback, sizeof(transfer->fallback),
			 "transfers take a slower path (other NICs): %s",
			 peer->last_path_error[0] ? peer->last_path_error
						  : "a nearer NIC or its path has failed");
		if (!peer->fallback_logged)
			mori_io_peer_log_fallback(peer, transfer->fallback);
	}
	return transfer;
}

static bool has_work(const struct mori_io_path_set *set)
{
	return !TAILQ_EMPTY(&set->queue) || !TAILQ_EMPTY(&set->deferred);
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

static void request_open(struct mori_io_path *path, int max_doublings)
{
	if (path->state != MORI_IO_PATH_CLOSED ||
	    (path->suspect &&
	     mori_now() - path->since < FIRST_BACKOFF << MIN(path->failures - 1, max_doublings)))
		return;
	path->state = MORI_IO_PATH_WANTED;
	mori_io_wake(&path->peer->engine->control_wakeup);
}

/*
 * Returns how many of the best paths are ready. A path that is opening is waited for, unless it has
 * failed before: then the next best path is used until its probe succeeds.
 */
static int choose_paths(struct mori_io_path_set *set, struct mori_io_path **ready)
{
	struct mori_io_peer *peer = set->peer;
	int chosen = 0, count = 0;

	set->degraded = false;
	for (int i = 0; i < set->count && chosen < set->width; i++) {
		struct mori_io_path *path;

		if (chosen && set->choices[i].preference == ACROSS_RAILS)
			break;
		path = peer->engine->rails[set->choices[i].local].err
			       ? NULL
			       : path_of(peer, &set->choices[i]);
		set->degraded |= !path || path->suspect;
		if (!path)
			continue;
		request_open(path, MAX_DOUBLINGS);
		chosen += !path->suspect;
		if (path->state == MORI_IO_PATH_READY)
			ready[count++] = path;
	}
	for (int i = 0; i < set->count && !chosen; i++) {
		const struct choice *choice = &set->choices[i];
		struct mori_io_path *path = peer->path_table[choice->local][choice->remote];

		if (path && !peer->engine->rails[choice->local].err)
			request_open(path, MAX_DOUBLINGS_IN_NEED);
	}
	return count;
}

static bool post_once(struct mori_io_path_set *set)
{
	struct mori_io_path *ready[MORI_IO_MAX_RAILS];
	int count = choose_paths(set, ready);

	for (int i = 0; i < count; i++)
		if (mori_io_path_post(ready[set->turn++ % count], set))
			return true;
	return false;
}

/* A path set that has posted goes last, so that a NIC's window is shared evenly. */
void mori_io_path_sets_pump(struct mori_io_engine *engine)
{
	struct mori_io_path_set *set = TAILQ_FIRST(&engine->busy_path_sets), *next;

	for (; set; set = next) {
		bool posted = has_work(set) && post_once(set);

		next = TAILQ_NEXT(set, in_busy);
		if (posted || !has_work(set))
			set_busy(set, false);
		if (posted && has_work(set)) {
			set_busy(set, true);
			next = next ? next : set;
		}
		if (posted)
			mori_io_wake_poller(engine);
	}
}
