/*
 * The proxy's state, shared by the files of this folder.
 *
 * Each peer has its own command queues, window and completion count, so no peer blocks another.
 * Puts and gets are RDMA writes and reads, spread over the peer's data QPs. Everything else is a
 * control message: a write with immediate into the peer's host memory, on every QP that has carried
 * data since the last message. The immediate's completion proves that the QP's data has landed,
 * which placement order does not. The peer's proxy applies the message and sends an ack. Acks and
 * urgent messages use a separate control QP. No RDMA atomic is needed.
 *
 * A turn of the loop visits only the peers for which something has happened.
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

#define MORI_PROXY_MESSAGES 64 /* the most unacked control messages of one flow */
#define MORI_PROXY_BATCH 32    /* messages that share a flush */
#define MORI_NO_COMMAND UINT64_MAX

enum mori_flow_kind {
	MORI_ORDERED,
	MORI_URGENT,
	MORI_FLOWS
};

struct mori_control_message {
	uint64_t word, value, expected, op;
};

/* For one peer, in registered memory. Message n, and the ack of n ordered ones, use slot n % 64. */
struct mori_message_buffer {
	struct mori_message_slots {
		struct mori_control_message messages[MORI_FLOWS][MORI_PROXY_MESSAGES];
		uint64_t acks[MORI_PROXY_MESSAGES]; /* the latest atomic's old value */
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
	uint64_t oldest; /* the ticket of command number done, or MORI_NO_COMMAND */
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
	uint32_t posted, completed, chain_mask;
	struct mori_wr_chain *chains; /* a ring */
};

struct mori_proxy_peer {
	int rank;
	bool alive;
	uint32_t generation;	 /* tells this process's completions from its predecessors' */
	uint32_t message_window; /* the lower of the two ranks' */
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
	char loss[256];	   /* why it is lost */
};

/* Messages that have been read, and whose flush is in flight. No ack is sent meanwhile. */
struct mori_message_batch {
	struct mori_delivery {
		struct mori_proxy_peer *peer;
		struct mori_control_message message;
		enum mori_flow_kind kind;
	} deliveries[MORI_PROXY_BATCH];
	int count, delivered;
	int64_t stamp;
};

/* The sizes of the queues, which shrink as the peers grow in number. */
struct mori_proxy_sizes {
	int qp_depth, cq_depth;
	int message_window;
};

struct mori_proxy {
	struct mori_proxy_config config;
	struct mori_ring *ring;
	uint64_t taken;
	struct mori_proxy_sizes sizes;
	struct mori_rank_set busy;	/* peers with unfinished commands */
	struct mori_rank_set ordered;	/* busy peers with unfinished ordered commands */
	struct mori_rank_set suspended; /* busy peers that have no deadline */
	struct mori_rank_set ready;	/* busy peers that the next turn must visit */
	struct mori_rank_set has_messages, dying;
	struct mori_rank_set needs_ack, ack_can_wait;
	bool marks_stale;	  /* done and the like must be worked out again */
	int sharers;		  /* of the window */
	int send_turn, read_turn; /* the peers that were served last */
	uint64_t slowest;
	uint64_t window_bytes;
	int max_unsignaled;
	bool unflushed_reads;
	struct mori_message_batch batch;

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
	struct mori_proxy_peer *peers[MORI_MAX_RANKS]; /* NULL unless connected */

