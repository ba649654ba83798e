/*
 * The one wait of dispatch and combine. A peer that is overdue is masked, or else fails the call.
 *
 * A late peer may itself be blocked on the rank at fault. So a blocked rank sends keepalives that
 * say where it waits. A peer that waits at an earlier point is given more time. One at a later
 * point has set its flag already, so the link is at fault, and it is given none.
 *
 * A GPU inlines everything, and with the network this is long. So a call is a series of steps, and
 * a kernel that spans nodes loops over them, with one wait for all those that ask for it.
 */
#ifndef MORI_KERNELS_EP_WAIT_H
#define MORI_KERNELS_EP_WAIT_H

#include "kernels/ep/mask.h"

/* Added to a step that has to wait first. */
#define EP_WAITS 0x100

/* The low bits of a keepalive make it differ from the last. Above them is its position. */
#define EP_SERIAL_BITS 16
#define EP_CALL_SHIFT 48
/* Ages are in eighths of the timeout. */
#define EP_KEEPALIVE_AGE 8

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
	uint64_t tokens =
		wait->point == EP_RELAY || wait->point == EP_LANDED ? (uint32_t)wait->least : 0;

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
			ep_signal_urgent(op, rank,
					 op->shape->flags.keepalives +
						 op->link->rank * sizeof(uint64_t),
					 last);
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
	bool is_earlier = keepalive && position - keepalive - 1 < UINT64_C(2) << EP_CALL_SHIFT;

	timer->checked = now;
	timer->all += passed;
	timer->peer += passed;
	timer->excuse -= MORI_MIN(timer->excuse, passed);
	/* This rank's other blocks have their own deadlines, and name the peer that is at fault. */
	if (writer == op->link->rank)
		return timer->peer > (ep_masks(op) ? op->shape->ranks : 2) * longest;
	/* It outlasts that keepalive, since a block that waits further on may send the next. */
	if (is_earlier)
		timer->excuse = MORI_MAX(timer->excuse, timeout - age * timeout / EP_KEEPALIVE_AGE);
	if (timer->all > timeout / 8)
		ep_send_keepalive(op, position, clock);
	return timer->all > timeout && (!timer->excuse || timer->peer > longest);
}

/* A flag's writer may be one call ahead. Further off, the flag is old and the count has wrapped. */
MORI_INLINE bool ep_has_reached(uint64_t flag, uint64_t least)
{
	return flag - least < UINT64_C(2) << 32;
}

MORI_INLINE bool ep_is_relayed(const struct ep_wait *wait)
{
	return wait->point == EP_COUNTS || wait->point == EP_LANDED;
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
	for (uint32_t i = 0; i < wait->team.count; i++) {
		uint32_t rank = ep_rank_of(wait->team, i);

		if (late ? ep_is_neighbour(op, rank) &&
				    !ep_has_reached(
					    mori_flag_load(
						    &wait->flags[i * wait->words * wait->pitch]),
					    wait->least)
			 : ep_peer_state(op, rank) != MORI_PEER_UP)
			mori_fail_add_missing(link, rank);
	}
	mori_fail_publish(link, fault, !ep_masks(op));
}

/* Once in many polls of @rank's flag. False if it is masked, or the block has failed. */
MORI_APART bool ep_keep_waiting(const struct ep_call *op, const struct ep_wait *wait,
				struct ep_timer *timer, uint32_t rank, uint64_t seen)
{
	uint32_t writer = ep_is_relayed(wait) ? ep_holder(op, rank) : rank;
	enum mori_peer_state state = timer->state;
	bool masks = ep_masks(op);

