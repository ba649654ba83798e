/* device.h for NVIDIA. PTX's memory model is cumulative, so a barrier hands stores on. */
#ifndef MORI_KERNELS_DEVICE_NVIDIA_H
#define MORI_KERNELS_DEVICE_NVIDIA_H

#ifdef __CUDACC__
#include "kernels/device/nvcc.h"
#define MORI_REGISTER(clang, nvcc) (nvcc)
#define MORI_CALLED static __device__ __noinline__
#else
#include "kernels/device/gpu.h"
#define MORI_REGISTER(clang, nvcc) __nvvm_read_ptx_sreg_##clang()
#define MORI_CALLED static __attribute__((noinline, unused))
#define __syncwarp __nvvm_bar_warp_sync
#define __shfl_xor_sync(lanes, value, mask) __nvvm_shfl_sync_bfly_i32(lanes, value, mask, 31)
#define __shfl_sync(lanes, value, lane, width)                                                     \
	__nvvm_shfl_sync_idx_i32(lanes, value, lane, (32 - (width)) << 8 | 31)
#define __ballot_sync __nvvm_vote_ballot_sync
#define atomicAdd(word, value) __nvvm_atom_add_gen_i((int *)(word), value)
#define atomicOr(word, value) __nvvm_atom_or_gen_i((int *)(word), value)
#endif

#define MORI_LANES 32
#define MORI_KEEP_HERE(word) __asm__ volatile("" : "+r"(word))
#define MORI_ENTRY __attribute__((nvptx_kernel))

MORI_INLINE struct mori_thread mori_this_thread(void)
{
	return (struct mori_thread){ MORI_REGISTER(tid_x, threadIdx.x),
				     MORI_REGISTER(ntid_x, blockDim.x),
				     MORI_REGISTER(ctaid_x, blockIdx.x),
				     MORI_REGISTER(nctaid_x, gridDim.x) };
}

MORI_INLINE void mori_block_sync(void)
{
	__syncthreads();
}

MORI_INLINE void mori_wave_sync(void)
{
	__syncwarp(~0u);
}

MORI_INLINE uint32_t mori_lane_xor(uint32_t value, unsigned mask)
{
	return __shfl_xor_sync(~0u, value, mask);
}

MORI_INLINE uint32_t mori_lane_of_four(uint32_t value, unsigned which)
{
	return __shfl_sync(~0u, value, which, 4);
}

MORI_INLINE uint32_t mori_lane_first(uint32_t value)
{
	return __shfl_sync(~0u, value, 0, MORI_LANES);
}

MORI_INLINE uint64_t mori_ballot(bool vote)
{
	return __ballot_sync(~0u, vote);
}

MORI_INLINE uint32_t mori_shared_add(uint32_t *word, uint32_t value)
{
	return atomicAdd(word, value);
}

MORI_INLINE uint32_t mori_shared_or(uint32_t *word, uint32_t value)
{
	return atomicOr(word, value);
}

/* An acquiring load costs no more than a relaxed one here, and far less than a fence after it. */
MORI_INLINE uint64_t mori_flag_load(MORI_GLOBAL uint64_t *flag)
{
	uint64_t value;

	__asm__ volatile("ld.acquire.sys.global.u64 %0, [%1];"
			 : "=l"(value)
			 : "l"(flag)
			 : "memory");
	return value;
}

#define mori_flag_peek mori_flag_peek
MORI_INLINE uint64_t mori_flag_peek(MORI_GLOBAL uint64_t *flag)
{
	uint64_t value;

	__asm__ volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag));
	return value;
}

#define mori_fence_locally() __asm__ volatile("fence.acq_rel.gpu;" ::: "memory")

MORI_INLINE void mori_acquire(void)
{
}

MORI_INLINE uint32_t mori_word_load(MORI_GLOBAL uint32_t *word)
{
	uint32_t value;

	__asm__ volatile("ld.relaxed.sys.global.u32 %0, [%1];"
			 : "=r"(value)
			 : "l"(word)
			 : "memory");
	return value;
}

