/* The kernels' event buffers, which last as long as the shmem, and their on/off pointers. */
#include <stdlib.h>

#include "runtime/ep/ep.h"
#include "runtime/trace/trace.h"

static struct mori_sync *sync_of(const struct mori_link *link)
{
	return (struct mori_sync *)(link->heap + link->sync);
}

static struct mori_trace_source *source_with(const struct mori_shmem *shmem,
					     const struct mori_sync *sync)
{
	struct mori_trace_source *source = shmem->trace_sources;

	while (source && source->sync != sync)
		source = source->next;
	return source;
}

/* The header, the counts and the events are one allocation. */
static int reset_buffer(const struct mori_trace *trace, struct mori_trace_source *source)
{
	struct mori_gpu *gpu = trace->shmem->gpu;
	size_t rings = trace->config.waves + trace->ranks;
	size_t front = roundup(sizeof(source->header) + rings * sizeof(uint64_t), 256);
	size_t bytes = front + rings * trace->config.wave_events * sizeof(struct mori_trace_event);
	int err = source->buffer ? 0
				 : mori_gpu_alloc(gpu, MORI_GPU_MEMORY_DEVICE, bytes,
						  (void **)&source->buffer);

	if (err)
		return err;
	source->header = (struct mori_trace_buffer){
		.events = (struct mori_trace_event *)((char *)source->buffer + front),
		.counts = (uint64_t *)(source->buffer + 1),
		.waves = trace->config.waves,
		.room = trace->config.wave_events,
	};
	err = mori_gpu_fill(gpu, source->buffer, 0, bytes);
	return err ? err
		   : mori_gpu_copy(gpu, source->buffer, &source->header, sizeof(source->header));
}

static int switch_source(const struct mori_trace *trace, struct mori_trace_source *source, bool on)
{
	void *buffer;
	int err = on && !source->buffer ? reset_buffer(trace, source) : 0;

	buffer = on ? source->buffer : NULL;
	return err ? err
		   : mori_gpu_copy(trace->shmem->gpu, &source->sync->trace, &buffer,
				   sizeof(buffer));
}

static int read_first_clock(struct mori_trace *trace)
{
	int err = mori_timer_open(&trace->timer, trace->shmem->gpu);

	if (!err)
		err = mori_timer_read(&trace->timer, &trace->first_reading);
	if (err)
		mori_timer_close(&trace->timer);
	return err;
}

int mori_trace_switch_sources(struct mori_trace *trace, bool on)
{
	int err = on && !trace->timer.gpu ? read_first_clock(trace) : 0;

	for (struct mori_trace_source *source = trace->shmem->trace_sources; source && !err;
	     source = source->next)
		if (source->sync)
			err = switch_source(trace, source, on);
	return err;
}

int mori_trace_clear_sources(struct mori_trace *trace)
{
	int err = trace->timer.gpu ? mori_timer_read(&trace->timer, &trace->first_reading) : 0;

	for (struct mori_trace_source *source = trace->shmem->trace_sources; source && !err;
	     source = source->next)
		if (source->buffer)
			err = reset_buffer(trace, source);
	return err;
}

/* A new handle reuses the rings of a destroyed handle, whose events thus stay. */
int mori_trace_add_link(struct mori_shmem *shmem, const struct mori_link *link)
{
	struct mori_trace_source *source = source_with(shmem, NULL), **end = &shmem->trace_sources;

	if (!source) {
		while (*end)
			end = &(*end)->next;
		source = *end = calloc(1, sizeof(*source));
	}
	if (!source)
		return mori_log_errno(ENOMEM, "make a handle traceable");
	source->sync = sync_of(link);
	return mori_trace_active(&shmem->trace) ? switch_source(shmem->trace, source, true) : 0;
}

void mori_trace_remove_link(struct mori_shmem *shmem, const struct mori_link *link)
{
	struct mori_trace_source *source = link->heap ? source_with(shmem, sync_of(link)) : NULL;

	if (source)
		source->sync = NULL;
}

int mori_trace_attach_shmem(struct mori_shmem *shmem)
{
	struct mori_trace *trace = NULL;
	int err = mori_trace_add_link(shmem, &shmem->view.link);

	if (!err)
		err = mori_trace_from_environment(shmem, &trace);
	mori_trace_close(trace);
	return err;
}

void mori_trace_detach_shmem(struct mori_shmem *shmem)
{
	while (shmem->trace_sources) {
		struct mori_trace_source *source = shmem->trace_sources;

		shmem->trace_sources = source->next;
		mori_gpu_free(shmem->gpu, MORI_GPU_MEMORY_DEVICE, source->buffer);
		free(source);
	}
	if (!shmem->trace)
		return;
	mori_timer_close(&shmem->trace->timer);
	shmem->trace->shmem = NULL;
	mori_trace_close(shmem->trace);
}

int mori_trace_get_rings(struct mori_trace *trace, const struct mori_ep *ep,
			 struct mori_trace_rings *rings)
{
	const struct mori_trace_source *source;
	struct mori_trace_rings ours = { 0 };

	if (!trace || !trace->shmem || (ep && ep->shmem != trace->shmem))
		return mori_log_error(
			EINVAL, "the trace is not one of symmetric memory that has this handle");
	source = source_with(trace->shmem, sync_of(ep ? &ep->link : &trace->shmem->view.link));
	if (!source || !source->buffer)
		return mori_log_error(ENODATA, "there are no rings until mori_trace_start()");
	ours.rings = source->header.waves + trace->ranks;
	ours.ring_events = source->header.room;
	ours.events = (uint64_t *)source->header.events;
	ours.counts = source->header.counts;
	return MORI_SIZED_WRITE(mori_trace_rings, counts, rings, &ours);
}
