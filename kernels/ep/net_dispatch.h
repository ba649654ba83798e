/*
 * Dispatch across nodes. A rank packs each token once, as a record in its own staging slot. Its
 * proxy copies the records that a node needs to the relay: that node's rank on the same rail. Each
 * destination reads its rows from the staging slots of its node.
 *
 * A manifest lists the tokens that each rank of the node gets, which fixes every row's place. A
 * large batch sends the manifest first, and its rows are read chunk by chunk. A small batch has one
 * flag for everything. The flag's payload is the count of tokens sent.
 */
#ifndef MORI_KERNELS_EP_NET_DISPATCH_H
#define MORI_KERNELS_EP_NET_DISPATCH_H

#include "kernels/ep/net.h"
#include "kernels/ep/signature.h"

/* The row, then ids, weights and scales. */
#define NET_FIELDS 4
/* Each source's rows are counted in this many segments. */
#define NET_SEGMENTS 16

struct net_field {
	MORI_GLOBAL const char *from;
	uint64_t to;
	uint32_t bytes, at; /* in a record */
};

struct net_dispatch_shared {
	struct dispatch_shared common;
	struct net_field fields[NET_FIELDS];
	uint32_t record_bytes, rows, most_tokens;
	/* For each source: */
	uint32_t tokens[MORI_EP_MAX_RANKS], present[MORI_EP_MAX_RANKS], counts[MORI_EP_MAX_RANKS];
	uint32_t signatures[MORI_EP_MAX_RANKS];
	uint32_t first_rows[MORI_EP_MAX_RANKS][NET_SEGMENTS];
};

MORI_INLINE struct net_dispatch_shared *net_shared(const struct dispatch *op)
{
	return (struct net_dispatch_shared *)op->shared;
}

/* Slots from the number of nodes on are this rank's own for other nodes. */
MORI_INLINE uint64_t net_manifest_at(const struct dispatch *op, uint32_t slot)
{
	const struct mori_ep_net_shape *net = &op->shape->net;

	return net->manifests +
	       (op->shared->ctx.epoch % 2 * 2 * mori_nodes(op->link) + slot) * net->manifest_bytes;
}

MORI_INLINE uint64_t net_manifest_for(const struct dispatch *op, uint32_t node)
{
	return net_manifest_at(op, node == mori_own_node(op->link) ? node
								   : mori_nodes(op->link) + node);
}

MORI_INLINE MORI_GLOBAL uint32_t *net_bitmaps(MORI_GLOBAL char *manifest)
{
	return (MORI_GLOBAL uint32_t *)(manifest + sizeof(struct mori_ep_manifest));
}

/* The tokens of a word that any rank of the manifest's node gets. */
MORI_INLINE uint32_t net_for_node(const struct dispatch *op, MORI_GLOBAL char *manifest,
				  uint32_t word)
{
	uint32_t tokens = 0;

	for (uint32_t i = 0; i < op->link->node_ranks; i++)
		tokens |= net_bitmaps(manifest)[word * op->link->node_ranks + i];
	return tokens;
}

MORI_INLINE uint64_t net_record_at(const struct dispatch *op, uint32_t node, uint32_t token)
{
	const struct mori_ep_net_shape *net = &op->shape->net;

	return net->staging +
	       (op->shared->ctx.epoch % 2 * mori_nodes(op->link) + node) * net->staging_bytes +
	       (uint64_t)token * net_shared(op)->record_bytes;
}

MORI_INLINE void net_dispatch_prepare(const struct dispatch *op)
{
	const struct mori_ep_shape *shape = op->shape;
	const struct mori_ep_dispatch_rank *mine = op->mine;
	struct net_dispatch_shared *shared = net_shared(op);
	uint32_t row = op->launch->row_bytes, ids = MORI_EP_RECORD_ROOM(row),
		 slots = shape->top_k * 4;

	shared->fields[0] = (struct net_field){ mine->rows, shape->rows, row, 0 };
	shared->fields[1] =
		(struct net_field){ (MORI_GLOBAL const char *)mine->ids, shape->ids, slots, ids };
	shared->fields[2] = (struct net_field){ mine->weights, shape->weights, slots, ids + slots };
	shared->fields[3] = (struct net_field){ mine->scales, shape->scales, shape->scale_bytes,
						ids + 2 * slots };
	shared->record_bytes = MORI_EP_RECORD_ROOM(ids + 2 * slots + shape->scale_bytes);
}

