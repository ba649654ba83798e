/* Streams, events and graphs on the CPU. A stream is a thread that works through a list. */
#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/base/clock.h"
#include "runtime/gpu/cpu.h"

/* Blocks are threads, which the kernel schedules, so this only bounds their number. */
#define BLOCKS_PER_CORE 64

struct event {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	uint64_t recorded, reached;
	int64_t time;
	atomic_int owners;   /* its creator, and each task that names it */
	struct graph *graph; /* the capture that it was last recorded in */
};

enum task_kind {
	TASK_COPY,
	TASK_FILL,
	TASK_LAUNCH,
	TASK_RECORD,
	TASK_FOLLOW
};

struct task {
	struct task *next;
	enum task_kind kind;
	struct stream *branch; /* in a graph: its stream, or NULL for the one launched on */
	void *to;
	const void *from;
	size_t size;
	int byte;
	struct event *event;
	uint64_t record;
	const struct mori_cpu_kernel *kernel;
	unsigned blocks, threads;
	max_align_t args[];
};

struct task_list {
	struct task *first, *last;
};

struct graph {
	struct task_list tasks;
	struct stream *origin;
	int owners;
};

struct stream {
	pthread_t thread;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct task_list tasks; /* the first stays listed while it runs */
	gpu_result failure;
	bool closing;
	struct graph *capture;
};

static void append(struct task_list *list, struct task *task)
{
	if (list->first)
		list->last->next = task;
	else
		list->first = task;
	list->last = task;
}

static gpu_result event_destroy(gpu_event handle)
{
	struct event *event = handle;

	if (atomic_fetch_sub(&event->owners, 1) == 1) {
		pthread_cond_destroy(&event->changed);
		pthread_mutex_destroy(&event->lock);
		free(event);
	}
	return 0;
}

static struct task *task_copy(const struct task *model, const void *args)
{
	size_t args_size = model->kernel ? model->kernel->args_size : 0;
	struct task *task = malloc(sizeof(*task) + args_size);

	if (!task)
		return NULL;
	*task = *model;
	task->next = NULL;
	if (args_size && args)
		memcpy(task->args, args, args_size);
	if (task->event)
		atomic_fetch_add(&task->event->owners, 1);
	return task;
}

static void task_free(struct task *task)
{
	if (task->event)
		event_destroy(task->event);
	free(task);
}

/* No deadline: the awaited record was queued earlier, and every kernel's waits have deadlines. */
static void run_event_task(const struct task *task)
{
	struct event *event = task->event;

	pthread_mutex_lock(&event->lock);
	if (task->kind == TASK_RECORD && task->record > event->reached) {
		event->reached = task->record;
		event->time = mori_now();
		pthread_cond_broadcast(&event->changed);
	}
	while (event->reached < task->record)
		pthread_cond_wait(&event->changed, &event->lock);
	pthread_mutex_unlock(&event->lock);
}

static gpu_result run_task(const struct task *task, const void *args)
{
	if (task->kernel)
		return mori_cpu_run(task->kernel, args, task->blocks, task->threads);
	if (task->event)
		run_event_task(task);
	else if (task->to && task->kind == TASK_FILL)
		memset(task->to, task->byte, task->size);
	else if (task->to && task->from)
		memcpy(task->to, task->from, task->size);
	else
		return GPU_INVALID_VALUE;
	return 0;
}

static void *stream_work(void *argument)
{
	struct stream *stream = argument;

	pthread_mutex_lock(&stream->lock);
	while (stream->tasks.first || !stream->closing) {
		struct task *task = stream->tasks.first;
		gpu_result result;

		if (!task) {
			pthread_cond_wait(&stream->changed, &stream->lock);
			continue;
		}
		pthread_mutex_unlock(&stream->lock);
		result = run_task(task, task->args);
		pthread_mutex_lock(&stream->lock);
		if (result)
			stream->failure = result;
		stream->tasks.first = task->next;
		task_free(task);
	}
	pthread_mutex_unlock(&stream->lock);
	return NULL;
}

static void number_event_task(struct task *task)
{
	pthread_mutex_lock(&task->event->lock);
	task->event->recorded += task->kind == TASK_RECORD;
	task->record = task->event->recorded;
	pthread_mutex_unlock(&task->event->lock);
}

