/* Handles that carry on without a rank that is late or dead, on one node and across two. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "bench/ep/numbers.h"
#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define RANKS 4
#define LATE 3
#define TOKENS 12
/* A deadline that healthy ranks meet on a busy machine too. */
#define FROZEN_SECONDS 1.0

static struct mori_ep_plan masking_plan(int node_ranks)
{
	struct mori_ep_plan plan;

	test_node_ranks = node_ranks;
	plan = test_plan(RANKS);
	plan.config.mask_late_ranks = 1;
	plan.sum_weights = plan.count_experts = true;
	return plan;
}

/* What the others must find once the late rank sends nothing, or only answers nothing. */
static struct mori_ep_truth *truth_without(const struct mori_ep_plan *plan, int round, bool sends)
{
	struct mori_ep_truth *truth = test_truth(plan, TOKENS, round);

	truth->ranks[LATE].sends_nothing = !sends;
	truth->ranks[LATE].owns_nothing = true;
	return truth;
}

static int send_half(struct mori_ep_member *member, enum mori_ep_phase phase)
{
	return phase == MORI_EP_DISPATCH
		       ? mori_ep_dispatch_send(member->ep, &member->dispatch, member->stream)
		       : mori_ep_combine_send(member->ep, &member->combine, member->stream);
}

/* All have sent before any waits, so that on a busy machine only the late rank is late. */
static void call_without(struct mori_ep_team *team, enum mori_ep_phase phase)
{
	for (int rank = 0; rank < LATE; rank++) {
		struct mori_ep_member *member = &team->members[rank];

		test_set_deadline(member, FROZEN_SECONDS / 2);
		OK(send_half(member, phase));
		OK(mori_shmem_quiet(member->shmem, member->stream));
		OK(mori_ep_synchronize(member->ep, member->stream));
	}
	for (struct mori_ep_member *member = team->members; member < team->members + LATE; member++)
		OK(phase == MORI_EP_DISPATCH
			   ? mori_ep_dispatch_receive(member->ep, 0, member->stream)
			   : mori_ep_combine_receive(member->ep, member->stream));
	for (int rank = 0; rank < LATE; rank++) {
		OK(mori_ep_synchronize(team->members[rank].ep, team->members[rank].stream));
		test_set_deadline(&team->members[rank], 100);
	}
}

static void survivors_step(struct mori_ep_team *team, mori_ep_step *step,
			   const struct mori_ep_truth *truth)
{
	for (int rank = 0; rank < LATE; rank++)
		OK(step(&team->members[rank], truth));
}

static void expect_mask(struct mori_ep_team *team, int count)
{
	uint8_t masked[RANKS];

	for (int rank = 0; rank < LATE; rank++) {
		EQUAL(mori_ep_get_mask(team->members[rank].ep, masked, RANKS), count);
		EQUAL(masked[LATE], count);
	}
}

/* With the full deadline: a rank that is masked is not waited for again. */
static void survivors_carry_on(struct mori_ep_team *team, const struct mori_ep_plan *plan)
{
	int count = team->count;

	team->count = LATE;
	for (int round = 5; round < 8; round++)
		OK(mori_ep_team_round(team, truth_without(plan, round, false), round % 2, true));
	team->count = count;
	expect_mask(team, 1);
}

static void clear_mask(struct mori_ep_member *member)
{
	OK(mori_ep_clear_mask(member->ep));
}

