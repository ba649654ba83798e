/*
 * Waiting for a peer's flag or for the proxy. Dispatch and combine have a wait of their own.
 *
 * Across nodes, a rank receives flags only from its neighbours: the ranks of its node and of its
 * rail. A late neighbour may itself be blocked on the rank at fault. So a rank that has waited half
 * its timeout sends keepalives. Its neighbours extend their timeouts, which gives it time to name
 * that rank.
 */
#ifndef MORI_KERNELS_COMM_NET_WAIT_H
#define MORI_KERNELS_COMM_NET_WAIT_H

#include "kernels/comm/channel.h"

/* The flag that a wait polls, and the peer that is to set it. */
struct mori_awaited {
	MORI_GLOBAL uint64_t *flag;
	uint64_t value;
	uint32_t peer;
	enum mori_phase phase;
	bool traced; /* the time of the last failed poll is wanted */
};

MORI_INLINE void mori_net_notify_neighbours(const struct mori_link *link, uint64_t word,
					    uint64_t value)
{
	MORI_NO_UNROLL
	for (uint32_t peer = 0; peer < link->ranks; peer++)
		if (peer != link->rank &&
		    (link->peers[peer] || peer == mori_rail_peer(link, peer / link->node_ranks)))
			mori_channel_signal_urgent(link, peer, word, value);
}

/* One thread forwards this rank's fault. A barrier must separate this from mori_fail(). */
MORI_APART void mori_net_spread_fault(const struct mori_link *link)
{
	MORI_GLOBAL struct mori_fault_report *report = link->report;

	if (!mori_flag_load(&report->filled))
		return;
	mori_acquire();
	mori_net_notify_neighbours(link, link->sync + offsetof(struct mori_sync, notice),
				   mori_notice_of(report->fault));
}

/* Many threads may call this at once; one of them sends. */
MORI_INLINE void mori_net_send_keepalive(const struct mori_link *link)
{
	MORI_GLOBAL uint64_t *last = &mori_port_of(link)->last_keepalive;
	uint64_t before = mori_flag_load(last), now = mori_clock();

	if (now - before > link->timeout / 4 &&
	    mori_atomic_compare_swap(last, before, now) == before)
		mori_net_notify_neighbours(link,
					   link->port +
						   offsetof(struct mori_ring_port, keepalives) +
						   link->rank * sizeof(uint64_t),
					   now);
}

/* It changes while @peer is blocked. On one node, every rank sees the late rank itself. */
MORI_INLINE uint64_t mori_keepalive_of(const struct mori_link *link, uint32_t peer)
{
	return link->port ? mori_flag_load(&mori_port_of(link)->keepalives[peer]) : 0;
}

/* Lost peers that were dropped for missing a deadline. They are reported as late. */
MORI_INLINE uint64_t mori_late_word(const struct mori_link *link, uint32_t word)
{
	return link->port ? mori_flag_load(&mori_port_of(link)->ring->late.words[word]) : 0;
}

MORI_INLINE struct mori_fault mori_wait_fault(const struct mori_link *link,
					      const struct mori_awaited *awaited, uint64_t seen)
{
	uint32_t peer = awaited->peer;
	bool lost = mori_peer_state(link, peer) != MORI_PEER_UP &&
		    !(mori_late_word(link, peer / 64) & mori_rank_bit(peer));

	return (struct mori_fault){ lost ? MORI_FAULT_LOST : MORI_FAULT_TIMEOUT,
				    awaited->phase,
				    (int32_t)link->rank,
				    (int32_t)peer,
				    awaited->value >> 32,
				    seen >> 32 };
}

/* Like mori_fail_publish(), and the report also names every rank that is lost. */
MORI_INLINE void mori_wait_publish(const struct mori_link *link, struct mori_fault fault)
{
	MORI_NO_UNROLL
	for (uint32_t i = 0; i * 64 < link->ranks; i++) {
		uint64_t lost = mori_flag_load(&link->report->ended.words[i]);

		if (link->port)
			lost |= mori_flag_load(&mori_port_of(link)->ring->lost.words[i]);
		mori_acquire();
		link->report->missing.words[i] |= lost & ~mori_late_word(link, i);
	}
	mori_fail_publish(link, fault, true);
}

MORI_INLINE void mori_net_fail_wait(const struct mori_link *link,
				    const struct mori_awaited *awaited, uint64_t seen)
{
	struct mori_fault fault = mori_wait_fault(link, awaited, seen);

	if (mori_fail_claim(link, fault))
		mori_wait_publish(link, fault);
}

