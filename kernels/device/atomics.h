/* mori_atomic_*() from the compiler's built-ins, in the order MORI_ATOMIC_ORDER. See device.h. */
#ifndef MORI_KERNELS_DEVICE_ATOMICS_H
#define MORI_KERNELS_DEVICE_ATOMICS_H

#define MORI_BUILTIN_ATOMIC(name, builtin)                                                         \
	MORI_INLINE uint64_t name(MORI_GLOBAL uint64_t *word, uint64_t value)                      \
	{                                                                                          \
		return builtin(word, value, MORI_ATOMIC_ORDER);                                    \
	}
MORI_BUILTIN_ATOMIC(mori_atomic_add, __atomic_fetch_add)
MORI_BUILTIN_ATOMIC(mori_atomic_and, __atomic_fetch_and)
MORI_BUILTIN_ATOMIC(mori_atomic_or, __atomic_fetch_or)
MORI_BUILTIN_ATOMIC(mori_atomic_xor, __atomic_fetch_xor)
MORI_BUILTIN_ATOMIC(mori_atomic_swap, __atomic_exchange_n)

MORI_INLINE uint64_t mori_atomic_compare_swap(MORI_GLOBAL uint64_t *word, uint64_t expected,
					      uint64_t value)
{
	__atomic_compare_exchange_n(word, &expected, value, false, MORI_ATOMIC_ORDER,
				    __ATOMIC_RELAXED);
	return expected;
}

#endif
