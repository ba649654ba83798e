/*
 * A destination's plan: from every source's counts to the first row of each source in each bucket.
 * So the order of rows is fixed, and a mismatch or an overflow is found before a row is written.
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

/* For each bucket its rows, and later its first row. */
MORI_INLINE uint32_t *plan_starts(const struct dispatch *d)
{
	return plan_of(d, d->op.link->ranks);
}

MORI_INLINE void plan_add_sources(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;

	EP_EACH(op, bucket, op->shape->buckets) {
		uint32_t rows = 0;

		for (uint32_t source = 0; source < op->link->ranks; source++) {
			uint32_t *word = &plan_of(d, source)[MORI_EP_HEADER_WORDS + bucket];
			uint32_t count = *word;

			*word = rows;
			rows += count;
		}
		plan_starts(d)[bucket] = rows;
	}
	if (op->self.index == op->self.threads - 1) {
		uint32_t parts = dispatch_parts(d), most = 0;

		for (uint32_t source = 0; source < op->link->ranks; source++) {
			parts = parts ? parts
				      : plan_of(d, source)[MORI_EP_SIGNATURE] >>
						DISPATCH_PARTS_SHIFT;
			most = MORI_MAX(most, plan_tokens(d, source));
		}
		d->shared->parts = parts;
		d->shared->most_tokens = most;
	}
}

/* Every rank finds a mismatch itself. A source without tokens has no arrays, and so any parts. */
MORI_INLINE void plan_compare_headers(const struct dispatch *d)
{
	uint32_t sizes = (1u << DISPATCH_DTYPE_SHIFT) - 1;

	EP_EACH(&d->op, source, d->op.link->ranks) {
		const uint32_t *header = plan_of(d, source);
		uint32_t signature = header[MORI_EP_SIGNATURE], batch = header[MORI_EP_BATCH];
		uint32_t parts = signature >> DISPATCH_PARTS_SHIFT;

		/* Either word is 0 if the source was masked first. */
		if (signature &&
		    ((signature ^ dispatch_header(d, MORI_EP_SIGNATURE))
			     << (32 - DISPATCH_PARTS_SHIFT) ||
		     (batch && (batch ^ dispatch_header(d, MORI_EP_BATCH)) > DISPATCH_TOKEN_MASK) ||
		     (parts && parts != d->shared->parts)))
			ep_fail(&d->op, MORI_FAULT_MISMATCH, MORI_PHASE_DISPATCH_COUNTS, source,
				d->call->row_bytes, signature & sizes, false);
	}
}

/* For one thread. With @notes it writes the sizes to the routes. */
MORI_INLINE void plan_place_buckets(const struct dispatch *d, bool notes)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t *starts = plan_starts(d), start = 0, rows = 0, end = 0;
	bool padded = shape->layout == MORI_EP_PADDED;

	MORI_NO_UNROLL
	for (uint32_t bucket = 0; bucket < shape->buckets; bucket++) {
		uint32_t count = starts[bucket];

		if (padded && count > shape->expert_rows)
			ep_fail(op, MORI_FAULT_OVERFLOW, MORI_PHASE_EXPERT_LAYOUT,
				op->link->rank * shape->buckets + bucket, shape->expert_rows, count,
				true);
		if (notes) {
			dispatch_note(d, shape->routes.counts + bucket, count);
			dispatch_note(d, shape->routes.offsets + bucket, start);
		}
		starts[bucket] = start;
		rows += count;
		end = count ? start + count : end;
		start += padded ? shape->expert_rows
			 : shape->alignment > 1
				 ? mori_divide_up(count, shape->alignment) * shape->alignment
				 : count;
	}
	if (start > shape->capacity)
		ep_fail(op, MORI_FAULT_OVERFLOW, MORI_PHASE_DISPATCH_COUNTS, op->link->rank,
			shape->capacity, start, true);
	if (!notes)
		return;
	dispatch_note(d, shape->routes.offsets + shape->buckets, start);
	dispatch_note(d, MORI_EP_ROWS_PLANNED, rows);
	dispatch_note(d, MORI_EP_ROWS_END, end);
}

/* With the counts in its payloads, a block plans, and grants rows to sources that push. */
MORI_INLINE bool dispatch_plan(const struct dispatch *d, bool notes)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;

	plan_add_sources(d);
	mori_block_sync();
	if (op->self.index == op->self.threads - 1)
		plan_place_buckets(d, notes);
	plan_compare_headers(d);
	if (!mori_block_ok(&op->shared->ctx))
		return false;
	EP_EACH(op, i, op->link->ranks * shape->buckets) {
		uint32_t source = i / shape->buckets, bucket = i % shape->buckets;
		uint32_t base = plan_of(d, source)[MORI_EP_HEADER_WORDS + bucket] +=
			plan_starts(d)[bucket];

		if (shape->pushes)
			mori_flag_store(
				&ep_flags_on(op, source,
					     shape->flags.grants)[op->link->rank * shape->buckets +
								  bucket],
				ep_flag(op, base));
		if (notes)
			dispatch_note(d, shape->routes.bases + i, base);
	}
	EP_EACH(op, group, notes && shape->groups > 1 ? shape->groups : 0)
		dispatch_note(d, shape->routes.held_tokens + group,
			      plan_tokens(d, ep_rank_of(ep_rail(op), group)));
	mori_block_sync();
	return true;
}

#endif
