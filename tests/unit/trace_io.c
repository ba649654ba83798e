/* An IO engine in an application's own trace. */
#include <errno.h>
#include <mori/io.h>
#include <mori/trace.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/unit/unit.h"

#define BYTES 4096
#define ok(call) assert_int_equal(call, 0)

struct peer_engine {
	struct mori_io_engine *engine;
	struct mori_io_memory *memory;
};

static struct peer_engine open_engine(const char *key)
{
	struct mori_io_config config = { key, "127.0.0.1", 0, MORI_IO_TCP, MORI_DEVICE_CPU };
	struct peer_engine peer_engine = { 0 };

	ok(mori_io_engine_create(&config, &peer_engine.engine));
	ok(mori_io_memory_alloc(peer_engine.engine, BYTES, MORI_IO_HOST, &peer_engine.memory));
	return peer_engine;
}

static int move(struct peer_engine from, const struct mori_io_memory_desc *to, enum mori_io_op op,
		uint64_t bytes)
{
	struct mori_io_range range = { .size = bytes };
	struct mori_io_status *status = NULL;
	int err;

	ok(mori_io_submit(from.memory, to, &(struct mori_io_request){ op, &range, 1 }, &status));
	err = mori_io_status_wait(status, -1);
	mori_io_status_release(status);
	return err;
}

/* Closes the trace. */
static void read_trace(struct mori_trace *trace, uint64_t events, char *text, size_t size)
{
	struct mori_trace_totals totals = { sizeof(totals) };
	char path[] = "/tmp/mori-trace-io-XXXXXX";
	FILE *file;

	ok(close(mkstemp(path)));
	ok(mori_trace_write(trace, path, &totals));
	mori_trace_close(trace);
	file = fopen(path, "re");
	assert_non_null(file);
	text[fread(text, 1, size - 1, file)] = 0;
	fclose(file);
	ok(unlink(path));
	assert_int_equal(totals.events, events);
}

TEST(transfers_go_to_the_latest_trace_while_it_is_on)
{
	struct peer_engine own = open_engine("own"), peer = open_engine("peer");
	struct mori_io_engine_desc engine;
	struct mori_io_memory_desc memory;
	struct mori_trace *first, *second;
	char text[4096];

	mori_io_engine_describe(peer.engine, &engine);
	mori_io_memory_describe(peer.memory, &memory);
	ok(mori_io_peer_add(own.engine, &engine));
	ok(mori_trace_open(NULL, NULL, &first));
	ok(mori_trace_open(NULL, NULL, &second));
	assert_int_equal(mori_trace_add_io(first, NULL), -EINVAL);
	ok(mori_trace_add_io(first, own.engine));
	ok(move(own, &memory, MORI_IO_WRITE, 100));
	ok(mori_trace_start(first));
	ok(move(own, &memory, MORI_IO_WRITE, 200));

	ok(mori_trace_start(second));
	ok(mori_trace_add_io(second, own.engine));
	ok(move(own, &memory, MORI_IO_READ, 300));
	ok(mori_trace_stop(second));
	ok(move(own, &memory, MORI_IO_READ, 400));

	read_trace(first, 2, text, sizeof(text));
	assert_contains(text, "\"io: write\"");
	assert_contains(text, "\"bytes\":200}");
	ok(mori_trace_start(second));
	read_trace(second, 2, text, sizeof(text));
	assert_contains(text, "\"io: read\"");
	assert_contains(text, "\"bytes\":300}");
	/* The engine still holds the trace that was closed, and records in it. */
	ok(move(own, &memory, MORI_IO_WRITE, 500));
	ok(mori_io_engine_destroy(own.engine));
	ok(mori_io_engine_destroy(peer.engine));
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(
		transfers_go_to_the_latest_trace_while_it_is_on) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
