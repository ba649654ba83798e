/* What the kernel's side refuses: states, registrations and limits. And events. */
#include <poll.h>
#include <sys/mman.h>

#include "checks.h"

#define GIB (1ULL << 30)

static struct ibv_device_attr limits(void)
{
	struct ibv_device_attr attr;

	assert_int_equal(ibv_query_device(a.context, &attr), 0);
	return attr;
}

TEST(a_qp_takes_only_the_transitions_and_attributes_of_the_specification)
{
	static const int masks[] = { 0, INIT_MASK, RTR_MASK, RTS_MASK };

	aim(&a, &b);
	assert_int_equal(move_qp(&a, IBV_QPS_ERR, IBV_QP_STATE), EINVAL);
	for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
		if (next < IBV_QPS_RTS)
			assert_int_equal(move_qp(&a, next + 1, masks[next + 1]), EINVAL);
		for (int bit = IBV_QP_STATE << 1; bit <= IBV_QP_DEST_QPN; bit <<= 1)
			if (masks[next] & bit)
				assert_int_equal(move_qp(&a, next, masks[next] & ~bit), EINVAL);
		assert_int_equal(move_qp(&a, next, masks[next] | IBV_QP_QKEY), EINVAL);
		assert_int_equal(move_qp(&a, next, masks[next]), 0);
		assert_int_equal(state_of(&a), next);
	}
}

