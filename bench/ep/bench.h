/* The workload behind mori bench-ep: what to run, and what came of it. */
#ifndef MORI_BENCH_EP_BENCH_H
#define MORI_BENCH_EP_BENCH_H

#include "bench/ep/team.h"
#include "runtime/base/util.h"

#define MORI_EP_MAX_SIZES 32
#define MORI_EP_MAX_REPLAYS 1000
#define MORI_EP_TRACE_FILE "mori-trace.json"

enum mori_ep_command {
	MORI_EP_BENCH,
	MORI_EP_SWEEP,
	MORI_EP_STRESS,
	MORI_EP_OVERLAP,
	MORI_EP_TRACE,
	MORI_EP_PLAN /* only work out the memory */
};

struct mori_ep_outcome;

struct mori_ep_bench {
	struct mori_ep_plan plan;
	struct mori_shmem_config shmem; /* of this process's first rank */
	int local_ranks;		/* that this process runs */
	enum mori_ep_command command;
	int warmup, rounds, replays, slow_rank;
	bool tokens_may_shrink, verify, graph, flush;
	const char *trace_path;
	/* Called on rank 0 once the sizes are settled, before the work. */
	void (*on_planned)(const struct mori_ep_bench *bench,
			   const struct mori_ep_outcome *outcome);
	void *context;
};

/* Microseconds: the median of the rounds, and their range. */
struct mori_ep_time {
	double median, least, most;
};

struct mori_ep_phase_figures {
	struct mori_ep_time time;
	struct mori_ep_time apart; /* with a launch for each rank, if time is of a single launch */
	double bytes;		   /* that a rank receives or sends back, on average */
	double floor_usec;
	/* For a rank, on average, if there are several nodes. The proxies count network_bytes. */
	double network_bytes, network_rows, in_node_bytes;
};

struct mori_ep_figures {
	int tokens;
	struct mori_ep_phase_figures phases[MORI_EP_PHASES];
	struct mori_ep_time pair; /* a dispatch and a combine, in a stream of them */
};

/* Microseconds for a split call: alone, and with a delay as long after or between its halves. */
struct mori_ep_overlap_times {
	double alone, after, between;
};

/* The share of the call that the delay hid. Noise can put it a little outside 0 to 1. */
static inline double mori_ep_hidden_fraction(const struct mori_ep_overlap_times *overlap_times)
{
	/* After a delay, sleeping proxies slow the call. That time is not hidden work. */
	double in_turn = MIN(overlap_times->after, 2 * overlap_times->alone);

	return overlap_times->alone > 0 ? (in_turn - overlap_times->between) / overlap_times->alone
					: 0;
}

struct mori_ep_outcome {
	struct mori_gpu_info device;
	int sharers;			   /* the ranks on rank 0's device */
	struct mori_shmem_network network; /* rank 0's */
	bool emulated;			   /* some nodes are one machine */
	size_t heap_bytes, rank_bytes;
	double copy_rate; /* bytes read plus written in a second */
	bool single_launch;
	int sizes;
	struct mori_ep_figures figures[MORI_EP_MAX_SIZES];
	bool has_overlap;
	struct mori_ep_overlap_times overlap_times[MORI_EP_PHASES];
	bool verified;
	char wrong[256];  /* the first wrong data, on any rank */
	char error[1024]; /* why the run did not finish */
};

/** mori_ep_bench_run() - run this process's ranks; returns 0 even if data was wrong */
int mori_ep_bench_run(struct mori_ep_bench *bench, struct mori_ep_outcome *outcome);

/** mori_ep_bench_measure() - time each size that the command asks for, into @outcome */
int mori_ep_bench_measure(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			  struct mori_ep_outcome *outcome);

/* These two need the ranks' timers, and leave the outputs of @truth to be checked. */
int mori_ep_bench_overlap(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			  const struct mori_ep_truth *truth, struct mori_ep_outcome *outcome);
/** mori_ep_bench_record() - trace some rounds, with the slow rank slowed unless it is -1 */
int mori_ep_bench_record(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			 const struct mori_ep_truth *truth);

/** mori_ep_count_traffic() - make each call of @truth once more, and count what it moves */
int mori_ep_count_traffic(struct mori_ep_team *team, const struct mori_ep_truth *truth,
			  struct mori_ep_figures *figures);

/** mori_ep_copy_bytes() - the size of each of the two buffers of a process's copy test */
size_t mori_ep_copy_bytes(const struct mori_ep_bench *bench);

#endif
