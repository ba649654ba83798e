/* A wave reads a span of a row once, and stores it to several rows, as it is or quantised. */
#ifndef MORI_KERNELS_REDUCE_SEND_H
#define MORI_KERNELS_REDUCE_SEND_H

#include "kernels/reduce/quant.h"

struct mori_targets {
	MORI_GLOBAL char *const *rows;
	/* Aligned to 4 bytes, unless they are E8M0. NULL for wire rows, which hold their scales. */
	MORI_GLOBAL char *const *scales;
	uint32_t count, turn;  /* at least 1; and the first to be stored to, which is below count */
	uint32_t scale_stride; /* between words of scales; for wire rows, mori_wire_scales_at() */
	bool streaming;
	bool aligned; /* every row is at a multiple of 16 */
};

MORI_INLINE uint32_t mori_target(const struct mori_targets *to, uint32_t i)
{
	return to->turn + i < to->count ? to->turn + i : to->turn + i - to->count;
}

MORI_INLINE bool mori_next_step(struct mori_step *step)
{
	step->start += step->depth * MORI_WAVE_BYTES;
	return step->start < step->end;
}

MORI_INLINE void mori_step_load(struct mori_step *step, MORI_GLOBAL const char *from, bool aligned)
{
	from += mori_step_at(step, 0);
	mori_each_step_pack(i, step) {
		uint32_t at = mori_step_at(step, i);

		step->packs[i] =
			at >= step->end ? mori_splat(0)
			: aligned	? mori_load(from + i * MORI_WAVE_BYTES)
				  : mori_load_some(from + i * MORI_WAVE_BYTES, step->end - at);
	}
	mori_loads_end();
}

/* A lone lane is given whole steps, and so tests no bounds. */
MORI_INLINE void mori_send_packs(const struct mori_targets *to, MORI_GLOBAL const char *from,
				 uint32_t begin, uint32_t end, unsigned lane, bool streaming)
{
	struct mori_step step;

	mori_step_begin(&step, begin, end, MORI_COPY_DEPTH, lane);
	MORI_NO_UNROLL
	do {
		MORI_UNROLL
		for (unsigned i = 0; MORI_LANES == 1 && i < MORI_COPY_DEPTH; i++)
			step.packs[i] = mori_load(from + step.start + i * MORI_WAVE_BYTES);
		if (MORI_LANES > 1)
			mori_step_load(&step, from, true);
		MORI_NO_UNROLL
		for (uint32_t target = 0; target < to->count; target++) {
			MORI_GLOBAL char *row =
				to->rows[mori_target(to, target)] + mori_step_at(&step, 0);

			MORI_UNROLL
			for (unsigned i = 0; i < MORI_COPY_DEPTH; i++)
				if (MORI_LANES == 1 || mori_step_at(&step, i) < end)
					mori_store_as(streaming, row + i * MORI_WAVE_BYTES,
						      step.packs[i]);
		}
	} while (mori_next_step(&step));
}

MORI_INLINE void mori_send_plain(const struct mori_targets *to, MORI_GLOBAL const char *from,
				 uint32_t begin, uint32_t end, unsigned lane, bool aligned)
{
	uint32_t unit = (MORI_LANES == 1 ? MORI_COPY_DEPTH : 1) * MORI_PACK_BYTES;
	uint32_t packed = aligned ? end - end % unit : begin;

	if (begin < packed && to->streaming)
		mori_send_packs(to, from, begin, packed, lane, true);
	else if (begin < packed)
		mori_send_packs(to, from, begin, packed, lane, false);
	MORI_NO_UNROLL
	for (uint32_t at = packed + lane * MORI_PACK_BYTES; at < end; at += MORI_WAVE_BYTES) {
		mori_pack pack = mori_load_some(from + at, end - at);

		MORI_NO_UNROLL
		for (uint32_t target = 0; target < to->count; target++)
			mori_store_some(to->rows[mori_target(to, target)] + at, pack, end - at);
	}
}

/* With @aligned, the span is whole packs, and all rows are aligned. */
MORI_INLINE void mori_send_quantized(struct mori_quant quant, const struct mori_targets *to,
				     MORI_GLOBAL const char *from, uint32_t begin, uint32_t end,
				     unsigned lane, bool aligned)
{
	struct mori_step step;

	mori_step_begin(&step, begin, end, mori_step_depth(quant, aligned ? MORI_COPY_DEPTH : 1),
			lane);
	MORI_NO_UNROLL
	do {
		mori_step_load(&step, from, aligned);
		mori_step_quantize(quant, &step);
		MORI_NO_UNROLL
		for (uint32_t i = 0; i < to->count; i++) {
			uint32_t target = mori_target(to, i);
			MORI_GLOBAL char *row = to->rows[target];

			mori_step_store_codes(quant, &step, row, aligned, to->streaming);
			mori_step_store_scale(quant, &step,
					      to->scales ? to->scales[target]
							 : row + to->scale_stride,
					      to->scales ? to->scale_stride : sizeof(float));
		}
	} while (mori_next_step(&step));
}

/*
 * A whole wave sends bytes @begin to @end of the row at @from. Both are multiples of
 * MORI_COPY_SPAN, unless @end is the row's. To be quantised, the row is bf16, and it is whole
 * blocks unless it goes to wire rows.
 */
MORI_ROW_LOOP void mori_send_span(struct mori_quant quant, const struct mori_targets *targets,
				  MORI_GLOBAL const char *from, uint32_t begin, uint32_t end,
				  unsigned lane)
{
	/* A copy, which no store can change. */
	const struct mori_targets to = *targets;
	bool aligned = (MORI_PACK_ALIGNMENT == 1 || to.aligned) && mori_packs_fit((uint64_t)from);

	MORI_KEEP_HERE(lane);
	MORI_KEEP_UNIFORM(begin);
	MORI_KEEP_UNIFORM(end);
	quant = mori_quant_here(quant);
	if (quant.kind == MORI_QUANT_NONE)
		mori_send_plain(&to, from, begin, end, lane, aligned);
	else if (!aligned || end % MORI_PACK_BYTES)
		mori_send_quantized(quant, &to, from, begin, end, lane, false);
	else if (quant.kind == MORI_QUANT_FP8_128)
		mori_send_quantized(mori_quant_as(quant, MORI_QUANT_FP8_128), &to, from, begin, end,
				    lane, true);
	else if (quant.kind == MORI_QUANT_FP8_32)
		mori_send_quantized(mori_quant_as(quant, MORI_QUANT_FP8_32), &to, from, begin, end,
				    lane, true);
	else if (quant.kind == MORI_QUANT_FP4_32)
		mori_send_quantized(mori_quant_as(quant, MORI_QUANT_FP4_32), &to, from, begin, end,
				    lane, true);
	else
		mori_send_quantized(mori_quant_as(quant, MORI_QUANT_FP8_CAST), &to, from, begin,
				    end, lane, true);
}

#endif
