/* What dispatch and combine add to the heap when the job spans nodes. */
#ifndef MORI_KERNELS_EP_NET_ARGS_H
#define MORI_KERNELS_EP_NET_ARGS_H

#include "kernels/comm/link.h"

#define MORI_EP_MAX_RANKS 64

/* A batch travels in chunks, each followed by a flag, so that the next hop can start on it. */
#define MORI_EP_MAX_CHUNKS 16
#define MORI_EP_RECORD_ALIGNMENT 64
/* Sets of tokens are bitmaps, in words of this many. */
#define MORI_EP_WORD 32

struct mori_ep_net_control {
	/* Blocks of the running kernel that are past each point. */
	uint32_t routed, past_chunk[MORI_EP_MAX_CHUNKS];
	uint32_t padding[15];
	uint64_t returned[MORI_EP_MAX_RANKS]; /* flags, indexed by their writer */
};

/* A rank's header for one node in a dispatch. Bitmaps of [words][node_ranks] tokens follow. */
struct mori_ep_manifest {
	uint32_t tokens;
	uint32_t signature; /* from dispatch_signature() */
	uint32_t fields;    /* a bit for each field that the records hold */
	uint32_t unused;
};

/* All 0 on one node. Data between nodes is double-buffered, for odd and even calls. */
struct mori_ep_net_shape {
	uint32_t words;		 /* for max_tokens */
	uint32_t latency_tokens; /* a batch up to this size is one chunk, sent with its manifest */
	uint64_t control;
	uint64_t manifests, manifest_bytes; /* [2][from each node, then for each] */
	uint64_t staging, staging_bytes;    /* [2][from each node][max_tokens] records */
	uint64_t maps; /* [nodes][words][node_ranks]: where the node has the rows of this rail */
	uint64_t sums, sums_bytes; /* [2][from each node, then for each other][max_tokens] */
};

/* In the places of struct mori_ep_routes, in 64-bit words: see struct net_routes. */
#define MORI_EP_NET_ROUTE_WORDS(max_tokens, words, ranks)                                          \
	((max_tokens) + (ranks) + 2 * (uint64_t)(ranks) * (words))

#define MORI_EP_RECORD_ROOM(bytes)                                                                 \
	(((bytes) + MORI_EP_RECORD_ALIGNMENT - 1) / MORI_EP_RECORD_ALIGNMENT *                     \
	 MORI_EP_RECORD_ALIGNMENT)

#endif
