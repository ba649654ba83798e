/* The engine's transfers and failover through the real verbs code, on strict stand-in NICs. */
#include <poll.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/socket.h"
#include "runtime/io/channel.h"
#include "runtime/net/path.h"
#include "runtime/topo/class.h"
#include "tests/io/nics.h"

TEST(transfers_keep_to_every_limit_of_the_nic)
{
	standin.advertised_mr_size = 1000000;
	open_endpoints(&a, &b, rdma, MORI_IO_HOST);
	scatter_both_ways(&a, &b);
	assert_int_equal(stats_of(&a).path_failures, 0);
	close_endpoints(&a, &b);
}

TEST(a_large_transfer_is_spread_over_nics_and_queues_within_the_window)
{
	struct mori_io_config config = rdma;

	config.tuning.window_bytes = 200000;
	open_endpoints(&a, &b, config, MORI_IO_HOST);
	for (int i = 0; i < 1000 && standin.queues_used < STANDIN_NICS * 4; i++)
		assert_int_equal(finish(start(&a, &b, whole(MORI_IO_WRITE))), 0);
	assert_int_equal(standin.queues_used, STANDIN_NICS * 4);
	assert_in_range(stats_of(&a).most_bytes_in_flight, STANDIN_MESSAGE + 1, 200000);
	close_endpoints(&a, &b);
}

TEST(a_batch_is_chained_gathered_and_signalled_once)
{
	struct mori_io_range ranges[STANDIN_DEPTH];

	open_gpu_ends();
	move_and_compare(&a, &b, whole(MORI_IO_READ));
	standin.requests = standin.signalled = standin.doorbells = 0;
	for (size_t i = 0; i < STANDIN_DEPTH; i++)
		ranges[i] = (struct mori_io_range){ 100 * i + 1, 8 * i, 8 };
	move_and_compare(&a, &b, (struct mori_io_request){ MORI_IO_WRITE, ranges, STANDIN_DEPTH });
	assert_int_equal(standin.requests, STANDIN_DEPTH / STANDIN_PIECES);
	assert_int_equal(standin.doorbells, 1);
	assert_int_equal(standin.signalled, 1);
	close_endpoints(&a, &b);
}

TEST(a_rail_cut_at_any_moment_loses_no_byte)
{
	for (int moment = 1; moment < 45; moment += 5) {
		struct mori_io_config config = rdma;

		config.tuning.nics = moment % 2 ? 1 : 2;
		standin_reset();
		standin.cut_after = moment;
		open_endpoints(&a, &b, config, MORI_IO_HOST);
		move_and_compare(&a, &b, whole(moment % 3 ? MORI_IO_WRITE : MORI_IO_READ));
		assert_true(standin.cut);
		assert_int_equal(standin.violations, 0);
		close_endpoints(&a, &b);
	}
}

TEST(work_returns_to_the_nearest_nic_once_it_heals)
{
	int64_t deadline = mori_deadline_in(60);

	open_gpu_ends();
	standin.cut = 1 << STANDIN_GPU_NIC;
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(bytes_on(STANDIN_GPU_NIC), 0);
	assert_contains(fallback, "slower path (other NICs)");
	standin.cut = 0;
	while (!bytes_on(STANDIN_GPU_NIC) && !mori_deadline_passed(deadline))
		move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_true(bytes_on(STANDIN_GPU_NIC) > 0);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_string_equal(fallback, "");
	close_endpoints(&a, &b);
}

TEST(a_failed_path_and_a_dead_nic_are_reported)
{
	struct mori_io_nic_stats nic;
	struct mori_io_failure taken;

	open_gpu_ends();
	assert_int_equal(mori_io_engine_nic_stats(a.engine, STANDIN_GPU_NIC, &nic), 0);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(mori_io_engine_take_failure(a.engine, &taken), -ENOENT);
	standin.cut = 1 << STANDIN_GPU_NIC;
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	taken = next_failure(&a, MORI_IO_PATH_FAILED);
	assert_int_equal(taken.err, -EHOSTUNREACH);
	assert_string_equal(taken.peer_key, "b");
	assert_string_equal(taken.nic, nic.name);
	standin_break(STANDIN_GPU_NIC);
	taken = next_failure(&a, MORI_IO_NIC_DOWN);
	assert_int_equal(taken.err, -ENODEV);
	assert_string_equal(taken.nic, nic.name);
	assert_int_equal(taken.port, 1);
	close_endpoints(&a, &b);
}

