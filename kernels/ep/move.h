/*
 * Moving tokens. A wave lists a token's places, reads a span of its row once, and stores it to all
 * of them. A few lanes do the same with its ids, weights and scales.
 */
#ifndef MORI_KERNELS_EP_MOVE_H
#define MORI_KERNELS_EP_MOVE_H

#include "kernels/ep/plan.h"
#include "kernels/reduce/send.h"

/* That share the ids, weights and scales of one token. */
#define MOVE_FIELD_LANES MORI_MIN(8, MORI_LANES)
/* Spans in a part when unpacking, or when each wave has more than this many tokens to pack. */
#define MOVE_LONG_PART 4
#define MOVE_MANY_TOKENS 16

/* Packing moves inputs, to records or straight to their final rows. Unpacking moves records. */
enum move_kind {
	MOVE_PACK,
	MOVE_UNPACK
};

/* A final row in the heap at base, or the record at base. No base means no place. */
struct move_place {
	MORI_GLOBAL char *base;
	uint32_t row;
};

/* A token's fields. The weights and scales may be NULL. */
struct move_source {
	MORI_GLOBAL const char *row, *ids, *weights, *scales;
};

MORI_INLINE bool move_makes_records(const struct dispatch *d, enum move_kind kind)
{
	return kind == MOVE_PACK && !ep_pushes(&d->op);
}

/* Whether packing reads the entries, and so has to wait for the routers. */
MORI_INLINE bool move_packs_by_entries(const struct ep_call *op)
{
	return ep_pushes(op) || (ep_spans(op) && ep_masks(op));
}

/* The most places that a token has. */
MORI_INLINE uint32_t move_slots(const struct ep_call *op, enum move_kind kind)
{
	if (kind == MOVE_UNPACK)
		return op->shape->group_fanout;
	return (move_packs_by_entries(op) ? op->shape->fanout : 0) + !ep_pushes(op);
}

MORI_INLINE uint32_t move_list_of(const struct ep_call *op)
{
	return mori_wave(op->self) * (op->shape->fanout + 1);
}

/* The records that this rank sends to @group. Without a mask, all groups are sent the same. */
MORI_INLINE uint64_t move_records_for(const struct ep_call *op, uint32_t group)
{
	return ep_slot_for(op, op->shape->records, op->group, ep_masks(op) ? group : op->group);
}

MORI_INLINE MORI_GLOBAL const struct mori_ep_entry *move_entries_of(const struct dispatch *d,
								    uint32_t token)
{
	return (MORI_GLOBAL const struct mori_ep_entry *)(d->mine->routes +
							  d->op.shape->routes.entries) +
	       token * d->op.shape->fanout;
}

/* The row that an entry was granted. The grants are in the payloads. */
MORI_INLINE struct move_place move_granted_row(const struct dispatch *d, uint32_t token,
					       uint32_t slot)
{
	uint32_t place = move_entries_of(d, token)[slot].place, bits = d->op.shape->token_bits;
	uint32_t bucket = place >> bits;

	if (place == MORI_EP_NOWHERE)
		return (struct move_place){ 0, 0 };
	return (struct move_place){ d->op.shared->peers[ep_rank_of_bucket(&d->op, bucket)],
				    d->shared->move.payloads[bucket] + place - (bucket << bits) };
}

/* Slot 0 is the token's own record. With a mask, each group that it goes to gets another. */
MORI_INLINE struct move_place move_record(const struct dispatch *d, uint32_t token, uint32_t slot)
{
	const struct ep_call *op = &d->op;
	uint32_t group = op->group;

	if (move_packs_by_entries(op) && slot) {
		MORI_GLOBAL const struct mori_ep_entry *entry =
			move_entries_of(d, token) + slot - 1;
		uint32_t buckets = op->shape->group_ranks * op->shape->buckets,
			 bits = op->shape->token_bits;

		group = (entry->place >> bits) / buckets;
		if (entry->place == MORI_EP_NOWHERE ||
		    (slot > 1 && (entry[-1].place >> bits) / buckets == group) ||
		    ep_is_mapped(op, ep_rank_of(ep_rail(op), group)) ||
		    ep_is_silent(op, ep_rank_of(ep_rail(op), group)))
			return (struct move_place){ 0, 0 };
	}
	return (struct move_place){ op->link->heap + move_records_for(op, group) +
					    (uint64_t)token * d->call->record.bytes,
				    0 };
}

