/*
 * Where a handle keeps its flags, tokens and routes, for host and kernels. docs/ep-protocol.md
 * explains the terms: bucket, entry, group, holder, batch, record and detour.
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

/* A source's header. Its parts are 0 without tokens; else 1, plus 1 with weights, 2 with scales. */
#define MORI_EP_SIZE_BITS 26
#define MORI_EP_PARTS_SHIFT 29
enum {
	MORI_EP_SIGNATURE, /* the bytes in a row, its type, and the parts */
	MORI_EP_BATCH,	   /* the tokens, and above them the kind of scales */
	MORI_EP_HEADER_WORDS
};

/* A rank's word in the masks. */
enum {
	/* It was late or unreachable, also for its relay; it masked this rank; it ended or failed.
	 */
	EP_CUT_OFF = 1,
	EP_EVICTED_BY = 2,
	EP_ENDED = 4,
	EP_SILENT = EP_CUT_OFF | EP_EVICTED_BY | EP_ENDED,
	EP_ANNOUNCED = 8,
	EP_UNREACHED = 16, /* this rank's relay on its node has masked it */
	EP_NO_DETOUR = 32, /* its detour has delivered nothing */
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
	uint32_t unfreed[MORI_EP_KINDS]; /* the last call, or 0 if all are known to have freed it */
	uint64_t mask_changes, announced;	       /* now, and when the peers were last told */
	uint64_t own_slot;			       /* a flag: see dispatch_choose_slot() */
	uint64_t keepalive, keepalive_time;	       /* the last that this rank sent */
	uint32_t past_chunk[MORI_EP_MAX_CHUNKS];       /* blocks of the running kernel */
	uint32_t tickets[MORI_EP_TICKET_COUNTERS][32]; /* each has a cache line */
};

/* The flags that say how far a batch, or its sums, have arrived. Each way has one for each rank. */
enum mori_ep_way {
	MORI_EP_USUAL,
	MORI_EP_DETOUR,	 /* from the rank of this group that the detour goes through */
	MORI_EP_BETWEEN, /* between the two ranks that it goes through */
	MORI_EP_WAYS
};

/* Heap offsets of arrays of 64-bit flags. Unless said otherwise, they are indexed by the writer. */
struct mori_ep_flags {
	uint64_t counts;		 /* [source][count_words], if sources push */
	uint64_t grants;		 /* [rank][buckets]: the first row for this source */
	uint64_t ready;			 /* [group_ranks][ready_words] */
	uint64_t arrived[MORI_EP_KINDS]; /* [way][rank]: see ep_progress() */
	uint64_t freed[MORI_EP_KINDS];	 /* the writer has read all that the call gave it */
	uint64_t routers; /* [2][router]: its tallies, then its entries, are written */
	uint64_t keepalives;
	/* These are indexed by the rank that they are about. See wait.h and mask.h. */
	uint64_t heard, masks, evictions, unreached;
	uint64_t spares; /* [spare]: see ep_spare_user() */
	uint64_t end;
};

/* Offsets in the routes, in words. Combine and replay need nothing else of a dispatch. */
struct mori_ep_routes {
	uint32_t counts, offsets; /* [buckets] and [buckets + 1], of this rank's rows */
	uint32_t bases;		  /* [source][buckets]: its first row here */
	uint32_t held_tokens;	  /* [inbound]: of the batch that this rank held in each slot */
	uint64_t entries;	  /* [max_tokens][fanout], of this rank's tokens */
	uint64_t held;		  /* [inbound][max_tokens][fanout] entries */
	uint64_t returns, ids;	  /* only in kept routes */
};

/* Slots of one size in the heap: the spares, one from each group, then this rank's others. */
struct mori_ep_slots {
	uint64_t start, bytes;
};

/* The same on every rank. */
struct mori_ep_shape {
	uint32_t ranks, buckets;       /* the buckets of one rank */
	uint32_t max_tokens, capacity; /* rows that a rank may send, and receive */
	uint32_t top_k, local_experts;
	uint32_t scale_bytes, scale_rows;
	uint32_t alignment, expert_rows; /* expert_rows is the capacity, unless rows are padded */
	uint32_t groups, group_ranks;
	uint32_t spares, inbound; /* slots for detours; and those plus one for each group */
	uint32_t own_slots;	  /* for this rank's batch, of which it uses one at a time */
	uint32_t fanout;	  /* the most entries of a token */
	uint32_t token_bits;
	uint32_t latency_tokens; /* a batch up to this size is one chunk */
	uint32_t count_words;	 /* the header, then the buckets that a rank plans */
	uint32_t ready_words;	 /* an agreement, then first rows plus 1, as [inbound][buckets] */
	uint8_t layout;		 /* enum mori_ep_rows */
	bool masks;
	bool broadcasts; /* so few ranks push that each sends all its counts to all, for no grant */
	bool pushes;	 /* sources write rows to their final place */
	/* 2^32 over local_experts, buckets and top_k, rounded up */
	uint64_t expert_inverse, bucket_inverse, top_k_inverse;
	struct mori_ep_flags flags;
	struct mori_ep_routes routes;
	uint64_t tallies; /* [router][all buckets] of 32 bits */
	struct mori_ep_slots batches, sums;
	/* A batch has a count for each bucket of the job, these header words, entries, and records.
	 */
	uint32_t header;
	/* What dispatch delivers. If it pushes, returns has each row's place in staging. */
	uint64_t ids, weights, origins, returns, scales, rows;
	/* Combine's input, where peers read it. Pushed rows lie as [max_tokens][fanout]. */
	uint64_t results, staged_rows, staged_weights;
};

#endif
