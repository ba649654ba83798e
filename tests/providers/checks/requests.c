/* What work requests do, and each reason for which the NIC refuses one. */
#include <sys/mman.h>

#include "checks.h"

#define IMMEDIATE 0x01020304

static uint64_t *words(const struct end *end)
{
	return (uint64_t *)end->buffer;
}

TEST(writes_and_reads_move_their_bytes_and_no_others)
{
	const uint32_t sizes[] = { 1, 8, 1000, CHUNK + 4097 };

	connect_ends();
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		struct ibv_wc wc;

		post(work(IBV_WR_RDMA_WRITE, 3, sizes[i]));
		wc = next_completion(&a);
		assert_true(!wc.status && wc.opcode == IBV_WC_RDMA_WRITE && wc.wr_id == 3);
		assert_memory_equal(b.buffer + 3, a.buffer + 3, sizes[i]);
		assert_true(is_zero(b.buffer, 3) && is_zero(b.buffer + 3 + sizes[i], 64));
		memset(a.buffer + 3, 0, sizes[i]);
		post(work(IBV_WR_RDMA_READ, 3, sizes[i]));
		wc = next_completion(&a);
		assert_true(!wc.status && wc.opcode == IBV_WC_RDMA_READ && wc.byte_len == sizes[i]);
		assert_memory_equal(b.buffer + 3, a.buffer + 3, sizes[i]);
	}
}

TEST(sges_are_gathered_and_scattered_in_order)
{
	uint8_t expected[4 * 100];

	connect_ends();
	for (int count = 2; count <= 4; count++) {
		struct work write = work(IBV_WR_RDMA_WRITE, 0, 1), read = write;
		struct ibv_sge sges[4];

		for (int i = 0; i < count; i++) {
			sges[i] = (struct ibv_sge){ (uintptr_t)a.buffer + 9000 - 1000 * i, 100,
						    a.mr->lkey };
			memcpy(expected + 100 * i, a.buffer + 9000 - 1000 * i, 100);
		}
		write.wr.sg_list = read.wr.sg_list = sges;
		write.wr.num_sge = read.wr.num_sge = count;
		post(write);
		expect_status(&a, IBV_WC_SUCCESS);
		assert_memory_equal(b.buffer, expected, 100 * count);
		memset(a.buffer + 9000 - 1000 * (count - 1), 0, 100);
		read.wr.opcode = IBV_WR_RDMA_READ;
		post(read);
		expect_status(&a, IBV_WC_SUCCESS);
		assert_memory_equal(a.buffer + 9000 - 1000 * (count - 1),
				    expected + 100 * (count - 1), 100);
	}
}

TEST(inline_data_is_taken_at_the_post_and_other_data_late)
{
	struct work inlined = work(IBV_WR_RDMA_WRITE, 0, 24);
	uint64_t early = words(&a)[2];

	connect_ends();
	control("stall");
	inlined.wr.send_flags = IBV_SEND_INLINE;
	inlined.sge.lkey = 0;
	post(inlined);
	post(work(IBV_WR_RDMA_WRITE, 64, 8));
	expect_silence(&a);
	words(&a)[2] = words(&a)[8] = 77;
	control("clear");
	assert_int_equal(next_completion(&a).wr_id, 64);
	assert_true(words(&b)[2] == early && words(&b)[8] == 77);
}

TEST(sends_and_immediates_complete_a_receive)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
						      IBV_WR_RDMA_WRITE_WITH_IMM };

	connect_ends();
	for (size_t i = 0; i < COUNT_OF(opcodes); i++) {
		struct work request = work(opcodes[i], i * PAGE, 100);
		struct ibv_wc wc;

		request.wr.imm_data = IMMEDIATE;
		post_receive(i * PAGE, i == 2 ? 0 : 200);
		post(request);
		wc = next_completion(&b);
		assert_true(!wc.status && wc.wr_id == i * PAGE && wc.byte_len == 100);
		assert_int_equal(wc.opcode, i == 2 ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
		assert_int_equal(wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : 0,
				 i ? IMMEDIATE : 0);
		assert_memory_equal(b.buffer + i * PAGE, a.buffer + i * PAGE, 100);
		expect_status(&a, IBV_WC_SUCCESS);
	}
}