static void late_rank_wakes(struct mori_ep_member *late, enum mori_ep_phase phase)
{
	struct mori_status status = { sizeof(status) };

	/* Blocks that learn of the mask at different times race for rows, which are then dropped.
	 */
	late->dispatch.grid.blocks = 1;
	OK(mori_ep_member_call(late, phase, late->stream));
	REFUSED(mori_ep_synchronize(late->ep, late->stream), ECONNABORTED, "has masked this rank");
	REFUSED(mori_ep_status(late->ep, &status), ECONNABORTED, "");
	CHECK(status.peer >= 0 && status.peer < LATE);
	/* Its own node's eviction may come a step before the other node's. */
	CHECK(mori_ep_get_mask(late->ep, NULL, 0) <= !!test_node_ranks);
	if (phase == MORI_EP_DISPATCH)
		EQUAL(*(int32_t *)test_read(late->gpu, late->buffers.count, 4), 0);
	else
		CHECK(isnan(mori_reference_decode(
			MORI_DTYPE_BF16, *(uint16_t *)test_read(late->gpu, late->combine.out, 2))));
}

static void miss_and_return(int node_ranks, enum mori_ep_phase missed)
{
	struct mori_ep_plan plan = masking_plan(node_ranks);
	struct mori_ep_truth *without = truth_without(&plan, 1, missed == MORI_EP_COMBINE);
	struct mori_ep_team *team;

	plan.zero_copy = missed == MORI_EP_COMBINE;
	team = test_start_plan(&plan);
	OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, 0), true, true));
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, TOKENS, 1)));
	if (missed == MORI_EP_DISPATCH) {
		call_without(team, MORI_EP_DISPATCH);
	} else {
		OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
		OK(mori_ep_team_wait(team));
	}
	expect_mask(team, missed == MORI_EP_DISPATCH);
	survivors_step(team, mori_ep_member_run_experts, without);
	call_without(team, MORI_EP_COMBINE);
	for (int rank = 0; rank < LATE; rank++) {
		OK(mori_shmem_quiet(team->members[rank].shmem, team->stream));
		OK(mori_shmem_synchronize(team->members[rank].shmem, team->stream));
		/* No quiet waits for the evictions. */
		mori_network_linger(&team->members[rank].shmem->network);
	}
	/* It sends its rows before it learns of the mask, and they must spoil nothing. */
	late_rank_wakes(&team->members[LATE], missed);
	survivors_step(team, mori_ep_member_check_dispatch, without);
	survivors_step(team, mori_ep_member_check_combine, without);
	survivors_carry_on(team, &plan);

	test_each(team, clear_mask);
	for (int round = 2; round < 4; round++)
		OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, round), true, true));
	expect_mask(team, 0);
	test_stop(team);
	test_node_ranks = 0;
}

static void a_late_rank_is_masked_and_comes_back(void)
{
	miss_and_return(0, MORI_EP_DISPATCH);
	miss_and_return(0, MORI_EP_COMBINE);
}

static void a_late_rank_of_another_node_is_masked_and_comes_back(void)
{
	miss_and_return(2, MORI_EP_DISPATCH);
	miss_and_return(2, MORI_EP_COMBINE);
}

/*
 * The late rank reaches rank 0 and not rank 1, as one that dies halfway would. So rank 1 waits out
 * a deadline, and is that much late for rank 0's combine, whose own deadline is shorter.
 */
static void a_rank_that_waits_for_the_dead_one_is_not_masked(void)
{
	struct mori_ep_plan plan = masking_plan(0);
	struct mori_ep_member *first, *second, *late;
	struct mori_ep_team *team;
	uint8_t masked[3];

	plan.ranks = 3;
	team = test_start_plan(&plan);
	first = team->members, second = first + 1, late = first + 2;
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, TOKENS, 0)));
	OK(send_half(late, MORI_EP_DISPATCH));
	OK(mori_ep_synchronize(late->ep, late->stream));
	OK(mori_gpu_fill(second->gpu,
			 (uint64_t *)(second->ep->link.heap +
				      second->ep->shape.flags.arrived[MORI_EP_KIND_DISPATCH]) +
				 late->rank,
			 0, sizeof(uint64_t)));
	test_set_deadline(first, 1.2);
	test_set_deadline(second, 1.6);
	OK(send_half(first, MORI_EP_DISPATCH));
	OK(send_half(second, MORI_EP_DISPATCH));
	for (int rank = 0; rank < 3; rank++)
		OK(mori_ep_synchronize(team->members[rank].ep, team->members[rank].stream));
	for (struct mori_ep_member *member = second; member >= first; member--) {
		OK(mori_ep_dispatch_receive(member->ep, 0, member->stream));
		OK(mori_ep_member_call(member, MORI_EP_COMBINE, member->stream));
	}
	for (struct mori_ep_member *member = first; member < late; member++) {
		OK(mori_ep_synchronize(member->ep, member->stream));
		EQUAL(mori_ep_get_mask(member->ep, masked, 3), 1);
		CHECK(masked[2]);
	}
	test_stop(team);
}

