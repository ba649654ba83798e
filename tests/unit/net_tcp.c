/* The TCP transport, with both ends on loopback in one thread. */
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/base/socket.h"
#include "runtime/net/net.h"
#include "tests/unit/unit.h"

#define DEPTH 128
#define SIZE (8 << 20)

struct end {
	struct mori_net_device *device;
	struct mori_net_mr *mr;
	struct mori_net_cq *cq;
	struct mori_net_qp *qp;
	uint8_t *memory;
};

struct pair {
	struct end a, b;
};

static const uint8_t loopback[16] = { [10] = 0xff, 0xff, 127, 0, 0, 1 };

static void open_end(struct end *end)
{
	struct mori_net_qp_config qp = { .depth = DEPTH, .reads = true };

	end->memory = calloc(1, SIZE);
	assert_int_equal(
		mori_net_open_tcp("lo", loopback, &(struct mori_net_path){ 0 }, &end->device), 0);
	assert_int_equal(mori_net_mr_register(end->device, end->memory, SIZE, &end->mr), 0);
	assert_int_equal(mori_net_cq_create(end->device, DEPTH, &end->cq), 0);
	assert_int_equal(mori_net_qp_create_with(end->cq, &qp, &end->qp), 0);
}

static void close_end(struct end *end)
{
	mori_net_qp_destroy(end->qp);
	mori_net_cq_destroy(end->cq);
	mori_net_mr_deregister(end->mr);
	mori_net_close(end->device);
	free(end->memory);
}

static int connect_pair(void **state)
{
	struct pair *pair = *state = calloc(1, sizeof(*pair));

	open_end(&pair->a);
	open_end(&pair->b);
	for (size_t i = 0; i < SIZE; i++)
		pair->a.memory[i] = 1 + i % 251;
	assert_int_equal(mori_net_qp_connect(pair->a.qp, &pair->b.qp->address), 0);
	assert_int_equal(mori_net_qp_connect(pair->b.qp, &pair->a.qp->address), 0);
	return 0;
}

static int close_pair(void **state)
{
	struct pair *pair = *state;

	close_end(&pair->a);
	close_end(&pair->b);
	free(pair);
	return 0;
}

#define PAIR_TEST(name)                                                                            \
	static void name##_body(struct end *a, struct end *b);                                     \
	static void name(void **state)                                                             \
	{                                                                                          \
		name##_body(&((struct pair *)*state)->a, &((struct pair *)*state)->b);             \
	}                                                                                          \
	static void name##_body(struct end *a, struct end *b)
#define ON_A_PAIR(name) cmocka_unit_test_setup_teardown(name, connect_pair, close_pair)

static struct mori_net_wr write_of(struct end *from, struct end *to, size_t offset, size_t size)
{
	return (struct mori_net_wr){ .local = from->memory + offset,
				     .mr = from->mr,
				     .remote_address = (uintptr_t)to->memory + offset,
				     .rkey = to->mr->rkey,
				     .size = size,
				     .signaled = true,
				     .id = offset };
}

static struct mori_net_completion next_completion(struct end *own, struct end *other)
{
	int64_t deadline = mori_deadline_in(20);
	struct mori_net_completion completion;

	while (!mori_net_poll(own->cq, &completion, 1)) {
		mori_net_poll(other->cq, NULL, 0);
		assert_false(mori_deadline_passed(deadline));
	}
	return completion;
}

static int outcome(struct end *from, struct end *to, struct mori_net_wr write)
{
	assert_int_equal(mori_net_post_send(from->qp, &write, 1), 0);
	return next_completion(from, to).err;
}

static void assert_untouched(const uint8_t *memory, size_t size)
{
	for (size_t i = 0; i < size; i++)
		if (memory[i])
			fail_msg("byte %zu was written", i);
}

