/*
 * usage: fault_driver SEED | fault_driver overload LOAD
 * Start it through tests/faults/run. Exit status: 0 right, 1 wrong, 2 it could not be staged.
 */
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "tests/faults/faults.h"

static const struct plan *plan;
pid_t pids[MOST_WORKERS];

void start(int worker)
{
	char node[16];

	board->workers[worker].is_dead = false;
	pids[worker] = fork();
	STAGE(pids[worker] < 0);
	if (pids[worker])
		return;
	network_enter(worker / plan->per_node);
	snprintf(node, sizeof(node), "node%d", worker / plan->per_node);
	setenv("MORI_NODE_ID", node, 1);
	setenv("MORI_SOCKET_IFNAME", "data", 1);
	if (plan->job == MASKING_EP)
		masking_main(worker);
	(plan->job != IO ? rank_main : worker ? initiator_main : target_main)(worker);
}

void worker_rest(int worker)
{
	if (board->workers[worker].wants_fork) {
		if (!fork())
			for (;;)
				pause();
		board->workers[worker].wants_fork = false;
	}
	if (!board->workers[worker].hurry)
		usleep(plan->size == SMALL ? 2000 : 20000);
}

void sleep_ms(int milliseconds)
{
	int64_t end = mori_now() + milliseconds * MORI_MILLISECOND;
	int status;

	do {
		usleep(2000);
		if (board->judged > 0)
			_exit(board->judged);
		for (int i = 0; i < plan->workers; i++)
			if (pids[i] && waitpid(pids[i], &status, WNOHANG) > 0)
				wrong("worker %d ended by itself, with status %#x", i, status);
	} while (!mori_deadline_passed(end));
}

void await_rounds(uint64_t rounds, unsigned but)
{
	uint64_t before[MOST_WORKERS] = { 0 };

	for (int i = 0; i < plan->workers; i++)
		before[i] = board->workers[i].good;
	for (int i = 0; i < plan->workers; i++)
		AWAIT(but >> i & 1 || board->workers[i].good >= before[i] + rounds,
		      RECOVERY_SECONDS,
		      "worker %d has not done %llu good rounds in %d s without a fault", i,
		      (unsigned long long)rounds, RECOVERY_SECONDS);
}

void stop(int worker)
{
	kill(pids[worker], SIGSTOP);
	waitpid(pids[worker], NULL, WUNTRACED);
}

void kill_worker(int worker)
{
	kill(pids[worker], SIGKILL);
	waitpid(pids[worker], NULL, 0);
	pids[worker] = 0;
	board->workers[worker].is_dead = true;
}

void ask_for_fork(int worker)
{
	board->workers[worker].wants_fork = true;
	AWAIT(!board->workers[worker].wants_fork, RECOVERY_SECONDS, "worker %d is stuck", worker);
}

static void restart(int worker)
{
	/* As a server does before it gives a dead initiator's blocks to another. */
	if (plan->job == IO && worker && pids[0]) {
		board->to_remove = worker;
		AWAIT(board->removed == worker, RECOVERY_SECONDS,
		      "the target cannot remove initiator %d, which is dead", worker);
		for (int slot = 0; slot < io.slots; slot++)
			io_judge_slot(worker, slot, true);
		board->to_remove = 0;
		AWAIT(!board->removed, RECOVERY_SECONDS, "the target is stuck");
	}
	board->workers[worker].life++;
	start(worker);
}

static void kill_and_restart(const struct fault *fault, bool healthy)
{
	uint64_t before[MOST_WORKERS] = { 0 };
	bool needed = plan->job != IO || !fault->worker;

	if (fault->kind == FORK_AND_KILL)
		ask_for_fork(fault->worker);
	for (int i = 0; i < plan->workers; i++)
		before[i] = board->workers[i].failures;
	kill_worker(fault->worker);
	for (int i = 0; healthy && needed && i < plan->workers; i++)
		AWAIT(i == fault->worker || board->workers[i].failures > before[i], AT_ONCE_SECONDS,
		      "a hidden death: after %d s, worker %d has not noticed that of worker %d",
		      AT_ONCE_SECONDS, i, fault->worker);
	sleep_ms(fault->lasts_ms / 8);
	restart(fault->worker);
}

