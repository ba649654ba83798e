/* One machine emulating several nodes: through the real ring and proxy, over TCP or hostile.c. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/shmem/shmem.h"
#include "tests/ep/harness.h"

static void run_named(const struct test *table, const char *name)
{
	while (table->name && strcmp(table->name, name))
		table++;
	CHECK(table->name);
	table->run();
}

/* What must hold on one node must hold across them. */
static void run_across_nodes(void)
{
	int cases = test_cases, most_ranks = test_most_ranks;

	test_node_ranks = TEST_ANY_NODES;
	test_cases = cases / 5 + 1;
	test_most_ranks = MIN(most_ranks, 12);
	run_named(shmem_tests, "puts_gets_and_signals_arrive");
	run_named(shmem_tests, "atomics_give_the_old_value");
	run_named(shmem_tests, "all_reduce_adds_in_order_of_rank");
	run_named(shmem_tests, "kernels_pass_messages_round_a_ring");
	for (const struct test *test = case_tests; test->name; test++)
		test->run();
	test_node_ranks = 0;
	test_cases = cases;
	test_most_ranks = most_ranks;
}

static void several_nodes_change_no_result(void)
{
	run_across_nodes();
}

static void a_hostile_network_changes_no_result(void)
{
	test_hostile = true;
	setenv("MORI_NUM_QP_PER_PE", "3", 1);
	run_across_nodes();
	CHECK(test_hostile_overtakings > 0 && test_hostile_reorderings > 0);
	unsetenv("MORI_NUM_QP_PER_PE");
	test_hostile = false;
}

static struct mori_ep_team *start_nodes(struct mori_ep_plan *plan, int node_ranks)
{
	plan->node_ranks = node_ranks;
	return test_start_nodes(plan);
}

static struct mori_shmem_network network_of(struct mori_ep_member *member)
{
	struct mori_shmem_network network = { sizeof(network) };

