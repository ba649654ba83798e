/* Replacing ranks of symmetric memory. Each is a process, and ends at its first failed check. */
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"
#include "tests/unit/unit.h"

#define SECONDS 60
#define HEAP_BYTES (1 << 20)
#define IDS 6
#define MOST_PROCESSES 80

#define CHECK(condition) ((condition) ? (void)0 : give_up(__LINE__))
#define REFUSED(call, code, part) CHECK((call) == -(code) && strstr(mori_last_error(), part))
#define AWAIT(condition)                                                                           \
	for (int64_t deadline = mori_deadline_in(SECONDS); !(condition); usleep(1000))             \
	CHECK(!mori_deadline_passed(deadline))

static struct job {
	int ranks, node_ranks;
	struct mori_shmem_id ids[IDS];
	int victims[2], victim_count;
	atomic_int stage, arrived;
} * job;
static pid_t pids[MOST_PROCESSES];
static int process_count;

/* The rest is a rank's own. */
static int rank;
static struct mori_shmem *shmem;
static uint64_t *words;
static float *terms;

static _Noreturn void give_up(int line)
{
	fprintf(stderr, "# rank %d, line %d: %s\n", rank, line, mori_last_error());
	_exit(1);
}

static void make_job(int ranks, int node_ranks, int victim, int second_victim)
{
	job = mmap(NULL, sizeof(*job), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	assert_ptr_not_equal(job, MAP_FAILED);
	*job = (struct job){ ranks, node_ranks, .victims = { victim, second_victim },
			     .victim_count = 1 + (second_victim >= 0) };
	for (int i = 0; i < IDS; i++)
		assert_int_equal(mori_shmem_create_id(&job->ids[i]), 0);
	process_count = 0;
}

static pid_t start(int which, void (*run)(void))
{
	pid_t pid = fork();
	char node[16];

	assert_true(pid >= 0);
	if (pid)
		return pids[process_count++] = pid;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	rank = which;
	snprintf(node, sizeof(node), "node%d", rank / job->node_ranks);
	setenv("MORI_NODE_ID", node, 1);
	run();
	mori_shmem_finalize(shmem);
	_exit(0);
}

/* Rank r is pids[r]. */
static void start_all(void (*survive)(void), void (*be_replaced)(void))
{
	for (int i = 0; i < job->ranks; i++)
		start(i, i == job->victims[0] || i == job->victims[1] ? be_replaced : survive);
}

static void await_arrivals(int count)
{
	int64_t deadline = mori_deadline_in(SECONDS);

	while (job->arrived < count && !mori_deadline_passed(deadline))
		usleep(1000);
}

static void end_job(void)
{
	int failures = 0, status;

	for (int i = 0; i < process_count; i++)
		failures += waitpid(pids[i], &status, 0) == pids[i] && status;
	munmap(job, sizeof(*job));
	assert_int_equal(failures, 0);
}

static struct mori_shmem_config config_for(int id)
{
	return (struct mori_shmem_config){
		sizeof(struct mori_shmem_config),
		job->ids[id],
		rank,
		job->ranks,
		MORI_DEVICE_CPU,
		.heap_bytes = HEAP_BYTES,
		.timeout_seconds = SECONDS,
		.replacement = id > 0,
	};
}

static int init(int id)
{
	struct mori_shmem_config config = config_for(id);

	return mori_shmem_init(&config, &shmem);
}

static int replace(int id, double seconds)
{
	struct mori_shmem_replacement replacement = { sizeof(replacement), job->ids[id],
						      job->victims, job->victim_count,
						      .timeout_seconds = seconds };

	return mori_shmem_replace(shmem, &replacement);
}

/* Each rank puts its words[1] into the words[0] of the next on its rail, and then they add up. */
static void enqueue_round(void *stream)
{
	int next = (rank + job->node_ranks) % job->ranks;

	next = next == rank ? (rank + 1) % job->ranks : next;
	CHECK(!mori_shmem_put(shmem, &words[0], &words[1], sizeof(*words), next, stream));
	CHECK(!mori_shmem_barrier(shmem, stream));
	CHECK(!mori_shmem_all_reduce(shmem, terms, terms, 1, MORI_DTYPE_F32, stream));
}

static void check_round(uint64_t value, void *graph)
{
	words[1] = value;
	*terms = rank + 1;
	if (graph)
		CHECK(!mori_gpu_graph_launch(shmem->gpu, graph, NULL));
	else
		enqueue_round(NULL);
	CHECK(!mori_shmem_synchronize(shmem, NULL) && !mori_shmem_host_barrier(shmem));
	CHECK(words[0] == value && 2 * *terms == job->ranks * (job->ranks + 1));
	CHECK(!mori_shmem_host_barrier(shmem));
}

/* The later of the live allocations lies first, and a gap lies between them. */
static void begin(void)
{
	void *freed;

	CHECK(!init(0) && !mori_shmem_malloc(shmem, 5000, 0, &freed));
	CHECK(!mori_shmem_malloc(shmem, 2 * sizeof(*words), 0, (void **)&words));
	CHECK(!mori_shmem_free(shmem, freed));
	CHECK(!mori_shmem_malloc(shmem, sizeof(*terms), 0, (void **)&terms));
	check_round(1, NULL);
}

static void repeat_allocations(void)
{
	REFUSED(mori_shmem_malloc(shmem, sizeof(*terms), 0, (void **)&terms), EINVAL,
		"allocates 4 bytes, and the job (in live allocation 1 of 2) allocates 16");
	REFUSED(mori_shmem_malloc(shmem, 16, 1 << 16, (void **)&words), EINVAL, "aligned alike");
	CHECK(!mori_shmem_malloc(shmem, 2 * sizeof(*words), 0, (void **)&words));
	CHECK(!mori_shmem_malloc(shmem, sizeof(*terms), 0, (void **)&terms));
}

static void go_on(void *graph)
{
	void *more;

	check_round(2, graph);
	CHECK(!mori_shmem_malloc(shmem, 100, 0, &more));
	check_round(3, graph);
}

static int count_ended(void)
{
	struct mori_rank_set ended = mori_rank_set_load(&shmem->view.link.report->ended);

	return (int)mori_rank_set_count(&ended);
}

static void die(void)
{
	begin();
	job->arrived++;
	AWAIT(job->arrived == job->ranks);
	_exit(0);
}

static void outlive(void)
{
	const struct mori_rank_set *ended;
	void *stream, *graph;

	begin();
	CHECK(!mori_gpu_stream_create(shmem->gpu, &stream));
	CHECK(!mori_gpu_capture_begin(shmem->gpu, stream));
	enqueue_round(stream);
	CHECK(!mori_gpu_capture_end(shmem->gpu, stream, &graph));
	job->arrived++;
	ended = &shmem->view.link.report->ended;
	AWAIT(mori_rank_set_has_atomic(ended, job->victims[0]));
	CHECK(!mori_shmem_barrier(shmem, NULL) && mori_shmem_synchronize(shmem, NULL));
	CHECK(mori_shmem_host_barrier(shmem));
	CHECK(!replace(1, 0) && !mori_shmem_status(shmem, NULL));
	go_on(graph);
	CHECK(!count_ended());
}

static void take_over(void)
{
	CHECK(!init(1));
	repeat_allocations();
	go_on(NULL);
}

static void replace_the_dead(int ranks, int node_ranks, int victim, int second_victim)
{
	make_job(ranks, node_ranks, victim, second_victim);
	start_all(outlive, die);
	for (int i = 0; i < job->victim_count; i++)
		start(job->victims[i], take_over);
	end_job();
}

TEST(dead_ranks_are_replaced_and_graphs_stay_valid)
{
	replace_the_dead(2, 2, 1, -1);
	replace_the_dead(4, 4, 0, 2);
	replace_the_dead(4, 2, 0, 3);
	setenv("MORI_ENABLE_RAIL_ONLY", "1", 1);
	replace_the_dead(4, 2, 3, -1);
	unsetenv("MORI_ENABLE_RAIL_ONLY");
}

/* Ranks of the other node and group can hear of the death only through two leaders. */
TEST(a_death_and_its_replacement_reach_every_group)
{
	setenv("MORI_ENABLE_RAIL_ONLY", "1", 1);
	replace_the_dead(MORI_BOOTSTRAP_GROUP + 4, MORI_BOOTSTRAP_GROUP / 2 + 2, 5, -1);
	unsetenv("MORI_ENABLE_RAIL_ONLY");
}

static void freeze(void)
{
	begin();
	raise(SIGSTOP);
}

static void fail_and_retry(void)
{
	struct mori_shmem_replacement wrong = { sizeof(wrong), job->ids[3], &rank, 1 };

	begin();
	REFUSED(mori_shmem_replace(shmem, &wrong), EINVAL, "cannot replace itself");
	wrong.ranks = &job->ranks;
	REFUSED(mori_shmem_replace(shmem, &wrong), EINVAL,
		"a rank to replace is 4; expected 0 to 3");
	REFUSED(replace(1, 0), EBUSY, "rank 2 still exists as process");
	job->arrived++;
	AWAIT(job->stage);
	REFUSED(replace(2, rank ? 0 : 1), ETIMEDOUT, "rank 2 of 4 did not come");
	wrong.ranks = rank ? job->victims : (int[]){ 2, 3 };
	wrong.count = rank ? 1 : 2;
	REFUSED(mori_shmem_replace(shmem, &wrong), EINVAL,
		"rank 3 is a survivor, but rank 0 lists");
	REFUSED(replace(4, 0), EINVAL, "has a heap of");
	CHECK(!replace(5, 0));
	go_on(NULL);
}

static void be_refused_at_first(void)
{
	struct mori_shmem_config config = config_for(4);

	REFUSED(init(1), EBUSY, "rank 2 still exists as process");
	REFUSED(init(3), EINVAL, "is a survivor");
	config.heap_bytes *= 2;
	REFUSED(mori_shmem_init(&config, &shmem), EINVAL, "has a heap of");
	CHECK(!init(5));
	repeat_allocations();
	go_on(NULL);
}

TEST(a_failed_replacement_can_be_tried_again)
{
	make_job(4, 2, 2, -1);
	start_all(fail_and_retry, freeze);
	start(2, be_refused_at_first);
	await_arrivals(3);
	/* The refusal has left it alive. */
	assert_int_equal(waitpid(pids[2], NULL, WNOHANG), 0);
	kill(pids[2], SIGKILL);
	waitpid(pids[2], NULL, 0);
	job->stage = 1;
	end_job();
}

static void wake_and_write(void)
{
	freeze();
	words[1] = 99;
	for (int peer = 0; peer < rank; peer++)
		mori_shmem_put(shmem, &words[0], &words[1], sizeof(*words), peer, NULL);
	mori_shmem_quiet(shmem, NULL);
	CHECK(mori_shmem_synchronize(shmem, NULL) == -EHOSTUNREACH);
	/* It must not take the others for dead, and so go on without them. */
	usleep(100000);
	CHECK(!count_ended());
	_exit(0);
}

static void ignore_the_predecessor(void)
{
	job->arrived++;
	AWAIT(job->stage);
	CHECK(words[0] == 3 && !mori_shmem_host_barrier(shmem));
	check_round(4, NULL);
}

static void cut_off(void)
{
	begin();
	CHECK(!replace(1, 0));
	go_on(NULL);
	ignore_the_predecessor();
}

static void take_over_and_wait(void)
{
	take_over();
	ignore_the_predecessor();
}

TEST(a_frozen_rank_of_another_node_is_cut_off)
{
	int status;

	make_job(3, 1, 2, -1);
	start_all(cut_off, wake_and_write);
	assert_int_equal(waitpid(pids[2], &status, WUNTRACED), pids[2]);
	start(2, take_over_and_wait);
	await_arrivals(3);
	kill(pids[2], SIGCONT);
	waitpid(pids[2], &status, 0);
	job->stage = 1;
	end_job();
	assert_int_equal(status, 0);
}

static void come_back(void)
{
	begin();
	mori_bootstrap_set_timeout(shmem->bootstrap, 0.01);
	job->stage = 1;
	mori_shmem_finalize(shmem);
	take_over();
}

static void take_back(void)
{
	begin();
	AWAIT(job->stage);
	CHECK(!replace(1, 0));
	go_on(NULL);
}

TEST(a_process_that_has_finalized_may_replace_itself)
{
	make_job(3, 3, 0, -1);
	start_all(take_back, come_back);
	end_job();
}

/* usage: unit_replace [TRANSPORT TEST] */
int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(dead_ranks_are_replaced_and_graphs_stay_valid),
		cmocka_unit_test(a_death_and_its_replacement_reach_every_group),
		cmocka_unit_test(a_failed_replacement_can_be_tried_again),
		cmocka_unit_test(a_frozen_rank_of_another_node_is_cut_off),
		cmocka_unit_test(a_process_that_has_finalized_may_replace_itself),
	};

	setenv("MORI_SOCKET_IFNAME", "lo", 1);
	setenv("MORI_SHMEM_TRANSPORT", argc == 3 ? argv[1] : "tcp", 1);
	if (argc == 3)
		cmocka_set_test_filter(argv[2]);
	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