enum mori_arrival {
	MORI_ARRIVED,
	MORI_GAVE_UP, /* this rank has failed */
	MORI_OVERDUE, /* the peer is late or lost, and no other fault is known */
};

/*
 * Polls until the flag reaches the value. Compares by difference, so the call count may wrap.
 * @missed is timed inside the loop, since a wave leaves it only with its slowest lane.
 */
MORI_INLINE enum mori_arrival mori_poll_flag(const struct mori_link *link,
					     const struct mori_awaited *awaited, uint64_t *seen,
					     uint64_t *missed)
{
	bool lost = false, sent_keepalive = false, extended = false;
	uint64_t start = 0, old_keepalive = 0;

	for (uint32_t polls = 1;; polls++) {
		enum mori_wait_state state;

		*seen = mori_flag_load(awaited->flag);
		if ((int64_t)(*seen - awaited->value) >= 0) {
			mori_acquire();
			return MORI_ARRIVED;
		}
		if (awaited->traced)
			*missed = mori_clock();
		mori_channel_progress(link, polls);
		state = mori_backoff(link, polls, &start);
		if (state == MORI_ALREADY_FAILED)
			return MORI_GAVE_UP;
		if (polls % MORI_POLLS_PER_CHECK)
			continue;
		/* Set at the previous check, so the peer's last flags have been read since. */
		if (lost)
			return MORI_OVERDUE;
		lost = mori_peer_state(link, awaited->peer) != MORI_PEER_UP;
		if (polls == MORI_POLLS_PER_CHECK)
			old_keepalive = mori_keepalive_of(link, awaited->peer);
		if (link->port && !sent_keepalive && mori_clock() - start > link->timeout / 2) {
			sent_keepalive = true;
			mori_net_send_keepalive(link);
		}
		if (state != MORI_TIMED_OUT)
			continue;
		if (extended || (awaited->peer != link->rank &&
				 mori_keepalive_of(link, awaited->peer) == old_keepalive))
			return MORI_OVERDUE;
		extended = true;
		start += link->timeout / 2;
	}
}

/*
 * Waits for timed commands to @peer. @done is what mori_ring_post() returned for the last.
 *
 * The wait continues after this rank fails, so that the source buffer is always free on return. At
 * the deadline it abandons the peer, and waits for the proxy to confirm that nothing can land. A
 * stopped proxy confirms nothing, but the commands that it has taken expire.
 */
MORI_APART bool mori_ring_finish(const struct mori_link *link, uint64_t done, uint32_t peer)
{
	MORI_GLOBAL struct mori_ring_port *port = mori_port_of(link);
	struct mori_awaited awaited = { &port->ring->peer_done[peer], done, peer,
					MORI_PHASE_NETWORK, false };
	bool lost = false, sent_keepalive = false, abandoned = false;
	uint64_t start = mori_clock();

	if (!done)
		return false;
	for (uint32_t polls = 1; mori_flag_load(awaited.flag) < done; polls++) {
		uint64_t waited;

		if (lost) {
			mori_net_fail_wait(link, &awaited, 0);
			mori_net_spread_fault(link);
			return false;
		}
		mori_channel_progress(link, polls);
		mori_pause(polls);
		if (polls % MORI_POLLS_PER_CHECK)
			continue;
		lost = mori_peer_state(link, peer) != MORI_PEER_UP;
		waited = mori_clock() - start;
		if (abandoned && !lost && waited > port->expiry) {
			awaited.phase = MORI_PHASE_PROXY;
			awaited.peer = link->rank;
			lost = true;
		} else if (!abandoned && waited > link->timeout) {
			mori_flag_publish(&port->ring->abandoned[peer], done);
			abandoned = true;
			start = mori_clock();
		} else if (!sent_keepalive && waited > link->timeout / 2) {
			sent_keepalive = true;
			mori_net_send_keepalive(link);
		}
	}
	mori_acquire();
	return true;
}

/*
 * Waits until all that this rank has posted to @peer so far is visible there. False, with the
 * sticky status set, if the peer is lost or the job's timeout passes.
 */
MORI_INLINE bool mori_channel_flush(const struct mori_link *link, uint32_t peer)
{
	mori_fence();
	return link->peers[peer] ||
	       mori_ring_finish(
		       link,
		       mori_ring_post(link, MORI_RING_FLUSH | MORI_RING_TIMED, peer, 0, 0, 0, 0),
		       peer);
}

#endif