MORI_INLINE void mori_flag_store(MORI_GLOBAL uint64_t *flag, uint64_t value)
{
	__asm__ volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

MORI_INLINE void mori_flag_publish(MORI_GLOBAL uint64_t *flag, uint64_t value)
{
	__asm__ volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

MORI_INLINE void mori_wave_drain(void)
{
}

/* The end of a kernel has released its stores to the whole system. */
#define mori_flag_publish_earlier mori_flag_store
#define mori_flag_publish_locally(flag, value)                                                     \
	__asm__ volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory")

MORI_INLINE void mori_wave_release(void)
{
}

MORI_INLINE void mori_fence(void)
{
	__asm__ volatile("fence.acq_rel.sys;" ::: "memory");
}

#define mori_register_publish mori_register_publish
MORI_INLINE void mori_register_publish(MORI_GLOBAL uint64_t *address, uint64_t value)
{
	uint32_t lanes, own;

	mori_fence();
	__asm__ volatile("activemask.b32 %0; mov.u32 %1, %%lanemask_eq;" : "=r"(lanes), "=r"(own));
	MORI_NO_UNROLL
	for (; lanes; lanes &= lanes - 1)
		if ((lanes & -lanes) == own)
			mori_flag_store(address, value);
}

/* The publish that follows carries these stores on to the system, those sent to peers too. */
MORI_INLINE uint32_t mori_arrive(MORI_GLOBAL uint32_t *counter, uint32_t value)
{
	uint32_t old;

	__asm__ volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
			 : "=r"(old)
			 : "l"(counter), "r"(value)
			 : "memory");
	return old;
}

MORI_INLINE uint32_t mori_take_ticket(MORI_GLOBAL uint32_t *counter)
{
	uint32_t old;

	__asm__ volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], -1;"
			 : "=r"(old)
			 : "l"(counter));
	return old;
}

MORI_INLINE bool mori_claim(MORI_GLOBAL uint32_t *word)
{
	uint32_t old;

	__asm__ volatile("atom.relaxed.sys.global.exch.b32 %0, [%1], 1;"
			 : "=r"(old)
			 : "l"(word)
			 : "memory");
	return !old;
}

#define MORI_PTX_ATOMIC(name, operation)                                                           \
	MORI_INLINE uint64_t name(MORI_GLOBAL uint64_t *word, uint64_t value)                      \
	{                                                                                          \
		uint64_t old;                                                                      \
		__asm__ volatile("atom.relaxed.sys.global." operation " %0, [%1], %2;"             \
				 : "=l"(old)                                                       \
				 : "l"(word), "l"(value)                                           \
				 : "memory");                                                      \
		return old;                                                                        \
	}
MORI_PTX_ATOMIC(mori_atomic_add, "add.u64")
MORI_PTX_ATOMIC(mori_atomic_and, "and.b64")
MORI_PTX_ATOMIC(mori_atomic_or, "or.b64")
MORI_PTX_ATOMIC(mori_atomic_xor, "xor.b64")
MORI_PTX_ATOMIC(mori_atomic_swap, "exch.b64")

MORI_INLINE uint64_t mori_atomic_compare_swap(MORI_GLOBAL uint64_t *word, uint64_t expected,
					      uint64_t value)
{
	uint64_t old;

	__asm__ volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %2, %3;"
			 : "=l"(old)
			 : "l"(word), "l"(expected), "l"(value)
			 : "memory");
	return old;
}

MORI_INLINE uint64_t mori_clock(void)
{
	uint64_t now;

	__asm__ volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
	return now;
}

MORI_INLINE void mori_pause(uint32_t polls)
{
	if (polls > 64)
		__asm__ volatile("nanosleep.u32 200;");
}

MORI_INLINE void mori_prefetch(MORI_GLOBAL const void *line)
{
	__asm__ volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

MORI_INLINE void mori_store_streaming(MORI_GLOBAL char *to, mori_pack pack)
{
	__asm__ volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pack[0]),
			 "r"(pack[1]), "r"(pack[2]), "r"(pack[3]));
}

MORI_INLINE void mori_store_streaming_64(MORI_GLOBAL char *to, uint64_t value)
{
	__asm__ volatile("st.global.cs.u64 [%0], %1;" ::"l"(to), "l"(value));
}

#endif
