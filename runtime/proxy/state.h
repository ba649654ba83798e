/*
 * The proxy, as the files here share it.
 *
 * Each peer has its own queues of commands, window and count of completions, so none waits for
 * another. Puts and gets are RDMA writes and reads, dealt to the peer's lanes in turn. All else is
 * a control message: a write with an immediate into the peer's host memory, on every lane that has
 * carried data since the last. The immediate's completion says that the lane's data has landed,
 * which the order of placement would not. The peer's proxy does what the message says, and sends an
 * ack. Acks and urgent messages have a QP of their own. No RDMA atomic is needed.
 */
#ifndef MORI_PROXY_STATE_H
#define MORI_PROXY_STATE_H

#include <pthread.h>

#include "runtime/base/clock.h"
#include "runtime/net/loopback.h"
#include "runtime/net/mr_set.h"
#include "runtime/proxy/proxy.h"
#include "runtime/proxy/tasks.h"
#include "runtime/trace/trace.h"

#define MORI_PROXY_MESSAGES 64 /* of one class, that a peer may leave without an ack */
#define MORI_PROXY_DEPTH 512   /* of a lane */
#define MORI_PROXY_MOST_QPS (MORI_PROXY_MOST_LANES + 1)
#define MORI_NO_COMMAND UINT64_MAX

enum mori_class {
	MORI_ORDERED,
	MORI_URGENT,
	MORI_CLASSES
};

struct mori_message {
	uint64_t word, value, expected, op;
};

/* For one peer, in registered memory. Message n, and the ack of n messages, have slot n % 64. */
struct mori_mailbox {
	struct mori_slots {
		struct mori_message messages[MORI_CLASSES][MORI_PROXY_MESSAGES];
		uint64_t acks[MORI_CLASSES]
			     [MORI_PROXY_MESSAGES]; /* the latest atomic's old value */
	} in, out;
};

/* A copy of a ring's command, which a kernel cannot change once it has been checked. */
struct mori_command {
	uint64_t remote;
	union {
		uint64_t local, value;
	};
	union {
		uint64_t bytes, expected;
	};
	uint64_t ticket;
	int64_t expiry; /* on the raw clock; 0 unless it is timed */
	uint32_t op, cell;
};

/* One class of a peer's traffic. The counts only grow. */
struct mori_flow {
	/* A ring that doubles when it is full: done <= sent <= taken. */
	struct mori_command *commands;
	uint64_t capacity, done, sent, taken;
	uint64_t messages_sent, messages_acked;
	uint64_t message_commands[MORI_PROXY_MESSAGES];

	uint64_t messages_read, acks_sent; /* of the peer's */
	struct {
		uint8_t arrived, expected;
	} copies[MORI_PROXY_MESSAGES];
};

/* Requests that were posted together. Only the last reports its completion. */
struct mori_chain {
	uint64_t command; /* the first, if it is a put or a get */
	uint32_t bytes;
	uint16_t requests;
	bool reads;
	int64_t posted_at; /* 0 unless it is traced */
};

struct mori_lane {
	struct mori_net_qp *queue;
	int room;
	int unsignalled; /* messages since the last chain; the next one frees their room */
	uint32_t posted, completed;
	struct mori_chain chains[MORI_PROXY_DEPTH];
};

struct mori_proxy_peer {
	int rank;
	uint64_t heap, mr_size, *keys;
	uint64_t mailbox_address, mailbox_key; /* of its mailbox for this rank */
	struct mori_mailbox *mailbox;
	struct mori_lane *lanes; /* those for data, and then the one for control */
	int turn;
	uint32_t used_lanes; /* since the last ordered message */

	struct mori_flow flows[MORI_CLASSES];
	uint64_t begun; /* bytes of the next command that have been posted */
	uint64_t flying_bytes;
	uint64_t timed_below; /* no later command is timed */
	int reply_cell;	      /* of the one atomic under way, or -1 */
	uint64_t reply_message;
	uint64_t old_value; /* of its latest atomic here */

	bool sending; /* it took data at its last turn */
	bool moved;   /* since moved_at */
	int64_t moved_at;
	const char *cause; /* static text, while it is dying */
};

struct mori_proxy {
	struct mori_proxy_config config;
	struct mori_ring *ring;
	uint64_t taken, first_ticket;
	/* A bit for each peer. */
	uint64_t alive, busy, suspended, late;
	uint64_t has_messages, needs_ack, dying;
	int send_turn, read_turn; /* the peers that were served last */
	uint64_t slowest;
	uint64_t window_bytes;
	int most_unsignalled;
	bool unflushed_reads;

	struct mori_net_mr_set span;
	struct mori_net_cq *cq;
	struct mori_mailbox *mailboxes;
	size_t mailbox_bytes;
	struct mori_net_mr *mail_mr;
	/* How the proxy gets at its own heap; each is empty where it is not needed. */
	struct mori_net_mr_set strict_span; /* of the heap from strict_offset on */
	uint64_t strict_offset;
	struct mori_loopback *loopback;
	struct mori_task_queue *tasks;
	struct mori_proxy_peer peers[MORI_MAX_RANKS];

