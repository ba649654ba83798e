/*
 * Combine across nodes. The rank that relayed a token adds its node's rows for that token, and
 * sends one sum back on its rail. The origin adds the nodes' sums.
 *
 * "ready" and "drained" are as on one node. A "returned" flag's payload is the count of chunks
 * sent, above a digest of what the ranks must agree on.
 */
#ifndef MORI_KERNELS_EP_NET_COMBINE_H
#define MORI_KERNELS_EP_NET_COMBINE_H

#include "kernels/ep/combine.h"
#include "kernels/ep/net.h"

#define NET_DIGEST_BITS 27
#define NET_DIGEST_MASK ((1u << NET_DIGEST_BITS) - 1)
/* Rows are cut for waves at multiples of this: whole steps of any wave, and whole scale blocks. */
#define NET_SUM_UNIT 1024

/* One wave's part of one token. */
struct net_piece {
	uint32_t token, begin, end;
	struct mori_old_sum sum;
};

MORI_INLINE uint32_t net_weights_at(const struct combine *op)
{
	return MORI_EP_RECORD_ROOM(op->launch->staged_bytes);
}

MORI_INLINE uint32_t net_sum_bytes(const struct combine *op)
{
	return net_weights_at(op) +
	       (op->launch->with_weights ? MORI_EP_RECORD_ROOM(op->shape->top_k * 4) : 0);
}

MORI_INLINE uint64_t net_sum_at(const struct combine *op, uint32_t slot, uint32_t token)
{
	const struct mori_ep_net_shape *net = &op->shape->net;

	return net->sums +
	       (op->shared->ctx.epoch % 2 * (2 * mori_nodes(op->link) - 1) + slot) *
		       net->sums_bytes +
	       (uint64_t)token * net_sum_bytes(op);
}

/* Where this rank writes its node's sum for a token from @node. */
MORI_INLINE uint64_t net_sum_for(const struct combine *op, uint32_t node, uint32_t token)
{
	uint32_t own = mori_own_node(op->link);

	return net_sum_at(op, node == own ? own : mori_nodes(op->link) + node - (node > own),
			  token);
}

MORI_INLINE uint64_t net_returned_flag(const struct combine *op, uint32_t chunks)
{
	return mori_flag(op->shared->ctx.epoch,
			 chunks << NET_DIGEST_BITS | op->shared->agreement % NET_DIGEST_MASK);
}

MORI_INLINE struct net_routes net_combine_routes(const struct combine *op)
{
	return net_routes_of(op->shape, op->link, &op->mine->routes);
}

MORI_INLINE uint32_t net_tokens_of(const struct combine *op, uint32_t node)
{
	return net_combine_routes(op).tokens[mori_rail_peer(op->link, node)];
}

MORI_INLINE uint32_t net_node_tokens(const struct combine *op, uint32_t node, uint32_t word)
{
	return net_combine_routes(op)
		.node_tokens[mori_rail_peer(op->link, node) * op->shape->net.words + word];
}

MORI_INLINE MORI_GLOBAL uint64_t *net_map(const struct combine *op, MORI_GLOBAL char *heap,
					  uint32_t node, uint32_t word)
{
	return (MORI_GLOBAL uint64_t *)(heap + op->shape->net.maps) +
	       ((uint64_t)node * op->shape->net.words + word) * op->link->node_ranks;
}

/* Puts this rank's rows where its node can read them, and tells each relay which they are. */
MORI_APART void net_publish_rows(const struct combine *op)
{
	const struct mori_link *link = op->link;
	struct net_routes routes = net_combine_routes(op);
	uint32_t index = op->self.block * op->self.threads + op->self.index;
	uint32_t threads = op->self.blocks * op->self.threads, words = op->shape->net.words;
	uint64_t rows = op->mine->routes.sizes[0];

	if (op->launch->push)
		mori_copy(link->heap + op->shape->staged_rows, op->mine->rows,
			  rows * op->launch->row_bytes, index, threads, op->launch->streaming);
	if (op->launch->with_weights)
		mori_copy_narrow(link->heap + op->shape->staged_weights,
				 (MORI_GLOBAL const char *)op->mine->weights,
				 rows * op->shape->top_k * sizeof(float), index, threads);
	for (uint32_t i = index; i < link->ranks * words; i += threads) {
		uint32_t source = i / words,
			 relay = mori_node_peer(link, source % link->node_ranks);

		net_map(op, op->shared->ctx.peers[relay], source / link->node_ranks,
			i % words)[link->rank % link->node_ranks] =
			i % words * MORI_EP_WORD < routes.tokens[source] ? routes.arrivals[i] : 0;
	}
}

