/* A block's view of a running dispatch or combine: its peers, its share of the work, its slots. */
#ifndef MORI_KERNELS_EP_CALL_H
#define MORI_KERNELS_EP_CALL_H

#include "kernels/comm/net_wait.h"
#include "kernels/ep/args.h"

/* As a count of tokens: the whole batch. */
#define EP_ALL_TOKENS (1u << 27)
#define EP_MIN_CHUNK 128
/* Tokens that one put can choose among. */
#define EP_WORD 32
/* Entries that a block holds in shared memory at a time. */
#define EP_TILE 2048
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

/* Each member of the team has @words flags in turn, and all are @pitch apart. */
struct ep_wait {
	enum ep_point point;
	enum mori_phase phase;
	struct ep_team team;
	uint32_t pitch, words;
	uint32_t payloads; /* where they go, with 0 for those of a masked rank; or NOWHERE */
	MORI_GLOBAL uint64_t *flags;
	uint64_t least;
};

struct ep_shared {
	struct mori_block_ctx ctx;
	MORI_GLOBAL char *peers[MORI_MAX_RANKS];
	struct ep_wait wait;	   /* see ep_await_step() */
	uint32_t announced, freed; /* from the control, when the kernel began */
	uint32_t mask_changes, unannounced;
	uint32_t gave_up;		     /* on a flag, which other blocks may have seen */
	uint32_t cut_off, evicted_by, ended; /* counts of masked neighbours */
	uint32_t rail_losses; /* 2 for each masked rank of the rail; 1 if it has ended */
	uint32_t masked[MORI_MAX_RANKS / 32];
};

