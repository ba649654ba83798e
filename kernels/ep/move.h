/*
 * Moving tokens. A wave lists a token's places, reads a span of its row once, and stores it to all
 * of them. A few lanes do the same with its ids, weights and scales.
 */
#ifndef MORI_KERNELS_EP_MOVE_H
#define MORI_KERNELS_EP_MOVE_H

#include "kernels/ep/plan.h"
#include "kernels/ep/share.h"
#include "kernels/ep/transport.h"
#include "kernels/reduce/send.h"

/* That share the ids, weights and scales of one token. A lone lane takes all their parts. */
#define MOVE_FIELD_LANES MORI_MIN(8, MORI_LANES)
#define MOVE_FIELD_DEPTH (8 / MOVE_FIELD_LANES)
/* Spans in a part when unpacking, or when each wave has more than this many tokens. */
#define MOVE_LONG_PART 4
#define MOVE_MANY_TOKENS 16

/* From the inputs to the final rows, from the inputs to records, or from records to the rows. */
enum move_kind {
	MOVE_PUSH,
	MOVE_PACK,
	MOVE_UNPACK
};

/* A row of the heap or the batch at base. No base means no place. */
struct move_place {
	MORI_GLOBAL char *base;
	uint32_t row;
};

MORI_INLINE uint32_t move_slots(const struct ep_call *op, enum move_kind kind)
{
	return kind == MOVE_PACK ? 1 : op->shape->fanout;
}

/* Here and below, @token is the number of a hit when unpacking. */
MORI_INLINE struct move_place move_place_of(const struct ep_call *op, enum move_kind kind,
					    uint32_t token, uint32_t slot)
{
	const struct ep_shared *shared = op->shared;
	uint32_t place, bucket, bits = op->shape->token_bits;
	const uint32_t *grants = shared->payloads;

	if (slot >= move_slots(op, kind))
		return (struct move_place){ 0, 0 };
	if (kind == MOVE_PACK)
		return (struct move_place){ op->shared->batch, token };
	place = kind == MOVE_UNPACK ? shared->tile[shared->hits[token].entries + slot]
				    : ep_entries(op, op->shape->routes.entries, token)[slot].place;
	if (place == MORI_EP_NOWHERE || kind == MOVE_UNPACK)
		return (struct move_place){ place == MORI_EP_NOWHERE ? 0 : op->link->heap, place };
	if (op->shape->broadcasts)
		grants = plan_of(op, op->link->rank) + MORI_EP_HEADER_WORDS;
	bucket = place >> bits;
	return (struct move_place){ shared->peers[bucket * op->shape->bucket_inverse >> 32],
				    grants[bucket] + place - (bucket << bits) };
}

MORI_INLINE MORI_GLOBAL char *move_target(const struct ep_call *op, enum move_kind kind,
					  enum mori_ep_input field, struct move_place place)
{
	const struct mori_ep_call *call = op->call;
	struct mori_ep_array array =
		kind == MOVE_PACK ? call->in_slot[field] : call->in_heap[field];

	if (kind != MOVE_PACK && field == MORI_EP_IN_SCALES && MORI_RARELY(call->scale_gap))
		array.start += place.row / op->shape->expert_rows * call->scale_gap;
	return place.base + array.start + (uint64_t)place.row * array.pitch;
}

MORI_INLINE MORI_GLOBAL const char *move_source(const struct ep_call *op, enum move_kind kind,
						enum mori_ep_input field, uint32_t token)
{
	if (kind == MOVE_UNPACK)
		return op->shared->hits[token].record + op->call->in_slot[field].start;
	return op->mine->inputs[field] + (uint64_t)token * ep_input_bytes(op, field);
}

MORI_INLINE uint32_t move_row_bytes(const struct ep_call *op, enum move_kind kind)
{
	return kind == MOVE_UNPACK ? op->call->in_heap[MORI_EP_IN_ROWS].pitch
				   : ep_input_bytes(op, MORI_EP_IN_ROWS);
}