MORI_INLINE void net_head_manifests(const struct dispatch *op)
{
	for (uint32_t node = op->self.index; node < mori_nodes(op->link);
	     node += op->self.threads) {
		MORI_GLOBAL struct mori_ep_manifest *manifest =
			(MORI_GLOBAL struct mori_ep_manifest *)(op->link->heap +
								net_manifest_for(op, node));

		manifest->tokens = op->mine->tokens;
		manifest->signature = dispatch_signature(op);
		manifest->fields = 3 | (op->mine->weights ? 4 : 0) | (op->mine->scales ? 8 : 0);
	}
}

/* Turns the tile's ranks for each token into tokens for each rank. */
MORI_INLINE void net_list_tile(const struct dispatch *op, uint32_t first, uint32_t count)
{
	const struct mori_link *link = op->link;

	for (uint32_t i = op->self.index; i < mori_divide_up(count, MORI_EP_WORD) * link->ranks;
	     i += op->self.threads) {
		uint32_t start = i / link->ranks * MORI_EP_WORD, rank = i % link->ranks, tokens = 0;
		MORI_GLOBAL uint32_t *bitmaps =
			net_bitmaps(link->heap + net_manifest_for(op, rank / link->node_ranks));

		MORI_NO_UNROLL
		for (uint32_t bit = 0; bit < MORI_EP_WORD && start + bit < count; bit++)
			tokens |= (uint32_t)(op->shared->destinations[start + bit] >> rank & 1)
				  << bit;
		bitmaps[(first + start) / MORI_EP_WORD * link->node_ranks +
			rank % link->node_ranks] = tokens;
	}
}

MORI_INLINE void net_route(const struct dispatch *op)
{
	const struct mori_ep_dispatch_rank *mine = op->mine;
	uint32_t words = mori_divide_up(mine->tokens, MORI_EP_WORD), bad = 0;
	uint32_t begin = mori_share(words, op->self.block, op->self.blocks) * MORI_EP_WORD;
	uint32_t end =
		MORI_MIN(mori_share(words, op->self.block + 1, op->self.blocks) * MORI_EP_WORD,
			 mine->tokens);

	if (op->self.block == 0)
		net_head_manifests(op);
	for (uint32_t first = begin; first < end; first += DISPATCH_TILE) {
		uint32_t count = MORI_MIN(DISPATCH_TILE, end - first);

		for (uint32_t i = op->self.index; i < count; i += op->self.threads) {
			uint64_t ranks = dispatch_destinations(op, first + i, &bad);

			op->shared->destinations[i] = ranks;
			net_routes_of(op->shape, op->link, &mine->routes).destinations[first + i] =
				ranks;
			if (mine->kept.places)
				net_routes_of(op->shape, op->link, &mine->kept)
					.destinations[first + i] = ranks;
		}
		mori_block_sync();
		net_list_tile(op, first, count);
		mori_block_sync();
	}
	if (bad)
		mori_atomic_add(&ep_control(op->link)->bad_ids, bad);
	if (mine->kept.ids)
		dispatch_keep_ids(op, begin, end);
}

