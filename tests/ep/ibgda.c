/* What is particular to IBGDA. These run with -T ibgda, under tests/providers/run mlx5. */
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/ibgda/state.h"
#include "runtime/shmem/shmem.h"
#include "tests/ep/harness.h"

#define BYTES 5000
#define ATOMICS 60

static void tell_model(const char *fault)
{
	char command[128];

	snprintf(command, sizeof(command), "\"$PROVIDERS_CONTROL\" %s", fault);
	CHECK(!system(command)); /* NOLINT(cert-env33-c) */
}

static char *buffers[4];

static void allocate(struct mori_ep_member *member)
{
	OK(mori_shmem_malloc(member->shmem, BYTES, 0, (void **)&buffers[member->rank]));
	OK(mori_gpu_fill(member->gpu, buffers[member->rank], member->rank, BYTES));
}

static struct mori_ep_team *start(int ranks, int node_ranks, double timeout)
{
	struct mori_ep_team *team;

	test_node_ranks = node_ranks;
	team = test_start(ranks, 1 << 20, timeout);
	test_node_ranks = 0;
	test_each(team, allocate);
	return team;
}

static void ibgda_names_an_errors_peer_and_status(void)
{
	struct mori_ep_team *team = start(3, 1, 0);
	struct mori_ep_member *member = team->members;
	struct mori_status status = { sizeof(status) };

	tell_model("error=10");
	OK(mori_shmem_put(member->shmem, buffers[0], buffers[0], BYTES, 2, member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), EHOSTUNREACH,
		"lost the connection to rank 2");
	REFUSED(mori_shmem_status(member->shmem, &status), EHOSTUNREACH,
		"through mlx5_0: remote access error");
	EQUAL(status.peer, 2);
	OK(mori_shmem_barrier(member[1].shmem, member[1].stream));
	REFUSED(mori_shmem_synchronize(member[1].shmem, member[1].stream), EHOSTUNREACH, "rank 2");
	REFUSED(mori_shmem_drain(member->shmem), EHOSTUNREACH, "remote access error");
	test_stop(team);
}

static void ibgda_never_lands_a_put_that_has_timed_out(void)
{
	struct mori_ep_team *team = start(2, 1, 0.3);
	struct mori_ep_member *member = &team->members[1];
	static const char zeros[BYTES];

	tell_model("stall");
	OK(mori_shmem_put(member->shmem, buffers[1], buffers[1], BYTES, 0, member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), ETIMEDOUT,
		"waiting for the NIC of rank 0");
	tell_model("clear");
	usleep(200000);
	CHECK(!memcmp(test_read(team->gpu, buffers[0], BYTES), zeros, BYTES));
	test_stop(team);
}

static void ibgda_drains_old_requests(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_member *member;
	struct mori_ep_team *team;

	plan.node_ranks = 1;
	team = test_start_nodes(&plan);
	member = team->members;
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, 1, 0)));
	tell_model("stall");
	OK(mori_ep_dispatch_send(member->ep, &member->dispatch, member->stream));
	OK(mori_ep_synchronize(member->ep, member->stream));
	member->shmem->timeout = 0.2;
	REFUSED(mori_shmem_drain(member->shmem), EBUSY, "on its way to rank 1");
	tell_model("clear");
	member->shmem->timeout = 100;
	OK(mori_shmem_drain(member->shmem));
	test_stop(team);
}

