/*
 * The one wait of dispatch and combine. A peer that is overdue is masked, or else fails the call.
 *
 * A late peer may itself be blocked on the rank at fault. So a blocked rank sends keepalives that
 * say where it waits. A peer that waits at an earlier point is given more time. One at a later
 * point has set its flag already, so the link is at fault, and it is given none.
 */
#ifndef MORI_KERNELS_EP_WAIT_H
#define MORI_KERNELS_EP_WAIT_H

#include "kernels/ep/mask.h"

/* As a count of tokens: the whole batch. */
#define EP_ALL_TOKENS (1u << 25)
/* Chunks are multiples of 32 tokens, so a flag that counts them has room for a slot's number. */
#define EP_PROGRESS_SHIFT 6
#define EP_SLOTS 2048
/* From a rank that passes flags on, for a rank that it has lost. */
#define EP_NOTHING ((EP_ALL_TOKENS << EP_PROGRESS_SHIFT) + EP_SLOTS - 1)

/* The low bits of a keepalive make it differ from the last. Above them is its position. */
#define EP_SERIAL_BITS 16
#define EP_CALL_SHIFT 48
/* Ages are in eighths of the timeout. */
#define EP_KEEPALIVE_AGE 8

/* The points of a call at which ranks wait. A flag is set after waits at earlier points only. */
enum ep_point {
	EP_ROOM,
	EP_ROUTERS,
	EP_READY,
	EP_COUNTS,
	EP_GRANTS,
	EP_FORWARD,
	EP_BETWEEN,
	EP_RELAY,
	EP_ARRIVED,
	EP_FREED
};

/* Each member of the team has @words flags in turn, which are the team's stride apart, or 1. */
struct ep_wait {
	enum ep_point point;
	enum mori_phase phase;
	struct ep_team team;
	uint32_t words;
	MORI_GLOBAL uint64_t *flags;
	uint64_t least;
};

/* Times are in units of about 2^-16 of the timeout, so that each takes one register. */
struct ep_timer {
	uint32_t checked;	    /* when they were last advanced, or 0 */
	uint32_t all, peer;	    /* spent on the whole wait, and on this peer */
	uint32_t excuse;	    /* left of what the peer's keepalives have earned */
	enum mori_peer_state state; /* at the last check, so its last flags have been read since */
};

MORI_INLINE uint64_t ep_position(const struct ep_call *op, const struct ep_wait *wait)
{
	MORI_GLOBAL const uint32_t *calls = ep_control(op)->calls;
	uint32_t tokens = (uint32_t)wait->least >> EP_PROGRESS_SHIFT;

	return (uint64_t)(calls[MORI_EP_KIND_DISPATCH] + calls[MORI_EP_KIND_COMBINE])
		       << EP_CALL_SHIFT |
	       ((uint64_t)wait->point << 28 | tokens) << EP_SERIAL_BITS;
}

/* The low half of @rank's last keepalive, and above it that keepalive's age. */
MORI_INLINE uint64_t ep_heard(const struct ep_call *op, uint32_t rank)
{
	uint32_t keepalive = mori_flag_load(&ep_flags(op, op->shape->flags.keepalives)[rank]);
	uint64_t heard = mori_flag_load(&ep_flags(op, op->shape->flags.heard)[rank]);

	return (uint32_t)heard == keepalive ? heard : keepalive;
}

/*
 * Of the threads that wait, the one at the earliest position gets to send. It also ages all peers'
 * keepalives, so that a thread which polls several frozen peers in turn waits one timeout in all.
 */
