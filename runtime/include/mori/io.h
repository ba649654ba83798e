/*
 * The IO engine: one-sided reads and writes between the memory of two processes.
 *
 * Each process makes an engine and registers memory. The application carries the packed
 * descriptors across; they hold secrets, and whoever has them may read and write that memory.
 *
 * Calls may come from any thread. They return 0 or a negative errno, which mori_last_error()
 * explains. In every struct that the caller fills, zero is the default and `reserved` stays zero.
 * A wait's @timeout_ms is 0 to look once, or negative to wait until the transfer has a result.
 * Any call may give -EINVAL or -ENOMEM, and one that opens something may give the system's errno.
 */
#ifndef MORI_IO_H
#define MORI_IO_H

#include <mori/gpu.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MORI_IO_KEY_SIZE 256
#define MORI_IO_PACKED_SIZE 1024 /* holds any packed descriptor */
#define MORI_IO_HOST (-1)	 /* the device of host memory */

struct mori_io_engine;
struct mori_io_memory;
struct mori_io_session;
struct mori_io_status;

/* Each pair of buffers takes the first of these that both ends have and that fits the pair. */
enum mori_io_backend {
	MORI_IO_LOCAL = 1, /* one host: GPU to GPU, or host to host; TCP where that is denied */
	MORI_IO_RDMA = 2,
	MORI_IO_TCP = 4,
	MORI_IO_NO_BACKEND = 0x100, /* as a whole set, since 0 means all that the machine has */
};

/* The variable beside a field overrides it. All but the last two concern RDMA alone. */
struct mori_io_tuning {
	int queues;	       /* for each pair of NICs; MORI_IO_QP_PER_TRANSFER */
	int nics;	       /* for each transfer; MORI_IO_NUM_NICS_PER_TRANSFER */
	int post_batch;	       /* requests for each doorbell; MORI_IO_POST_BATCH_SIZE */
	int gather;	       /* local pieces in a request; MORI_IO_QP_MAX_MSG_SGE */
	uint64_t chunk_bytes;  /* sent on one queue before the next; MORI_IO_CHUNK_BYTES */
	uint64_t window_bytes; /* in flight on a NIC; MORI_IO_WINDOW_BYTES */
	uint64_t region_bytes; /* in one registration; MORI_IO_MAX_REGION_BYTES */
	int queue_depth;       /* MORI_IO_QP_MAX_SEND_WR */
	int never_spin;	       /* 1 to sleep between completions; MORI_IO_POLL_CQ_MODE */
	uint64_t reserved[8];
};

struct mori_io_config {
	const char *key; /* names the engine to its peers, and again after a restart */
	/* Where peers reach it. NULL or a wildcard: MORI_SOCKET_IFNAME, else the default route. */
	const char *host;
	int port;
	unsigned int backends;		   /* a set of enum mori_io_backend */
	enum mori_device_kind device_kind; /* of memory registered with a device number */
	int timeout_ms;			   /* for each transfer: 30 s; MORI_IO_TIMEOUT_MS */
	struct mori_io_tuning tuning;
	uint64_t reserved[8];
};

struct mori_io_engine_desc {
	char key[MORI_IO_KEY_SIZE];
	char node_id[72], hostname[72];
	char host[48]; /* a numeric address */
	int port, pid;
	uint64_t instance; /* differs after a restart */
	uint8_t secret[16];
	uint64_t reserved[8];
};

struct mori_io_memory_desc {
	char engine_key[MORI_IO_KEY_SIZE];
	char bus_id[16]; /* the GPU's PCI address, or "" */
	uint64_t instance, id;
	uint64_t address, size;
	int device; /* a GPU's number, or MORI_IO_HOST */
	int numa;   /* -1 if unknown */
	uint8_t secret[16];
	uint64_t reserved[8];
};

struct mori_io_range {
	uint64_t local_offset, remote_offset, size;
};

enum mori_io_op {
	MORI_IO_WRITE = 1,
	MORI_IO_READ,
};

/* One transfer. Its ranges land in any order, and so do transfers that are in flight together. */
struct mori_io_request {
	enum mori_io_op op;
	const struct mori_io_range *ranges; /* copied before the call returns */
	size_t count;
	bool notify; /* tell the other engine how it ended; see mori_io_notification_wait() */
	uint64_t id;
	int timeout_ms; /* in place of the engine's */
	uint64_t reserved[4];
};

