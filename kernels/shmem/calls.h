/* The kernels behind the host's stream-ordered calls. Each is the device call of the same name. */
#ifndef MORI_KERNELS_SHMEM_CALLS_H
#define MORI_KERNELS_SHMEM_CALLS_H

#include "kernels/shmem.h"

#define SHMEM_CALL(name)                                                                           \
	MORI_INLINE void name(const struct mori_shmem_launch *launch,                              \
			      struct mori_thread self __attribute__((unused)),                     \
			      struct mori_crew *shared __attribute__((unused)))

SHMEM_CALL(shmem_put)
{
	mori_dev_put(&launch->view, launch->to, launch->from, launch->bytes, launch->peer,
		     MORI_GRID, self);
	mori_wave_release();
}

SHMEM_CALL(shmem_get)
{
	mori_dev_get(&launch->view, launch->to, launch->from, launch->bytes, launch->peer,
		     MORI_GRID, self);
}

SHMEM_CALL(shmem_put_signal)
{
	mori_dev_put_signal(&launch->view, launch->to, launch->from, launch->bytes, launch->word,
			    (enum mori_op)launch->how, launch->value, launch->peer, MORI_BLOCK,
			    self);
}

SHMEM_CALL(shmem_atomic)
{
	uint64_t old;

	if (self.index)
		return;
	old = mori_dev_atomic(&launch->view, launch->word, (enum mori_op)launch->how, launch->value,
			      launch->expected, launch->peer);
	if (launch->result)
		*launch->result = old;
}

SHMEM_CALL(shmem_wait)
{
	if (self.index == 0)
		mori_dev_wait(&launch->view, launch->word, (enum mori_compare)launch->how,
			      launch->value);
}

SHMEM_CALL(shmem_fence)
{
	mori_dev_fence(&launch->view);
}

SHMEM_CALL(shmem_quiet)
{
	mori_dev_quiet(&launch->view);
}

SHMEM_CALL(shmem_barrier)
{
	mori_dev_barrier(&launch->view, shared, self);
}

/* Has the NIC read through every QP that is new, to show that doorbells work. */
SHMEM_CALL(shmem_try_qps)
{
	const struct mori_link *link = &launch->view.link;
	struct mori_wr wr = mori_ibgda_spare_read(link);

	for (uint32_t rank = self.index; rank < link->ranks; rank += self.threads) {
		MORI_GLOBAL struct mori_ibgda_peer *peer = mori_ibgda_peer_of(link, rank);

		MORI_NO_UNROLL
		for (uint32_t i = 0; i < MORI_IBGDA_DATA_QP + peer->data_qps; i++)
			if (peer->qps[i].queue.depth &&
			    mori_sq_next_ticket(&peer->qps[i]) == MORI_IBGDA_FIRST_TICKET)
				mori_ibgda_post(link, rank, i, wr, 1);
	}
}

/* The whole block runs the task that thread 0 has claimed, if any. */
MORI_INLINE bool shmem_do_claimed(MORI_GLOBAL struct mori_tasks *tasks, struct mori_thread self,
				  const uint64_t *shared, bool waiting)
{
	uint64_t claim;

	mori_block_sync();
	claim = *shared;
	if (claim) {
		mori_task_do(tasks, claim, self.index, self.threads, false);
		mori_wave_release();
	}
	mori_block_sync();
	if (claim && !self.index)
		mori_task_end(tasks, claim, waiting);
	return claim;
}

/* Runs tasks value to expected - 1, except those that waiting kernels have claimed. */
MORI_INLINE void shmem_tasks(const struct mori_shmem_launch *launch, struct mori_thread self,
			     uint64_t *shared)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(&launch->view.link);

	for (uint64_t n = launch->value + self.block; n < launch->expected; n += self.blocks) {
		if (!self.index)
			*shared = mori_task_claim(port, n) ? n + 1 : 0;
		shmem_do_claimed(port->tasks, self, shared, false);
	}
}

/*
 * Waits until the commands so far have taken effect, and does urgent tasks meanwhile. It gives up
 * after value ticks with no task, or expected ticks in all.
 */
MORI_INLINE void shmem_serve_proxy(const struct mori_shmem_launch *launch, struct mori_thread self,
				   uint64_t *shared)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(&launch->view.link);
	uint64_t start = mori_clock(), tickets = mori_flag_load(&port->tickets);

	do {
		uint64_t worked = mori_clock();

		for (uint32_t polls = 1; !self.index; polls++) {
			*shared = mori_task_claim_urgent(port);
			if (*shared || mori_flag_load(&port->ring->done) >= tickets ||
			    mori_clock() - worked > launch->value ||
			    mori_clock() - start > launch->expected)
				break;
			mori_pause(polls);
		}
	} while (shmem_do_claimed(port->tasks, self, shared, true));
}

#endif