/* The row of a token from @node in @array on local rank @local; NULL if that rank has none. */
MORI_INLINE MORI_GLOBAL const char *net_row_on(const struct combine *op, uint32_t local,
					       uint32_t node, uint32_t token, uint64_t array,
					       uint32_t row_bytes)
{
	uint64_t arrivals = net_map(op, op->link->heap, node, token / MORI_EP_WORD)[local];
	uint32_t bit = 1u << token % MORI_EP_WORD;

	if (!(arrivals & bit))
		return 0;
	return op->shared->ctx.peers[mori_node_peer(op->link, local)] + array +
	       ((arrivals >> 32) + __builtin_popcount((uint32_t)arrivals & (bit - 1))) * row_bytes;
}

/* The sum that @node sent for one of this rank's tokens; NULL if it has none. */
MORI_INLINE MORI_GLOBAL const char *net_sum_from(const struct combine *op, uint32_t node,
						 uint32_t token)
{
	uint32_t ranks = op->link->node_ranks;

	if (!(net_combine_routes(op).destinations[token] >> node * ranks &
	      ((UINT64_C(1) << ranks) - 1)))
		return 0;
	return op->link->heap + net_sum_at(op, node, token);
}

MORI_INLINE MORI_GLOBAL const char **net_wave_sources(const struct combine *op)
{
	return &op->shared->sources[mori_wave(op->self) * MORI_EP_MAX_RANKS];
}

MORI_INLINE uint32_t net_row_parts(const struct combine *op, uint32_t tokens)
{
	return net_parts(tokens, mori_divide_up(op->launch->row_bytes, NET_SUM_UNIT), op->self);
}

MORI_INLINE struct net_piece net_piece_of(const struct combine *op, enum mori_row_format format,
					  uint32_t token, uint32_t part, uint32_t parts,
					  uint32_t sources)
{
	uint32_t bytes = op->launch->row_bytes, units = mori_divide_up(bytes, NET_SUM_UNIT);

	return (struct net_piece){ token,
				   mori_share(units, part, parts) * NET_SUM_UNIT,
				   MORI_MIN(mori_share(units, part + 1, parts) * NET_SUM_UNIT,
					    bytes),
				   { format, op->launch->fnuz, net_wave_sources(op),
				     mori_divide_up(sources, MORI_SUM_DEPTH) * MORI_SUM_DEPTH } };
}

/* The wave lists a token's rows on this node if it is from @node, or with -1 the nodes' sums. */
MORI_APART void net_find_sources(const struct combine *op, const struct net_piece *piece,
				 int32_t node)
{
	MORI_GLOBAL const char **sources = net_wave_sources(op);
	uint64_t array = op->launch->push ? op->shape->staged_rows : op->shape->results;
	uint32_t count = node < 0 ? mori_nodes(op->link) : op->link->node_ranks, found = 0;

	mori_wave_sync();
	for (uint32_t i = mori_lane(op->self); i < count; i += MORI_LANES)
		sources[i] = node < 0 ? net_sum_from(op, i, piece->token)
				      : net_row_on(op, i, node, piece->token, array,
						   op->launch->row_bytes);
	mori_wave_sync();
	if (mori_lane(op->self) == 0) {
		MORI_NO_UNROLL
		for (uint32_t i = 0; i < count; i++)
			if (sources[i])
				sources[found++] = sources[i];
		MORI_NO_UNROLL
		while (found < piece->sum.room)
			sources[found++] = 0;
	}
	mori_wave_sync();
}

MORI_INLINE mori_pack net_add_rows(const struct combine *op, const struct net_piece *piece,
				   uint32_t at)
{
	uint32_t bytes = op->launch->row_bytes;

	if (mori_packs_fit(bytes) && at + MORI_PACK_BYTES <= bytes)
		return mori_old_sum_pack(&piece->sum, bytes, at);
	return mori_old_sum_some(&piece->sum, at, bytes - at);
}

