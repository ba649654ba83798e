/* The layout of an expert-parallel operation in the heap, and the arguments of its kernels. */
#ifndef MORI_KERNELS_EP_ARGS_H
#define MORI_KERNELS_EP_ARGS_H

#include "kernels/ep/net_args.h"

#define MORI_EP_LAUNCH_RANKS 16
#define MORI_EP_MAX_TOP_K 64
#define MORI_EP_MAX_LOCAL_EXPERTS 2048

/* A place is a row on some rank, in one word. */
#define MORI_EP_ROW_BITS 26
#define MORI_EP_ROW_MASK ((1u << MORI_EP_ROW_BITS) - 1)
#define MORI_EP_NOWHERE 0xffffffffu

/* The halves of an operation that one launch runs. */
enum {
	MORI_EP_SEND = 1,
	MORI_EP_RECEIVE = 2
};

struct mori_ep_control {
	struct mori_sync sync;
	/* Calls are counted on the device, since a replayed graph repeats its arguments. */
	uint32_t dispatches, combines;
	uint32_t incoming; /* rows on their way, between the halves of a dispatch */
	uint32_t unused;
	uint64_t bad_ids;
	uint64_t padding[13];
	/* Flags, indexed by their writer. */
	uint64_t delivered[MORI_EP_MAX_RANKS]; /* the writer's dispatched rows have arrived */
	uint64_t ready[MORI_EP_MAX_RANKS];     /* the writer's rows for combine may be read */
	uint64_t drained[MORI_EP_MAX_RANKS];   /* the writer has read all its combine input */
	/* For each rank, the rows that it sends to each rank, and then its signature. */
	uint64_t counts[MORI_EP_MAX_RANKS * (MORI_EP_MAX_RANKS + 1)];
};

/* The same on every rank. */
struct mori_ep_shape {
	uint32_t max_tokens, capacity; /* rows that a rank may send, and receive */
	uint32_t top_k, local_experts;
	uint32_t fanout; /* the most ranks that a token can go to */
	uint32_t scale_bytes;
	uint64_t expert_inverse; /* 2^32 / local_experts, rounded up */
	/* Heap offsets of what dispatch delivers, with a row for each received token. */
	uint64_t rows, ids, weights, scales, origins, returns;
	/* What zero-copy combine reads, and where pushed rows land: [max_tokens][fanout]. */
	uint64_t results, staged_rows, staged_weights;
	uint64_t mask; /* of its struct mori_mask_control, if the handle masks late ranks */
	struct mori_ep_net_shape net;
};

/* What combine and replay need to know of a dispatch. */
struct mori_ep_routes {
	MORI_GLOBAL uint32_t
		*sizes; /* rows received, tokens sent, and the number of the dispatch */
	MORI_GLOBAL uint32_t
		*places; /* [tokens][fanout], by ascending rank, then MORI_EP_NOWHERE */
	MORI_GLOBAL uint32_t *returns; /* [rows received]: the staged row that each goes back to */
	MORI_GLOBAL int32_t *ids;      /* [tokens][top_k]; only a handle keeps them */
};

struct mori_ep_dispatch_rank {
	struct mori_link link;
	struct mori_ep_routes routes, kept; /* kept is all NULL without a handle */
	MORI_GLOBAL const char *rows, *weights, *scales;
	MORI_GLOBAL const int32_t *ids;
	MORI_GLOBAL int32_t *expert_counts; /* NULL if not wanted */
	uint32_t tokens;
};

struct mori_ep_dispatch_launch {
	struct mori_ep_shape shape;
	uint32_t blocks; /* for each rank */
	uint32_t halves;
	uint32_t row_bytes, dtype;
	uint32_t streaming;
	struct mori_ep_dispatch_rank ranks[MORI_EP_LAUNCH_RANKS];
};

struct mori_ep_combine_rank {
	struct mori_link link;
	struct mori_ep_routes routes;
	MORI_GLOBAL const char *rows;
	MORI_GLOBAL const float *weights;
	MORI_GLOBAL char *out;
	MORI_GLOBAL float *out_weights;
	uint32_t tokens;
	uint32_t rows_lacking;
};

struct mori_ep_combine_launch {
	struct mori_ep_shape shape;
	uint32_t blocks; /* for each rank */
	uint32_t halves;
	uint32_t row_bytes, staged_bytes;
	uint32_t streaming;
	uint32_t signature; /* all that the ranks must agree on; never 0 */
	bool push, with_weights, fnuz;
	struct mori_ep_combine_rank ranks[MORI_EP_LAUNCH_RANKS];
};

/* Between received rows and rows grouped by local expert: [local_experts][expert_rows][row]. */
struct mori_ep_experts_launch {
	struct mori_ep_shape shape;
	struct mori_link link;
	MORI_GLOBAL const uint32_t *sizes;
	MORI_GLOBAL int32_t *positions; /* [received][top_k]: the row in that expert's group */
	MORI_GLOBAL int32_t *counts, *origins;
	MORI_GLOBAL char *grouped, *scales, *out;
	uint32_t expert_rows, row_bytes;
	enum mori_row_format format;
	bool fnuz;
};

enum mori_scoring {
	MORI_SCORING_SOFTMAX,
	MORI_SCORING_SIGMOID,
	MORI_SCORING_NONE
};

struct mori_ep_router_launch {
	MORI_GLOBAL const char *logits;
	MORI_GLOBAL int32_t *ids;
	MORI_GLOBAL float *weights;
	uint32_t tokens, experts, top_k;
	uint32_t format, scoring;
	bool renormalize;
};

#endif
