/* Atomics on words of 32 bits, which only the bitcode offers. */
#ifndef MORI_KERNELS_BITCODE_ATOMICS_H
#define MORI_KERNELS_BITCODE_ATOMICS_H

#include "kernels/bitcode/view.h"

#ifdef __AMDGCN__
#define NARROW_ATOMIC(name, builtin, instruction)                                                  \
	MORI_INLINE uint32_t name(MORI_GLOBAL uint32_t *word, uint32_t value)                      \
	{                                                                                          \
		return builtin(word, value, __ATOMIC_RELAXED);                                     \
	}
#else
#define NARROW_ATOMIC(name, builtin, instruction)                                                  \
	MORI_INLINE uint32_t name(MORI_GLOBAL uint32_t *word, uint32_t value)                      \
	{                                                                                          \
		uint32_t old;                                                                      \
		__asm__ volatile("atom.relaxed.sys.global." instruction " %0, [%1], %2;"           \
				 : "=r"(old)                                                       \
				 : "l"(word), "r"(value)                                           \
				 : "memory");                                                      \
		return old;                                                                        \
	}
#endif

NARROW_ATOMIC(narrow_add, __atomic_fetch_add, "add.u32")
NARROW_ATOMIC(narrow_and, __atomic_fetch_and, "and.b32")
NARROW_ATOMIC(narrow_or, __atomic_fetch_or, "or.b32")
NARROW_ATOMIC(narrow_xor, __atomic_fetch_xor, "xor.b32")
NARROW_ATOMIC(narrow_swap, __atomic_exchange_n, "exch.b32")

MORI_INLINE uint32_t narrow_compare_swap(MORI_GLOBAL uint32_t *word, uint32_t expected,
					 uint32_t value)
{
#ifdef __AMDGCN__
	__atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED,
				    __ATOMIC_RELAXED);
#else
	__asm__ volatile("atom.relaxed.sys.global.cas.b32 %0, [%1], %0, %2;"
			 : "+r"(expected)
			 : "l"(word), "r"(value)
			 : "memory");
#endif
	return expected;
}

/* The network knows only words of 64 bits, so 1 to 4 @bytes are swapped with the word around them.
 */
MORI_INLINE uint64_t remote_narrow_atomic(const struct mori_shmem_view *view, uint64_t address,
					  uint64_t bytes, enum mori_op op, uint64_t value,
					  uint64_t expected, uint32_t peer)
{
	MORI_GLOBAL uint64_t *word = (MORI_GLOBAL uint64_t *)(address - address % 8);
	uint64_t shift = address % 8 * 8, mask = (UINT64_C(1) << bytes * 8) - 1;
	enum mori_op whole = op == MORI_OP_FETCH ? op : MORI_OP_COMPARE_SWAP;
	uint64_t guess, seen = 0;

	/* A swap fails only when another has succeeded, and each has a deadline. */
	MORI_NO_UNROLL
	do {
		uint64_t old = seen >> shift & mask, changed;

		guess = seen;
		changed = (mori_op_applied(op, old, value, expected & mask) ^ old) & mask;
		seen = mori_remote_atomic(&view->link, word, whole, guess ^ changed << shift, guess,
					  peer);
	} while (op != MORI_OP_FETCH && seen != guess && !mori_has_failed(&view->link));
	return seen >> shift & mask;
}

/**
 * sized_atomic() - mori_dev_atomic() for a word of 4 or 8 @bytes
 * @is_put: it only stores the word whole, for which IBGDA needs no atomic
 */
MORI_INLINE uint64_t sized_atomic(const struct mori_shmem_view *view, uint64_t address,
				  uint64_t bytes, enum mori_op op, uint64_t value,
				  uint64_t expected, uint32_t peer, bool is_put)
{
	MORI_GLOBAL uint64_t *word = (MORI_GLOBAL uint64_t *)address;
	MORI_GLOBAL uint32_t *remote;

	if (is_put && mori_uses_ibgda(&view->link)) {
		if (mori_dev_is_remote(view, word, bytes, peer))
			return mori_channel_store(&view->link, peer,
						  mori_heap_offset(&view->link, word), value,
						  bytes);
	} else if (mori_dev_atomic_is_remote(view, word, bytes, peer)) {
		return bytes == 8 ? mori_remote_atomic(&view->link, word, op, value, expected, peer)
				  : remote_narrow_atomic(view, address, bytes, op, value, expected,
							 peer);
	}
	if (bytes == 8)
		return mori_mapped_atomic(view, word, op, value, expected, peer);
	remote = (MORI_GLOBAL uint32_t *)mori_dev_reach(view, (MORI_GLOBAL void *)address, 4, peer);
	if (!remote)
		return 0;
	switch (op) {
	case MORI_OP_SET:
		return narrow_swap(remote, value);
	case MORI_OP_ADD:
		return narrow_add(remote, value);
	case MORI_OP_AND:
		return narrow_and(remote, value);
	case MORI_OP_OR:
		return narrow_or(remote, value);
	case MORI_OP_XOR:
		return narrow_xor(remote, value);
	case MORI_OP_COMPARE_SWAP:
		return narrow_compare_swap(remote, expected, value);
	default:
		return narrow_add(remote, 0);
	}
}

#endif
