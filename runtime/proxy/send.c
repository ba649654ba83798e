/* Posting a peer's queued commands as work requests, and polling the CQ. */
#include "runtime/proxy/state.h"

#define POLL_BATCH 32
/* A chain takes at most this fraction of the window, so that several are in flight. */
#define CHAINS_IN_WINDOW 8
#define SHORTEST_CHAIN (16 << 10)

static void count(uint64_t *counter, uint64_t more)
{
	__atomic_store_n(counter, *counter + more, __ATOMIC_RELAXED);
}

static uint64_t id_of(const struct mori_proxy_peer *peer, int qp)
{
	return (uint64_t)peer->generation << 32 | peer->rank << 16 | qp;
}

int mori_proxy_post_recv(struct mori_proxy_peer *peer, int qp, int receives)
{
	return mori_net_post_recv(peer->qps[qp].net_qp, id_of(peer, qp), receives);
}

bool mori_proxy_post(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int index,
		     struct mori_net_wr *wrs, struct mori_wr_chain chain)
{
	struct mori_proxy_qp *qp = &peer->qps[index];
	/* Nothing waits for a message's completion, which over TCP costs a reply. */
	bool signal = chain.bytes || qp->unsignaled >= proxy->max_unsignaled;

	chain.posted_at = chain.bytes ? mori_proxy_stamp(proxy) : 0;
	/* Any request reports its failure, signaled or not. */
	for (int i = 0; i < chain.requests; i++)
		wrs[i].id = id_of(peer, index);
	wrs[chain.requests - 1].signaled = signal;
	if (mori_net_post_send(qp->net_qp, wrs, chain.requests)) {
		mori_proxy_lose(proxy, peer, mori_last_error());
		return false;
	}
	mori_proxy_trace(proxy, MORI_TRACE_PROXY_POST, chain.posted_at, peer->rank, chain.requests);
	qp->room -= chain.requests;
	peer->bytes_in_flight += chain.bytes;
	chain.requests += qp->unsignaled;
	qp->unsignaled = signal ? 0 : chain.requests;
	if (signal)
		qp->chains[qp->posted++ & qp->chain_mask] = chain;
	return true;
}

/* The next work request of a put or a get. It crosses neither a local nor a remote MR. */
static void next_wr(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer,
		    const struct mori_proxy_command *command, uint64_t max_bytes,
		    struct mori_net_wr *wr)
{
	uint64_t local = command->local + peer->begun, remote = command->remote + peer->begun;
	uint64_t local_mr_size = proxy->heap_mrs.mr_size, remote_mr_size = peer->mr_size;
	uint64_t local_mr = local < local_mr_size ? 0 : local / local_mr_size;
	uint64_t remote_mr = remote < remote_mr_size ? 0 : remote / remote_mr_size;
	uint64_t size = MIN(command->bytes - peer->begun, max_bytes);

	size = MIN(size, MIN((local_mr + 1) * local_mr_size - local,
			     (remote_mr + 1) * remote_mr_size - remote));
	*wr = (struct mori_net_wr){ .local = proxy->config.heap + local,
				    .mr = proxy->heap_mrs.mrs[local_mr],
				    .remote_address = peer->heap + remote,
				    .rkey = peer->rkeys[remote_mr],
				    .size = size,
				    .opcode = command->op == MORI_RING_GET ? MORI_NET_READ
									   : MORI_NET_WRITE,
				    .expiry = command->expiry };
}

/* The bytes of the peer's next chain, or 0 if it has used up its share of the window. */
static uint64_t chain_bytes(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer)
{
	uint64_t share = proxy->window_bytes / MAX(proxy->sharers, 1);
	uint64_t bytes =
		MIN(proxy->window_bytes / CHAINS_IN_WINDOW, MAX(share / 2, SHORTEST_CHAIN));

	bytes = MIN(bytes, proxy->config.device->limits.max_msg_size);
	return peer->bytes_in_flight && peer->bytes_in_flight + bytes > share ? 0 : bytes;
}

/* Posts one chain of the puts and gets at the head of the queue. Returns its length. */
static int send_data(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	struct mori_flow *flow = &peer->flows[MORI_ORDERED];
	int qp = peer->turn, room = MIN(peer->qps[qp].room, MORI_NET_MAX_POST);
	uint64_t max_bytes = chain_bytes(proxy, peer), sent = flow->sent, got = 0;
	struct mori_net_wr wrs[MORI_NET_MAX_POST];
	struct mori_wr_chain chain = { .command = sent };

	while (chain.requests < room && chain.bytes < max_bytes && sent < flow->taken) {
		const struct mori_proxy_command *command = mori_command_at(flow, sent);

		if (command->op > MORI_RING_GET)
			break;
		if (peer->begun < command->bytes) {
			struct mori_net_wr *wr = &wrs[chain.requests++];

			next_wr(proxy, peer, command, max_bytes, wr);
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
	if (!chain.requests || !mori_proxy_post(proxy, peer, qp, wrs, chain))
		return 0;
	peer->used_qps |= 1u << qp;
	peer->turn = (qp + 1) % proxy->config.data_qps;
	return chain.requests;
}

static int send_messages(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			 enum mori_flow_kind kind)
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
		      struct mori_proxy_qp *qp)
{
	const struct mori_wr_chain *chain = &qp->chains[qp->completed++ & qp->chain_mask];

	mori_proxy_trace(proxy, MORI_TRACE_PROXY_FLIGHT, chain->posted_at, peer->rank,
			 chain->bytes);
	qp->room += chain->requests;
	peer->bytes_in_flight -= chain->bytes;
	proxy->unflushed_reads |= chain->reads;
	/* The control QP may work while the data QPs do not. */
	peer->progressed |= qp < peer->qps + proxy->config.data_qps;
}

static void take_completion(struct mori_proxy *proxy, const struct mori_net_completion *completion)
{
	struct mori_proxy_peer *peer = proxy->peers[completion->id >> 16 & 0xffff];
	int qp = (int)(completion->id & 0xffff);

	if (!peer->alive || completion->id != id_of(peer, qp))
		return;
	if (mori_rank_set_has(&proxy->busy, peer->rank))
		mori_rank_set_add(&proxy->ready, peer->rank);
	if (completion->err == -ECONNRESET && !peer->cause)
		mori_rank_set_add_atomic(&proxy->ring->status.closed, peer->rank);
	if (completion->err)
		mori_proxy_lose_soon(proxy, peer, completion->reason);
	else if (!completion->immediate)
		end_chain(proxy, peer, &peer->qps[qp]);
	else if (mori_proxy_post_recv(peer, qp, 1))
		mori_proxy_lose(proxy, peer, mori_last_error());
	else
		mori_proxy_take_immediate(proxy, peer, completion->immediate);
}

int mori_proxy_poll_cq(struct mori_proxy *proxy)
{
	struct mori_net_completion completions[POLL_BATCH];
	int found = mori_net_poll(proxy->cq, completions, POLL_BATCH);

	if (found < 0)
		mori_proxy_lose_all(proxy, mori_last_error());
	for (int i = 0; i < found; i++)
		take_completion(proxy, &completions[i]);
	return MAX(found, 0);
}
