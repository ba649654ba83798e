/*
 * Expert-parallel dispatch and combine. Expert e lives on rank e / local_experts.
 *
 * Errors, threads, growing structs and calls with a stream are as in <mori/shmem.h>. The calls on
 * one handle must run in the order they were made. Every rank makes every dispatch and combine,
 * with no tokens if it has none. Pointers are to dense arrays in device memory.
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
#define MORI_EP_ROUTING_ALIGNMENT 16

enum mori_ep_combine_modes {
	MORI_EP_BOTH_MODES,
	MORI_EP_ZERO_COPY_ONLY,
	MORI_EP_EXTERNAL_ONLY,
};

/* How a batch crosses between nodes. Results do not depend on it. */
enum mori_ep_mode {
	MORI_EP_MODE_AUTO,	 /* latency for a rank's batch of up to 256 tokens */
	MORI_EP_MODE_THROUGHPUT, /* in chunks, which are read while more arrive */
	MORI_EP_MODE_LATENCY,	 /* one flag follows the whole batch */
};

/* How a token reaches a rank of another node. */
enum mori_ep_path {
	/* Relays; but with mask_late_ranks direct, if that is possible and adds at most 2 GiB. */
	MORI_EP_PATH_AUTO,
	MORI_EP_PATH_RELAY,  /* once for each node, through that node's rank on the same rail */
	MORI_EP_PATH_DIRECT, /* once for each rank; not with MORI_ENABLE_RAIL_ONLY */
};

/* Where received rows lie. Within a rank or an expert, they are ordered by source and token. */
enum mori_ep_layout {
	MORI_EP_LAYOUT_FLAT,   /* a row for each token that names any expert of this rank */
	MORI_EP_LAYOUT_EXPERT, /* a row for each token and local expert, packed by expert */
	MORI_EP_LAYOUT_PADDED, /* the same, as [local_experts][expert_rows] */
};

/* A launch's size for each rank. 0 is the default; results never depend on it. */
struct mori_ep_grid {
	int blocks;
	int waves; /* in a block; unused on the CPU */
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
	int max_received;			       /* rows; default: the most that can arrive */
	enum mori_ep_combine_modes combine_modes;      /* each takes a buffer in the heap */
	enum mori_ep_mode mode;
	struct mori_ep_grid grid;
	double timeout_seconds; /* default: that of the symmetric memory */
	int mask_late_ranks;	/* if 1, carry on without a rank that misses the deadline */
	int reserved;
	enum mori_ep_path path;
	enum mori_ep_layout layout;
	int expert_alignment; /* expert layout: each expert starts at a multiple of it; default 1 */
	int expert_rows;      /* padded layout: room for each expert; default: ranks * max_tokens */
};

/*
 * The handle's own arrays, which never move. Dispatch fills *count rows, which last until this
 * rank's next dispatch runs. In the flat layout they are the first rows. In the others, expert e
 * has expert_counts[e] rows from expert_offsets[e] on, and the rows between are not written.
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
	int32_t *expert_counts; /* [local_experts]: flat, the slots that name each; else its rows */
	void *results;		/* [capacity][combine's row]: zero-copy combine's input, or NULL */
	int32_t *expert_offsets; /* [local_experts + 1]; NULL in the flat layout */
	size_t scale_rows;	 /* the length of a column of MORI_EP_SCALES_BY_COLUMN */
};

/* How dispatch quantises bf16 rows. hidden is a multiple of the block. */
enum mori_ep_quant {
	MORI_EP_QUANT_NONE,
	MORI_EP_QUANT_FP8_BLOCKWISE, /* fp8, with a scale for each block of 128 */
	MORI_EP_QUANT_MXFP8,	     /* fp8, with an E8M0 scale for each block of 32 */
	MORI_EP_QUANT_MXFP4,	     /* E2M1, the even element in the low half; scales as mxfp8 */
};

