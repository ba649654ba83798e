/* Sending a chunk of records or sums to the other groups. Only put and signal reach the network. */
#ifndef MORI_KERNELS_EP_TRANSPORT_H
#define MORI_KERNELS_EP_TRANSPORT_H

#include "kernels/ep/wait.h"

/* What one group gets: a head, and then a row for each token that has an entry for that group. */
struct ep_parcel {
	uint64_t head_from, head_to, head_bytes;
	uint64_t rows_from, rows_to, row_bytes;
	MORI_GLOBAL const struct mori_ep_entry *entries;
	uint32_t tokens;
};

/* For any thread: puts those of the 32 tokens from @first on that @rank needs. */
MORI_INLINE void ep_put_word(const struct ep_call *op, uint32_t rank,
			     const struct ep_parcel *parcel, uint32_t first)
{
	uint32_t count = MORI_MIN(EP_WORD, parcel->tokens - first), needed = 0;
	uint64_t pitch = op->shape->group_fanout, at = first * parcel->row_bytes;

	if (!first)
		mori_channel_put(op->link, rank, parcel->head_to, parcel->head_from,
				 parcel->head_bytes);
	for (uint32_t i = 0; i < count; i++)
		needed |= (uint32_t)(parcel->entries[(first + i) * pitch].place != MORI_EP_NOWHERE)
			  << i;
	mori_channel_put_rows(op->link, rank, parcel->rows_to + at, parcel->rows_from + at,
			      parcel->row_bytes, needed);
}

/* The payload of the flag after the chunk that ends at @end; 0 if an earlier one was last. */
MORI_INLINE uint32_t ep_progress(uint32_t first, uint32_t end, uint32_t tokens)
{
	return end < tokens ? end : first < tokens || !first ? EP_ALL_TOKENS : 0;
}

/* Whether the thread's item of a chunk is a word that has tokens, or the head of an empty batch. */
MORI_INLINE bool ep_has_word(const struct ep_call *op, uint32_t rank, uint32_t first,
			     uint32_t tokens)
{
	return (first < tokens || !first) && !ep_is_mapped(op, rank) && !ep_is_silent(op, rank);
}

#endif
