/*
 * Dispatch. Ranks exchange counts, so every row's place is known before any is written: rows lie
 * in order of source rank and then token, and overflow is found by all ranks alike.
 *
 * A rank's counts also show that it has entered this call, and so is done with the last call's
 * output. It cannot send the next counts until every peer has delivered, which a peer does only
 * after reading these. So nothing needs a second buffer.
 */
#ifndef MORI_KERNELS_EP_DISPATCH_H
#define MORI_KERNELS_EP_DISPATCH_H

#include "kernels/ep/ep.h"

/* A block works through its tokens a tile at a time. */
#define DISPATCH_TILE 256
#define DISPATCH_PLACES 4096
/* Ids, weights and scales. */
#define DISPATCH_FIELDS 3
/* Fields of dispatch_signature(), above the bytes in a row. */
#define DISPATCH_DTYPE_SHIFT 26
#define DISPATCH_PARTS_SHIFT 29

/* An array with a row for each token, and the heap offset that it is delivered to. */
struct dispatch_field {
	MORI_GLOBAL const char *from;
	uint64_t to;
	uint32_t bytes;
};

struct dispatch_shared {
	struct mori_block_ctx ctx;
	struct dispatch_field fields[DISPATCH_FIELDS];
	uint32_t bad_ids;
	/* For each destination: */
	uint32_t sending[MORI_EP_MAX_RANKS];  /* rows from this rank */
	uint32_t incoming[MORI_EP_MAX_RANKS]; /* rows from all ranks */
	uint32_t next_row[MORI_EP_MAX_RANKS]; /* where this tile's rows start */
	uint32_t members[MORI_EP_MAX_RANKS][DISPATCH_TILE / 32];
	/* For each token of the tile: */
	uint64_t destinations[DISPATCH_TILE];
	union {
		uint32_t places[DISPATCH_PLACES];
		uint32_t expert_counts[MORI_EP_MAX_LOCAL_EXPERTS];
	};
};

struct dispatch {
	const struct mori_ep_dispatch_launch *launch;
	const struct mori_ep_shape *shape;
	const struct mori_ep_dispatch_rank *mine;
	const struct mori_link *link;
	struct dispatch_shared *shared;
	struct mori_thread self;
};

MORI_INLINE void dispatch_step(const struct dispatch *op, enum mori_trace_slot step)
{
	mori_trace_step(&op->shared->ctx.tracer, op->self, step);
}

/* An expert's rank, as a bit. -1 is an empty slot; other ids out of range are counted. */
MORI_INLINE uint64_t dispatch_rank_bit(const struct dispatch *op, uint32_t id, uint32_t *bad)
{
	if (id < op->link->ranks * op->shape->local_experts)
		return UINT64_C(1) << (id * op->shape->expert_inverse >> 32);
	*bad += id != (uint32_t)-1;
	return 0;
}

MORI_INLINE uint64_t dispatch_destinations(const struct dispatch *op, uint32_t token, uint32_t *bad)
{
	uint32_t bytes = op->shape->top_k * 4, at = 0;
	MORI_GLOBAL const char *ids =
		(MORI_GLOBAL const char *)op->mine->ids + (uint64_t)token * bytes;
	uint64_t ranks = 0;

	MORI_NO_UNROLL
	for (; at + MORI_PACK_BYTES <= bytes && mori_packs_fit((uint64_t)op->mine->ids | bytes);
	     at += MORI_PACK_BYTES) {
		mori_pack pack = mori_load(ids + at);

		MORI_UNROLL
		for (uint32_t i = 0; i < MORI_PACK_BYTES / 4; i++)
			ranks |= dispatch_rank_bit(op, pack[i], bad);
	}
	MORI_NO_UNROLL
	for (; at < bytes; at += 4)
		ranks |= dispatch_rank_bit(op, *(MORI_GLOBAL const uint32_t *)(ids + at), bad);
	return ranks;
}

/* Prefetches what the count exchange reads. */
MORI_INLINE void dispatch_prefetch_routing(const struct dispatch *op, uint32_t end)
{
	uint32_t ranks = op->link->ranks;

	mori_prefetch_range(op->mine->ids,
			    (uint64_t)(op->self.block ? end : op->mine->tokens) * op->shape->top_k *
				    4,
			    op->self);
	mori_prefetch_range(ep_control(op->link)->counts, ranks * (ranks + 1) * sizeof(uint64_t),
			    op->self);
	mori_prefetch_range(ep_control(op->link)->delivered, ranks * sizeof(uint64_t), op->self);
}

