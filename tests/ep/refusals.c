/* Configs and arguments that the host refuses, before any kernel runs. */
#include <stdlib.h>

#include "tests/ep/harness.h"

static void bad_arguments_are_refused_and_harm_nothing(void)
{
	struct mori_ep_plan plan = test_plan(1);
	struct mori_ep_member *member;
	struct mori_ep_team *team;
	struct {
		struct mori_ep_dispatch_args known;
		uint64_t later;
	} newer;

	plan.config.combine_modes = MORI_EP_EXTERNAL_ONLY;
	team = test_start_plan(&plan);
	member = &team->members[0];
	OK(mori_ep_member_load(member, test_truth(&plan, 12, 0)));
	WITH(combine, (void)0, EINVAL, "no dispatch to answer");
	WITH(dispatch, args.size = 0, EINVAL, "set it to its sizeof");
	WITH(dispatch, args.tokens = 13, EINVAL, "tokens is 13; expected 0 to 12");
	WITH(dispatch, args.tokens = -1, EINVAL, "tokens is -1");
	WITH(dispatch, args.dtype = MORI_DTYPE_F32, EINVAL, "200 f32 does not fit");
	WITH(dispatch, args.dtype = 99, EINVAL, "99 is not an enum mori_dtype");
	WITH(dispatch, args.ids = NULL, EINVAL, "ids is NULL");
	WITH(dispatch, args.rows = member->buffers.rows, EINVAL,
	     "one of the buffers that it fills");
	WITH(dispatch, args.flags = 64, EINVAL, "unknown flags");
	WITH(dispatch, args.flags = MORI_EP_REPLAY, EINVAL, "needs the routing");
	WITH(dispatch, args.grid.blocks = -1, EINVAL, "blocks is -1");
	if (test_device != MORI_DEVICE_CPU)
		WITH(dispatch, args.grid.blocks = 4096, EINVAL, "are too many");
	REFUSED(mori_ep_dispatch_receive(member->ep, 0, NULL), EINVAL, "must follow");
	newer.known = member->dispatch;
	newer.known.size = sizeof(newer);
	newer.later = 1;
	REFUSED(mori_ep_dispatch(member->ep, &newer.known, NULL), E2BIG, "does not have");
	newer.later = 0;
	OK(mori_ep_dispatch_send(member->ep, &newer.known, team->stream));
	WITH(dispatch, (void)0, EBUSY, "mori_ep_dispatch_receive");
	WITH(combine, (void)0, EBUSY, "mori_ep_dispatch_receive");
	OK(mori_ep_dispatch_receive(member->ep, 0, team->stream));
	OK(mori_ep_team_wait(team));
	WITH(combine, args.flags = MORI_EP_ZERO_COPY, EINVAL, "leaves out zero-copy");
	WITH(combine, args.dtype = MORI_DTYPE_FP4, EINVAL, "fp4 rows cannot be added");
	WITH(combine, (args.dtype = MORI_DTYPE_F16, args.wire = MORI_EP_WIRE_FP8_DIRECT), EINVAL,
	     "needs bf16");
	WITH(combine, args.out = NULL, EINVAL, "out is NULL");
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 1), false, true));
	test_stop(team);
}

static void create_badly(struct mori_ep_member *member)
{
	struct mori_ep_config good = test_plan(2).config, config = good;
	struct mori_ep *ep;

	config.hidden += member->rank;
	REFUSED(mori_ep_create(member->shmem, &config, &ep), EINVAL, "hidden is 20");
	config = good;
	config.top_k = member->rank ? 65 : 4;
	REFUSED(mori_ep_create(member->shmem, &config, &ep), EINVAL,
		"top_k is 65; expected 1 to 64");
	config = good;
	config.hidden = 1 << 24;
	REFUSED(mori_ep_create(member->shmem, &config, &ep), EINVAL, "expected 1 to 8388608");
	config = good;
	config.max_tokens = 100000;
	REFUSED(mori_ep_create(member->shmem, &config, &ep), ENOMEM, "MORI_SHMEM_HEAP_SIZE");
	OK(mori_ep_create(member->shmem, &good, &ep));
	mori_ep_destroy(ep);
}

static void a_bad_config_fails_on_every_rank(void)
{
	struct mori_ep_team *team = test_start(2, 1 << 20, 0);

	test_each(team, create_badly);
	test_stop(team);
}

#define CONFIG(change, ranks, part)                                                                \
	do {                                                                                       \
		struct mori_ep_config config = test_plan(1).config;                                \
		change;                                                                            \
		REFUSED(mori_ep_heap_bytes(&config, ranks, &(size_t){ 0 }), EINVAL, part);         \
	} while (0)

