/* The ranks behind a lost relay. In a job of three nodes of two, rank 3 is the one that is lost. */
#include <stdlib.h>

#include "tests/ep/survivors.h"

static struct job job_with_relays(int ranks, int node_ranks)
{
	struct job job = job_of(ranks, node_ranks);

	job.plan.config.path = MORI_EP_PATH_RELAY;
	return job;
}

/* @source's tokens do not reach @ranks. */
static void part(struct job *job, int source, unsigned ranks)
{
	job->unreached[source] |= ranks;
	for (int rank = 0; rank < MOST_RANKS; rank++)
		job->unheard[rank] |= (ranks >> rank & 1) << source;
}

static void part_rail_from_node(struct job *job)
{
	expect_to_lack(job, true, true);
	part(job, 1, 1 << 2);
	part(job, 5, 1 << 2);
}

static void lose_a_relay(struct job job)
{
	start(&job, 3);
	report_death(&job);
	part_rail_from_node(&job);
	run_round(&job, 1);
	expect_masks(&job);
	expect_to_lack(&job, true, true);
	run_round(&job, 2);
	expect_masks(&job);
	finish_without(&job);
}

static void from_the_next_round_on_only_the_dead_relay_is_masked(void)
{
	for (int i = 0; i < 3; i++) {
		struct job job;

		setenv("MORI_ENABLE_RAIL_ONLY", i ? "1" : "0", 1);
		job = job_with_relays(6, 2);
		job.plan.config.layout = i;
		job.plan.config.grid.blocks = 1 + i;
		job.plan.zero_copy = i == 1;
		job.plan.sum_weights = job.plan.ragged = !i;
		job.plan.wire = i == 2 ? MORI_EP_WIRE_FP8_BLOCKWISE : MORI_EP_WIRE_PLAIN;
		/* In several chunks. */
		if (i == 1) {
			job.plan.config.max_tokens = 300;
			job.plan.config.hidden = 8;
			job.plan.config.mode = MORI_EP_MODE_THROUGHPUT;
		}
		lose_a_relay(job);
	}
	unsetenv("MORI_ENABLE_RAIL_ONLY");
}

/* Ranks 0 and 4 wait for no flag of rank 3 in a combine. Their relay has to tell them. */
static void a_relay_tells_its_origins_whose_rows_its_sums_lack(void)
{
	struct job job = job_with_relays(6, 2);

	start(&job, 3);
	report_death(&job);
	expect_to_lack(&job, false, true);
	job.unreached[1] = job.unreached[5] |= 1 << 2;
	/* The first round's dispatch is answered again. */
	load(&job, 0);
	call(&job, MORI_EP_COMBINE, LONG_SECONDS);
	step(&job, mori_ep_member_check_combine);
	part_rail_from_node(&job);
	expect_masks(&job);
	/* A detour is agreed on in a dispatch. */
	run_round(&job, 1);
	expect_masks(&job);
	finish_without(&job);
}

static void keep_dispatches_in(struct job *job, struct mori_ep_routing **routings)
{
	EACH_SURVIVOR(member, job)
		member->combine.routing = member->dispatch.routing =
			routings ? routings[member->rank] : NULL;
}

static void a_combine_takes_no_detour_that_its_dispatch_did_not(void)
{
	struct job job = job_with_relays(6, 2);
	struct mori_ep_routing *routings[6];

	start(&job, 3);
	report_death(&job);
	EACH_SURVIVOR(member, &job)
		OK(mori_ep_routing_create(member->ep, &routings[member->rank]));
	keep_dispatches_in(&job, routings);
	part_rail_from_node(&job);
	run_round(&job, 1);
	keep_dispatches_in(&job, NULL);
	expect_to_lack(&job, true, true);
	run_round(&job, 2);

	keep_dispatches_in(&job, routings);
	part_rail_from_node(&job);
	load(&job, 1);
	step(&job, mori_ep_member_run_experts);
	call(&job, MORI_EP_COMBINE, LONG_SECONDS);
	step(&job, mori_ep_member_check_combine);
	expect_masks(&job);
	keep_dispatches_in(&job, NULL);
	EACH_SURVIVOR(member, &job)
		mori_ep_routing_destroy(routings[member->rank]);
	finish_without(&job);
}

