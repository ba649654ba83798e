/*
 * usage: shmem_scale RANKS RANKS_PER_NODE RANKS_PER_PROCESS
 * A large job of CPU ranks on this machine: barriers, all-reduce, puts, and a barrier that some
 * ranks miss. It prints TAP, with the time of each part and a rank's memory.
 */
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/shmem/shmem.h"

#define ROUNDS 2
#define TIMEOUT_SECONDS 300
#define SHORT_SECONDS 0.3

static long ranks, node_ranks, process_ranks;
static struct mori_shmem_id id;

#define MUST(condition)                                                                            \
	do {                                                                                       \
		if (!(condition)) {                                                                \
			printf("# line %d: %s: %s\n", __LINE__, #condition, mori_last_error());    \
			_exit(1);                                                                  \
		}                                                                                  \
	} while (0)

static void report(struct mori_shmem *shmem, const char *part, int64_t *start)
{
	MUST(!mori_shmem_host_barrier(shmem));
	if (!shmem->rank)
		printf("# %s: %.2f s\n", part, (mori_now() - *start) * 1e-9);
	*start = mori_now();
}

/* Each rank writes to the next of its node and of its rail. */
static void check_barriers(struct mori_shmem *shmem, uint64_t *words)
{
	int rank = shmem->rank, first = rank - rank % node_ranks;
	int next[] = { first + (rank + 1) % node_ranks, (rank + node_ranks) % ranks };

	for (uint64_t round = 0; round < ROUNDS; round++) {
		uint64_t *targets = &words[ARRAY_SIZE(next) * round];

		/* The barrier must hold the others back until the last rank's put. */
		if (rank == ranks - 1)
			usleep(50000);
		for (size_t i = 0; i < ARRAY_SIZE(next); i++)
			MUST(!mori_shmem_put(shmem, &targets[i], &(uint64_t){ 1 + next[i] },
					     sizeof(*words), next[i], NULL));
		MUST(!mori_shmem_barrier(shmem, NULL) && !mori_shmem_synchronize(shmem, NULL));
		MUST(targets[0] == 1ul + rank && targets[1] == 1ul + rank);
	}
}

/* Every rank gets a slice to add. The sums are whole numbers that fp32 holds exactly. */
static void check_all_reduce(struct mori_shmem *shmem, float *values, size_t count)
{
	for (size_t round = 0; round < ROUNDS; round++) {
		for (size_t i = 0; i < count; i++)
			values[i] = shmem->rank + (i + round) % 1001;
		MUST(!mori_shmem_all_reduce(shmem, values, values, count, MORI_DTYPE_F32, NULL));
		MUST(!mori_shmem_synchronize(shmem, NULL));
		for (size_t i = 0; i < count; i++)
			MUST((size_t)values[i] ==
			     ranks * (ranks - 1) / 2 + ranks * ((i + round) % 1001));
	}
}

static double cpu_seconds(void)
{
	struct timespec used;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
	return used.tv_sec + used.tv_nsec * 1e-9;
}

static void report_use(struct mori_shmem *shmem)
{
	struct rusage usage;
	double before;

	if (shmem->rank)
		return;
	usleep(100000);
	before = cpu_seconds();
	usleep(200000);
	MUST(!getrusage(RUSAGE_SELF, &usage));
	printf("# a rank has %.1f MiB resident, and idles at %.3f%% of a core\n",
	       usage.ru_maxrss / 1024.0 / process_ranks,
	       (cpu_seconds() - before) / 0.2 * 100 / process_ranks);
}

/* Until this node's later ranks below @end have entered the next barrier. */
static void await_node(const struct mori_shmem *shmem, int end)
{
	const struct mori_shmem_view *view = &shmem->view;
	uint64_t *flags = (uint64_t *)(view->link.heap + MORI_SHMEM_FLAGS(view, BARRIER));
	int64_t deadline = mori_deadline_in(TIMEOUT_SECONDS);

	for (int rank = shmem->rank + 1; rank < end; rank++)
		while (__atomic_load_n(&flags[rank], __ATOMIC_RELAXED) >> 32 <= ROUNDS)
			MUST(!mori_deadline_passed(deadline) && !usleep(1000));
}

/* The last node's last two ranks stay away. Its first rank times out, and the others hear of it. */
static void check_failure(struct mori_shmem *shmem)
{
	struct mori_status status = { sizeof(status) };
	bool finds = shmem->rank == ranks - node_ranks;
	char text[64];

	if (shmem->rank >= ranks - 2)
		return;
	if (finds) {
		await_node(shmem, ranks - 2);
		shmem->view.link.timeout = SHORT_SECONDS * MORI_SECOND;
	}
	mori_log_set_level(MORI_LOG_OFF);
	MUST(!mori_shmem_barrier(shmem, NULL));
	MUST(mori_shmem_status(shmem, &status) == -ETIMEDOUT);
	MUST(status.rank == ranks - node_ranks && status.peer == ranks - 2);
	snprintf(text, sizeof(text), finds ? "waiting for ranks %ld-%ld" : "waiting for rank %ld",
		 ranks - 2, ranks - 1);
	MUST(strstr(mori_last_error(), text));
}

static void *run_rank(void *rank)
{
	size_t count = 64 * node_ranks + 3;
	struct mori_shmem_config config = { sizeof(config),
					    id,
					    *(int *)rank,
					    ranks,
					    .device = MORI_DEVICE_CPU,
					    .heap_bytes = 1 << 20,
					    .timeout_seconds = TIMEOUT_SECONDS,
					    .ranks_per_node = node_ranks };
	int64_t start = mori_now();
	struct mori_shmem *shmem;
	void *words, *values;

	MUST(!mori_shmem_init(&config, &shmem));
	report(shmem, "init", &start);
	MUST(!mori_shmem_malloc(shmem, 256, 0, &words));
	MUST(!mori_shmem_malloc(shmem, count * sizeof(float), 0, &values));
	check_barriers(shmem, words);
	report(shmem, "barriers", &start);
	check_all_reduce(shmem, values, count);
	report(shmem, "all-reduce", &start);
	report_use(shmem);
	MUST(!mori_shmem_host_barrier(shmem));
	check_failure(shmem);
	MUST(!mori_shmem_host_barrier(shmem));
	mori_shmem_finalize(shmem);
	return NULL;
}

static void run_process(int first)
{
	static pthread_t threads[MORI_MAX_RANKS];
	static int numbers[MORI_MAX_RANKS];

	for (int i = 0; i < process_ranks; i++) {
		numbers[i] = first + i;
		MUST(!pthread_create(&threads[i], NULL, run_rank, &numbers[i]));
	}
	for (int i = 0; i < process_ranks; i++)
		pthread_join(threads[i], NULL);
	_exit(0);
}

int main(int argc, char **argv)
{
	bool passed = true;
	int status;

	if (argc != 4 || mori_parse_long(argv[1], 4, MORI_MAX_RANKS, &ranks) ||
	    mori_parse_long(argv[2], 4, ranks, &node_ranks) ||
	    mori_parse_long(argv[3], 1, ranks, &process_ranks) || ranks % process_ranks) {
		fputs("usage: shmem_scale RANKS RANKS_PER_NODE RANKS_PER_PROCESS\n", stderr);
		return 2;
	}
	setvbuf(stdout, NULL, _IOLBF, 0);
	setenv("MORI_SOCKET_IFNAME", "lo", 1);
	setenv("MORI_SHMEM_TRANSPORT", "tcp", 1);
	puts("1..1");
	MUST(!mori_shmem_create_id(&id));
	for (int first = 0; first < ranks; first += process_ranks) {
		pid_t child = fork();

		MUST(child >= 0);
		if (!child)
			run_process(first);
	}
	while (wait(&status) > 0)
		passed &= !status;
	printf("%sok - %ld ranks, %ld on a node\n", passed ? "" : "not ", ranks, node_ranks);
	return !passed;
}
