/*
 * A destination's plan: from every source's counts to the first row of each source in each bucket.
 * So the order of rows is fixed, and an overflow is found before a row is written.
 */
#ifndef MORI_KERNELS_EP_PLAN_H
#define MORI_KERNELS_EP_PLAN_H

#include "kernels/ep/dispatch_state.h"

/* @source's header words, then its counts, which the plan turns into its first rows. */
MORI_INLINE uint32_t *plan_of(const struct dispatch *d, uint32_t source)
{
	return &d->shared->move.payloads[source * dispatch_count_words(d)];
}

MORI_INLINE uint32_t plan_tokens(const struct dispatch *d, uint32_t source)
{
	return plan_of(d, source)[MORI_EP_BATCH] & DISPATCH_TOKEN_MASK;
}

/* The rows of each bucket. In the packed layout, their first rows follow. */
MORI_INLINE uint32_t *plan_totals(const struct dispatch *d)
{
	return plan_of(d, d->op.shape->ranks);
}

/* Turns each source's count into the rows of the sources before it. */
MORI_INLINE void plan_add_sources(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	bool padded = shape->layout == MORI_EP_PADDED;

	EP_EACH(op, bucket, shape->buckets) {
		uint32_t *word = plan_of(d, 0) + MORI_EP_HEADER_WORDS + bucket, rows = 0;

		MORI_NO_UNROLL
		for (; word < plan_totals(d); word += dispatch_count_words(d)) {
			uint32_t count = *word;

			*word = rows;
			rows += count;
		}
		plan_totals(d)[bucket] = rows;
		if (MORI_RARELY(rows > shape->expert_rows) && shape->layout != MORI_EP_PACKED)
			ep_fail(op, MORI_FAULT_OVERFLOW,
				padded ? MORI_PHASE_EXPERT_LAYOUT : MORI_PHASE_DISPATCH_COUNTS,
				op->link->rank * shape->buckets + bucket, shape->expert_rows, rows,
				!ep_broadcasts(op));
	}
}

/* The first row of @bucket, or past the last the end of the layout. */
MORI_INLINE uint32_t plan_start(const struct dispatch *d, uint32_t bucket)
{
	const struct mori_ep_shape *shape = d->op.shape;

	return shape->layout == MORI_EP_PACKED ? plan_totals(d)[shape->buckets + bucket]
					       : bucket * shape->expert_rows;
}

/* For one thread. In the packed layout, each bucket starts after the one before. */
MORI_INLINE void plan_pack_buckets(const struct dispatch *d)
{
	const struct mori_ep_shape *shape = d->op.shape;
	uint32_t *totals = plan_totals(d), *starts = totals + shape->buckets, start = 0;

	MORI_NO_UNROLL
	for (uint32_t bucket = 0; bucket < shape->buckets; bucket++) {
		starts[bucket] = start;
		start += mori_divide_up(totals[bucket], shape->alignment) * shape->alignment;
	}
	starts[shape->buckets] = start;
	if (MORI_RARELY(start > shape->capacity))
		ep_fail(&d->op, MORI_FAULT_OVERFLOW, MORI_PHASE_DISPATCH_COUNTS, d->op.link->rank,
			shape->capacity, start, true);
}

/* For one thread. A rank without tokens takes its parts from the first source that has some. */
MORI_INLINE void plan_read_headers(const struct dispatch *d)
{
	uint32_t parts = dispatch_parts(d), most = 0;

	MORI_NO_UNROLL
	for (uint32_t source = 0; source < d->op.shape->ranks && !(ep_pushes(&d->op) && parts);
	     source++) {
		parts = parts ? parts
			      : plan_of(d, source)[MORI_EP_SIGNATURE] >> DISPATCH_PARTS_SHIFT;
		most = MORI_MAX(most, plan_tokens(d, source));
	}
	d->shared->parts = parts;
	d->shared->most_tokens = most;
}