/* They go to the holders in a dispatch of their own, for which a detour may be made too late. */
static void weights_that_combine_is_given_follow_their_dispatch(void)
{
	for (int node_ranks = 0; node_ranks <= 2; node_ranks += 2) {
		struct job job = job_with_relays(6, node_ranks);
		struct mori_ep_routing *routings[6];

		job.plan.config.layout = MORI_EP_LAYOUT_EXPERT;
		start(&job, 3);
		report_death(&job);
		EACH_SURVIVOR(member, &job) {
			OK(mori_ep_routing_create(member->ep, &routings[member->rank]));
			member->combine.flags |= MORI_EP_WEIGH;
			member->combine.slot_ids = member->dispatch.ids;
			member->combine.slot_weights = member->dispatch.weights;
		}
		keep_dispatches_in(&job, routings);
		for (int round = 1; round < 3; round++) {
			expect_to_lack(&job, true, true);
			if (node_ranks && round == 1)
				part_rail_from_node(&job);
			load(&job, round);
			EACH_SURVIVOR(member, &job)
				member->dispatch.weights = NULL;
			call(&job, MORI_EP_DISPATCH, LONG_SECONDS);
			EACH_SURVIVOR(member, &job)
				member->dispatch.weights = member->combine.slot_weights;
			step(&job, mori_ep_member_run_experts);
			call(&job, MORI_EP_COMBINE, LONG_SECONDS);
			step(&job, mori_ep_member_check_combine);
			expect_masks(&job);
		}
		EACH_SURVIVOR(member, &job)
			mori_ep_routing_destroy(routings[member->rank]);
		test_stop(job.team);
	}
}

/* It was frozen between the halves of a dispatch, and wakes between the others' calls. */
static void a_relay_that_wakes_spoils_no_detour(void)
{
	struct job job = job_with_relays(6, 2);

	start(&job, 3);
	send_half(job.lost, MORI_EP_DISPATCH);
	settle(job.lost);
	report_death(&job);
	/* Its own batch has arrived, and is to be left out. */
	EACH_SURVIVOR(member, &job)
		OK(mori_ep_mask_rank(member->ep, job.lost->rank));
	part_rail_from_node(&job);
	run_round(&job, 1);
	expect_to_lack(&job, true, true);
	load(&job, 2);
	call(&job, MORI_EP_DISPATCH, LONG_SECONDS);
	receive_half(job.lost, MORI_EP_DISPATCH);
	test_expect_no_rows(job.lost, ECONNABORTED, "has masked this rank");
	settle(job.lost);
	step(&job, mori_ep_member_run_experts);
	call(&job, MORI_EP_COMBINE, LONG_SECONDS);
	check(&job);
	finish_without(&job);
}

/* Rank 3 holds rank 1's tokens, and would add other rows if rank 2 left them out. */
static void a_source_that_its_relay_has_not_masked_yet_gets_right_sums(void)
{
	struct job job = job_with_relays(4, 2);

	start(&job, 1);
	OK(mori_ep_mask_rank(job.team->members[2].ep, job.lost->rank));
	OK(mori_ep_team_round(job.team, test_truth(&job.plan, TOKENS, 1), true, true));
	test_stop(job.team);
}

/*
 * Three nodes of three lose rank 3, and then rank 2, which forwarded for rank 0. Rank 4 has no
 * spare left to forward for rank 5. Ranks 6 and 8 have their detours.
 */
static void ranks_that_no_detour_joins_show_each_other_in_their_masks(void)
{
	struct job job = job_with_relays(9, 3);

	job.plan.config.hidden = 8;
	start(&job, 3);
	report_death(&job);
	expect_to_lack(&job, true, true);
	part(&job, 0, 1 << 4 | 1 << 5);
	part(&job, 6, 1 << 4 | 1 << 5);
	run_round(&job, 1);
	expect_to_lack(&job, true, true);
	run_round(&job, 2);
	expect_masks(&job);

	job.lost_earlier = 1 << 3;
	job.lost = &job.team->members[2];
	settle(job.lost);
	report_death(&job);
	for (int round = 3; round < 6; round++) {
		expect_to_lack(&job, true, true);
		part(&job, 0, 1 << 4 | 1 << 5);
		part(&job, 5, 1 << 0 | 1 << 1);
		part(&job, 8, round == 3 ? 1 << 0 | 1 << 1 : 0);
		run_round(&job, round);
		expect_masks(&job);
	}
	test_stop(job.team);
}

const struct test detour_tests[] = {
	TEST_ROW(from_the_next_round_on_only_the_dead_relay_is_masked),
	TEST_ROW(a_relay_tells_its_origins_whose_rows_its_sums_lack),
	TEST_ROW(a_combine_takes_no_detour_that_its_dispatch_did_not),
	TEST_ROW(weights_that_combine_is_given_follow_their_dispatch),
	TEST_ROW(a_relay_that_wakes_spoils_no_detour),
	TEST_ROW(a_source_that_its_relay_has_not_masked_yet_gets_right_sums),
	TEST_ROW(ranks_that_no_detour_joins_show_each_other_in_their_masks),
	{ 0 },
};
