/* Routings, expert groups, the router and graphs. */
#include <math.h>
#include <stdlib.h>

#include "bench/ep/numbers.h"
#include "runtime/shmem/shmem.h"
#include "tests/ep/harness.h"

#define RANKS 3

static void run_phase(struct mori_ep_team *team, enum mori_ep_phase phase)
{
	OK(mori_ep_team_call(team, phase, false));
	OK(mori_ep_team_wait(team));
}

static void a_routing_outlasts_later_dispatches_and_replays(void)
{
	struct mori_ep_plan plan = test_plan(RANKS);
	struct mori_ep_routing *routings[RANKS];
	struct mori_ep_team *team = test_start_plan(&plan);
	struct mori_ep_truth *first = test_truth(&plan, 11, 0), *second = test_truth(&plan, 7, 1),
			     replayed = *first;

	for (int rank = 0; rank < RANKS; rank++) {
		OK(mori_ep_routing_create(team->members[rank].ep, &routings[rank]));
		team->members[rank].dispatch.routing = routings[rank];
	}
	OK(mori_ep_team_round(team, first, false, true));
	for (int rank = 0; rank < RANKS; rank++)
		team->members[rank].dispatch.routing = NULL;
	OK(mori_ep_team_round(team, second, false, true));

	OK(mori_ep_team_step(team, mori_ep_member_load, first));
	OK(mori_ep_team_step(team, mori_ep_member_run_experts, first));
	for (int rank = 0; rank < RANKS; rank++) {
		team->members[rank].combine.routing = routings[rank];
		EQUAL(*(int32_t *)test_read(team->gpu, mori_ep_routing_count(routings[rank]), 4),
		      mori_ep_truth_arrivals(first, rank, NULL, NULL));
	}
	run_phase(team, MORI_EP_COMBINE);
	OK(mori_ep_team_step(team, mori_ep_member_check_combine, first));

	/* The same ids, which the replay is not given, and another payload. */
	replayed.seed++;
	OK(mori_ep_team_step(team, mori_ep_member_load, &replayed));
	for (int rank = 0; rank < RANKS; rank++) {
		team->members[rank].dispatch.routing = routings[rank];
		team->members[rank].dispatch.flags |= MORI_EP_REPLAY;
		team->members[rank].dispatch.ids = NULL;
	}
	run_phase(team, MORI_EP_DISPATCH);
	OK(mori_ep_team_step(team, mori_ep_member_check_dispatch, &replayed));
	team->members[0].dispatch.tokens--;
	REFUSED(mori_ep_member_call(&team->members[0], MORI_EP_DISPATCH, NULL), EINVAL,
		"a replay of 11 tokens was given 10");
	team->members[0].dispatch.routing = routings[1];
	REFUSED(mori_ep_member_call(&team->members[0], MORI_EP_DISPATCH, NULL), EINVAL,
		"another handle");
	for (int rank = 0; rank < RANKS; rank++)
		mori_ep_routing_destroy(routings[rank]);
	test_stop(team);
}

static void a_graph_replays_with_new_data(void)
{
	struct mori_ep_plan plan = test_plan(RANKS);
	struct mori_ep_team *team = test_start_plan(&plan);
	void *graph;

	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, 9, 0)));
	OK(mori_gpu_capture_begin(team->gpu, team->stream));
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, false));
	OK(mori_ep_team_call(team, MORI_EP_COMBINE, true));
	OK(mori_gpu_capture_end(team->gpu, team->stream, &graph));
	for (int round = 1; round < 4; round++) {
		struct mori_ep_truth *truth = test_truth(&plan, 9, round);

		OK(mori_ep_team_step(team, mori_ep_member_load, truth));
		OK(mori_ep_team_step(team, mori_ep_member_run_experts, truth));
		OK(mori_gpu_graph_launch(team->gpu, graph, team->stream));
		OK(mori_ep_team_wait(team));
		OK(mori_ep_team_step(team, mori_ep_member_check_dispatch, truth));
		OK(mori_ep_team_step(team, mori_ep_member_check_combine, truth));
	}
	mori_gpu_graph_destroy(team->gpu, graph);
	test_stop(team);
}

static void arrays_need_no_alignment(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team = test_start_plan(&plan);

	for (int rank = 0; rank < 2; rank++) {
		struct mori_ep_member *member = &team->members[rank];

		member->dispatch.rows = (char *)test_array(team->gpu, NULL, 1 << 16) + 2;
		member->dispatch.scales = (char *)test_array(team->gpu, NULL, 1 << 16) + 1;
		member->combine.rows = (char *)test_array(team->gpu, NULL, 1 << 16) + 6;
		member->combine.out = (char *)test_array(team->gpu, NULL, 1 << 16) + 2;
	}
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 0), false, true));
	test_stop(team);
}

/* What a rank received, and its groups, on the host. */
struct grouped {
	size_t count, room, hidden, scale_bytes;
	const uint16_t *rows, *group_rows, *out;
	const int32_t *ids, *origins, *group_origins;
	const float *weights;
	const char *scales, *group_scales;
};