static void a_config_past_a_limit_is_refused(void)
{
	struct mori_ep_config good = test_plan(1).config;
	enum mori_ep_layout packed = MORI_EP_LAYOUT_EXPERT, padded = MORI_EP_LAYOUT_PADDED;

	OK(mori_ep_heap_bytes(&good, 1024, &(size_t){ 0 }));
	CONFIG((void)0, 1025, "the number of ranks is 1025; expected 1 to 1024");
	CONFIG(config.max_tokens = 32769, 1024, "max_tokens is 32769; expected 1 to 32768");
	CONFIG(config.path = 3, 2, "path is 3");
	CONFIG(config.layout = 3, 2, "layout is 3");
	CONFIG(config.expert_alignment = -1, 2, "expert_alignment is -1");
	CONFIG(config.expert_alignment = 2, 2, "for the expert layout only");
	CONFIG(config.expert_rows = 2, 2, "for the padded layout only");
	CONFIG((config.layout = padded, config.expert_rows = INT32_MAX), 2, "expert_rows is 2147");
	CONFIG((config.layout = padded, config.max_received = 5), 2, "not max_received");
	CONFIG(config.layout = packed, 683, "the job has 2049 experts");
	CONFIG((config.layout = packed, config.local_experts = 1024, config.max_tokens = 1 << 20),
	       2, "max_tokens in a layout by expert is 1048576; expected 1 to 524288");
	REFUSED(mori_ep_heap_bytes_across(&good, 4, 3, &(size_t){ 0 }), EINVAL, "nodes of 3 each");
	REFUSED(mori_ep_scale_bytes(4, 0, 128), EINVAL, "quant is 4");
	REFUSED(mori_ep_scale_bytes(MORI_EP_QUANT_MXFP8, 3, 128), EINVAL, "scale_format is 3");
	REFUSED(mori_ep_scale_bytes(MORI_EP_QUANT_MXFP8, 0, 0), EINVAL, "hidden is 0");
	REFUSED(mori_ep_scale_bytes(MORI_EP_QUANT_FP8_BLOCKWISE, 0, 2880), EINVAL, "block of 128");
	EQUAL(mori_ep_scale_bytes(MORI_EP_QUANT_MXFP4, 0, 2880), 92);
}

static void create_direct(struct mori_ep_member *member)
{
	struct mori_ep_config config = test_plan(4).config;
	struct mori_ep *ep;

	config.path = MORI_EP_PATH_DIRECT;
	REFUSED(mori_ep_create(member->shmem, &config, &ep), EOPNOTSUPP, "MORI_ENABLE_RAIL_ONLY");
}

static void the_direct_path_is_refused_on_rails(void)
{
	struct mori_ep_team *team;

	setenv("MORI_ENABLE_RAIL_ONLY", "1", 1);
	test_node_ranks = 2;
	team = test_start(4, 1 << 20, 0);
	test_node_ranks = 0;
	test_each(team, create_direct);
	test_stop(team);
	unsetenv("MORI_ENABLE_RAIL_ONLY");
}

static void bad_quantising_is_refused(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_member *member;
	struct mori_ep_team *team;

	plan.config.hidden = 256;
	plan.quant = MORI_EP_QUANT_FP8_BLOCKWISE;
	plan.scale_format = MORI_EP_SCALE_E8M0;
	team = test_start_plan(&plan);
	member = team->members;
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 0), true, true));
	WITH(dispatch, args.quant = 4, EINVAL, "quant is 4");
	WITH(dispatch, args.quant = 0, EINVAL, "scale_format is for a quantising dispatch only");
	WITH(dispatch, args.hidden = 200, EINVAL, "block of 128");
	WITH(dispatch, args.quant_dtype = MORI_DTYPE_F16, EINVAL, "the kind of fp8");
	WITH(dispatch, args.quant = MORI_EP_QUANT_MXFP4, EINVAL, "the kind of fp8");
	WITH(dispatch, args.dtype = MORI_DTYPE_F16, EINVAL, "takes bf16 rows");
	WITH(dispatch, args.scales = args.rows, EINVAL, "and no scales");
	WITH(dispatch, args.quant = MORI_EP_QUANT_MXFP8, EINVAL,
	     "makes 8 bytes of scales, and the config's scale_bytes is 6");
	WITH(dispatch, args.rows = (char *)args.rows + 1, EINVAL, "rows is not aligned to 2");
	WITH(dispatch, args.scale_layout = 2, EINVAL, "scale_layout is 2");
	WITH(dispatch, args.scale_layout = MORI_EP_SCALES_BY_COLUMN, EINVAL, "of 4, not 6");
	WITH(dispatch, (args.scale_format = 0, args.hidden = 128), EINVAL, "of 4, not 6");
	WITH(combine, args.wire = 4, EINVAL, "wire is not an enum mori_ep_wire");
	WITH(combine, args.wire_dtype = MORI_DTYPE_F16, EINVAL, "no kind of fp8");
	WITH(combine, (args.wire = MORI_EP_WIRE_FP4_BLOCKWISE, args.dtype = MORI_DTYPE_F16), EINVAL,
	     "fp4 on the wire needs bf16");
	member->dispatch.quant = MORI_EP_QUANT_MXFP8;
	member[0].dispatch.hidden = member[1].dispatch.hidden = 128;
	REFUSED(mori_ep_team_call(team, MORI_EP_DISPATCH, true), EINVAL, "their scales' format");
	test_stop(team);
}