static uint64_t atomic(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
	struct work request = work(opcode, 8, 8);

	request.wr.wr.atomic.compare_add = compare_add;
	request.wr.wr.atomic.swap = swap;
	post(request);
	expect_status(&a, IBV_WC_SUCCESS);
	return words(&a)[1];
}

TEST(atomics_return_the_old_value)
{
	const uint64_t start = 0x0102030405060708, next = 0x1ffffffff, sum = 0x400000001;

	connect_ends();
	words(&b)[1] = start;
	assert_int_equal(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, sum, next), start);
	assert_int_equal(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, start, next), start);
	assert_int_equal(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, sum - next, 0), next);
	/* That provider puts the addend in the wrong field, which rdma-core has since mended. */
	assert_int_equal(words(&b)[1] == sum, !is_old_bnxt());
}

TEST(a_request_with_no_bytes_needs_no_key)
{
	connect_ends();
	b.rkey = 0;
	post(work(IBV_WR_RDMA_WRITE, 0, 0));
	post(work(IBV_WR_RDMA_READ, 0, 0));
	expect_status(&a, IBV_WC_SUCCESS);
	expect_status(&a, IBV_WC_SUCCESS);
}

/* Only mlx5's counters are wider than its rings. */
TEST(rings_and_counters_wrap)
{
	uint64_t rounds = is_vendor("mlx5") ? 4400 : 1100;

	make_qp(&a, a.pd, 16);
	connect_ends();
	for (uint64_t round = 1; round <= rounds; round++) {
		post_receive(round, 0);
		for (int i = 0; i < 15; i++) {
			struct work request = work(IBV_WR_RDMA_WRITE, 32 * i, 8 + i);

			words(&a)[4 * i] = round;
			request.wr.send_flags = i % 2 ? IBV_SEND_INLINE : 0;
			if (i == 14) {
				request.wr.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
				request.wr.send_flags = IBV_SEND_SIGNALED;
			}
			post(request);
		}
		assert_int_equal(next_completion(&a).wr_id, 32 * 14);
		assert_int_equal(next_completion(&b).wr_id, round);
		for (int i = 0; i < 15; i++)
			assert_int_equal(words(&b)[4 * i], round);
	}
}

/* Nothing lands, the next request is flushed, and both QPs know. */
static void expect_refusal(struct work request, enum ibv_wc_status status)
{
	bool remote = status >= IBV_WC_REM_INV_REQ_ERR;
	struct ibv_wc wc;

	control("stall");
	post(request);
	post(work(IBV_WR_RDMA_WRITE, 512, 8));
	control("clear");
	wc = next_completion(&a);
	assert_int_equal(wc.status, status);
	assert_int_equal(wc.wr_id, request.wr.wr_id);
	expect_status(&a, IBV_WC_WR_FLUSH_ERR);
	assert_true(is_zero(b.buffer, BUFFER) && !memchr(a.buffer, 0, BUFFER));
	assert_int_equal(state_of(&a), IBV_QPS_ERR);
	assert_int_equal(state_of(&b), remote ? IBV_QPS_ERR : IBV_QPS_RTS);
	if (remote)
		expect_event(&b, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR
								 : IBV_EVENT_QP_REQ_ERR);
	start_again();
}

static uint32_t key(const struct end *end, struct ibv_pd *pd, size_t offset, size_t length,
		    int access)
{
	struct ibv_mr *mr = (ibv_reg_mr)(pd, end->buffer + offset, length, access);

	assert_non_null(mr);
	return mr->rkey;
}

