/* Timing with the device's own events. A round is the mean of some replays, over all ranks. */
#include <stdlib.h>

#include "bench/ep/bench.h"
#include "runtime/base/clock.h"
#include "runtime/base/log.h"

#define MIB ((size_t)1 << 20)
#define GPU_COPY_BYTES (1024 * MIB)
/* As much as the largest GPU cache. */
#define FLUSH_BYTES (256 * MIB)
#define COPIES 7
/* Beside the two phases, both in a row. */
#define PAIR MORI_EP_PHASES
#define KINDS (PAIR + 1)

struct meter {
	const struct mori_ep_bench *bench;
	struct mori_ep_team *team;
	bool together;
	char *buffer; /* two halves, for the copy */
	size_t half;
	void *graphs[KINDS];
	void *events[MORI_EP_MAX_REPLAYS][MORI_EP_PHASES][2];
	double *rounds[KINDS];
};

/* A CPU's caches are so unequal that only a copy as large as the work compares with it. */
size_t mori_ep_copy_bytes(const struct mori_ep_bench *bench)
{
	const struct mori_ep_plan *plan = &bench->plan;
	size_t moved = mori_ep_result_bytes(plan) * plan->config.max_tokens *
		       MIN(plan->ranks * mori_ep_rank_owners(plan), plan->config.top_k);

	if (bench->command != MORI_EP_BENCH && bench->command != MORI_EP_SWEEP)
		return 0;
	if (bench->shmem.device != MORI_DEVICE_CPU)
		return GPU_COPY_BYTES;
	return roundup(MIN(moved, 256 * MIB) * bench->local_ranks, MIB);
}

static int wait_for_all(const struct meter *meter)
{
	int err = mori_ep_team_wait(meter->team);

	return err ? err : mori_shmem_status(meter->team->members[0].shmem, NULL);
}

static int mark(const struct meter *meter, void *event)
{
	return mori_gpu_event_record(meter->team->gpu, event, meter->team->stream);
}

static int add_elapsed(const struct meter *meter, void *const events[2], double weight,
		       double *usec)
{
	double seconds = 0;
	int err = mori_gpu_event_elapsed(meter->team->gpu, events[0], events[1], &seconds);

	*usec += seconds * 1e6 * weight;
	return err;
}

/* Replaces each value by its mean over the ranks, and summarises them. */
static int summarise(const struct meter *meter, double *values, int count,
		     struct mori_ep_time *time)
{
	int err = mori_ep_team_average(meter->team, values, count);

	time->median = mori_median(values, count);
	time->least = values[0];
	time->most = values[count - 1];
	return err;
}

static int copy_own_share(struct mori_ep_member *member, const void *context)
{
	const struct meter *meter = context;
	size_t bytes = meter->half / meter->team->count;
	char *from = meter->buffer + (member - meter->team->members) * bytes;

	return mori_gpu_copy_async(member->gpu, from + meter->half, from, bytes, member->stream);
}

/* One copy keeps a GPU busy. On the CPU each rank brings a core. */
static int copy_halves(struct meter *meter)
{
	struct mori_ep_team *team = meter->team;

	if (meter->bench->shmem.device == MORI_DEVICE_CPU)
		return mori_ep_team_fan_out(team, copy_own_share, meter);
	return mori_gpu_copy_async(team->gpu, meter->buffer + meter->half, meter->buffer,
				   meter->half, team->stream);
}

static int time_copy(struct meter *meter, double *usec)
{
	void *const *events = meter->events[0][0];
	/* The first of two keeps the device busy while the host queues the second. */
	int err = copy_halves(meter);

	if (!err)
		err = mori_ep_team_barrier(meter->team);
	if (!err)
		err = mark(meter, events[0]);
	if (!err)
		err = copy_halves(meter);
	if (!err)
		err = mark(meter, events[1]);
	if (!err)
		err = wait_for_all(meter);
	return err ? err : add_elapsed(meter, events, 1, usec);
}

static int measure_copy(struct meter *meter, double *rate)
{
	double times[COPIES] = { 0 };
	struct mori_ep_time time;
	int err = mori_gpu_fill(meter->team->gpu, meter->buffer, 0xa5, 2 * meter->half);

	for (int i = 0; i < COPIES && !err; i++)
		err = time_copy(meter, &times[i]);
	if (!err)
		err = summarise(meter, times, COPIES, &time);
	if (!err)
		*rate = 2e6 * meter->half / time.median;
	return err;
}

