#include "bench/gpu/load.h"

#include <errno.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"

/* 1.2 GiB on an MI300X, whose last cache holds 256 MiB. */
#define BYTES_PER_PROCESSOR ((size_t)4 << 20)
/* With less than this left, a job has the GPU, and we could make that job run out. */
#define SPARE_BYTES ((size_t)1 << 30)
#define WAIT_SECONDS 5
/* HIP takes fewer than 2^32 threads in a launch. */
#define MAX_BLOCKS (1u << 23)
#define LAUNCHES 3
#define SINGLE_PASSES 4
#define CYCLES_IN_FLIGHT 32

extern const struct mori_program mori_pattern_program;

static int load_kernels(struct mori_load *load)
{
	int err = mori_gpu_module_load(load->gpu, &mori_pattern_program, &load->module);

	if (!err)
		err = mori_gpu_kernel_find(load->gpu, load->module, "mori_k_pattern_fill",
					   &load->fill);
	if (!err)
		err = mori_gpu_kernel_find(load->gpu, load->module, "mori_k_pattern_copy",
					   &load->copy);
	return err ? err
		   : mori_gpu_kernel_find(load->gpu, load->module, "mori_k_pattern_compare",
					  &load->compare);
}

static int allocate(struct mori_load *load)
{
	size_t free_bytes;
	int err = mori_gpu_free_bytes(load->gpu, &free_bytes);

	if (!err && free_bytes < 2 * load->bytes + SPARE_BYTES)
		return mori_log_error(EBUSY, "GPU %d has only %zu MiB free",
				      mori_gpu_info(load->gpu)->index, free_bytes >> 20);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_gpu_alloc(load->gpu, MORI_GPU_MEMORY_DEVICE, load->bytes,
				     (void **)&load->buffers[i]);
	if (!err)
		err = mori_gpu_alloc(load->gpu, MORI_GPU_MEMORY_DEVICE, sizeof(*load->wrong),
				     (void **)&load->wrong);
	return err ? err : mori_gpu_fill(load->gpu, load->wrong, 0, sizeof(*load->wrong));
}

int mori_load_open(struct mori_load *load, enum mori_device_kind kind, int index, size_t bytes)
{
	int err;

	*load = (struct mori_load){ 0 };
	err = mori_gpu_open(kind, index, &load->gpu);
	if (err)
		return err;
	load->bytes = bytes ? bytes : mori_gpu_info(load->gpu)->processors * BYTES_PER_PROCESSOR;
	/* Memory that an earlier run left behind must not hold this run's pattern. */
	err = mori_random(&load->seed, sizeof(load->seed));
	if (!err)
		err = allocate(load);
	if (!err)
		err = load_kernels(load);
	if (!err)
		err = mori_gpu_stream_create(load->gpu, &load->stream);
	if (!err)
		err = mori_gpu_event_create(load->gpu, true, &load->start);
	return err ? err : mori_gpu_event_create(load->gpu, true, &load->end);
}

void mori_load_close(struct mori_load *load)
{
	if (!load->gpu)
		return;
	mori_gpu_event_destroy(load->gpu, load->start);
	mori_gpu_event_destroy(load->gpu, load->end);
	mori_gpu_stream_destroy(load->gpu, load->stream);
	mori_gpu_module_unload(load->gpu, load->module);
	mori_gpu_free(load->gpu, MORI_GPU_MEMORY_DEVICE, load->wrong);
	for (int i = 0; i < 2; i++)
		mori_gpu_free(load->gpu, MORI_GPU_MEMORY_DEVICE, load->buffers[i]);
	mori_gpu_close(load->gpu);
	load->gpu = NULL;
}

static int launch(struct mori_load *load, const struct mori_gpu_kernel *kernel, size_t bytes,
		  struct mori_pattern_launch args)
{
	args.chunks = bytes / MORI_PATTERN_CHUNK;
	args.wrong = load->wrong;
	return mori_gpu_launch(load->gpu, kernel, (int)(args.chunks * MAX(args.passes, 1)),
			       MORI_PATTERN_THREADS, &args, load->stream);
}

int mori_load_fill(struct mori_load *load, char *to, size_t bytes, uint32_t seed)
{
	return launch(load, &load->fill, bytes, (struct mori_pattern_launch){ to, .seed = seed });
}

