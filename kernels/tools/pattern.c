#include "kernels/tools/pattern.h"

#include "kernels/device/pack.h"

#define PACK_WORDS (MORI_PACK_BYTES / 4)

MORI_INLINE mori_pack pattern_at(uint32_t seed, uint64_t offset)
{
	mori_pack pack = mori_splat(seed + (uint32_t)(offset / 4));

	MORI_UNROLL
	for (unsigned i = 0; i < PACK_WORDS; i++)
		pack[i] += i;
	pack = pack * 0x9e3779b1u;
	return pack ^ pack >> 15;
}

MORI_INLINE void fill(const struct mori_pattern_launch *launch, struct mori_thread self,
		      char *shared __attribute__((unused)))
{
	for (uint64_t chunk = self.block; chunk < launch->chunks; chunk += self.blocks)
		for (uint64_t at = chunk * MORI_PATTERN_CHUNK + self.index * MORI_PACK_BYTES;
		     at < (chunk + 1) * MORI_PATTERN_CHUNK; at += self.threads * MORI_PACK_BYTES)
			mori_store(launch->to + at, pattern_at(launch->seed, at));
}

/* All passes are one launch, so that a late host thread cannot look like a slow GPU. */
MORI_INLINE void copy(const struct mori_pattern_launch *launch, struct mori_thread self,
		      char *shared __attribute__((unused)))
{
	for (uint32_t i = self.block; i < launch->chunks * launch->passes; i += self.blocks) {
		uint64_t at = (uint64_t)(i % launch->chunks) * MORI_PATTERN_CHUNK;

		mori_copy(launch->to + at, launch->from + at, MORI_PATTERN_CHUNK, self.index,
			  self.threads, true);
	}
}

MORI_INLINE uint32_t count_wrong(const struct mori_pattern_launch *launch, uint64_t at)
{
	mori_pack found = mori_load(launch->from + at), expected = mori_splat(0);
	uint32_t wrong = 0;

	MORI_NO_UNROLL
	for (uint32_t term = 0; term < launch->terms; term++)
		expected += pattern_at(launch->seed + term * MORI_PATTERN_STRIDE, at);
	MORI_UNROLL
	for (unsigned i = 0; i < PACK_WORDS; i++)
		wrong += found[i] != expected[i];
	return wrong;
}

MORI_INLINE void compare(const struct mori_pattern_launch *launch, struct mori_thread self,
			 char *shared __attribute__((unused)))
{
	uint32_t wrong = 0;

	for (uint64_t chunk = self.block; chunk < launch->chunks; chunk += self.blocks)
		for (uint64_t at = chunk * MORI_PATTERN_CHUNK + self.index * MORI_PACK_BYTES;
		     at < (chunk + 1) * MORI_PATTERN_CHUNK; at += self.threads * MORI_PACK_BYTES)
			wrong += count_wrong(launch, at);
	if (wrong)
		mori_atomic_add(launch->wrong, wrong);
}

#define KERNELS(X)                                                                                 \
	X(mori_k_pattern_fill, fill, struct mori_pattern_launch, char)                             \
	X(mori_k_pattern_copy, copy, struct mori_pattern_launch, char)                             \
	X(mori_k_pattern_compare, compare, struct mori_pattern_launch, char)

MORI_PROGRAM(KERNELS)
