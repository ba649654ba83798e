/*
 * What every wait is made of: flags, a deadline, and failing so that the host and peers learn why.
 *
 * A flag has one writer and is never cleared. Its high half counts that writer's calls, and its low
 * half carries a payload.
 */
#ifndef MORI_KERNELS_COMM_WAIT_H
#define MORI_KERNELS_COMM_WAIT_H

#include "kernels/trace.h"

/* The clock and the failure flags are read once in this many polls. */
#define MORI_POLLS_PER_CHECK 128

/* A block's state in shared memory during a collective call. */
struct mori_block_ctx {
	uint32_t epoch;	 /* the number of this call, from 1 */
	uint32_t failed; /* read it through mori_block_ok() */
	uint32_t last;
	uint32_t traces_waits; /* this block traces its waits on behalf of the rank */
	struct mori_tracer tracer;
};

MORI_INLINE uint64_t mori_flag(uint32_t epoch, uint32_t number)
{
	return (uint64_t)epoch << 32 | number;
}

/* By difference, so that the count may wrap. */
MORI_INLINE bool mori_flag_reached(uint64_t flag, uint32_t epoch)
{
	return (int32_t)((uint32_t)(flag >> 32) - epoch) >= 0;
}

MORI_INLINE MORI_GLOBAL struct mori_sync *mori_sync_of(const struct mori_link *link)
{
	return (MORI_GLOBAL struct mori_sync *)(link->heap + link->sync);
}

MORI_INLINE uint64_t mori_notice_of(struct mori_fault fault)
{
	return fault.code | fault.phase << 8 | (uint32_t)fault.finder << 16 |
	       (uint64_t)(uint32_t)fault.peer << 32;
}

/* One poll of a set that another thread changes. */
MORI_INLINE bool mori_rank_set_poll(MORI_GLOBAL struct mori_rank_set *set, uint32_t rank)
{
	return mori_flag_load(&set->words[rank / 64]) & mori_rank_bit(rank);
}

/*
 * The first half of mori_fail(). True for the one thread that records this rank's first fault. That
 * thread may add to the report's missing ranks, and must then call mori_fail_publish().
 */
MORI_INLINE bool mori_fail_claim(const struct mori_link *link, struct mori_fault fault)
{
	MORI_GLOBAL struct mori_fault_report *report = link->report;
	uint32_t peer = fault.peer;

	if (!mori_claim(&mori_sync_of(link)->failed))
		return false;
	report->fault.code = fault.code;
	report->fault.phase = fault.phase;
	report->fault.finder = fault.finder;
	report->fault.peer = fault.peer;
	report->fault.expected = fault.expected;
	report->fault.seen = fault.seen;
	MORI_NO_UNROLL
	for (uint32_t i = 0; i * 64 < link->ranks; i++)
		report->missing.words[i] = i == peer / 64 ? mori_rank_bit(peer) : 0;
	return true;
}

MORI_INLINE void mori_fail_add_missing(const struct mori_link *link, uint32_t rank)
{
	link->report->missing.words[rank / 64] |= mori_rank_bit(rank);
}

MORI_INLINE void mori_fail_publish(const struct mori_link *link, struct mori_fault fault,
				   bool notify_peers)
{
	uint64_t notice = mori_notice_of(fault);

	mori_flag_publish(&link->report->filled, 1);
	MORI_NO_UNROLL
	for (uint32_t peer = 0; notify_peers && peer < link->ranks; peer++)
		if (link->peers[peer])
			mori_flag_store(
				&((MORI_GLOBAL struct mori_sync *)(link->peers[peer] + link->sync))
					 ->notice,
				notice);
}

/*
 * Records this rank's first fault. With @notify_peers, the mapped peers fail at once and name the
 * same cause. Otherwise they would time out later and name this rank.
 */
MORI_INLINE void mori_fail(const struct mori_link *link, struct mori_fault fault, bool notify_peers)
{
	if (mori_fail_claim(link, fault))
		mori_fail_publish(link, fault, notify_peers);
}

/* Adopts a peer's fault as this rank's own. Returns whether there was one. */
MORI_INLINE bool mori_check_notice(const struct mori_link *link)
{
	uint64_t notice = mori_flag_load(&mori_sync_of(link)->notice);

	if (notice)
		mori_fail(link,
			  (struct mori_fault){ .code = notice & 0xff,
					       .phase = notice >> 8 & 0xff,
					       .finder = notice >> 16 & 0xffff,
					       .peer = (int32_t)(notice >> 32) },
			  false);
	return notice;
}

enum mori_wait_state {
	MORI_KEEP_WAITING,
	MORI_ALREADY_FAILED,
	MORI_TIMED_OUT
};

/* Pauses after poll number @polls, counted from 1, and checks the timeout. @start begins as 0. */
MORI_INLINE enum mori_wait_state mori_backoff(const struct mori_link *link, uint32_t polls,
					      uint64_t *start)
{
	uint64_t now;

	mori_pause(polls);
	if (polls % MORI_POLLS_PER_CHECK)
		return MORI_KEEP_WAITING;
	mori_check_notice(link);
	if (mori_word_load(&mori_sync_of(link)->failed))
		return MORI_ALREADY_FAILED;
	now = mori_clock();
	if (!*start)
		*start = now;
	return now - *start > link->timeout ? MORI_TIMED_OUT : MORI_KEEP_WAITING;
}

/* When this block's waits begin, or 0 if they do not go in a trace. */
MORI_INLINE uint64_t mori_block_waits_from(const struct mori_block_ctx *ctx)
{
	return mori_trace_is_on(&ctx->tracer) && ctx->traces_waits ? mori_clock() : 0;
}

/* @calls counts the finished calls of this kind. A barrier must follow. */
MORI_INLINE void mori_block_start(struct mori_block_ctx *ctx, const struct mori_link *link,
				  MORI_GLOBAL const uint32_t *calls, struct mori_thread self)
{
	/* The last thread's loads go out beside the first wave's, not after them. */
	if (self.index == self.threads - 1) {
		uint32_t done = *calls, failed = mori_word_load(&mori_sync_of(link)->failed);

		mori_trace_load(&ctx->tracer, link);
		ctx->failed = failed;
		ctx->epoch = done + 1;
		ctx->traces_waits = self.block == 0;
	}
}

MORI_INLINE void mori_block_fail(struct mori_block_ctx *ctx)
{
	mori_shared_or(&ctx->failed, 1);
}

/* A barrier that gives every thread of the block the same answer. */
MORI_INLINE bool mori_block_ok(struct mori_block_ctx *ctx)
{
	bool ok;

	mori_block_sync();
	ok = !ctx->failed;
	mori_block_sync();
	return ok;
}

/*
 * True in the last block of this rank to arrive, which then sees all blocks' stores and failures.
 * The counter's high half counts the failed blocks.
 */
MORI_INLINE bool mori_block_arrive(struct mori_block_ctx *ctx, MORI_GLOBAL uint32_t *arrived,
				   struct mori_thread self)
{
	mori_wave_drain();
	mori_block_sync();
	if (self.index == 0) {
		uint32_t before = mori_arrive(arrived, ctx->failed << 16 | 1);

		ctx->traces_waits = ctx->last = (before & 0xffff) == self.blocks - 1;
		ctx->failed |= before >> 16 != 0;
		if (ctx->last)
			*arrived = 0;
	}
	mori_block_sync();
	return ctx->last;
}

#endif
