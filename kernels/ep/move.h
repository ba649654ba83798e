/*
 * Moving tokens. A wave lists a token's places, reads the token once, and stores it to all of them.
 * Packing moves inputs, to records or straight to their final rows. Unpacking moves records.
 */
#ifndef MORI_KERNELS_EP_MOVE_H
#define MORI_KERNELS_EP_MOVE_H

#include "kernels/ep/plan.h"
#include "kernels/reduce/send.h"

/* Items for each wave, so that waves end at about the same time. */
#define MOVE_ITEMS 32

/* A token is moved in pieces: the spans of its row, then each other field. */
struct move {
	enum dispatch_form from, to;
	struct mori_quant quant;
	uint32_t fields; /* a bit for each that is moved */
	uint32_t spans, parts;
	uint32_t waves; /* of a block, that have room for a list */
	uint32_t list;	/* this wave's first place */
};

/* For one thread. A barrier must follow. */
MORI_INLINE void move_describe_forms(const struct dispatch *d)
{
	const struct mori_ep_shape *shape = d->op.shape;
	const struct mori_ep_dispatch_rank *mine = d->mine;
	struct dispatch_array *in = d->shared->arrays[FORM_INPUT],
			      *record = d->shared->arrays[FORM_RECORD],
			      *out = d->shared->arrays[FORM_OUTPUT];
	uint32_t row = d->call->row_bytes, slots = shape->top_k * 4, scales = shape->scale_bytes;
	struct mori_ep_record at = mori_ep_record_of(shape, row);

	in[FIELD_ROW] = (struct dispatch_array){ (uint64_t)mine->rows, d->call->input_bytes,
						 d->call->input_bytes };
	in[FIELD_IDS] = (struct dispatch_array){ (uint64_t)mine->ids, slots, slots };
	in[FIELD_WEIGHTS] = (struct dispatch_array){ (uint64_t)mine->weights, slots, slots };
	in[FIELD_SCALES] = (struct dispatch_array){ (uint64_t)mine->scales, scales, scales };
	record[FIELD_ROW] = (struct dispatch_array){ 0, at.bytes, row };
	record[FIELD_IDS] = (struct dispatch_array){ at.ids, at.bytes, slots };
	record[FIELD_WEIGHTS] = (struct dispatch_array){ at.weights, at.bytes, slots };
	record[FIELD_SCALES] = (struct dispatch_array){ at.scales, at.bytes, scales };
	out[FIELD_ROW] = (struct dispatch_array){ shape->rows, row, row };
	out[FIELD_IDS] = (struct dispatch_array){ shape->ids, slots, slots };
	out[FIELD_WEIGHTS] = (struct dispatch_array){ shape->weights, slots, slots };
	out[FIELD_SCALES] = (struct dispatch_array){ shape->scales, scales, scales };
}

/* @tokens are to be shared among @blocks, and each has up to @places. */
MORI_INLINE struct move move_of(const struct dispatch *d, enum dispatch_form from,
				enum dispatch_form to, uint32_t tokens, uint32_t blocks,
				uint32_t places)
{
	struct move move = { .from = from, .to = to };
	uint32_t parts = from == FORM_INPUT ? dispatch_parts(d) : d->shared->parts;

	if (from == FORM_INPUT)
		move.quant = d->call->quant;
	move.fields = (parts - 1) << FIELD_WEIGHTS | 1 << FIELD_IDS | 1 << FIELD_ROW;
	if (move.quant.kind)
		move.fields &= ~(1u << FIELD_SCALES);
	move.spans = mori_divide_up(d->shared->arrays[from][FIELD_ROW].bytes,
				    mori_send_span_bytes(move.quant));
	move.waves = MORI_MIN(mori_waves(d->op.self), DISPATCH_PLACES / places);
	move.parts = MORI_LANES == 1 ? 1
				     : MORI_MIN(mori_divide_up(MOVE_ITEMS * move.waves * blocks,
							       MORI_MAX(tokens, 1)),
						move.spans + FIELDS - 1);
	move.list = mori_wave(d->op.self) * places;
	return move;
}

