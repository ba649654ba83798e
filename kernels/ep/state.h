/* What a block keeps during a dispatch or a combine. */
#ifndef MORI_KERNELS_EP_STATE_H
#define MORI_KERNELS_EP_STATE_H

#include "kernels/comm/net_wait.h"
#include "kernels/ep/args.h"

/* Room for a word of each bucket of the job, the sources' headers, and this rank's buckets. */
#define EP_PAYLOADS (MORI_EP_MAX_BUCKETS + MORI_EP_HEADER_WORDS * MORI_MAX_RANKS + 8)
/* Slots or entries, and tokens, that a block holds at a time. */
#define EP_TILE_SLOTS 2048
#define EP_TILE_TOKENS 256
/* Rows that a block's waves can list at once. */
#define EP_LISTED 512

/* A block's share of the routing. */
struct route {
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
	uint16_t buckets[EP_TILE_SLOTS];       /* for each slot of the tile */
};

/* Rows that waves share. An item is one part of one token's row. */
struct ep_items {
	uint32_t first, tokens;
	uint32_t parts, part_bytes, count;
	uint32_t block, blocks, waves; /* that share them; the waves are those of one block */
	uint32_t counters, counter; /* of tickets, or 0; and the one that this block draws from */
};

/* A record that has a row at this rank. */
struct move_hit {
	MORI_GLOBAL char *record;
	uint32_t origin;
	uint32_t entries; /* where its rows are in the tile */
};

struct ep_shared {
	struct mori_ep_rank mine;
	struct mori_block_ctx ctx;
	MORI_GLOBAL char *peers[MORI_MAX_RANKS];
	MORI_GLOBAL char *batch;	/* this rank's, in own_slot */
	uint32_t mask_changes, unfreed; /* from the control */
	uint32_t number;		/* of the dispatch that is made or answered */
	uint32_t agreement; /* a digest of a combine's arguments and that number; not 0 */
	uint32_t own_slot, parts, most_tokens, hit_count;
	uint32_t stale;			     /* the mask has changed */
	uint32_t cut_off, evicted_by, ended; /* counts of masked neighbours */
	uint32_t rail_losses; /* 2 for each masked rank of the rail; 1 if it has ended */
	uint32_t lacking[MORI_MAX_RANKS / 32];
	struct route routing;
	struct ep_items items[MORI_EP_OPERANDS];
	union {
		struct route_shared route;
		struct {
			/* Of flags. Beside a plan, the tile has others, or the entries' rows. */
			uint32_t payloads[EP_PAYLOADS], tile[EP_TILE_SLOTS];
			/* Each wave has a run of these, for the token that it moves or adds. */
			MORI_GLOBAL char *rows[EP_LISTED];
			union {
				MORI_GLOBAL char *scales[EP_LISTED];
				float weights[EP_LISTED];
			};
			struct move_hit hits[EP_TILE_TOKENS];
			uint16_t slots[MORI_MAX_RANKS]; /* of each source's batch, at its holder */
		};
	};
};

struct ep_call {
	const struct mori_ep_call *call;
	const struct mori_ep_shape *shape;
	const struct mori_ep_rank *mine;
	const struct mori_link *link;
	struct ep_shared *shared;
	enum mori_ep_kind kind;
	enum mori_ep_scope scope;
	bool traces;
	struct mori_thread self; /* a block that repeats a step alone is block 0 of 1 */
	uint32_t launch_block;
	uint32_t group, member; /* this rank's group, and its number in it */
	uint32_t mask_changes;	/* that all blocks have allowed for */
};

#endif
