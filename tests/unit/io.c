/* The IO engine's interface, with both engines in this process. */
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include "bench/io/endpoint.h"
#include "runtime/base/clock.h"
#include "runtime/base/codec.h"
#include "runtime/base/socket.h"
#include "runtime/io/engine.h"
#include "tests/io/engines.h"

#define THREADS 8

static const struct mori_io_config tcp = { .backends = MORI_IO_TCP };
static const struct mori_io_config local = { .backends = MORI_IO_LOCAL };
static struct endpoint a, b;

static void scatter_with(struct mori_io_config config, int device, const char *method)
{
	open_endpoints(&a, &b, config, device);
	assert_string_equal(method_of(&a, &b), method);
	scatter_both_ways(&a, &b);
	assert_int_equal(stats_of(&a).fallbacks, 0);
	close_endpoints(&a, &b);
}

TEST(every_backend_moves_scattered_ranges_and_nothing_else)
{
	scatter_with(tcp, MORI_IO_HOST, "TCP");
	scatter_with(tcp, 0, "TCP");
	scatter_with(local, MORI_IO_HOST, "copy in one process");
	scatter_with(local, 0, "GPU copy in one process");
}

TEST(host_and_gpu_memory_of_one_node_meet_over_tcp)
{
	open_endpoints(&a, &b, local, MORI_IO_HOST);
	give_memory(&b, 0, 3);
	assert_string_equal(method_of(&a, &b), "TCP");
	move_and_compare(&a, &b, whole(MORI_IO_READ));
	assert_contains(fallback, "between host and GPU memory");
	close_endpoints(&a, &b);
}

TEST(an_engine_may_be_its_own_peer)
{
	open_engine(&a, "a", tcp);
	b = a;
	give_memory(&a, MORI_IO_HOST, 1);
	give_memory(&b, MORI_IO_HOST, 2);
	assert_int_equal(mori_io_peer_add(a.engine, &a.self), 0);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
}

TEST(neighbours_merge_in_whatever_order_they_come)
{
	struct mori_io_range ranges[256];

	open_endpoints(&a, &b, tcp, MORI_IO_HOST);
	for (size_t i = 0; i < 256; i++)
		ranges[i] =
			(struct mori_io_range){ i * 37 % 256 * 64, 999 + i * 37 % 256 * 64, 64 };
	move_and_compare(&a, &b, (struct mori_io_request){ MORI_IO_WRITE, ranges, 256 });
	assert_int_equal(stats_of(&a).requests, 1);
	move_and_compare(&a, &b, (struct mori_io_request){ MORI_IO_WRITE });
	close_endpoints(&a, &b);
}

TEST(descriptors_survive_packing_and_any_damage_is_refused)
{
	uint8_t engine_bytes[MORI_IO_PACKED_SIZE], bytes[MORI_IO_PACKED_SIZE];
	struct mori_io_engine_desc engine;
	struct mori_io_memory_desc memory;
	size_t engine_size, size;

	open_endpoints(&a, &b, tcp, MORI_IO_HOST);
	engine_size = mori_io_engine_desc_pack(&b.self, engine_bytes);
	size = mori_io_memory_desc_pack(&b.desc, bytes);
	assert_int_equal(mori_io_engine_desc_unpack(engine_bytes, engine_size, &engine), 0);
	assert_int_equal(mori_io_memory_desc_unpack(bytes, size, &memory), 0);
	assert_memory_equal(&engine, &b.self, sizeof(engine));
	assert_memory_equal(&memory, &b.desc, sizeof(memory));
	assert_int_equal(mori_io_memory_desc_unpack(engine_bytes, engine_size, &memory), -EINVAL);
	for (size_t i = 0; i < size; i++) {
		assert_int_equal(mori_io_memory_desc_unpack(bytes, i, &memory), -EINVAL);
		bytes[i] ^= 2;
		assert_int_not_equal(mori_io_memory_desc_unpack(bytes, size, &memory), 0);
		bytes[i] ^= 2;
	}
	bytes[8] = 2;
	assert_int_equal(mori_io_memory_desc_unpack(bytes, size, &memory), -EPROTONOSUPPORT);
	assert_contains(mori_last_error(), "version 2");
	close_endpoints(&a, &b);
}

TEST(a_descriptor_with_a_field_from_a_later_release_is_read)
{
	struct mori_io_memory_desc desc = { "key", .size = 77 }, read;
	uint8_t bytes[MORI_IO_PACKED_SIZE];
	size_t size = mori_io_memory_desc_pack(&desc, bytes);
	struct mori_codec more = { bytes + size, bytes + sizeof(bytes) };

	mori_put(&more, mori_hash(bytes, size));
	assert_int_equal(mori_io_memory_desc_unpack(bytes, size + 8, &read), 0);
	assert_int_equal(read.size, 77);
}

