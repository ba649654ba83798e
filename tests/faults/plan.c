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
		return plan->per_node < plan->workers && plan->job != MASKING_EP;
	if (fault->kind == REMOVE)
		return plan->job == IO && fault->worker;
	return fault->kind != DESCRIPTORS || plan->job != MASKING_EP;
}

void plan_draw(uint64_t seed, struct plan *plan)
{
	static const int layouts[][2] = { { 3, 1 }, { 3, 1 }, { 3, 3 }, { 4, 2 } };
	const int *layout;

	state = seed;
	*plan = (struct plan){ .job = seed % JOBS };
	layout = layouts[draw(ARRAY_SIZE(layouts) - (plan->job == IO))];
	plan->workers = layout[0];
	plan->per_node = layout[1];
	plan->size = (enum size[]){ SMALL, MEDIUM, MEDIUM, LARGE }[draw(4)];
	plan->mode = draw(3);
	plan->long_timeout = !draw(4);
	plan->one_link = !draw(4);
	plan->timeout = (0.3 + 0.1 * draw(8)) * (plan->size == LARGE ? 8 : 1);
	/* A healthy rank that is masked is wrong, so a busy machine must not make one late. */
	if (plan->job == MASKING_EP)
		plan->timeout = plan->size == LARGE ? 12 : 4;
	plan->fault_count = plan->job == MASKING_EP ? 1 : 2 + draw(MOST_FAULTS - 1);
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
		plan->long_timeout &= plan->job != MASKING_EP || fault->kind != STOP;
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
	};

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

	printf("%s, %s, %d workers in nodes of %d, deadline %g s%s\n", jobs[plan->job],
	       sizes[plan->size], plan->workers, plan->per_node, plan->timeout,
	       plan->one_link ? ", one link" : "");
	for (int i = 0; i < plan->fault_count; i++)
		fault_print(&plan->faults[i]);
}