/* A value is its code times its block's scale. The MX formats' scales are always E8M0. */
enum mori_ep_scale_format {
	MORI_EP_SCALE_F32,  /* the block's largest magnitude over the format's */
	MORI_EP_SCALE_POW2, /* that, rounded up to a power of two, in fp32 */
	MORI_EP_SCALE_E8M0, /* the same power of two, as one byte: its exponent plus 127 */
};

enum mori_ep_scale_layout {
	MORI_EP_SCALES_BY_ROW, /* [capacity][the config's scale_bytes] */
	/*
	 * Words of 4 bytes, as [scale_bytes / 4][scale_rows], and in the padded layout as
	 * [local_experts][scale_bytes / 4][scale_rows]. scale_bytes must be a multiple of 4.
	 */
	MORI_EP_SCALES_BY_COLUMN,
};

enum mori_ep_dispatch_flags {
	MORI_EP_COUNT_EXPERTS = 1, /* fill expert_counts */
	MORI_EP_REPLAY = 2, /* take the ids from the routing, in place of storing them there */
	MORI_EP_IDS_64 = 4, /* ids are int64_t; they still arrive as int32_t */
	/*
	 * With quant: lay the scales out as if the config's scale_bytes were just what it makes.
	 * All ranks must agree on it.
	 */
	MORI_EP_DENSE_SCALES = 8,
	/*
	 * The caller records this call for a backward pass. It changes no result. The call fails
	 * unless all ranks agree on it, since otherwise only some would start that pass.
	 */
	MORI_EP_DISPATCH_GRADIENT = 16,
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
	/* With quant, rows are bf16 and scales is NULL. The results must fit the config. */
	enum mori_ep_quant quant;
	enum mori_dtype quant_dtype; /* the kind of fp8; default: the config's kind, or E4M3 */
	enum mori_ep_scale_format scale_format;
	enum mori_ep_scale_layout scale_layout; /* of the received scales, also without quant */
	/*
	 * Flat layout: if not NULL, the rows arrive here, and not in the buffers' rows. It is
	 * symmetric memory with room for into_rows, aligned to 16 bytes. Both must be the same on
	 * every rank, which is not checked. It must not overlap an input.
	 */
	void *into;
	size_t into_rows;
};

enum mori_ep_combine_flags {
	MORI_EP_ZERO_COPY = 1,	 /* the rows are in the buffers' results */
	MORI_EP_SUM_WEIGHTS = 2, /* add up weights too, like a second row */
	MORI_EP_WEIGH = 4,	 /* multiply by slot_weights, and not by the dispatched weights */
	MORI_EP_SLOT_IDS_64 = 8, /* slot_ids are int64_t */
	MORI_EP_COMBINE_GRADIENT = 16, /* as MORI_EP_DISPATCH_GRADIENT */
};

/* How bf16 rows from an external buffer travel. */
enum mori_ep_wire {
	MORI_EP_WIRE_PLAIN,
	MORI_EP_WIRE_FP8_DIRECT,    /* cast; what is too large saturates */
	MORI_EP_WIRE_FP8_BLOCKWISE, /* with a scale for every 128 elements */
	MORI_EP_WIRE_FP4_BLOCKWISE, /* E2M1, with an fp32 scale for every 32 elements */
};

