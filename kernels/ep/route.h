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
#define ROUTE_MAX_TILE 256

/* If sources push, the last block has to grant rows, so it is spared a share of a small batch. */
MORI_INLINE struct route route_of(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	uint32_t tokens = d->mine->tokens, blocks = op->self.blocks, each;
	struct route route = { .buckets = op->shape->ranks * op->shape->buckets };

	route.tile = MORI_MIN(MORI_MIN(ROUTE_SLOTS / op->shape->top_k, ROUTE_MAX_TILE),
			      MORI_EP_MAX_BUCKETS / route.buckets * 32);
	route.words = mori_divide_up(MORI_MIN(route.tile, tokens), 32);
	route.alone = tokens <= route.tile;
	route.routers = route.alone ? blocks : MORI_MIN(blocks, MORI_EP_MAX_ROUTERS);
	each = mori_divide_up(tokens, route.routers - (route.alone && ep_pushes(op) && blocks > 1));
	route.begin = MORI_MIN(op->self.block * each, tokens);
	route.end = MORI_MIN(route.begin + each, tokens);
	return route;
}

MORI_INLINE bool route_is_last(const struct dispatch *d)
{
	return d->op.self.block + 1 == d->shared->routing.routers;
}

/* Only ranks that were masked before this call are left out, so that all routers agree. */
MORI_INLINE uint32_t route_bucket_of(const struct dispatch *d, uint32_t id, bool reports)
{
	const struct ep_call *op = &d->op;
	uint32_t rank = id * op->shape->expert_inverse >> 32;

	if (id >= op->shape->ranks * op->shape->local_experts) {
		if (MORI_RARELY(reports && id != (uint32_t)-1))
			mori_atomic_add(&ep_control(op)->bad_ids, 1);
		return ROUTE_EMPTY;
	}
	if (MORI_RARELY(op->mask_changes) && ep_mask_of(op, rank) & EP_ANNOUNCED)
		return ROUTE_EMPTY;
	return op->shape->layout == MORI_EP_FLAT ? rank : id;
}

/* Finds the buckets of @count tokens from @first on. Ends in a barrier. */
MORI_INLINE void route_mark(const struct dispatch *d, const struct route *route, uint32_t first,
			    uint32_t count, bool first_time)
{
	struct route_shared *shared = &d->shared->route;
	uint32_t top_k = d->op.shape->top_k;
	/* A replay's ids are the kept ones, which other blocks are reading. */
	bool keeps_ids =
		first_time && d->mine->kept &&
		(uint64_t)d->mine->ids != (uint64_t)(d->mine->kept + d->op.shape->routes.ids);

	EP_EACH(&d->op, i, route->buckets * route->words)
		shared->members[i] = 0;
	mori_block_sync();
	EP_EACH(&d->op, i, count * top_k) {
		uint32_t id = ep_load_id(d->mine->ids, d->mine->wide_ids, first * top_k + i);
		uint32_t token = i / top_k;
		uint32_t bucket = route_bucket_of(d, id, first_time), bit = 1u << token % 32;

		if (bucket != ROUTE_EMPTY &&
		    mori_shared_or(&shared->members[bucket * route->words + token / 32], bit) & bit)
			bucket |= ROUTE_REPEATED;
		shared->buckets[i] = bucket;
		if (keeps_ids)
			d->mine->kept[d->op.shape->routes.ids + first * top_k + i] = id;
	}
	mori_block_sync();
}

/* How many of the tile's first @count tokens go to @bucket. */
MORI_INLINE uint32_t route_members(const struct dispatch *d, const struct route *route,
				   uint32_t bucket, uint32_t count)
{
	const uint32_t *members = &d->shared->route.members[bucket * route->words];
	uint32_t found =
		count % 32 ? __builtin_popcount(members[count / 32] << (32 - count % 32)) : 0;

	MORI_NO_UNROLL
	for (uint32_t word = 0; word < count / 32; word++)
		found += __builtin_popcount(members[word]);
	return found;
}

/* What is queued for a masked peer may still be sent, so its slots are never written again. */
MORI_INLINE bool route_may_write(const struct dispatch *d, uint32_t group)
{
	return !ep_spans(&d->op) || !ep_is_silent(&d->op, ep_rank_of(ep_rail(&d->op), group));
}

MORI_INLINE MORI_GLOBAL struct mori_ep_entry *route_entries_for(const struct dispatch *d,
								uint32_t group)
{
	return dispatch_entries_in(d, d->op.link->heap + dispatch_manifest_for(d, group));
}