/* Here and below, @token is the number of a hit when unpacking. */
MORI_INLINE struct move_place move_place_of(const struct dispatch *d, enum move_kind kind,
					    uint32_t token, uint32_t slot)
{
	const struct move_shared *shared = &d->shared->move;
	uint32_t row;

	if (slot >= move_slots(&d->op, kind))
		return (struct move_place){ 0, 0 };
	if (kind == MOVE_PACK)
		return ep_pushes(&d->op) ? move_granted_row(d, token, slot)
					 : move_record(d, token, slot);
	row = shared->payloads[EP_PAYLOADS + shared->hits[token].entries + slot];
	return (struct move_place){ row == MORI_EP_NOWHERE ? 0 : d->op.link->heap, row };
}

MORI_INLINE struct move_source move_source_of(const struct dispatch *d, enum move_kind kind,
					      uint64_t token)
{
	const struct mori_ep_dispatch_rank *mine = d->mine;
	const struct mori_ep_shape *shape = d->op.shape;

	if (kind == MOVE_UNPACK) {
		MORI_GLOBAL const char *record = d->shared->move.hits[token].record;
		uint32_t parts = d->shared->parts - 1;

		return (struct move_source){ record, record + d->call->record.ids,
					     parts & 1 ? record + d->call->record.weights : 0,
					     parts & 2 ? record + d->call->record.scales : 0 };
	}
	return (struct move_source){
		mine->rows + token * d->call->input_bytes,
		(MORI_GLOBAL const char *)(mine->ids + (token * shape->top_k << mine->wide_ids)),
		mine->weights ? (MORI_GLOBAL const char *)(mine->weights + token * shape->top_k)
			      : 0,
		mine->scales ? mine->scales + token * shape->scale_bytes : 0,
	};
}

/* From one word of a row's scales to the next. */
MORI_INLINE uint32_t move_scale_stride(const struct dispatch *d, enum move_kind kind)
{
	return d->call->by_column && !move_makes_records(d, kind) ? d->op.shape->scale_rows * 4 : 4;
}

MORI_INLINE MORI_GLOBAL char *move_scales_at(const struct dispatch *d, enum move_kind kind,
					     struct move_place place)
{
	const struct mori_ep_shape *shape = d->op.shape;
	uint64_t group;

	if (move_makes_records(d, kind))
		return place.base + d->call->record.scales;
	if (!d->call->by_column)
		return place.base + shape->scales + (uint64_t)place.row * shape->scale_bytes;
	group = shape->layout == MORI_EP_PADDED ? place.row / shape->expert_rows : 0;
	return place.base + shape->scales + group * shape->scale_bytes * shape->scale_rows +
	       (place.row - group * shape->expert_rows) * 4;
}

/* A wave moves bytes @begin to @end of a token's row. */
MORI_INLINE void move_row(const struct dispatch *d, enum move_kind kind, uint32_t token,
			  uint32_t begin, uint32_t end)
{
	const struct ep_call *op = &d->op;
	struct move_shared *shared = &d->shared->move;
	struct mori_quant quant = kind == MOVE_PACK ? d->call->quant : (struct mori_quant){ 0 };
	uint32_t list = move_list_of(op), lane = mori_lane(op->self);
	bool records = move_makes_records(d, kind);
	struct mori_targets to = { &shared->targets[list],
				   &shared->scale_targets[list],
				   0,
				   0,
				   move_scale_stride(d, kind),
				   !records && d->call->streaming,
				   records || d->call->row_bytes % 16 == 0 };

	mori_wave_sync();
	MORI_NO_UNROLL
	for (uint32_t first = 0; first < move_slots(op, kind); first += MORI_LANES) {
		struct move_place place = move_place_of(d, kind, token, first + lane);
		uint32_t at = list + ep_append(op, place.base, &to.count);

		if (!place.base)
			continue;
		shared->targets[at] =
			place.base +
			(records ? 0 : op->shape->rows + (uint64_t)place.row * d->call->row_bytes);
		if (quant.kind)
			shared->scale_targets[at] = move_scales_at(d, kind, place);
	}
	mori_wave_sync();
	/* Tokens start at different peers, which keeps every link busy. */
	if (kind == MOVE_PACK && !records)
		to.turn = (token + op->link->rank) % 8 * to.count / 8;
	if (to.count)
		mori_send_span(quant, &to, move_source_of(d, kind, token).row, begin, end, lane);
}

