/* Control messages and their acks: flags and atomics, which the peer's proxy applies after data. */
#include "kernels/shmem/args.h"
#include "runtime/proxy/state.h"

/* Messages that share a flush. */
#define BATCH 32

/* An immediate has a count's low bits, a message's copies (0 for an ack), and the flow. */
#define COUNT_MASK 0xffff
#define COPIES_SHIFT 16
#define COPIES_MASK 15
#define FLOW_SHIFT 20
#define NEVER_ZERO (1 << 21)

struct delivery {
	struct mori_proxy_peer *peer;
	struct mori_control_message message;
};

static uint32_t immediate_of(enum mori_flow_kind kind, uint64_t count, int copies)
{
	return NEVER_ZERO | kind << FLOW_SHIFT | copies << COPIES_SHIFT | (count & COUNT_MASK);
}

/* Writes an outgoing slot of the message buffer to the matching incoming slot at the peer. */
static bool post_slot(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int qp,
		      const void *slot, uint32_t size, uint32_t immediate, int64_t expiry)
{
	struct mori_net_wr wr = {
		.local = slot,
		.mr = proxy->msg_mr,
		.remote_address = peer->msg_buffer_address +
				  offsetof(struct mori_message_buffer, in) +
				  ((const char *)slot - (const char *)&peer->msg_buffer->out),
		.rkey = peer->msg_buffer_rkey,
		.size = size,
		.immediate = immediate,
		.expiry = expiry,
	};

	return mori_proxy_post(proxy, peer, qp, &wr,
			       (struct mori_wr_chain){ MORI_NO_COMMAND, .requests = 1 });
}

bool mori_proxy_send_message(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			     enum mori_flow_kind kind)
{
	struct mori_flow *flow = &peer->flows[kind];
	const struct mori_proxy_command *command = mori_command_at(flow, flow->sent);
	uint64_t index = flow->messages_sent % MORI_PROXY_MESSAGES;
	struct mori_control_message *message = &peer->msg_buffer->out.messages[kind][index];
	uint32_t qps = kind == MORI_URGENT ? 1u << proxy->config.data_qps : MAX(peer->used_qps, 1);
	uint32_t immediate = immediate_of(kind, flow->messages_sent, __builtin_popcount(qps));

	if (flow->messages_sent - flow->messages_acked == MORI_PROXY_MESSAGES ||
	    (command->op >= MORI_RING_ATOMIC && peer->reply_cell >= 0))
		return false;
	mori_each_bit(qp, qps) {
		if (!peer->qps[qp].room)
			return false;
	}
	*message = (struct mori_control_message){ command->remote, command->value,
						  command->expected, command->op };
	mori_each_bit(qp, qps) {
		if (!post_slot(proxy, peer, qp, message, sizeof(*message), immediate,
			       command->expiry))
			return false;
	}
	flow->message_commands[index] = flow->sent;
	flow->messages_sent++;
	peer->used_qps &= ~qps;
	if (command->op >= MORI_RING_ATOMIC) {
		peer->reply_cell = command->cell;
		peer->reply_message = flow->messages_sent;
	}
	return true;
}

static bool take_ack(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
		     enum mori_flow_kind kind, uint32_t count)
{
	struct mori_flow *flow = &peer->flows[kind];
	uint64_t acked = flow->messages_acked + ((count - flow->messages_acked) & COUNT_MASK);

	if (acked > flow->messages_sent)
		return false;
	flow->messages_acked = acked;
	peer->progressed |= kind == MORI_ORDERED ||
			    peer->flows[MORI_ORDERED].done == peer->flows[MORI_ORDERED].taken;
	if (kind == MORI_ORDERED && peer->reply_cell >= 0 && acked >= peer->reply_message) {
		__atomic_store_n(&proxy->ring->replies[peer->reply_cell],
				 peer->msg_buffer->in.acks[kind][acked % MORI_PROXY_MESSAGES],
				 __ATOMIC_RELAXED);
		peer->reply_cell = -1;
	}
	return true;
}

static bool take_copy(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
		      enum mori_flow_kind kind, uint32_t number, uint8_t copies)
{
	struct mori_flow *flow = &peer->flows[kind];

	if (((number - flow->messages_read) & COUNT_MASK) >= MORI_PROXY_MESSAGES)
		return false;
	flow->copies[number % MORI_PROXY_MESSAGES].arrived++;
	flow->copies[number % MORI_PROXY_MESSAGES].expected = copies;
	proxy->has_messages |= UINT64_C(1) << peer->rank;
	return true;
}