PAIR_TEST(a_write_larger_than_the_socket_lands_whole)
{
	assert_int_equal(outcome(a, b, write_of(a, b, 1, SIZE - 2)), 0);
	assert_memory_equal(b->memory + 1, a->memory + 1, SIZE - 2);
	assert_untouched(b->memory, 1);
	assert_untouched(b->memory + SIZE - 1, 1);
}

PAIR_TEST(only_signalled_writes_complete_and_they_free_the_qp)
{
	struct mori_net_wr writes[MORI_NET_MAX_POST];
	size_t offset = 0;

	for (int round = 0; round < 10; round++) {
		for (size_t i = 0; i < ARRAY_SIZE(writes); i++) {
			writes[i] = write_of(a, b, offset, i * 131);
			writes[i].signaled = i + 1 == ARRAY_SIZE(writes);
			offset += writes[i].size;
		}
		assert_int_equal(mori_net_post_send(a->qp, writes, ARRAY_SIZE(writes)), 0);
		assert_int_equal(next_completion(a, b).id, writes[ARRAY_SIZE(writes) - 1].id);
		assert_memory_equal(b->memory, a->memory, offset);
	}
}

PAIR_TEST(both_ends_write_at_once)
{
	struct mori_net_wr back = write_of(b, a, SIZE / 2, SIZE / 2);

	assert_int_equal(mori_net_post_send(b->qp, &back, 1), 0);
	assert_int_equal(outcome(a, b, write_of(a, b, 0, SIZE / 2)), 0);
	assert_int_equal(next_completion(b, a).err, 0);
	assert_memory_equal(a->memory, b->memory, SIZE);
	assert_untouched(a->memory + SIZE / 2, SIZE / 2);
}

static void make_readable(struct end *end)
{
	struct mori_net_mr_config config = { end->memory, SIZE, .readable = true };

	mori_net_mr_deregister(end->mr);
	assert_int_equal(mori_net_mr_try(end->device, &config, &end->mr), 0);
}

PAIR_TEST(reads_and_writes_mix_and_complete_in_order)
{
	struct mori_net_wr requests[MORI_NET_MAX_POST];
	size_t size = SIZE / ARRAY_SIZE(requests);

	make_readable(a);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++) {
		requests[i] = write_of(b, a, i * size, size);
		requests[i].opcode = i % 5 > 1 ? MORI_NET_READ : MORI_NET_WRITE;
	}
	assert_int_equal(mori_net_post_send(b->qp, requests, ARRAY_SIZE(requests)), 0);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++) {
		struct mori_net_completion completion = next_completion(b, a);

		assert_int_equal(completion.err, 0);
		assert_int_equal(completion.id, i * size);
		assert_int_equal(b->memory[i * size],
				 mori_net_is_read(&requests[i]) ? 1 + i * size % 251 : 0);
	}
	assert_memory_equal(a->memory, b->memory, SIZE);
}

PAIR_TEST(an_mr_is_not_readable_by_default)
{
	struct mori_net_wr read = write_of(b, a, 0, 64);

	read.opcode = MORI_NET_READ;
	assert_int_not_equal(outcome(b, a, read), 0);
	assert_untouched(b->memory, 64);
}

PAIR_TEST(a_read_whose_end_wraps_round_is_refused)
{
	struct mori_net_wr read = write_of(b, a, 0, 64);

	make_readable(a);
	read.opcode = MORI_NET_READ;
	read.rkey = a->mr->rkey;
	read.remote_address -= 32;
	assert_int_not_equal(outcome(b, a, read), 0);
	assert_untouched(b->memory, 64);
}

PAIR_TEST(a_mr_deregistered_in_the_middle_of_a_write_gets_no_more)
{
	struct mori_net_wr write = write_of(a, b, 0, SIZE);

	assert_int_equal(outcome(a, b, write_of(a, b, 1, 1)), 0);
	assert_int_equal(mori_net_post_send(a->qp, &write, 1), 0);
	while (!b->memory[0])
		mori_net_poll(b->cq, NULL, 0);
	mori_net_mr_deregister(b->mr);
	b->mr = NULL;
	memset(b->memory, 0, SIZE);
	assert_int_not_equal(next_completion(a, b).err, 0);
	assert_untouched(b->memory, SIZE);
}

