/* Signalling and waiting for a whole team: the ranks of this rank's node, or of its rail. */
#ifndef MORI_KERNELS_COMM_TEAM_H
#define MORI_KERNELS_COMM_TEAM_H

#include "kernels/comm/net_wait.h"

enum mori_team {
	MORI_OWN_NODE,
	MORI_OWN_RAIL
};

/* On one node, a rank has no rail. */
MORI_INLINE uint32_t mori_teams(const struct mori_link *link)
{
	return link->port ? 2 : 1;
}

MORI_INLINE uint32_t mori_team_size(const struct mori_link *link, enum mori_team team)
{
	return team == MORI_OWN_NODE ? link->node_ranks : mori_nodes(link);
}

MORI_INLINE uint32_t mori_team_peer(const struct mori_link *link, enum mori_team team,
				    uint32_t index)
{
	return team == MORI_OWN_NODE ? mori_node_peer(link, index) : mori_rail_peer(link, index);
}

/* Sets this rank's entry of the array at heap offset @flags, on every rank of a team. */
MORI_APART void mori_team_signal(const struct mori_link *link, enum mori_team team, uint64_t flags,
				 uint64_t value, struct mori_thread self)
{
	for (uint32_t i = self.index; i < mori_team_size(link, team); i += self.threads)
		mori_channel_signal(link, mori_team_peer(link, team, i),
				    flags + link->rank * sizeof(uint64_t), value);
}

/* A timeout names every rank of the team that has not set its entry of @flags. */
MORI_INLINE void mori_team_fail(const struct mori_link *link, enum mori_team team,
				MORI_GLOBAL uint64_t *flags, struct mori_fault fault)
{
	if (!mori_fail_claim(link, fault))
		return;
	MORI_NO_UNROLL
	for (uint32_t i = 0; fault.code == MORI_FAULT_TIMEOUT && i < mori_team_size(link, team);
	     i++) {
		uint32_t peer = mori_team_peer(link, team, i);

		if (!mori_flag_reached(mori_flag_load(&flags[peer]), fault.expected))
			mori_fail_add_missing(link, peer);
	}
	mori_wait_publish(link, fault);
}

/*
 * Waits until the entry of the team's rank number @index reaches the epoch of @value. At that epoch
 * it must carry the same payload. @since is from mori_block_waits_from(). False if this rank has
 * failed.
 */
MORI_INLINE bool mori_team_wait_one(const struct mori_block_ctx *ctx, const struct mori_link *link,
				    enum mori_team team, uint32_t index, uint64_t flags,
				    uint64_t value, enum mori_phase phase, uint64_t since)
{
	MORI_GLOBAL uint64_t *own = (MORI_GLOBAL uint64_t *)(link->heap + flags);
	uint32_t peer = mori_team_peer(link, team, index);
	struct mori_awaited awaited = { &own[peer], value >> 32 << 32, peer, phase, since != 0 };
	uint64_t seen, missed = 0;
	enum mori_arrival arrival = mori_poll_flag(link, &awaited, &seen, &missed);

	if (missed && peer != link->rank)
		mori_trace_wait(&ctx->tracer, phase, peer, since, missed);
	if (arrival == MORI_OVERDUE)
		mori_team_fail(link, team, own, mori_wait_fault(link, &awaited, seen));
	if (arrival != MORI_ARRIVED)
		return false;
	if (seen == value || seen >> 32 != value >> 32)
		return true;
	mori_fail(link,
		  (struct mori_fault){ MORI_FAULT_MISMATCH, phase, (int32_t)link->rank,
				       (int32_t)peer, (uint32_t)value, (uint32_t)seen },
		  true);
	return false;
}

/* The block waits for the whole team. Ends in a barrier. */
MORI_APART bool mori_team_wait(struct mori_block_ctx *ctx, const struct mori_link *link,
			       enum mori_team team, uint64_t flags, uint64_t value,
			       enum mori_phase phase, struct mori_thread self)
{
	uint64_t since = mori_block_waits_from(ctx);

	for (uint32_t i = self.index; i < mori_team_size(link, team); i += self.threads)
		if (!mori_team_wait_one(ctx, link, team, i, flags, value, phase, since))
			mori_block_fail(ctx);
	return mori_block_ok(ctx);
}

#endif
