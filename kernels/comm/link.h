/* Shared by host and kernels: how a rank reaches its peers, and how it reports faults. */
#ifndef MORI_KERNELS_COMM_LINK_H
#define MORI_KERNELS_COMM_LINK_H

#include <stdbool.h>
#include <stdint.h>

#include "kernels/comm/rank_set.h"
#include "kernels/device/program.h"

/* A pointer that is declared global compiles to faster instructions than a generic pointer. */
#if (defined(__AMDGCN__) || defined(__NVPTX__)) && !defined(__CUDACC__)
#define MORI_GLOBAL __attribute__((address_space(1)))
#else
#define MORI_GLOBAL
#endif

/* How the elements of a row are stored. */
enum mori_row_format {
	MORI_FORMAT_F32,
	MORI_FORMAT_BF16,
	MORI_FORMAT_F16,
	MORI_FORMAT_FP8,
	MORI_FORMATS,
};

enum mori_fault_code {
	MORI_FAULT_NONE,
	MORI_FAULT_TIMEOUT,
	MORI_FAULT_OVERFLOW,
	MORI_FAULT_MISMATCH,
	MORI_FAULT_TOKENS,
	MORI_FAULT_ADDRESS,
	MORI_FAULT_ARGUMENT,
	MORI_FAULT_SHORT_INPUT,
	MORI_FAULT_LOST,
	MORI_FAULT_MASKED,
};

enum mori_phase {
	MORI_PHASE_WAIT,
	MORI_PHASE_ACCESS,
	MORI_PHASE_BARRIER,
	MORI_PHASE_REDUCE_START,
	MORI_PHASE_REDUCE_END,
	MORI_PHASE_DISPATCH_COUNTS,
	MORI_PHASE_DISPATCH_ROWS,
	MORI_PHASE_COMBINE_ROOM,
	MORI_PHASE_COMBINE_ROWS,
	MORI_PHASE_COMBINE_READERS,
	MORI_PHASE_EXPERT_LAYOUT,
	MORI_PHASE_COMBINE_SUMS,
	MORI_PHASE_NETWORK,
	MORI_PHASE_PROXY,
	MORI_PHASES,
};

/* In a mismatch, these bits of expected and seen say whether a call needs a gradient. */
#define MORI_DISPATCH_GRADIENT_BIT (1u << 25)
#define MORI_COMBINE_GRADIENT_BIT (1u << 31)

struct mori_fault {
	uint32_t code, phase;
	int32_t finder; /* the rank that found the fault: this rank, or a peer that sent a notice */
	int32_t peer;	/* the rank (or expert) that it is about, or -1 */
	uint64_t expected, seen;
};

/* In pinned host memory, so that the host reads it without waiting for the device. */
struct mori_fault_report {
	uint64_t filled; /* set last */
	struct mori_fault fault;
	uint64_t bad_ids;
	uint64_t network;	      /* for the host: its struct mori_network, or 0 on one node */
	struct mori_rank_set missing; /* the ranks that the fault is about */
	struct mori_rank_set masked;  /* by this rank */
	struct mori_rank_set ended; /* from the host: ranks whose process has ended, on any node */
};

/* The start of every collective object's area of the heap. */
struct mori_sync {
	uint32_t failed;	 /* sticky; it also aborts every other wait of this rank */
	uint32_t sent, finished; /* blocks of the running kernel that are past each point */
	uint64_t notice;	 /* a peer's fault: see mori_fail() */
	MORI_GLOBAL struct mori_trace_buffer *trace; /* NULL while tracing is off */
	uint64_t unused[12];
};

/*
 * A remote address is a rank and an offset in its heap. peers[rank] is where that heap is mapped;
 * NULL is kept for a peer that is reached through the network.
 */
struct mori_link {
	MORI_GLOBAL char *heap;
	MORI_GLOBAL char *MORI_GLOBAL *peers;
	MORI_GLOBAL struct mori_fault_report *report;
	uint64_t sync;	  /* offset of the struct mori_sync */
	uint64_t timeout; /* in ticks of mori_clock() */
	uint64_t port;	  /* offset of the struct mori_port; 0 if all ranks are on one node */
	uint32_t rank, ranks;
	uint32_t node_ranks; /* rank r is on node r / node_ranks */
};

#endif
