/* The arguments of the expert-parallel kernels. */
#ifndef MORI_KERNELS_EP_ARGS_H
#define MORI_KERNELS_EP_ARGS_H

#include "kernels/ep/layout.h"

/* For the calls that run several ranks of one device together. */
#define MORI_EP_LAUNCH_RANKS 16
#define MORI_EP_TABLE_WORDS (MORI_EP_LAUNCH_RANKS * 18)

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

/* What all ranks' dispatches have in common. */
struct mori_ep_dispatch_call {
	struct mori_ep_shape shape;
	uint32_t blocks; /* for each rank */
	uint32_t halves;
	uint32_t input_bytes;
	uint32_t row_bytes, dtype;	     /* as received */
	uint32_t scale_bytes, scale_padding; /* that are delivered; the last of them, which are 0 */
	struct mori_ep_record record;
	struct mori_quant quant;
	bool by_column, streaming;
	bool reweighs; /* only the entries' weights change, to those of the slot_ids */
	bool wide_slot_ids;
};

struct mori_ep_dispatch_rank {
	struct mori_link link;
	MORI_GLOBAL uint32_t *routes, *kept; /* kept is a second copy, or NULL */
	MORI_GLOBAL const char *rows, *scales;
	MORI_GLOBAL const float *weights;
	MORI_GLOBAL const int32_t *ids;
	MORI_GLOBAL int32_t *slot_counts; /* for each local expert of the flat layout, or NULL */
	MORI_GLOBAL const void *slot_ids;
	uint32_t tokens;
	uint32_t wide_ids; /* 1 if ids are of 64 bits */
};

struct mori_ep_dispatch_launch {
	struct mori_ep_dispatch_call call;
	struct mori_ep_dispatch_rank rank;
	MORI_GLOBAL const uint64_t *table; /* NULL; or several ranks' arguments, in place of rank */
};

/* What combine adds: the rows, and perhaps their weights. */
enum {
	MORI_EP_OPERAND_ROWS,
	MORI_EP_OPERAND_WEIGHTS,
	MORI_EP_OPERANDS
};

struct mori_ep_operand {
	uint64_t staged; /* where the holders read it; 0 if each reads its own input */
	uint32_t bytes, staged_bytes;
	uint32_t in_sum; /* its offset in a group's sum */
	uint32_t stages; /* 0 if it is absent, or need not be put there */
};

struct mori_ep_combine_call {
	struct mori_ep_shape shape;
	uint32_t blocks; /* for each rank */
	uint32_t halves;
	uint32_t format;
	uint32_t signature; /* all that the ranks must agree on */
	uint32_t sum_bytes;
	struct mori_quant wire;
	bool external, with_weights, fnuz, streaming;
	bool weighs, wide_slot_ids;
	struct mori_ep_operand fields[MORI_EP_OPERANDS];
};

struct mori_ep_combine_rank {
	struct mori_link link;
	MORI_GLOBAL const uint32_t *routes;
	MORI_GLOBAL const uint32_t *returns; /* the heap's, or the routes' copy */
	MORI_GLOBAL const char *inputs[MORI_EP_OPERANDS];
	MORI_GLOBAL char *outputs[MORI_EP_OPERANDS];
	MORI_GLOBAL const void *slot_ids;
	MORI_GLOBAL const float *slot_weights;
	uint32_t tokens;
	uint32_t rows_given;
};

struct mori_ep_combine_launch {
	struct mori_ep_combine_call call;
	struct mori_ep_combine_rank rank;
	MORI_GLOBAL const uint64_t *table;
};

/* Fills such a table. As a kernel, it is ordered by the stream, and a graph keeps its words. */
struct mori_ep_table_launch {
	MORI_GLOBAL uint64_t *table;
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
	struct mori_ep_flags flags;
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