/* Part 0 of a token is its small fields, and the others are spans of its row. */
MORI_INLINE void net_pack(const struct dispatch *op, struct net_range chunk)
{
	uint32_t parts = 1 + mori_divide_up(op->launch->row_bytes, MORI_COPY_SPAN);

	for (uint32_t item = net_wave(op->self); item < (chunk.end - chunk.begin) * parts;
	     item += net_waves(op->self)) {
		uint32_t token = chunk.begin + item / parts, part = item % parts;
		uint32_t skip = part ? (part - 1) * MORI_COPY_SPAN : 0;
		MORI_GLOBAL char *record =
			op->link->heap + net_record_at(op, mori_own_node(op->link), token);

		MORI_NO_UNROLL
		for (uint32_t i = !part; i < (part ? 1 : NET_FIELDS); i++) {
			const struct net_field *field = &net_shared(op)->fields[i];

			if (field->from)
				mori_copy(record + field->at + skip,
					  field->from + (uint64_t)token * field->bytes + skip,
					  part ? MORI_MIN(field->bytes - skip, MORI_COPY_SPAN)
					       : field->bytes,
					  mori_lane(op->self), MORI_LANES, false);
		}
	}
}

/* One block sends the chunk that all blocks have packed, and then the flag. */
MORI_INLINE void net_send_chunk(const struct dispatch *op, bool with_manifest,
				struct net_range chunk)
{
	const struct mori_link *link = op->link;
	uint32_t others = mori_nodes(link) - 1, own = mori_own_node(link);
	uint32_t words = mori_divide_up(chunk.end - chunk.begin, MORI_EP_WORD);
	uint32_t listed = mori_divide_up(op->mine->tokens, MORI_EP_WORD) * link->node_ranks;

	for (uint32_t i = op->self.index; with_manifest && i < others; i += op->self.threads)
		mori_ring_post(link, MORI_RING_PUT, mori_rail_peer(link, net_node_in_turn(link, i)),
			       0, net_manifest_at(op, own),
			       net_manifest_for(op, net_node_in_turn(link, i)),
			       sizeof(struct mori_ep_manifest) + listed * sizeof(uint32_t));
	for (uint32_t i = op->self.index; i < words * others; i += op->self.threads) {
		uint32_t node = net_node_in_turn(link, i % others),
			 word = chunk.begin / MORI_EP_WORD + i / others;
		uint64_t records = net_record_at(op, own, word * MORI_EP_WORD);

		mori_channel_put_rows(
			link, mori_rail_peer(link, node), records, records,
			net_shared(op)->record_bytes,
			net_for_node(op, link->heap + net_manifest_for(op, node), word));
	}
	mori_block_sync();
	mori_team_signal(link, MORI_OWN_RAIL, MORI_EP_AT(link, delivered),
			 mori_flag(op->shared->ctx.epoch, chunk.end), op->self);
}

MORI_INLINE void net_dispatch_send(const struct dispatch *op)
{
	MORI_GLOBAL struct mori_ep_net_control *control = net_control(op->shape, op->link);
	struct mori_block_ctx *ctx = &op->shared->ctx;
	uint32_t tokens = op->mine->tokens;
	bool ahead = tokens > op->shape->net.latency_tokens;

	dispatch_step(op, MORI_TRACE_DISPATCH_COUNT);
	net_route(op);
	dispatch_step(op, MORI_TRACE_DISPATCH_SEND);
	/* Step 0 is the manifest alone. */
	MORI_NO_UNROLL
	for (uint32_t step = !ahead; step <= net_chunks(op->shape, tokens); step++) {
		struct net_range chunk = { 0, 0 };

		if (step)
			chunk = net_chunk(op->shape, tokens, step - 1);
		net_pack(op, chunk);
		if (mori_block_arrive(ctx, step ? &control->past_chunk[step - 1] : &control->routed,
				      op->self))
			net_send_chunk(op, step == !ahead, chunk);
	}
}

/* The rank of this node that relays for @source. */
MORI_INLINE uint32_t net_relay(const struct dispatch *op, uint32_t source)
{
	return mori_node_peer(op->link, source % op->link->node_ranks);
}

MORI_INLINE MORI_GLOBAL char *net_manifest_from(const struct dispatch *op, uint32_t source)
{
	return op->shared->ctx.peers[net_relay(op, source)] +
	       net_manifest_at(op, source / op->link->node_ranks);
}

