/* The proxy alone, on the CPU, with this thread as each rank's kernel. */
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "kernels/shmem/net.h"
#include "runtime/proxy/state.h"
#include "tests/ep/harness.h"

#define RANKS 3
#define SECONDS 20
/* Heap offsets. */
#define FLAG 4096
#define SOURCE 8192
#define TARGET 12288
#define PORT 16384
#define DATA_BYTES 4096
#define HEAP_BYTES 65536

struct node {
	struct mori_proxy_config config;
	struct mori_proxy *proxy;
	struct mori_link link;
	struct mori_fault_report report;
	char *peers[RANKS];
	/* Of a collective step. */
	struct mori_rendezvous rendezvous;
	struct mori_rank_set replaced;
	int err;
};

static const char hosts[MORI_MAX_RANKS][MORI_HOST_NAME_SIZE];
static struct mori_trace *no_trace;

/* Its source holds the byte @fill. */
static struct node *create_node(int rank, bool hostile, int fill)
{
	static const uint8_t loopback[16] = { [10] = 0xff, 0xff, 127, 0, 0, 1 };
	struct node *node = calloc(1, sizeof(*node));
	char *heap = calloc(1, HEAP_BYTES);

	CHECK(node && heap);
	memset(heap + SOURCE, fill, DATA_BYTES);
	node->config = (struct mori_proxy_config){ rank,
						   RANKS,
						   .hosts = hosts,
						   .heap = heap,
						   .heap_bytes = HEAP_BYTES,
						   .timeout = SECONDS,
						   .data_qps = 2,
						   .flush = true,
						   .op_timeout = SECONDS,
						   .trace = &no_trace };
	for (int peer = 0; peer < RANKS; peer++)
		if (peer != rank)
			mori_rank_set_add(&node->config.peers, peer);
	node->peers[rank] = heap;
	node->link = (struct mori_link){ .heap = heap,
					 .peers = node->peers,
					 .report = &node->report,
					 .timeout = SECONDS * MORI_SECOND,
					 .port = PORT,
					 .rank = rank,
					 .ranks = RANKS,
					 .node_ranks = 1 };
	OK(mori_gpu_open(MORI_DEVICE_CPU, 0, &node->config.gpu));
	test_hostile = hostile;
	OK(mori_net_open_tcp("tcp", loopback, &(struct mori_net_path){ 0 }, &node->config.device));
	test_hostile = false;
	return node;
}

static void destroy_node(struct node *node)
{
	mori_proxy_close(node->proxy);
	mori_net_close(node->config.device);
	mori_gpu_close(node->config.gpu);
	free(node->config.heap);
	free(node);
}

static void *connect_node(void *argument)
{
	struct node *node = argument;
	struct mori_bootstrap *bootstrap;

	OK(mori_bootstrap_open(&node->rendezvous, node->config.rank, RANKS, SECONDS, &bootstrap));
	if (node->proxy) {
		node->err = mori_proxy_replace(node->proxy, bootstrap, &node->replaced);
	} else if (!(node->err = mori_proxy_open(&node->config, bootstrap, &node->proxy))) {
		*mori_port_of(&node->link) = mori_proxy_port(node->proxy);
		mori_port_of(&node->link)->full_timeout = node->link.timeout;
	}
	mori_bootstrap_close(bootstrap);
	return NULL;
}

/* Nodes without a proxy open one, and the others take them as replacements. */
static void connect_nodes(struct node **nodes, int expected)
{
	struct mori_rank_set replaced = { 0 };
	struct mori_rendezvous rendezvous;
	pthread_t threads[RANKS];

	OK(mori_rendezvous_create(true, &rendezvous));
	for (int rank = 0; rank < RANKS; rank++)
		if (!nodes[rank]->proxy)
			mori_rank_set_add(&replaced, rank);
	for (int rank = 0; rank < RANKS; rank++) {
		nodes[rank]->rendezvous = rendezvous;
		nodes[rank]->replaced = replaced;
		OK(pthread_create(&threads[rank], NULL, connect_node, nodes[rank]));
	}
	for (int rank = 0; rank < RANKS; rank++) {
		pthread_join(threads[rank], NULL);
		EQUAL(nodes[rank]->err, expected);
	}
}

