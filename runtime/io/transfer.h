/* A transfer, which its submitter knows as a status, and the three ways to move its bytes. */
#ifndef MORI_IO_TRANSFER_H
#define MORI_IO_TRANSFER_H

#include "runtime/io/engine.h"

struct mori_io_peer;

/* A position in a transfer's ranges. */
struct mori_io_cursor {
	size_t range;
	uint64_t offset;
};

struct mori_io_status {
	struct mori_io_engine *engine;
	TAILQ_ENTRY(mori_io_status) in_engine; /* active, ended or spare */
	TAILQ_ENTRY(mori_io_status) in_queue;
	struct mori_io_transfers *queue; /* the queue that the transfer is in, or NULL */
	struct mori_io_route *route;	 /* NULL once its bytes no longer move */

	const struct mori_io_range *ranges;
	struct mori_io_range *storage; /* stays for the next transfer that uses this status */
	size_t count, capacity;
	bool read, notify;
	uint64_t id;
	int64_t started;
	_Atomic int64_t deadline; /* a host copy reads it without the lock */
	bool own_deadline;	  /* from the request, so no wait extends it */
	int64_t expiry; /* of its writes over TCP, on the raw clock; 0 until it is needed */
	uint64_t bytes; /* 0 until mori_io_bytes() adds them up */
	bool traced;

	struct mori_io_cursor next; /* everything before this has been sent */
	uint32_t in_flight;	    /* requests, or launches on a GPU */
	int blamed;		    /* how often a path failed on one of its requests */
	bool copying;		    /* through the local backend, which cannot be interrupted */
	bool released;
	uint32_t written_rails;	  /* the target's */
	uint32_t unflushed_rails; /* this engine's, which have read into its GPU */
	bool flushing;

	/*
	 * Writes that were in flight when their path closed may still land. They cannot once the
	 * target has acked CLOSE number fence, or once the raw clock has reached fenced_at.
	 */
	uint64_t fence;
	int64_t fenced_at;     /* 0 if there were none */
	uint64_t notification; /* the notification's number on the connection */

	atomic_bool overdue; /* past its deadline, in a copy that cannot be stopped */
	atomic_int err;	     /* the first failure */
	atomic_int result;   /* -EINPROGRESS until the result is final */
	char message[2 * MORI_IO_TEXT_SIZE];
	char fallback[2 * MORI_IO_TEXT_SIZE]; /* why it did not take the fastest way; or "" */
};

static inline bool mori_io_all_sent(const struct mori_io_status *transfer)
{
	return transfer->next.range == transfer->count;
}

/* What is left of the present range, up to @limit bytes. */
static inline struct mori_io_range mori_io_peek(const struct mori_io_status *transfer,
						uint64_t limit)
{
	const struct mori_io_range *range = &transfer->ranges[transfer->next.range];
	uint64_t offset = transfer->next.offset;

	return (struct mori_io_range){ range->local_offset + offset, range->remote_offset + offset,
				       MIN(range->size - offset, limit) };
}

static inline void mori_io_advance(struct mori_io_status *transfer, uint64_t size)
{
	transfer->next.offset += size;
	if (transfer->next.offset == transfer->ranges[transfer->next.range].size)
		transfer->next = (struct mori_io_cursor){ transfer->next.range + 1 };
}

static inline void mori_io_enqueue(struct mori_io_transfers *queue, struct mori_io_status *transfer)
{
	TAILQ_INSERT_TAIL(queue, transfer, in_queue);
	transfer->queue = queue;
}

static inline void mori_io_dequeue(struct mori_io_status *transfer)
{
	if (transfer->queue)
		TAILQ_REMOVE(transfer->queue, transfer, in_queue);
	transfer->queue = NULL;
}

static inline uint64_t mori_io_bytes(struct mori_io_status *transfer)
{
	uint64_t bytes = 0;

	for (size_t i = 0; !transfer->bytes && i < transfer->count; i++)
		bytes += transfer->ranges[i].size;
	return transfer->bytes += bytes;
}

enum mori_io_mover {
	MORI_IO_BY_NETWORK,
	MORI_IO_BY_CPU,
	MORI_IO_BY_GPU,
};

/*
 * ranges.c. mori_io_ranges_take() checks and merges a request's ranges, and needs no lock. For a
 * GPU it may borrow them, so that the copy starts sooner; mori_io_ranges_keep() then copies them.
 */
int mori_io_ranges_take(struct mori_io_status *transfer, const struct mori_io_request *request,
			uint64_t local_size, uint64_t remote_size, enum mori_io_mover mover);
void mori_io_ranges_keep(struct mori_io_status *transfer);

/* overlap.c, for checked ranges of two memories in one address space. It needs no lock. */
int mori_io_overlap_check(const struct mori_io_request *request, uint64_t local_address,
			  uint64_t remote_address);

/* transfer.c */
/* Hands the transfer to the backend of its route, which must be ready. */
void mori_io_transfer_start(struct mori_io_status *transfer);
/* Ends the transfer if nothing is in flight or left to send. */
void mori_io_transfer_settle(struct mori_io_status *transfer);
/* Keeps the first failure and its reason. */
void mori_io_transfer_set_error(struct mori_io_status *transfer, const struct mori_io_peer *peer,
				int err, const char *why);
/* Withdraws the transfer from the network and ends it. A copy that has begun ends it later. */
void mori_io_transfer_fail(struct mori_io_status *transfer, int err, const char *format, ...)
	MORI_PRINTF(3, 4);
void mori_io_transfer_time_out(struct mori_io_status *transfer);
/* For a wait of @timeout from @now. Takes the lock if it needs it. */
void mori_io_transfer_extend(struct mori_io_status *transfer, int64_t now, int64_t timeout);
/* For the control thread: one flush for all waiting reads. Releases the lock. */
void mori_io_transfers_flush(struct mori_io_engine *engine);
void mori_io_transfers_expire(struct mori_io_engine *engine);
void mori_io_transfers_free(struct mori_io_engine *engine);

/* result.c */
/* Called once no bytes move. The result is published when it is final and the peer is notified. */
void mori_io_result_begin(struct mori_io_status *transfer, struct mori_io_route *route);
/* Waits until no result is pending; 0 or a logged -EBUSY. */
int mori_io_results_await(struct mori_io_engine *engine);

/* host_copy.c. Releases the lock while it copies. */
void mori_io_host_copy(struct mori_io_status *transfer);
/* Authenticates @peer's process by reading @secret at @address in it. Needs no lock. */
bool mori_io_host_reaches(const struct mori_io_peer *peer, uint64_t address,
			  const uint8_t secret[16]);

/* gpu_copy.c; creating and destroying need no lock. */
int mori_io_copier_create(struct mori_gpu *gpu, struct mori_io_copier **out);
void mori_io_copier_destroy(struct mori_io_copier *copier);
void mori_io_copier_add(struct mori_io_copier *copier, struct mori_io_status *transfer);
/* Returns whether any copy ended. */
bool mori_io_copiers_poll(struct mori_io_engine *engine);

#endif
