/*
 * The IO engine: one-sided reads and writes between the memory of two processes.
 *
 * Each process makes an engine and registers memory. The application carries the packed
 * descriptors across; they hold secrets, and whoever has them may read and write that memory.
 *
 * Calls may come from any thread. They return 0 or a negative errno, which mori_last_error()
 * explains. In every struct that the caller fills, zero is the default and `reserved` stays zero.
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

/* Each pair of buffers takes the first of these that both engines have and that fits the pair. */
enum mori_io_backend {
	MORI_IO_LOCAL = 1, /* one host: GPU to GPU, or host to host; TCP where that is denied */
	MORI_IO_RDMA = 2,
	MORI_IO_TCP = 4,
	MORI_IO_NO_BACKEND = 0x100, /* as a whole set, since 0 means all that the machine has */
};

/* The variable beside a field overrides it. All but the last two concern RDMA alone. */
struct mori_io_tuning {
	int queues;	       /* QPs for each pair of NICs; MORI_IO_QP_PER_TRANSFER */
	int nics;	       /* for each transfer; MORI_IO_NUM_NICS_PER_TRANSFER */
	int post_batch;	       /* requests for each doorbell; MORI_IO_POST_BATCH_SIZE */
	int gather;	       /* SGEs in a work request; MORI_IO_QP_MAX_MSG_SGE */
	uint64_t chunk_bytes;  /* sent on one QP before the next; MORI_IO_CHUNK_BYTES */
	uint64_t window_bytes; /* in flight on a NIC; MORI_IO_WINDOW_BYTES */
	uint64_t region_bytes; /* in one MR; MORI_IO_MAX_REGION_BYTES */
	int queue_depth;       /* MORI_IO_QP_MAX_SEND_WR */
	int never_spin;	       /* 1 to sleep between completions; MORI_IO_POLL_CQ_MODE */
	uint64_t reserved[8];
};

struct mori_io_config {
	const char *key; /* names the engine to its peers, and again after a restart */
	/* Where peers connect. NULL or a wildcard: MORI_SOCKET_IFNAME, else the default route. */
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
	bool notify; /* send the peer the result; see mori_io_notification_wait() */
	uint64_t id;
	int timeout_ms; /* in place of the engine's; no wait extends it */
	uint64_t reserved[4];
};

/* Counts since the engine was made, of the transfers that it started. */
struct mori_io_stats {
	uint64_t transfers, failed;
	uint64_t requests; /* given to a network, after merging and splitting */
	uint64_t posts;	   /* doorbells, each with one completion */
	uint64_t path_failures;
	uint64_t most_bytes_in_flight; /* on one NIC */
	uint64_t fallbacks; /* transfers that took a slower path; see mori_io_status_fallback() */
	uint64_t reserved[9];
};

struct mori_io_nic_stats {
	char name[64];
	uint64_t bytes; /* whose arrival was confirmed */
	uint64_t reserved[7];
};

enum mori_io_failure_kind {
	MORI_IO_PEER_LOST = 1, /* the connection to a peer has ended, or could not be made */
	MORI_IO_PATH_FAILED,   /* between one NIC and a peer; other NICs take its work */
	MORI_IO_NIC_DOWN,
};

struct mori_io_failure {
	enum mori_io_failure_kind kind;
	/* A path's is -EHOSTUNREACH if the peer did not answer. A NIC's is -ENODEV if it is final.
	 */
	int err;
	char peer_key[MORI_IO_KEY_SIZE]; /* "" for a NIC */
	char nic[64];			 /* "" for a lost peer, and for TCP */
	int port;			 /* of that NIC */
	char message[260];
	uint64_t reserved[8];
};

/**
 * mori_io_engine_create() - create an engine, which listens for peers and runs two threads
 *
 * Release it with mori_io_engine_destroy().
 *
 * Returns 0, -EINVAL for a bad config or variable, -ENODEV if RDMA is required and no NIC is
 * active, or the errno of opening the port.
 */
MORI_API int mori_io_engine_create(const struct mori_io_config *config,
				   struct mori_io_engine **out);

/**
 * mori_io_engine_destroy() - end an engine's transfers, and free it with its memory, sessions and
 * statuses
 *
 * No other call on the engine or its objects may run or follow. Does nothing if engine is NULL, or
 * in a forked child.
 *
 * Returns 0, after which none of the engine's bytes land. Returns -EBUSY as
 * mori_io_memory_deregister() does, or while the GPU's driver delays unmapping a peer's memory: the
 * port is then free, but keep the memory allocated and call again.
 */
