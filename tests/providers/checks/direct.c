/* mlx5's queues driven without ibv_post_send(), as a GPU's kernel drives them. */
#include <infiniband/mlx5dv.h>

#include "checks.h"

#define RING 16
#define INDEX_MASK 0xffff

struct write_wqe {
	struct mlx5_wqe_ctrl_seg control;
	struct mlx5_wqe_raddr_seg remote;
	struct mlx5_wqe_data_seg data;
};

static struct mlx5dv_qp qp;
static struct mlx5dv_cq cq;
static uint32_t posted, polled;
static int allocations;

static void *allocate(struct ibv_pd *pd, void *context, size_t size, size_t alignment,
		      uint64_t type)
{
	void *memory = aligned_alloc(alignment, (size + alignment - 1) / alignment * alignment);

	(void)pd, (void)context, (void)type;
	allocations++;
	return memory ? memset(memory, 0, size) : NULL;
}

static void release(struct ibv_pd *pd, void *context, void *memory, uint64_t type)
{
	(void)pd, (void)context, (void)type;
	free(memory);
}

static void make_queues(uint32_t cqes, uint32_t cq_flags)
{
	struct ibv_parent_domain_init_attr parent = {
		.pd = a.pd,
		.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
		.alloc = allocate,
		.free = release
	};
	struct ibv_pd *pd = ibv_alloc_parent_domain(a.context, &parent);
	struct ibv_cq_init_attr_ex cq_attr = { .cqe = cqes - 1,
					       .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD |
							    IBV_CQ_INIT_ATTR_MASK_FLAGS,
					       .flags = cq_flags,
					       .parent_domain = pd };
	struct ibv_qp_init_attr_ex qp_attr = { .qp_type = IBV_QPT_RC,
					       .cap = { RING, 0, 1 },
					       .comp_mask = IBV_QP_INIT_ATTR_PD |
							    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
					       .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
					       .pd = pd };
	struct mlx5dv_obj objects = { .qp.out = &qp, .cq.out = &cq };

	allocations = posted = polled = 0;
	assert_non_null(a.cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(a.context, &cq_attr)));
	objects.cq.in = qp_attr.send_cq = qp_attr.recv_cq = a.cq;
	assert_non_null(objects.qp.in = a.qp = ibv_create_qp_ex(a.context, &qp_attr));
	a.qpn = a.qp->qp_num;
	assert_int_equal(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ), 0);
	assert_true(allocations == 4 && qp.sq.wqe_cnt == RING && cq.cqe_cnt == cqes);
}

static void start(uint32_t cqes, uint32_t cq_flags)
{
	make_queues(cqes, cq_flags);
	connect_ends();
}

/* A signaled write of the first word. */
static struct write_wqe *add_wqe(void)
{
	struct write_wqe *wqe = (void *)((char *)qp.sq.buf + posted % RING * qp.sq.stride);

	*wqe = (struct write_wqe){ .remote = { htobe64((uintptr_t)b.buffer), htobe32(b.rkey) } };
	mlx5dv_set_ctrl_seg(&wqe->control, posted++ & INDEX_MASK, MLX5_OPCODE_RDMA_WRITE, 0, a.qpn,
			    MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
	mlx5dv_set_data_seg(&wqe->data, 8, a.mr->lkey, (uintptr_t)a.buffer);
	return wqe;
}

static void write_record(void)
{
	__atomic_store_n(&qp.dbrec[MLX5_SND_DBR], htobe32(posted & INDEX_MASK), __ATOMIC_RELEASE);
}

static void write_register(uint32_t qpn)
{
	__atomic_store_n((uint64_t *)qp.bf.reg,
			 htobe64((uint64_t)((posted - 1) & INDEX_MASK) << 40 | qpn << 8),
			 __ATOMIC_RELEASE);
}

static void ring(void)
{
	write_record();
	write_register(a.qpn);
}

/* The syndrome of the CQE for the WQE at @index, which is 0 for success; -1 if none comes. */
static int wait_for(uint32_t index, int64_t span)
{
	struct mlx5_err_cqe *cqe = (struct mlx5_err_cqe *)cq.buf + index % cq.cqe_cnt;

	for (int64_t end = now_ns() + span; now_ns() < end; usleep(20)) {
		uint8_t owner = __atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE);

		if (owner >> 4 != MLX5_CQE_INVALID && (owner & 1) == (index / cq.cqe_cnt & 1) &&
		    be16toh(cqe->wqe_counter) == (index & INDEX_MASK))
			return owner >> 4 == MLX5_CQE_REQ ? 0 : cqe->syndrome;
	}
	return -1;
}

static int next_syndrome(void)
{
	return wait_for(polled++, 20 * SECOND);
}

TEST(work_starts_only_when_both_the_record_and_the_register_are_written)
{
	start(RING, 0);
	add_wqe();
	write_register(a.qpn);
	assert_int_equal(wait_for(0, A_WHILE_US * 1000), -1);
	/* A command makes the model take the doorbell, which it might otherwise see late. */
	state_of(&a);
	write_record();
	assert_int_equal(wait_for(0, A_WHILE_US * 1000), -1);
	write_register(b.qpn);
	assert_int_equal(wait_for(0, A_WHILE_US * 1000), -1);
	assert_true(is_zero(b.buffer, 8));
	write_register(a.qpn);
	assert_int_equal(next_syndrome(), 0);
	assert_memory_equal(a.buffer, b.buffer, 8);
}

