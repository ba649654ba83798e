/* What dispatch and combine do with bad data, and when a rank is missing. */
#include <math.h>

#include "bench/ep/numbers.h"
#include "runtime/base/clock.h"
#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define SHORT_SECONDS 0.3

static int32_t count_of(const struct mori_ep_member *member)
{
	return *(int32_t *)test_read(member->gpu, member->buffers.count, sizeof(int32_t));
}

static void expect_nan(const struct mori_ep_member *member)
{
	size_t elements = (size_t)member->combine.tokens * member->plan->config.hidden;
	const uint16_t *out = test_read(member->gpu, member->combine.out, 2 * elements);

	CHECK(elements);
	for (size_t i = 0; i < elements; i++)
		CHECK(isnan(mori_reference_decode(MORI_DTYPE_BF16, out[i])));
}

static struct mori_status expect_fault(struct mori_ep_member *member, void *stream, int code,
				       const char *phase, const char *part)
{
	struct mori_status status = { sizeof(status) };

	REFUSED(mori_ep_synchronize(member->ep, stream), code, part);
	REFUSED(mori_ep_status(member->ep, &status), code, phase);
	EQUAL(status.error, -code);
	CHECK(mori_same(status.phase, phase));
	REFUSED(mori_ep_member_call(member, MORI_EP_DISPATCH, stream), code, part);
	REFUSED(mori_ep_member_call(member, MORI_EP_COMBINE, stream), code, part);
	return status;
}

static void bad_ids_are_an_error_that_the_handle_survives(void)
{
	static const int32_t bad[] = { 6, -2, INT32_MIN, INT32_MAX, -1 };
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team = test_start_plan(&plan);
	struct mori_ep_truth *truth = test_truth(&plan, 12, 0);
	struct mori_status status = { sizeof(status) };

	/* Token 0 is left with no expert, and token 1 with expert 5 alone. */
	for (int slot = 0; slot < 7; slot++)
		truth->ids[slot] = bad[slot % ARRAY_SIZE(bad)];
	truth->ids[7] = 5;
	OK(mori_ep_team_step(team, mori_ep_member_load, truth));
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, false));
	REFUSED(mori_ep_synchronize(team->members[0].ep, team->stream), ERANGE,
		"6 expert ids were neither -1 nor 0 to 5");
	OK(mori_ep_team_wait(team));
	OK(mori_ep_team_step(team, mori_ep_member_check_dispatch, truth));
	OK(mori_ep_status(team->members[0].ep, &status));
	EQUAL(status.bad_ids, 6);
	OK(mori_ep_status(team->members[1].ep, &status));
	EQUAL(status.bad_ids, 0);

	/*
	 * A caller that never asks for the status learns from combine, which is made all the same.
	 */
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, false));
	OK(mori_gpu_stream_wait(team->gpu, team->stream, mori_deadline_in(100)));
	OK(mori_ep_team_step(team, mori_ep_member_run_experts, truth));
	REFUSED(mori_ep_member_call(&team->members[0], MORI_EP_COMBINE, team->members[0].stream),
		ERANGE, "6 expert ids");
	OK(mori_ep_member_call(&team->members[1], MORI_EP_COMBINE, team->members[1].stream));
	for (int rank = 0; rank < 2; rank++)
		OK(mori_ep_synchronize(team->members[rank].ep, team->members[rank].stream));
	OK(mori_ep_team_step(team, mori_ep_member_check_combine, truth));
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 1), false, true));
	test_stop(team);
}

static void overflow_in_a_replayed_graph_writes_nothing_and_gives_nan(void)
{
	struct mori_ep_plan plan = test_plan(3), flood;
	struct mori_ep_team *team;
	void *graph;

	plan.config.top_k = 1;
	plan.config.max_received = 12;
	/* A second block could start late, and learn of the fault another way. */
	plan.config.grid.blocks = 1;
	plan.pattern = MORI_EP_SPREAD;
	flood = plan;
	flood.pattern = MORI_EP_ALL_TO_ONE;
	team = test_start_plan(&plan);
	/* Exactly full is no overflow. */
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 0), true, true));
	OK(mori_gpu_capture_begin(team->gpu, team->stream));
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
	OK(mori_ep_team_call(team, MORI_EP_COMBINE, true));
	OK(mori_gpu_capture_end(team->gpu, team->stream, &graph));
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&flood, 12, 1)));
	for (int rank = 0; rank < 3; rank++)
		OK(mori_gpu_fill(team->gpu, team->members[rank].buffers.rows, 0x11,
				 12 * mori_ep_row_bytes(&plan)));
	OK(mori_gpu_graph_launch(team->gpu, graph, team->stream));
	for (int rank = 0; rank < 3; rank++) {
		struct mori_ep_member *member = &team->members[rank];
		const char *rows;

		EQUAL(expect_fault(member, team->stream, EOVERFLOW, "dispatch counts",
				   "rank 0 would receive 36 rows, and has room for 12")
			      .peer,
		      0);
		EQUAL(count_of(member), 0);
		expect_nan(member);
		rows = test_read(team->gpu, member->buffers.rows, 12 * mori_ep_row_bytes(&plan));
		for (size_t i = 0; i < 12 * mori_ep_row_bytes(&plan); i++)
			EQUAL(rows[i], 0x11);
	}
	mori_gpu_graph_destroy(team->gpu, graph);
	test_stop(team);
}

