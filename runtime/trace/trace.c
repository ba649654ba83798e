/* A trace's life, and the events of the host's threads. */
#include "runtime/trace/trace.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/shmem/shmem.h"
#include "runtime/shmem/sized.h"

#define DEFAULT_WAVE_EVENTS 1024
#define DEFAULT_HOST_EVENTS (1 << 18)
#define MAX_EVENTS (1 << 24)
#define MIN_EVENTS 16
/* A CPU's default grid is one block, and a larger one costs it next to no memory. */
#define MIN_DEFAULT_WAVES 16
#define LONGEST_NAME 200

static_assert((int)MORI_TRACE_INSTANT == MORI_MARK_INSTANT, "the kernels take the public values");

static int resolve_size(const char *name, int *events, long fallback)
{
	if (mori_check_range(name, *events, 0, MAX_EVENTS))
		return -EINVAL;
	fallback = *events ? *events : fallback;
	for (*events = MIN_EVENTS; *events < fallback;)
		*events *= 2;
	return 0;
}

static int resolve_config(struct mori_trace_config *config, const struct mori_shmem *shmem)
{
	long fallback = DEFAULT_WAVE_EVENTS;
	int err = mori_env_long("MORI_TRACE_EVENTS", 1, MAX_EVENTS, &fallback);

	if (!err)
		err = resolve_size("wave_events", &config->wave_events, fallback);
	if (!err)
		err = resolve_size("host_events", &config->host_events, DEFAULT_HOST_EVENTS);
	if (!err)
		err = mori_check_range("waves", config->waves, 0, MORI_TRACE_PEER_TRACK);
	if (!err && config->reserved)
		err = mori_log_error(EINVAL, "reserved is %d; expected 0", config->reserved);
	if (!err && !config->waves && shmem) {
		const struct mori_gpu_info *info = mori_gpu_info(shmem->gpu);

		config->waves = MAX(MIN_DEFAULT_WAVES, mori_shmem_default_blocks(shmem) *
							       info->max_threads / info->lanes);
	}
	return err;
}

struct mori_trace *mori_trace_hold(struct mori_trace *trace)
{
	atomic_fetch_add(&trace->references, 1);
	return trace;
}

int mori_trace_open(struct mori_shmem *shmem, const struct mori_trace_config *given,
		    struct mori_trace **out)
{
	struct mori_trace_config config = { 0 };
	struct mori_trace *trace;
	int err = given ? MORI_SIZED_READ(mori_trace_config, reserved, &config, given) : 0;

	if (!err)
		err = out ? resolve_config(&config, shmem) : mori_log_error(EINVAL, "out is NULL");
	if (err)
		return err;
	if (shmem && shmem->trace) {
		*out = mori_trace_hold(shmem->trace);
		return 0;
	}
	trace = calloc(1, sizeof(*trace));
	if (trace)
		trace->notes = calloc(config.host_events, sizeof(*trace->notes));
	if (!trace || !trace->notes) {
		free(trace);
		return mori_log_errno(ENOMEM, "open a trace");
	}
	pthread_mutex_init(&trace->lock, NULL);
	trace->config = config;
	trace->shmem = shmem;
	trace->rank = shmem ? shmem->rank : 0;
	trace->ranks = shmem ? shmem->ranks : 1;
	*out = mori_trace_hold(trace);
	if (shmem)
		__atomic_store_n(&shmem->trace, mori_trace_hold(trace), __ATOMIC_RELEASE);
	return 0;
}

void mori_trace_close(struct mori_trace *trace)
{
	if (!trace || atomic_fetch_sub(&trace->references, 1) > 1)
		return;
	for (int i = 0; i < trace->name_count; i++)
		free(trace->names[i]);
	pthread_mutex_destroy(&trace->lock);
	free(trace->notes);
	free(trace->path);
	free(trace);
}

static int switch_to(struct mori_trace *trace, bool on)
{
	int err;

	if (!trace)
		return mori_log_error(EINVAL, "the trace is NULL");
	err = trace->shmem ? mori_trace_switch_sources(trace, on) : 0;
	if (err && on)
		mori_trace_switch_sources(trace, false);
	atomic_store(&trace->on, on && !err);
	return err;
}

int mori_trace_start(struct mori_trace *trace)
{
	return switch_to(trace, true);
}

int mori_trace_stop(struct mori_trace *trace)
{
	return switch_to(trace, false);
}

