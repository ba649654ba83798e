/*
 * What dispatch and combine share when the job spans nodes. docs/ep-network.md has the picture.
 *
 * No call waits for room. A rank ends a call only after it has the flags of all ranks that write to
 * it or read from it, which they set after ending the previous call. So a rank is never two calls
 * ahead, and two sets of buffers are enough.
 */
#ifndef MORI_KERNELS_EP_NET_H
#define MORI_KERNELS_EP_NET_H

#include "kernels/comm/net_wait.h"
#include "kernels/ep/ep.h"

#define NET_MIN_CHUNK_TOKENS 128

/* What combine needs to know of a dispatch. */
struct net_routes {
	MORI_GLOBAL uint64_t *destinations; /* [tokens]: a bit for each rank */
	MORI_GLOBAL uint64_t *tokens;	    /* [source]: its token count */
	/* [source][words]: the tokens that came here, and in the high half the first one's row. */
	MORI_GLOBAL uint64_t *arrivals;
	/* The same shape, for the sources of this rail: the tokens that came to this node. */
	MORI_GLOBAL uint64_t *node_tokens;
};

MORI_INLINE struct net_routes net_routes_of(const struct mori_ep_shape *shape,
					    const struct mori_link *link,
					    const struct mori_ep_routes *routes)
{
	MORI_GLOBAL uint64_t *start = (MORI_GLOBAL uint64_t *)routes->places;
	MORI_GLOBAL uint64_t *arrivals = start + shape->max_tokens + link->ranks;

	return (struct net_routes){ start, start + shape->max_tokens, arrivals,
				    arrivals + link->ranks * shape->net.words };
}

MORI_INLINE MORI_GLOBAL struct mori_ep_net_control *net_control(const struct mori_ep_shape *shape,
								const struct mori_link *link)
{
	return (MORI_GLOBAL struct mori_ep_net_control *)(link->heap + shape->net.control);
}

/* The tokens in each chunk of a batch: whole bitmap words, and never 0. */
MORI_INLINE uint32_t net_chunk_tokens(const struct mori_ep_shape *shape, uint32_t tokens)
{
	uint32_t chunk = tokens <= shape->net.latency_tokens
				 ? tokens
				 : mori_divide_up(tokens, MORI_EP_MAX_CHUNKS);

	return chunk < NET_MIN_CHUNK_TOKENS ? NET_MIN_CHUNK_TOKENS
					    : mori_divide_up(chunk, MORI_EP_WORD) * MORI_EP_WORD;
}

/* An empty batch has one chunk, for its flag. */
MORI_INLINE uint32_t net_chunks(const struct mori_ep_shape *shape, uint32_t tokens)
{
	return tokens ? mori_divide_up(tokens, net_chunk_tokens(shape, tokens)) : 1;
}

struct net_range {
	uint32_t begin, end;
};

MORI_INLINE struct net_range net_chunk(const struct mori_ep_shape *shape, uint32_t tokens,
				       uint32_t chunk)
{
	uint32_t size = net_chunk_tokens(shape, tokens);

	return (struct net_range){ MORI_MIN(chunk * size, tokens),
				   MORI_MIN((chunk + 1) * size, tokens) };
}

/* Neighbouring items go to different blocks, so that few items still use every processor. */
MORI_INLINE uint32_t net_wave(struct mori_thread self)
{
	return mori_wave(self) * self.blocks + self.block;
}

MORI_INLINE uint32_t net_waves(struct mori_thread self)
{
	return self.blocks * mori_waves(self);
}

/* Into how many parts, up to @most, each of @items is cut so that every wave has work. */
MORI_INLINE uint32_t net_parts(uint32_t items, uint32_t most, struct mori_thread self)
{
	return items && items < net_waves(self) ? MORI_MIN(net_waves(self) / items, most) : 1;
}

/* Every rank starts with the node after its own, so that they do not all send to one at once. */
MORI_INLINE uint32_t net_node_in_turn(const struct mori_link *link, uint32_t turn)
{
	return (mori_own_node(link) + 1 + turn) % mori_nodes(link);
}

#endif
