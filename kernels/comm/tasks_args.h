/*
 * How the proxy has its own GPU copy, store and do atomics, with no call of the driver.
 *
 * NVIDIA's driver serves no thread while another waits in it for a running kernel, and that kernel
 * may be waiting for the proxy. So the proxy only lists tasks. Another thread launches a kernel for
 * them. If that launch is held up, any waiting kernel runs the tasks itself.
 */
#ifndef MORI_KERNELS_COMM_TASKS_ARGS_H
#define MORI_KERNELS_COMM_TASKS_ARGS_H

#include "kernels/comm/link.h"

#define MORI_TASK_SLOTS 512
#define MORI_TASK_BYTES 4096

enum mori_task_op {
	MORI_TASK_COPY,
	MORI_TASK_STORE,
	MORI_TASK_ATOMIC, /* plus an enum mori_op */
};

/* The tasks of one batch run in any order. */
struct mori_task {
	MORI_GLOBAL char *to;
	union {
		MORI_GLOBAL const char *from;
		uint64_t value;
	};
	union {
		uint64_t bytes, expected;
	};
	uint64_t op;
};

/* In pinned host memory. Task n has the slot n % MORI_TASK_SLOTS. */
struct mori_tasks {
	uint64_t first;	    /* all earlier tasks have ended */
	uint64_t urgent;    /* waiting kernels should run the tasks below this number */
	uint64_t old_value; /* of the latest atomic */
	uint64_t padding[13];
	uint64_t ended[MORI_TASK_SLOTS]; /* twice n + 1, plus 1 if a waiting kernel did it */
	struct mori_task slots[MORI_TASK_SLOTS];
};

#endif
