#include "bench/gpu/rccl.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/gpu/driver.h"

#define RCCL "librccl.so.1"
#define NCCL "libnccl.so.2"
#define WAIT_SECONDS 30
#define TIMED_CALLS 5

/* The RCCL beside the HIP runtime in use was built for that runtime. */
static void *open_library(enum mori_device_kind kind)
{
	char why[PATH_MAX], folder[PATH_MAX], path[PATH_MAX + sizeof(RCCL) + 1];
	void *hip = kind == MORI_DEVICE_HIP ? mori_hip_library_open(why, sizeof(why)) : NULL;
	void *library = NULL;

	if (hip && !dlinfo(hip, RTLD_DI_ORIGIN, folder)) {
		snprintf(path, sizeof(path), "%s/" RCCL, folder);
		library = dlopen(path, RTLD_NOW);
	}
	return library ? library : dlopen(hip ? RCCL : NCCL, RTLD_NOW);
}

static int check(const struct mori_rccl *rccl, const char *call, rccl_result result)
{
	return result ? mori_log_error(result == MORI_RCCL_REMOTE_ERROR ? ECONNRESET : EIO,
				       "%s: %s", call, rccl->ncclGetErrorString(result))
		      : 0;
}
#define CALL(rccl, symbol, ...) check(rccl, #symbol, (rccl)->symbol(__VA_ARGS__))

int mori_rccl_open(struct mori_rccl *rccl, rccl_id *id)
{
#define SYMBOL(symbol, result, parameters) { #symbol, offsetof(struct mori_rccl, symbol) },
	static const struct mori_driver_symbol symbols[] = { MORI_RCCL_CALLS(SYMBOL) };
	void *library = open_library(mori_gpu_info(rccl->load.gpu)->kind);
	int err;

	if (!library)
		return mori_log_error(ENOENT, "%s", dlerror());
	for (size_t i = 0; i < ARRAY_SIZE(symbols); i++) {
		void *function = dlsym(library, symbols[i].name);

		if (!function)
			return mori_log_error(ENOENT, "%s", dlerror());
		memcpy((char *)rccl + symbols[i].offset, &function, sizeof(function));
	}
	err = mori_gpu_make_current(rccl->load.gpu) ?: CALL(rccl, ncclGetVersion, &rccl->version);
	return err || rccl->rank ? err : CALL(rccl, ncclGetUniqueId, id);
}

int mori_rccl_connect(struct mori_rccl *rccl, const rccl_id *id)
{
	return CALL(rccl, ncclCommInitRank, &rccl->comm, rccl->ranks, *id, rccl->rank);
}

/* After a network error the stream never ends, and only the communicator tells why. */
static int wait_for(struct mori_rccl *rccl)
{
	int64_t deadline = mori_deadline_in(WAIT_SECONDS);
	int err;

	while ((err = mori_gpu_stream_query(rccl->load.gpu, rccl->load.stream)) == -EAGAIN) {
		rccl_result result = 0;

		err = CALL(rccl, ncclCommGetAsyncError, rccl->comm, &result);
		if (err || (result && result != MORI_RCCL_IN_PROGRESS))
			return err ? err : check(rccl, "ncclCommGetAsyncError", result);
		if (mori_deadline_passed(deadline))
			return mori_log_error(ETIMEDOUT, "it did not end in %d s", WAIT_SECONDS);
		poll(NULL, 0, 1);
	}
	return err;
}

/* What a rank has for each other rank. */
static size_t share_bytes(const struct mori_rccl *rccl)
{
	return rccl->load.bytes / rccl->ranks / MORI_PATTERN_CHUNK * MORI_PATTERN_CHUNK;
}

struct collective {
	int (*call)(struct mori_rccl *rccl);
	int (*compare)(struct mori_rccl *rccl, uint32_t seed);
	uint32_t seed; /* of rank 0's input */
	int crossings; /* how often each byte that is for another rank crosses a link */
};