MORI_INLINE void ep_send_keepalive(const struct ep_call *op, uint64_t position, uint64_t now)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op);
	uint64_t time = mori_flag_load(&control->keepalive_time);
	uint64_t last = mori_flag_load(&control->keepalive), serials = (1 << EP_SERIAL_BITS) - 1;
	int64_t eighth = op->link->timeout / 8, ahead = position - (last & ~serials);
	int64_t period = ahead < 0 ? 0 : ahead ? 2 * eighth : eighth;
	uint64_t eighths =
		((int64_t)(now - time) >= eighth) + ((int64_t)(now - time) >= 2 * eighth);

	if ((int64_t)(now - time) < period ||
	    mori_atomic_compare_swap(&control->keepalive_time, time, now) != time)
		return;
	last = position | ((last + 1) & serials);
	mori_flag_store(&control->keepalive, last);
	MORI_NO_UNROLL
	for (uint32_t rank = 0; rank < op->shape->ranks; rank++) {
		uint64_t heard = ep_heard(op, rank);

		if (heard >> 32 < EP_KEEPALIVE_AGE)
			mori_flag_store(&ep_flags(op, op->shape->flags.heard)[rank],
					heard + (eighths << 32));
		if (ep_is_neighbour(op, rank) && !ep_is_silent(op, rank))
			ep_signal(op, rank, op->shape->flags.keepalives, last, true);
	}
}

/* Time that this rank itself spent stopped is not held against its peers. */
MORI_INLINE bool ep_is_overdue(const struct ep_call *op, const struct ep_wait *wait,
			       struct ep_timer *timer, uint32_t writer)
{
	uint32_t shift = 48 - __builtin_clzll(op->link->timeout | 1 << 15);
	uint64_t clock = mori_clock(), position = ep_position(op, wait);
	uint64_t keepalive = mori_flag_load(&ep_flags(op, op->shape->flags.keepalives)[writer]);
	uint32_t timeout = op->link->timeout >> shift, now = clock >> shift | 1;
	uint32_t passed = timer->checked ? MORI_MIN(now - timer->checked, timeout / 4 + 1) : 0;
	uint32_t longest = timeout + (ep_masks(op) ? MORI_EP_EXTENSIONS * timeout : timeout / 2);
	uint32_t age = MORI_MIN(ep_heard(op, writer) >> 32, EP_KEEPALIVE_AGE);
	bool is_earlier = keepalive && position - keepalive - 1 < UINT64_C(3) << EP_CALL_SHIFT;

	timer->checked = now;
	timer->all += passed;
	timer->peer += passed;
	timer->excuse -= MORI_MIN(timer->excuse, passed);
	/* This rank's other blocks have their own deadlines, and name the peer that is at fault. */
	if (wait->point == EP_ROUTERS || writer == op->link->rank)
		return timer->peer > (ep_masks(op) ? op->shape->ranks : 2) * longest;
	/* It outlasts that keepalive, since a block that waits further on may send the next. */
	if (is_earlier)
		timer->excuse = MORI_MAX(timer->excuse, timeout - age * timeout / EP_KEEPALIVE_AGE);
	if (timer->all > timeout / 8)
		ep_send_keepalive(op, position, clock);
	return timer->all > timeout && (!timer->excuse || timer->peer > longest);
}

/*
 * A flag's writer may be one call ahead; further off, the flag is old and the count has wrapped.
 * The count then skips 0, so a flag that was never written is never taken for set.
 */
MORI_INLINE bool ep_has_reached(uint64_t flag, uint64_t least)
{
	return flag - least < UINT64_C(3) << 32 && flag >> 32;
}

MORI_INLINE enum mori_peer_state ep_peer_state(const struct ep_call *op, uint32_t rank)
{
	if (ep_spans(op))
		return mori_peer_state(op->link, rank);
	if (!mori_rank_set_poll(&op->link->report->ended, rank))
		return MORI_PEER_UP;
	mori_acquire();
	return MORI_PEER_ENDED;
}

