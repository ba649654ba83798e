/*
 * The proxy, as the files here share it.
 *
 * Puts and gets are RDMA writes and reads, dealt to a peer's lanes in turn. All else is a letter:
 * a small write into a mailbox in the peer's host memory, behind the data on every lane that has
 * carried any. The peer's proxy does what it says, and writes back a receipt. So no RDMA atomic
 * and no receive queue is needed.
 */
#ifndef MORI_PROXY_STATE_H
#define MORI_PROXY_STATE_H

#include <pthread.h>

#include "runtime/base/clock.h"
#include "runtime/net/span.h"
#include "runtime/proxy/proxy.h"
#include "runtime/trace/trace.h"

#define MORI_PROXY_LETTERS 64 /* that a peer may leave unanswered */
#define MORI_PROXY_DEPTH 512  /* of a lane */
#define MORI_PROXY_BATCH 32   /* letters that share a flush */
#define MORI_NO_TICKET UINT64_MAX

/* The seal holds a digest of the rest, so that a letter that has half arrived is not read. */
struct mori_letter {
	uint64_t word, value, expected;
	uint64_t seal; /* the digest, 16 bits of its number, the lanes that carry a copy, the op */
};

/* For one peer, in registered memory. A receipt's word counts letters; its value is an old value.
 */
struct mori_mailbox {
	struct mori_letter in[MORI_PROXY_MOST_LANES][MORI_PROXY_LETTERS];
	struct mori_letter receipt_in, padding;
	struct mori_letter out[MORI_PROXY_LETTERS];
	struct mori_letter receipt_out, more_padding;
};

/* Requests that were posted together. Only the last reports its completion. */
struct mori_chain {
	uint64_t ticket; /* of the first, if it is a put or a get */
	uint32_t bytes;
	uint16_t requests;
	bool reads, receipt;
	int64_t posted_at; /* 0 unless it is traced */
};

struct mori_lane {
	struct mori_net_queue *queue;
	int room;
	uint32_t posted, completed;
	struct mori_chain chains[MORI_PROXY_DEPTH];
};

struct mori_proxy_peer {
	int rank;
	uint64_t heap, part_bytes, *keys;
	uint64_t mailbox_address, mailbox_key; /* of its mailbox for this rank */
	struct mori_mailbox *mailbox;
	struct mori_lane *lanes;
	int turn;
	uint32_t used_lanes; /* since the last letter */

	uint64_t first, last; /* tickets of its commands that wait in the ring */
	uint64_t begun;	      /* bytes of the first that have been posted */
	uint64_t letters_sent, letters_answered;
	uint64_t letter_tickets[MORI_PROXY_LETTERS];
	int reply_cell; /* of the one atomic under way, or -1 */
	uint64_t reply_letter;

	uint64_t letters_read, letters_receipted, old_value;
	bool receipt_in_flight;
	bool moved; /* since moved_at */
	int64_t moved_at;
};

/* How the proxy gets at its own heap. */
struct mori_landing {
	struct mori_net_cq *cq;
	struct mori_net_queue *ends[2]; /* connected to each other; NULL without RDMA */
	uint64_t *words;		/* registered: one for each flag of a batch, and one more */
	struct mori_net_write writes[MORI_PROXY_BATCH];
	int count, depth;
};

struct mori_proxy {
	struct mori_proxy_config config;
	struct mori_ring *ring;
	uint64_t *next; /* for each slot: the ticket of the same peer's next command */
	uint64_t taken, first_ticket;
	uint64_t alive, busy; /* a bit for each peer */
	int turn;	      /* the peer that is served first */
	uint64_t window_bytes, flying_bytes;
	bool unflushed_reads;

	struct mori_net_span span;
	struct mori_net_cq *cq;
	char *stage; /* pinned; only for a GPU's heap without RDMA */
	struct mori_mailbox *mailboxes;
	size_t mailbox_bytes;
	struct mori_net_region *mail_region;
	struct mori_landing landing;
	struct mori_proxy_peer peers[MORI_MAX_RANKS];

	pthread_t thread;
	bool running;
	/* Other threads read or write these, with atomics. */
	bool stop;
	struct mori_proxy_counts counts;
	char first_loss[256]; /* set before the ring's lost is */
};

#define mori_each_bit(bit, mask)                                                                   \
	for (uint64_t mori_left = (mask), bit;                                                     \
	     mori_left && ((bit) = __builtin_ctzll(mori_left), true); mori_left &= mori_left - 1)

/* proxy.c: the thread. */
int mori_proxy_start(struct mori_proxy *proxy);
void mori_proxy_stop(struct mori_proxy *proxy);
/** mori_proxy_lose() - drop all that is and will be asked of @peers, and let kernels see it */
void mori_proxy_lose(struct mori_proxy *proxy, uint64_t peers, const char *why);

/* send.c. Each returns how much it did. */
int mori_proxy_take_commands(struct mori_proxy *proxy);
int mori_proxy_send(struct mori_proxy *proxy, struct mori_proxy_peer *peer);
int mori_proxy_reap(struct mori_proxy *proxy);
/** mori_proxy_post() - a chain on one of the peer's lanes, which has room; false if it is lost */
bool mori_proxy_post(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int lane,
		     struct mori_net_write *writes, struct mori_chain chain);
/** mori_proxy_oldest() - the peer's first command that is not done, or MORI_NO_TICKET */
uint64_t mori_proxy_oldest(const struct mori_proxy *proxy, const struct mori_proxy_peer *peer);

/* mail.c */
/** mori_proxy_write_letter() - false if it must wait */
bool mori_proxy_write_letter(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			     const struct mori_ring_command *command);
int mori_proxy_read_receipt(struct mori_proxy *proxy, struct mori_proxy_peer *peer);
int mori_proxy_read_letters(struct mori_proxy *proxy);

/* landing.c. Each returns 0 or a logged error. */
int mori_landing_open(struct mori_proxy *proxy);
void mori_landing_close(struct mori_proxy *proxy);
/** mori_landing_flush() - make all that the NIC has written visible to running kernels */
int mori_landing_flush(struct mori_proxy *proxy);
/** mori_landing_set() - store a word of the heap, at the latest in mori_landing_settle() */
int mori_landing_set(struct mori_proxy *proxy, uint64_t offset, uint64_t value);
int mori_landing_settle(struct mori_proxy *proxy);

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
