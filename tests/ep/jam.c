/* One link that carries no data, while the others work. tests/faults does this to real sockets. */
#include "runtime/ep/ep.h"
#include "tests/ep/harness.h"

#define SHORT_SECONDS 0.3
/* More than the window of hostile.c. */
#define BYTES (3 << 20)

static struct mori_ep_team *start_nodes(int nodes)
{
	struct mori_ep_team *team;

	test_hostile = true;
	test_node_ranks = 1;
	team = test_start(nodes, 12 << 20, 0);
	test_hostile = false;
	test_node_ranks = 0;
	return team;
}

static void jam(struct mori_ep_team *team, int from, int to)
{
	test_hostile_jam(team->members[from].shmem->network.device,
			 to < 0 ? NULL : team->members[to].shmem->network.device);
}

static void set_deadline(struct mori_ep_member *member, struct mori_link *link, double seconds)
{
	link->timeout = seconds * mori_gpu_info(member->gpu)->clock_hz;
}

static void a_new_handle_never_gets_an_old_ones_rows(void)
{
	struct mori_ep_team *team = start_nodes(2);
	struct mori_ep_plan plan = test_plan(2);

	plan.node_ranks = 1;
	OK(mori_ep_team_init(team, &plan));
	for (int round = 0; round < 3; round++)
		OK(mori_ep_team_round(team, test_truth(&plan, 12, round), false, true));
	jam(team, 0, 1);
	set_deadline(&team->members[1], &team->members[1].ep->link, SHORT_SECONDS);
	CHECK(mori_ep_team_round(team, test_truth(&plan, 12, 3), false, false));
	for (int rank = 0; rank < 2; rank++) {
		mori_ep_synchronize(team->members[rank].ep, team->stream);
		team->members[rank].shmem->bootstrap_timeout = SHORT_SECONDS;
	}
	EQUAL(mori_ep_team_init(team, &plan), -EBUSY);
	CHECK(strstr(team->error, "earlier data is still on its way to rank 1"));

	jam(team, 0, -1);
	for (int rank = 0; rank < 2; rank++)
		team->members[rank].shmem->bootstrap_timeout = 100;
	OK(mori_ep_team_init(team, &plan));
	for (int round = 4; round < 6; round++)
		OK(mori_ep_team_round(team, test_truth(&plan, 12, round), false, true));
	test_stop(team);
}

static char *buffers[3];

static void allocate(struct mori_ep_member *member)
{
	OK(mori_shmem_malloc(member->shmem, BYTES, 0, (void **)&buffers[member->rank]));
	OK(mori_gpu_fill(member->gpu, buffers[member->rank], 1 + member->rank, BYTES));
	OK(mori_shmem_host_barrier(member->shmem));
}

static void a_jammed_peer_holds_up_no_other_and_is_named(void)
{
	struct mori_ep_team *team = start_nodes(3);
	struct mori_ep_member *member = team->members;
	struct mori_status status = { sizeof(status) };
	struct mori_ep_plan plan = test_plan(3);
	const char *got;

	plan.node_ranks = 1;
	plan.pattern = MORI_EP_SPREAD;
	plan.config.max_tokens = 100;
	plan.config.hidden = 1024;
	OK(mori_ep_team_init(team, &plan));
	test_each(team, allocate);
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, 100, 0)));
	jam(team, 0, 1);
	OK(mori_ep_dispatch_send(member->ep, &member->dispatch, member->stream));
	OK(mori_shmem_put(member->shmem, buffers[0], buffers[0], BYTES, 2, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
	got = test_read(team->gpu, buffers[2], BYTES);
	CHECK(got[0] == 1 && !memcmp(got, got + 1, BYTES - 1));

	set_deadline(member, &member->shmem->view.link, SHORT_SECONDS);
	OK(mori_shmem_quiet(member->shmem, member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), ETIMEDOUT, "rank 1");
	EQUAL(mori_shmem_status(member->shmem, &status), -ETIMEDOUT);
	EQUAL(status.peer, 1);
	/* A bystander learns of it, and does not wait for rank 0 in its next collective. */
	OK(mori_shmem_barrier(member[2].shmem, member[2].stream));
	REFUSED(mori_shmem_synchronize(member[2].shmem, member[2].stream), ETIMEDOUT,
		"rank 0 timed out waiting for rank 1");
	jam(team, 0, -1);
	test_stop(team);
}

/* On a GPU the signal is a loopback write, which hostile.c completes long before it lands. */
static void a_quiet_waits_until_the_signal_has_landed(void)
{
	struct mori_ep_team *team = start_nodes(2);
	struct mori_ep_member *member = team->members;

	test_each(team, allocate);
	for (uint64_t value = 1; value <= 5; value++) {
		OK(mori_shmem_put_signal(member->shmem, buffers[0] + 8, buffers[0] + 8, 8,
					 (uint64_t *)buffers[0], MORI_SHMEM_SET, value, 1,
					 member->stream));
		OK(mori_shmem_quiet(member->shmem, member->stream));
		OK(mori_shmem_synchronize(member->shmem, member->stream));
		EQUAL(*(uint64_t *)test_read(team->gpu, buffers[1], 8), value);
	}
	test_stop(team);
}

/* Rank 1 would wait for 100 s, if the fault were queued behind rank 0's rows. */
static void a_fault_passes_jammed_data(void)
{
	struct mori_ep_team *team = start_nodes(2);
	struct mori_ep_plan plan = test_plan(2);
	struct mori_status status = { sizeof(status) };

	plan.node_ranks = 1;
	plan.config.mode = MORI_EP_MODE_LATENCY;
	OK(mori_ep_team_init(team, &plan));
	jam(team, 0, 1);
	jam(team, 1, 0);
	set_deadline(&team->members[0], &team->members[0].ep->link, SHORT_SECONDS);
	CHECK(mori_ep_team_round(team, test_truth(&plan, 12, 0), false, false));
	EQUAL(mori_ep_status(team->members[1].ep, &status), -ETIMEDOUT);
	EQUAL(status.rank, 0);
	jam(team, 0, -1);
	jam(team, 1, -1);
	test_stop(team);
}

const struct test jam_tests[] = {
	TEST_ROW(a_new_handle_never_gets_an_old_ones_rows),
	TEST_ROW(a_jammed_peer_holds_up_no_other_and_is_named),
	TEST_ROW(a_quiet_waits_until_the_signal_has_landed),
	TEST_ROW(a_fault_passes_jammed_data),
	{ 0 },
};