/* Records are padded, so whole packs may be stored. */
MORI_INLINE void net_store_sum(const struct combine *op, const struct net_piece *piece,
			       MORI_GLOBAL char *record)
{
	uint32_t lane = mori_lane(op->self) * MORI_PACK_BYTES;

	MORI_NO_UNROLL
	for (uint32_t at = piece->begin + lane; !mori_is_wire(op->format) && at < piece->end;
	     at += MORI_WAVE_BYTES)
		mori_store(record + at, net_add_rows(op, piece, at));
	MORI_NO_UNROLL
	for (uint32_t start = piece->begin; mori_is_wire(op->format) && start < piece->end;
	     start += MORI_WAVE_BYTES * MORI_LANE_PACKS) {
		mori_pack packs[MORI_LANE_PACKS] = { 0 };

		MORI_NO_UNROLL
		for (uint32_t i = 0, at = start + lane; i < MORI_LANE_PACKS && at < piece->end;
		     i++, at += MORI_PACK_BYTES)
			packs[i] = net_add_rows(op, piece, at);
		mori_wire_store(op->format, op->launch->fnuz, record, packs, op->launch->row_bytes,
				start + lane, piece->end);
	}
}

MORI_APART void net_store_weights(const struct combine *op, uint32_t node, uint32_t token,
				  MORI_GLOBAL float *to)
{
	for (uint32_t slot = mori_lane(op->self); slot < op->shape->top_k; slot += MORI_LANES) {
		float total = 0;

		MORI_NO_UNROLL
		for (uint32_t local = 0; local < op->link->node_ranks; local++) {
			MORI_GLOBAL const float *weights = (MORI_GLOBAL const float *)net_row_on(
				op, local, node, token, op->shape->staged_weights,
				op->shape->top_k * sizeof(float));

			total += weights ? weights[slot] : 0;
		}
		to[slot] = total;
	}
}

MORI_INLINE void net_sum_chunk(const struct combine *op, uint32_t chunk, uint32_t widest)
{
	enum mori_row_format format = mori_is_wire(op->format) ? MORI_FORMAT_BF16 : op->format;
	uint32_t nodes = mori_nodes(op->link), parts = net_row_parts(op, widest * nodes);

	for (uint32_t item = net_wave(op->self); item < widest * nodes * parts;
	     item += net_waves(op->self)) {
		uint32_t node = item / parts % nodes;
		struct net_range range = net_chunk(op->shape, net_tokens_of(op, node), chunk);
		struct net_piece piece =
			net_piece_of(op, format, range.begin + item / parts / nodes, item % parts,
				     parts, op->link->node_ranks);
		MORI_GLOBAL char *record = op->link->heap + net_sum_for(op, node, piece.token);

		if (piece.token >= range.end ||
		    !(net_node_tokens(op, node, piece.token / MORI_EP_WORD) >>
			      piece.token % MORI_EP_WORD &
		      1))
			continue;
		net_find_sources(op, &piece, node);
		net_store_sum(op, &piece, record);
		if (op->launch->with_weights && !piece.begin)
			net_store_weights(op, node, piece.token,
					  (MORI_GLOBAL float *)(record + net_weights_at(op)));
	}
}

/* One block sends the sums of all blocks. */
MORI_APART void net_return_chunk(const struct combine *op, uint32_t chunk, uint32_t widest)
{
	const struct mori_link *link = op->link;
	uint32_t others = mori_nodes(link) - 1;

	for (uint32_t i = op->self.index; i < mori_divide_up(widest, MORI_EP_WORD) * others;
	     i += op->self.threads) {
		uint32_t node = net_node_in_turn(link, i % others);
		struct net_range range = net_chunk(op->shape, net_tokens_of(op, node), chunk);
		uint32_t first = range.begin + i / others * MORI_EP_WORD;

		if (first < range.end)
			mori_channel_put_rows(link, mori_rail_peer(link, node),
					      net_sum_at(op, mori_own_node(link), first),
					      net_sum_for(op, node, first), net_sum_bytes(op),
					      net_node_tokens(op, node, first / MORI_EP_WORD));
	}
	mori_block_sync();
	for (uint32_t node = op->self.index; node <= others; node += op->self.threads)
		if (chunk < net_chunks(op->shape, net_tokens_of(op, node)))
			mori_channel_signal(link, mori_rail_peer(link, node),
					    op->shape->net.control +
						    offsetof(struct mori_ep_net_control, returned) +
						    link->rank * sizeof(uint64_t),
					    net_returned_flag(op, chunk + 1));
}

