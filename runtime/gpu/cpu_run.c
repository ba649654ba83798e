/* Running a kernel on the CPU. Blocks may wait for each other, so they all run at once. */
#include <stdalign.h>
#include <stdlib.h>

#include "runtime/gpu/cpu.h"

struct block {
	const struct mori_cpu_kernel *kernel;
	const void *args;
	struct mori_thread place;
	pthread_t thread;
};

static void *run_block(void *argument)
{
	const struct block *block = argument;
	alignas(64) char shared[MORI_SHARED_BYTES];

	block->kernel->run(block->args, block->place, shared);
	return NULL;
}

gpu_result mori_cpu_run(const struct mori_cpu_kernel *kernel, const void *args, unsigned blocks,
			unsigned threads)
{
	struct block *all = calloc(blocks, sizeof(*all));
	unsigned started = 1;
	int err = 0;

	if (!all)
		return GPU_OUT_OF_MEMORY;
	for (unsigned i = 0; i < blocks; i++)
		all[i] = (struct block){ kernel, args, { 0, threads, i, blocks } };
	while (started < blocks && !err) {
		err = pthread_create(&all[started].thread, NULL, run_block, &all[started]);
		started += !err;
	}
	/* If some blocks could not start, the others still end at their deadline. */
	run_block(&all[0]);
	for (unsigned i = 1; i < started; i++)
		pthread_join(all[i].thread, NULL);
	free(all);
	return err ? CPU_ERRNO + err : 0;
}
