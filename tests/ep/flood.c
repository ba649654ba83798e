/* Hands the proxy rows as dispatch does, to every other node in turn, as fast as it takes them. */
#include "tests/ep/flood.h"

#include "kernels/comm/channel.h"

MORI_INLINE void flood(const struct flood_launch *launch, struct mori_thread self,
		       struct mori_block_ctx *ctx __attribute__((unused)))
{
	for (uint32_t word = self.block * self.threads + self.index; word < launch->words;
	     word += self.blocks * self.threads)
		mori_channel_put_rows(&launch->link, 1 + word % (launch->link.ranks - 1),
				      launch->rows, launch->rows, FLOOD_ROW_BYTES, FLOOD_ROWS);
}

#define KERNELS(X) X(test_k_flood, flood, struct flood_launch, struct mori_block_ctx)
MORI_PROGRAM(KERNELS)
