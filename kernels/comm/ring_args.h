/* How kernels hand work for other nodes to their rank's proxy, a thread on the host. */
#ifndef MORI_KERNELS_COMM_RING_ARGS_H
#define MORI_KERNELS_COMM_RING_ARGS_H

#include "kernels/comm/port.h"

#define MORI_RING_SLOTS 32768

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
	struct mori_peer_status status;
	uint64_t peer_done[MORI_MAX_RANKS]; /* like done, for one peer; stops if the peer is lost */
	struct mori_ring_command commands[MORI_RING_SLOTS];
};

#endif