/* A timeout names the relay, which in turn names the late source on its rail. */
MORI_INLINE bool net_await_tokens(const struct dispatch *op, uint32_t source, uint32_t tokens,
				  enum mori_phase phase, uint64_t since)
{
	uint32_t relay = net_relay(op, source);
	MORI_GLOBAL uint64_t *flags = (MORI_GLOBAL uint64_t *)(op->shared->ctx.peers[relay] +
							       MORI_EP_AT(op->link, delivered));
	struct mori_awaited awaited = { &flags[source],
					mori_flag(op->shared->ctx.epoch, tokens),
					relay == op->link->rank ? source : relay,
					phase,
					&op->shared->ctx,
					since };
	uint64_t seen;

	if (mori_net_wait_via(op->link, awaited, source, &seen))
		return true;
	mori_block_fail(&op->shared->ctx);
	return false;
}

/* This rank's own rail comes first, since no other rank can name a late source there. */
MORI_INLINE uint32_t net_source_in_turn(const struct mori_link *link, uint32_t turn)
{
	return net_node_in_turn(link, turn) * link->node_ranks +
	       (link->rank + turn / mori_nodes(link)) % link->node_ranks;
}

/*
 * This rank's own manifest is awaited before any is compared. Otherwise a late block would find the
 * rank failed, and never send the manifest.
 */
MORI_INLINE bool net_read_manifests(const struct dispatch *op)
{
	uint64_t since = mori_block_waits_from(&op->shared->ctx);
	struct net_dispatch_shared *shared = net_shared(op);

	for (uint32_t i = op->self.index; i < op->link->ranks; i += op->self.threads) {
		uint32_t source = net_source_in_turn(op->link, i);
		MORI_GLOBAL const struct mori_ep_manifest *manifest =
			(MORI_GLOBAL const struct mori_ep_manifest *)net_manifest_from(op, source);

		shared->tokens[source] = 0;
		if (!net_await_tokens(op, source, 0, MORI_PHASE_DISPATCH_COUNTS, since))
			continue;
		shared->tokens[source] = MORI_MIN(manifest->tokens, op->shape->max_tokens);
		shared->present[source] = manifest->fields;
		shared->signatures[source] = manifest->signature;
	}
	if (!mori_block_ok(&op->shared->ctx))
		return false;
	ep_compare_signatures(&op->shared->ctx, op->link, shared->signatures, op->self);
	return mori_block_ok(&op->shared->ctx);
}

MORI_INLINE uint32_t net_own_tokens(const struct dispatch *op, uint32_t source, uint32_t word)
{
	return net_bitmaps(net_manifest_from(
		op, source))[word * op->link->node_ranks + op->link->rank % op->link->node_ranks];
}

MORI_INLINE uint32_t net_count_own(const struct dispatch *op, uint32_t source, uint32_t begin,
				   uint32_t end)
{
	uint32_t count = 0;

	for (uint32_t word = begin; word < end; word++)
		count += __builtin_popcount(net_own_tokens(op, source, word));
	return count;
}

MORI_INLINE uint32_t net_words(const struct dispatch *op, uint32_t source)
{
	return mori_divide_up(net_shared(op)->tokens[source], MORI_EP_WORD);
}

MORI_INLINE uint32_t net_segment(const struct dispatch *op, uint32_t source)
{
	return mori_divide_up(net_words(op, source), NET_SEGMENTS);
}

