/*
 * Quantising bf16, a step at a time. In a step each lane has @depth packs, MORI_WAVE_BYTES apart:
 * 1 or 4 in a wave, and one whole block in a lone lane. Positions count bytes of the bf16 row.
 *
 * NaN and infinity do not count towards a block's scale, and become fp8's NaN. fp4 has none, so
 * there the block's scale becomes NaN, and its codes 0.
 */
#ifndef MORI_KERNELS_REDUCE_QUANT_H
#define MORI_KERNELS_REDUCE_QUANT_H

#include "kernels/reduce/codes.h"

/* 2^-100: a block is never scaled up so far that the factor overflows. */
#define MORI_LEAST_PEAK 0x0d800000u
#define MORI_F32_ONE 0x3f800000u

/* NOLINTBEGIN(bugprone-macro-parentheses): these declare a counter */
#if MORI_LANES == 1
#define MORI_MOST_STEP_PACKS (256 / MORI_PACK_BYTES)
#define mori_each_step_pack(i, step) for (unsigned i = 0; i < (step)->depth; i++)
#else
#define MORI_MOST_STEP_PACKS MORI_COPY_DEPTH
#define mori_each_step_pack(i, step)                                                               \
	MORI_UNROLL for (unsigned i = 0; i < MORI_COPY_DEPTH; i++) if (i < (step)->depth)
#endif
/* NOLINTEND(bugprone-macro-parentheses) */

struct mori_step {
	mori_pack packs[MORI_MOST_STEP_PACKS]; /* bf16, and then its codes */
	uint32_t start, end;		       /* of the wave's first pack, and of the span */
	unsigned depth, lane;
	uint32_t scale; /* fp32 bits, for the block of pack lane % depth */
};

/* @quant, with the kind that it has as a constant, for the compiler to specialise on. */
MORI_INLINE struct mori_quant mori_quant_as(struct mori_quant quant, enum mori_quant_kind kind)
{
	quant.kind = kind;
	return quant;
}

MORI_INLINE struct mori_quant mori_quant_here(struct mori_quant quant)
{
	uint32_t word = quant.kind | quant.scale_format << 8 | quant.fnuz << 16;

	MORI_KEEP_UNIFORM(word);
	return (struct mori_quant){ (uint8_t)word, (uint8_t)(word >> 8), (uint8_t)(word >> 16), 0 };
}

MORI_INLINE unsigned mori_step_depth(struct mori_quant quant, unsigned in_a_wave)
{
	return MORI_LANES == 1 ? mori_quant_block(quant) * 2 / MORI_PACK_BYTES : in_a_wave;
}

MORI_INLINE void mori_step_begin(struct mori_step *step, uint32_t begin, uint32_t end,
				 unsigned depth, unsigned lane)
{
	step->start = begin;
	step->end = end;
	step->depth = depth;
	step->lane = lane;
}

MORI_INLINE uint32_t mori_step_at(const struct mori_step *step, unsigned pack)
{
	return step->start + pack * MORI_WAVE_BYTES + step->lane * MORI_PACK_BYTES;
}

/* Added to a magnitude, it makes NaN and infinity negative, so that they lose every comparison. */
MORI_INLINE uint32_t mori_peak_bias(struct mori_quant quant)
{
	return mori_is_fp4(quant) ? 0 : 0x80;
}

/* The larger biased magnitude of each word, in its high half. */
MORI_INLINE mori_pack mori_word_peaks(struct mori_quant quant, mori_pack pack)
{
	mori_pack both = (pack & 0x7fff7fff) + mori_peak_bias(quant) * 0x10001;

	return mori_max(both, both << 16);
}

MORI_INLINE int32_t mori_larger(int32_t a, int32_t b)
{
	return a > b ? a : b;
}

MORI_INLINE int32_t mori_largest_word(mori_pack words)
{
	int32_t largest = words[0];

	MORI_UNROLL
	for (unsigned i = 1; i < MORI_PACK_BYTES / 4; i++)
		largest = mori_larger(largest, words[i]);
	return largest;
}

/* Of two lanes that differ by @mask, the lower gets their larger @a, the upper their larger @b. */
MORI_INLINE int32_t mori_fold_peaks(int32_t a, int32_t b, unsigned mask, unsigned lane)
{
	return mori_larger(lane & mask ? b : a, mori_lane_xor(lane & mask ? a : b, mask));
}