static void create_nodes(struct node **nodes, bool hostile)
{
	for (int rank = 0; rank < RANKS; rank++)
		nodes[rank] = create_node(rank, hostile, 1 + rank);
}

static void start_nodes(struct node **nodes, bool hostile)
{
	create_nodes(nodes, hostile);
	connect_nodes(nodes, 0);
}

static void destroy_nodes(struct node **nodes)
{
	for (int rank = 0; rank < RANKS; rank++)
		destroy_node(nodes[rank]);
}

static uint64_t flag_of(const struct node *node)
{
	return mori_flag_load((uint64_t *)(node->link.heap + FLAG));
}

#define AWAIT(condition)                                                                           \
	for (int64_t deadline = mori_deadline_in(SECONDS); !(condition); usleep(200))              \
		if (mori_deadline_passed(deadline))                                                \
	FAIL("never: %s", #condition)

static void expect_target(const struct node *node, int byte)
{
	for (int i = 0; i < DATA_BYTES; i++)
		EQUAL(node->link.heap[TARGET + i], byte);
}

static void put_to(const struct node *node, int peer)
{
	mori_channel_put(&node->link, peer, TARGET, SOURCE, DATA_BYTES);
}

static void expect_all_pairs_work(struct node **nodes)
{
	static uint64_t value = 1000;

	for (int from = 0; from < RANKS; from++) {
		mori_each_rank(to, &nodes[from]->config.peers) {
			EQUAL(mori_peer_state(&nodes[from]->link, to), MORI_PEER_UP);
			put_to(nodes[from], to);
			mori_channel_signal(&nodes[from]->link, to, FLAG, ++value);
			CHECK(mori_channel_flush(&nodes[from]->link, to));
			EQUAL(flag_of(nodes[to]), value);
			expect_target(nodes[to], nodes[from]->link.heap[SOURCE]);
		}
		mori_channel_quiet(&nodes[from]->link);
		CHECK(!nodes[from]->report.filled);
		OK(mori_proxy_drain(nodes[from]->proxy, SECONDS));
	}
}

static void replace_a_frozen_rank(bool hostile)
{
	struct node *nodes[RANKS], *old;

	start_nodes(nodes, hostile);
	old = nodes[2];
	/* On the hostile NIC this put is accepted, and stays invisible until a flush. */
	put_to(old, 0);
	OK(mori_proxy_drain(old->proxy, SECONDS));
	mori_proxy_stop(old->proxy);
	put_to(old, 1);
	mori_channel_signal(&old->link, 1, FLAG, 1);
	/* Rank 0's commands to it wait in a queue, and rank 1's in the ring. */
	mori_proxy_stop(nodes[1]->proxy);
	for (int rank = 0; rank < 2; rank++) {
		put_to(nodes[rank], 2);
		mori_ring_post(&nodes[rank]->link, MORI_RING_SIGNAL | MORI_RING_TIMED, 2, 0, FLAG,
			       1, 0);
		mori_channel_suspend(&nodes[rank]->link, 2);
	}
	REFUSED(mori_proxy_drain(nodes[0]->proxy, 0.05), EBUSY, "rank 2");
	mori_flag_store(&nodes[0]->proxy->ring->status.abandoned[2], UINT64_MAX);

	nodes[2] = create_node(2, hostile, 9);
	connect_nodes(nodes, 0);
	memset(nodes[0]->link.heap + TARGET, 0, DATA_BYTES);
	OK(mori_proxy_start(old->proxy));
	put_to(old, 0);
	AWAIT(mori_peer_state(&old->link, 0) != MORI_PEER_UP &&
	      mori_peer_state(&old->link, 1) != MORI_PEER_UP);
	for (int rank = 0; rank < RANKS; rank++)
		CHECK(mori_channel_flush(&nodes[rank]->link, (rank + 1) % RANKS));
	for (int rank = 0; rank < RANKS; rank++) {
		expect_target(nodes[rank], 0);
		EQUAL(flag_of(nodes[rank]), 0);
	}
	expect_all_pairs_work(nodes);
	destroy_node(old);
	destroy_nodes(nodes);
}

static void nothing_passes_between_a_replaced_rank_and_the_job(void)
{
	replace_a_frozen_rank(false);
	replace_a_frozen_rank(true);
}

/* Only the monitor can tell an RDMA peer's death from a broken link. */
static void end_rank(struct node **nodes, int rank, bool hostile)
{
	const struct node *survivor = nodes[0];

	destroy_node(nodes[rank]);
	nodes[rank] = create_node(rank, hostile, 10 + rank);
	mori_proxy_report_death(survivor->proxy, rank);
	AWAIT(mori_peer_state(&survivor->link, rank) != MORI_PEER_UP);
	EQUAL(mori_peer_state(&survivor->link, rank),
	      hostile ? MORI_PEER_UNREACHABLE : MORI_PEER_ENDED);
	mori_rank_set_add(&nodes[0]->report.ended, rank);
	EQUAL(mori_peer_state(&survivor->link, rank), MORI_PEER_ENDED);
	mori_rank_set_remove(&nodes[0]->report.ended, rank);
}

static void ended_ranks_are_replaced_again_and_again(void)
{
	for (int hostile = 0; hostile < 2; hostile++) {
		struct node *nodes[RANKS];

		start_nodes(nodes, hostile);
		for (int round = 0; round < 2; round++) {
			end_rank(nodes, 1, hostile);
			if (round)
				end_rank(nodes, 2, hostile);
			REFUSED(mori_proxy_drain(nodes[0]->proxy, SECONDS), EHOSTUNREACH,
				"lost rank 1");
			connect_nodes(nodes, 0);
			/* Long enough for the proxy to look at the reported deaths again. */
			usleep(50000);
			expect_all_pairs_work(nodes);
		}
		destroy_nodes(nodes);
	}
}

static void a_replacement_leaves_other_lost_peers_lost(void)
{
	struct node *nodes[RANKS];

	start_nodes(nodes, false);
	end_rank(nodes, 2, false);
	mori_channel_put(&nodes[0]->link, 1, HEAP_BYTES, 0, 1);
	AWAIT(mori_peer_state(&nodes[0]->link, 1) == MORI_PEER_UNREACHABLE);
	connect_nodes(nodes, 0);
	CHECK(mori_channel_flush(&nodes[0]->link, 2));
	REFUSED(mori_proxy_drain(nodes[0]->proxy, SECONDS), EHOSTUNREACH, "lost rank 1");
	destroy_nodes(nodes);
}

static void a_failed_replacement_can_be_repeated(void)
{
	struct node *nodes[RANKS];

	start_nodes(nodes, true);
	end_rank(nodes, 2, true);
	nodes[2]->config.heap_bytes = HEAP_BYTES / 2;
	nodes[2]->config.device->limits.max_mr_size = HEAP_BYTES / 4;
	connect_nodes(nodes, -EPROTO);
	CHECK(mori_channel_flush(&nodes[0]->link, 1));
	REFUSED(mori_proxy_drain(nodes[0]->proxy, SECONDS), EHOSTUNREACH,
		"its replacement has failed");
	destroy_node(nodes[2]);
	nodes[2] = create_node(2, true, 9);
	connect_nodes(nodes, 0);
	expect_all_pairs_work(nodes);
	destroy_nodes(nodes);
}

/* The hostile NIC fails the test if a message finds no receive. */
static void a_small_cq_narrows_its_peers_windows(void)
{
	struct node *nodes[RANKS];

	create_nodes(nodes, true);
	nodes[1]->config.device->limits.max_cqe = 80;
	connect_nodes(nodes, 0);
	CHECK(nodes[1]->proxy->sizes.cq_depth <= 80);
	mori_proxy_stop(nodes[1]->proxy);
	for (uint64_t value = 1; value <= 300; value++) {
		mori_channel_signal_urgent(&nodes[0]->link, 1, FLAG, value);
		mori_channel_signal(&nodes[0]->link, 1, FLAG + 8, value);
	}
	REFUSED(mori_proxy_drain(nodes[0]->proxy, 0.05), EBUSY, "rank 1");
	OK(mori_proxy_start(nodes[1]->proxy));
	OK(mori_proxy_drain(nodes[0]->proxy, SECONDS));
	EQUAL(flag_of(nodes[1]), 300);
	expect_all_pairs_work(nodes);
	destroy_nodes(nodes);
}

static void an_urgent_signal_shares_the_next_signals_ack(void)
{
	struct node *nodes[RANKS];
	struct mori_proxy *receiver;
	const struct mori_proxy_qp *control;
	int room;

	start_nodes(nodes, false);
	receiver = nodes[1]->proxy;
	mori_proxy_stop(receiver);
	receiver->inspected_at = mori_deadline_in(10 * SECONDS);
	control = &receiver->peers[0]->qps[receiver->config.data_qps];
	room = control->room;
	mori_channel_signal_urgent(&nodes[0]->link, 1, FLAG, 1);
	AWAIT((mori_proxy_turn(receiver), flag_of(nodes[1]) == 1));
	mori_channel_quiet(&nodes[0]->link);
	CHECK(!nodes[0]->report.filled);
	mori_channel_signal(&nodes[0]->link, 1, FLAG, 2);
	AWAIT((mori_proxy_turn(receiver), flag_of(nodes[1]) == 2));
	OK(mori_proxy_drain(nodes[0]->proxy, SECONDS));
	EQUAL(room - control->room, 1);
	destroy_nodes(nodes);
}

static long sleeps(void)
{
	struct rusage usage;

	OK(getrusage(RUSAGE_SELF, &usage));
	return usage.ru_nvcsw;
}

static void idle_proxies_sleep_until_a_kernel_wakes_them(void)
{
	struct node *nodes[RANKS];
	int64_t start;
	long before;

	start_nodes(nodes, false);
	before = sleeps();
	usleep(200000);
	CHECK(test_device != MORI_DEVICE_CPU || sleeps() - before < 50);
	/* Without the doorbell, each flush would take most of a second. */
	start = mori_now();
	for (int i = 0; i < 5; i++) {
		CHECK(mori_channel_flush(&nodes[0]->link, 1));
		usleep(5000);
	}
	CHECK(mori_now() - start < 2 * MORI_SECOND);
	destroy_nodes(nodes);
}

static void too_many_peers_are_refused_before_any_is_connected(void)
{
	struct mori_net_device nic = { .name = "nic0",
				       .rdma = true,
				       .limits = { .max_qp_wr = 4096, .max_cqe = 65535 } };
	struct mori_proxy_config config = { .ranks = MORI_MAX_RANKS,
					    .device = &nic,
					    .data_qps = 2 };
	struct mori_proxy_sizes sizes;
	struct rlimit limit;

	for (int rank = 8; rank < MORI_MAX_RANKS; rank++)
		mori_rank_set_add(&config.peers, rank);
	OK(mori_proxy_plan(&config, &sizes));
	CHECK(sizes.cq_depth <= nic.limits.max_cqe && sizes.qp_depth >= 8);
	nic.limits.max_cqe = 16383;
	REFUSED(mori_proxy_plan(&config, &sizes), ENOSPC,
		"1016 peers with 3 QPs each: they need a CQ of 32512 entries, and nic0 allows 16383; MORI_ENABLE_RAIL_ONLY");
	nic.limits.max_cqe = 1 << 22;
	nic.limits.max_qp = 2048;
	REFUSED(mori_proxy_plan(&config, &sizes), ENOSPC, "nic0 has at most 2048 QPs");
	nic.limits.max_qp = 0;
	config.machine_proxies = 1 << 20;
	REFUSED(mori_proxy_plan(&config, &sizes), ENOMEM, "MiB are available");
	config.machine_proxies = 0;

	nic.rdma = false;
	config.process_proxies = 700000;
	REFUSED(mori_proxy_plan(&config, &sizes), EMFILE, "ulimit -Hn");
	config.peers = (struct mori_rank_set){ { UINT64_MAX } };
	config.process_proxies = 1;
	OK(getrlimit(RLIMIT_NOFILE, &limit));
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 128, limit.rlim_max }));
	OK(mori_proxy_plan(&config, &sizes));
	OK(getrlimit(RLIMIT_NOFILE, &limit));
	CHECK(limit.rlim_cur == limit.rlim_max);
}

