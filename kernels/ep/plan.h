/*
 * A destination's plan: from every source's counts to the first row of each source in each bucket.
 * So the order of rows is fixed, and an overflow or a mismatch is found before a row is written.
 */
#ifndef MORI_KERNELS_EP_PLAN_H
#define MORI_KERNELS_EP_PLAN_H

#include "kernels/ep/call.h"

/* Writes a word of the routes, and of their kept copy. */
MORI_INLINE void dispatch_note(const struct ep_call *op, uint64_t at, uint32_t value)
{
	op->mine->routes[at] = value;
	if (op->mine->kept)
		op->mine->kept[at] = value;
}

MORI_INLINE void dispatch_note_entry(const struct ep_call *op, uint64_t array, uint64_t index,
				     struct mori_ep_entry entry)
{
	ep_entries(op, array, 0)[index] = entry;
	if (op->mine->kept)
		((MORI_GLOBAL struct mori_ep_entry *)(op->mine->kept + array))[index] = entry;
}

MORI_INLINE bool dispatch_reweighs(const struct ep_call *op)
{
	return ep_spans(op) && MORI_RARELY(op->call->weighs);
}

/* If so, every block plans every rank's bucket, and needs no grant. */
MORI_INLINE bool plan_is_for_all(const struct ep_call *op)
{
	return ep_pushes(op) && op->shape->broadcasts;
}

/* @source's header words, then its counts, which the plan turns into its first rows. */
MORI_INLINE uint32_t *plan_of(const struct ep_call *op, uint32_t source)
{
	return &op->shared->payloads[source * op->shape->count_words];
}

MORI_INLINE uint32_t plan_tokens(const struct ep_call *op, uint32_t source)
{
	return plan_of(op, source)[MORI_EP_BATCH] % (1u << MORI_EP_SIZE_BITS);
}

/* The rows of each planned bucket. In the packed layout, their first rows follow. */
MORI_INLINE uint32_t *plan_totals(const struct ep_call *op)
{
	return plan_of(op, op->shape->ranks);
}

/* The first row of @bucket, or past the last the end of the layout. */
MORI_INLINE uint32_t plan_start(const struct ep_call *op, uint32_t bucket)
{
	return op->shape->layout == MORI_EP_PACKED ? plan_totals(op)[op->shape->buckets + bucket]
						   : bucket * op->shape->expert_rows;
}

/* Turns each source's count into the rows of the sources before it. */
MORI_INLINE void plan_add_sources(const struct ep_call *op)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t first = plan_is_for_all(op) ? 0 : op->link->rank * shape->buckets;
	bool padded = shape->layout == MORI_EP_PADDED;

	EP_EACH(op, bucket, shape->count_words - MORI_EP_HEADER_WORDS) {
		uint32_t *word = plan_of(op, 0) + MORI_EP_HEADER_WORDS + bucket, rows = 0;

		MORI_NO_UNROLL
		for (; word < plan_totals(op); word += shape->count_words) {
			uint32_t count = *word;

			*word = rows;
			rows += count;
		}
		plan_totals(op)[bucket] = rows;
		if (MORI_RARELY(rows > shape->expert_rows) && shape->layout != MORI_EP_PACKED)
			ep_fail(op, MORI_FAULT_OVERFLOW,
				padded ? MORI_PHASE_EXPERT_LAYOUT : MORI_PHASE_DISPATCH_COUNTS,
				first + bucket, shape->expert_rows, rows, !plan_is_for_all(op));
	}
}

/* For one thread. In the packed layout, each bucket starts after the one before. */
MORI_INLINE void plan_pack_buckets(const struct ep_call *op)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t *totals = plan_totals(op), *starts = totals + shape->buckets, start = 0;

	MORI_NO_UNROLL
	for (uint32_t bucket = 0; bucket < shape->buckets; bucket++) {
		starts[bucket] = start;
		start += mori_divide_up(totals[bucket], shape->alignment) * shape->alignment;
	}
	starts[shape->buckets] = start;
	if (MORI_RARELY(start > shape->capacity))
		ep_fail(op, MORI_FAULT_OVERFLOW, MORI_PHASE_DISPATCH_COUNTS, op->link->rank,
			shape->capacity, start, true);
}

