/*
 * Dispatch's first step: from a rank's ids to its entries, and to its counts for every bucket.
 *
 * Each router, which is a block, takes a run of tokens. It tallies them, adds the tallies of the
 * routers before it, and can then number its tokens within each bucket.
 */
#ifndef MORI_KERNELS_EP_ROUTE_H
#define MORI_KERNELS_EP_ROUTE_H

#include "kernels/ep/move.h"

/* Marks a slot whose bucket another slot of the token has too. */
#define ROUTE_REPEATED 0x8000
#define ROUTE_EMPTY 0xffff

MORI_INLINE uint32_t route_buckets(const struct ep_call *op)
{
	return op->shape->ranks * op->shape->buckets;
}

/* If sources push, the last block notes the plan, so it is spared a share of a small batch. */
MORI_INLINE struct route route_of(const struct ep_call *op)
{
	uint32_t tokens = op->mine->tokens, blocks = op->self.blocks, each;
	struct route route;

	route.tile = MORI_MIN(MORI_MIN(EP_TILE_SLOTS / op->shape->top_k, EP_TILE_TOKENS),
			      MORI_EP_MAX_BUCKETS / route_buckets(op) * 32);
	route.words = mori_divide_up(MORI_MIN(route.tile, tokens), 32);
	route.alone = tokens <= route.tile;
	route.routers = route.alone ? blocks : MORI_MIN(blocks, MORI_EP_MAX_ROUTERS);
	each = mori_divide_up(tokens, route.routers - (route.alone && ep_pushes(op) && blocks > 1));
	route.begin = MORI_MIN(op->self.block * each, tokens);
	route.end = MORI_MIN(route.begin + each, tokens);
	return route;
}

/* Finds the buckets of @count tokens from @first on. Ends in a barrier. */
MORI_INLINE void route_mark(const struct ep_call *op, uint32_t first, uint32_t count,
			    bool first_time)
{
	const struct mori_ep_shape *shape = op->shape;
	struct route_shared *shared = &op->shared->route;
	uint32_t words = op->shared->routing.words, slot = first * shape->top_k;

	EP_EACH(op, i, route_buckets(op) * words)
		shared->members[i] = 0;
	mori_block_sync();
	EP_EACH(op, i, count * shape->top_k) {
		uint32_t id =
			ep_load_id(op->mine->inputs[MORI_EP_IN_IDS], op->mine->wide_ids, slot + i);
		uint32_t token = i * shape->top_k_inverse >> 32, bit = 1u << token % 32;
		uint32_t bucket =
			shape->layout == MORI_EP_FLAT ? id * shape->expert_inverse >> 32 : id;

		if (id >= shape->ranks * shape->local_experts)
			bucket = ROUTE_EMPTY;
		else if (mori_shared_or(&shared->members[bucket * words + token / 32], bit) & bit)
			bucket |= ROUTE_REPEATED;
		shared->buckets[i] = bucket;
		if (first_time && MORI_RARELY(bucket == ROUTE_EMPTY && id != (uint32_t)-1))
			mori_atomic_add(&ep_control(op)->bad_ids, 1);
		if (first_time && op->mine->kept_ids)
			op->mine->kept_ids[slot + i] = id;
	}
	mori_block_sync();
}

/* How many of the tile's first @count tokens go to @bucket. */
MORI_INLINE uint32_t route_members(const struct ep_call *op, uint32_t bucket, uint32_t count)
{
	const uint32_t *members = &op->shared->route.members[bucket * op->shared->routing.words];
	uint32_t found =
		count % 32 ? __builtin_popcount(members[count / 32] << (32 - count % 32)) : 0;

	MORI_NO_UNROLL
	for (uint32_t word = 0; word < count / 32; word++)
		found += __builtin_popcount(members[word]);
	return found;
}

MORI_INLINE void route_store_entry(const struct ep_call *op, uint32_t index,
				   struct mori_ep_entry entry)
{
	dispatch_note_entry(op, op->shape->routes.entries, index, entry);
	if (!ep_pushes(op))
		ep_batch_entries(op, op->shared->batch)[index] = entry;
}

/* Writes the entry of slot @i of the tile at @first, in its place among the token's entries. */
MORI_INLINE void route_write_entry(const struct ep_call *op, uint32_t first, uint32_t i)
{
	const struct mori_ep_shape *shape = op->shape;
	uint32_t member = i * shape->top_k_inverse >> 32, slot = i - member * shape->top_k;
	const uint16_t *buckets = &op->shared->route.buckets[i - slot];
	uint32_t token = first + member, bucket = buckets[slot], distinct = 0, before = 0;
	MORI_GLOBAL const float *weights =
		(MORI_GLOBAL const float *)op->mine->inputs[MORI_EP_IN_WEIGHTS];
	bool weighted = shape->layout != MORI_EP_FLAT && weights;
	struct mori_ep_entry entry = { MORI_EP_NOWHERE, weighted ? 0.0f : 1.0f };

	if (bucket >= ROUTE_REPEATED && slot >= shape->fanout)
		return;
	for (uint32_t other = 0; other < shape->top_k; other++) {
		distinct += buckets[other] < ROUTE_REPEATED;
		before += buckets[other] < bucket;
	}
	if (slot >= distinct && slot < shape->fanout)
		route_store_entry(op, token * shape->fanout + slot, entry);
	if (bucket >= ROUTE_REPEATED)
		return;
	MORI_NO_UNROLL
	for (uint32_t other = 0; weighted && other < shape->top_k; other++)
		if ((buckets[other] & ~ROUTE_REPEATED) == bucket)
			entry.weight += weights[token * shape->top_k + other];
	if (dispatch_reweighs(op))
		entry.weight = ep_slot_weight(op, token, bucket);
	entry.place = (bucket << shape->token_bits) + op->shared->route.next[bucket] +
		      route_members(op, bucket, member);
	route_store_entry(op, token * shape->fanout + before, entry);
}