PAIR_TEST(a_sleeper_is_woken_by_a_completion_and_not_before)
{
	struct mori_net_wr write = write_of(a, b, 0, 64);

	assert_int_equal(outcome(a, b, write), 0);
	assert_int_equal(mori_net_post_send(a->qp, &write, 1), 0);
	assert_int_equal(mori_net_arm(a->cq), 0);
	assert_int_equal(mori_fd_wait(a->cq->wait_fd, POLLIN, mori_deadline_in(0.02)), -ETIMEDOUT);
	mori_net_poll(b->cq, NULL, 0);
	assert_int_equal(mori_fd_wait(a->cq->wait_fd, POLLIN, mori_deadline_in(20)), 0);
}

PAIR_TEST(a_full_qp_refuses_more)
{
	struct mori_net_wr write = write_of(a, b, 0, 1);

	for (int i = 0; i < DEPTH; i++)
		assert_int_equal(mori_net_post_send(a->qp, &write, 1), 0);
	assert_int_equal(mori_net_post_send(a->qp, &write, 1), -ENOSPC);
}

PAIR_TEST(a_wrong_key_writes_nothing)
{
	struct mori_net_wr write = write_of(a, b, 0, 64);

	write.rkey ^= 1;
	assert_int_not_equal(outcome(a, b, write), 0);
	assert_untouched(b->memory, 64);
}

PAIR_TEST(a_write_past_the_end_writes_nothing)
{
	struct mori_net_wr write = write_of(a, b, SIZE - 64, 64);

	write.remote_address++;
	assert_int_not_equal(outcome(a, b, write), 0);
	assert_untouched(b->memory + SIZE - 64, 64);
}

PAIR_TEST(a_deregistered_mr_is_not_written)
{
	struct mori_net_wr write = write_of(a, b, 0, 64);

	mori_net_mr_deregister(b->mr);
	b->mr = NULL;
	assert_int_not_equal(outcome(a, b, write), 0);
	assert_untouched(b->memory, 64);
}

PAIR_TEST(work_fails_with_a_reason_once_the_other_end_has_gone)
{
	struct mori_net_wr write = write_of(a, b, 0, 64);
	struct mori_net_completion completion;

	assert_int_equal(outcome(a, b, write), 0);
	mori_net_qp_destroy(b->qp);
	b->qp = NULL;
	assert_int_equal(mori_net_post_send(a->qp, &write, 1), 0);
	completion = next_completion(a, b);
	assert_int_equal(completion.err, -ECONNRESET);
	assert_contains(completion.reason, "closed");
}

PAIR_TEST(hundreds_of_qps_share_a_completion_qp)
{
	struct end from[300], to[ARRAY_SIZE(from)];

	for (size_t i = 0; i < ARRAY_SIZE(from); i++) {
		from[i] = *a;
		to[i] = *b;
		assert_int_equal(mori_net_qp_create(a->cq, 1, &from[i].qp), 0);
		assert_int_equal(mori_net_qp_create(b->cq, 1, &to[i].qp), 0);
		assert_int_equal(mori_net_qp_connect(from[i].qp, &to[i].qp->address), 0);
		assert_int_equal(mori_net_qp_connect(to[i].qp, &from[i].qp->address), 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(from); i++)
		assert_int_equal(outcome(&from[i], &to[i], write_of(a, b, i, 1)), 0);
	assert_memory_equal(b->memory, a->memory, ARRAY_SIZE(from));
	for (size_t i = 0; i < ARRAY_SIZE(from); i++) {
		mori_net_qp_destroy(from[i].qp);
		mori_net_qp_destroy(to[i].qp);
	}
}

PAIR_TEST(wrong_hellos_cost_only_their_own_connections)
{
	struct mori_endpoint ports[2];
	int fds[200];

	memcpy(&ports[0], &a->qp->address, sizeof(ports[0]));
	memcpy(&ports[1], &b->qp->address, sizeof(ports[1]));
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		fds[i] = mori_socket_connect(&ports[i % 2], mori_deadline_in(5));
		assert_int_equal(mori_socket_send(fds[i], a->memory, i % 23, mori_deadline_in(5)),
				 0);
		mori_net_poll(a->cq, NULL, 0);
		mori_net_poll(b->cq, NULL, 0);
	}
	assert_int_equal(outcome(a, b, write_of(a, b, 0, 4096)), 0);
	assert_memory_equal(b->memory, a->memory, 4096);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		close(fds[i]);
}

