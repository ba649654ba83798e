/* Slots, and sending a chunk of a batch or of sums. Only put and signal reach the network. */
#ifndef MORI_KERNELS_EP_TRANSPORT_H
#define MORI_KERNELS_EP_TRANSPORT_H

#include "kernels/ep/wait.h"

#define EP_MIN_CHUNK 128
/* Tokens that one put can choose among. */
#define EP_WORD 32

/* The tokens in each chunk of a batch: whole words. Each chunk is followed by a flag. */
MORI_INLINE uint32_t ep_chunk_tokens(const struct ep_call *op, uint32_t tokens)
{
	uint32_t chunk = tokens <= op->shape->latency_tokens
				 ? op->shape->latency_tokens
				 : mori_divide_up(tokens, MORI_EP_MAX_CHUNKS);

	return ep_spans(op) ? mori_divide_up(MORI_MAX(chunk, EP_MIN_CHUNK), EP_WORD) * EP_WORD
			    : EP_ALL_TOKENS;
}

/* The payload of a flag that follows the first @end of @tokens, which are in @slot. */
MORI_INLINE uint32_t ep_progress(uint32_t end, uint32_t tokens, uint32_t slot)
{
	return ((end < tokens ? end : EP_ALL_TOKENS) << EP_PROGRESS_SHIFT) + slot;
}

/* The heap offset of a batch in dispatch, and of a batch's sums in combine. */
MORI_INLINE uint64_t ep_slot(const struct ep_call *op, uint32_t slot)
{
	struct mori_ep_slots slots = op->kind ? op->shape->sums : op->shape->batches;

	return slots.start + slot * slots.bytes;
}

/* A batch's header words, which its entries follow. */
MORI_INLINE MORI_GLOBAL uint32_t *ep_header(const struct ep_call *op, MORI_GLOBAL char *batch)
{
	return (MORI_GLOBAL uint32_t *)(batch + op->shape->header);
}

MORI_INLINE MORI_GLOBAL struct mori_ep_entry *ep_batch_entries(const struct ep_call *op,
							       MORI_GLOBAL char *batch)
{
	return (MORI_GLOBAL struct mori_ep_entry *)(ep_header(op, batch) + MORI_EP_HEADER_WORDS);
}

/* Whether any of a token's @entries is for @group. */
MORI_INLINE bool ep_is_for(const struct ep_call *op,
			   MORI_GLOBAL const struct mori_ep_entry *entries, uint32_t group)
{
	uint32_t places = op->shape->group_ranks * op->shape->buckets << op->shape->token_bits;
	bool any = false;

	for (uint32_t i = 0; i < op->shape->fanout; i++)
		any |= entries[i].place - group * places < places;
	return any;
}

/* What goes between this rank and a rank of its rail: a head, and a row for some of the tokens. */
struct ep_parcel {
	uint32_t rank;	   /* NOWHERE if it is masked, or a spare is not in use */
	uint32_t from, to; /* slots */
	bool refused;	   /* a forwarder has sent nothing, so its spare may be in other use */
};

/* The parcel that answers this rank's inbound @slot: a group's, or a spare's on a detour. */
MORI_INLINE struct ep_parcel ep_parcel_of(const struct ep_call *op, uint32_t slot)
{
	uint32_t spares = ep_spares(op), group = slot - spares;
	struct ep_parcel parcel = { MORI_EP_NOWHERE, slot, slot, false };

	if (slot < spares) {
		/* Its batches go one way, and their sums the other. */
		group = ep_spare_user(op, op->link->rank, slot, (enum mori_ep_kind) !op->kind);
		if (group == MORI_EP_NOWHERE)
			return parcel;
		parcel.refused = op->kind && ep_mask_of(op, group) & EP_NO_DETOUR;
		group = ep_group_of(op, group);
	} else {
		parcel.from = op->kind ? op->shape->inbound + group - (group > op->group)
				       : op->shared->own_slot;
		parcel.to = spares + op->group;
	}
	if (!ep_is_silent(op, ep_relay(op, group)))
		parcel.rank = ep_relay(op, group);
	return parcel;
}

MORI_INLINE uint32_t ep_parcel_tokens(const struct ep_call *op, uint32_t slot, uint32_t from)
{
	if (op->kind == MORI_EP_KIND_COMBINE)
		return op->mine->routes[op->shape->routes.held_tokens + slot];
	return ep_header(op, op->link->heap + ep_slot(op, from))[MORI_EP_BATCH] %
	       (1u << MORI_EP_SIZE_BITS);
}

