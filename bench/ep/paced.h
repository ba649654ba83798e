/* Calls with a delay among them, which stands for a slow rank or for the experts' work. */
#ifndef MORI_BENCH_EP_PACED_H
#define MORI_BENCH_EP_PACED_H

#include "bench/ep/bench.h"
#include "runtime/trace/timer.h"

enum mori_ep_pace {
	MORI_EP_NO_DELAY,
	MORI_EP_DELAY_AFTER,   /* after both halves */
	MORI_EP_DELAY_BETWEEN, /* between the halves */
	MORI_EP_PACES
};

/* A timer for each rank of a team. Starts zeroed. */
struct mori_ep_pacer {
	struct mori_ep_team *team;
	struct mori_timer timers[MORI_MAX_RANKS];
};

/** mori_ep_pacer_open() - close it even if this fails */
int mori_ep_pacer_open(struct mori_ep_pacer *pacer, struct mori_ep_team *team);
void mori_ep_pacer_close(struct mori_ep_pacer *pacer);

/** mori_ep_pacer_delay() - hold @member's own stream */
int mori_ep_pacer_delay(const struct mori_ep_pacer *pacer, const struct mori_ep_member *member,
			double usec);

/** mori_ep_capture() - make a graph of what @enqueue has each rank put on its own stream */
int mori_ep_capture(struct mori_ep_team *team,
		    int (*enqueue)(struct mori_ep_member *member, const void *context),
		    const void *context, void **graph);

/** mori_ep_check_outputs() - check what the latest dispatch and combine left, if @bench verifies */
int mori_ep_check_outputs(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			  const struct mori_ep_truth *truth);

#endif