/*
 * The last wave compares the headers. Every rank finds a mismatch itself. A source without tokens
 * has no arrays, and so any parts. A masked one has a header of 0.
 */
MORI_INLINE void plan_read_headers(const struct ep_call *op)
{
	const uint32_t *own = op->mine->header;
	uint32_t parts = own[MORI_EP_SIGNATURE] >> MORI_EP_PARTS_SHIFT, most = 0;
	uint32_t ranks = op->shape->ranks, sizes = 1u << MORI_EP_SIZE_BITS;

	MORI_NO_UNROLL
	for (uint32_t source = 0; source < ranks && !(ep_pushes(op) && parts); source++) {
		parts = parts ? parts : *plan_of(op, source) >> MORI_EP_PARTS_SHIFT;
		most = MORI_MAX(most, plan_tokens(op, source));
	}
	if (ep_is_last_thread(op)) {
		op->shared->parts = parts;
		op->shared->most_tokens = most;
	}
	MORI_NO_UNROLL
	for (uint32_t source = mori_lane(op->self); source < ranks; source += MORI_LANES) {
		uint32_t signature = *plan_of(op, source), its = signature >> MORI_EP_PARTS_SHIFT;

		if (MORI_RARELY(
			    (signature ^ own[MORI_EP_SIGNATURE]) << (32 - MORI_EP_PARTS_SHIFT) ||
			    (plan_of(op, source)[MORI_EP_BATCH] ^ own[MORI_EP_BATCH]) >= sizes ||
			    (its && its != parts)) &&
		    signature)
			ep_fail(op, MORI_FAULT_MISMATCH, MORI_PHASE_DISPATCH_COUNTS, source,
				own[MORI_EP_SIGNATURE] % sizes, signature % sizes, false);
	}
}

/* One block writes the sizes to the routes. @totals are those of this rank's buckets. */
MORI_INLINE void plan_note(const struct ep_call *op, const uint32_t *totals)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t rows = 0, end = 0;

	EP_EACH(op, bucket, shape->buckets + 1) {
		if (bucket < shape->buckets)
			dispatch_note(op, shape->routes.counts + bucket, totals[bucket]);
		dispatch_note(op, shape->routes.offsets + bucket, plan_start(op, bucket));
	}
	if (!ep_is_last_thread(op))
		return;
	MORI_NO_UNROLL
	for (uint32_t bucket = 0; bucket < shape->buckets; bucket++) {
		rows += totals[bucket];
		end = totals[bucket] ? plan_start(op, bucket) + totals[bucket] : end;
	}
	dispatch_note(op, MORI_EP_ROWS_RECEIVED, rows);
	dispatch_note(op, MORI_EP_ROWS_END, end);
}

/* With the counts in its payloads, a block plans, and grants rows if need be. Ends in a barrier. */
MORI_INLINE bool dispatch_plan(const struct ep_call *op, bool notes)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t own = plan_is_for_all(op) ? op->link->rank : 0;

	plan_add_sources(op);
	if (op->self.index + MORI_LANES >= op->self.threads)
		plan_read_headers(op);
	if (shape->layout == MORI_EP_PACKED) {
		mori_block_sync();
		if (op->self.index == 0)
			plan_pack_buckets(op);
	}
	if (!mori_block_ok(&op->shared->ctx))
		return false;
	if (!notes && shape->layout == MORI_EP_FLAT)
		return true;
	EP_EACH(op, i, shape->ranks * shape->buckets) {
		uint32_t source = i * shape->bucket_inverse >> 32;
		uint32_t bucket = i - source * shape->buckets;
		uint32_t base = plan_of(op, source)[MORI_EP_HEADER_WORDS + own + bucket] +=
			plan_start(op, bucket);

		if (ep_pushes(op) && !shape->broadcasts)
			mori_flag_store(ep_flags_on(op, source, shape->flags.grants) +
						op->link->rank * shape->buckets + bucket,
					ep_flag(op, base));
		if (notes)
			dispatch_note(op, shape->routes.bases + i, base);
	}
	if (notes)
		plan_note(op, plan_totals(op) + own);
	mori_block_sync();
	return true;
}

#endif
