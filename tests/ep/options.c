/* What the host refuses of the calls behind DeepEP's interface. tests/python has their results. */
#include "tests/ep/harness.h"

#define TOKENS 12
#define ROW_BYTES 400

#define TALLY(change, part)                                                                        \
	do {                                                                                       \
		struct mori_ep_tally_args args = good;                                             \
		change;                                                                            \
		REFUSED(mori_ep_tally(shmem, &args, NULL), EINVAL, part);                          \
	} while (0)

#define EXPORT(change, code, part)                                                                 \
	do {                                                                                       \
		struct mori_ep_export_args args = { sizeof(args), .room = TOKENS };                \
		change;                                                                            \
		REFUSED(mori_ep_export(member->ep, &args, team->stream), code, part);              \
	} while (0)

static void a_bad_tally_is_refused(void)
{
	struct mori_ep_team *team = test_start(2, 1 << 20, 0);
	struct mori_shmem *shmem = team->members[0].shmem;
	char *array = test_array(team->gpu, NULL, 192);
	const struct mori_ep_tally_args good = { sizeof(good),
						 .tokens = 1,
						 .top_k = 2,
						 .experts = 4,
						 .ids = array,
						 .counts = (int32_t *)(array + 64),
						 .in_rank = (uint8_t *)array + 128 };

	REFUSED(mori_ep_tally(NULL, &good, NULL), EINVAL, "shmem is NULL");
	TALLY(args.size = 0, "set it to its sizeof");
	TALLY(args.top_k = 65, "top_k is 65");
	TALLY(args.tokens = -1, "tokens is -1");
	TALLY(args.tokens = INT32_MAX, "tokens is 2147");
	TALLY(args.experts = 6146, "expected 1 to 6144");
	TALLY(args.experts = 3, "do not divide among 2 ranks");
	TALLY(args.ids = NULL, "ids is NULL");
	TALLY((args.ids = array + 4, args.ids_64 = 1), "ids is not aligned to 8");
	TALLY(args.counts++, "counts is not aligned to 8");
	TALLY(args.in_rank = NULL, "in_rank is NULL");
	OK(mori_ep_tally(shmem, &good, team->stream));
	OK(mori_shmem_synchronize(shmem, team->stream));
	EQUAL(*(int32_t *)test_read(team->gpu, good.counts, sizeof(int32_t)), 2);
	test_stop(team);
}

static void a_bad_export_is_refused(void)
{
	struct mori_ep_plan plan = test_plan(1);
	struct mori_ep_team *team = test_start_plan(&plan);
	struct mori_ep_member *member = team->members;
	char *array = test_array(team->gpu, NULL, (size_t)TOKENS * ROW_BYTES);
	int32_t counts[4];

	REFUSED(mori_ep_export(NULL, NULL, NULL), EINVAL, "handle is NULL");
	EXPORT((void)0, EINVAL, "no dispatch has been received");
	REFUSED(mori_ep_export_wait(member->ep, counts, NULL), EINVAL, "must follow");
	OK(mori_ep_member_load(member, test_truth(&plan, TOKENS, 0)));
	member->dispatch.weights = NULL;
	OK(mori_ep_dispatch_send(member->ep, &member->dispatch, team->stream));
	EXPORT((void)0, EINVAL, "no dispatch has been received");
	OK(mori_ep_dispatch_receive(member->ep, 0, team->stream));
	EXPORT(args.room = -1, EINVAL, "room is -1");
	EXPORT(args.weights = (float *)array, EINVAL, "sent no weights");
	EXPORT(args.ids = (int64_t *)(array + 4), EINVAL, "ids is not aligned to 8");
	EXPORT(args.room = 0, 0, "");
	REFUSED(mori_ep_export_wait(member->ep, NULL, NULL), EINVAL, "needs counts");
	REFUSED(mori_ep_export_wait(member->ep, counts, team->stream), EOVERFLOW, "room for");
	EXPORT(args.in_rank = (uint8_t *)array, 0, "");
	REFUSED(mori_ep_export_wait(member->ep, counts, team->stream), EINVAL, "does not agree");
	plan.config.mask_late_ranks = 1;
	plan.config.max_tokens = 1;
	OK(mori_ep_team_init(team, &plan));
	OK(mori_ep_team_round(team, test_truth(&plan, 1, 0), false, true));
	EXPORT(args.in_rank = (uint8_t *)array, EINVAL, "if ranks may be masked");
	test_stop(team);
}

