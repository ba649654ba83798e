/* What the ranks that are left deliver, wherever in a call a rank was lost. Sets are bit masks. */
#include <stdlib.h>

#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define MOST_RANKS 6
#define TOKENS 12
#define SHORT_SECONDS 0.2
#define LONG_SECONDS 100

struct job {
	struct mori_ep_plan plan;
	struct mori_ep_team *team;
	struct mori_ep_member *lost;
	/* For each rank: the sources that it does not hear, and the ranks that it does not reach.
	 */
	unsigned unheard[MOST_RANKS], unreached[MOST_RANKS];
	const struct mori_ep_truth *truths[MOST_RANKS];
};

#define EACH_SURVIVOR(member, job)                                                                 \
	for (struct mori_ep_member * (member) = (job)->team->members;                              \
	     (member) < (job)->team->members + (job)->team->count; (member)++)                     \
		if ((member) != (job)->lost)

static struct job job_of(int ranks, int node_ranks)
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

static void settle(struct mori_ep_member *member)
{
	OK(mori_shmem_quiet(member->shmem, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
}

static void start(struct job *job, int lost)
{
	job->team = test_start_nodes(&job->plan);
	job->lost = &job->team->members[lost];
	OK(mori_ep_team_round(job->team, test_truth(&job->plan, TOKENS, 0), true, true));
	settle(job->lost);
}

static void expect_to_lack(struct job *job, bool its_tokens, bool its_experts)
{
	for (int rank = 0; rank < MOST_RANKS; rank++) {
		job->unheard[rank] = its_tokens << job->lost->rank;
		job->unreached[rank] = its_experts << job->lost->rank;
	}
}

/* As monitor and proxy do when a process ends. No deadline is then needed, or can be missed. */
static void report_death(struct job *job)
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

static void set_deadlines(struct job *job, double seconds)
{
	EACH_SURVIVOR(member, job)
		test_set_deadline(member, seconds);
}

static void step(struct job *job, mori_ep_step *take)
{
	EACH_SURVIVOR(member, job)
		OK(take(member, job->truths[member->rank]));
}

static void load(struct job *job, int round)
{
	EACH_SURVIVOR(member, job) {
		struct mori_ep_truth *truth = test_truth(&job->plan, TOKENS, round);

		for (int rank = 0; rank < job->plan.ranks; rank++) {
			truth->ranks[rank].sends_nothing = job->unheard[member->rank] >> rank & 1;
			truth->ranks[rank].owns_nothing = job->unreached[member->rank] >> rank & 1;
		}
		job->truths[member->rank] = truth;
	}
	step(job, mori_ep_member_load);
}

static void send_half(struct mori_ep_member *member, enum mori_ep_phase phase)
{
	OK(phase == MORI_EP_DISPATCH
		   ? mori_ep_dispatch_send(member->ep, &member->dispatch, member->stream)
		   : mori_ep_combine_send(member->ep, &member->combine, member->stream));
}

static void receive_half(struct mori_ep_member *member, enum mori_ep_phase phase)
{
	OK(phase == MORI_EP_DISPATCH ? mori_ep_dispatch_receive(member->ep, 0, member->stream)
				     : mori_ep_combine_receive(member->ep, member->stream));
}

/* All have sent before the deadline runs, so that on a busy machine only the lost rank is late. */
static void call(struct job *job, enum mori_ep_phase phase, double seconds)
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

static void check(struct job *job)
{
	step(job, mori_ep_member_check_dispatch);
	step(job, mori_ep_member_check_combine);
	if (mori_ep_team_wrong(job->team))
		FAIL("%s", mori_ep_team_wrong(job->team));
}

static void exchange(struct job *job, double dispatch_seconds, double combine_seconds)
{
	call(job, MORI_EP_DISPATCH, dispatch_seconds);
	step(job, mori_ep_member_run_experts);
	call(job, MORI_EP_COMBINE, combine_seconds);
	check(job);
}

static void run_round(struct job *job, int round)
{
	load(job, round);
	exchange(job, LONG_SECONDS, LONG_SECONDS);
}

static void expect_masks(struct job *job)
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

static void finish_without(struct job *job)
{
	expect_to_lack(job, true, true);
	run_round(job, 9);
	expect_masks(job);
	test_stop(job->team);
}

static uint64_t *flag_about(const struct mori_ep_member *member, uint64_t array,
			    const struct mori_ep_member *other)
{
	return (uint64_t *)(member->ep->link.heap + array) + other->rank;
}

static void await_eviction(struct mori_ep_member *member, const struct mori_ep_member *by)
{
	OK(mori_shmem_wait(member->shmem, flag_about(member, member->ep->shape.flags.silenced, by),
			   MORI_SHMEM_GE, 1, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
}

static void send_lost_tokens(struct job *job, int round)
{
	OK(mori_ep_member_load(job->lost, test_truth(&job->plan, TOKENS, round)));
	send_half(job->lost, MORI_EP_DISPATCH);
	settle(job->lost);
}

/* Takes back the flag that follows the lost rank's rows, as if it had stopped short of it. */
static void withhold_rows(struct job *job, struct mori_ep_member *member)
{
	OK(mori_gpu_fill(member->gpu, flag_about(member, member->ep->shape.flags.landed, job->lost),
			 0, sizeof(uint64_t)));
}

/* Its rows are in place at the others, which must still leave them out: it will answer nothing. */
static void a_rank_that_hears_no_other_learns_that_it_is_out(void)
{
	for (int node_ranks = 0; node_ranks <= 2; node_ranks += 2) {
		struct job job = job_of(4, node_ranks);

		start(&job, 3);
		test_set_deadline(job.lost, SHORT_SECONDS / 4);
		OK(mori_ep_member_call(job.lost, MORI_EP_DISPATCH, job.lost->stream));
		test_expect_no_rows(job.lost, ECONNABORTED,
				    "cut off from most of the job: 3 ranks");
		EACH_SURVIVOR(member, &job)
			await_eviction(member, job.lost);
		finish_without(&job);
	}
}

static void of_two_ranks_the_one_that_was_not_frozen_goes_on(void)
{
	for (int node_ranks = 0; node_ranks <= 1; node_ranks++) {
		struct job job = job_of(2, node_ranks);

		start(&job, node_ranks);
		expect_to_lack(&job, true, true);
		load(&job, 1);
		exchange(&job, SHORT_SECONDS, LONG_SECONDS);
		await_eviction(job.lost, &job.team->members[!node_ranks]);
		OK(mori_ep_member_call(job.lost, MORI_EP_DISPATCH, job.lost->stream));
		test_expect_no_rows(job.lost, ECONNABORTED, "has masked this rank");
		finish_without(&job);
	}
}

/* The others have planned with its counts. It is rank 1, so later sources' rows have to move. */
static void a_rank_lost_between_its_counts_and_its_rows_leaves_no_gap(void)
{
	for (int i = 0; i < 6; i++) {
		struct job job = job_of(4, i / 3 * 2);

		job.plan.config.layout = i % 3;
		job.plan.config.grid.blocks = 3;
		start(&job, 1);
		send_lost_tokens(&job, 1);
		EACH_SURVIVOR(member, &job)
			withhold_rows(&job, member);
		report_death(&job);
		expect_to_lack(&job, true, true);
		load(&job, 1);
		/* The first plan's rows may lie in the second's gaps, so those are not checked. */
		EACH_SURVIVOR(member, &job)
			OK(mori_ep_member_poison(member, test_truth(&job.plan, TOKENS, 1)));
		exchange(&job, LONG_SECONDS, LONG_SECONDS);
		finish_without(&job);
	}
}

/* It stops between two halves. All its flags are set, and the rows behind them are then reused. */
static void wake_in(int node_ranks, enum mori_ep_phase phase)
{
	struct job job = job_of(4, node_ranks);

	job.plan.zero_copy = true;
	start(&job, 3);
	send_lost_tokens(&job, 1);
	expect_to_lack(&job, false, phase == MORI_EP_DISPATCH);
	load(&job, 1);
	call(&job, MORI_EP_DISPATCH, LONG_SECONDS);
	step(&job, mori_ep_member_run_experts);
	if (phase == MORI_EP_COMBINE) {
		receive_half(job.lost, MORI_EP_DISPATCH);
		settle(job.lost);
		OK(mori_ep_member_run_experts(job.lost, job.truths[0]));
		send_half(job.lost, MORI_EP_COMBINE);
		settle(job.lost);
	}
	/* The others wait for each other here too, so a short deadline could mask any of them. */
	report_death(&job);
	call(&job, MORI_EP_COMBINE, LONG_SECONDS);
	check(&job);
	expect_to_lack(&job, true, true);
	run_round(&job, 2);
	EACH_SURVIVOR(member, &job)
		await_eviction(job.lost, member);
	receive_half(job.lost, phase);
	(phase == MORI_EP_DISPATCH ? test_expect_no_rows : test_expect_no_sums)(
		job.lost, ECONNABORTED, "has masked this rank");
	check(&job);
	finish_without(&job);
}

static void a_rank_that_wakes_trusts_nothing_and_spoils_nothing(void)
{
	wake_in(0, MORI_EP_DISPATCH);
	wake_in(0, MORI_EP_COMBINE);
	wake_in(1, MORI_EP_DISPATCH);
}

/* Three nodes of two. Rank 3 is the relay between rank 2 and the rail of ranks 1 and 5. */
static void a_dead_relay_takes_only_what_the_masks_show(void)
{
	for (int rail_only = 0; rail_only < 2; rail_only++) {
		struct job job;

		setenv("MORI_ENABLE_RAIL_ONLY", rail_only ? "1" : "0", 1);
		job = job_of(6, 2);
		job.plan.config.path = rail_only ? MORI_EP_PATH_AUTO : MORI_EP_PATH_RELAY;
		job.plan.config.layout = rail_only;
		job.plan.config.grid.blocks = 2;
		start(&job, 3);
		report_death(&job);
		expect_to_lack(&job, true, true);
		job.unheard[2] |= 1 << 1 | 1 << 5;
		job.unreached[1] = job.unreached[5] |= 1 << 2;
		run_round(&job, 1);
		expect_masks(&job);
		/* From now on nothing is sent to a masked rank, even where a way is left. */
		for (int rank = 0; rank < MOST_RANKS; rank++)
			job.unheard[rank] = job.unreached[rank] |= job.unheard[rank];
		run_round(&job, 2);
		expect_masks(&job);
		test_stop(job.team);
	}
	unsetenv("MORI_ENABLE_RAIL_ONLY");
}

/* Ranks 0 and 4 wait for no flag of rank 3 in a combine. Their relay has to tell them. */
static void a_relay_tells_its_origins_whose_rows_its_sums_lack(void)
{
	struct job job = job_of(6, 2);

	job.plan.config.path = MORI_EP_PATH_RELAY;
	start(&job, 3);
	report_death(&job);
	expect_to_lack(&job, false, true);
	job.unreached[1] = job.unreached[5] |= 1 << 2;
	/* The first round's dispatch is answered again. */
	load(&job, 0);
	call(&job, MORI_EP_COMBINE, LONG_SECONDS);
	step(&job, mori_ep_member_check_combine);
	job.unheard[2] = 1 << 1 | 1 << 5;
	expect_masks(&job);
	test_stop(job.team);
}

static void on_the_direct_path_a_dead_rank_takes_no_other(void)
{
	struct job job = job_of(6, 2);

	job.plan.config.path = MORI_EP_PATH_DIRECT;
	start(&job, 3);
	report_death(&job);
	expect_to_lack(&job, true, true);
	run_round(&job, 1);
	finish_without(&job);
}

/* Only rank 1 lacks the lost rank's rows, and waits for longer than rank 0 would wait for it. */
static void keepalives_excuse_a_blocked_rank_of_another_node(void)
{
	struct job job = job_of(3, 1);
	struct mori_ep_member *first, *blocked;

	start(&job, 2);
	first = job.team->members, blocked = first + 1;
	send_lost_tokens(&job, 1);
	withhold_rows(&job, blocked);
	expect_to_lack(&job, false, true);
	job.unheard[1] = job.unreached[1];
	load(&job, 1);
	step(&job, mori_ep_member_run_experts);
	test_set_deadline(first, 0.8);
	test_set_deadline(blocked, 1.1);
	for (int phase = 0; phase < MORI_EP_PHASES; phase++)
		EACH_SURVIVOR(member, &job)
			OK(mori_ep_member_call(member, phase, member->stream));
	EACH_SURVIVOR(member, &job)
		OK(mori_ep_synchronize(member->ep, member->stream));
	expect_masks(&job);
	check(&job);
	finish_without(&job);
}

static void clear_mask(struct mori_ep_member *member)
{
	OK(mori_ep_clear_mask(member->ep));
}

static void replay_across_masks(int node_ranks, enum mori_ep_layout layout)
{
	struct job job = job_of(4, node_ranks);
	struct mori_ep_routing *routings[4];

	job.plan.config.layout = layout;
	start(&job, 1);
	for (int rank = 0; rank < 4; rank++) {
		struct mori_ep_member *member = &job.team->members[rank];

		OK(mori_ep_routing_create(member->ep, &routings[rank]));
		member->combine.routing = member->dispatch.routing = routings[rank];
	}
	OK(mori_ep_team_round(job.team, test_truth(&job.plan, TOKENS, 9), true, true));
	for (int rank = 0; rank < 4; rank++) {
		job.team->members[rank].dispatch.flags |= MORI_EP_REPLAY;
		job.team->members[rank].dispatch.ids = NULL;
	}
	expect_to_lack(&job, true, true);
	for (int replay = 0; replay < 2; replay++) {
		load(&job, 9);
		exchange(&job, replay ? LONG_SECONDS : SHORT_SECONDS, LONG_SECONDS);
	}
	/* The ids that were left out meanwhile are still kept. */
	test_each(job.team, clear_mask);
	OK(mori_ep_team_round(job.team, test_truth(&job.plan, TOKENS, 9), true, true));
	for (int rank = 0; rank < 4; rank++)
		mori_ep_routing_destroy(routings[rank]);
	test_stop(job.team);
}

static void a_replay_follows_the_mask_of_its_time(void)
{
	replay_across_masks(0, MORI_EP_LAYOUT_FLAT);
	replay_across_masks(2, MORI_EP_LAYOUT_EXPERT);
}

const struct test survivor_tests[] = {
	TEST_ROW(a_rank_that_hears_no_other_learns_that_it_is_out),
	TEST_ROW(of_two_ranks_the_one_that_was_not_frozen_goes_on),
	TEST_ROW(a_rank_lost_between_its_counts_and_its_rows_leaves_no_gap),
	TEST_ROW(a_rank_that_wakes_trusts_nothing_and_spoils_nothing),
	TEST_ROW(a_dead_relay_takes_only_what_the_masks_show),
	TEST_ROW(a_relay_tells_its_origins_whose_rows_its_sums_lack),
	TEST_ROW(on_the_direct_path_a_dead_rank_takes_no_other),
	TEST_ROW(keepalives_excuse_a_blocked_rank_of_another_node),
	TEST_ROW(a_replay_follows_the_mask_of_its_time),
	{ 0 },
};
