/* Moving commands from the kernels' ring to each peer's queues, and tracking their progress. */
#include <stdlib.h>

#include "kernels/shmem/args.h"
#include "runtime/proxy/state.h"

#define TAKE_AT_ONCE 256
#define PREFETCH_SLOTS 16
#define FIRST_CAPACITY 8
/* A longer queue gains nothing while the peer takes data as fast as it is posted. */
#define ENOUGH_QUEUED 256
/* Back pressure for kernels that never wait, until the peer makes progress or is lost. */
#define MAX_QUEUED (1 << 21)

static bool grow(struct mori_flow *flow)
{
	uint64_t capacity = flow->capacity ? 2 * flow->capacity : FIRST_CAPACITY;
	struct mori_proxy_command *commands = calloc(capacity, sizeof(*commands));

	if (!commands)
		return false;
	for (uint64_t n = flow->done; n < flow->taken; n++)
		commands[n & (capacity - 1)] = *mori_command_at(flow, n);
	free(flow->commands);
	flow->commands = commands;
	flow->capacity = capacity;
	return true;
}

static bool is_valid(const struct mori_proxy *proxy, const struct mori_proxy_command *command,
		     bool urgent)
{
	if (urgent && command->op != MORI_RING_SIGNAL)
		return false;
	if (command->op <= MORI_RING_GET)
		return mori_proxy_in_heap(proxy, command->remote, command->bytes) &&
		       mori_proxy_in_heap(proxy, command->local, command->bytes);
	return command->op <= MORI_RING_ATOMIC + MORI_OP_COMPARE_SWAP &&
	       mori_proxy_in_heap(proxy, command->remote, sizeof(uint64_t)) &&
	       command->remote % sizeof(uint64_t) == 0 && command->cell < MORI_CELLS;
}

/* Inlined, since take() would otherwise copy each command through the stack. */
static inline __attribute__((always_inline)) void queue(struct mori_proxy *proxy,
							struct mori_proxy_peer *peer,
							enum mori_flow_kind kind,
							const struct mori_proxy_command *command)
{
	struct mori_flow *flow = &peer->flows[kind];

	if (flow->taken - flow->done == flow->capacity && !grow(flow)) {
		mori_proxy_lose(proxy, peer, "there is no memory for its commands");
		return;
	}
	if (flow->taken == flow->done) {
		peer->progressed |= !mori_rank_set_has(&proxy->busy, peer->rank);
		flow->oldest = command->ticket;
		mori_rank_set_add(&proxy->busy, peer->rank);
		if (kind == MORI_ORDERED)
			mori_rank_set_add(&proxy->ordered, peer->rank);
	}
	/* Otherwise the peer is ready already, or waits for a completion. */
	if (flow->taken == flow->sent)
		mori_rank_set_add(&proxy->ready, peer->rank);
	*mori_command_at(flow, flow->taken++) = *command;
}

void mori_proxy_queue(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
		      enum mori_flow_kind kind, const struct mori_proxy_command *command)
{
	queue(proxy, peer, kind, command);
}

/* False if the command has to stay in the ring for now. */
static bool take(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
		 const struct mori_ring_command *slot, uint64_t tag)
{
	bool urgent = tag & MORI_RING_URGENT;
	struct mori_flow *flow = &peer->flows[urgent ? MORI_URGENT : MORI_ORDERED];
	struct mori_proxy_command command = { .remote = slot->remote,
					      .local = slot->local,
					      .bytes = slot->bytes,
					      .ticket = proxy->taken,
					      .op = tag & MORI_RING_OP_MASK,
					      .cell = tag >> 8 & 0xff };

	if (command.op == MORI_RING_SUSPEND) {
		if (mori_rank_set_has(&proxy->busy, peer->rank))
			mori_rank_set_add(&proxy->suspended, peer->rank);
		return true;
	}
	if (!urgent && mori_rank_set_has(&proxy->suspended, peer->rank)) {
		mori_rank_set_remove(&proxy->suspended, peer->rank);
		peer->progressed = true;
	}
	if (flow->taken - flow->sent >= (peer->sending ? ENOUGH_QUEUED : MAX_QUEUED))
		return false;
	if (!is_valid(proxy, &command, urgent)) {
		mori_proxy_lose(
			proxy, peer,
			"a kernel gave a command that is unknown, misaligned or outside the heap");
		return true;
	}
	if (tag & MORI_RING_TIMED && !urgent) {
		command.expiry = mori_raw_now() + (int64_t)(proxy->config.op_timeout * MORI_SECOND);
		peer->timed_below = flow->taken + 1;
	}
	queue(proxy, peer, urgent ? MORI_URGENT : MORI_ORDERED, &command);
	return true;
}

