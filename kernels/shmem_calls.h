/* The kernels behind the host's stream-ordered calls. Each is the device call of the same name. */
#ifndef MORI_KERNELS_SHMEM_CALLS_H
#define MORI_KERNELS_SHMEM_CALLS_H

#include "kernels/shmem.h"

#define SHMEM_CALL(name)                                                                           \
	MORI_INLINE void name(const struct mori_shmem_launch *launch,                              \
			      struct mori_thread self __attribute__((unused)),                     \
			      struct mori_crew *crew __attribute__((unused)))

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
	mori_dev_barrier(&launch->view, crew, self);
}

/* Whether a block that does the proxy's tasks goes on. @tickets is 0, or those to see through. */
MORI_INLINE bool shmem_tasks_go_on(const struct mori_shmem_launch *launch, uint64_t tickets,
				   uint64_t start, uint64_t worked)
{
	uint64_t now = mori_clock();

	if (tickets && mori_flag_load(&mori_port_of(&launch->view.link)->ring->done) >= tickets)
		return false;
	return now - worked < launch->value && now - start < launch->expected;
}

/*
 * It ends after value ticks with no task, or expected ticks in all. If how is set, it also ends
 * once the commands so far have taken effect.
 */
MORI_INLINE void shmem_tasks(const struct mori_shmem_launch *launch, struct mori_thread self,
			     uint64_t *shared)
{
	MORI_GLOBAL struct mori_ring_port *port = mori_port_of(&launch->view.link);
	uint64_t start = mori_clock(), worked = start, claim = 0;
	uint64_t tickets = launch->how ? mori_flag_load(&port->tickets) : 0;

	do {
		for (uint32_t looks = 1; !self.index; looks++) {
			*shared = mori_task_claim(port, &port->tasks->listed);
			if (*shared || !shmem_tasks_go_on(launch, tickets, start, worked))
				break;
			mori_pause(looks);
		}
		mori_block_sync();
		claim = *shared;
		if (claim)
			mori_task_do(port->tasks, claim, self.index, self.threads);
		mori_wave_release();
		mori_block_sync();
		if (claim && !self.index) {
			mori_task_end(port->tasks, claim, false);
			worked = mori_clock();
		}
	} while (claim);
}

#endif
