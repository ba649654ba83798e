/*
 * Symmetric memory: every rank has a heap, and an allocation lies at the same offset in each.
 * A remote address is this rank's own pointer and a peer.
 *
 * Calls return 0 or a negative errno, with the reason in mori_last_error(). A handle serves one
 * thread at a time. Every rank makes the calls marked collective, in the same order; ranks in one
 * process make them from a thread each.
 *
 * Calls that take a stream enqueue work, and can be captured in a graph; of them, only
 * mori_shmem_synchronize() waits on the host. They fail once the status holds a failure.
 *
 * A struct that begins with `size` may grow. Set that to its sizeof; zero is every default.
 */
#ifndef MORI_SHMEM_H
#define MORI_SHMEM_H

#include <mori/gpu.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct mori_shmem;

/* Rank 0's address, and the job's secret. Safe to send as bytes. */
struct mori_shmem_id {
	uint8_t bytes[128];
};

struct mori_shmem_config {
	size_t size;
	struct mori_shmem_id id;
	int rank, ranks;
	enum mori_device_kind device;
	int device_index;
	size_t heap_bytes;	/* default: MORI_SHMEM_HEAP_SIZE, else 4 GiB */
	double timeout_seconds; /* of each wait; default: MORI_SHMEM_TIMEOUT, else 100 */
	/* Default: the ranks of one machine. A smaller value emulates several nodes on one host. */
	int ranks_per_node;
	int replacement; /* 1 to take a rank's place in a running job: see mori_shmem_replace() */
};

struct mori_shmem_replacement {
	size_t size;
	struct mori_shmem_id id; /* from rank 0's machine; the replacements get it too */
	const int *ranks;	 /* to replace; all others must make the call */
	int count;
	int reserved;
	double timeout_seconds; /* of each wait of this call; default: that of the host's waits */
};

/* How this rank reaches other nodes. Rank r is on node r / ranks_per_node. */
struct mori_shmem_network {
	size_t size;
	int nodes, ranks_per_node;
	/* The rest is 0 on one node. */
	int rdma;      /* 0 for TCP */
	int rail_only; /* it reaches only its own rail on other nodes */
	char nic[64];
	uint64_t commands;	       /* that its proxy has posted */
	uint64_t put_bytes, got_bytes; /* of its puts and gets between nodes */
	int ibgda;		       /* its kernels drive the NIC, and it has no proxy */
	int reserved;
};

/*
 * What kernels have reported. A failure stays until the handle is destroyed, or until
 * mori_shmem_replace() or mori_ep_clear_mask() clears it. The errors are:
 * -ETIMEDOUT	  the peer was late
 * -EHOSTUNREACH  the peer has ended, or the connection to it has failed
 * -ECONNABORTED  the peer has masked this rank
 * -EOVERFLOW	  more rows would arrive than there is room for
 * -EINVAL	  the ranks' calls disagree
 * -EFAULT	  a kernel named an address outside the heap, or a rank that it cannot reach
 * -ERANGE	  expert ids were out of range; reported once, and not sticky
 */
struct mori_status {
	size_t size;
	int error;	   /* 0, or one of those errors */
	int rank;	   /* the rank that found the error, or -1 */
	int peer;	   /* the rank that the error is about, or -1 */
	int expert;	   /* the expert that the error is about, or -1 */
	const char *phase; /* such as "dispatch counts"; "" if there is no error */
	uint64_t bad_ids;  /* expert ids, other than -1, that were out of range and so skipped */
};

enum mori_shmem_op {
	MORI_SHMEM_FETCH,
	MORI_SHMEM_SET,
	MORI_SHMEM_ADD,
	MORI_SHMEM_AND,
	MORI_SHMEM_OR,
	MORI_SHMEM_XOR,
	MORI_SHMEM_COMPARE_SWAP,
};

enum mori_shmem_compare {
	MORI_SHMEM_EQ,
	MORI_SHMEM_NE,
	MORI_SHMEM_GT,
	MORI_SHMEM_GE,
	MORI_SHMEM_LT,
	MORI_SHMEM_LE,
};

/**
 * mori_shmem_create_id() - create the id with which a job's ranks find rank 0
 *
 * Call it on rank 0's machine, and give the id to every rank. The id holds an address of
 * MORI_SOCKET_IFNAME or of the first interface that is up, a free port, and a random secret.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_shmem_create_id(struct mori_shmem_id *id);

/**
 * mori_shmem_read_launcher() - fill a config from the variables of torchrun, mpirun or srun
 *
 * Sets id, rank and ranks. Sets device_index from the local rank and the config's device.
 *
 * Returns 0, -ENOENT (not logged) if no launcher started this process, or another negative errno.
 */
MORI_API int mori_shmem_read_launcher(struct mori_shmem_config *config);

/**
 * mori_shmem_init() - connect to the other ranks, and create the symmetric heap
 *
 * Collective. The heap starts as zeros. Release the handle with mori_shmem_finalize(). A job has at
 * most 1024 ranks. With replacement set, the other ranks call mori_shmem_replace() instead.
 *
 * Returns 0, -ETIMEDOUT if a rank is missing, -EHOSTUNREACH if a peer cannot be reached through the
 * network, or another negative errno. If one rank fails, the others get its error.
 */