static gpu_result submit(struct stream *stream, const struct task *model, const void *args)
{
	struct task *task = task_copy(model, args);
	gpu_result result = 0;

	if (!task)
		return GPU_OUT_OF_MEMORY;
	if (stream && stream->capture) {
		task->branch = stream == stream->capture->origin ? NULL : stream;
		append(&stream->capture->tasks, task);
		return 0;
	}
	if (task->event)
		number_event_task(task);
	if (stream) {
		pthread_mutex_lock(&stream->lock);
		append(&stream->tasks, task);
		pthread_cond_signal(&stream->changed);
		pthread_mutex_unlock(&stream->lock);
	} else {
		result = run_task(task, task->args);
		task_free(task);
	}
	return result;
}

static gpu_result stream_create(gpu_stream *out, unsigned flags MORI_UNUSED,
				int priority MORI_UNUSED)
{
	struct stream *stream = calloc(1, sizeof(*stream));
	int err;

	if (!stream)
		return GPU_OUT_OF_MEMORY;
	pthread_mutex_init(&stream->lock, NULL);
	pthread_cond_init(&stream->changed, NULL);
	err = pthread_create(&stream->thread, NULL, stream_work, stream);
	if (err) {
		free(stream);
		return CPU_ERRNO + err;
	}
	*out = stream;
	return 0;
}

static gpu_result stream_destroy(gpu_stream handle)
{
	struct stream *stream = handle;

	pthread_mutex_lock(&stream->lock);
	stream->closing = true;
	pthread_cond_signal(&stream->changed);
	pthread_mutex_unlock(&stream->lock);
	pthread_join(stream->thread, NULL);
	pthread_cond_destroy(&stream->changed);
	pthread_mutex_destroy(&stream->lock);
	free(stream);
	return 0;
}

static gpu_result stream_query(gpu_stream handle)
{
	struct stream *stream = handle;
	gpu_result result;

	if (!stream)
		return 0;
	pthread_mutex_lock(&stream->lock);
	result = stream->tasks.first ? GPU_NOT_READY : stream->failure;
	pthread_mutex_unlock(&stream->lock);
	return result;
}

/* Following an event that was recorded in a capture draws the stream into that capture. */
static gpu_result stream_follow(gpu_stream handle, gpu_event followed, unsigned flags MORI_UNUSED)
{
	struct stream *stream = handle;
	struct event *event = followed;

	if (stream && event->graph)
		stream->capture = event->graph;
	return submit(stream, &(struct task){ .kind = TASK_FOLLOW, .event = event }, NULL);
}

static gpu_result event_create(gpu_event *out, unsigned flags MORI_UNUSED)
{
	struct event *event = calloc(1, sizeof(*event));

	if (!event)
		return GPU_OUT_OF_MEMORY;
	pthread_mutex_init(&event->lock, NULL);
	pthread_cond_init(&event->changed, NULL);
	atomic_init(&event->owners, 1);
	*out = event;
	return 0;
}

static gpu_result event_record(gpu_event recorded, gpu_stream handle)
{
	struct stream *stream = handle;
	struct event *event = recorded;

	if (stream && stream->capture)
		event->graph = stream->capture;
	return submit(stream, &(struct task){ .kind = TASK_RECORD, .event = event }, NULL);
}

static gpu_result event_time(struct event *event, int64_t *time)
{
	gpu_result result;

	pthread_mutex_lock(&event->lock);
	result = event->reached < event->recorded ? GPU_NOT_READY : 0;
	*time = event->time;
	pthread_mutex_unlock(&event->lock);
	return result;
}

static gpu_result event_query(gpu_event event)
{
	int64_t time;

	return event_time(event, &time);
}

static gpu_result event_elapsed(float *ms, gpu_event start, gpu_event end)
{
	int64_t from, to;

	if (event_time(start, &from) || event_time(end, &to))
		return GPU_NOT_READY;
	*ms = (to - from) * 1e-6;
	return 0;
}

static gpu_result capture_begin(gpu_stream handle, unsigned mode MORI_UNUSED)
{
	struct stream *stream = handle;

	if (!stream || stream->capture)
		return GPU_INVALID_VALUE;
	stream->capture = calloc(1, sizeof(*stream->capture));
	if (!stream->capture)
		return GPU_OUT_OF_MEMORY;
	stream->capture->origin = stream;
	stream->capture->owners = 1;
	return 0;
}

