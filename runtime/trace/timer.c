#include "runtime/trace/timer.h"

#include "kernels/comm/trace_args.h"
#include "runtime/base/clock.h"
#include "runtime/base/log.h"

#define SHOW_SECONDS 300e-6
#define TIMEOUT_SECONDS 30
#define TRIES 3
/* Reads of the device's clock between queries of the stream. */
#define SAMPLES 256

extern const struct mori_program mori_timer_program;

int mori_timer_open(struct mori_timer *timer, struct mori_gpu *gpu)
{
	int err = mori_gpu_module_load(gpu, &mori_timer_program, &timer->module);

	timer->gpu = gpu;
	if (!err)
		err = mori_gpu_kernel_find(gpu, timer->module, "mori_k_timer", &timer->kernel);
	return err ? err
		   : mori_gpu_alloc(gpu, MORI_GPU_MEMORY_HOST, sizeof(*timer->shown),
				    (void **)&timer->shown);
}

void mori_timer_close(struct mori_timer *timer)
{
	if (timer->gpu) {
		mori_gpu_stream_destroy(timer->gpu, timer->stream);
		mori_gpu_free(timer->gpu, MORI_GPU_MEMORY_HOST, timer->shown);
		mori_gpu_module_unload(timer->gpu, timer->module);
	}
	*timer = (struct mori_timer){ 0 };
}

static int run(const struct mori_timer *timer, double seconds, bool show, void *stream)
{
	const struct mori_gpu_info *info = mori_gpu_info(timer->gpu);
	const struct mori_timer_launch launch = { show ? timer->shown : NULL,
						  seconds * info->clock_hz };

	return mori_gpu_launch(timer->gpu, &timer->kernel, 1, info->lanes, &launch, stream);
}

int mori_timer_delay(const struct mori_timer *timer, double seconds, void *stream)
{
	return run(timer, seconds, false, stream);
}

/* The freshest reading is the one in which the host's clock is least ahead. */
static void sample_clock(const struct mori_timer *timer, struct mori_clock_reading *best)
{
	double tick = 1e9 / mori_gpu_info(timer->gpu)->clock_hz;

	for (int i = 0; i < SAMPLES; i++) {
		uint64_t device = __atomic_load_n(timer->shown, __ATOMIC_ACQUIRE);
		int64_t host = mori_now();

		if (device &&
		    (!best->device || host - best->host < (int64_t)(device - best->device) * tick))
			*best = (struct mori_clock_reading){ device, host };
	}
}

static int watch(const struct mori_timer *timer, struct mori_clock_reading *best)
{
	int64_t deadline = mori_deadline_in(TIMEOUT_SECONDS);
	int err;

	*timer->shown = 0;
	err = run(timer, SHOW_SECONDS, true, timer->stream);
	if (err)
		return err;
	do {
		err = mori_gpu_stream_query(timer->gpu, timer->stream);
		sample_clock(timer, best);
	} while (err == -EAGAIN && !mori_deadline_passed(deadline));
	return err != -EAGAIN ? err
			      : mori_log_error(ETIMEDOUT, "%s did not show its clock within %d s",
					       mori_gpu_info(timer->gpu)->name, TIMEOUT_SECONDS);
}

int mori_timer_read(struct mori_timer *timer, struct mori_clock_reading *reading)
{
	int err = 0;

	*reading = (struct mori_clock_reading){ 0 };
	if (mori_gpu_info(timer->gpu)->kind == MORI_DEVICE_CPU) {
		reading->device = reading->host = mori_now();
		return 0;
	}
	if (!timer->stream)
		err = mori_gpu_stream_create(timer->gpu, &timer->stream);
	for (int i = 0; i < TRIES && !err; i++)
		err = watch(timer, reading);
	return err;
}
