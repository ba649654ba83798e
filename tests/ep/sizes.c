/* The sizes at which dispatch and combine change their way, or run out of room. */
#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define TOKENS 12
#define UNWRITTEN 0x11

static void expect_unwritten(const struct mori_ep_member *member, size_t bytes)
{
	const char *rows = test_read(member->gpu, member->buffers.rows, bytes);

	CHECK(rows[0] == UNWRITTEN && !memcmp(rows, rows + 1, bytes - 1));
}

/* Rank 0's first expert gets every token, and has room for all but one. */
static void overflow(struct mori_ep_plan plan, const char *message)
{
	struct mori_ep_team *team;
	struct mori_ep_member *full;
	size_t bytes;

	plan.pattern = MORI_EP_ALL_TO_ONE;
	team = test_start_nodes(&plan);
	full = team->members;
	OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, 0), true, true));
	--*(plan.config.expert_rows ? &plan.config.expert_rows : &plan.config.max_received);
	OK(mori_ep_team_init(team, &plan));
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, TOKENS, 1)));
	bytes = full->buffers.capacity * mori_ep_row_bytes(&plan);
	OK(mori_gpu_fill(team->gpu, full->buffers.rows, UNWRITTEN, bytes));
	for (int rank = 0; rank < plan.ranks; rank++)
		OK(mori_ep_member_call(&full[rank], MORI_EP_DISPATCH, full[rank].stream));
	test_expect_no_rows(full, EOVERFLOW, message);
	for (int rank = 1; rank < plan.ranks; rank++) {
		if (full->ep->shape.pushes)
			test_expect_no_rows(&full[rank], EOVERFLOW, "");
		else
			mori_ep_synchronize(full[rank].ep, full[rank].stream);
	}
	expect_unwritten(full, bytes);
	test_stop(team);
}

static void an_overflow_by_expert_writes_nothing(void)
{
	for (int kind = 0; kind < 3; kind++) {
		struct mori_ep_plan packed = test_plan(3), padded;

		packed.config.mask_late_ranks = kind == 1;
		packed.node_ranks = kind == 2;
		padded = packed;
		packed.config.layout = MORI_EP_LAYOUT_EXPERT;
		packed.config.expert_alignment = 8;
		packed.config.max_received = 40;
		overflow(packed, "rank 0 would receive 40 rows, and has room for 39");
		padded.config.layout = MORI_EP_LAYOUT_PADDED;
		padded.config.expert_rows = 36;
		overflow(padded, "expert 0 would receive 36 rows, and has room for 35");
	}
}

/* Rows of two sizes would overlap. Flat rows are planned by all ranks, and the others granted. */
static void ranks_that_differ_in_the_size_of_a_row_write_nothing(void)
{
	for (int layout = 0; layout <= MORI_EP_LAYOUT_PADDED; layout++) {
		struct mori_ep_plan plan = test_plan(3);
		struct mori_ep_member *members;
		struct mori_ep_team *team;
		size_t bytes;

		plan.node_ranks = 0;
		plan.config.layout = layout;
		team = test_start_nodes(&plan);
		members = team->members;
		bytes = members->buffers.capacity * mori_ep_row_bytes(&plan);
		OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, TOKENS, 0)));
		members[1].dispatch.hidden = 100;
		for (int rank = 0; rank < plan.ranks; rank++)
			OK(mori_gpu_fill(team->gpu, members[rank].buffers.rows, UNWRITTEN, bytes));
		for (int rank = 0; rank < plan.ranks; rank++)
			OK(mori_ep_member_call(&members[rank], MORI_EP_DISPATCH,
					       members[rank].stream));
		for (int rank = 0; rank < plan.ranks; rank++)
			test_expect_no_rows(&members[rank], EINVAL, "sends rows of");
		for (int rank = 0; rank < plan.ranks; rank++)
			expect_unwritten(&members[rank], bytes);
		test_stop(team);
	}
}

/* Past 16 ranks, flat rows too are granted by their destination. */
static void the_largest_nodes_wait_for_grants(void)
{
	struct mori_ep_plan plan = test_plan(MIN(test_most_ranks, 17));
	struct mori_ep_team *team;

	/* A GPU has too few queues for so many launches that wait for each other. */
	if (test_device != MORI_DEVICE_CPU)
		plan.ranks = MIN(plan.ranks, 8);
	plan.config.hidden = 8;
	plan.ragged = true;
	team = test_start_plan(&plan);
	EQUAL(team->members->ep->shape.broadcasts, plan.ranks < 17);
	OK(mori_ep_team_stress(team, 2, 1));
	test_stop(team);
	plan.ragged = false;
	plan.config.max_received = plan.ranks * TOKENS;
	overflow(plan, "rank 0 would receive");
}