MORI_INLINE void move_clear_places(const struct dispatch *d)
{
	mori_wave_sync();
	if (mori_lane(d->op.self) == 0)
		d->shared->move.place_counts[mori_wave(d->op.self)] = 0;
	mori_wave_sync();
}

/* For any lane. */
MORI_INLINE void move_add_place(const struct dispatch *d, const struct move *move,
				MORI_GLOBAL char *base, uint32_t row)
{
	struct move_shared *shared = &d->shared->move;
	uint32_t at = move->list + mori_shared_add(&shared->place_counts[mori_wave(d->op.self)], 1);

	shared->bases[at] = (uint64_t)base;
	shared->rows[at] = row;
}

MORI_INLINE MORI_GLOBAL char *move_address(uint64_t address)
{
	return (MORI_GLOBAL char *)address; /* NOLINT(performance-no-int-to-ptr) */
}

MORI_INLINE MORI_GLOBAL char *move_target(const struct dispatch *d, const struct move *move,
					  uint32_t field, uint32_t place, bool by_column)
{
	const struct mori_ep_shape *shape = d->op.shape;
	struct dispatch_array to = d->shared->arrays[move->to][field];
	uint32_t row = d->shared->move.rows[place];
	uint64_t at = (uint64_t)row * to.stride;

	if (by_column)
		at = (uint64_t)(row / shape->expert_rows) * to.bytes * shape->scale_rows +
		     (uint64_t)(row % shape->expert_rows) * 4;
	return move_address(d->shared->move.bases[place] + to.at + at);
}

MORI_INLINE void move_to_columns(const struct mori_targets *to, MORI_GLOBAL const char *from,
				 uint32_t words, uint32_t lane)
{
	MORI_NO_UNROLL
	for (uint32_t i = lane; i < words; i += MORI_LANES) {
		uint32_t word = ((MORI_GLOBAL const uint32_t *)from)[i];

		MORI_NO_UNROLL
		for (uint32_t target = 0; target < to->count; target++)
			*(MORI_GLOBAL uint32_t *)(to->rows[target] +
						  (uint64_t)i * to->scale_stride) = word;
	}
}

/* A wave moves part @part of token @token of the arrays at @base to the places that it has listed.
 */
MORI_INLINE void move_token(const struct dispatch *d, const struct move *move, uint64_t base,
			    uint32_t token, uint32_t part)
{
	struct move_shared *shared = &d->shared->move;
	uint32_t lane = mori_lane(d->op.self), span = mori_send_span_bytes(move->quant), count;
	bool by_column = move->to == FORM_OUTPUT && d->call->by_column;

	mori_wave_sync();
	count = shared->place_counts[mori_wave(d->op.self)];
	MORI_NO_UNROLL
	for (uint32_t piece = part; count && piece < move->spans + FIELDS - 1;
	     piece += move->parts) {
		uint32_t field = piece < move->spans ? FIELD_ROW : piece - move->spans + 1;
		struct dispatch_array from = d->shared->arrays[move->from][field],
				      to = d->shared->arrays[move->to][field];
		MORI_GLOBAL const char *row =
			move_address(base + from.at + (uint64_t)token * from.stride);
		uint32_t begin = field ? 0 : piece * span;
		uint32_t end = field ? from.bytes : MORI_MIN(begin + span, from.bytes);
		struct mori_quant quant = field ? (struct mori_quant){ 0 } : move->quant;
		/* Tokens start at different places, which keeps every link busy. */
		const struct mori_targets targets = {
			&shared->targets[move->list],
			&shared->scale_targets[move->list],
			count,
			(token + d->op.link->rank) % 8 * count / 8,
			by_column ? d->op.shape->scale_rows * 4 : 4,
			!field && move->to == FORM_OUTPUT && d->call->streaming,
			(to.at | to.stride) % 16 == 0,
		};

		if (!(move->fields >> field & 1))
			continue;
		mori_wave_sync();
		MORI_NO_UNROLL
		for (uint32_t place = move->list + lane; place < move->list + count;
		     place += MORI_LANES) {
			shared->targets[place] = move_target(d, move, field, place,
							     by_column && field == FIELD_SCALES);
			if (quant.kind)
				shared->scale_targets[place] =
					move_target(d, move, FIELD_SCALES, place, by_column);
		}
		mori_wave_sync();
		if (by_column && field == FIELD_SCALES) {
			move_to_columns(&targets, row, from.bytes / 4, lane);
			continue;
		}
		MORI_NO_UNROLL
		for (; begin < end; begin += span)
			mori_send_span(quant, &targets, row, begin, MORI_MIN(begin + span, end),
				       lane);
	}
}