/* For any thread: puts the rows of the 32 tokens from @first on, and with the first the head. */
MORI_INLINE void ep_put_word(const struct ep_call *op, uint32_t slot, struct ep_parcel parcel,
			     uint32_t first)
{
	const struct mori_ep_shape *shape = op->shape;
	const struct mori_ep_array *rows = &op->call->in_slot[MORI_EP_IN_ROWS];
	bool sums = op->kind == MORI_EP_KIND_COMBINE;
	uint32_t tokens = ep_parcel_tokens(op, slot, parcel.from), needed = 0;
	uint32_t group = sums ? op->group : ep_group_of(op, parcel.rank);
	uint64_t from = ep_slot(op, parcel.from), to = ep_slot(op, parcel.to), at, bytes;
	MORI_GLOBAL const struct mori_ep_entry *entries =
		sums ? ep_entries(op, shape->routes.held, (uint64_t)slot * shape->max_tokens)
		     : ep_batch_entries(op, op->link->heap + from);

	/* An agreement; or the group's counts, and then the header and the entries. */
	MORI_NO_UNROLL
	for (uint32_t part = 0; !first && part < 2u - sums; part++) {
		bytes = sums ? sizeof(uint32_t) : shape->group_ranks * shape->buckets * 4;
		at = sums ? 0 : part ? shape->header : group * bytes;
		if (part)
			bytes = (1 + (uint64_t)tokens * shape->fanout) * sizeof(*entries);
		mori_channel_put(op->link, parcel.rank, to + at, from + at, bytes);
	}
	MORI_NO_UNROLL
	for (uint32_t token = first; token < MORI_MIN(first + EP_WORD, tokens); token++)
		needed |= (uint32_t)ep_is_for(op, entries + token * shape->fanout, group)
			  << (token - first);
	at = rows->start + (uint64_t)first * rows->pitch;
	mori_channel_put_rows(op->link, parcel.rank, to + at, from + at, rows->pitch, needed);
}

/*
 * One block puts tokens @first to @end - 1 of the parcels for @count slots from @slot on, none of
 * which has more than @most, and signals each. Ranks start at different groups.
 */
MORI_INLINE void ep_send_chunk(const struct ep_call *op, uint32_t slot, uint32_t count,
			       uint32_t first, uint32_t end, uint32_t most)
{
	uint32_t words = mori_divide_up(MORI_MAX(MORI_MIN(end, most) - first, 1), EP_WORD);

	EP_EACH(op, i, words * count) {
		uint32_t turn = slot + (op->group + 1 + i) % count;
		struct ep_parcel parcel = ep_parcel_of(op, turn);

		if (parcel.rank != MORI_EP_NOWHERE && !parcel.refused &&
		    !ep_is_mapped(op, parcel.rank))
			ep_put_word(op, turn, parcel, first + i / count * EP_WORD);
	}
	mori_block_sync();
	EP_EACH(op, i, count) {
		uint32_t turn = slot + (op->group + 1 + i) % count, tokens;
		uint32_t way = turn < ep_spares(op) ? MORI_EP_BETWEEN : MORI_EP_USUAL;
		struct ep_parcel parcel = ep_parcel_of(op, turn);

		if (parcel.rank == MORI_EP_NOWHERE)
			continue;
		tokens = ep_parcel_tokens(op, turn, parcel.from);
		/* A mapped rank reads a batch where it is, and is written its sums. */
		if (op->kind == MORI_EP_KIND_DISPATCH && ep_is_mapped(op, parcel.rank))
			parcel.to = parcel.from;
		if (first < tokens || !first)
			ep_signal(op, parcel.rank,
				  op->shape->flags.arrived[op->kind] + way * op->shape->ranks * 8,
				  ep_flag(op, ep_progress(end, tokens, parcel.to)), false);
	}
}

/* Sets flag @index of @array at every rank of the group, after this block's stores if @publish. */
MORI_INLINE void ep_tell_group(const struct ep_call *op, uint64_t array, uint32_t index,
			       uint32_t payload, bool publish)
{
	EP_EACH(op, member, op->shape->group_ranks) {
		uint32_t rank = ep_group(op).first + member;

		if (ep_was_silent(op, rank))
			continue;
		if (publish)
			mori_flag_publish(&ep_flags_on(op, rank, array)[index],
					  ep_flag(op, payload));
		else
			mori_flag_store(&ep_flags_on(op, rank, array)[index], ep_flag(op, payload));
	}
}

#endif