/* Each rank adds to one word, and flips a bit of its own in another an odd number of times. */
static void change_rank_0(struct mori_ep_member *member)
{
	uint64_t *words = (uint64_t *)buffers[member->rank];

	OK(mori_shmem_host_barrier(member->shmem));
	for (int i = 0; i <= ATOMICS; i++) {
		OK(mori_shmem_atomic(member->shmem, words, MORI_SHMEM_ADD, 1, 0, NULL, 0,
				     member->stream));
		OK(mori_shmem_atomic(member->shmem, words + 1, MORI_SHMEM_XOR, 1 << member->rank, 0,
				     NULL, 0, member->stream));
	}
	OK(mori_shmem_barrier(member->shmem, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
}

static void ibgda_takes_the_nic_for_atomics_within_a_node(void)
{
	struct mori_ep_team *team = start(4, 2, 0);
	struct mori_ep_member *member = &team->members[1];
	const uint64_t *words;

	test_each(team, change_rank_0);
	words = test_read(team->gpu, buffers[0], 16);
	EQUAL(words[0], 4 * (ATOMICS + 1));
	EQUAL(words[1], 15);
	tell_model("error=11");
	OK(mori_shmem_atomic(member->shmem, (uint64_t *)buffers[1], MORI_SHMEM_ADD, 1, 0, NULL, 0,
			     member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), EHOSTUNREACH,
		"remote operation error");
	test_stop(team);
}

/* Or a store to the mapped heap, after a fence, could overtake the NIC's write. */
static void ibgda_flushes_an_atomic_within_a_node(void)
{
	struct mori_ep_team *team = start(4, 2, 0);
	struct mori_ep_member *member = team->members;

	tell_model("error=11,after=1");
	OK(mori_shmem_atomic(member->shmem, (uint64_t *)buffers[0], MORI_SHMEM_ADD, 1, 0, NULL, 1,
			     member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), EHOSTUNREACH,
		"remote operation error");
	test_stop(team);
}

/* jobs.bats checks that this takes no atomic of the NIC's. */
static void ibgda_fetches_a_word(void)
{
	struct mori_ep_team *team = start(2, 1, 0);
	struct mori_ep_member *member = team->members;
	uint64_t *old = test_array(team->gpu, NULL, sizeof(*old));

	OK(mori_shmem_atomic(member->shmem, (uint64_t *)buffers[0], MORI_SHMEM_FETCH, 0, 0, old, 1,
			     member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
	EQUAL(*(uint64_t *)test_read(team->gpu, old, sizeof(*old)), 0x0101010101010101);
	test_stop(team);
}

/* Before Linux 5.12, a fork() would move the parent off private pages that the NIC has pinned. */
static void ibgda_keeps_its_queues_over_a_fork(void)
{
	struct mori_ep_team *team = start(2, 1, 0);
	const struct mori_ibgda *ibgda = team->members->shmem->network.ibgda;
	uintptr_t queue = (uintptr_t)ibgda->connections[1].qps[MORI_IBGDA_DATA_QP].queue.wqes;
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512], sharing = 0;

	CHECK(maps);
	while (fgets(line, sizeof(line), maps)) {
		char *rest;

		if (strtoul(line, &rest, 16) <= queue && queue < strtoul(rest + 1, &rest, 16))
			sharing = rest[4];
	}
	fclose(maps);
	CHECK(sharing == 's' || test_device != MORI_DEVICE_CPU);
	test_stop(team);
}

static void ibgda_on_rails_refuses_an_atomic_to_another_rail(void)
{
	struct mori_ep_member *member;
	struct mori_ep_team *team;

	setenv("MORI_ENABLE_RAIL_ONLY", "1", 1);
	team = start(4, 2, 0);
	unsetenv("MORI_ENABLE_RAIL_ONLY");
	member = team->members;
	for (int peer = 2; peer >= 0; peer -= 2)
		OK(mori_shmem_atomic(member->shmem, (uint64_t *)buffers[0], MORI_SHMEM_SET, 7, 0,
				     NULL, peer, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
	EQUAL(*(uint64_t *)test_read(team->gpu, buffers[2], 8), 7);
	EQUAL(*(uint64_t *)test_read(team->gpu, buffers[0], 8), 7);
	OK(mori_shmem_atomic(member->shmem, (uint64_t *)buffers[0], MORI_SHMEM_SET, 7, 0, NULL, 1,
			     member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), EFAULT,
		"no rank 1 within reach");
	test_stop(team);
}

#define HEALTHY 5
#define RANKS 8

static struct mori_ep_truth *truth;

static void dispatch_without_the_silent(struct mori_ep_member *member)
{
	uint8_t masked[RANKS];

	if (member->rank >= HEALTHY)
		return;
	OK(mori_ep_member_call(member, MORI_EP_DISPATCH, member->stream));
	OK(mori_ep_synchronize(member->ep, member->stream));
	EQUAL(mori_ep_get_mask(member->ep, masked, RANKS), RANKS - HEALTHY);
	for (int rank = 0; rank < RANKS; rank++)
		EQUAL(masked[rank], rank >= HEALTHY);
	OK(mori_ep_member_check_dispatch(member, truth));
}

/*
 * Only rank 0 has not heard that three peers have died, and their NICs answer nothing. If it waited
 * for room at each in turn, the others would mask it.
 */
static void ibgda_waits_once_for_full_queues_to_silent_peers(void)
{
	struct mori_ep_plan plan = test_plan(RANKS);
	struct mori_ep_team *team;

	plan.node_ranks = 1;
	plan.config.max_tokens = 256;
	plan.config.hidden = 8;
	plan.config.mask_late_ranks = 1;
	plan.config.timeout_seconds = 3;
	plan.config.grid.blocks = 1;
	setenv("MORI_IBGDA_QUEUE_DEPTH", "16", 1);
	team = test_start_nodes(&plan);
	truth = test_truth(&plan, plan.config.max_tokens, 0);
	for (int dead = HEALTHY; dead < RANKS; dead++) {
		truth->ranks[dead].sends_nothing = truth->ranks[dead].owns_nothing = true;
		for (int rank = 0; rank < RANKS; rank++)
			mori_network_report_death(&team->members[dead].shmem->network, rank);
		for (int rank = 1; rank < HEALTHY; rank++)
			mori_network_report_death(&team->members[rank].shmem->network, dead);
	}
	for (int rank = 0; rank < HEALTHY; rank++)
		OK(mori_ep_member_load(&team->members[rank], truth));
	test_each(team, dispatch_without_the_silent);
	CHECK(strstr(mori_network_loss(&team->members[0].shmem->network, HEALTHY), "in time"));
	test_stop(team);
}

const struct test ibgda_tests[] = {
	TEST_ROW(ibgda_names_an_errors_peer_and_status),
	TEST_ROW(ibgda_never_lands_a_put_that_has_timed_out),
	TEST_ROW(ibgda_drains_old_requests),
	TEST_ROW(ibgda_takes_the_nic_for_atomics_within_a_node),
	TEST_ROW(ibgda_flushes_an_atomic_within_a_node),
	TEST_ROW(ibgda_fetches_a_word),
	TEST_ROW(ibgda_keeps_its_queues_over_a_fork),
	TEST_ROW(ibgda_on_rails_refuses_an_atomic_to_another_rail),
	TEST_ROW(ibgda_waits_once_for_full_queues_to_silent_peers),
	{ 0 },
};
