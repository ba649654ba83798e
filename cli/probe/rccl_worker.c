/* One rank of check's RCCL step. */
#include <mori/shmem.h>
#include <unistd.h>

#include "bench/gpu/rccl.h"
#include "cli/probe/workloads.h"
#include "cli/util/command.h"
#include "runtime/base/clock.h"
#include "runtime/base/log.h"

#define BUFFER_BYTES ((size_t)256 << 20)
#define TCP_BUFFER_BYTES ((size_t)8 << 20)
#define ID_SECONDS 100

/* Takes @result. */
static void report_step(struct mori_channel *agent, const char *step, int err, json_t *result)
{
	mori_json_set_text(result, "step", step);
	if (err)
		mori_json_set_text(result,
				   err == -EBUSY    ? "busy"
				   : err == -ENOENT ? "absent"
						    : "error",
				   mori_last_error());
	/* A rank that has lost another only waited for it, like one that hung. */
	if (err == -EILSEQ || err == -ETIMEDOUT || err == -ECONNRESET)
		mori_json_set_bool(result, err == -EILSEQ ? "wrong" : "hung", true);
	mori_worker_emit(agent, "step", json_pack("{so}", "result", result));
}

static int open_rank(struct mori_channel *agent, const json_t *request, struct mori_rccl *rccl)
{
	struct mori_shmem_config config = { sizeof(config) };
	size_t bytes = mori_json_true(request, "tcp") ? TCP_BUFFER_BYTES : BUFFER_BYTES;
	json_t *result = json_pack("{sI}", "bytes", (json_int_t)bytes);
	rccl_id id = { 0 };
	int count, err = mori_device_find(&config.device, &count);

	if (!err)
		err = mori_shmem_read_launcher(&config);
	rccl->rank = config.rank;
	rccl->ranks = config.ranks;
	if (!err)
		err = mori_load_open(&rccl->load, config.device, config.device_index, bytes);
	if (!err)
		err = mori_rccl_open(rccl, &id);
	if (!err)
		mori_json_set_int(result, "version", rccl->version);
	if (!err && !rccl->rank)
		json_object_set_new(result, "id", mori_json_new_hex(&id, sizeof(id)));
	report_step(agent, "open", err, result);
	return err;
}

static int run_collective(struct mori_channel *agent, struct mori_rccl *rccl, const char *name,
			  int (*run)(struct mori_rccl *rccl, double *rate))
{
	double rate = 0;
	int err = run(rccl, &rate);

	report_step(agent, name, err, err ? json_object() : json_pack("{sf}", "bus_rate", rate));
	return err == -EILSEQ ? 0 : err;
}

int mori_rccl_worker(struct mori_channel *agent, json_t *request)
{
	MORI_AUTO_JSON json_t *message = NULL;
	struct mori_rccl rccl = { 0 };
	rccl_id id;
	int err;

	mori_log_set_level(MORI_LOG_OFF);
	/* The coordinator reads the chosen network from this log. */
	setenv("NCCL_DEBUG", "INFO", true);
	setenv("NCCL_DEBUG_SUBSYS", "INIT", true);
	setenv("NCCL_DEBUG_FILE", "", true);
	setvbuf(stdout, NULL, _IOLBF, 0);
	err = open_rank(agent, request, &rccl);
	if (mori_channel_receive(agent, &message, mori_deadline_in(ID_SECONDS)) || err ||
	    !mori_from_hex(mori_json_text(message, "id", ""), &id, sizeof(id)))
		return MORI_EXIT_OK;
	err = mori_rccl_connect(&rccl, &id);
	report_step(agent, "connect", err, json_object());
	if (!err)
		err = run_collective(agent, &rccl, "all_reduce", mori_rccl_all_reduce);
	if (!err)
		err = run_collective(agent, &rccl, "all_to_all", mori_rccl_all_to_all);
	/* After an error, the library's kernel may still run, and its exit handlers would wait. */
	if (err)
		_exit(MORI_EXIT_OK);
	rccl.ncclCommDestroy(rccl.comm);
	mori_load_close(&rccl.load);
	return MORI_EXIT_OK;
}
