/* Control messages and their acks: flags and atomics, which the peer's proxy applies after data. */
#include "kernels/shmem/args.h"
#include "runtime/proxy/state.h"

/*
 * A message's immediate has the low bits of its number, its copies and its flow. An ack's has no
 * copies, and the low bits of each flow's count.
 */
#define COUNT_MASK 0xffff
#define ACK_BITS 8
#define ACK_MASK 0xff
#define COPIES_SHIFT 16
#define COPIES_MASK 15
#define FLOW_SHIFT 20
#define NEVER_ZERO (1 << 21)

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

	if (flow->messages_sent - flow->messages_acked == peer->message_window ||
	    (command->op >= MORI_RING_ATOMIC && peer->reply_cell >= 0))
		return false;
	for (int qp = 0; qps >> qp; qp++) {
		if (qps >> qp & 1 && !peer->qps[qp].room)
			return false;
	}
	*message = (struct mori_control_message){ command->remote, command->value,
						  command->expected, command->op };
	for (int qp = 0; qps >> qp; qp++) {
		if (qps >> qp & 1 && !post_slot(proxy, peer, qp, message, sizeof(*message),
						immediate, command->expiry))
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
	uint64_t acked = flow->messages_acked + ((count - flow->messages_acked) & ACK_MASK);

	if (acked > flow->messages_sent)
		return false;
	if (acked == flow->messages_acked)
		return true;
	flow->messages_acked = acked;
	peer->progressed |= kind == MORI_ORDERED ||
			    peer->flows[MORI_ORDERED].done == peer->flows[MORI_ORDERED].taken;
	if (kind == MORI_ORDERED && peer->reply_cell >= 0 && acked >= peer->reply_message) {
		__atomic_store_n(
			&proxy->ring->status.replies[peer->reply_cell],
			__atomic_load_n(&peer->msg_buffer->in.acks[acked % MORI_PROXY_MESSAGES],
					__ATOMIC_RELAXED),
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
	mori_rank_set_add(&proxy->has_messages, peer->rank);
	return true;
}

void mori_proxy_take_immediate(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			       uint32_t immediate)
{
	enum mori_flow_kind kind = immediate >> FLOW_SHIFT & 1;
	uint8_t copies = immediate >> COPIES_SHIFT & COPIES_MASK;

	if (!(copies ? take_copy(proxy, peer, kind, immediate & COUNT_MASK, copies)
		     : take_ack(proxy, peer, MORI_ORDERED, immediate) &&
			       take_ack(proxy, peer, MORI_URGENT, immediate >> ACK_BITS)))
		mori_proxy_lose(proxy, peer, "it sent a message out of sequence");
}

/* The peer's next message, once its copies on all QPs have arrived. */
static bool collect(struct mori_proxy_peer *peer, struct mori_delivery *delivery)
{
	for (int kind = 0; kind < MORI_FLOWS; kind++) {
		struct mori_flow *flow = &peer->flows[kind];
		uint64_t index = flow->messages_read % MORI_PROXY_MESSAGES;

		if (!flow->copies[index].arrived ||
		    flow->copies[index].arrived < flow->copies[index].expected)
			continue;
		*delivery =
			(struct mori_delivery){ peer, peer->msg_buffer->in.messages[kind][index],
						kind };
		flow->copies[index].arrived = 0;
		flow->messages_read++;
		return true;
	}
	return false;
}

static int deliver(struct mori_proxy *proxy, const struct mori_delivery *delivery)
{
	const struct mori_control_message *message = &delivery->message;

	if (message->op < MORI_RING_FLUSH ||
	    message->op > MORI_RING_ATOMIC + MORI_OP_COMPARE_SWAP ||
	    !mori_proxy_in_heap(proxy, message->word, sizeof(uint64_t)) ||
	    message->word % sizeof(uint64_t)) {
		mori_proxy_lose(proxy, delivery->peer,
				"it sent a command that is unknown or outside the heap");
		return 0;
	}
	if (message->op == MORI_RING_FLUSH)
		return 0;
	if (message->op == MORI_RING_SIGNAL)
		return mori_own_heap_store(proxy, message->word, message->value);
	return mori_own_heap_atomic(proxy, message, &delivery->peer->old_value);
}

/* One ack covers both flows. Returns whether it was posted. */
static bool send_ack(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	struct mori_flow *ordered = &peer->flows[MORI_ORDERED], *urgent = &peer->flows[MORI_URGENT];
	uint64_t *slot = &peer->msg_buffer->out.acks[ordered->messages_read % MORI_PROXY_MESSAGES];
	int qp = proxy->config.data_qps;

	if (!peer->qps[qp].room)
		return false;
	*slot = peer->old_value;
	ordered->acks_sent = ordered->messages_read;
	urgent->acks_sent = urgent->messages_read;
	return post_slot(proxy, peer, qp, slot, sizeof(*slot),
			 NEVER_ZERO | (urgent->acks_sent & ACK_MASK) << ACK_BITS |
				 (ordered->acks_sent & ACK_MASK),
			 0);
}

/* No kernel waits for an urgent message's ack, so it usually travels with the next ordered one. */
static void owe_ack(struct mori_proxy *proxy, const struct mori_delivery *delivery)
{
	const struct mori_proxy_peer *peer = delivery->peer;
	const struct mori_flow *flow = &peer->flows[delivery->kind];
	bool can_wait = delivery->kind == MORI_URGENT &&
			flow->messages_read - flow->acks_sent < peer->message_window / 2;

	mori_rank_set_add(can_wait ? &proxy->ack_can_wait : &proxy->needs_ack, peer->rank);
}

void mori_proxy_hurry_acks(struct mori_proxy *proxy)
{
	for (int i = 0; i < MORI_RANK_SET_WORDS; i++)
		proxy->needs_ack.words[i] |= proxy->ack_can_wait.words[i];
}

/* One message from each peer in turn, so that a busy peer delays no other. */
static int collect_batch(struct mori_proxy *proxy, struct mori_delivery *batch)
{
	int count = 0;

	while (count < MORI_PROXY_BATCH && !mori_rank_set_is_empty(&proxy->has_messages)) {
		int rank = proxy->read_turn =
			mori_rank_after(&proxy->has_messages, proxy->read_turn);

		if (collect(proxy->peers[rank], &batch[count]))
			owe_ack(proxy, &batch[count++]);
		else
			mori_rank_set_remove(&proxy->has_messages, rank);
	}
	return count;
}

/* Where the NIC sets flags, they go in one chain with the flush, up to the first atomic. */
static int begin_batch(struct mori_proxy *proxy, struct mori_message_batch *batch)
{
	const struct mori_delivery *deliveries = batch->deliveries;
	bool follows_data = false;
	int err;

	batch->stamp = mori_proxy_stamp(proxy);
	batch->delivered = 0;
	for (int i = 0; i < batch->count; i++)
		follows_data |= deliveries[i].kind == MORI_ORDERED;
	err = follows_data ? mori_own_heap_add_flush(proxy) : 0;
	while (!err && mori_own_heap_nic_stores(proxy) && batch->delivered < batch->count &&
	       deliveries[batch->delivered].message.op < MORI_RING_ATOMIC)
		err = deliver(proxy, &deliveries[batch->delivered++]);
	return err ? err : mori_own_heap_post(proxy);
}

static void send_acks(struct mori_proxy *proxy)
{
	mori_each_rank(rank, &proxy->needs_ack) {
		if (!send_ack(proxy, proxy->peers[rank]))
			continue;
		mori_rank_set_remove(&proxy->needs_ack, rank);
		mori_rank_set_remove(&proxy->ack_can_wait, rank);
	}
}

/* @err is how the batch's chain has ended. */
static void end_batch(struct mori_proxy *proxy, struct mori_message_batch *batch, int err)
{
	while (!err && batch->delivered < batch->count)
		err = deliver(proxy, &batch->deliveries[batch->delivered++]);
	if (!err)
		err = mori_own_heap_finish(proxy);
	mori_proxy_trace(proxy, MORI_TRACE_PROXY_FLUSH, batch->stamp, -1, batch->count);
	batch->count = 0;
	if (err)
		mori_proxy_lose_all(proxy, mori_last_error());
}

int mori_proxy_read_messages(struct mori_proxy *proxy)
{
	struct mori_message_batch *batch = &proxy->batch;
	int count, err = 0;

	if (!batch->count && (batch->count = collect_batch(proxy, batch->deliveries)))
		err = begin_batch(proxy, batch);
	count = batch->count;
	if (count && !err && (err = mori_own_heap_poll(proxy)) == -EAGAIN)
		return count;
	if (count)
		end_batch(proxy, batch, err);
	send_acks(proxy);
	return count;
}

void mori_proxy_finish_messages(struct mori_proxy *proxy)
{
	if (!proxy->batch.count)
		return;
	end_batch(proxy, &proxy->batch, mori_own_heap_finish(proxy));
	send_acks(proxy);
}