int mori_trace_clear(struct mori_trace *trace)
{
	if (!trace)
		return mori_log_error(EINVAL, "the trace is NULL");
	pthread_mutex_lock(&trace->lock);
	trace->note_count = 0;
	pthread_mutex_unlock(&trace->lock);
	return trace->shmem ? mori_trace_clear_sources(trace) : 0;
}

static int find_or_add_name(struct mori_trace *trace, const char *name)
{
	for (int i = 0; i < trace->name_count; i++)
		if (mori_same(trace->names[i], name))
			return i;
	if (trace->name_count == MORI_TRACE_MAX_NAMES)
		return mori_log_error(ENOSPC, "a trace has room for %d named phases",
				      MORI_TRACE_MAX_NAMES);
	trace->names[trace->name_count] = strdup(name);
	return trace->names[trace->name_count] ? trace->name_count++
					       : mori_log_errno(ENOMEM, "name a phase");
}

int mori_trace_name_phase(struct mori_trace *trace, const char *name, int *phase)
{
	int index;

	if (!trace || !phase || !name || !*name || strlen(name) > LONGEST_NAME)
		return mori_log_error(
			EINVAL,
			"a phase needs a trace, a name of 1 to %d bytes, and a place for its number",
			LONGEST_NAME);
	pthread_mutex_lock(&trace->lock);
	index = find_or_add_name(trace, name);
	pthread_mutex_unlock(&trace->lock);
	if (index < 0)
		return index;
	*phase = MORI_TRACE_FIRST_NAMED + index;
	return 0;
}

static void add_note(struct mori_trace *trace, struct mori_trace_note note)
{
	static _Thread_local pid_t thread;

	if (!thread)
		thread = gettid();
	note.thread = thread;
	pthread_mutex_lock(&trace->lock);
	trace->notes[trace->note_count++ % trace->config.host_events] = note;
	pthread_mutex_unlock(&trace->lock);
}

void mori_trace_record(struct mori_trace *trace, int phase, enum mori_trace_kind kind)
{
	if (mori_trace_active(&trace) && (unsigned)phase < MORI_TRACE_SLOTS &&
	    (unsigned)kind <= MORI_TRACE_INSTANT)
		add_note(trace, (struct mori_trace_note){ mori_now(), -1, .peer = -1, .slot = phase,
							  .mark = kind });
}

void mori_trace_span(struct mori_trace *trace, enum mori_trace_slot slot, int64_t started, int peer,
		     uint64_t amount)
{
	if (trace)
		add_note(trace, (struct mori_trace_note){ started, mori_now() - started, amount,
							  .peer = peer, .slot = slot });
}

int mori_trace_from_environment(struct mori_shmem *shmem, struct mori_trace **out)
{
	const char *path = mori_env_text("MORI_TRACE_FILE");
	struct mori_trace *trace = NULL;
	int err = path ? mori_trace_open(shmem, NULL, &trace) : 0;

	*out = NULL;
	if (err || !trace)
		return err;
	trace->path = strdup(path);
	err = trace->path ? mori_trace_start(trace) : mori_log_errno(ENOMEM, "open a trace");
	if (err)
		mori_trace_close(trace);
	else
		*out = trace;
	return err;
}

void mori_trace_write_at_end(struct mori_trace *trace)
{
	uint32_t suffix = 0;
	int length;
	char *path;

	if (!trace || !trace->path)
		return;
	if (trace->shmem && !mori_bootstrap_ended(trace->shmem->bootstrap) &&
	    (!mori_trace_write(trace, trace->path, NULL) ||
	     !mori_bootstrap_ended(trace->shmem->bootstrap)))
		return;
	/* Engines, and ranks whose bootstrap has ended, each write their own file. */
	mori_random(&suffix, sizeof(suffix));
	length = trace->shmem ? asprintf(&path, "%s.rank%d", trace->path, trace->rank)
			      : asprintf(&path, "%s.io-%d-%08x", trace->path, getpid(), suffix);
	if (length < 0) {
		mori_log_failure(ENOMEM, "write %s", trace->path);
		return;
	}
	mori_trace_write_own(trace, path, NULL);
	free(path);
}

int mori_trace_clock_hz(enum mori_device_kind kind, int index, double *hz)
{
	struct mori_gpu *gpu;
	int count,
		err = hz ? mori_device_find(&kind, &count) : mori_log_error(EINVAL, "hz is NULL");

	if (!err)
		err = mori_gpu_open(kind, index, &gpu);
	if (err)
		return err;
	*hz = mori_gpu_info(gpu)->clock_hz;
	mori_gpu_close(gpu);
	return 0;
}