struct ep_call {
	const struct mori_ep_shape *shape;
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

MORI_INLINE bool ep_pushes(const struct ep_call *op)
{
	return op->scope == MORI_EP_PUSHING;
}

MORI_INLINE bool ep_broadcasts(const struct ep_call *op)
{
	return ep_pushes(op) && op->shape->broadcasts;
}

MORI_INLINE bool ep_spans(const struct ep_call *op)
{
	return op->scope == MORI_EP_SPANNING;
}

MORI_INLINE bool ep_masks(const struct ep_call *op)
{
	return ep_spans(op) ? op->shape->masks : !ep_pushes(op);
}

MORI_INLINE uint32_t ep_groups(const struct ep_call *op)
{
	return ep_spans(op) ? op->shape->groups : 1;
}

MORI_INLINE uint32_t ep_group_of(const struct ep_call *op, uint32_t rank)
{
	return ep_spans(op) ? rank / op->shape->group_ranks : 0;
}

/* Also the source of a number that counts this rank's buckets for each source in turn. */
MORI_INLINE uint32_t ep_rank_of_bucket(const struct ep_call *op, uint32_t bucket)
{
	return bucket * op->shape->bucket_inverse >> 32;
}

MORI_INLINE struct ep_team ep_job(const struct ep_call *op)
{
	return (struct ep_team){ 0, 1, op->shape->ranks };
}

MORI_INLINE struct ep_team ep_group(const struct ep_call *op)
{
	return (struct ep_team){ op->group * op->shape->group_ranks, 1, op->shape->group_ranks };
}

/* The ranks that this one exchanges records and sums with: one of each group. */
MORI_INLINE struct ep_team ep_rail(const struct ep_call *op)
{
	return (struct ep_team){ op->member, op->shape->group_ranks, ep_groups(op) };
}

MORI_INLINE uint32_t ep_rank_of(struct ep_team team, uint32_t index)
{
	return team.first + index * team.stride;
}

MORI_INLINE bool ep_is_mapped(const struct ep_call *op, uint32_t rank)
{
	return !ep_spans(op) || op->shared->peers[rank];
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

/* The channel's calls, for any neighbour. */
MORI_INLINE void ep_signal(const struct ep_call *op, uint32_t rank, uint64_t flag, uint64_t value)
{
	if (ep_spans(op))
		mori_channel_signal(op->link, rank, flag, value);
	else
		mori_flag_publish((MORI_GLOBAL uint64_t *)(op->shared->peers[rank] + flag), value);
}

MORI_INLINE void ep_signal_urgent(const struct ep_call *op, uint32_t rank, uint64_t flag,
				  uint64_t value)
{
	if (ep_spans(op))
		mori_channel_signal_urgent(op->link, rank, flag, value);
	else
		mori_flag_store((MORI_GLOBAL uint64_t *)(op->shared->peers[rank] + flag), value);
}

MORI_INLINE enum mori_peer_state ep_peer_state(const struct ep_call *op, uint32_t rank)
{
	if (ep_spans(op))
		return mori_peer_state(op->link, rank);
	if (!mori_rank_set_poll(&op->link->report->ended, rank))
		return MORI_PEER_UP;
	mori_acquire();
	return MORI_PEER_ENDED;
}

/* Every rank starts with the group after its own, so that they do not all send to one at once. */
MORI_INLINE uint32_t ep_other_group(const struct ep_call *op, uint32_t turn)
{
	return (op->group + 1 + turn) % ep_groups(op);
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
	return (MORI_GLOBAL uint64_t *)(op->shared->peers[rank] + array);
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
	return ep_slot_from(slots, other == own ? own : ep_groups(op) + other - (other > own));
}

/* The tokens in each chunk of a batch: whole words. Each chunk is followed by a flag. */
MORI_INLINE uint32_t ep_chunk_tokens(const struct ep_call *op, uint32_t tokens)
{
	uint32_t chunk = tokens <= op->shape->latency_tokens
				 ? op->shape->latency_tokens
				 : mori_divide_up(tokens, MORI_EP_MAX_CHUNKS);

	return ep_spans(op) ? mori_divide_up(MORI_MAX(chunk, EP_MIN_CHUNK), EP_WORD) * EP_WORD
			    : EP_ALL_TOKENS;
}

/* @op for work that a block does by itself, if it is @alone. */
MORI_INLINE struct ep_call ep_alone(const struct ep_call *op, bool alone)
{
	struct ep_call copy = *op;

	copy.self.block = alone ? 0 : op->self.block;
	copy.self.blocks = alone ? 1 : op->self.blocks;
	return copy;
}

/* The blocks prefetch the start of an array, which may be NULL: two steps for each thread. */
MORI_INLINE void ep_prefetch(const struct ep_call *op, MORI_GLOBAL const void *array,
			     uint64_t bytes)
{
	uint32_t at = (op->self.index * op->self.blocks + op->self.block) * 2 * MORI_PREFETCH_STEP;

	if (at >= bytes || !array)
		return;
	mori_prefetch((MORI_GLOBAL const char *)array + at);
	mori_prefetch((MORI_GLOBAL const char *)array + at + MORI_PREFETCH_STEP);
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
	if (MORI_RARELY(op->traces))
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
		  notify_peers && !ep_masks(op));
	mori_block_fail(&op->shared->ctx);
}

/*
 * Copies this block's rank's arguments to @to, and renumbers @self within that rank's @blocks. They
 * are the launch's own, unless there is a @table. Ends in a barrier.
 */
MORI_INLINE void ep_load_rank(uint64_t *to, const uint64_t *own, MORI_GLOBAL const uint64_t *table,
			      uint32_t words, uint32_t blocks, struct mori_thread *self)
{
	if (MORI_RARELY(table)) {
		table += self->block / blocks * words;
		self->block %= blocks;
		for (uint32_t i = self->index; i < words; i += self->threads)
			to[i] = table[i];
	} else if (self->index == 0) {
		MORI_UNROLL
		for (uint32_t i = 0; i < words; i++)
			to[i] = own[i];
	}
	self->blocks = blocks;
	mori_block_sync();
}

/* The first read of each line of a launch misses the constant cache. Here the misses overlap. */
MORI_INLINE void ep_touch_launch(const void *launch, uint32_t bytes, struct mori_thread self,
				 uint32_t *scratch)
{
	if (MORI_LANES == 32 && mori_wave(self) * 64 < bytes && !mori_lane(self))
		scratch[mori_wave(self)] = ((const uint32_t *)launch)[mori_wave(self) * 16];
}

MORI_INLINE struct ep_call ep_call_of(enum mori_ep_kind kind, enum mori_ep_scope scope,
				      const struct mori_ep_shape *shape,
				      const struct mori_link *link, struct ep_shared *shared,
				      struct mori_thread self)
{
	struct ep_call op = { shape, link, shared, kind, scope, false, self, self.block, 0, 0, 0 };

	op.group = ep_group_of(&op, link->rank);
	op.member = link->rank - op.group * shape->group_ranks;
	return op;
}

/* Starts loading the control and the peers. The last thread may then fail the block. */
MORI_INLINE void ep_begin(const struct ep_call *op)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op);
	uint32_t at = op->self.index * MORI_PREFETCH_STEP, announced = 0, freed = 0;
	bool loads = op->self.index == op->self.threads - 1;

	if (op->self.block == 0 && op->link->sync + at < op->shape->flags.keepalives)
		mori_prefetch((MORI_GLOBAL char *)control + at);
	if (loads) {
		announced = control->announced;
		freed = control->freed[op->kind];
	}
	mori_block_start(&op->shared->ctx, op->link, &control->calls[op->kind], op->self);
	EP_EACH(op, rank, op->link->ranks)
		op->shared->peers[rank] = op->link->peers[rank];
	if (loads) {
		op->shared->announced = announced;
		op->shared->freed = freed;
		op->shared->gave_up = 0;
	}
}

/* Follows ep_begin(). False if the rank has failed. Ends in a barrier. */
MORI_INLINE bool ep_enter(struct ep_call *op)
{
	bool ok = mori_block_ok(&op->shared->ctx);

	op->mask_changes = ep_masks(op) ? op->shared->announced : 0;
	op->traces = mori_trace_is_on(&op->shared->ctx.tracer);
	if (MORI_RARELY(op->traces))
		mori_trace_enter(&op->shared->ctx.tracer, op->self, ep_trace_slot(op));
	return ok;
}

/* Between steps. The compiler would otherwise work out every step's addresses ahead, and spill. */
MORI_INLINE void ep_forget_thread(struct ep_call *op)
{
	MORI_KEEP_HERE(op->self.index);
	MORI_KEEP_UNIFORM(op->self.threads);
}

MORI_INLINE void ep_leave(const struct ep_call *op)
{
	if (MORI_RARELY(op->traces))
		mori_trace_leave(&op->shared->ctx.tracer, ep_launch_thread(op), ep_trace_slot(op));
}

MORI_INLINE void ep_fill_table(const struct mori_ep_table_launch *launch, struct mori_thread self,
			       uint32_t *shared __attribute__((unused)))
{
	for (uint32_t i = mori_lane(self) * mori_waves(self) + mori_wave(self);
	     i < MORI_EP_TABLE_WORDS; i += self.threads)
		launch->table[i] = launch->words[i];
}

/* Id @i of the caller's array. A @wide one that needs more than 32 bits is out of range. */
MORI_INLINE uint32_t ep_load_id(MORI_GLOBAL const void *ids, bool wide, uint32_t i)
{
	int64_t id;

	if (!wide)
		return ((MORI_GLOBAL const uint32_t *)ids)[i];
	id = ((MORI_GLOBAL const int64_t *)ids)[i];
	return id == (int32_t)id ? (uint32_t)id : INT32_MAX;
}

/* The sum of the weights of those slots of @token that name @expert. */
MORI_INLINE float ep_slot_weight(MORI_GLOBAL const void *ids, bool wide,
				 MORI_GLOBAL const float *weights, uint32_t top_k, uint32_t token,
				 uint32_t expert)
{
	MORI_GLOBAL const uint32_t *words = (MORI_GLOBAL const uint32_t *)ids;
	float sum = 0;

	MORI_NO_UNROLL
	for (uint32_t first = 0; first < top_k; first += 4) {
		/* No branch comes between these loads, so they overlap. */
		MORI_UNROLL
		for (uint32_t turn = 0; turn < 4; turn++) {
			uint32_t i = token * top_k + MORI_MIN(first + turn, top_k - 1);
			uint32_t low = words[i << wide], high = words[(i << wide) + wide];
			float weight = weights[i];

			sum += ((first + turn < top_k) & (low == expert) & !(wide && high)) ? weight
											    : 0;
		}
	}
	return sum;
}

/* An id's number among this rank's experts; local_experts or more if it is not one of them. */
MORI_INLINE uint32_t ep_local_expert(const struct mori_ep_shape *shape, uint32_t rank, int32_t id)
{
	return (uint32_t)id - rank * shape->local_experts;
}

#endif
