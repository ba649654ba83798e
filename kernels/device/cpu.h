/*
 * device.h for the CPU. A block is one thread, and a pack is one vector register.
 *
 * A build that defines MORI_LANES brings its own waves and barriers, and gets a GPU's packs.
 */
#ifndef MORI_KERNELS_DEVICE_CPU_H
#define MORI_KERNELS_DEVICE_CPU_H

#include <sched.h>
#include <sys/eventfd.h>
#include <time.h>

#include "kernels/comm/link.h"

#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__) && !defined(MORI_LANES)
#define MORI_INLINE static inline __attribute__((always_inline))
#define MORI_UNROLL _Pragma("GCC unroll 8")
#else
#define MORI_INLINE static inline
#define MORI_UNROLL
#endif
#define MORI_NO_UNROLL
#define MORI_APART static __attribute__((noinline, unused))

#ifdef MORI_LANES
#define MORI_PACK_BYTES 16
#define MORI_PACK_ALIGNMENT 16
#else
#define MORI_LANES 1
#define MORI_PACK_ALIGNMENT 1
#if defined(__AVX512F__)
#define MORI_PACK_BYTES 64
#elif defined(__AVX2__)
#define MORI_PACK_BYTES 32
#else
#define MORI_PACK_BYTES 16
#endif

#define MORI_RUN_BLOCK(function, args, self, shared) function(args, self, shared)

MORI_INLINE void mori_block_sync(void)
{
}

MORI_INLINE void mori_wave_sync(void)
{
}

MORI_INLINE uint32_t mori_lane_xor(uint32_t value, unsigned mask __attribute__((unused)))
{
	return value;
}

MORI_INLINE uint32_t mori_lane_of_four(uint32_t value, unsigned which __attribute__((unused)))
{
	return value;
}

MORI_INLINE uint32_t mori_lane_first(uint32_t value)
{
	return value;
}

MORI_INLINE uint64_t mori_ballot(bool vote)
{
	return vote;
}

MORI_INLINE uint32_t mori_shared_add(uint32_t *word, uint32_t value)
{
	return (*word += value) - value;
}

MORI_INLINE uint32_t mori_shared_or(uint32_t *word, uint32_t value)
{
	uint32_t old = *word;

	*word |= value;
	return old;
}

/* Ranks may outnumber cores, so a wait soon gives way, and then sleeps. */
MORI_INLINE void mori_pause(uint32_t polls)
{
	if (polls > 4096)
		nanosleep(&(struct timespec){ .tv_nsec = 50000 }, NULL);
	else if (polls > 256)
		sched_yield();
#ifdef __x86_64__
	else
		__builtin_ia32_pause();
#endif
}
#endif

typedef uint32_t mori_pack __attribute__((vector_size(MORI_PACK_BYTES)));

/* NOLINTBEGIN(bugprone-macro-parentheses): these build declarations */
#define MORI_KERNEL(name, function, args_type, shared_type)                                        \
	static void name##_thread(const void *args, struct mori_thread self, void *shared)         \
	{                                                                                          \
		_Static_assert(sizeof(shared_type) <= MORI_SHARED_BYTES, "too much to share");     \
		function((const args_type *)args, self, (shared_type *)shared);                    \
	}                                                                                          \
	static void name(const void *args, struct mori_thread self, void *shared)                  \
	{                                                                                          \
		MORI_RUN_BLOCK(name##_thread, args, self, shared);                                 \
	}
#define MORI_KERNEL_ROW(name, function, args_type, shared_type) { #name, sizeof(args_type), name },
/* The build names the table, since it compiles one file for several instruction sets. */
#define MORI_PROGRAM(KERNELS)                                                                      \
	KERNELS(MORI_KERNEL)                                                                       \
	const struct mori_cpu_kernel MORI_CPU_TABLE[] = { KERNELS(MORI_KERNEL_ROW){ 0 } };
/* NOLINTEND(bugprone-macro-parentheses) */

#if defined(__x86_64__) && MORI_LANES == 1 && !defined(__SANITIZE_ADDRESS__) &&                    \
	!defined(__SANITIZE_THREAD__)
/* Going round the cache saves reading each line before it is written, but needs its own fence. */
MORI_INLINE void mori_store_streaming(char *to, mori_pack pack)
{
	if ((uintptr_t)to % MORI_PACK_BYTES)
		__builtin_memcpy(to, &pack, sizeof(pack));
	else if (MORI_PACK_BYTES == 16)
		__asm__ volatile("movntdq %1, %0" : "=m"(*(mori_pack *)to) : "x"(pack));
	else
		__asm__ volatile("vmovntdq %1, %0" : "=m"(*(mori_pack *)to) : "x"(pack));
}

MORI_INLINE void mori_wave_release(void)
{
	__asm__ volatile("sfence" ::: "memory");
}
#else
MORI_INLINE void mori_store_streaming(char *to, mori_pack pack)
{
	__builtin_memcpy(__builtin_assume_aligned(to, MORI_PACK_ALIGNMENT), &pack, sizeof(pack));
}

MORI_INLINE void mori_wave_release(void)
{
}
#endif

MORI_INLINE void mori_wave_drain(void)
{
	mori_wave_release();
}

MORI_INLINE void mori_store_streaming_64(char *to, uint64_t value)
{
	*(uint64_t *)to = value;
}

/* Order rides on the accesses and not on fences, which ThreadSanitizer cannot follow. */
MORI_INLINE uint64_t mori_flag_load(uint64_t *flag)
{
	return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

MORI_INLINE void mori_acquire(void)
{
}

MORI_INLINE uint32_t mori_word_load(uint32_t *word)
{
	return __atomic_load_n(word, __ATOMIC_RELAXED);
}

MORI_INLINE void mori_flag_store(uint64_t *flag, uint64_t value)
{
	__atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

MORI_INLINE void mori_flag_publish(uint64_t *flag, uint64_t value)
{
	mori_flag_store(flag, value);
}

MORI_INLINE void mori_fence(void)
{
	mori_wave_release();
#ifndef __SANITIZE_THREAD__
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

MORI_INLINE uint32_t mori_arrive(uint32_t *counter, uint32_t value)
{
	return __atomic_fetch_add(counter, value, __ATOMIC_ACQ_REL);
}

MORI_INLINE uint32_t mori_take_ticket(uint32_t *counter)
{
	return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
}

MORI_INLINE bool mori_claim(uint32_t *word)
{
	return !__atomic_exchange_n(word, 1, __ATOMIC_RELAXED);
}

#define MORI_ATOMIC_ORDER __ATOMIC_ACQ_REL
#include "kernels/device/atomics.h"

/* While the thread sleeps, @doorbell holds the number of its eventfd plus 1. */
#define MORI_WAKES_HOST
MORI_INLINE void mori_wake_host(uint64_t *doorbell)
{
	uint64_t fd = mori_flag_load(doorbell) ? mori_atomic_swap(doorbell, 0) : 0;

	if (fd)
		eventfd_write((int)fd - 1, 1);
}

MORI_INLINE uint64_t mori_clock(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

/* The hardware's own prefetcher already follows rows. */
MORI_INLINE void mori_prefetch(const void *line __attribute__((unused)))
{
}

#endif
