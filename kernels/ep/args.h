/* The arguments of the expert-parallel kernels. */
#ifndef MORI_KERNELS_EP_ARGS_H
#define MORI_KERNELS_EP_ARGS_H

#include "kernels/ep/layout.h"

/* For the calls that run several ranks of one device together. */
#define MORI_EP_LAUNCH_RANKS 16

/*
 * Each kernel is compiled for three kinds of handle. A small batch spends most of its time
 * fetching instructions, so a kernel for one node leaves out the branches that it never takes.
 */
enum mori_ep_scope {
	MORI_EP_PUSHING, /* one node, and no mask */
	MORI_EP_MASKING, /* one node */
	MORI_EP_SPANNING,
	MORI_EP_SCOPES
};

/* The halves of a call that one launch runs. */
enum {
	MORI_EP_SEND = 1,
	MORI_EP_RECEIVE = 2
};

/* A token's fields. Combine adds the first two. */
enum mori_ep_input {
	MORI_EP_IN_ROWS,
	MORI_EP_IN_WEIGHTS,
	MORI_EP_IN_IDS,
	MORI_EP_IN_SCALES,
	MORI_EP_INPUTS
};
#define MORI_EP_OPERANDS 2

/* One field of many rows, in a heap or in a slot. */
struct mori_ep_array {
	uint64_t start;
	uint32_t pitch;
};

/* What all ranks' calls have in common. */
struct mori_ep_call {
	struct mori_ep_shape shape;
	uint32_t blocks; /* for each rank */
	uint32_t halves;
	uint32_t row_bytes;	 /* of the input */
	struct mori_quant quant; /* dispatch's, or combine's wire */
	bool streaming;
	/* By the slot_ids. Such a dispatch changes only the entries' weights, and no row or place.
	 */
	bool weighs, wide_slot_ids;
	/* The records of a batch, or the sums for one. */
	struct mori_ep_array in_slot[MORI_EP_INPUTS];
	/* What dispatch delivers; or where combine's holders read, with 0 for their own input. */
	struct mori_ep_array in_heap[MORI_EP_INPUTS];
	/* For dispatch: */
	uint32_t scale_bytes, scale_padding; /* that are delivered; the last of them, which are 0 */
	uint32_t scale_stride;		     /* from one word of a row's scales to the next */
	uint64_t scale_gap;		     /* after each expert's scales, if they lie by column */
	/* For combine: */
	uint32_t format, signature; /* a digest of all that the ranks must agree on */
	bool external, with_weights, fnuz, stages[MORI_EP_OPERANDS];
};

/* Sets what a plain call has. Its kernels take these as constants, and are a third as long. */
MORI_QUANT_INLINE void mori_ep_make_plain(struct mori_ep_call *call, enum mori_ep_kind kind,
					  bool pushes)
{
	call->shape.layout = MORI_EP_FLAT;
	call->shape.buckets = 1;
	call->shape.bucket_inverse = UINT64_C(1) << 32;
	call->shape.ready_words = 2;
	call->quant = (struct mori_quant){ 0 };
	if (kind == MORI_EP_KIND_COMBINE) {
		call->format = MORI_FORMAT_BF16;
		call->weighs = call->with_weights = call->stages[MORI_EP_IN_WEIGHTS] = false;
	} else {
		call->shape.broadcasts = pushes;
		call->scale_gap = call->scale_padding = 0;
		call->scale_stride = 4;
	}
}

struct mori_ep_rank {
	struct mori_link link;
	MORI_GLOBAL uint32_t *routes;
	MORI_GLOBAL const char *inputs[MORI_EP_INPUTS]; /* weights and scales may be NULL */
	MORI_GLOBAL const void *slot_ids;
	MORI_GLOBAL const float *slot_weights;
	uint32_t tokens, wide_ids; /* 1 if ids are of 64 bits */
	union {
		struct { /* for dispatch; each pointer may be NULL */
			MORI_GLOBAL uint32_t *kept, *kept_ids; /* a second copy of the routes */
			MORI_GLOBAL int32_t *slot_counts; /* for each expert of the flat layout */
			uint32_t header[MORI_EP_HEADER_WORDS];
		};
		struct {
			MORI_GLOBAL const uint32_t *returns; /* the heap's, or the routes' copy */
			MORI_GLOBAL char *outputs[MORI_EP_OPERANDS];
			uint32_t rows_given;
		};
	};
};

struct mori_ep_launch {
	struct mori_ep_call call;
	struct mori_ep_rank rank;
	MORI_GLOBAL const uint64_t *table; /* NULL; or several ranks' arguments, in place of rank */
};

#define MORI_EP_RANK_WORDS (sizeof(struct mori_ep_rank) / sizeof(uint64_t))
#define MORI_EP_TABLE_WORDS (MORI_EP_LAUNCH_RANKS * MORI_EP_RANK_WORDS)

/* Fills such a table. As a kernel, it is ordered by the stream, and a graph keeps its words. */
struct mori_ep_table_launch {
	MORI_GLOBAL uint64_t *table;
	uint32_t count;
	uint64_t words[MORI_EP_TABLE_WORDS];
};

/* Between flat rows and rows grouped by local expert: [local_experts][expert_rows][row]. */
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

#define MORI_EP_TALLY_WORDS 8192

struct mori_ep_tally_launch {
	MORI_GLOBAL const void *ids;
	MORI_GLOBAL uint64_t *counts; /* two in each word */
	MORI_GLOBAL uint8_t *in_rank;
	uint32_t tokens, top_k;
	uint32_t experts, ranks, nodes;
	bool wide_ids;
};

#define MORI_EP_EXPORT_BLOCKS 64

/* In host memory. Only the host clears the first two. */
struct mori_ep_export_report {
	uint32_t overflow; /* the rows that came, if they did not fit */
	uint32_t misrouted;
	uint32_t rows;
	uint32_t slots[]; /* [block][local_experts] */
};

struct mori_ep_export_launch {
	struct mori_ep_shape shape;
	struct mori_link link;
	MORI_GLOBAL const uint32_t *routes;
	MORI_GLOBAL struct mori_ep_export_report *report;
	MORI_GLOBAL int64_t *ids;
	MORI_GLOBAL float *weights;
	MORI_GLOBAL char *origins, *scales, *rows;
	MORI_GLOBAL const uint8_t *in_rank;
	uint32_t room, row_bytes;
	bool pads;
};

struct mori_ep_mark_launch {
	uint64_t evictions;
	struct mori_link link;
	MORI_GLOBAL int32_t *masked;
};

struct mori_ep_count_launch {
	MORI_GLOBAL const int32_t *ids, *rows;
	MORI_GLOBAL int32_t *counts;
	uint32_t first_expert, experts, top_k;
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
