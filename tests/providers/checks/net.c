/* mori's own verbs transport, where a provider does what no job shows every time. */
#include "runtime/net/net.h"

#include "checks.h"

#define RECEIVES 100

static struct mori_net_completion next_of(struct mori_net_cq *cq)
{
	int64_t deadline = now_ns() + 20 * SECOND;
	struct mori_net_completion completion;
	int count;

	while (!(count = mori_net_poll(cq, &completion, 1)) && now_ns() < deadline)
		usleep(10);
	assert_int_equal(count, 1);
	return completion;
}

/* A poll that fails costs the proxy all of its peers, and not only the one behind this QP. */
TEST(a_failed_qp_whose_receives_were_posted_again_does_not_fail_the_cq)
{
	const struct mori_net_qp_config config = { .depth = 4, .receives = RECEIVES };
	struct mori_net_completion completions[32];
	struct mori_net_device *device;
	struct mori_net_cq *cqs[2];
	struct mori_net_qp *qps[2];
	struct mori_net_mr *mr;
	struct mori_net_wr wr;
	struct mori_topo topo;

	assert_int_equal(mori_topo_read(&(struct mori_topo_config){ "" }, &topo), 0);
	assert_int_equal(
		mori_net_open_verbs(topo.nics, &(struct mori_net_path){ .gid_index = -1 }, &device),
		0);
	assert_int_equal(mori_net_mr_register(device, a.buffer, PAGE, &mr), 0);
	for (int i = 0; i < 2; i++) {
		assert_int_equal(mori_net_cq_create(device, 4 * RECEIVES, &cqs[i]), 0);
		assert_int_equal(mori_net_qp_create_with(cqs[i], &config, &qps[i]), 0);
	}
	for (int i = 0; i < 2; i++)
		assert_int_equal(mori_net_qp_connect(qps[i], &qps[!i]->address), 0);
	assert_int_equal(mori_net_post_recv(qps[1], 0, RECEIVES), 0);
	wr = (struct mori_net_wr){ a.buffer, mr,   (uintptr_t)a.buffer + 8, mr->rkey,
				   8,	     true, .immediate = 1 };
	for (int i = 0; i < RECEIVES; i++) {
		assert_int_equal(mori_net_post_send(qps[0], &wr, 1), 0);
		assert_true(!next_of(cqs[0]).err && next_of(cqs[1]).immediate == 1);
		assert_int_equal(mori_net_post_recv(qps[1], 0, 1), 0);
	}
	wr.rkey ^= 1;
	assert_int_equal(mori_net_post_send(qps[0], &wr, 1), 0);
	assert_int_equal(next_of(cqs[0]).err, -EIO);
	for (int i = 0; i < 5; i++)
		assert_true(mori_net_poll(cqs[1], completions, COUNT_OF(completions)) >= 0);
	/* The QP's failure still shows, at its next request if not before. */
	wr.rkey ^= 1;
	assert_true(mori_net_post_send(qps[1], &wr, 1) || next_of(cqs[1]).err);
	for (int i = 0; i < 2; i++) {
		mori_net_qp_destroy(qps[i]);
		mori_net_cq_destroy(cqs[i]);
	}
	mori_net_mr_deregister(mr);
	mori_net_close(device);
	mori_topo_free(&topo);
}

int run_net_tests(void)
{
	const struct CMUnitTest net[] = {
		ROW(a_failed_qp_whose_receives_were_posted_again_does_not_fail_the_cq),
	};

	return cmocka_run_group_tests(net, NULL, NULL);
}