/* Until rank 0 has read it of @rank's second call: on a busy machine, it too could seem missing. */
static void await_flag(struct mori_ep_team *team, enum mori_ep_phase phase, int rank)
{
	struct mori_ep_member *first = &team->members[0];
	const struct mori_ep_flags *arrays = &first->ep->shape.flags;
	int columns = phase == MORI_EP_DISPATCH ? first->ep->shape.count_words
						: first->ep->shape.ready_words;
	uint64_t *flags =
		(uint64_t *)(first->ep->link.heap +
			     (phase == MORI_EP_DISPATCH ? arrays->counts : arrays->ready)) +
		rank * columns;

	for (int i = 0; i < columns; i++)
		OK(mori_shmem_wait(first->shmem, &flags[i], MORI_SHMEM_GE, UINT64_C(2) << 32,
				   first->stream));
}

/* Rank 0 alone has a short deadline, and only once a round has worked. The rest learn from it. */
static void miss_a_rank(enum mori_ep_phase phase, bool zero_copy, const char *name)
{
	static const int present[] = { 3, 1, 0 };
	struct mori_ep_plan plan = test_plan(4);
	struct mori_ep_team *team;
	struct mori_ep *first;

	plan.zero_copy = zero_copy;
	team = test_start_plan(&plan);
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 0), true, true));
	first = team->members[0].ep;
	first->link.timeout = SHORT_SECONDS * mori_gpu_info(team->gpu)->clock_hz;
	for (size_t i = 0; i < ARRAY_SIZE(present); i++) {
		struct mori_ep_member *member = &team->members[present[i]];

		OK(mori_ep_member_call(member, phase, member->stream));
		if (member->rank)
			await_flag(team, phase, member->rank);
	}
	for (size_t i = 0; i < ARRAY_SIZE(present); i++) {
		struct mori_ep_member *member = &team->members[present[i]];
		struct mori_status status =
			expect_fault(member, member->stream, ETIMEDOUT, name, "waiting for rank 2");

		EQUAL(status.peer, 2);
		EQUAL(status.rank, 0);
		if (phase == MORI_EP_COMBINE)
			expect_nan(member);
		else
			EQUAL(count_of(member), 0);
	}
	test_stop(team);
}

static void a_missing_rank_is_named_by_all(void)
{
	miss_a_rank(MORI_EP_DISPATCH, false, "dispatch counts");
	miss_a_rank(MORI_EP_COMBINE, false, "combine rows");
	miss_a_rank(MORI_EP_COMBINE, true, "combine rows");
}

static struct mori_ep_team *start_after_a_round(const struct mori_ep_plan *plan)
{
	struct mori_ep_team *team = test_start_plan(plan);

	OK(mori_ep_team_round(team, test_truth(plan, 12, 0), false, true));
	return team;
}

/* One at a time on the host, a rank could learn of the fault before it makes its own call. */
static void launch_as_a_graph(struct mori_ep_team *team, enum mori_ep_phase phase)
{
	void *graph;

	OK(mori_gpu_capture_begin(team->gpu, team->stream));
	OK(mori_ep_team_call(team, phase, false));
	OK(mori_gpu_capture_end(team->gpu, team->stream, &graph));
	OK(mori_gpu_graph_launch(team->gpu, graph, team->stream));
	CHECK(mori_ep_team_wait(team));
	mori_gpu_graph_destroy(team->gpu, graph);
}

static void ranks_that_disagree_fail(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team = start_after_a_round(&plan);

	team->members[0].dispatch.hidden = 100;
	launch_as_a_graph(team, MORI_EP_DISPATCH);
	expect_fault(&team->members[1], team->stream, EINVAL, "dispatch counts",
		     "rank 0 sends rows of 200 bytes");
	EQUAL(count_of(&team->members[0]), 0);
	test_stop(team);

	for (int what = 0; what < 2; what++) {
		team = start_after_a_round(&plan);
		if (what)
			team->members[1].dispatch.weights = NULL;
		else
			team->members[1].dispatch.dtype = MORI_DTYPE_F16;
		launch_as_a_graph(team, MORI_EP_DISPATCH);
		expect_fault(&team->members[0], team->stream, EINVAL, "dispatch counts", "rank 1");
		test_stop(team);
	}

	team = start_after_a_round(&plan);
	team->members[1].combine.dtype = MORI_DTYPE_F16;
	launch_as_a_graph(team, MORI_EP_COMBINE);
	expect_fault(&team->members[0], team->stream, EINVAL, "combine rows", "rank 1");
	expect_nan(&team->members[0]);
	test_stop(team);

	team = start_after_a_round(&plan);
	team->members[1].combine.tokens = 11;
	launch_as_a_graph(team, MORI_EP_COMBINE);
	expect_fault(&team->members[1], team->stream, EINVAL, "combine rows",
		     "given 11 tokens, and its dispatch had 12");
	expect_fault(&team->members[0], team->stream, EINVAL, "combine rows",
		     "another number of tokens");
	test_stop(team);
}

