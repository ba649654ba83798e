/* Devices and element types, as the other headers name them. */
#ifndef MORI_GPU_H
#define MORI_GPU_H

#include <mori/base.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Calls that take a `void *stream` want a hipStream_t or a CUstream (cudaStream_t) of the device.
 * NULL is the default stream; on the CPU, it does the work before the call returns.
 */
enum mori_device_kind {
	MORI_DEVICE_AUTO, /* a GPU, or the CPU if there is no supported GPU */
	MORI_DEVICE_CPU,
	MORI_DEVICE_HIP,
	MORI_DEVICE_CUDA,
};

/* Zero is no type, so that a field left unset is an error. */
enum mori_dtype {
	MORI_DTYPE_F32 = 1,
	MORI_DTYPE_BF16,
	MORI_DTYPE_F16,
	MORI_DTYPE_FP8_E4M3,	  /* OCP e4m3fn: gfx950 and NVIDIA */
	MORI_DTYPE_FP8_E4M3_FNUZ, /* gfx942 */
	MORI_DTYPE_FP4,		  /* two to a byte; moved, never added */
};

/**
 * mori_dtype_bytes() - get the size in bytes of count elements of a type
 *
 * Returns 0 if dtype is not a type. An odd count of fp4 elements is rounded up to whole bytes.
 */
MORI_API size_t mori_dtype_bytes(enum mori_dtype dtype, size_t count);

/**
 * mori_dtype_name() - get the name of an element type
 *
 * Returns static text such as "bf16", or "unknown".
 */
MORI_API const char *mori_dtype_name(enum mori_dtype dtype);

/**
 * mori_device_find() - choose a kind of device, and count the devices of that kind
 *
 * If kind is MORI_DEVICE_AUTO, it is replaced by the kind that this machine has.
 *
 * Returns 0 with a count of at least 1, or -ENODEV.
 */
MORI_API int mori_device_find(enum mori_device_kind *kind, int *count);

#ifdef __cplusplus
}
#endif

#endif
