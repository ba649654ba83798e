/* Symmetric memory, for the parts of the library that are built on it. */
#ifndef MORI_SHMEM_SHMEM_H
#define MORI_SHMEM_SHMEM_H

#include <mori/shmem.h>

#include "kernels/shmem/args.h"
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/gpu/gpu.h"
#include "runtime/shmem/heap.h"
#include "runtime/shmem/memory.h"
#include "runtime/shmem/monitor.h"
#include "runtime/shmem/network.h"

/* The start of each heap is the library's own. */
#define MORI_SHMEM_RESERVED 4096
#define MORI_LONGEST_TIMEOUT 1e6

enum mori_shmem_kernel {
	MORI_K_PUT,
	MORI_K_GET,
	MORI_K_PUT_SIGNAL,
	MORI_K_ATOMIC,
	MORI_K_WAIT,
	MORI_K_FENCE,
	MORI_K_QUIET,
	MORI_K_BARRIER,
	MORI_K_TRY_QPS,
	MORI_K_TASKS,
	MORI_K_SERVE_PROXY,
	MORI_K_ALL_REDUCE,
	MORI_K_NET_ALL_REDUCE,
	MORI_SHMEM_KERNELS
};

struct mori_shmem {
	int rank, ranks;
	int sharers; /* ranks on this device, including this one */
	double timeout;
	double bootstrap_timeout;
	pid_t owner; /* a forked child has none of its threads or sockets */
	struct mori_bootstrap *bootstrap;
	struct mori_monitor *monitor;
	struct mori_gpu *gpu;
	struct mori_shmem_view view;
	struct mori_shmem_view *device_view; /* followed by the table of peers */
	struct mori_heap heap;
	struct mori_allocations allocations;
	char *peers[MORI_MAX_RANKS];
	void *mappings[MORI_MAX_RANKS]; /* of other processes' allocations */
	bool heap_is_lent;		/* mapped by other ranks of this process */
	char nic[64];			/* the NIC to other nodes, or "" */
	struct mori_trace *trace;	/* NULL until one is opened */
	struct mori_trace_source *trace_sources;
	char *own_process_heaps[MORI_MAX_RANKS]; /* mapped or not */
	struct mori_network network;
	void *module, *ep_module;
	struct mori_gpu_kernel kernels[MORI_SHMEM_KERNELS];
};

extern const struct mori_program mori_shmem_program;

/** mori_shmem_id_of() - a rendezvous as the public API's id */
struct mori_shmem_id mori_shmem_id_of(const struct mori_rendezvous *rendezvous);

/** mori_read_seconds() - a timeout from the environment, as the calls in base/env.h read theirs */
int mori_read_seconds(const char *variable, double *seconds);

/** mori_check_timeout() - 0, or a logged -EINVAL for a bad timeout_seconds; 0 is a default */
int mori_check_timeout(double seconds);

/** mori_shmem_find_kernels() - load the kernels behind the stream-ordered calls */
int mori_shmem_find_kernels(struct mori_shmem *shmem);

/** mori_shmem_default_blocks() - enough blocks to saturate memory, within this rank's share */
int mori_shmem_default_blocks(const struct mori_shmem *shmem);

/**
 * mori_shmem_drain() - wait until nothing that this rank has sent can land in any heap
 *
 * It times out before the other ranks do in the collective step that follows.
 */
int mori_shmem_drain(struct mori_shmem *shmem);

/** mori_link_open() - give @link its own fault report, and a timeout for its waits */
int mori_link_open(struct mori_link *link, struct mori_gpu *gpu, double timeout);
void mori_link_close(struct mori_link *link, struct mori_gpu *gpu);

/** mori_link_status() - the faults that the link's kernels have reported, as a status */
int mori_link_status(const struct mori_link *link, double timeout, struct mori_status *status);

/** mori_wait_for_kernels() - synchronize @stream, whose kernels' waits have @timeout */
int mori_wait_for_kernels(struct mori_gpu *gpu, double timeout, void *stream);

/** mori_phase_name() - such as "dispatch counts" */
const char *mori_phase_name(enum mori_phase phase);

/** mori_row_format_of() - how kernels add @dtype, or MORI_FORMATS if they cannot */
enum mori_row_format mori_row_format_of(enum mori_dtype dtype);

#endif