MORI_INLINE void ep_fail_wait(const struct ep_call *op, const struct ep_wait *wait, uint32_t writer,
			      bool lost, uint64_t seen)
{
	const struct mori_link *link = op->link;
	bool late = !lost ||
		    (ep_spans(op) && mori_rank_set_poll(&mori_port_of(link)->status->late, writer));
	struct mori_fault fault = { late ? MORI_FAULT_TIMEOUT : MORI_FAULT_LOST,
				    wait->phase,
				    (int32_t)link->rank,
				    (int32_t)writer,
				    wait->least >> 32,
				    seen >> 32 };

	if (!mori_fail_claim(link, fault))
		return;
	MORI_NO_UNROLL
	for (uint32_t i = 0; wait->point != EP_ROUTERS && i < wait->team.count; i++) {
		uint32_t offset = i * wait->team.stride, rank = wait->team.first + offset;
		uint64_t flag = mori_flag_load(&wait->flags[offset * wait->words]);

		if (late ? ep_is_neighbour(op, rank) && !ep_has_reached(flag, wait->least)
			 : ep_peer_state(op, rank) != MORI_PEER_UP)
			mori_fail_add_missing(link, rank);
	}
	mori_fail_publish(link, fault, !ep_masks(op));
}

/* Once in many polls of a flag. False if its @writer is masked, or the block has failed. */
MORI_APART bool ep_keep_waiting(const struct ep_call *op, const struct ep_wait *wait,
				struct ep_timer *timer, uint32_t writer, uint64_t seen)
{
	bool may_mask = ep_masks(op) && wait->point != EP_ROUTERS && writer != op->link->rank;
	enum mori_peer_state state = timer->state;

	if (may_mask)
		ep_take_notice(op, writer, 0);
	if (may_mask && ep_is_silent(op, writer))
		return false;
	if (!ep_masks(op))
		mori_check_notice(op->link);
	if (!mori_word_load(&ep_control(op)->sync.failed)) {
		timer->state = ep_peer_state(op, writer);
		if (state == MORI_PEER_UP && !ep_is_overdue(op, wait, timer, writer))
			return true;
		if (may_mask) {
			ep_mask_rank(op, writer, state == MORI_PEER_ENDED ? EP_ENDED : EP_CUT_OFF);
			return false;
		}
		ep_fail_wait(op, wait, writer, state != MORI_PEER_UP, seen);
	}
	mori_block_fail(&op->shared->ctx);
	return false;
}

MORI_INLINE uint32_t ep_rank_of_flag(const struct ep_wait *wait, uint32_t i)
{
	/* So that no poll that succeeds pays for this division. */
	MORI_KEEP_HERE(i);
	return wait->team.first + i / wait->words * wait->team.stride;
}

MORI_INLINE uint32_t ep_usual_writer(const struct ep_call *op, const struct ep_wait *wait,
				     uint32_t rank)
{
	bool relayed = wait->point == EP_ARRIVED && op->kind == MORI_EP_KIND_DISPATCH;

	return relayed ? ep_holder(op, rank) : rank;
}

/* Gives flag @i's payload, or 0. Unless 0, @missed becomes the time of the last failed poll. */
MORI_INLINE uint32_t ep_poll(const struct ep_call *op, const struct ep_wait *wait,
			     struct ep_timer *timer, uint32_t i, uint64_t *missed)
{
	MORI_GLOBAL uint64_t *flag = &wait->flags[i * MORI_MAX(wait->team.stride, 1)];
	uint32_t via = MORI_EP_NOWHERE;

	if (MORI_RARELY(op->mask_changes)) {
		uint32_t rank = ep_rank_of_flag(wait, i), usual = ep_usual_writer(op, wait, rank);

		if (ep_is_silent(op, rank) || ep_is_silent(op, usual)) {
			via = wait->point == EP_ARRIVED ? ep_detour_from(op, op->kind, rank) : via;
			if (via == MORI_EP_NOWHERE)
				return 0;
			flag += MORI_EP_DETOUR * op->shape->ranks;
		}
	}
	timer->peer = timer->excuse = 0;
	timer->state = MORI_PEER_UP;
	/* A peer's last flag may come just before the news of its end, so one more poll follows. */
	for (uint32_t polls = 1, waiting = 1;; polls++) {
		uint64_t seen = mori_flag_load(flag);
		uint32_t rank;

		if (ep_has_reached(seen, wait->least)) {
			mori_acquire();
			if (!ep_spans(op) || wait->point != EP_ARRIVED ||
			    (uint32_t)seen != EP_NOTHING)
				return seen;
			ep_mask_rank(op, ep_rank_of_flag(wait, i),
				     via == MORI_EP_NOWHERE ? EP_CUT_OFF : EP_NO_DETOUR);
			return 0;
		}
		if (!waiting)
			return 0;
		if (MORI_RARELY(*missed))
			*missed = mori_clock();
		mori_pause(polls);
		if (!MORI_RARELY(polls % MORI_POLLS_PER_CHECK == 0))
			continue;
		if (ep_spans(op))
			mori_channel_progress(op->link, polls);
		rank = ep_rank_of_flag(wait, i);
		waiting = (via != MORI_EP_NOWHERE || !ep_is_silent(op, rank)) &&
			  ep_keep_waiting(op, wait, timer,
					  via != MORI_EP_NOWHERE ? via
								 : ep_usual_writer(op, wait, rank),
					  seen);
	}
}

