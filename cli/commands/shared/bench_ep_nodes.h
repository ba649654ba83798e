/* Running bench-ep's ranks as workers: on this node, or on the nodes that were named. */
#ifndef MORI_COMMANDS_SHARED_BENCH_EP_NODES_H
#define MORI_COMMANDS_SHARED_BENCH_EP_NODES_H

#include "cli/remote/targets.h"

struct mori_ep_job {
	const struct mori_targets *targets;
	json_t *options;       /* for every rank, by name */
	int ranks, node_ranks; /* 0 where the user did not say */
	bool on_cpu, json;
	double timeout;
	const char *trace_path; /* for rank 0 to write; or NULL */
};

/** mori_ep_job_run() - start the ranks and print their reports; returns the exit status */
int mori_ep_job_run(const struct mori_ep_job *job);

#endif