int mori_load_compare(struct mori_load *load, const char *from, size_t bytes, uint32_t seed,
		      uint32_t terms)
{
	return launch(load, &load->compare, bytes,
		      (struct mori_pattern_launch){ .from = from, .seed = seed, .terms = terms });
}

static int wait_for(struct mori_load *load)
{
	return mori_gpu_stream_wait(load->gpu, load->stream, mori_deadline_in(WAIT_SECONDS));
}

int mori_load_finish(struct mori_load *load)
{
	uint64_t wrong = 0;
	int err = wait_for(load);

	if (!err)
		err = mori_gpu_copy(load->gpu, &wrong, load->wrong, sizeof(wrong));
	if (!err && wrong)
		err = mori_gpu_fill(load->gpu, load->wrong, 0, sizeof(wrong));
	if (err || !wrong)
		return err;
	return mori_log_error(EILSEQ, "%llu word%s wrong", (unsigned long long)wrong,
			      wrong == 1 ? " was" : "s were");
}

static int renew_source(const struct mori_load_path *path)
{
	path->sender->seed += MORI_PATTERN_STRIDE;
	return mori_load_fill(path->sender, path->from, path->bytes, path->sender->seed);
}

static int copy(const struct mori_load_path *path, uint32_t passes)
{
	return launch(path->sender, &path->sender->copy, path->bytes,
		      (struct mori_pattern_launch){ path->to, path->from, .passes = passes });
}

static int compare(const struct mori_load_path *path)
{
	return mori_load_compare(path->receiver, path->to, path->bytes, path->sender->seed, 1);
}

/* Adds the time since the event @start to @seconds. */
static int stop_clock(struct mori_load *load, double *seconds)
{
	double elapsed = 0;
	int err = mori_gpu_event_record(load->gpu, load->end, load->stream);

	if (!err)
		err = wait_for(load);
	if (!err)
		err = mori_gpu_event_elapsed(load->gpu, load->start, load->end, &elapsed);
	*seconds += MAX(elapsed, 1e-9);
	return err;
}

/* Raises @best to the rate of one verified launch. */
static int time_launch(const struct mori_load_path *path, uint32_t passes, double *best)
{
	struct mori_load *sender = path->sender;
	double seconds = 0;
	int err = renew_source(path);

	if (!err)
		err = mori_gpu_event_record(sender->gpu, sender->start, sender->stream);
	if (!err)
		err = copy(path, passes);
	if (!err)
		err = stop_clock(sender, &seconds);
	if (!err)
		err = compare(path);
	if (!err)
		err = mori_load_finish(path->receiver);
	if (!err)
		*best = MAX(*best, 1e-9 * (double)path->bytes * passes / seconds);
	return err;
}

int mori_load_measure(const struct mori_load_path *path, double seconds,
		      struct mori_load_rates *out)
{
	uint32_t most = MAX_BLOCKS / (path->bytes / MORI_PATTERN_CHUNK);
	struct mori_load_rates rates = { 0 };
	int err = time_launch(path, 1, &rates.peak);

	/* The first launch wakes the clocks. Noise only slows a launch, so the best one counts. */
	for (int i = 0; i < LAUNCHES && !err; i++) {
		double passes =
			seconds * MAX(rates.peak, rates.sustained) * 1e9 / (double)path->bytes;

		err = time_launch(path, (uint32_t)MIN(passes + 1, most), &rates.sustained);
	}
	for (int i = 1; i < SINGLE_PASSES && !err; i++)
		err = time_launch(path, 1, &rates.peak);
	if (!err)
		*out = rates;
	return err;
}

int mori_load_sustain(const struct mori_load_path *path, double seconds, double *rate)
{
	struct mori_load *load = path->sender;
	int64_t end = mori_deadline_in(seconds);
	double busy = 0, cycles = 0;
	int err = 0;

	/* The batches grow, so that a slow path ends on time and a fast one never runs dry. */
	for (int batch = 1; !err && (!cycles || !mori_deadline_passed(end));
	     batch = MIN(2 * batch, CYCLES_IN_FLIGHT)) {
		err = mori_gpu_event_record(load->gpu, load->start, load->stream);
		for (int i = 0; i < batch && !err; i++, cycles++)
			err = renew_source(path) ?: copy(path, 1) ?: compare(path);
		if (!err)
			err = stop_clock(load, &busy);
	}
	if (!err)
		*rate = 1e-9 * (double)path->bytes * cycles / busy;
	return err ? err : mori_load_finish(load);
}
