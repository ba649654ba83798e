/* A block's view of a running dispatch or combine: its peers, its share of the work, its slots. */
#ifndef MORI_KERNELS_EP_CALL_H
#define MORI_KERNELS_EP_CALL_H

#include "kernels/comm/net_wait.h"
#include "kernels/ep/args.h"

/* As a count of tokens: the whole batch. */
#define EP_ALL_TOKENS (1u << 27)
#define EP_MIN_CHUNK 128
#define EP_NETWORK_CHUNKS 16
/* Tokens that one put can choose among. */
#define EP_WORD 32
/* Entries that a block holds in shared memory at a time. */
#define EP_TILE 1024
/* Room for a word of each bucket of the job, the sources' headers, and this rank's buckets. */
#define EP_PAYLOADS (MORI_EP_MAX_BUCKETS + MORI_EP_HEADER_WORDS * MORI_MAX_RANKS + 8)

/* Ranks at equal distances. */
struct ep_team {
	uint32_t first, stride, count;
};

/* The points of a call at which ranks wait. A flag is set after waits at earlier points only. */
enum ep_point {
	EP_ROOM,
	EP_READY,
	EP_RELAY,
	EP_COUNTS,
	EP_GRANTS,
	EP_LANDED,
	EP_SUMS,
	EP_FREED
};

/* Member i of the team has @words flags, from flags[i * pitch] on. */
struct ep_wait {
	enum ep_point point;
	enum mori_phase phase;
	struct ep_team team;
	uint32_t pitch, words;
	uint32_t payloads; /* where they go, as [count][words] with 0 for a masked rank; or NOWHERE
			    */
	MORI_GLOBAL uint64_t *flags;
	uint64_t least;
};

struct ep_shared {
	struct mori_block_ctx ctx;
	struct ep_wait wait;
	uint32_t announced, freed; /* from the control, when the kernel began */
	uint32_t mask_changes, unannounced;
	uint32_t cut_off, evicted_by, ended; /* counts of masked ranks */
	uint32_t masked[MORI_MAX_RANKS / 32];
};

struct ep_call {
	const struct mori_ep_shape *shape;
	const struct mori_link *link;
	struct ep_shared *shared;
	enum mori_ep_kind kind;
	struct mori_thread self; /* a block that repeats a step alone is block 0 of 1 */
	uint32_t launch_block;
	uint32_t group, member; /* this rank's group, and its number in it */
	uint32_t mask_changes;	/* that all blocks have allowed for */
};

MORI_INLINE struct ep_team ep_job(const struct ep_call *op)
{
	return (struct ep_team){ 0, 1, op->link->ranks };
}

MORI_INLINE struct ep_team ep_group(const struct ep_call *op)
{
	return (struct ep_team){ op->link->rank - op->member, 1, op->shape->group_ranks };
}

/* The ranks that this one exchanges records and sums with: one of each group. */
MORI_INLINE struct ep_team ep_rail(const struct ep_call *op)
{
	return (struct ep_team){ op->member, op->shape->group_ranks, op->shape->groups };
}

MORI_INLINE uint32_t ep_rank_of(struct ep_team team, uint32_t index)
{
	return team.first + index * team.stride;
}

MORI_INLINE bool ep_is_mapped(const struct ep_call *op, uint32_t rank)
{
	return op->shared->ctx.peers[rank];
}

/* The rank in whose heap @source's records are read. Only that rank sets flags for the source. */
MORI_INLINE uint32_t ep_holder(const struct ep_call *op, uint32_t source)
{
	return ep_is_mapped(op, source) ? source
					: ep_rank_of(ep_group(op), source % op->shape->group_ranks);
}

/* Whether flags pass between this rank and @rank without a relay. */
MORI_INLINE bool ep_is_neighbour(const struct ep_call *op, uint32_t rank)
{
	return ep_is_mapped(op, rank) || rank % op->shape->group_ranks == op->member;
}

