/*
 * The proxy's state, shared by the files of this folder.
 *
 * Each peer has its own command queues, window and completion count, so no peer blocks another.
 * Puts and gets are RDMA writes and reads, spread over the peer's data QPs. Everything else is a
 * control message: a write with immediate into the peer's host memory, on every QP that has carried
 * data since the last message. The immediate's completion proves that the QP's data has landed,
 * which placement order does not. The peer's proxy applies the message and sends an ack. Acks and
 * urgent messages use a separate control QP. No RDMA atomic is needed.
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

#define MORI_PROXY_MESSAGES 64 /* unacked control messages of one flow */
#define MORI_PROXY_DEPTH 512   /* of a QP */
#define MORI_PROXY_MAX_QPS (MORI_PROXY_MAX_DATA_QPS + 1)
#define MORI_NO_COMMAND UINT64_MAX

enum mori_flow_kind {
	MORI_ORDERED,
	MORI_URGENT,
	MORI_FLOWS
};

struct mori_control_message {
	uint64_t word, value, expected, op;
};

/* For one peer, in registered memory. Message n, and the ack of n messages, have slot n % 64. */
struct mori_message_buffer {
	struct mori_message_slots {
		struct mori_control_message messages[MORI_FLOWS][MORI_PROXY_MESSAGES];
		uint64_t acks[MORI_FLOWS][MORI_PROXY_MESSAGES]; /* the latest atomic's old value */
	} in, out;
};

/* A copy of a ring's command, which a kernel cannot change once it has been checked. */
struct mori_proxy_command {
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

/* A peer's ordered or urgent traffic. The counts only grow. */
struct mori_flow {
	/* A ring that doubles when it is full: done <= sent <= taken. */
	struct mori_proxy_command *commands;
	uint64_t capacity, done, sent, taken;
	uint64_t messages_sent, messages_acked;
	uint64_t message_commands[MORI_PROXY_MESSAGES];

	uint64_t messages_read, acks_sent; /* of messages from the peer */
	struct {
		uint8_t arrived, expected;
	} copies[MORI_PROXY_MESSAGES];
};

/* Work requests that were posted together. Only the last is signaled. */
struct mori_wr_chain {
	uint64_t command; /* the first, if it is a put or a get */
	uint32_t bytes;
	uint16_t requests;
	bool reads;
	int64_t posted_at; /* 0 unless it is traced */
};

struct mori_proxy_qp {
	struct mori_net_qp *net_qp;
	int room;
	int unsignaled; /* since the last chain; the next chain frees their slots */
	uint32_t posted, completed;
	struct mori_wr_chain chains[MORI_PROXY_DEPTH];
};

struct mori_proxy_peer {
	int rank;
	uint64_t heap, mr_size, *rkeys;
	uint64_t msg_buffer_address, msg_buffer_rkey; /* of the peer's buffer for this rank */
	struct mori_message_buffer *msg_buffer;
	struct mori_proxy_qp *qps; /* the data QPs, and then the control QP */
	int turn;
	uint32_t used_qps; /* since the last ordered message */

	struct mori_flow flows[MORI_FLOWS];
	uint64_t begun; /* bytes of the next command that have been posted */
	uint64_t bytes_in_flight;
	uint64_t timed_below; /* no later command is timed */
	int reply_cell;	      /* of the outstanding atomic, or -1 */
	uint64_t reply_message;
	uint64_t old_value; /* the result of the peer's latest atomic */

	bool sending;	 /* data was posted at its last turn */
	bool progressed; /* progress since progress_at */
	int64_t progress_at;
	const char *cause; /* static text, once the peer is marked as dying */
};

struct mori_proxy {
	struct mori_proxy_config config;
	struct mori_ring *ring;
	uint64_t taken, first_ticket;
	/* A bit for each peer. */
	uint64_t alive, busy, suspended, late, closed;
	uint64_t has_messages, needs_ack, dying;
	int send_turn, read_turn; /* the peers that were served last */
	uint64_t slowest;
	uint64_t window_bytes;
	int max_unsignaled;
	bool unflushed_reads;