#define REFUSE(state, field, value, err)                                                           \
	do {                                                                                       \
		struct ibv_qp_attr good = a.attr;                                                  \
		a.attr.field = value;                                                              \
		assert_int_equal(move_qp(&a, IBV_QPS_##state, state##_MASK), err);                 \
		a.attr = good;                                                                     \
	} while (0)

TEST(attributes_must_be_in_range_and_the_peer_must_exist)
{
	aim(&a, &b);
	REFUSE(INIT, port_num, 2, EINVAL);
	REFUSE(INIT, pkey_index, 1, EINVAL);
	assert_int_equal(move_qp(&a, IBV_QPS_INIT, INIT_MASK), 0);
	REFUSE(RTR, ah_attr.is_global, 0, EINVAL);
	REFUSE(RTR, ah_attr.grh.sgid_index, 7, EINVAL);
	REFUSE(RTR, ah_attr.grh.dgid.raw[15], 200, ETIMEDOUT);
	REFUSE(RTR, path_mtu, 0, EINVAL);
	REFUSE(RTR, max_dest_rd_atomic, limits().max_qp_rd_atom + 1, EINVAL);
	assert_int_equal(move_qp(&a, IBV_QPS_RTR, RTR_MASK), 0);
	REFUSE(RTS, retry_cnt, 8, EINVAL);
	REFUSE(RTS, timeout, 32, EINVAL);
	/* bnxt_re lowers it without a word. */
	REFUSE(RTS, max_rd_atomic, limits().max_qp_init_rd_atom + 1,
	       is_vendor("bnxt") ? 0 : EINVAL);
}

static void *reserve(size_t size, int protection)
{
	void *memory =
		mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	assert_true(memory != MAP_FAILED);
	return memory;
}

static int refusal(const struct end *end, void *start, size_t length, int access)
{
	struct ibv_mr *mr = (ibv_reg_mr)(end->pd, start, length, access);

	return mr ? ibv_dereg_mr(mr) : errno;
}

TEST(memory_must_be_mapped_with_the_rights_that_are_asked_for)
{
	char *pages = reserve(3 * PAGE, PROT_READ);

	assert_int_equal(refusal(&a, pages, 3 * PAGE, IBV_ACCESS_REMOTE_READ), 0);
	assert_int_equal(refusal(&a, pages, 3 * PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	assert_int_equal(mprotect(pages + PAGE, PAGE, PROT_NONE), 0);
	assert_int_equal(refusal(&a, pages, 3 * PAGE, 0), EFAULT);
	assert_int_equal(munmap(pages + PAGE, PAGE), 0);
	assert_int_equal(refusal(&a, pages, 3 * PAGE, 0), EFAULT);
	assert_int_equal(refusal(&a, a.buffer, PAGE, IBV_ACCESS_REMOTE_WRITE), EINVAL);
}

TEST(a_dmabuf_registers_at_its_iova)
{
	int fd = memfd_create("buffer", 0);
	uint64_t iova = (uintptr_t)b.buffer;
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(b.pd, 0, PAGE, iova, fd, ALL_ACCESS);

	if (!mr && errno == EOPNOTSUPP && is_old_bnxt())
		skip();
	assert_non_null(mr);
	b.rkey = mr ? mr->rkey : 0;
	assert_null(ibv_reg_dmabuf_mr(b.pd, 8, PAGE, iova, fd, ALL_ACCESS));
	assert_null(ibv_reg_dmabuf_mr(b.pd, 0, PAGE, iova, -1, ALL_ACCESS));
	connect_ends();
	post(work(IBV_WR_RDMA_WRITE, 0, PAGE));
	expect_status(&a, IBV_WC_SUCCESS);
	assert_memory_equal(a.buffer, b.buffer, PAGE);
	assert_int_equal(ibv_dereg_mr(mr), 0);
}

TEST(only_ionic_limits_a_region_and_the_pages_of_all_regions)
{
	char *memory = reserve(3 * GIB, PROT_READ | PROT_WRITE);
	int refused = is_vendor("ionic") ? EINVAL : 0;
	struct ibv_mr *first;
	struct end other;

	madvise(memory, 3 * GIB, MADV_NOHUGEPAGE);
	assert_true(refused ? limits().max_mr_size == 2 * GIB : limits().max_mr_size > 256 * GIB);
	assert_int_equal(refusal(&a, memory, 2 * GIB + 1, ALL_ACCESS), refused);
	assert_non_null(first = ibv_reg_mr(a.pd, memory, 2 * GIB, ALL_ACCESS));
	/* The table is the NIC's: another context shares it, and another NIC does not. */
	open_end(&other, 0);
	assert_int_equal(refusal(&other, memory, 2 * GIB - 2 * BUFFER, ALL_ACCESS), 0);
	assert_int_equal(refusal(&other, memory, 2 * GIB - 2 * BUFFER + 1, ALL_ACCESS), refused);
	assert_int_equal(refusal(&b, memory, 2 * GIB, ALL_ACCESS), 0);
	assert_int_equal(ibv_dereg_mr(first), 0);
	assert_int_equal(refusal(&other, memory, 2 * GIB, ALL_ACCESS), 0);
	ibv_close_device(other.context);
	munmap(memory, 3 * GIB);
}

TEST(huge_pages_take_few_entries_of_the_page_table)
{
	const size_t huge = 2 << 20;
	char *memory = reserve(2 * GIB + huge, PROT_READ | PROT_WRITE), mode[64] = "[never]";
	char *start = memory + -(uintptr_t)memory % huge;
	FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "r");

	if (!file || !fgets(mode, sizeof(mode), file) || fclose(file) || strstr(mode, "[never]"))
		skip();
	assert_int_equal(madvise(start, 2 * GIB, MADV_HUGEPAGE), 0);
	for (int i = 0; i < 8; i++)
		assert_non_null(ibv_reg_mr(a.pd, start + PAGE, 2 * GIB - PAGE, ALL_ACCESS));
	munmap(memory, 2 * GIB + huge);
}

TEST(queues_have_the_limits_that_the_card_reports)
{
	struct ibv_qp_init_attr attr = { .send_cq = a.cq,
					 .recv_cq = a.cq,
					 .qp_type = IBV_QPT_RC,
					 .cap = { limits().max_qp_wr, 1, 1, 1 } };
	int pds = 1;

	assert_int_equal(limits().max_qp_wr, is_vendor("mlx5")	 ? 32768
					     : is_vendor("bnxt") ? 4351
								 : 65535);
	/* libmlx5 makes room for the largest WQE, of four blocks, in a ring of max_qp_wr blocks. */
	attr.cap.max_send_wr /= is_vendor("mlx5") ? 4 : 1;
	assert_non_null(ibv_create_qp(a.pd, &attr));
	/* Debian 12's bnxt_re lowers it to the limit. */
	attr.cap.max_send_wr = limits().max_qp_wr + 1;
	assert_true(!ibv_create_qp(a.pd, &attr) || (int)attr.cap.max_send_wr == limits().max_qp_wr);
	attr.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 2 * PAGE };
	assert_null(ibv_create_qp(a.pd, &attr));
	assert_null(ibv_create_cq(a.context, limits().max_cqe + 1, NULL, NULL, 0));
	while (is_vendor("ionic") && pds < 2000 && ibv_alloc_pd(a.context))
		pds++;
	assert_true(!is_vendor("ionic") || pds == limits().max_pd);
}

TEST(an_object_in_use_is_not_destroyed)
{
	assert_int_equal(ibv_destroy_cq(a.cq), EBUSY);
	assert_int_equal(ibv_destroy_qp(a.qp), 0);
	a.qp = NULL;
	assert_int_equal(ibv_dealloc_pd(a.pd), EBUSY);
	assert_int_equal(ibv_dereg_mr(a.mr), 0);
	assert_int_equal(ibv_dealloc_pd(a.pd), 0);
	assert_int_equal(ibv_destroy_cq(a.cq), 0);
}

static bool has_cq_event(int milliseconds)
{
	struct pollfd readable = { a.channel->fd, POLLIN };

	return poll(&readable, 1, milliseconds);
}

/* ionic arms a CQ only at the next poll or post. */
static void arm(void)
{
	struct ibv_wc wc;

	assert_int_equal(ibv_req_notify_cq(a.cq, 0), 0);
	assert_int_equal(ibv_poll_cq(a.cq, 1, &wc), 0);
}

TEST(an_armed_cq_gives_one_event_and_an_unread_one_is_withdrawn)
{
	struct ibv_cq *cq;
	void *context;

	connect_ends();
	arm();
	assert_false(has_cq_event(A_WHILE_US / 1000));
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	assert_true(has_cq_event(20000));
	assert_true(!ibv_get_cq_event(a.channel, &cq, &context) && cq == a.cq);
	ibv_ack_cq_events(cq, 1);
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	expect_status(&a, IBV_WC_SUCCESS);
	expect_status(&a, IBV_WC_SUCCESS);
	assert_false(has_cq_event(A_WHILE_US / 1000));

	arm();
	post(work(IBV_WR_RDMA_WRITE, 0, 8));
	assert_true(has_cq_event(20000));
	assert_int_equal(ibv_destroy_qp(a.qp), 0);
	a.qp = NULL;
	/* This would wait for ever for the event's ack. */
	alarm(20);
	assert_int_equal(ibv_destroy_cq(a.cq), 0);
	alarm(0);
	assert_false(has_cq_event(0));
}

TEST(a_cq_that_is_overrun_fails)
{
	assert_non_null(a.cq = ibv_create_cq(a.context, 4, NULL, NULL, 0));
	make_qp(&a, a.pd, 200);
	connect_ends();
	/* ionic's smallest CQ has 128 entries. Debian 12's bnxt_re posts nothing to a failed QP. */
	control("stall");
	for (int i = 0; i < 200; i++)
		post(work(IBV_WR_RDMA_WRITE, 0, 8));
	control("clear");
	expect_event(&a, IBV_EVENT_CQ_ERR);
	expect_event(&a, IBV_EVENT_QP_FATAL);
}

int run_object_tests(void)
{
	const struct CMUnitTest objects[] = {
		ROW(a_qp_takes_only_the_transitions_and_attributes_of_the_specification),
		ROW(attributes_must_be_in_range_and_the_peer_must_exist),
		ROW(memory_must_be_mapped_with_the_rights_that_are_asked_for),
		ROW(a_dmabuf_registers_at_its_iova),
		ROW(only_ionic_limits_a_region_and_the_pages_of_all_regions),
		ROW(huge_pages_take_few_entries_of_the_page_table),
		ROW(queues_have_the_limits_that_the_card_reports),
		ROW(an_object_in_use_is_not_destroyed),
		ROW(an_armed_cq_gives_one_event_and_an_unread_one_is_withdrawn),
		ROW(a_cq_that_is_overrun_fails),
	};

	return cmocka_run_group_tests(objects, NULL, NULL);
}
