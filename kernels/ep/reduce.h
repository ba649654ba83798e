/*
 * Combine's sums. A holder adds its group's rows for each token that it held. With one group that
 * is the result. Otherwise the sum goes back to the token's origin, which adds the groups' sums.
 */
#ifndef MORI_KERNELS_EP_REDUCE_H
#define MORI_KERNELS_EP_REDUCE_H

#include "kernels/ep/transport.h"
#include "kernels/reduce/sum.h"

/* Blocks take tiles of about this many tokens in turn, which keeps their accesses close. */
#define REDUCE_TILE_TOKENS 32
#define REDUCE_TILE_ROOM (REDUCE_TILE_TOKENS + 2)

/* What is added: the rows, and then perhaps the weights. */
struct combine_field {
	MORI_GLOBAL const char *input;
	MORI_GLOBAL char *out;
	uint64_t staged; /* where the holders read it; 0 if they read their own input */
	uint32_t bytes, staged_bytes;
	uint32_t in_sum; /* its offset in a group's sum */
	uint32_t format;
	struct mori_quant wire, staged_as;
	bool stages; /* false if the caller has put it there */
};

struct combine_shared {
	struct mori_ep_combine_launch launch;
	struct ep_shared common;
	struct combine_field fields[2];
	uint32_t agreement, most_held;
	uint32_t payloads[EP_PAYLOADS];
	/* For each entry of a tile, and for each of its tokens. */
	uint32_t places[EP_TILE];
	MORI_GLOBAL const char *sources[EP_TILE];
	float weights[EP_TILE], listed_weights[EP_TILE];
	MORI_GLOBAL char *outs[REDUCE_TILE_ROOM];
	uint32_t counts[REDUCE_TILE_ROOM];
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

/* Units are tokens from @first on: this rank's, or those of each source that it held, in turn. */
struct reduce {
	enum reduce_kind kind;
	uint32_t first, units;
	uint32_t sources, fanout;
};

MORI_INLINE struct reduce reduce_of(const struct combine *c)
{
	const struct mori_ep_shape *shape = c->op.shape;
	bool held = c->kind == REDUCE_ROWS_TO_SUMS;
	uint32_t sources = held ? shape->groups : 1;

	return (struct reduce){ c->kind, c->first, MORI_MIN(c->chunk, c->end - c->first) * sources,
				sources, held ? shape->group_fanout : shape->fanout };
}

MORI_INLINE uint32_t combine_ready_words(const struct mori_ep_shape *shape)
{
	return 1 + shape->groups * shape->buckets;
}

MORI_INLINE uint32_t combine_sum_bytes(const struct combine *c)
{
	return mori_ep_sum_bytes(c->op.shape, mori_wire_bytes(c->call->wire, c->call->row_bytes),
				 c->call->with_weights);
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
	MORI_GLOBAL char *heap = op->shared->ctx.peers[ep_rank_of(ep_rail(op), group)];

	return heap ? heap + ep_slot_from(op->shape->sums, op->group)
		    : op->link->heap + ep_slot_for(op, op->shape->sums, op->group, group);
}

MORI_INLINE void reduce_load_entries(const struct combine *c, const struct reduce *reduce,
				     uint32_t first_unit, uint32_t count)
{
	const struct mori_ep_routes *routes = &c->op.shape->routes;

	EP_EACH(&c->op, i, count * reduce->fanout) {
		struct mori_ep_entry entry;

		if (reduce->kind == REDUCE_ROWS_TO_SUMS) {
			uint32_t unit = first_unit + i / reduce->fanout,
				 group = unit % reduce->sources;
			uint32_t token = reduce->first + unit / reduce->sources;

			entry = combine_held_entries(
				c, group)[token * reduce->fanout + i % reduce->fanout];
			if (token >= c->mine->routes[routes->held_tokens + group] ||
			    ep_is_silent(&c->op, ep_rank_of(ep_rail(&c->op), group)))
				entry.place = MORI_EP_NOWHERE;
		} else {
			entry = ((MORI_GLOBAL const struct mori_ep_entry *)(c->mine->routes +
									    routes->entries))
				[(reduce->first + first_unit) * reduce->fanout + i];
		}
		c->shared->places[i] = entry.place;
		c->shared->weights[i] = entry.weight;
	}
}

/* What entry @i of the tile adds, or NULL. The payloads of a masked rank are 0. */
MORI_INLINE MORI_GLOBAL const char *reduce_source(const struct combine *c,
						  const struct reduce *reduce,
						  const struct combine_field *field, uint32_t unit,
						  uint32_t i)
{
	const struct ep_call *op = &c->op;
	const struct mori_ep_shape *shape = op->shape;
	const struct combine_shared *shared = c->shared;
	uint32_t place = shared->places[i], bucket = place >> shape->token_bits,
		 slot = i % reduce->fanout;
	uint32_t rank =
		shape->layout == MORI_EP_FLAT ? bucket : bucket * shape->expert_inverse >> 32;
	uint32_t group = reduce->sources > 1 ? unit % reduce->sources : 0, row;

	if (place == MORI_EP_NOWHERE)
		return 0;
	if (reduce->kind == REDUCE_SUMS_TO_OUTPUT) {
		group = rank / shape->group_ranks;
		if (!shared->payloads[group] ||
		    (slot && shared->places[i - 1] >> shape->token_bits >=
				     group * shape->group_ranks * shape->buckets))
			return 0;
		return op->link->heap + ep_slot_from(shape->sums, group) + MORI_EP_SUMS_HEADER +
		       (uint64_t)(reduce->first + unit) * combine_sum_bytes(c) + field->in_sum;
	}
	if (shape->pushes && field->stages)
		return op->link->heap + field->staged +
		       ((uint64_t)unit * reduce->fanout + slot) * field->staged_bytes;
	row = shared->payloads[(rank - ep_group(op).first) * combine_ready_words(shape) + 1 +
			       group * shape->buckets + bucket - rank * shape->buckets];
	if (!row || (row += place - (bucket << shape->token_bits) - 1) >= shape->capacity)
		return 0;
	if (!field->staged)
		return field->input + (uint64_t)row * field->bytes;
	return op->shared->ctx.peers[rank] + field->staged + (uint64_t)row * field->staged_bytes;
}

/* Gives each token of the tile a list of rows without gaps, and the place of its sum. */
MORI_INLINE void reduce_list_sources(const struct combine *c, const struct reduce *reduce,
				     const struct combine_field *field, uint32_t first_unit,
				     uint32_t count)
{
	struct combine_shared *shared = c->shared;

	EP_EACH(&c->op, i, count * reduce->fanout)
		shared->sources[i] =
			reduce_source(c, reduce, field, first_unit + i / reduce->fanout, i);
	mori_block_sync();
	EP_EACH(&c->op, member, count) {
		uint32_t list = member * reduce->fanout, found = list, unit = first_unit + member;
		uint64_t token = reduce->first + unit / reduce->sources;

		for (uint32_t i = list; i < list + reduce->fanout; i++) {
			MORI_GLOBAL const char *source = shared->sources[i];

			shared->sources[found] = source;
			shared->listed_weights[found] = shared->weights[i];
			found += source != 0;
		}
		shared->counts[member] = found - list;
		if (reduce->kind != REDUCE_ROWS_TO_SUMS)
			shared->outs[member] = field->out + token * field->bytes;
		else if (shared->places[list] == MORI_EP_NOWHERE)
			shared->outs[member] = 0;
		else
			shared->outs[member] = combine_sums_for(c, unit % reduce->sources) +
					       MORI_EP_SUMS_HEADER + token * combine_sum_bytes(c) +
					       field->in_sum;
	}
	mori_block_sync();
}

/* A tile is a run of spans, which are the pieces of rows that waves take. */
struct reduce_tiles {
	uint32_t spans; /* in a row */
	uint32_t all, tiles;
};

MORI_INLINE struct reduce_tiles reduce_tiles_of(const struct combine *c,
						const struct reduce *reduce, uint32_t bytes)
{
	uint32_t tokens = MORI_MIN(REDUCE_TILE_TOKENS, EP_TILE / reduce->fanout - 2);
	uint32_t spans = mori_divide_up(bytes, MORI_SUM_SPAN), blocks = c->op.self.blocks;

	return (struct reduce_tiles){ spans, reduce->units * spans,
				      mori_divide_up(reduce->units, tokens * blocks) * blocks };
}

MORI_INLINE uint32_t reduce_tile_start(const struct reduce_tiles *tiles, uint32_t tile)
{
	return MORI_MIN(tile * mori_divide_up(tiles->all, tiles->tiles), tiles->all);
}

MORI_INLINE void reduce_load_tile(const struct combine *c, const struct reduce *reduce,
				  const struct reduce_tiles *tiles, uint32_t tile)
{
	uint32_t first = reduce_tile_start(tiles, tile) / tiles->spans;

	reduce_load_entries(c, reduce, first,
			    mori_divide_up(reduce_tile_start(tiles, tile + 1), tiles->spans) -
				    first);
}

MORI_INLINE void reduce_add_tile(const struct combine *c, const struct reduce *reduce,
				 const struct reduce_tiles *tiles, uint32_t index, uint32_t tile)
{
	const struct combine_shared *shared = c->shared;
	const struct combine_field *field = &shared->fields[index];
	uint32_t begin = reduce_tile_start(tiles, tile), end = reduce_tile_start(tiles, tile + 1);
	uint32_t first = begin / tiles->spans, bytes = field->bytes;
	bool of_sums = reduce->kind == REDUCE_SUMS_TO_OUTPUT,
	     to_sums = reduce->kind == REDUCE_ROWS_TO_SUMS;
	bool weighted = !index && !of_sums && c->op.shape->layout != MORI_EP_FLAT;
	struct mori_sum sum = { .format = (enum mori_row_format)field->format,
				.fnuz = c->call->fnuz,
				.from = of_sums ? field->wire : field->staged_as,
				.to = to_sums ? field->wire : (struct mori_quant){ 0 } };

	sum.aligned =
		of_sums ||
		((field->staged ? 0 : (uint64_t)field->input) | field->staged_bytes) % 16 == 0;
	sum.streaming = !to_sums && c->call->streaming;
	reduce_list_sources(c, reduce, field, first, mori_divide_up(end, tiles->spans) - first);
	MORI_NO_UNROLL
	for (uint32_t item = begin + mori_wave(c->op.self); item < end;
	     item += mori_waves(c->op.self)) {
		uint32_t member = item / tiles->spans - first,
			 at = item % tiles->spans * MORI_SUM_SPAN;

		sum.sources = &shared->sources[member * reduce->fanout];
		sum.weights = weighted ? &shared->listed_weights[member * reduce->fanout] : 0;
		sum.count = shared->counts[member];
		if (shared->outs[member])
			mori_sum_span(&sum, shared->outs[member], bytes, at,
				      MORI_MIN(at + MORI_SUM_SPAN, bytes), mori_lane(c->op.self));
	}
}

/* The first tile's entries need not wait for the peers. A barrier must follow. */
MORI_INLINE void combine_load_first_tile(const struct combine *c)
{
	const struct reduce reduce = reduce_of(c);
	const struct reduce_tiles tiles = reduce_tiles_of(c, &reduce, c->call->row_bytes);

	if (reduce.units)
		reduce_load_tile(c, &reduce, &tiles, c->op.self.block);
}

/* All blocks add up the units. Ends in a barrier. */
MORI_INLINE void combine_reduce(const struct combine *c, const struct reduce *reduce)
{
	MORI_NO_UNROLL
	for (uint32_t index = 0; index <= c->call->with_weights; index++) {
		const struct reduce_tiles tiles =
			reduce_tiles_of(c, reduce, c->shared->fields[index].bytes);

		MORI_NO_UNROLL
		for (uint32_t tile = c->op.self.block; tile < tiles.tiles;
		     tile += c->op.self.blocks) {
			if (index || tile != c->op.self.block) {
				reduce_load_tile(c, reduce, &tiles, tile);
				mori_block_sync();
			}
			reduce_add_tile(c, reduce, &tiles, index, tile);
			mori_block_sync();
		}
	}
}

#endif
