/* The process that starts the transfers and times them. */
#include <stdlib.h>

#include "bench/io/target.h"
#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/base/text.h"

#define KEEPALIVE_INTERVAL (10 * MORI_SECOND)
#define WARM_UPS 3

struct mori_bench_io {
	const struct mori_bench_io_plan *plan;
	mori_bench_io_rpc *rpc;
	void *context;
	struct mori_bench_endpoint endpoint;
	struct mori_io_memory_desc remotes[MORI_BENCH_IO_MAX_PAIRS];
	struct mori_io_session *sessions[MORI_BENCH_IO_MAX_PAIRS];
	struct mori_io_range *ranges;
	struct mori_io_status **statuses;
	double *times;
	uint64_t seed;
	int64_t last_sent;
};

static int call_target(struct mori_bench_io *bench, json_t *request, json_t **reply)
{
	const char *error;
	int err;

	bench->last_sent = mori_now();
	*reply = NULL;
	err = bench->rpc(bench->context, request, reply);
	error = json_string_value(json_object_get(*reply, "error"));
	return error ? mori_log_error(EIO, "at the target: %s", error) : err;
}

/* Returns how many bytes, or 0. */
static size_t decode_descriptor(const json_t *hex, uint8_t bytes[MORI_IO_PACKED_SIZE])
{
	size_t size = json_string_length(hex) / 2;

	return size <= MORI_IO_PACKED_SIZE && mori_from_hex(json_string_value(hex), bytes, size)
		       ? size
		       : 0;
}

static int connect_target(struct mori_bench_io *bench, json_t *reply,
			  struct mori_bench_io_path *path)
{
	uint8_t bytes[MORI_IO_PACKED_SIZE];
	struct mori_io_engine_desc target;
	size_t size = decode_descriptor(json_object_get(reply, "engine"), bytes);
	int err = mori_io_engine_desc_unpack(bytes, size, &target);

	if (!err)
		err = mori_io_peer_add(bench->endpoint.engine, &target);
	for (int i = 0; i < bench->endpoint.count && !err; i++) {
		size = decode_descriptor(json_array_get(json_object_get(reply, "memories"), i),
					 bytes);
		err = mori_io_memory_desc_unpack(bytes, size, &bench->remotes[i]);
		if (!err)
			err = mori_io_session_create(bench->endpoint.buffers[i].memory,
						     &bench->remotes[i], &bench->sessions[i]);
	}
	if (err)
		return err;
	path->backend = mori_io_session_backend(bench->sessions[0], &path->method);
	path->initiator_on_gpu = bench->endpoint.buffers[0].gpu;
	path->target_on_gpu = bench->remotes[0].device != MORI_IO_HOST;
	MORI_COPY_TEXT(path->target_name, target.hostname);
	return 0;
}

static int set_up(struct mori_bench_io *bench, struct mori_bench_io_path *path)
{
	const struct mori_bench_io_plan *plan = bench->plan;
	uint64_t size = 0, batch = 1;
	json_t *reply = NULL;
	int err;

	for (size_t i = 0; i < plan->shape_count; i++) {
		size = MAX(size, mori_bench_endpoint_extent(&plan->shapes[i]));
		batch = MAX(batch, plan->shapes[i].batch);
	}
	bench->ranges = calloc(batch, sizeof(*bench->ranges));
	bench->statuses = calloc(batch * plan->initiator.pairs, sizeof(*bench->statuses));
	bench->times = calloc(plan->iterations, sizeof(*bench->times));
	if (!bench->ranges || !bench->statuses || !bench->times)
		return mori_log_errno(ENOMEM, "prepare a batch of %llu", (unsigned long long)batch);
	err = mori_bench_endpoint_open(&bench->endpoint, "initiator", &plan->initiator, size);
	if (!err)
		err = call_target(bench, mori_bench_io_start_request(&plan->target, size), &reply);
	if (!err)
		err = connect_target(bench, reply, path);
	json_decref(reply);
	return err;
}

int mori_bench_io_open(const struct mori_bench_io_plan *plan, mori_bench_io_rpc *rpc, void *context,
		       struct mori_bench_io **result, struct mori_bench_io_path *path)
{
	struct mori_bench_io *bench = calloc(1, sizeof(*bench));

	*result = bench;
	if (!bench)
		return mori_log_errno(ENOMEM, "start the initiator");
	*bench = (struct mori_bench_io){ plan, rpc, context };
	return set_up(bench, path);
}

struct mori_io_engine *mori_bench_io_engine(struct mori_bench_io *bench)
{
	return bench->endpoint.engine;
}