/* Writes the entry of slot @i of the tile, in its place among the token's entries. */
MORI_INLINE void route_write_entry(const struct dispatch *d, const struct route *route,
				   uint32_t first, uint32_t i)
{
	const struct ep_call *op = &d->op;
	const struct mori_ep_shape *shape = op->shape;
	uint32_t member = i / shape->top_k, slot = i % shape->top_k, token = first + member;
	const uint16_t *buckets = &d->shared->route.buckets[i - slot];
	uint32_t bucket = buckets[slot], group_buckets = shape->group_ranks * shape->buckets;
	uint32_t group = ep_spans(op) ? bucket / group_buckets : 0;
	uint32_t distinct = 0, before = 0, before_group = 0;
	bool weighted = shape->layout != MORI_EP_FLAT && d->mine->weights;
	struct mori_ep_entry entry = { MORI_EP_NOWHERE, weighted ? 0.0f : 1.0f };

	for (uint32_t other = 0; other < shape->top_k; other++) {
		distinct += buckets[other] < ROUTE_REPEATED;
		before += buckets[other] < bucket;
		before_group += buckets[other] < group * group_buckets;
	}
	if (slot >= distinct && slot < shape->fanout)
		dispatch_note_entry(d, shape->routes.entries, token * shape->fanout + slot, entry);
	if (bucket >= ROUTE_REPEATED)
		return;
	MORI_NO_UNROLL
	for (uint32_t other = 0; weighted && other < shape->top_k; other++)
		if ((buckets[other] & ~ROUTE_REPEATED) == bucket)
			entry.weight += d->mine->weights[token * shape->top_k + other];
	if (MORI_RARELY(dispatch_reweighs(d)))
		entry.weight = ep_slot_weight(d->mine->slot_ids, d->call->wide_slot_ids,
					      d->mine->weights, shape->top_k, token, bucket);
	entry.place = (bucket << shape->token_bits) + d->shared->route.next[bucket] +
		      route_members(d, route, bucket, member);
	dispatch_note_entry(d, shape->routes.entries, token * shape->fanout + before, entry);
	if (!ep_pushes(op) && route_may_write(d, group))
		route_entries_for(d, group)[token * shape->group_fanout + before - before_group] =
			entry;
}

/* Writes the entries of @count tokens from @first on, in the tile that starts at @tile. */
MORI_INLINE void route_write_tile(const struct dispatch *d, const struct route *route,
				  uint32_t tile, uint32_t first, uint32_t count)
{
	const struct ep_call *op = &d->op;
	uint32_t fanout = op->shape->group_fanout, entries = count * fanout,
		 top_k = op->shape->top_k;

	EP_EACH(op, i, ep_pushes(op) ? 0 : ep_groups(op) * entries) {
		uint32_t group = ep_spans(op) ? i / entries : 0;

		if (route_may_write(d, group))
			route_entries_for(d, group)[first * fanout + i - group * entries] =
				(struct mori_ep_entry){ MORI_EP_NOWHERE, 0 };
	}
	if (!ep_pushes(op))
		mori_block_sync();
	EP_EACH(op, i, count * top_k)
		route_write_entry(d, route, tile, (first - tile) * top_k + i);
}

/* A mapped rank gets its counts as flags. The others' go in their group's manifest. */
MORI_INLINE void route_send_counts(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	const struct route_shared *shared = &d->shared->route;
	uint32_t words = dispatch_count_words(d), size = op->shape->group_ranks;

	EP_EACH(op, i, ep_broadcasts(op) ? op->shape->ranks * op->shape->ranks : 0) {
		uint32_t rank = i / op->shape->ranks, bucket = i % op->shape->ranks;

		mori_flag_store(ep_flags_on(op, rank, op->shape->flags.grants) +
					op->link->rank * op->shape->ranks + bucket,
				ep_flag(op, shared->next[bucket] + shared->tallies[bucket]));
	}
	EP_EACH(op, i, op->shape->ranks * words) {
		uint32_t rank = i / words, word = i % words;
		uint32_t bucket = rank * op->shape->buckets + word - MORI_EP_HEADER_WORDS;
		uint32_t value = word < MORI_EP_HEADER_WORDS
					 ? dispatch_header(d, word)
					 : shared->next[bucket] + shared->tallies[bucket];

		if (ep_is_mapped(op, rank) && !ep_is_silent(op, rank))
			mori_flag_store(
				&ep_flags_on(
					op, rank,
					op->shape->flags.counts)[op->link->rank * words + word],
				ep_flag(op, value));
		else if (!ep_is_mapped(op, rank) && route_may_write(d, rank / size) &&
			 (word >= MORI_EP_HEADER_WORDS || rank % size == 0))
			((MORI_GLOBAL uint32_t *)(op->link->heap +
						  dispatch_manifest_for(d, rank / size)))
				[dispatch_manifest_word(d, rank % size, word)] = value;
	}
}

