/*
 * All that differs between devices. Kernels use nothing else of their target.
 *
 * MORI_LANES              threads in a wave; a block is a whole number of waves
 * MORI_PACK_BYTES         the widest access of one thread
 * MORI_KERNEL()           makes an entry point of a function (args, self, shared)
 * mori_block_sync()       a barrier for the block; mori_wave_sync() is one for the wave
 * mori_lane_xor()         the value of the lane whose number differs by a mask; all lanes call it
 * mori_lane_of_four()     likewise, that of lane 0, 1, 2 or 3 in each group of four
 * mori_lane_first()       likewise, that of lane 0
 * mori_ballot()           a bit for each lane that gives true; all lanes call it
 * mori_any_lane()         a loop's condition that keeps a lane inside while its wave still loops
 * mori_shared_add(), _or  atomics on the block's shared memory; they give the old value
 * mori_flag_load()        one poll of a flag; mori_acquire() follows the poll that succeeds
 * mori_flag_store()       sets a flag that vouches for none of this kernel's stores
 * mori_flag_publish()     sets a flag after this thread's stores, and those released to it
 * mori_register_publish() likewise sets a device's register, which gets every lane's store
 * mori_wave_release()     every wave that wrote calls it, before the barrier before a publish
 * mori_wave_drain()       does instead, for less, if this block then arrives or publishes
 * mori_fence()            orders this thread's accesses for the whole system
 * mori_arrive()           adds to a counter, releasing to and acquiring from this device's blocks
 * mori_take_ticket()      adds 1 to a counter of this device, with no order; gives the old value
 * mori_claim()            sets a word to 1; true for the one caller that found 0
 * mori_atomic_*()         relaxed 64-bit atomics for the whole system; they give the old value
 * mori_clock()            a counter with a constant rate; mori_pause() pauses between polls
 * mori_wake_host()        wakes a host thread that sleeps on a doorbell; only the CPU can
 * mori_prefetch()         a hint that a line will be read soon
 * mori_store_streaming()  stores a pack that this processor will not read soon; _64 stores 8 bytes
 */
#ifndef MORI_KERNELS_DEVICE_H
#define MORI_KERNELS_DEVICE_H

#include "kernels/comm/link.h"

#if defined(__AMDGCN__)
#include "kernels/device/amd.h"
#elif defined(__NVPTX__) || defined(__CUDACC__)
#include "kernels/device/nvidia.h"
#else
#include "kernels/device/cpu.h"
#endif

#ifndef MORI_VECTOR
/* As many elements as a pack has words. */
#define MORI_VECTOR(type, name)                                                                    \
	typedef type name __attribute__((vector_size(MORI_PACK_BYTES / 4 * sizeof(type))))
#endif

/* For long, slow functions: inlined on a GPU, where calls are costly, and not on the CPU. */
#ifndef MORI_APART
#define MORI_APART MORI_INLINE
#endif

/* For long code with many callers. NVIDIA's driver compiles it once; on AMD a call takes scratch.
 */
#ifndef MORI_CALLED
#define MORI_CALLED MORI_APART
#endif

/* For the loops over a row, which have a copy for each format. */
#ifndef MORI_ROW_LOOP
#define MORI_ROW_LOOP MORI_APART
#endif

/* Only on AMD does a lane that has left a loop hold up the others. */
#ifndef mori_any_lane
#define mori_any_lane(condition) (condition)
#endif

#ifndef MORI_WAKES_HOST
#define mori_wake_host(doorbell)
#endif

/* mori_flag_publish() for a flag that only this device's blocks read. */
#ifndef mori_flag_publish_locally
#define mori_flag_publish_locally mori_flag_publish
#endif

/* mori_flag_publish() for a flag that vouches only for the stores of earlier kernels. */
#ifndef mori_flag_publish_earlier
#define mori_flag_publish_earlier mori_flag_publish
#endif

/* Of the lanes that store to one address in one instruction, a GPU serves only one. */
#ifndef mori_register_publish
#define mori_register_publish mori_flag_publish
#endif

/* mori_fence() among this device's threads. A later mori_fence() passes their stores on. */
#ifndef mori_fence_locally
#define mori_fence_locally mori_fence
#endif

/* mori_flag_load() that no acquire follows, so that later loads need not wait for it. */
#ifndef mori_flag_peek
#define mori_flag_peek mori_flag_load
#endif

#ifndef MORI_ASSUME_GLOBAL
#define MORI_ASSUME_GLOBAL(pointer)
#endif

/*
 * What is computed from this 32-bit variable stays below this point. Where registers are few, that
 * keeps the values of branches that are not taken from being hoisted out of a loop.
 */
#ifndef MORI_KEEP_HERE
#define MORI_KEEP_HERE(word) (void)(word)
#endif

/* The same for one that is equal in all lanes of a wave, which AMD then holds only once. */
#ifndef MORI_KEEP_UNIFORM
#define MORI_KEEP_UNIFORM MORI_KEEP_HERE
#endif

/*
 * Follows loads that are used only under conditions. AMD's compiler would otherwise take them to be
 * still in flight, and wait in the middle of the next loads that get the same registers.
 */
#ifndef mori_loads_end
#define mori_loads_end()
#endif

/* In a loop over a list in shared memory, which would otherwise be kept in registers. */
#define MORI_READ_AGAIN()                                                                          \
	do {                                                                                       \
		if (MORI_LANES > 1)                                                                \
			__asm__ volatile("" ::: "memory");                                         \
	} while (0)

/* Code behind such a test is moved out of the way of the usual path's instruction fetches. */
#define MORI_RARELY(condition) __builtin_expect(!!(condition), 0)

#define MORI_MIN(a, b) ((a) < (b) ? (a) : (b))
#define MORI_MAX(a, b) ((a) > (b) ? (a) : (b))

MORI_INLINE unsigned mori_lane(struct mori_thread self)
{
	return self.index % MORI_LANES;
}

MORI_INLINE unsigned mori_wave(struct mori_thread self)
{
	return self.index / MORI_LANES;
}

MORI_INLINE unsigned mori_waves(struct mori_thread self)
{
	return self.threads / MORI_LANES;
}

MORI_INLINE uint32_t mori_divide_up(uint32_t count, uint32_t unit)
{
	return (count + unit - 1) / unit;
}

/* Where part @index of @count things begins, when they are cut into @parts even parts. */
MORI_INLINE uint32_t mori_share(uint32_t count, uint32_t index, uint32_t parts)
{
	return count / parts * index + count % parts * index / parts;
}

#endif
