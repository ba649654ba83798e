/* An IO engine's peers: those that stall, end or are removed, and their notifications. */
#include <pthread.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/io/engine.h"
#include "tests/io/engines.h"

static const struct mori_io_config tcp = { .backends = MORI_IO_TCP };
static const struct mori_io_config local = { .backends = MORI_IO_LOCAL };
static struct endpoint a, b;

/* With its lock held, an engine answers nothing and takes no bytes. */
static void *stall_target(void *stalled)
{
	mori_io_lock(b.engine);
	pthread_barrier_wait(stalled);
	poll(NULL, 0, 900);
	mori_io_unlock(b.engine);
	return NULL;
}

static int wait_for_a_stalled_target(int request_ms, int wait_ms)
{
	struct mori_io_request request = whole(MORI_IO_WRITE);
	struct mori_io_status *status;
	pthread_barrier_t stalled;
	pthread_t thread;

	request.timeout_ms = 60000;
	move_and_compare(&a, &b, request);
	mori_pattern_fill(a.bytes, 0, SIZE, request_ms + wait_ms);
	pthread_barrier_init(&stalled, NULL, 2);
	assert_int_equal(pthread_create(&thread, NULL, stall_target, &stalled), 0);
	pthread_barrier_wait(&stalled);
	request.timeout_ms = request_ms;
	status = start(&a, &b, request);
	while (mori_io_status_wait(status, wait_ms) == -EINPROGRESS)
		;
	pthread_join(thread, NULL);
	return finish(status);
}

TEST(a_longer_wait_extends_the_engines_timeout_but_not_a_requests)
{
	open_endpoints(&a, &b,
		       (struct mori_io_config){ .backends = MORI_IO_TCP, .timeout_ms = 400 },
		       MORI_IO_HOST);
	assert_int_equal(wait_for_a_stalled_target(0, 60000), 0);
	assert_int_equal(memcmp(a.bytes, b.bytes, SIZE), 0);
	assert_int_equal(wait_for_a_stalled_target(0, 300), -ETIMEDOUT);
	assert_int_equal(wait_for_a_stalled_target(400, 60000), -ETIMEDOUT);
	close_endpoints(&a, &b);
}

