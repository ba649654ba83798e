/* The driver of a job that masks. After each fault, the lost ranks rejoin or are replaced. */
#include <signal.h>
#include <sys/wait.h>

#include "tests/faults/faults.h"

/* More commands than the proxy's ring holds. */
#define ROUNDS_TO_WRAP 6000
/* So that no round of a predecessor has the number of a later one. */
#define ROUNDS_SKIPPED 1000000
#define ABSENT_SECONDS 1.0

#define each_worker(worker, set)                                                                   \
	for (int(worker) = 0; (worker) < plan->workers; (worker)++)                                \
		if ((set) >> (worker)&1)

static const struct plan *plan;
static struct masking *masking;

static unsigned victims_of(const struct fault *fault)
{
	return fault->whole_node ? ((1u << plan->per_node) - 1)
					   << (fault->worker - fault->worker % plan->per_node)
				 : 1u << fault->worker;
}

static void harm(const struct fault *fault, unsigned victims)
{
	masking->victims = victims;
	if (fault->kind == FORK_AND_KILL)
		ask_for_fork(fault->worker);
	if (fault->kind <= LINK_DOWN)
		network_harm(fault, fault->worker / plan->per_node, true);
	each_worker(worker, victims) {
		if (fault->kind == STOP || fault->kind == SLOW)
			stop(worker);
		else if (fault->kind > LINK_DOWN)
			kill_worker(worker);
	}
}

static void await_masks(const struct fault *fault, unsigned victims)
{
	uint64_t rounds = plan->size == SMALL && plan->workers <= 4 && fault == plan->faults
				  ? ROUNDS_TO_WRAP
				  : GOOD_ROUNDS;

	each_worker(worker, ~victims)
		AWAIT((board->workers[worker].mask & victims) == victims, RECOVERY_SECONDS,
		      "rank %d has the mask %#x, %d s after ranks %#x were lost", worker,
		      board->workers[worker].mask, RECOVERY_SECONDS, victims);
	/* The survivors may mask them in different rounds, and wait for each other. */
	await_rounds(GOOD_ROUNDS, victims);
	masking->settled = true;
	each_worker(worker, ~victims)
		board->workers[worker].hurry = true;
	await_rounds(rounds, victims);
	each_worker(worker, ~victims)
		board->workers[worker].hurry = false;
}

/* A victim that runs must learn that it is the one out, and must harm nobody as it does. */
static void await_verdicts(const struct fault *fault, unsigned victims)
{
	each_worker(worker, victims) {
		if (fault->kind == SLOW)
			kill(pids[worker], SIGCONT);
	}
	each_worker(worker, victims)
		AWAIT(board->workers[worker].is_out, RECOVERY_SECONDS,
		      "rank %d, whose mask is %#x, has not learnt in %d s that it is out", worker,
		      board->workers[worker].mask, RECOVERY_SECONDS);
	if (fault->kind <= LINK_DOWN)
		network_harm(fault, fault->worker / plan->per_node, false);
	await_rounds(GOOD_ROUNDS, victims);
}

/* Stops all ranks but the victims before the same round. Those of @workers then obey @order. */
static void give_order(struct order order, unsigned workers)
{
	uint64_t next = (atomic_fetch_or(&masking->gate, GATE_HELD) >> 1) + 1;

	each_worker(worker, ~masking->victims)
		AWAIT(board->workers[worker].round == next, RECOVERY_SECONDS, "rank %d is stuck",
		      worker);
	if (order.replaced)
		create_id(&order.id);
	order.round = next + ROUNDS_SKIPPED;
	masking->order = order;
	masking->orders++;
	each_worker(worker, workers)
		AWAIT(board->workers[worker].obeyed == masking->orders, RECOVERY_SECONDS,
		      "rank %d is stuck in %s", worker,
		      order.replaced ? "a replacement" : "rejoining");
	if (!order.result) {
		masking->victims = 0;
		masking->settled = false;
	}
	masking->gate = (next - 1) << 1;
	await_rounds(GOOD_ROUNDS, masking->victims);
}

static void end_predecessor(pid_t pid, int signal)
{
	int status = 0;

	kill(pid, signal);
	AWAIT(waitpid(pid, &status, WNOHANG), RECOVERY_SECONDS,
	      "a predecessor has woken, and has not failed in %d s", RECOVERY_SECONDS);
	if (signal != SIGKILL && status)
		wrong("a predecessor has woken, and has ended with status %#x", status);
}

static void replace(const struct fault *fault, unsigned victims)
{
	pid_t frozen[MOST_WORKERS] = { 0 };

	each_worker(worker, victims) {
		if (fault->kind == STOP)
			frozen[worker] = pids[worker];
		else if (pids[worker])
			kill_worker(worker);
	}
	if (fault->fails_first)
		give_order((struct order){ victims, -ETIMEDOUT, ABSENT_SECONDS }, ~victims);
	each_worker(worker, victims) {
		board->workers[worker].obeyed = masking->orders;
		board->workers[worker].life++;
		start(worker);
	}
	if (fault->kind == STOP && !fault->whole_node) {
		give_order((struct order){ victims, -EBUSY }, ~0u);
		end_predecessor(frozen[fault->worker], SIGKILL);
	}
	give_order((struct order){ victims }, ~0u);
	each_worker(worker, victims) {
		if (frozen[worker] && fault->whole_node)
			kill(frozen[worker], SIGCONT);
	}
	each_worker(worker, victims) {
		if (frozen[worker] && fault->whole_node)
			end_predecessor(frozen[worker], 0);
	}
}

void episode_run(const struct fault *fault)
{
	unsigned victims;

	plan = &board->plan;
	masking = &board->masking;
	victims = victims_of(fault);
	harm(fault, victims);
	await_masks(fault, victims);
	if (fault->kind <= LINK_DOWN || fault->kind == SLOW)
		await_verdicts(fault, victims);
	if (fault->rejoins)
		give_order((struct order){ 0 }, ~0u);
	else
		replace(fault, victims);
	await_rounds(GOOD_ROUNDS, 0);
}