TEST(a_transfer_is_not_extended_while_its_paths_fail)
{
	int64_t deadline = mori_deadline_in(20);
	struct mori_io_config config = rdma;
	struct mori_io_status *status;

	config.timeout_ms = 500;
	open_endpoints(&a, &b, config, MORI_IO_HOST);
	standin.cut = (1 << STANDIN_NICS) - 1;
	status = start(&a, &b, whole(MORI_IO_WRITE));
	while (mori_io_status_wait(status, 10) == -EINPROGRESS) {
		assert_false(mori_deadline_passed(deadline));
		mori_io_status_extend(status, 200);
	}
	assert_int_equal(finish(status), -ETIMEDOUT);
	close_endpoints(&a, &b);
}

TEST(a_nic_that_dies_without_completions_gives_up_its_work)
{
	struct mori_io_status *status;

	open_gpu_ends();
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	mori_pattern_fill(a.bytes, 0, SIZE, 9);
	standin.mute = 1 << STANDIN_GPU_NIC;
	status = start(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(mori_io_status_wait(status, 20), -EINPROGRESS);
	standin_break(STANDIN_GPU_NIC);
	assert_int_equal(finish(status), 0);
	assert_int_equal(memcmp(a.bytes, b.bytes, SIZE), 0);
	close_endpoints(&a, &b);
}

TEST(a_nic_that_falls_silent_gives_up_its_work_before_the_deadline)
{
	struct mori_io_request long_timeout = whole(MORI_IO_WRITE);
	struct mori_io_config config = rdma;

	config.timeout_ms = 3000;
	long_timeout.timeout_ms = 60000;
	open_endpoints(&a, &b, config, 0);
	move_and_compare(&a, &b, long_timeout);
	mori_pattern_fill(a.bytes, 0, SIZE, 9);
	standin.mute = 1 << STANDIN_GPU_NIC;
	move_and_compare(&a, &b, long_timeout);
	close_endpoints(&a, &b);
}

TEST(a_transfer_past_its_deadline_is_stopped_and_its_neighbour_goes_on)
{
	struct mori_io_range first = { 0, 0, 4096 }, second = { 4096, 4096, 4096 };
	struct mori_io_request brief = { MORI_IO_READ, &first, 1, .timeout_ms = 50 };
	struct mori_io_status *late, *long_timeout;

	open_gpu_ends();
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	memset(a.bytes, 0, 8192);
	standin.mute = 1 << STANDIN_GPU_NIC;
	late = start(&a, &b, brief);
	long_timeout = start(&a, &b, (struct mori_io_request){ MORI_IO_READ, &second, 1 });
	assert_int_equal(finish(late), -ETIMEDOUT);
	assert_contains(failure, "not acknowledged");
	standin.mute = 0;
	assert_int_equal(finish(long_timeout), 0);
	assert_memory_equal(a.bytes, (char[4096]){ 0 }, 4096);
	assert_memory_equal(a.bytes + 4096, b.bytes + 4096, 4096);
	close_endpoints(&a, &b);
}

/* Returns how a write to a silent NIC ended, once the target knows that too. */
static int write_on_a_silent_nic(int timeout_ms, bool breaks)
{
	struct mori_io_request request = whole(MORI_IO_WRITE);
	struct mori_io_status *status;
	int result;

	move_and_compare(&a, &b, request);
	standin.mute = 1 << STANDIN_GPU_NIC;
	request.notify = true;
	request.timeout_ms = timeout_ms;
	status = start(&a, &b, request);
	if (breaks)
		standin_break(STANDIN_GPU_NIC);
	result = finish(status);
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 0, -1), result ? -EREMOTEIO : 0);
	return result;
}

static void assert_late_writes_are_shut_out(void)
{
	memset(b.bytes, 0, SIZE);
	assert_true(standin_deliver_late() > 0);
	assert_true(!b.bytes[0] && !memcmp(b.bytes, b.bytes + 1, SIZE - 1));
}

TEST(nothing_lands_once_the_target_is_told_of_a_failure)
{
	open_gpu_ends();
	assert_int_equal(write_on_a_silent_nic(50, false), -ETIMEDOUT);
	assert_late_writes_are_shut_out();
	close_endpoints(&a, &b);
}

TEST(nothing_lands_from_a_dead_rail_once_the_target_is_told_of_success)
{
	open_gpu_ends();
	assert_int_equal(write_on_a_silent_nic(0, true), 0);
	assert_late_writes_are_shut_out();
	close_endpoints(&a, &b);
}

TEST(nothing_lands_once_the_initiator_is_told_of_a_failure)
{
	struct mori_io_request brief = whole(MORI_IO_WRITE);

	open_gpu_ends();
	for (int round = 0; round < 20; round++) {
		standin.mute = brief.timeout_ms = 0;
		move_and_compare(&a, &b, brief);
		standin.mute = 1 << STANDIN_GPU_NIC;
		brief.timeout_ms = 20;
		assert_int_equal(finish(start(&a, &b, brief)), -ETIMEDOUT);
		assert_late_writes_are_shut_out();
	}
	close_endpoints(&a, &b);
}