MORI_API int mori_io_engine_destroy(struct mori_io_engine *engine);

/**
 * mori_io_engine_set_backends() - replace the backends for pairs of buffers that have not been used
 * yet
 *
 * backends is a set of enum mori_io_backend. A NULL tuning keeps the present tuning.
 *
 * Returns 0, -ENODEV if RDMA is named and no NIC is active, or -EBUSY if RDMA is first turned on
 * after memory was registered.
 */
MORI_API int mori_io_engine_set_backends(struct mori_io_engine *engine, unsigned int backends,
					 const struct mori_io_tuning *tuning);

/**
 * mori_io_engine_backends() - get an engine's set of backends
 *
 * Returns bits of enum mori_io_backend, or MORI_IO_NO_BACKEND.
 */
MORI_API unsigned int mori_io_engine_backends(struct mori_io_engine *engine);

/**
 * mori_io_engine_describe() - get the descriptor that peers need to connect to an engine
 *
 * The descriptor contains the engine's secret.
 */
MORI_API void mori_io_engine_describe(struct mori_io_engine *engine,
				      struct mori_io_engine_desc *out);

/**
 * mori_io_engine_next_id() - get an unused id for a request
 *
 * Ids count from 0 in each engine.
 */
MORI_API uint64_t mori_io_engine_next_id(struct mori_io_engine *engine);

/** mori_io_engine_stats() - get the counters of the transfers that an engine has started */
MORI_API void mori_io_engine_stats(struct mori_io_engine *engine, struct mori_io_stats *out);

/**
 * mori_io_engine_nic_stats() - get the name and byte count of one of an engine's RDMA NICs
 *
 * index counts from 0. Returns 0, or -ENOENT (not logged) past the last NIC.
 */
MORI_API int mori_io_engine_nic_stats(struct mori_io_engine *engine, int index,
				      struct mori_io_nic_stats *out);

/**
 * mori_io_engine_take_failure() - take the oldest failure of a peer, a path or a NIC
 *
 * A peer is watched from this engine's first transfer or session to it, also while none is in
 * flight. A peer that this engine removes or replaces is not reported. Up to 1024 failures wait,
 * and later ones are dropped.
 *
 * Returns 0, or -ENOENT (not logged) if none waits.
 */
MORI_API int mori_io_engine_take_failure(struct mori_io_engine *engine,
					 struct mori_io_failure *out);

/**
 * mori_io_peer_add() - add an engine as a peer, from its descriptor
 *
 * The connection is made at first use. An engine need not add itself to copy between its own
 * memories. A restarted engine replaces the peer with the same key, whose transfers and sessions
 * then fail.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_io_peer_add(struct mori_io_engine *engine,
			      const struct mori_io_engine_desc *peer);

/**
 * mori_io_peer_remove() - fail the transfers to a peer, and revoke its access to this engine's
 * memory
 *
 * The peer need not have been added. It is refused until it is added again or restarts.
 *
 * Returns 0, or -ENOENT if the peer was never added and has never connected. Returns -EBUSY if the
 * peer is on this host and stays stopped within a copy for the engine's timeout; then call again.
 */
MORI_API int mori_io_peer_remove(struct mori_io_engine *engine, const char *key);

/**
 * mori_io_memory_register() - register the application's memory for transfers
 *
 * device is a GPU's number, or MORI_IO_HOST. start may lie inside a larger allocation, or in
 * PyTorch's expandable segments. Keep the memory allocated until mori_io_memory_deregister()
 * succeeds.
 *
 * Returns 0, -EFAULT if memory is not mapped, or the error of the nearest NIC if that refuses it.
 */
MORI_API int mori_io_memory_register(struct mori_io_engine *engine, void *start, size_t size,
				     int device, struct mori_io_memory **out);

/**
 * mori_io_memory_alloc() - allocate zeroed memory, and register it
 *
 * Deregistering frees it. Other processes of this host can map such memory, which is faster than
 * their access to registered host memory.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_io_memory_alloc(struct mori_io_engine *engine, size_t size, int device,
				  struct mori_io_memory **out);

/**
 * mori_io_memory_deregister() - fail a memory's transfers, and revoke all access to it
 *
 * memory may be NULL.
 *
 * Returns 0, after which nothing accesses the memory. Returns -EBUSY if a GPU or a process of this
 * host stays within a copy for the engine's timeout; then keep the memory allocated, and call
 * again.
 */
