/*
 * Symmetric memory: every rank has a heap, and an allocation lies at the same offset in each.
 * A remote address is this rank's own pointer and a peer.
 *
 * Calls return 0 or a negative errno, with the reason in mori_last_error(). A handle serves one
 * thread at a time. Every rank makes the calls marked collective, in the same order; ranks in one
 * process make them from a thread each.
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

/* Where the ranks meet, and their password. Safe to send as bytes. */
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
	/* Default: those of one machine. Fewer make a machine pose as several nodes. */
	int ranks_per_node;
	int reserved;
};

/* How this rank reaches other nodes. Rank r is on node r / ranks_per_node. */
struct mori_shmem_network {
	size_t size;
	int nodes, ranks_per_node;
	/* The rest is 0 on one node. */
	int rdma;      /* 0 for TCP */
	int rail_only; /* of other nodes, it reaches only the ranks in its own place there */
	char nic[64];
	uint64_t commands;	       /* that its proxy has sent on so far */
	uint64_t put_bytes, got_bytes; /* of data that it has had cross the network */
};

/*
 * What kernels have reported. A failure stays until the handle is destroyed. The errors are:
 * -ETIMEDOUT	  the peer was late
 * -EHOSTUNREACH  the peer has ended, or the connection to it has failed
 * -ECONNABORTED  the peer has masked this rank
 * -EOVERFLOW	  more rows would arrive than there is room for
 * -EINVAL	  the ranks' calls disagree
 * -EFAULT	  a kernel named an address outside the heap, or a rank that it cannot reach
 * -ERANGE	  expert ids were out of range; this one is reported once, and does not stay
 */