/* Counts since the engine was made, of the transfers that it started. */
struct mori_io_stats {
	uint64_t transfers, failed;
	uint64_t requests; /* given to a network, after merging and splitting */
	uint64_t posts;	   /* doorbells, each with one completion */
	uint64_t path_failures;
	uint64_t most_bytes_in_flight; /* on one NIC */
	uint64_t reserved[10];
};

struct mori_io_nic_stats {
	char name[64];
	uint64_t bytes; /* whose arrival was confirmed */
	uint64_t reserved[7];
};

MORI_API int mori_io_engine_create(const struct mori_io_config *config,
				   struct mori_io_engine **out);

/**
 * mori_io_engine_destroy() - end its transfers, and release it with all that it made
 *
 * No other call on it, or on its memory, sessions or statuses, may run or follow. Takes NULL. In a
 * forked child it does nothing.
 * Return: 0, after which none of its bytes land; or -EBUSY as for mori_io_memory_deregister(). Then
 * its port is free, but keep its memory allocated, and call again.
 */
MORI_API int mori_io_engine_destroy(struct mori_io_engine *engine);

/**
 * mori_io_engine_set_backends() - replace the backends of pairs of buffers not yet used
 * @tuning: NULL keeps the present one
 * Return: 0, -ENODEV if RDMA is named and no NIC is active, or -EBUSY if RDMA is first turned on
 * after memory was registered.
 */
MORI_API int mori_io_engine_set_backends(struct mori_io_engine *engine, unsigned int backends,
					 const struct mori_io_tuning *tuning);
MORI_API unsigned int mori_io_engine_backends(struct mori_io_engine *engine);

MORI_API void mori_io_engine_describe(struct mori_io_engine *engine,
				      struct mori_io_engine_desc *out);

/** mori_io_engine_next_id() - 0, 1, 2 and so on, for a request's id */
MORI_API uint64_t mori_io_engine_next_id(struct mori_io_engine *engine);

MORI_API void mori_io_engine_stats(struct mori_io_engine *engine, struct mori_io_stats *out);

/** mori_io_engine_nic_stats() - of RDMA NIC number @index; -ENOENT, unlogged, past the last */
MORI_API int mori_io_engine_nic_stats(struct mori_io_engine *engine, int index,
				      struct mori_io_nic_stats *out);

/**
 * mori_io_peer_add() - make another engine, or this one, known; it is dialled at first use
 *
 * A restarted engine replaces the one with its key, whose transfers and sessions then fail.
 */
MORI_API int mori_io_peer_add(struct mori_io_engine *engine,
			      const struct mori_io_engine_desc *peer);

/**
 * mori_io_peer_remove() - fail the transfers to a peer, and shut it out of this engine's memory
 *
 * That peer need not have been added. It is refused until it is added; a restarted one is not.
 * Return: 0; -ENOENT if it was neither added nor has ever connected; or -EBUSY if it is on this
 * host and has been stopped within a copy for the engine's timeout. Then call again.
 */
MORI_API int mori_io_peer_remove(struct mori_io_engine *engine, const char *key);

/** mori_io_memory_register() - @start may lie inside a larger allocation */
MORI_API int mori_io_memory_register(struct mori_io_engine *engine, void *start, size_t size,
				     int device, struct mori_io_memory **out);

/**
 * mori_io_memory_alloc() - allocate and register zeros, which deregistering frees
 *
 * Other processes of this host map such memory, which is faster than reaching the caller's own.
 */
MORI_API int mori_io_memory_alloc(struct mori_io_engine *engine, size_t size, int device,
				  struct mori_io_memory **out);

/**
 * mori_io_memory_deregister() - fail its transfers, and see that nothing touches it again
 *
 * Takes NULL.
 * Return: 0, or -EBUSY if a GPU or a process of this host stood within a copy for the
 * engine's timeout. Then keep the memory allocated, and call again.
 */
MORI_API int mori_io_memory_deregister(struct mori_io_memory *memory);

MORI_API void *mori_io_memory_start(const struct mori_io_memory *memory);
MORI_API void mori_io_memory_describe(const struct mori_io_memory *memory,
				      struct mori_io_memory_desc *out);

/* Packing returns the number of bytes. Unpacking refuses damaged bytes and unknown versions. */
MORI_API size_t mori_io_engine_desc_pack(const struct mori_io_engine_desc *desc,
					 uint8_t bytes[MORI_IO_PACKED_SIZE]);
MORI_API int mori_io_engine_desc_unpack(const void *bytes, size_t size,
					struct mori_io_engine_desc *out);
MORI_API size_t mori_io_memory_desc_pack(const struct mori_io_memory_desc *desc,
					 uint8_t bytes[MORI_IO_PACKED_SIZE]);