static struct mori_ep_team *start_some(const struct mori_ep_plan *plan,
				       struct mori_shmem_config config, int first, int count)
{
	struct mori_ep_team *team = calloc(1, sizeof(*team));

	CHECK(team);
	config.rank = first;
	OK(mori_ep_team_open(team, &config, count));
	OK(mori_ep_team_init(team, plan));
	OK(mori_ep_team_round(team, test_truth(plan, TOKENS, 0), true, true));
	for (int i = 0; i < count; i++) {
		OK(mori_shmem_quiet(team->members[i].shmem, team->stream));
		OK(mori_shmem_synchronize(team->members[i].shmem, team->stream));
	}
	return team;
}

static void refuse_to_clear(struct mori_ep_member *member)
{
	CHECK(mori_ep_clear_mask(member->ep) && strstr(mori_last_error(), "rank 3 "));
}

static void kill_a_rank(int node_ranks)
{
	struct mori_ep_plan plan = masking_plan(node_ranks);
	struct mori_shmem_config config = { sizeof(config), .ranks = RANKS,
					    .device = MORI_DEVICE_CPU,
					    .ranks_per_node = node_ranks };
	struct mori_ep_team *team;
	int status = 0;
	pid_t child;

	OK(mori_ep_plan_heap_bytes(&plan, &config.heap_bytes));
	OK(mori_shmem_create_id(&config.id));
	child = fork();
	CHECK(child >= 0);
	if (!child) {
		start_some(&plan, config, LATE, 1);
		raise(SIGKILL);
	}
	team = start_some(&plan, config, 0, LATE);
	CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
	/* All see its death, and so need no deadline. */
	for (int rank = 0; rank < LATE; rank++)
		test_set_deadline(&team->members[rank], MORI_LONGEST_TIMEOUT);
	survivors_carry_on(team, &plan);
	test_each(team, refuse_to_clear);
	survivors_carry_on(team, &plan);
#ifdef __SANITIZE_ADDRESS__
	/* Without a last barrier, a heap that ranks of this process share is kept on purpose. */
	for (int i = 0; i < team->count; i++)
		__lsan_ignore_object(team->members[i].gpu);
#endif
	test_stop(team);
	test_node_ranks = 0;
}

/* On the CPU whatever the tests' device, since a GPU's runtime does not survive a fork. */
static void a_killed_process_is_masked(void)
{
	kill_a_rank(0);
	kill_a_rank(2);
	kill_a_rank(1);
}

static void masking_handles_give_the_same_results(void)
{
	static const enum mori_dtype types[] = { MORI_DTYPE_BF16, MORI_DTYPE_BF16,
						 MORI_DTYPE_BF16, MORI_DTYPE_F32,
						 MORI_DTYPE_F16,  MORI_DTYPE_FP8_E4M3 };

	for (int i = 0; i < (int)ARRAY_SIZE(types); i++) {
		struct mori_ep_plan plan = masking_plan(i % 3 == 1 ? 1 + i % 2 : 0);
		struct mori_ep_team *team;

		plan.config.combine_dtype = types[i];
		plan.config.max_tokens = i ? 20 : 600;
		plan.config.hidden = i ? 129 + 31 * i : 8;
		plan.config.top_k = 1 + 2 * i;
		plan.wire = i < 3 ? i : MORI_EP_WIRE_PLAIN;
		plan.wire_dtype = MORI_DTYPE_FP8_E4M3;
		plan.zero_copy = !plan.wire && i % 2;
		plan.ragged = i;
		plan.split = i == 3;
		team = test_start_plan(&plan);
		OK(mori_ep_team_round(team, test_truth(&plan, plan.config.max_tokens, 0), true,
				      true));
		OK(mori_ep_team_stress(team, 3, i % RANKS));
		test_stop(team);
	}
	test_node_ranks = 0;
}