/* The records that this rank sends to @group. Without a mask, all groups are sent the same. */
MORI_INLINE uint64_t move_records_for(const struct ep_call *op, uint32_t group)
{
	return ep_slot_for(op, op->shape->records, op->group, op->shape->masks ? group : op->group);
}

/* Whether packing reads the entries, and so has to wait for the routers. */
MORI_INLINE bool move_packs_by_entries(const struct mori_ep_shape *shape)
{
	return shape->pushes || (shape->masks && shape->groups > 1);
}

/* A lane lists the final row that the token's entry @slot was granted, or a record for its group.
 */
MORI_INLINE void move_list_entry(const struct dispatch *d, const struct move *move, uint32_t token,
				 uint32_t slot, bool with_origin)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t index = token * shape->fanout + slot;
	MORI_GLOBAL const struct mori_ep_entry *entry =
		(MORI_GLOBAL const struct mori_ep_entry *)(d->mine->routes +
							   shape->routes.entries) +
		index;
	uint32_t place = entry->place, bucket = place >> shape->token_bits;

	if (place == MORI_EP_NOWHERE)
		return;
	if (shape->pushes) {
		uint32_t rank = shape->layout == MORI_EP_FLAT
					? bucket
					: bucket * shape->expert_inverse >> 32;
		uint32_t row =
			d->shared->move.payloads[bucket] + place - (bucket << shape->token_bits);
		MORI_GLOBAL char *heap = op->shared->ctx.peers[rank];

		move_add_place(d, move, heap, row);
		if (!with_origin)
			return;
		((MORI_GLOBAL uint32_t *)(heap + shape->origins))[row] =
			op->link->rank * shape->max_tokens + token;
		((MORI_GLOBAL uint32_t *)(heap + shape->returns))[row] =
			op->link->rank * shape->max_tokens * shape->fanout + index;
	} else {
		uint32_t buckets = shape->group_ranks * shape->buckets, group = bucket / buckets;
		uint32_t rank = ep_rank_of(ep_rail(op), group);

		if ((!slot || (entry[-1].place >> shape->token_bits) / buckets != group) &&
		    !ep_is_mapped(op, rank) && !ep_is_silent(op, rank))
			move_add_place(d, move, op->link->heap + move_records_for(op, group),
				       token);
	}
}

/* All blocks pack tokens @first to @end - 1. */
MORI_INLINE void dispatch_pack(const struct dispatch *d, uint32_t first, uint32_t end)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t slots = move_packs_by_entries(shape) ? shape->fanout : 0,
		 lane = mori_lane(op->self);
	const struct move move = move_of(d, FORM_INPUT, shape->pushes ? FORM_OUTPUT : FORM_RECORD,
					 end - first, op->self.blocks, slots + !shape->pushes);

	MORI_NO_UNROLL
	for (uint32_t item = ep_wave(op);
	     mori_wave(op->self) < move.waves && item < (end - first) * move.parts;
	     item += move.waves * op->self.blocks) {
		uint32_t token = first + item / move.parts;
		/* A wave's items would otherwise all be the same part, and some parts are small. */
		uint32_t part = (item + token) % move.parts;

		move_clear_places(d);
		if (!shape->pushes && !lane)
			move_add_place(d, &move, op->link->heap + move_records_for(op, op->group),
				       token);
		MORI_NO_UNROLL
		for (uint32_t slot = lane; slot < slots; slot += MORI_LANES)
			move_list_entry(d, &move, token, slot, part == move.parts - 1);
		move_token(d, &move, 0, token, part);
	}
}