/* A wave moves bytes @begin to @end of a token's row. */
MORI_INLINE void move_row(const struct ep_call *op, enum move_kind kind, uint32_t token,
			  uint32_t begin, uint32_t end)
{
	struct mori_quant quant = kind == MOVE_UNPACK ? (struct mori_quant){ 0 } : op->call->quant;
	uint32_t list = mori_wave(op->self) * op->shape->fanout, lane = mori_lane(op->self);
	MORI_GLOBAL char **rows = &op->shared->rows[list], **scales = &op->shared->scales[list];
	bool packs = kind == MOVE_PACK;
	struct mori_targets to = { rows,
				   scales,
				   0,
				   0,
				   packs ? 4 : op->call->scale_stride,
				   !packs && op->call->streaming,
				   packs || op->call->in_heap[MORI_EP_IN_ROWS].pitch % 16 == 0 };

	mori_wave_sync();
	MORI_NO_UNROLL
	for (uint32_t first = 0; first < move_slots(op, kind); first += MORI_LANES) {
		struct move_place place = move_place_of(op, kind, token, first + lane);
		uint32_t at = ep_append(op, place.base, &to.count);

		if (place.base)
			rows[at] = move_target(op, kind, MORI_EP_IN_ROWS, place);
		if (place.base && quant.kind)
			scales[at] = move_target(op, kind, MORI_EP_IN_SCALES, place);
	}
	mori_wave_sync();
	/* Tokens start at different peers, which keeps every link busy. */
	if (kind == MOVE_PUSH)
		to.turn = (token + op->link->rank) % 8 * to.count / 8;
	if (to.count)
		mori_send_span(quant, &to, move_source(op, kind, MORI_EP_IN_ROWS, token), begin,
			       end, lane);
}

/* What one lane holds of a token's fields: ids, their weights, and units of the scales. */
struct move_fields {
	uint32_t slots, units; /* that the token has */
	uint32_t unit;	       /* the bytes of a pack, a word or a byte */
	bool weighted;
	uint32_t ids[MOVE_FIELD_DEPTH], weights[MOVE_FIELD_DEPTH];
	mori_pack scales[MOVE_FIELD_DEPTH];
};

MORI_INLINE void move_load_fields(const struct ep_call *op, enum move_kind kind, uint32_t token,
				  struct move_fields *fields, uint32_t first)
{
	bool wide = kind != MOVE_UNPACK && op->mine->wide_ids;
	MORI_GLOBAL const char *ids = move_source(op, kind, MORI_EP_IN_IDS, token << wide);
	MORI_GLOBAL const char *weights = move_source(op, kind, MORI_EP_IN_WEIGHTS, token);
	MORI_GLOBAL const char *scales = move_source(op, kind, MORI_EP_IN_SCALES, token);

	MORI_UNROLL
	for (uint32_t held = 0, i = first; held < MOVE_FIELD_DEPTH; held++, i++) {
		if (i < fields->slots)
			fields->ids[held] = ep_load_id(ids, wide, i);
		if (i < fields->slots && fields->weighted)
			fields->weights[held] = mori_load_32(weights + i * 4);
		if (i < fields->units && fields->unit == MORI_PACK_BYTES)
			fields->scales[held] = mori_load(scales + i * MORI_PACK_BYTES);
		else if (i < fields->units)
			fields->scales[held][0] = fields->unit == 4 ? mori_load_32(scales + i * 4)
								    : (uint8_t)scales[i];
	}
}

MORI_INLINE void move_store_fields(const struct ep_call *op, enum move_kind kind,
				   const struct move_fields *fields, struct move_place place,
				   uint32_t first)
{
	const struct mori_ep_call *call = op->call;
	MORI_GLOBAL char *ids = move_target(op, kind, MORI_EP_IN_IDS, place);
	MORI_GLOBAL char *weights = move_target(op, kind, MORI_EP_IN_WEIGHTS, place);
	MORI_GLOBAL char *scales = move_target(op, kind, MORI_EP_IN_SCALES, place);
	uint64_t stride = kind == MOVE_PACK ? 4 : call->scale_stride;

	MORI_UNROLL
	for (uint32_t held = 0, i = first; held < MOVE_FIELD_DEPTH; held++, i++) {
		if (i < fields->slots)
			((MORI_GLOBAL uint32_t *)ids)[i] = fields->ids[held];
		if (i < fields->slots && fields->weighted)
			((MORI_GLOBAL uint32_t *)weights)[i] = fields->weights[held];
		if (i < fields->units && fields->unit == MORI_PACK_BYTES)
			mori_store(scales + i * MORI_PACK_BYTES, fields->scales[held]);
		else if (i < fields->units && fields->unit == 4)
			*(MORI_GLOBAL uint32_t *)(scales + i * stride) = fields->scales[held][0];
		else if (i < fields->units)
			scales[i] = fields->scales[held][0];
	}
	MORI_NO_UNROLL
	for (uint32_t at = call->scale_bytes - call->scale_padding;
	     kind != MOVE_UNPACK && !first && MORI_RARELY(at < call->scale_bytes); at++)
		scales[at / 4 * stride + at % 4] = 0;
}