	OK(mori_shmem_quiet(member->shmem, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
	OK(mori_shmem_get_network(member->shmem, &network));
	return network;
}

/* Every token goes to all 6 ranks. Both calls together send a rank's tokens twice to each node. */
static void a_token_crosses_once_per_node(void)
{
	uint64_t commands[MORI_EP_MODE_LATENCY + 1] = { 0 };

	setenv("MORI_ENABLE_RAIL_ONLY", "1", 1);
	for (int mode = MORI_EP_MODE_THROUGHPUT; mode <= MORI_EP_MODE_LATENCY; mode++) {
		struct mori_ep_plan plan = test_plan(6);
		struct mori_shmem_network network;
		struct mori_ep_team *team;

		plan.pattern = MORI_EP_SPREAD;
		plan.config.top_k = 6;
		plan.config.max_tokens = 160;
		plan.config.hidden = 512;
		plan.config.mode = mode;
		team = start_nodes(&plan, 2);
		OK(mori_ep_team_round(team, test_truth(&plan, 160, 0), true, true));
		network = network_of(&team->members[3]);
		CHECK(network.nodes == 3 && network.rail_only);
		/* A record has 128 bytes beside the row, and 6 entries. The heads have 16 and 4. */
		EQUAL(network.put_bytes, 2 * (160 * (1024 + 128 + 6 * 8) + 16 + 4 + 160 * 1024));
		commands[mode] = network.commands;
		test_stop(team);
	}
	/* Each of two nodes is spared the flag of a chunk each way. */
	EQUAL(commands[MORI_EP_MODE_THROUGHPUT] - commands[MORI_EP_MODE_LATENCY],
	      mori_same(test_transport, "ibgda") ? 0 : 2 * 2);
	unsetenv("MORI_ENABLE_RAIL_ONLY");
}

#define TERMS 1200000

static void reduce_on_rails(struct mori_ep_member *member)
{
	float *values, *host;

	OK(mori_shmem_malloc(member->shmem, TERMS * sizeof(float), 0, (void **)&values));
	host = test_read(member->gpu, values, TERMS * sizeof(float));
	for (int i = 0; i < TERMS; i++)
		host[i] = i % 1001 << member->rank;
	OK(mori_gpu_copy(member->gpu, values, host, TERMS * sizeof(float)));
	OK(mori_shmem_all_reduce(member->shmem, values, values, TERMS, MORI_DTYPE_F32,
				 member->stream));
	OK(mori_shmem_barrier(member->shmem, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
	OK(mori_gpu_copy(member->gpu, host, values, TERMS * sizeof(float)));
	for (int i = 0; i < TERMS; i++)
		EQUAL(host[i], i % 1001 * 15);
	CHECK(mori_shmem_peer_pointer(member->shmem, values, member->rank ^ 1));
	CHECK(!mori_shmem_peer_pointer(member->shmem, values, member->rank ^ 2));
	REFUSED(mori_shmem_put(member->shmem, values, values, 8, member->rank ^ 3, member->stream),
		ENETUNREACH, "another node and rail");
}

static void collectives_need_only_rails(void)
{
	struct mori_ep_team *team;

	setenv("MORI_ENABLE_RAIL_ONLY", "1", 1);
	test_node_ranks = 2;
	team = test_start(4, 8 << 20, 0);
	test_node_ranks = 0;
	test_each(team, reduce_on_rails);
	test_stop(team);
	unsetenv("MORI_ENABLE_RAIL_ONLY");
}

/* With no peer's kernel running, a first half that waited for the network would never end. */
static void a_first_half_waits_for_no_other_node(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_truth *truth;
	struct mori_ep_team *team;

	plan.split = true;
	team = start_nodes(&plan, 1);
	truth = test_truth(&plan, plan.config.max_tokens, 0);
	OK(mori_ep_team_step(team, mori_ep_member_load, truth));
	OK(mori_ep_team_step(team, mori_ep_member_run_experts, truth));
	for (int step = 0; step < 8; step++) {
		struct mori_ep_member *member = &team->members[step % 2];

		OK((step & 2 ? mori_ep_member_end : mori_ep_member_begin)(member, step / 4,
									  member->stream));
		OK(mori_ep_synchronize(member->ep, member->stream));
	}
	OK(mori_ep_team_step(team, mori_ep_member_check_dispatch, truth));
	OK(mori_ep_team_step(team, mori_ep_member_check_combine, truth));
	test_stop(team);
}

static void go_on_without_rank_3(struct mori_ep_member *member)
{
	struct mori_status status = { sizeof(status) };

	OK(mori_shmem_host_barrier(member->shmem));
	if (member->rank == 3)
		return;
	usleep(member->rank ? 100000 : 0);
	OK(mori_ep_member_call(member, MORI_EP_DISPATCH, member->stream));
	REFUSED(mori_ep_synchronize(member->ep, member->stream), ETIMEDOUT, "(rank 3 is on ");
	EQUAL(mori_ep_status(member->ep, &status), -ETIMEDOUT);
	EQUAL(status.peer, 3);
	EQUAL(*(int32_t *)test_read(member->gpu, member->buffers.count, 4), 0);
}

/* Rank 0 shares neither node nor rail with rank 3, and is kept waiting by rank 1. */
static void every_rank_names_the_one_that_is_missing(void)
{
	struct mori_ep_plan plan = test_plan(4);
	struct mori_ep_team *team;

	plan.config.timeout_seconds = 2;
	team = start_nodes(&plan, 2);
	/* A new handle counts its calls from the start again. */
	for (int handle = 0; handle < 2; handle++) {
		OK(mori_ep_team_init(team, &plan));
		test_each(team, go_on_without_rank_3);
	}
	test_stop(team);
}

static void overflow_across_nodes_writes_nothing(void)
{
	struct mori_ep_plan plan = test_plan(4);
	struct mori_ep_team *team;

	plan.pattern = MORI_EP_ALL_TO_ONE;
	plan.config.max_received = 20;
	team = start_nodes(&plan, 2);
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, 12, 0)));
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
	REFUSED(mori_ep_team_wait(team), EOVERFLOW, "would receive 48 rows, and has room for 20");
	EQUAL(*(int32_t *)test_read(team->gpu, team->members[0].buffers.origins, 4), 0x5a5a5a5a);
	test_stop(team);
}

static void the_proxy_refuses_a_command_outside_the_heap(void)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team = start_nodes(&plan, 1);
	struct mori_shmem *shmem = team->members[0].shmem;
	struct mori_port port = mori_proxy_port(shmem->network.proxy);
	struct mori_ring_command *slot = &port.ring->commands[port.tickets];

	slot->remote = mori_network_heap_bytes(shmem, shmem->view.heap_size) - 8;
	slot->local = 0;
	slot->bytes = 9;
	__atomic_store_n(&slot->tag, mori_ring_tag(port.tickets, MORI_RING_PUT, 1, 0),
			 __ATOMIC_RELEASE);
	REFUSED(mori_proxy_drain(shmem->network.proxy, 10), EHOSTUNREACH, "outside the heap");
	OK(mori_ep_dispatch_send(team->members[1].ep, &team->members[1].dispatch, team->stream));
	OK(mori_ep_dispatch_receive(team->members[1].ep, 0, team->stream));
	REFUSED(mori_ep_synchronize(team->members[1].ep, team->stream), EHOSTUNREACH,
		"lost the connection to rank 0");
	EQUAL(mori_proxy_counts(shmem->network.proxy).put_bytes, 0);