/* A rank of this node that gave up waiting may have rewritten its results before they were read. */
MORI_APART bool net_rows_were_good(const struct combine *op)
{
	if (op->launch->push)
		return true;
	if (op->self.index == 0 && mori_check_notice(op->link))
		mori_block_fail(&op->shared->ctx);
	return mori_block_ok(&op->shared->ctx);
}

MORI_INLINE void net_combine_send(const struct combine *op)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	const struct mori_link *link = op->link;
	uint64_t ready = mori_flag(ctx->epoch, op->shared->agreement);
	uint32_t chunks = 1, widest = 0;

	mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_PUSH);
	net_publish_rows(op);
	if (mori_block_arrive(ctx, &ep_control(link)->sync.sent, op->self))
		mori_team_signal(link, MORI_OWN_NODE, MORI_EP_AT(link, ready), ready, op->self);
	MORI_NO_UNROLL
	for (uint32_t node = 0; node < mori_nodes(link); node++) {
		uint32_t tokens = net_tokens_of(op, node),
			 size = net_chunk(op->shape, tokens, 0).end;

		chunks = chunks > net_chunks(op->shape, tokens) ? chunks
								: net_chunks(op->shape, tokens);
		widest = widest > size ? widest : size;
	}
	if (!mori_team_wait(ctx, link, MORI_OWN_NODE, MORI_EP_AT(link, ready), ready,
			    MORI_PHASE_COMBINE_ROWS, op->self))
		return;
	mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_NODE_SUM);
	MORI_NO_UNROLL
	for (uint32_t chunk = 0; chunk < chunks; chunk++) {
		net_sum_chunk(op, chunk, widest);
		if (!mori_block_arrive(ctx, &net_control(op->shape, link)->past_chunk[chunk],
				       op->self))
			continue;
		if (!net_rows_were_good(op))
			return;
		net_return_chunk(op, chunk, widest);
		if (chunk == chunks - 1)
			mori_team_signal(link, MORI_OWN_NODE, MORI_EP_AT(link, drained),
					 mori_flag(ctx->epoch, 0), op->self);
	}
}

MORI_APART bool net_await_chunk(const struct combine *op, uint32_t chunk)
{
	const struct mori_link *link = op->link;
	uint64_t flag = net_returned_flag(op, chunk + 1), seen;
	uint64_t since = mori_block_waits_from(&op->shared->ctx);

	for (uint32_t i = op->self.index; i < mori_nodes(link); i += op->self.threads) {
		uint32_t peer = mori_rail_peer(link, net_node_in_turn(link, i));
		struct mori_awaited awaited = { &net_control(op->shape, link)->returned[peer],
						flag & ~(uint64_t)NET_DIGEST_MASK,
						peer,
						MORI_PHASE_COMBINE_SUMS,
						&op->shared->ctx,
						since };

		if (!mori_net_wait(link, awaited, &seen) ||
		    !mori_net_agrees(link, peer, flag, seen, NET_DIGEST_MASK, awaited.phase))
			mori_block_fail(&op->shared->ctx);
	}
	return mori_block_ok(&op->shared->ctx);
}

MORI_APART void net_total_weights(const struct combine *op, const struct net_piece *piece)
{
	uint32_t top_k = op->shape->top_k;

	for (uint32_t slot = mori_lane(op->self); slot < top_k; slot += MORI_LANES) {
		float total = 0;

		MORI_NO_UNROLL
		for (uint32_t i = 0; i < piece->sum.room && piece->sum.sources[i]; i++)
			total += ((MORI_GLOBAL const float *)(piece->sum.sources[i] +
							      net_weights_at(op)))[slot];
		op->mine->out_weights[(uint64_t)piece->token * top_k + slot] = total;
	}
}