TEST(a_silent_peer_fails_at_the_deadline_and_delays_nobody)
{
	struct mori_endpoint at = { { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
	struct mori_io_request brief = whole(MORI_IO_WRITE);
	int listener = mori_socket_listen(&at);
	struct mori_io_status *statuses[2];
	struct endpoint silent;

	open_endpoints(&a, &b,
		       (struct mori_io_config){ .backends = MORI_IO_TCP, .timeout_ms = 200000 },
		       MORI_IO_HOST);
	silent = b;
	MORI_COPY_TEXT(silent.self.key, "silent");
	MORI_COPY_TEXT(silent.desc.engine_key, "silent");
	silent.self.port = ntohs(at.port_be);
	silent.self.instance = ++silent.desc.instance;
	assert_int_equal(mori_io_peer_add(a.engine, &silent.self), 0);
	brief.timeout_ms = 100;
	statuses[0] = start(&a, &silent, whole(MORI_IO_WRITE));
	statuses[1] = start(&a, &silent, brief);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(mori_io_status_wait(statuses[1], -1), -ETIMEDOUT);
	assert_contains(mori_io_status_message(statuses[1]),
			"peer silent: no end after 100 ms: it does not answer");
	assert_int_equal(mori_io_status_wait(statuses[0], 10), -EINPROGRESS);
	assert_int_equal(mori_io_status_wait_all(statuses, 2, 0), -ETIMEDOUT);
	assert_int_equal(mori_io_peer_remove(a.engine, "silent"), 0);
	assert_int_equal(finish(statuses[0]), -ESTALE);
	close(listener);
	close_endpoints(&a, &b);
}

TEST(a_peer_that_ends_can_come_back_under_its_key)
{
	struct mori_io_request request = whole(MORI_IO_WRITE);
	struct mori_io_config same_port = tcp;
	struct mori_io_status *status;
	struct endpoint before;
	int err;

	open_endpoints(&a, &b, tcp, MORI_IO_HOST);
	move_and_compare(&a, &b, request);
	before = b;
	assert_int_equal(mori_io_engine_destroy(b.engine), 0);
	same_port.port = before.self.port;
	open_engine(&b, "b", same_port);
	give_memory(&b, MORI_IO_HOST, 4);
	for (int i = 0; i < 3; i++) {
		err = mori_io_submit(a.memory, &before.desc, &request, &status);
		assert_int_not_equal(err ? err : finish(status), 0);
	}
	assert_contains(failure, "after a restart");
	assert_untouched(&b, 4);
	assert_int_equal(mori_io_submit(a.memory, &b.desc, &request, &status), -ESTALE);
	assert_int_equal(mori_io_peer_add(a.engine, &b.self), 0);
	assert_int_equal(mori_io_submit(a.memory, &before.desc, &request, &status), -ESTALE);
	move_and_compare(&a, &b, request);
	close_endpoints(&a, &b);
}

TEST(a_peer_that_ends_is_reported_once_unless_it_was_removed)
{
	struct mori_io_failure taken;

	open_endpoints(&a, &b, local, MORI_IO_HOST);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(mori_io_peer_remove(a.engine, "b"), 0);
	assert_int_equal(mori_io_peer_add(a.engine, &b.self), 0);
	move_and_compare(&a, &b, whole(MORI_IO_READ));
	assert_int_equal(mori_io_engine_take_failure(a.engine, &taken), -ENOENT);
	assert_int_equal(mori_io_engine_destroy(b.engine), 0);
	taken = next_failure(&a, MORI_IO_PEER_LOST);
	assert_string_equal(taken.peer_key, "b");
	assert_contains(taken.message, "ended");
	assert_int_equal(mori_io_engine_take_failure(a.engine, &taken), -ENOENT);
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
}

TEST(the_target_is_notified_once_of_each_transfer_after_its_bytes)
{
	struct mori_io_request request = whole(MORI_IO_WRITE);

	open_endpoints(&a, &b, tcp, MORI_IO_HOST);
	request.notify = true;
	request.id = 41;
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 41, 0), -EINPROGRESS);
	mori_io_status_release(start(&a, &b, request));
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 41, -1), 0);
	assert_untouched(&b, 1);
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 41, 1), -EINPROGRESS);
	b.desc.secret[0] ^= 1;
	assert_int_equal(finish(start(&a, &b, request)), -EACCES);
	assert_int_equal(mori_io_notification_wait(b.engine, "other", 41, 50), -EINPROGRESS);
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 41, -1), -EREMOTEIO);
	close_endpoints(&a, &b);
}

TEST(the_inbox_forgets_only_what_a_restart_makes_stale)
{
	struct mori_io_inbox inbox = { 0 };

	for (uint64_t id = 0; id < 4; id++)
		assert_int_equal(
			mori_io_inbox_put(&inbox, &(struct mori_io_notification){ id % 2, 1, id }),
			0);
	assert_int_equal(mori_io_inbox_take(&inbox, 1, 1), 0);
	mori_io_inbox_forget_others(&inbox, 0, 1);
	mori_io_inbox_forget_others(&inbox, 1, 2);
	assert_int_equal(mori_io_inbox_take(&inbox, 0, 2), 0);
	assert_int_equal(mori_io_inbox_take(&inbox, 1, 3), -EINPROGRESS);
	mori_io_inbox_free(&inbox);
}