static void a_proxy_sends_while_its_flush_is_in_flight(void)
{
	struct node *nodes[RANKS];

	start_nodes(nodes, true);
	test_hostile_jam(nodes[1]->config.device, nodes[1]->config.device);
	put_to(nodes[0], 1);
	mori_channel_signal(&nodes[0]->link, 1, FLAG, 7);
	/* Neither the flag nor its ack may pass the flush. */
	REFUSED(mori_proxy_drain(nodes[0]->proxy, 0.2), EBUSY, "rank 1");
	put_to(nodes[1], 2);
	mori_channel_signal(&nodes[1]->link, 2, FLAG, 8);
	AWAIT(flag_of(nodes[2]) == 8);
	expect_target(nodes[2], 2);
	EQUAL(flag_of(nodes[1]), 0);
	test_hostile_jam(nodes[1]->config.device, NULL);
	OK(mori_proxy_drain(nodes[0]->proxy, SECONDS));
	EQUAL(flag_of(nodes[1]), 7);
	expect_target(nodes[1], 1);
	destroy_nodes(nodes);
}

struct late_wait {
	struct mori_link link;
	uint64_t done;
};

static void *wait_briefly(void *argument)
{
	struct late_wait *wait = argument;

	wait->link.timeout = 20 * MORI_MILLISECOND;
	CHECK(mori_channel_finish(&wait->link, wait->done, 1));
	return NULL;
}

