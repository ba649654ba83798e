/* An expert-parallel handle's state, shared by the files of this folder. */
#ifndef MORI_EP_EP_H
#define MORI_EP_EP_H

#include <mori/ep.h>

#include "kernels/ep/args.h"
#include "runtime/shmem/shmem.h"
#include "runtime/shmem/sized.h"

enum mori_ep_kernel {
	MORI_K_COMBINE, /* plus an enum mori_row_format */
	MORI_K_DISPATCH = MORI_K_COMBINE + MORI_FORMATS,
	MORI_K_EXPERTS_INDEX,
	MORI_K_EXPERTS_SCATTER,
	MORI_K_EXPERTS_GATHER,
	MORI_K_ROUTER,
	MORI_EP_KERNELS
};

struct mori_ep_routing {
	struct mori_ep *ep;
	struct mori_ep_routes routes; /* one allocation, from its sizes on */
	int tokens;		      /* -1 until a dispatch has been stored */
	unsigned mask_clears;	      /* the handle's count when the dispatch was stored */
};

/* A validated launch. */
struct mori_ep_run {
	enum mori_ep_kernel kernel;
	int blocks, threads;
	int asked_blocks; /* before a small call reduced them */
};

struct mori_ep {
	struct mori_shmem *shmem;
	struct mori_ep_config config; /* with the defaults filled in */
	struct mori_ep_shape shape;
	struct mori_link link;
	char *symmetric;
	struct mori_ep_routes
		routes; /* of the latest dispatch; one allocation, from its sizes on */
	int32_t *positions, *expert_counts;
	struct mori_gpu_kernel kernels[MORI_EP_KERNELS];
	struct {
		int threads, blocks;
	} resident[MORI_EP_KERNELS]; /* cached: how many blocks can run at once */
	uint64_t bad_ids_reported;
	struct mori_ep_mask *mask; /* NULL unless mask_late_ranks is set */
	unsigned mask_clears;	   /* how often the mask has been cleared */

	struct {
		bool made, weighted;
		int hidden;
		enum mori_dtype dtype;
		int group_rows; /* 0 until the rows have been grouped */
	} latest;		/* dispatch */
	/* Send halves that await their receive half. */
	bool dispatching, combining;
	struct mori_ep_run dispatch_run, combine_run;
	struct mori_ep_dispatch_launch dispatch;
	struct mori_ep_combine_launch combine;
};

extern const struct mori_program mori_ep_program, mori_ep_net_program;

/**
 * mori_ep_lay_out() - check @config and fill in its defaults, and place the arrays from @start on
 * @end: where they end
 */
int mori_ep_lay_out(struct mori_ep_config *config, int ranks, int node_ranks, size_t start,
		    struct mori_ep_shape *shape, size_t *end);

/** mori_ep_place() - the offset of an array that is put at *@end, which moves past it */
uint64_t mori_ep_place(size_t *end, size_t rows, size_t row_bytes);

/** mori_ep_widest_staged() - the most that mori_ep_staged_bytes() can be for a handle */
size_t mori_ep_widest_staged(const struct mori_ep_config *config);

/* mask.c; the launch is of the handle's dispatch or combine, according to @run. */
void mori_ep_mask_lay_out(const struct mori_ep_config *config, int ranks, bool spans_nodes,
			  struct mori_ep_shape *shape, size_t *end);
int mori_ep_mask_open(struct mori_ep *ep);
int mori_ep_mask_launch(struct mori_ep *ep, struct mori_ep_run run, int ranks, void *stream);

/** mori_ep_staged_bytes() - the room that a pushed row takes at its origin */
uint32_t mori_ep_staged_bytes(enum mori_row_format format, uint32_t row_bytes);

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

/** mori_ep_streams() - whether a batch is so large that stores should bypass the cache */
bool mori_ep_streams(const struct mori_ep *ep, size_t tokens, size_t row_bytes);

static inline int mori_ep_launch(struct mori_ep *ep, struct mori_ep_run run, int ranks,
				 const void *args, void *stream)
{
	if (ep->mask && run.kernel <= MORI_K_DISPATCH)
		return mori_ep_mask_launch(ep, run, ranks, stream);
	return mori_gpu_launch(ep->shmem->gpu, &ep->kernels[run.kernel], run.blocks * ranks,
			       run.threads, args, stream);
}

/* The last step of dispatch and combine. If it fails, the kernel has still been launched. */
static inline int mori_ep_end_call(struct mori_ep *ep, int err, unsigned halves, void *stream)
{
	if (err || !(halves & MORI_EP_RECEIVE))
		return err;
	return mori_network_end_call(ep->shmem, ep->config.timeout_seconds, stream);
}

#endif
