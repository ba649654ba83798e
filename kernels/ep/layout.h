/*
 * Where a handle keeps its flags, tokens and routes, for host and kernels. docs/ep-protocol.md
 * explains the terms: bucket, entry, group, holder, manifest and record.
 */
#ifndef MORI_KERNELS_EP_LAYOUT_H
#define MORI_KERNELS_EP_LAYOUT_H

#include "kernels/comm/link.h"
#include "kernels/reduce/quant_args.h"

#define MORI_EP_MAX_TOP_K 64
#define MORI_EP_MAX_LOCAL_EXPERTS 2048
/* Of the whole job. A block keeps a counter for each in shared memory. */
#define MORI_EP_MAX_BUCKETS 2048
#define MORI_EP_MAX_CHUNKS 16
/* Blocks that share the routing of a batch. */
#define MORI_EP_MAX_ROUTERS 32
#define MORI_EP_TICKET_COUNTERS 8
/* How often a masking handle extends the timeout of a peer that sends keepalives. */
#define MORI_EP_EXTENSIONS 3
#define MORI_EP_RECORD_ALIGNMENT 64
#define MORI_EP_NOWHERE 0xffffffffu

enum mori_ep_kind {
	MORI_EP_KIND_DISPATCH,
	MORI_EP_KIND_COMBINE,
	MORI_EP_KINDS
};

/* The values of enum mori_ep_layout. */
enum mori_ep_rows {
	MORI_EP_FLAT,
	MORI_EP_PACKED,
	MORI_EP_PADDED
};

/* A source's counts for a rank start with these words, and then have one for each bucket. */
enum {
	MORI_EP_SIGNATURE,
	MORI_EP_BATCH,
	MORI_EP_HEADER_WORDS
};

/* A rank's word in the masks. Any bit means that no token is sent to it. */
enum {
	/* Why: it was late or unreachable, it masked this rank first, or it has ended or failed. */
	EP_CUT_OFF = 1,
	EP_EVICTED_BY = 2,
	EP_ENDED = 4,
	/* Nothing more is read from it. A rank behind a relay may be masked and still be heard. */
	EP_SILENT = 8,
	EP_ANNOUNCED = 16,
};

/* The first words of the routes. */
enum {
	MORI_EP_ROWS_RECEIVED, /* the public count: 0 after a failure */
	MORI_EP_TOKENS_SENT,
	MORI_EP_DISPATCH_NUMBER,
	MORI_EP_ROWS_END, /* past the last row in use */
};

/* One of a token's rows. A token's entries ascend, and end at one whose place is NOWHERE. */
struct __attribute__((aligned(8))) mori_ep_entry {
	uint32_t place; /* bucket << token_bits, plus the source's earlier tokens for that bucket */
	float weight;
};

/* The start of a handle's area of the heap. Only its own rank writes what follows sync. */
struct mori_ep_control {
	struct mori_sync sync;
	uint64_t bad_ids;
	/* Calls are counted on the device, since a replayed graph repeats its arguments. */
	uint32_t calls[MORI_EP_KINDS];
	uint32_t freed[MORI_EP_KINDS]; /* the last call that the whole job is known to have freed */
	uint32_t announced;	       /* mask_changes, when the peers were last told */
	uint32_t unused;
	uint64_t mask_changes;
	uint64_t keepalive, keepalive_time;	       /* the last that this rank sent */
	uint32_t past_chunk[MORI_EP_MAX_CHUNKS];       /* blocks of the running kernel */
	uint32_t tickets[MORI_EP_TICKET_COUNTERS][32]; /* each has a cache line */
};

/* Heap offsets of arrays of 64-bit flags. Unless said otherwise, they are indexed by the writer. */
struct mori_ep_flags {
	uint64_t counts;   /* [source][header words + buckets] */
	uint64_t grants;   /* [rank][buckets]: the first row for this source; or all counts */
	uint64_t landed;   /* [source]: how many of its tokens are at their holder */
	uint64_t ready;	   /* [group_ranks][1 + groups * buckets]: an agreement, then first rows */
	uint64_t returned; /* how many tokens' sums have arrived */
	uint64_t freed[MORI_EP_KINDS]; /* the writer has read all that the call gave it */
	uint64_t routed;	       /* [router]: its entries are written */
	uint64_t tallied;	       /* [router]: its tallies are written */
	uint64_t keepalives;
	/* These are indexed by the rank that they are about. See wait.h and mask.h. */
	uint64_t heard, masks, silenced, unreached;
	uint64_t end;
};

