/* The ranks that this process runs, all on one device. */
#ifndef MORI_BENCH_EP_TEAM_H
#define MORI_BENCH_EP_TEAM_H

#include "bench/ep/member.h"

typedef int mori_ep_work(struct mori_ep_member *member, const void *context);

struct mori_ep_team {
	int count;
	struct mori_ep_member *members;
	struct mori_gpu *gpu;
	void *stream, *fork;
	char error[1024]; /* the error of the first rank that failed */
};

/** mori_ep_team_open() - start @count ranks, from @config->rank on; close it even if this fails */
int mori_ep_team_open(struct mori_ep_team *team, const struct mori_shmem_config *config, int count);
void mori_ep_team_close(struct mori_ep_team *team);

/** mori_ep_team_init() - create each rank's handle and arrays for @plan, releasing earlier ones */
int mori_ep_team_init(struct mori_ep_team *team, const struct mori_ep_plan *plan);

/** mori_ep_team_each() - run @work for every rank at once, each on a thread */
int mori_ep_team_each(struct mori_ep_team *team, mori_ep_work *work, const void *context);
int mori_ep_team_step(struct mori_ep_team *team, mori_ep_step *step,
		      const struct mori_ep_truth *truth);

/** mori_ep_team_fan_out() - have each rank put work on its own stream, within the team's */
int mori_ep_team_fan_out(struct mori_ep_team *team, mori_ep_work *enqueue, const void *context);

/** mori_ep_team_capture() - make a graph of such a fan-out */
int mori_ep_team_capture(struct mori_ep_team *team, mori_ep_work *enqueue, const void *context,
			 void **graph);

/** mori_ep_team_barrier() - put a barrier with the other processes, if any, on the team's stream */
int mori_ep_team_barrier(struct mori_ep_team *team);

/** mori_ep_team_average() - replace each of @count values by its mean over the processes */
int mori_ep_team_average(struct mori_ep_team *team, double *values, int count);

/** mori_ep_team_can_join() - whether all its ranks fit in one launch */
bool mori_ep_team_can_join(const struct mori_ep_team *team);

/** mori_ep_team_call() - put a phase on the team's stream, in one launch or in one for each rank */
int mori_ep_team_call(struct mori_ep_team *team, enum mori_ep_phase phase, bool together);

/** mori_ep_team_wait() - wait for the team's stream; fails if any rank's kernels have */
int mori_ep_team_wait(struct mori_ep_team *team);

/** mori_ep_team_run() - call a phase, and wait for it */
int mori_ep_team_run(struct mori_ep_team *team, enum mori_ep_phase phase, bool together);

/** mori_ep_team_check() - check what the latest dispatch and combine left */
int mori_ep_team_check(struct mori_ep_team *team, const struct mori_ep_truth *truth);

/** mori_ep_team_round() - dispatch and combine @truth once, checking both if @verify */
int mori_ep_team_round(struct mori_ep_team *team, const struct mori_ep_truth *truth, bool together,
		       bool verify);

/**
 * mori_ep_team_stress() - checked rounds, each with new data and with no barrier
 * @slow_rank: sleeps at random before it reads or writes each buffer
 */
int mori_ep_team_stress(struct mori_ep_team *team, int rounds, int slow_rank);

/** mori_ep_team_wrong() - the first wrong data that one of its ranks has found, or NULL */
const char *mori_ep_team_wrong(const struct mori_ep_team *team);

#endif
