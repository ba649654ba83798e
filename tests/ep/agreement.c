/*
 * Ranks that disagree or give up, across nodes and with a mask. faults.c has the same on one node.
 */
#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define RANKS 4
#define TOKENS 12

static const struct setting {
	int node_ranks, masks;
} settings[] = { { 2, 0 }, { 1, 0 }, { 0, 1 }, { 2, 1 } };
#define SETTINGS_END (settings + ARRAY_SIZE(settings))

static struct mori_ep_team *start_after_a_round(struct mori_ep_plan *plan, struct setting setting)
{
	struct mori_ep_team *team;

	plan->node_ranks = setting.node_ranks;
	plan->config.mask_late_ranks = setting.masks;
	team = test_start_nodes(plan);
	OK(mori_ep_team_round(team, test_truth(plan, TOKENS, 0), true, true));
	return team;
}

static void launch_all(struct mori_ep_team *team, enum mori_ep_phase phase)
{
	for (int rank = 0; rank < team->count; rank++)
		OK(mori_ep_member_call(&team->members[rank], phase, team->members[rank].stream));
}

/* Rank 0 is idle, and must fail too. The odd rank comes last, with blocks that start far apart. */
static void every_rank_fails_if_one_dispatches_another_signature(void)
{
	for (const struct setting *setting = settings; setting < SETTINGS_END; setting++) {
		for (int what = 0; what < 4; what++) {
			struct mori_ep_plan plan = test_plan(RANKS);
			struct mori_ep_team *team = start_after_a_round(&plan, *setting);
			struct mori_ep_dispatch_args *odd = &team->members[RANKS - 1].dispatch;

			team->members[0].dispatch.tokens = 0;
			odd->grid.blocks = 8;
			odd->hidden = what == 0 ? 100 : 0;
			odd->dtype = what == 1 ? MORI_DTYPE_F16 : MORI_DTYPE_BF16;
			odd->weights = what == 2 ? NULL : odd->weights;
			odd->scales = what == 3 ? NULL : odd->scales;
			launch_all(team, MORI_EP_DISPATCH);
			for (int rank = 0; rank < RANKS; rank++)
				test_expect_no_rows(&team->members[rank], EINVAL,
						    "dispatch counts");
			test_stop(team);
		}
	}
}

/* Their rows have the same size and type, so only the options tell them apart. */
static void differ_in_scales(struct setting setting, int what)
{
	struct mori_ep_plan plan = test_plan(RANKS);
	struct mori_ep_dispatch_args *odd;
	struct mori_ep_team *team;

	plan.config.hidden = 128;
	plan.config.scale_bytes = 8;
	plan.quant = MORI_EP_QUANT_FP8_BLOCKWISE;
	plan.scale_format = MORI_EP_SCALE_E8M0;
	team = start_after_a_round(&plan, setting);
	odd = &team->members[RANKS - 1].dispatch;
	odd->quant = what == 0 ? MORI_EP_QUANT_MXFP8 : odd->quant;
	odd->scale_format = what == 1 ? MORI_EP_SCALE_POW2 : odd->scale_format;
	odd->scale_layout = what == 2 ? MORI_EP_SCALES_BY_COLUMN : odd->scale_layout;
	odd->flags |= what == 3 ? MORI_EP_DENSE_SCALES : 0;
	launch_all(team, MORI_EP_DISPATCH);
	for (int rank = 0; rank < RANKS; rank++)
		test_expect_no_rows(&team->members[rank], EINVAL, "dispatch counts");
	test_stop(team);
}

static void every_rank_fails_if_one_quantises_or_lays_out_scales_otherwise(void)
{
	for (int what = 0; what < 4; what++) {
		differ_in_scales((struct setting){ 0, 0 }, what);
		differ_in_scales(settings[what], what);
	}
}

static void an_idle_rank_needs_no_arrays_to_agree(void)
{
	for (const struct setting *setting = settings; setting < SETTINGS_END; setting++) {
		struct mori_ep_plan plan = test_plan(RANKS);
		struct mori_ep_team *team = start_after_a_round(&plan, *setting);

		team->members[0].dispatch =
			(struct mori_ep_dispatch_args){ sizeof(struct mori_ep_dispatch_args) };
		OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
		OK(mori_ep_team_wait(team));
		test_stop(team);
	}
}

/* The ranks from @first on answer the dispatch before the latest. */
static void answer_different_dispatches(struct setting setting, int first)
{
	struct mori_ep_plan plan = test_plan(RANKS);
	struct mori_ep_team *team = start_after_a_round(&plan, setting);
	struct mori_ep_routing *earlier[RANKS] = { 0 };

	for (int rank = first; rank < RANKS; rank++) {
		OK(mori_ep_routing_create(team->members[rank].ep, &earlier[rank]));
		team->members[rank].combine.routing = earlier[rank];
	}
	for (int call = 0; call < 2; call++) {
		for (int rank = first; rank < RANKS; rank++)
			team->members[rank].dispatch.routing = call ? NULL : earlier[rank];
		OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
		OK(mori_ep_team_wait(team));
	}
	launch_all(team, MORI_EP_COMBINE);
	for (int rank = 0; rank < RANKS; rank++)
		test_expect_no_sums(&team->members[rank], EINVAL, "combine");
	for (int rank = first; rank < RANKS; rank++)
		mori_ep_routing_destroy(earlier[rank]);
	test_stop(team);
}