static void a_mask_hides_no_other_fault(void)
{
	struct mori_ep_plan plan = masking_plan(0);
	struct mori_ep_team *team;
	uint8_t masked[RANKS];

	plan.config.max_received = TOKENS;
	plan.pattern = MORI_EP_ALL_TO_ONE;
	team = test_start_plan(&plan);
	REFUSED(mori_ep_get_mask(team->members[0].ep, masked, RANKS - 1), EINVAL, "room");
	REFUSED(mori_ep_team_round(team, test_truth(&plan, TOKENS, 0), true, false), EOVERFLOW,
		"rank 0 would receive 48 rows");
	test_each(team, clear_mask);
	team->members[1].dispatch.hidden = 100;
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, false));
	REFUSED(mori_ep_synchronize(team->members[2].ep, team->stream), EINVAL,
		"rank 1 sends rows of 200 bytes");
	plan.config.mask_late_ranks = 0;
	plan.config.max_tokens = 1;
	OK(mori_ep_team_init(team, &plan));
	REFUSED(mori_ep_clear_mask(team->members[0].ep), EINVAL, "mask_late_ranks");
	test_stop(team);
}

static void clearing_the_mask_ends_its_routings(void)
{
	struct mori_ep_plan plan = masking_plan(0);
	struct mori_ep_team *team = test_start_plan(&plan);
	struct mori_ep_member *first = &team->members[0];
	struct mori_ep_routing *routing;

	OK(mori_ep_routing_create(first->ep, &routing));
	first->combine.routing = first->dispatch.routing = routing;
	OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, 0), true, true));
	test_each(team, clear_mask);
	REFUSED(mori_ep_member_call(first, MORI_EP_COMBINE, first->stream), EINVAL,
		"before the mask was cleared");
	OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, 1), true, true));
	mori_ep_routing_destroy(routing);
	test_stop(team);
}

/* A masking team on the relay path, after one healthy round. @plan must outlive it. */
static struct mori_ep_team *start_relays(struct mori_ep_plan *plan, int node_ranks)
{
	struct mori_ep_team *team;

	plan->node_ranks = node_ranks;
	plan->config.mask_late_ranks = 1;
	plan->config.path = MORI_EP_PATH_RELAY;
	team = test_start_nodes(plan);
	OK(mori_ep_team_round(team, test_truth(plan, TOKENS, 0), true, true));
	return team;
}

/* Each rank outside @frozen makes the call, with a short deadline. */
static void call_but(struct mori_ep_team *team, enum mori_ep_phase phase, unsigned frozen)
{
	for (int rank = 0; rank < team->count; rank++) {
		struct mori_ep_member *member = &team->members[rank];

		test_set_deadline(member, FROZEN_SECONDS);
		if (!(frozen >> rank & 1))
			OK(mori_ep_member_call(member, phase, member->stream));
	}
}

static void expect_success_from(struct mori_ep_team *team, int first)
{
	for (int rank = first; rank < team->count; rank++)
		OK(mori_ep_synchronize(team->members[rank].ep, team->members[rank].stream));
}

/* At first ranks 1 and 6 each lack five of eight: two frozen ranks, and three behind a frozen
 * relay. */