MORI_API int mori_io_memory_deregister(struct mori_io_memory *memory);

/** mori_io_memory_start() - get the address of a memory's first byte */
MORI_API void *mori_io_memory_start(const struct mori_io_memory *memory);

/**
 * mori_io_memory_describe() - get the descriptor that peers need to access a memory
 *
 * The descriptor contains the memory's secret, and allows reads and writes.
 */
MORI_API void mori_io_memory_describe(const struct mori_io_memory *memory,
				      struct mori_io_memory_desc *out);

/**
 * mori_io_engine_desc_pack() - serialize an engine descriptor
 *
 * Returns the number of bytes written.
 */
MORI_API size_t mori_io_engine_desc_pack(const struct mori_io_engine_desc *desc,
					 uint8_t bytes[MORI_IO_PACKED_SIZE]);

/**
 * mori_io_engine_desc_unpack() - deserialize an engine descriptor
 *
 * Returns 0, -EINVAL for damaged bytes, or -EPROTONOSUPPORT for an unknown version.
 */
MORI_API int mori_io_engine_desc_unpack(const void *bytes, size_t size,
					struct mori_io_engine_desc *out);

/**
 * mori_io_memory_desc_pack() - serialize a memory descriptor
 *
 * Returns the number of bytes written.
 */
MORI_API size_t mori_io_memory_desc_pack(const struct mori_io_memory_desc *desc,
					 uint8_t bytes[MORI_IO_PACKED_SIZE]);

/**
 * mori_io_memory_desc_unpack() - deserialize a memory descriptor
 *
 * Returns 0, -EINVAL for damaged bytes, or -EPROTONOSUPPORT for an unknown version.
 */
MORI_API int mori_io_memory_desc_unpack(const void *bytes, size_t size,
					struct mori_io_memory_desc *out);

/**
 * mori_io_submit() - start a transfer between local memory and a peer's memory
 *
 * The call never waits for the peer or for room in a queue. Host memory on one host is copied
 * within the call. The transfer follows no stream, so GPU memory must be ready. Release the status
 * with mori_io_status_release(). Within one engine, a request may not write bytes that it reads.
 *
 * Returns 0; -EINVAL or -ERANGE for a bad request; -ENOENT for an unknown peer; -ESTALE for memory
 * or a peer that is known to be gone; or -ENOBUFS if 262,144 notifications already wait for room at
 * the peer. Later failures are reported by the status.
 */
MORI_API int mori_io_submit(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
			    const struct mori_io_request *request, struct mori_io_status **out);

/**
 * mori_io_session_create() - choose the backend for a pair of buffers, and fetch the peer's keys
 *
 * The call waits for the peer, so that the session's first transfer need not.
 *
 * Returns 0, -EOPNOTSUPP if no backend fits, or an error of mori_io_status_wait().
 */
MORI_API int mori_io_session_create(struct mori_io_memory *local,
				    const struct mori_io_memory_desc *remote,
				    struct mori_io_session **out);

/**
 * mori_io_session_destroy() - release a session
 *
 * Its transfers continue. session may be NULL.
 */
MORI_API void mori_io_session_destroy(struct mori_io_session *session);

/**
 * mori_io_session_alive() - test whether a session can still be used
 *
 * Returns false once either memory is known to be deregistered, or the peer has been removed or
 * replaced.
 */
MORI_API bool mori_io_session_alive(struct mori_io_session *session);

/**
 * mori_io_session_backend() - get the backend that a session uses
 *
 * method, unless it is NULL, receives static text such as "shared memory" or "RDMA with dma-buf".
 */
MORI_API enum mori_io_backend mori_io_session_backend(struct mori_io_session *session,
						      const char **method);

/**
 * mori_io_session_submit() - start a transfer between a session's buffers
 *
 * Otherwise it is like mori_io_submit().
 */
MORI_API int mori_io_session_submit(struct mori_io_session *session,
				    const struct mori_io_request *request,
				    struct mori_io_status **out);

/**
 * mori_io_write() - start a write of one range to a session's remote buffer
 *
 * Otherwise it is like mori_io_submit().
 */