	struct mori_net_mr_set heap_mrs;
	struct mori_net_cq *cq;
	struct mori_message_buffer *msg_buffers;
	size_t msg_buffer_bytes;
	struct mori_net_mr *msg_mr;
	/* How the proxy accesses its own heap. Each is empty where it is not needed. */
	struct mori_net_mr_set strict_mrs; /* of the heap from strict_offset on */
	uint64_t strict_offset;
	struct mori_loopback *loopback;
	struct mori_task_queue *tasks;
	struct mori_proxy_peer peers[64];

	pthread_t thread;
	bool running;
	/* Other threads read or write these, with atomics. */
	bool stop;
	uint64_t dead;
	int64_t stall_limit; /* a peer that makes no progress for this long is lost */
	/* Like the ring's done and slowest, but with suspended peers. */
	uint64_t drained, undrained;
	struct mori_proxy_counts counts;
	char first_loss[256]; /* written before the ring's lost bits */
};

#define mori_each_bit(bit, mask)                                                                   \
	for (uint64_t mori_left = (mask), bit;                                                     \
	     mori_left && ((bit) = __builtin_ctzll(mori_left), true); mori_left &= mori_left - 1)

/* The next set bit of @mask after bit @last, wrapping around. @mask is not 0. */
static inline int mori_next_bit(uint64_t mask, int last)
{
	uint64_t later = mask & ~UINT64_C(1) << last;

	return __builtin_ctzll(later ? later : mask);
}

/* proxy.c: the thread. */
int mori_proxy_start(struct mori_proxy *proxy);
void mori_proxy_stop(struct mori_proxy *proxy);
/** mori_proxy_lose() - drop all queued and future commands to @peers, and tell the kernels */
void mori_proxy_lose(struct mori_proxy *proxy, uint64_t peers, const char *why);
/** mori_proxy_lose_soon() - the same, after applying the messages that the peer has already sent */
void mori_proxy_lose_soon(struct mori_proxy *proxy, struct mori_proxy_peer *peer, const char *why);

/* commands.c */
/** mori_proxy_take_commands() - from the ring to the peers' queues; returns how many */
int mori_proxy_take_commands(struct mori_proxy *proxy);
/** mori_proxy_oldest() - the ticket of the peer's first unfinished command, or MORI_NO_COMMAND */
uint64_t mori_proxy_oldest(const struct mori_proxy *proxy, struct mori_proxy_peer *peer);
/** mori_proxy_is_overdue() - whether a timed command is past its deadline; sending then stops */
bool mori_proxy_is_overdue(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer);
/** mori_proxy_may_land() - whether a timed command is in flight and has not expired */
bool mori_proxy_may_land(const struct mori_proxy_peer *peer);

static inline struct mori_proxy_command *mori_command_at(const struct mori_flow *flow,
							 uint64_t number)
{
	return &flow->commands[number & (flow->capacity - 1)];
}

/* send.c. Each returns how much work it did. */
int mori_proxy_send(struct mori_proxy *proxy, struct mori_proxy_peer *peer);
int mori_proxy_poll_cq(struct mori_proxy *proxy);
/** mori_proxy_post() - post a chain on a QP that has room; false if the peer is lost */
bool mori_proxy_post(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int qp,
		     struct mori_net_wr *wrs, struct mori_wr_chain chain);
int mori_proxy_post_recv(struct mori_proxy_peer *peer, int qp, int count);

/* messages.c */
/** mori_proxy_send_message() - send the flow's next command as a message; false if it must wait */
bool mori_proxy_send_message(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			     enum mori_flow_kind kind);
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
/** mori_own_heap_atomic() - apply a message's atomic, after the earlier stores */
int mori_own_heap_atomic(struct mori_proxy *proxy, const struct mori_control_message *message,
			 uint64_t *old);

/* The start time for mori_proxy_trace(); 0 if tracing is off. */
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
