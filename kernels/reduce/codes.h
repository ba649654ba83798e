/*
 * The fp8 or fp4 codes of a pack of bf16. They are held in a pack too: in a wave, close together in
 * its first words, which saves registers; in a lone lane, two in each word, where they were made.
 */
#ifndef MORI_KERNELS_REDUCE_CODES_H
#define MORI_KERNELS_REDUCE_CODES_H

#include "kernels/reduce/number.h"
#include "kernels/reduce/quant_args.h"

MORI_INLINE bool mori_is_fp4(struct mori_quant quant)
{
	return quant.kind == MORI_QUANT_FP4_32;
}

/* The bytes of codes that stand for @bytes of bf16. */
MORI_INLINE uint32_t mori_codes_at(struct mori_quant quant, uint32_t bytes)
{
	return mori_is_fp4(quant) ? bytes / 4 : bytes / 2;
}

#if MORI_LANES == 1
MORI_VECTOR(uint16_t, mori_fp8_pairs);
MORI_VECTOR(uint8_t, mori_fp4_pairs);

MORI_INLINE mori_pack mori_to_codes(struct mori_quant quant, mori_floats even, mori_floats odd)
{
	if (mori_is_fp4(quant))
		return mori_to_fp4(even) | mori_to_fp4(odd) << 4;
	return mori_to_fp8(even, quant.fnuz) | mori_to_fp8(odd, quant.fnuz) << 8;
}

MORI_INLINE mori_floats mori_from_codes(struct mori_quant quant, mori_pack codes, unsigned part)
{
	if (mori_is_fp4(quant))
		return mori_from_fp4(codes >> part * 4);
	return mori_from_fp8(codes >> part * 8, quant.fnuz);
}

MORI_INLINE mori_pack mori_load_codes(struct mori_quant quant, const char *from)
{
	mori_fp8_pairs fp8;
	mori_fp4_pairs fp4;

	if (mori_is_fp4(quant)) {
		__builtin_memcpy(&fp4, from, sizeof(fp4));
		fp8 = __builtin_convertvector(fp4, mori_fp8_pairs);
	} else {
		__builtin_memcpy(&fp8, from, sizeof(fp8));
	}
	return __builtin_convertvector(fp8, mori_pack);
}

MORI_INLINE void mori_store_codes(struct mori_quant quant, char *to, mori_pack codes,
				  bool streaming __attribute__((unused)))
{
	mori_fp8_pairs fp8 = __builtin_convertvector(codes, mori_fp8_pairs);
	mori_fp4_pairs fp4 = __builtin_convertvector(fp8, mori_fp4_pairs);

	if (mori_is_fp4(quant))
		__builtin_memcpy(to, &fp4, sizeof(fp4));
	else
		__builtin_memcpy(to, &fp8, sizeof(fp8));
}

MORI_INLINE void mori_store_codes_anywhere(struct mori_quant quant, char *to, mori_pack codes)
{
	mori_store_codes(quant, to, codes, false);
}
#else
MORI_INLINE uint32_t mori_join_bytes(mori_pack bytes)
{
	return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
}

/* Byte i of @word is at the bottom of word i, with the later bytes still above it. */
MORI_INLINE mori_pack mori_split_bytes(uint32_t word)
{
	return (mori_pack){ word, word >> 8, word >> 16, word >> 24 };
}

MORI_INLINE mori_pack mori_to_codes(struct mori_quant quant, mori_floats even, mori_floats odd)
{
	mori_floats first = { even[0], odd[0], even[1], odd[1] };
	mori_floats second = { even[2], odd[2], even[3], odd[3] };

#ifdef MORI_NATIVE_FP4
	if (mori_is_fp4(quant))
		return (mori_pack){ mori_native_to_fp4(even, odd) };
#endif
	if (mori_is_fp4(quant))
		return (mori_pack){ mori_join_bytes(mori_to_fp4(even) | mori_to_fp4(odd) << 4) };
#ifdef MORI_NATIVE_FNUZ
	if (quant.fnuz == MORI_NATIVE_FNUZ)
		return (mori_pack){ mori_native_to_fp8(first), mori_native_to_fp8(second) };
#endif
	return (mori_pack){ mori_join_bytes(mori_to_fp8(first, quant.fnuz)),
			    mori_join_bytes(mori_to_fp8(second, quant.fnuz)) };
}

MORI_INLINE mori_floats mori_every_other(mori_floats first, mori_floats second, unsigned part)
{
	return (mori_floats){ first[part], first[part + 2], second[part], second[part + 2] };
}

MORI_INLINE mori_floats mori_from_codes(struct mori_quant quant, mori_pack codes, unsigned part)
{
#ifdef MORI_NATIVE_FP4
	if (mori_is_fp4(quant))
		return mori_native_from_fp4(codes[0], part);
#endif
	if (mori_is_fp4(quant))
		return mori_from_fp4(mori_split_bytes(codes[0]) >> part * 4);
#ifdef MORI_NATIVE_FNUZ
	if (quant.fnuz == MORI_NATIVE_FNUZ)
		return mori_every_other(mori_native_from_fp8(codes[0]),
					mori_native_from_fp8(codes[1]), part);
#endif
	return mori_every_other(mori_from_fp8(mori_split_bytes(codes[0]), quant.fnuz),
				mori_from_fp8(mori_split_bytes(codes[1]), quant.fnuz), part);
}

MORI_INLINE mori_pack mori_load_codes(struct mori_quant quant, MORI_GLOBAL const char *from)
{
	uint64_t codes;

	MORI_ASSUME_GLOBAL(from);
	codes = mori_is_fp4(quant) ? *(MORI_GLOBAL const uint32_t *)from
				   : *(MORI_GLOBAL const uint64_t *)from;
	return (mori_pack){ (uint32_t)codes, (uint32_t)(codes >> 32) };
}

MORI_INLINE void mori_store_codes(struct mori_quant quant, MORI_GLOBAL char *to, mori_pack codes,
				  bool streaming)
{
	uint64_t both = codes[0] | (uint64_t)codes[1] << 32;

	MORI_ASSUME_GLOBAL(to);
	if (mori_is_fp4(quant))
		*(MORI_GLOBAL uint32_t *)to = codes[0];
	else if (streaming)
		mori_store_streaming_64(to, both);
	else
		*(MORI_GLOBAL uint64_t *)to = both;
}

MORI_INLINE void mori_store_codes_anywhere(struct mori_quant quant, MORI_GLOBAL char *to,
					   mori_pack codes)
{
	if ((uint64_t)to % sizeof(uint64_t))
		mori_store_some(to, codes, mori_codes_at(quant, MORI_PACK_BYTES));
	else
		mori_store_codes(quant, to, codes, false);
}
#endif

#endif
