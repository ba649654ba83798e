/* Each rank writes to the next node's rank on its rail, or to its neighbour, and reads it back. */
#include <stdlib.h>

#include "bench/selftest/selftest.h"
#include "runtime/base/log.h"
#include "runtime/gpu/gpu.h"

#define WORDS ((size_t)32 << 10)

/* The thirds of a rank's memory. */
enum slice {
	SENT,
	RECEIVED,
	READ_BACK,
	SLICE_COUNT
};
#define SLICE_BYTES (WORDS * sizeof(uint64_t))

struct descriptors {
	struct mori_io_engine_desc engine;
	struct mori_io_memory_desc memory;
};

struct transfer {
	const struct mori_selftest *selftest;
	struct mori_io_engine *engine;
	struct mori_io_memory *memory;
	uint64_t words[SLICE_COUNT][WORDS];
	struct descriptors all[]; /* of every rank */
};

static uint64_t word(int rank, size_t index)
{
	return (uint64_t)(rank + 1) << 32 | index;
}

static int start(struct transfer *transfer, int rank)
{
	const struct mori_selftest *selftest = transfer->selftest;
	enum mori_device_kind kind = mori_shmem_device(selftest->shmem);
	char key[32];
	struct mori_io_config config = { key,  selftest->host ? selftest->host : "127.0.0.1",
					 0,    selftest->backends,
					 kind, (int)(selftest->seconds * 1000) };
	int err;

	snprintf(key, sizeof(key), "rank %d", rank);
	err = mori_io_engine_create(&config, &transfer->engine);
	if (!err)
		err = mori_io_memory_alloc(transfer->engine, sizeof(transfer->words),
					   kind == MORI_DEVICE_CPU
						   ? MORI_IO_HOST
						   : mori_shmem_device_index(selftest->shmem),
					   &transfer->memory);
	if (err)
		return err;
	for (size_t i = 0; i < WORDS; i++)
		transfer->words[SENT][i] = word(rank, i);
	mori_io_engine_describe(transfer->engine, &transfer->all[rank].engine);
	mori_io_memory_describe(transfer->memory, &transfer->all[rank].memory);
	/* The zeros too, or what an earlier run left there could pass for a transfer. */
	return mori_gpu_copy(selftest->gpu, mori_io_memory_start(transfer->memory), transfer->words,
			     sizeof(transfer->words));
}

static int move(struct transfer *transfer, const struct descriptors *target, enum mori_io_op op,
		enum slice local)
{
	struct mori_io_range range = { local * SLICE_BYTES, RECEIVED * SLICE_BYTES, SLICE_BYTES };
	struct mori_io_status *status = NULL;
	int err = mori_io_submit(transfer->memory, &target->memory,
				 &(struct mori_io_request){ op, &range, 1 }, &status);

	if (!err && (err = mori_io_status_wait(status, -1)))
		err = mori_log_error(err, "a %s failed: %s", op == MORI_IO_WRITE ? "write" : "read",
				     mori_io_status_message(status));
	if (transfer->selftest->fallback && *mori_io_status_fallback(status))
		snprintf(transfer->selftest->fallback, transfer->selftest->fallback_size, "%s",
			 mori_io_status_fallback(status));
	mori_io_status_release(status);
	return err;
}

static int write_and_read_back(struct transfer *transfer, int rank,
			       const struct descriptors *target)
{
	int err = mori_io_peer_add(transfer->engine, &target->engine);

	if (!err)
		err = move(transfer, target, MORI_IO_WRITE, SENT);
	if (!err)
		err = move(transfer, target, MORI_IO_READ, READ_BACK);
	if (!err)
		err = mori_gpu_copy(transfer->selftest->gpu, transfer->words,
				    mori_io_memory_start(transfer->memory),
				    sizeof(transfer->words));
	for (size_t i = 0; i < WORDS && !err; i++)
		if (transfer->words[READ_BACK][i] != word(rank, i))
			err = mori_log_error(
				EILSEQ, "what was written and read back is wrong from byte %zu",
				i * sizeof(uint64_t));
	return err;
}

int mori_selftest_transfer(const struct mori_selftest *selftest)
{
	int rank = mori_shmem_rank(selftest->shmem), ranks = mori_shmem_ranks(selftest->shmem);
	int target =
		(rank + (ranks > selftest->ranks_per_node ? selftest->ranks_per_node : 1)) % ranks;
	struct transfer *transfer =
		calloc(1, sizeof(*transfer) + ranks * sizeof(struct descriptors));
	struct descriptors own;
	int err, collective_err;

	if (!transfer)
		return mori_log_errno(ENOMEM, "allocate the buffers");
	transfer->selftest = selftest;
	err = start(transfer, rank);
	own = transfer->all[rank];
	/* A rank that has failed still joins the gather, so that the others do not wait. */
	collective_err = mori_shmem_host_gather(selftest->shmem, &own, sizeof(own), transfer->all);
	if (!err && !collective_err && !transfer->all[target].memory.size)
		err = mori_log_error(ENOTCONN, "rank %d has no engine to write to", target);
	if (!err && !collective_err)
		err = write_and_read_back(transfer, rank, &transfer->all[target]);
	if (!collective_err)
		collective_err = mori_shmem_host_barrier(selftest->shmem);
	mori_io_engine_destroy(transfer->engine);
	free(transfer);
	return err ? err : collective_err;
}
