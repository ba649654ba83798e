/* The workload of mori trace: traced rounds of dispatch and combine, checked afterwards. */
#include <mori/trace.h>

#include "bench/ep/bench.h"
#include "kernels/comm/rank_set.h"
#include "runtime/base/clock.h"

/* A rank that is slowed is late by the time of some rounds, so that it shows at any size. */
#define SLOW_ROUNDS 3
#define MIN_SLOW_USEC 20000

struct recorder {
	const struct mori_ep_bench *bench;
	struct mori_ep_team *team;
	struct mori_trace *traces[MORI_MAX_RANKS];
	double slow_usec;
};

static int queue_round(struct mori_ep_member *member, const void *context)
{
	const struct recorder *recorder = context;
	int err = 0;

	if (member->rank == recorder->bench->slow_rank && recorder->slow_usec)
		err = mori_timer_delay(&member->timer, recorder->slow_usec * 1e-6, member->stream);
	if (!err)
		err = mori_ep_member_call(member, MORI_EP_DISPATCH, member->stream);
	return err ? err : mori_ep_member_call(member, MORI_EP_COMBINE, member->stream);
}

static int barrier(struct mori_ep_member *member, const void *context MORI_UNUSED)
{
	return mori_shmem_host_barrier(member->shmem);
}

static int write_trace(struct mori_ep_member *member, const void *context)
{
	const struct recorder *recorder = context;
	struct mori_trace *trace = recorder->traces[member - recorder->team->members];
	int err = mori_trace_stop(trace);

	return err ? err : mori_trace_write(trace, recorder->bench->trace_path, NULL);
}

static int run_rounds(struct recorder *recorder, void *graph, int rounds)
{
	struct mori_ep_team *team = recorder->team;
	int waited, err = mori_ep_team_each(team, barrier, NULL);

	for (int round = 0; round < rounds && !err; round++)
		err = graph ? mori_gpu_graph_launch(team->gpu, graph, team->stream)
			    : mori_ep_team_fan_out(team, queue_round, recorder);
	waited = mori_ep_team_wait(team);
	return err ? err : waited;
}

static int choose_delay(struct recorder *recorder)
{
	int64_t start = mori_now();
	int err = run_rounds(recorder, NULL, 1);

	recorder->slow_usec =
		MAX(SLOW_ROUNDS * (mori_now() - start) / MORI_MICROSECOND, MIN_SLOW_USEC);
	return err;
}

/* The graph is captured before tracing starts, as a server's is. */
static int record(struct recorder *recorder, const struct mori_ep_truth *truth)
{
	const struct mori_ep_bench *bench = recorder->bench;
	struct mori_ep_team *team = recorder->team;
	void *graph = NULL;
	int err = mori_ep_team_round(team, truth, false, bench->verify);

	if (!err && bench->slow_rank >= 0)
		err = choose_delay(recorder);
	if (!err && bench->graph)
		err = mori_ep_team_capture(team, queue_round, recorder, &graph);
	if (!err)
		err = run_rounds(recorder, graph, bench->warmup);
	if (!err)
		err = mori_ep_team_step(team, mori_ep_member_poison, truth);
	/* One after the other, since each reads the device's clock with a kernel. */
	for (int i = 0; i < team->count && !err; i++) {
		err = mori_trace_start(recorder->traces[i]);
		if (!err)
			err = mori_trace_clear(recorder->traces[i]);
	}
	if (!err)
		err = run_rounds(recorder, graph, bench->rounds);
	mori_gpu_graph_destroy(team->gpu, graph);
	return err ? err : mori_ep_team_each(team, write_trace, recorder);
}

int mori_ep_bench_record(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			 const struct mori_ep_truth *truth)
{
	struct recorder recorder = { bench, team };
	int err = 0;

	for (int i = 0; i < team->count && !err; i++)
		err = mori_trace_open(team->members[i].shmem, NULL, &recorder.traces[i]);
	if (!err)
		err = record(&recorder, truth);
	for (int i = 0; i < team->count; i++)
		mori_trace_close(recorder.traces[i]);
	return err;
}
