/* An expert-parallel handle's state, shared by the files of this folder. */
#ifndef MORI_EP_EP_H
#define MORI_EP_EP_H

#include <mori/ep.h>

#include "kernels/ep/args.h"
#include "runtime/shmem/shmem.h"
#include "runtime/shmem/sized.h"

enum mori_ep_kernel {
	MORI_K_DISPATCH,
	MORI_K_COMBINE,
	MORI_K_PLAIN_DISPATCH,
	MORI_K_PLAIN_COMBINE,
	MORI_K_FILL_TABLE,
	MORI_K_EXPERTS_INDEX,
	MORI_K_EXPERTS_SCATTER,
	MORI_K_EXPERTS_GATHER,
	MORI_K_ROUTER,
	MORI_K_EXPORT,
	MORI_K_MARK_MASKED,
	MORI_EP_KERNELS
};

struct mori_ep_routing {
	struct mori_ep *ep;
	uint32_t *own, *routes; /* the routes are in its own memory, or in the caller's */
	int tokens;		/* -1 until a dispatch has been stored */
	unsigned mask_clears;	/* the handle's count when the dispatch was stored */
};

/* A validated launch. */
struct mori_ep_run {
	enum mori_ep_kernel kernel;
	int blocks, threads; /* blocks for each rank */
};

struct mori_ep {
	struct mori_shmem *shmem;
	struct mori_ep_config config; /* with the defaults filled in */
	struct mori_ep_shape shape;
	struct mori_link link;
	char *symmetric;
	uint32_t *routes; /* of the latest dispatch. The arrays below follow them. */
	uint64_t *table;
	int32_t *slot_counts, *positions;
	struct mori_gpu_kernel kernels[MORI_EP_KERNELS];
	struct {
		int threads, blocks;
	} resident[MORI_EP_KERNELS]; /* cached: how many blocks can run at once */
	uint64_t bad_ids_reported;
	unsigned mask_clears;			/* how often the mask has been cleared */
	struct mori_ep_export_report *exported; /* in the flat layout */
	int export_blocks;			/* of the latest export, or 0 */

	struct {
		bool made, weighted, by_column;
		bool into, dense_scales; /* then these are not where the shape has them */
		int hidden;
		enum mori_dtype dtype;
		int group_rows; /* 0 until the rows have been grouped */
	} latest;		/* dispatch */
	/* The latest dispatch and combine. If pending, it awaits its receive half. */
	struct mori_ep_launched {
		bool pending;
		struct mori_ep_run run;
		struct mori_ep_launch launch;
	} dispatch, combine;
};

extern const struct mori_program mori_ep_program;

/* The ranks that a handle is for. */
struct mori_ep_job {
	int ranks, node_ranks;
	bool rail_only;
};

/** mori_ep_resolve_config() - check @config, and fill in its defaults other than the path */
int mori_ep_resolve_config(struct mori_ep_config *config, struct mori_ep_job job);

/**
 * mori_ep_lay_out() - place the arrays of a resolved @config in the heap, from @start on
 * Return: where they end.
 */
size_t mori_ep_lay_out(const struct mori_ep_config *config, struct mori_ep_job job, size_t start,
		       struct mori_ep_shape *shape);

/** mori_ep_goes_direct() - whether the tokens of a resolved @config reach other nodes with no relay
 */
bool mori_ep_goes_direct(const struct mori_ep_config *config, struct mori_ep_job job);

/** mori_ep_place_records() - place the @fields of a batch's records; gives the bytes of a slot */
size_t mori_ep_place_records(const struct mori_ep_shape *shape, size_t row_bytes,
			     struct mori_ep_array *fields);

/** mori_ep_place_sums() - the same for a batch's sums */
size_t mori_ep_place_sums(const struct mori_ep_shape *shape, size_t wire_bytes, bool with_weights,
			  struct mori_ep_array *fields);

/** mori_ep_quant_of() - check a quantisation of rows of @hidden, and give it as kernels take it */
int mori_ep_quant_of(enum mori_ep_quant quant, enum mori_ep_scale_format format, int hidden,
		     struct mori_quant *out);

/** mori_ep_wire_of() - a valid @wire as kernels take it */
struct mori_quant mori_ep_wire_of(enum mori_ep_wire wire, bool fnuz);

/** mori_ep_find_kernel() - look up a kernel, loading them all if this is the first */
int mori_ep_find_kernel(struct mori_shmem *shmem, const char *name, struct mori_gpu_kernel *out);

/** mori_ep_open_export() - allocate what exports report in, which may wait for running kernels */
int mori_ep_open_export(struct mori_ep *ep);

/** mori_ep_reweigh() - enqueue sending a combine's slot weights to the holders of its tokens */
int mori_ep_reweigh(struct mori_ep *ep, const struct mori_ep_combine_args *args, void *stream);

/** mori_ep_check_health() - the first check of every call: the handle exists and has not failed */
int mori_ep_check_health(struct mori_ep *ep);

/** mori_ep_report_bad_ids() - -ERANGE if kernels have skipped ids since the last such report */
int mori_ep_report_bad_ids(struct mori_ep *ep);

/** mori_ep_check_row() - fill in a call's row defaults, and check that it fits @widest */
int mori_ep_check_row(const struct mori_ep *ep, const char *call, enum mori_dtype widest,
		      enum mori_dtype *dtype, int *hidden);

/** mori_ep_check_array() - @pointer is aligned, and is not NULL if it is @needed */
int mori_ep_check_array(const char *call, const char *name, const void *pointer, bool needed,
			size_t alignment);

/** mori_ep_check_launch_group() - check that @eps can run in one launch */
int mori_ep_check_launch_group(struct mori_ep *const *eps, const void *args, int count);

/** mori_ep_plan_run() - choose a grid that can run at once with the device's other ranks' grids */
int mori_ep_plan_run(struct mori_ep *ep, enum mori_ep_kernel kernel, struct mori_ep_grid grid,
		     struct mori_ep_run *run);

/** mori_ep_plan_call() - the same for a @call that is described, and choose its kernel */
int mori_ep_plan_call(struct mori_ep *ep, enum mori_ep_kind kind, struct mori_ep_grid grid,
		      struct mori_ep_launched *call);

/** mori_ep_enqueue() - launch @halves of @call for @count @ranks, with @blocks for each */
int mori_ep_enqueue(struct mori_ep *ep, struct mori_ep_launched *call,
		    const struct mori_ep_rank *ranks, int count, int blocks, unsigned halves,
		    void *stream);

/** mori_ep_receive() - launch the receive half of @call, which is a @name */
int mori_ep_receive(struct mori_ep *ep, struct mori_ep_launched *call, const char *name,
		    void *stream);

/** mori_ep_streams() - whether a batch is so large that stores should bypass the cache */
bool mori_ep_streams(const struct mori_ep *ep, size_t tokens, size_t row_bytes);

static inline int mori_ep_launch(struct mori_ep *ep, struct mori_ep_run run, const void *args,
				 void *stream)
{
	return mori_gpu_launch(ep->shmem->gpu, &ep->kernels[run.kernel], run.blocks, run.threads,
			       args, stream);
}

#endif
