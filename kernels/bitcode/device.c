/* The device bitcode. The build compiles this file once for each target. */
#include "kernels/bitcode/calls.h"

typedef int8_t int8;
typedef int16_t int16;
typedef int32_t int32;
typedef int64_t int64;
typedef uint8_t uint8;
typedef uint16_t uint16;
typedef uint32_t uint32;
typedef uint64_t uint64;
typedef float float32;
typedef double float64;

#define DEFINE(result, name, parameters, body)                                                     \
	__attribute__((always_inline)) result mori_shmem_##name parameters                         \
	{                                                                                          \
		return body;                                                                       \
	}

MORI_DEVICE_FUNCTIONS(DEFINE)