static void every_rank_fails_if_some_answer_another_dispatch(void)
{
	for (const struct setting *setting = settings; setting < SETTINGS_END; setting++) {
		answer_different_dispatches(*setting, 3);
		answer_different_dispatches(*setting, 2);
	}
}

/* With a mask the others are not told, and would only mask it at their deadline. */
static void a_combine_of_other_tokens_than_were_dispatched_fails(void)
{
	for (const struct setting *setting = settings; setting < SETTINGS_END; setting++) {
		struct mori_ep_plan plan = test_plan(RANKS);
		struct mori_ep_team *team = start_after_a_round(&plan, *setting);
		struct mori_ep_member *odd = &team->members[RANKS - 1];

		odd->combine.tokens--;
		if (setting->masks)
			OK(mori_ep_member_call(odd, MORI_EP_COMBINE, odd->stream));
		else
			launch_all(team, MORI_EP_COMBINE);
		test_expect_no_sums(odd, EINVAL, "given 11 tokens, and its dispatch had 12");
		for (int rank = 0; !setting->masks && rank < RANKS - 1; rank++)
			test_expect_no_sums(&team->members[rank], EINVAL,
					    "another number of tokens");
		test_stop(team);
	}
}

/*
 * Rank 0 adds its node's rows for rank 2 only after rank 1 has given up, and owns its rows again.
 */
static void a_relay_that_was_given_up_sends_no_sum(void)
{
	struct mori_ep_plan plan = test_plan(RANKS);
	struct mori_ep_member *relay, *owner, *origin;
	struct mori_ep_team *team;

	plan.zero_copy = true;
	/* A block that waited for another would learn of the failure meanwhile. */
	plan.config.grid.blocks = 1;
	team = start_after_a_round(&plan, settings[0]);
	relay = team->members, owner = relay + 1, origin = relay + 2;
	for (struct mori_ep_member *member = origin; member < relay + RANKS; member++)
		OK(mori_ep_combine_send(member->ep, &member->combine, member->stream));
	for (struct mori_ep_member *member = origin; member < relay + RANKS; member++)
		OK(mori_ep_synchronize(member->ep, member->stream));
	owner->ep->link.timeout = 0.1 * mori_gpu_info(team->gpu)->clock_hz;
	OK(mori_ep_member_call(owner, MORI_EP_COMBINE, owner->stream));
	test_expect_no_sums(owner, ETIMEDOUT, "waiting for rank 0");
	OK(mori_ep_member_call(relay, MORI_EP_COMBINE, relay->stream));
	test_expect_no_sums(relay, ETIMEDOUT, "waiting for rank 0");
	OK(mori_shmem_quiet(relay->shmem, relay->stream));
	OK(mori_shmem_synchronize(relay->shmem, relay->stream));
	OK(mori_ep_combine_receive(origin->ep, origin->stream));
	test_expect_no_sums(origin, ETIMEDOUT, "waiting for rank 0");
	test_stop(team);
}

static void other_nodes_learn_of_a_full_expert_group(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_groups groups = { sizeof(groups), .group_rows = 1 };
	struct mori_ep_member *full, *other;
	struct mori_ep_team *team;

	plan.pattern = MORI_EP_ALL_TO_ONE;
	team = start_after_a_round(&plan, settings[1]);
	full = team->members, other = full + 1;
	groups.rows = test_array(team->gpu, NULL, 3 * mori_ep_row_bytes(&plan));
	groups.counts = test_array(team->gpu, NULL, 3 * sizeof(int32_t));
	OK(mori_ep_group(full->ep, &groups, full->stream));
	REFUSED(mori_ep_synchronize(full->ep, full->stream), EOVERFLOW, "expert groups");
	OK(mori_ep_member_call(other, MORI_EP_COMBINE, other->stream));
	test_expect_no_sums(other, EOVERFLOW, "rank 0 found too many rows for expert");
	test_stop(team);
}

const struct test agreement_tests[] = {
	TEST_ROW(every_rank_fails_if_one_dispatches_another_signature),
	TEST_ROW(every_rank_fails_if_one_quantises_or_lays_out_scales_otherwise),
	TEST_ROW(an_idle_rank_needs_no_arrays_to_agree),
	TEST_ROW(every_rank_fails_if_some_answer_another_dispatch),
	TEST_ROW(a_combine_of_other_tokens_than_were_dispatched_fails),
	TEST_ROW(a_relay_that_was_given_up_sends_no_sum),
	TEST_ROW(other_nodes_learn_of_a_full_expert_group),
	{ 0 },
};
