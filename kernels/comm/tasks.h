/* Running the proxy's tasks on the GPU. See tasks_args.h. */
#ifndef MORI_KERNELS_COMM_TASKS_H
#define MORI_KERNELS_COMM_TASKS_H

#include "kernels/comm/ring_args.h"
#include "kernels/comm/wait.h"
#include "kernels/device/pack.h"
#include "kernels/shmem/args.h"

MORI_INLINE MORI_GLOBAL struct mori_port *mori_port_of(const struct mori_link *link)
{
	return (MORI_GLOBAL struct mori_port *)(link->heap + link->port);
}

MORI_INLINE uint64_t mori_atomic_as(MORI_GLOBAL uint64_t *word, enum mori_op op, uint64_t value,
				    uint64_t expected)
{
	switch (op) {
	case MORI_OP_SET:
		return mori_atomic_swap(word, value);
	case MORI_OP_ADD:
		return mori_atomic_add(word, value);
	case MORI_OP_AND:
		return mori_atomic_and(word, value);
	case MORI_OP_OR:
		return mori_atomic_or(word, value);
	case MORI_OP_XOR:
		return mori_atomic_xor(word, value);
	case MORI_OP_COMPARE_SWAP:
		return mori_atomic_compare_swap(word, expected, value);
	default:
		return mori_atomic_add(word, 0);
	}
}

/* Claims task @number, which the proxy has listed. False if another thread has claimed it. */
MORI_INLINE bool mori_task_claim(MORI_GLOBAL struct mori_port *port, uint64_t number)
{
	MORI_GLOBAL uint64_t *claim = &port->task_claims[number % MORI_TASK_SLOTS];
	uint64_t seen = mori_flag_load(claim);

	return seen <= number && mori_atomic_compare_swap(claim, seen, number + 1) == seen;
}

/* Claims one of the urgent tasks. Gives its number plus 1, or 0. */
MORI_INLINE uint64_t mori_task_claim_urgent(MORI_GLOBAL struct mori_port *port)
{
	uint64_t end = mori_flag_load(&port->tasks->urgent),
		 next = mori_flag_load(&port->next_task);
	uint64_t first;

	if (next >= end)
		return 0;
	mori_acquire();
	first = mori_flag_load(&port->tasks->first);
	MORI_NO_UNROLL
	for (uint64_t number; (number = next > first ? next : first) < end;) {
		uint64_t seen = mori_atomic_compare_swap(&port->next_task, next, number + 1);

		if (seen == next && mori_task_claim(port, number))
			return number + 1;
		next = seen == next ? number + 1 : seen;
	}
	/* So that the next poll returns early. */
	if (next < end)
		mori_atomic_compare_swap(&port->next_task, next, end);
	return 0;
}

/* Thread @index of @count does its part of task @claim - 1. */
MORI_INLINE void mori_task_do(MORI_GLOBAL struct mori_tasks *tasks, uint64_t claim, uint32_t index,
			      uint32_t count, bool narrow)
{
	MORI_GLOBAL const struct mori_task *task = &tasks->slots[(claim - 1) % MORI_TASK_SLOTS];
	MORI_GLOBAL uint64_t *word = (MORI_GLOBAL uint64_t *)task->to;
	uint32_t op = task->op;

	if (op == MORI_TASK_COPY && narrow)
		mori_copy_narrow(task->to, task->from, task->bytes, index, count);
	else if (op == MORI_TASK_COPY)
		mori_copy(task->to, task->from, task->bytes, index, count, false);
	else if (!index && op == MORI_TASK_STORE)
		mori_flag_publish(word, task->value);
	else if (!index) {
		mori_fence();
		tasks->old_value = mori_atomic_as(word, (enum mori_op)(op - MORI_TASK_ATOMIC),
						  task->value, task->expected);
	}
}

MORI_INLINE void mori_task_end(MORI_GLOBAL struct mori_tasks *tasks, uint64_t claim, bool waiting)
{
	mori_flag_publish(&tasks->ended[(claim - 1) % MORI_TASK_SLOTS], 2 * claim + waiting);
}

/* @narrow: copy slowly, where there are no registers to spare. */
MORI_INLINE void mori_tasks_help(const struct mori_link *link, uint32_t polls, bool narrow)
{
	MORI_GLOBAL struct mori_port *port = mori_port_of(link);
	uint64_t claim;

	if (polls % MORI_POLLS_PER_CHECK || !link->port || !port->tasks)
		return;
	MORI_NO_UNROLL
	while ((claim = mori_task_claim_urgent(port))) {
		mori_task_do(port->tasks, claim, 0, 1, narrow);
		mori_task_end(port->tasks, claim, true);
	}
}

#endif
