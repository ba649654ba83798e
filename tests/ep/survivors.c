/* What the ranks that are left deliver, wherever in a call a rank was lost. */
#include "tests/ep/survivors.h"

static uint64_t *flag_about(const struct mori_ep_member *member, uint64_t array,
			    const struct mori_ep_member *other)
{
	return (uint64_t *)(member->ep->link.heap + array) + other->rank;
}

static void await_eviction(struct mori_ep_member *member, const struct mori_ep_member *by)
{
	OK(mori_shmem_wait(member->shmem, flag_about(member, member->ep->shape.flags.evictions, by),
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
	OK(mori_gpu_fill(member->gpu,
			 flag_about(member, member->ep->shape.flags.arrived[MORI_EP_KIND_DISPATCH],
				    job->lost),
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

/* The second combine has other arguments, which the rank that wakes in the first then finds. */
static void wake_after_the_next_combine(struct job *job, unsigned neighbours)
{
	send_half(job->lost, MORI_EP_COMBINE);
	EACH_SURVIVOR(member, job)
		send_half(member, MORI_EP_COMBINE);
	settle(job->lost);
	report_death(job);
	EACH_SURVIVOR(member, job)
		receive_half(member, MORI_EP_COMBINE);
	EACH_SURVIVOR(member, job) {
		OK(mori_ep_synchronize(member->ep, member->stream));
		member->combine.hidden = 8;
	}
	call(job, MORI_EP_COMBINE, LONG_SECONDS);
	EACH_SURVIVOR(member, job)
		if (neighbours >> member->rank & 1)
			await_eviction(job->lost, member);
	receive_half(job->lost, MORI_EP_COMBINE);
	test_expect_no_sums(job->lost, ECONNABORTED, "has masked this rank");
	test_stop(job->team);
}

static void a_rank_that_wakes_takes_no_later_combine_for_a_mismatch(void)
{
	struct job job = job_of(4, 0);

	job.plan.zero_copy = false;
	start(&job, 3);
	wake_after_the_next_combine(&job, 7);
}

/* Rank 1 reads the sums of rank 3's node in a spare of rank 0. */
static void a_rank_that_wakes_takes_no_later_sums_of_a_detour_for_a_mismatch(void)
{
	struct job job = job_of(6, 2);

	job.plan.config.path = MORI_EP_PATH_RELAY;
	start(&job, 3);
	report_death(&job);
	for (int i = 0; i < 2; i++)
		call(&job, MORI_EP_DISPATCH, LONG_SECONDS);
	job.lost_earlier = 1 << 3;
	job.lost = &job.team->members[1];
	wake_after_the_next_combine(&job, 1 << 0 | 1 << 5);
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

/* A put may read its source at any time until the peer has answered. */
static void a_batch_that_a_masked_rank_may_still_get_is_never_overwritten(void)
{
	for (int by_the_host = 0; by_the_host < 2; by_the_host++) {
		struct job job = job_of(3, 1);
		const struct mori_ep *ep;
		const char *slot, *sent;
		size_t bytes;

		start(&job, 2);
		ep = job.team->members->ep;
		slot = ep->link.heap + ep->shape.batches.start;
		bytes = ep->shape.batches.bytes;
		expect_to_lack(&job, true, true);
		if (by_the_host) {
			EACH_SURVIVOR(member, &job)
				OK(mori_ep_mask_rank(member->ep, job.lost->rank));
			/* As if the last batch had not reached it yet. */
			OK(mori_gpu_fill(job.team->gpu,
					 flag_about(job.team->members,
						    ep->shape.flags.freed[MORI_EP_KIND_DISPATCH],
						    job.lost),
					 0, sizeof(uint64_t)));
		} else {
			load(&job, 1);
			exchange(&job, SHORT_SECONDS, LONG_SECONDS);
		}
		sent = test_read(job.team->gpu, slot, bytes);
		run_round(&job, 2);
		CHECK(!memcmp(sent, test_read(job.team->gpu, slot, bytes), bytes));
		finish_without(&job);
	}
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
	TEST_ROW(a_rank_that_wakes_takes_no_later_combine_for_a_mismatch),
	TEST_ROW(a_rank_that_wakes_takes_no_later_sums_of_a_detour_for_a_mismatch),
	TEST_ROW(on_the_direct_path_a_dead_rank_takes_no_other),
	TEST_ROW(keepalives_excuse_a_blocked_rank_of_another_node),
	TEST_ROW(a_batch_that_a_masked_rank_may_still_get_is_never_overwritten),
	TEST_ROW(a_replay_follows_the_mask_of_its_time),
	{ 0 },
};
