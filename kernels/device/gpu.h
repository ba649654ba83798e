/* What clang spells the same way for both makes of GPU. See device.h. */
#ifndef MORI_KERNELS_DEVICE_GPU_H
#define MORI_KERNELS_DEVICE_GPU_H

#include "kernels/comm/link.h"

#define MORI_INLINE static inline __attribute__((always_inline))
#define MORI_UNROLL _Pragma("unroll")
#define MORI_NO_UNROLL _Pragma("nounroll")
#define MORI_PACK_BYTES 16
#define MORI_PACK_ALIGNMENT 16

typedef uint32_t mori_pack __attribute__((vector_size(MORI_PACK_BYTES)));

/* NOLINTBEGIN(bugprone-macro-parentheses): these build declarations */
#define MORI_KERNEL(name, function, args_type, shared_type)                                        \
	MORI_ENTRY void name(args_type args)                                                       \
	{                                                                                          \
		static __attribute__((address_space(3), loader_uninitialized)) shared_type shared; \
		_Static_assert(sizeof(shared_type) <= MORI_SHARED_BYTES, "too much to share");     \
		function(&args, mori_this_thread(), (shared_type *)&shared);                       \
	}
#define MORI_PROGRAM(KERNELS) KERNELS(MORI_KERNEL)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
