/*
 * bf16 rows that travel as fp8. A wire row has one code for each element, padded to whole blocks,
 * and then, in the blockwise format, one fp32 scale for each block.
 */
#ifndef MORI_KERNELS_REDUCE_WIRE_H
#define MORI_KERNELS_REDUCE_WIRE_H

#include "kernels/reduce/sum.h"

#define MORI_BLOCK_BYTES (MORI_SCALE_BLOCK * 2)
#define MORI_BLOCK_PACKS (MORI_BLOCK_BYTES / MORI_PACK_BYTES)
/* The lanes that share a block. */
#define MORI_BLOCK_LANES (MORI_LANES == 1 ? 1 : MORI_BLOCK_PACKS)
#define MORI_LANE_PACKS (MORI_BLOCK_PACKS / MORI_BLOCK_LANES)

MORI_VECTOR(uint16_t, mori_half_pack);

MORI_INLINE bool mori_is_wire(enum mori_row_format format)
{
	return format == MORI_FORMAT_WIRE_DIRECT || format == MORI_FORMAT_WIRE_BLOCKS;
}

/* Here and below, @row_bytes and @at count bytes of the bf16 row. */
MORI_INLINE uint32_t mori_wire_scale_offset(uint32_t row_bytes, uint32_t at)
{
	return mori_divide_up(row_bytes, MORI_BLOCK_BYTES) * MORI_SCALE_BLOCK +
	       at / MORI_BLOCK_BYTES * sizeof(float);
}

MORI_INLINE mori_pack mori_wire_load(MORI_GLOBAL const char *row, uint32_t at)
{
	return __builtin_convertvector(*(MORI_GLOBAL const mori_half_pack *)(row + at / 2),
				       mori_pack);
}

MORI_INLINE mori_pack mori_larger_finite(mori_pack peaks, mori_pack magnitudes)
{
	mori_ints larger = (mori_ints)magnitudes > (mori_ints)peaks;

	return mori_select(larger & mori_below(magnitudes, MORI_F32_INFINITY), magnitudes, peaks);
}

/* The largest finite magnitude in the block that this lane has @packs of. */
MORI_INLINE float mori_block_peak(const mori_pack *packs)
{
	mori_pack peaks = mori_splat(MORI_LEAST_PEAK);
	uint32_t peak = 0;

	MORI_UNROLL
	for (unsigned i = 0; i < MORI_LANE_PACKS; i++) {
		peaks = mori_larger_finite(peaks, packs[i] << 16 & MORI_F32_MAGNITUDE);
		peaks = mori_larger_finite(peaks, packs[i] & 0x7fff0000);
	}
	MORI_UNROLL
	for (unsigned i = 0; i < MORI_PACK_BYTES / 4; i++)
		peak = peaks[i] > peak ? peaks[i] : peak;
	MORI_UNROLL
	for (unsigned mask = 1; mask < MORI_BLOCK_LANES; mask *= 2) {
		uint32_t other = mori_lane_xor(peak, mask);

		peak = other > peak ? other : peak;
	}
	return mori_float_of(peak);
}

/* A whole wave stores each lane's @packs, which are the row's from @at on. */
MORI_INLINE void mori_wire_store(enum mori_row_format format, bool fnuz, MORI_GLOBAL char *wire,
				 const mori_pack *packs, uint32_t row_bytes, uint32_t at,
				 uint32_t end)
{
	float factor = 1;

	if (format == MORI_FORMAT_WIRE_BLOCKS) {
		float peak = mori_block_peak(packs);

		factor = mori_fp8_largest(fnuz) / peak;
		if (at < end && at % MORI_BLOCK_BYTES == 0)
			*(MORI_GLOBAL float *)(wire + mori_wire_scale_offset(row_bytes, at)) =
				peak / mori_fp8_largest(fnuz);
	}
	for (uint32_t i = 0; i < MORI_LANE_PACKS && at < end; i++, at += MORI_PACK_BYTES) {
		mori_floats low = mori_decode(MORI_FORMAT_BF16, false, packs[i], 0) * factor;
		mori_floats high = mori_decode(MORI_FORMAT_BF16, false, packs[i], 1) * factor;

		*(MORI_GLOBAL mori_half_pack *)(wire + at / 2) = __builtin_convertvector(
			mori_to_fp8(low, fnuz) | mori_to_fp8(high, fnuz) << 8, mori_half_pack);
	}
}

