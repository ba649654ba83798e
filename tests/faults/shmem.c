/* Rounds of puts, gets, atomics and collectives round a ring. */
#include "tests/faults/faults.h"

#define TERMS 1000

struct heap {
	uint64_t signal, counter;
	float terms[TERMS];
	char blocks[]; /* what it receives, and what it sends */
};

static size_t block_bytes(void)
{
	return (size_t[]){ 256, 512 << 10, 20 << 20 }[board->plan.size];
}

size_t shmem_heap_bytes(void)
{
	return 3 * block_bytes() + (8 << 20);
}

static void judge(int rank, const char *call, const void *block, int sender, uint64_t round)
{
	const char *differs = payload_differs(block, block_bytes(), sender, round, 0);

	if (differs)
		wrong("rank %d: %s gave 0, and %s", rank, call, differs);
}

static int settle(struct mori_shmem *shmem, int err)
{
	return err ? err : mori_shmem_synchronize(shmem, NULL);
}

static int run_round(struct mori_shmem *shmem, int rank, struct heap *heap, uint64_t done)
{
	int ranks = board->plan.workers, next = (rank + 1) % ranks;
	int previous = (rank + ranks - 1) % ranks, err;
	uint64_t round = board->workers[rank].round++, old = UINT64_MAX;
	size_t bytes = block_bytes();
	char *sent = heap->blocks + bytes, *got = sent + bytes;

	payload_fill(sent, bytes, rank, round, 0);
	err = mori_shmem_put_signal(shmem, heap->blocks, sent, bytes, &heap->signal, MORI_SHMEM_SET,
				    round, next, NULL);
	/* A plain wait does not know whom it waits for, and so cannot see a death. */
	if (!err)
		err = board->plan.long_timeout
			      ? mori_shmem_barrier(shmem, NULL)
			      : mori_shmem_wait(shmem, &heap->signal, MORI_SHMEM_GE, round, NULL);
	if ((err = settle(shmem, err)))
		return err;
	judge(rank, "a wait for a put", heap->blocks, previous, round);
	if ((err = settle(shmem, mori_shmem_get(shmem, got, sent, bytes, previous, NULL))))
		return err;
	judge(rank, "a get", got, previous, round);
	if ((err = settle(shmem, mori_shmem_atomic(shmem, &heap->counter, MORI_SHMEM_ADD, 1, 0,
						   &old, next, NULL))))
		return err;
	if (old != done)
		wrong("rank %d: an atomic gave 0, and %llu for %llu", rank, (unsigned long long)old,
		      (unsigned long long)done);
	for (int i = 0; i < TERMS; i++)
		heap->terms[i] = (float)((round % 60000 + i) << rank);
	err = mori_shmem_all_reduce(shmem, heap->terms, heap->terms, TERMS, MORI_DTYPE_F32, NULL);
	if ((err = settle(shmem, err ? err : mori_shmem_barrier(shmem, NULL))))
		return err;
	for (int i = 0; i < TERMS; i++)
		if (heap->terms[i] != (float)((round % 60000 + i) * ((1 << ranks) - 1)))
			wrong("rank %d: an all-reduce gave 0, and a wrong sum", rank);
	return 0;
}

int shmem_run(struct mori_shmem *shmem, int rank)
{
	struct heap *heap = NULL;
	int err = mori_shmem_malloc(shmem, sizeof(*heap) + 3 * block_bytes(), 0, (void **)&heap);

	if (!err)
		err = agree_on_round(shmem, rank);
	for (uint64_t done = 0; !err && !(err = run_round(shmem, rank, heap, done)); done++) {
		board->workers[rank].good++;
		worker_rest(rank);
	}
	return err;
}