/* Get memory moving while the counts are on their way. */
MORI_INLINE void dispatch_prefetch_payload(const struct dispatch *op, uint64_t first,
					   uint64_t count)
{
	const struct mori_ep_dispatch_rank *mine = op->mine;
	uint32_t weight_bytes = op->shape->top_k * 4, scale_bytes = op->shape->scale_bytes;

	if (mine->weights)
		mori_prefetch_range(mine->weights + first * weight_bytes, count * weight_bytes,
				    op->self);
	if (mine->scales)
		mori_prefetch_range(mine->scales + first * scale_bytes, count * scale_bytes,
				    op->self);
	if (count)
		mori_prefetch_range(mine->rows + first * op->launch->row_bytes,
				    count * op->launch->row_bytes, op->self);
}

MORI_INLINE void dispatch_clear_members(const struct dispatch *op)
{
	for (uint32_t i = op->self.index; i < op->link->ranks * (DISPATCH_TILE / 32);
	     i += op->self.threads)
		op->shared->members[i / (DISPATCH_TILE / 32)][i % (DISPATCH_TILE / 32)] = 0;
}

MORI_INLINE void dispatch_prepare(const struct dispatch *op)
{
	const struct mori_ep_shape *shape = op->shape;
	const struct mori_ep_dispatch_rank *mine = op->mine;
	struct dispatch_shared *shared = op->shared;

	for (uint32_t rank = op->self.index; rank < op->link->ranks; rank += op->self.threads)
		shared->sending[rank] = shared->incoming[rank] = shared->next_row[rank] = 0;
	dispatch_clear_members(op);
	if (op->self.index)
		return;
	shared->bad_ids = 0;
	shared->fields[0] = (struct dispatch_field){ (MORI_GLOBAL const char *)mine->ids,
						     shape->ids, shape->top_k * 4 };
	shared->fields[1] =
		(struct dispatch_field){ mine->weights, shape->weights, shape->top_k * 4 };
	shared->fields[2] =
		(struct dispatch_field){ mine->scales, shape->scales, shape->scale_bytes };
}

MORI_INLINE void dispatch_mark(const struct dispatch *op, uint32_t member, uint64_t ranks)
{
	op->shared->destinations[member] = ranks;
	for (; ranks; ranks &= ranks - 1)
		mori_shared_or(&op->shared->members[__builtin_ctzll(ranks)][member / 32],
			       1u << member % 32);
}

/*
 * Each block counts the tokens before its own, which costs less than waiting for the other blocks
 * to do so, and marks its first tile. Block 0 counts them all.
 */
MORI_INLINE void dispatch_count(const struct dispatch *op, uint32_t first, uint32_t tile_end)
{
	bool counts_all = op->self.block == 0;
	uint32_t *counts = counts_all ? op->shared->sending : op->shared->next_row;
	uint32_t counted = counts_all ? op->mine->tokens : first, bad = 0;
	uint32_t end = counts_all ? counted : tile_end;

	for (uint32_t token = op->self.index; token < end; token += op->self.threads) {
		uint64_t ranks = dispatch_destinations(op, token, &bad);

		for (uint32_t rank = 0; rank < op->link->ranks; rank++)
			if (token < counted && ranks >> rank & 1)
				mori_shared_add(&counts[rank], 1);
		if (token >= first && token < tile_end)
			dispatch_mark(op, token - first, ranks);
	}
	if (bad)
		mori_shared_add(&op->shared->bad_ids, bad);
}

MORI_INLINE void dispatch_report_bad_ids(const struct dispatch *op)
{
	if (op->self.index == 0 && op->shared->bad_ids) {
		ep_control(op->link)->bad_ids += op->shared->bad_ids;
		mori_flag_store(&op->link->report->bad_ids, ep_control(op->link)->bad_ids);
	}
}

/* The row size, type and optional arrays of this rank's dispatch. It follows the counts. */
MORI_INLINE uint32_t dispatch_signature(const struct dispatch *op)
{
	const struct mori_ep_dispatch_rank *mine = op->mine;
	uint32_t parts = 1 + !!mine->weights + 2 * (mine->scales && op->shape->scale_bytes);

	return op->launch->row_bytes | op->launch->dtype << DISPATCH_DTYPE_SHIFT |
	       (mine->tokens ? parts : 0) << DISPATCH_PARTS_SHIFT;
}