struct mori_status {
	size_t size;
	int error;	   /* 0, or one of those */
	int rank;	   /* the rank that found it, or -1 */
	int peer;	   /* the rank that it is about, or -1 */
	int expert;	   /* the expert that it is about, or -1 */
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

/** mori_shmem_create_id() - make an id on the machine of rank 0, to hand to every rank */
MORI_API int mori_shmem_create_id(struct mori_shmem_id *id);

/**
 * mori_shmem_read_launcher() - set id, rank and ranks from torchrun's, mpirun's or srun's
 * variables, and device_index from the local rank and @config->device
 * Return: 0, -ENOENT (not logged) if no launcher started this process, or a logged error.
 */
MORI_API int mori_shmem_read_launcher(struct mori_shmem_config *config);

/** mori_shmem_init() - collective: meet the other ranks, and map their heaps, which are zeros */
MORI_API int mori_shmem_init(const struct mori_shmem_config *config, struct mori_shmem **out);

/** mori_shmem_finalize() - collective, once this rank's streams are idle; accepts NULL */
MORI_API void mori_shmem_finalize(struct mori_shmem *shmem);

MORI_API int mori_shmem_rank(const struct mori_shmem *shmem);
MORI_API int mori_shmem_ranks(const struct mori_shmem *shmem);
MORI_API enum mori_device_kind mori_shmem_device(const struct mori_shmem *shmem);
MORI_API int mori_shmem_device_index(const struct mori_shmem *shmem);
MORI_API int mori_shmem_get_network(const struct mori_shmem *shmem,
				    struct mori_shmem_network *network);

/**
 * mori_shmem_malloc() - collective: @bytes at the same offset on every rank
 * @alignment: of that offset: a power of two, or 0; never less than 256
 * Return: 0; -ENOMEM; -EBUSY while earlier data is still on its way, and could land there;
 * -EHOSTUNREACH once a rank has lost a connection; -ETIMEDOUT or -ECONNRESET once a rank has
 * missed a collective call or has ended. Only after the first two can a later call succeed.
 */
MORI_API int mori_shmem_malloc(struct mori_shmem *shmem, size_t bytes, size_t alignment,
			       void **out);

/** mori_shmem_free() - every rank frees it, when its own use has ended, before the next malloc */
MORI_API int mori_shmem_free(struct mori_shmem *shmem, void *pointer);

/** mori_shmem_peer_pointer() - @peer's copy, for this rank's device; NULL if it is not mapped */
MORI_API void *mori_shmem_peer_pointer(const struct mori_shmem *shmem, const void *pointer,
				       int peer);

/** mori_shmem_device_view() - the `struct mori_shmem_view` for kernels, in device memory */
MORI_API const void *mori_shmem_device_view(const struct mori_shmem *shmem);

/**
 * mori_shmem_bind_module() - point a module that links the device bitcode at @shmem
 * @module: a hipModule_t or CUmodule of its device, none of whose kernels is running
 * Return: 0, -ENOENT (not logged) if the module does not use the bitcode, or a logged error.
 */
MORI_API int mori_shmem_bind_module(struct mori_shmem *shmem, void *module);

/** mori_shmem_unbind_module() - its kernels then trap, and do not touch a heap that has gone */
MORI_API int mori_shmem_unbind_module(struct mori_shmem *shmem, void *module);

/** mori_shmem_host_barrier() - collective: the hosts meet; it does not wait for any stream */
MORI_API int mori_shmem_host_barrier(struct mori_shmem *shmem);

/** mori_shmem_host_gather() - collective: @all receives every rank's @bytes of host memory */
MORI_API int mori_shmem_host_gather(struct mori_shmem *shmem, const void *mine, size_t bytes,
				    void *all);

/**
 * mori_shmem_status() - 0, or the first failure of this rank's kernels; it never waits
 * @status: may be NULL
 */
MORI_API int mori_shmem_status(const struct mori_shmem *shmem, struct mori_status *status);

/** mori_shmem_synchronize() - wait until @stream is idle, and return the status */
MORI_API int mori_shmem_synchronize(struct mori_shmem *shmem, void *stream);

/*
 * The rest put work on a stream, never wait on the host, and can be captured in a graph. They fail
 * once the status has. Local pointers are any memory of the device.
 */

MORI_API int mori_shmem_put(struct mori_shmem *shmem, void *to, const void *from, size_t bytes,
			    int peer, void *stream);
MORI_API int mori_shmem_get(struct mori_shmem *shmem, void *to, const void *from, size_t bytes,
			    int peer, void *stream);

/** mori_shmem_put_signal() - put, then set or add to @signal: who sees that, sees the data */
MORI_API int mori_shmem_put_signal(struct mori_shmem *shmem, void *to, const void *from,
				   size_t bytes, uint64_t *signal, enum mori_shmem_op op,
				   uint64_t value, int peer, void *stream);

/**
 * mori_shmem_atomic() - change a word on @peer
 * @expected: for MORI_SHMEM_COMPARE_SWAP
 * @old: device memory for the value before, or NULL
 */
MORI_API int mori_shmem_atomic(struct mori_shmem *shmem, uint64_t *word, enum mori_shmem_op op,
			       uint64_t value, uint64_t expected, uint64_t *old, int peer,
			       void *stream);

/** mori_shmem_wait() - hold @stream until a word of this rank's heap compares with @value */
MORI_API int mori_shmem_wait(struct mori_shmem *shmem, uint64_t *word,
			     enum mori_shmem_compare compare, uint64_t value, void *stream);

/** mori_shmem_fence() - earlier puts and atomics reach each peer before later ones */
MORI_API int mori_shmem_fence(struct mori_shmem *shmem, void *stream);

/** mori_shmem_quiet() - hold @stream until earlier puts and atomics are visible to all */
MORI_API int mori_shmem_quiet(struct mori_shmem *shmem, void *stream);

/** mori_shmem_barrier() - collective: quiet, and hold @stream until every rank has got here */
MORI_API int mori_shmem_barrier(struct mori_shmem *shmem, void *stream);

/**
 * mori_shmem_all_reduce() - collective: add f32, bf16 or fp16 in fp32, in order of rank, node by
 * node
 * @out: in the heap, like @in, which it may be; all NaN if the call fails on the device
 */
MORI_API int mori_shmem_all_reduce(struct mori_shmem *shmem, void *out, const void *in,
				   size_t count, enum mori_dtype dtype, void *stream);

#ifdef __cplusplus
}
#endif

#endif
