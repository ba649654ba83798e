/*
 * The workload of `mori bench-io`. The initiator sends JSON requests through a mori_bench_io_rpc,
 * and the target replies. Calls return 0 or -errno, with mori_last_error().
 */
#ifndef MORI_BENCH_IO_BENCH_H
#define MORI_BENCH_IO_BENCH_H

#include <jansson.h>
#include <mori/io.h>

#define MORI_BENCH_IO_MAX_PAIRS 16

enum mori_bench_io_memory {
	MORI_BENCH_IO_ANY_MEMORY, /* a GPU's, if the node has one */
	MORI_BENCH_IO_CPU,
	MORI_BENCH_IO_GPU,
};

/* What the initiator or the target sets up. */
struct mori_bench_io_settings {
	const char *host; /* NULL for the engine's choice */
	unsigned int backends;
	enum mori_bench_io_memory memory;
	bool own_memory; /* host memory that the engine did not allocate */
	int first_gpu;	 /* -1 for the second if there is one */
	int pairs;	 /* buffers, each on the next GPU */
	int timeout_ms;
	struct mori_io_tuning tuning;
};

/* One row's ranges: each begins `stride` after the one before, in both buffers. */
struct mori_bench_io_shape {
	uint64_t size, batch, stride;
};

struct mori_bench_io_plan {
	struct mori_bench_io_settings initiator, target;
	enum mori_io_op op;
	bool one_at_a_time; /* each range is a transfer of its own */
	bool no_session;
	int iterations;
	struct mori_bench_io_shape *shapes;
	size_t shape_count;
};

struct mori_bench_io_row {
	struct mori_bench_io_shape shape;
	double bytes;
	double min_usec, mean_usec, median_usec; /* from submitting to the end of the whole batch */
	char wrong[160];			 /* "" if every byte is right */
	char fallback[768]; /* why a timed transfer took a slower path, or "" */
};

/* What was really used. */
struct mori_bench_io_path {
	enum mori_io_backend backend;
	const char *method;
	bool initiator_on_gpu, target_on_gpu;
	char target_name[72];
};

/* Sends @request, which it takes, to the target. With a @reply, it waits for that. */
typedef int mori_bench_io_rpc(void *context, json_t *request, json_t **reply);

struct mori_bench_io;

int mori_bench_io_open(const struct mori_bench_io_plan *plan, mori_bench_io_rpc *rpc, void *context,
		       struct mori_bench_io **bench, struct mori_bench_io_path *path);
int mori_bench_io_measure(struct mori_bench_io *bench, const struct mori_bench_io_shape *shape,
			  struct mori_bench_io_row *row);
struct mori_io_engine *mori_bench_io_engine(struct mori_bench_io *bench);
void mori_bench_io_close(struct mori_bench_io *bench);

#endif
