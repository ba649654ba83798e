/* Streams, events, graphs and kernel launches. */
#include <sched.h>

#include "runtime/base/clock.h"
#include "runtime/gpu/backend.h"

/* A host wait yields for this long, and then sleeps between polls. */
#define EAGER_WAIT (200 * MORI_MICROSECOND)
#define LONGEST_SLEEP MORI_MILLISECOND
#define DEFAULT_PRIORITY 0
#define HIGH_PRIORITY (-1)

static int use_once(struct mori_gpu *gpu, void *stream)
{
	void *event = NULL;
	int err = mori_gpu_event_create(gpu, true, &event);

	if (!err)
		err = mori_gpu_event_record(gpu, event, stream);
	mori_gpu_event_destroy(gpu, event);
	return err;
}

/* NVIDIA's driver gives a stream its hardware queue at its first use, which is therefore here. */
static int create_stream(struct mori_gpu *gpu, int priority, void **stream)
{
	int err = MORI_GPU_CALL(
		gpu, MORI_CALL(gpu, queue.stream_create, stream, GPU_STREAM_NON_BLOCKING, priority),
		"create a stream");

	if (err || gpu->info.kind != MORI_DEVICE_CUDA)
		return err;
	err = use_once(gpu, *stream);
	if (err) {
		mori_gpu_stream_destroy(gpu, *stream);
		*stream = NULL;
	}
	return err;
}

int mori_gpu_stream_create(struct mori_gpu *gpu, void **stream)
{
	return create_stream(gpu, DEFAULT_PRIORITY, stream);
}

/*
 * HIP gives each priority four hardware queues, and then shares them. So this stream may still
 * queue behind an application's, and nothing that a kernel waits for may depend on it. A stream
 * with a CU mask would have a queue of its own, but always waits for the default stream.
 */
int mori_gpu_own_stream_create(struct mori_gpu *gpu)
{
	return create_stream(gpu, HIGH_PRIORITY, &gpu->own_stream);
}

void mori_gpu_stream_destroy(struct mori_gpu *gpu, void *stream)
{
	if (stream)
		MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.stream_destroy, stream),
			      "destroy a stream");
}

static int check_progress(struct mori_gpu *gpu, gpu_result result)
{
	return result == GPU_NOT_READY ? -EAGAIN
				       : mori_gpu_check(gpu, result, "finish a stream's work");
}

int mori_gpu_stream_query(struct mori_gpu *gpu, void *stream)
{
	return check_progress(gpu, MORI_ON_DEVICE(gpu, MORI_CALL(gpu, queue.stream_query, stream)));
}

int mori_gpu_stream_wait(struct mori_gpu *gpu, void *stream, int64_t deadline)
{
	int64_t start = mori_now();
	int err;

	while ((err = mori_gpu_stream_query(gpu, stream)) == -EAGAIN) {
		int64_t waited = mori_now() - start;
		struct timespec nap = { .tv_nsec = MIN(waited / 8, LONGEST_SLEEP) };

		if (mori_deadline_passed(deadline))
			return mori_log_error(
				ETIMEDOUT, "%s device %d: a stream is still busy after %.1f s",
				mori_gpu_kind_name(gpu->info.kind), gpu->info.index, waited * 1e-9);
		if (waited < EAGER_WAIT)
			sched_yield();
		else
			nanosleep(&nap, NULL);
	}
	return err;
}

int mori_gpu_stream_follow(struct mori_gpu *gpu, void *stream, void *event)
{
	return MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.stream_follow, stream, event, 0),
			     "make a stream wait for an event");
}

int mori_gpu_event_create(struct mori_gpu *gpu, bool timed, void **event)
{
	return MORI_GPU_CALL(
		gpu, MORI_CALL(gpu, queue.event_create, event, timed ? 0 : GPU_EVENT_UNTIMED),
		"create an event");
}

void mori_gpu_event_destroy(struct mori_gpu *gpu, void *event)
{
	if (event)
		MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.event_destroy, event), "destroy an event");
}

int mori_gpu_event_record(struct mori_gpu *gpu, void *event, void *stream)
{
	return MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.event_record, event, stream),
			     "record an event");
}

int mori_gpu_event_query(struct mori_gpu *gpu, void *event)
{
	return check_progress(gpu, MORI_ON_DEVICE(gpu, MORI_CALL(gpu, queue.event_query, event)));
}

