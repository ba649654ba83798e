/* Peers that do not answer, the faults that a test can ask for, and reordering. */
#include <limits.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "checks.h"

#define PAIRS 60

static void expect_timeout(void)
{
	int64_t start = now_ns();

	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	post(work(IBV_WR_RDMA_WRITE, 8, 8));
	expect_status(&a, IBV_WC_RETRY_EXC_ERR);
	assert_true(now_ns() - start >= GIVE_UP_NS);
	expect_status(&a, IBV_WC_WR_FLUSH_ERR);
}

TEST(a_responder_that_is_not_ready_gives_a_timeout)
{
	bring_up(&a, &b, IBV_QPS_RTS);
	bring_up(&b, &a, IBV_QPS_INIT);
	expect_timeout();
	for (int cause = 0; cause < 6; cause++) {
		assert_true(is_zero(b.buffer, 16));
		start_again();
		b.attr.rq_psn = cause == 0;
		a.qpn += cause == 1;
		if (cause == 4)
			b.gid = a.gid;
		/* RoCE v1 against v2. ionic has only v2, and repeats the first cause. */
		if (cause == 5 && is_vendor("ionic"))
			b.attr.rq_psn = 1;
		else if (cause == 5)
			b.attr.ah_attr.grh.sgid_index--;
		connect_ends();
		if (cause == 2)
			assert_int_equal(move_qp(&b, IBV_QPS_ERR, IBV_QP_STATE), 0);
		if (cause == 3)
			make_qp(&b, b.pd, 1);
		expect_timeout();
	}
}

TEST(a_retry_reaches_a_responder_that_is_late)
{
	a.attr.timeout = 15;
	a.attr.retry_cnt = 7;
	bring_up(&a, &b, IBV_QPS_RTS);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_silence(&a);
	bring_up(&b, &a, IBV_QPS_RTR);
	expect_status(&a, IBV_WC_SUCCESS);
}

TEST(a_stopped_process_is_served_and_a_dead_one_is_not)
{
	struct end own = b;
	int ends[2], status;
	uint64_t sent;
	pid_t child;

	assert_int_equal(pipe(ends), 0);
	child = fork();
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		open_end(&b, 0);
		bring_up(&b, &a, IBV_QPS_RTS);
		_exit(write(ends[1], &b, sizeof(b)) < 0 || raise(SIGSTOP));
	}
	close(ends[1]);
	assert_int_equal(read(ends[0], &b, sizeof(b)), sizeof(b));
	assert_true(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
	bring_up(&a, &b, IBV_QPS_RTS);
	memcpy(&sent, a.buffer, 8);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_status(&a, IBV_WC_SUCCESS);
	memset(a.buffer, 0, 8);
	post(work(IBV_WR_RDMA_READ, 0, 8));
	expect_status(&a, IBV_WC_SUCCESS);
	assert_memory_equal(a.buffer, &sent, 8);
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
	expect_timeout();
	b = own;
}

static void expect_port(enum ibv_port_state wanted)
{
	struct ibv_port_attr port;
	char path[PATH_MAX];
	FILE *file;

	assert_true(!ibv_query_port(b.context, 1, &port) && port.state == wanted);
	snprintf(path, sizeof(path), "%s/ports/1/state", b.context->device->ibdev_path);
	assert_non_null(file = fopen(path, "r"));
	assert_int_equal(fgetc(file) - '0', wanted);
	fclose(file);
}

TEST(a_link_goes_down_and_up_and_another_drops_in_silence)
{
	connect_ends();
	control("down,nic=1");
	expect_event(&b, IBV_EVENT_PORT_ERR);
	expect_port(IBV_PORT_DOWN);
	expect_timeout();
	control("clear");
	expect_event(&b, IBV_EVENT_PORT_ACTIVE);
	start_again();
	connect_ends();
	control("drop,nic=1");
	expect_port(IBV_PORT_ACTIVE);
	expect_timeout();
}

TEST(a_fault_begins_at_its_time_and_a_short_one_is_outlasted)
{
	int64_t start = now_ns();

	a.attr.timeout = 14;
	a.attr.retry_cnt = 7;
	connect_ends();
	control("down,nic=1,at=0.02,for=0.03");
	expect_event(&b, IBV_EVENT_PORT_ERR);
	assert_true(now_ns() - start >= SECOND / 50);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_status(&a, IBV_WC_SUCCESS);
	assert_true(now_ns() - start >= SECOND / 20);
	expect_event(&b, IBV_EVENT_PORT_ACTIVE);
}

TEST(the_provider_reads_every_error_status)
{
	static const int statuses[] = { 1, 2, 4, 7, 9, 10, 11, 12, 13 };

	for (size_t i = 0; i < COUNT_OF(statuses); i++) {
		connect_ends();
		control("error=%d,qp=%u,after=2", statuses[i], a.qpn);
		for (int request = 0; request < 3; request++) {
			post(work(IBV_WR_RDMA_WRITE, 8 * request, 8));
			expect_status(&a, request < 2 ? 0 : statuses[i]);
		}
		assert_true(is_zero(b.buffer + 16, 8));
		start_again();
	}
}

TEST(a_corruption_changes_one_request)
{
	connect_ends();
	control("corrupt");
	for (int round = 0; round < 2; round++) {
		post(work(IBV_WR_RDMA_WRITE, 0, 100));
		expect_status(&a, IBV_WC_SUCCESS);
		assert_int_equal(!memcmp(a.buffer, b.buffer, 100), round);
	}
}

TEST(a_device_that_fails_completes_nothing)
{
	connect_ends();
	control("fatal,nic=0");
	expect_event(&a, IBV_EVENT_DEVICE_FATAL);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_silence(&a);
	assert_null(ibv_alloc_pd(a.context));
}

