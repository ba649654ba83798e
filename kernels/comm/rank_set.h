/*
 * Sets of ranks, for host and kernels.
 *
 * These calls take generic pointers. For a set in global memory that another thread changes,
 * kernels have mori_rank_set_poll() in wait.h.
 */
#ifndef MORI_KERNELS_COMM_RANK_SET_H
#define MORI_KERNELS_COMM_RANK_SET_H

#include <stdbool.h>
#include <stdint.h>

#define MORI_MAX_RANKS 1024
#define MORI_RANK_SET_WORDS (MORI_MAX_RANKS / 64)

struct mori_rank_set {
	uint64_t words[MORI_RANK_SET_WORDS];
};

#ifdef __CUDACC__
#define MORI_ANYWHERE static __device__ __forceinline__
#define MORI_COUNT_BITS(word) __popcll(word)
#define MORI_LOWEST_BIT(word) (__ffsll(word) - 1)
#else
#define MORI_ANYWHERE static inline __attribute__((always_inline))
#define MORI_COUNT_BITS(word) __builtin_popcountll(word)
#define MORI_LOWEST_BIT(word) __builtin_ctzll(word)
#endif

MORI_ANYWHERE uint64_t mori_rank_bit(uint32_t rank)
{
	return UINT64_C(1) << rank % 64;
}

MORI_ANYWHERE bool mori_rank_set_has(const struct mori_rank_set *set, uint32_t rank)
{
	return set->words[rank / 64] & mori_rank_bit(rank);
}

MORI_ANYWHERE void mori_rank_set_add(struct mori_rank_set *set, uint32_t rank)
{
	set->words[rank / 64] |= mori_rank_bit(rank);
}

MORI_ANYWHERE void mori_rank_set_remove(struct mori_rank_set *set, uint32_t rank)
{
	set->words[rank / 64] &= ~mori_rank_bit(rank);
}

MORI_ANYWHERE uint32_t mori_rank_set_count(const struct mori_rank_set *set)
{
	uint32_t count = 0;

	for (uint32_t i = 0; i < MORI_RANK_SET_WORDS; i++)
		count += MORI_COUNT_BITS(set->words[i]);
	return count;
}

/* The lowest rank of @set that is at least @from, or MORI_MAX_RANKS. */
MORI_ANYWHERE uint32_t mori_rank_set_next(const struct mori_rank_set *set, uint32_t from)
{
	for (; from < MORI_MAX_RANKS; from = (from | 63) + 1) {
		uint64_t later = set->words[from / 64] >> from % 64;

		if (later)
			return from + MORI_LOWEST_BIT(later);
	}
	return MORI_MAX_RANKS;
}

/* Declares @rank, and goes up through @set. The body may change the set. */
#define mori_each_rank(rank, set)                                                                  \
	for (uint32_t rank = mori_rank_set_next(set, 0); (rank) < MORI_MAX_RANKS;                  \
	     (rank) = mori_rank_set_next(set, (rank) + 1))

#if !defined(__AMDGCN__) && !defined(__NVPTX__) && !defined(__CUDACC__)
/* For the host, where threads or kernels share a set. A change releases, and a load acquires. */
static inline void mori_rank_set_add_atomic(struct mori_rank_set *set, uint32_t rank)
{
	__atomic_fetch_or(&set->words[rank / 64], mori_rank_bit(rank), __ATOMIC_RELEASE);
}

static inline void mori_rank_set_remove_atomic(struct mori_rank_set *set, uint32_t rank)
{
	__atomic_fetch_and(&set->words[rank / 64], ~mori_rank_bit(rank), __ATOMIC_RELEASE);
}

static inline bool mori_rank_set_has_atomic(const struct mori_rank_set *set, uint32_t rank)
{
	return __atomic_load_n(&set->words[rank / 64], __ATOMIC_ACQUIRE) & mori_rank_bit(rank);
}

/* A copy, which is atomic word by word. */
static inline struct mori_rank_set mori_rank_set_load(const struct mori_rank_set *set)
{
	struct mori_rank_set copy;

	for (uint32_t i = 0; i < MORI_RANK_SET_WORDS; i++)
		copy.words[i] = __atomic_load_n(&set->words[i], __ATOMIC_ACQUIRE);
	return copy;
}
#endif

#endif