int mori_gpu_event_elapsed(struct mori_gpu *gpu, void *start, void *end, double *seconds)
{
	float ms = 0;
	int err = MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.event_elapsed, &ms, start, end),
				"read the time between two events");

	if (!err)
		*seconds = ms * 1e-3;
	return err;
}

int mori_gpu_capture_begin(struct mori_gpu *gpu, void *stream)
{
	return MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.capture_begin, stream, GPU_CAPTURE_RELAXED),
			     "start capturing a graph");
}

int mori_gpu_capture_end(struct mori_gpu *gpu, void *stream, void **graph)
{
	gpu_capture capture = NULL;
	int err = MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.capture_end, stream, &capture),
				"capture a graph");

	if (err)
		return err;
	err = MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.graph_create, graph, capture, 0),
			    "instantiate a graph");
	MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.capture_destroy, capture), "release a capture");
	return err;
}

int mori_gpu_graph_launch(struct mori_gpu *gpu, void *graph, void *stream)
{
	return MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.graph_launch, graph, stream),
			     "launch a graph");
}

void mori_gpu_graph_destroy(struct mori_gpu *gpu, void *graph)
{
	if (graph)
		MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.graph_destroy, graph), "destroy a graph");
}

int mori_gpu_module_load(struct mori_gpu *gpu, const struct mori_program *program, void **module)
{
	char why[384] = "";
	gpu_result result;

	mori_gpu_failed_function = NULL; /* none is called if the build has no image to try */
	result = MORI_ON_DEVICE(gpu,
				gpu->backend->module_load(gpu, program, module, why, sizeof(why)));
	return mori_gpu_check(gpu, result, "load kernels on %s%s%s%s", gpu->info.name,
			      *why ? " (" : "", why, *why ? ")" : "");
}

void mori_gpu_module_unload(struct mori_gpu *gpu, void *module)
{
	if (module)
		MORI_GPU_CALL(gpu, MORI_CALL(gpu, queue.module_unload, module), "unload kernels");
}

int mori_gpu_module_set(struct mori_gpu *gpu, void *module, const char *name, const void *value,
			size_t size)
{
	gpu_address variable = NULL;
	size_t room = 0;
	gpu_result result;

	if (gpu->info.kind == MORI_DEVICE_CPU || !module)
		return mori_log_error(EINVAL, "set %s: that needs a module on a GPU", name);
	result = MORI_ON_DEVICE(
		gpu, MORI_CALL(gpu, driver.module_variable, &variable, &room, module, name));
	if (result == GPU_NOT_FOUND)
		return -ENOENT;
	if (result)
		return mori_gpu_check(gpu, result, "find the variable %s", name);
	if (room != size)
		return mori_log_error(EINVAL, "the module's %s has %zu bytes, and not %zu", name,
				      room, size);
	return mori_gpu_copy(gpu, variable, value, size);
}

int mori_gpu_kernel_find(struct mori_gpu *gpu, void *module, const char *name,
			 struct mori_gpu_kernel *out)
{
	struct mori_gpu_kernel kernel = { .name = name };
	int blocks, err = MORI_GPU_CALL(
			    gpu, MORI_CALL(gpu, queue.kernel_find, &kernel.function, module, name),
			    "find the kernel %s", name);

	/* This makes a lazy driver load the kernel now, and not behind a spinning kernel. */
	if (!err)
		err = mori_gpu_kernel_capacity(gpu, &kernel, gpu->info.lanes, &blocks);
	if (!err)
		*out = kernel;
	return err;
}

int mori_gpu_kernel_capacity(struct mori_gpu *gpu, const struct mori_gpu_kernel *kernel,
			     int threads, int *blocks)
{
	int each = 0;
	int err = MORI_GPU_CALL(
		gpu, MORI_CALL(gpu, queue.kernel_occupancy, &each, kernel->function, threads, 0),
		"read the occupancy of %s", kernel->name);

	if (!err)
		*blocks = each * gpu->info.processors;
	return err;
}

int mori_gpu_launch(struct mori_gpu *gpu, const struct mori_gpu_kernel *kernel, int blocks,
		    int threads, const void *args, void *stream)
{
	void *parameters[] = { (void *)args };

	return MORI_GPU_CALL(gpu,
			     MORI_CALL(gpu, queue.launch, kernel->function, blocks, 1, 1, threads,
				       1, 1, 0, stream, parameters, NULL),
			     "launch %s with %d blocks of %d threads", kernel->name, blocks,
			     threads);
}
