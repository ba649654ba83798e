/*
 * Combine's sums. A holder adds its group's rows for each token that it held. With one group that
 * is the result. Otherwise the sum goes back to the token's origin, which adds the groups' sums.
 */
#ifndef MORI_KERNELS_EP_REDUCE_H
#define MORI_KERNELS_EP_REDUCE_H

#include "kernels/ep/share.h"
#include "kernels/ep/transport.h"
#include "kernels/reduce/sum.h"

/* In a part of a large batch. Most held tokens have no rows here, so they are cut less finely. */
#define REDUCE_SPANS 4
#define REDUCE_HELD_SPANS 16

enum reduce_kind {
	REDUCE_ROWS_TO_OUTPUT,
	REDUCE_ROWS_TO_SUMS,
	REDUCE_SUMS_TO_OUTPUT
};

/* A token of this rank, or one of the batch that it held in @slot. */
struct reduce_token {
	uint32_t number, slot;
	MORI_GLOBAL const struct mori_ep_entry *entries;
	MORI_GLOBAL char *out;
};

/* Here and below, @field is MORI_EP_IN_ROWS or MORI_EP_IN_WEIGHTS. */
MORI_INLINE enum mori_row_format combine_format(const struct ep_call *op, uint32_t field)
{
	return field ? MORI_FORMAT_F32 : (enum mori_row_format)op->call->format;
}

MORI_INLINE struct mori_quant combine_wire_if(const struct ep_call *op, uint32_t field,
					      bool on_wire)
{
	return !field && on_wire ? op->call->quant : (struct mori_quant){ 0 };
}

/* Where @group's sums have arrived, by the slot that their flag named; or NULL. */
MORI_INLINE MORI_GLOBAL char *combine_sums_from(const struct ep_call *op, uint32_t group)
{
	uint32_t arrived = op->shared->tile[group], slot = arrived % EP_SLOTS;

	if (arrived && MORI_RARELY(slot < op->shape->spares))
		return op->shared->peers[ep_detour_of(op, ep_relay(op, group)).via] +
		       ep_slot(op, slot);
	return arrived ? op->link->heap + ep_slot(op, slot) : 0;
}

/* Where the sums for the batch in @slot are written: at its source if that is mapped. Or NULL. */
MORI_INLINE MORI_GLOBAL char *combine_sums_for(const struct ep_call *op, uint32_t slot)
{
	struct ep_parcel parcel = ep_parcel_of(op, slot);

	if (parcel.rank == MORI_EP_NOWHERE)
		return 0;
	return ep_is_mapped(op, parcel.rank)
		       ? op->shared->peers[parcel.rank] + ep_slot(op, parcel.to)
		       : op->link->heap + ep_slot(op, parcel.from);
}

/* What entry @i of a token adds, or NULL. A group's sum goes with its first entry. */
MORI_INLINE MORI_GLOBAL char *reduce_source(const struct ep_call *op, enum reduce_kind kind,
					    uint32_t field, const struct reduce_token *token,
					    uint32_t i, uint32_t place)
{
	const struct mori_ep_shape *shape = op->shape;
	struct mori_ep_array rows = op->call->in_heap[field], sums = op->call->in_slot[field];
	uint32_t bucket = place >> shape->token_bits, rank = bucket * shape->bucket_inverse >> 32;
	uint32_t member = ep_spans(op) ? rank - ep_group(op).first : rank, row;

	if (place == MORI_EP_NOWHERE)
		return 0;
	if (kind == REDUCE_SUMS_TO_OUTPUT) {
		uint32_t group = ep_group_of(op, rank);
		MORI_GLOBAL char *slot = combine_sums_from(op, group);

		if (!slot || (i && token->entries[i - 1].place >> shape->token_bits >=
					   group * shape->group_ranks * shape->buckets))
			return 0;
		return slot + sums.start + (uint64_t)token->number * sums.pitch;
	}
	if (ep_pushes(op) && op->call->stages[field])
		return op->link->heap + rows.start +
		       (uint64_t)(token->number * shape->fanout + i) * rows.pitch;
	if (ep_spans(op) && member >= shape->group_ranks)
		return 0;
	/* The payloads of a masked rank are 0. */
	row = op->shared->payloads[member * shape->ready_words + 1 +
				   (token->slot - rank) * shape->buckets + bucket];
	if (!row || (row += place - (bucket << shape->token_bits) - 1) >= shape->capacity)
		return 0;
	if (ep_spans(op) && !rows.start)
		return (MORI_GLOBAL char *)op->mine->inputs[field] + (uint64_t)row * rows.pitch;
	return op->shared->peers[rank] + rows.start + (uint64_t)row * rows.pitch;
}

