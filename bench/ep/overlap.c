/*
 * How much of a split call hides behind other work. The work is a delay as long as the call alone.
 * It runs once after both halves and once between them: the launches are the same, so what the
 * second order saves is communication that went on meanwhile.
 */
#include <stdlib.h>

#include "bench/ep/bench.h"
#include "runtime/base/log.h"

enum pace {
	NO_DELAY,
	DELAY_AFTER,   /* after both halves */
	DELAY_BETWEEN, /* between the halves */
	PACES
};

struct variant {
	enum mori_ep_phase phase;
	enum pace pace;
	double delay_usec;
	void *graph, *events[2];
	double *rounds;
};

struct overlap {
	const struct mori_ep_bench *bench;
	struct mori_ep_team *team;
	struct variant variants[PACES][MORI_EP_PHASES];
};

static int queue_variant(struct mori_ep_member *member, const void *context)
{
	const struct variant *variant = context;
	bool dispatch = variant->phase == MORI_EP_DISPATCH;
	int err = dispatch ? mori_ep_dispatch_send(member->ep, &member->dispatch, member->stream)
			   : mori_ep_combine_send(member->ep, &member->combine, member->stream);

	if (!err && variant->pace == DELAY_BETWEEN)
		err = mori_timer_delay(&member->timer, variant->delay_usec * 1e-6, member->stream);
	if (!err)
		err = dispatch ? mori_ep_dispatch_receive(member->ep, 0, member->stream)
			       : mori_ep_combine_receive(member->ep, member->stream);
	if (!err && variant->pace == DELAY_AFTER)
		err = mori_timer_delay(&member->timer, variant->delay_usec * 1e-6, member->stream);
	return err;
}

static int queue_timed(const struct overlap *overlap, const struct variant *variant)
{
	struct mori_ep_team *team = overlap->team;
	int err = mori_ep_team_barrier(team);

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

static int prepare(struct overlap *overlap, struct variant *variant)
{
	int err = 0;

	variant->rounds = calloc(overlap->bench->rounds, sizeof(double));
	if (!variant->rounds)
		return mori_log_errno(ENOMEM, "make room for the times");
	for (int i = 0; i < 2 && !err; i++)
		err = mori_gpu_event_create(overlap->team->gpu, true, &variant->events[i]);
	return err || !overlap->bench->graph ? err
					     : mori_ep_team_capture(overlap->team, queue_variant,
								    variant, &variant->graph);
}

/* The paces from @first to @last take turns, so that a drift in speed affects them alike. */
static int time_paces(struct overlap *overlap, int first, int last,
		      struct mori_ep_overlap_times *figures)
{
	const struct mori_ep_bench *bench = overlap->bench;
	int err = 0;

	for (int pace = first; pace <= last; pace++) {
		for (int phase = 0; phase < MORI_EP_PHASES && !err; phase++) {
			overlap->variants[pace][phase] =
				(struct variant){ phase, pace, figures[phase].alone };
			err = prepare(overlap, &overlap->variants[pace][phase]);
		}
	}
	for (int round = -bench->warmup; round < bench->rounds && !err; round++)
		for (int pace = first; pace <= last && !err; pace++)
			err = time_round(overlap, overlap->variants[pace], MAX(round, 0));
	for (int phase = 0; phase < MORI_EP_PHASES; phase++) {
		double *const times[] = { &figures[phase].alone, &figures[phase].after,
					  &figures[phase].between };

		/* A mean over the ranks, so that all choose the same delay. */
		for (int pace = first; pace <= last && !err; pace++) {
			*times[pace] = 1e6 * mori_median(overlap->variants[pace][phase].rounds,
							 bench->rounds);
			err = mori_ep_team_average(overlap->team, times[pace], 1);
		}
	}
	return err;
}

static void release(struct overlap *overlap)
{
	for (int i = 0; i < PACES * MORI_EP_PHASES; i++) {
		struct variant *variant =
			&overlap->variants[i / MORI_EP_PHASES][i % MORI_EP_PHASES];

		mori_gpu_graph_destroy(overlap->team->gpu, variant->graph);
		mori_gpu_event_destroy(overlap->team->gpu, variant->events[0]);
		mori_gpu_event_destroy(overlap->team->gpu, variant->events[1]);
		free(variant->rounds);
	}
}

int mori_ep_bench_overlap(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			  const struct mori_ep_truth *truth, struct mori_ep_outcome *outcome)
{
	struct overlap overlap = { bench, team };
	int err = mori_ep_team_round(team, truth, false, bench->verify);

	if (!err)
		err = time_paces(&overlap, NO_DELAY, NO_DELAY, outcome->overlap_times);
	if (!err)
		err = mori_ep_team_step(team, mori_ep_member_poison, truth);
	if (!err)
		err = time_paces(&overlap, DELAY_AFTER, DELAY_BETWEEN, outcome->overlap_times);
	release(&overlap);
	return err;
}
