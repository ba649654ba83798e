#include "bench/ep/team.h"

#include <pthread.h>
#include <stdlib.h>

#include "kernels/ep/args.h"
#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"

#define POISONED_ROWS 64
#define MAX_DELAY (2 * MORI_MILLISECOND)

struct job {
	struct mori_ep_member *member;
	mori_ep_work *work;
	const void *context;
	pthread_t thread;
	bool started;
	int err;
	char error[512];
};

static void *run_job(void *argument)
{
	struct job *job = argument;

	job->err = job->work(job->member, job->context);
	if (job->err)
		MORI_COPY_TEXT(job->error, mori_last_error());
	return NULL;
}

int mori_ep_team_each(struct mori_ep_team *team, mori_ep_work *work, const void *context)
{
	struct job *jobs = calloc(team->count + 1, sizeof(*jobs));
	int err = 0;

	if (!jobs)
		return mori_log_errno(ENOMEM, "start %d ranks' threads", team->count);
	for (int i = team->count - 1; i >= 0; i--) {
		struct job *job = &jobs[i];

		*job = (struct job){ &team->members[i], work, context };
		job->started = i && !pthread_create(&job->thread, NULL, run_job, job);
		/* Without its thread a rank runs late, and the others name it at their deadline. */
		if (!job->started)
			run_job(job);
	}
	for (int i = 0; i < team->count; i++) {
		if (jobs[i].started)
			pthread_join(jobs[i].thread, NULL);
		if (jobs[i].err && !*team->error)
			MORI_COPY_TEXT(team->error, jobs[i].error);
		err = err ? err : jobs[i].err;
	}
	free(jobs);
	return err;
}

struct step {
	mori_ep_step *take;
	const struct mori_ep_truth *truth;
};

static int take_step(struct mori_ep_member *member, const void *context)
{
	const struct step *step = context;

	return step->take(member, step->truth);
}

int mori_ep_team_step(struct mori_ep_team *team, mori_ep_step *step,
		      const struct mori_ep_truth *truth)
{
	return mori_ep_team_each(team, take_step, &(struct step){ step, truth });
}

static int open_member(struct mori_ep_member *member, const void *context)
{
	struct mori_shmem_config config = *(const struct mori_shmem_config *)context;
	int err;

	config.rank = member->rank;
	err = mori_shmem_init(&config, &member->shmem);
	if (err)
		return err;
	member->gpu = member->shmem->gpu;
	return mori_gpu_event_create(member->gpu, false, &member->event);
}

int mori_ep_team_open(struct mori_ep_team *team, const struct mori_shmem_config *config, int count)
{
	int err;

	*team = (struct mori_ep_team){ .members = calloc(count, sizeof(*team->members)) };
	if (!team->members)
		return mori_log_errno(ENOMEM, "make room for %d ranks", count);
	team->count = count;
	for (int i = 0; i < count; i++)
		team->members[i].rank = config->rank + i;
	err = mori_ep_team_each(team, open_member, config);
	/* In turn, so that each gets a hardware queue of its own. */
	for (int i = 0; i < count && !err; i++)
		err = mori_gpu_stream_create(team->members[i].gpu, &team->members[i].stream);
	if (err)
		return err;
	team->gpu = team->members[0].gpu;
	err = mori_gpu_stream_create(team->gpu, &team->stream);
	return err ? err : mori_gpu_event_create(team->gpu, false, &team->fork);
}

static int close_member(struct mori_ep_member *member, const void *context MORI_UNUSED)
{
	mori_gpu_stream_destroy(member->gpu, member->stream);
	mori_gpu_event_destroy(member->gpu, member->event);
	mori_ep_member_release(member);
	mori_shmem_finalize(member->shmem);
	return 0;
}

void mori_ep_team_close(struct mori_ep_team *team)
{
	mori_gpu_stream_destroy(team->gpu, team->stream);
	mori_gpu_event_destroy(team->gpu, team->fork);
	mori_ep_team_each(team, close_member, NULL);
	free(team->members);
}

static int init_member(struct mori_ep_member *member, const void *plan)
{
	mori_ep_member_release(member);
	return mori_ep_member_init(member, plan);
}

