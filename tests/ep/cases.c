/* Whole rounds against the reference. */
#include "tests/ep/harness.h"

static void a_block_works_through_several_tiles(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team;

	plan.config.max_tokens = 4500;
	plan.config.hidden = 8;
	plan.count_experts = true;
	team = test_start_plan(&plan);
	OK(mori_ep_team_round(team, test_truth(&plan, plan.config.max_tokens, 0), true, true));
	test_stop(team);
}

static void all_ranks_may_be_idle(void)
{
	struct mori_ep_plan plan = test_plan(3);
	struct mori_ep_team *team;

	plan.sum_weights = plan.count_experts = true;
	team = test_start_plan(&plan);
	OK(mori_ep_team_round(team, test_truth(&plan, 5, 0), false, true));
	OK(mori_ep_team_round(team, test_truth(&plan, 0, 1), false, true));
	OK(mori_ep_team_round(team, test_truth(&plan, 5, 2), false, true));
	test_stop(team);
}

static void a_slow_rank_is_never_overrun(void)
{
	for (int zero_copy = 0; zero_copy < 2; zero_copy++) {
		struct mori_ep_plan plan = test_plan(3);
		struct mori_ep_team *team;

		plan.ragged = true;
		plan.zero_copy = zero_copy;
		team = test_start_plan(&plan);
		if (mori_ep_team_stress(team, test_cases, 1))
			FAIL("%s", team->error);
		test_stop(team);
	}
}

/* With no host in between, only the kernels' own flags keep a fast rank from lapping a slow one. */
static void dispatch_then_combine_many_times(struct mori_ep_member *member)
{
	int paired = 2 * (test_cases / 4 + 2);

	for (int i = 0; i < paired + 3; i++) {
		OK(mori_ep_member_call(member, i < paired ? i % 2 : MORI_EP_COMBINE,
				       member->stream));
		test_launched(member);
	}
	OK(mori_ep_synchronize(member->ep, member->stream));
}

static void calls_may_follow_each_other_with_no_wait(void)
{
	for (int zero_copy = 0; zero_copy < 2; zero_copy++) {
		struct mori_ep_plan plan = test_plan(3);
		struct mori_ep_truth *truth;
		struct mori_ep_team *team;

		plan.zero_copy = zero_copy;
		plan.sum_weights = !zero_copy;
		team = test_start_plan(&plan);
		truth = test_truth(&plan, plan.config.max_tokens, 0);
		OK(mori_ep_team_step(team, mori_ep_member_load, truth));
		OK(mori_ep_team_step(team, mori_ep_member_run_experts, truth));
		test_each(team, dispatch_then_combine_many_times);
		OK(mori_ep_team_step(team, mori_ep_member_check_dispatch, truth));
		OK(mori_ep_team_step(team, mori_ep_member_check_combine, truth));
		test_stop(team);
	}
}

const struct test case_tests[] = {
	TEST_ROW(all_ranks_may_be_idle),
	TEST_ROW(a_block_works_through_several_tiles),
	TEST_ROW(a_slow_rank_is_never_overrun),
	TEST_ROW(calls_may_follow_each_other_with_no_wait),
	TEST_ROW(random_cases_match_the_reference),
	{ 0 },
};
