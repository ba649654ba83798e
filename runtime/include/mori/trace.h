/*
 * Tracing: what kernels, the proxy, the IO engine and the application did, and when, as one file
 * of Trace Event JSON for Perfetto. It is switched on and off at run time, in captured graphs too.
 *
 * Errors and growing structs are as in <mori/shmem.h>. Naming phases and recording events is for
 * any thread; the other calls count as calls on the symmetric memory that is traced.
 */
#ifndef MORI_TRACE_H
#define MORI_TRACE_H

#include <mori/shmem.h>

#ifdef __cplusplus
extern "C" {
#endif

struct mori_ep;
struct mori_io_engine;
struct mori_trace;

/* Events go to rings, which keep the latest. Sizes are rounded up to a power of two. */
struct mori_trace_config {
	size_t size;
	int wave_events; /* in each wave's ring; default: MORI_TRACE_EVENTS, else 1024 */
	int waves;	 /* of a launch that have a ring; default: all of the default grid */
	int host_events; /* for all threads together; default: 262144 */
	int reserved;
};

enum mori_trace_kind {
	MORI_TRACE_BEGIN,
	MORI_TRACE_END,
	MORI_TRACE_INSTANT,
};

/* What a file holds, and what it lacks. */
struct mori_trace_totals {
	size_t size;
	uint64_t events;      /* that were written; a span is two */
	uint64_t unpaired;    /* begins without an end, and ends without a begin */
	uint64_t overwritten; /* in rings that wrapped */
};

/**
 * mori_trace_open() - create a trace, which does not record until it is started
 *
 * The trace covers the kernels, EP handles and proxy of shmem, which may be NULL. If shmem already
 * has a trace, that trace is returned and config is not used. config may be NULL. Release the trace
 * with mori_trace_close().
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_trace_open(struct mori_shmem *shmem, const struct mori_trace_config *config,
			     struct mori_trace **out);

/**
 * mori_trace_close() - release a reference to a trace
 *
 * It does not stop recording, and may come before or after the end of the traced objects. trace may
 * be NULL.
 */
MORI_API void mori_trace_close(struct mori_trace *trace);

/**
 * mori_trace_add_io() - add an IO engine to a trace
 *
 * An engine has one trace at a time, so this replaces any earlier trace. Returns 0 or -EINVAL.
 */
MORI_API int mori_trace_add_io(struct mori_trace *trace, struct mori_io_engine *engine);

/**
 * mori_trace_start() - start recording, from the next kernel on
 *
 * The call allocates device memory, so make it outside a graph capture. Returns 0 or a negative
 * errno.
 */
MORI_API int mori_trace_start(struct mori_trace *trace);

/**
 * mori_trace_stop() - stop recording, and keep the events so far
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_trace_stop(struct mori_trace *trace);

/**
 * mori_trace_clear() - discard the events so far
 *
 * The traced streams must be idle. Returns 0 or a negative errno.
 */
MORI_API int mori_trace_clear(struct mori_trace *trace);

/**
 * mori_trace_name_phase() - get the number of one of the application's phases, by name
 *
 * The number serves both host threads and kernels. A name has 1 to 200 bytes, and always gives the
 * same number. Any thread may call it.
 *
 * Returns 0, -EINVAL, -ENOMEM, or -ENOSPC beyond 1024 names.
 */
MORI_API int mori_trace_name_phase(struct mori_trace *trace, const char *name, int *phase);

/**
 * mori_trace_record() - record an event of the calling thread
 *
 * Does nothing if trace is NULL or stopped. Any thread may call it.
 */
MORI_API void mori_trace_record(struct mori_trace *trace, int phase, enum mori_trace_kind kind);

/**
 * mori_trace_write() - write the events of all ranks to one file
 *
 * Collective, with the traced streams idle. Only rank 0's path is used. An existing file is
 * replaced only by a complete one. totals receives the counts over all ranks, and may be NULL.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_trace_write(struct mori_trace *trace, const char *path,
			      struct mori_trace_totals *totals);

/**
 * mori_trace_write_own() - write this rank's events to a file
 *
 * It is not collective, so it works after other ranks have died. Otherwise it is like
 * mori_trace_write().
 */
MORI_API int mori_trace_write_own(struct mori_trace *trace, const char *path,
				  struct mori_trace_totals *totals);

/*
 * The kernels' own buffers. An event is two words: the device's clock, or 0 if the place is unused,
 * and wave << 16 | phase << 2 | kind. "Wave" 0xff00 + p holds the waits for rank p.
 */
struct mori_trace_rings {
	size_t size;
	int rings, ring_events;
	uint64_t *events; /* on the device: [rings][ring_events][2] */
	uint64_t *counts; /* on the device: [rings]; the next event goes to count % ring_events */
};

/**
 * mori_trace_get_rings() - get the device buffer in which kernels record their events
 *
 * ep selects an EP handle's buffer. NULL selects that of all-reduce, barriers and the application's
 * kernels. The buffer lasts until mori_shmem_finalize().
 *
 * Returns 0, -EINVAL, or -ENODATA if the trace has never been started.
 */
MORI_API int mori_trace_get_rings(struct mori_trace *trace, const struct mori_ep *ep,
				  struct mori_trace_rings *rings);

/**
 * mori_trace_clock_hz() - get the rate of the clock in a device's events
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_trace_clock_hz(enum mori_device_kind kind, int index, double *hz);

struct mori_trace_export_args {
	size_t size;
	const uint64_t *events; /* on the host: [count][2], in any order */
	size_t count;
	double clock_hz;
	const char *const *names; /* by phase, NULL where unknown; default: the library's own */
	int name_count;
	int keep_unpaired; /* if not 0, they are counted and written all the same */
};

/**
 * mori_trace_export() - write a raw buffer of kernel events as a trace file
 *
 * With no events, it writes no file and succeeds. totals may be NULL. Returns 0 or a negative
 * errno.
 */
MORI_API int mori_trace_export(const struct mori_trace_export_args *args, const char *path,
			       struct mori_trace_totals *totals);

#ifdef __cplusplus
}
#endif

#endif