/* @lanes move a token's ids, weights and scales. Each few of them take some of the places. */
MORI_INLINE void move_fields(const struct ep_call *op, enum move_kind kind, uint32_t token,
			     uint32_t lane, uint32_t lanes)
{
	const struct mori_ep_shape *shape = op->shape;
	bool unpacks = kind == MOVE_UNPACK,
	     by_row = kind == MOVE_PACK || op->call->scale_stride == 4;
	uint32_t parts = unpacks ? op->shared->parts
				 : op->mine->header[MORI_EP_SIGNATURE] >> MORI_EP_PARTS_SHIFT;
	uint32_t bytes =
		parts > 2 && (unpacks || !op->call->quant.kind) ? op->call->scale_bytes : 0;
	uint32_t bits = (uint64_t)move_source(op, kind, MORI_EP_IN_SCALES, token) |
			shape->scale_bytes | bytes;
	bool packs = by_row && bytes % MORI_PACK_BYTES == 0 && mori_packs_fit(bits);
	uint32_t origin = unpacks ? op->shared->hits[token].origin
				  : op->link->rank * shape->max_tokens + token;
	struct move_fields fields = { shape->top_k,
				      packs	 ? bytes / MORI_PACK_BYTES
				      : bits % 4 ? bytes
						 : bytes / 4,
				      packs	 ? MORI_PACK_BYTES
				      : bits % 4 ? 1u
						 : 4u,
				      parts % 2 == 0,
				      { 0 },
				      { 0 },
				      { mori_splat(0) } };

	MORI_NO_UNROLL
	for (uint32_t i = lane % MOVE_FIELD_LANES; i < MORI_MAX(fields.slots, fields.units);
	     i += MOVE_FIELD_LANES * MOVE_FIELD_DEPTH) {
		move_load_fields(op, kind, token, &fields, i);
		MORI_NO_UNROLL
		for (uint32_t slot = lane / MOVE_FIELD_LANES; slot < move_slots(op, kind);
		     slot += lanes / MOVE_FIELD_LANES) {
			struct move_place place = move_place_of(op, kind, token, slot);

			if (!place.base && kind == MOVE_PUSH)
				break;
			if (!place.base)
				continue;
			move_store_fields(op, kind, &fields, place, i);
			if (!i && kind != MOVE_PACK)
				((MORI_GLOBAL uint32_t *)(place.base + shape->origins))[place.row] =
					origin;
			if (!i && kind == MOVE_PUSH)
				((MORI_GLOBAL uint32_t *)(place.base + shape->returns))[place.row] =
					origin * shape->fanout + slot;
		}
	}
}

/* For one thread: tokens @first to @end - 1 will be moved by all blocks, or by this one @alone. */
MORI_INLINE void move_prepare(const struct ep_call *op, enum move_kind kind, bool alone,
			      uint32_t first, uint32_t end)
{
	uint32_t waves = mori_waves(op->self) * (alone ? 1 : op->self.blocks);
	bool whole = kind == MOVE_UNPACK || end - first > MOVE_MANY_TOKENS * waves;

	*op->shared->items = ep_cut_rows(op, alone, first, end - first, move_row_bytes(op, kind),
					 whole ? MOVE_LONG_PART : 1);
	ep_use_tickets(op, op->shared->items);
}

/*
 * Does the prepared work. The fields go first, by the last waves. Among rows, their small stores
 * would leave the cache before their neighbours had filled the line.
 */
