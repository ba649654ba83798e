/*
 * Running a workload as worker processes on one or more nodes, and reading the workers' events.
 *
 * An event is a JSON object. "event" is its type, and "worker" the sender's index on its node.
 * Besides a workload's own types there are:
 *   log   text: a line of the worker's stderr, if the request has "forward_logs"
 *   exit  status, or signal; timed_out if the agent killed the worker
 *   lost  the node's agent or the link to it has gone; see the peer's error
 */
#ifndef MORI_REMOTE_WORKERS_H
#define MORI_REMOTE_WORKERS_H

#include <mori/gpu.h>

#include "cli/remote/peer.h"
#include "common/subprocess.h"

/* Workers can only inherit this variable, so no request can name a file on another node. */
#define MORI_WORKER_TRACE_PATH "BENCH_EP_TRACE_FILE"

/* ROCm's switches without which RCCL may refuse to start. None names a file. */
#define MORI_RCCL_HSA_VARIABLES                                                                    \
	"HSA_NO_SCRATCH_RECLAIM,HSA_ENABLE_IPC_MODE_LEGACY,HSA_FORCE_FINE_GRAIN_PCIE"

enum mori_workload {
	MORI_WORKLOAD_SELFTEST,
	MORI_WORKLOAD_GPU_SPEED,
	MORI_WORKLOAD_GPU_SOAK,
	MORI_WORKLOAD_RCCL,
	MORI_WORKLOAD_BENCH_EP, /* the benchmarks come last */
	MORI_WORKLOAD_BENCH_IO,
	MORI_WORKLOAD_COUNT
};

/** mori_workload_find() - the workload of that @name, or -1 */
int mori_workload_find(const char *name);

/* The coordinator's end. */

struct mori_worker_node {
	struct mori_peer *peer; /* borrowed */
	const char *address;	/* at which other nodes reach it; NULL leaves that to its agent */
	json_t *env; /* borrowed: MORI_* and RCCL's variables for its workers; may be NULL */
	/*
	 * From mori_workers_plan(), and NULL for a lost node: machine, host, kind, device and gpus
	 * (their PCI addresses); interface and address, unless MORI_SOCKET_IFNAME is set there;
	 * has_trace_path; the rendezvous id; or error.
	 */
	json_t *plan;
	bool running;
	int64_t last_received;
};

struct mori_workers {
	struct mori_worker_node *nodes;
	int count;
	double keepalive_timeout; /* seconds of silence after which a node is lost; 0 for never */
};

/**
 * mori_workers_plan() - ask all nodes at once what they have
 * @device: the kind of device to look for
 * @ranks: the workers will be ranks of one job, so the first node makes its rendezvous id
 */
void mori_workers_plan(struct mori_workers *workers, enum mori_device_kind device, bool ranks);

/**
 * mori_workers_start() - start @per_node workers on each node
 * @request: borrowed, and passed on to each worker. The agent reads these keys, all optional:
 *   timeout       seconds after which workers are killed
 *   grace         likewise, counted from the first worker's exit
 *   forward_logs  send the workers' stderr as events, and not to the agent's stderr
 *
 * Ranks get MORI_RANK and the other variables that mori_shmem_read_launcher() reads.
 */
void mori_workers_start(struct mori_workers *workers, enum mori_workload workload, int per_node,
			const json_t *request);

/**
 * mori_workers_next() - wait for the next event from any node; release it with json_decref()
 * @from: receives the index of that node
 * Return: NULL once no node is running, or at @deadline.
 */
json_t *mori_workers_next(struct mori_workers *workers, int64_t deadline, int *from);

/** mori_workers_send() - pass @message, which it takes, to each worker of a node; 0 or -errno */
int mori_workers_send(struct mori_worker_node *node, json_t *message, int64_t deadline);

/** mori_workers_free() - release the plans; the peers and the array stay the caller's */
void mori_workers_free(struct mori_workers *workers);

/** mori_worst_status() - combine exit statuses: wrong data outranks all else */
int mori_worst_status(int a, int b);

/**
 * mori_worker_start() - for an agent: start one worker, and send it @request
 * @options: its output and variables
 * @events: is opened even if this fails
 * Return: 0 or -errno.
 */
int mori_worker_start(enum mori_workload workload, const json_t *request,
		      struct mori_child_options *options, struct mori_child **child,
		      struct mori_channel *events);

/* The worker's end. */

/* A workload's main function. It returns the exit status. */
typedef int mori_worker_main(struct mori_channel *agent, json_t *request);

/** mori_worker_run() - be a worker process: read the request from stdin, and call @run */
int mori_worker_run(mori_worker_main *run);

/** mori_worker_emit() - send an event of @type with @fields, which it takes; 0 or -errno */
int mori_worker_emit(struct mori_channel *agent, const char *type, json_t *fields);

#endif
