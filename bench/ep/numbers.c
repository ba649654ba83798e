#include "bench/ep/numbers.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

#define NO_CODE UINT32_MAX
#define LEAST_PEAK 0x1p-100f

static const struct format {
	int mantissa, bias;
	uint32_t sign, largest, nan;
	bool has_infinity; /* the code after the largest */
} formats[] = {
	[MORI_DTYPE_F32] = { 23, 127, 0x80000000, 0x7f7fffff, 0x7fffffff, true },
	[MORI_DTYPE_BF16] = { 7, 127, 0x8000, 0x7f7f, 0x7fff, true },
	[MORI_DTYPE_F16] = { 10, 15, 0x8000, 0x7bff, 0x7fff, true },
	[MORI_DTYPE_FP8_E4M3] = { 3, 7, 0x80, 0x7e, 0x7f },
	[MORI_DTYPE_FP8_E4M3_FNUZ] = { 3, 8, 0x80, 0x7f, 0x80 },
	[MORI_DTYPE_FP4] = { 1, 1, 0x8, 0x7, NO_CODE },
};

/* ldexp(), ilogb() and lrint() would take most of a verified run's time. */
static double power_of_two(int exponent)
{
	double power;

	memcpy(&power, &(uint64_t){ (uint64_t)(exponent + 1023) << 52 }, sizeof(power));
	return power;
}

/* -127 for zero and for a float's own subnormals, which is below every format's least. */
static int exponent_of(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return (int)(bits >> 23 & 0xff) - 127;
}

/* To nearest even: from 2^52 on, a double has no fraction. */
static int64_t nearest(double magnitude)
{
	return (int64_t)(magnitude + 0x1p52 - 0x1p52);
}

/* Signs and exponents are random, so these two compute with them instead of branching. */
static inline float decode(const struct format *format, uint32_t code)
{
	uint32_t magnitude = code & ~format->sign;
	int exponent = MAX(magnitude >> format->mantissa, 1);
	int steps = magnitude - ((exponent - 1) << format->mantissa);
	float value = steps * power_of_two(exponent - format->bias - format->mantissa);

	if (format->has_infinity && magnitude == format->largest + 1)
		value = INFINITY;
	else if (code == format->nan || magnitude > format->largest)
		return NAN;
	return copysignf(value, -(int)(code != magnitude));
}

static inline uint32_t encode(const struct format *format, float value)
{
	uint64_t code = format->largest + format->has_infinity;
	int exponent = MAX(exponent_of(value), 1 - format->bias);
	bool has_sign;

	if (isnan(value) || (isinf(value) && !format->has_infinity))
		return format->nan;
	if (!isinf(value)) {
		/* Counting steps from the exponent below lets a carry run into the exponent. */
		uint64_t rounded =
			((uint64_t)(exponent + format->bias - 1) << format->mantissa) +
			nearest(fabsf(value) * power_of_two(format->mantissa - exponent));

		code = MIN(rounded, code);
	}
	/* Where the code of negative zero is NaN, zero has no sign. */
	has_sign = (signbit(value) != 0) & ((code != 0) | (format->nan != format->sign));
	return code | has_sign * format->sign;
}

float mori_reference_decode(enum mori_dtype dtype, uint32_t code)
{
	return decode(&formats[dtype], code);
}

uint32_t mori_reference_encode(enum mori_dtype dtype, float value)
{
	return encode(&formats[dtype], value);
}

float mori_reference_quantise(enum mori_dtype dtype, bool power, const float *values, int count,
			      uint8_t *codes)
{
	const struct format format = formats[dtype];
	float largest = decode(&format, format.largest), peak = LEAST_PEAK;
	float scale, factor;

	for (int i = 0; i < count; i++) {
		if (!isfinite(values[i]) && format.nan == NO_CODE) {
			if (codes)
				memset(codes, 0, count);
			return NAN;
		}
		if (isfinite(values[i]) && fabsf(values[i]) > peak)
			peak = fabsf(values[i]);
	}
	scale = peak / largest;
	factor = largest / peak;
	if (power) {
		float below = power_of_two(exponent_of(scale));

		scale = scale > below ? 2 * below : below;
		factor = 1 / scale;
	}
	for (int i = 0; codes && i < count; i++)
		codes[i] = encode(&format, values[i] * factor);
	return scale;
}

uint32_t mori_reference_code(const void *array, size_t size, size_t index)
{
	const uint8_t *bytes = (const uint8_t *)array + index * size;
	uint32_t code = 0;

	for (size_t i = 0; i < size; i++)
		code |= (uint32_t)bytes[i] << 8 * i;
	return code;
}