static void scales_and_groups_must_suit_the_layout(void)
{
	struct mori_ep_groups groups = { sizeof(groups) };
	struct mori_ep_plan plan = test_plan(1);
	struct mori_ep_member *member;
	struct mori_ep_team *team;

	plan.config.scale_bytes = 8;
	plan.scale_layout = MORI_EP_SCALES_BY_COLUMN;
	team = test_start_plan(&plan);
	member = team->members;
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 0), false, true));
	WITH(dispatch, args.scales = (char *)args.scales + 2, EINVAL, "scales is not aligned to 4");
	groups.rows = groups.scales = member->combine.out;
	REFUSED(mori_ep_group(member->ep, &groups, NULL), EINVAL, "received by column");
	plan.config.layout = MORI_EP_LAYOUT_PADDED;
	plan.config.scale_bytes = 0;
	plan.config.max_tokens = 1;
	OK(mori_ep_team_init(team, &plan));
	WITH(dispatch, args.scales = args.rows, EINVAL, "the config's scale_bytes is 0");
	REFUSED(mori_ep_group(member->ep, &groups, NULL), EINVAL, "by expert already");
	REFUSED(mori_ep_ungroup(member->ep, &groups, groups.rows, NULL), EINVAL,
		"by expert already");
	test_stop(team);
}

static void a_routing_in_use_by_a_half_is_not_written(void)
{
	struct mori_ep_plan plan = test_plan(1);
	struct mori_ep_routing *routing;
	struct mori_ep_member *member;
	struct mori_ep_team *team;

	plan.config.layout = MORI_EP_LAYOUT_EXPERT;
	team = test_start_plan(&plan);
	member = team->members;
	OK(mori_ep_routing_create(member->ep, &routing));
	member->dispatch.routing = routing;
	OK(mori_ep_team_round(team, test_truth(&plan, 12, 0), false, true));
	OK(mori_ep_combine_send(member->ep, &member->combine, team->stream));
	WITH(dispatch, args.routing = NULL, EBUSY, "uses the latest routing");
	WITH(combine, (void)0, EBUSY, "the last one still needs");
	OK(mori_ep_combine_receive(member->ep, team->stream));
	member->combine.routing = routing;
	OK(mori_ep_combine_send(member->ep, &member->combine, team->stream));
	WITH(dispatch, (void)0, EBUSY, "uses this routing");
	/* In a layout by expert, a replay stores its weights. */
	WITH(dispatch, args.flags = MORI_EP_REPLAY, EBUSY, "uses this routing");
	OK(mori_ep_combine_receive(member->ep, team->stream));
	OK(mori_ep_dispatch_send(member->ep, &member->dispatch, team->stream));
	WITH(combine, (void)0, EBUSY, "its dispatch still needs");
	OK(mori_ep_dispatch_receive(member->ep, 0, team->stream));
	OK(mori_ep_team_wait(team));
	mori_ep_routing_destroy(routing);
	test_stop(team);
}

const struct test refusal_tests[] = {
	TEST_ROW(bad_arguments_are_refused_and_harm_nothing),
	TEST_ROW(a_bad_config_fails_on_every_rank),
	TEST_ROW(a_config_past_a_limit_is_refused),
	TEST_ROW(the_direct_path_is_refused_on_rails),
	TEST_ROW(bad_quantising_is_refused),
	TEST_ROW(scales_and_groups_must_suit_the_layout),
	TEST_ROW(a_routing_in_use_by_a_half_is_not_written),
	{ 0 },
};