/* Every rank finds a mismatch itself. A source without tokens has no arrays, and so any parts. */
MORI_INLINE void plan_compare_headers(const struct dispatch *d)
{
	uint32_t sizes = (1u << DISPATCH_DTYPE_SHIFT) - 1;

	EP_EACH(&d->op, source, d->op.shape->ranks) {
		const uint32_t *header = plan_of(d, source);
		uint32_t signature = header[MORI_EP_SIGNATURE], batch = header[MORI_EP_BATCH];
		uint32_t parts = signature >> DISPATCH_PARTS_SHIFT;

		/* Either word is 0 if the source was masked first. */
		if (MORI_RARELY(signature &&
				((signature ^ dispatch_header(d, MORI_EP_SIGNATURE))
					 << (32 - DISPATCH_PARTS_SHIFT) ||
				 (batch && (batch ^ dispatch_header(d, MORI_EP_BATCH)) >
						   DISPATCH_TOKEN_MASK) ||
				 (parts && parts != d->shared->parts))))
			ep_fail(&d->op, MORI_FAULT_MISMATCH, MORI_PHASE_DISPATCH_COUNTS, source,
				d->call->row_bytes, signature & sizes, false);
	}
}

/* One block writes the sizes to the routes. */
MORI_INLINE void plan_note(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t rows = 0, end = 0;

	EP_EACH(op, bucket, shape->buckets + 1) {
		if (bucket < shape->buckets)
			dispatch_note(d, shape->routes.counts + bucket, plan_totals(d)[bucket]);
		dispatch_note(d, shape->routes.offsets + bucket, plan_start(d, bucket));
	}
	EP_EACH(op, group, ep_spans(op) ? shape->groups : 0)
		dispatch_note(d, shape->routes.held_tokens + group,
			      plan_tokens(d, ep_rank_of(ep_rail(op), group)));
	if (op->self.index != op->self.threads - 1)
		return;
	MORI_NO_UNROLL
	for (uint32_t bucket = 0; bucket < shape->buckets; bucket++) {
		uint32_t count = plan_totals(d)[bucket];

		rows += count;
		end = count ? plan_start(d, bucket) + count : end;
	}
	dispatch_note(d, MORI_EP_ROWS_RECEIVED, rows);
	dispatch_note(d, MORI_EP_ROWS_END, end);
}

/*
 * With the counts in its payloads, a block plans, and grants rows to sources that push. They need
 * not wait for the headers to be compared, since any row fits the arrays. Ends in a barrier.
 */
MORI_INLINE bool dispatch_plan(const struct dispatch *d, bool notes)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;

	plan_add_sources(d);
	if (op->self.index == op->self.threads - 1)
		plan_read_headers(d);
	if (shape->layout == MORI_EP_PACKED) {
		mori_block_sync();
		if (op->self.index == 0)
			plan_pack_buckets(d);
	}
	if (!mori_block_ok(&op->shared->ctx))
		return false;
	EP_EACH(op, i, shape->ranks * shape->buckets) {
		uint32_t source = ep_rank_of_bucket(op, i), bucket = i - source * shape->buckets;
		uint32_t base = plan_of(d, source)[MORI_EP_HEADER_WORDS + bucket] +=
			plan_start(d, bucket);

		if (ep_pushes(op) && !shape->broadcasts)
			mori_flag_store(ep_flags_on(op, source, shape->flags.grants) +
						op->link->rank * shape->buckets + bucket,
					ep_flag(op, base));
		if (notes)
			dispatch_note(d, shape->routes.bases + i, base);
	}
	plan_compare_headers(d);
	if (notes)
		plan_note(d);
	return mori_block_ok(&op->shared->ctx);
}

/* With every rank's counts for every rank in its payloads, a source grants itself its rows. */
MORI_INLINE bool dispatch_plan_own_rows(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	uint32_t *counts = d->shared->move.payloads, ranks = op->shape->ranks;

	EP_EACH(op, rank, ranks) {
		uint32_t before = 0, rows = 0;

		for (uint32_t source = 0; source < ranks; source++) {
			before = source == op->link->rank ? rows : before;
			rows += counts[source * ranks + rank];
		}
		counts[rank] = before;
		if (MORI_RARELY(rows > op->shape->capacity))
			ep_fail(op, MORI_FAULT_OVERFLOW, MORI_PHASE_DISPATCH_COUNTS, rank,
				op->shape->capacity, rows, false);
	}
	return mori_block_ok(&op->shared->ctx);
}

#endif
