/* How kernels hand work for other nodes to their rank's proxy, a thread on the host. */
#ifndef MORI_KERNELS_COMM_RING_ARGS_H
#define MORI_KERNELS_COMM_RING_ARGS_H

#include "kernels/comm/tasks_args.h"

#define MORI_RING_SLOTS 32768
/* A cell is a lock, a place for an atomic's old value, and a stretch of registered memory. */
#define MORI_RING_CELLS 128
#define MORI_CELL_BYTES 65536
#define MORI_REDUCE_SCRATCH_BYTES (8 << 20)
/* For one node's sums in one call of all-reduce. They take up to twice the bytes of the input. */
#define MORI_REDUCE_ROOM(nodes) (MORI_REDUCE_SCRATCH_BYTES / 2 / (nodes) / 512 * 512)

/* Those from MORI_RING_FLUSH on are done by the peer's proxy, once the puts before are visible. */
enum mori_ring_op {
	MORI_RING_PUT,
	MORI_RING_GET,
	MORI_RING_FLUSH,
	MORI_RING_SIGNAL,
	MORI_RING_ATOMIC, /* plus an enum mori_op */
	/*
	 * Nobody waits for the peer's commands so far, and they have no deadline, until it is given
	 * another. They keep their place, so that a peer that was only slow can be taken back.
	 */
	MORI_RING_SUSPEND = 15,
	MORI_RING_OP_MASK = 15,
	/* With a signal: it vouches for no data, and passes whatever waits. */
	MORI_RING_URGENT = 64,
	/* If it has not taken effect by the job's timeout, it never does, and the peer is lost. */
	MORI_RING_TIMED = 128,
};

/* Addresses are offsets in a heap. */
struct mori_ring_command {
	uint64_t remote;
	union {
		uint64_t local, value;
	};
	union {
		uint64_t bytes, expected;
	};
	/* Written last: the ticket plus 1 in the high half, then the cell, the peer and the op. */
	uint64_t tag;
};

/* In pinned host memory. Ticket t has the slot t % MORI_RING_SLOTS. */
struct mori_ring {
	uint64_t taken; /* the slots of lower tickets are free */
	uint64_t padding[15];
	/* Every command with a lower ticket has taken effect, or its peer is lost or suspended. */
	uint64_t done;
	uint64_t slowest; /* the peer that done waits for */
	uint64_t lost;	  /* a bit for each peer whose connection has failed */
	uint64_t late;	  /* those among them that missed a deadline */
	uint64_t dropped; /* those among them whose timed commands did not all take effect */
	uint64_t more_padding[11];
	uint64_t abandoned[MORI_MAX_RANKS]; /* set by a kernel: the peer is to be lost */
	uint64_t peer_done[MORI_MAX_RANKS]; /* as done, for one peer; it stops once that is lost */
	uint64_t replies[MORI_RING_CELLS];
	struct mori_ring_command commands[MORI_RING_SLOTS];
};

/* The kernels' end. It follows the heap in device memory, so that no atomic crosses the bus. */
struct mori_ring_port {
	MORI_GLOBAL struct mori_ring *ring;
	MORI_GLOBAL struct mori_tasks *tasks; /* NULL on the CPU */
	uint64_t connected;		      /* a bit for each peer that the proxy can reach */
	uint64_t patience;		      /* with a full ring, in ticks of mori_clock() */
	uint64_t expiry; /* likewise: a timed command cannot land this long after it was taken */
	uint64_t cells, scratch; /* heap offsets */
	uint64_t tickets;
	uint64_t known_taken; /* a recent copy of the ring's */
	uint64_t next_task;   /* that a waiting kernel tries to claim */
	uint64_t last_excuse;
	uint64_t locks[MORI_RING_CELLS];
	uint64_t task_claims[MORI_TASK_SLOTS]; /* n + 1, once task n is somebody's */
	/* Indexed by its writer, and changed when that rank is itself kept waiting. */
	uint64_t excuses[MORI_MAX_RANKS];
};

#endif