TEST(a_notification_and_a_reads_result_follow_the_bytes_into_gpu_memory)
{
	struct mori_io_request request = whole(MORI_IO_WRITE);

	standin.relaxed_lags = true;
	open_gpu_ends();
	assert_int_equal(finish(start(&a, &b, request)), 0);
	assert_memory_not_equal(a.bytes, b.bytes, SIZE);
	request.notify = true;
	mori_io_status_release(start(&a, &b, request));
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 0, -1), 0);
	assert_int_equal(memcmp(a.bytes, b.bytes, SIZE), 0);
	mori_pattern_fill(b.bytes, 0, SIZE, 9);
	move_and_compare(&a, &b, whole(MORI_IO_READ));
	close_endpoints(&a, &b);
}

TEST(a_read_into_gpu_memory_outlasts_its_rail)
{
	open_gpu_ends();
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	mori_pattern_fill(b.bytes, 0, SIZE, 9);
	standin.cut_nic = STANDIN_GPU_NIC;
	standin.cut_after = 30;
	move_and_compare(&a, &b, whole(MORI_IO_READ));
	assert_true(standin.cut);
	close_endpoints(&a, &b);
}

TEST(the_p_key_index_can_be_set)
{
	setenv("MORI_IB_PKEY_INDEX", "3", 1);
	open_endpoints(&a, &b, rdma, MORI_IO_HOST);
	unsetenv("MORI_IB_PKEY_INDEX");
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(standin.pkey_index, 3);
	close_endpoints(&a, &b);
}

/* Sends b a hello in a's name on a connection of its own, and waits until b has read it. */
static void dial_again(struct mori_io_channel *channel)
{
	struct mori_endpoint target = { { [10] = 0xff, 0xff, 127, 0, 0, 1 }, htons(b.self.port) };
	struct pollfd ready = { mori_socket_dial(NULL, &target), POLLOUT };
	struct mori_codec out;

	assert_int_equal(poll(&ready, 1, 30000), 1);
	mori_io_channel_open(channel, ready.fd);
	out = mori_io_channel_begin(channel, MORI_IO_HELLO, MORI_IO_SMALL_MESSAGE);
	mori_put(&out, MORI_IO_PROTOCOL);
	mori_put(&out, b.self.instance);
	mori_put_bytes(&out, b.self.secret, sizeof(b.self.secret));
	mori_put_text(&out, a.self.key, sizeof(a.self.key));
	mori_put(&out, a.self.instance);
	mori_io_channel_end(channel, &out);
	out = mori_io_channel_begin(channel, MORI_IO_NOTIFY, MORI_IO_SMALL_MESSAGE);
	mori_put(&out, 7);
	for (int field = 0; field < 3; field++)
		mori_put(&out, 0);
	mori_io_channel_end(channel, &out);
	assert_int_equal(mori_io_notification_wait(b.engine, "a", 7, -1), 0);
}

TEST(an_engine_that_dials_again_loses_the_paths_of_its_old_connection)
{
	struct mori_io_channel channel;

	open_gpu_ends();
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	dial_again(&channel);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(stats_of(&a).path_failures, 1);
	mori_io_channel_close(&channel);
	close_endpoints(&a, &b);
}

TEST(a_silent_peer_cannot_take_all_of_a_nics_requests)
{
	struct mori_io_config config = { .backends = MORI_IO_RDMA, .timeout_ms = 600000 };
	struct mori_io_range ranges[STANDIN_CQ_DEPTH];
	struct mori_io_request request = whole(MORI_IO_WRITE);
	struct endpoint c;

	config.tuning.queues = STANDIN_CQ_DEPTH / STANDIN_DEPTH;
	open_endpoints(&a, &b, config, 0);
	move_and_compare(&a, &b, request);
	standin.mute_below = standin.queues_made;
	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++)
		ranges[i] = (struct mori_io_range){ 16 * i, 16 * i, 8 };
	mori_io_status_release(start(
		&a, &b, (struct mori_io_request){ MORI_IO_WRITE, ranges, ARRAY_SIZE(ranges) }));

	open_engine(&c, "c", config);
	give_memory(&c, 0, 3);
	assert_int_equal(mori_io_peer_add(a.engine, &c.self), 0);
	request.timeout_ms = 20000;
	move_and_compare(&a, &c, request);
	close_endpoints(&a, &b);
	assert_int_equal(mori_io_engine_destroy(c.engine), 0);
}

TEST(a_pensando_queue_is_kept_below_its_advertised_depth)
{
	struct mori_pci card = { .vendor = 0x1dd8 };
	struct mori_nic nic = { "nic0", .pci = &card, .port = 1 };
	struct mori_net_device *device;

	standin.advertised_depth = 65535;
	assert_int_equal(mori_net_open_verbs(&nic, &(struct mori_net_path){ 0 }, &device), 0);
	assert_int_equal(device->limits.max_qp_wr, 32767);
	mori_net_close(device);
}

