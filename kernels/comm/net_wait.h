/*
 * Waiting for a peer's flag. Dispatch and combine have a wait of their own.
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
					   link->port + offsetof(struct mori_port, keepalives) +
						   link->rank * sizeof(uint64_t),
					   now);
}

/* It changes while @peer is blocked. On one node, every rank sees the late rank itself. */
MORI_INLINE uint64_t mori_keepalive_of(const struct mori_link *link, uint32_t peer)
{
	return link->port ? mori_flag_load(&mori_port_of(link)->keepalives[peer]) : 0;
}

/* Of 64 ranks, those that have ended or are lost, unless for missing a deadline. */
MORI_INLINE uint64_t mori_lost_word(const struct mori_link *link, uint32_t word)
{
	uint64_t lost = mori_flag_load(&link->report->ended.words[word]);

	if (!link->port)
		return lost;
	lost |= mori_flag_load(&mori_port_of(link)->status->lost.words[word]);
	mori_acquire();
	return lost & ~mori_flag_load(&mori_port_of(link)->status->late.words[word]);
}

MORI_INLINE struct mori_fault mori_wait_fault(const struct mori_link *link,
					      const struct mori_awaited *awaited, uint64_t seen)
{
	uint32_t peer = awaited->peer;
	bool lost = mori_lost_word(link, peer / 64) & mori_rank_bit(peer);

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
	for (uint32_t i = 0; i * 64 < link->ranks; i++)
		link->report->missing.words[i] |= mori_lost_word(link, i);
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

#endif