	MORI_NO_UNROLL
	for (uint32_t i = 0; masks && i < 2; i++)
		ep_take_notices(op, i ? writer : rank);
	if (ep_is_silent(op, rank) || ep_is_silent(op, writer))
		return false;
	if (!masks)
		mori_check_notice(op->link);
	if (!mori_word_load(&ep_control(op)->sync.failed)) {
		timer->state = ep_peer_state(op, writer);
		if (state == MORI_PEER_UP && !ep_is_overdue(op, wait, timer, writer))
			return true;
		if (masks && writer != op->link->rank) {
			ep_mask_rank(op, writer,
				     (state == MORI_PEER_ENDED ? EP_ENDED : EP_CUT_OFF) |
					     EP_SILENT);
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
	return ep_rank_of(wait->team, i / wait->words);
}

/* Gives flag @i's payload, or 0. Unless 0, @missed becomes the time of the last failed poll. */
MORI_INLINE uint32_t ep_poll(const struct ep_call *op, const struct ep_wait *wait,
			     struct ep_timer *timer, uint32_t i, uint64_t *missed)
{
	MORI_GLOBAL uint64_t *flag = &wait->flags[i * wait->pitch];

	timer->peer = timer->excuse = 0;
	timer->state = MORI_PEER_UP;
	/* A peer's last flag may come just before the news of its end, so one more poll follows. */
	for (uint32_t polls = 1, waiting = 1;; polls++) {
		uint64_t seen = mori_flag_load(flag);

		if (ep_has_reached(seen, wait->least)) {
			mori_acquire();
			return seen;
		}
		if (!waiting) {
			mori_shared_or(&op->shared->gave_up, 1);
			return 0;
		}
		if (MORI_RARELY(*missed))
			*missed = mori_clock();
		mori_pause(polls);
		if (MORI_RARELY(polls % MORI_POLLS_PER_CHECK == 0)) {
			if (ep_spans(op))
				mori_channel_progress(op->link, polls);
			waiting = ep_keep_waiting(op, wait, timer, ep_rank_of_flag(wait, i), seen);
		}
	}
}

/* Whether flag @i will not be set, since its rank is masked, or has no part in this wait. */
MORI_INLINE bool ep_is_excused(const struct ep_call *op, const struct ep_wait *wait, uint32_t i)
{
	uint32_t rank;

	if (ep_spans(op) && wait->point == EP_ROOM && !ep_is_neighbour(op, i))
		return true;
	if (!MORI_RARELY(op->mask_changes))
		return false;
	rank = ep_rank_of_flag(wait, i);
	return ep_is_silent(op, rank) || ep_is_silent(op, ep_holder(op, rank));
}

/* The block waits for a team's flags. False if the rank has failed. Ends in a barrier. */
MORI_INLINE bool ep_await(const struct ep_call *op, const struct ep_wait *wait, uint32_t *payloads)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	uint64_t since = MORI_RARELY(op->traces) ? mori_block_waits_from(ctx) : 0;
	struct ep_timer timer = { 0 };

	EP_EACH(op, i, wait->team.count * wait->words) {
		uint64_t missed = since;
		uint32_t payload =
			ep_is_excused(op, wait, i) ? 0 : ep_poll(op, wait, &timer, i, &missed);

		if (wait->payloads != MORI_EP_NOWHERE)
			payloads[wait->payloads + i] = payload;
		if (MORI_RARELY(missed != since) && i % wait->words == 0 &&
		    ep_rank_of_flag(wait, i) != op->link->rank)
			mori_trace_wait(&ctx->tracer, wait->phase, ep_rank_of_flag(wait, i), since,
					missed);
	}
	/* Else AMD's compiler waits for a rare path's last load amid the rows' loads. */
	mori_loads_end();
	return mori_block_ok(ctx);
}

/* ep_await() for a step. With the network's code, no registers are left to hold @wait. */
MORI_INLINE bool ep_await_step(const struct ep_call *op, struct ep_wait wait, uint32_t *payloads)
{
	if (!ep_spans(op))
		return ep_await(op, &wait, payloads);
	if (op->self.index == 0)
		op->shared->wait = wait;
	mori_block_sync();
	return ep_await(op, &op->shared->wait, payloads);
}

/* A wait for one flag from each of a team, in an array that is indexed by rank. */
MORI_INLINE struct ep_wait ep_wait_for(const struct ep_call *op, enum ep_point point,
				       enum mori_phase phase, struct ep_team team, uint64_t array,
				       uint64_t least)
{
	return (struct ep_wait){ point,
				 phase,
				 team,
				 team.stride,
				 1,
				 MORI_EP_NOWHERE,
				 ep_flags(op, array) + team.first,
				 least };
}

/* A wait for @words flags from each of a team, in an array that is indexed by its members. */
MORI_INLINE struct ep_wait ep_wait_for_words(const struct ep_call *op, enum ep_point point,
					     enum mori_phase phase, struct ep_team team,
					     uint64_t array, uint32_t words)
{
	return (struct ep_wait){ point,		phase, team, 1, words, 0, ep_flags(op, array),
				 ep_flag(op, 0) };
}

/* Until every neighbour has freed the last call, nothing that it reads may be written again. */
MORI_INLINE struct ep_wait ep_wait_for_room(const struct ep_call *op, enum mori_phase phase)
{
	return ep_wait_for(op, EP_ROOM, phase, ep_job(op), op->shape->flags.freed[op->kind],
			   mori_flag(op->shared->ctx.epoch - 1, 0));
}

MORI_INLINE bool ep_has_room(const struct ep_call *op)
{
	return op->shared->freed == op->shared->ctx.epoch - 1;
}

MORI_INLINE struct ep_wait ep_wait_for_group(const struct ep_call *op, enum mori_phase phase)
{
	return ep_wait_for(op, EP_FREED, phase, ep_group(op), op->shape->flags.freed[op->kind],
			   ep_flag(op, 0));
}

/* Tells the group that this rank has done with the call. @publish is for rows that it pushed. */
MORI_INLINE void ep_free_group(const struct ep_call *op, bool publish)
{
	EP_EACH(op, i, op->shape->group_ranks) {
		uint32_t rank = ep_rank_of(ep_group(op), i);
		MORI_GLOBAL uint64_t *flag =
			ep_flags_on(op, rank, op->shape->flags.freed[op->kind]) + op->link->rank;

		if (publish)
			mori_flag_publish(flag, ep_flag(op, 0));
		else if (!ep_is_silent(op, rank))
			mori_flag_store(flag, ep_flag(op, 0));
	}
}

/* The end of a call, for its last block, which has waited for its group if @group_freed. */
MORI_INLINE void ep_end(const struct ep_call *op, bool ok, bool group_freed)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t epoch = op->shared->ctx.epoch;
	uint64_t freed = shape->flags.freed[op->kind];

	EP_EACH(op, turn, ok ? ep_groups(op) - 1 : 0) {
		uint32_t rank = ep_rank_of(ep_rail(op), ep_other_group(op, turn));

		if (!ep_is_silent(op, rank))
			mori_channel_signal_urgent(op->link, rank,
						   freed + op->link->rank * sizeof(uint64_t),
						   ep_flag(op, 0));
	}
	if (op->self.index)
		return;
	ep_control(op)->calls[op->kind] = epoch;
	/* Otherwise the count before, so that no old one can be mistaken once the count wraps. */
	ep_control(op)->freed[op->kind] = epoch - !(group_freed && !ep_spans(op));
	if (ep_spans(op) && !ok && !ep_masks(op))
		mori_net_spread_fault(op->link);
}

#endif
