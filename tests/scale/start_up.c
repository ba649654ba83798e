/*
 * Start jobs of CPU ranks, check an all-reduce, and print as TAP how long the start took and what
 * each rank holds.
 *
 * usage: start_up [-p] RANKS[/RANKS_PER_NODE]...
 * Ranks are threads with small stacks, or with -p processes that may have 1024 descriptors each.
 */
#include <mori/shmem.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/comm/rank_set.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"
#include "runtime/shmem/shmem.h"

#define STACK_BYTES (512 << 10)
#define USUAL_DESCRIPTORS 1024
#define SECONDS 300

/* Shared by a job's processes. */
static struct job {
	struct mori_shmem_config config;
	bool processes;
	atomic_int next_rank, failures;
	atomic_long kilobytes, most_descriptors;
	int64_t began, started;
} * job;

/* What the process alone holds, without the program's text. */
static long private_kilobytes(void)
{
	char text[4096] = "";
	long sum = 0;

	mori_root_read("", text, sizeof(text), "/proc/self/smaps_rollup");
	for (const char *const *name = (const char *const[]){ "Pss_Anon:", "Pss_Shmem:", NULL };
	     *name; name++)
		if (strstr(text, *name))
			sum += strtol(strstr(text, *name) + strlen(*name), NULL, 10);
	return sum;
}

static void measure(void)
{
	long most = job->most_descriptors;
	struct mori_names names;

	job->kilobytes += private_kilobytes();
	mori_root_list("", &names, "/proc/self/fd");
	while (most < (long)names.count &&
	       !atomic_compare_exchange_weak(&job->most_descriptors, &most, names.count))
		;
	mori_names_free(&names);
}

static bool adds_up(struct mori_shmem *shmem, int ranks)
{
	float *sum;

	if (mori_shmem_malloc(shmem, sizeof(*sum), 0, (void **)&sum))
		return false;
	*sum = mori_shmem_rank(shmem) + 1;
	return !mori_shmem_all_reduce(shmem, sum, sum, 1, MORI_DTYPE_F32, NULL) &&
	       !mori_shmem_synchronize(shmem, NULL) && 2 * *sum == ranks * (ranks + 1);
}

static void *run_rank(void *unused MORI_UNUSED)
{
	struct mori_shmem_config config = job->config;
	struct mori_shmem *shmem = NULL;

	config.rank = job->next_rank++;
	if (mori_shmem_init(&config, &shmem) || mori_shmem_host_barrier(shmem)) {
		job->failures++;
	} else {
		if (!config.rank)
			job->started = mori_now();
		if (!config.rank || job->processes)
			measure();
		job->failures += mori_shmem_host_barrier(shmem) || !adds_up(shmem, config.ranks);
	}
	mori_shmem_finalize(shmem);
	return NULL;
}

static void limit_descriptors(rlim_t most)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = MIN(limit.rlim_max, most);
	setrlimit(RLIMIT_NOFILE, &limit);
}

static void run_threads(void)
{
	pthread_t threads[MORI_MAX_RANKS];
	pthread_attr_t attributes;

	limit_descriptors(RLIM_INFINITY);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	for (int i = 0; i < job->config.ranks; i++)
		if (pthread_create(&threads[i], &attributes, run_rank, NULL))
			_exit(1);
	for (int i = 0; i < job->config.ranks; i++)
		pthread_join(threads[i], NULL);
}

/* Even threads get a new process, so that no job's memory counts for the next. */
static bool run_job(void)
{
	int status;

	job->began = mori_now();
	for (int i = 0; i < (job->processes ? job->config.ranks : 1); i++) {
		pid_t child = fork();

		job->failures += child < 0;
		if (child)
			continue;
		if (job->processes) {
			limit_descriptors(USUAL_DESCRIPTORS);
			run_rank(NULL);
		} else {
			run_threads();
		}
		_exit(0);
	}
	while (wait(&status) > 0)
		job->failures += status != 0;
	return !job->failures;
}

static int read_job(char *text, bool processes)
{
	struct mori_rendezvous rendezvous;
	const char *count = strsep(&text, "/");
	long ranks, node_ranks = 0;

	if (mori_parse_long(count, 1, MORI_MAX_RANKS, &ranks) ||
	    (text && mori_parse_long(text, 1, ranks, &node_ranks)) ||
	    mori_rendezvous_create(true, &rendezvous))
		return -1;
	*job = (struct job){
		{ sizeof(job->config), mori_shmem_id_of(&rendezvous), 0, ranks, MORI_DEVICE_CPU,
		  .heap_bytes = 1 << 20, .timeout_seconds = SECONDS, .ranks_per_node = node_ranks },
		processes,
	};
	return 0;
}

int main(int argc, char **argv)
{
	bool processes = mori_same(argv[1], "-p"), failed = false;

	job = mmap(NULL, sizeof(*job), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	setvbuf(stdout, NULL, _IOLBF, 0);
	for (int i = 1 + processes; i < argc || i == 1 + processes; i++) {
		const struct mori_shmem_config *config = &job->config;
		bool ok;

		if (job == MAP_FAILED || i >= argc || read_job(argv[i], processes)) {
			fprintf(stderr, "usage: start_up [-p] RANKS[/RANKS_PER_NODE]...\n");
			return 64;
		}
		ok = run_job();
		failed |= !ok;
		printf("1..1\n%s - %d %s, in nodes of %d", ok ? "ok" : "not ok", config->ranks,
		       processes ? "processes" : "threads",
		       config->ranks_per_node ? config->ranks_per_node : config->ranks);
		if (ok)
			printf(", start in %.2f s, with %ld KiB for each rank, and at most %ld descriptors in a process",
			       (double)(job->started - job->began) / MORI_SECOND,
			       job->kilobytes / config->ranks, job->most_descriptors);
		printf("\n");
	}
	return failed;
}
