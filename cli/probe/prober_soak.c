/* An agent's part of a soak: a worker process for each GPU, and the sampler. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "cli/probe/prober.h"
#include "cli/probe/sampler.h"
#include "cli/probe/workloads.h"
#include "cli/util/lines.h"
#include "common/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/gpu/gpu.h"

/* A worker gives up on a kernel after 5 s, so by now it is stuck in the driver. */
#define SILENT_SECONDS 60

struct worker {
	struct mori_child *child; /* NULL once it has ended */
	struct mori_channel events;
	char address[16];
	int64_t overdue;
};

struct mori_prober_soak {
	struct mori_sampler *sampler;
	json_t *facts;
	struct worker workers[MORI_MAX_LOADED_GPUS];
	int count;
};

static json_t *add_record(const struct mori_prober_soak *soak, const struct worker *worker,
			  json_t *reply)
{
	json_t *event = mori_json_append_object(mori_json(reply, "gpus"));
	json_t *record = mori_json_add_object(event, "record");

	mori_json_set_int(event, "worker", worker - soak->workers);
	mori_fact_set_text(record, SPEED_PCI, worker->address);
	return record;
}

static void end_worker(struct worker *worker)
{
	mori_child_free(worker->child);
	worker->child = NULL;
	mori_channel_close(&worker->events);
}

/* A fault in a kernel ends its process, so each GPU has its own. */
static void start_workers(struct mori_prober_soak *soak, json_t *reply)
{
	enum mori_device_kind kind = MORI_DEVICE_AUTO;
	int indexes[MORI_MAX_LOADED_GPUS] = { 0 }, devices;

	if (mori_device_find(&kind, &devices))
		mori_json_set_text(reply, "no_gpus", mori_last_error());
	else if (kind != MORI_DEVICE_CPU)
		soak->count = mori_gpus_to_load(kind, indexes);
	for (int i = 0; i < soak->count; i++) {
		struct worker *worker = &soak->workers[i];
		MORI_AUTO_JSON json_t *request = json_pack("{si}", "gpu", i);
		int err = mori_worker_start(MORI_WORKLOAD_GPU_SOAK, request,
					    &(struct mori_child_options){ 0 }, &worker->child,
					    &worker->events);
		json_t *record;

		mori_gpu_pci_address(kind, indexes[i], worker->address);
		worker->overdue = mori_deadline_in(SILENT_SECONDS);
		record = add_record(soak, worker, reply);
		if (err)
			mori_fact_set_format(record, SPEED_UNOPENED,
					     "no process could be started: %s", strerror(-err));
	}
}

static void explain_end(const struct mori_prober_soak *soak, struct worker *worker, int status,
			json_t *reply)
{
	MORI_AUTO_FREE char *output = mori_child_output(worker->child);
	MORI_AUTO_FREE char *lines = mori_last_lines(output);
	int signal = MAX(status - MORI_CHILD_SIGNALED, 0);

	if (status < 0)
		mori_fact_set_format(add_record(soak, worker, reply), SPEED_ERROR,
				     "the process that loaded it hung for %d s", SILENT_SECONDS);
	else if (signal == SIGINT || signal == SIGTERM ||
		 signal == SIGHUP) /* no fault of the GPU */
		mori_fact_set_format(add_record(soak, worker, reply), SPEED_UNOPENED,
				     "the process that loaded it was sent signal %d", signal);
	else if (status)
		mori_fact_set_format(add_record(soak, worker, reply), SPEED_ERROR,
				     "the process that loaded it ended with %s %d%s%s",
				     signal ? "signal" : "status", signal ? signal : status,
				     *lines ? ": " : "", lines);
}

static void read_workers(struct mori_prober_soak *soak, json_t *reply)
{
	json_t *events = mori_json_add_array(reply, "gpus"), *event;

	for (struct worker *worker = soak->workers; worker < soak->workers + soak->count;
	     worker++) {
		int status = mori_child_wait(worker->child, 0);

		while (worker->child && !mori_channel_receive(&worker->events, &event, 0)) {
			mori_json_set_int(event, "worker", worker - soak->workers);
			json_array_append_new(events, event);
			worker->overdue = mori_deadline_in(SILENT_SECONDS);
		}
		if (worker->child && (status >= 0 || mori_deadline_passed(worker->overdue))) {
			explain_end(soak, worker, status, reply);
			end_worker(worker);
		}
	}
}

/* Each of the three -> devices: as from mori_sampler_take(), gpus: [{worker, record}], no_gpus */
const char *mori_prober_soak_start(struct mori_prober *prober, const json_t *request MORI_UNUSED,
				   json_t *reply)
{
	struct mori_node_options options = mori_prober_options(prober);
	struct mori_prober_soak *soak;

	if (prober->soak || !prober->facts)
		return "a soak is running, or the node has not been read";
	soak = prober->soak = mori_alloc(1, sizeof(*soak));
	/* The sampler outlasts any later request, and threads inherit the last probe's CPUs. */
	soak->facts = json_pack("[OO]", prober->facts, prober->choice);
	sched_setaffinity(0, sizeof(prober->cpus), &prober->cpus);
	soak->sampler = mori_sampler_start(&options, prober->facts);
	mori_json_add_array(reply, "gpus");
	start_workers(soak, reply);
	return NULL;
}

const char *mori_prober_soak_sample(struct mori_prober *prober, const json_t *request MORI_UNUSED,
				    json_t *reply)
{
	if (!prober->soak)
		return "no soak is running";
	read_workers(prober->soak, reply);
	json_object_set_new(reply, "devices", mori_sampler_take(prober->soak->sampler));
	return NULL;
}

const char *mori_prober_soak_stop(struct mori_prober *prober, const json_t *request MORI_UNUSED,
				  json_t *reply)
{
	struct mori_prober_soak *soak = prober->soak;

	if (!soak)
		return "no soak is running";
	json_object_set_new(reply, "devices", mori_sampler_stop(soak->sampler));
	read_workers(soak, reply);
	for (int i = 0; i < soak->count; i++)
		mori_child_signal(soak->workers[i].child, SIGKILL);
	for (int i = 0; i < soak->count; i++)
		end_worker(&soak->workers[i]);
	json_decref(soak->facts);
	free(soak);
	prober->soak = NULL;
	return NULL;
}