static int call(struct meter *meter, int kind)
{
	int err = 0;

	if (meter->graphs[kind])
		return mori_gpu_graph_launch(meter->team->gpu, meter->graphs[kind],
					     meter->team->stream);
	if (kind != PAIR)
		return mori_ep_team_call(meter->team, kind, meter->together);
	for (int i = 0; i < 2 * meter->bench->replays && !err; i++)
		err = mori_ep_team_call(meter->team, i % 2, meter->together);
	return err;
}

static int capture(struct meter *meter, int kind)
{
	struct mori_ep_team *team = meter->team;
	int ended, err = mori_gpu_capture_begin(team->gpu, team->stream);

	if (err)
		return err;
	err = call(meter, kind);
	ended = mori_gpu_capture_end(team->gpu, team->stream, &meter->graphs[kind]);
	return err ? err : ended;
}

static int queue_timed(struct meter *meter, int kind, void *const events[2])
{
	int err = 0;

	if (meter->bench->flush)
		err = mori_gpu_fill_async(meter->team->gpu, meter->buffer, 0xa5,
					  MIN(FLUSH_BYTES, 2 * meter->half), meter->team->stream);
	if (!err)
		err = mori_ep_team_barrier(meter->team);
	if (!err)
		err = mark(meter, events[0]);
	if (!err)
		err = call(meter, kind);
	return err ? err : mark(meter, events[1]);
}

static int time_round(struct meter *meter, int round)
{
	int replays = meter->bench->replays, err = 0;

	for (int kind = 0; kind < KINDS; kind++)
		meter->rounds[kind][round] = 0;
	for (int i = 0; i < 2 * replays && !err; i++)
		err = queue_timed(meter, i % 2, meter->events[i / 2][i % 2]);
	if (!err)
		err = wait_for_all(meter);
	for (int i = 0; i < 2 * replays && !err; i++)
		err = add_elapsed(meter, meter->events[i / 2][i % 2], 1.0 / replays,
				  &meter->rounds[i % 2][round]);
	if (!err)
		err = queue_timed(meter, PAIR, meter->events[0][0]);
	if (!err)
		err = wait_for_all(meter);
	return err ? err
		   : add_elapsed(meter, meter->events[0][0], 1.0 / replays,
				 &meter->rounds[PAIR][round]);
}

/* The timed calls are checked too: their outputs are poisoned first, and read after the last. */
static int time_rounds(struct meter *meter, const struct mori_ep_truth *truth, bool together,
		       struct mori_ep_time times[KINDS])
{
	const struct mori_ep_bench *bench = meter->bench;
	int err = mori_ep_team_step(meter->team, mori_ep_member_poison, truth);

	/* HIP runs a graph's branches on a few queues, where ranks would wait behind each other. */
	bool branches = meter->team->count > 1 && !(together && mori_ep_team_can_join(meter->team));
	bool graph = bench->graph && !(branches && bench->shmem.device == MORI_DEVICE_HIP);

	meter->together = together;
	for (int kind = 0; kind < KINDS && graph && !err; kind++)
		err = capture(meter, kind);
	for (int round = -bench->warmup; round < bench->rounds && !err; round++)
		err = time_round(meter, MAX(round, 0));
	/* After a failure, kernels may still be queued. */
	if (err)
		mori_gpu_stream_wait(meter->team->gpu, meter->team->stream,
				     mori_deadline_in(bench->shmem.timeout_seconds));
	for (int kind = 0; kind < KINDS; kind++) {
		mori_gpu_graph_destroy(meter->team->gpu, meter->graphs[kind]);
		meter->graphs[kind] = NULL;
		if (!err)
			err = summarise(meter, meter->rounds[kind], bench->rounds, &times[kind]);
	}
	return err || !bench->verify ? err : mori_ep_team_check(meter->team, truth);
}

