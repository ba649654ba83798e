/*
 * How much of a split call hides behind other work. The work is a delay as long as the call alone.
 * It runs once after both halves and once between them: the launches are the same, so what the
 * second order saves is communication that went on meanwhile.
 */
#include <stdlib.h>

#include "bench/ep/paced.h"
#include "runtime/base/log.h"

struct variant {
	const struct mori_ep_pacer *pacer;
	enum mori_ep_phase phase;
	enum mori_ep_pace pace;
	double delay_usec;
	void *graph, *events[2];
	double *rounds;
};

struct overlap {
	const struct mori_ep_bench *bench;
	struct mori_ep_team *team;
	struct mori_ep_pacer pacer;
	struct variant variants[MORI_EP_PACES][MORI_EP_PHASES];
};

static int queue_variant(struct mori_ep_member *member, const void *context)
{
	const struct variant *variant = context;
	bool dispatch = variant->phase == MORI_EP_DISPATCH;
	int err = dispatch ? mori_ep_dispatch_send(member->ep, &member->dispatch, member->stream)
			   : mori_ep_combine_send(member->ep, &member->combine, member->stream);

	if (!err && variant->pace == MORI_EP_DELAY_BETWEEN)
		err = mori_ep_pacer_delay(variant->pacer, member, variant->delay_usec);
	if (!err)
		err = dispatch ? mori_ep_dispatch_receive(member->ep, 0, member->stream)
			       : mori_ep_combine_receive(member->ep, member->stream);
	if (!err && variant->pace == MORI_EP_DELAY_AFTER)
		err = mori_ep_pacer_delay(variant->pacer, member, variant->delay_usec);
	return err;
}

static int queue_timed(const struct overlap *overlap, const struct variant *variant)
{
	struct mori_ep_team *team = overlap->team;
	int err = team->count < overlap->bench->plan.ranks
			  ? mori_shmem_barrier(team->members[0].shmem, team->stream)
			  : 0;

	if (!err)
		err = mori_gpu_event_record(team->gpu, variant->events[0], team->stream);
	if (!err)
		err = variant->graph
			      ? mori_gpu_graph_launch(team->gpu, variant->graph, team->stream)
			      : mori_ep_team_fan_out(team, queue_variant, variant);
	return err ? err : mori_gpu_event_record(team->gpu, variant->events[1], team->stream);
}

/* The first of two passes keeps the device busy while the host queues the one that counts. */
static int time_round(struct overlap *overlap, struct variant *variants, int round)
{
	int waited, err = 0;

	for (int i = 0; i < 2 * MORI_EP_PHASES && !err; i++)
		err = queue_timed(overlap, &variants[i % MORI_EP_PHASES]);
	waited = mori_ep_team_wait(overlap->team);
	err = err ? err : waited;
	for (int phase = 0; phase < MORI_EP_PHASES && !err; phase++)
		err = mori_gpu_event_elapsed(overlap->team->gpu, variants[phase].events[0],
					     variants[phase].events[1],
					     &variants[phase].rounds[round]);
	return err;
}

/* The median of the rounds, as a mean over the ranks, so that all choose the same delay. */
static int agree_on_time(const struct overlap *overlap, struct variant *variant, double *usec)
{
	double all[MORI_MAX_RANKS];
	int ranks = overlap->bench->plan.ranks, err;

	*usec = 1e6 * mori_median(variant->rounds, overlap->bench->rounds);
	if (overlap->team->count == ranks)
		return 0;
	err = mori_shmem_host_gather(overlap->team->members[0].shmem, usec, sizeof(*usec), all);
	*usec = 0;
	for (int rank = 0; rank < ranks && !err; rank++)
		*usec += all[rank] / ranks;
	return err;
}

static int prepare(struct overlap *overlap, struct variant *variant)
{
	int err = 0;

	variant->rounds = calloc(overlap->bench->rounds, sizeof(double));
	if (!variant->rounds)
		return mori_log_errno(ENOMEM, "make room for the times");
	for (int i = 0; i < 2 && !err; i++)
		err = mori_gpu_event_create(overlap->team->gpu, true, &variant->events[i]);
	return err || !overlap->bench->graph
		       ? err
		       : mori_ep_capture(overlap->team, queue_variant, variant, &variant->graph);
}

/* The paces from @first to @last take turns, so that a drift in speed affects them alike. */
static int time_paces(struct overlap *overlap, int first, int last,
		      struct mori_ep_overlap_times *figures)
{
	const struct mori_ep_bench *bench = overlap->bench;
	int err = 0;

	for (int i = first * MORI_EP_PHASES; i < (last + 1) * MORI_EP_PHASES && !err; i++) {
		int pace = i / MORI_EP_PHASES, phase = i % MORI_EP_PHASES;

		overlap->variants[pace][phase] =
			(struct variant){ &overlap->pacer, phase, pace, figures[phase].alone };
		err = prepare(overlap, &overlap->variants[pace][phase]);
	}
	for (int round = -bench->warmup; round < bench->rounds && !err; round++)
		for (int pace = first; pace <= last && !err; pace++)
			err = time_round(overlap, overlap->variants[pace], MAX(round, 0));
	for (int i = first * MORI_EP_PHASES; i < (last + 1) * MORI_EP_PHASES && !err; i++) {
		struct mori_ep_overlap_times *phase = &figures[i % MORI_EP_PHASES];
		double *const times[] = { &phase->alone, &phase->after, &phase->between };

		err = agree_on_time(overlap,
				    &overlap->variants[i / MORI_EP_PHASES][i % MORI_EP_PHASES],
				    times[i / MORI_EP_PHASES]);
	}
	return err;
}

static void release(struct overlap *overlap)
{
	for (int i = 0; i < MORI_EP_PACES * MORI_EP_PHASES; i++) {
		struct variant *variant =
			&overlap->variants[i / MORI_EP_PHASES][i % MORI_EP_PHASES];

		mori_gpu_graph_destroy(overlap->team->gpu, variant->graph);
		mori_gpu_event_destroy(overlap->team->gpu, variant->events[0]);
		mori_gpu_event_destroy(overlap->team->gpu, variant->events[1]);
		free(variant->rounds);
	}
	mori_ep_pacer_close(&overlap->pacer);
}

int mori_ep_bench_overlap(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			  struct mori_ep_outcome *outcome)
{
	struct mori_ep_truth *truth =
		mori_ep_truth_create(&bench->plan, bench->plan.config.max_tokens, 0);
	struct overlap overlap = { bench, team };
	int err = truth ? mori_ep_pacer_open(&overlap.pacer, team) : -ENOMEM;

	if (!err)
		err = mori_ep_team_round(team, truth, false, bench->verify);
	if (!err)
		err = time_paces(&overlap, MORI_EP_NO_DELAY, MORI_EP_NO_DELAY,
				 outcome->overlap_times);
	if (!err)
		err = mori_ep_team_step(team, mori_ep_member_poison, truth);
	if (!err)
		err = time_paces(&overlap, MORI_EP_DELAY_AFTER, MORI_EP_DELAY_BETWEEN,
				 outcome->overlap_times);
	if (!err)
		err = mori_ep_check_outputs(bench, team, truth);
	outcome->has_overlap = !err;
	release(&overlap);
	mori_ep_truth_free(truth);
	return err;
}