static gpu_result capture_mode_swap(unsigned *mode MORI_UNUSED)
{
	return 0;
}

static gpu_result capture_end(gpu_stream handle, gpu_capture *out)
{
	struct stream *stream = handle;

	if (!stream || !stream->capture || stream->capture->origin != stream)
		return GPU_INVALID_VALUE;
	for (struct task *task = stream->capture->tasks.first; task; task = task->next) {
		if (task->branch)
			task->branch->capture = NULL;
		if (task->event)
			task->event->graph = NULL;
	}
	*out = stream->capture;
	stream->capture = NULL;
	return 0;
}

static gpu_result graph_create(gpu_graph *out, gpu_capture capture,
			       unsigned long long flags MORI_UNUSED)
{
	((struct graph *)capture)->owners++;
	*out = capture;
	return 0;
}

static gpu_result graph_destroy(gpu_graph handle)
{
	struct graph *graph = handle;

	if (--graph->owners)
		return 0;
	for (struct task *task = graph->tasks.first, *next; task; task = next) {
		next = task->next;
		task_free(task);
	}
	free(graph);
	return 0;
}

static gpu_result graph_launch(gpu_graph handle, gpu_stream stream)
{
	const struct graph *graph = handle;
	gpu_result result = 0;

	for (const struct task *task = graph->tasks.first; task && !result; task = task->next)
		result = submit(task->branch ? task->branch : stream, task, task->args);
	return result;
}

gpu_result mori_cpu_copy(struct mori_gpu *gpu MORI_UNUSED, void *to, const void *from, size_t size,
			 gpu_stream stream)
{
	struct task task = { .kind = TASK_COPY, .to = to, .from = from, .size = size };

	return submit(stream, &task, NULL);
}

static gpu_result fill(gpu_address to, unsigned char byte, size_t size, gpu_stream stream)
{
	struct task task = { .kind = TASK_FILL, .to = to, .byte = byte, .size = size };

	return submit(stream, &task, NULL);
}

static gpu_result module_unload(gpu_module module MORI_UNUSED)
{
	return 0;
}

static gpu_result kernel_find(gpu_function *out, gpu_module module, const char *name)
{
	for (struct mori_cpu_kernel *kernel = module; kernel->name; kernel++) {
		if (mori_same(kernel->name, name)) {
			*out = kernel;
			return 0;
		}
	}
	return GPU_NOT_FOUND;
}

static gpu_result kernel_occupancy(int *blocks, gpu_function kernel MORI_UNUSED,
				   int threads MORI_UNUSED, size_t shared MORI_UNUSED)
{
	*blocks = BLOCKS_PER_CORE;
	return 0;
}

static gpu_result launch(gpu_function kernel, unsigned blocks, unsigned grid_y MORI_UNUSED,
			 unsigned grid_z MORI_UNUSED, unsigned threads,
			 unsigned block_y MORI_UNUSED, unsigned block_z MORI_UNUSED,
			 unsigned shared MORI_UNUSED, gpu_stream stream, void **parameters,
			 void **extra MORI_UNUSED)
{
	struct task task = {
		.kind = TASK_LAUNCH, .kernel = kernel, .blocks = blocks, .threads = threads
	};

	return blocks && threads ? submit(stream, &task, parameters[0]) : GPU_INVALID_VALUE;
}

const struct mori_queue_calls mori_cpu_queue_calls = {
	.stream_create = stream_create,
	.stream_destroy = stream_destroy,
	.stream_query = stream_query,
	.stream_follow = stream_follow,
	.event_create = event_create,
	.event_destroy = event_destroy,
	.event_record = event_record,
	.event_query = event_query,
	.event_elapsed = event_elapsed,
	.capture_begin = capture_begin,
	.capture_mode_swap = capture_mode_swap,
	.capture_end = capture_end,
	.capture_destroy = graph_destroy,
	.graph_create = graph_create,
	.graph_launch = graph_launch,
	.graph_destroy = graph_destroy,
	.fill = fill,
	.module_unload = module_unload,
	.kernel_find = kernel_find,
	.kernel_occupancy = kernel_occupancy,
	.launch = launch,
};