static bool names(const struct grouped *seen, size_t row, int top_k, int32_t id)
{
	for (int slot = 0; slot < top_k; slot++)
		if (seen->ids[row * top_k + slot] == id)
			return true;
	return false;
}

static size_t check_group(const struct grouped *seen, int top_k, int expert, int32_t id)
{
	size_t at = expert * seen->room;

	for (size_t row = 0; row < seen->count; row++) {
		if (!names(seen, row, top_k, id))
			continue;
		CHECK(!memcmp(seen->group_rows + at * seen->hidden, seen->rows + row * seen->hidden,
			      2 * seen->hidden));
		CHECK(!memcmp(seen->group_scales + at * seen->scale_bytes,
			      seen->scales + row * seen->scale_bytes, seen->scale_bytes));
		EQUAL(seen->group_origins[at++], seen->origins[row]);
	}
	return at - expert * seen->room;
}

static float expert_output(int expert, int32_t origin, size_t element)
{
	return (expert + 1) * 16 + (origin + element) % 13;
}

static void check_ungroup(struct mori_ep_member *member, const struct mori_ep_groups *groups,
			  const struct grouped *seen)
{
	const struct mori_ep_config *config = &member->plan->config;
	size_t elements = config->local_experts * seen->room * seen->hidden;
	uint16_t *outputs = test_read(member->gpu, groups->rows, 2 * elements);
	const uint16_t *out;

	for (size_t i = 0; i < elements; i++)
		outputs[i] = mori_reference_encode(
			MORI_DTYPE_BF16,
			expert_output(i / seen->hidden / seen->room,
				      seen->group_origins[i / seen->hidden], i % seen->hidden));
	OK(mori_gpu_copy(member->gpu, groups->rows, outputs, 2 * elements));
	OK(mori_ep_ungroup(member->ep, groups, member->buffers.results, member->stream));
	OK(mori_ep_synchronize(member->ep, member->stream));
	out = test_read(member->gpu, member->buffers.results, 2 * seen->count * seen->hidden);
	for (size_t i = 0; i < seen->count * seen->hidden; i++) {
		size_t row = i / seen->hidden;
		float sum = 0;

		for (size_t slot = row * config->top_k; slot < (row + 1) * config->top_k; slot++)
			if (seen->ids[slot] >= 0 &&
			    seen->ids[slot] / config->local_experts == member->rank)
				sum += seen->weights[slot] *
				       expert_output(seen->ids[slot] % config->local_experts,
						     seen->origins[row], i % seen->hidden);
		EQUAL(out[i], mori_reference_encode(MORI_DTYPE_BF16, sum));
	}
}

static void group_and_ungroup(struct mori_ep_member *member)
{
	const struct mori_ep_config *config = &member->plan->config;
	const struct mori_ep_buffers *buffers = &member->buffers;
	struct mori_gpu *gpu = member->gpu;
	size_t room = buffers->capacity, places = config->local_experts * room;
	struct mori_ep_groups groups = {
		.size = sizeof(groups),
		.rows = test_array(gpu, NULL, places * config->hidden * 2),
		.counts = test_array(gpu, NULL, config->local_experts * 4),
		.origins = test_array(gpu, NULL, places * 4),
		.scales = test_array(gpu, NULL, places * config->scale_bytes),
	};
	struct grouped seen = { *(int32_t *)test_read(gpu, buffers->count, 4), room, config->hidden,
				config->scale_bytes };
	const int32_t *counts;

	REFUSED(mori_ep_ungroup(member->ep, &groups, buffers->results, member->stream), EINVAL,
		"was not grouped");
	OK(mori_ep_group(member->ep, &groups, member->stream));
	OK(mori_ep_synchronize(member->ep, member->stream));
	seen.rows = test_read(gpu, buffers->rows, room * config->hidden * 2);
	seen.ids = test_read(gpu, buffers->ids, room * config->top_k * 4);
	seen.weights = test_read(gpu, buffers->weights, room * config->top_k * 4);
	seen.origins = test_read(gpu, buffers->origins, room * 4);
	seen.scales = test_read(gpu, buffers->scales, room * config->scale_bytes);
	seen.group_rows = test_read(gpu, groups.rows, places * config->hidden * 2);
	seen.group_origins = test_read(gpu, groups.origins, places * 4);
	seen.group_scales = test_read(gpu, groups.scales, places * config->scale_bytes);
	counts = test_read(gpu, groups.counts, config->local_experts * 4);
	for (int expert = 0; expert < config->local_experts; expert++)
		EQUAL(counts[expert], check_group(&seen, config->top_k, expert,
						  member->rank * config->local_experts + expert));
	check_ungroup(member, &groups, &seen);
}

static void rows_are_grouped_by_expert_and_weighted_back(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team;

	/* More slots than experts, so that some tokens name an expert twice. */
	plan.config.top_k = 7;
	plan.config.max_tokens = 150;
	plan.config.hidden = 43;
	plan.ragged = true;
	team = test_start_plan(&plan);
	for (int round = 0; round < 3; round++) {
		OK(mori_ep_team_round(team, test_truth(&plan, plan.config.max_tokens, round), true,
				      true));
		test_each(team, group_and_ungroup);
	}
	test_stop(team);
}

