/* From a seed to a job and its schedule. */
#include <stdio.h>

#include "tests/faults/faults.h"

static uint64_t state;

static int draw(int choices)
{
	uint64_t mixed = state += UINT64_C(0x9e3779b97f4a7c15);

	mixed = (mixed ^ mixed >> 31) * UINT64_C(0xd6e8feb86659fd93);
	return (int)((mixed ^ mixed >> 32) % choices);
}

static bool suits(const struct plan *plan, const struct fault *fault)
{
	if (fault->kind <= LINK_DOWN)
		return plan->per_node < plan->workers;
	if (fault->kind == REMOVE)
		return plan->job == IO && fault->worker;
	return true;
}

bool plan_has_relays(const struct plan *plan)
{
	return plan->rail_only || plan->path == MORI_EP_PATH_RELAY;
}

static void draw_episode(const struct plan *plan, struct fault *fault)
{
	static const enum fault_kind kinds[] = { KILL, KILL, FORK_AND_KILL, STOP,     STOP,
						 SLOW, SLOW, ONE_WAY,	    LINK_DOWN };
	int nodes = plan->workers / plan->per_node;

	/* Of two nodes that cannot hear each other, neither is the one out. */
	fault->kind = kinds[draw(ARRAY_SIZE(kinds) - (nodes < 3 ? 2 : 0))];
	fault->worker = draw(plan->workers);
	fault->after_ms = draw(300);
	fault->whole_node = plan->per_node == 1 || fault->kind <= LINK_DOWN ||
			    (nodes > 2 - (fault->kind == KILL) && !draw(3));
	fault->rejoins = fault->kind == SLOW && draw(2);
	fault->fails_first = !fault->rejoins && !draw(3);
}

static void draw_masking(struct plan *plan)
{
	static const int layouts[][2] = {
		{ 3, 3 }, { 4, 4 }, { 3, 1 }, { 4, 2 }, { 6, 2 }, { 6, 3 }
	};
	const int *layout = layouts[draw(ARRAY_SIZE(layouts))];

	plan->workers = layout[0];
	plan->per_node = layout[1];
	plan->size = (enum size[]){ SMALL, MEDIUM, MEDIUM, LARGE }[draw(3 + (plan->workers <= 4))];
	plan->mode = draw(3);
	plan->external = draw(2);
	plan->one_link = !draw(4);
	if (plan->per_node < plan->workers) {
		plan->rail_only = !draw(3);
		plan->path = draw(plan->rail_only ? 2 : 3);
	}
	plan->long_timeout = !draw(2);
	plan->fault_count = 1 + draw(3);
	for (struct fault *fault = plan->faults; fault < plan->faults + plan->fault_count;
	     fault++) {
		draw_episode(plan, fault);
		/* Once rank 0 has ended, nothing tells a rank of a death that it is not linked to.
		 */
		plan->long_timeout &= (fault->kind == KILL || fault->kind == FORK_AND_KILL) &&
				      !(fault->whole_node && fault->worker < plan->per_node &&
					plan->per_node > 1);
	}
	/* A healthy rank that is masked is wrong, so a busy machine must not make one late. */
	plan->timeout = plan->long_timeout ? LONG_TIMEOUT_SECONDS : plan->size == LARGE ? 12 : 4;
}

void plan_draw(uint64_t seed, struct plan *plan)
{
	static const int layouts[][2] = { { 3, 1 }, { 3, 1 }, { 3, 3 }, { 4, 2 } };
	const int *layout;

	state = seed;
	*plan = (struct plan){ .job = seed % JOBS };
	if (plan->job == MASKING_EP) {
		draw_masking(plan);
		return;
	}
	layout = layouts[draw(ARRAY_SIZE(layouts) - (plan->job == IO))];
	plan->workers = layout[0];
	plan->per_node = layout[1];
	plan->size = (enum size[]){ SMALL, MEDIUM, MEDIUM, LARGE }[draw(4)];
	plan->mode = draw(3);
	plan->long_timeout = !draw(4);
	plan->one_link = !draw(4);
	plan->timeout = (0.3 + 0.1 * draw(8)) * (plan->size == LARGE ? 8 : 1);
	plan->fault_count = 2 + draw(MOST_FAULTS - 1);
	for (struct fault *fault = plan->faults; fault < plan->faults + plan->fault_count;
	     fault++) {
		do {
			fault->kind = draw(draw(3) ? FAULT_KINDS : STOP + 1);
			fault->worker = draw(plan->workers);
		} while (!suits(plan, fault));
		fault->after_ms = draw(300);
		/* Brief, about a deadline, or longer than the library lingers. */
		fault->lasts_ms = (int[]){ 20, 400, 3500 }[draw(3)];
		fault->lasts_ms += draw(fault->lasts_ms < 400 ? 400 : 1500);
		fault->amount = fault->kind == THROTTLE ? 100 << draw(5) : 5 + draw(16);
		fault->recovers = draw(3);
	}
	if (plan->long_timeout)
		plan->timeout = LONG_TIMEOUT_SECONDS;
}

void fault_print(const struct fault *fault)
{
	static const char *const kinds[] = {
		[THROTTLE] = "throttle the link into",
		[ONE_WAY] = "drop all that goes to",
		[LINK_DOWN] = "take down the link of",
		[STOP] = "stop",
		[KILL] = "kill",
		[FORK_AND_KILL] = "fork, and then kill,",
		[DESCRIPTORS] = "restart a peer and limit the descriptors of",
		[REMOVE] = "stop and remove",
		[SLOW] = "stop, until it is masked,",
	};

	if (board->plan.job == MASKING_EP) {
		printf("  after %d ms, %s %sworker %d, and then %s\n", fault->after_ms,
		       kinds[fault->kind], fault->whole_node ? "the node of " : "", fault->worker,
		       fault->rejoins	    ? "let it rejoin"
		       : fault->fails_first ? "replace it, at first with nobody"
					    : "replace it");
		return;
	}
	printf("  after %d ms, %s worker %d for %d ms", fault->after_ms, kinds[fault->kind],
	       fault->worker, fault->lasts_ms);
	if (fault->kind == THROTTLE || fault->kind == DESCRIPTORS)
		printf(", to %d%s", fault->amount, fault->kind == THROTTLE ? " kbit/s" : "");
	printf("%s\n", fault->recovers ? ", and let the job recover" : "");
}

void plan_print(const struct plan *plan)
{
	static const char *const jobs[] = { "EP", "EP with a mask", "SHMEM", "IO" };
	static const char *const sizes[] = { "small", "medium", "large" };

	printf("%s, %s, %d workers in nodes of %d, deadline %g s%s%s\n", jobs[plan->job],
	       sizes[plan->size], plan->workers, plan->per_node, plan->timeout,
	       plan->one_link ? ", one link" : "",
	       plan->rail_only	       ? ", rail-only"
	       : plan_has_relays(plan) ? ", relays"
				       : "");
	for (int i = 0; i < plan->fault_count; i++)
		fault_print(&plan->faults[i]);
}