MORI_INLINE void net_total_chunk(const struct combine *op, struct net_range chunk)
{
	uint32_t bytes = op->launch->row_bytes, parts = net_row_parts(op, chunk.end - chunk.begin);

	for (uint32_t item = net_wave(op->self); item < (chunk.end - chunk.begin) * parts;
	     item += net_waves(op->self)) {
		struct net_piece piece = net_piece_of(op, op->format, chunk.begin + item / parts,
						      item % parts, parts, mori_nodes(op->link));
		MORI_GLOBAL char *out = op->mine->out + (uint64_t)piece.token * bytes;

		net_find_sources(op, &piece, -1);
		MORI_NO_UNROLL
		for (uint32_t at = piece.begin + mori_lane(op->self) * MORI_PACK_BYTES;
		     at < piece.end; at += MORI_WAVE_BYTES)
			mori_store_some(out + at, mori_old_sum_pack(&piece.sum, bytes, at),
					bytes - at);
		if (op->launch->with_weights && !piece.begin)
			net_total_weights(op, &piece);
	}
}

/* The last block. Once its node has drained, the caller may write the rows again. */
MORI_APART void net_combine_finish(const struct combine *op)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	const struct mori_link *link = op->link;
	bool ok = mori_block_ok(ctx) &&
		  mori_team_wait(ctx, link, MORI_OWN_NODE, MORI_EP_AT(link, drained),
				 mori_flag(ctx->epoch, 0), MORI_PHASE_COMBINE_READERS, op->self);

	if (!ok)
		combine_poison(op);
	if (op->self.index)
		return;
	ep_control(link)->combines = ctx->epoch;
	if (!ok)
		mori_net_spread_fault(link);
}

MORI_INLINE void net_combine_receive(const struct combine *op)
{
	struct mori_block_ctx *ctx = &op->shared->ctx;
	bool ok = mori_block_ok(ctx);

	MORI_NO_UNROLL
	for (uint32_t chunk = 0; ok && chunk < net_chunks(op->shape, op->mine->tokens); chunk++) {
		mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_RECEIVE);
		ok = net_await_chunk(op, chunk);
		mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_SUM);
		if (ok)
			net_total_chunk(op, net_chunk(op->shape, op->mine->tokens, chunk));
	}
	mori_trace_step(&ctx->tracer, op->self, MORI_TRACE_COMBINE_FINISH);
	if (mori_block_arrive(ctx, &ep_control(op->link)->sync.finished, op->self))
		net_combine_finish(op);
}

MORI_INLINE void ep_net_combine(enum mori_row_format format,
				const struct mori_ep_combine_launch *launch,
				struct mori_thread self, struct combine_shared *shared)
{
	const struct mori_ep_combine_rank *mine =
		&launch->ranks[ep_split_launch(&self, launch->blocks)];
	const struct combine op = {
		format, launch, &launch->shape, mine, &mine->link, shared, self
	};
	struct mori_block_ctx *ctx = &shared->ctx;
	bool ok;

	mori_block_start(ctx, op.link, &ep_control(op.link)->combines, self);
	if (self.index == 0)
		shared->agreement = combine_agreement(launch, mine);
	mori_block_sync();
	mori_trace_enter(&ctx->tracer, self, MORI_TRACE_COMBINE);
	ok = combine_check_tokens(&op, self.index ? mine->tokens : mine->routes.sizes[1]);
	if (ok && launch->halves & MORI_EP_SEND)
		net_combine_send(&op);
	if (launch->halves & MORI_EP_RECEIVE)
		net_combine_receive(&op);
	mori_trace_leave(&ctx->tracer, self, MORI_TRACE_COMBINE);
}

#define NET_COMBINE_FOR(name, format)                                                              \
	MORI_INLINE void name(const struct mori_ep_combine_launch *launch,                         \
			      struct mori_thread self, struct combine_shared *shared)              \
	{                                                                                          \
		ep_net_combine(format, launch, self, shared);                                      \
	}
NET_COMBINE_FOR(ep_net_combine_f32, MORI_FORMAT_F32)
NET_COMBINE_FOR(ep_net_combine_bf16, MORI_FORMAT_BF16)
NET_COMBINE_FOR(ep_net_combine_f16, MORI_FORMAT_F16)
NET_COMBINE_FOR(ep_net_combine_fp8, MORI_FORMAT_FP8)
NET_COMBINE_FOR(ep_net_combine_direct, MORI_FORMAT_WIRE_DIRECT)
NET_COMBINE_FOR(ep_net_combine_blocks, MORI_FORMAT_WIRE_BLOCKS)

#endif