MORI_API int mori_shmem_init(const struct mori_shmem_config *config, struct mori_shmem **out);

/**
 * mori_shmem_replace() - let new processes take the place of ranks that have ended or are masked
 *
 * Collective among the ranks that stay, whose streams must be idle. Each new process calls
 * mori_shmem_init() with the same id, and with replacement set. It then repeats, alone and in their
 * order, the calls of mori_shmem_malloc() and mori_ep_create() whose memory is still allocated.
 * Last, all ranks call mori_ep_clear_mask() on each handle.
 *
 * Pointers, handles and graphs stay valid, except for what mori_shmem_peer_pointer() gave for a
 * replaced rank. The status is cleared, and the host's collective calls work again.
 *
 * Returns 0; -EBUSY while a replaced rank's process still has another rank's heap mapped;
 * -ETIMEDOUT if a rank is missing; -EINVAL; or another error of mori_shmem_init(). If one rank
 * fails, the others get its error. They can then go on with their masks, and try again.
 */
MORI_API int mori_shmem_replace(struct mori_shmem *shmem,
				const struct mori_shmem_replacement *replacement);

/**
 * mori_shmem_finalize() - disconnect from the other ranks, and free the heap
 *
 * Collective. This rank's streams must be idle. Does nothing if shmem is NULL, or in a forked
 * child.
 */
MORI_API void mori_shmem_finalize(struct mori_shmem *shmem);

/**
 * mori_shmem_rank() - get this rank's number
 *
 * Ranks count from 0.
 */
MORI_API int mori_shmem_rank(const struct mori_shmem *shmem);

/** mori_shmem_ranks() - get the number of ranks in the job */
MORI_API int mori_shmem_ranks(const struct mori_shmem *shmem);

/**
 * mori_shmem_device() - get the kind of device that holds the heap
 *
 * The result is never MORI_DEVICE_AUTO.
 */
MORI_API enum mori_device_kind mori_shmem_device(const struct mori_shmem *shmem);

/** mori_shmem_device_index() - get the index of this rank's device */
MORI_API int mori_shmem_device_index(const struct mori_shmem *shmem);

/**
 * mori_shmem_get_network() - get the job's nodes, this rank's NIC, and its traffic counters
 *
 * Set the size field of network first. Returns 0 or -EINVAL.
 */
MORI_API int mori_shmem_get_network(const struct mori_shmem *shmem,
				    struct mori_shmem_network *network);

/**
 * mori_shmem_malloc() - allocate memory at the same heap offset on every rank
 *
 * Collective, with the same bytes and alignment on all ranks. alignment applies to the offset: it
 * is a power of two or 0, and is raised to at least 256. A replacement first repeats the job's live
 * allocations alone, and gets -EINVAL for one that differs.
 *
 * Returns 0; -ENOMEM if the heap is full; -EBUSY while earlier data is in flight and could land in
 * the new memory; -EHOSTUNREACH once a rank has lost a connection; or -ETIMEDOUT or -ECONNRESET
 * once a rank has missed a collective call or has ended. A later call can succeed only after
 * -ENOMEM or -EBUSY, or after mori_shmem_replace().
 */
MORI_API int mori_shmem_malloc(struct mori_shmem *shmem, size_t bytes, size_t alignment,
			       void **out);

/**
 * mori_shmem_free() - free memory from mori_shmem_malloc()
 *
 * It does not wait for other ranks. Each rank frees the memory when its own use has ended, and
 * before the next allocation. pointer may be NULL.
 *
 * Returns 0, or -EINVAL if pointer is not an allocation.
 */
MORI_API int mori_shmem_free(struct mori_shmem *shmem, void *pointer);

/**
 * mori_shmem_peer_pointer() - get the address of a peer's copy of heap memory
 *
 * Returns an address for this rank's device. Returns NULL if the peer's heap is not mapped, as on
 * another node, or if pointer is outside the heap.
 */
MORI_API void *mori_shmem_peer_pointer(const struct mori_shmem *shmem, const void *pointer,
				       int peer);

/**
 * mori_shmem_device_view() - get the view of the heap that kernels take
 *
 * Returns the device address of a struct mori_shmem_view, for the calls in kernels/shmem.h. It is
 * valid until mori_shmem_finalize().
 */
MORI_API const void *mori_shmem_device_view(const struct mori_shmem *shmem);

/**
 * mori_shmem_bind_module() - give a module that links the device bitcode access to the heap
 *
 * module is a hipModule_t or CUmodule on this rank's device. None of its kernels may be running.
 *
 * Returns 0, -ENOENT (not logged) if the module does not use the bitcode, or another negative
 * errno.
 */
MORI_API int mori_shmem_bind_module(struct mori_shmem *shmem, void *module);

/**
 * mori_shmem_unbind_module() - take a module's access to the heap away
 *
 * The module's kernels then trap, instead of accessing a heap that has been freed. Returns as
 * mori_shmem_bind_module() does.
 */
MORI_API int mori_shmem_unbind_module(struct mori_shmem *shmem, void *module);