/* Rows lie in order of source and then token. Each block works that out for itself. */
MORI_INLINE void net_place_rows(const struct dispatch *op)
{
	struct net_dispatch_shared *shared = net_shared(op);
	uint32_t ranks = op->link->ranks;

	for (uint32_t i = op->self.index; i < ranks * NET_SEGMENTS; i += op->self.threads) {
		uint32_t source = i / NET_SEGMENTS, segment = net_segment(op, source);
		uint32_t begin = i % NET_SEGMENTS * segment;

		shared->first_rows[source][i % NET_SEGMENTS] = net_count_own(
			op, source, begin, MORI_MIN(begin + segment, net_words(op, source)));
	}
	mori_block_sync();
	for (uint32_t source = op->self.index; source < ranks; source += op->self.threads) {
		shared->counts[source] = 0;
		for (uint32_t i = 0; i < NET_SEGMENTS; i++)
			shared->counts[source] += shared->first_rows[source][i];
	}
	mori_block_sync();
	for (uint32_t source = op->self.index; source < ranks; source += op->self.threads) {
		uint32_t row = 0, most = shared->tokens[source];

		for (uint32_t before = 0; before < source; before++) {
			row += shared->counts[before];
			most = most > shared->tokens[before] ? most : shared->tokens[before];
		}
		for (uint32_t i = 0; i < NET_SEGMENTS; i++) {
			uint32_t count = shared->first_rows[source][i];

			shared->first_rows[source][i] = row;
			row += count;
		}
		if (source == ranks - 1) {
			shared->rows = row;
			shared->most_tokens = most;
		}
	}
	mori_block_sync();
}

MORI_INLINE void net_note_word(const struct dispatch *op, const struct mori_ep_routes *kept,
			       uint32_t source, uint32_t word, uint64_t arrivals)
{
	struct net_routes routes = net_routes_of(op->shape, op->link, kept);
	uint32_t at = source * op->shape->net.words + word;

	routes.arrivals[at] = arrivals;
	if (net_relay(op, source) == op->link->rank)
		routes.node_tokens[at] = net_for_node(op, net_manifest_from(op, source), word);
}

MORI_INLINE void net_take_row(const struct dispatch *op, uint32_t source, uint32_t token,
			      uint32_t row)
{
	MORI_GLOBAL const char *record = op->shared->ctx.peers[net_relay(op, source)] +
					 net_record_at(op, source / op->link->node_ranks, token);

	MORI_NO_UNROLL
	for (uint32_t i = 0; i < NET_FIELDS; i++) {
		const struct net_field *field = &net_shared(op)->fields[i];

		if (net_shared(op)->present[source] >> i & 1)
			mori_copy(op->link->heap + field->to + (uint64_t)row * field->bytes,
				  record + field->at, field->bytes, mori_lane(op->self), MORI_LANES,
				  !i && op->launch->streaming);
	}
	if (mori_lane(op->self) == 0)
		((MORI_GLOBAL uint32_t *)(op->link->heap + op->shape->origins))[row] =
			source * op->shape->max_tokens + token;
}

/* A wave takes every @parts-th of this rank's tokens in a word, when they have landed. */
MORI_INLINE void net_take_word(const struct dispatch *op, uint32_t source, uint32_t word,
			       uint32_t part, uint32_t parts)
{
	uint32_t segment = net_segment(op, source), tokens = net_own_tokens(op, source, word);
	uint32_t row = net_shared(op)->first_rows[source][word / segment] +
		       net_count_own(op, source, word - word % segment, word);
	bool leads = mori_lane(op->self) == 0;

	if (leads && part == 0)
		net_note_word(op, &op->mine->routes, source, word, mori_flag(row, tokens));
	if (leads && part == 0 && op->mine->kept.places)
		net_note_word(op, &op->mine->kept, source, word, mori_flag(row, tokens));
	if (leads && (part == 0 || part < (uint32_t)__builtin_popcount(tokens)))
		net_await_tokens(
			op, source,
			MORI_MIN((word + 1) * MORI_EP_WORD, net_shared(op)->tokens[source]),
			MORI_PHASE_DISPATCH_ROWS,
			mori_wave(op->self) ? 0 : mori_block_waits_from(&op->shared->ctx));
	mori_wave_sync();
	MORI_NO_UNROLL
	for (uint32_t i = 0; tokens; i++, tokens &= tokens - 1)
		if (i % parts == part)
			net_take_row(op, source, word * MORI_EP_WORD + __builtin_ctzll(tokens),
				     row + i);
}

