/* Adding rows in fp32, in the order given, so that the result is the same on every run. */
#ifndef MORI_KERNELS_REDUCE_SUM_H
#define MORI_KERNELS_REDUCE_SUM_H

#include "kernels/reduce/wire.h"

/* Rows whose loads are all issued before the first is added. */
#define MORI_SUM_DEPTH (MORI_LANES == 1 ? 2 : 8)

/* @sources ends at @room entries, a multiple of MORI_SUM_DEPTH, or at the first NULL. */
struct mori_sum {
	enum mori_row_format format;
	bool fnuz;
	MORI_GLOBAL const char *const *sources;
	unsigned room;
};

MORI_INLINE void mori_accumulate(struct mori_values *total, enum mori_row_format format, bool fnuz,
				 mori_pack pack, bool scaled, float scale)
{
	MORI_UNROLL
	for (unsigned part = 0; part < 4; part++) {
		if (part < mori_format_parts(format)) {
			mori_floats values = mori_decode(format, fnuz, pack, part);

			total->part[part] += scaled ? values * scale : values;
		}
	}
}

/* The pack at @at, which is whole and aligned in every source, as it always is on the wire. */
MORI_INLINE mori_pack mori_sum_pack(const struct mori_sum *sum, uint32_t row_bytes, uint32_t at)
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
MORI_INLINE mori_pack mori_sum_some(const struct mori_sum *sum, uint32_t at, uint32_t bytes)
{
	struct mori_values total = { 0 };

	MORI_NO_UNROLL
	for (unsigned i = 0; i < sum->room && sum->sources[i]; i++)
		mori_accumulate(&total, sum->format, sum->fnuz,
				mori_load_some(sum->sources[i] + at, bytes), false, 0);
	return mori_encode(sum->format, sum->fnuz, &total);
}

#endif
