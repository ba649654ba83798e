#include <errno.h>
#include <stdlib.h>

#include "cli/commands/shared/bench_ep_nodes.h"
#include "cli/commands/shared/bench_ep_options.h"
#include "cli/commands/shared/listen.h"
#include "cli/commands/shared/workloads.h"
#include "cli/report/bench_ep.h"
#include "cli/util/command.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/shmem/shmem.h"

#define LISTEN_SECONDS 3600

static void publish(const char *type, const struct mori_ep_bench *bench,
		    const struct mori_ep_outcome *outcome)
{
	const struct mori_ep_options *options = bench->context;
	MORI_AUTO_JSON json_t *report = mori_ep_report(bench, outcome);

	if (options->agent)
		mori_worker_emit(options->agent, type, json_pack("{sO}", "report", report));
	else
		mori_ep_print_event(type, report, options->json, NULL);
}

static void report_plan(const struct mori_ep_bench *bench, const struct mori_ep_outcome *outcome)
{
	publish("plan", bench, outcome);
}

static int make_bench(const struct mori_ep_options *options, struct mori_ep_bench *bench)
{
	bool on_cpu = bench->shmem.device == MORI_DEVICE_CPU,
	     traces = options->command == MORI_EP_TRACE;
	size_t heap_bytes;

	bench->plan = mori_ep_options_plan(options, bench->shmem.device);
	bench->shmem.ranks = options->ranks;
	bench->shmem.timeout_seconds = options->timeout;
	bench->command = options->command;
	bench->warmup = options->warmup;
	bench->rounds = mori_given_or(options->rounds, options->command == MORI_EP_STRESS ? 100
						       : traces				  ? 5
											  : 10);
	bench->replays = mori_given_or(options->replays, on_cpu ? 3 : 10);
	bench->slow_rank = mori_given_or(options->slow_rank, traces ? -1 : options->ranks - 1);
	bench->trace_path = options->trace_path ? options->trace_path : MORI_EP_TRACE_FILE;
	bench->tokens_may_shrink = options->tokens == MORI_NOT_GIVEN;
	bench->verify = options->verify;
	bench->graph = options->graph;
	bench->flush = mori_given_or(options->flush, !on_cpu);
	bench->on_planned = report_plan;
	bench->context = (void *)options;
	/* Rank 0 writes the trace, and a worker has a path only if its own node named it. */
	if (traces && !bench->shmem.rank && !options->trace_path) {
		mori_complain("another node may not ask for '--cmd=trace'");
		return MORI_EXIT_USAGE;
	}
	if (bench->slow_rank >= options->ranks) {
		mori_complain("--slow-rank is %d, and the ranks are 0 to %d", bench->slow_rank,
			      options->ranks - 1);
		return MORI_EXIT_USAGE;
	}
	if (options->ranks % mori_ep_node_ranks(&bench->plan)) {
		mori_complain(
			"%d ranks do not make nodes of %d; change --gpu-per-node or --world-size",
			options->ranks, options->node_ranks);
		return MORI_EXIT_USAGE;
	}
	return mori_ep_plan_heap_bytes(&bench->plan, &heap_bytes) ? MORI_EXIT_USAGE : MORI_EXIT_OK;
}

static int find_device(const struct mori_ep_options *options, enum mori_device_kind *kind,
		       int *count)
{
	char no_hip[256] = "", no_cuda[256] = "";

	*kind = options->device == MORI_EP_ON_CPU ? MORI_DEVICE_CPU : MORI_DEVICE_AUTO;
	if (mori_device_find(kind, count))
		return MORI_EXIT_INCOMPLETE;
	if (options->device != MORI_EP_ON_GPU || *kind != MORI_DEVICE_CPU)
		return MORI_EXIT_OK;
	mori_gpu_count(MORI_DEVICE_HIP, no_hip, sizeof(no_hip));
	mori_gpu_count(MORI_DEVICE_CUDA, no_cuda, sizeof(no_cuda));
	mori_complain("there is no GPU. HIP: %s. CUDA: %s", no_hip, no_cuda);
	return MORI_EXIT_INCOMPLETE;
}

static int run_here(struct mori_ep_bench *bench)
{
	struct mori_ep_outcome outcome;
	int err = mori_ep_bench_run(bench, &outcome);

	if (bench->shmem.rank == 0)
		publish("result", bench, &outcome);
	else if (err && *outcome.wrong)
		mori_complain("%s", outcome.wrong);
	return *outcome.wrong ? MORI_EXIT_FAILED : err ? MORI_EXIT_INCOMPLETE : MORI_EXIT_OK;
}