int mori_ep_team_init(struct mori_ep_team *team, const struct mori_ep_plan *plan)
{
	return mori_ep_team_each(team, init_member, plan);
}

int mori_ep_team_fan_out(struct mori_ep_team *team, mori_ep_work *enqueue, const void *context)
{
	int err = mori_gpu_event_record(team->gpu, team->fork, team->stream);

	for (int i = 0; i < team->count && !err; i++) {
		err = mori_gpu_stream_follow(team->gpu, team->members[i].stream, team->fork);
		if (!err)
			err = enqueue(&team->members[i], context);
	}
	for (int i = 0; i < team->count && !err; i++) {
		err = mori_gpu_event_record(team->gpu, team->members[i].event,
					    team->members[i].stream);
		if (!err)
			err = mori_gpu_stream_follow(team->gpu, team->stream,
						     team->members[i].event);
	}
	return err;
}

int mori_ep_team_capture(struct mori_ep_team *team, mori_ep_work *enqueue, const void *context,
			 void **graph)
{
	int ended, err = mori_gpu_capture_begin(team->gpu, team->stream);

	if (err)
		return err;
	err = mori_ep_team_fan_out(team, enqueue, context);
	ended = mori_gpu_capture_end(team->gpu, team->stream, graph);
	return err ? err : ended;
}

int mori_ep_team_barrier(struct mori_ep_team *team)
{
	struct mori_shmem *shmem = team->members[0].shmem;

	return team->count < mori_shmem_ranks(shmem) ? mori_shmem_barrier(shmem, team->stream) : 0;
}

int mori_ep_team_average(struct mori_ep_team *team, double *values, int count)
{
	int ranks = team->members[0].plan->ranks, err;
	double *all;

	if (team->count == ranks)
		return 0;
	all = calloc((size_t)ranks * count, sizeof(*all));
	if (!all)
		return mori_log_errno(ENOMEM, "gather the figures");
	err = mori_shmem_host_gather(team->members[0].shmem, values, count * sizeof(*values), all);
	memset(values, 0, count * sizeof(*values));
	for (int i = 0; i < ranks * count; i++)
		values[i % count] += all[i] / ranks;
	free(all);
	return err;
}

bool mori_ep_team_can_join(const struct mori_ep_team *team)
{
	return team->count > 1 && team->count <= MORI_EP_LAUNCH_RANKS &&
	       !team->members[0].plan->split;
}

static int begin_on_own_stream(struct mori_ep_member *member, const void *phase)
{
	return mori_ep_member_begin(member, *(const enum mori_ep_phase *)phase, member->stream);
}

static int end_on_own_stream(struct mori_ep_member *member, const void *phase)
{
	return mori_ep_member_end(member, *(const enum mori_ep_phase *)phase, member->stream);
}

/* Nothing is queued behind a kernel that waits for peers until theirs have been launched. */
static int call_apart(struct mori_ep_team *team, enum mori_ep_phase phase)
{
	int err = mori_ep_team_fan_out(team, begin_on_own_stream, &phase);

	return err || !team->members[0].plan->split
		       ? err
		       : mori_ep_team_fan_out(team, end_on_own_stream, &phase);
}

int mori_ep_team_call(struct mori_ep_team *team, enum mori_ep_phase phase, bool together)
{
	const struct mori_ep_dispatch_args *dispatches[MORI_EP_LAUNCH_RANKS];
	const struct mori_ep_combine_args *combines[MORI_EP_LAUNCH_RANKS];
	struct mori_ep *eps[MORI_EP_LAUNCH_RANKS];

	if (team->count == 1)
		return mori_ep_member_call(&team->members[0], phase, team->stream);
	if (!together || !mori_ep_team_can_join(team))
		return call_apart(team, phase);
	for (int i = 0; i < team->count; i++) {
		eps[i] = team->members[i].ep;
		dispatches[i] = &team->members[i].dispatch;
		combines[i] = &team->members[i].combine;
	}
	if (phase == MORI_EP_DISPATCH)
		return mori_ep_dispatch_together(eps, dispatches, team->count, team->stream);
	return mori_ep_combine_together(eps, combines, team->count, team->stream);
}