PAIR_TEST(a_write_that_waits_in_the_socket_past_its_expiry_never_lands)
{
	struct mori_net_wr write = write_of(a, b, 0, 4096);

	write.expiry = mori_raw_now() + 60 * MORI_SECOND;
	assert_int_equal(outcome(a, b, write), 0);
	memset(b->memory, 0, 4096);
	write.expiry = mori_raw_now() + 20 * MORI_MILLISECOND;
	assert_int_equal(mori_net_post_send(a->qp, &write, 1), 0);
	usleep(21000);
	assert_int_equal(next_completion(a, b).err, -ECONNRESET);
	assert_untouched(b->memory, 4096);
}

PAIR_TEST(an_immediate_arrives_after_all_bytes_before_it)
{
	struct mori_net_qp_config config = { .depth = DEPTH, .receives = 1 };
	struct mori_net_wr writes[] = { write_of(a, b, 8, SIZE - 8), write_of(a, b, 0, 8) };
	struct mori_net_completion completion;

	for (struct end *end = a; end; end = end == a ? b : NULL) {
		mori_net_qp_destroy(end->qp);
		assert_int_equal(mori_net_qp_create_with(end->cq, &config, &end->qp), 0);
	}
	assert_int_equal(mori_net_qp_connect(a->qp, &b->qp->address), 0);
	assert_int_equal(mori_net_qp_connect(b->qp, &a->qp->address), 0);
	assert_int_equal(mori_net_post_recv(b->qp, 77, 1), 0);
	writes[1].immediate = 0xabcdef;
	assert_int_equal(mori_net_post_send(a->qp, writes, 2), 0);
	completion = next_completion(b, a);
	assert_true(!completion.err && completion.id == 77 && completion.immediate == 0xabcdef);
	assert_memory_equal(b->memory, a->memory, SIZE);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_A_PAIR(a_write_larger_than_the_socket_lands_whole),
		ON_A_PAIR(only_signalled_writes_complete_and_they_free_the_qp),
		ON_A_PAIR(both_ends_write_at_once),
		ON_A_PAIR(reads_and_writes_mix_and_complete_in_order),
		ON_A_PAIR(an_mr_is_not_readable_by_default),
		ON_A_PAIR(a_read_whose_end_wraps_round_is_refused),
		ON_A_PAIR(a_mr_deregistered_in_the_middle_of_a_write_gets_no_more),
		ON_A_PAIR(a_sleeper_is_woken_by_a_completion_and_not_before),
		ON_A_PAIR(a_full_qp_refuses_more),
		ON_A_PAIR(a_wrong_key_writes_nothing),
		ON_A_PAIR(a_write_past_the_end_writes_nothing),
		ON_A_PAIR(a_deregistered_mr_is_not_written),
		ON_A_PAIR(work_fails_with_a_reason_once_the_other_end_has_gone),
		ON_A_PAIR(a_write_that_waits_in_the_socket_past_its_expiry_never_lands),
		ON_A_PAIR(an_immediate_arrives_after_all_bytes_before_it),
		ON_A_PAIR(hundreds_of_qps_share_a_completion_qp),
		ON_A_PAIR(wrong_hellos_cost_only_their_own_connections),
	};

	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
