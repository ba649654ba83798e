/*
 * Adding rows in fp32, in the order given and starting from +0, so that the result is the same on
 * every run and every device. Each product is rounded before it is added.
 */
#ifndef MORI_KERNELS_REDUCE_SUM_H
#define MORI_KERNELS_REDUCE_SUM_H

#include "kernels/reduce/quant.h"

/* Rows that are loaded at once: at first, and then, when the totals need registers too. */
#define MORI_SUM_DEPTH (MORI_LANES == 1 ? 2 : 8)
#define MORI_LATER_DEPTH (MORI_LANES == 1 ? 2 : 4)

struct mori_sum {
	enum mori_row_format format;
	bool fnuz; /* of MORI_FORMAT_FP8 */
	/* The sources, or else the result, may be wire rows. The format is then bf16. */
	struct mori_quant from, to;
	MORI_GLOBAL const char *const *sources;
	const float *weights; /* or NULL */
	uint32_t count;
	bool aligned; /* every source is at a multiple of 16, as wire rows must be */
	bool streaming;
};

MORI_INLINE void mori_accumulate(struct mori_values *total, enum mori_row_format format, bool fnuz,
				 mori_pack pack, bool weighted, float weight)
{
	MORI_UNROLL
	for (unsigned part = 0; part < 4; part++) {
		if (part < mori_format_parts(format)) {
			mori_floats values = mori_decode(format, fnuz, pack, part);

			total->part[part] += weighted ? values * weight : values;
		}
	}
}

MORI_INLINE float mori_sum_weight(const struct mori_sum *sum, uint32_t source)
{
	return sum->weights ? sum->weights[source] : 1;
}

/*
 * Sets the totals to +0, in a way that depends on all of @packs. The GPUs' compilers would
 * otherwise add the first rows before they load the last. @count is below 2^31.
 */
MORI_INLINE void mori_start_after(struct mori_values *total, const mori_pack *packs, uint32_t count)
{
	uint32_t any = 0;

	MORI_UNROLL
	for (unsigned i = 0; i < MORI_SUM_DEPTH; i++)
		any |= packs[i][0];
	MORI_KEEP_HERE(count);
	total->part[0] = total->part[1] = (mori_floats)mori_splat(any & count >> 31);
}

/* Adds at most @depth sources from @first on, and issues all their loads before it adds one. */
MORI_INLINE void mori_add_packs(struct mori_values *total, const struct mori_sum *sum,
				uint32_t first, unsigned depth, uint32_t at, bool weighted)
{
	uint32_t left = sum->count - first;
	mori_pack packs[MORI_SUM_DEPTH];

	MORI_UNROLL
	for (unsigned i = 0; i < MORI_SUM_DEPTH; i++)
		packs[i] = i < depth && i < left ? mori_load(sum->sources[first + i] + at)
						 : mori_splat(0);
	mori_loads_end();
	if (MORI_LANES > 1 && depth == MORI_SUM_DEPTH)
		mori_start_after(total, packs, sum->count);
	MORI_UNROLL
	for (unsigned i = 0; i < MORI_SUM_DEPTH; i++)
		if (i < depth && i < left)
			mori_accumulate(total, sum->format, sum->fnuz, packs[i], weighted,
					weighted ? mori_sum_weight(sum, first + i) : 1);
}

MORI_INLINE mori_pack mori_sum_packs(const struct mori_sum *sum, uint32_t at, bool weighted)
{
	/* fp8's sixteen totals take the registers that more loads would. */
	bool fp8 = sum->format == MORI_FORMAT_FP8;
	unsigned head = MORI_LANES == 1 || fp8 ? 0 : MORI_SUM_DEPTH;
	unsigned depth = fp8 ? 2 : MORI_LATER_DEPTH;
	struct mori_values total = { 0 };

	MORI_READ_AGAIN();
	if (head)
		mori_add_packs(&total, sum, 0, head, at, weighted);
	MORI_NO_UNROLL
	for (uint32_t first = head; first < sum->count; first += depth)
		mori_add_packs(&total, sum, first, depth, at, weighted);
	return mori_encode(sum->format, sum->fnuz, &total);
}

/* The pack at @at, which is whole and aligned in every source. */
MORI_INLINE mori_pack mori_sum_pack(const struct mori_sum *sum, uint32_t at)
{
	return sum->weights ? mori_sum_packs(sum, at, true) : mori_sum_packs(sum, at, false);
}

/* The same for at most @bytes at any address, with zeros after them. */
MORI_INLINE mori_pack mori_sum_some(const struct mori_sum *sum, uint32_t at, uint32_t bytes)
{
	struct mori_values total = { 0 };

	MORI_NO_UNROLL
	for (uint32_t i = 0; i < sum->count; i++)
		mori_accumulate(&total, sum->format, sum->fnuz,
				mori_load_some(sum->sources[i] + at, bytes), true,
				mori_sum_weight(sum, i));
	return mori_encode(sum->format, sum->fnuz, &total);
}