TEST(with_every_rail_cut_the_deadline_names_a_path)
{
	struct mori_io_request brief = whole(MORI_IO_WRITE);

	open_gpu_ends();
	move_and_compare(&a, &b, brief);
	standin.cut = (1 << STANDIN_NICS) - 1;
	brief.timeout_ms = 500;
	assert_int_equal(finish(start(&a, &b, brief)), -ETIMEDOUT);
	assert_contains(failure, "transport retry counter exceeded");
	standin.cut = 0;
	move_and_compare(&a, &b, whole(MORI_IO_READ));
	close_endpoints(&a, &b);
}

TEST(host_memory_reaches_a_gpu_on_that_gpus_rail)
{
	standin.rail_only = true;
	open_endpoints(&a, &b, rdma, MORI_IO_HOST);
	give_slice(&b, 4096);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(bytes_on(STANDIN_GPU_NIC), SIZE);
	assert_int_equal(stats_of(&a).path_failures, 0);
	close_endpoints(&a, &b);
}

TEST(tcp_to_a_peer_without_rdma_is_reported_unless_it_was_asked_for)
{
	open_engine(&a, "a", (struct mori_io_config){ .backends = MORI_IO_RDMA | MORI_IO_TCP });
	open_engine(&b, "b", (struct mori_io_config){ .backends = MORI_IO_TCP });
	give_memory(&a, MORI_IO_HOST, 1);
	give_memory(&b, MORI_IO_HOST, 2);
	assert_int_equal(mori_io_peer_add(a.engine, &b.self), 0);
	assert_int_equal(mori_io_peer_add(b.engine, &a.self), 0);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_contains(fallback, "slower path (TCP): the peer has no active RDMA NIC");
	move_and_compare(&b, &a, whole(MORI_IO_WRITE));
	assert_string_equal(fallback, "");
	close_endpoints(&a, &b);
}

static int traffic_class(void)
{
	struct mori_net_path path;

	assert_int_equal(mori_net_read_path(&path), 0);
	return path.traffic_class;
}

TEST(without_a_class_of_its_own_a_job_takes_rccls)
{
	if (!access(MORI_CLASS_FILE, R_OK))
		skip();
	setenv("NCCL_IB_TC", "-1", 1);
	assert_int_equal(traffic_class(), 0);
	setenv("NCCL_IB_TC", "106", 1);
	assert_int_equal(traffic_class(), 106);
	setenv("MORI_RDMA_TC", "0", 1);
	assert_int_equal(traffic_class(), 0);
	unsetenv("MORI_RDMA_TC");
	unsetenv("NCCL_IB_TC");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_NICS(transfers_keep_to_every_limit_of_the_nic),
		WITH_NICS(a_large_transfer_is_spread_over_nics_and_queues_within_the_window),
		WITH_NICS(a_batch_is_chained_gathered_and_signalled_once),
		WITH_NICS(a_rail_cut_at_any_moment_loses_no_byte),
		WITH_NICS(work_returns_to_the_nearest_nic_once_it_heals),
		WITH_NICS(a_failed_path_and_a_dead_nic_are_reported),
		WITH_NICS(a_transfer_is_not_extended_while_its_paths_fail),
		WITH_NICS(a_nic_that_dies_without_completions_gives_up_its_work),
		WITH_NICS(a_nic_that_falls_silent_gives_up_its_work_before_the_deadline),
		WITH_NICS(a_transfer_past_its_deadline_is_stopped_and_its_neighbour_goes_on),
		WITH_NICS(nothing_lands_once_the_target_is_told_of_a_failure),
		WITH_NICS(nothing_lands_from_a_dead_rail_once_the_target_is_told_of_success),
		WITH_NICS(nothing_lands_once_the_initiator_is_told_of_a_failure),
		WITH_NICS(a_notification_and_a_reads_result_follow_the_bytes_into_gpu_memory),
		WITH_NICS(a_read_into_gpu_memory_outlasts_its_rail),
		WITH_NICS(the_p_key_index_can_be_set),
		WITH_NICS(an_engine_that_dials_again_loses_the_paths_of_its_old_connection),
		WITH_NICS(a_silent_peer_cannot_take_all_of_a_nics_requests),
		WITH_NICS(a_pensando_queue_is_kept_below_its_advertised_depth),
		WITH_NICS(with_every_rail_cut_the_deadline_names_a_path),
		WITH_NICS(host_memory_reaches_a_gpu_on_that_gpus_rail),
		WITH_NICS(tcp_to_a_peer_without_rdma_is_reported_unless_it_was_asked_for),
		WITH_NICS(without_a_class_of_its_own_a_job_takes_rccls),
	};

	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