/* A whole wave turns bytes @begin to @end of a row into the wire format. */
MORI_INLINE void mori_wire_pack(enum mori_row_format format, bool fnuz, MORI_GLOBAL char *wire,
				MORI_GLOBAL const char *row, uint32_t row_bytes, uint32_t begin,
				uint32_t end, unsigned lane)
{
	MORI_NO_UNROLL
	for (uint32_t start = begin; start < end; start += MORI_WAVE_BYTES * MORI_LANE_PACKS) {
		uint32_t at = start + lane * MORI_PACK_BYTES;
		mori_pack packs[MORI_LANE_PACKS] = { 0 };

		MORI_UNROLL
		for (uint32_t i = 0, from = at; i < MORI_LANE_PACKS; i++, from += MORI_PACK_BYTES)
			if (from < end)
				packs[i] = mori_load_some(row + from, end - from);
		mori_wire_store(format, fnuz, wire, packs, row_bytes, at, end);
	}
}

/* @sources ends at @room entries, a multiple of MORI_SUM_DEPTH, or at the first NULL. */
struct mori_old_sum {
	enum mori_row_format format;
	bool fnuz;
	MORI_GLOBAL const char *const *sources;
	unsigned room;
};

/* The pack at @at, which is whole and aligned in every source, as it always is on the wire. */
MORI_INLINE mori_pack mori_old_sum_pack(const struct mori_old_sum *sum, uint32_t row_bytes,
					uint32_t at)
{
	bool scaled = sum->format == MORI_FORMAT_WIRE_BLOCKS;
	/* Decoding fp8 takes the registers that more loads would. */
	unsigned depth =
		sum->format >= MORI_FORMAT_FP8 ? MORI_MIN(4, MORI_SUM_DEPTH) : MORI_SUM_DEPTH;
	struct mori_values total = { 0 };

	MORI_NO_UNROLL
	for (unsigned first = 0; first < sum->room && sum->sources[first]; first += depth) {
		mori_pack packs[MORI_SUM_DEPTH];
		float scales[MORI_SUM_DEPTH];

		MORI_UNROLL
		for (unsigned i = 0; i < MORI_SUM_DEPTH; i++) {
			MORI_GLOBAL const char *row = i < depth ? sum->sources[first + i] : 0;

			packs[i] = !row			       ? mori_splat(0)
				   : mori_is_wire(sum->format) ? mori_wire_load(row, at)
							       : mori_load(row + at);
			scales[i] = 0;
			if (row && scaled)
				scales[i] =
					*(MORI_GLOBAL const float *)(row + mori_wire_scale_offset(
										   row_bytes, at));
		}
		/* Adding the zeros of absent rows changes nothing, and saves a branch each. */
		MORI_UNROLL
		for (unsigned i = 0; i < MORI_SUM_DEPTH; i++)
			if (i < depth)
				mori_accumulate(&total, sum->format, sum->fnuz, packs[i], scaled,
						scales[i]);
	}
	return mori_encode(sum->format, sum->fnuz, &total);
}

/* The same for at most @bytes at any address. */
MORI_INLINE mori_pack mori_old_sum_some(const struct mori_old_sum *sum, uint32_t at, uint32_t bytes)
{
	struct mori_values total = { 0 };

	MORI_NO_UNROLL
	for (unsigned i = 0; i < sum->room && sum->sources[i]; i++)
		mori_accumulate(&total, sum->format, sum->fnuz,
				mori_load_some(sum->sources[i] + at, bytes), false, 0);
	return mori_encode(sum->format, sum->fnuz, &total);
}

#endif