void mori_proxy_take_immediate(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			       uint32_t immediate)
{
	enum mori_flow_kind kind = immediate >> FLOW_SHIFT & 1;
	uint8_t copies = immediate >> COPIES_SHIFT & COPIES_MASK;

	if (!(copies ? take_copy(proxy, peer, kind, immediate & COUNT_MASK, copies)
		     : take_ack(proxy, peer, kind, immediate & COUNT_MASK)))
		mori_proxy_lose(proxy, UINT64_C(1) << peer->rank,
				"it sent a message out of sequence");
}

/* The peer's next message, once its copies on all QPs have arrived. */
static bool collect(struct mori_proxy_peer *peer, struct mori_control_message *message)
{
	for (int kind = 0; kind < MORI_FLOWS; kind++) {
		struct mori_flow *flow = &peer->flows[kind];
		uint64_t index = flow->messages_read % MORI_PROXY_MESSAGES;

		if (!flow->copies[index].arrived ||
		    flow->copies[index].arrived < flow->copies[index].expected)
			continue;
		*message = peer->msg_buffer->in.messages[kind][index];
		flow->copies[index].arrived = 0;
		flow->messages_read++;
		return true;
	}
	return false;
}

static int deliver(struct mori_proxy *proxy, const struct delivery *delivery)
{
	const struct mori_control_message *message = &delivery->message;

	if (message->op < MORI_RING_FLUSH ||
	    message->op > MORI_RING_ATOMIC + MORI_OP_COMPARE_SWAP ||
	    !mori_proxy_in_heap(proxy, message->word, sizeof(uint64_t)) ||
	    message->word % sizeof(uint64_t)) {
		mori_proxy_lose(proxy, UINT64_C(1) << delivery->peer->rank,
				"it sent a command that is unknown or outside the heap");
		return 0;
	}
	if (message->op == MORI_RING_FLUSH)
		return 0;
	if (message->op == MORI_RING_SIGNAL)
		return mori_own_heap_store(proxy, message->word, message->value);
	return mori_own_heap_atomic(proxy, message, &delivery->peer->old_value);
}

/* Returns whether all pending acks were posted. */
static bool send_acks(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	int qp = proxy->config.data_qps;

	for (int kind = 0; kind < MORI_FLOWS; kind++) {
		struct mori_flow *flow = &peer->flows[kind];
		uint64_t *slot = &peer->msg_buffer->out
					  .acks[kind][flow->messages_read % MORI_PROXY_MESSAGES];

		if (flow->acks_sent == flow->messages_read)
			continue;
		if (!peer->qps[qp].room)
			return false;
		*slot = peer->old_value;
		flow->acks_sent = flow->messages_read;
		if (!post_slot(proxy, peer, qp, slot, sizeof(*slot),
			       immediate_of(kind, flow->acks_sent, 0), 0))
			return false;
	}
	return true;
}

/* One message from each peer in turn, so that a busy peer delays no other. */
static int collect_batch(struct mori_proxy *proxy, struct delivery *batch)
{
	int count = 0;

	proxy->has_messages &= proxy->alive;
	while (proxy->has_messages && count < BATCH) {
		int rank = proxy->read_turn = mori_next_bit(proxy->has_messages, proxy->read_turn);

		batch[count].peer = &proxy->peers[rank];
		if (collect(batch[count].peer, &batch[count].message))
			proxy->needs_ack |= UINT64_C(1) << batch[count++].peer->rank;
		else
			proxy->has_messages &= ~(UINT64_C(1) << rank);
	}
	return count;
}

int mori_proxy_read_messages(struct mori_proxy *proxy)
{
	struct delivery batch[BATCH];
	int count = collect_batch(proxy, batch), err = 0;

	if (count) {
		int64_t stamp = mori_proxy_stamp(proxy);

		err = mori_own_heap_flush(proxy);
		for (int i = 0; i < count && !err; i++)
			err = deliver(proxy, &batch[i]);
		if (!err)
			err = mori_own_heap_finish(proxy);
		mori_proxy_trace(proxy, MORI_TRACE_PROXY_FLUSH, stamp, -1, count);
	}
	if (err)
		mori_proxy_lose(proxy, proxy->alive, mori_last_error());
	mori_each_bit(rank, proxy->needs_ack & proxy->alive) {
		if (send_acks(proxy, &proxy->peers[rank]))
			proxy->needs_ack &= ~(UINT64_C(1) << rank);
	}
	return count;
}