	/* A put that nobody waits for is dropped with its peer, and the next quiet says so. */
	slot[1].bytes = 8;
	__atomic_store_n(&slot[1].tag,
			 mori_ring_tag(port.tickets + 1, MORI_RING_PUT | MORI_RING_TIMED, 1, 0),
			 __ATOMIC_RELEASE);
	OK(mori_gpu_copy(team->gpu,
			 shmem->view.link.heap + shmem->view.link.port +
				 offsetof(struct mori_port, tickets),
			 &(uint64_t){ port.tickets + 2 }, sizeof(uint64_t)));
	OK(mori_shmem_quiet(shmem, team->stream));
	REFUSED(mori_shmem_synchronize(shmem, team->stream), EHOSTUNREACH, "rank 1");
	test_stop(team);
}

static void refuse_start(int node_ranks, int code, const char *part)
{
	struct mori_shmem_config config = { sizeof(config), .ranks = 4, .device = test_device,
					    .heap_bytes = 1 << 20, .ranks_per_node = node_ranks };
	struct mori_ep_team *team = calloc(1, sizeof(*team));

	CHECK(team);
	OK(mori_shmem_create_id(&config.id));
	EQUAL(mori_ep_team_open(team, &config, 4), -code);
	if (!strstr(team->error, part))
		FAIL("got '%s'; expected '%s'", team->error, part);
	test_stop(team);
}

static void bad_settings_for_nodes_are_named(void)
{
	refuse_start(3, EINVAL, "4 ranks do not make nodes of 3 each");
	refuse_start(-1, EINVAL, "ranks_per_node is -1");
	setenv("MORI_ENABLE_HOST_PROXY", "maybe", 1);
	refuse_start(2, EINVAL, "MORI_ENABLE_HOST_PROXY is 'maybe'");
	unsetenv("MORI_ENABLE_HOST_PROXY");
	setenv("MORI_SHMEM_TRANSPORT", "pigeon", 1);
	refuse_start(2, EINVAL, "expected auto, rdma, ibgda or tcp");
	setenv("MORI_SHMEM_TRANSPORT", test_transport, 1);
}

static void replay_with_the_driver_held(struct mori_shmem_config config, int rank)
{
	struct mori_ep_plan plan = test_plan(2);
	struct mori_ep_team *team = calloc(1, sizeof(*team));
	struct mori_ep_member *member;
	uint64_t *word, *old;
	void *graph;

	CHECK(team);
	config.rank = rank;
	plan.node_ranks = 1;
	OK(mori_ep_team_open(team, &config, 1));
	member = team->members;
	OK(mori_ep_team_init(team, &plan));
	OK(mori_shmem_malloc(member->shmem, sizeof(*word), 0, (void **)&word));
	old = test_array(team->gpu, NULL, sizeof(*old));
	OK(mori_gpu_capture_begin(team->gpu, team->stream));
	OK(mori_shmem_atomic(member->shmem, word, MORI_SHMEM_ADD, 1, 0, old, !rank, team->stream));
	OK(mori_shmem_barrier(member->shmem, team->stream));
	OK(mori_gpu_capture_end(team->gpu, team->stream, &graph));
	for (int round = 0; round < 4; round++) {
		usleep((rank + round) % 2 * 30000);
		OK(mori_ep_team_round(team, test_truth(&plan, 5 + round, round), false, true));
		OK(mori_gpu_graph_launch(team->gpu, graph, team->stream));
		OK(mori_shmem_synchronize(member->shmem, team->stream));
		EQUAL(*(uint64_t *)test_read(team->gpu, old, sizeof(*old)), round);
	}
	unsetenv("STAND_IN_HOLD");
	mori_gpu_graph_destroy(team->gpu, graph);
	test_stop(team);
}

/* Only the stand-in for HIP survives a fork. A real GPU has the Python tests across nodes. */
static void the_proxy_needs_no_driver_while_kernels_wait(void)
{
	struct mori_shmem_config config = {
		sizeof(config), .ranks = 2, .ranks_per_node = 1, .heap_bytes = 1 << 20,
		.device = getenv("STAND_IN_DEVICES") ? test_device : MORI_DEVICE_CPU
	};
	int status = -1;
	pid_t child;

	OK(mori_shmem_create_id(&config.id));
	setenv("STAND_IN_HOLD", "1", 1);
	child = fork();
	CHECK(child >= 0);
	replay_with_the_driver_held(config, !child);
	if (!child)
		_exit(0);
	CHECK(waitpid(child, &status, 0) == child && !status);
}

const struct test network_tests[] = {
	TEST_ROW(a_token_crosses_once_per_node),
	TEST_ROW(a_first_half_waits_for_no_other_node),
	TEST_ROW(collectives_need_only_rails),
	TEST_ROW(overflow_across_nodes_writes_nothing),
	TEST_ROW(the_proxy_refuses_a_command_outside_the_heap),
	TEST_ROW(bad_settings_for_nodes_are_named),
	TEST_ROW(every_rank_names_the_one_that_is_missing),
	TEST_ROW(the_proxy_needs_no_driver_while_kernels_wait),
	TEST_ROW(several_nodes_change_no_result),
	TEST_ROW(a_hostile_network_changes_no_result),
	{ 0 },
};