/* A rank with no tokens has no arrays, and so agrees with any. */
MORI_INLINE bool dispatch_signatures_agree(uint32_t a, uint32_t b)
{
	return a == b || (!((a ^ b) << (32 - DISPATCH_PARTS_SHIFT)) &&
			  !(a >> DISPATCH_PARTS_SHIFT && b >> DISPATCH_PARTS_SHIFT));
}

MORI_INLINE void dispatch_send_counts(const struct dispatch *op)
{
	const struct mori_link *link = op->link;
	const struct dispatch_shared *shared = op->shared;
	uint32_t columns = link->ranks + 1, signature = dispatch_signature(op);

	for (uint32_t i = op->self.index; i < link->ranks * columns; i += op->self.threads) {
		uint32_t column = i % columns;
		MORI_GLOBAL uint64_t *counts =
			(MORI_GLOBAL uint64_t *)(shared->ctx.peers[i / columns] +
						 MORI_EP_AT(link, counts));

		mori_flag_store(&counts[link->rank * columns + column],
				mori_flag(shared->ctx.epoch, column < link->ranks
								     ? shared->sending[column]
								     : signature));
	}
	dispatch_report_bad_ids(op);
}

MORI_INLINE void dispatch_fail(const struct dispatch *op, enum mori_fault_code code, uint32_t peer,
			       uint32_t expected, uint32_t seen)
{
	/* Every rank detects this itself, except an idle rank when only the arrays differ. */
	mori_fail(op->link,
		  (struct mori_fault){ code, MORI_PHASE_DISPATCH_COUNTS, op->link->rank, peer,
				       expected, seen },
		  code == MORI_FAULT_MISMATCH && expected == seen);
}

/* Call only after all counts arrived: block 0 sends no counts for a rank that has failed. */
MORI_INLINE void dispatch_name_mismatch(const struct dispatch *op)
{
	uint32_t ranks = op->link->ranks;

	MORI_NO_UNROLL
	for (uint32_t source = 0; source < ranks; source++) {
		uint64_t flag =
			mori_flag_load(&ep_control(op->link)->counts[source * (ranks + 1) + ranks]);

		if (!dispatch_signatures_agree(flag, dispatch_signature(op)))
			dispatch_fail(op, MORI_FAULT_MISMATCH, source, op->launch->row_bytes,
				      flag % (1u << DISPATCH_DTYPE_SHIFT));
	}
}

MORI_INLINE bool dispatch_gather_counts(const struct dispatch *op)
{
	const struct mori_link *link = op->link;
	struct dispatch_shared *shared = op->shared;
	uint32_t columns = link->ranks + 1;
	uint64_t since = mori_block_waits_from(&shared->ctx);

	for (uint32_t i = op->self.index; i < link->ranks * columns; i += op->self.threads) {
		uint32_t source = i / columns, column = i % columns;
		uint64_t flag;

		if (!mori_block_wait_peer(&shared->ctx, link, &ep_control(link)->counts[column],
					  columns, source, shared->ctx.epoch,
					  MORI_PHASE_DISPATCH_COUNTS, &flag, column ? 0 : since)) {
			mori_block_fail(&shared->ctx);
			break;
		}
		if (column < link->ranks) {
			mori_shared_add(&shared->incoming[column], flag);
			if (source < link->rank)
				mori_shared_add(&shared->next_row[column], flag);
		} else if (!dispatch_signatures_agree(flag, dispatch_signature(op))) {
			mori_block_fail(&shared->ctx);
		}
	}
	if (!mori_block_ok(&shared->ctx)) {
		/* If a wait failed, the rank already has its first fault, which stays. */
		if (op->self.index == 0)
			dispatch_name_mismatch(op);
		return false;
	}
	/* With room for every token of every rank, there is nothing to check. */
	if (op->shape->capacity == link->ranks * op->shape->max_tokens)
		return true;
	for (uint32_t rank = 0; rank < link->ranks; rank++) {
		if (shared->incoming[rank] > op->shape->capacity) {
			if (op->self.index == 0) {
				dispatch_fail(op, MORI_FAULT_OVERFLOW, rank, op->shape->capacity,
					      shared->incoming[rank]);
				mori_block_fail(&shared->ctx);
			}
			return false;
		}
	}
	return true;
}

/* How many of the tile's first @count tokens go to @rank. */
MORI_INLINE uint32_t dispatch_members_before(const struct dispatch *op, uint32_t rank,
					     uint32_t count)
{
	const uint32_t *members = op->shared->members[rank];
	uint32_t found = 0;

	MORI_NO_UNROLL
	for (uint32_t word = 0; word < count / 32; word++)
		found += __builtin_popcount(members[word]);
	if (count % 32)
		found += __builtin_popcount(members[count / 32] << (32 - count % 32));
	return found;
}