/* Ranks must agree on all but the tokens, the pointers and the grid. */
struct mori_ep_combine_args {
	size_t size;
	int tokens;	       /* as in the matching dispatch */
	int hidden;	       /* default: the config's */
	enum mori_dtype dtype; /* default: the config's */
	unsigned flags;
	enum mori_ep_wire wire;
	enum mori_dtype wire_dtype;	       /* the kind of fp8; default: MORI_DTYPE_FP8_E4M3 */
	const void *rows;		       /* one for each received row, in the same place */
	const float *weights;		       /* [count][top_k] */
	void *out;			       /* [tokens][hidden] */
	float *out_weights;		       /* [tokens][top_k] */
	const struct mori_ep_routing *routing; /* default: that of the latest dispatch */
	struct mori_ep_grid grid;
	/* The capacity minus the rows in `rows` and `weights`. The call fails if more arrived. */
	size_t rows_lacking;
	/*
	 * For MORI_EP_WEIGH, in a layout by expert: [tokens][top_k] of this rank's own tokens. A
	 * row is multiplied by the weights of the slots that name its expert, and left out if they
	 * add up to 0. Across nodes the weights are first sent to the ranks that add, which needs a
	 * routing, and replaces the weights in it.
	 */
	const void *slot_ids;
	const float *slot_weights;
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

struct mori_ep_count_args {
	size_t size;
	int rank, local_experts; /* the experts from rank * local_experts on are counted */
	int top_k;
	int reserved;
	const int32_t *ids;  /* [*rows][top_k] */
	const int32_t *rows; /* one number, in device memory too */
	int32_t *counts;     /* [local_experts] */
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

/* Where a batch will go. An id out of range goes nowhere. */
struct mori_ep_tally_args {
	size_t size;
	int tokens, top_k;
	int experts;	 /* of the job: a multiple of the ranks, and at most 6144 */
	int ids_64;	 /* if not 0, ids are int64_t */
	const void *ids; /* [tokens][top_k] */
	/*
	 * The slots that name each expert, then the tokens for each rank, and then for each node.
	 * It is aligned to 8 bytes, and has room for an even number.
	 */
	int32_t *counts;
	uint8_t *in_rank; /* [tokens][ranks]: 1 if the token goes there, else 0 */
};

/* What the latest dispatch delivered in the flat layout, in the caller's arrays. Any may be NULL.
 */
struct mori_ep_export_args {
	size_t size;
	int room;	  /* rows in each array */
	int pads;	  /* if not 0, the rows past the count get ids of -1 and weights of 0 */
	int64_t *ids;	  /* [room][top_k]: numbers of local experts; -1 in the other slots */
	float *weights;	  /* [room][top_k]: 0 in those other slots */
	int32_t *origins; /* [room] */
	void *scales;	  /* [room][scale_bytes], if they came by row */
	void *rows;	  /* [room][the call's row], if they came to the buffers' rows */
	/* An input: mori_ep_tally()'s in_rank, which is compared with where the tokens went. */
	const uint8_t *in_rank;
};

/**
 * mori_ep_heap_bytes() - get the heap size that one handle needs, for ranks on one node
 *
 * The size leaves no room for other allocations. Returns 0, or -EINVAL for a bad config.
 */
MORI_API int mori_ep_heap_bytes(const struct mori_ep_config *config, int ranks, size_t *bytes);

/**
 * mori_ep_heap_bytes_across() - get the heap size that one handle needs, for ranks on several nodes
 *
 * ranks is a multiple of ranks_per_node. Returns 0, or -EINVAL for a bad config.
 */
MORI_API int mori_ep_heap_bytes_across(const struct mori_ep_config *config, int ranks,
				       int ranks_per_node, size_t *bytes);

/**
 * mori_ep_scale_bytes() - get the scale_bytes that a config needs for a quantising dispatch
 *
 * Returns the bytes, rounded up to a multiple of 4, or -EINVAL.
 */
MORI_API int mori_ep_scale_bytes(enum mori_ep_quant quant, enum mori_ep_scale_format format,
				 int hidden);

/**
 * mori_ep_create() - create a handle for dispatch and combine, with its buffers in the heap
 *
 * Collective. shmem must outlive the handle. No data of an earlier handle can land in the new one.
 *
 * Returns 0, -EINVAL if the config is bad or differs between ranks, or an error of
 * mori_shmem_malloc().
 */
MORI_API int mori_ep_create(struct mori_shmem *shmem, const struct mori_ep_config *config,
			    struct mori_ep **out);

/**
 * mori_ep_destroy() - destroy a handle, and free its buffers
 *
 * Every rank calls it, once its own streams are idle. ep may be NULL.
 */
MORI_API void mori_ep_destroy(struct mori_ep *ep);

/**
 * mori_ep_get_buffers() - get the device addresses of a handle's arrays
 *
 * Set the size field of buffers first. The addresses never change. Returns 0 or -EINVAL.
 */
MORI_API int mori_ep_get_buffers(const struct mori_ep *ep, struct mori_ep_buffers *buffers);

/**
 * mori_ep_status() - get the first failure of a handle's kernels, without waiting
 *
 * status receives the details, and may be NULL. After a failure the count is 0, combine's output is
 * NaN, and every further call fails.
 *
 * -ERANGE is the exception. It means that dispatch skipped ids that were neither -1 nor an
 * expert's. It is returned once, by this call, mori_ep_synchronize() or the end of a combine,
 * whichever is first. That combine has still been enqueued, and the handle stays usable.
 *
 * Returns 0, or one of the errors listed at struct mori_status.
 */
MORI_API int mori_ep_status(const struct mori_ep *ep, struct mori_status *status);

/**
 * mori_ep_synchronize() - wait until a stream is idle, and get the handle's status
 *
 * Returns as mori_ep_status() does, or -ETIMEDOUT if the stream stays busy long after the kernels'
 * own timeouts.
 */
MORI_API int mori_ep_synchronize(struct mori_ep *ep, void *stream);

/**
 * mori_ep_get_mask() - get the ranks that this rank has masked, without waiting
 *
 * masked receives 1 or 0 for each rank, and room is its length. masked may be NULL. Tokens for a
 * masked rank's experts are not sent, and its rows are left out of combine's sums.
 * The ranks behind a masked relay are in the mask too, until the calls take a detour to them.
 *
 * Returns the number of masked ranks, or -EINVAL.
 */
MORI_API int mori_ep_get_mask(const struct mori_ep *ep, uint8_t *masked, size_t room);

/**
 * mori_ep_clear_mask() - let all masked ranks rejoin, and clear any failure
 *
 * Collective, including the masked ranks. Each rank's streams must be idle.
 *
 * Returns 0 or a negative errno. If a rank is dead, the call fails and changes nothing.
 */
MORI_API int mori_ep_clear_mask(struct mori_ep *ep);

/**
 * mori_ep_mask_rank() - mask a rank now, without waiting for it to miss a deadline
 *
 * Every other rank makes the call too, while its streams are idle. The rows of a rank behind a
 * relay stop once that relay has made it. Returns 0 or a negative errno.
 */
MORI_API int mori_ep_mask_rank(struct mori_ep *ep, int rank);

/**
 * mori_ep_restart() - clear this rank's mask and any failure, without waiting for the other ranks
 *
 * It takes the place of mori_ep_clear_mask() if a rank is dead. The streams of all living ranks
 * must be idle before any makes the call, and all must have returned before any dispatches.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_ep_restart(struct mori_ep *ep);

/**
 * mori_ep_mark_masked() - enqueue setting the word of each masked rank to 1
 *
 * masked has a word for each rank, in device memory. The other words are not written, so several
 * handles can mark one array. A rank whose handle has failed marks itself.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_ep_mark_masked(struct mori_ep *ep, int32_t *masked, void *stream);

/**
 * mori_ep_dispatch() - enqueue sending each token to every rank that has one of its experts
 *
 * Every rank makes the call, with 0 tokens if it has none. The rows arrive in the arrays of
 * mori_ep_get_buffers().
 *
 * Returns 0, -EINVAL for a bad argument, -EBUSY while a split call lacks its receive half, or the
 * failure in the handle's status.
 */
MORI_API int mori_ep_dispatch(struct mori_ep *ep, const struct mori_ep_dispatch_args *args,
			      void *stream);

/**
 * mori_ep_combine() - enqueue returning the experts' rows to their tokens' ranks, and adding them
 *
 * Every rank makes the call. A token's rows are added in fp32, in order of rank, and no weight is
 * applied. In the layouts by expert they are added in order of expert, each times its dispatched
 * weight. Across nodes, each relay's or direct peer's sum is rounded to the call's type and wire,
 * and those sums are added.
 *
 * Returns as mori_ep_dispatch() does, or -ERANGE as described at mori_ep_status().
 */
MORI_API int mori_ep_combine(struct mori_ep *ep, const struct mori_ep_combine_args *args,
			     void *stream);

/**
 * mori_ep_dispatch_send() - enqueue the first half of a dispatch
 *
 * Follow it with mori_ep_dispatch_receive(), and leave the input arrays unchanged until then. Other
 * work may go between the halves. Returns as mori_ep_dispatch() does.
 */
MORI_API int mori_ep_dispatch_send(struct mori_ep *ep, const struct mori_ep_dispatch_args *args,
				   void *stream);

/**
 * mori_ep_dispatch_receive() - enqueue the second half of a dispatch, which waits for the rows
 *
 * flags is 0, or MORI_EP_COUNT_EXPERTS if the first half did not ask for the counts.
 *
 * Returns 0, -EINVAL if no first half is pending, or the failure in the handle's status.
 */
MORI_API int mori_ep_dispatch_receive(struct mori_ep *ep, unsigned flags, void *stream);

/**
 * mori_ep_combine_send() - enqueue the first half of a combine
 *
 * Follow it with mori_ep_combine_receive(), and leave the input arrays unchanged until then. Other
 * work may go between the halves. Returns as mori_ep_dispatch() does.
 */
MORI_API int mori_ep_combine_send(struct mori_ep *ep, const struct mori_ep_combine_args *args,
				  void *stream);

/**
 * mori_ep_combine_receive() - enqueue the second half of a combine, which writes the output
 *
 * Returns 0, -EINVAL if no first half is pending, or an error of mori_ep_status().
 */
MORI_API int mori_ep_combine_receive(struct mori_ep *ep, void *stream);

/**
 * mori_ep_dispatch_together() - enqueue the dispatches of several ranks in one launch
 *
 * eps and args have count entries, up to 16. The ranks are in this process and share a device.
 * Returns as mori_ep_dispatch() does.
 */
MORI_API int mori_ep_dispatch_together(struct mori_ep *const *eps,
				       const struct mori_ep_dispatch_args *const *args, int count,
				       void *stream);

/**
 * mori_ep_combine_together() - enqueue the combines of several ranks in one launch
 *
 * eps and args have count entries, up to 16. The ranks are in this process and share a device.
 * Returns as mori_ep_combine() does.
 */
MORI_API int mori_ep_combine_together(struct mori_ep *const *eps,
				      const struct mori_ep_combine_args *const *args, int count,
				      void *stream);

/**
 * mori_ep_routing_create() - create an object that keeps one dispatch's routing
 *
 * Pass it to a dispatch, and then to a later combine or replay. The call allocates device memory,
 * so make it outside a graph capture. ep must outlive the routing.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_ep_routing_create(struct mori_ep *ep, struct mori_ep_routing **out);

/**
 * mori_ep_routing_destroy() - destroy a routing
 *
 * No kernel may still use it. routing may be NULL.
 */
MORI_API void mori_ep_routing_destroy(struct mori_ep_routing *routing);

/**
 * mori_ep_routing_bytes() - get the size of the device memory that holds one of a handle's routings
 *
 * That memory starts with the count of received rows, and ends with the ids that were sent, as
 * [max_tokens][top_k]. Both are int32_t. It holds no address, so a copy of it is as good.
 */
MORI_API size_t mori_ep_routing_bytes(const struct mori_ep *ep);

/**
 * mori_ep_routing_attach() - make a routing stand for the caller's memory in later calls
 *
 * This lets a framework's allocator hold routings, also in a graph capture. memory is
 * mori_ep_routing_bytes() of device memory, at a multiple of MORI_EP_ROUTING_ALIGNMENT, or NULL for
 * the routing's own. tokens is the number that was sent by the dispatch which the memory holds, or
 * -1 if it holds none. That dispatch must be later than the last mori_ep_clear_mask(). Calls that
 * are already enqueued keep the memory that they were given.
 *
 * Returns 0 or -EINVAL.
 */
MORI_API int mori_ep_routing_attach(struct mori_ep_routing *routing, void *memory, int tokens);

/**
 * mori_ep_routing_count() - get the device address of the count of rows that a routing's dispatch
 * received
 */
MORI_API const int32_t *mori_ep_routing_count(const struct mori_ep_routing *routing);

/**
 * mori_ep_group() - enqueue copying each received row to the group of every local expert that it
 * names
 *
 * It uses the latest dispatch, and involves no other rank. A group that overflows sets the handle's
 * status to -EOVERFLOW.
 *
 * Returns 0, -EINVAL, or the failure in the handle's status.
 */
MORI_API int mori_ep_group(struct mori_ep *ep, const struct mori_ep_groups *groups, void *stream);

/**
 * mori_ep_ungroup() - enqueue making combine's input from the experts' grouped outputs
 *
 * Each received row becomes the sum of its local experts' rows, times the dispatched weights. Of
 * the arrays in groups only rows is read, and group_rows is as in mori_ep_group(). out is
 * [count][hidden], such as the buffers' results.
 *
 * Returns 0, -EINVAL, or the failure in the handle's status.
 */
MORI_API int mori_ep_ungroup(struct mori_ep *ep, const struct mori_ep_groups *groups, void *out,
			     void *stream);

/**
 * mori_ep_count() - enqueue counting the slots that name each local expert
 *
 * It gives what MORI_EP_COUNT_EXPERTS does, for any ids. It needs no handle, and involves no other
 * rank. Returns 0 or a negative errno.
 */
MORI_API int mori_ep_count(struct mori_shmem *shmem, const struct mori_ep_count_args *args,
			   void *stream);

/**
 * mori_ep_route() - enqueue choosing each token's top_k experts and their weights from logits
 *
 * It involves no other rank. Returns 0, -EINVAL, or the failure in the handle's status.
 */
MORI_API int mori_ep_route(struct mori_ep *ep, const struct mori_ep_router_args *args,
			   void *stream);

/**
 * mori_ep_tally() - enqueue counting a batch's tokens for each expert, rank and node
 *
 * It needs no handle, and involves no other rank. The first call loads the kernels, so make it
 * outside a graph capture. Returns 0 or a negative errno.
 */
MORI_API int mori_ep_tally(struct mori_shmem *shmem, const struct mori_ep_tally_args *args,
			   void *stream);

/**
 * mori_ep_export() - enqueue copying out what the latest dispatch delivered, with local ids
 *
 * It involves no other rank. If more rows came than there is room for, or in_rank is wrong, the
 * next export or mori_ep_export_wait() says so.
 *
 * Returns 0, -EINVAL, -EOVERFLOW, or the failure in the handle's status.
 */
MORI_API int mori_ep_export(struct mori_ep *ep, const struct mori_ep_export_args *args,
			    void *stream);

/**
 * mori_ep_export_wait() - wait for the latest export, and get its counts in host memory
 *
 * counts receives the rows, and then the slots that name each local expert.
 *
 * Returns as mori_ep_export() or mori_ep_synchronize() does. With -ERANGE, counts is still filled.
 */
MORI_API int mori_ep_export_wait(struct mori_ep *ep, int32_t *counts, void *stream);

#ifdef __cplusplus
}
#endif

#endif
