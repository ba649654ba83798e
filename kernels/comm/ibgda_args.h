/* Shared by host and kernels: the NIC's own queues, as kernels drive them. See ibgda.h. */
#ifndef MORI_KERNELS_COMM_IBGDA_ARGS_H
#define MORI_KERNELS_COMM_IBGDA_ARGS_H

#include "kernels/comm/link.h"

#define MORI_IBGDA_MAX_DATA_QPS 8
/* One post has up to 16 requests. Above the most, the NIC's 16-bit counter is ambiguous. */
#define MORI_IBGDA_MIN_DEPTH 16
#define MORI_IBGDA_MAX_DEPTH 32768
/* Tickets have 32 bits, and begin just below their wrap, so that every long job passes it. */
#define MORI_IBGDA_FIRST_TICKET 0xffff0000u

/* A peer's QPs. Signals and atomics take the first data QP. */
enum {
	MORI_IBGDA_CONTROL_QP,
	MORI_IBGDA_DATA_QP,
};

/* Where a QP's queues are. Ticket t has entry t % depth of both, since every request completes. */
struct mori_ibgda_queue {
	MORI_GLOBAL char *wqes, *cqes;	/* in pinned host memory */
	MORI_GLOBAL uint64_t *record;	/* the doorbell record, there too */
	MORI_GLOBAL uint64_t *doorbell; /* the NIC's register */
	uint32_t number, depth;
};

struct mori_ibgda_qp {
	struct mori_ibgda_queue queue;
	uint64_t admitted;  /* the requests that have asked for room */
	uint64_t posting;   /* the next ticket in the high half, and the threads that are writing */
	uint64_t completed; /* all lower tickets were found complete */
};

struct mori_ibgda_peer {
	uint64_t heap; /* its address there */
	uint32_t rkey;
	uint32_t data_qps;	   /* 0 if the peer cannot be reached */
	uint64_t bytes, got_bytes; /* of all puts and gets, and of the gets */
	uint64_t ordered_bytes;	   /* bytes at the last signal */
	uint64_t is_slow;	   /* then only the first data QP is used */
	uint64_t has_failed, is_suspended;
	uint64_t finished, flushed; /* counts of blocking calls */
	struct mori_ibgda_qp qps[MORI_IBGDA_DATA_QP + MORI_IBGDA_MAX_DATA_QPS];
};

struct mori_ibgda_port {
	MORI_GLOBAL struct mori_ibgda_peer
		*peers; /* by rank, in device memory; NULL for the proxy */
	MORI_GLOBAL uint64_t
		*stalls; /* by rank: ticks since its oldest request began to be awaited */
	MORI_GLOBAL uint64_t *sink;    /* takes what a flush reads */
	uint64_t spare;		       /* the heap offset of a word that only flushes use */
	uint32_t heap_lkey, host_lkey; /* the second is for the sink and the cells' replies */
	uint32_t stripe_shift;
};

#endif
