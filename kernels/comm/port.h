/* Shared by host and kernels: a rank's state for the network, with the proxy or with IBGDA. */
#ifndef MORI_KERNELS_COMM_PORT_H
#define MORI_KERNELS_COMM_PORT_H

#include "kernels/comm/ibgda_args.h"
#include "kernels/comm/tasks_args.h"

/* A cell is a lock, a slot for an atomic's old value, and a registered bounce buffer. */
#define MORI_CELLS 128
#define MORI_CELL_BYTES 65536
#define MORI_REDUCE_SCRATCH_BYTES (8 << 20)
/* For one node's sums in one call of all-reduce. They take up to twice the bytes of the input. */
#define MORI_REDUCE_ROOM(nodes) (MORI_REDUCE_SCRATCH_BYTES / 2 / (nodes) / 512 * 512)

/* What the host and the kernels tell each other of the connections. In pinned host memory. */
struct mori_peer_status {
	struct mori_rank_set lost; /* peers whose connection has failed; set after the next three */
	struct mori_rank_set closed;  /* lost peers that closed or reset the connection */
	struct mori_rank_set late;    /* lost peers that missed a deadline */
	struct mori_rank_set dropped; /* lost peers with a timed command that did not take effect */
	uint64_t abandoned[MORI_MAX_RANKS]; /* a kernel has given up on the lower tickets */
	uint64_t replies[MORI_CELLS];
};

/* It follows the heap in device memory, so no atomic crosses PCIe. */
struct mori_port {
	MORI_GLOBAL struct mori_peer_status *status;
	MORI_GLOBAL struct mori_tasks *tasks; /* NULL on the CPU, and with IBGDA */
	MORI_GLOBAL struct mori_ring *ring;   /* NULL with IBGDA */
	struct mori_ibgda_port ibgda;
	struct mori_rank_set connected; /* the peers on other nodes that can be reached */
	uint64_t full_timeout;		/* for a full ring, in ticks of mori_clock() */
	uint64_t expiry;	 /* ticks after which a timed command that was taken cannot land */
	uint64_t cells, scratch; /* heap offsets */
	uint64_t tickets;
	uint64_t known_taken; /* a recent copy of the ring's taken */
	uint64_t next_task;   /* the next task for a waiting kernel to claim */
	uint64_t last_keepalive;
	uint64_t locks[MORI_CELLS];
	uint64_t task_claims[MORI_TASK_SLOTS]; /* n + 1, once task n is claimed */
	/* Indexed by the sender, which changes its entry while it is blocked. */
	uint64_t keepalives[MORI_MAX_RANKS];
};

#endif