/* With 34 blocks, some are no routers, and there are two counters of tickets. */
static void large_batches_chain_routers_and_draw_tickets(void)
{
	for (int i = 0; i < 4; i++) {
		struct mori_ep_plan plan = test_plan(2);
		struct mori_ep_team *team;

		plan.config.max_tokens = 300;
		plan.config.hidden = 8;
		plan.config.layout = i % 3;
		plan.config.mask_late_ranks = i % 2;
		plan.node_ranks = i == 3;
		plan.config.grid = (struct mori_ep_grid){ i ? 3 : 34, 1 };
		team = test_start_nodes(&plan);
		for (int round = 0; round < 2; round++)
			OK(mori_ep_team_round(team, test_truth(&plan, 300 - 43 * round, round),
					      true, true));
		test_stop(team);
	}
}

static void a_masking_job_of_32_ranks_fits_in_4_4_gib(void)
{
	const struct mori_ep_config config = { sizeof(config),
					       .max_tokens = 4096,
					       .hidden = 7168,
					       .local_experts = 8,
					       .top_k = 8,
					       .dispatch_dtype = MORI_DTYPE_BF16,
					       .combine_dtype = MORI_DTYPE_BF16,
					       .scale_bytes = 224,
					       .combine_modes = MORI_EP_EXTERNAL_ONLY,
					       .mask_late_ranks = 1 };
	size_t bytes;

	OK(mori_ep_heap_bytes_across(&config, 32, 8, &bytes));
	if (bytes > 4.4 * (1 << 30))
		FAIL("the heap is %zu bytes", bytes);
}

/* 2880 elements have 90 scales. The rows of an earlier call leave 0xff, which is NaN in E8M0. */
static void pad_scales(int node_ranks, bool masks, enum mori_ep_scale_layout layout)
{
	struct mori_ep_plan plan = test_plan(4);
	struct mori_ep_team *team;
	const uint8_t *word;

	plan.node_ranks = node_ranks;
	plan.config.mask_late_ranks = masks;
	plan.config.hidden = 2880;
	plan.config.scale_bytes = 92;
	team = test_start_nodes(&plan);
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, 12, 0)));
	for (int quantises = 0; quantises < 2; quantises++) {
		for (struct mori_ep_member *member = team->members; member < team->members + 4;
		     member++) {
			OK(mori_gpu_fill(member->gpu, (void *)member->dispatch.rows,
					 quantises ? 0 : 0xff, 12 * 2880 * sizeof(uint16_t)));
			if (quantises)
				member->dispatch.scales = NULL;
			else
				OK(mori_gpu_fill(member->gpu, (void *)member->dispatch.scales, 0xff,
						 (size_t)12 * 92));
			member->dispatch.quant =
				quantises ? MORI_EP_QUANT_MXFP8 : MORI_EP_QUANT_NONE;
			member->dispatch.scale_layout = layout;
		}
		OK(mori_ep_team_run(team, MORI_EP_DISPATCH, false));
	}
	word = test_read(team->gpu,
			 (char *)team->members->buffers.scales +
				 88 * (layout ? team->members->buffers.scale_rows : 1),
			 4);
	CHECK(word[1] != 0xff && !word[2] && !word[3]);
	test_stop(team);
}

static void the_last_word_of_quantised_scales_is_padded_with_zeros(void)
{
	for (int layout = 0; layout <= MORI_EP_SCALES_BY_COLUMN; layout++) {
		pad_scales(0, false, layout);
		pad_scales(0, true, layout);
		pad_scales(2, false, layout);
	}
}

const struct test size_tests[] = {
	TEST_ROW(an_overflow_by_expert_writes_nothing),
	TEST_ROW(ranks_that_differ_in_the_size_of_a_row_write_nothing),
	TEST_ROW(the_largest_nodes_wait_for_grants),
	TEST_ROW(large_batches_chain_routers_and_draw_tickets),
	TEST_ROW(a_masking_job_of_32_ranks_fits_in_4_4_gib),
	TEST_ROW(the_last_word_of_quantised_scales_is_padded_with_zeros),
	{ 0 },
};