TEST(ranges_outside_either_memory_are_refused_without_wrapping)
{
	static const struct mori_io_range bad[] = {
		{ SIZE, 0, 1 },
		{ 0, SIZE - 1, 2 },
		{ UINT64_MAX, 0, 2 },
		{ 0, UINT64_MAX, 2 },
		{ 1, 1, UINT64_MAX },
		{ SIZE + 1, 0, 0 },
		{ INT64_MAX, 0, INT64_MAX },
		{ 0, INT64_MAX, 9 },
		{ 1ul << 63, 1ul << 63, 1ul << 63 },
	};
	struct mori_io_status *status;

	open_endpoints(&a, &b, tcp, MORI_IO_HOST);
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		struct mori_io_range ranges[] = { { 0, 0, 8 }, bad[i] };
		struct mori_io_request request = { MORI_IO_WRITE, ranges, 2 };

		assert_int_equal(mori_io_submit(a.memory, &b.desc, &request, &status), -ERANGE);
		assert_contains(mori_last_error(), "range 1");
	}
	assert_int_equal(stats_of(&a).transfers, 0);
	close_endpoints(&a, &b);
}

TEST(one_bad_word_anywhere_among_even_blocks_is_refused)
{
	static const uint64_t bad[] = { SIZE - 63, SIZE + 1, INT64_MAX, 1ul << 63, -64ul, -1ul };
	struct mori_io_range ranges[5];
	struct mori_io_request request = { MORI_IO_WRITE, ranges, 5 };
	struct mori_io_status *status;

	open_endpoints(&a, &b, local, 0);
	for (size_t i = 0; i < 5; i++)
		ranges[i] = (struct mori_io_range){ SIZE - 64 - 100 * i, SIZE - 464 + 100 * i, 64 };
	move_and_compare(&a, &b, request);
	for (size_t i = 0; i < 15 * ARRAY_SIZE(bad); i++) {
		uint64_t *word = (uint64_t *)ranges + i % 15, good = *word;

		*word = bad[i / 15];
		assert_int_equal(mori_io_submit(a.memory, &b.desc, &request, &status), -ERANGE);
		*word = good;
	}
	close_endpoints(&a, &b);
}

TEST(ranges_may_be_freed_once_submitted_although_a_gpu_has_no_room_yet)
{
	struct mori_io_request request = { MORI_IO_WRITE, .count = SIZE / 16 };
	struct mori_io_range *ranges = calloc(request.count, sizeof(*ranges));
	struct mori_io_status *status;

	open_endpoints(&a, &b, local, 0);
	assert_non_null(method_of(&a, &b));
	for (size_t i = 0; i < request.count; i++)
		ranges[i] = (struct mori_io_range){ 16 * i, 16 * i, 16 };
	request.ranges = ranges;
	status = start(&a, &b, request);
	free(ranges);
	assert_int_equal(finish(status), 0);
	assert_int_equal(memcmp(a.bytes, b.bytes, SIZE), 0);
	close_endpoints(&a, &b);
}

static void refuse_altered_descriptors(struct mori_io_config config)
{
	struct endpoint altered;

	open_endpoints(&a, &b, config, MORI_IO_HOST);
	assert_non_null(method_of(&a, &b));
	altered = b;
	altered.desc.secret[15] ^= 1;
	assert_int_equal(finish(start(&a, &altered, whole(MORI_IO_WRITE))), -EACCES);
	assert_int_equal(finish(start(&a, &altered, whole(MORI_IO_READ))), -EACCES);
	altered = b;
	altered.desc.size *= 2;
	assert_int_equal(finish(start(&a, &altered, whole(MORI_IO_WRITE))), -ERANGE);
	altered = b;
	altered.self.secret[0] ^= 1;
	assert_int_equal(mori_io_peer_add(a.engine, &altered.self), 0);
	assert_int_equal(finish(start(&a, &b, whole(MORI_IO_WRITE))), -EACCES);
	assert_contains(failure, "the engine's secret is wrong");
	assert_untouched(&a, 1);
	assert_untouched(&b, 2);
	close_endpoints(&a, &b);
}

TEST(the_target_refuses_a_wrong_secret_or_size)
{
	refuse_altered_descriptors(tcp);
	refuse_altered_descriptors(local);
}