/* Scales move in the widest units that their addresses allow: packs, words or bytes. */
MORI_INLINE uint32_t move_scale_unit(const struct dispatch *d, enum move_kind kind,
				     MORI_GLOBAL const char *scales)
{
	uint32_t bits =
		(uint32_t)(uint64_t)scales | d->op.shape->scale_bytes | d->call->scale_bytes;

	if (move_scale_stride(d, kind) == 4 && mori_packs_fit(bits))
		return MORI_PACK_BYTES;
	return bits % 4 ? 1 : 4;
}

/* What one lane holds of a token's fields: an id, its weight, and a unit of the scales. */
struct move_fields {
	bool has_id, has_weight;
	uint32_t id, weight;
	uint32_t unit, bytes; /* of the scales; bytes is 0 past their end */
	mori_pack scales;
};

MORI_INLINE void move_store_fields(const struct dispatch *d, enum move_kind kind,
				   const struct move_fields *fields, struct move_place place,
				   uint32_t i)
{
	const struct mori_ep_shape *shape = d->op.shape;
	bool records = move_makes_records(d, kind);
	MORI_GLOBAL char *slot =
		place.base + ((records ? 0 : (uint64_t)place.row * shape->top_k) + i) * 4;
	MORI_GLOBAL char *scales = move_scales_at(d, kind, place);

	if (fields->has_id)
		*(MORI_GLOBAL uint32_t *)(slot + (records ? d->call->record.ids : shape->ids)) =
			fields->id;
	if (fields->has_weight)
		*(MORI_GLOBAL uint32_t *)(slot + (records ? d->call->record.weights
							  : shape->weights)) = fields->weight;
	if (fields->bytes == MORI_PACK_BYTES)
		mori_store(scales + i * MORI_PACK_BYTES, fields->scales);
	else if (MORI_LANES == 1 && fields->bytes && fields->unit == MORI_PACK_BYTES)
		mori_store_some(scales + i * MORI_PACK_BYTES, fields->scales, fields->bytes);
	else if (fields->bytes == 4)
		*(MORI_GLOBAL uint32_t *)(scales + (uint64_t)i * move_scale_stride(d, kind)) =
			fields->scales[0];
	else if (fields->bytes)
		scales[i] = fields->scales[0];
	MORI_NO_UNROLL
	for (uint32_t at = d->call->scale_bytes - d->call->scale_padding;
	     kind == MOVE_PACK && !i && MORI_RARELY(at < d->call->scale_bytes); at++)
		scales[(uint64_t)(at / 4) * move_scale_stride(d, kind) + at % 4] = 0;
}

