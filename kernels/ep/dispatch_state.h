/* What the steps of a dispatch share. */
#ifndef MORI_KERNELS_EP_DISPATCH_STATE_H
#define MORI_KERNELS_EP_DISPATCH_STATE_H

#include "kernels/ep/share.h"
#include "kernels/ep/transport.h"

/* Fields of the signature word, above the bytes in a row, and of the batch word. */
#define DISPATCH_DTYPE_SHIFT 26
#define DISPATCH_PARTS_SHIFT 29
#define DISPATCH_TOKEN_MASK ((1u << 26) - 1)
/* Places that a block's waves can list at once. */
#define DISPATCH_PLACES 512
/* Slots that a router holds at a time, and tokens that are searched for rows at a time. */
#define ROUTE_SLOTS 2048
#define MOVE_TILE 256

struct route {
	uint32_t buckets;     /* of the job */
	uint32_t tile, words; /* tokens at a time, and the words for a bit each */
	uint32_t routers;
	uint32_t begin, end; /* this block's tokens */
	/* The batch is one tile. Every block tallies it all, and then needs no other's entries. */
	bool alone;
};

struct route_shared {
	/* For each bucket: this block's tokens, and the next one's number among the rank's. */
	uint32_t tallies[MORI_EP_MAX_BUCKETS], next[MORI_EP_MAX_BUCKETS];
	uint32_t members[MORI_EP_MAX_BUCKETS]; /* [bucket][words]: a bit for each token of a tile */
	uint16_t buckets[ROUTE_SLOTS];	       /* for each slot of the tile */
};

struct move_hit {
	MORI_GLOBAL const char *record;
	uint32_t origin;
	uint32_t entries; /* where its rows are in the tile */
};

struct move_shared {
	/* The plan, then a tile: the row of each of the sources' entries, or a relay's flags. */
	uint32_t payloads[EP_PAYLOADS + EP_TILE];
	/* Each wave has a run of these, for the token that it moves. */
	MORI_GLOBAL char *targets[DISPATCH_PLACES], *scale_targets[DISPATCH_PLACES];
	/* The tile's tokens that have a row here. */
	struct move_hit hits[MOVE_TILE];
	uint32_t hit_count;
};

/* The tokens that are moved next. One thread works this out for all. */
struct move_work {
	uint32_t first, count;
	uint32_t block, blocks; /* that share them */
	struct ep_items items;
};

struct dispatch_shared {
	struct mori_ep_dispatch_rank mine;
	struct ep_shared common;
	struct route routing;
	struct move_work work;
	uint32_t waves;		     /* of a block, that have room to list a token's places */
	uint32_t tile;		     /* tokens that are searched for rows at a time */
	uint32_t chunk;		     /* tokens that are packed or unpacked at a time */
	uint32_t parts, most_tokens; /* of all sources */
	union {
		struct route_shared route;
		struct move_shared move;
	};
};

struct dispatch {
	struct ep_call op;
	const struct mori_ep_dispatch_call *call;
	const struct mori_ep_dispatch_rank *mine;
	struct dispatch_shared *shared;
	uint32_t packed, unpacked; /* tokens so far; packed is all of them once none is left */
};

/* Such a replay leaves the rows and their places alone, even if the mask has changed. */
MORI_INLINE bool dispatch_reweighs(const struct dispatch *d)
{
	return ep_spans(&d->op) && d->call->reweighs;
}

/* 0 without tokens. Otherwise 1, plus 1 with weights, plus 2 with scales. */
MORI_INLINE uint32_t dispatch_parts(const struct dispatch *d)
{
	return d->mine->tokens
		       ? 1 + !!d->mine->weights + 2 * (d->mine->scales || d->call->quant.kind)
		       : 0;
}

MORI_INLINE uint32_t dispatch_header(const struct dispatch *d, uint32_t word)
{
	const struct mori_ep_dispatch_call *call = d->call;
	/* Never 0. */
	uint32_t options =
		(call->quant.kind + 1) << 3 | call->quant.scale_format << 1 | call->by_column;

	return word == MORI_EP_BATCH ? options * (DISPATCH_TOKEN_MASK + 1) | d->mine->tokens
				     : call->row_bytes | call->dtype << DISPATCH_DTYPE_SHIFT |
					       dispatch_parts(d) << DISPATCH_PARTS_SHIFT;
}

MORI_INLINE uint32_t dispatch_count_words(const struct dispatch *d)
{
	return MORI_EP_HEADER_WORDS + d->op.shape->buckets;
}

/* Where word @word of the counts for rank number @member of a group is in that group's manifest. */
MORI_INLINE uint32_t dispatch_manifest_word(const struct dispatch *d, uint32_t member,
					    uint32_t word)
{
	return word < MORI_EP_HEADER_WORDS ? word : word + member * d->op.shape->buckets;
}

/* The manifest that this rank writes for @group. */
MORI_INLINE uint64_t dispatch_manifest_for(const struct dispatch *d, uint32_t group)
{
	return ep_slot_for(&d->op, d->op.shape->manifests, d->op.group, group);
}

/* @source's manifest for this rank's group. */
MORI_INLINE MORI_GLOBAL char *dispatch_manifest_of(const struct dispatch *d, uint32_t source)
{
	const struct ep_call *op = &d->op;
	uint32_t group = ep_group_of(op, source);

	return op->shared->peers[ep_holder(op, source)] +
	       (ep_is_mapped(op, source) ? ep_slot_for(op, op->shape->manifests, group, op->group)
					 : ep_slot_from(op->shape->manifests, group));
}

MORI_INLINE MORI_GLOBAL struct mori_ep_entry *dispatch_entries_in(const struct dispatch *d,
								  MORI_GLOBAL char *manifest)
{
	return (MORI_GLOBAL struct mori_ep_entry *)(manifest +
						    mori_ep_manifest_entries(d->op.shape));
}

/* Writes a word of the routes, and of their kept copy. */
MORI_INLINE void dispatch_note(const struct dispatch *d, uint64_t at, uint32_t value)
{
	d->mine->routes[at] = value;
	if (d->mine->kept)
		d->mine->kept[at] = value;
}

MORI_INLINE void dispatch_note_entry(const struct dispatch *d, uint64_t array, uint64_t index,
				     struct mori_ep_entry entry)
{
	((MORI_GLOBAL struct mori_ep_entry *)(d->mine->routes + array))[index] = entry;
	if (d->mine->kept)
		((MORI_GLOBAL struct mori_ep_entry *)(d->mine->kept + array))[index] = entry;
}

#endif