/* Every rank starts with the group after its own, so that they do not all send to one at once. */
MORI_INLINE uint32_t ep_other_group(const struct ep_call *op, uint32_t turn)
{
	return (op->group + 1 + turn) % op->shape->groups;
}

MORI_INLINE MORI_GLOBAL struct mori_ep_control *ep_control(const struct ep_call *op)
{
	return (MORI_GLOBAL struct mori_ep_control *)(op->link->heap + op->link->sync);
}

MORI_INLINE MORI_GLOBAL uint64_t *ep_flags(const struct ep_call *op, uint64_t array)
{
	return (MORI_GLOBAL uint64_t *)(op->link->heap + array);
}

MORI_INLINE MORI_GLOBAL uint64_t *ep_flags_on(const struct ep_call *op, uint32_t rank,
					      uint64_t array)
{
	return (MORI_GLOBAL uint64_t *)(op->shared->ctx.peers[rank] + array);
}

MORI_INLINE uint64_t ep_flag(const struct ep_call *op, uint32_t payload)
{
	return mori_flag(op->shared->ctx.epoch, payload);
}

MORI_INLINE uint64_t ep_slot_from(struct mori_ep_slots slots, uint32_t group)
{
	return slots.start + group * slots.bytes;
}

/* Where the ranks of group @own keep what is for group @other. For itself, a group has one slot. */
MORI_INLINE uint64_t ep_slot_for(const struct ep_call *op, struct mori_ep_slots slots, uint32_t own,
				 uint32_t other)
{
	return ep_slot_from(slots, other == own ? own : op->shape->groups + other - (other > own));
}

/* The tokens in each chunk of a batch: whole words. Each chunk is followed by a flag. */
MORI_INLINE uint32_t ep_chunk_tokens(const struct ep_call *op, uint32_t tokens)
{
	const struct mori_ep_shape *shape = op->shape;
	/* Within a node, small chunks are read while they are still in the cache. */
	uint32_t least = shape->groups > 1 ? 0 : 8 * op->self.blocks;
	uint32_t chunk = tokens <= shape->latency_tokens ? shape->latency_tokens
			 : shape->groups > 1		 ? mori_divide_up(tokens, EP_NETWORK_CHUNKS)
					     : mori_divide_up(tokens, MORI_EP_MAX_CHUNKS);

	return mori_divide_up(MORI_MAX(MORI_MAX(chunk, least), EP_MIN_CHUNK), EP_WORD) * EP_WORD;
}

/* Neighbouring items go to different blocks, so that few items still use every processor. */
MORI_INLINE uint32_t ep_wave(const struct ep_call *op)
{
	return mori_wave(op->self) * op->self.blocks + op->self.block;
}

MORI_INLINE uint32_t ep_waves(const struct ep_call *op)
{
	return op->self.blocks * mori_waves(op->self);
}

/* Declares @i, and shares the numbers below @count among the block's threads. */
#define EP_EACH(op, i, count)                                                                      \
	MORI_NO_UNROLL                                                                             \
	for (uint32_t i = (op)->self.index; (i) < (count); (i) += (op)->self.threads)

MORI_INLINE struct mori_thread ep_launch_thread(const struct ep_call *op)
{
	return (struct mori_thread){ op->self.index, op->self.threads, op->launch_block,
				     op->self.blocks };
}

MORI_INLINE void ep_trace_step(const struct ep_call *op, enum mori_trace_slot step)
{
	mori_trace_step(&op->shared->ctx.tracer, ep_launch_thread(op), step);
}

MORI_INLINE uint32_t ep_trace_slot(const struct ep_call *op)
{
	return op->kind == MORI_EP_KIND_DISPATCH ? MORI_TRACE_DISPATCH : MORI_TRACE_COMBINE;
}

/* The peers of a masking rank are not notified: they mask a rank that has failed. */
MORI_INLINE void ep_fail(const struct ep_call *op, enum mori_fault_code code, enum mori_phase phase,
			 uint32_t peer, uint32_t expected, uint32_t seen, bool notify_peers)
{
	mori_fail(op->link,
		  (struct mori_fault){ code, phase, (int32_t)op->link->rank, (int32_t)peer,
				       expected, seen },
		  notify_peers && !op->shape->masks);
	mori_block_fail(&op->shared->ctx);
}