/* As fp32 bits. */
MORI_INLINE uint32_t mori_source_scale(const struct mori_sum *sum, struct mori_quant quant,
				       uint32_t source, uint32_t scale_at)
{
	return quant.kind != MORI_QUANT_FP8_CAST && source < sum->count
		       ? mori_load_32(sum->sources[source] + scale_at)
		       : MORI_F32_ONE;
}

/* In a wave, four lanes have the same block. So each loads the scales of every fourth source. */
MORI_INLINE void mori_add_codes(struct mori_values *total, const struct mori_sum *sum,
				struct mori_quant quant, uint32_t first, unsigned depth,
				uint32_t codes_at, uint32_t scale_at, bool weighted, unsigned lane)
{
	uint32_t left = sum->count - first;
	unsigned sharers = MORI_MIN(MORI_LANES, 4);
	mori_pack codes[MORI_SUM_DEPTH];
	uint32_t scales[2];

	MORI_UNROLL
	for (unsigned i = 0; i < MORI_SUM_DEPTH; i++)
		codes[i] = i < depth && i < left
				   ? mori_load_codes(quant, sum->sources[first + i] + codes_at)
				   : mori_splat(0);
	MORI_UNROLL
	for (unsigned i = 0; i < 2; i++)
		scales[i] = mori_source_scale(sum, quant, first + i * sharers + lane % sharers,
					      scale_at);
	/* Or its load would be put off until the fifth source is added. */
	if (depth > sharers)
		MORI_KEEP_HERE(scales[1]);
	mori_loads_end();
	MORI_UNROLL
	for (unsigned i = 0; i < MORI_SUM_DEPTH; i++) {
		float scale;

		if (i >= depth || i >= left)
			continue;
		scale = mori_float_of(mori_lane_of_four(scales[i / sharers], i % sharers));
		MORI_UNROLL
		for (unsigned part = 0; part < 2; part++) {
			mori_floats values = mori_from_codes(quant, codes[i], part) * scale;

			total->part[part] +=
				weighted ? values * mori_sum_weight(sum, first + i) : values;
		}
	}
}

/* A whole wave gets each lane's pack, at @at, of the bf16 row that wire rows add up to. */
MORI_INLINE mori_pack mori_sum_codes(const struct mori_sum *sum, struct mori_quant quant,
				     uint32_t row_bytes, uint32_t at, bool weighted, unsigned lane)
{
	uint32_t scale_at = mori_wire_scales_at(quant, row_bytes) + mori_block_at(quant, at) * 4;
	/* Decoding fp8 in software takes the registers that more loads would. */
	unsigned head = MORI_LANES > 1 && (mori_is_fp4(quant) || mori_fp8_is_native(quant.fnuz))
				? MORI_SUM_DEPTH
				: 0;
	uint32_t codes_at = mori_codes_at(quant, at);
	struct mori_values total = { 0 };

	MORI_READ_AGAIN();
	if (head)
		mori_add_codes(&total, sum, quant, 0, head, codes_at, scale_at, weighted, lane);
	MORI_NO_UNROLL
	for (uint32_t first = head; first < sum->count; first += MORI_LATER_DEPTH)
		mori_add_codes(&total, sum, quant, first, MORI_LATER_DEPTH, codes_at, scale_at,
			       weighted, lane);
	return mori_encode_bf16(total.part);
}

