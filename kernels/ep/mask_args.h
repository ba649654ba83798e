/* What a handle that masks late ranks adds to the heap, and the arguments of its kernels. */
#ifndef MORI_KERNELS_EP_MASK_ARGS_H
#define MORI_KERNELS_EP_MASK_ARGS_H

#include "kernels/ep/args.h"

/* The deadlines that a peer is granted beyond the first, while it says that it is kept waiting. */
#define MORI_MASK_EXTENSIONS 3

enum mori_mask_call {
	MORI_MASK_DISPATCH,
	MORI_MASK_COMBINE,
	MORI_MASK_CALLS
};

struct mori_mask_control {
	uint64_t masked; /* a bit for each rank */
	uint64_t padding[15];
	uint32_t sending[MORI_MAX_RANKS]; /* rows, in the running dispatch */
	/* Flags, indexed by their writer. */
	uint64_t sent[MORI_MASK_CALLS][2][MORI_MAX_RANKS]; /* for even and odd calls */
	uint64_t excuses[MORI_MAX_RANKS]; /* changes while it is itself kept waiting */
	uint64_t expels[MORI_MAX_RANKS];  /* not 0 once it has masked this rank */
};

/* The start of a dispatch's parcel. */
struct mori_parcel_label {
	uint32_t form;	 /* as dispatch_form() gives it */
	uint32_t fields; /* a bit for each of ids, weights and scales that was sent */
};

/*
 * A parcel holds all that one rank gives another in one call. They lie as [2][ranks], by sender,
 * and then likewise by receiver, for those that wait for the proxy.
 */
struct mori_mask_shape {
	uint64_t control;
	uint64_t parcels[MORI_MASK_CALLS], parcel_bytes[MORI_MASK_CALLS];
	struct mori_ep_shape parcel; /* the handle's, with offsets from a parcel's start */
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
