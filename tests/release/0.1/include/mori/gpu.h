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
	MORI_DEVICE_AUTO, /* a GPU; the CPU only if the machine has no GPU that we have kernels for
			   */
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

/** mori_dtype_bytes() - the bytes that @count elements take, or 0 if @dtype is no type */
MORI_API size_t mori_dtype_bytes(enum mori_dtype dtype, size_t count);

/** mori_dtype_name() - such as "bf16", or "unknown" */
MORI_API const char *mori_dtype_name(enum mori_dtype dtype);

/**
 * mori_device_find() - settle which kind of device to use, and count them
 * @kind: MORI_DEVICE_AUTO is replaced by the kind that it stands for on this machine
 * Return: 0 with a @count of at least 1, or -ENODEV with the reason in mori_last_error().
 */
MORI_API int mori_device_find(enum mori_device_kind *kind, int *count);

#ifdef __cplusplus
}
#endif

#endif