/*
 * The block waits for a team's flags, and keeps their @payloads unless that is NULL. Those of a
 * masked rank are 0. False if this rank has failed. Ends in a barrier.
 */
MORI_INLINE bool ep_await(const struct ep_call *given, struct ep_wait wait, uint32_t *payloads)
{
	struct ep_call call = *given, *op = &call;
	struct mori_block_ctx *ctx = &op->shared->ctx;
	uint64_t since = MORI_RARELY(op->traces) ? mori_block_waits_from(ctx) : 0;
	struct ep_timer timer = { 0 };

	MORI_KEEP_HERE(op->self.index);
	EP_EACH(op, i, wait.team.count * wait.words) {
		bool has_flag = wait.point != EP_ROOM || ep_is_neighbour(op, i);
		uint64_t missed = since;
		uint32_t payload = has_flag ? ep_poll(op, &wait, &timer, i, &missed) : 0;

		if (payloads)
			payloads[i] = payload;
		if (MORI_RARELY(missed != since) && i % wait.words == 0 &&
		    ep_rank_of_flag(&wait, i) != op->link->rank)
			mori_trace_wait(&ctx->tracer, wait.phase, ep_rank_of_flag(&wait, i), since,
					missed);
	}
	/* Else AMD's compiler waits for a rare path's last load amid the rows' loads. */
	mori_loads_end();
	return mori_block_ok(ctx);
}

/* Waits for @words flags from each of a team, in an array that is indexed by its members. */
MORI_INLINE bool ep_await_words(const struct ep_call *op, enum ep_point point,
				enum mori_phase phase, struct ep_team team, uint64_t array,
				uint32_t words)
{
	struct ep_wait wait = { point, phase, team, words, ep_flags(op, array), ep_flag(op, 0) };

	return ep_await(op, wait, point == EP_ROUTERS ? 0 : op->shared->payloads);
}

/* Waits until each of a team has freed call number @epoch, so that what it read may be written. */
MORI_INLINE bool ep_await_freed(const struct ep_call *op, enum ep_point point,
				enum mori_phase phase, struct ep_team team, uint32_t epoch)
{
	MORI_GLOBAL uint64_t *flags = ep_flags(op, op->shape->flags.freed[op->kind]) + team.first;
	struct ep_wait wait = { point, phase, team, 1, flags, mori_flag(epoch, 0) };

	return !epoch || ep_await(op, wait, 0);
}

/* Waits until the tokens before @end, or their sums, have arrived from each of a team. */
MORI_INLINE bool ep_await_tokens(const struct ep_call *op, enum ep_point point,
				 enum mori_phase phase, struct ep_team team, uint32_t end)
{
	uint32_t first = team.first + (point == EP_BETWEEN) * MORI_EP_BETWEEN * op->shape->ranks;
	MORI_GLOBAL uint64_t *flags = ep_flags(op, op->shape->flags.arrived[op->kind]) + first;
	struct ep_wait wait = {
		point, phase, team, 1, flags, ep_flag(op, end << EP_PROGRESS_SHIFT)
	};

	return ep_await(op, wait, op->shared->tile);
}

#endif
