/* mori bench-ep PEER...: a server on each node starts its ranks, and passes on what they say. */
#ifndef MORI_REMOTE_EP_NODES_H
#define MORI_REMOTE_EP_NODES_H

#include <argp.h>
#include <stdbool.h>

struct mori_ep_job {
	const char *const *options; /* for every rank, each as one word; ends with NULL */
	int ranks, node_ranks;	    /* 0 where the user did not say */
	bool on_cpu, json;
	double timeout;
	const char *trace_path; /* for rank 0 to write; or NULL */
};

/* Reads PEER..., --hosts and the ways to reach them. Its input is mori_ep_nodes_input(). */
extern const struct argp *const mori_ep_nodes_argp;
void *mori_ep_nodes_input(void);
bool mori_ep_nodes_named(void);

/* Both return an exit status. */
int mori_ep_nodes_run(const struct mori_ep_job *job);
/** mori_ep_nodes_serve() - be one node, on stdin and stdout; @is_allowed judges each option */
int mori_ep_nodes_serve(bool (*is_allowed)(const char *option));

/* Only a server that this node started inherits it, so no caller can name a file on another. */
#define MORI_EP_TRACE_VARIABLE "BENCH_EP_TRACE_FILE"
#define MORI_EP_HEARTBEAT_SECONDS 1

#endif