MORI_INLINE void net_dispatch_receive(const struct dispatch *op)
{
	const struct net_dispatch_shared *shared = net_shared(op);
	uint32_t ranks = op->link->ranks, units, parts;

	dispatch_step(op, MORI_TRACE_DISPATCH_EXCHANGE);
	if (!net_read_manifests(op))
		return;
	dispatch_step(op, MORI_TRACE_DISPATCH_FORWARD);
	net_place_rows(op);
	if (shared->rows > op->shape->capacity) {
		if (op->self.index == 0) {
			dispatch_fail(op, MORI_FAULT_OVERFLOW, op->link->rank, op->shape->capacity,
				      shared->rows);
			mori_block_fail(&op->shared->ctx);
		}
		return;
	}
	units = mori_divide_up(shared->most_tokens, MORI_EP_WORD) * ranks;
	parts = net_parts(units, MORI_EP_WORD, op->self);
	for (uint32_t item = net_wave(op->self); item < units * parts;
	     item += net_waves(op->self)) {
		uint32_t unit = item / parts, source = net_source_in_turn(op->link, unit % ranks);

		if (unit / ranks < net_words(op, source))
			net_take_word(op, source, unit / ranks, item % parts, parts);
	}
}

MORI_INLINE void net_note_sizes(const struct dispatch *op, const struct mori_ep_routes *routes,
				uint32_t rows, bool ok)
{
	for (uint32_t source = op->self.index; source < op->link->ranks; source += op->self.threads)
		net_routes_of(op->shape, op->link, routes).tokens[source] =
			ok ? net_shared(op)->tokens[source] : 0;
	if (op->self.index == 0) {
		routes->sizes[0] = rows;
		routes->sizes[1] = op->mine->tokens;
		routes->sizes[2] = op->shared->ctx.epoch;
	}
}

/* The last block. A call that failed leaves a count of 0. */
MORI_INLINE void net_dispatch_finish(const struct dispatch *op)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op->link);
	bool ok = mori_block_ok(&op->shared->ctx);
	uint32_t rows = ok ? net_shared(op)->rows : 0;

	net_note_sizes(op, &op->mine->routes, rows, ok);
	if (op->mine->kept.sizes)
		net_note_sizes(op, &op->mine->kept, rows, ok);
	if (op->self.index == 0) {
		control->dispatches = op->shared->ctx.epoch;
		if (control->bad_ids)
			mori_flag_store(&op->link->report->bad_ids, control->bad_ids);
		if (!ok)
			mori_net_spread_fault(op->link);
	}
	if (op->mine->expert_counts)
		dispatch_count_experts(op, rows);
}

MORI_INLINE void ep_net_dispatch(const struct mori_ep_dispatch_launch *launch,
				 struct mori_thread self, struct net_dispatch_shared *shared)
{
	const struct mori_ep_dispatch_rank *mine =
		&launch->ranks[ep_split_launch(&self, launch->blocks)];
	const struct dispatch op = { launch,	  &launch->shape,  mine,
				     &mine->link, &shared->common, self };
	struct mori_block_ctx *ctx = &shared->common.ctx;
	bool ok;

	mori_block_start(ctx, op.link, &ep_control(op.link)->dispatches, self);
	if (self.index == 0)
		net_dispatch_prepare(&op);
	ok = mori_block_ok(ctx);
	mori_trace_enter(&ctx->tracer, self, MORI_TRACE_DISPATCH);
	if (ok && launch->halves & MORI_EP_SEND)
		net_dispatch_send(&op);
	if (ok && launch->halves & MORI_EP_RECEIVE)
		net_dispatch_receive(&op);
	if (launch->halves & MORI_EP_RECEIVE &&
	    mori_block_arrive(ctx, &ep_control(op.link)->sync.finished, self))
		net_dispatch_finish(&op);
	mori_trace_leave(&ctx->tracer, self, MORI_TRACE_DISPATCH);
}

#endif