static void limit_descriptors(const struct fault *fault)
{
	int other = (fault->worker + 1) % plan->workers;
	struct rlimit saved, low;

	STAGE(getrlimit(RLIMIT_NOFILE, &saved));
	low = (struct rlimit){ fault->amount, saved.rlim_max };
	STAGE(prlimit(pids[fault->worker], RLIMIT_NOFILE, &low, NULL));
	kill_worker(other);
	restart(other);
	sleep_ms(fault->lasts_ms / 2);
	STAGE(prlimit(pids[fault->worker], RLIMIT_NOFILE, &saved, NULL));
}

static void remove_while_stopped(const struct fault *fault)
{
	stop(fault->worker);
	board->to_remove = fault->worker;
	/* One that is stopped within a copy of its own can be removed only once it runs. */
	sleep_ms(fault->lasts_ms / 2);
	kill(pids[fault->worker], SIGCONT);
	AWAIT(board->removed, RECOVERY_SECONDS, "the target cannot remove worker %d",
	      fault->worker);
	sleep_ms(500);
	kill_worker(fault->worker);
	restart(fault->worker);
}

static void inject(const struct fault *fault, bool healthy)
{
	if (fault->kind <= LINK_DOWN) {
		network_harm(fault, fault->worker / plan->per_node, true);
		sleep_ms(fault->lasts_ms);
		network_harm(fault, fault->worker / plan->per_node, false);
	} else if (fault->kind == STOP) {
		stop(fault->worker);
		sleep_ms(fault->lasts_ms);
		kill(pids[fault->worker], SIGCONT);
	} else if (fault->kind == DESCRIPTORS) {
		limit_descriptors(fault);
	} else if (fault->kind == REMOVE) {
		remove_while_stopped(fault);
	} else {
		kill_and_restart(fault, healthy);
	}
}

static void run_schedule(void)
{
	bool healthy = true;

	for (const struct fault *fault = plan->faults; fault < plan->faults + plan->fault_count;
	     fault++) {
		sleep_ms(fault->after_ms);
		if (plan->job == MASKING_EP) {
			episode_run(fault);
			continue;
		}
		inject(fault, healthy);
		healthy = fault->recovers || fault == &plan->faults[plan->fault_count - 1];
		if (healthy)
			await_rounds(GOOD_ROUNDS, 0);
	}
}

static void judge_slots_at_rest(void)
{
	/* What a link still held has come by then. */
	sleep_ms(500);
	for (int i = 1; i < plan->workers; i++) {
		stop(i);
		for (int slot = 0; slot < io.slots; slot++)
			io_judge_slot(i, slot, false);
		kill(pids[i], SIGCONT);
	}
}

void create_id(struct mori_shmem_id *id)
{
	network_enter(0);
	setenv("MORI_SOCKET_IFNAME", plan->one_link ? "data" : "boot", 1);
	STAGE(mori_shmem_create_id(id));
	network_enter(-1);
}

static void run_job(void)
{
	network_make(plan->workers / plan->per_node);
	if (plan->job == IO)
		io_prepare();
	else
		create_id(&board->id);
	for (int i = 0; i < plan->workers; i++)
		start(i);
	await_rounds(10 * GOOD_ROUNDS / (plan->size == LARGE ? 10 : 1), 0);
	run_schedule();
	if (plan->job == IO)
		judge_slots_at_rest();
	while (board->judged)
		sleep_ms(0);
}

int main(int argc, char **argv)
{
	uint64_t good = 0, failures = 0;

	setvbuf(stdout, NULL, _IOLBF, 0);
	board = shared_zeros(sizeof(*board));
	plan = &board->plan;
	/* All that it starts ends with it, as its PID namespace does. */
	STAGE(getpid() != 1 || argc < 2);
	if (!getenv("MORI_GLOBAL_LOG_LEVEL"))
		mori_log_set_level(MORI_LOG_OFF);
	if (argc == 3) {
		overload_run(strtod(argv[2], NULL));
		return 0;
	}
	plan_draw(strtoull(argv[1], NULL, 10), &board->plan);
	plan_print(plan);
	run_job();
	for (int i = 0; i < plan->workers; i++) {
		good += board->workers[i].good;
		failures += board->workers[i].failures;
	}
	printf("right: %llu good rounds, and %llu failures\n", (unsigned long long)good,
	       (unsigned long long)failures);
	return 0;
}
