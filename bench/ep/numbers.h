/* The narrow types by their definitions. Nothing here is shared with the kernels. */
#ifndef MORI_BENCH_EP_NUMBERS_H
#define MORI_BENCH_EP_NUMBERS_H

#include <mori/gpu.h>
#include <stdbool.h>
#include <stdint.h>

float mori_reference_decode(enum mori_dtype dtype, uint32_t code);

/** mori_reference_encode() - to nearest even; fp8 saturates, and has only NaN for infinity */
uint32_t mori_reference_encode(enum mori_dtype dtype, float value);

/**
 * mori_reference_quantise() - encode a block of @count values as fp8 or fp4
 * @power: whether the scale is rounded up to a power of two
 * @codes: one to a byte; may be NULL
 * Return: the scale. A value is its code times that.
 *
 * A value that is not finite becomes fp8's NaN. In fp4 it makes the scale NaN, and every code 0.
 */
float mori_reference_quantise(enum mori_dtype dtype, bool power, const float *values, int count,
			      uint8_t *codes);

/** mori_reference_code() - element @index of an array of @size-byte elements */
uint32_t mori_reference_code(const void *array, size_t size, size_t index);

#endif
