/*
 * Expert-parallel dispatch and combine. Expert e lives on rank e / local_experts.
 *
 * Errors, threads, growing structs and calls with a stream are as in <mori/shmem.h>. Those on one
 * handle must run in the order they were made. Every rank makes every dispatch and combine, with no
 * tokens if it has none. Pointers are to dense arrays in device memory.
 */
#ifndef MORI_EP_H
#define MORI_EP_H

#include <mori/shmem.h>

#ifdef __cplusplus
extern "C" {
#endif

struct mori_ep;
/* One dispatch's routing, kept so that combine or a replay can follow later dispatches. */
struct mori_ep_routing;

enum mori_ep_combine_modes {
	MORI_EP_BOTH_MODES,
	MORI_EP_ZERO_COPY_ONLY,
	MORI_EP_EXTERNAL_ONLY,
};

/* How a batch crosses between nodes. Results do not depend on it. */
enum mori_ep_mode {
	MORI_EP_MODE_AUTO,	 /* latency for a rank's batch of up to 256 tokens */
	MORI_EP_MODE_THROUGHPUT, /* counts go first; rows are passed on while more arrive */
	MORI_EP_MODE_LATENCY,	 /* no counts go first: rows follow their manifest */
};

/* A launch's size for each rank. 0 is the default; results never depend on it. */
struct mori_ep_grid {
	int blocks;
	int waves; /* in a block; the CPU has no use for it */
};

/* The same on every rank, but for the grid and the timeout. */
struct mori_ep_config {
	size_t size;
	int max_tokens; /* that a rank sends in one call */
	int hidden;	/* the most elements in a row */
	int local_experts;
	int top_k;
	enum mori_dtype dispatch_dtype, combine_dtype; /* the widest that calls will use */
	int scale_bytes;			       /* for each token; may be 0 */
	int max_received;			       /* default: ranks * max_tokens */
	enum mori_ep_combine_modes combine_modes;      /* each takes a buffer in the heap */
	enum mori_ep_mode mode;
	struct mori_ep_grid grid;
	double timeout_seconds; /* default: that of the symmetric memory */
	int mask_late_ranks;	/* if 1, carry on without a rank that misses the deadline */
	int reserved;
};

/*
 * The handle's own arrays, which never move. Dispatch fills the first *count rows, in order of
 * source rank and then token, and they last until this rank's next dispatch runs.
 */
struct mori_ep_buffers {
	size_t size;
	size_t capacity; /* rows in each array */
	int32_t *count;
	void *rows;		/* [capacity][the call's row] */
	int32_t *ids;		/* [capacity][top_k], as they were sent */
	float *weights;		/* [capacity][top_k] */
	void *scales;		/* [capacity][scale_bytes] */
	int32_t *origins;	/* source rank * max_tokens + source token */
	int32_t *expert_counts; /* [local_experts]: the received slots that name each */
	void *results;		/* [capacity][combine's row]: zero-copy combine's input, or NULL */
};

enum mori_ep_dispatch_flags {
	MORI_EP_COUNT_EXPERTS = 1, /* fill expert_counts */
	MORI_EP_REPLAY = 2, /* take the ids from the routing, in place of storing them there */
};

struct mori_ep_dispatch_args {
	size_t size;
	int tokens;
	int hidden;	       /* default: the config's */
	enum mori_dtype dtype; /* default: the config's */
	unsigned flags;
	const void *rows;		 /* [tokens][hidden] */
	const int32_t *ids;		 /* [tokens][top_k]; -1 is an empty slot */
	const float *weights;		 /* [tokens][top_k], or NULL to send none */
	const void *scales;		 /* [tokens][scale_bytes], or NULL to send none */
	struct mori_ep_routing *routing; /* may be NULL */
	struct mori_ep_grid grid;
};

enum mori_ep_combine_flags {
	MORI_EP_ZERO_COPY = 1,	 /* the rows are in the buffers' results */
	MORI_EP_SUM_WEIGHTS = 2, /* add up weights too, like a second row */
};

/* How bf16 rows from an external buffer travel. */
enum mori_ep_wire {
	MORI_EP_WIRE_PLAIN,
	MORI_EP_WIRE_FP8_DIRECT,    /* cast; what is too large saturates */
	MORI_EP_WIRE_FP8_BLOCKWISE, /* with a scale for every 128 elements */
};

/* Ranks must agree on all but the tokens, the pointers and the grid. */
struct mori_ep_combine_args {
	size_t size;
	int tokens;	       /* as in the dispatch that it answers */
	int hidden;	       /* default: the config's */
	enum mori_dtype dtype; /* default: the config's */
	unsigned flags;
	enum mori_ep_wire wire;
	enum mori_dtype wire_dtype;	       /* the kind of fp8; default: MORI_DTYPE_FP8_E4M3 */
	const void *rows;		       /* [count][hidden]: row i answers received row i */
	const float *weights;		       /* [count][top_k] */
	void *out;			       /* [tokens][hidden] */
	float *out_weights;		       /* [tokens][top_k] */
	const struct mori_ep_routing *routing; /* default: that of the latest dispatch */
	struct mori_ep_grid grid;
	/* The capacity less what rows and weights hold; the call fails if more rows came. */
	size_t rows_lacking;
};

/* The latest dispatch's rows, grouped by local expert, each group in the order of arrival. */
struct mori_ep_groups {
	size_t size;
	int group_rows;	       /* room in each group; default: the capacity */
	int hidden;	       /* default: the latest dispatch's */
	enum mori_dtype dtype; /* default: the latest dispatch's */
	int reserved;
	void *rows;	  /* [local_experts][group_rows][hidden] */
	int32_t *counts;  /* [local_experts] */
	int32_t *origins; /* [local_experts][group_rows], or NULL */
	void *scales;	  /* [local_experts][group_rows][scale_bytes], or NULL */
};

enum mori_ep_scoring {
	MORI_EP_SOFTMAX,
	MORI_EP_SIGMOID,
	MORI_EP_LOGITS,
};

struct mori_ep_router_args {
	size_t size;
	int tokens;
	enum mori_dtype dtype; /* f32, bf16 or fp16 */
	enum mori_ep_scoring scoring;
	int renormalize;    /* if not 0, a token's weights add up to 1 */
	const void *logits; /* [tokens][ranks * local_experts] */
	int32_t *ids;	    /* [tokens][top_k], best first; ties go to the lower id */
	float *weights;	    /* [tokens][top_k] */
};

/** mori_ep_heap_bytes() - the size of a heap that holds one such handle and nothing else */
MORI_API int mori_ep_heap_bytes(const struct mori_ep_config *config, int ranks, size_t *bytes);

/** mori_ep_heap_bytes_across() - the same for ranks that are on several nodes */
MORI_API int mori_ep_heap_bytes_across(const struct mori_ep_config *config, int ranks,
				       int ranks_per_node, size_t *bytes);

/**
 * mori_ep_create() - collective; @shmem must outlive the handle
 * Return: 0, -EINVAL, or as mori_shmem_malloc(). No earlier handle's data can land in a new one.
 */
MORI_API int mori_ep_create(struct mori_shmem *shmem, const struct mori_ep_config *config,
			    struct mori_ep **out);

/** mori_ep_destroy() - every rank calls it, once its own streams are idle; accepts NULL */
MORI_API void mori_ep_destroy(struct mori_ep *ep);

MORI_API int mori_ep_get_buffers(const struct mori_ep *ep, struct mori_ep_buffers *buffers);

/**
 * mori_ep_status() - 0, or the first failure of this handle's kernels; it never waits
 * @status: may be NULL
 *
 * After a failure the count is 0, combine's output is NaN, and every further call fails.
 * -ERANGE is no such failure. It says that dispatch has skipped ids that were neither -1 nor an
 * expert's. Of this call, mori_ep_synchronize() and the end of a combine, the first to find them
 * gives it. That combine has been made all the same, and the handle goes on.
 */
MORI_API int mori_ep_status(const struct mori_ep *ep, struct mori_status *status);

/** mori_ep_synchronize() - wait until @stream is idle, and return the status */
MORI_API int mori_ep_synchronize(struct mori_ep *ep, void *stream);

/**
 * mori_ep_get_mask() - the ranks that this one carries on without; it never waits
 * @masked: receives 1 or 0 for each rank, and has @room for that many; may be NULL
 * Return: how many are masked, or a negative errno.
 *
 * Tokens for a masked rank's experts are not sent, and its rows are left out of combine's sums.
 */
MORI_API int mori_ep_get_mask(const struct mori_ep *ep, uint8_t *masked, size_t room);

/**
 * mori_ep_clear_mask() - collective, with the masked ranks too, once each one's streams are idle
 *
 * Every rank starts afresh, with no mask and no failure. If one is dead, it fails and changes
 * nothing.
 */
MORI_API int mori_ep_clear_mask(struct mori_ep *ep);

/** mori_ep_dispatch() - send each token once to every rank that has one of its experts */
MORI_API int mori_ep_dispatch(struct mori_ep *ep, const struct mori_ep_dispatch_args *args,
			      void *stream);

/**
 * mori_ep_combine() - add each token's rows in fp32, in order of rank; no weight is applied
 *
 * Across nodes, each node's sum is rounded to the call's type and wire, and those are added.
 */
MORI_API int mori_ep_combine(struct mori_ep *ep, const struct mori_ep_combine_args *args,
			     void *stream);

/* The same in halves. The results are there, and the arrays free again, after the second. */
MORI_API int mori_ep_dispatch_send(struct mori_ep *ep, const struct mori_ep_dispatch_args *args,
				   void *stream);
/** @flags: MORI_EP_COUNT_EXPERTS, if the first half did not ask for it, or 0 */
MORI_API int mori_ep_dispatch_receive(struct mori_ep *ep, unsigned flags, void *stream);
MORI_API int mori_ep_combine_send(struct mori_ep *ep, const struct mori_ep_combine_args *args,
				  void *stream);
MORI_API int mori_ep_combine_receive(struct mori_ep *ep, void *stream);

/* The whole calls of up to 16 ranks of this process that share a device, in one launch. */
MORI_API int mori_ep_dispatch_together(struct mori_ep *const *eps,
				       const struct mori_ep_dispatch_args *const *args, int count,
				       void *stream);
MORI_API int mori_ep_combine_together(struct mori_ep *const *eps,
				      const struct mori_ep_combine_args *const *args, int count,
				      void *stream);

/** mori_ep_routing_create() - it allocates, so call it outside a capture; @ep must outlive it */
MORI_API int mori_ep_routing_create(struct mori_ep *ep, struct mori_ep_routing **out);
MORI_API void mori_ep_routing_destroy(struct mori_ep_routing *routing);
/** mori_ep_routing_count() - where the device keeps the count of the routing's dispatch */
MORI_API const int32_t *mori_ep_routing_count(const struct mori_ep_routing *routing);

/** mori_ep_group() - copy each received row to the group of every local expert that it names */
MORI_API int mori_ep_group(struct mori_ep *ep, const struct mori_ep_groups *groups, void *stream);

/**
 * mori_ep_ungroup() - make combine's input from the experts' outputs, applying the weights sent
 * @groups: only its rows are read; group_rows is as in mori_ep_group()
 * @out: [count][hidden], such as the buffers' results
 */
MORI_API int mori_ep_ungroup(struct mori_ep *ep, const struct mori_ep_groups *groups, void *out,
			     void *stream);

/** mori_ep_route() - choose each token's top_k experts, and their weights */
MORI_API int mori_ep_route(struct mori_ep *ep, const struct mori_ep_router_args *args,
			   void *stream);

#ifdef __cplusplus
}
#endif

#endif
