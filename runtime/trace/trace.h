/* Tracing's internal interface. */
#ifndef MORI_TRACE_TRACE_H
#define MORI_TRACE_TRACE_H

#include <mori/trace.h>
#include <pthread.h>
#include <stdatomic.h>

#include "kernels/comm/trace_args.h"
#include "runtime/trace/timer.h"

#define MORI_TRACE_MAX_NAMES 1024

/* An event of a host thread. */
struct mori_trace_note {
	int64_t time;	  /* on mori_now()'s clock */
	int64_t duration; /* of a span; -1 for a mark */
	uint64_t amount;
	int32_t thread, peer;
	uint16_t slot, mark;
};

/* The kernels of one link, which run one after the other, and so can share rings. */
struct mori_trace_source {
	struct mori_trace_source *next;
	struct mori_sync *sync; /* holds the trace pointer; NULL once the handle is gone */
	struct mori_trace_buffer *buffer, header; /* on the device, and a copy */
};

struct mori_trace {
	atomic_int references;
	atomic_bool on;
	struct mori_trace_config config;

	struct mori_shmem *shmem; /* NULL if there is none, or once it has ended */
	int rank, ranks;
	struct mori_timer timer;
	struct mori_clock_reading first_reading;
	char *path; /* from MORI_TRACE_FILE: written when the shmem or the engine ends */

	pthread_mutex_t lock; /* guards the fields below */
	struct mori_trace_note *notes;
	uint64_t note_count; /* including overwritten notes */
	char *names[MORI_TRACE_MAX_NAMES];
	int name_count;
};

/** mori_trace_active() - the trace in @place if it is recording, or NULL; for any thread */
static inline struct mori_trace *mori_trace_active(struct mori_trace *const *place)
{
	struct mori_trace *trace = __atomic_load_n(place, __ATOMIC_ACQUIRE);

	return trace && atomic_load_explicit(&trace->on, memory_order_relaxed) ? trace : NULL;
}

/**
 * mori_trace_span() - something that took from @started until now; such spans may overlap
 * @trace: may be NULL
 * @peer: a rank, or -1
 * @amount: bytes or commands, as the phase has it
 */
void mori_trace_span(struct mori_trace *trace, enum mori_trace_slot slot, int64_t started, int peer,
		     uint64_t amount);

/** mori_trace_hold() - one more reference, for mori_trace_close() to drop */
struct mori_trace *mori_trace_hold(struct mori_trace *trace);

/** mori_trace_from_environment() - a started trace if MORI_TRACE_FILE is set, else NULL */
int mori_trace_from_environment(struct mori_shmem *shmem, struct mori_trace **out);

/** mori_trace_write_at_end() - write the trace if MORI_TRACE_FILE is set; accepts NULL */
void mori_trace_write_at_end(struct mori_trace *trace);

/* sources.c: a shmem keeps a source for each link, whether or not it is traced yet. */
int mori_trace_add_link(struct mori_shmem *shmem, const struct mori_link *link);
void mori_trace_remove_link(struct mori_shmem *shmem, const struct mori_link *link);
/** mori_trace_attach_shmem() - the last step of mori_shmem_init(); reads MORI_TRACE_FILE */
int mori_trace_attach_shmem(struct mori_shmem *shmem);
void mori_trace_detach_shmem(struct mori_shmem *shmem);
int mori_trace_switch_sources(struct mori_trace *trace, bool on);
int mori_trace_clear_sources(struct mori_trace *trace);

#endif
