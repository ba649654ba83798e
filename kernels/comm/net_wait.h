/*
 * Waiting when the job spans nodes.
 *
 * A rank hears only from its neighbours: the ranks of its node and of its rail. One that is late
 * may itself be waiting for the culprit. So a rank that has waited half its time sends its
 * neighbours an excuse, which buys it time to find the culprit and send word.
 */
#ifndef MORI_KERNELS_COMM_NET_WAIT_H
#define MORI_KERNELS_COMM_NET_WAIT_H

#include "kernels/comm/ring.h"

/* Who a wait is for, and where. */
struct mori_awaited {
	MORI_GLOBAL uint64_t *flag;
	uint64_t value;
	uint32_t peer;
	enum mori_phase phase;
	/* To trace it: the block's crew, and mori_crew_waits_from(). */
	const struct mori_crew *crew;
	uint64_t since;
};

MORI_INLINE void mori_net_tell_neighbours(const struct mori_link *link, uint64_t word,
					  uint64_t value)
{
	MORI_NO_UNROLL
	for (uint32_t peer = 0; peer < link->ranks; peer++)
		if (peer != link->rank &&
		    (link->peers[peer] || peer == mori_rail_peer(link, peer / link->node_ranks)))
			mori_net_alert(link, peer, word, value);
}

/* One thread passes on this rank's fault, after a barrier that follows its finding. */
MORI_APART void mori_net_spread_fault(const struct mori_link *link)
{
	MORI_GLOBAL struct mori_report *report = link->report;

	if (!mori_flag_load(&report->filled))
		return;
	mori_acquire();
	mori_net_tell_neighbours(link, link->sync + offsetof(struct mori_sync, notice),
				 mori_notice_of(report->fault));
}

/* Many threads may find that it is time. */
MORI_INLINE void mori_net_excuse(const struct mori_link *link)
{
	MORI_GLOBAL uint64_t *last = &mori_port_of(link)->last_excuse;
	uint64_t before = mori_flag_load(last), now = mori_clock();

	if (now - before > link->timeout / 4 &&
	    mori_atomic_compare_swap(last, before, now) == before)
		mori_net_tell_neighbours(link,
					 link->port + offsetof(struct mori_ring_port, excuses) +
						 link->rank * sizeof(uint64_t),
					 now);
}

/* Whether @peer's process has ended, or its connection has failed. */
MORI_INLINE bool mori_net_is_lost(const struct mori_link *link, uint32_t peer)
{
	return mori_flag_load(link->peers[peer] ? &link->report->dead
						: &mori_port_of(link)->ring->lost) >>
		       peer &
	       1;
}

MORI_INLINE void mori_net_blame(const struct mori_link *link, const struct mori_awaited *awaited,
				uint64_t seen)
{
	MORI_GLOBAL struct mori_ring *ring = mori_port_of(link)->ring;
	uint64_t lost = mori_flag_load(&ring->lost) | mori_flag_load(&link->report->dead);
	uint64_t bit = UINT64_C(1) << awaited->peer;

	mori_acquire();
	lost &= ~mori_flag_load(&ring->late);
	mori_fail(link,
		  (struct mori_fault){ lost & bit ? MORI_FAULT_LOST : MORI_FAULT_TIMEOUT,
				       awaited->phase, (int32_t)link->rank, (int32_t)awaited->peer,
				       lost | bit, awaited->value >> 32, seen >> 32 },
		  true);
}

enum mori_arrival {
	MORI_ARRIVED,
	MORI_GAVE_UP, /* this rank has failed */
	MORI_OVERDUE, /* the peer is late or lost, and nobody else is known to be at fault */
};

/* Until the flag reaches the value, by difference, so that the count of calls may wrap. */
MORI_INLINE enum mori_arrival mori_net_watch(const struct mori_link *link,
					     const struct mori_awaited *awaited, uint64_t *seen,
					     uint64_t *missed)
{
	MORI_GLOBAL uint64_t *excuse = &mori_port_of(link)->excuses[awaited->peer];
	bool lost = false, excused = false, extended = false;
	uint64_t start = 0, old_excuse = 0;

	for (uint32_t looks = 1;; looks++) {
		enum mori_patience patience;

		*seen = mori_flag_load(awaited->flag);
		if ((int64_t)(*seen - awaited->value) >= 0) {
			mori_acquire();
			return MORI_ARRIVED;
		}
		if (awaited->since)
			*missed = mori_clock();
		mori_tasks_help(link, looks);
		patience = mori_rest(link, looks, &start);
		if (patience == MORI_ALREADY_FAILED)
			return MORI_GAVE_UP;
		if (looks % MORI_LOOKS_PER_CHECK)
			continue;
		/* Seen at the check before, so that the peer's last words have been read since. */
		if (lost)
			return MORI_OVERDUE;
		lost = mori_net_is_lost(link, awaited->peer);
		if (looks == MORI_LOOKS_PER_CHECK)
			old_excuse = mori_flag_load(excuse);
		if (!excused && mori_clock() - start > link->timeout / 2) {
			excused = true;
			mori_net_excuse(link);
		}
		if (patience != MORI_TIME_IS_UP)
			continue;
		if (extended ||
		    (awaited->peer != link->rank && mori_flag_load(excuse) == old_excuse))
			return MORI_OVERDUE;
		extended = true;
		start += link->timeout / 2;
	}
}

