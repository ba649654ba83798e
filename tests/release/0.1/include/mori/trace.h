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
 * mori_trace_open() - a trace that is not yet recording
 * @shmem: whose kernels, dispatch and combine handles and proxy to trace, or NULL for none.
 *         If it has a trace already, that is given again, and @config is not used.
 * @config: may be NULL
 */
MORI_API int mori_trace_open(struct mori_shmem *shmem, const struct mori_trace_config *config,
			     struct mori_trace **out);

/** mori_trace_close() - before or after what it traces has ended; it does not stop; accepts NULL */
MORI_API void mori_trace_close(struct mori_trace *trace);

/** mori_trace_add_io() - trace an engine too; an engine takes one trace at a time */
MORI_API int mori_trace_add_io(struct mori_trace *trace, struct mori_io_engine *engine);

/** mori_trace_start() - record, from the next kernel on; it allocates, so not during a capture */
MORI_API int mori_trace_start(struct mori_trace *trace);
MORI_API int mori_trace_stop(struct mori_trace *trace);

/** mori_trace_clear() - forget the events so far, once the traced streams are idle */
MORI_API int mori_trace_clear(struct mori_trace *trace);

/** mori_trace_name_phase() - the number of the application's phase @name, for host and kernels */
MORI_API int mori_trace_name_phase(struct mori_trace *trace, const char *name, int *phase);

/** mori_trace_record() - an event of the calling thread; nothing if @trace is NULL or stopped */
MORI_API void mori_trace_record(struct mori_trace *trace, int phase, enum mori_trace_kind kind);

/**
 * mori_trace_write() - collective, once the traced streams are idle: one file for all ranks
 * @path: rank 0 writes it, and replaces an old file only with a whole one; the others' is not used
 * @totals: over all ranks; may be NULL
 */
MORI_API int mori_trace_write(struct mori_trace *trace, const char *path,
			      struct mori_trace_totals *totals);

/** mori_trace_write_own() - the same for this rank alone, which works after others have died */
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
 * mori_trace_get_rings() - the buffer of a trace that has been started; it lasts as the shmem does
 * @ep: whose buffer is wanted; NULL for that of all-reduce, barriers and the application's kernels
 */
MORI_API int mori_trace_get_rings(struct mori_trace *trace, const struct mori_ep *ep,
				  struct mori_trace_rings *rings);

/** mori_trace_clock_hz() - the rate of the clock in a device's events */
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

/** mori_trace_export() - write such a buffer; with no events, there is no file and no error */
MORI_API int mori_trace_export(const struct mori_trace_export_args *args, const char *path,
			       struct mori_trace_totals *totals);

#ifdef __cplusplus
}
#endif

#endif