enum {
	EXPERTS = 133,
	TOKENS = 5,
	TOP_K = 6
};

static double score(enum mori_ep_scoring scoring, double logit)
{
	return scoring == MORI_EP_SOFTMAX   ? exp(logit)
	       : scoring == MORI_EP_SIGMOID ? 1 / (1 + exp(-logit))
					    : logit;
}

static void check_token(const struct mori_ep_router_args *args, const float *logits,
			const int32_t *ids, const float *weights)
{
	bool taken[EXPERTS] = { 0 };
	double all = 0, chosen = 0;

	for (int slot = 0; slot < TOP_K; slot++) {
		CHECK(ids[slot] >= 0 && ids[slot] < EXPERTS && !taken[ids[slot]] &&
		      !isnan(logits[ids[slot]]));
		taken[ids[slot]] = true;
		for (int expert = 0; expert < EXPERTS; expert++)
			CHECK(taken[expert] || !(logits[expert] > logits[ids[slot]]));
		chosen += score(args->scoring, logits[ids[slot]]);
	}
	for (int expert = 0; expert < EXPERTS; expert++)
		all += isnan(logits[expert]) ? 0 : score(args->scoring, logits[expert]);
	for (int slot = 0; slot < TOP_K; slot++) {
		double expected = score(args->scoring, logits[ids[slot]]) /
				  (args->renormalize		      ? chosen
				   : args->scoring == MORI_EP_SOFTMAX ? all
								      : 1);

		if (!(fabs(weights[slot] - expected) <= 1e-5 * fabs(expected)))
			FAIL("a weight is %g; expected %g", weights[slot], expected);
	}
}

static void route(struct mori_ep_member *member, struct mori_ep_router_args *args)
{
	size_t size = mori_dtype_bytes(args->dtype, 1);
	float logits[TOKENS * EXPERTS];
	char codes[sizeof(logits)];
	const int32_t *ids;
	const float *weights;

	/* Few distinct values make ties. Token 1's are all negative, and token 2 has NaN. */
	for (int i = 0; i < TOKENS * EXPERTS; i++) {
		logits[i] = (int)(mori_ep_mix(test_seed + args->scoring, i) % 80) / 8.0f -
			    (i / EXPERTS == 1 ? 12 : 4);
		if (i / EXPERTS == 2 && i % 3 == 0)
			logits[i] = NAN;
		memcpy(codes + i * size,
		       &(uint32_t){ mori_reference_encode(args->dtype, logits[i]) }, size);
	}
	args->logits = test_array(member->gpu, codes, size * TOKENS * EXPERTS);
	OK(mori_ep_route(member->ep, args, member->stream));
	OK(mori_ep_synchronize(member->ep, member->stream));
	ids = test_read(member->gpu, args->ids, TOKENS * TOP_K * 4);
	weights = test_read(member->gpu, args->weights, TOKENS * TOP_K * 4);
	for (int token = 0; token < TOKENS; token++)
		check_token(args, logits + token * EXPERTS, ids + token * TOP_K,
			    weights + token * TOP_K);
}

static void the_router_picks_the_best_experts(void)
{
	struct mori_ep_router_args args = { sizeof(args), TOKENS };
	struct mori_ep_plan plan = test_plan(1);
	struct mori_ep_team *team;

	plan.config.local_experts = EXPERTS;
	plan.config.top_k = TOP_K;
	team = test_start_plan(&plan);
	args.ids = test_array(team->gpu, NULL, TOKENS * TOP_K * 4);
	args.weights = test_array(team->gpu, NULL, TOKENS * TOP_K * 4);
	for (int i = 0; i < 6; i++) {
		args.scoring = i / 2;
		args.renormalize = i % 2;
		args.dtype = MORI_DTYPE_F32 + i % 3;
		route(&team->members[0], &args);
	}
	test_stop(team);
}

static void an_error_names_the_vendors_function(void)
{
	static const char *const messages[] = {
		[MORI_DEVICE_CPU] = "cannot find the kernel absent: not found",
		[MORI_DEVICE_HIP] = "cannot find the kernel absent: hipModuleGetFunction: ",
		[MORI_DEVICE_CUDA] = "cannot find the kernel absent: cuModuleGetFunction: ",
	};
	struct mori_gpu_kernel kernel;
	struct mori_gpu *gpu;
	void *module;

	OK(mori_gpu_open(test_device, 0, &gpu));
	OK(mori_gpu_module_load(gpu, &mori_shmem_program, &module));
	REFUSED(mori_gpu_kernel_find(gpu, module, "absent", &kernel), EIO, messages[test_device]);
	mori_gpu_module_unload(gpu, module);
	mori_gpu_close(gpu);
}

const struct test call_tests[] = {
	TEST_ROW(a_routing_outlasts_later_dispatches_and_replays),
	TEST_ROW(a_graph_replays_with_new_data),
	TEST_ROW(arrays_need_no_alignment),
	TEST_ROW(rows_are_grouped_by_expert_and_weighted_back),
	TEST_ROW(the_router_picks_the_best_experts),
	TEST_ROW(an_error_names_the_vendors_function),
	{ 0 },
};