MORI_INLINE void dispatch_note_place(const struct dispatch *op, uint32_t first, uint32_t index,
				     uint32_t place)
{
	uint32_t at = first * op->shape->fanout + index;

	op->shared->places[index] = place;
	op->mine->routes.places[at] = place;
	if (op->mine->kept.places)
		op->mine->kept.places[at] = place;
}

/* Give each token of the tile its places, and tell each place where its row is from. */
MORI_INLINE void dispatch_assign(const struct dispatch *op, uint32_t first, uint32_t count)
{
	const struct mori_ep_shape *shape = op->shape;
	const struct dispatch_shared *shared = op->shared;
	uint32_t ranks = op->link->ranks, me = op->link->rank;

	for (uint32_t i = op->self.index; i < count * ranks; i += op->self.threads) {
		uint32_t member = i / ranks, rank = i % ranks, token = first + member;
		uint64_t destinations = shared->destinations[member];
		uint32_t order = __builtin_popcountll(destinations & ((UINT64_C(1) << rank) - 1));
		uint32_t place;

		if (rank < shape->fanout && rank >= (uint32_t)__builtin_popcountll(destinations))
			dispatch_note_place(op, first, member * shape->fanout + rank,
					    MORI_EP_NOWHERE);
		if (!(destinations >> rank & 1))
			continue;
		place = ep_place(rank, shared->next_row[rank] +
					       dispatch_members_before(op, rank, member));
		dispatch_note_place(op, first, member * shape->fanout + order, place);
		*(MORI_GLOBAL uint32_t *)ep_row_at(&shared->ctx, place, shape->origins, 4) =
			me * shape->max_tokens + token;
		*(MORI_GLOBAL uint32_t *)ep_row_at(&shared->ctx, place, shape->returns, 4) =
			ep_place(me, token * shape->fanout + order);
	}
}

/* A piece of one token's row, the places that it goes to, and the lanes that copy it. */
struct dispatch_piece {
	MORI_GLOBAL const char *from;
	uint64_t to;
	uint32_t row_bytes, begin, end;
	const uint32_t *places;
	uint32_t count, turn;
	uint32_t lane, lanes;
	bool streaming;
};

/* Each pack is read once and stored to all its places. */
MORI_INLINE void dispatch_copy_packs(const struct dispatch *op, const struct dispatch_piece *piece,
				     uint32_t end)
{
	uint32_t step = piece->lanes * MORI_PACK_BYTES;

	MORI_NO_UNROLL
	for (uint32_t at = piece->begin + piece->lane * MORI_PACK_BYTES; at < end;
	     at += MORI_COPY_DEPTH * step) {
		mori_pack packs[MORI_COPY_DEPTH];
		uint32_t turn = piece->turn;

		MORI_UNROLL
		for (uint32_t i = 0; i < MORI_COPY_DEPTH; i++)
			packs[i] = at + i * step < end ? mori_load(piece->from + at + i * step)
						       : mori_splat(0);
		MORI_NO_UNROLL
		for (uint32_t left = piece->count; left; left--) {
			MORI_GLOBAL char *to = ep_row_at(&op->shared->ctx, piece->places[turn],
							 piece->to + at, piece->row_bytes);

			MORI_UNROLL
			for (uint32_t i = 0; i < MORI_COPY_DEPTH; i++)
				if (at + i * step < end)
					mori_store_as(piece->streaming, to + i * step, packs[i]);
			turn = turn + 1 == piece->count ? 0 : turn + 1;
		}
	}
}

MORI_INLINE void dispatch_copy_piece(const struct dispatch *op, const struct dispatch_piece *piece)
{
	uint32_t packed = piece->begin;

	if (mori_packs_fit((uint64_t)piece->from | piece->row_bytes)) {
		packed = piece->end - piece->end % MORI_PACK_BYTES;
		dispatch_copy_packs(op, piece, packed);
	}
	MORI_NO_UNROLL
	for (uint32_t i = 0; packed < piece->end && i < piece->count; i++)
		mori_copy_narrow(ep_row_at(&op->shared->ctx, piece->places[i], piece->to + packed,
					   piece->row_bytes),
				 piece->from + packed, piece->end - packed, piece->lane,
				 piece->lanes);
}