/**
 * mori_shmem_host_barrier() - wait on the host until every rank has made this call
 *
 * Collective. It does not wait for any stream.
 *
 * Returns 0, -ETIMEDOUT if a rank is late, -ECONNRESET if a rank has ended, or another negative
 * errno.
 */
MORI_API int mori_shmem_host_barrier(struct mori_shmem *shmem);

/**
 * mori_shmem_host_gather() - gather host memory from every rank to every rank
 *
 * Collective. Each rank gives the same number of bytes at mine, and all receives them in order of
 * rank. Returns as mori_shmem_host_barrier() does.
 */
MORI_API int mori_shmem_host_gather(struct mori_shmem *shmem, const void *mine, size_t bytes,
				    void *all);

/**
 * mori_shmem_status() - get the first failure of this rank's kernels, without waiting
 *
 * status receives the details, and may be NULL.
 *
 * Returns 0, or one of the errors listed at struct mori_status.
 */
MORI_API int mori_shmem_status(const struct mori_shmem *shmem, struct mori_status *status);

/**
 * mori_shmem_synchronize() - wait until a stream is idle, and get the kernels' status
 *
 * Returns as mori_shmem_status() does, or -ETIMEDOUT if the stream stays busy for twice the job's
 * timeout plus 30 s.
 */
MORI_API int mori_shmem_synchronize(struct mori_shmem *shmem, void *stream);

/**
 * mori_shmem_put() - enqueue a copy from local memory to a peer's heap
 *
 * to is in the heap, and from is any memory of the device. The data is visible to the peer after a
 * quiet or a barrier.
 *
 * Returns 0, -EFAULT for a range outside the heap, -EINVAL, or the failure in the status.
 */
MORI_API int mori_shmem_put(struct mori_shmem *shmem, void *to, const void *from, size_t bytes,
			    int peer, void *stream);

/**
 * mori_shmem_get() - enqueue a copy from a peer's heap to local memory
 *
 * from is in the heap, and to is any memory of the device. Later work on the stream sees the data.
 * Returns as mori_shmem_put() does.
 */
MORI_API int mori_shmem_get(struct mori_shmem *shmem, void *to, const void *from, size_t bytes,
			    int peer, void *stream);

/**
 * mori_shmem_put_signal() - enqueue a put, followed by an update of a signal word on the peer
 *
 * op is MORI_SHMEM_SET or MORI_SHMEM_ADD, and signal is an aligned word of the heap. A rank whose
 * wait sees the signal also sees the data. Returns as mori_shmem_put() does.
 */
MORI_API int mori_shmem_put_signal(struct mori_shmem *shmem, void *to, const void *from,
				   size_t bytes, uint64_t *signal, enum mori_shmem_op op,
				   uint64_t value, int peer, void *stream);

/**
 * mori_shmem_atomic() - enqueue an atomic operation on a 64-bit word of a peer's heap
 *
 * expected is used only by MORI_SHMEM_COMPARE_SWAP. old is device memory that receives the previous
 * value, or NULL. Returns as mori_shmem_put() does.
 */
MORI_API int mori_shmem_atomic(struct mori_shmem *shmem, uint64_t *word, enum mori_shmem_op op,
			       uint64_t value, uint64_t expected, uint64_t *old, int peer,
			       void *stream);

/**
 * mori_shmem_wait() - make a stream wait until a word of this rank's heap compares with a value
 *
 * If the job's timeout passes first, the status becomes -ETIMEDOUT. Returns as mori_shmem_put()
 * does.
 */
MORI_API int mori_shmem_wait(struct mori_shmem *shmem, uint64_t *word,
			     enum mori_shmem_compare compare, uint64_t value, void *stream);

/**
 * mori_shmem_fence() - order a stream's earlier puts and atomics before its later ones, at each
 * peer
 *
 * Returns 0, or the failure in the status.
 */
MORI_API int mori_shmem_fence(struct mori_shmem *shmem, void *stream);

/**
 * mori_shmem_quiet() - make a stream wait until its earlier puts and atomics are visible to all
 * ranks
 *
 * Returns 0, or the failure in the status.
 */
MORI_API int mori_shmem_quiet(struct mori_shmem *shmem, void *stream);

/**
 * mori_shmem_barrier() - make a stream wait until every rank has reached the barrier
 *
 * Collective. It includes a quiet. Returns 0, or the failure in the status.
 */
MORI_API int mori_shmem_barrier(struct mori_shmem *shmem, void *stream);

/**
 * mori_shmem_all_reduce() - enqueue a sum of an array over all ranks
 *
 * Collective. dtype is f32, bf16 or fp16. The sum is in fp32, in order of rank and node by node, so
 * every rank gets the same bits. in and out are in the heap, and are the same array or do not
 * overlap. If the call fails on the device, out is filled with NaN.
 *
 * Returns as mori_shmem_put() does.
 */
MORI_API int mori_shmem_all_reduce(struct mori_shmem *shmem, void *out, const void *in,
				   size_t count, enum mori_dtype dtype, void *stream);

#ifdef __cplusplus
}
#endif

#endif