	pthread_t thread;
	bool running;
	int doorbell; /* an eventfd that wakes the thread, or -1 if it must poll */
	int64_t worked_at, inspected_at;
	/* Other threads read or write these, with atomics. */
	bool stop;
	struct mori_rank_set dead;
	int64_t stall_limit;	     /* a peer that makes no progress for this long is lost */
	uint64_t delivered;	     /* like the ring's done, but with urgent commands */
	uint64_t drained, undrained; /* like delivered and slowest, but with suspended peers */
	struct mori_proxy_counts counts;
	const struct mori_proxy_peer *first_lost;
};

/* The next rank of @set after @last, wrapping around; MORI_MAX_RANKS if the set is empty. */
static inline uint32_t mori_rank_after(const struct mori_rank_set *set, uint32_t last)
{
	uint32_t rank = mori_rank_set_next(set, last + 1);

	return rank < MORI_MAX_RANKS ? rank : mori_rank_set_next(set, 0);
}

static inline bool mori_rank_set_is_empty(const struct mori_rank_set *set)
{
	uint64_t any = 0;

	for (int i = 0; i < MORI_RANK_SET_WORDS; i++)
		any |= set->words[i];
	return !any;
}

static inline int mori_proxy_qps(const struct mori_proxy_config *config)
{
	return config->data_qps + 1;
}

/* The control QP takes urgent messages, and the acks of both flows. */
static inline int mori_proxy_receives(const struct mori_proxy_config *config, int message_window,
				      int qp)
{
	return message_window * (qp < config->data_qps ? 1 : 1 + MORI_FLOWS);
}

/** mori_proxy_plan() - size the queues; refuses what the NIC, process or machine cannot hold */
int mori_proxy_plan(const struct mori_proxy_config *config, struct mori_proxy_sizes *sizes);

/* proxy.c: the thread. */
int mori_proxy_start(struct mori_proxy *proxy);
void mori_proxy_stop(struct mori_proxy *proxy);
/** mori_proxy_turn() - one turn of the thread's loop, for a caller that has stopped the thread */
void mori_proxy_turn(struct mori_proxy *proxy);

/* peers.c */
/** mori_proxy_open_peer() - create fresh QPs and state for @rank; a former peer must be lost */
int mori_proxy_open_peer(struct mori_proxy *proxy, int rank,
			 struct mori_message_buffer *msg_buffer);
void mori_proxy_free_peer(struct mori_proxy *proxy, int rank);
/** mori_proxy_lose() - drop all queued and future commands to @peer, and tell the kernels */
void mori_proxy_lose(struct mori_proxy *proxy, struct mori_proxy_peer *peer, const char *why);
void mori_proxy_lose_all(struct mori_proxy *proxy, const char *why);
/** mori_proxy_lose_soon() - the same, after applying the messages that the peer has already sent */
void mori_proxy_lose_soon(struct mori_proxy *proxy, struct mori_proxy_peer *peer, const char *why);

/* commands.c */
/** mori_proxy_take_commands() - from the ring to the peers' queues; returns how many */
int mori_proxy_take_commands(struct mori_proxy *proxy);
/** mori_proxy_ring_is_empty() - whether every command so far has been taken; for any thread */
bool mori_proxy_ring_is_empty(const struct mori_proxy *proxy, uint64_t *taken);
/** mori_proxy_queue() - add a valid command to a flow; the peer is lost if there is no memory */
void mori_proxy_queue(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
		      enum mori_flow_kind kind, const struct mori_proxy_command *command);
/** mori_proxy_retire() - forget the peer's finished commands */
void mori_proxy_retire(struct mori_proxy *proxy, struct mori_proxy_peer *peer);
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
/** mori_proxy_finish_messages() - wait until the messages that were read are applied, and ack */
void mori_proxy_finish_messages(struct mori_proxy *proxy);
/** mori_proxy_hurry_acks() - have the next turn send the acks that were put off */
void mori_proxy_hurry_acks(struct mori_proxy *proxy);

/* own_heap.c. Each returns 0 or a logged error. */
int mori_own_heap_open(struct mori_proxy *proxy);
void mori_own_heap_close(struct mori_proxy *proxy);
/** mori_own_heap_flush() - make all that the NIC has written visible to running kernels */
int mori_own_heap_flush(struct mori_proxy *proxy);
/** mori_own_heap_add_flush() - the same, at the latest in mori_own_heap_finish() */
int mori_own_heap_add_flush(struct mori_proxy *proxy);
/** mori_own_heap_nic_stores() - whether the NIC does the stores, which then follow an added flush
 */
bool mori_own_heap_nic_stores(const struct mori_proxy *proxy);
/** mori_own_heap_post() - give the NIC its flushes and stores; a poll is -EAGAIN until they land */
int mori_own_heap_post(struct mori_proxy *proxy);
int mori_own_heap_poll(struct mori_proxy *proxy);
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