/* The biased peak of the block of pack lane % depth. So a lane divides once, not for each pack. */
MORI_INLINE int32_t mori_step_peak(struct mori_quant quant, const struct mori_step *step)
{
#if MORI_LANES == 1
	mori_pack peaks = { 0 };

	mori_each_step_pack(i, step)
		peaks = mori_max(peaks, mori_word_peaks(quant, step->packs[i]));
	return mori_largest_word(peaks);
#else
	int32_t peaks[MORI_COPY_DEPTH], peak;

	MORI_UNROLL
	for (unsigned i = 0; i < MORI_COPY_DEPTH; i++)
		peaks[i] = mori_largest_word(mori_word_peaks(quant, step->packs[i % step->depth]));
	peak = mori_fold_peaks(peaks[0], peaks[1], 1, step->lane);
	peak = mori_fold_peaks(
		peak, step->depth == 1 ? peak : mori_fold_peaks(peaks[2], peaks[3], 1, step->lane),
		2, step->lane);
	if (quant.kind == MORI_QUANT_FP8_128) {
		peak = mori_larger(peak, mori_lane_xor(peak, 4));
		peak = mori_larger(peak, mori_lane_xor(peak, 8));
	}
	return peak;
#endif
}

/* Sets the step's scale. Returns what its block is multiplied by: 0 if the scale is NaN. */
MORI_INLINE float mori_step_scale(struct mori_quant quant, struct mori_step *step)
{
	uint32_t bias = mori_peak_bias(quant) << 16;
	uint32_t peak =
		(mori_larger(mori_step_peak(quant, step), MORI_LEAST_PEAK + bias) & 0xffff0000) -
		bias;
	float largest = mori_is_fp4(quant) ? MORI_FP4_LARGEST : mori_fp8_largest(quant.fnuz);

	if (mori_is_fp4(quant) && peak >= MORI_F32_INFINITY) {
		step->scale = MORI_F32_NAN;
		return 0;
	}
	if (quant.scale_format == MORI_SCALE_F32) {
		step->scale = mori_bits_of(mori_float_of(peak) / largest);
		return largest / mori_float_of(peak);
	}
	/* Subtracting the bits divides the exponents, and a larger mantissa then carries. */
	step->scale = (peak - mori_bits_of(largest) + MORI_F32_ONE + 0x7fffff) & MORI_F32_INFINITY;
	return mori_float_of(2 * MORI_F32_ONE - step->scale);
}

/* A whole wave turns its packs into codes. Those past the end are zeros. */
MORI_INLINE void mori_step_quantize(struct mori_quant quant, struct mori_step *step)
{
	bool scaled = quant.kind != MORI_QUANT_FP8_CAST;
	float own;

	step->scale = MORI_F32_ONE;
	own = scaled ? mori_step_scale(quant, step) : 1;
	mori_each_step_pack(i, step) {
		float factor = own;
		mori_pack codes;

		if (scaled && MORI_LANES > 1 && step->depth > 1)
			factor = mori_float_of(mori_lane_of_four(mori_bits_of(own), i));
		codes = mori_to_codes(quant, mori_from_bf16(step->packs[i], 0) * factor,
				      mori_from_bf16(step->packs[i], 1) * factor);
		step->packs[i] = mori_is_fp4(quant) && factor == 0 ? mori_splat(0) : codes;
	}
}

/* The codes of a pack that the row ends in are stored whole, into a wire row's padding. */
MORI_INLINE void mori_step_store_codes(struct mori_quant quant, const struct mori_step *step,
				       MORI_GLOBAL char *row, bool aligned, bool streaming)
{
	row += mori_codes_at(quant, mori_step_at(step, 0));
	mori_each_step_pack(i, step) {
		MORI_GLOBAL char *to = row + mori_codes_at(quant, i * MORI_WAVE_BYTES);

		if (mori_step_at(step, i) < step->end && aligned)
			mori_store_codes(quant, to, step->packs[i], streaming);
		else if (mori_step_at(step, i) < step->end)
			mori_store_codes_anywhere(quant, to, step->packs[i]);
	}
}

/* The number of the block that position @at is in. */
MORI_INLINE uint32_t mori_block_at(struct mori_quant quant, uint32_t at)
{
	return mori_quant_block(quant) == 32 ? at / 64 : at / 256;
}

/* The row's scales form words of 4 bytes that are @stride apart. */
MORI_INLINE void mori_step_store_scale(struct mori_quant quant, const struct mori_step *step,
				       MORI_GLOBAL char *scales, uint32_t stride)
{
	uint32_t block_bytes = mori_quant_block(quant) * 2;
	uint32_t block = mori_block_at(quant, mori_step_at(step, step->lane % step->depth));

	if (quant.kind == MORI_QUANT_FP8_CAST || block * block_bytes >= step->end ||
	    (step->lane & (block_bytes / MORI_PACK_BYTES - 1)) >= step->depth)
		return;
	MORI_ASSUME_GLOBAL(scales);
	if (quant.scale_format == MORI_SCALE_E8M0)
		scales[(uint64_t)(block / 4) * stride + block % 4] = step->scale >> 23;
	else
		*(MORI_GLOBAL uint32_t *)(scales + (uint64_t)block * stride) = step->scale;
}

#endif