void mori_bench_io_close(struct mori_bench_io *bench)
{
	if (!bench)
		return;
	mori_bench_endpoint_close(&bench->endpoint);
	free(bench->ranges);
	free(bench->statuses);
	free(bench->times);
	free(bench);
}

static int submit(struct mori_bench_io *bench, int pair, const struct mori_io_request *request,
		  struct mori_io_status **status)
{
	if (bench->plan->no_session)
		return mori_io_submit(bench->endpoint.buffers[pair].memory, &bench->remotes[pair],
				      request, status);
	return mori_io_session_submit(bench->sessions[pair], request, status);
}

static int run_batch(struct mori_bench_io *bench, struct mori_bench_io_row *row, double *usec)
{
	uint64_t batch = row->shape.batch;
	struct mori_io_request request = { bench->plan->op,
					   .count = bench->plan->one_at_a_time ? 1 : batch };
	int64_t start = mori_now();
	size_t count = 0;
	int err = 0;

	for (uint64_t first = 0; first < batch; first += request.count) {
		request.ranges = &bench->ranges[first];
		for (int pair = 0; pair < bench->endpoint.count && !err; pair++) {
			err = submit(bench, pair, &request, &bench->statuses[count]);
			count += !err;
		}
	}
	mori_io_status_wait_all(bench->statuses, count, -1);
	*usec = (double)(mori_now() - start) / MORI_MICROSECOND;
	for (size_t i = 0; i < count; i++) {
		int result = mori_io_status_wait(bench->statuses[i], 0);

		if (result && !err)
			err = mori_log_error(result, "a transfer failed: %s",
					     mori_io_status_message(bench->statuses[i]));
		if (!row->fallback[0])
			MORI_COPY_TEXT(row->fallback, mori_io_status_fallback(bench->statuses[i]));
		mori_io_status_release(bench->statuses[i]);
	}
	if (!err && start - bench->last_sent > KEEPALIVE_INTERVAL) {
		bench->last_sent = start;
		err = bench->rpc(bench->context, json_pack("{s:s}", "do", "keepalive"), NULL);
	}
	return err;
}

static int request_work(struct mori_bench_io *bench, const char *what,
			struct mori_bench_io_row *row)
{
	const struct mori_bench_io_shape *shape = &row->shape;
	json_t *request = json_pack("{s:s s:[III] s:I}", "do", what, "shape",
				    (json_int_t)shape->size, (json_int_t)shape->batch,
				    (json_int_t)shape->stride, "seed", (json_int_t)bench->seed);
	json_t *reply;
	int err = call_target(bench, request, &reply);
	const char *wrong = json_string_value(json_object_get(reply, "wrong"));

	if (wrong)
		MORI_COPY_TEXT(row->wrong, wrong);
	else if (!err)
		err = mori_log_error(EPROTO, "the target's reply cannot be read");
	json_decref(reply);
	return err;
}

static void summarise(struct mori_bench_io_row *row, double *times, int count)
{
	row->median_usec = mori_median(times, count);
	row->min_usec = times[0];
	for (int i = 0; i < count; i++)
		row->mean_usec += times[i] / count;
}

int mori_bench_io_measure(struct mori_bench_io *bench, const struct mori_bench_io_shape *shape,
			  struct mori_bench_io_row *row)
{
	bool writing = bench->plan->op == MORI_IO_WRITE;
	int iterations = bench->plan->iterations, err = 0;
	double unused;

	*row = (struct mori_bench_io_row){ *shape, (double)shape->size * shape->batch *
							   bench->endpoint.count };
	for (uint64_t i = 0; i < shape->batch; i++)
		bench->ranges[i] =
			(struct mori_io_range){ i * shape->stride, i * shape->stride, shape->size };
	/* The patterns come after the warm-up, so that only timed transfers can make them right. */
	for (int i = 0; i < MIN(WARM_UPS, 1 + iterations / 8) && !err; i++)
		err = run_batch(bench, row, &unused);
	row->fallback[0] = '\0';
	bench->seed++;
	if (!err)
		err = mori_bench_endpoint_fill(&bench->endpoint, shape, bench->seed, writing);
	if (!err)
		err = request_work(bench, writing ? "fill destination" : "fill source", row);
	for (int i = 0; i < iterations && !err; i++)
		err = run_batch(bench, row, &bench->times[i]);
	if (err)
		return err;
	summarise(row, bench->times, iterations);
	if (writing)
		return request_work(bench, "verify", row);
	return mori_bench_endpoint_verify(&bench->endpoint, shape, bench->seed, row->wrong,
					  sizeof(row->wrong));
}
