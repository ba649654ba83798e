/* One rank of a workload: its arrays, and the host's steps that fill and check them. */
#ifndef MORI_BENCH_EP_MEMBER_H
#define MORI_BENCH_EP_MEMBER_H

#include "bench/ep/reference.h"
#include "runtime/trace/timer.h"

enum mori_ep_phase {
	MORI_EP_DISPATCH,
	MORI_EP_COMBINE,
	MORI_EP_PHASES
};

struct mori_ep_member {
	const struct mori_ep_plan *plan;
	int rank;
	struct mori_shmem *shmem;
	struct mori_gpu *gpu;
	void *stream, *event;
	struct mori_timer timer; /* only for the workloads that have delays */

	struct mori_ep *ep;
	struct mori_ep_buffers buffers;
	struct mori_ep_dispatch_args dispatch;
	struct mori_ep_combine_args combine;
	char *arrays; /* on the device: the inputs, an external buffer and the outputs */
	struct mori_ep_checker *checker; /* the host steps' memory */
	char wrong[256];		 /* the first wrong data that it found, or empty */
};

/** mori_ep_member_bytes() - what a rank takes on its device beside the heap */
size_t mori_ep_member_bytes(const struct mori_ep_plan *plan);

/** mori_ep_member_init() - collective: create the handle and the arrays for @plan */
int mori_ep_member_init(struct mori_ep_member *member, const struct mori_ep_plan *plan);
void mori_ep_member_release(struct mori_ep_member *member);

/** mori_ep_member_call() - put a phase on @stream, in two halves if the plan splits calls */
int mori_ep_member_call(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream);

/* The same in two steps. The second has nothing to do unless the plan splits calls. */
int mori_ep_member_begin(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream);
int mori_ep_member_end(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream);

/** mori_ep_checker_create() - for a member that has its buffers; release it with free() */
struct mori_ep_checker *mori_ep_checker_create(const struct mori_ep_member *member);

/* A host step. Wrong data is no error: it is noted in the member, and the rank carries on. */
typedef int mori_ep_step(struct mori_ep_member *member, const struct mori_ep_truth *truth);

/** mori_ep_member_load() - give the rank its tokens */
mori_ep_step mori_ep_member_load;
/** mori_ep_member_poison() - fill the outputs with a value that is never a result */
mori_ep_step mori_ep_member_poison;
mori_ep_step mori_ep_member_check_dispatch;
/** mori_ep_member_run_experts() - play the experts, and fill combine's input */
mori_ep_step mori_ep_member_run_experts;
mori_ep_step mori_ep_member_check_combine;

#endif