/* One block sends the counts, and may start last: the others must not fail the rank first. */
static void a_late_rank_that_disagrees_is_still_reported(void)
{
	struct mori_ep_plan plan = test_plan(2);

	plan.config.max_tokens = 60;
	for (int round = 0; round < 10; round++) {
		struct mori_ep_team *team = test_start_plan(&plan);
		struct mori_ep_member *late = &team->members[0], *early = &team->members[1];

		OK(mori_ep_team_round(team, test_truth(&plan, 60, 0), false, false));
		late->dispatch.hidden = 100;
		late->dispatch.grid.blocks = plan.config.max_tokens;
		OK(mori_ep_member_call(early, MORI_EP_DISPATCH, early->stream));
		OK(mori_ep_member_call(late, MORI_EP_DISPATCH, late->stream));
		expect_fault(early, early->stream, EINVAL, "dispatch counts",
			     "rank 0 sends rows of 200 bytes");
		expect_fault(late, late->stream, EINVAL, "dispatch counts",
			     "rank 1 sends rows of 400 bytes");
		test_stop(team);
	}
}

static void ranks_that_answer_different_dispatches_fail(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team = start_after_a_round(&plan);
	struct mori_ep_member *late = &team->members[1];
	struct mori_ep_routing *earlier;

	OK(mori_ep_routing_create(late->ep, &earlier));
	late->dispatch.routing = earlier;
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
	late->dispatch.routing = NULL;
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
	late->combine.routing = earlier;
	launch_as_a_graph(team, MORI_EP_COMBINE);
	expect_fault(&team->members[0], team->stream, EINVAL, "combine rows", "rank 1");
	expect_nan(&team->members[0]);
	mori_ep_routing_destroy(earlier);
	test_stop(team);
}

static void a_reader_that_was_given_up_gets_no_sum(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_member *owner, *reader;
	struct mori_ep_team *team;

	plan.zero_copy = true;
	team = start_after_a_round(&plan);
	owner = &team->members[0];
	reader = &team->members[1];
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
	OK(mori_ep_combine_send(reader->ep, &reader->combine, team->stream));
	owner->ep->link.timeout = (uint64_t)(SHORT_SECONDS * mori_gpu_info(team->gpu)->clock_hz);
	OK(mori_ep_combine(owner->ep, &owner->combine, team->stream));
	expect_fault(owner, team->stream, ETIMEDOUT, "combine readers", "rank 1");
	OK(mori_ep_combine_receive(reader->ep, team->stream));
	REFUSED(mori_ep_synchronize(reader->ep, team->stream), ETIMEDOUT, "combine readers");
	expect_nan(reader);
	test_stop(team);
}

static void a_full_expert_group_is_an_error(void)
{
	struct mori_ep_plan plan = test_plan(1);
	struct mori_ep_groups groups = { sizeof(groups), .group_rows = 11 };
	struct mori_ep_team *team;
	void *graph;

	plan.pattern = MORI_EP_ALL_TO_ONE;
	team = start_after_a_round(&plan);
	groups.rows = test_array(team->gpu, NULL, 3 * 11 * mori_ep_row_bytes(&plan));
	groups.counts = test_array(team->gpu, NULL, 3 * 4);
	OK(mori_gpu_capture_begin(team->gpu, team->stream));
	OK(mori_ep_group(team->members[0].ep, &groups, team->stream));
	OK(mori_gpu_capture_end(team->gpu, team->stream, &graph));
	OK(mori_gpu_graph_launch(team->gpu, graph, team->stream));
	EQUAL(expect_fault(&team->members[0], team->stream, EOVERFLOW, "expert groups",
			   "expert 0 would receive 12 rows")
		      .expert,
	      0);
	EQUAL(*(int32_t *)test_read(team->gpu, groups.counts, 4), 0);
	mori_gpu_graph_destroy(team->gpu, graph);
	test_stop(team);
}

const struct test fault_tests[] = {
	TEST_ROW(bad_ids_are_an_error_that_the_handle_survives),
	TEST_ROW(overflow_in_a_replayed_graph_writes_nothing_and_gives_nan),
	TEST_ROW(a_missing_rank_is_named_by_all),
	TEST_ROW(ranks_that_disagree_fail),
	TEST_ROW(a_late_rank_that_disagrees_is_still_reported),
	TEST_ROW(ranks_that_answer_different_dispatches_fail),
	TEST_ROW(a_reader_that_was_given_up_gets_no_sum),
	TEST_ROW(a_full_expert_group_is_an_error),
	{ 0 },
};