static int run_as_workers(struct mori_ep_options *options)
{
	MORI_AUTO_JSON json_t *values = mori_ep_options_to_json(options);
	struct mori_ep_job job = { &options->targets,
				   values,
				   mori_given_or(options->ranks, 0),
				   mori_given_or(options->node_ranks, 0),
				   options->device == MORI_EP_ON_CPU,
				   options->json,
				   options->timeout,
				   options->command == MORI_EP_TRACE ? options->trace_path : NULL };

	return mori_ep_job_run(&job);
}

static int join_launcher(struct mori_ep_options *options, struct mori_ep_bench *bench)
{
	int status;

	if (mori_given_or(options->ranks, bench->shmem.ranks) != bench->shmem.ranks ||
	    options->launch == MORI_EP_LAUNCH_THREADS) {
		mori_complain(
			"a launcher has started %d ranks, so leave out --world-size and --launch",
			bench->shmem.ranks);
		return MORI_EXIT_USAGE;
	}
	options->ranks = bench->shmem.ranks;
	bench->local_ranks = 1;
	status = make_bench(options, bench);
	return status ? status : run_here(bench);
}

static int start_ranks(struct mori_ep_options *options, struct mori_ep_bench *bench, int gpus)
{
	struct mori_rendezvous rendezvous;
	int status;

	options->ranks = mori_given_or(options->ranks, gpus > 1 ? MIN(gpus, MORI_MAX_RANKS)
						       : gpus	? 8
								: 2);
	if (options->launch == MORI_EP_LAUNCH_AUTO)
		options->launch = gpus && gpus < options->ranks ? MORI_EP_LAUNCH_THREADS
								: MORI_EP_LAUNCH_PROCESSES;
	status = make_bench(options, bench);
	if (status)
		return status;
	if (options->launch == MORI_EP_LAUNCH_PROCESSES && options->ranks > 1)
		return run_as_workers(options);
	if (mori_rendezvous_create(true, &rendezvous))
		return MORI_EXIT_INCOMPLETE;
	bench->shmem = (struct mori_shmem_config){
		sizeof(bench->shmem), mori_shmem_id_of(&rendezvous),	  0, options->ranks,
		bench->shmem.device,  .timeout_seconds = options->timeout
	};
	bench->local_ranks = options->ranks;
	return run_here(bench);
}

static int run_on_this_node(struct mori_ep_options *options)
{
	struct mori_ep_bench bench = { .shmem.size = sizeof(bench.shmem) };
	int count, status, err;

	/* Kernels that wait for each other must not share one of the driver's queues. */
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
	setenv("GPU_MAX_HW_QUEUES", "16", 0);
	status = find_device(options, &bench.shmem.device, &count);
	if (status)
		return status;
	err = mori_shmem_read_launcher(&bench.shmem);
	if (err && err != -ENOENT)
		return err == -EINVAL ? MORI_EXIT_USAGE : MORI_EXIT_INCOMPLETE;
	/* A shell from srun --pty is a job of one task, and no rank. */
	if (!err && bench.shmem.ranks > 1)
		return join_launcher(options, &bench);
	return start_ranks(options, &bench, bench.shmem.device == MORI_DEVICE_CPU ? 0 : count);
}

int mori_bench_ep_worker(struct mori_channel *agent, json_t *request)
{
	struct mori_ep_options options = { .agent = agent };

	if (!mori_ep_options_from_json(mori_json(request, "options"), &options))
		return MORI_EXIT_USAGE;
	options.trace_path = mori_env_text(MORI_WORKER_TRACE_PATH);
	options.ranks = (int)mori_json_int(request, "world_size", 1);
	return run_on_this_node(&options);
}

static int run_bench_ep(int argc, char **argv)
{
	struct mori_ep_options options = { 0 };
	struct mori_reach *reach = &options.targets.reach;
	int status;

	mori_ep_options_read(argc, argv, &options);
	if (!options.targets.hosts.count && !reach->listen)
		return run_on_this_node(&options);
	if (options.launch == MORI_EP_LAUNCH_THREADS) {
		mori_complain("across nodes each rank is a process, so leave out --launch");
		status = MORI_EXIT_USAGE;
	} else if (reach->listen) {
		reach->deadline = mori_deadline_in(LISTEN_SECONDS);
		status = mori_listen(reach, "bench-ep", options.json);
	} else {
		status = run_as_workers(&options);
	}
	mori_hosts_free(&options.targets.hosts);
	return status;
}

const struct mori_subcommand mori_bench_ep_command = {
	"bench-ep", "Check and time expert-parallel dispatch and combine", run_bench_ep
};
