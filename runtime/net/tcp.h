/*
 * Shared by the TCP transport's files: tcp.c makes connections, tcp_stream.c implements the
 * protocol, and tcp_bytes.c moves bytes between the socket and memory.
 */
#ifndef MORI_NET_TCP_H
#define MORI_NET_TCP_H

#include <pthread.h>
#include <sys/queue.h>
#include <sys/uio.h>

#include "runtime/base/socket.h"
#include "runtime/net/net.h"

#define MORI_TCP_SECRET_SIZE 16

/* The most reads that a peer may have outstanding. */
#define MORI_TCP_MAX_READS 4096

/* Requests are numbered from 0 in the order of the stream, and are answered in that order. */
enum mori_tcp_frame_kind {
	MORI_TCP_WRITES = 1,	 /* followed by count entries, and then by all their bytes */
	MORI_TCP_READS,		 /* followed by count entries */
	MORI_TCP_READ_RESPONSES, /* followed by the bytes of count reads, from number first on */
	MORI_TCP_ACK,		 /* every request before number first has landed */
	MORI_TCP_ASK_TIME,	 /* asks for an ack, which carries the peer's clock */
};

enum mori_tcp_entry_flags {
	MORI_TCP_SIGNAL = 1,
	MORI_TCP_IMMEDIATE_SHIFT = 8,
};

/* Both are little-endian. */
struct mori_tcp_frame {
	uint32_t kind, count;
	uint64_t first;
	/* A write's expiry on the receiver's raw clock, or 0. In a reply, the sender's clock. */
	uint64_t time;
};

struct mori_tcp_entry {
	uint64_t address, key;
	uint32_t size, flags;
};
static_assert(sizeof(struct mori_tcp_frame) == 24 && sizeof(struct mori_tcp_entry) == 24,
	      "frames are sent as bytes");

/* A frame in transit. The entries precede the payload, so that one readv() places all of it. */
struct mori_tcp_batch {
	struct {
		struct mori_tcp_frame frame;
		struct mori_tcp_entry entries[MORI_NET_MAX_POST];
	} head;
	size_t head_size, size, done; /* size covers the head and the payload */
};

struct mori_tcp_read {
	struct mori_tcp_entry entry;
	uint64_t number;
};

struct mori_tcp_mr {
	struct mori_net_mr base;
	char *start;
	size_t size;
	bool readable;
	struct mori_tcp_mr *next;
};

struct mori_tcp_device {
	struct mori_net_device base;
	int traffic_class;
	pthread_rwlock_t lock; /* held while bytes land, so that deregistering waits for them */
	struct mori_tcp_mr *mrs;
};

struct mori_tcp_qp {
	struct mori_net_qp base;
	LIST_ENTRY(mori_tcp_qp) link;
	TAILQ_ENTRY(mori_tcp_qp) report_link;
	bool has_reports; /* it is in its CQ's list of QPs to report on */
	int fd;		  /* -1 until connected, and once a failure has been noticed */
	int err;
	const char *reason;
	uint8_t secret[MORI_TCP_SECRET_SIZE];
	bool wants_output; /* epoll is watching for room */

	/* A ring of requests. The counts only grow: reported <= acked <= sent <= posted. */
	struct mori_net_wr *ring;
	uint64_t depth, reported, acked, sent, posted;

	struct mori_tcp_batch out, in;
	uint64_t received;
	bool owes_ack;
	struct mori_tcp_read *reads; /* a ring of the peer's reads, allocated at the first */
	uint64_t reads_answered, reads_asked;

	/* A ring of immediates. The counts only grow: taken <= arrived <= receives. */
	uint32_t *immediates;
	uint64_t receive_depth, receive_id, immediates_taken, immediates_arrived, receives;

	/* At clock_read_at, the peer's raw clock was at least clock_offset ahead. */
	int64_t clock_offset, clock_read_at;
	bool clock_asked;

	/* Buffers for GPU memory, allocated on first use. */
	char *stage; /* unless the CQ has one */
	char *unsent;
	size_t unsent_start, unsent_end;
};

/* The SGEs that are left of a batch: its head, which may be empty, and its payload. */
struct mori_tcp_sg_list {
	struct iovec vectors[1 + MORI_NET_MAX_POST];
	struct mori_gpu *gpus[1 + MORI_NET_MAX_POST];
	int count;
	bool on_gpu; /* at least one SGE is in GPU memory */
};

/* tcp_bytes.c. Each returns the bytes moved: 0 if the socket is not ready or the QP has failed. */
size_t mori_tcp_send(struct mori_tcp_qp *qp, struct mori_tcp_sg_list *sg);
/* @expiry is on the local raw clock, or 0. */
size_t mori_tcp_receive(struct mori_tcp_qp *qp, struct mori_tcp_sg_list *sg, int64_t expiry);

/** mori_tcp_stream_hello() - make @secret the first thing to be sent */
void mori_tcp_stream_hello(struct mori_tcp_qp *qp, const uint8_t *secret);

/** mori_tcp_stream_send() - send what the socket takes; returns whether more is waiting */
bool mori_tcp_stream_send(struct mori_tcp_qp *qp);
void mori_tcp_stream_receive(struct mori_tcp_qp *qp);
void mori_tcp_stream_fail(struct mori_tcp_qp *qp, int err, const char *reason);

#endif
