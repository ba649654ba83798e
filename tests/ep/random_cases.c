/* Seeded combinations of every option of dispatch and combine, against the reference. */
#include <stdlib.h>

#include "kernels/ep/args.h"
#include "tests/ep/harness.h"

/* Bytes that all the ranks of a case may move together. */
#define BUDGET (3 << 20)
#define HEAP_BYTES (64 << 20)
/* A GPU has only so many queues for kernels that wait for each other. */
#define MOST_GPU_STREAMS 8
#define ONE_TILE 256
#define ROUNDS 2
#define MOST_LOCAL_EXPERTS 33

struct drawn {
	int number;
	struct mori_ep_plan plan;
	bool keeps_routing;
};

static uint64_t draw(uint64_t *luck, uint64_t choices)
{
	*luck = mori_ep_mix(*luck, 0);
	return *luck % choices;
}

#define DRAW_FROM(luck, list) ((list)[draw(luck, ARRAY_SIZE(list))])

static bool needs_one_launch(int ranks)
{
	return test_together || (test_device != MORI_DEVICE_CPU && ranks > MOST_GPU_STREAMS);
}

/* Lists whose lengths share no factor are gone through in turn, so few cases cover them all. */
static void draw_rows(struct mori_ep_plan *plan, int number, uint64_t *luck)
{
	static const int top_ks[] = { 8, 1, 6, 9, 12 }, hiddens[] = { 7168, 1, 2880, 0 },
			 scale_bytes[] = { 0, 1, 7, 128, 224 };
	struct mori_ep_config *config = &plan->config;
	int mode = number % 7;

	config->top_k = top_ks[number % ARRAY_SIZE(top_ks)];
	config->hidden = hiddens[number % ARRAY_SIZE(hiddens)];
	if (!config->hidden)
		config->hidden = 3 + 2 * draw(luck, 700);
	config->local_experts = 1 + draw(luck, MOST_LOCAL_EXPERTS);
	config->scale_bytes = DRAW_FROM(luck, scale_bytes);
	config->dispatch_dtype = MORI_DTYPE_F32 + draw(luck, MORI_DTYPE_FP4);
	config->combine_dtype = mode < 5 ? MORI_DTYPE_F32 + mode : MORI_DTYPE_BF16;
	if (config->combine_dtype == MORI_DTYPE_BF16)
		plan->wire = mode < 5 ? 0 : 1 + draw(luck, 3);
	plan->wire_dtype = MORI_DTYPE_FP8_E4M3 + draw(luck, 2);
}

/* The config only gives room, so it sometimes has more than the call needs. */
static void draw_quant(struct mori_ep_plan *plan, uint64_t *luck)
{
	struct mori_ep_config *config = &plan->config;

	plan->quant = draw(luck, 2) ? 1 + draw(luck, MORI_EP_QUANT_MXFP4) : MORI_EP_QUANT_NONE;
	plan->scale_layout = draw(luck, 2);
	if (plan->scale_layout)
		config->scale_bytes = roundup(config->scale_bytes, 4);
	if (!plan->quant)
		return;
	plan->quant_dtype = MORI_DTYPE_FP8_E4M3 + draw(luck, 2);
	plan->scale_format =
		plan->quant == MORI_EP_QUANT_FP8_BLOCKWISE ? draw(luck, 3) : MORI_EP_SCALE_E8M0;
	config->hidden = roundup(config->hidden, mori_ep_quant_block(plan->quant));
	mori_ep_plan_quant_room(plan);
	EQUAL(mori_ep_scale_bytes(plan->quant, plan->scale_format, config->hidden),
	      config->scale_bytes);
	if (!draw(luck, 3)) {
		config->dispatch_dtype = MORI_DTYPE_BF16;
		config->scale_bytes += 4;
	}
}

static void draw_layout(struct mori_ep_plan *plan, uint64_t *luck)
{
	static const int alignments[] = { 0, 1, 3, 8, 128 };

	plan->config.layout = draw(luck, 3);
	if (plan->config.layout == MORI_EP_LAYOUT_EXPERT)
		plan->config.expert_alignment = DRAW_FROM(luck, alignments);
	plan->config.path = draw(luck, plan->rail_only ? MORI_EP_PATH_DIRECT : 3);
}

static void draw_calls(struct mori_ep_plan *plan, int number, uint64_t *luck)
{
	int most_blocks = plan->ranks > 8 ? 2 : 3;

	plan->zero_copy = !plan->wire && draw(luck, 2);
	if (draw(luck, 2))
		plan->config.combine_modes =
			plan->zero_copy ? MORI_EP_ZERO_COPY_ONLY : MORI_EP_EXTERNAL_ONLY;
	plan->pattern = number % 3 ? (draw(luck, 2) ? MORI_EP_RANDOM : MORI_EP_REPEATING)
				   : MORI_EP_ALL_TO_ONE - number / 3 % 4;
	plan->sum_weights = draw(luck, 2);
	plan->unweighted = !plan->sum_weights && !draw(luck, 3);
	plan->count_experts = draw(luck, 2);
	plan->split = !draw(luck, 4) && !needs_one_launch(plan->ranks);
	plan->ragged = draw(luck, 3);
	plan->dispatch_grid = (struct mori_ep_grid){ 1 + draw(luck, most_blocks), draw(luck, 17) };
	plan->combine_grid = (struct mori_ep_grid){ 1 + draw(luck, most_blocks), draw(luck, 17) };
	plan->config.mode = number % 5 % 3;
	plan->config.mask_late_ranks = !draw(luck, 3);
}

/* Leaves exactly the room that the fullest rank or expert needs in any round. */
static void limit_room(struct mori_ep_plan *plan)
{
	struct mori_ep_config *config = &plan->config;
	size_t alignment = MAX(config->expert_alignment, 1), rank_rows = 1, expert_rows = 1;

	for (int round = 0; round < ROUNDS; round++) {
		struct mori_ep_truth *truth = mori_ep_truth_create(plan, config->max_tokens, round);

		CHECK(truth);
		for (int rank = 0; rank < plan->ranks; rank++) {
			size_t counts[MOST_LOCAL_EXPERTS] = { 0 }, rows = 0;

			mori_ep_truth_arrivals(truth, rank, counts, NULL);
			for (int i = 0; i < mori_ep_rank_owners(plan); i++) {
				rows += roundup(counts[i], alignment);
				expert_rows = MAX(expert_rows, counts[i]);
			}
			rank_rows = MAX(rank_rows, rows);
		}
		mori_ep_truth_free(truth);
	}
	if (config->layout == MORI_EP_LAYOUT_PADDED)
		config->expert_rows = expert_rows;
	else
		config->max_received = rank_rows;
}

/* A case that is too large for the heap first gets limited room, and then fewer rows. */
static void draw_room(struct mori_ep_plan *plan, uint64_t *luck)
{
	struct mori_ep_config *config = &plan->config;
	int rows = MIN(plan->ranks * mori_ep_rank_owners(plan), config->top_k);
	/* The reference is slow to quantise. */
	int most = BUDGET / (plan->ranks * rows * ((plan->quant ? 6 : 2) * config->hidden + 400));
	size_t bytes;

	config->max_tokens = 1 + draw(luck, MAX(MIN(most, 700), 2));
	/* Several routers share such a batch, and its waves draw tickets. */
	if (most > ONE_TILE && draw(luck, 2)) {
		config->max_tokens = MAX(config->max_tokens, ONE_TILE + 1);
		plan->dispatch_grid.blocks = MAX(plan->dispatch_grid.blocks, 2);
	}
	plan->seed = *luck;
	for (bool limited = !draw(luck, 3);; limited = true) {
		config->max_received = config->expert_rows = 0;
		if (limited)
			limit_room(plan);
		OK(mori_ep_plan_heap_bytes(plan, &bytes));
		if (bytes <= HEAP_BYTES)
			return;
		CHECK(!limited || config->max_tokens > 1 || config->local_experts > 1);
		config->max_tokens = howmany(config->max_tokens, 1 + limited);
		config->local_experts = howmany(config->local_experts, 1 + limited);
	}
}

static void draw_case(struct drawn *drawn, int ranks, uint64_t *luck)
{
	struct mori_ep_plan *plan = &drawn->plan;

	*plan = test_plan(ranks);
	draw_rows(plan, drawn->number, luck);
	draw_quant(plan, luck);
	draw_layout(plan, luck);
	draw_calls(plan, drawn->number, luck);
	draw_room(plan, luck);
	drawn->keeps_routing = !draw(luck, 4);
}

static void expect_right(const struct mori_ep_team *team, const struct drawn *drawn,
			 const char *step, int err)
{
	const struct mori_ep_plan *plan = &drawn->plan;
	const struct mori_ep_config *config = &plan->config;

	if (!err && !mori_ep_team_wrong(team))
		return;
	FAIL("case %d, %s: %s %s\n"
	     "# %d ranks, %d a node, rail-only %d, path %d, mode %d, masking %d\n"
	     "# %d tokens, top-%d of %d a rank, pattern %d, ragged %d, hidden %d, %s and %s\n"
	     "# quant %d, scale format %d, scale layout %d, %d scale bytes, wire %d\n"
	     "# layout %d, alignment %d, expert_rows %d, max_received %d\n"
	     "# zero-copy %d, weights %d, summed %d, counts %d, split %d, blocks %d and %d",
	     drawn->number, step, team->error, err ? mori_last_error() : mori_ep_team_wrong(team),
	     plan->ranks, mori_ep_node_ranks(plan), plan->rail_only, config->path, config->mode,
	     config->mask_late_ranks, config->max_tokens, config->top_k, config->local_experts,
	     plan->pattern, plan->ragged, config->hidden, mori_dtype_name(mori_ep_row_dtype(plan)),
	     mori_dtype_name(config->combine_dtype), plan->quant, plan->scale_format,
	     plan->scale_layout, config->scale_bytes, plan->wire, config->layout,
	     config->expert_alignment, config->expert_rows, config->max_received, plan->zero_copy,
	     !plan->unweighted, plan->sum_weights, plan->count_experts, plan->split,
	     plan->dispatch_grid.blocks, plan->combine_grid.blocks);
}

/* Combines the kept dispatch again, after a later one. */
static int combine_late(struct mori_ep_team *team, const struct mori_ep_truth *kept, bool together)
{
	int err = mori_ep_team_step(team, mori_ep_member_load, kept);

	if (!err)
		err = mori_ep_team_step(team, mori_ep_member_run_experts, kept);
	if (!err)
		err = mori_ep_team_run(team, MORI_EP_COMBINE, together);
	return err ? err : mori_ep_team_step(team, mori_ep_member_check_combine, kept);
}

static void use_routing(struct mori_ep_team *team, const struct drawn *drawn,
			struct mori_ep_routing *const *routings, const struct mori_ep_truth *kept,
			bool together)
{
	struct mori_ep_truth replayed = *kept;

	for (int rank = 0; rank < team->count; rank++) {
		struct mori_ep_member *member = &team->members[rank];

		member->combine.routing = member->dispatch.routing = routings[rank];
		member->dispatch.flags |= MORI_EP_REPLAY;
		member->dispatch.ids = NULL;
	}
	/* The weights to be summed are the received ones, which the later dispatch has replaced. */
	if (!drawn->plan.sum_weights)
		expect_right(team, drawn, "late combine", combine_late(team, kept, together));
	replayed.seed++;
	expect_right(team, drawn, "replay", mori_ep_team_round(team, &replayed, together, true));
}

static void run_case(struct mori_ep_team *team, const struct drawn *drawn, uint64_t *luck)
{
	const struct mori_ep_plan *plan = &drawn->plan;
	struct mori_ep_routing **routings = calloc(team->count, sizeof(struct mori_ep_routing *));
	struct mori_ep_truth *truths[ROUNDS];
	bool together = false;

	CHECK(routings);
	expect_right(team, drawn, "create", mori_ep_team_init(team, plan));
	for (int rank = 0; drawn->keeps_routing && rank < team->count; rank++)
		OK(mori_ep_routing_create(team->members[rank].ep, &routings[rank]));
	for (int round = 0; round < ROUNDS; round++) {
		truths[round] = test_truth(plan, plan->config.max_tokens, round);
		together = draw(luck, 2) || needs_one_launch(plan->ranks);
		for (int rank = 0; rank < team->count; rank++)
			team->members[rank].dispatch.routing = round ? NULL : routings[rank];
		expect_right(team, drawn, round ? "second round" : "first round",
			     mori_ep_team_round(team, truths[round], together, true));
	}
	if (drawn->keeps_routing)
		use_routing(team, drawn, routings, truths[0], together);
	for (int rank = 0; rank < team->count; rank++)
		mori_ep_routing_destroy(routings[rank]);
	free(routings);
}

void random_cases_match_the_reference(void)
{
	static const int first_ranks[] = { 8, 1, 16, 3, 2, 18 };
	int most_ranks = needs_one_launch(test_most_ranks)
				 ? MIN(test_most_ranks, MORI_EP_LAUNCH_RANKS)
				 : test_most_ranks;
	unsigned waves = test_waves;
	uint64_t luck = test_seed + test_hostile;
	struct drawn drawn = { 0 };

	for (int teams = 0; drawn.number < test_cases; teams++) {
		int ranks = teams < (int)ARRAY_SIZE(first_ranks) ? first_ranks[teams]
								 : 1 + (int)draw(&luck, 18);
		struct mori_ep_team *team;

		if (test_node_ranks && !draw(&luck, 3))
			setenv("MORI_ENABLE_RAIL_ONLY", "1", 1);
		team = test_start(MIN(ranks, most_ranks), HEAP_BYTES, 0);
		for (int i = 0; i < 3 && drawn.number < test_cases; i++, drawn.number++) {
			draw_case(&drawn, team->count, &luck);
			test_waves = 1 + draw(&luck, waves + 1) % (ranks > 8 ? 1 : 3);
			run_case(team, &drawn, &luck);
		}
		test_stop(team);
		unsetenv("MORI_ENABLE_RAIL_ONLY");
	}
	test_waves = waves;
}
