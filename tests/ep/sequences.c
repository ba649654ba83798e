/* Each way of handing data over, alone in a kernel, for assembly.py to read. */
#include "kernels/comm/net_wait.h"

struct probe {
	struct mori_link link;
	MORI_GLOBAL uint64_t *flag, *data;
	MORI_GLOBAL uint32_t *counter;
};

#define PROBE(name)                                                                                \
	MORI_INLINE void name(const struct probe *args, struct mori_thread self,                   \
			      struct mori_block_ctx *ctx __attribute__((unused)))

/* A load before the release is what made some versions of clang drop its wait. */
PROBE(publish)
{
	args->data[self.index] = args->data[0] + 1;
	mori_flag_publish(args->flag, 1);
}

PROBE(arrive)
{
	args->data[self.index] = 1;
	if (mori_block_arrive(ctx, args->counter, self))
		mori_flag_publish(args->flag, 1);
}

PROBE(look)
{
	args->data[self.index] = mori_flag_load(args->flag);
}

PROBE(await)
{
	struct mori_awaited awaited = { args->flag, 1, 0, MORI_PHASE_WAIT, false };
	struct mori_link link = args->link;
	uint64_t seen, missed;

	/* The network's code has fences of its own, which could hide a missing one. */
	link.port = 0;
	if (mori_poll_flag(&link, &awaited, &seen, &missed) == MORI_ARRIVED)
		args->data[1] = args->data[self.index];
}

PROBE(doorbell)
{
	MORI_GLOBAL struct mori_ibgda_qp *qp = (MORI_GLOBAL struct mori_ibgda_qp *)args->data;
	struct mori_wr wr = { .op = MORI_WR_WRITE, .bytes = 1, .local = self.index };
	uint32_t ticket = mori_sq_take(qp, 1);

	mori_sq_submit(qp, ticket + 1, mori_mlx5_write_wqe(&qp->queue, ticket, wr));
}

#define KERNELS(X)                                                                                 \
	X(k_publish, publish, struct probe, struct mori_block_ctx)                                 \
	X(k_arrive, arrive, struct probe, struct mori_block_ctx)                                   \
	X(k_doorbell, doorbell, struct probe, struct mori_block_ctx)                               \
	X(k_look, look, struct probe, struct mori_block_ctx)                                       \
	X(k_await, await, struct probe, struct mori_block_ctx)
MORI_PROGRAM(KERNELS)
