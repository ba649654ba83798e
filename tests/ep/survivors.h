/* A masking job that loses ranks, and what each of the others must deliver. Sets are bit masks. */
#ifndef MORI_TESTS_EP_SURVIVORS_H
#define MORI_TESTS_EP_SURVIVORS_H

#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define MOST_RANKS 9
#define TOKENS 12
#define SHORT_SECONDS 0.2
#define LONG_SECONDS 100

struct job {
	struct mori_ep_plan plan;
	struct mori_ep_team *team;
	struct mori_ep_member *lost;
	unsigned lost_earlier;
	/* For each rank: the sources that it does not hear, and the ranks that it does not reach.
	 */
	unsigned unheard[MOST_RANKS], unreached[MOST_RANKS];
	const struct mori_ep_truth *truths[MOST_RANKS];
};

#define EACH_SURVIVOR(member, job)                                                                 \
	for (struct mori_ep_member * (member) = (job)->team->members;                              \
	     (member) < (job)->team->members + (job)->team->count; (member)++)                     \
		if ((member) != (job)->lost && !((job)->lost_earlier >> (member)->rank & 1))

static inline struct job job_of(int ranks, int node_ranks)
{
	struct job job = { test_plan(ranks) };

	job.plan.node_ranks = node_ranks;
	job.plan.config.mask_late_ranks = 1;
	/* Across nodes, blocks that differ on an eviction race for rows until the step is repeated.
	 */
	job.plan.config.grid.blocks = node_ranks ? 1 : 3;
	job.plan.count_experts = true;
	return job;
}

static inline void settle(struct mori_ep_member *member)
{
	OK(mori_shmem_quiet(member->shmem, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
}

static inline void start(struct job *job, int lost)
{
	job->team = test_start_nodes(&job->plan);
	job->lost = &job->team->members[lost];
	OK(mori_ep_team_round(job->team, test_truth(&job->plan, job->plan.config.max_tokens, 0),
			      true, true));
	settle(job->lost);
}

static inline void expect_to_lack(struct job *job, bool its_tokens, bool its_experts)
{
	for (int rank = 0; rank < MOST_RANKS; rank++) {
		job->unheard[rank] = its_tokens << job->lost->rank | job->lost_earlier;
		job->unreached[rank] = its_experts << job->lost->rank | job->lost_earlier;
	}
}

/* As monitor and proxy do when a process ends. No deadline is then needed, or can be missed. */
static inline void report_death(struct job *job)
{
	EACH_SURVIVOR(member, job) {
		struct mori_proxy *proxy = member->shmem->network.proxy;

		mori_rank_set_add_atomic(&member->ep->link.report->ended, job->lost->rank);
		if (member->shmem->network.ibgda)
			mori_rank_set_add_atomic(
				&mori_ibgda_port(member->shmem->network.ibgda).status->lost,
				job->lost->rank);
		if (proxy)
			mori_rank_set_add_atomic(&mori_proxy_port(proxy).ring->status.lost,
						 job->lost->rank);
	}
}

static inline void set_deadlines(struct job *job, double seconds)
{
	EACH_SURVIVOR(member, job)
		test_set_deadline(member, seconds);
}

static inline void step(struct job *job, mori_ep_step *take)
{
	EACH_SURVIVOR(member, job)
		OK(take(member, job->truths[member->rank]));
}

static inline void load(struct job *job, int round)
{
	EACH_SURVIVOR(member, job) {
		struct mori_ep_truth *truth =
			test_truth(&job->plan, job->plan.config.max_tokens, round);

		for (int rank = 0; rank < job->plan.ranks; rank++) {
			truth->ranks[rank].sends_nothing = job->unheard[member->rank] >> rank & 1;
			truth->ranks[rank].owns_nothing = job->unreached[member->rank] >> rank & 1;
		}
		job->truths[member->rank] = truth;
	}
	step(job, mori_ep_member_load);
}

static inline void send_half(struct mori_ep_member *member, enum mori_ep_phase phase)
{
	OK(phase == MORI_EP_DISPATCH
		   ? mori_ep_dispatch_send(member->ep, &member->dispatch, member->stream)
		   : mori_ep_combine_send(member->ep, &member->combine, member->stream));
}

static inline void receive_half(struct mori_ep_member *member, enum mori_ep_phase phase)
{
	OK(phase == MORI_EP_DISPATCH ? mori_ep_dispatch_receive(member->ep, 0, member->stream)
				     : mori_ep_combine_receive(member->ep, member->stream));
}

/* All have sent before the deadline runs, so that on a busy machine only the lost rank is late. */
static inline void call(struct job *job, enum mori_ep_phase phase, double seconds)
{
	set_deadlines(job, seconds);
	EACH_SURVIVOR(member, job)
		send_half(member, phase);
	EACH_SURVIVOR(member, job)
		settle(member);
	EACH_SURVIVOR(member, job)
		receive_half(member, phase);
	EACH_SURVIVOR(member, job)
		OK(mori_ep_synchronize(member->ep, member->stream));
}

static inline void check(struct job *job)
{
	step(job, mori_ep_member_check_dispatch);
	step(job, mori_ep_member_check_combine);
	if (mori_ep_team_wrong(job->team))
		FAIL("%s", mori_ep_team_wrong(job->team));
}

static inline void exchange(struct job *job, double dispatch_seconds, double combine_seconds)
{
	call(job, MORI_EP_DISPATCH, dispatch_seconds);
	step(job, mori_ep_member_run_experts);
	call(job, MORI_EP_COMBINE, combine_seconds);
	check(job);
}

static inline void run_round(struct job *job, int round)
{
	load(job, round);
	exchange(job, LONG_SECONDS, LONG_SECONDS);
}

static inline void expect_masks(struct job *job)
{
	EACH_SURVIVOR(member, job) {
		uint8_t masked[MOST_RANKS];
		unsigned mask = 0;

		CHECK(mori_ep_get_mask(member->ep, masked, MOST_RANKS) >= 0);
		for (int rank = 0; rank < job->plan.ranks; rank++)
			mask |= masked[rank] << rank;
		EQUAL(mask, job->unheard[member->rank] | job->unreached[member->rank]);
	}
}

static inline void finish_without(struct job *job)
{
	expect_to_lack(job, true, true);
	run_round(job, 9);
	expect_masks(job);
	test_stop(job->team);
}

#endif
