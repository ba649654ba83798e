/* Calls in other orders than dispatch, combine, dispatch; and after very many of them. */
#include <unistd.h>

#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define RANKS 4
#define TOKENS 12
/* Enough for the waves to draw tickets. */
#define MANY_TOKENS 300
#define CALLS 5
#define SLOW_RANK 1

/* Runs @work on each kind of handle: pushing, masking, relayed with and without a mask, direct. */
static void on_every_kind(void (*work)(struct mori_ep_team *team))
{
	static const struct {
		int node_ranks, masks;
		enum mori_ep_path path;
	} kinds[] = { { 0, 0 }, { 0, 1 }, { 2, 0 }, { 2, 1, MORI_EP_PATH_RELAY }, { 2, 1 } };

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		struct mori_ep_plan plan = test_plan(RANKS);
		struct mori_ep_team *team;

		plan.node_ranks = kinds[i].node_ranks;
		plan.config.mask_late_ranks = kinds[i].masks;
		plan.config.path = kinds[i].path;
		plan.config.layout = (i + test_seed) % 3;
		plan.config.hidden = 40;
		plan.split = true;
		/* A zero-copy combine waits for its readers, so not every kind gets one. */
		plan.zero_copy = i && (i + test_seed) % 2;
		plan.config.grid.blocks = 1 + i % 2;
		team = test_start_nodes(&plan);
		work(team);
		test_stop(team);
	}
}

static void keep_dispatches_in(struct mori_ep_team *team, struct mori_ep_routing *const *routings)
{
	for (int rank = 0; rank < RANKS; rank++)
		team->members[rank].dispatch.routing = routings[rank];
}

/* Each capital begins a dispatch or a combine, and its small letter ends it. */
static void run_halves(struct mori_ep_team *team, const char *order)
{
	for (const char *half = order; *half; half++)
		for (int rank = 0; rank < RANKS; rank++)
			OK((strchr("DC", *half) ? mori_ep_member_begin : mori_ep_member_end)(
				&team->members[rank],
				strchr("Dd", *half) ? MORI_EP_DISPATCH : MORI_EP_COMBINE,
				team->members[rank].stream));
	for (int rank = 0; rank < RANKS; rank++)
		OK(mori_ep_synchronize(team->members[rank].ep, team->members[rank].stream));
}

static void overlap_two_batches(struct mori_ep_team *team)
{
	static const char *const orders[] = { "DCdc", "CDcd", "DCcd", "CDdc" };
	const struct mori_ep_plan *plan = team->members->plan;
	struct mori_ep_truth *earlier = test_truth(plan, plan->config.max_tokens, 0);
	struct mori_ep_routing *routings[2][RANKS];

	for (int i = 0; i < 2 * RANKS; i++)
		OK(mori_ep_routing_create(team->members[i / 2].ep, &routings[i % 2][i / 2]));
	keep_dispatches_in(team, routings[0]);
	OK(mori_ep_team_step(team, mori_ep_member_load, earlier));
	run_halves(team, "Dd");
	for (size_t i = 0; i < ARRAY_SIZE(orders); i++) {
		struct mori_ep_truth *later = test_truth(plan, plan->config.max_tokens, 1 + i);

		for (int rank = 0; rank < RANKS; rank++)
			team->members[rank].combine.routing = routings[i % 2][rank];
		keep_dispatches_in(team, routings[1 - i % 2]);
		OK(mori_ep_team_step(team, mori_ep_member_run_experts, earlier));
		OK(mori_ep_team_step(team, mori_ep_member_load, later));
		run_halves(team, orders[i]);
		OK(mori_ep_team_step(team, mori_ep_member_check_dispatch, later));
		OK(mori_ep_team_step(team, mori_ep_member_check_combine, earlier));
		earlier = later;
	}
	for (int i = 0; i < 2 * RANKS; i++)
		mori_ep_routing_destroy(routings[i % 2][i / 2]);
}

static void the_halves_of_two_batches_may_overlap(void)
{
	struct mori_ep_plan plan = test_plan(RANKS);
	struct mori_ep_team *team;

	on_every_kind(overlap_two_batches);
	/* Only here does a dispatch hold tickets between its halves. */
	plan.config.mask_late_ranks = plan.split = true;
	plan.config.max_tokens = MANY_TOKENS;
	plan.config.hidden = 8;
	plan.config.top_k = 1;
	team = test_start_plan(&plan);
	overlap_two_batches(team);
	test_stop(team);
}

/* The slow rank reads what it was sent only when the others could be a call further. */
static void call_slowly(struct mori_ep_member *member, enum mori_ep_phase phase)
{
	OK(mori_ep_member_begin(member, phase, member->stream));
	OK(mori_ep_synchronize(member->ep, member->stream));
	if (member->rank == SLOW_RANK)
		usleep(3000);
	OK(mori_ep_member_end(member, phase, member->stream));
	OK(mori_ep_synchronize(member->ep, member->stream));
}

static void dispatch_often_then_combine_often(struct mori_ep_member *member)
{
	struct mori_ep_truth *truth = NULL;

	for (int i = 0; i < CALLS; i++) {
		truth = test_truth(member->plan, TOKENS, i);
		OK(mori_ep_member_load(member, truth));
		call_slowly(member, MORI_EP_DISPATCH);
		OK(mori_ep_member_check_dispatch(member, truth));
	}
	for (int i = 0; i < CALLS; i++) {
		const struct mori_ep_truth *other = test_truth(member->plan, TOKENS, CALLS + i);
		struct mori_ep_truth answer = *truth;

		answer.codes = other->codes;
		answer.values = other->values;
		OK(mori_ep_member_run_experts(member, &answer));
		call_slowly(member, MORI_EP_COMBINE);
		OK(mori_ep_member_check_combine(member, &answer));
	}
}

static void repeat_calls(struct mori_ep_team *team)
{
	test_each(team, dispatch_often_then_combine_often);
}

static void calls_of_one_kind_never_overrun_a_slow_rank(void)
{
	on_every_kind(repeat_calls);
}

/* Leaves a new handle as that many calls of each kind would, once all have freed the last. */
static void skip_calls(struct mori_ep_member *member, uint32_t calls)
{
	struct mori_ep_control *control = (struct mori_ep_control *)member->ep->symmetric;

	for (int kind = 0; kind < MORI_EP_KINDS; kind++)
		OK(mori_gpu_copy(member->gpu, &control->calls[kind], &calls, sizeof(calls)));
}

/* Its flags are still 0, which must not pass for those of the calls around the wrap. */
static void wrap_counters(struct mori_ep_team *team)
{
	for (int rank = 0; rank < RANKS; rank++)
		skip_calls(&team->members[rank], UINT32_MAX - 1);
	repeat_calls(team);
}

static void the_count_of_calls_may_wrap(void)
{
	on_every_kind(wrap_counters);
}

const struct test order_tests[] = {
	TEST_ROW(the_halves_of_two_batches_may_overlap),
	TEST_ROW(calls_of_one_kind_never_overrun_a_slow_rank),
	TEST_ROW(the_count_of_calls_may_wrap),
	{ 0 },
};
