/* How waves share rows. */
#ifndef MORI_KERNELS_EP_SHARE_H
#define MORI_KERNELS_EP_SHARE_H

#include "kernels/device/pack.h"
#include "kernels/ep/call.h"

/* Up to this many spans for each wave, a batch is one item for each. */
#define EP_FEW_SPANS 8
/* Blocks that draw from one counter of tickets, if there are enough counters. */
#define EP_TICKET_BLOCKS 16

/*
 * For one thread: cuts @tokens rows of @bytes, from @first on, for all blocks or this one @alone.
 * A wave lists a token's rows for each item, which takes time, so a large batch's parts have
 * @spans.
 */
MORI_INLINE struct ep_items ep_cut_rows(const struct ep_call *op, bool alone, uint32_t first,
					uint32_t tokens, uint32_t bytes, uint32_t spans)
{
	uint32_t span = op->kind == MORI_EP_KIND_COMBINE ? MORI_SUM_SPAN : MORI_COPY_SPAN;
	uint32_t waves = mori_waves(op->self), blocks = alone ? 1 : op->self.blocks;
	uint32_t row = mori_divide_up(bytes, span), parts = row, all;

	if (MORI_RARELY(waves * op->shape->fanout > EP_LISTED))
		waves = EP_LISTED / op->shape->fanout;
	all = waves * blocks;
	if (tokens * row <= all)
		spans = 1;
	else if (tokens <= all && tokens * row <= EP_FEW_SPANS * all)
		spans = mori_divide_up(row, all / tokens);
	if (spans > 1)
		parts = mori_divide_up(row, spans);
	return (struct ep_items){ first,
				  tokens,
				  parts,
				  MORI_MIN(spans, row) * span,
				  tokens * parts,
				  alone ? 0 : op->self.block,
				  blocks,
				  waves,
				  0,
				  0 };
}

/*
 * Has the waves draw tickets for their later items, once between two arrivals. Waves that go at
 * their own pace drift apart, and memory serves them less well.
 */
MORI_INLINE void ep_use_tickets(const struct ep_call *op, struct ep_items *items)
{
	if (ep_spans(op) || items->blocks == 1 || items->count <= 2 * items->waves * items->blocks)
		return;
	items->counters =
		MORI_MIN(MORI_MAX(items->blocks / EP_TICKET_BLOCKS, 1), MORI_EP_TICKET_COUNTERS);
	items->counter = items->block % items->counters;
}

/* A few items go to different blocks, and so use every processor. Many go block by block. */
MORI_INLINE uint32_t ep_first_item(const struct ep_call *op, const struct ep_items *items)
{
	uint32_t wave = mori_wave(op->self);

	if (wave >= items->waves)
		return items->count;
	return items->count < items->waves * items->blocks ? wave * items->blocks + items->block
							   : items->block * items->waves + wave;
}

/* A wave asks for its next item before it works on @item, which hides the wait for a ticket. */
MORI_INLINE uint32_t ep_ask_next(const struct ep_call *op, const struct ep_items *items,
				 uint32_t item)
{
	if (!items->counters || mori_lane(op->self))
		return item;
	return mori_take_ticket(ep_control(op)->tickets[items->counter]);
}

MORI_INLINE uint32_t ep_next_item(const struct ep_items *items, uint32_t asked)
{
	if (items->counters)
		asked = mori_lane_first(asked) * items->counters + items->counter;
	return asked + items->waves * items->blocks;
}

/* After a step that shared rows. True in the last block of this rank to arrive at @counter. */
MORI_INLINE bool ep_arrive(const struct ep_call *op, MORI_GLOBAL uint32_t *counter)
{
	if (!mori_block_arrive(&op->shared->ctx, counter, op->self))
		return false;
	EP_EACH(op, i, ep_spans(op) ? 0 : MORI_EP_TICKET_COUNTERS)
		ep_control(op)->tickets[i][0] = 0;
	return true;
}

/* All lanes call it. Gives the place in a list of @count for a lane that @adds, and counts it. */
MORI_INLINE uint32_t ep_append(const struct ep_call *op, bool adds, uint32_t *count)
{
	uint64_t lanes = mori_ballot(adds);
	uint32_t at =
		*count + __builtin_popcountll(lanes & ((UINT64_C(1) << mori_lane(op->self)) - 1));

	*count += __builtin_popcountll(lanes);
	return at;
}

#endif