/* Keys that do not cover bytes 64 to 127. */
#define WRONG_KEYS 5
static uint32_t wrong_key(struct end *end, int which)
{
	struct ibv_mr *mr;
	uint32_t stale;

	switch (which) {
	case 0:
		return end->mr->rkey ^ 1;
	case 1:
		return key(end, ibv_alloc_pd(end->context), 0, BUFFER, ALL_ACCESS);
	case 2:
		return key(end, end->pd, 65, 100, ALL_ACCESS);
	case 3:
		return key(end, end->pd, 0, 127, ALL_ACCESS);
	default:
		assert_non_null(mr = ibv_reg_mr(end->pd, end->buffer, BUFFER, ALL_ACCESS));
		stale = mr->rkey;
		assert_int_equal(ibv_dereg_mr(mr), 0);
		return stale;
	}
}

TEST(keys_and_bounds_are_checked_at_both_ends)
{
	struct work request;

	for (int i = 0; i < 2 * WRONG_KEYS; i++) {
		enum ibv_wr_opcode opcode = i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;

		connect_ends();
		request = work(opcode, 64, 64);
		request.sge.lkey = wrong_key(&a, i / 2);
		expect_refusal(request, IBV_WC_LOC_PROT_ERR);
		connect_ends();
		request = work(opcode, 64, 64);
		request.wr.wr.rdma.rkey = wrong_key(&b, i / 2);
		expect_refusal(request, IBV_WC_REM_ACCESS_ERR);
	}
	connect_ends();
	request = work(IBV_WR_RDMA_WRITE, 64, 64);
	request.sge.lkey = key(&a, a.pd, 64, 64, 0);
	request.wr.wr.rdma.rkey = key(&b, b.pd, 64, 64, ALL_ACCESS);
	post(request);
	expect_status(&a, IBV_WC_SUCCESS);
}

TEST(access_flags_of_the_mr_and_of_the_qp_are_checked)
{
	static const struct {
		enum ibv_wr_opcode opcode;
		int flag;
	} needs[] = { { IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE },
		      { IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ },
		      { IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC } };
	struct work read;

	for (size_t i = 0; i < COUNT_OF(needs); i++) {
		connect_ends();
		b.rkey = key(&b, b.pd, 0, BUFFER, ALL_ACCESS & ~needs[i].flag);
		expect_refusal(work(needs[i].opcode, 0, 8), IBV_WC_REM_ACCESS_ERR);
		b.attr.qp_access_flags &= ~needs[i].flag;
		connect_ends();
		expect_refusal(work(needs[i].opcode, 0, 8), IBV_WC_REM_ACCESS_ERR);
	}
	connect_ends();
	read = work(IBV_WR_RDMA_READ, 0, 8);
	read.sge.lkey = key(&a, a.pd, 0, BUFFER, 0);
	expect_refusal(read, IBV_WC_LOC_PROT_ERR);
}

TEST(requests_that_the_responder_cannot_take_are_invalid)
{
	struct work request;

	connect_ends();
	expect_refusal(work(IBV_WR_ATOMIC_FETCH_AND_ADD, 4, 8), IBV_WC_REM_INV_REQ_ERR);
	b.attr.path_mtu = IBV_MTU_512;
	connect_ends();
	expect_refusal(work(IBV_WR_RDMA_WRITE, 0, 513), IBV_WC_REM_INV_REQ_ERR);
	b.attr.max_dest_rd_atomic = 0;
	connect_ends();
	expect_refusal(work(IBV_WR_RDMA_READ, 0, 8), IBV_WC_REM_INV_REQ_ERR);

	connect_ends();
	post_receive(0, 99);
	post(work(IBV_WR_SEND, 0, 100));
	expect_status(&b, IBV_WC_LOC_LEN_ERR);
	expect_status(&a, IBV_WC_REM_INV_REQ_ERR);
	start_again();
	connect_ends();
	post_receive(BUFFER - 99, 100);
	post(work(IBV_WR_SEND, 0, 100));
	expect_status(&b, IBV_WC_LOC_PROT_ERR);
	expect_status(&a, IBV_WC_REM_OP_ERR);

	/* ionic takes 2 GiB, and its provider refuses more by itself. */
	start_again();
	connect_ends();
	request = work(IBV_WR_RDMA_WRITE, 0, (1 << 30) + 1);
	if (!is_vendor("ionic"))
		expect_refusal(request, IBV_WC_LOC_LEN_ERR);
}