TEST(a_nop_completes_and_moves_nothing)
{
	start(RING, 0);
	mlx5dv_set_ctrl_seg(&add_wqe()->control, 0, MLX5_OPCODE_NOP, 0, a.qpn,
			    MLX5_WQE_CTRL_CQ_UPDATE, 1, 0, 0);
	ring();
	assert_int_equal(next_syndrome(), 0);
	assert_true(is_zero(b.buffer, 8));
}

TEST(a_malformed_wqe_is_an_error)
{
	/* Bits to flip in a WQE's words, as the NIC reads them. */
	static const struct {
		int word;
		uint32_t bits, syndrome;
	} flaws[] = {
		{ 0, 1 << 8, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR }, /* the index */
		{ 0, 0x77, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR },	  /* the opcode */
		{ 1, 1 << 8, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR }, /* the QP number */
		{ 1, 3 ^ 0, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR },  /* no size */
		{ 1, 3 ^ 1, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR },  /* no room for the address */
		{ 1, 3 ^ 5, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR },  /* more than was posted */
		{ 8, MLX5_INLINE_SEG | 5, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR }, /* 13 bytes in 12 */
		{ 8, 8, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR }, /* a count of 0, which is 2 GiB */
	};

	for (size_t i = 0; i < COUNT_OF(flaws); i++) {
		start(RING, 0);
		((uint32_t *)(void *)add_wqe())[flaws[i].word] ^= htobe32(flaws[i].bits);
		ring();
		assert_int_equal(next_syndrome(), flaws[i].syndrome);
		add_wqe();
		ring();
		assert_int_equal(next_syndrome(), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
		assert_true(is_zero(b.buffer, 8));
		start_again();
	}
}

TEST(a_wqe_may_not_be_reused_before_a_cqe_covers_it)
{
	start(RING, 0);
	for (int i = 0; i < RING; i++)
		add_wqe()->control.fm_ce_se = 0;
	ring();
	assert_int_equal(state_of(&a), IBV_QPS_RTS);
	add_wqe();
	ring();
	expect_event(&a, IBV_EVENT_QP_FATAL);
}

TEST(a_doorbell_before_rts_is_an_error)
{
	make_queues(RING, 0);
	bring_up(&a, &b, IBV_QPS_RTR);
	add_wqe();
	ring();
	expect_event(&a, IBV_EVENT_QP_FATAL);
}

static void complete_one_by_one(int count, bool tells)
{
	for (int i = 0; i < count; i++) {
		add_wqe();
		ring();
		assert_int_equal(next_syndrome(), 0);
		if (tells)
			__atomic_store_n(cq.dbrec, htobe32(polled), __ATOMIC_RELEASE);
	}
}

TEST(the_cq_is_overrun_unless_its_record_moves_or_overruns_are_ignored)
{
	start(4, 0);
	complete_one_by_one(10, true);
	complete_one_by_one(4, false);
	add_wqe();
	ring();
	expect_event(&a, IBV_EVENT_CQ_ERR);
	start_again();
	start(4, IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
	complete_one_by_one(10, false);
}

TEST(with_sq_sig_all_a_short_response_comes_in_the_cqe)
{
	struct ibv_qp_init_attr attr = { .send_cq = a.cq,
					 .recv_cq = a.cq,
					 .qp_type = IBV_QPT_RC,
					 .cap = { RING, 0, 1 },
					 .sq_sig_all = 1 };
	struct mlx5dv_obj objects = { .cq = { a.cq, &cq } };

	assert_non_null(a.qp = ibv_create_qp(a.pd, &attr));
	a.qpn = a.qp->qp_num;
	assert_int_equal(mlx5dv_init_obj(&objects, MLX5DV_OBJ_CQ), 0);
	connect_ends();
	post(work(IBV_WR_RDMA_READ, 0, 32));
	assert_int_equal(wait_for(0, 20 * SECOND), 0);
	assert_null(memchr(a.buffer, 0, 32));
	expect_status(&a, IBV_WC_SUCCESS);
	assert_true(is_zero(a.buffer, 32));
}

TEST(hundreds_of_qps_share_the_registers_and_no_doorbell_is_lost)
{
	static struct {
		struct mlx5dv_qp qp;
		struct mlx5dv_cq cq;
		uint32_t qpn;
	} all[200];

	for (size_t i = 0; i < COUNT_OF(all); i++) {
		b.qp = NULL;
		make_qp(&b, b.pd, 1);
		start(RING, 0);
		add_wqe();
		all[i].qp = qp;
		all[i].cq = cq;
		all[i].qpn = a.qpn;
	}
	for (size_t i = 0; i < COUNT_OF(all); i++) {
		qp = all[i].qp;
		a.qpn = all[i].qpn;
		ring();
	}
	for (size_t i = 0; i < COUNT_OF(all); i++) {
		cq = all[i].cq;
		assert_int_equal(wait_for(0, 20 * SECOND), 0);
	}
}

int run_direct_tests(void)
{
	const struct CMUnitTest direct[] = {
		ROW(work_starts_only_when_both_the_record_and_the_register_are_written),
		ROW(a_nop_completes_and_moves_nothing),
		ROW(a_malformed_wqe_is_an_error),
		ROW(a_wqe_may_not_be_reused_before_a_cqe_covers_it),
		ROW(a_doorbell_before_rts_is_an_error),
		ROW(the_cq_is_overrun_unless_its_record_moves_or_overruns_are_ignored),
		ROW(with_sq_sig_all_a_short_response_comes_in_the_cqe),
		ROW(hundreds_of_qps_share_the_registers_and_no_doorbell_is_lost),
	};

	return cmocka_run_group_tests(direct, NULL, NULL);
}