/* Spreads the tile's rows of @field over groups of @lanes threads, from group @start on. */
MORI_INLINE void dispatch_copy_field(const struct dispatch *op, struct dispatch_field field,
				     uint32_t first, uint32_t count, uint32_t lanes, uint32_t start,
				     bool streaming)
{
	const struct dispatch_shared *shared = op->shared;
	uint32_t span = MORI_COPY_SPAN / MORI_LANES * lanes, groups = op->self.threads / lanes;
	uint32_t spans = field.from ? mori_divide_up(field.bytes, span) : 0,
		 group = op->self.index / lanes;

	for (uint32_t item = group + (group < start ? groups : 0) - start; item < count * spans;
	     item += groups) {
		uint32_t member = item / spans, begin = item % spans * span;
		struct dispatch_piece piece = {
			.from = field.from + (uint64_t)(first + member) * field.bytes,
			.to = field.to,
			.row_bytes = field.bytes,
			.begin = begin,
			.end = MORI_MIN(begin + span, field.bytes),
			.places = &shared->places[member * op->shape->fanout],
			.count = (uint32_t)__builtin_popcountll(shared->destinations[member]),
			.lane = op->self.index % lanes,
			.lanes = lanes,
			.streaming = streaming,
		};

		/* Tokens start at different peers, which keeps every link busy. */
		piece.turn = (first + member + op->link->rank) % 8 * piece.count / 8;
		dispatch_copy_piece(op, &piece);
	}
}

/* A whole wave on one token's few ids or scales would spend its time waiting for memory. */
MORI_INLINE void dispatch_copy_tile(const struct dispatch *op, uint32_t first, uint32_t count)
{
	const struct dispatch_field rows = { op->mine->rows, op->shape->rows,
					     op->launch->row_bytes };
	uint32_t few = MORI_MIN(2, MORI_LANES);

	MORI_NO_UNROLL
	for (uint32_t i = 0; i < DISPATCH_FIELDS; i++)
		dispatch_copy_field(op, op->shared->fields[i], first, count, few,
				    op->self.threads / few / 4 * i, false);
	dispatch_copy_field(op, rows, first, count, MORI_LANES, 0, op->launch->streaming);
}

MORI_INLINE void dispatch_next_tile(const struct dispatch *op, uint32_t first, uint32_t count)
{
	uint32_t bad = 0;

	for (uint32_t rank = op->self.index; rank < op->link->ranks; rank += op->self.threads)
		op->shared->next_row[rank] += dispatch_members_before(op, rank, DISPATCH_TILE);
	mori_block_sync();
	dispatch_clear_members(op);
	mori_block_sync();
	for (uint32_t member = op->self.index; member < count; member += op->self.threads)
		dispatch_mark(op, member, dispatch_destinations(op, first + member, &bad));
	mori_block_sync();
}

MORI_INLINE void dispatch_keep_ids(const struct dispatch *op, uint32_t first, uint32_t end)
{
	uint64_t top_k = op->shape->top_k;

	MORI_NO_UNROLL
	for (uint64_t i = first * top_k + op->self.index; i < end * top_k; i += op->self.threads)
		op->mine->kept.ids[i] = op->mine->ids[i];
}

MORI_INLINE void dispatch_send(const struct dispatch *op)
{
	uint32_t first = mori_share(op->mine->tokens, op->self.block, op->self.blocks);
	uint32_t end = mori_share(op->mine->tokens, op->self.block + 1, op->self.blocks);
	uint32_t tile = MORI_MIN(DISPATCH_TILE, DISPATCH_PLACES / op->shape->fanout);
	bool ok;

	dispatch_prefetch_routing(op, end);
	mori_block_start(&op->shared->ctx, op->link, &ep_control(op->link)->dispatches, op->self);
	dispatch_prepare(op);
	ok = mori_block_ok(&op->shared->ctx);
	mori_trace_enter(&op->shared->ctx.tracer, op->self, MORI_TRACE_DISPATCH);
	if (!ok)
		return;
	dispatch_step(op, MORI_TRACE_DISPATCH_COUNT);
	dispatch_count(op, first, MORI_MIN(first + tile, end));
	mori_block_sync();
	dispatch_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (op->self.block == 0)
		dispatch_send_counts(op);
	dispatch_prefetch_payload(op, first, end - first);
	if (!dispatch_gather_counts(op))
		return;
	dispatch_step(op, MORI_TRACE_DISPATCH_COPY);
	for (uint32_t start = first; start < end; start += tile) {
		uint32_t count = MORI_MIN(tile, end - start);

		if (start != first)
			dispatch_next_tile(op, start, count);
		dispatch_assign(op, start, count);
		mori_block_sync();
		dispatch_copy_tile(op, start, count);
	}
	if (op->mine->kept.ids)
		dispatch_keep_ids(op, first, end);
}

