/*
 * gpu.h for nvcc, which builds the NVIDIA kernels where there is no clang, as in most CUDA images.
 * It reads them as C++ and has no vector types, so a struct stands in for those.
 */
#ifndef MORI_KERNELS_DEVICE_NVCC_H
#define MORI_KERNELS_DEVICE_NVCC_H

#include "kernels/comm/link.h"

#define MORI_INLINE static __device__ __forceinline__
/* With these inlined, nvcc takes over nine minutes for dispatch and combine. */
#define MORI_ROW_LOOP static __device__ __noinline__
#define MORI_UNROLL _Pragma("unroll")
#define MORI_NO_UNROLL _Pragma("unroll 1")
#define MORI_PACK_BYTES 16
#define MORI_PACK_ALIGNMENT 16

/* nvcc has no MORI_GLOBAL, and loses track of a pointer that has been in shared memory. */
#define MORI_ASSUME_GLOBAL(pointer) __builtin_assume(__isGlobal(pointer))

#define __builtin_popcount __popc
#define __builtin_popcountll __popcll
#define __builtin_clzll __clzll
#define __builtin_ctzll(bits) (__ffsll(bits) - 1)
#define __builtin_convertvector(vector, type) mori_convert<type>(vector)

/* clang-format off */
template <class T> struct alignas(4 * sizeof(T)) mori_vector {
	T at[4];

	__device__ T &operator[](unsigned i) { return at[i]; }
	__device__ T operator[](unsigned i) const { return at[i]; }
	template <class U> __device__ explicit operator mori_vector<U>() const
	{
		return __builtin_bit_cast(mori_vector<U>, *this);
	}
};
#define MORI_VECTOR(type, name) typedef mori_vector<type> name

#define MORI_EACH(type, value) \
	return { (type)(value(0)), (type)(value(1)), (type)(value(2)), (type)(value(3)) }

template <class T> MORI_INLINE T mori_element(mori_vector<T> vector, unsigned i) { return vector[i]; }
template <class T> MORI_INLINE T mori_element(T scalar, unsigned) { return scalar; }

#define MORI_OPERATOR(op, result, sign) \
	template <class T, class B> MORI_INLINE mori_vector<result> operator op(mori_vector<T> a, B b) \
	{ \
		auto element = [&](unsigned i) { return sign(a[i] op (T)mori_element(b, i)); }; \
		MORI_EACH(result, element); \
	}
MORI_OPERATOR(+, T, +) MORI_OPERATOR(-, T, +) MORI_OPERATOR(*, T, +)
MORI_OPERATOR(&, T, +) MORI_OPERATOR(|, T, +) MORI_OPERATOR(^, T, +)
MORI_OPERATOR(<<, T, +) MORI_OPERATOR(>>, T, +)
MORI_OPERATOR(<, int32_t, -) MORI_OPERATOR(>, int32_t, -) MORI_OPERATOR(==, int32_t, -)

template <class T> MORI_INLINE mori_vector<T> operator~(mori_vector<T> a) { return a ^ -1; }
template <class T> MORI_INLINE void operator+=(mori_vector<T> &a, mori_vector<T> b) { a = a + b; }

template <class V, class T> MORI_INLINE V mori_convert(mori_vector<T> from)
{
	auto element = [&](unsigned i) { return from[i]; };
	MORI_EACH(decltype(((const V *)0)->operator[](0)), element);
}

#define MORI_KERNEL(name, function, args_type, shared_type) \
	extern "C" __global__ __launch_bounds__(MORI_MAX_THREADS) \
	void name(const __grid_constant__ args_type args) \
	{ \
		__shared__ shared_type shared; \
		function(&args, mori_this_thread(), &shared); \
	}
/* clang-format on */
#define MORI_PROGRAM(KERNELS) KERNELS(MORI_KERNEL)

MORI_VECTOR(uint32_t, mori_pack);

#endif
