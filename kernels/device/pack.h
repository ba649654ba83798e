/* Loading, storing and copying packs: the widest access that one thread can make. */
#ifndef MORI_KERNELS_DEVICE_PACK_H
#define MORI_KERNELS_DEVICE_PACK_H

#include "kernels/device.h"

/* Loads that a thread issues before it uses the first. */
#define MORI_COPY_DEPTH 4
/* What one prefetch brings, and what a block asks for while its flags travel. */
#define MORI_PREFETCH_STEP 64
#define MORI_PREFETCH_BYTES 65536
#define MORI_WAVE_BYTES (MORI_LANES * MORI_PACK_BYTES)
/* How much of a row one wave takes at a time. A lone lane gains nothing from small pieces. */
#define MORI_COPY_SPAN (MORI_LANES == 1 ? 65536 : MORI_COPY_DEPTH * MORI_WAVE_BYTES)
#define MORI_SUM_SPAN (MORI_LANES == 1 ? 65536 : MORI_WAVE_BYTES)

typedef mori_pack mori_stored_pack __attribute__((aligned(MORI_PACK_ALIGNMENT)));

MORI_INLINE mori_pack mori_splat(uint32_t word)
{
	return (mori_pack){ 0 } + word;
}

/* @bits is every address and stride of an access, or-ed together. */
MORI_INLINE bool mori_packs_fit(uint64_t bits)
{
	return !(bits & (MORI_PACK_ALIGNMENT - 1));
}

MORI_INLINE mori_pack mori_load(MORI_GLOBAL const char *from)
{
	MORI_ASSUME_GLOBAL(from);
	return *(MORI_GLOBAL const mori_stored_pack *)from;
}

MORI_INLINE uint32_t mori_load_32(MORI_GLOBAL const char *from)
{
	MORI_ASSUME_GLOBAL(from);
	return *(MORI_GLOBAL const uint32_t *)from;
}

MORI_INLINE void mori_store(MORI_GLOBAL char *to, mori_pack pack)
{
	MORI_ASSUME_GLOBAL(to);
	*(MORI_GLOBAL mori_stored_pack *)to = pack;
}

MORI_INLINE void mori_store_as(bool streaming, MORI_GLOBAL char *to, mori_pack pack)
{
	if (streaming)
		mori_store_streaming(to, pack);
	else
		mori_store(to, pack);
}

/* For the end of a row and for odd addresses: at most @bytes, the rest being zeros. */
MORI_INLINE mori_pack mori_load_some(MORI_GLOBAL const char *from, uint64_t bytes)
{
	mori_pack pack = { 0 };

	if (bytes >= MORI_PACK_BYTES && mori_packs_fit((uint64_t)from))
		return mori_load(from);
#if MORI_LANES == 1
	__builtin_memcpy(&pack, from, bytes);
#else
	/* A word at a time, so that this rare path is short and takes few registers. */
	MORI_NO_UNROLL
	for (unsigned at = 0; at < MORI_PACK_BYTES; at += 4) {
		uint32_t word = 0;

		MORI_UNROLL
		for (unsigned i = 0; i < 4; i++)
			if (at + i < bytes)
				word |= (uint32_t)(uint8_t)from[at + i] << i * 8;
		pack = (mori_pack){ pack[1], pack[2], pack[3], word };
	}
#endif
	return pack;
}

MORI_INLINE void mori_store_some(MORI_GLOBAL char *to, mori_pack pack, uint64_t bytes)
{
	if (bytes >= MORI_PACK_BYTES && mori_packs_fit((uint64_t)to)) {
		mori_store(to, pack);
		return;
	}
#if MORI_LANES == 1
	__builtin_memcpy(to, &pack, bytes);
#else
	MORI_NO_UNROLL
	for (unsigned at = 0; at < MORI_PACK_BYTES && at < bytes; at += 4) {
		MORI_UNROLL
		for (unsigned i = 0; i < 4; i++)
			if (at + i < bytes)
				to[at + i] = pack[0] >> i * 8;
		pack = (mori_pack){ pack[1], pack[2], pack[3], 0 };
	}
#endif
}

/* A block prefetches the start of a range. */
MORI_INLINE void mori_prefetch_range(MORI_GLOBAL const void *start, uint64_t bytes,
				     struct mori_thread self)
{
	uint32_t end = MORI_MIN(bytes, MORI_PREFETCH_BYTES);

	MORI_NO_UNROLL
	for (uint32_t at = self.index * MORI_PREFETCH_STEP; at < end;
	     at += self.threads * MORI_PREFETCH_STEP)
		mori_prefetch((MORI_GLOBAL const char *)start + at);
}

/* A block sets @bytes to @byte. */
MORI_INLINE void mori_fill(MORI_GLOBAL char *to, uint8_t byte, uint64_t bytes,
			   struct mori_thread self)
{
	mori_pack pack = mori_splat(byte * 0x01010101u);

	MORI_NO_UNROLL
	for (uint64_t at = self.index * MORI_PACK_BYTES; at < bytes;
	     at += self.threads * MORI_PACK_BYTES)
		mori_store_some(to + at, pack, bytes - at);
}

/* A copy without packs. */
MORI_INLINE void mori_copy_narrow(MORI_GLOBAL char *to, MORI_GLOBAL const char *from,
				  uint64_t bytes, uint32_t index, uint32_t count)
{
	uint64_t worded = ((uint64_t)to | (uint64_t)from) % 4 ? 0 : bytes - bytes % 4;

	MORI_NO_UNROLL
	for (uint64_t at = index * 4; at < worded; at += count * 4)
		*(MORI_GLOBAL uint32_t *)(to + at) = *(MORI_GLOBAL const uint32_t *)(from + at);
	MORI_NO_UNROLL
	for (uint64_t at = worded + index; at < bytes; at += count)
		to[at] = from[at];
}

/* Thread @index of @count does its part of a copy. */
MORI_INLINE void mori_copy(MORI_GLOBAL char *to, MORI_GLOBAL const char *from, uint64_t bytes,
			   uint32_t index, uint32_t count, bool streaming)
{
	uint64_t bits = (uint64_t)to | (uint64_t)from, step = (uint64_t)count * MORI_PACK_BYTES;
	uint64_t packed = mori_packs_fit(bits) ? bytes - bytes % MORI_PACK_BYTES : 0;

	for (uint64_t at = index * MORI_PACK_BYTES; at < packed; at += MORI_COPY_DEPTH * step) {
		mori_pack packs[MORI_COPY_DEPTH];

		/* Were the array zeroed first, clang would wait for each load on AMD. */
		MORI_UNROLL
		for (unsigned i = 0; i < MORI_COPY_DEPTH; i++)
			packs[i] = at + i * step < packed ? mori_load(from + at + i * step)
							  : mori_splat(0);
		MORI_UNROLL
		for (unsigned i = 0; i < MORI_COPY_DEPTH; i++)
			if (at + i * step < packed)
				mori_store_as(streaming, to + at + i * step, packs[i]);
	}
	if (packed < bytes)
		mori_copy_narrow(to + packed, from + packed, bytes - packed, index, count);
}

#endif