TEST(a_delay_comes_before_the_data_and_again_before_the_completion)
{
	int64_t start;

	connect_ends();
	control("delay=%d", A_WHILE_US);
	start = now_ns();
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	while (!*(volatile uint8_t *)b.buffer && now_ns() - start < 20 * SECOND)
		usleep(100);
	assert_true(now_ns() - start >= A_WHILE_US * 1000);
	expect_status(&a, IBV_WC_SUCCESS);
	assert_true(now_ns() - start >= 2 * A_WHILE_US * 1000);
}

/*
 * Posts PAIRS of requests, each pair for one word of b's, which starts as 0. A write carries 1000,
 * and an atomic adds 1. Returns in how many pairs the second passed the first.
 */
static int count_passing(enum ibv_wr_opcode first, enum ibv_wr_opcode second, int flags)
{
	uint64_t *local = (uint64_t *)a.buffer, *remote = (uint64_t *)b.buffer;
	int passed = 0;

	memset(b.buffer, 0, PAIRS * 16);
	control("stall");
	for (int i = 0; i < 2 * PAIRS; i++) {
		struct work request = work(i % 2 ? second : first, 8 * i, 8);

		local[i] = 1000 + i % 2;
		request.wr.wr.rdma.remote_addr -= 8 * (i % 2);
		if (request.wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
			request.wr.wr.atomic.compare_add = 1;
		if (request.wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
			post_receive(0, 0);
		request.wr.send_flags |= i % 2 ? flags : 0;
		post(request);
	}
	control("clear");
	for (uint64_t i = 0; i < 2 * PAIRS; i++) {
		struct ibv_wc wc = next_completion(&a);

		assert_true(!wc.status && wc.wr_id == 8 * i);
	}
	for (int i = 0; i < 2 * PAIRS; i += 2) {
		if (first != IBV_WR_RDMA_WRITE)
			passed += local[i] != 0;
		else if (second == IBV_WR_RDMA_READ || second == IBV_WR_ATOMIC_FETCH_AND_ADD)
			passed += local[i + 1] != 1000;
		else
			passed += remote[i] != 1001;
	}
	return passed;
}

TEST(only_plain_writes_and_reads_pass_and_a_fence_waits_only_for_responses)
{
	const enum ibv_wr_opcode write = IBV_WR_RDMA_WRITE, read = IBV_WR_RDMA_READ;
	const enum ibv_wr_opcode add = IBV_WR_ATOMIC_FETCH_AND_ADD;

	make_qp(&a, a.pd, 2 * PAIRS);
	connect_ends();
	assert_int_equal(count_passing(write, write, 0), 0);
	assert_int_equal(count_passing(write, read, 0), 0);
	control("reorder=30000");
	assert_in_range(count_passing(write, write, 0), 1, PAIRS - 1);
	assert_in_range(count_passing(write, read, 0), 1, PAIRS - 1);
	assert_in_range(count_passing(read, write, 0), 1, PAIRS - 1);
	assert_in_range(count_passing(add, write, 0), 1, PAIRS);
	assert_in_range(count_passing(write, write, IBV_SEND_FENCE), 1, PAIRS - 1);
	assert_int_equal(count_passing(read, write, IBV_SEND_FENCE), 0);
	assert_int_equal(count_passing(add, write, IBV_SEND_FENCE), 0);
	assert_int_equal(count_passing(write, add, 0), 0);
	assert_int_equal(count_passing(write, IBV_WR_RDMA_WRITE_WITH_IMM, 0), 0);
}

TEST(within_one_context_a_write_passes_only_responses)
{
	struct end own = b;

	make_qp(&a, a.pd, 2 * PAIRS);
	b = a;
	b.qp = NULL;
	b.buffer += BUFFER / 2;
	make_qp(&b, b.pd, 1);
	connect_ends();
	control("reorder=30000");
	assert_int_equal(count_passing(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, 0), 0);
	assert_int_equal(count_passing(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, 0), 0);
	assert_in_range(count_passing(IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, 0), 1, PAIRS - 1);
	b = own;
}

TEST(the_end_of_a_long_write_may_land_before_its_start)
{
	volatile uint8_t *first = b.buffer, *last = b.buffer + 8 * PAGE - 1;
	bool seen = false;

	connect_ends();
	control("reorder=5000");
	for (int round = 0; round < 500 && !seen; round++) {
		*first = *last = 0;
		post(work(IBV_WR_RDMA_WRITE, 0, 8 * PAGE));
		for (int64_t end = now_ns() + SECOND; !*last && now_ns() < end;)
			usleep(50);
		seen = *last && !*first;
		expect_status(&a, IBV_WC_SUCCESS);
		assert_memory_equal(a.buffer, b.buffer, 8 * PAGE);
	}
	assert_true(seen);
}

int run_fault_tests(void)
{
	const struct CMUnitTest faults[] = {
		ROW(a_responder_that_is_not_ready_gives_a_timeout),
		ROW(a_retry_reaches_a_responder_that_is_late),
		ROW(a_stopped_process_is_served_and_a_dead_one_is_not),
		ROW(a_link_goes_down_and_up_and_another_drops_in_silence),
		ROW(a_fault_begins_at_its_time_and_a_short_one_is_outlasted),
		ROW(the_provider_reads_every_error_status),
		ROW(a_corruption_changes_one_request),
		ROW(a_device_that_fails_completes_nothing),
		ROW(a_delay_comes_before_the_data_and_again_before_the_completion),
		ROW(only_plain_writes_and_reads_pass_and_a_fence_waits_only_for_responses),
		ROW(within_one_context_a_write_passes_only_responses),
		ROW(the_end_of_a_long_write_may_land_before_its_start),
	};

	return cmocka_run_group_tests(faults, NULL, NULL);
}