/* @lanes move a token's ids, weights and scales. Each few of them take some of the places. */
MORI_INLINE void move_fields(const struct dispatch *d, enum move_kind kind, uint32_t token,
			     uint32_t lane, uint32_t lanes)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	const struct move_source from = move_source_of(d, kind, token);
	uint32_t unit = move_scale_unit(d, kind, from.scales),
		 bytes = from.scales ? d->call->scale_bytes : 0;
	uint32_t origin = kind == MOVE_UNPACK ? d->shared->move.hits[token].origin
					      : op->link->rank * shape->max_tokens + token;

	MORI_NO_UNROLL
	for (uint32_t i = lane % MOVE_FIELD_LANES; i < shape->top_k || i * unit < bytes;
	     i += MOVE_FIELD_LANES) {
		struct move_fields fields = { i < shape->top_k,
					      i < shape->top_k && from.weights,
					      0,
					      0,
					      unit,
					      i * unit < bytes ? MORI_MIN(unit, bytes - i * unit)
							       : 0,
					      mori_splat(0) };

		if (fields.has_id)
			fields.id = kind == MOVE_PACK ? ep_load_id(from.ids, d->mine->wide_ids, i)
						      : mori_load_32(from.ids + i * 4);
		if (fields.has_weight)
			fields.weight = mori_load_32(from.weights + i * 4);
		if (fields.bytes && unit == MORI_PACK_BYTES)
			fields.scales = MORI_LANES == 1 ? mori_load_some(from.scales + i * unit,
									 fields.bytes)
							: mori_load(from.scales + i * unit);
		else if (fields.bytes)
			fields.scales[0] = unit == 4 ? mori_load_32(from.scales + i * 4)
						     : (uint8_t)from.scales[i];
		MORI_NO_UNROLL
		for (uint32_t slot = lane / MOVE_FIELD_LANES; slot < move_slots(op, kind);
		     slot += lanes / MOVE_FIELD_LANES) {
			struct move_place place = move_place_of(d, kind, token, slot);

			if (!place.base && ep_pushes(op))
				break;
			if (!place.base)
				continue;
			move_store_fields(d, kind, &fields, place, i);
			if (!i && !move_makes_records(d, kind))
				((MORI_GLOBAL uint32_t *)(place.base + shape->origins))[place.row] =
					origin;
			if (!i && ep_pushes(op))
				((MORI_GLOBAL uint32_t *)(place.base + shape->returns))[place.row] =
					origin * shape->fanout + slot;
		}
	}
}

/* For one thread: @count tokens from @first on are moved by all blocks, or by this one @alone. */
MORI_INLINE void move_prepare(const struct dispatch *d, enum move_kind kind, bool alone,
			      uint32_t first, uint32_t count)
{
	const struct ep_call movers = ep_alone(&d->op, alone);
	uint32_t bytes = kind == MOVE_PACK ? d->call->input_bytes : d->call->row_bytes,
		 waves = d->shared->waves;
	bool whole = kind == MOVE_UNPACK || count > MOVE_MANY_TOKENS * waves * movers.self.blocks;
	struct move_work work = { first, count, movers.self.block, movers.self.blocks,
				  ep_cut_rows(&movers, count, bytes, waves, MORI_COPY_SPAN,
					      whole ? MOVE_LONG_PART : 1) };

	if (!ep_spans(&d->op) && !alone)
		ep_use_tickets(&work.items);
	d->shared->work = work;
}

/*
 * Does the prepared work. The fields go first, by the last waves. Among rows, their small stores
 * would leave the cache before their neighbours had filled the line.
 */
MORI_INLINE void move_tokens(const struct dispatch *d, enum move_kind kind)
{
	const struct move_work *work = &d->shared->work;
	struct ep_call movers = d->op;
	uint32_t bytes = kind == MOVE_PACK ? d->call->input_bytes : d->call->row_bytes;
	uint32_t waves = mori_waves(movers.self), lane = mori_lane(movers.self), item;
	uint32_t all = waves * work->blocks,
		 wave = (waves - 1 - mori_wave(movers.self)) * work->blocks + work->block;
	bool few = work->count <= all / 2;
	uint32_t at_once = few ? 1 : MORI_LANES / MOVE_FIELD_LANES;

	MORI_NO_UNROLL
	for (uint32_t i = wave * at_once + (few ? 0 : lane / MOVE_FIELD_LANES); i < work->count;
	     i += all * at_once)
		move_fields(d, kind, work->first + i, few ? lane : lane % MOVE_FIELD_LANES,
			    few ? MORI_LANES : MOVE_FIELD_LANES);
	movers.self.block = work->block;
	movers.self.blocks = work->blocks;
	item = ep_first_item(&movers, &work->items, d->shared->waves);
	MORI_NO_UNROLL
	while (item < work->items.count) {
		uint32_t asked = ep_ask_next(&d->op, &work->items, item);
		uint32_t at = item % work->items.parts * work->items.part_bytes;

		move_row(d, kind, work->first + item / work->items.parts, at,
			 MORI_MIN(at + work->items.part_bytes, bytes));
		item = ep_next_item(&d->op, &work->items, asked);
	}
}

