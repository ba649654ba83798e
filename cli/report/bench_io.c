#include "cli/report/bench_io.h"

#include "common/json.h"

static const char *const columns[] = { "MsgSize (B)",	"BatchSize",	 "TotalSize (MB)",
				       "Max BW (GB/s)", "Avg BW (GB/s)", "Min Lat (us)",
				       "Avg Lat (us)" };

static double gbytes_per_s(const struct mori_bench_io_row *row, double usec)
{
	return row->bytes / MAX(usec, 1e-3) / 1e3;
}

static const char *op_name(const struct mori_bench_io_plan *plan)
{
	return plan->op == MORI_IO_WRITE ? "write" : "read";
}

static const char *memory_name(bool on_gpu)
{
	return on_gpu ? "gpu" : "cpu";
}

static const char *backend_name(enum mori_io_backend backend)
{
	return backend == MORI_IO_LOCAL ? "xgmi" : backend == MORI_IO_RDMA ? "rdma" : "tcp";
}

const struct mori_bench_io_row *mori_bench_io_wrong_row(const struct mori_bench_io_result *result)
{
	for (size_t i = 0; i < result->count; i++)
		if (result->rows[i].wrong[0])
			return &result->rows[i];
	return NULL;
}

static bool verified(const struct mori_bench_io_result *result)
{
	return !result->error && !mori_bench_io_wrong_row(result);
}

/* The first reason for a slower path, or NULL. */
static const char *fallback(const struct mori_bench_io_result *result)
{
	for (size_t i = 0; i < result->count; i++)
		if (result->rows[i].fallback[0])
			return result->rows[i].fallback;
	return NULL;
}

static void print_rule(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
		printf("+%.*s", (int)strlen(columns[i]) + 2, "--------------------");
	puts("+");
}

void mori_bench_io_print_head(const struct mori_bench_io_result *result)
{
	const struct mori_bench_io_path *path = &result->path;

	printf("%s, %s memory here and %s memory on %s, backend %s (%s), %d iterations\n",
	       op_name(result->plan), memory_name(path->initiator_on_gpu),
	       memory_name(path->target_on_gpu), path->target_name, backend_name(path->backend),
	       path->method, result->plan->iterations);
	print_rule();
	for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
		printf("| %s ", columns[i]);
	puts("|");
	print_rule();
	fflush(stdout);
}

void mori_bench_io_print_row(const struct mori_bench_io_row *row)
{
	const double values[] = { row->shape.size,
				  row->shape.batch,
				  row->bytes / 1e6,
				  gbytes_per_s(row, row->min_usec),
				  gbytes_per_s(row, row->mean_usec),
				  row->min_usec,
				  row->mean_usec };

	/* A small figure gets the digits that keep it from reading as zero. */
	for (size_t i = 0; i < ARRAY_SIZE(columns); i++)
		printf("| %*.*f ", (int)strlen(columns[i]),
		       i < 2		   ? 0
		       : values[i] < 0.001 ? 6
		       : values[i] < 0.1   ? 4
					   : 2,
		       values[i]);
	puts("|");
	fflush(stdout);
}

void mori_bench_io_print_foot(const struct mori_bench_io_result *result)
{
	MORI_AUTO_TEXT struct mori_text nics = { 0 };
	struct mori_io_nic_stats nic;
	struct mori_io_stats stats;

	print_rule();
	for (int i = 0; !mori_io_engine_nic_stats(result->engine, i, &nic); i++)
		if (nic.bytes)
			mori_text_item(&nics, ", ", "%s %.1f MB", nic.name, nic.bytes / 1e6);
	if (nics.length)
		printf("NICs: %s\n", mori_make_printable(nics.data));
	mori_io_engine_stats(result->engine, &stats);
	if (stats.path_failures)
		printf("A path failed %llu times, which the figures include; 'mori check' tells why.\n",
		       (unsigned long long)stats.path_failures);
	if (fallback(result))
		printf("Warning: %s.\n", fallback(result));
	if (verified(result))
		puts("Data verified.");
}

static json_t *row_json(const struct mori_bench_io_row *row)
{
	return json_pack("{s:I s:I s:f s:f s:f s:f s:f s:f s:b}", "size",
			 (json_int_t)row->shape.size, "batch", (json_int_t)row->shape.batch,
			 "gbytes_per_s", gbytes_per_s(row, row->median_usec), "usec",
			 row->median_usec, "max_gbytes_per_s", gbytes_per_s(row, row->min_usec),
			 "avg_gbytes_per_s", gbytes_per_s(row, row->mean_usec), "min_usec",
			 row->min_usec, "avg_usec", row->mean_usec, "verified", !row->wrong[0]);
}

static json_t *path_json(const struct mori_bench_io_result *result)
{
	const struct mori_bench_io_path *path = &result->path;
	json_t *nics = json_object();
	struct mori_io_nic_stats nic;
	struct mori_io_stats stats;

	for (int i = 0; !mori_io_engine_nic_stats(result->engine, i, &nic); i++)
		json_object_set_new(nics, nic.name, json_integer((json_int_t)nic.bytes));
	mori_io_engine_stats(result->engine, &stats);
	return json_pack("{s:s s:s s:s s:s s:s s:o s:I s:I s:I s:I}", "backend",
			 backend_name(path->backend), "method", path->method, "initiator_memory",
			 memory_name(path->initiator_on_gpu), "target_memory",
			 memory_name(path->target_on_gpu), "target", path->target_name, "nic_bytes",
			 nics, "transfers", (json_int_t)stats.transfers, "requests",
			 (json_int_t)stats.requests, "posts", (json_int_t)stats.posts,
			 "path_failures", (json_int_t)stats.path_failures);
}

void mori_bench_io_print_json(const struct mori_bench_io_result *result)
{
	json_t *rows = json_array();
	MORI_AUTO_JSON json_t *top = json_pack(
		"{s:i s:b s:s* s:s s:i}", "schema", 1, "verified", verified(result), "error",
		result->error, "op", op_name(result->plan), "iters", result->plan->iterations);
	MORI_AUTO_JSON json_t *path = result->engine ? path_json(result) : NULL;

	json_object_update(top, path);
	json_object_set_new(top, "fallback",
			    fallback(result) ? mori_json_new_text(fallback(result)) : json_null());
	for (size_t i = 0; i < result->count; i++)
		json_array_append_new(rows, row_json(&result->rows[i]));
	json_object_set_new(top, "rows", rows);
	json_dumpf(top, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
	putchar('\n');
}
