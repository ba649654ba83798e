/* All rounds are in one launch, since the end of a kernel would itself order the accesses. */
#include "kernels/tools/litmus.h"

#include "kernels/shmem.h"

MORI_INLINE uint64_t litmus_word(uint32_t rank, uint32_t round, uint32_t index)
{
	return (uint64_t)rank << 48 | (uint64_t)round << 16 | index;
}

MORI_INLINE void litmus(const struct mori_litmus_launch *args, struct mori_thread self,
			uint32_t *arrived)
{
	struct mori_shmem_view view = mori_dev_view(args->view);
	MORI_GLOBAL struct mori_litmus *state = args->state;

	for (uint32_t round = 1; round <= args->rounds; round++) {
		MORI_GLOBAL uint64_t *sent = state->sent[round % 2],
				     *received = state->received[round % 2];

		for (uint32_t i = self.index; i < MORI_LITMUS_WORDS; i += self.threads)
			sent[i] = litmus_word(view.link.rank, round, i);
		mori_block_sync();
		mori_dev_put_signal(&view, received, sent, sizeof(state->sent[0]), &state->flag,
				    MORI_OP_SET, round, args->peer, MORI_BLOCK, self);
		if (self.index == 0)
			*arrived = mori_dev_wait(&view, &state->flag, MORI_GE, round);
		mori_block_sync();
		if (!*arrived)
			return;
		for (uint32_t i = self.index; i < MORI_LITMUS_WORDS; i += self.threads)
			state->stale[i] += received[i] != litmus_word(args->peer, round, i);
		if (self.index == 0)
			state->rounds = round;
	}
}

#define KERNELS(X) X(mori_k_litmus, litmus, struct mori_litmus_launch, uint32_t)
MORI_PROGRAM(KERNELS)