MORI_INLINE void dispatch_count_experts(const struct dispatch *op, uint32_t rows)
{
	MORI_GLOBAL const int32_t *ids =
		(MORI_GLOBAL const int32_t *)(op->link->heap + op->shape->ids);
	uint32_t *counts = op->shared->expert_counts, experts = op->shape->local_experts;

	for (uint32_t expert = op->self.index; expert < experts; expert += op->self.threads)
		counts[expert] = 0;
	mori_block_sync();
	for (uint64_t i = op->self.index; i < (uint64_t)rows * op->shape->top_k;
	     i += op->self.threads) {
		uint32_t expert = ep_local_expert(op->shape, op->link->rank, ids[i]);

		if (expert < experts)
			mori_shared_add(&counts[expert], 1);
	}
	mori_block_sync();
	for (uint32_t expert = op->self.index; expert < experts; expert += op->self.threads)
		op->mine->expert_counts[expert] = counts[expert];
}

/* For one block, once @rows rows have arrived. */
MORI_INLINE void dispatch_finish(const struct dispatch *op, uint32_t rows)
{
	const struct mori_ep_dispatch_rank *mine = op->mine;

	if (op->self.index == 0) {
		ep_control(op->link)->dispatches = op->shared->ctx.epoch;
		mine->routes.sizes[0] = rows;
		mine->routes.sizes[1] = mine->tokens;
		mine->routes.sizes[2] = op->shared->ctx.epoch;
		if (mine->kept.sizes) {
			mine->kept.sizes[0] = rows;
			mine->kept.sizes[1] = mine->tokens;
			mine->kept.sizes[2] = op->shared->ctx.epoch;
		}
	}
	if (mine->kept.returns)
		mori_copy((MORI_GLOBAL char *)mine->kept.returns,
			  (MORI_GLOBAL const char *)mine->routes.returns, rows * sizeof(uint32_t),
			  op->self.index, op->self.threads, false);
	if (mine->expert_counts)
		dispatch_count_experts(op, rows);
}

/* One block waits for the rows. A call that failed leaves a count of 0. */
MORI_INLINE void dispatch_receive(const struct dispatch *op, uint32_t incoming)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	bool ok = mori_block_ok(ctx) &&
		  mori_block_wait(ctx, op->link, MORI_EP_AT(op->link, delivered),
				  mori_flag(ctx->epoch, 0), MORI_PHASE_DISPATCH_ROWS, op->self);

	dispatch_finish(op, ok ? incoming : 0);
}

MORI_INLINE void ep_dispatch(const struct mori_ep_dispatch_launch *launch, struct mori_thread self,
			     struct dispatch_shared *shared)
{
	const struct mori_ep_dispatch_rank *mine =
		&launch->ranks[ep_split_launch(&self, launch->blocks)];
	const struct dispatch op = { launch, &launch->shape, mine, &mine->link, shared, self };
	uint32_t incoming;

	if (launch->halves & MORI_EP_SEND) {
		dispatch_send(&op);
		dispatch_step(&op, MORI_TRACE_DISPATCH_ARRIVE);
		if (!mori_block_arrive(&shared->ctx, &ep_control(op.link)->sync.sent, self)) {
			mori_trace_leave(&shared->ctx.tracer, self, MORI_TRACE_DISPATCH);
			return;
		}
		if (!shared->ctx.failed)
			mori_block_signal(&shared->ctx, op.link, MORI_EP_AT(op.link, delivered),
					  mori_flag(shared->ctx.epoch, 0), true, self);
		incoming = shared->incoming[op.link->rank];
	} else {
		mori_block_start(&shared->ctx, op.link, &ep_control(op.link)->dispatches, self);
		incoming = ep_control(op.link)->incoming;
		mori_block_sync();
		mori_trace_enter(&shared->ctx.tracer, self, MORI_TRACE_DISPATCH);
	}
	if (launch->halves & MORI_EP_RECEIVE) {
		dispatch_step(&op, MORI_TRACE_DISPATCH_RECEIVE);
		dispatch_receive(&op, incoming);
	} else if (self.index == 0) {
		ep_control(op.link)->incoming = incoming;
	}
	mori_trace_leave(&shared->ctx.tracer, self, MORI_TRACE_DISPATCH);
}

#endif
