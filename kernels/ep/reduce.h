/*
 * Combine's sums. A holder adds its group's rows for each token that it held. With one group that
 * is the result. Otherwise the sum goes back to the token's origin, which adds the groups' sums.
 */
#ifndef MORI_KERNELS_EP_REDUCE_H
#define MORI_KERNELS_EP_REDUCE_H

#include "kernels/ep/share.h"
#include "kernels/ep/transport.h"
#include "kernels/reduce/sum.h"

#define REDUCE_LISTED (MORI_MAX_THREADS / 32 * MORI_EP_MAX_TOP_K)
/* In a part of a large batch. Most held tokens have no rows here, so they are cut less finely. */
#define REDUCE_SPANS 4
#define REDUCE_HELD_SPANS 16

struct combine_shared {
	struct mori_ep_combine_rank mine;
	struct ep_shared common;
	uint32_t agreement, most_held;
	struct ep_items items[MORI_EP_OPERANDS]; /* of the present chunk */
	uint32_t payloads[MORI_EP_MAX_BUCKETS + MORI_MAX_RANKS];
	union {
		/* Each wave has a run of these, for the token that it adds. */
		struct {
			MORI_GLOBAL const char *sources[REDUCE_LISTED];
			float weights[REDUCE_LISTED];
		} lists;
		uint32_t buckets[2][MORI_EP_MAX_BUCKETS]; /* counts and offsets, while staging */
	};
};

enum reduce_kind {
	REDUCE_ROWS_TO_OUTPUT,
	REDUCE_ROWS_TO_SUMS,
	REDUCE_SUMS_TO_OUTPUT
};

struct combine {
	struct ep_call op;
	const struct mori_ep_combine_call *call;
	const struct mori_ep_combine_rank *mine;
	struct combine_shared *shared;
	/* What is being added: tokens up to end, a chunk at a time, now from first on. */
	enum reduce_kind kind;
	uint32_t first, chunk, end;
};

/* In the calls below, @field is MORI_EP_OPERAND_ROWS or MORI_EP_OPERAND_WEIGHTS. */
MORI_INLINE enum mori_row_format combine_format(const struct combine *c, uint32_t field)
{
	return field ? MORI_FORMAT_F32 : (enum mori_row_format)c->call->format;
}

MORI_INLINE struct mori_quant combine_wire_if(const struct combine *c, uint32_t field, bool on_wire)
{
	return !field && on_wire ? c->call->wire : (struct mori_quant){ 0 };
}

MORI_INLINE bool combine_is(const struct combine *c, enum reduce_kind kind)
{
	return ep_spans(&c->op) ? kind != REDUCE_ROWS_TO_OUTPUT && c->kind == kind
				: kind == REDUCE_ROWS_TO_OUTPUT;
}

MORI_INLINE uint32_t combine_ready_words(const struct ep_call *op)
{
	return 1 + ep_groups(op) * op->shape->buckets;
}

MORI_INLINE MORI_GLOBAL const struct mori_ep_entry *combine_held_entries(const struct combine *c,
									 uint32_t group)
{
	const struct mori_ep_shape *shape = c->op.shape;

	return (MORI_GLOBAL const struct mori_ep_entry *)(c->mine->routes + shape->routes.held) +
	       (uint64_t)group * shape->max_tokens * shape->group_fanout;
}

/* Where this rank writes its sums for @group's source: at that rank if it is mapped. */
MORI_INLINE MORI_GLOBAL char *combine_sums_for(const struct combine *c, uint32_t group)
{
	const struct ep_call *op = &c->op;
	MORI_GLOBAL char *heap = op->shared->peers[ep_rank_of(ep_rail(op), group)];

	return heap ? heap + ep_slot_from(op->shape->sums, op->group)
		    : op->link->heap + ep_slot_for(op, op->shape->sums, op->group, group);
}

/* A token of this rank, or one that it held for the source in @group. */
struct reduce_token {
	uint32_t number, group;
	MORI_GLOBAL const struct mori_ep_entry *entries;
	uint32_t slots;
};

/* The sum of the group of a token's entry, for the first such entry. */
MORI_INLINE MORI_GLOBAL const char *reduce_sum_of(const struct combine *c, uint32_t field,
						  const struct reduce_token *token, uint32_t slot,
						  uint32_t bucket)
{
	const struct mori_ep_shape *shape = c->op.shape;
	uint32_t buckets = shape->group_ranks * shape->buckets, group = bucket / buckets;

	if (!c->shared->payloads[group] ||
	    (slot && token->entries[slot - 1].place >> shape->token_bits >= group * buckets))
		return 0;
	return c->op.link->heap + ep_slot_from(shape->sums, group) + MORI_EP_SUMS_HEADER +
	       (uint64_t)token->number * c->call->sum_bytes + c->call->fields[field].in_sum;
}

/* What a token's entry adds, or NULL. The payloads of a masked rank are 0. */
MORI_INLINE MORI_GLOBAL const char *reduce_source(const struct combine *c, uint32_t field,
						  const struct reduce_token *token, uint32_t slot,
						  uint32_t place)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t bucket = place >> shape->token_bits, rank = ep_rank_of_bucket(op, bucket), row;

	if (place == MORI_EP_NOWHERE)
		return 0;
	if (combine_is(c, REDUCE_SUMS_TO_OUTPUT))
		return reduce_sum_of(c, field, token, slot, bucket);
	if (ep_pushes(op) && c->call->fields[field].stages)
		return op->link->heap + c->call->fields[field].staged +
		       (uint64_t)(token->number * shape->fanout + slot) *
			       c->call->fields[field].staged_bytes;
	row = c->shared->payloads[(rank - ep_group(op).first) * combine_ready_words(op) + 1 +
				  (token->group - rank) * shape->buckets + bucket];
	if (!row || (row += place - (bucket << shape->token_bits) - 1) >= shape->capacity)
		return 0;
	if (ep_spans(op) && !c->call->fields[field].staged)
		return c->mine->inputs[field] + (uint64_t)row * c->call->fields[field].bytes;
	return op->shared->peers[rank] + c->call->fields[field].staged +
	       (uint64_t)row * c->call->fields[field].staged_bytes;
}