static int dial(const struct endpoint *endpoint)
{
	struct mori_endpoint at = { { [10] = 0xff, 0xff, 127, 0, 0, 1 },
				    htons(endpoint->self.port) };
	int fd = mori_socket_connect(&at, mori_deadline_in(20));

	assert_true(fd >= 0);
	return fd;
}

TEST(garbage_and_silence_on_the_control_port_cost_only_their_connections)
{
	uint8_t garbage[8192];
	int silent[200];

	open_endpoints(&a, &b, tcp, MORI_IO_HOST);
	for (size_t i = 0; i < ARRAY_SIZE(silent); i++)
		silent[i] = dial(&b);
	for (uint64_t kind = 0; kind < 12; kind++) {
		struct mori_codec head = { garbage, garbage + sizeof(garbage) };
		int fd = dial(&b), err;

		mori_pattern_fill(garbage, 0, sizeof(garbage), kind);
		if (kind) {
			mori_put(&head, 8 + 40 * kind);
			mori_put(&head, kind);
		}
		mori_socket_send(fd, garbage, sizeof(garbage), mori_deadline_in(20));
		err = mori_socket_receive(fd, garbage, sizeof(garbage), mori_deadline_in(20));
		assert_int_equal(err, -ECONNRESET);
		close(fd);
		assert_int_equal(finish(start(&a, &b, whole(MORI_IO_WRITE))), 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(silent); i++)
		close(silent[i]);
	close_endpoints(&a, &b);
}

/* The memory is freed at once, so AddressSanitizer or a fault tells of any later touch. */
static void deregister_in_flight(struct mori_io_config config, int device, struct endpoint *owner)
{
	struct mori_io_status *statuses[64];
	struct mori_io_session *session;
	void *own = calloc(1, SIZE);
	struct mori_io_status *late;

	open_endpoints(&a, &b, config, device);
	assert_int_equal(mori_io_memory_register(owner->engine, own, SIZE, device, &owner->memory),
			 0);
	mori_io_memory_describe(owner->memory, &owner->desc);
	assert_int_equal(mori_io_session_create(a.memory, &b.desc, &session), 0);
	for (size_t i = 0; i < ARRAY_SIZE(statuses); i++) {
		struct mori_io_range slice = { i * SIZE / 64, i * SIZE / 64, SIZE / 64 };
		struct mori_io_request request = whole(i % 2 ? MORI_IO_READ : MORI_IO_WRITE);

		/* One stream has an order, but copies that overlap would race. */
		if (config.backends == MORI_IO_LOCAL)
			request.ranges = &slice;
		statuses[i] = start(&a, &b, request);
	}
	assert_int_equal(mori_io_memory_deregister(owner->memory), 0);
	free(own);
	for (size_t i = 0; i < ARRAY_SIZE(statuses); i++) {
		int result = finish(statuses[i]);

		assert_true(!result || result == -ESTALE);
	}
	if (!mori_io_write(session, 0, 0, SIZE, &late))
		assert_int_equal(finish(late), -ESTALE);
	assert_false(mori_io_session_alive(session));
	assert_int_equal(mori_io_read(session, 0, 0, 1, &late), -ESTALE);
	assert_contains(mori_last_error(), "deregistered");
	mori_io_session_destroy(session);
	give_memory(owner, device, 5);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	close_endpoints(&a, &b);
}

TEST(deregistered_memory_is_never_touched)
{
	for (int side = 0; side < 2; side++) {
		deregister_in_flight(tcp, MORI_IO_HOST, side ? &a : &b);
		deregister_in_flight(local, MORI_IO_HOST, side ? &a : &b);
		deregister_in_flight(local, 0, side ? &a : &b);
	}
}

TEST(an_engine_copies_between_its_own_memories_with_no_peer_added)
{
	for (int device = MORI_IO_HOST; device <= 0; device++) {
		open_engine(&a, "a", local);
		b = a;
		give_memory(&a, device, 1);
		give_memory(&b, device, 2);
		assert_contains(method_of(&a, &b), "copy in one process");
		move_and_compare(&a, &b, whole(MORI_IO_READ));
		assert_int_equal(mori_io_engine_destroy(a.engine), 0);
	}
}

static int submit_within(const struct mori_io_range *ranges, size_t count, enum mori_io_op op)
{
	struct mori_io_request request = { op, ranges, count };
	struct mori_io_status *status;
	int err = mori_io_submit(a.memory, &b.desc, &request, &status);

	return err ? err : finish(status);
}

TEST(a_transfer_that_would_overwrite_its_own_source_is_refused)
{
	static const struct mori_io_range shifted = { 0, 4096, 1 << 20 };
	static const struct mori_io_range chained[] = { { 900, 5000, 8 }, { 0, 907, 8 } };
	static const struct mori_io_range apart[] = {
		{ 0, 8, 8 }, { 16, 24, 8 }, { 0, 32, 8 }, { 64, 64, 8 }, { 9, 1, 0 }
	};

	for (int device = MORI_IO_HOST; device <= 0; device++) {
		open_engine(&a, "a", local);
		give_memory(&a, device, 1);
		b = a;
		assert_int_equal(submit_within(&shifted, 1, MORI_IO_WRITE), -EINVAL);
		assert_int_equal(submit_within(&shifted, 1, MORI_IO_READ), -EINVAL);
		assert_int_equal(submit_within(chained, 2, MORI_IO_WRITE), -EINVAL);
		assert_contains(mori_last_error(), "range 0 reads bytes that the transfer writes");
		assert_int_equal(submit_within(apart, ARRAY_SIZE(apart), MORI_IO_WRITE), 0);
		assert_memory_equal(a.bytes, a.bytes + 32, 8);
		/* The same bytes under a second registration. */
		assert_int_equal(
			mori_io_memory_register(a.engine, a.bytes + 8192, 8192, device, &b.memory),
			0);
		mori_io_memory_describe(b.memory, &b.desc);
		assert_int_equal(
			submit_within(&(struct mori_io_range){ 8190, 0, 3 }, 1, MORI_IO_WRITE),
			-EINVAL);
		assert_int_equal(
			submit_within(&(struct mori_io_range){ 8190, 0, 2 }, 1, MORI_IO_WRITE), 0);
		assert_int_equal(mori_io_memory_deregister(b.memory), 0);
		assert_int_equal(mori_io_engine_destroy(a.engine), 0);
	}
}

/* Each round writes a new value to the thread's own cell, and reads it back beside it. */
static void *ping(void *argument)
{
	uint64_t offset = (uintptr_t)argument * 64, *cell = (uint64_t *)(a.bytes + offset);
	struct mori_io_range out = { offset, offset, 8 }, back = { offset + 8, offset, 8 };
	struct mori_io_request requests[] = { { MORI_IO_WRITE, &out, 1 },
					      { MORI_IO_READ, &back, 1 } };

	for (uint64_t round = 0; round < 300; round++) {
		cell[0] = offset << 32 | round;
		for (int i = 0; i < 2; i++) {
			struct mori_io_status *status;

			if (mori_io_submit(a.memory, &b.desc, &requests[i], &status) ||
			    mori_io_status_wait(status, -1))
				return "a transfer failed";
			mori_io_status_release(status);
		}
		if (cell[1] != cell[0])
			return "a value came back wrong";
	}
	return NULL;
}

TEST(many_threads_share_an_engine)
{
	for (int round = 0; round < 4; round++) {
		struct mori_io_config config = round < 2 ? tcp : local;
		pthread_t threads[THREADS];
		void *problem;

		config.tuning.never_spin = round == 1;
		open_endpoints(&a, &b, config, round == 3 ? 0 : MORI_IO_HOST);
		for (uintptr_t i = 0; i < THREADS; i++)
			assert_int_equal(pthread_create(&threads[i], NULL, ping, (void *)i), 0);
		for (int i = 0; i < THREADS; i++) {
			pthread_join(threads[i], &problem);
			if (problem)
				fail_msg("%s", (char *)problem);
		}
		close_endpoints(&a, &b);
	}
}

TEST(an_engine_ends_with_transfers_in_flight)
{
	open_endpoints(&a, &b, tcp, MORI_IO_HOST);
	assert_non_null(method_of(&a, &b));
	for (int i = 0; i < 50; i++)
		start(&a, &b, whole(MORI_IO_WRITE));
	close_endpoints(&a, &b);
}

TEST(engines_with_no_backend_in_common_fail_until_they_have_one)
{
	struct mori_io_session *session;

	open_endpoints(&a, &b, (struct mori_io_config){ .backends = MORI_IO_NO_BACKEND },
		       MORI_IO_HOST);
	assert_int_equal(mori_io_engine_set_backends(a.engine, MORI_IO_TCP, NULL), 0);
	assert_int_equal(mori_io_session_create(a.memory, &b.desc, &session), -EOPNOTSUPP);
	assert_int_equal(mori_io_engine_set_backends(b.engine, MORI_IO_RDMA, NULL), -EBUSY);
	assert_int_equal(mori_io_engine_set_backends(b.engine, MORI_IO_TCP, NULL), 0);
	assert_string_equal(method_of(&a, &b), "TCP");
	close_endpoints(&a, &b);
}

TEST(bad_settings_and_pointers_are_named)
{
	struct mori_io_config config = { "a", "127.0.0.1", .backends = MORI_IO_TCP };
	struct mori_io_engine *engine;
	struct mori_io_memory *memory;

	config.tuning.queues = 33;
	assert_int_equal(mori_io_engine_create(&config, &engine), -EINVAL);
	assert_contains(mori_last_error(), "queues is 33; use 1 to 32");
	config.tuning.queues = 0;
	setenv("MORI_IO_CHUNK_BYTES", "1", 1);
	assert_int_equal(mori_io_engine_create(&config, &engine), -EINVAL);
	assert_contains(mori_last_error(), "MORI_IO_CHUNK_BYTES is 1");
	unsetenv("MORI_IO_CHUNK_BYTES");
	open_engine(&a, "a", tcp);
	config.port = a.self.port;
	assert_int_equal(mori_io_engine_create(&config, &engine), -EADDRINUSE);
	assert_int_equal(mori_io_memory_register(a.engine, (void *)4096, 1, MORI_IO_HOST, &memory),
			 -EFAULT);
	assert_int_equal(mori_io_memory_register(a.engine, &a, 0, MORI_IO_HOST, &memory), -EINVAL);
	assert_int_equal(mori_io_memory_register(a.engine, &a, 8, 5, &memory), -ENODEV);
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
}

TEST(the_benchmark_notices_a_missing_byte_and_a_stray_one)
{
	struct mori_bench_io_settings settings = { "127.0.0.1", MORI_IO_TCP, MORI_BENCH_IO_CPU,
						   .pairs = 1 };
	struct mori_bench_io_shape shape = { 300000, 9, 300001 };
	static const uint64_t flips[] = { 0, 1 << 20, 1200003, 2700007, 2700008, 2700040 };
	struct mori_bench_endpoint endpoint = { 0 };
	char wrong[160], where[32];
	uint8_t *bytes;

	assert_int_equal(mori_bench_endpoint_open(&endpoint, "endpoint", &settings, SIZE), 0);
	bytes = mori_io_memory_start(endpoint.buffers[0].memory);
	assert_int_equal(mori_bench_endpoint_fill(&endpoint, &shape, 1, false), 0);
	for (uint64_t i = 0; i < shape.batch * shape.stride; i++)
		bytes[i] ^= i % shape.stride < shape.size ? 0xff : 0;
	assert_int_equal(mori_bench_endpoint_verify(&endpoint, &shape, 1, wrong, sizeof(wrong)), 0);
	assert_string_equal(wrong, "");
	for (size_t i = 0; i < ARRAY_SIZE(flips); i++) {
		bytes[flips[i]] ^= 0xff;
		mori_bench_endpoint_verify(&endpoint, &shape, 1, wrong, sizeof(wrong));
		snprintf(where, sizeof(where), "byte %llu ", (unsigned long long)flips[i]);
		assert_contains(wrong, where);
		bytes[flips[i]] ^= 0xff;
	}
	mori_bench_endpoint_close(&endpoint);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_backend_moves_scattered_ranges_and_nothing_else),
		cmocka_unit_test(host_and_gpu_memory_of_one_node_meet_over_tcp),
		cmocka_unit_test(an_engine_may_be_its_own_peer),
		cmocka_unit_test(neighbours_merge_in_whatever_order_they_come),
		cmocka_unit_test(descriptors_survive_packing_and_any_damage_is_refused),
		cmocka_unit_test(a_descriptor_with_a_field_from_a_later_release_is_read),
		cmocka_unit_test(ranges_outside_either_memory_are_refused_without_wrapping),
		cmocka_unit_test(one_bad_word_anywhere_among_even_blocks_is_refused),
		cmocka_unit_test(ranges_may_be_freed_once_submitted_although_a_gpu_has_no_room_yet),
		cmocka_unit_test(the_target_refuses_a_wrong_secret_or_size),
		cmocka_unit_test(
			garbage_and_silence_on_the_control_port_cost_only_their_connections),
		cmocka_unit_test(deregistered_memory_is_never_touched),
		cmocka_unit_test(an_engine_copies_between_its_own_memories_with_no_peer_added),
		cmocka_unit_test(a_transfer_that_would_overwrite_its_own_source_is_refused),
		cmocka_unit_test(many_threads_share_an_engine),
		cmocka_unit_test(an_engine_ends_with_transfers_in_flight),
		cmocka_unit_test(engines_with_no_backend_in_common_fail_until_they_have_one),
		cmocka_unit_test(bad_settings_and_pointers_are_named),
		cmocka_unit_test(the_benchmark_notices_a_missing_byte_and_a_stray_one),
	};

	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
