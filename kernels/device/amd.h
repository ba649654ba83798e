/*
 * device.h for AMD. An MI300 has an L2 for each of its dies, and a barrier does not wait for
 * other waves' stores. So every wave that wrote waits for its stores to reach the L2, and one wave
 * of the block, which is all on one die, then writes the L2 back.
 */
#ifndef MORI_KERNELS_DEVICE_AMD_H
#define MORI_KERNELS_DEVICE_AMD_H

#include "kernels/device/gpu.h"

#define MORI_LANES 64
#define MORI_KEEP_HERE(word) __asm__ volatile("" : "+v"(word))
#define MORI_KEEP_UNIFORM(word) ((word) = __builtin_amdgcn_readfirstlane(word))
#define mori_loads_end() __builtin_amdgcn_s_waitcnt(0x0f70) /* vmcnt(0) */
#define mori_any_lane(condition) (__builtin_amdgcn_ballot_w64(condition) != 0)
#define MORI_ENTRY __attribute__((amdgpu_kernel, visibility("protected")))

MORI_INLINE struct mori_thread mori_this_thread(void)
{
	unsigned threads = __builtin_amdgcn_workgroup_size_x();
	/* The first hidden argument. The grid's size is in the dispatch packet, in host memory. */
	unsigned blocks = *(const __attribute__((address_space(4)))
			    uint32_t *)__builtin_amdgcn_implicitarg_ptr();

	return (struct mori_thread){ __builtin_amdgcn_workitem_id_x(), threads,
				     __builtin_amdgcn_workgroup_id_x(), blocks };
}

MORI_INLINE void mori_block_sync(void)
{
	__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
	__builtin_amdgcn_s_barrier();
	__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

MORI_INLINE void mori_wave_sync(void)
{
	__builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
	__builtin_amdgcn_wave_barrier();
	__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/* A pattern in the instruction needs no register for the other lane's number. */
MORI_INLINE uint32_t mori_lane_xor(uint32_t value, unsigned mask)
{
	unsigned lane = __builtin_amdgcn_workitem_id_x() % MORI_LANES;

	switch (__builtin_constant_p(mask) ? mask : 0) {
	case 1:
		return __builtin_amdgcn_ds_swizzle(value, 1 << 10 | 0x1f);
	case 2:
		return __builtin_amdgcn_ds_swizzle(value, 2 << 10 | 0x1f);
	case 4:
		return __builtin_amdgcn_ds_swizzle(value, 4 << 10 | 0x1f);
	case 8:
		return __builtin_amdgcn_ds_swizzle(value, 8 << 10 | 0x1f);
	default:
		return __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, value);
	}
}

MORI_INLINE uint32_t mori_lane_of_four(uint32_t value, unsigned which)
{
	switch (which) {
	case 0:
		return __builtin_amdgcn_ds_swizzle(value, 0 << 5 | 0x1c);
	case 1:
		return __builtin_amdgcn_ds_swizzle(value, 1 << 5 | 0x1c);
	case 2:
		return __builtin_amdgcn_ds_swizzle(value, 2 << 5 | 0x1c);
	default:
		return __builtin_amdgcn_ds_swizzle(value, 3 << 5 | 0x1c);
	}
}

MORI_INLINE uint32_t mori_lane_first(uint32_t value)
{
	return __builtin_amdgcn_readfirstlane(value);
}

MORI_INLINE uint64_t mori_ballot(bool vote)
{
	return __builtin_amdgcn_ballot_w64(vote);
}

MORI_INLINE uint32_t mori_shared_add(uint32_t *word, uint32_t value)
{
	return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

MORI_INLINE uint32_t mori_shared_or(uint32_t *word, uint32_t value)
{
	return __atomic_fetch_or(word, value, __ATOMIC_RELAXED);
}

MORI_INLINE void mori_wave_drain(void)
{
	__asm__ volatile("s_waitcnt vmcnt(0)" ::: "memory");
}

/* Some versions of clang drop the wait that must follow the write-back, so it is spelled out. */
MORI_INLINE void mori_wave_release(void)
{
	__builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
	mori_wave_drain();
}

MORI_INLINE void mori_acquire(void)
{
	__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

MORI_INLINE void mori_fence(void)
{
	mori_wave_release();
	mori_acquire();
}

MORI_INLINE uint64_t mori_flag_load(MORI_GLOBAL uint64_t *flag)
{
	return __atomic_load_n(flag, __ATOMIC_RELAXED);
}

MORI_INLINE uint32_t mori_word_load(MORI_GLOBAL uint32_t *word)
{
	return __atomic_load_n(word, __ATOMIC_RELAXED);
}

MORI_INLINE void mori_flag_store(MORI_GLOBAL uint64_t *flag, uint64_t value)
{
	__atomic_store_n(flag, value, __ATOMIC_RELAXED);
}

MORI_INLINE void mori_flag_publish(MORI_GLOBAL uint64_t *flag, uint64_t value)
{
	mori_wave_release();
	mori_flag_store(flag, value);
}

#define mori_register_publish mori_register_publish
MORI_INLINE void mori_register_publish(MORI_GLOBAL uint64_t *address, uint64_t value)
{
	uint32_t lane;

	__asm__ volatile("v_mbcnt_lo_u32_b32 %0, -1, 0\n\tv_mbcnt_hi_u32_b32 %0, -1, %0"
			 : "=v"(lane));
	mori_wave_release();
	MORI_NO_UNROLL
	for (uint64_t lanes = mori_ballot(true); lanes; lanes &= lanes - 1)
		if (lane == (uint32_t)__builtin_ctzll(lanes))
			mori_flag_store(address, value);
}

MORI_INLINE uint32_t mori_arrive(MORI_GLOBAL uint32_t *counter, uint32_t value)
{
	uint32_t old;

	mori_wave_release();
	old = __atomic_fetch_add(counter, value, __ATOMIC_RELAXED);
	mori_acquire();
	return old;
}

MORI_INLINE uint32_t mori_take_ticket(MORI_GLOBAL uint32_t *counter)
{
	return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
}

MORI_INLINE bool mori_claim(MORI_GLOBAL uint32_t *word)
{
	return !__atomic_exchange_n(word, 1, __ATOMIC_RELAXED);
}

#define MORI_ATOMIC_ORDER __ATOMIC_RELAXED
#include "kernels/device/atomics.h"

MORI_INLINE uint64_t mori_clock(void)
{
	return __builtin_amdgcn_s_memrealtime();
}

/* A wave that spins without a pause can starve the store that it waits for. */
MORI_INLINE void mori_pause(uint32_t polls)
{
	if (polls > 64)
		__builtin_amdgcn_s_sleep(8);
	else
		__builtin_amdgcn_s_sleep(1);
}

/* These chips have no such instruction. */
MORI_INLINE void mori_prefetch(MORI_GLOBAL const void *line __attribute__((unused)))
{
}

/* Without the empty asms, clang merges this with a plain store in another branch, and drops "nt".
 */
MORI_INLINE void mori_store_streaming(MORI_GLOBAL char *to, mori_pack pack)
{
	__asm__ volatile("");
	__builtin_nontemporal_store(pack, (MORI_GLOBAL mori_pack *)to);
	__asm__ volatile("");
}

MORI_INLINE void mori_store_streaming_64(MORI_GLOBAL char *to, uint64_t value)
{
	__asm__ volatile("");
	__builtin_nontemporal_store(value, (MORI_GLOBAL uint64_t *)to);
	__asm__ volatile("");
}

#endif