MORI_INLINE void move_tokens(const struct ep_call *op, enum move_kind kind)
{
	const struct ep_items *items = op->shared->items;
	uint32_t waves = mori_waves(op->self), lane = mori_lane(op->self);
	uint32_t wave = (waves - 1 - mori_wave(op->self)) * items->blocks + items->block;
	bool few = items->tokens <= waves * items->blocks / 2;
	uint32_t lanes = few ? MORI_LANES : MOVE_FIELD_LANES;
	uint32_t at_once = few ? 1 : MORI_LANES / MOVE_FIELD_LANES;

	MORI_NO_UNROLL
	for (uint32_t i = wave * at_once + (few ? 0 : lane / MOVE_FIELD_LANES); i < items->tokens;
	     i += waves * items->blocks * at_once)
		move_fields(op, kind, items->first + i, lane & (lanes - 1), lanes);
	MORI_NO_UNROLL
	for (uint32_t item = ep_first_item(op, items); item < items->count;) {
		uint32_t asked = ep_ask_next(op, items, item);
		uint32_t at = item % items->parts * items->part_bytes;

		move_row(op, kind, items->first + item / items->parts, at,
			 MORI_MIN(at + items->part_bytes, move_row_bytes(op, kind)));
		item = ep_next_item(items, asked);
	}
}

/* Where @source's batch lies, by the slot that its flag named. */
MORI_INLINE MORI_GLOBAL char *move_batch_of(const struct ep_call *op, uint32_t source,
					    uint32_t slot)
{
	uint32_t holder = MORI_RARELY(slot < ep_spares(op)) ? ep_detour_of(op, source).via
							    : ep_holder(op, source);

	return op->shared->peers[holder] + ep_slot(op, slot);
}

/*
 * Finds this rank's rows among the entries of @count units, which are a token of a source each.
 * Sources take turns, which keeps every link busy. A rank that has been evicted may read anything
 * here, so no row is trusted to be in range.
 */
MORI_INLINE void move_find_rows(const struct ep_call *op, uint32_t first_unit, uint32_t count)
{
	const struct mori_ep_shape *shape = op->shape;
	struct ep_shared *shared = op->shared;
	uint32_t fanout = shape->fanout, own = op->link->rank * shape->buckets;

	EP_EACH(op, i, count * fanout) {
		uint32_t slot = i % fanout, unit = first_unit + i / fanout, place, bucket, row;
		uint32_t token = unit / shape->ranks, source = unit % shape->ranks + op->link->rank;
		MORI_GLOBAL const struct mori_ep_entry *entry;
		MORI_GLOBAL char *batch;

		source -= source < shape->ranks ? 0 : shape->ranks;
		shared->tile[i] = MORI_EP_NOWHERE;
		if (token >= plan_tokens(op, source))
			continue;
		batch = move_batch_of(op, source, shared->slots[source]);
		entry = ep_batch_entries(op, batch) + token * fanout + slot;
		place = entry->place;
		bucket = (place >> shape->token_bits) - own;
		if (bucket >= shape->buckets)
			continue;
		row = plan_of(op, source)[MORI_EP_HEADER_WORDS + bucket] +
		      place % (1u << shape->token_bits);
		if (row < shape->capacity)
			shared->tile[i] = row;
		if (slot && bucket && entry[-1].place >> shape->token_bits >= own)
			continue;
		shared->hits[mori_shared_add(&shared->hit_count, 1) % EP_TILE_TOKENS] =
			(struct move_hit){ batch + (uint64_t)token * op->call->in_slot->pitch,
					   source * shape->max_tokens + token, i - slot };
	}
}

/* All blocks unpack this rank's rows of every source's tokens @first to @end - 1. */
MORI_INLINE void move_unpack(const struct ep_call *op, uint32_t first, uint32_t end)
{
	uint32_t tile = MORI_MIN(EP_TILE_TOKENS, EP_TILE_SLOTS / op->shape->fanout);
	uint32_t ranks = op->shape->ranks;
	uint32_t each = mori_divide_up((end - first) * ranks, op->self.blocks);
	uint32_t unit = first * ranks + op->self.block * each;

	MORI_NO_UNROLL
	for (uint32_t last = MORI_MIN(unit + each, end * ranks); unit < last; unit += tile) {
		if (op->self.index == 0)
			op->shared->hit_count = 0;
		mori_block_sync();
		move_find_rows(op, unit, MORI_MIN(tile, last - unit));
		mori_block_sync();
		if (op->self.index == 0)
			move_prepare(op, MOVE_UNPACK, true, 0,
				     MORI_MIN(op->shared->hit_count, EP_TILE_TOKENS));
		mori_block_sync();
		move_tokens(op, MOVE_UNPACK);
		mori_block_sync();
	}
}

#endif
