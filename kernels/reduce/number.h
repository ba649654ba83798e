/*
 * Conversions between fp32 and the narrow types, a pack at a time. Every device gives the same
 * bits, with or without instructions of its own. Rounding is to nearest even.
 */
#ifndef MORI_KERNELS_REDUCE_NUMBER_H
#define MORI_KERNELS_REDUCE_NUMBER_H

#include "kernels/device/convert.h"
#include "kernels/device/pack.h"

#define MORI_F32_INFINITY 0x7f800000u
#define MORI_F32_NAN 0x7fc00000u
#define MORI_F32_MAGNITUDE 0x7fffffffu
#define MORI_FP4_LARGEST 6

MORI_VECTOR(int32_t, mori_ints);

/* A pack's elements as fp32: part[i] has element i of each 32-bit word. */
struct mori_values {
	mori_floats part[4];
};

MORI_INLINE unsigned mori_format_parts(enum mori_row_format format)
{
	return format == MORI_FORMAT_F32 ? 1 : format == MORI_FORMAT_FP8 ? 4 : 2;
}

MORI_INLINE float mori_float_of(uint32_t bits)
{
	float value;

	__builtin_memcpy(&value, &bits, sizeof(value));
	return value;
}

MORI_INLINE uint32_t mori_bits_of(float value)
{
	uint32_t bits;

	__builtin_memcpy(&bits, &value, sizeof(bits));
	return bits;
}

MORI_INLINE mori_pack mori_select(mori_ints condition, mori_pack yes, mori_pack no)
{
	return ((mori_pack)condition & yes) | (~(mori_pack)condition & no);
}

/* Of signed words. */
MORI_INLINE mori_pack mori_max(mori_pack a, mori_pack b)
{
	return mori_select((mori_ints)a > (mori_ints)b, a, b);
}

/* For words under 2^31: older vector units compare only signed numbers. */
MORI_INLINE mori_ints mori_below(mori_pack words, uint32_t limit)
{
	return (mori_ints)words < (int32_t)limit;
}

/* A finite magnitude with @mantissa bits and exponent @bias, as fp32 bits. */
MORI_INLINE mori_pack mori_widen(mori_pack code, unsigned mantissa, unsigned bias)
{
	mori_pack normal = (code << (23 - mantissa)) + ((127 - bias) << 23);
	mori_floats subnormal =
		(mori_floats)(normal + (1 << 23)) - mori_float_of((128 - bias) << 23);

	return mori_select(mori_below(code, 1 << mantissa), (mori_pack)subnormal, normal);
}

/* The reverse, for a magnitude; what is too large becomes @largest. */
MORI_INLINE mori_pack mori_narrow(mori_pack bits, unsigned mantissa, unsigned bias,
				  uint32_t largest)
{
	unsigned dropped = 23 - mantissa;
	/* Adding a number whose last bit is the subnormals' step makes the adder round. */
	uint32_t adder = (128 - bias + dropped) << 23;
	mori_pack subnormal = (mori_pack)((mori_floats)bits + mori_float_of(adder)) - adder;
	mori_pack rounded = bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1);
	mori_pack code = mori_select(mori_below(bits, (128 - bias) << 23), subnormal,
				     (rounded - ((127 - bias) << 23)) >> dropped);

	return mori_select(mori_below(code, largest), code, mori_splat(largest));
}

MORI_INLINE mori_floats mori_from_f16(mori_pack code)
{
#ifdef MORI_NATIVE_F16
	return (mori_floats){ mori_native_from_f16(code[0]), mori_native_from_f16(code[1]),
			      mori_native_from_f16(code[2]), mori_native_from_f16(code[3]) };
#else
	mori_pack magnitude = code & 0x7fff;
	mori_pack bits = mori_select(mori_below(magnitude, 0x7c00), mori_widen(magnitude, 10, 15),
				     magnitude << 13 | MORI_F32_INFINITY);

	return (mori_floats)(bits | (code & 0x8000) << 16);
#endif
}

MORI_INLINE mori_pack mori_to_f16(mori_floats values)
{
	mori_pack bits = (mori_pack)values, magnitude = bits & MORI_F32_MAGNITUDE;

	return mori_select(mori_below(magnitude, MORI_F32_INFINITY + 1),
			   mori_narrow(magnitude, 10, 15, 0x7c00) | (bits >> 16 & 0x8000),
			   mori_splat(0x7fff));
}

MORI_INLINE mori_floats mori_from_bf16(mori_pack pack, unsigned part)
{
	return (mori_floats)(part ? pack & 0xffff0000u : pack << 16);
}

MORI_INLINE mori_pack mori_to_bf16(mori_floats values)
{
	mori_pack bits = (mori_pack)values;

	return mori_select(mori_below(bits & MORI_F32_MAGNITUDE, MORI_F32_INFINITY + 1),
			   (bits + 0x7fff + (bits >> 16 & 1)) >> 16, mori_splat(0x7fff));
}

