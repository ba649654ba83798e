/* From a peer's queues to the wire, and completions. */
#include "runtime/proxy/state.h"

#define REAP_AT_ONCE 32
/* A chain ends once it has this part of the window, so that several are in flight. */
#define CHAINS_IN_WINDOW 8
#define SHORTEST_CHAIN (16 << 10)

static void count(uint64_t *counter, uint64_t more)
{
	__atomic_store_n(counter, *counter + more, __ATOMIC_RELAXED);
}

static uint64_t id_of(const struct mori_proxy_peer *peer, int lane)
{
	return (uint64_t)peer->rank * MORI_PROXY_MOST_QPS + lane;
}

int mori_proxy_post_receives(struct mori_proxy_peer *peer, int lane, int receives)
{
	return mori_net_post_recv(peer->lanes[lane].queue, id_of(peer, lane), receives);
}

bool mori_proxy_post(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int index,
		     struct mori_net_wr *wrs, struct mori_chain chain)
{
	struct mori_lane *lane = &peer->lanes[index];
	/* Nothing waits for a message's completion, which over TCP costs a reply. */
	bool signal = chain.bytes || lane->unsignalled >= proxy->most_unsignalled;

	chain.posted_at = chain.bytes ? mori_proxy_stamp(proxy) : 0;
	/* Any request reports its failure, signalled or not. */
	for (int i = 0; i < chain.requests; i++)
		wrs[i].id = id_of(peer, index);
	wrs[chain.requests - 1].signaled = signal;
	if (mori_net_post_send(lane->queue, wrs, chain.requests)) {
		mori_proxy_lose(proxy, UINT64_C(1) << peer->rank, mori_last_error());
		return false;
	}
	mori_proxy_trace(proxy, MORI_TRACE_PROXY_POST, chain.posted_at, peer->rank, chain.requests);
	lane->room -= chain.requests;
	peer->flying_bytes += chain.bytes;
	chain.requests += lane->unsignalled;
	lane->unsignalled = signal ? 0 : chain.requests;
	if (signal)
		lane->chains[lane->posted++ % MORI_PROXY_DEPTH] = chain;
	return true;
}

/* The next request of a put or a get: it stays within one region at either end. */
static void cut(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer,
		const struct mori_command *command, uint64_t most, struct mori_net_wr *wr)
{
	uint64_t local = command->local + peer->begun, remote = command->remote + peer->begun;
	uint64_t here = proxy->span.mr_size, there = peer->mr_size;
	uint64_t local_part = local < here ? 0 : local / here;
	uint64_t remote_part = remote < there ? 0 : remote / there;
	uint64_t size = MIN(command->bytes - peer->begun, most);

	size = MIN(size, MIN((local_part + 1) * here - local, (remote_part + 1) * there - remote));
	*wr = (struct mori_net_wr){ .local = proxy->config.heap + local,
				    .mr = proxy->span.mrs[local_part],
				    .remote_address = peer->heap + remote,
				    .rkey = peer->keys[remote_part],
				    .size = size,
				    .opcode = command->op == MORI_RING_GET ? MORI_NET_READ
									   : MORI_NET_WRITE,
				    .expiry = command->expiry };
}

/* The bytes of the peer's next chain, or 0 if it has used up its share of the window. */
static uint64_t chain_bytes(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer)
{
	int sharers = __builtin_popcountll(proxy->busy & ~proxy->suspended);
	uint64_t share = proxy->window_bytes / MAX(sharers, 1);
	uint64_t bytes =
		MIN(proxy->window_bytes / CHAINS_IN_WINDOW, MAX(share / 2, SHORTEST_CHAIN));

	bytes = MIN(bytes, proxy->config.device->limits.max_msg_size);
	return peer->flying_bytes && peer->flying_bytes + bytes > share ? 0 : bytes;
}