/* Sources take turns token by token, which keeps every link busy. */
MORI_INLINE uint32_t move_source_of(const struct dispatch *d, uint32_t unit)
{
	return (unit + d->op.link->rank) % d->op.link->ranks;
}

/*
 * Finds this rank's rows among the entries of @count units, which are a token of a source each. A
 * rank that has been evicted may read anything here, so no row is trusted to be in range.
 */
MORI_INLINE void move_find_rows(const struct dispatch *d, uint32_t first_unit, uint32_t count)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	struct move_shared *shared = &d->shared->move;
	uint32_t fanout = shape->group_fanout, own = op->link->rank * shape->buckets;

	EP_EACH(op, i, count * fanout) {
		uint32_t unit = first_unit + i / fanout, slot = i % fanout;
		uint32_t source = move_source_of(d, unit), token = unit / op->link->ranks;
		MORI_GLOBAL const struct mori_ep_entry *entry;
		uint32_t place, bucket, row;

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
		if (!slot || !bucket || entry[-1].place >> shape->token_bits < own)
			shared->hits[mori_shared_add(&shared->hit_count, 1) % EP_TILE] = i / fanout;
	}
}

MORI_INLINE void move_hits(const struct dispatch *d, uint32_t first_unit, uint32_t hits)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	const struct move_shared *shared = &d->shared->move;
	const struct move move = move_of(d, FORM_RECORD, FORM_OUTPUT, hits, 1, shape->group_fanout);

	MORI_NO_UNROLL
	for (uint32_t item = mori_wave(op->self);
	     mori_wave(op->self) < move.waves && item < hits * move.parts; item += move.waves) {
		uint32_t hit = shared->hits[item % hits], part = item / hits;
		uint32_t source = move_source_of(d, first_unit + hit);
		uint32_t token = (first_unit + hit) / op->link->ranks;
		MORI_GLOBAL char *records =
			op->shared->ctx.peers[ep_holder(op, source)] +
			ep_slot_from(shape->records, source / shape->group_ranks);

		move_clear_places(d);
		MORI_NO_UNROLL
		for (uint32_t slot = mori_lane(op->self); slot < shape->group_fanout;
		     slot += MORI_LANES) {
			uint32_t row =
				shared->payloads[EP_PAYLOADS + hit * shape->group_fanout + slot];

			if (row == MORI_EP_NOWHERE)
				continue;
			move_add_place(d, &move, op->link->heap, row);
			if (part == move.parts - 1)
				((MORI_GLOBAL uint32_t *)(op->link->heap + shape->origins))[row] =
					source * shape->max_tokens + token;
		}
		move_token(d, &move, (uint64_t)records, token, part);
	}
}

/* All blocks unpack this rank's rows of every source's tokens @first to @end - 1. */
MORI_INLINE void dispatch_unpack(const struct dispatch *d, uint32_t first, uint32_t end)
{
	const struct ep_call *op = &d->op;
	struct move_shared *shared = &d->shared->move;
	uint32_t ranks = op->link->ranks, units = (end - first) * ranks;
	uint32_t unit = first * ranks + mori_share(units, op->self.block, op->self.blocks);
	uint32_t last = first * ranks + mori_share(units, op->self.block + 1, op->self.blocks);

	MORI_NO_UNROLL
	for (uint32_t tile = EP_TILE / op->shape->group_fanout; unit < last; unit += tile) {
		if (op->self.index == 0)
			shared->hit_count = 0;
		mori_block_sync();
		move_find_rows(d, unit, MORI_MIN(tile, last - unit));
		mori_block_sync();
		move_hits(d, unit, MORI_MIN(shared->hit_count, EP_TILE));
		mori_block_sync();
	}
}

#endif
