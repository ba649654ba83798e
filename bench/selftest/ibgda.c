/* The ordering test between two emulated nodes on the rank's own GPU, so through its own NIC. */
#include "bench/selftest/selftest.h"
#include "runtime/base/log.h"
#include "runtime/base/thread.h"
#include "runtime/gpu/gpu.h"

struct node {
	struct mori_selftest selftest;
	struct mori_shmem_config config;
	int err;
	char error[512];
};

static void *run_node(void *argument)
{
	struct node *node = argument;

	node->err = mori_shmem_init(&node->config, &node->selftest.shmem);
	if (!node->err)
		node->err = mori_selftest_ordering(&node->selftest);
	MORI_COPY_TEXT(node->error, mori_last_error());
	mori_shmem_finalize(node->selftest.shmem);
	return NULL;
}

int mori_selftest_ibgda(const struct mori_selftest *selftest)
{
	struct mori_shmem_config config = { sizeof(config),
					    .ranks = 2,
					    .device = mori_shmem_device(selftest->shmem),
					    .device_index =
						    mori_shmem_device_index(selftest->shmem),
					    .heap_bytes = MORI_SELFTEST_HEAP_BYTES,
					    .timeout_seconds = selftest->seconds,
					    .ranks_per_node = 1 };
	struct node nodes[2] = { 0 }, *failed;
	int err = mori_shmem_create_id(&config.id);
	pthread_t thread;

	for (int i = 0; i < 2 && !err; i++) {
		nodes[i].selftest =
			(struct mori_selftest){ .gpu = selftest->gpu, .ranks_per_node = 1 };
		nodes[i].config = config;
		nodes[i].config.rank = i;
		err = mori_gpu_stream_create(selftest->gpu, &nodes[i].selftest.stream);
	}
	if (!err)
		err = mori_thread_start(&thread, "mori-selftest", run_node, &nodes[1]);
	if (!err) {
		run_node(&nodes[0]);
		pthread_join(thread, NULL);
	}
	for (int i = 0; i < 2; i++)
		if (nodes[i].selftest.stream)
			mori_gpu_stream_destroy(selftest->gpu, nodes[i].selftest.stream);
	failed = &nodes[!nodes[0].err];
	return err || !failed->err ? err : mori_log_error(failed->err, "%s", failed->error);
}