MORI_API int mori_io_write(struct mori_io_session *session, uint64_t local_offset,
			   uint64_t remote_offset, uint64_t size, struct mori_io_status **out);

/**
 * mori_io_read() - start a read of one range from a session's remote buffer
 *
 * Otherwise it is like mori_io_submit().
 */
MORI_API int mori_io_read(struct mori_io_session *session, uint64_t local_offset,
			  uint64_t remote_offset, uint64_t size, struct mori_io_status **out);

/**
 * mori_io_status_wait() - wait for a transfer's result
 *
 * timeout_ms is 0 to poll, or negative to wait until there is a result. If it is longer than the
 * engine's timeout, the transfer's deadline moves to the end of the wait, unless the request had a
 * timeout of its own.
 *
 * A failed transfer may have changed any part of its destination, but changes nothing once the
 * failure is reported. mori_io_status_message() has the reason, and nothing is logged.
 *
 * Returns 0 if every byte has landed and the peer has the notification, if one was requested.
 * Otherwise it returns:
 *
 *   -EINPROGRESS      it continues; after an unlimited wait, only if a GPU hangs in its copy
 *   -ETIMEDOUT        its deadline has passed
 *   -ESTALE           either memory was deregistered, or the peer was removed or has restarted
 *   -EACCES           a secret is wrong, or the peer has removed this engine
 *   -ERANGE           the descriptor does not match the memory
 *   -EOPNOTSUPP       no backend fits
 *   -EPROTONOSUPPORT  the peer is of another release
 *   -EMFILE           either engine has no descriptor left for a connection
 *   -EFAULT           memory is not mapped
 *   -EIO              a NIC or a GPU failed
 *   -EPROTO           the peer sent a bad message
 *   -ESRCH            the peer's process has ended
 *   -ECONNRESET       the peer has ended; other errors of a connection are possible too
 */
MORI_API int mori_io_status_wait(struct mori_io_status *status, int timeout_ms);

/**
 * mori_io_status_wait_all() - wait for several transfers
 *
 * timeout_ms covers them all. Returns the first failure in the list; otherwise -EINPROGRESS if a
 * transfer continues; otherwise 0. See mori_io_status_wait().
 */
MORI_API int mori_io_status_wait_all(struct mori_io_status *const *statuses, size_t count,
				     int timeout_ms);

/**
 * mori_io_status_extend() - let a transfer go on for at least timeout_ms from now
 *
 * It is for a caller that waits in short steps, towards a deadline of its own. It does nothing if
 * the request had a timeout, if the deadline has passed, or while a path to the peer is failing.
 */
MORI_API void mori_io_status_extend(struct mori_io_status *status, int timeout_ms);

/**
 * mori_io_status_message() - get the reason that a transfer failed
 *
 * Returns "" if it has not failed. The text is valid until the status is released.
 */
MORI_API const char *mori_io_status_message(const struct mori_io_status *status);

/**
 * mori_io_status_fallback() - get the reason that a transfer took a slower path
 *
 * Examples are TCP where GPU IPC was denied, and a far NIC while the nearest is down. The first
 * such reason for each peer is also logged. A transfer of no ranges reports it for its buffers.
 *
 * Returns "" if the transfer took the fastest path that its backends allow, or has not ended. The
 * text is valid until the status is released.
 */
MORI_API const char *mori_io_status_fallback(const struct mori_io_status *status);

/**
 * mori_io_status_release() - release a transfer's status
 *
 * An unfinished transfer continues. status may be NULL.
 */
MORI_API void mori_io_status_release(struct mori_io_status *status);

/**
 * mori_io_notification_wait() - wait for the notification that a peer's transfer has ended, and
 * take it
 *
 * key names the peer's engine, and id is the request's. timeout_ms is 0 to poll, or negative for
 * the engine's timeout.
 *
 * A notification is kept until it is taken, or until a newer engine has the key. Beyond 262,144,
 * the senders' transfers wait for room. None arrives for a transfer that fails because the control
 * connection has ended.
 *
 * Returns 0 if the transfer succeeded, or -EREMOTEIO if it failed; after either, none of its bytes
 * land. Returns -EINPROGRESS if no notification has arrived.
 */
MORI_API int mori_io_notification_wait(struct mori_io_engine *engine, const char *key, uint64_t id,
				       int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif
