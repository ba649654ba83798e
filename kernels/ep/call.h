/* A block's view of a running dispatch or combine: its peers, its flags, its start and its end. */
#ifndef MORI_KERNELS_EP_CALL_H
#define MORI_KERNELS_EP_CALL_H

#include "kernels/ep/state.h"

/* Declares @i, and shares the numbers below @count among the block's threads. */
#define EP_EACH(op, i, count)                                                                      \
	MORI_NO_UNROLL                                                                             \
	for (uint32_t i = (op)->self.index; (i) < (count); (i) += (op)->self.threads)

/* Ranks at equal distances. */
struct ep_team {
	uint32_t first, stride, count;
};

MORI_INLINE bool ep_pushes(const struct ep_call *op)
{
	return op->scope == MORI_EP_PUSHING;
}

MORI_INLINE bool ep_spans(const struct ep_call *op)
{
	return op->scope == MORI_EP_SPANNING;
}

MORI_INLINE bool ep_masks(const struct ep_call *op)
{
	return ep_spans(op) ? op->shape->masks : !ep_pushes(op);
}

MORI_INLINE uint32_t ep_spares(const struct ep_call *op)
{
	return ep_spans(op) ? op->shape->spares : 0;
}

/* Chores go to the last thread, whose wave has the least else to do. */
MORI_INLINE bool ep_is_last_thread(const struct ep_call *op)
{
	return op->self.index == op->self.threads - 1;
}

MORI_INLINE uint32_t ep_group_of(const struct ep_call *op, uint32_t rank)
{
	return ep_spans(op) ? rank / op->shape->group_ranks : 0;
}

MORI_INLINE struct ep_team ep_job(const struct ep_call *op)
{
	return (struct ep_team){ 0, 1, op->shape->ranks };
}

MORI_INLINE struct ep_team ep_group(const struct ep_call *op)
{
	return (struct ep_team){ op->link->rank - op->member, 1, op->shape->group_ranks };
}

/* The ranks that this one exchanges batches and sums with: one of each group. */
MORI_INLINE struct ep_team ep_rail(const struct ep_call *op)
{
	return (struct ep_team){ op->member, op->shape->group_ranks, op->shape->groups };
}

/* The rank of @group that is on this rank's rail. */
MORI_INLINE uint32_t ep_relay(const struct ep_call *op, uint32_t group)
{
	return group * op->shape->group_ranks + op->member;
}

MORI_INLINE bool ep_is_mapped(const struct ep_call *op, uint32_t rank)
{
	return !ep_spans(op) || op->shared->peers[rank];
}

/* The rank in whose heap @source's batch is read, unless it takes a detour. */
MORI_INLINE uint32_t ep_holder(const struct ep_call *op, uint32_t source)
{
	return ep_is_mapped(op, source) ? source
					: ep_group(op).first + source % op->shape->group_ranks;
}

