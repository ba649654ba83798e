/* Whole rounds against the reference. */
#include "tests/ep/harness.h"

/* Bytes that all the ranks of a random case may move together. */
#define BUDGET (3 << 20)
/* A GPU has only so many queues for kernels that wait for each other. */
#define MOST_GPU_STREAMS 8

static uint64_t draw(uint64_t *luck, uint64_t choices)
{
	*luck = mori_ep_mix(*luck, 0);
	return *luck % choices;
}

static bool needs_one_launch(int ranks)
{
	return test_together || (test_device != MORI_DEVICE_CPU && ranks > MOST_GPU_STREAMS);
}

/* Lists whose lengths share no factor are gone through in turn, so few cases cover them all. */
static struct mori_ep_plan draw_plan(int number, int ranks, uint64_t *luck)
{
	static const int top_ks[] = { 8, 1, 6, 9, 12 }, hiddens[] = { 7168, 1, 2880, 0 },
			 scale_bytes[] = { 0, 1, 7, 128, 224 };
	struct mori_ep_plan plan = test_plan(ranks);
	struct mori_ep_config *config = &plan.config;
	int mode = number % 7, most;

	config->top_k = top_ks[number % ARRAY_SIZE(top_ks)];
	config->hidden = hiddens[number % ARRAY_SIZE(hiddens)];
	if (!config->hidden)
		config->hidden = 3 + 2 * draw(luck, 700);
	config->local_experts = 1 + draw(luck, 33);
	config->scale_bytes = scale_bytes[draw(luck, ARRAY_SIZE(scale_bytes))];
	config->dispatch_dtype = MORI_DTYPE_F32 + draw(luck, MORI_DTYPE_FP4);
	config->combine_dtype = mode < 5 ? MORI_DTYPE_F32 + mode : MORI_DTYPE_BF16;
	most = BUDGET / (ranks * MIN(ranks, config->top_k) * (2 * config->hidden + 400));
	config->max_tokens = 1 + draw(luck, MAX(MIN(most, 700), 2));
	plan.wire = mode < 5 ? MORI_EP_WIRE_PLAIN : mode - 4;
	plan.wire_dtype = MORI_DTYPE_FP8_E4M3 + draw(luck, 2);
	plan.zero_copy = !plan.wire && draw(luck, 2);
	plan.pattern = number % 3 ? MORI_EP_RANDOM : MORI_EP_ALL_TO_ONE - number / 3 % 4;
	plan.sum_weights = draw(luck, 2);
	plan.count_experts = draw(luck, 2);
	plan.split = !draw(luck, 4) && !needs_one_launch(ranks);
	plan.ragged = draw(luck, 3);
	plan.dispatch_grid =
		(struct mori_ep_grid){ 1 + draw(luck, ranks > 8 ? 2 : 3), draw(luck, 17) };
	plan.combine_grid =
		(struct mori_ep_grid){ 1 + draw(luck, ranks > 8 ? 2 : 3), draw(luck, 17) };
	plan.seed = *luck;
	config->mode = number % 5 % 3;
	return plan;
}

static void run_case(struct mori_ep_team *team, const struct mori_ep_plan *plan, int number,
		     uint64_t *luck)
{
	const struct mori_ep_config *config = &plan->config;
	int err = mori_ep_team_init(team, plan);

	for (int round = 0; round < 2 && !err; round++) {
		bool together = draw(luck, 2) || needs_one_launch(plan->ranks);

		err = mori_ep_team_round(team, test_truth(plan, config->max_tokens, round),
					 together, true);
	}
	if (err || mori_ep_team_wrong(team))
		FAIL("case %d (%d ranks, %d tokens, top-%d, hidden %d, %s and %s, wire %d): %s %s",
		     number, plan->ranks, config->max_tokens, config->top_k, config->hidden,
		     mori_dtype_name(config->dispatch_dtype),
		     mori_dtype_name(config->combine_dtype), plan->wire, team->error,
		     err ? mori_last_error() : mori_ep_team_wrong(team));
}

static void random_cases_match_the_reference(void)
{
	static const int first_ranks[] = { 8, 1, 16, 3, 2 };
	unsigned waves = test_waves;
	uint64_t luck = test_seed;

	for (int number = 0, teams = 0; number < test_cases; teams++) {
		int ranks = teams < (int)ARRAY_SIZE(first_ranks) ? first_ranks[teams]
								 : 1 + (int)draw(&luck, 16);
		struct mori_ep_team *team = test_start(MIN(ranks, test_most_ranks), 64 << 20, 0);
		struct mori_ep_plan plan;

		for (int i = 0; i < 3 && number < test_cases; i++, number++) {
			plan = draw_plan(number, team->count, &luck);
			test_waves = 1 + draw(&luck, waves + 1) % (ranks > 8 ? 1 : 3);
			run_case(team, &plan, number, &luck);
		}
		test_stop(team);
	}
	test_waves = waves;
}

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