int mori_ep_team_wait(struct mori_ep_team *team)
{
	int err = 0;

	for (int i = 0; i < team->count && !err; i++)
		err = mori_ep_synchronize(team->members[i].ep, team->stream);
	return err;
}

int mori_ep_team_run(struct mori_ep_team *team, enum mori_ep_phase phase, bool together)
{
	int err = mori_ep_team_call(team, phase, together);

	return err ? err : mori_ep_team_wait(team);
}

int mori_ep_team_check(struct mori_ep_team *team, const struct mori_ep_truth *truth)
{
	int err = mori_ep_team_step(team, mori_ep_member_check_dispatch, truth);

	return err ? err : mori_ep_team_step(team, mori_ep_member_check_combine, truth);
}

int mori_ep_team_round(struct mori_ep_team *team, const struct mori_ep_truth *truth, bool together,
		       bool verify)
{
	int err = mori_ep_team_step(team, mori_ep_member_load, truth);

	if (!err)
		err = mori_ep_team_run(team, MORI_EP_DISPATCH, together);
	if (!err && verify)
		err = mori_ep_team_step(team, mori_ep_member_check_dispatch, truth);
	if (!err)
		err = mori_ep_team_step(team, mori_ep_member_run_experts, truth);
	if (!err)
		err = mori_ep_team_run(team, MORI_EP_COMBINE, together);
	if (!err && verify)
		err = mori_ep_team_step(team, mori_ep_member_check_combine, truth);
	return err;
}

struct stress {
	int rounds, slow_rank;
};

static int call_and_wait(struct mori_ep_member *member, enum mori_ep_phase phase)
{
	int err = mori_ep_member_begin(member, phase, member->stream);

	/* As in call_apart(), for ranks that share a process. */
	if (!err && member->plan->split && member->shmem->heap_is_lent)
		err = mori_ep_synchronize(member->ep, member->stream);
	if (!err)
		err = mori_ep_member_end(member, phase, member->stream);
	return err ? err : mori_ep_synchronize(member->ep, member->stream);
}

static int dispatch_alone(struct mori_ep_member *member,
			  const struct mori_ep_truth *truth MORI_UNUSED)
{
	return call_and_wait(member, MORI_EP_DISPATCH);
}

static int combine_alone(struct mori_ep_member *member,
			 const struct mori_ep_truth *truth MORI_UNUSED)
{
	size_t bytes =
		mori_ep_result_bytes(member->plan) * MIN(member->buffers.capacity, POISONED_ROWS);
	int err = call_and_wait(member, MORI_EP_COMBINE);

	/* The results are this rank's again, so a peer that is still reading them must show. */
	return err || !member->buffers.results
		       ? err
		       : mori_gpu_fill(member->gpu, member->buffers.results, 0x7f, bytes);
}

static int stress_member(struct mori_ep_member *member, const void *context)
{
	static mori_ep_step *const steps[] = {
		mori_ep_member_load,	    dispatch_alone, mori_ep_member_check_dispatch,
		mori_ep_member_run_experts, combine_alone,  mori_ep_member_check_combine
	};
	const struct stress *stress = context;
	int err = 0;

	for (int round = 0; round < stress->rounds && !err; round++) {
		struct mori_ep_truth *truth =
			mori_ep_truth_create(member->plan, member->plan->config.max_tokens, round);

		if (!truth)
			return -ENOMEM;
		for (size_t i = 0; i < ARRAY_SIZE(steps) && !err; i++) {
			uint64_t noise = mori_ep_mix(truth->seed, ~i);

			if (member->rank == stress->slow_rank && noise % 2)
				nanosleep(&(struct timespec){ .tv_nsec = (noise >> 8) % MAX_DELAY },
					  NULL);
			err = steps[i](member, truth);
		}
		mori_ep_truth_free(truth);
	}
	return err;
}

int mori_ep_team_stress(struct mori_ep_team *team, int rounds, int slow_rank)
{
	return mori_ep_team_each(team, stress_member, &(struct stress){ rounds, slow_rank });
}

const char *mori_ep_team_wrong(const struct mori_ep_team *team)
{
	for (int i = 0; i < team->count; i++)
		if (*team->members[i].wrong)
			return team->members[i].wrong;
	return NULL;
}