/* Sets this router's flag in @array, after the whole block's stores. */
MORI_INLINE void route_publish(const struct ep_call *op, uint64_t array)
{
	mori_wave_drain();
	mori_block_sync();
	if (op->self.index == 0)
		mori_flag_publish_locally(&ep_flags(op, array)[op->self.block], ep_flag(op, 0));
}

/* A wait for the flags in @array of the first @routers. */
MORI_INLINE struct ep_wait route_wait(const struct ep_call *op, uint64_t array, uint32_t routers)
{
	struct ep_wait wait =
		ep_wait_for_words(op, EP_GRANTS, MORI_PHASE_DISPATCH_COUNTS,
				  (struct ep_team){ op->link->rank, 0, routers }, array, 1);

	wait.payloads = MORI_EP_NOWHERE;
	return wait;
}

/* The first pass. The marks of its last tile stay. */
MORI_INLINE void route_tally_tiles(const struct dispatch *d, const struct route *route)
{
	uint32_t begin = route->alone ? 0 : route->begin,
		 end = route->alone ? d->mine->tokens : route->end;

	MORI_NO_UNROLL
	for (uint32_t first = begin; first < end; first += route->tile) {
		uint32_t count = MORI_MIN(route->tile, end - first);

		if (first != begin)
			mori_block_sync();
		route_mark(d, route, first, count, !route->alone || route_is_last(d));
		EP_EACH(&d->op, bucket, route->buckets)
			d->shared->route.tallies[bucket] += route_members(d, route, bucket, count);
	}
}

MORI_INLINE void route_write_tiles(const struct dispatch *d, const struct route *route)
{
	bool several = route->end - route->begin > route->tile;

	MORI_NO_UNROLL
	for (uint32_t first = route->begin; first < route->end; first += route->tile) {
		uint32_t count = MORI_MIN(route->tile, route->end - first);

		if (MORI_RARELY(several))
			route_mark(d, route, first, count, false);
		route_write_tile(d, route, route->alone ? 0 : first, first, count);
		if (!MORI_RARELY(several))
			break;
		mori_block_sync();
		EP_EACH(&d->op, bucket, route->buckets)
			d->shared->route.next[bucket] += route_members(d, route, bucket, count);
		mori_block_sync();
	}
}

MORI_INLINE MORI_GLOBAL uint32_t *route_tallies(const struct ep_call *op)
{
	return (MORI_GLOBAL uint32_t *)(op->link->heap + op->shape->tallies);
}

MORI_INLINE void dispatch_tally(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	struct route_shared *shared = &d->shared->route;
	uint32_t buckets = d->shared->routing.buckets;

	EP_EACH(op, bucket, buckets)
		shared->tallies[bucket] = shared->next[bucket] = 0;
	route_tally_tiles(d, &d->shared->routing);
	if (d->shared->routing.alone || route_is_last(d))
		return;
	EP_EACH(op, bucket, buckets)
		route_tallies(op)[op->self.block * buckets + bucket] = shared->tallies[bucket];
	route_publish(op, op->shape->flags.tallied);
}

/* Gets memory moving while the counts are on their way. */
MORI_INLINE void dispatch_prefetch(const struct dispatch *d)
{
	const struct mori_ep_dispatch_rank *mine = d->mine;
	uint64_t tokens = mine->tokens, slots = tokens * d->op.shape->top_k * 4;

	ep_prefetch(&d->op, mine->weights, slots);
	ep_prefetch(&d->op, mine->scales, tokens * d->op.shape->scale_bytes);
	ep_prefetch(&d->op, mine->rows, tokens * d->call->input_bytes);
}

/* For the last router, which comes after all have counted their bad ids. */
MORI_INLINE void route_report_bad_ids(const struct ep_call *op)
{
	uint64_t bad_ids = mori_flag_load(&ep_control(op)->bad_ids);

	if (bad_ids)
		mori_flag_store(&op->link->report->bad_ids, bad_ids);
}

/* For every block, once the routers before it have tallied. The last then has the rank's counts. */
MORI_INLINE void dispatch_route(const struct dispatch *d)
{
	const struct ep_call *op = &d->op;
	const struct route *route = &d->shared->routing;
	bool chained = !route->alone && op->self.block < route->routers;

	EP_EACH(op, i, chained ? op->self.block * route->buckets : 0)
		mori_shared_add(&d->shared->route.next[i % route->buckets], route_tallies(op)[i]);
	mori_block_sync();
	if (route_is_last(d))
		route_send_counts(d);
	if (op->self.index == op->self.threads - 1)
		dispatch_prepare_pack(d);
	route_write_tiles(d, route);
	dispatch_prefetch(d);
	if (chained)
		route_publish(op, op->shape->flags.routed);
	else
		mori_block_sync();
	if (route_is_last(d) && op->self.index == op->self.threads - 1)
		route_report_bad_ids(op);
}

#endif
