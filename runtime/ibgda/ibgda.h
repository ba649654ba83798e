/* A rank's connections for IBGDA. Kernels post to them; the host only sets them up and watches. */
#ifndef MORI_IBGDA_IBGDA_H
#define MORI_IBGDA_IBGDA_H

#include "runtime/proxy/proxy.h"

struct mori_ibgda;

struct mori_ibgda_config {
	int rank, ranks;
	struct mori_rank_set peers;	 /* on other nodes; must be symmetric */
	struct mori_rank_set node_peers; /* reached only for atomics; this rank is one */
	const char (*hosts)[MORI_HOST_NAME_SIZE];
	struct mori_net_device *device; /* outlives the connections */
	struct mori_gpu *gpu;
	char *heap;
	size_t heap_bytes; /* the last page is for flushes */
	int data_qps;	   /* to each peer; the same on all ranks */
	bool rail_only;	   /* for the advice, when a peer cannot be reached */
};

/** mori_ibgda_open() - collective: register the heap, and create and connect the QPs */
int mori_ibgda_open(const struct mori_ibgda_config *config, struct mori_bootstrap *bootstrap,
		    struct mori_ibgda **out);

/** mori_ibgda_replace() - as mori_proxy_replace(), for processes that call mori_ibgda_open() */
int mori_ibgda_replace(struct mori_ibgda *ibgda, struct mori_bootstrap *bootstrap,
		       const struct mori_rank_set *ranks);

/** mori_ibgda_close() - no kernel may still post; accepts NULL */
void mori_ibgda_close(struct mori_ibgda *ibgda);

/** mori_ibgda_port() - the queues and the peers, for kernels */
struct mori_port mori_ibgda_port(const struct mori_ibgda *ibgda);

/**
 * mori_ibgda_await() - wait until the requests that kernels have submitted so far are complete
 * Return: -1, or a peer that is not lost and still has some after @seconds.
 */
int mori_ibgda_await(struct mori_ibgda *ibgda, double seconds);

/** mori_ibgda_loss() - why @rank was lost, or NULL; for any thread */
const char *mori_ibgda_loss(const struct mori_ibgda *ibgda, int rank);

/** mori_ibgda_unreachable() - log that @rank cannot be reached, with advice; -EHOSTUNREACH */
int mori_ibgda_unreachable(const struct mori_ibgda *ibgda, int rank, const char *why);

/** mori_ibgda_report_death() - @rank's process has ended; for any thread */
void mori_ibgda_report_death(struct mori_ibgda *ibgda, int rank);

/** mori_ibgda_count() - the bytes of puts and gets, which it reads from the device */
int mori_ibgda_count(const struct mori_ibgda *ibgda, uint64_t *put_bytes, uint64_t *got_bytes);

#endif