/* A wave lists what a token adds, in order, and then adds bytes @begin to @end. */
MORI_INLINE void reduce_token(const struct ep_call *op, enum reduce_kind kind, uint32_t field,
			      const struct reduce_token *token, uint32_t begin, uint32_t end)
{
	uint32_t list = mori_wave(op->self) * op->shape->fanout, lane = mori_lane(op->self);
	bool of_sums = kind == REDUCE_SUMS_TO_OUTPUT, to_sums = kind == REDUCE_ROWS_TO_SUMS;
	struct mori_ep_array rows = op->call->in_heap[field];
	uint64_t base = to_sums && !rows.start ? (uint64_t)op->mine->inputs[field] : 0;
	MORI_GLOBAL char **sources = &op->shared->rows[list];
	float *weights = &op->shared->weights[list];
	struct mori_sum sum = {
		.format = combine_format(op, field),
		.fnuz = op->call->fnuz,
		.from = combine_wire_if(op, field, !to_sums),
		.to = combine_wire_if(op, field, to_sums),
		.sources = (MORI_GLOBAL const char *const *)sources,
		.weights = !field && op->shape->layout != MORI_EP_FLAT && !of_sums ? weights : 0,
		.count = 0,
		.aligned = of_sums || (base | rows.pitch) % 16 == 0,
		.streaming = !to_sums && op->call->streaming,
	};

	mori_wave_sync();
	MORI_NO_UNROLL
	for (uint32_t i = lane; i - lane < op->shape->fanout; i += MORI_LANES) {
		struct mori_ep_entry entry = { MORI_EP_NOWHERE, 0 };
		MORI_GLOBAL char *source;
		uint32_t at;

		if (i < op->shape->fanout)
			entry = token->entries[i];
		source = reduce_source(op, kind, field, token, i, entry.place);
		if (op->call->weighs && sum.weights) {
			if (!ep_spans(op))
				entry.weight = ep_slot_weight(op, token->number,
							      entry.place >> op->shape->token_bits);
			source = entry.weight != 0 ? source : 0;
		}
		at = ep_append(op, source, &sum.count);
		if (source) {
			sources[at] = source;
			weights[at] = entry.weight;
		}
	}
	mori_wave_sync();
	mori_sum_span(&sum, token->out, ep_input_bytes(op, field), begin, end, lane);
}

/* The token of a @unit. Its out is NULL if it has nothing here, or if its source is masked. */
MORI_INLINE struct reduce_token reduce_token_of(const struct ep_call *op, enum reduce_kind kind,
						uint32_t field, uint32_t first, uint32_t unit)
{
	const struct mori_ep_shape *shape = op->shape;
	struct mori_ep_array sums = op->call->in_slot[field];
	struct reduce_token token = { first + unit, 0, 0, 0 };

	if (kind != REDUCE_ROWS_TO_SUMS) {
		token.entries = ep_entries(op, shape->routes.entries, token.number);
		token.out = op->mine->outputs[field] +
			    (uint64_t)token.number * ep_input_bytes(op, field);
		return token;
	}
	token.number = first + unit / shape->inbound;
	token.slot = unit % shape->inbound;
	token.entries = ep_entries(op, shape->routes.held,
				   (uint64_t)token.slot * shape->max_tokens + token.number);
	if (token.number < op->mine->routes[shape->routes.held_tokens + token.slot] &&
	    ep_is_for(op, token.entries, op->group))
		token.out = combine_sums_for(op, token.slot);
	if (token.out)
		token.out += sums.start + (uint64_t)token.number * sums.pitch;
	return token;
}

/* For one thread, before the wait for @tokens from @first on. */
MORI_INLINE void reduce_prepare(const struct ep_call *op, enum reduce_kind kind, uint32_t first,
				uint32_t tokens)
{
	bool held = kind == REDUCE_ROWS_TO_SUMS;

	MORI_NO_UNROLL
	for (uint32_t field = 0; field <= op->call->with_weights; field++)
		op->shared->items[field] = ep_cut_rows(
			op, false, first, tokens * (held ? op->shape->inbound : 1),
			ep_input_bytes(op, field), held ? REDUCE_HELD_SPANS : REDUCE_SPANS);
	ep_use_tickets(op, op->shared->items);
}

/* All blocks add one field of the prepared tokens. */
MORI_INLINE void reduce_field(const struct ep_call *op, enum reduce_kind kind, uint32_t field)
{
	const struct ep_items *items = &op->shared->items[field];

	MORI_NO_UNROLL
	for (uint32_t item = ep_first_item(op, items); item < items->count;) {
		uint32_t asked = ep_ask_next(op, items, item);
		uint32_t at = item % items->parts * items->part_bytes;
		struct reduce_token token =
			reduce_token_of(op, kind, field, items->first, item / items->parts);

		if (kind != REDUCE_ROWS_TO_SUMS || token.out)
			reduce_token(op, kind, field, &token, at,
				     MORI_MIN(at + items->part_bytes, ep_input_bytes(op, field)));
		item = ep_next_item(items, asked);
	}
}

#endif