/* A real MR would pin the pages, and hide the mistake. */
TEST(memory_that_went_away_under_its_mr_is_an_error)
{
	connect_ends();
	assert_int_equal(mprotect(b.buffer, PAGE, PROT_NONE), 0);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_status(&a, IBV_WC_REM_OP_ERR);
	start_again();
	connect_ends();
	assert_int_equal(mprotect(a.buffer, PAGE, PROT_NONE), 0);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_status(&a, IBV_WC_LOC_PROT_ERR);
}

TEST(a_send_waits_for_a_receive_as_long_as_rnr_retry_says)
{
	connect_ends();
	post(work(IBV_WR_SEND, 0, 8));
	expect_silence(&a);
	post_receive(0, 8);
	expect_status(&a, IBV_WC_SUCCESS);
	start_again();
	a.attr.rnr_retry = 6;
	connect_ends();
	post(work(IBV_WR_RDMA_WRITE_WITH_IMM, 0, 8));
	expect_status(&a, IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST(the_error_state_flushes_and_nothing_lands_after_it)
{
	connect_ends();
	control("delay=%d", 20 * A_WHILE_US);
	post_receive(7, 8);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	assert_int_equal(move_qp(&a, IBV_QPS_ERR, IBV_QP_STATE), 0);
	expect_status(&a, IBV_WC_WR_FLUSH_ERR);
	control("delay=0");
	expect_silence(&a);
	assert_true(is_zero(b.buffer, 8));
	assert_int_equal(move_qp(&b, IBV_QPS_ERR, IBV_QP_STATE), 0);
	expect_status(&b, IBV_WC_WR_FLUSH_ERR);

	assert_int_equal(move_qp(&a, IBV_QPS_RESET, IBV_QP_STATE), 0);
	assert_int_equal(move_qp(&b, IBV_QPS_RESET, IBV_QP_STATE), 0);
	connect_ends();
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_status(&a, IBV_WC_SUCCESS);
	assert_memory_equal(a.buffer, b.buffer, 8);
}

/* The model writes with process_vm_writev(), which promises nothing about this. */
TEST(an_aligned_word_does_not_tear)
{
	volatile uint64_t *word = words(&b);

	connect_ends();
	for (int round = 0; round < 300; round++) {
		uint64_t before = *word, seen;

		words(&a)[0] = ~before;
		post(work(IBV_WR_RDMA_WRITE, 0, 8));
		for (int64_t end = now_ns() + SECOND / 1000;
		     (seen = *word) == before && now_ns() < end;)
			continue;
		assert_true(seen == before || seen == ~before);
		expect_status(&a, IBV_WC_SUCCESS);
	}
}

int run_request_tests(void)
{
	const struct CMUnitTest requests[] = {
		ROW(writes_and_reads_move_their_bytes_and_no_others),
		ROW(sges_are_gathered_and_scattered_in_order),
		ROW(inline_data_is_taken_at_the_post_and_other_data_late),
		ROW(sends_and_immediates_complete_a_receive),
		ROW(atomics_return_the_old_value),
		ROW(a_request_with_no_bytes_needs_no_key),
		ROW(rings_and_counters_wrap),
		ROW(keys_and_bounds_are_checked_at_both_ends),
		ROW(access_flags_of_the_mr_and_of_the_qp_are_checked),
		ROW(requests_that_the_responder_cannot_take_are_invalid),
		ROW(memory_that_went_away_under_its_mr_is_an_error),
		ROW(a_send_waits_for_a_receive_as_long_as_rnr_retry_says),
		ROW(the_error_state_flushes_and_nothing_lands_after_it),
		ROW(an_aligned_word_does_not_tear),
	};

	return cmocka_run_group_tests(requests, NULL, NULL);
}