/* A wave lists what a token adds, in order, and then adds bytes @begin to @end. */
MORI_INLINE void reduce_token(const struct combine *c, uint32_t field,
			      const struct reduce_token *token, uint32_t begin, uint32_t end)
{
	const struct ep_call *op = &c->op;
	uint32_t list = mori_wave(op->self) * MORI_EP_MAX_TOP_K, lane = mori_lane(op->self);
	bool of_sums = combine_is(c, REDUCE_SUMS_TO_OUTPUT),
	     to_sums = combine_is(c, REDUCE_ROWS_TO_SUMS);
	MORI_GLOBAL const char **sources = &c->shared->lists.sources[list];
	float *weights = &c->shared->lists.weights[list];
	MORI_GLOBAL char *out =
		c->mine->outputs[field] + (uint64_t)token->number * c->call->fields[field].bytes;
	struct mori_sum sum = {
		.format = combine_format(c, field),
		.fnuz = c->call->fnuz,
		.from = combine_wire_if(c, field, !to_sums),
		.to = combine_wire_if(c, field, to_sums),
		.sources = sources,
		.weights = !field && op->shape->layout != MORI_EP_FLAT && !of_sums ? weights : 0,
		.count = 0,
		.aligned = of_sums || ((ep_spans(op) && !c->call->fields[field].staged
						? (uint64_t)c->mine->inputs[field]
						: 0) |
				       c->call->fields[field].staged_bytes) %
						      16 ==
					      0,
		.streaming = !to_sums && c->call->streaming,
	};

	mori_wave_sync();
	MORI_NO_UNROLL
	for (uint32_t slot = lane; slot - lane < token->slots; slot += MORI_LANES) {
		struct mori_ep_entry entry = { MORI_EP_NOWHERE, 0 };
		MORI_GLOBAL const char *source;
		uint32_t at;

		if (slot < token->slots)
			entry = token->entries[slot];
		source = reduce_source(c, field, token, slot, entry.place);
		if (c->call->weighs && sum.weights) {
			if (!ep_spans(op))
				entry.weight = ep_slot_weight(
					c->mine->slot_ids, c->call->wide_slot_ids,
					c->mine->slot_weights, op->shape->top_k, token->number,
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
	if (to_sums)
		out = combine_sums_for(c, token->group) + MORI_EP_SUMS_HEADER +
		      (uint64_t)token->number * c->call->sum_bytes + c->call->fields[field].in_sum;
	mori_sum_span(&sum, out, c->call->fields[field].bytes, begin, end, lane);
}

/* False if the token has nothing here, or its source is masked. */
MORI_INLINE bool reduce_find_held(const struct combine *c, uint32_t unit,
				  struct reduce_token *token)
{
	const struct ep_call *op = &c->op;

	token->group = unit % op->shape->groups;
	token->number = c->first + unit / op->shape->groups;
	token->slots = op->shape->group_fanout;
	token->entries = combine_held_entries(c, token->group) + token->number * token->slots;
	return token->number < c->mine->routes[op->shape->routes.held_tokens + token->group] &&
	       token->entries[0].place != MORI_EP_NOWHERE &&
	       !ep_is_silent(op, ep_rank_of(ep_rail(op), token->group));
}

/* For one thread, before the wait for the chunk. */
MORI_INLINE void combine_cut_chunk(const struct combine *c)
{
	const struct ep_call *op = &c->op;
	bool held = combine_is(c, REDUCE_ROWS_TO_SUMS);
	uint32_t tokens = ep_spans(op) ? MORI_MIN(c->chunk, c->end - c->first) : c->mine->tokens;

	MORI_NO_UNROLL
	for (uint32_t field = 0; field <= c->call->with_weights; field++)
		c->shared->items[field] =
			ep_cut_rows(op, tokens * (held ? op->shape->groups : 1),
				    c->call->fields[field].bytes, mori_waves(op->self),
				    MORI_SUM_SPAN, held ? REDUCE_HELD_SPANS : REDUCE_SPANS);
	if (!ep_spans(op))
		ep_use_tickets(&c->shared->items[MORI_EP_OPERAND_ROWS]);
}

/* All blocks add one field of the present chunk. */
MORI_INLINE void combine_reduce(const struct combine *c, uint32_t field)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	const struct ep_items *items = &c->shared->items[field];
	uint32_t item = ep_first_item(op, items, mori_waves(op->self));

	MORI_NO_UNROLL
	while (item < items->count) {
		uint32_t asked = ep_ask_next(op, items, item),
			 at = item % items->parts * items->part_bytes;
		uint32_t unit = item / items->parts, number = ep_spans(op) ? c->first + unit : unit;
		struct reduce_token token = {
			number, 0,
			(MORI_GLOBAL const struct mori_ep_entry *)(c->mine->routes +
								   shape->routes.entries) +
				number * shape->fanout,
			shape->fanout
		};

		if (!combine_is(c, REDUCE_ROWS_TO_SUMS) || reduce_find_held(c, unit, &token))
			reduce_token(
				c, field, &token, at,
				MORI_MIN(at + items->part_bytes, c->call->fields[field].bytes));
		item = ep_next_item(op, items, asked);
	}
}

#endif
