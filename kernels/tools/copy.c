/* A program of its own, so that an engine does not wait for the collectives' kernels to load. */
#include "kernels/tools/copy.h"

#include "kernels/device/pack.h"

#define LINE_BYTES 128

MORI_INLINE void copy_piece(const struct mori_copy_launch *args, uint32_t index,
			    struct mori_thread self, struct mori_copy_piece *piece)
{
	MORI_GLOBAL const uint64_t *words = (MORI_GLOBAL const uint64_t *)&args->pieces[index];
	MORI_GLOBAL const char *from;
	MORI_GLOBAL char *to;
	uint32_t bytes, lead, body;

	/* A word for each of two threads makes one read across PCIe. */
	for (unsigned i = self.index; i < sizeof(*piece) / sizeof(*words); i += self.threads)
		((uint64_t *)piece)[i] = words[i];
	mori_block_sync();
	to = args->to + (piece->to & ((UINT64_C(1) << MORI_COPY_OFFSET_BITS) - 1));
	from = args->from + piece->from;
	bytes = (piece->to >> MORI_COPY_OFFSET_BITS) + 1;
	/* Equally misaligned addresses still move as packs, in whole lines. */
	lead = MORI_MIN(-(uint64_t)to % LINE_BYTES, bytes);
	body = (bytes - lead) / MORI_PACK_BYTES * MORI_PACK_BYTES;
	MORI_NO_UNROLL
	for (uint32_t i = self.index; i < bytes - body; i += self.threads)
		to[i < lead ? i : i + body] = from[i < lead ? i : i + body];
	mori_copy(to + lead, from + lead, body, self.index, self.threads, false);
}

MORI_INLINE void copy_pieces(const struct mori_copy_launch *args, struct mori_thread self,
			     struct mori_copy_piece *piece)
{
	for (uint32_t i = self.block; i < args->count; i += self.blocks) {
		copy_piece(args, i, self, piece);
		if (i + self.blocks < args->count)
			mori_block_sync();
	}
}

#define KERNELS(X) X(mori_k_copy, copy_pieces, struct mori_copy_launch, struct mori_copy_piece)

MORI_PROGRAM(KERNELS)
