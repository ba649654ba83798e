/*
 * usage: ibgda_formats [SEED], under tests/providers/run mlx5
 *
 * libmlx5 judges our formats. It posts random requests to a QP that IBGDA's own code has created.
 * Each WQE and doorbell record must equal the kernels', and each CQE read as in ibv_poll_cq().
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "bench/ep/reference.h"
#include "kernels/comm/mlx5.h"
#include "runtime/ibgda/driver.h"
#include "runtime/net/path.h"

#include <cmocka.h>

#define DEPTH 16
#define BYTES 4096
/* Past the NIC's 16-bit counter. */
#define REQUESTS 70000

static uint64_t seed = 1;

struct rig {
	struct mori_net_device *device;
	struct mori_mlx5 mlx5;
	struct mori_queue_memory memory;
	struct mori_mlx5_qp qp;
	struct mori_net_mr *mr;
	uint32_t ticket;
	_Alignas(64) char bytes[2 * BYTES];
};

static int open_rig(void **state)
{
	struct rig *rig = *state = aligned_alloc(_Alignof(struct rig), sizeof(*rig));
	struct mori_net_mr_config mr = { rig->bytes, sizeof(rig->bytes), .readable = true,
					 .atomics = true };
	struct mori_net_path path;
	struct mori_topo topo;

	*rig = (struct rig){ .ticket = MORI_IBGDA_FIRST_TICKET };
	rig->memory.size = 2 * mori_mlx5_queue_bytes(DEPTH);
	rig->memory.start = mmap(NULL, rig->memory.size, PROT_READ | PROT_WRITE,
				 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	assert_int_equal(mori_topo_read(&(struct mori_topo_config){ "" }, &topo), 0);
	assert_true(topo.nic_count > 0);
	assert_int_equal(mori_net_read_path(&path), 0);
	assert_int_equal(mori_net_open_verbs(&topo.nics[0], &path, &rig->device), 0);
	mori_topo_free(&topo);
	assert_int_equal(mori_mlx5_open(&rig->mlx5, rig->device), 0);
	assert_int_equal(mori_mlx5_qp_create(&rig->mlx5, DEPTH, &rig->memory, &rig->qp), 0);
	assert_int_equal(mori_net_qp_connect(rig->qp.net, &rig->qp.net->address), 0);
	return mori_net_mr_try(rig->device, &mr, &rig->mr);
}

static int close_rig(void **state)
{
	struct rig *rig = *state;

	mori_mlx5_qp_destroy(&rig->qp);
	mori_net_mr_deregister(rig->mr);
	mori_mlx5_close(&rig->mlx5);
	mori_net_close(rig->device);
	munmap(rig->memory.start, rig->memory.size);
	free(rig);
	return 0;
}

static uint64_t draw(void)
{
	return seed = mori_ep_mix(seed, 1);
}

static struct mori_wr draw_request(const struct rig *rig)
{
	struct mori_wr wr = { draw() % 5, draw() % 2, rig->mr->lkey, rig->mr->rkey, 8 };
	uint64_t alignment = wr.op >= MORI_WR_FETCH_ADD ? 8 : 1;

	if (wr.op == MORI_WR_WRITE_INLINE)
		wr.bytes = 1 + draw() % 8;
	if (wr.op == MORI_WR_WRITE || wr.op == MORI_WR_READ)
		wr.bytes = wr.op == MORI_WR_READ && draw() % 2 ? 0 : 1 + draw() % (BYTES / 2);
	wr.local = (uintptr_t)rig->bytes + draw() % (BYTES / 2) / alignment * alignment;
	wr.remote = (uintptr_t)rig->bytes + BYTES + draw() % (BYTES / 2) / alignment * alignment;
	wr.value = draw() >> (wr.op == MORI_WR_WRITE_INLINE ? 64 - 8 * wr.bytes : 0);
	wr.expected = wr.op == MORI_WR_COMPARE_SWAP ? draw() : 0;
	return wr;
}

static void post_send(struct rig *rig, struct mori_wr ours)
{
	static const enum ibv_wr_opcode opcodes[] = {
		[MORI_WR_WRITE] = IBV_WR_RDMA_WRITE,
		[MORI_WR_WRITE_INLINE] = IBV_WR_RDMA_WRITE,
		[MORI_WR_READ] = IBV_WR_RDMA_READ,
		[MORI_WR_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
		[MORI_WR_COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
	};
	bool is_inline = ours.op == MORI_WR_WRITE_INLINE, swaps = ours.op == MORI_WR_COMPARE_SWAP;
	struct ibv_sge sge = { is_inline ? (uintptr_t)&ours.value : ours.local, ours.bytes,
			       ours.lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = rig->ticket,
		.sg_list = &sge,
		.num_sge = !!ours.bytes,
		.opcode = opcodes[ours.op],
		.send_flags = IBV_SEND_SIGNALED | (ours.fenced ? IBV_SEND_FENCE : 0) |
			      (is_inline ? IBV_SEND_INLINE : 0),
		.wr.rdma = { ours.remote, ours.rkey },
	};

	if (ours.op >= MORI_WR_FETCH_ADD) {
		wr.wr.atomic.compare_add = swaps ? ours.expected : ours.value;
		wr.wr.atomic.swap = ours.value;
		wr.wr.atomic.rkey = ours.rkey;
	}
	assert_int_equal(ibv_post_send(rig->qp.ibv, &wr, &bad), 0);
	rig->ticket++;
}

static bool kernels_see(const struct rig *rig, uint32_t ticket, uint32_t outcome)
{
	return mori_mlx5_cqe_is(
		__atomic_load_n(mori_mlx5_cqe_end(&rig->qp.queue, ticket), __ATOMIC_ACQUIRE), DEPTH,
		ticket, outcome);
}

/* The kernels' reading may lag libmlx5's in neither direction. */
static enum ibv_wc_status complete(const struct rig *rig, uint32_t ticket)
{
	int64_t deadline = mori_deadline_in(30);
	struct ibv_wc wc;

	for (;;) {
		bool seen = kernels_see(rig, ticket, MORI_MLX5_CQE_SUCCESS) ||
			    kernels_see(rig, ticket, MORI_MLX5_CQE_ERROR);

		if (ibv_poll_cq(rig->qp.cq, 1, &wc))
			break;
		assert_false(seen || mori_deadline_passed(deadline));
		sched_yield();
	}
	assert_int_equal(wc.wr_id, ticket);
	assert_int_equal(kernels_see(rig, ticket, MORI_MLX5_CQE_SUCCESS), !wc.status);
	assert_int_equal(kernels_see(rig, ticket, MORI_MLX5_CQE_ERROR), !!wc.status);
	assert_false(kernels_see(rig, ticket + DEPTH, MORI_MLX5_CQE_SUCCESS));
	return wc.status;
}

static void post_and_compare(struct rig *rig)
{
	_Alignas(64) char wqes[DEPTH * MORI_MLX5_ENTRY_BYTES];
	struct mori_ibgda_queue ours = rig->qp.queue;
	char *theirs = mori_mlx5_entry(ours.wqes, DEPTH, rig->ticket);
	char *mine = mori_mlx5_entry(ours.wqes = wqes, DEPTH, rig->ticket);
	struct mori_wr wr = draw_request(rig);
	uint64_t head;

	/* Both leave what a request does not use as it was. */
	memset(theirs, 0, MORI_MLX5_ENTRY_BYTES);
	memset(mine, 0, MORI_MLX5_ENTRY_BYTES);
	head = mori_mlx5_write_wqe(&ours, rig->ticket, wr);
	post_send(rig, wr);
	assert_memory_equal(mine, theirs, MORI_MLX5_ENTRY_BYTES);
	assert_int_equal(mori_mlx5_record(rig->ticket), *rig->qp.queue.record);
	assert_memory_equal(&head, theirs, sizeof(head));
	assert_ptr_equal(mori_mlx5_last_wqe(&rig->qp.queue, rig->ticket), theirs);
}

static void requests_and_completions_are_libmlx5s(void **state)
{
	struct rig *rig = *state;

	assert_int_equal(mori_mlx5_poll(&rig->qp.queue, 0), 0);
	while (rig->ticket - MORI_IBGDA_FIRST_TICKET < REQUESTS) {
		uint32_t first = rig->ticket;

		for (uint32_t count = DEPTH - draw() % 4; count; count--)
			post_and_compare(rig);
		for (uint32_t ticket = first; ticket != rig->ticket; ticket++)
			assert_int_equal(complete(rig, ticket), IBV_WC_SUCCESS);
		assert_int_equal(mori_mlx5_submitted(&rig->qp.queue), (uint16_t)rig->ticket);
		assert_int_equal(mori_mlx5_poll(&rig->qp.queue, rig->ticket), 0);
	}
}

static void the_first_error_has_libmlx5s_status(void **state)
{
	static const enum ibv_wc_status statuses[] = {
		IBV_WC_LOC_LEN_ERR,  IBV_WC_LOC_QP_OP_ERR,   IBV_WC_LOC_PROT_ERR,
		IBV_WC_BAD_RESP_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_ACCESS_ERR,
		IBV_WC_REM_OP_ERR,   IBV_WC_RETRY_EXC_ERR,
	};

	for (size_t i = 0; i < ARRAY_SIZE(statuses); i++) {
		char command[64];
		struct rig *rig;

		assert_int_equal(open_rig(state), 0);
		rig = *state;
		snprintf(command, sizeof(command), "\"$PROVIDERS_CONTROL\" error=%d", statuses[i]);
		assert_int_equal(system(command), 0); /* NOLINT(cert-env33-c) */
		for (int posted = 0; posted < 3; posted++)
			post_send(rig, draw_request(rig));
		assert_int_equal(complete(rig, rig->ticket - 3), statuses[i]);
		assert_int_equal(complete(rig, rig->ticket - 2), IBV_WC_WR_FLUSH_ERR);
		assert_int_equal(complete(rig, rig->ticket - 1), IBV_WC_WR_FLUSH_ERR);
		assert_int_equal(mori_mlx5_poll(&rig->qp.queue, rig->ticket), statuses[i]);
		close_rig(state);
	}
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(requests_and_completions_are_libmlx5s, open_rig,
						close_rig),
		cmocka_unit_test(the_first_error_has_libmlx5s_status),
	};

	if (argc > 1)
		seed = strtoull(argv[1], NULL, 0);
	cmocka_set_message_output(CM_OUTPUT_TAP);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