/* For one thread. A small batch's blocks pack the tokens that they have routed. */
MORI_INLINE void dispatch_prepare_pack(const struct dispatch *d)
{
	const struct route *route = &d->shared->routing;
	uint32_t first = MORI_MAX(d->packed, route->alone ? route->begin : 0);
	uint32_t end =
		MORI_MIN(d->packed + d->shared->chunk, route->alone ? route->end : d->mine->tokens);

	move_prepare(d, MOVE_PACK, route->alone, first, MORI_MAX(end, first) - first);
}

/*
 * Finds this rank's rows among the entries of @count units, which are a token of a source each.
 * Sources take turns, which keeps every link busy. A rank that has been evicted may read anything
 * here, so no row is trusted to be in range.
 */
MORI_INLINE void move_find_rows(const struct dispatch *d, uint32_t first_unit, uint32_t count)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	struct move_shared *shared = &d->shared->move;
	uint32_t fanout = shape->group_fanout, own = op->link->rank * shape->buckets;

	EP_EACH(op, i, count * fanout) {
		uint32_t slot = i % fanout, unit = first_unit + i / fanout;
		uint32_t token = unit / shape->ranks, source = unit % shape->ranks + op->link->rank;
		MORI_GLOBAL const struct mori_ep_entry *entry;
		uint32_t place, bucket, row;

		source -= source < shape->ranks ? 0 : shape->ranks;
		shared->payloads[EP_PAYLOADS + i] = MORI_EP_NOWHERE;
		if (token >= plan_tokens(d, source))
			continue;
		entry = dispatch_entries_in(d, dispatch_manifest_of(d, source)) + token * fanout +
			slot;
		place = entry->place;
		bucket = (place >> shape->token_bits) - own;
		if (bucket >= shape->buckets)
			continue;
		row = plan_of(d, source)[MORI_EP_HEADER_WORDS + bucket] +
		      place % (1u << shape->token_bits);
		if (row < shape->capacity)
			shared->payloads[EP_PAYLOADS + i] = row;
		if (slot && bucket && entry[-1].place >> shape->token_bits >= own)
			continue;
		shared->hits[mori_shared_add(&shared->hit_count, 1) % MOVE_TILE] =
			(struct move_hit){ op->shared->peers[ep_holder(op, source)] +
						   ep_slot_from(shape->records,
								ep_group_of(op, source)) +
						   (uint64_t)token * d->call->record.bytes,
					   source * shape->max_tokens + token, i - slot };
	}
}

/* All blocks unpack this rank's rows of every source's tokens @first to @end - 1. */
MORI_INLINE void dispatch_unpack(const struct dispatch *d, uint32_t first, uint32_t end)
{
	const struct ep_call *op = &d->op;
	struct move_shared *shared = &d->shared->move;
	uint32_t ranks = op->shape->ranks,
		 each = mori_divide_up((end - first) * ranks, op->self.blocks);
	uint32_t unit = first * ranks + op->self.block * each,
		 last = MORI_MIN(unit + each, end * ranks);

	MORI_NO_UNROLL
	for (uint32_t tile = d->shared->tile; unit < last; unit += tile) {
		if (op->self.index == 0)
			shared->hit_count = 0;
		mori_block_sync();
		move_find_rows(d, unit, MORI_MIN(tile, last - unit));
		mori_block_sync();
		if (op->self.index == 0)
			move_prepare(d, MOVE_UNPACK, true, 0,
				     MORI_MIN(shared->hit_count, MOVE_TILE));
		mori_block_sync();
		move_tokens(d, MOVE_UNPACK);
		if (unit + tile < last)
			mori_block_sync();
	}
}

#endif