static int run_calls(struct mori_rccl *rccl, const struct collective *collective, int calls,
		     double *seconds)
{
	struct mori_load *load = &rccl->load;
	uint32_t seed = collective->seed + calls;
	int err = mori_load_fill(load, load->buffers[0], load->bytes,
				 seed + rccl->rank * MORI_PATTERN_STRIDE);

	/* An untimed call makes the connections, and lines the ranks up. */
	if (!err)
		err = collective->call(rccl);
	if (!err)
		err = mori_gpu_event_record(load->gpu, load->start, load->stream);
	for (int i = 0; i < calls && !err; i++)
		err = collective->call(rccl);
	if (!err)
		err = mori_gpu_event_record(load->gpu, load->end, load->stream);
	if (!err)
		err = wait_for(rccl);
	if (!err)
		err = mori_gpu_event_elapsed(load->gpu, load->start, load->end, seconds);
	return err ? err : collective->compare(rccl, seed);
}

/* Wrong data shows only at the end, so that no other rank is left waiting. */
static int measure(struct mori_rccl *rccl, const struct collective *collective, double *rate)
{
	double seconds = 0, bytes = (double)share_bytes(rccl) * (rccl->ranks - 1);
	int err = run_calls(rccl, collective, 0, &seconds);

	if (!err)
		err = run_calls(rccl, collective, TIMED_CALLS, &seconds);
	if (!err)
		*rate = 1e-9 * bytes * collective->crossings * TIMED_CALLS / MAX(seconds, 1e-9);
	return err ? err : mori_load_finish(&rccl->load);
}

static int all_reduce(struct mori_rccl *rccl)
{
	return CALL(rccl, ncclAllReduce, rccl->load.buffers[0], rccl->load.buffers[1],
		    share_bytes(rccl) * rccl->ranks / sizeof(int32_t), MORI_RCCL_INT32,
		    MORI_RCCL_SUM, rccl->comm, rccl->load.stream);
}

static int compare_sum(struct mori_rccl *rccl, uint32_t seed)
{
	return mori_load_compare(&rccl->load, rccl->load.buffers[1],
				 share_bytes(rccl) * rccl->ranks, seed, rccl->ranks);
}

int mori_rccl_all_reduce(struct mori_rccl *rccl, double *rate)
{
	return measure(rccl, &(struct collective){ all_reduce, compare_sum, 100, 2 }, rate);
}

/* The libraries spell their own all-to-all differently, and older ones have none. */
static int all_to_all(struct mori_rccl *rccl)
{
	size_t bytes = share_bytes(rccl);
	int err = check(rccl, "ncclGroupStart", rccl->ncclGroupStart());

	for (int peer = 0; peer < rccl->ranks && !err; peer++) {
		err = CALL(rccl, ncclSend, rccl->load.buffers[0] + peer * bytes,
			   bytes / sizeof(int32_t), MORI_RCCL_INT32, peer, rccl->comm,
			   rccl->load.stream);
		if (!err)
			err = CALL(rccl, ncclRecv, rccl->load.buffers[1] + peer * bytes,
				   bytes / sizeof(int32_t), MORI_RCCL_INT32, peer, rccl->comm,
				   rccl->load.stream);
	}
	return err ? err : check(rccl, "ncclGroupEnd", rccl->ncclGroupEnd());
}

static int compare_shares(struct mori_rccl *rccl, uint32_t seed)
{
	size_t bytes = share_bytes(rccl);
	uint32_t first_word = rccl->rank * bytes / sizeof(int32_t);
	int err = 0;

	for (int peer = 0; peer < rccl->ranks && !err; peer++)
		err = mori_load_compare(&rccl->load, rccl->load.buffers[1] + peer * bytes, bytes,
					seed + peer * MORI_PATTERN_STRIDE + first_word, 1);
	return err;
}

int mori_rccl_all_to_all(struct mori_rccl *rccl, double *rate)
{
	return measure(rccl, &(struct collective){ all_to_all, compare_shares, 200, 1 }, rate);
}
