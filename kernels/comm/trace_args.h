/* What host and kernels share about tracing: the phases, the events and their buffer. */
#ifndef MORI_KERNELS_COMM_TRACE_ARGS_H
#define MORI_KERNELS_COMM_TRACE_ARGS_H

#include "kernels/comm/link.h"

/* clang-format off */
#define MORI_TRACE_PHASES(X) \
	X(DISPATCH, "dispatch") \
	X(DISPATCH_COUNT, "dispatch: count tokens") \
	X(DISPATCH_EXCHANGE, "dispatch: exchange counts") \
	X(DISPATCH_COPY, "dispatch: copy rows") \
	X(DISPATCH_ARRIVE, "dispatch: release rows") \
	X(DISPATCH_RECEIVE, "dispatch: await rows") \
	X(DISPATCH_FORWARD, "dispatch: forward in node") \
	X(DISPATCH_PACK, "dispatch: pack rows") \
	X(COMBINE, "combine") \
	X(COMBINE_PUSH, "combine: offer rows") \
	X(COMBINE_RECEIVE, "combine: await rows") \
	X(COMBINE_SUM, "combine: sum rows") \
	X(COMBINE_FINISH, "combine: finish") \
	X(COMBINE_NODE_SUM, "combine: sum in node") \
	X(COMBINE_SEND, "combine: send to nodes") \
	X(REDUCE, "all-reduce") \
	X(PEER_MASKED, "rank masked") \
	X(PROXY_POST, "proxy: post") \
	X(PROXY_FLIGHT, "proxy: in flight") \
	X(PROXY_FLUSH, "proxy: flush") \
	X(IO_WRITE, "io: write") \
	X(IO_READ, "io: read") \
	X(IO_FAILED, "io: transfer failed") \
	X(IO_PATH_FAILED, "io: path failed")
/* clang-format on */

enum mori_trace_slot {
	MORI_TRACE_NO_STEP,
#define MORI_TRACE_SLOT(name, text) MORI_TRACE_##name,
	MORI_TRACE_PHASES(MORI_TRACE_SLOT)
#undef MORI_TRACE_SLOT
	MORI_TRACE_WAIT = 512, /* plus an enum mori_phase */
	MORI_TRACE_FIRST_NAMED = 1024,
	MORI_TRACE_SLOTS = 1 << 14
};

/* The same values as enum mori_trace_kind in <mori/trace.h>. */
enum mori_mark {
	MORI_MARK_BEGIN,
	MORI_MARK_END,
	MORI_MARK_INSTANT
};

/* A track is a wave of a rank's launch or, from this number on, a peer that it waits for. */
#define MORI_TRACE_PEER_TRACK 0xff00u
#define MORI_TRACE_TRACKS (1u << 17)

struct mori_trace_event {
	uint64_t time; /* of mori_clock(); 0 if the entry is unused */
	uint64_t what; /* track << 16 | slot << 2 | mark */
};

/* A ring for each wave, and after them one for each peer. */
struct mori_trace_buffer {
	MORI_GLOBAL struct mori_trace_event *events;
	MORI_GLOBAL uint64_t *counts; /* of all events that each ring was ever given */
	uint32_t waves;
	uint32_t room;	       /* in a ring: a power of two */
	uint32_t waves_wanted; /* by a launch that had more waves than rings */
	uint32_t unused;
};

struct mori_timer_launch {
	MORI_GLOBAL uint64_t *shown; /* where to keep storing the clock, or NULL */
	uint64_t ticks;
};

#endif
