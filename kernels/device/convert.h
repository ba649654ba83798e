/*
 * The conversion instructions that a GPU has, made to give the bits of kernels/reduce/number.h.
 *
 * MORI_NATIVE_FNUZ  defined where the chip converts fp8, as whether its kind is fnuz
 * MORI_NATIVE_FP4   defined where it converts E2M1; likewise MORI_NATIVE_BF16 and _F16
 *
 * The first element is in a word's lowest bits.
 */
#ifndef MORI_KERNELS_DEVICE_CONVERT_H
#define MORI_KERNELS_DEVICE_CONVERT_H

#include "kernels/device.h"

MORI_VECTOR(float, mori_floats);

#if defined(__gfx942__) || defined(__gfx950__)
#ifdef __gfx942__
#define MORI_NATIVE_FNUZ true
#else
#define MORI_NATIVE_FNUZ false
#endif

typedef float mori_float_pair __attribute__((vector_size(8)));

/* The instruction makes NaN of what is too large. The clamp drops NaN, so 0 * x brings it back. */
MORI_INLINE float mori_native_clamp(float value)
{
	float largest = MORI_NATIVE_FNUZ ? 240 : 448;

	return __builtin_fmaf(value, 0, __builtin_amdgcn_fmed3f(value, largest, -largest));
}

MORI_INLINE uint32_t mori_native_to_fp8(mori_floats values)
{
	uint32_t word = __builtin_amdgcn_cvt_pk_fp8_f32(mori_native_clamp(values[0]),
							mori_native_clamp(values[1]), 0, false);

	word = __builtin_amdgcn_cvt_pk_fp8_f32(mori_native_clamp(values[2]),
					       mori_native_clamp(values[3]), word, true);
	/* OCP's NaN has a sign, which is cleared. */
	return MORI_NATIVE_FNUZ ? word : word & ~(((word & 0x7f7f7f7f) + 0x01010101) & 0x80808080);
}

MORI_INLINE mori_floats mori_native_from_fp8(uint32_t word)
{
	mori_float_pair low = __builtin_amdgcn_cvt_pk_f32_fp8(word, false);
	mori_float_pair high = __builtin_amdgcn_cvt_pk_f32_fp8(word, true);

	return (mori_floats){ low[0], low[1], high[0], high[1] };
}
#endif

#ifdef __gfx950__
#define MORI_NATIVE_FP4

/* The instructions' scale is only an exponent, so the caller multiplies, and they get 1. */
MORI_INLINE uint32_t mori_native_to_fp4(mori_floats even, mori_floats odd)
{
	uint32_t word = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, even[0], odd[0], 1, 0);

	word = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(word, even[1], odd[1], 1, 1);
	word = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(word, even[2], odd[2], 1, 2);
	return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(word, even[3], odd[3], 1, 3);
}

MORI_INLINE mori_floats mori_native_from_fp4(uint32_t word, bool odd)
{
	return (mori_floats){ __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1, 0)[odd],
			      __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1, 1)[odd],
			      __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1, 2)[odd],
			      __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1, 3)[odd] };
}
#endif

#ifdef __AMDGCN__
#define MORI_NATIVE_F16

MORI_INLINE float mori_native_from_f16(uint16_t code)
{
	return __builtin_bit_cast(_Float16, code);
}
#endif

#ifdef __CUDA_ARCH__
#define MORI_NATIVE_BF16
#define MORI_NATIVE_F16

MORI_INLINE float mori_native_from_f16(uint16_t code)
{
	float value;

	__asm__("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
	return value;
}

MORI_INLINE uint32_t mori_native_to_bf16(float low, float high)
{
	uint32_t word;

	__asm__("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
	return word;
}

#if __CUDA_ARCH__ >= 890
#define MORI_NATIVE_FNUZ false

/* The instruction saturates an infinity too, so 0 * x + x first makes NaN of it. */
MORI_INLINE uint32_t mori_native_to_fp8(mori_floats values)
{
	uint32_t word;

	__asm__("{ .reg .f32 a, b, c, d; .reg .b16 low, high;\n"
		"fma.rn.f32 a, %1, 0f00000000, %1; fma.rn.f32 b, %2, 0f00000000, %2;\n"
		"fma.rn.f32 c, %3, 0f00000000, %3; fma.rn.f32 d, %4, 0f00000000, %4;\n"
		"cvt.rn.satfinite.e4m3x2.f32 low, b, a; cvt.rn.satfinite.e4m3x2.f32 high, d, c;\n"
		"mov.b32 %0, {low, high}; }"
		: "=r"(word)
		: "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
	return word;
}

MORI_INLINE mori_floats mori_native_from_fp8(uint32_t word)
{
	float a, b, c, d;

	__asm__("{ .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd;\n"
		"mov.b32 {low, high}, %4;\n"
		"cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high;\n"
		"mov.b32 {a, b}, ab; mov.b32 {c, d}, cd;\n"
		"cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d; }"
		: "=f"(a), "=f"(b), "=f"(c), "=f"(d)
		: "r"(word));
	return (mori_floats){ a, b, c, d };
}
#endif
#endif

MORI_INLINE bool mori_fp8_is_native(bool fnuz __attribute__((unused)))
{
#ifdef MORI_NATIVE_FNUZ
	return fnuz == MORI_NATIVE_FNUZ;
#else
	return false;
#endif
}

/* The kind of fp8 that programs on this device mostly use. */
#ifdef MORI_NATIVE_FNUZ
#define MORI_USUAL_FNUZ MORI_NATIVE_FNUZ
#else
#define MORI_USUAL_FNUZ false
#endif

#endif
