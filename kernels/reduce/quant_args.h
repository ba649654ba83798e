/* Shared by host and kernels: how bf16 rows are quantised, and the sizes that follow from it. */
#ifndef MORI_KERNELS_REDUCE_QUANT_ARGS_H
#define MORI_KERNELS_REDUCE_QUANT_ARGS_H

#include <stdint.h>

#ifdef __CUDACC__
#define MORI_QUANT_INLINE static __host__ __device__ __forceinline__
#else
#define MORI_QUANT_INLINE static inline __attribute__((always_inline))
#endif

#define MORI_WIRE_ALIGNMENT 128

enum mori_quant_kind {
	MORI_QUANT_NONE,
	MORI_QUANT_FP8_CAST, /* no scales; what is too large saturates */
	MORI_QUANT_FP8_128,  /* a scale for each block of 128 elements */
	MORI_QUANT_FP8_32,
	MORI_QUANT_FP4_32, /* E2M1, the even element in the low half of a byte */
};

/* A value is its code times its block's scale. */
enum mori_scale_format {
	MORI_SCALE_F32,	 /* the block's largest finite magnitude over the format's */
	MORI_SCALE_POW2, /* that, rounded up to a power of two, in fp32 */
	MORI_SCALE_E8M0, /* the exponent field of that fp32, as a byte */
};

struct mori_quant {
	uint8_t kind, scale_format, fnuz, unused; /* fnuz is 0 or 1 */
};

/* In elements. A cast has no scales, but its wire rows are padded to blocks too. */
MORI_QUANT_INLINE uint32_t mori_quant_block(struct mori_quant quant)
{
	return quant.kind >= MORI_QUANT_FP8_32 ? 32 : 128;
}

MORI_QUANT_INLINE uint32_t mori_quant_blocks(struct mori_quant quant, uint32_t elements)
{
	return quant.kind >= MORI_QUANT_FP8_32 ? (elements + 31) / 32 : (elements + 127) / 128;
}

/* Without a kind, the codes are the bf16 elements. */
MORI_QUANT_INLINE uint32_t mori_quant_code_bytes(struct mori_quant quant, uint32_t elements)
{
	if (quant.kind == MORI_QUANT_NONE)
		return elements * 2;
	return quant.kind == MORI_QUANT_FP4_32 ? (elements + 1) / 2 : elements;
}

/* Not rounded up to words. */
MORI_QUANT_INLINE uint32_t mori_quant_scale_bytes(struct mori_quant quant, uint32_t elements)
{
	if (quant.kind <= MORI_QUANT_FP8_CAST)
		return 0;
	return mori_quant_blocks(quant, elements) * (quant.scale_format == MORI_SCALE_E8M0 ? 1 : 4);
}

/* A wire row stands for @row_bytes of bf16: its codes, padded to whole blocks, then fp32 scales. */
MORI_QUANT_INLINE uint32_t mori_wire_scales_at(struct mori_quant quant, uint32_t row_bytes)
{
	return mori_quant_code_bytes(quant, mori_quant_blocks(quant, row_bytes / 2) *
						    mori_quant_block(quant));
}

/* A multiple of MORI_WIRE_ALIGNMENT; but without a kind, a row travels as it is. */
MORI_QUANT_INLINE uint32_t mori_wire_bytes(struct mori_quant quant, uint32_t row_bytes)
{
	uint32_t bytes = mori_wire_scales_at(quant, row_bytes) +
			 mori_quant_scale_bytes(quant, row_bytes / 2);

	if (quant.kind == MORI_QUANT_NONE)
		return row_bytes;
	return (bytes + MORI_WIRE_ALIGNMENT - 1) / MORI_WIRE_ALIGNMENT * MORI_WIRE_ALIGNMENT;
}

#endif