static void rows_arrive_only_in_symmetric_memory_that_is_no_input(void)
{
	struct mori_ep_plan plan = test_plan(1);
	struct mori_ep_team *team = test_start(1, 1 << 22, 0);
	struct mori_ep_member *member = team->members;
	struct mori_ep_groups groups = { sizeof(groups) };
	char *into;

	OK(mori_ep_team_init(team, &plan));
	OK(mori_shmem_malloc(member->shmem, (size_t)3 * TOKENS * ROW_BYTES, 16, (void **)&into));
	OK(mori_ep_member_load(member, test_truth(&plan, TOKENS, 0)));
	member->dispatch.into = into += (size_t)TOKENS * ROW_BYTES;
	member->dispatch.into_rows = TOKENS;
	WITH(dispatch, args.into = member->combine.out, EINVAL, "not in the heap");
	WITH(dispatch, args.into_rows = SIZE_MAX, EINVAL, "not in the heap");
	WITH(dispatch, args.into = into + 8, EINVAL, "into is not aligned to 16");
	WITH(dispatch, args.rows = into - ROW_BYTES, EINVAL, "rows overlaps into");
	WITH(dispatch, args.rows = into + (size_t)TOKENS * ROW_BYTES - 1, EINVAL, "overlaps into");
	WITH(dispatch, (args.ids++, args.flags = MORI_EP_IDS_64), EINVAL, "not aligned to 8");
	member->dispatch.rows = into - (size_t)TOKENS * ROW_BYTES;
	OK(mori_ep_dispatch(member->ep, &member->dispatch, team->stream));
	groups.rows = member->combine.out;
	EXPORT(args.rows = groups.rows, EINVAL, "not in the buffers");
	REFUSED(mori_ep_group(member->ep, &groups, NULL), EINVAL, "had into");
	WITH(combine, args.flags = MORI_EP_WEIGH, EINVAL, "needs a layout by expert");
	OK(mori_ep_team_wait(team));
	plan.config.layout = MORI_EP_LAYOUT_PADDED;
	OK(mori_ep_team_init(team, &plan));
	OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, 0), false, true));
	WITH(dispatch, args.into = into, EINVAL, "for the flat layout only");
	WITH(combine, args.flags |= MORI_EP_WEIGH, EINVAL, "slot_ids is NULL");
	WITH(combine, (args.flags |= MORI_EP_WEIGH, args.slot_ids = into), EINVAL,
	     "slot_weights is NULL");
	EXPORT((void)0, EINVAL, "in the flat layout");
	test_stop(team);
}

static void only_a_masking_handle_masks_and_only_other_ranks(void)
{
	struct mori_ep_team *team = test_start(2, 1 << 22, 0);
	int32_t *marks = test_array(team->gpu, NULL, 2 * sizeof(*marks));
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep *ep;

	OK(mori_ep_team_init(team, &plan));
	for (int i = 0; i < 2; i++) {
		ep = i ? team->members[0].ep : NULL;
		REFUSED(mori_ep_mask_rank(ep, 1), EINVAL, "has a mask to set");
		REFUSED(mori_ep_restart(ep), EINVAL, "has a mask to clear");
		REFUSED(mori_ep_mark_masked(ep, marks, NULL), EINVAL, "has a mask to mark");
	}
	plan.config.mask_late_ranks = 1;
	OK(mori_ep_team_init(team, &plan));
	ep = team->members[0].ep;
	REFUSED(mori_ep_mask_rank(ep, -1), EINVAL, "is -1");
	REFUSED(mori_ep_mask_rank(ep, 2), EINVAL, "is 2; expected 0 to 1");
	REFUSED(mori_ep_mask_rank(ep, 0), EINVAL, "cannot mask itself");
	REFUSED(mori_ep_mark_masked(ep, NULL, NULL), EINVAL, "masked is NULL");
	OK(mori_ep_mask_rank(ep, 1));
	EQUAL(mori_ep_get_mask(ep, NULL, 0), 1);
	OK(mori_ep_restart(ep));
	OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, 0), true, true));
	test_stop(team);
}

const struct test option_tests[] = {
	TEST_ROW(a_bad_tally_is_refused),
	TEST_ROW(a_bad_export_is_refused),
	TEST_ROW(rows_arrive_only_in_symmetric_memory_that_is_no_input),
	TEST_ROW(only_a_masking_handle_masks_and_only_other_ranks),
	{ 0 },
};