MORI_INLINE struct ep_call ep_call_of(enum mori_ep_kind kind, const struct mori_ep_shape *shape,
				      const struct mori_link *link, struct ep_shared *shared,
				      struct mori_thread self)
{
	uint32_t group = shape->groups > 1 ? link->rank / shape->group_ranks : 0;

	return (struct ep_call){ shape, link,	    shared, kind,
				 self,	self.block, group,  link->rank - group * shape->group_ranks,
				 0 };
}

/* False if the rank has failed. Ends in a barrier. */
MORI_INLINE bool ep_begin(struct ep_call *op)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op);
	bool ok;

	mori_prefetch_range(control, op->shape->flags.keepalives - op->link->sync, op->self);
	if (op->self.index == op->self.threads / 2) {
		uint32_t announced = control->announced, freed = control->freed[op->kind];

		op->shared->announced = announced;
		op->shared->freed = freed;
	}
	mori_block_start(&op->shared->ctx, op->link, &control->calls[op->kind], op->self);
	ok = mori_block_ok(&op->shared->ctx);
	op->mask_changes = op->shared->announced;
	mori_trace_enter(&op->shared->ctx.tracer, op->self, ep_trace_slot(op));
	return ok;
}

/* Between steps. The compiler would otherwise work out every step's addresses ahead, and spill. */
MORI_INLINE void ep_forget_thread(struct ep_call *op)
{
	MORI_KEEP_HERE(op->self.index);
	MORI_KEEP_HERE(op->self.threads);
}

MORI_INLINE void ep_leave(const struct ep_call *op)
{
	mori_trace_leave(&op->shared->ctx.tracer, ep_launch_thread(op), ep_trace_slot(op));
}

/*
 * Copies a launch of @words to shared memory, where barriers keep the compiler from holding all of
 * it in registers. With a @table, the @rank_words from @rank_at on are those of this block's rank,
 * and @self is renumbered within that rank's @blocks.
 */
MORI_INLINE void ep_load_launch(uint64_t *to, const uint64_t *launch, uint32_t words,
				MORI_GLOBAL const uint64_t *table, uint32_t rank_at,
				uint32_t rank_words, uint32_t blocks, struct mori_thread *self)
{
	if (table) {
		table += self->block / blocks * rank_words;
		self->block %= blocks;
	}
	self->blocks = blocks;
	/* The lanes of a wave read a launch's words one after another. */
	MORI_NO_UNROLL
	for (uint32_t i = mori_lane(*self) * mori_waves(*self) + mori_wave(*self); i < words;
	     i += self->threads)
		if (table && i - rank_at < rank_words)
			to[i] = table[i - rank_at];
		else
			to[i] = launch[i];
	mori_block_sync();
}

#define EP_LOAD_LAUNCH(to, launch, self)                                                           \
	ep_load_launch((uint64_t *)(to), (const uint64_t *)(launch), sizeof(*(launch)) / 8,        \
		       (launch)->table, sizeof((launch)->call) / 8, sizeof((launch)->rank) / 8,    \
		       (launch)->call.blocks, self)

MORI_INLINE void ep_fill_table(const struct mori_ep_table_launch *launch, struct mori_thread self,
			       uint32_t *shared __attribute__((unused)))
{
	for (uint32_t i = mori_lane(self) * mori_waves(self) + mori_wave(self);
	     i < MORI_EP_TABLE_WORDS; i += self.threads)
		launch->table[i] = launch->words[i];
}

/* An id's number among this rank's experts; local_experts or more if it is not one of them. */
MORI_INLINE uint32_t ep_local_expert(const struct mori_ep_shape *shape, uint32_t rank, int32_t id)
{
	return (uint32_t)id - rank * shape->local_experts;
}

#endif
