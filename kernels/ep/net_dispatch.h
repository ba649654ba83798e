/*
 * Dispatch across nodes. A rank packs each token once into its own parcel. Its proxy copies the
 * records that a node needs into the parcel at that node's rank of the same rail, and each
 * destination takes its rows from the parcels of its node.
 *
 * A manifest says which tokens each rank of the node gets, and so where every row belongs. A large
 * batch sends it ahead, and its rows are taken leg by leg. A small one has one flag for all.
 * The flag's number is how many tokens have been sent.
 */
#ifndef MORI_KERNELS_EP_NET_DISPATCH_H
#define MORI_KERNELS_EP_NET_DISPATCH_H

#include "kernels/ep/net.h"
#include "kernels/ep/signature.h"

/* The row, then ids, weights and scales. */
#define NET_FIELDS 4
/* Each source's rows are counted in this many stretches. */
#define NET_STRETCHES 16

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
	uint32_t tokens[MORI_MAX_RANKS], present[MORI_MAX_RANKS], counts[MORI_MAX_RANKS];
	uint32_t forms[MORI_MAX_RANKS];
	uint32_t first_rows[MORI_MAX_RANKS][NET_STRETCHES];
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
	       (op->shared->crew.epoch % 2 * 2 * mori_nodes(op->link) + slot) * net->manifest_bytes;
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

	return net->parcels +
	       (op->shared->crew.epoch % 2 * mori_nodes(op->link) + node) * net->parcel_bytes +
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
		manifest->form = dispatch_form(op);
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
MORI_INLINE void net_pack(const struct dispatch *op, struct net_range leg)
{
	uint32_t parts = 1 + mori_divide_up(op->launch->row_bytes, MORI_COPY_SPAN);

	for (uint32_t item = net_wave(op->self); item < (leg.end - leg.begin) * parts;
	     item += net_waves(op->self)) {
		uint32_t token = leg.begin + item / parts, part = item % parts;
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

/* One block sends what all have packed, and says how far the batch has got. */
MORI_INLINE void net_ship(const struct dispatch *op, bool with_manifest, struct net_range leg)
{
	const struct mori_link *link = op->link;
	uint32_t others = mori_nodes(link) - 1, own = mori_own_node(link);
	uint32_t words = mori_divide_up(leg.end - leg.begin, MORI_EP_WORD);
	uint32_t listed = mori_divide_up(op->mine->tokens, MORI_EP_WORD) * link->node_ranks;

	for (uint32_t i = op->self.index; with_manifest && i < others; i += op->self.threads)
		mori_ring_post(link, MORI_RING_PUT, mori_rail_peer(link, net_node_in_turn(link, i)),
			       0, net_manifest_at(op, own),
			       net_manifest_for(op, net_node_in_turn(link, i)),
			       sizeof(struct mori_ep_manifest) + listed * sizeof(uint32_t));
	for (uint32_t i = op->self.index; i < words * others; i += op->self.threads) {
		uint32_t node = net_node_in_turn(link, i % others),
			 word = leg.begin / MORI_EP_WORD + i / others;
		uint64_t records = net_record_at(op, own, word * MORI_EP_WORD);

		mori_ring_put_rows(link, mori_rail_peer(link, node), records, records,
				   net_shared(op)->record_bytes,
				   net_for_node(op, link->heap + net_manifest_for(op, node), word));
	}
	mori_block_sync();
	mori_circle_signal(link, MORI_OWN_RAIL, MORI_EP_AT(link, delivered),
			   mori_flag(op->shared->crew.epoch, leg.end), op->self);
}

MORI_INLINE void net_dispatch_send(const struct dispatch *op)
{
	MORI_GLOBAL struct mori_ep_net_control *control = net_control(op->shape, op->link);
	struct mori_crew *crew = &op->shared->crew;
	uint32_t tokens = op->mine->tokens;
	bool ahead = tokens > op->shape->net.latency_tokens;

	dispatch_step(op, MORI_TRACE_DISPATCH_COUNT);
	net_route(op);
	dispatch_step(op, MORI_TRACE_DISPATCH_SEND);
	/* Step 0 is the manifest alone. */
	MORI_NO_UNROLL
	for (uint32_t step = !ahead; step <= net_legs(op->shape, tokens); step++) {
		struct net_range leg = { 0, 0 };

		if (step)
			leg = net_leg(op->shape, tokens, step - 1);
		net_pack(op, leg);
		if (mori_crew_arrive(crew, step ? &control->past_leg[step - 1] : &control->routed,
				     op->self))
			net_ship(op, step == !ahead, leg);
	}
}

/* The rank of this node that has the parcel of @source. */
MORI_INLINE uint32_t net_holder(const struct dispatch *op, uint32_t source)
{
	return mori_node_peer(op->link, source % op->link->node_ranks);
}

MORI_INLINE MORI_GLOBAL char *net_manifest_from(const struct dispatch *op, uint32_t source)
{
	return op->shared->crew.peers[net_holder(op, source)] +
	       net_manifest_at(op, source / op->link->node_ranks);
}

/* A holder answers for the sources of its rail. */
MORI_INLINE bool net_await_tokens(const struct dispatch *op, uint32_t source, uint32_t tokens,
				  enum mori_phase phase, uint64_t since)
{
	uint32_t holder = net_holder(op, source);
	MORI_GLOBAL uint64_t *flags = (MORI_GLOBAL uint64_t *)(op->shared->crew.peers[holder] +
							       MORI_EP_AT(op->link, delivered));
	struct mori_awaited awaited = { &flags[source],
					mori_flag(op->shared->crew.epoch, tokens),
					holder == op->link->rank ? source : holder,
					phase,
					&op->shared->crew,
					since };
	uint64_t seen;

	if (mori_net_wait_via(op->link, awaited, source, &seen))
		return true;
	mori_crew_fail(&op->shared->crew);
	return false;
}

/* This rank's own rail comes first, since nobody else can name a culprit there. */
MORI_INLINE uint32_t net_source_in_turn(const struct mori_link *link, uint32_t turn)
{
	return net_node_in_turn(link, turn) * link->node_ranks +
	       (link->rank + turn / mori_nodes(link)) % link->node_ranks;
}

/*
 * This rank's own manifest comes before any is judged. A block that started late would otherwise
 * find the rank failed, and the manifest would never be sent.
 */
MORI_INLINE bool net_read_manifests(const struct dispatch *op)
{
	uint64_t since = mori_crew_waits_from(&op->shared->crew);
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
		shared->forms[source] = manifest->form;
	}
	if (!mori_crew_ok(&op->shared->crew))
		return false;
	ep_compare_forms(&op->shared->crew, op->link, shared->forms, op->self);
	return mori_crew_ok(&op->shared->crew);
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

MORI_INLINE uint32_t net_stretch(const struct dispatch *op, uint32_t source)
{
	return mori_divide_up(net_words(op, source), NET_STRETCHES);
}

/* Rows lie in order of source and then token. Each block works that out for itself. */
MORI_INLINE void net_place_rows(const struct dispatch *op)
{
	struct net_dispatch_shared *shared = net_shared(op);
	uint32_t ranks = op->link->ranks;

	for (uint32_t i = op->self.index; i < ranks * NET_STRETCHES; i += op->self.threads) {
		uint32_t source = i / NET_STRETCHES, stretch = net_stretch(op, source);
		uint32_t begin = i % NET_STRETCHES * stretch;

		shared->first_rows[source][i % NET_STRETCHES] = net_count_own(
			op, source, begin, MORI_MIN(begin + stretch, net_words(op, source)));
	}
	mori_block_sync();
	for (uint32_t source = op->self.index; source < ranks; source += op->self.threads) {
		shared->counts[source] = 0;
		for (uint32_t i = 0; i < NET_STRETCHES; i++)
			shared->counts[source] += shared->first_rows[source][i];
	}
	mori_block_sync();
	for (uint32_t source = op->self.index; source < ranks; source += op->self.threads) {
		uint32_t row = 0, most = shared->tokens[source];

		for (uint32_t before = 0; before < source; before++) {
			row += shared->counts[before];
			most = most > shared->tokens[before] ? most : shared->tokens[before];
		}
		for (uint32_t i = 0; i < NET_STRETCHES; i++) {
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
	if (net_holder(op, source) == op->link->rank)
		routes.owed[at] = net_for_node(op, net_manifest_from(op, source), word);
}

MORI_INLINE void net_take_row(const struct dispatch *op, uint32_t source, uint32_t token,
			      uint32_t row)
{
	MORI_GLOBAL const char *record = op->shared->crew.peers[net_holder(op, source)] +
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
	uint32_t stretch = net_stretch(op, source), tokens = net_own_tokens(op, source, word);
	uint32_t row = net_shared(op)->first_rows[source][word / stretch] +
		       net_count_own(op, source, word - word % stretch, word);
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
			mori_wave(op->self) ? 0 : mori_crew_waits_from(&op->shared->crew));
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
			dispatch_refuse(op, MORI_FAULT_OVERFLOW, op->link->rank,
					op->shape->capacity, shared->rows);
			mori_crew_fail(&op->shared->crew);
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
		routes->sizes[2] = op->shared->crew.epoch;
	}
}

/* The last block. A call that failed leaves a count of 0. */
MORI_INLINE void net_dispatch_finish(const struct dispatch *op)
{
	MORI_GLOBAL struct mori_ep_control *control = ep_control(op->link);
	bool ok = mori_crew_ok(&op->shared->crew);
	uint32_t rows = ok ? net_shared(op)->rows : 0;

	net_note_sizes(op, &op->mine->routes, rows, ok);
	if (op->mine->kept.sizes)
		net_note_sizes(op, &op->mine->kept, rows, ok);
	if (op->self.index == 0) {
		control->dispatches = op->shared->crew.epoch;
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
	struct mori_crew *crew = &shared->common.crew;
	bool ok;

	mori_crew_start(crew, op.link, &ep_control(op.link)->dispatches, self);
	if (self.index == 0)
		net_dispatch_prepare(&op);
	ok = mori_crew_ok(crew);
	mori_trace_enter(&crew->tracer, self, MORI_TRACE_DISPATCH);
	if (ok && launch->halves & MORI_EP_SEND)
		net_dispatch_send(&op);
	if (ok && launch->halves & MORI_EP_RECEIVE)
		net_dispatch_receive(&op);
	if (launch->halves & MORI_EP_RECEIVE &&
	    mori_crew_arrive(crew, &ep_control(op.link)->sync.finished, self))
		net_dispatch_finish(&op);
	mori_trace_leave(&crew->tracer, self, MORI_TRACE_DISPATCH);
}

#endif
