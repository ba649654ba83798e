/* One rank of check's runtime step, in a process of its own as in a job. */
#include "bench/selftest/selftest.h"
#include "cli/probe/workloads.h"
#include "cli/util/command.h"
#include "runtime/base/env.h"
#include "runtime/base/log.h"
#include "runtime/gpu/gpu.h"

#define WAIT_SECONDS 30
/* With less than this free, a job has the GPU, and our context alone could make that job run out.
 */
#define LEAST_FREE_BYTES ((size_t)1 << 30)

static const struct step {
	const char *name;
	int (*run)(const struct mori_selftest *selftest);
} steps[] = {
	{ "ordering", mori_selftest_ordering },
	{ "dispatch", mori_selftest_dispatch },
	{ "transfer", mori_selftest_transfer },
};

static bool uses_ibgda(void)
{
	return mori_same(mori_env_text("MORI_SHMEM_TRANSPORT"), "ibgda");
}

static void report_step(struct mori_channel *agent, const char *step, int err, const char *fallback)
{
	json_t *result = json_pack("{sssb}", "step", step, "wrong", err == -EILSEQ);

	if (*fallback)
		mori_json_set_text(result, "fallback", fallback);
	if (uses_ibgda())
		mori_json_set_bool(result, "ibgda", true);
	mori_json_set_text(result, err == -EBUSY ? "busy" : "error",
			   err ? mori_last_error() : NULL);
	mori_worker_emit(agent, "step", json_pack("{so}", "result", result));
}

static int start(struct mori_selftest *selftest)
{
	struct mori_shmem_config config = { sizeof(config), .heap_bytes = MORI_SELFTEST_HEAP_BYTES,
					    .timeout_seconds = WAIT_SECONDS };
	size_t free_bytes = SIZE_MAX;
	int count, err = mori_device_find(&config.device, &count);

	if (!err)
		err = mori_shmem_read_launcher(&config);
	if (!err)
		err = mori_gpu_open(config.device, config.device_index, &selftest->gpu);
	if (!err && config.device != MORI_DEVICE_CPU)
		err = mori_gpu_free_bytes(selftest->gpu, &free_bytes);
	if (!err && free_bytes < LEAST_FREE_BYTES)
		err = mori_log_error(EBUSY, "GPU %d has only %zu MiB free", config.device_index,
				     free_bytes >> 20);
	if (!err)
		err = mori_gpu_stream_create(selftest->gpu, &selftest->stream);
	return err ? err : mori_shmem_init(&config, &selftest->shmem);
}

int mori_selftest_worker(struct mori_channel *agent, json_t *request)
{
	char fallback[1024] = "";
	struct mori_selftest selftest = { .ranks_per_node = (int)mori_json_int(request, "count", 1),
					  .seconds = WAIT_SECONDS,
					  .fallback = fallback,
					  .fallback_size = sizeof(fallback) };
	bool tcp = mori_json_true(request, "tcp");
	int err;

	mori_log_set_level(MORI_LOG_OFF);
	if (mori_json_int(request, "world_size", 1) > selftest.ranks_per_node) {
		selftest.host = mori_json_text(request, "address", NULL);
		selftest.backends = tcp ? MORI_IO_TCP : MORI_IO_RDMA;
	} else if (tcp) {
		selftest.backends = MORI_IO_LOCAL | MORI_IO_TCP;
	}
	err = start(&selftest);
	report_step(agent, "start", err, "");
	for (size_t i = 0; i < ARRAY_SIZE(steps) && (!err || err == -EILSEQ); i++) {
		err = steps[i].run(&selftest);
		report_step(agent, steps[i].name, err, fallback);
	}
	if (uses_ibgda() && (!err || err == -EILSEQ))
		report_step(agent, "ibgda", mori_selftest_ibgda(&selftest), "");
	mori_shmem_finalize(selftest.shmem);
	if (selftest.stream)
		mori_gpu_stream_destroy(selftest.gpu, selftest.stream);
	mori_gpu_close(selftest.gpu);
	return MORI_EXIT_OK;
}
