/*
 * clang 22 gives some intrinsics an attribute that Triton 3.6's LLVM cannot read, and one of them
 * makes it refuse the whole file. These have the same meaning, and the optimiser knows them.
 */
#ifndef MORI_KERNELS_BITCODE_INTRINSICS_H
#define MORI_KERNELS_BITCODE_INTRINSICS_H

static inline __attribute__((always_inline)) int count_bits(unsigned bits)
{
	int count = 0;

	for (; bits; bits &= bits - 1)
		count++;
	return count;
}

#define __builtin_popcount count_bits

#if __has_builtin(__builtin_amdgcn_uicmp)
#define ICMP_NE 33
#define __builtin_amdgcn_ballot_w64(vote) __builtin_amdgcn_uicmp(!!(vote), 0, ICMP_NE)
#endif

#endif