/* Goes through the tiles to tally them, or to write the entries. One tile is marked only once. */
MORI_INLINE void route_tiles(const struct ep_call *op, bool writes, bool first_time)
{
	const struct route *route = &op->shared->routing;
	uint32_t *sums = writes ? op->shared->route.next : op->shared->route.tallies;
	uint32_t begin = route->alone ? 0 : route->begin, top_k = op->shape->top_k;
	uint32_t end = route->alone ? op->mine->tokens : route->end;
	bool marked = writes && !MORI_RARELY(end - begin > route->tile);

	MORI_NO_UNROLL
	for (uint32_t first = begin; first < end; first += route->tile) {
		uint32_t count = MORI_MIN(route->tile, end - first);

		if (!marked)
			route_mark(op, first, count, first_time);
		EP_EACH(op, i,
			!writes ? 0 : (route->alone ? route->end - route->begin : count) * top_k)
			route_write_entry(op, first, (route->begin - begin) * top_k + i);
		if (marked)
			break;
		if (writes)
			mori_block_sync();
		EP_EACH(op, bucket, route_buckets(op))
			sums[bucket] += route_members(op, bucket, count);
		mori_block_sync();
	}
}

/* For the last router. If sources push, counts go to each rank as flags, and else in the batch. */
MORI_INLINE void route_send_counts(const struct ep_call *op)
{
	const struct mori_ep_shape *shape = op->shape;
	const struct route_shared *shared = &op->shared->route;
	uint32_t words = shape->count_words;

	EP_EACH(op, i, shape->ranks * words) {
		uint32_t rank = i / words, word = i % words;
		uint32_t bucket = (plan_is_for_all(op) ? 0 : rank * shape->buckets) + word -
				  MORI_EP_HEADER_WORDS;
		uint32_t value = word < MORI_EP_HEADER_WORDS
					 ? op->mine->header[word]
					 : shared->next[bucket] + shared->tallies[bucket];

		if (ep_pushes(op))
			mori_flag_store(ep_flags_on(op, rank, shape->flags.counts) +
						op->link->rank * words + word,
					ep_flag(op, value));
		else if (word >= MORI_EP_HEADER_WORDS)
			((MORI_GLOBAL uint32_t *)op->shared->batch)[bucket] = value;
		else if (!rank)
			ep_header(op, op->shared->batch)[word] = value;
	}
}

/* A router sets its flag for @pass 0 or 1, after its stores. The block waits for the first @count.
 */
MORI_INLINE bool route_meet(const struct ep_call *op, uint32_t pass, uint32_t count)
{
	uint64_t array = op->shape->flags.routers + pass * MORI_EP_MAX_ROUTERS * sizeof(uint64_t);

	mori_wave_drain();
	mori_block_sync();
	if (op->self.index == 0 && op->self.block < op->shared->routing.routers)
		mori_flag_publish_locally(&ep_flags(op, array)[op->self.block], ep_flag(op, 0));
	return ep_await_words(op, EP_ROUTERS, MORI_PHASE_DISPATCH_COUNTS,
			      (struct ep_team){ op->link->rank, 0, count }, array, 1);
}

/* Gives a router of a large batch the tallies of those before it. */
MORI_INLINE bool route_add_earlier(const struct ep_call *op)
{
	MORI_GLOBAL uint32_t *tallies =
		(MORI_GLOBAL uint32_t *)(op->link->heap + op->shape->tallies);
	uint32_t buckets = route_buckets(op);

	EP_EACH(op, bucket, buckets)
		tallies[op->self.block * buckets + bucket] = op->shared->route.tallies[bucket];
	if (!route_meet(op, 0, op->self.block))
		return false;
	EP_EACH(op, i, op->self.block * buckets)
		mori_shared_add(&op->shared->route.next[i % buckets], tallies[i]);
	mori_block_sync();
	return true;
}

/* For every router. False if the rank has failed. */
MORI_INLINE bool dispatch_route(const struct ep_call *op)
{
	const struct route *route = &op->shared->routing;
	bool is_last = op->self.block + 1 == route->routers;

	EP_EACH(op, bucket, route_buckets(op))
		op->shared->route.tallies[bucket] = op->shared->route.next[bucket] = 0;
	mori_block_sync();
	route_tiles(op, false, !route->alone || is_last);
	if (!route->alone && !route_add_earlier(op))
		return false;
	if (is_last)
		route_send_counts(op);
	route_tiles(op, true, false);
	/* The last router comes after all have counted their bad ids. */
	if (is_last && ep_is_last_thread(op) && mori_flag_load(&ep_control(op)->bad_ids))
		mori_flag_store(&op->link->report->bad_ids,
				mori_flag_load(&ep_control(op)->bad_ids));
	return true;
}

#endif