/* As mori_net_wait(), where the peer only answers for the flag's @writer, whom a trace names. */
MORI_APART bool mori_net_wait_via(const struct mori_link *link, struct mori_awaited awaited,
				  uint32_t writer, uint64_t *seen)
{
	uint64_t missed = 0;
	enum mori_arrival arrival = mori_net_watch(link, &awaited, seen, &missed);

	if (missed && writer != link->rank)
		mori_trace_wait(&awaited.crew->tracer, awaited.phase, writer, awaited.since,
				missed);
	if (arrival == MORI_OVERDUE)
		mori_net_blame(link, &awaited, *seen);
	return arrival == MORI_ARRIVED;
}

/* False, with the sticky status set, unless it arrives. */
MORI_INLINE bool mori_net_wait(const struct mori_link *link, struct mori_awaited awaited,
			       uint64_t *seen)
{
	return mori_net_wait_via(link, awaited, awaited.peer, seen);
}

/*
 * Wait for timed commands to @peer: @done is what mori_ring_post() gave for the last. The wait
 * outlasts this rank's own failure, so that the caller's memory is its own again however it ends.
 * At the deadline it gives the peer up, and waits for the proxy to say that nothing can land. A
 * proxy that is stopped says nothing, but what it has taken then expires.
 */
MORI_APART bool mori_ring_finish(const struct mori_link *link, uint64_t done, uint32_t peer)
{
	MORI_GLOBAL struct mori_ring_port *port = mori_port_of(link);
	struct mori_awaited awaited = { &port->ring->peer_done[peer], done, peer,
					MORI_PHASE_NETWORK,	      0,    0 };
	bool lost = false, excused = false, abandoned = false;
	uint64_t start = mori_clock();

	if (!done)
		return false;
	for (uint32_t looks = 1; mori_flag_load(awaited.flag) < done; looks++) {
		uint64_t waited;

		if (lost) {
			mori_net_blame(link, &awaited, 0);
			mori_net_spread_fault(link);
			return false;
		}
		mori_tasks_help(link, looks);
		mori_pause(looks);
		if (looks % MORI_LOOKS_PER_CHECK)
			continue;
		lost = mori_net_is_lost(link, peer);
		waited = mori_clock() - start;
		if (abandoned && !lost && waited > port->expiry) {
			awaited.phase = MORI_PHASE_PROXY;
			awaited.peer = link->rank;
			lost = true;
		} else if (!abandoned && waited > link->timeout) {
			mori_flag_publish(&port->ring->abandoned[peer], 1);
			abandoned = true;
			start = mori_clock();
		} else if (!excused && waited > link->timeout / 2) {
			excused = true;
			mori_net_excuse(link);
		}
	}
	mori_acquire();
	return true;
}

enum mori_circle {
	MORI_OWN_NODE,
	MORI_OWN_RAIL
};

MORI_INLINE uint32_t mori_circle_size(const struct mori_link *link, enum mori_circle circle)
{
	return circle == MORI_OWN_NODE ? link->node_ranks : mori_nodes(link);
}

MORI_INLINE uint32_t mori_circle_peer(const struct mori_link *link, enum mori_circle circle,
				      uint32_t index)
{
	return circle == MORI_OWN_NODE ? mori_node_peer(link, index) : mori_rail_peer(link, index);
}

/* As mori_crew_signal(), for one circle of neighbours. */
MORI_APART void mori_circle_signal(const struct mori_link *link, enum mori_circle circle,
				   uint64_t flags, uint64_t value, struct mori_thread self)
{
	for (uint32_t i = self.index; i < mori_circle_size(link, circle); i += self.threads)
		mori_net_signal(link, mori_circle_peer(link, circle, i),
				flags + link->rank * sizeof(uint64_t), value);
}

/* Whether a flag at the epoch of @value has the same bits under @mask; if not, the rank fails. */
MORI_INLINE bool mori_net_agrees(const struct mori_link *link, uint32_t peer, uint64_t value,
				 uint64_t seen, uint32_t mask, enum mori_phase phase)
{
	if (seen >> 32 != value >> 32 || !((seen ^ value) & mask))
		return true;
	mori_fail(link,
		  (struct mori_fault){ MORI_FAULT_MISMATCH, phase, (int32_t)link->rank,
				       (int32_t)peer, 0, value & mask, seen & mask },
		  true);
	return false;
}

/* As mori_crew_wait(), for one circle of neighbours. */
MORI_APART bool mori_circle_wait(struct mori_crew *crew, const struct mori_link *link,
				 enum mori_circle circle, uint64_t flags, uint64_t value,
				 enum mori_phase phase, struct mori_thread self)
{
	uint64_t since = mori_crew_waits_from(crew);

	for (uint32_t i = self.index; i < mori_circle_size(link, circle); i += self.threads) {
		uint32_t peer = mori_circle_peer(link, circle, i);
		struct mori_awaited awaited = { (MORI_GLOBAL uint64_t *)(link->heap + flags) + peer,
						value >> 32 << 32,
						peer,
						phase,
						crew,
						since };
		uint64_t seen;

		if (!mori_net_wait(link, awaited, &seen) ||
		    !mori_net_agrees(link, peer, value, seen, ~0u, phase))
			mori_crew_fail(crew);
	}
	return mori_crew_ok(crew);
}

#endif
