/* What check and the benchmarks start on a node. It is not for people, so the help omits it. */
#include <sys/prctl.h>
#include <unistd.h>

#include "cli/collect/module_reader.h"
#include "cli/commands/shared/workloads.h"
#include "cli/probe/prober.h"
#include "cli/probe/workloads.h"
#include "cli/util/command.h"

static mori_worker_main *const workloads[MORI_WORKLOAD_COUNT] = {
	[MORI_WORKLOAD_SELFTEST] = mori_selftest_worker,
	[MORI_WORKLOAD_GPU_SPEED] = mori_gpu_speed_worker,
	[MORI_WORKLOAD_GPU_SOAK] = mori_gpu_soak_worker,
	[MORI_WORKLOAD_RCCL] = mori_rccl_worker,
	[MORI_WORKLOAD_BENCH_EP] = mori_bench_ep_worker,
	[MORI_WORKLOAD_BENCH_IO] = mori_bench_io_worker,
};

static int run_agent(int argc, char **argv)
{
	/* Started as /proc/self/exe, it would be "exe" in ps and among a NIC's users. */
	prctl(PR_SET_NAME, "mori");
	if (argc == 2 && mori_same(argv[1], "--protocol")) {
		puts(mori_build_id);
		return MORI_EXIT_OK;
	}
	if (argc == 3 && mori_same(argv[1], "--worker") && mori_workload_find(argv[2]) >= 0)
		return mori_worker_run(workloads[mori_workload_find(argv[2])]);
	if (argc > 1 && mori_same(argv[1], MORI_MODULE_READER_FLAG))
		return mori_module_reader_main(argc - 2, argv + 2);
	if (argc > 1 || isatty(STDIN_FILENO)) {
		mori_complain("'mori check PEER' starts the agent; see 'mori check --help'");
		return MORI_EXIT_USAGE;
	}
	return mori_agent_serve(STDIN_FILENO, STDOUT_FILENO, MORI_AGENT_LOGIN, &mori_probe_service);
}

const struct mori_subcommand mori_agent_command = { "agent", NULL, run_agent };
