#include "cli/remote/rank.h"

#include <stdlib.h>

#include "bench/selftest/selftest.h"
#include "cli/util/command.h"
#include "cli/util/jsonl.h"
#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/gpu/gpu.h"

#define WAIT_SECONDS 30
/* With less than this free, a job has the GPU, and our context alone could end it. */
#define LEAST_FREE_BYTES ((size_t)1 << 30)

static const struct step {
	const char *name;
	int (*run)(const struct mori_exercise *exercise);
} steps[] = {
	{ "ordering", mori_exercise_ordering },
	{ "dispatch", mori_exercise_dispatch },
	{ "transfer", mori_exercise_transfer },
};

static void tell(struct mori_channel *channel, const char *step, int err)
{
	json_t *news = json_pack("{sssb}", "step", step, "wrong", err == -EILSEQ);

	mori_json_set_text(news, err == -EBUSY ? "busy" : "error", err ? mori_last_error() : NULL);
	mori_channel_send(channel, news, mori_deadline_in(WAIT_SECONDS));
	json_decref(news);
}

static int start(const json_t *orders, struct mori_exercise *exercise)
{
	struct mori_shmem_config config = { sizeof(config),
					    .rank = (int)mori_json_int(orders, "rank", 0),
					    .ranks = (int)mori_json_int(orders, "ranks", 0),
					    .device =
						    mori_json_int(orders, "kind", MORI_DEVICE_CPU),
					    .device_index = (int)mori_json_int(orders, "index", 0),
					    .heap_bytes = MORI_EXERCISE_HEAP_BYTES,
					    .timeout_seconds = WAIT_SECONDS };
	int err = mori_gpu_open(config.device, config.device_index, &exercise->gpu);
	size_t free_bytes = SIZE_MAX;

	if (!err && !mori_from_hex(mori_json_text(orders, "id", ""), &config.id, sizeof(config.id)))
		err = mori_log_error(EINVAL, "the job's id is damaged");
	if (!err && config.device != MORI_DEVICE_CPU)
		err = mori_gpu_free_bytes(exercise->gpu, &free_bytes);
	if (!err && free_bytes < LEAST_FREE_BYTES)
		err = mori_log_error(EBUSY, "GPU %d has only %zu MiB free", config.device_index,
				     free_bytes >> 20);
	if (!err)
		err = mori_gpu_stream_create(exercise->gpu, &exercise->stream);
	return err ? err : mori_shmem_init(&config, &exercise->shmem);
}

int mori_rank_serve(int in, int out)
{
	struct mori_channel channel = mori_channel_open(in, out);
	struct mori_exercise exercise = { .seconds = WAIT_SECONDS };
	json_t *orders, *value;
	const char *name;
	int err;

	mori_log_set_level(MORI_LOG_OFF);
	if (mori_channel_receive(&channel, &orders, mori_deadline_in(WAIT_SECONDS)))
		return MORI_EXIT_INCOMPLETE;
	json_object_foreach(mori_json(orders, "env"), name, value)
		if (mori_starts_with(name, "MORI_") && json_is_string(value))
			setenv(name, json_string_value(value), 1);
	exercise.ranks_per_node = (int)MAX(mori_json_int(orders, "per_node", 1), 1);
	exercise.host = mori_json_text(orders, "host", NULL);
	if (exercise.host)
		exercise.backends = mori_json_true(orders, "tcp") ? MORI_IO_TCP : MORI_IO_RDMA;
	else if (mori_json_true(orders, "tcp"))
		exercise.backends = MORI_IO_LOCAL | MORI_IO_TCP;
	err = start(orders, &exercise);
	tell(&channel, "start", err);
	for (size_t i = 0; i < ARRAY_SIZE(steps) && (!err || err == -EILSEQ); i++) {
		err = steps[i].run(&exercise);
		tell(&channel, steps[i].name, err);
	}
	mori_shmem_finalize(exercise.shmem);
	if (exercise.stream)
		mori_gpu_stream_destroy(exercise.gpu, exercise.stream);
	mori_gpu_close(exercise.gpu);
	json_decref(orders);
	mori_channel_free(&channel);
	return MORI_EXIT_OK;
}
