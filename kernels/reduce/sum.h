/*
 * Adding rows in fp32, in the order given and starting from +0, so that the result is the same on
 * every run and every device. Each product is rounded before it is added.
 */
#ifndef MORI_KERNELS_REDUCE_SUM_H
#define MORI_KERNELS_REDUCE_SUM_H

#include "kernels/reduce/quant.h"

/* Rows whose loads are all issued before the first is added. */
#define MORI_SUM_DEPTH (MORI_LANES == 1 ? 2 : 8)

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

MORI_INLINE uint32_t mori_sum_span_bytes(const struct mori_sum *sum __attribute__((unused)))
{
	return MORI_SUM_SPAN;
}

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

MORI_INLINE mori_pack mori_sum_packs(const struct mori_sum *sum, uint32_t at, bool weighted)
{
	/* fp8's sixteen totals take the registers that more loads would. */
	unsigned depth =
		sum->format == MORI_FORMAT_FP8 ? MORI_MIN(4, MORI_SUM_DEPTH) : MORI_SUM_DEPTH;
	struct mori_values total = { 0 };

	MORI_NO_UNROLL
	for (uint32_t first = 0; first < sum->count; first += depth) {
		uint32_t left = sum->count - first;
		mori_pack packs[MORI_SUM_DEPTH];

		MORI_UNROLL
		for (unsigned i = 0; i < MORI_SUM_DEPTH; i++)
			packs[i] = i < depth && i < left ? mori_load(sum->sources[first + i] + at)
							 : mori_splat(0);
		MORI_UNROLL
		for (unsigned i = 0; i < MORI_SUM_DEPTH; i++)
			if (i < depth && i < left)
				mori_accumulate(&total, sum->format, sum->fnuz, packs[i], weighted,
						weighted ? mori_sum_weight(sum, first + i) : 1);
	}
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

/* The pack at @at of the bf16 row that wire rows add up to. */
MORI_INLINE mori_pack mori_sum_codes(const struct mori_sum *sum, struct mori_quant quant,
				     uint32_t row_bytes, uint32_t at, bool weighted)
{
	uint32_t scale_at = mori_wire_scales_at(quant, row_bytes) + mori_block_at(quant, at) * 4;
	bool scaled = quant.kind != MORI_QUANT_FP8_CAST;
	struct mori_values total = { 0 };

	MORI_NO_UNROLL
	for (uint32_t first = 0; first < sum->count; first += MORI_SUM_DEPTH) {
		uint32_t left = sum->count - first;
		mori_pack codes[MORI_SUM_DEPTH];
		float scales[MORI_SUM_DEPTH];

		MORI_UNROLL
		for (unsigned i = 0; i < MORI_SUM_DEPTH; i++) {
			MORI_GLOBAL const char *row = i < left ? sum->sources[first + i] : 0;

			codes[i] = i < left ? mori_load_codes(quant, row + mori_codes_at(quant, at))
					    : mori_splat(0);
			scales[i] = i < left && scaled ? mori_load_float(row + scale_at) : 1;
		}
		MORI_UNROLL
		for (unsigned i = 0; i < MORI_SUM_DEPTH; i++) {
			if (i >= left)
				continue;
			MORI_UNROLL
			for (unsigned part = 0; part < 2; part++) {
				mori_floats values =
					mori_from_codes(quant, codes[i], part) * scales[i];

				total.part[part] +=
					weighted ? values * mori_sum_weight(sum, first + i)
						 : values;
			}
		}
	}
	return mori_encode_bf16(total.part);
}

/* Where a lane is in its span. The output's packs before @packed are whole and aligned. */
struct mori_sum_walk {
	MORI_GLOBAL char *out;
	uint32_t row_bytes, at, packed, end;
};

/* A wave's span is one pack for each lane, which the compiler cannot know. */
#define mori_each_span_pack(position, from, to)                                                    \
	for (uint32_t position = (from); position<(to); position = MORI_SUM_SPAN> MORI_WAVE_BYTES  \
						 ? position + MORI_WAVE_BYTES                      \
						 : UINT32_MAX)

MORI_INLINE void mori_sum_whole(struct mori_sum sum, enum mori_row_format format, bool weighted,
				struct mori_sum_walk walk)
{
	sum.format = format;
	mori_each_span_pack(at, walk.at, walk.packed)
		mori_store_as(sum.streaming, walk.out + at, mori_sum_packs(&sum, at, weighted));
}

MORI_INLINE void mori_sum_plain(const struct mori_sum *sum, struct mori_sum_walk walk)
{
	uint32_t rest = MORI_LANES == 1 ? walk.packed : walk.at < walk.packed ? walk.end : walk.at;

	if (sum->format == MORI_FORMAT_BF16 && !sum->weights)
		mori_sum_whole(*sum, MORI_FORMAT_BF16, false, walk);
	else if (sum->format == MORI_FORMAT_BF16)
		mori_sum_whole(*sum, MORI_FORMAT_BF16, true, walk);
	else if (sum->format == MORI_FORMAT_F32)
		mori_sum_whole(*sum, MORI_FORMAT_F32, true, walk);
	else if (sum->format == MORI_FORMAT_F16)
		mori_sum_whole(*sum, MORI_FORMAT_F16, true, walk);
	else
		mori_sum_whole(*sum, MORI_FORMAT_FP8, true, walk);
	mori_each_span_pack(at, rest, walk.end)
		mori_store_some(walk.out + at, mori_sum_some(sum, at, walk.end - at),
				walk.end - at);
}

MORI_INLINE void mori_sum_from_wire_as(const struct mori_sum *sum, struct mori_quant quant,
				       bool weighted, struct mori_sum_walk walk)
{
	mori_each_span_pack(at, walk.at, walk.end) {
		mori_pack pack = mori_sum_codes(sum, quant, walk.row_bytes, at, weighted);

		if (at < walk.packed)
			mori_store_as(sum->streaming, walk.out + at, pack);
		else
			mori_store_some(walk.out + at, pack, walk.end - at);
	}
}

MORI_INLINE void mori_sum_from_wire(const struct mori_sum *sum, struct mori_sum_walk walk)
{
	const struct mori_quant usual = { MORI_QUANT_FP8_128, MORI_SCALE_F32, MORI_USUAL_FNUZ, 0 };

	if (sum->from.kind == usual.kind && sum->from.fnuz == usual.fnuz && !sum->weights)
		mori_sum_from_wire_as(sum, usual, false, walk);
	else if (mori_is_fp4(sum->from))
		mori_sum_from_wire_as(sum, mori_quant_as(sum->from, MORI_QUANT_FP4_32), true, walk);
	else
		mori_sum_from_wire_as(sum, sum->from, true, walk);
}

MORI_INLINE void mori_sum_to_wire(struct mori_sum sum, struct mori_sum_walk walk, uint32_t begin,
				  unsigned lane)
{
	struct mori_step step;

	sum.format = MORI_FORMAT_BF16;
	mori_step_begin(&step, begin, walk.end, mori_step_depth(sum.to, 1), lane);
	do {
		mori_each_step_pack(i, &step) {
			uint32_t at = mori_step_at(&step, i);

			step.packs[i] = at < walk.packed ? mori_sum_packs(&sum, at, true)
					: at < walk.end	 ? mori_sum_some(&sum, at, walk.end - at)
							 : mori_splat(0);
		}
		mori_step_quantize(sum.to, &step);
		mori_step_store_codes(sum.to, &step, walk.out, true, sum.streaming);
		mori_step_store_scale(sum.to, &step,
				      walk.out + mori_wire_scales_at(sum.to, walk.row_bytes),
				      sizeof(float));
		step.start += step.depth * MORI_WAVE_BYTES;
	} while (MORI_SUM_SPAN > MORI_WAVE_BYTES && step.start < step.end);
}

/*
 * A whole wave stores bytes @begin to @end of the sum, whose row starts at @out. @begin is a
 * multiple of mori_sum_span_bytes(), and @end is that much further, or @row_bytes. With wire rows,
 * all three count bytes of bf16.
 */
MORI_APART void mori_sum_span(const struct mori_sum *given, MORI_GLOBAL char *out,
			      uint32_t row_bytes, uint32_t begin, uint32_t end, unsigned lane)
{
	/* A copy, which no store can change. */
	const struct mori_sum sum = *given;
	bool aligned = (MORI_PACK_ALIGNMENT == 1 || sum.aligned) && mori_packs_fit((uint64_t)out);
	struct mori_sum_walk walk = { out, row_bytes, begin + lane * MORI_PACK_BYTES,
				      aligned ? end - end % MORI_PACK_BYTES : begin, end };

	if (sum.from.kind)
		mori_sum_from_wire(&sum, walk);
	else if (sum.to.kind)
		mori_sum_to_wire(sum, walk, begin, lane);
	else
		mori_sum_plain(&sum, walk);
}

#endif
