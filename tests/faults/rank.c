/* A rank that, like a server's, starts again with the same id whenever its job has failed. */
#include "tests/faults/faults.h"

int agree_on_round(struct mori_shmem *shmem, int rank)
{
	uint64_t own = board->workers[rank].round, all[MOST_WORKERS];
	int err = mori_shmem_host_gather(shmem, &own, sizeof(own), all);

	for (int i = 0; !err && i < board->plan.workers; i++)
		own = MAX(own, all[i]);
	board->workers[rank].round = own + 1;
	return err;
}

void rank_main(int rank)
{
	const struct plan *plan = &board->plan;
	struct mori_shmem_config config = {
		sizeof(config),
		board->id,
		rank,
		plan->workers,
		MORI_DEVICE_CPU,
		.heap_bytes = plan->job == SHMEM ? shmem_heap_bytes() : ep_heap_bytes(),
		.timeout_seconds =
			plan->job == SHMEM ? plan->timeout : MAX(plan->timeout, JOB_SECONDS),
	};

	setenv("MORI_BOOTSTRAP_TIMEOUT", "20", 1);
	setenv("MORI_SHMEM_TRANSPORT", "tcp", 1);
	for (;;) {
		struct mori_shmem *shmem = NULL;

		if (!mori_shmem_init(&config, &shmem))
			(plan->job == SHMEM ? shmem_run : ep_run)(shmem, rank);
		note_failure(rank, mori_last_error());
		mori_shmem_finalize(shmem);
		worker_rest(rank);
		usleep(20000);
	}
}