static void ranks_behind_frozen_relays_do_not_put_a_healthy_rank_out(void)
{
	struct mori_ep_plan plan = test_plan(8);
	struct mori_ep_team *team = start_relays(&plan, 4);

	for (int call = 0; call < 2 * MORI_EP_PHASES; call++) {
		call_but(team, call % MORI_EP_PHASES, 1 << 2 | 1 << 5);
		expect_success_from(team, 0);
		EQUAL(mori_ep_get_mask(team->members[1].ep, NULL, 0),
		      call < MORI_EP_PHASES ? 5 : 2);
	}
	test_stop(team);
}

static void a_rank_that_loses_most_of_its_rail_is_out(void)
{
	struct mori_ep_plan plan = test_plan(9);
	struct mori_ep_team *team = start_relays(&plan, 3);

	call_but(team, MORI_EP_DISPATCH, 1 << 3 | 1 << 6);
	test_expect_no_rows(team->members, ECONNABORTED, "cut off");
	expect_success_from(team, 1);
	test_stop(team);
}

/*
 * Six ranks freeze, each after a keepalive, and rank 1 alone lacks their flags. If each keepalive
 * earned its own timeout, rank 1 would wait for longer than the others wait for it.
 */
static void old_keepalives_of_frozen_ranks_earn_no_time(void)
{
	enum {
		LIVING = 8,
		ALL = 14
	};
	struct mori_ep_plan plan;
	struct mori_ep_member *first, *blocked;
	struct mori_ep_team *team;

	test_node_ranks = 0;
	plan = test_plan(ALL);
	plan.config.mask_late_ranks = plan.config.grid.blocks = 1;
	plan.zero_copy = false;
	team = test_start_plan(&plan);
	first = team->members, blocked = first + 1;
	OK(mori_ep_team_round(team, test_truth(&plan, TOKENS, 0), true, true));
	for (struct mori_ep_member *frozen = first + LIVING; frozen < first + ALL; frozen++) {
		const struct mori_ep *ep = blocked->ep;
		uint64_t keepalive = (UINT64_C(1) << 48) + 1;

		OK(send_half(frozen, MORI_EP_DISPATCH));
		OK(mori_ep_synchronize(frozen->ep, frozen->stream));
		OK(mori_gpu_fill(blocked->gpu,
				 (uint64_t *)(ep->link.heap +
					      ep->shape.flags.arrived[MORI_EP_KIND_DISPATCH]) +
					 frozen->rank,
				 0, sizeof(uint64_t)));
		OK(mori_gpu_copy(blocked->gpu,
				 (uint64_t *)(ep->link.heap + ep->shape.flags.keepalives) +
					 frozen->rank,
				 &keepalive, sizeof(keepalive)));
	}
	for (int phase = 0; phase < MORI_EP_PHASES; phase++)
		for (struct mori_ep_member *member = first; member < first + LIVING; member++) {
			test_set_deadline(member, FROZEN_SECONDS);
			OK(mori_ep_member_call(member, phase, member->stream));
		}
	for (struct mori_ep_member *member = first; member < first + LIVING; member++) {
		OK(mori_ep_synchronize(member->ep, member->stream));
		EQUAL(mori_ep_get_mask(member->ep, NULL, 0), ALL - LIVING);
	}
	test_stop(team);
}

const struct test mask_tests[] = {
	TEST_ROW(masking_handles_give_the_same_results),
	TEST_ROW(a_late_rank_is_masked_and_comes_back),
	TEST_ROW(a_late_rank_of_another_node_is_masked_and_comes_back),
	TEST_ROW(a_rank_that_waits_for_the_dead_one_is_not_masked),
	TEST_ROW(a_killed_process_is_masked),
	TEST_ROW(a_mask_hides_no_other_fault),
	TEST_ROW(clearing_the_mask_ends_its_routings),
	TEST_ROW(ranks_behind_frozen_relays_do_not_put_a_healthy_rank_out),
	TEST_ROW(a_rank_that_loses_most_of_its_rail_is_out),
	TEST_ROW(old_keepalives_of_frozen_ranks_earn_no_time),
	{ 0 },
};