/* Whether flags pass between this rank and @rank without a relay. */
MORI_INLINE bool ep_is_neighbour(const struct ep_call *op, uint32_t rank)
{
	return ep_is_mapped(op, rank) || rank % op->shape->group_ranks == op->member;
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

/* A kernel has many of these, and each is long. */
MORI_CALLED void ep_signal_far(struct mori_link link, uint32_t rank, uint64_t flag, uint64_t value,
			       bool urgent)
{
	if (urgent)
		mori_channel_signal_urgent(&link, rank, flag, value);
	else
		mori_channel_signal(&link, rank, flag, value);
}

/* Sets this rank's flag in @array at a neighbour. A kernel for one node gets no network code. */
MORI_INLINE void ep_signal(const struct ep_call *op, uint32_t rank, uint64_t array, uint64_t value,
			   bool urgent)
{
	uint64_t flag = array + op->link->rank * sizeof(uint64_t);

	if (ep_spans(op))
		ep_signal_far(*op->link, rank, flag, value, urgent);
	else if (urgent)
		mori_flag_store(ep_flags_on(op, rank, flag), value);
	else
		mori_flag_publish(ep_flags_on(op, rank, flag), value);
}

MORI_INLINE uint32_t ep_input_bytes(const struct ep_call *op, uint32_t field)
{
	return field == MORI_EP_IN_ROWS	    ? op->call->row_bytes
	       : field == MORI_EP_IN_SCALES ? op->shape->scale_bytes
					    : op->shape->top_k * 4;
}

/* The entries of a token, in an array of the routes. */
MORI_INLINE MORI_GLOBAL struct mori_ep_entry *ep_entries(const struct ep_call *op, uint64_t array,
							 uint64_t token)
{
	return (MORI_GLOBAL struct mori_ep_entry *)(op->mine->routes + array) +
	       token * op->shape->fanout;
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

MORI_INLINE struct mori_thread ep_launch_thread(const struct ep_call *op)
{
	return (struct mori_thread){ op->self.index, op->self.threads, op->launch_block,
				     op->self.blocks };
}

/* Begins a step. Were the thread's number not made opaque, all steps' addresses would be held. */
MORI_INLINE void ep_step(struct ep_call *op, enum mori_trace_slot step)
{
	MORI_KEEP_HERE(op->self.index);
	MORI_KEEP_UNIFORM(op->self.threads);
	if (MORI_RARELY(op->traces))
		mori_trace_step(&op->shared->ctx.tracer, ep_launch_thread(op), step);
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

/* Loads the arguments of this block's rank: the launch's own, unless it has a table. */
MORI_INLINE struct ep_call ep_call_of(enum mori_ep_kind kind, enum mori_ep_scope scope,
				      const struct mori_ep_launch *launch, struct mori_thread self,
				      struct ep_shared *shared)
{
	const struct mori_ep_call *call = &launch->call;
	struct ep_call op = { call,
			      &call->shape,
			      &shared->mine,
			      &shared->mine.link,
			      shared,
			      kind,
			      scope,
			      false,
			      self,
			      0,
			      0,
			      0,
			      0 };
	uint64_t *mine = (uint64_t *)&shared->mine;

	if (MORI_RARELY(launch->table)) {
		op.self.block %= call->blocks;
		EP_EACH(&op, i, MORI_EP_RANK_WORDS)
			mine[i] = launch->table[self.block / call->blocks * MORI_EP_RANK_WORDS + i];
	} else if (self.index == 0) {
		MORI_UNROLL
		for (uint32_t i = 0; i < MORI_EP_RANK_WORDS; i++)
			mine[i] = ((const uint64_t *)&launch->rank)[i];
	}
	mori_block_sync();
	op.self.blocks = call->blocks;
	op.launch_block = op.self.block;
	op.group = ep_group_of(&op, op.link->rank);
	op.member = op.link->rank - op.group * op.shape->group_ranks;
	return op;
}

/* Starts loading the control and the peers. The last thread may then fail the block. */
MORI_INLINE void ep_begin(const struct ep_call *op)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op);
	uint32_t announced = 0, unfreed = 0;

	if (ep_is_last_thread(op)) {
		announced = control->announced;
		unfreed = control->unfreed[op->kind];
	}
	mori_block_start(&op->shared->ctx, op->link, &control->calls[op->kind], op->self);
	EP_EACH(op, rank, op->link->ranks)
		op->shared->peers[rank] = op->link->peers[rank];
	if (ep_is_last_thread(op)) {
		op->shared->mask_changes = announced;
		op->shared->stale = 0;
		op->shared->unfreed = unfreed;
	}
}

/* Follows ep_begin(). False if the rank has failed. Ends in a barrier. */
MORI_INLINE bool ep_enter(struct ep_call *op, enum mori_trace_slot slot)
{
	bool ok = mori_block_ok(&op->shared->ctx);

	op->mask_changes = ep_masks(op) ? op->shared->mask_changes : 0;
	op->traces = mori_trace_is_on(&op->shared->ctx.tracer);
	if (MORI_RARELY(op->traces))
		mori_trace_enter(&op->shared->ctx.tracer, op->self, slot);
	return ok;
}

MORI_INLINE void ep_leave(const struct ep_call *op, enum mori_trace_slot slot)
{
	if (MORI_RARELY(op->traces))
		mori_trace_leave(&op->shared->ctx.tracer, ep_launch_thread(op), slot);
}

MORI_INLINE void ep_fill_table(const struct mori_ep_table_launch *launch, struct mori_thread self,
			       uint32_t *shared __attribute__((unused)))
{
	for (uint32_t i = mori_lane(self) * mori_waves(self) + mori_wave(self); i < launch->count;
	     i += self.threads)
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
MORI_INLINE float ep_slot_weight(const struct ep_call *op, uint32_t token, uint32_t expert)
{
	MORI_GLOBAL const uint32_t *words = (MORI_GLOBAL const uint32_t *)op->mine->slot_ids;
	uint32_t top_k = op->shape->top_k, wide = op->call->wide_slot_ids;
	float sum = 0;

	MORI_NO_UNROLL
	for (uint32_t first = 0; first < top_k; first += 4) {
		/* No branch comes between these loads, so they overlap. */
		MORI_UNROLL
		for (uint32_t turn = 0; turn < 4; turn++) {
			uint32_t i = token * top_k + MORI_MIN(first + turn, top_k - 1);
			uint32_t low = words[i << wide], high = words[(i << wide) + wide];
			float weight = op->mine->slot_weights[i];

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