MORI_API int mori_io_memory_desc_unpack(const void *bytes, size_t size,
					struct mori_io_memory_desc *out);

/**
 * mori_io_submit() - start a transfer between @local and the memory of a peer
 * @out: release it with mori_io_status_release()
 *
 * It never waits for the peer or for room. Host memory of one host is copied within the call.
 * GPU memory must be ready: the transfer follows no stream.
 * Return: 0; -EINVAL or -ERANGE for a bad request; -ENOENT for an unknown peer; -ESTALE for memory
 * or a peer that is known to have gone; -ENOBUFS if 262,144 notifications already wait for room
 * at the peer. Later failures are the status's.
 */
MORI_API int mori_io_submit(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
			    const struct mori_io_request *request, struct mori_io_status **out);

/**
 * mori_io_session_create() - settle the backend and keys of a pair of buffers, waiting for the peer
 * Return: 0, -EOPNOTSUPP if no backend fits, or as a transfer would fail.
 */
MORI_API int mori_io_session_create(struct mori_io_memory *local,
				    const struct mori_io_memory_desc *remote,
				    struct mori_io_session **out);

/** mori_io_session_destroy() - its transfers go on; takes NULL */
MORI_API void mori_io_session_destroy(struct mori_io_session *session);

/** mori_io_session_alive() - false once either memory or the peer has been withdrawn */
MORI_API bool mori_io_session_alive(struct mori_io_session *session);

/**
 * mori_io_session_backend() - the backend that it took
 * @method: if not NULL, receives static text such as "shared memory" or "RDMA with dma-buf"
 */
MORI_API enum mori_io_backend mori_io_session_backend(struct mori_io_session *session,
						      const char **method);

MORI_API int mori_io_session_submit(struct mori_io_session *session,
				    const struct mori_io_request *request,
				    struct mori_io_status **out);

/* The same for one range. */
MORI_API int mori_io_write(struct mori_io_session *session, uint64_t local_offset,
			   uint64_t remote_offset, uint64_t size, struct mori_io_status **out);
MORI_API int mori_io_read(struct mori_io_session *session, uint64_t local_offset,
			  uint64_t remote_offset, uint64_t size, struct mori_io_status **out);

/**
 * mori_io_status_wait() - wait for a transfer
 *
 * A failed transfer may have changed any part of its destination, but changes no more once it is
 * reported. mori_io_status_message() has the reason in words. Nothing is logged.
 * Return:
 * * 0 if every byte has landed, and the peer has the notification, if one was asked for
 * * -EINPROGRESS if it goes on; after an unlimited wait, only if a GPU hangs within its copy
 * * -ETIMEDOUT soon after its deadline
 * * -ESTALE if either memory was deregistered, or the peer was removed or has restarted
 * * -EACCES if a secret is wrong, or the peer has removed this engine
 * * -ERANGE if the descriptor is not that of the memory
 * * -EOPNOTSUPP if no backend fits, or -EPROTONOSUPPORT if the peer is of another release
 * * -EMFILE if either end has no descriptor left for a connection
 * * -EFAULT if memory is not mapped, -EIO if a NIC or a GPU failed, or -EPROTO for a bad message
 * * -ECONNRESET or -ESRCH if the peer has ended, or a connection's errno, such as -ECONNREFUSED
 */
MORI_API int mori_io_status_wait(struct mori_io_status *status, int timeout_ms);

/** mori_io_status_wait_all() - the same for several; a failure outranks -EINPROGRESS */
MORI_API int mori_io_status_wait_all(struct mori_io_status *const *statuses, size_t count,
				     int timeout_ms);

/** mori_io_status_message() - why it failed, or ""; valid until the status is released */
MORI_API const char *mori_io_status_message(const struct mori_io_status *status);

/** mori_io_status_release() - an unfinished transfer goes on; takes NULL */
MORI_API void mori_io_status_release(struct mori_io_status *status);

/**
 * mori_io_notification_wait() - take the news that transfer @id of the engine @key has ended
 * @timeout_ms: negative for the engine's timeout
 *
 * Each is kept until it is taken, or a newer engine has its key. Beyond 262,144, the senders'
 * transfers wait for room. After either result, no byte of the transfer lands. None comes for a
 * transfer that fails because the control connection has ended. Return: 0 if it succeeded,
 * -EREMOTEIO if it failed, or -EINPROGRESS if there is no news yet.
 */
MORI_API int mori_io_notification_wait(struct mori_io_engine *engine, const char *key, uint64_t id,
				       int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif
