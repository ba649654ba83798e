/* A rank's proxy: the thread that carries its kernels' commands to other nodes, and does theirs. */
#ifndef MORI_PROXY_PROXY_H
#define MORI_PROXY_PROXY_H

#include "kernels/ring_args.h"
#include "runtime/gpu/gpu.h"
#include "runtime/net/bootstrap.h"
#include "runtime/net/net.h"

#define MORI_PROXY_MOST_LANES 8
#define MORI_HOST_NAME_SIZE 64

struct mori_proxy;
struct mori_trace;

struct mori_proxy_config {
	int rank, ranks;
	uint64_t peers; /* a bit for each rank to connect to; each of them names this one */
	const char (*hosts)[MORI_HOST_NAME_SIZE]; /* of every rank, for messages */
	struct mori_bootstrap *bootstrap;
	struct mori_net_device *device; /* outlives the proxy */
	struct mori_gpu *gpu;
	char *heap;
	size_t heap_bytes;
	double timeout; /* a peer whose work stands still for this long is lost */
	int lanes;	/* queues to each peer; the same on all ranks */
	bool flush;	/* read the heap through the NIC before setting a flag in it */
	bool rail_only; /* for the advice, when a peer cannot be reached */
	/* Do an enum mori_op on a word of the heap, atomically for kernels too. @old is pinned. */
	int (*atomic)(void *context, uint64_t *word, uint32_t op, uint64_t value, uint64_t expected,
		      uint64_t *old);
	void *context;
	struct mori_trace *const *trace; /* where the rank keeps its trace, once it has one */
};

/* What it has posted. */
struct mori_proxy_counts {
	uint64_t commands;
	uint64_t put_bytes, got_bytes;
};

/** mori_proxy_open() - collective: register the heap, connect, and hear from every peer once */
int mori_proxy_open(const struct mori_proxy_config *config, struct mori_proxy **out);

/** mori_proxy_close() - no kernel may still use the ring; accepts NULL */
void mori_proxy_close(struct mori_proxy *proxy);

/** mori_proxy_port() - the ring, the peers and the first ticket, for the kernels' end */
struct mori_ring_port mori_proxy_port(const struct mori_proxy *proxy);

/** mori_proxy_drain() - wait briefly for the commands of kernels that have ended; accepts NULL */
void mori_proxy_drain(struct mori_proxy *proxy);

struct mori_proxy_counts mori_proxy_counts(const struct mori_proxy *proxy);

#endif