MORI_INLINE float mori_fp8_largest(bool fnuz)
{
	return fnuz ? 240 : 448;
}

MORI_INLINE mori_floats mori_from_fp8(mori_pack code, bool fnuz)
{
	mori_pack bits = mori_widen(code & 0x7f, 3, 7 + fnuz) | (code & 0x80) << 24;
	mori_ints is_nan = (code & (fnuz ? 0xffu : 0x7fu)) == (fnuz ? 0x80u : 0x7fu);

	return (mori_floats)mori_select(is_nan, mori_splat(MORI_F32_NAN), bits);
}

/* Finite values saturate. Neither kind has an infinity, and NaN keeps one from going unseen. */
MORI_INLINE mori_pack mori_to_fp8(mori_floats values, bool fnuz)
{
	mori_pack bits = (mori_pack)values, magnitude = bits & MORI_F32_MAGNITUDE;
	mori_pack code = mori_narrow(magnitude, 3, 7 + fnuz, 0x7e + fnuz);
	/* fnuz has no negative zero: that code is its NaN. */
	mori_pack sign = bits >> 24 & 0x80 & ~(mori_pack)mori_below(code, fnuz);

	return mori_select(mori_below(magnitude, MORI_F32_INFINITY), code | sign,
			   mori_splat(0x7f + fnuz));
}

MORI_INLINE mori_floats mori_from_fp4(mori_pack code)
{
	return (mori_floats)(mori_widen(code & 7, 1, 1) | (code & 8) << 28);
}

/* For finite values, which saturate. */
MORI_INLINE mori_pack mori_to_fp4(mori_floats values)
{
	mori_pack bits = (mori_pack)values;

	return mori_narrow(bits & MORI_F32_MAGNITUDE, 1, 1, 7) | (bits >> 28 & 8);
}

MORI_INLINE mori_floats mori_decode_fp8(mori_pack pack, bool fnuz, unsigned part)
{
#ifdef MORI_NATIVE_FNUZ
	if (fnuz == MORI_NATIVE_FNUZ)
		return (mori_floats){ mori_native_from_fp8(pack[0])[part],
				      mori_native_from_fp8(pack[1])[part],
				      mori_native_from_fp8(pack[2])[part],
				      mori_native_from_fp8(pack[3])[part] };
#endif
	return mori_from_fp8(pack >> part * 8, fnuz);
}

MORI_INLINE mori_pack mori_encode_fp8(const mori_floats *part, bool fnuz)
{
#ifdef MORI_NATIVE_FNUZ
	if (fnuz == MORI_NATIVE_FNUZ) {
		mori_pack pack;

		MORI_UNROLL
		for (unsigned i = 0; i < 4; i++)
			pack[i] = mori_native_to_fp8(
				(mori_floats){ part[0][i], part[1][i], part[2][i], part[3][i] });
		return pack;
	}
#endif
	return mori_to_fp8(part[0], fnuz) | mori_to_fp8(part[1], fnuz) << 8 |
	       mori_to_fp8(part[2], fnuz) << 16 | mori_to_fp8(part[3], fnuz) << 24;
}

MORI_INLINE mori_pack mori_encode_bf16(const mori_floats *part)
{
#ifdef MORI_NATIVE_BF16
	mori_pack pack;

	MORI_UNROLL
	for (unsigned i = 0; i < 4; i++)
		pack[i] = mori_native_to_bf16(part[0][i], part[1][i]);
	return pack;
#else
	return mori_to_bf16(part[0]) | mori_to_bf16(part[1]) << 16;
#endif
}

MORI_INLINE mori_floats mori_decode(enum mori_row_format format, bool fnuz, mori_pack pack,
				    unsigned part)
{
	switch (format) {
	case MORI_FORMAT_F32:
		return (mori_floats)pack;
	case MORI_FORMAT_BF16:
		return mori_from_bf16(pack, part);
	case MORI_FORMAT_F16:
		return mori_from_f16(pack >> part * 16);
	default:
		return mori_decode_fp8(pack, fnuz, part);
	}
}

MORI_INLINE mori_pack mori_encode(enum mori_row_format format, bool fnuz,
				  const struct mori_values *values)
{
	const mori_floats *part = values->part;

	switch (format) {
	case MORI_FORMAT_F32:
		return (mori_pack)part[0];
	case MORI_FORMAT_F16:
		return mori_to_f16(part[0]) | mori_to_f16(part[1]) << 16;
	case MORI_FORMAT_FP8:
		return mori_encode_fp8(part, fnuz);
	default:
		return mori_encode_bf16(part);
	}
}

/* A byte that makes NaN when it fills a row. */
MORI_INLINE uint8_t mori_nan_byte(enum mori_row_format format, bool fnuz)
{
	return format == MORI_FORMAT_FP8 && fnuz ? 0x80 : 0xff;
}

#endif
