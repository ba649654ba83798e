/* How kernels hand work for other nodes to their rank's proxy, a thread on the host. */
#ifndef MORI_KERNELS_COMM_RING_ARGS_H
#define MORI_KERNELS_COMM_RING_ARGS_H

#include "kernels/comm/tasks_args.h"

#define MORI_RING_SLOTS 32768
/* A cell is a lock, a slot for an atomic's old value, and a registered bounce buffer. */
#define MORI_RING_CELLS 128
#define MORI_CELL_BYTES 65536
#define MORI_REDUCE_SCRATCH_BYTES (8 << 20)
/* For one node's sums in one call of all-reduce. They take up to twice the bytes of the input. */
#define MORI_REDUCE_ROOM(nodes) (MORI_REDUCE_SCRATCH_BYTES / 2 / (nodes) / 512 * 512)

/* From MORI_RING_FLUSH on, the peer's proxy applies the op once earlier puts are visible. */
enum mori_ring_op {
	MORI_RING_PUT,
	MORI_RING_GET,
	MORI_RING_FLUSH,
	MORI_RING_SIGNAL,
	MORI_RING_ATOMIC,	/* plus an enum mori_op */
	MORI_RING_SUSPEND = 15, /* see mori_channel_suspend() */
	MORI_RING_OP_MASK = 15,
	/* For a signal: it orders no data, and overtakes queued commands. */
	MORI_RING_URGENT = 64,
	/* The command takes effect by the job's timeout or never; then the peer is lost. */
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
	/* Written last: the ticket plus 1 in the high half, then the peer, the cell and the op. */
	uint64_t tag;
};

MORI_ANYWHERE uint64_t mori_ring_tag(uint64_t ticket, uint32_t op, uint32_t peer, uint32_t cell)
{
	return (ticket + 1) << 32 | peer << 16 | cell << 8 | op;
}

/* In pinned host memory. Ticket t has the slot t % MORI_RING_SLOTS. */
struct mori_ring {
	uint64_t taken; /* the slots of lower tickets are free */
	uint64_t padding[15];
	uint64_t doorbell; /* for mori_wake_host() */
	uint64_t doorbell_padding[15];
	/* Every lower ticket has taken effect, or is urgent, or its peer is lost or suspended. */
	uint64_t done;
	uint64_t slowest; /* the peer that done waits for */
	uint64_t more_padding[14];
	struct mori_rank_set lost; /* peers whose connection has failed; set after the next three */
	struct mori_rank_set closed;  /* lost peers that closed or reset the connection */
	struct mori_rank_set late;    /* lost peers that missed a deadline */
	struct mori_rank_set dropped; /* lost peers with a timed command that did not take effect */
	uint64_t abandoned[MORI_MAX_RANKS]; /* a kernel has given up on the lower tickets */
	uint64_t peer_done[MORI_MAX_RANKS]; /* like done, for one peer; stops if the peer is lost */
	uint64_t replies[MORI_RING_CELLS];
	struct mori_ring_command commands[MORI_RING_SLOTS];
};

/* The ring's state for kernels. It follows the heap in device memory, so no atomic crosses PCIe. */
struct mori_ring_port {
	MORI_GLOBAL struct mori_ring *ring;
	MORI_GLOBAL struct mori_tasks *tasks; /* NULL on the CPU */
	struct mori_rank_set connected;	      /* the peers that the proxy can reach */
	uint64_t full_timeout;		      /* for a full ring, in ticks of mori_clock() */
	uint64_t expiry;	 /* ticks after which a timed command that was taken cannot land */
	uint64_t cells, scratch; /* heap offsets */
	uint64_t tickets;
	uint64_t known_taken; /* a recent copy of the ring's taken */
	uint64_t next_task;   /* the next task for a waiting kernel to claim */
	uint64_t last_keepalive;
	uint64_t locks[MORI_RING_CELLS];
	uint64_t task_claims[MORI_TASK_SLOTS]; /* n + 1, once task n is claimed */
	/* Indexed by the sender, which changes its entry while it is blocked. */
	uint64_t keepalives[MORI_MAX_RANKS];
};

#endif