static void a_command_that_ends_just_after_its_timeout_fails_no_other(void)
{
	struct node *nodes[RANKS];
	struct late_wait wait;
	pthread_t thread;

	start_nodes(nodes, false);
	mori_proxy_stop(nodes[1]->proxy);
	mori_port_of(&nodes[0]->link)->expiry = SECONDS * MORI_SECOND;
	wait = (struct late_wait){ nodes[0]->link, mori_ring_post(&nodes[0]->link,
								  MORI_RING_FLUSH | MORI_RING_TIMED,
								  1, 0, 0, 0, 0) };
	AWAIT(mori_proxy_counts(nodes[0]->proxy).commands);
	OK(pthread_create(&thread, NULL, wait_briefly, &wait));
	AWAIT(mori_flag_load(&nodes[0]->proxy->ring->status.abandoned[1]));
	OK(mori_proxy_start(nodes[1]->proxy));
	pthread_join(thread, NULL);
	expect_all_pairs_work(nodes);
	destroy_nodes(nodes);
}

const struct test proxy_tests[] = {
	TEST_ROW(a_proxy_sends_while_its_flush_is_in_flight),
	TEST_ROW(a_command_that_ends_just_after_its_timeout_fails_no_other),
	TEST_ROW(nothing_passes_between_a_replaced_rank_and_the_job),
	TEST_ROW(ended_ranks_are_replaced_again_and_again),
	TEST_ROW(a_replacement_leaves_other_lost_peers_lost),
	TEST_ROW(a_failed_replacement_can_be_repeated),
	TEST_ROW(a_small_cq_narrows_its_peers_windows),
	TEST_ROW(an_urgent_signal_shares_the_next_signals_ack),
	TEST_ROW(idle_proxies_sleep_until_a_kernel_wakes_them),
	TEST_ROW(too_many_peers_are_refused_before_any_is_connected),
	{ 0 },
};
