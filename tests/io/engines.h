/* For tests with two engines in one process: `a` starts transfers, and `b` is the target. */
#ifndef MORI_TESTS_IO_ENGINES_H
#define MORI_TESTS_IO_ENGINES_H

#include <errno.h>
#include <mori/io.h>
#include <poll.h>
#include <stdlib.h>

#include "bench/io/pattern.h"
#include "runtime/base/clock.h"
#include "runtime/base/util.h"
#include "tests/unit/unit.h"

#define SIZE (4 << 20)

struct endpoint {
	struct mori_io_engine *engine;
	struct mori_io_engine_desc self;
	struct mori_io_memory *memory;
	struct mori_io_memory_desc desc;
	uint8_t *bytes;
};

static inline void open_engine(struct endpoint *endpoint, const char *key,
			       struct mori_io_config config)
{
	config.key = key;
	config.host = "127.0.0.1";
	config.device_kind = MORI_DEVICE_CPU;
	assert_int_equal(mori_io_engine_create(&config, &endpoint->engine), 0);
	mori_io_engine_describe(endpoint->engine, &endpoint->self);
}

static inline void give_memory(struct endpoint *endpoint, int device, uint64_t seed)
{
	assert_int_equal(mori_io_memory_alloc(endpoint->engine, SIZE, device, &endpoint->memory),
			 0);
	mori_io_memory_describe(endpoint->memory, &endpoint->desc);
	endpoint->bytes = mori_io_memory_start(endpoint->memory);
	mori_pattern_fill(endpoint->bytes, 0, SIZE, seed);
}

static inline void open_endpoints(struct endpoint *a, struct endpoint *b,
				  struct mori_io_config config, int device)
{
	open_engine(a, "a", config);
	open_engine(b, "b", config);
	give_memory(a, device, 1);
	give_memory(b, device, 2);
	assert_int_equal(mori_io_peer_add(a->engine, &b->self), 0);
}

static inline void close_endpoints(struct endpoint *a, struct endpoint *b)
{
	assert_int_equal(mori_io_engine_destroy(a->engine), 0);
	assert_int_equal(mori_io_engine_destroy(b->engine), 0);
}

static inline struct mori_io_status *start(struct endpoint *a, struct endpoint *b,
					   struct mori_io_request request)
{
	struct mori_io_status *status = NULL;

	assert_int_equal(mori_io_submit(a->memory, &b->desc, &request, &status), 0);
	return status;
}

static char failure[1024], fallback[1024];

/* Waits and releases; the texts go to `failure` and `fallback`. */
static inline int finish(struct mori_io_status *status)
{
	int result = mori_io_status_wait(status, -1);

	MORI_COPY_TEXT(failure, mori_io_status_message(status));
	MORI_COPY_TEXT(fallback, mori_io_status_fallback(status));
	mori_io_status_release(status);
	return result;
}

static inline struct mori_io_request whole(enum mori_io_op op)
{
	static const struct mori_io_range all = { 0, 0, SIZE };

	return (struct mori_io_request){ op, &all, 1 };
}

/* Runs a request, and compares all of both memories with a plain copy of each range. */
static inline void move_and_compare(struct endpoint *a, struct endpoint *b,
				    struct mori_io_request request)
{
	uint8_t *local = malloc(SIZE), *remote = malloc(SIZE);

	memcpy(local, a->bytes, SIZE);
	memcpy(remote, b->bytes, SIZE);
	for (size_t i = 0; i < request.count; i++) {
		const struct mori_io_range *r = &request.ranges[i];

		if (request.op == MORI_IO_WRITE)
			memcpy(remote + r->remote_offset, local + r->local_offset, r->size);
		else
			memcpy(local + r->local_offset, remote + r->remote_offset, r->size);
	}
	if (finish(start(a, b, request)))
		fail_msg("%s", failure);
	assert_int_equal(memcmp(local, a->bytes, SIZE), 0);
	assert_int_equal(memcmp(remote, b->bytes, SIZE), 0);
	free(local);
	free(remote);
}

/* Ranges of many sizes and alignments, in a different order in each memory, both ways. */
static inline void scatter_both_ways(struct endpoint *a, struct endpoint *b)
{
	static const size_t counts[] = { 1, 2, 16, 512, 16384 };
	struct mori_io_range *ranges = calloc(16384, sizeof(*ranges));
	unsigned int seed = 7;

	for (size_t c = 0; c < 2 * ARRAY_SIZE(counts); c++) {
		size_t count = counts[c / 2], cell = SIZE / count;

		for (size_t i = 0; i < count; i++) {
			size_t size = rand_r(&seed) % 4 ? rand_r(&seed) % cell : cell;

			ranges[i] = (struct mori_io_range){
				i * cell + rand_r(&seed) % (cell - size + 1),
				(i * 7 + 3) % count * cell + rand_r(&seed) % (cell - size + 1), size
			};
		}
		mori_pattern_fill(a->bytes, 0, SIZE, 10 + c);
		move_and_compare(a, b,
				 (struct mori_io_request){ c % 2 ? MORI_IO_READ : MORI_IO_WRITE,
							   ranges, count });
	}
	free(ranges);
}

/* Waits for the next failure of @kind, and drops the others before it. */
static inline struct mori_io_failure next_failure(struct endpoint *endpoint,
						  enum mori_io_failure_kind kind)
{
	int64_t deadline = mori_deadline_in(30);
	struct mori_io_failure taken = { 0 };

	while (taken.kind != kind) {
		assert_false(mori_deadline_passed(deadline));
		if (mori_io_engine_take_failure(endpoint->engine, &taken))
			poll(NULL, 0, 1);
	}
	return taken;
}

static inline struct mori_io_stats stats_of(struct endpoint *endpoint)
{
	struct mori_io_stats stats;

	mori_io_engine_stats(endpoint->engine, &stats);
	return stats;
}

static inline const char *method_of(struct endpoint *a, struct endpoint *b)
{
	struct mori_io_session *session;
	const char *method;

	assert_int_equal(mori_io_session_create(a->memory, &b->desc, &session), 0);
	mori_io_session_backend(session, &method);
	mori_io_session_destroy(session);
	return method;
}

static inline void assert_untouched(const struct endpoint *endpoint, uint64_t seed)
{
	uint8_t *expected = malloc(SIZE);

	mori_pattern_fill(expected, 0, SIZE, seed);
	assert_int_equal(memcmp(endpoint->bytes, expected, SIZE), 0);
	free(expected);
}

#endif