int mori_proxy_take_commands(struct mori_proxy *proxy)
{
	struct mori_ring_command *commands = proxy->ring->commands;
	int taken;

	for (taken = 0; taken < TAKE_AT_ONCE; taken++, proxy->taken++) {
		const struct mori_ring_command *slot = &commands[proxy->taken % MORI_RING_SLOTS];
		uint64_t tag = __atomic_load_n(&slot->tag, __ATOMIC_ACQUIRE);
		uint32_t rank = tag >> 16 & 0xffff;
		struct mori_proxy_peer *peer;

		if (tag >> 32 != (uint32_t)(proxy->taken + 1))
			break;
		__builtin_prefetch(&commands[(proxy->taken + PREFETCH_SLOTS) % MORI_RING_SLOTS]);
		peer = rank < MORI_MAX_RANKS ? proxy->peers[rank] : NULL;
		if (!peer)
			mori_proxy_lose_all(proxy, "a kernel named a rank that is not connected");
		else if (peer->alive && !take(proxy, peer, slot, tag))
			break;
		else if (!peer->alive && tag & MORI_RING_TIMED)
			mori_rank_set_add_atomic(&proxy->ring->status.dropped, rank);
	}
	if (taken) {
		__atomic_store_n(&proxy->ring->taken, proxy->taken, __ATOMIC_RELEASE);
		proxy->marks_stale = true;
	}
	return taken;
}

bool mori_proxy_ring_is_empty(const struct mori_proxy *proxy, uint64_t *taken)
{
	uint64_t tag;

	*taken = __atomic_load_n(&proxy->ring->taken, __ATOMIC_ACQUIRE);
	tag = __atomic_load_n(&proxy->ring->commands[*taken % MORI_RING_SLOTS].tag,
			      __ATOMIC_RELAXED);
	return (int32_t)((tag >> 32) - (*taken + 1)) < 0;
}

static uint64_t oldest_in_flight(const struct mori_proxy_qp *qp)
{
	uint64_t command = MORI_NO_COMMAND;

	for (uint32_t at = qp->completed; at != qp->posted && command == MORI_NO_COMMAND; at++)
		command = qp->chains[at & qp->chain_mask].command;
	return command;
}

void mori_proxy_retire(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	for (int kind = 0; kind < MORI_FLOWS; kind++) {
		struct mori_flow *flow = &peer->flows[kind];
		uint64_t done = flow->sent;

		if (flow->messages_acked < flow->messages_sent)
			done = flow->message_commands[flow->messages_acked % MORI_PROXY_MESSAGES];
		for (int i = 0; kind == MORI_ORDERED && i < proxy->config.data_qps; i++) {
			uint64_t in_flight = oldest_in_flight(&peer->qps[i]);

			done = MIN(done, in_flight);
		}
		flow->done = done;
		flow->oldest =
			done < flow->taken ? mori_command_at(flow, done)->ticket : MORI_NO_COMMAND;
	}
	if (peer->flows[MORI_ORDERED].oldest != MORI_NO_COMMAND)
		return;
	mori_rank_set_remove(&proxy->ordered, peer->rank);
	if (peer->flows[MORI_URGENT].oldest != MORI_NO_COMMAND)
		return;
	mori_rank_set_remove(&proxy->busy, peer->rank);
	mori_rank_set_remove(&proxy->suspended, peer->rank);
}

bool mori_proxy_is_overdue(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer)
{
	const struct mori_flow *flow = &peer->flows[MORI_ORDERED];

	for (uint64_t n = flow->done; n < peer->timed_below; n++) {
		const struct mori_proxy_command *command = mori_command_at(flow, n);

		/* An abandoned command may have completed after all, which must not fail the next.
		 */
		if (command->expiry)
			return mori_raw_now() >= command->expiry ||
			       command->ticket <
				       __atomic_load_n(&proxy->ring->status.abandoned[peer->rank],
						       __ATOMIC_RELAXED);
	}
	return false;
}

bool mori_proxy_may_land(const struct mori_proxy_peer *peer)
{
	const struct mori_flow *flow = &peer->flows[MORI_ORDERED];
	int64_t expiry = 0;

	for (uint64_t n = MIN(flow->sent + !!peer->begun, peer->timed_below);
	     n > flow->done && !expiry; n--)
		expiry = mori_command_at(flow, n - 1)->expiry;
	return expiry && mori_raw_now() <= expiry + MORI_NET_EXPIRY_GRACE;
}
