/* A rank's proxy: the thread that sends its kernels' commands to other nodes, and serves theirs. */
#ifndef MORI_PROXY_PROXY_H
#define MORI_PROXY_PROXY_H

#include "kernels/comm/ring_args.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/gpu/gpu.h"
#include "runtime/net/net.h"

#define MORI_PROXY_MAX_DATA_QPS 8
#define MORI_HOST_NAME_SIZE 64

struct mori_proxy;
struct mori_trace;

struct mori_proxy_config {
	int rank, ranks;
	struct mori_rank_set peers;		  /* the ranks to connect to; must be symmetric */
	const char (*hosts)[MORI_HOST_NAME_SIZE]; /* of every rank, for messages */
	struct mori_net_device *device;		  /* outlives the proxy */
	struct mori_gpu *gpu;
	char *heap;
	size_t heap_bytes;
	/* The proxies that open at once on this machine, and in this process; 0 skips a check. */
	int machine_proxies, process_proxies;
	double timeout;	   /* a peer that makes no progress for this long is lost */
	int data_qps;	   /* QPs for data to each peer; the same on all ranks */
	bool flush;	   /* use relaxed ordering, and flush before setting a flag */
	bool rail_only;	   /* for the advice, when a peer cannot be reached */
	double op_timeout; /* of each timed command */
	/* For a GPU: launches a kernel for tasks @first to @end - 1. May block for long. */
	int (*launch_tasks)(void *context, uint64_t first, uint64_t end);
	void *context;
	struct mori_trace *const *trace; /* where the rank keeps its trace, once it has one */
};

/* What the proxy has posted. */
struct mori_proxy_counts {
	uint64_t commands;
	uint64_t put_bytes, got_bytes;
};

static inline const char *mori_advice_on_reach(bool rail_only)
{
	return rail_only ? "run mori check"
			 : "if only NICs of the same rail are linked, set MORI_ENABLE_RAIL_ONLY=1";
}

/* Why a drain fails, with the proxy or with IBGDA. Each logs, and gives the error. */
int mori_drain_is_busy(int rank, double seconds, int peer, const char *host);
int mori_drain_has_lost(int rank, const char *loss);

/** mori_proxy_open() - collective: register the heap, connect, and test every QP */
int mori_proxy_open(const struct mori_proxy_config *config, struct mori_bootstrap *bootstrap,
		    struct mori_proxy **out);

/**
 * mori_proxy_replace() - collective: drop @ranks, and connect to the processes that replace them
 * @bootstrap: has the new processes, which call mori_proxy_open()
 *
 * Commands to the old processes are dropped, and nothing from them lands afterwards. No kernel may
 * use the ring meanwhile. After an error, the call may be repeated.
 */
int mori_proxy_replace(struct mori_proxy *proxy, struct mori_bootstrap *bootstrap,
		       const struct mori_rank_set *ranks);

/** mori_proxy_close() - no kernel may still use the ring; accepts NULL */
void mori_proxy_close(struct mori_proxy *proxy);

/** mori_proxy_port() - the ring and the peers, for kernels */
struct mori_port mori_proxy_port(const struct mori_proxy *proxy);

/** mori_proxy_linger() - wait for the commands of kernels that have ended; accepts NULL */
void mori_proxy_linger(struct mori_proxy *proxy, double seconds);

/**
 * mori_proxy_drain() - wait until nothing that this rank has sent so far can land; accepts NULL
 * Return: 0, or a logged error that names the peer that was not drained.
 */
int mori_proxy_drain(struct mori_proxy *proxy, double seconds);

/** mori_proxy_allow_stall() - raise the no-progress timeout to at least @seconds; accepts NULL */
void mori_proxy_allow_stall(struct mori_proxy *proxy, double seconds);

/** mori_proxy_report_death() - @rank's process has ended; for any thread */
void mori_proxy_report_death(struct mori_proxy *proxy, int rank);

struct mori_proxy_counts mori_proxy_counts(const struct mori_proxy *proxy);

#endif