/* What a wave was asked for. The output's packs before @packed are whole and aligned. */
struct mori_sum_work {
	MORI_GLOBAL char *out;
	uint32_t row_bytes, begin, packed, end;
	unsigned lane;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a counter */
#define mori_each_span_step(start, from, to, stride)                                               \
	MORI_NO_UNROLL                                                                             \
	for (uint32_t start = (from); start < (to); start += (stride))
/* NOLINTEND(bugprone-macro-parentheses) */

MORI_INLINE void mori_sum_whole(struct mori_sum sum, enum mori_row_format format, bool weighted,
				struct mori_sum_work work)
{
	sum.format = format;
	mori_each_span_step(at, work.begin + work.lane * MORI_PACK_BYTES, work.packed,
			    MORI_WAVE_BYTES)
		mori_store_as(sum.streaming, work.out + at, mori_sum_packs(&sum, at, weighted));
}

MORI_INLINE void mori_sum_rest(const struct mori_sum *sum, struct mori_sum_work work)
{
	mori_each_span_step(
		at, MORI_LANES == 1 ? work.packed : work.begin + work.lane * MORI_PACK_BYTES,
		work.end, MORI_WAVE_BYTES)
		if (at >= work.packed)
			mori_store_some(work.out + at, mori_sum_some(sum, at, work.end - at),
					work.end - at);
}

MORI_INLINE void mori_sum_plain(const struct mori_sum *sum, struct mori_sum_work work)
{
	/* The rest goes first, so that what only it needs is not kept in registers. */
	if (work.packed < work.end)
		mori_sum_rest(sum, work);
	if (sum->format == MORI_FORMAT_BF16 && !sum->weights)
		mori_sum_whole(*sum, MORI_FORMAT_BF16, false, work);
	else if (sum->format == MORI_FORMAT_BF16)
		mori_sum_whole(*sum, MORI_FORMAT_BF16, true, work);
	else if (sum->format == MORI_FORMAT_F32)
		mori_sum_whole(*sum, MORI_FORMAT_F32, true, work);
	else if (sum->format == MORI_FORMAT_F16)
		mori_sum_whole(*sum, MORI_FORMAT_F16, true, work);
	else
		mori_sum_whole(*sum, MORI_FORMAT_FP8, true, work);
}

MORI_INLINE void mori_sum_from_wire_as(const struct mori_sum *sum, struct mori_quant quant,
				       bool weighted, struct mori_sum_work work)
{
	mori_each_span_step(start, work.begin, work.end, MORI_WAVE_BYTES) {
		uint32_t at = start + work.lane * MORI_PACK_BYTES;
		/* Lanes past the end still hand scales on, so they repeat the last pack. */
		uint32_t last = (work.end - 1) / MORI_PACK_BYTES * MORI_PACK_BYTES;
		mori_pack pack = mori_sum_codes(sum, quant, work.row_bytes, MORI_MIN(at, last),
						weighted, work.lane);

		if (at < work.packed)
			mori_store_as(sum->streaming, work.out + at, pack);
		else if (at < work.end)
			mori_store_some(work.out + at, pack, work.end - at);
	}
}

MORI_INLINE struct mori_quant mori_fp8_wire(struct mori_quant quant, bool fnuz)
{
	return (struct mori_quant){ quant.kind == MORI_QUANT_FP8_CAST ? MORI_QUANT_FP8_CAST
								      : MORI_QUANT_FP8_128,
				    MORI_SCALE_F32, fnuz, 0 };
}

MORI_INLINE void mori_sum_from_wire(const struct mori_sum *sum, struct mori_sum_work work)
{
	if (mori_is_fp4(sum->from))
		mori_sum_from_wire_as(sum, mori_quant_as(sum->from, MORI_QUANT_FP4_32), true, work);
	else if (sum->from.fnuz != MORI_USUAL_FNUZ)
		mori_sum_from_wire_as(sum, mori_fp8_wire(sum->from, !MORI_USUAL_FNUZ), true, work);
	else if (sum->weights)
		mori_sum_from_wire_as(sum, mori_fp8_wire(sum->from, MORI_USUAL_FNUZ), true, work);
	else
		mori_sum_from_wire_as(sum, mori_fp8_wire(sum->from, MORI_USUAL_FNUZ), false, work);
}

MORI_INLINE void mori_sum_to_wire(struct mori_sum sum, struct mori_sum_work work)
{
	unsigned depth = mori_step_depth(sum.to, 1);

	sum.format = MORI_FORMAT_BF16;
	mori_each_span_step(start, work.begin, work.end, depth * MORI_WAVE_BYTES) {
		struct mori_step step;

		mori_step_begin(&step, start, work.end, depth, work.lane);
		mori_each_step_pack(i, &step) {
			uint32_t at = mori_step_at(&step, i);

			step.packs[i] = at < work.packed ? mori_sum_packs(&sum, at, true)
					: at < work.end	 ? mori_sum_some(&sum, at, work.end - at)
							 : mori_splat(0);
		}
		sum.to = mori_quant_here(sum.to);
		MORI_KEEP_UNIFORM(work.row_bytes);
		mori_step_quantize(sum.to, &step);
		mori_step_store_codes(sum.to, &step, work.out, true, sum.streaming);
		mori_step_store_scale(sum.to, &step,
				      work.out + mori_wire_scales_at(sum.to, work.row_bytes),
				      sizeof(float));
	}
}

/*
 * A whole wave stores bytes @begin to @end of the sum, whose row starts at @out. Both are multiples
 * of MORI_SUM_SPAN, unless @end is @row_bytes. With wire rows, all three count bytes of bf16.
 */
MORI_ROW_LOOP void mori_sum_span(const struct mori_sum *given, MORI_GLOBAL char *out,
				 uint32_t row_bytes, uint32_t begin, uint32_t end, unsigned lane)
{
	/* A copy, which no store can change. */
	struct mori_sum sum = *given;
	bool aligned = (MORI_PACK_ALIGNMENT == 1 || sum.aligned) && mori_packs_fit((uint64_t)out);
	struct mori_sum_work work = { out,   row_bytes,
				      begin, aligned ? end - end % MORI_PACK_BYTES : begin,
				      end,   lane };

	MORI_KEEP_HERE(work.lane);
	MORI_KEEP_UNIFORM(work.begin);
	MORI_KEEP_UNIFORM(work.packed);
	MORI_KEEP_UNIFORM(work.end);
	MORI_KEEP_UNIFORM(work.row_bytes);
	if (sum.from.kind) {
		sum.from = mori_quant_here(sum.from);
		mori_sum_from_wire(&sum, work);
	} else if (sum.to.kind) {
		mori_sum_to_wire(sum, work);
	} else {
		uint32_t fnuz = sum.fnuz;

		MORI_KEEP_UNIFORM(fnuz);
		sum.fnuz = fnuz;
		mori_sum_plain(&sum, work);
	}
}

#endif