/* The floor reads or writes each token that is sent once, and likewise each row received. */
static void count_bytes(const struct meter *meter, const struct mori_ep_truth *truth,
			double copy_rate, struct mori_ep_figures *figures)
{
	const struct mori_ep_plan *plan = truth->plan;
	const size_t token_bytes[] = { mori_ep_input_bytes(plan), mori_ep_result_bytes(plan) };
	const size_t row_bytes[] = { mori_ep_row_bytes(plan), mori_ep_result_bytes(plan) };
	int32_t owners[MORI_EP_MOST_OWNERS];
	double tokens = 0, rows = 0;

	for (int rank = 0; rank < plan->ranks; rank++)
		tokens += truth->ranks[rank].tokens;
	for (int origin = 0; origin < plan->ranks * plan->config.max_tokens; origin++)
		rows += mori_ep_truth_owners(truth, origin, owners);
	for (int phase = 0; phase < MORI_EP_PHASES; phase++) {
		double bytes =
			(tokens * token_bytes[phase] + rows * row_bytes[phase]) / plan->ranks;

		figures->phases[phase].bytes = rows / plan->ranks * row_bytes[phase];
		figures->phases[phase].floor_usec = 1e6 * bytes * meter->team->count / copy_rate;
	}
}

static int measure_size(struct meter *meter, int tokens, struct mori_ep_outcome *outcome)
{
	struct mori_ep_truth *truth =
		mori_ep_truth_create(&meter->bench->plan, tokens, outcome->sizes);
	struct mori_ep_figures *figures = &outcome->figures[outcome->sizes];
	struct mori_ep_time times[KINDS] = { 0 }, apart[KINDS] = { 0 };
	int err;

	if (!truth)
		return -ENOMEM;
	err = mori_ep_team_round(meter->team, truth, true, meter->bench->verify);
	if (!err && mori_ep_is_multi_node(truth->plan))
		err = mori_ep_count_traffic(meter->team, truth, figures);
	if (!err)
		err = time_rounds(meter, truth, true, times);
	if (!err && outcome->single_launch)
		err = time_rounds(meter, truth, false, apart);
	figures->tokens = tokens;
	figures->pair = times[PAIR];
	for (int phase = 0; phase < MORI_EP_PHASES; phase++) {
		figures->phases[phase].time = times[phase];
		figures->phases[phase].apart = apart[phase];
	}
	count_bytes(meter, truth, outcome->copy_rate, figures);
	outcome->sizes += !err;
	mori_ep_truth_free(truth);
	return err;
}

static int open_meter(struct meter *meter)
{
	struct mori_gpu *gpu = meter->team->gpu;
	int err = mori_gpu_alloc(gpu, MORI_GPU_MEMORY_DEVICE, 2 * meter->half,
				 (void **)&meter->buffer);

	for (int i = 0; i < 4 * meter->bench->replays && !err; i++)
		err = mori_gpu_event_create(gpu, true, &meter->events[i / 4][i / 2 % 2][i % 2]);
	for (int kind = 0; kind < KINDS && !err; kind++) {
		meter->rounds[kind] = calloc(meter->bench->rounds, sizeof(double));
		if (!meter->rounds[kind])
			err = mori_log_errno(ENOMEM, "make room for the times");
	}
	return err;
}

static void close_meter(struct meter *meter)
{
	for (int kind = 0; kind < KINDS; kind++)
		free(meter->rounds[kind]);
	for (int i = 0; i < 4 * meter->bench->replays; i++)
		mori_gpu_event_destroy(meter->team->gpu, meter->events[i / 4][i / 2 % 2][i % 2]);
	mori_gpu_free(meter->team->gpu, MORI_GPU_MEMORY_DEVICE, meter->buffer);
}

int mori_ep_bench_measure(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			  struct mori_ep_outcome *outcome)
{
	struct meter meter = { bench, team, .half = mori_ep_copy_bytes(bench) };
	int most = bench->plan.config.max_tokens, err = open_meter(&meter);

	outcome->single_launch = mori_ep_team_can_join(team);
	if (!err)
		err = measure_copy(&meter, &outcome->copy_rate);
	for (int tokens = 1; bench->command == MORI_EP_SWEEP && tokens < most && !err; tokens *= 2)
		err = measure_size(&meter, tokens, outcome);
	if (!err)
		err = measure_size(&meter, most, outcome);
	close_meter(&meter);
	return err;
}
