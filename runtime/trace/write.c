/* One file for all ranks: they agree on a time base, and rank 0 collects their parts. */
#include <stdlib.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"
#include "runtime/trace/format.h"

#define CLOCK_ROUNDS 32
#define PIECE_BYTES ((size_t)1 << 20)

struct time_base {
	int64_t origin, error; /* on this rank's clock */
};

static void keep_earlier(void *sum, const void *next, size_t size MORI_UNUSED)
{
	int64_t time, other;

	memcpy(&time, sum, sizeof(time));
	memcpy(&other, next, sizeof(other));
	if (other < time)
		memcpy(sum, &other, sizeof(other));
}

/*
 * No rank leaves a barrier before every rank has entered it. So each barrier gives a lower and an
 * upper bound on how far rank 0's clock is ahead of this rank's. The tightest bounds are kept.
 */
static int agree_on_time(struct mori_trace *trace, int failure, struct time_base *base)
{
	struct mori_bootstrap *bootstrap = trace->shmem->bootstrap;
	struct passage {
		int64_t entered, left;
	} mine[CLOCK_ROUNDS], root[CLOCK_ROUNDS];
	int64_t least = INT64_MIN, most = INT64_MAX, ahead, earliest;
	int err = 0;

	for (int i = 0; i < CLOCK_ROUNDS && !err; i++) {
		mine[i].entered = mori_now();
		err = mori_bootstrap_gather(bootstrap, "write the trace", failure, NULL, 0, NULL);
		mine[i].left = mori_now();
	}
	memcpy(root, mine, sizeof(root));
	if (!err)
		err = mori_bootstrap_broadcast(bootstrap, "compare clocks", 0, 0, root,
					       sizeof(root));
	if (err)
		return err;
	for (int i = 0; i < CLOCK_ROUNDS; i++) {
		least = MAX(least, root[i].entered - mine[i].left);
		most = MIN(most, root[i].left - mine[i].entered);
	}
	/* Clocks count from a boot, so two that cannot be told apart are the same clock. */
	ahead = least <= 0 && most >= 0 ? 0 : least + (most - least) / 2;
	base->error = ahead ? llabs(most - least) / 2 : 0;
	earliest = mori_trace_earliest(trace) + ahead;
	err = mori_bootstrap_reduce(bootstrap, "find the first event", 0, &earliest,
				    sizeof(earliest), keep_earlier);
	base->origin = earliest - ahead;
	return err;
}

/* Every part starts with a comma, which the first must lose. */
static void begin_file(FILE *out, const struct mori_trace_part *first)
{
	fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[", out);
	fwrite(first->text + 1, 1, first->size - 1, out);
}

static void end_file(FILE *out)
{
	fputs("\n]}\n", out);
}

/* A piece at a time, so that rank 0 needs little memory, and no step is long. */
static int fetch_part(struct mori_trace *trace, int rank, size_t size, const char *own, FILE *out)
{
	char *piece = out ? malloc(PIECE_BYTES) : NULL;
	int err = out && !piece ? mori_log_errno(ENOMEM, "collect the trace") : 0;
	size_t done = 0;

	do {
		size_t bytes = MIN(size - done, PIECE_BYTES);

		err = mori_bootstrap_fetch(trace->shmem->bootstrap, "collect the trace", err, rank,
					   rank == trace->rank ? (char *)own + done : piece, bytes);
		if (!err && piece)
			fwrite(piece, 1, bytes, out);
		done += bytes;
	} while (!err && done < size);
	free(piece);
	return err;
}

static int collect(struct mori_trace *trace, int failure, const struct mori_trace_part *mine,
		   FILE *out, struct mori_trace_totals *sum)
{
	struct extent {
		uint64_t size;
		struct mori_trace_totals totals;
	} own = { mine->size, mine->totals }, all[MORI_MAX_RANKS];
	int err = mori_bootstrap_gather(trace->shmem->bootstrap, "describe the events", failure,
					&own, sizeof(own), all);

	if (!err && out)
		begin_file(out, mine);
	for (int rank = 0; rank < trace->ranks && !err; rank++) {
		sum->events += all[rank].totals.events;
		sum->unpaired += all[rank].totals.unpaired;
		sum->overwritten += all[rank].totals.overwritten;
		if (rank)
			err = fetch_part(trace, rank, all[rank].size, mine->text, out);
	}
	if (!err && out)
		end_file(out);
	return err;
}

int mori_trace_write(struct mori_trace *trace, const char *path, struct mori_trace_totals *totals)
{
	struct mori_trace_totals sum = { 0 };
	struct mori_trace_part part = { 0 };
	struct mori_new_file file = { 0 };
	struct time_base base = { 0 };
	int err;

	if (!trace || trace->ranks == 1)
		return mori_trace_write_own(trace, path, totals);
	if (!trace->shmem)
		return mori_log_error(EINVAL, "write the trace before mori_shmem_finalize()");
	err = agree_on_time(trace, trace->rank ? 0 : mori_new_file_open(&file, path), &base);
	if (err)
		return mori_new_file_close(&file, err);
	err = mori_trace_describe(trace, base.origin, base.error, &part);
	err = collect(trace, err, &part, file.stream, &sum);
	free(part.text);
	if (err)
		return mori_new_file_close(&file, err);
	err = mori_bootstrap_gather(trace->shmem->bootstrap, "close the trace",
				    mori_new_file_close(&file, 0), NULL, 0, NULL);
	return err ? err : mori_trace_give_totals(totals, &sum);
}

int mori_trace_write_own(struct mori_trace *trace, const char *path,
			 struct mori_trace_totals *totals)
{
	struct mori_trace_part part = { 0 };
	struct mori_new_file file;
	int err = trace ? mori_new_file_open(&file, path)
			: mori_log_error(EINVAL, "the trace is NULL");

	if (err)
		return err;
	err = mori_trace_describe(trace, mori_trace_earliest(trace), 0, &part);
	if (!err) {
		begin_file(file.stream, &part);
		end_file(file.stream);
	}
	free(part.text);
	err = mori_new_file_close(&file, err);
	return err ? err : mori_trace_give_totals(totals, &part.totals);
}