/* One chain of the puts and gets at the head of the queue. Returns how many requests it has. */
static int send_data(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	struct mori_flow *flow = &peer->flows[MORI_ORDERED];
	int lane = peer->turn, room = MIN(peer->lanes[lane].room, MORI_NET_MAX_POST);
	uint64_t most = chain_bytes(proxy, peer), sent = flow->sent, got = 0;
	struct mori_net_wr wrs[MORI_NET_MAX_POST];
	struct mori_chain chain = { .command = sent };

	while (chain.requests < room && chain.bytes < most && sent < flow->taken) {
		const struct mori_command *command = mori_command_at(flow, sent);

		if (command->op > MORI_RING_GET)
			break;
		if (peer->begun < command->bytes) {
			struct mori_net_wr *wr = &wrs[chain.requests++];

			cut(proxy, peer, command, most, wr);
			chain.bytes += wr->size;
			got += mori_net_is_read(wr) ? wr->size : 0;
			peer->begun += wr->size;
		}
		if (peer->begun == command->bytes) {
			peer->begun = 0;
			sent++;
		}
	}
	count(&proxy->counts.commands, sent - flow->sent);
	count(&proxy->counts.put_bytes, chain.bytes - got);
	count(&proxy->counts.got_bytes, got);
	flow->sent = sent;
	chain.reads = got;
	if (!chain.requests || !mori_proxy_post(proxy, peer, lane, wrs, chain))
		return 0;
	peer->used_lanes |= 1u << lane;
	peer->turn = (lane + 1) % proxy->config.lanes;
	return chain.requests;
}

static int send_messages(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			 enum mori_class kind)
{
	struct mori_flow *flow = &peer->flows[kind];
	int sent = 0;

	for (; flow->sent < flow->taken && mori_command_at(flow, flow->sent)->op > MORI_RING_GET &&
	       mori_proxy_send_message(proxy, peer, kind);
	     flow->sent++)
		sent++;
	count(&proxy->counts.commands, sent);
	return sent;
}

/* At most one chain of data, so that the peers take turns, and the messages around it. */
int mori_proxy_send(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	int sent = send_messages(proxy, peer, MORI_URGENT);

	peer->sending = false;
	if (mori_proxy_is_overdue(proxy, peer))
		return sent;
	sent += send_messages(proxy, peer, MORI_ORDERED);
	peer->sending = send_data(proxy, peer);
	return sent + peer->sending + send_messages(proxy, peer, MORI_ORDERED);
}

static void end_chain(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
		      struct mori_lane *lane)
{
	const struct mori_chain *chain = &lane->chains[lane->completed++ % MORI_PROXY_DEPTH];

	mori_proxy_trace(proxy, MORI_TRACE_PROXY_FLIGHT, chain->posted_at, peer->rank,
			 chain->bytes);
	lane->room += chain->requests;
	peer->flying_bytes -= chain->bytes;
	proxy->unflushed_reads |= chain->reads;
	/* The control QP may work while those for data do not. */
	peer->moved |= lane < peer->lanes + proxy->config.lanes;
}

int mori_proxy_reap(struct mori_proxy *proxy)
{
	struct mori_net_completion completions[REAP_AT_ONCE];
	int found = mori_net_poll(proxy->cq, completions, REAP_AT_ONCE);

	if (found < 0)
		mori_proxy_lose(proxy, proxy->alive, mori_last_error());
	for (int i = 0; i < found; i++) {
		struct mori_proxy_peer *peer =
			&proxy->peers[completions[i].id / MORI_PROXY_MOST_QPS];
		int lane = (int)(completions[i].id % MORI_PROXY_MOST_QPS);
		uint64_t bit = UINT64_C(1) << peer->rank;

		if (!(proxy->alive & bit))
			continue;
		if (completions[i].err)
			mori_proxy_lose_soon(proxy, peer, completions[i].reason);
		else if (!completions[i].immediate)
			end_chain(proxy, peer, &peer->lanes[lane]);
		else if (mori_proxy_post_receives(peer, lane, 1))
			mori_proxy_lose(proxy, bit, mori_last_error());
		else
			mori_proxy_take_immediate(proxy, peer, completions[i].immediate);
	}
	return MAX(found, 0);
}
