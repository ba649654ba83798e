/* How waves share rows. An item is one part of one token's row. */
#ifndef MORI_KERNELS_EP_SHARE_H
#define MORI_KERNELS_EP_SHARE_H

#include "kernels/ep/call.h"

/* Up to this many spans for each wave, a batch is one item for each. */
#define EP_FEW_SPANS 8
/* Blocks that draw from one counter of tickets, if there are enough counters. */
#define EP_TICKET_BLOCKS 16

struct ep_items {
	uint32_t parts, part_bytes;
	uint32_t count;
	uint32_t waves; /* of all blocks */
	bool tickets;
};

/*
 * Cuts @tokens rows of @bytes for @waves of each block. A wave lists a token's places for each
 * item, which takes time, so a part of a large batch has @spans of @span_bytes.
 */
MORI_INLINE struct ep_items ep_cut_rows(const struct ep_call *op, uint32_t tokens, uint32_t bytes,
					uint32_t waves, uint32_t span_bytes, uint32_t spans)
{
	uint32_t all = waves * op->self.blocks, row = mori_divide_up(bytes, span_bytes),
		 parts = row;

	if (tokens * row <= all)
		spans = 1;
	else if (tokens <= all && tokens * row <= EP_FEW_SPANS * all)
		spans = mori_divide_up(row, all / tokens);
	if (spans > 1)
		parts = mori_divide_up(row, spans);
	return (struct ep_items){ parts, MORI_MIN(spans, row) * span_bytes, tokens * parts, all,
				  false };
}

/* A few items go to different blocks, and so use every processor. Many go block by block. */
MORI_INLINE uint32_t ep_first_item(const struct ep_call *op, const struct ep_items *items,
				   uint32_t waves)
{
	uint32_t wave = mori_wave(op->self);

	if (wave >= waves)
		return items->count;
	return items->count < items->waves ? wave * op->self.blocks + op->self.block
					   : op->self.block * waves + wave;
}

/*
 * Has the waves draw tickets for their later items, once in a kernel. Waves that go at their own
 * pace drift apart, and memory serves them less well.
 */
MORI_INLINE void ep_use_tickets(struct ep_items *items)
{
	items->tickets = items->waves > 1 && items->count > 2 * items->waves;
}

/* Blocks draw from a counter each in turn, so that no one counter holds them all up. */
MORI_INLINE uint32_t ep_ticket_shift(const struct ep_call *op)
{
	uint32_t blocks = op->self.blocks;

	return (blocks >= 2 * EP_TICKET_BLOCKS) + (blocks >= 4 * EP_TICKET_BLOCKS) +
	       (blocks >= 8 * EP_TICKET_BLOCKS);
}

/* A wave asks for its next item before it works on @item, which hides the wait for a ticket. */
MORI_INLINE uint32_t ep_ask_next(const struct ep_call *op, const struct ep_items *items,
				 uint32_t item)
{
	if (!items->tickets)
		return item;
	if (mori_lane(op->self))
		return 0;
	return mori_take_ticket(
		ep_control(op)->tickets[op->self.block % (1u << ep_ticket_shift(op))]);
}

MORI_INLINE uint32_t ep_next_item(const struct ep_call *op, const struct ep_items *items,
				  uint32_t asked)
{
	uint32_t shift = ep_ticket_shift(op);

	if (!items->tickets)
		return asked + items->waves;
	return items->waves + (mori_lane_first(asked) << shift) + op->self.block % (1u << shift);
}

/* For the last block to arrive. */
MORI_INLINE void ep_reset_tickets(const struct ep_call *op)
{
	EP_EACH(op, counter, MORI_EP_TICKET_COUNTERS)
		ep_control(op)->tickets[counter][0] = 0;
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
