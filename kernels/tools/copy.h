/* What the host gives the kernel that makes many small copies in one launch. */
#ifndef MORI_KERNELS_TOOLS_COPY_H
#define MORI_KERNELS_TOOLS_COPY_H

#include "kernels/comm/link.h"

#define MORI_COPY_OFFSET_BITS 48
#define MORI_COPY_PIECE_BYTES (1 << (64 - MORI_COPY_OFFSET_BITS))

/* Small enough for one load, since the list lies in host memory. */
struct __attribute__((aligned(16))) mori_copy_piece {
	uint64_t to; /* an offset, and above it the size less one */
	uint64_t from;
};

/* A block copies one piece at a time. */
struct mori_copy_launch {
	MORI_GLOBAL char *to;
	MORI_GLOBAL const char *from;
	MORI_GLOBAL const struct mori_copy_piece *pieces;
	uint32_t count;
};

#endif