TEST(a_full_inbox_holds_its_senders_back_and_loses_nothing_with_them)
{
	struct mori_io_request request = { MORI_IO_WRITE, .notify = true, .timeout_ms = 600000 };
	struct mori_io_status *last = NULL, *excess;

	open_endpoints(&a, &b, local, MORI_IO_HOST);
	for (; request.id < MORI_IO_INBOX_SIZE; request.id++) {
		mori_io_status_release(last);
		last = start(&a, &b, request);
	}
	assert_int_equal(finish(last), 0);
	excess = start(&a, &b, request);
	assert_int_equal(mori_io_status_wait(excess, 200), -EINPROGRESS);
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 0, 0), 0);
	assert_int_equal(finish(excess), 0);
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
	for (uint64_t id = 1; id <= MORI_IO_INBOX_SIZE; id++)
		assert_int_equal(mori_io_notification_wait(b.engine, "a", id, 0), 0);
	assert_int_equal(mori_io_engine_destroy(b.engine), 0);
}

TEST(a_removed_peer_has_no_rights_until_it_is_added)
{
	for (int round = 0; round < 2; round++) {
		open_endpoints(&a, &b, round ? tcp : local, MORI_IO_HOST);
		move_and_compare(&a, &b, whole(MORI_IO_WRITE));
		assert_int_equal(mori_io_peer_remove(b.engine, "a"), 0);
		mori_pattern_fill(a.bytes, 0, SIZE, 5);
		for (int i = 0; i < 2; i++)
			assert_int_equal(finish(start(&a, &b, whole(MORI_IO_WRITE + i))), -EACCES);
		assert_untouched(&a, 5);
		assert_untouched(&b, 1);
		assert_int_equal(mori_io_peer_remove(b.engine, "nobody"), -ENOENT);
		assert_int_equal(mori_io_peer_add(b.engine, &a.self), 0);
		move_and_compare(&a, &b, whole(MORI_IO_WRITE));
		close_endpoints(&a, &b);
	}
}

TEST(an_engine_that_was_replaced_cannot_pass_for_the_new_one)
{
	struct mori_io_request request = whole(MORI_IO_WRITE);

	request.notify = true;
	for (int removed = 0; removed < 2; removed++) {
		struct endpoint newer;

		open_endpoints(&a, &b, tcp, MORI_IO_HOST);
		move_and_compare(&a, &b, whole(MORI_IO_WRITE));
		open_engine(&newer, "a", tcp);
		give_memory(&newer, MORI_IO_HOST, 6);
		assert_int_equal(mori_io_peer_add(newer.engine, &b.self), 0);
		if (removed) {
			assert_int_equal(mori_io_peer_remove(b.engine, "a"), 0);
			assert_int_equal(mori_io_peer_add(b.engine, &newer.self), 0);
		}
		move_and_compare(&newer, &b, request);
		for (int i = 0; i < 2; i++)
			assert_int_equal(finish(start(&a, &b, request)),
					 removed ? -EACCES : -ESTALE);
		assert_int_equal(mori_io_notification_wait(b.engine, "a", 0, 0), 0);
		assert_int_equal(mori_io_notification_wait(b.engine, "a", 0, 0), -EINPROGRESS);
		if (removed)
			assert_untouched(&b, 6);
		assert_int_equal(mori_io_engine_destroy(newer.engine), 0);
		close_endpoints(&a, &b);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_longer_wait_extends_the_engines_timeout_but_not_a_requests),
		cmocka_unit_test(a_silent_peer_fails_at_the_deadline_and_delays_nobody),
		cmocka_unit_test(a_peer_that_ends_can_come_back_under_its_key),
		cmocka_unit_test(a_peer_that_ends_is_reported_once_unless_it_was_removed),
		cmocka_unit_test(the_target_is_notified_once_of_each_transfer_after_its_bytes),
		cmocka_unit_test(the_inbox_forgets_only_what_a_restart_makes_stale),
		cmocka_unit_test(a_full_inbox_holds_its_senders_back_and_loses_nothing_with_them),
		cmocka_unit_test(a_removed_peer_has_no_rights_until_it_is_added),
		cmocka_unit_test(an_engine_that_was_replaced_cannot_pass_for_the_new_one),
	};

	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