	pthread_t thread;
	bool running;
	/* Other threads read or write these, with atomics. */
	bool stop;
	uint64_t dead;
	int64_t stall_limit;	     /* a peer whose work stands still for this long is lost */
	uint64_t drained, undrained; /* as the ring's done and slowest, but suspended peers count */
	struct mori_proxy_counts counts;
	char first_loss[256]; /* set before the ring's lost is */
};

#define mori_each_bit(bit, mask)                                                                   \
	for (uint64_t mori_left = (mask), bit;                                                     \
	     mori_left && ((bit) = __builtin_ctzll(mori_left), true); mori_left &= mori_left - 1)

/* The bit of @mask, which has some, that comes next after bit @last, going round. */
static inline int mori_next_bit(uint64_t mask, int last)
{
	uint64_t later = mask & ~UINT64_C(1) << last;

	return __builtin_ctzll(later ? later : mask);
}

/* proxy.c: the thread. */
int mori_proxy_start(struct mori_proxy *proxy);
void mori_proxy_stop(struct mori_proxy *proxy);
/** mori_proxy_lose() - drop all that is and will be asked of @peers, and let kernels see it */
void mori_proxy_lose(struct mori_proxy *proxy, uint64_t peers, const char *why);
/** mori_proxy_lose_soon() - the same, once the messages that have come from it have been done */
void mori_proxy_lose_soon(struct mori_proxy *proxy, struct mori_proxy_peer *peer, const char *why);

/* commands.c */
/** mori_proxy_take_commands() - from the ring to the peers' queues; returns how many */
int mori_proxy_take_commands(struct mori_proxy *proxy);
/** mori_proxy_oldest() - the ticket of the peer's first command that is not done, if there is one
 */
uint64_t mori_proxy_oldest(const struct mori_proxy *proxy, struct mori_proxy_peer *peer);
/** mori_proxy_is_overdue() - whether a timed command has missed its deadline; no more is sent then
 */
bool mori_proxy_is_overdue(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer);
/** mori_proxy_may_land() - whether a timed command has been sent, and the peer would still take it
 */
bool mori_proxy_may_land(const struct mori_proxy_peer *peer);

static inline struct mori_command *mori_command_at(const struct mori_flow *flow, uint64_t number)
{
	return &flow->commands[number & (flow->capacity - 1)];
}

/* send.c. Each returns how much it did. */
int mori_proxy_send(struct mori_proxy *proxy, struct mori_proxy_peer *peer);
int mori_proxy_reap(struct mori_proxy *proxy);
/** mori_proxy_post() - a chain on one of the peer's lanes, which has room; false if it is lost */
bool mori_proxy_post(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int lane,
		     struct mori_net_wr *wrs, struct mori_chain chain);
int mori_proxy_post_receives(struct mori_proxy_peer *peer, int lane, int count);

/* messages.c */
/** mori_proxy_send_message() - the flow's next command; false if it must wait */
bool mori_proxy_send_message(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			     enum mori_class kind);
void mori_proxy_take_immediate(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			       uint32_t immediate);
int mori_proxy_read_messages(struct mori_proxy *proxy);

/* own_heap.c. Each returns 0 or a logged error. */
int mori_own_heap_open(struct mori_proxy *proxy);
void mori_own_heap_close(struct mori_proxy *proxy);
/** mori_own_heap_flush() - make all that the NIC has written visible to running kernels */
int mori_own_heap_flush(struct mori_proxy *proxy);
/** mori_own_heap_store() - set a word, at the latest in mori_own_heap_finish() */
int mori_own_heap_store(struct mori_proxy *proxy, uint64_t offset, uint64_t value);
int mori_own_heap_finish(struct mori_proxy *proxy);
/** mori_own_heap_atomic() - do a message's enum mori_op, after the stores so far */
int mori_own_heap_atomic(struct mori_proxy *proxy, const struct mori_message *message,
			 uint64_t *old);

/* When something starts, for mori_proxy_trace(); 0 if tracing is off. */
static inline int64_t mori_proxy_stamp(const struct mori_proxy *proxy)
{
	return mori_trace_active(proxy->config.trace) ? mori_now() : 0;
}

static inline void mori_proxy_trace(const struct mori_proxy *proxy, enum mori_trace_slot slot,
				    int64_t stamp, int peer, uint64_t amount)
{
	if (stamp)
		mori_trace_span(mori_trace_active(proxy->config.trace), slot, stamp, peer, amount);
}

static inline bool mori_proxy_in_heap(const struct mori_proxy *proxy, uint64_t offset,
				      uint64_t bytes)
{
	return offset <= proxy->config.heap_bytes && bytes <= proxy->config.heap_bytes - offset;
}

#endif
