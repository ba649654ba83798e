/*
 * Many threads post to one peer at once, round after round, and every word is checked. The figures
 * that it prints are for bench/scripts/ibgda-model.
 */
#include "runtime/base/clock.h"
#include "tests/ep/harness.h"
#include "tests/ep/kernels.h"

#define BLOCKS 4

extern const struct mori_program test_program;

static struct rounds_launch settings;

static void run_rounds(struct mori_ep_member *member)
{
	const struct mori_gpu_info *info = mori_gpu_info(member->gpu);
	struct rounds_launch launch = settings;
	struct mori_shmem_network network = { sizeof(network) };
	uint64_t requests = 0, ticks = 0;
	struct mori_gpu_kernel kernel;
	const struct rounds *result;
	double seconds;
	int64_t start;
	void *module;

	launch.view = mori_shmem_device_view(member->shmem);
	OK(mori_shmem_malloc(member->shmem, BLOCKS * sizeof(*result), 0, (void **)&launch.blocks));
	OK(mori_gpu_module_load(member->gpu, &test_program, &module));
	OK(mori_gpu_kernel_find(member->gpu, module, "test_k_rounds", &kernel));
	OK(mori_shmem_host_barrier(member->shmem));
	start = mori_now();
	OK(mori_gpu_launch(member->gpu, &kernel, launch.grid,
			   MIN(ROUNDS_THREADS, info->max_threads), &launch, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
	seconds = (mori_now() - start) * 1e-9;
	OK(mori_shmem_host_barrier(member->shmem));
	result = test_read(member->gpu, launch.blocks, BLOCKS * sizeof(*result));
	for (uint32_t block = 0; block < launch.grid; block++) {
		EQUAL(result[block].mistakes, 0);
		EQUAL(result[block].signal, launch.rounds);
		requests += result[block].requests;
		ticks += result[block].posting_ticks;
	}
	OK(mori_shmem_get_network(member->shmem, &network));
	CHECK(network.ibgda ? !network.commands : network.commands > 0);
	if (!member->rank)
		printf("# %s, %s: %u rounds of %u blocks, %lu puts and signals, %.0f a second, %.1f us a round, %.2f us to post a block's\n",
		       info->name, test_transport, launch.rounds, launch.grid, requests,
		       requests / seconds, seconds * 1e6 / launch.rounds,
		       ticks * 1e6 / info->clock_hz / launch.rounds / launch.grid);
	mori_gpu_module_unload(member->gpu, module);
}

static void run(uint32_t blocks, uint32_t posters, uint32_t rows)
{
	struct mori_ep_team *team;

	settings = (struct rounds_launch){
		.rounds = test_cases, .grid = blocks, .posters = posters, .rows = rows
	};
	test_node_ranks = 1;
	team = test_start(2, 4 << 20, 0);
	test_node_ranks = 0;
	test_each(team, run_rounds);
	test_stop(team);
}

static void rounds_of_one_put_arrive(void)
{
	run(1, 1, 1);
}

/* Lanes of one wave, and of several. */
static void rounds_of_some_posters_arrive(void)
{
	run(BLOCKS, 8, 1);
}

static void rounds_of_all_threads_arrive(void)
{
	run(BLOCKS, ROUNDS_THREADS, UINT32_MAX);
}

const struct test rounds_tests[] = {
	TEST_ROW(rounds_of_one_put_arrive),
	TEST_ROW(rounds_of_some_posters_arrive),
	TEST_ROW(rounds_of_all_threads_arrive),
	{ 0 },
};
