#include <stdlib.h>

#include "bench/selftest/selftest.h"
#include "kernels/tools/litmus.h"
#include "runtime/base/log.h"
#include "runtime/gpu/gpu.h"

#define GPU_ROUNDS 2000
/* CPU ranks may share a core, and then every round costs two switches between them. */
#define CPU_ROUNDS 50
#define THREADS 256

extern const struct mori_program mori_litmus_program;

static int judge(const struct mori_selftest *selftest, const struct mori_litmus_launch *launch)
{
	struct mori_litmus *copy = malloc(sizeof(*copy));
	int err = copy ? mori_gpu_copy(selftest->gpu, copy, launch->state, sizeof(*copy))
		       : mori_log_errno(ENOMEM, "read the result");
	unsigned long long stale = 0;

	for (size_t i = 0; !err && i < MORI_LITMUS_WORDS; i++)
		stale += copy->stale[i];
	if (!err && stale)
		err = mori_log_error(
			EILSEQ,
			"in %u rounds, %llu words from rank %u were not there when their flag was",
			launch->rounds, stale, launch->peer);
	else if (!err && copy->rounds != launch->rounds)
		err = mori_log_error(EIO, "only %llu of %u rounds ran",
				     (unsigned long long)copy->rounds, launch->rounds);
	free(copy);
	return err;
}

static int run_litmus(const struct mori_selftest *selftest, const struct mori_gpu_kernel *kernel,
		      int peer)
{
	bool cpu = mori_shmem_device(selftest->shmem) == MORI_DEVICE_CPU;
	struct mori_litmus_launch launch = { mori_shmem_device_view(selftest->shmem), NULL, peer,
					     cpu ? CPU_ROUNDS : GPU_ROUNDS };
	int err = mori_shmem_malloc(selftest->shmem, sizeof(*launch.state), 0,
				    (void **)&launch.state);

	if (!err)
		err = mori_gpu_fill(selftest->gpu, launch.state, 0, sizeof(*launch.state));
	if (!err)
		err = mori_shmem_host_barrier(selftest->shmem);
	if (!err)
		err = mori_gpu_launch(selftest->gpu, kernel, 1,
				      MIN(THREADS, mori_gpu_info(selftest->gpu)->max_threads),
				      &launch, selftest->stream);
	if (!err)
		err = mori_shmem_synchronize(selftest->shmem, selftest->stream);
	return err ? err : judge(selftest, &launch);
}

/* Of @count in a row, 0 goes with 1 and 2 with 3; an odd one out goes with itself. */
static int partner_of(int index, int count)
{
	return (index ^ 1) < count ? index ^ 1 : index;
}

int mori_selftest_ordering(const struct mori_selftest *selftest)
{
	int per_node = selftest->ranks_per_node,
	    nodes = mori_shmem_ranks(selftest->shmem) / per_node;
	int node = mori_shmem_rank(selftest->shmem) / per_node,
	    local_rank = mori_shmem_rank(selftest->shmem) % per_node;
	/* Within the node, then twice along the rail, so that a third node gets a turn. */
	int peers[] = { node * per_node + partner_of(local_rank, per_node),
			partner_of(node, nodes) * per_node + local_rank,
			(nodes - 1 - partner_of(nodes - 1 - node, nodes)) * per_node + local_rank };
	struct mori_gpu_kernel kernel;
	void *module = NULL;
	int err = mori_gpu_module_load(selftest->gpu, &mori_litmus_program, &module), wrong = 0;

	if (!err)
		err = mori_gpu_kernel_find(selftest->gpu, module, "mori_k_litmus", &kernel);
	/* After wrong data the rank goes on, or the others would wait for it and be blamed. */
	for (int i = 0; i < MIN(nodes, 3) && (!err || err == -EILSEQ); i++) {
		err = run_litmus(selftest, &kernel, peers[i]);
		wrong = err ? err : wrong;
	}
	mori_gpu_module_unload(selftest->gpu, module);
	return err ? err : wrong;
}