/* Offsets in the routes, in words. Combine and replay need nothing else of a dispatch. */
struct mori_ep_routes {
	uint32_t counts, offsets; /* [buckets] and [buckets + 1], of this rank's rows */
	uint32_t bases;		  /* [source][buckets]: its first row here */
	uint32_t held_tokens;	  /* [groups]: of the source that this rank holds records for */
	uint64_t entries;	  /* [max_tokens][fanout], of this rank's tokens */
	uint64_t held;		  /* [groups][max_tokens][group_fanout] entries */
	uint64_t returns, ids;	  /* only in kept routes */
};

/* Slots of one size in the heap: one from each group, then one for each other group. */
struct mori_ep_slots {
	uint64_t start, bytes;
};

/* The same on every rank. */
struct mori_ep_shape {
	uint32_t ranks;
	uint32_t max_tokens, capacity; /* rows that a rank may send, and receive */
	uint32_t top_k, local_experts;
	uint32_t scale_bytes, scale_rows;
	uint32_t layout;		 /* enum mori_ep_rows */
	uint32_t alignment, expert_rows; /* expert_rows is the capacity, unless rows are padded */
	uint32_t buckets;		 /* of one rank */
	uint32_t groups, group_ranks;
	uint32_t fanout, group_fanout; /* the most entries of a token: in all, and for one group */
	uint32_t token_bits;
	uint32_t latency_tokens; /* a batch up to this size is one chunk */
	bool masks;
	bool broadcasts; /* so few ranks push that each sends all its counts to all, for no grant */
	bool pushes;	 /* sources write rows to their final place */
	uint64_t expert_inverse, bucket_inverse; /* 2^32 / local_experts or buckets, rounded up */
	struct mori_ep_flags flags;
	struct mori_ep_routes routes;
	uint64_t tallies; /* [router][all buckets] of 32 bits */
	struct mori_ep_slots manifests, records, sums;
	/* What dispatch delivers. If it pushes, returns has each row's place in staging. */
	uint64_t ids, weights, origins, returns, scales, rows;
	/* Combine's input, where peers read it. Pushed rows lie as [max_tokens][fanout]. */
	uint64_t results, staged_rows, staged_weights;
};

MORI_QUANT_INLINE uint64_t mori_ep_align(uint64_t bytes)
{
	return (bytes + MORI_EP_RECORD_ALIGNMENT - 1) / MORI_EP_RECORD_ALIGNMENT *
	       MORI_EP_RECORD_ALIGNMENT;
}

/* A token between nodes: its row, then these. */
struct mori_ep_record {
	uint32_t ids, weights, scales, bytes;
};

MORI_QUANT_INLINE struct mori_ep_record mori_ep_record_of(const struct mori_ep_shape *shape,
							  uint32_t row_bytes)
{
	uint32_t ids = mori_ep_align(row_bytes), slots = (shape->top_k * 4 + 15) / 16 * 16;

	return (struct mori_ep_record){ ids, ids + slots, ids + 2 * slots,
					(uint32_t)mori_ep_align(ids + 2 * slots +
								shape->scale_bytes) };
}

/* A manifest has the header words, a count for each bucket of the group, and then its entries. */
MORI_QUANT_INLINE uint32_t mori_ep_manifest_entries(const struct mori_ep_shape *shape)
{
	return mori_ep_align((MORI_EP_HEADER_WORDS + shape->group_ranks * shape->buckets) * 4);
}

/* A slot of sums starts with the sender's agreement. Each sum is a wire row, then weights. */
#define MORI_EP_SUMS_HEADER MORI_EP_RECORD_ALIGNMENT

MORI_QUANT_INLINE uint32_t mori_ep_sum_bytes(const struct mori_ep_shape *shape, uint32_t wire_bytes,
					     bool with_weights)
{
	return mori_ep_align(wire_bytes) + (with_weights ? mori_ep_align(shape->top_k * 4) : 0);
}

#endif
