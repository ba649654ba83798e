/* What a handle that masks late ranks adds to the heap, and the arguments of its kernels. */
#ifndef MORI_KERNELS_EP_MASK_ARGS_H
#define MORI_KERNELS_EP_MASK_ARGS_H

#include "kernels/ep/args.h"

/* How often a peer's timeout is extended while it sends keepalives. */
#define MORI_MASK_EXTENSIONS 3

enum mori_mask_call {
	MORI_MASK_DISPATCH,
	MORI_MASK_COMBINE,
	MORI_MASK_CALLS
};

struct mori_mask_control {
	uint64_t masked; /* a bit for each rank */
	uint64_t padding[15];
	uint32_t sending[MORI_EP_MAX_RANKS]; /* rows, in the running dispatch */
	/* Flags, indexed by their writer. */
	uint64_t sent[MORI_MASK_CALLS][2][MORI_EP_MAX_RANKS]; /* for even and odd calls */
	uint64_t keepalives[MORI_EP_MAX_RANKS]; /* changes while the writer is blocked */
	uint64_t evictions[MORI_EP_MAX_RANKS];	/* not 0 once the writer has masked this rank */
};

/* The start of a dispatch's staging slot. */
struct mori_staging_header {
	uint32_t signature; /* from dispatch_signature() */
	uint32_t fields;    /* a bit for each of ids, weights and scales that was sent */
};

/*
 * A staging slot holds all that one rank sends another in one call. Slots lie as [2][ranks] by
 * sender, and then as [2][ranks] by receiver, for data that waits for the proxy.
 */
struct mori_mask_shape {
	uint64_t control;
	uint64_t staging[MORI_MASK_CALLS], staging_bytes[MORI_MASK_CALLS];
	struct mori_ep_shape staged; /* the handle's shape, with offsets within a staging slot */
};

struct mori_mask_dispatch_launch {
	struct mori_mask_shape mask;
	struct mori_ep_dispatch_launch call;
};

struct mori_mask_combine_launch {
	struct mori_mask_shape mask;
	uint32_t format;
	struct mori_ep_combine_launch call;
};

#endif
