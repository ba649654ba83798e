/* Ranks as threads, connecting on loopback. */
#include "runtime/bootstrap/bootstrap.h"

#include <arpa/inet.h>
#include <mori/shmem.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "tests/unit/unit.h"

#define LONG_TIMEOUT 60
#define MOST 4

struct rank {
	int rank, ranks;
	double seconds;
	int (*work)(struct rank *rank, struct mori_bootstrap *bootstrap);
	struct mori_rendezvous rendezvous;
	pthread_t thread;
	int err, all[MOST];
	char error[1024];
};

static void *run_rank(void *argument)
{
	struct rank *rank = argument;
	struct mori_bootstrap *bootstrap = NULL;

	rank->err = mori_bootstrap_open(&rank->rendezvous, rank->rank, rank->ranks, rank->seconds,
					&bootstrap);
	if (!rank->err && rank->work)
		rank->err = rank->work(rank, bootstrap);
	MORI_COPY_TEXT(rank->error, mori_last_error());
	mori_bootstrap_close(bootstrap);
	return NULL;
}

static void start(struct rank *rank, const struct mori_rendezvous *rendezvous)
{
	rank->rendezvous = *rendezvous;
	assert_int_equal(pthread_create(&rank->thread, NULL, run_rank, rank), 0);
}

static void run_all(struct rank *ranks, int count)
{
	struct mori_rendezvous rendezvous;

	assert_int_equal(mori_rendezvous_create(true, &rendezvous), 0);
	for (int i = 0; i < count; i++)
		start(&ranks[i], &rendezvous);
	for (int i = 0; i < count; i++)
		pthread_join(ranks[i].thread, NULL);
}

static int gather(struct rank *rank, struct mori_bootstrap *bootstrap)
{
	return mori_bootstrap_gather(bootstrap, "numbers", 0, &(int){ 10 + rank->rank },
				     sizeof(int), rank->all);
}

static int fail_then_gather(struct rank *rank, struct mori_bootstrap *bootstrap)
{
	int own = rank->rank == 1 ? mori_log_error(ENOMEM, "no room here") : 0;

	if (mori_bootstrap_gather(bootstrap, "allocate", own, NULL, 0, NULL) != -ENOMEM)
		return -EPROTO;
	return gather(rank, bootstrap);
}

static int go_elsewhere(struct rank *rank MORI_UNUSED, struct mori_bootstrap *bootstrap)
{
	return mori_bootstrap_gather(bootstrap, "elsewhere", 0, NULL, 0, NULL);
}

TEST(a_failure_reaches_all_and_later_steps_work)
{
	struct rank ranks[3];

	for (int i = 0; i < 3; i++)
		ranks[i] = (struct rank){ 2 - i, 3, LONG_TIMEOUT, fail_then_gather };
	run_all(ranks, 3);
	for (int i = 0; i < 3; i++) {
		assert_int_equal(ranks[i].err, 0);
		assert_memory_equal(ranks[i].all, ((int[]){ 10, 11, 12 }), 3 * sizeof(int));
	}
	assert_string_equal(ranks[0].error, "rank 2: allocate: rank 1 failed: no room here");
}

TEST(every_rank_learns_who_is_missing_by_the_earliest_deadline)
{
	struct rank ranks[] = { { 0, 7, LONG_TIMEOUT }, { 3, 7, 2 } };
	int64_t limit = mori_deadline_in(LONG_TIMEOUT / 2.0);

	run_all(ranks, 2);
	assert_false(mori_deadline_passed(limit));
	for (int i = 0; i < 2; i++) {
		assert_int_equal(ranks[i].err, -ETIMEDOUT);
		assert_contains(ranks[i].error, "ranks 1-2, 4-6 of 7 did not come");
	}
}

TEST(a_missing_rank_0_is_named)
{
	struct rank rank = { 1, 2, 0.1 };

	run_all(&rank, 1);
	assert_int_equal(rank.err, -ETIMEDOUT);
	assert_contains(rank.error, "rank 0 did not answer at 127.0.0.1 port");
}

TEST(a_rank_that_ends_or_strays_is_named)
{
	struct rank ranks[] = { { 0, 3, LONG_TIMEOUT, gather },
				{ 1, 3, LONG_TIMEOUT, gather },
				{ 2, 3, LONG_TIMEOUT } };

	run_all(ranks, 3);
	assert_contains(ranks[0].error, "numbers: rank 2 has ended");
	assert_contains(ranks[1].error, "numbers: rank 2 has ended");
	ranks[2].work = go_elsewhere;
	run_all(ranks, 3);
	assert_contains(ranks[2].error, "rank 2 is at 'elsewhere', and rank 0 at 'numbers'");
}

TEST(ranks_that_do_not_add_up_are_refused)
{
	struct rank twice[] = { { 0, 3, LONG_TIMEOUT },
				{ 1, 3, LONG_TIMEOUT },
				{ 1, 3, LONG_TIMEOUT } };
	struct rank sizes[] = { { 0, 2, LONG_TIMEOUT }, { 1, 3, LONG_TIMEOUT } };

	run_all(twice, 3);
	for (int i = 0; i < 3; i++)
		assert_contains(twice[i].error, "two processes claim to be rank 1");
	run_all(sizes, 2);
	assert_contains(sizes[1].error, "rank 1 expects 3 ranks, and rank 0 expects 2");
}

TEST(other_connections_do_not_disturb_a_rendezvous)
{
	struct rank root = { 0, 2, LONG_TIMEOUT, gather }, peer = { 1, 2, LONG_TIMEOUT, gather },
		    other_job = peer;
	struct mori_rendezvous rendezvous, other;
	int silent;

	assert_int_equal(mori_rendezvous_create(true, &rendezvous), 0);
	other = rendezvous;
	other.secret[3] ^= 1;
	start(&root, &rendezvous);
	start(&other_job, &other);
	pthread_join(other_job.thread, NULL);
	assert_contains(other_job.error, "its port belongs to another job");
	silent = mori_socket_connect(&rendezvous.root, mori_deadline_in(LONG_TIMEOUT));
	assert_int_equal(mori_socket_send(silent, "mori", 4, mori_deadline_in(LONG_TIMEOUT)), 0);
	start(&peer, &rendezvous);
	pthread_join(peer.thread, NULL);
	pthread_join(root.thread, NULL);
	close(silent);
	assert_int_equal(root.err | peer.err, 0);
}

/* Three groups, of which the last is not full. */
#define MANY (2 * MORI_BOOTSTRAP_GROUP + 5)

/* Without @absent, which may be -1. Only the last rank has the timeout @seconds. Free the result.
 */
static struct rank *run_many(int (*work)(struct rank *, struct mori_bootstrap *), double seconds,
			     int absent)
{
	struct rank *ranks = calloc(MANY, sizeof(*ranks));
	int count = 0;

	for (int rank = 0; rank < MANY; rank++)
		if (rank != absent)
			ranks[count++] = (struct rank){ rank, MANY, LONG_TIMEOUT, work };
	ranks[count - 1].seconds = seconds;
	run_all(ranks, count);
	return ranks;
}

static void add(void *sum, const void *next, size_t size MORI_UNUSED)
{
	*(int *)sum += *(const int *)next;
}

#define REQUIRE(condition)                                                                         \
	if (!(condition))                                                                          \
	return mori_log_error(EPROTO, "line %d; %s", __LINE__, mori_last_error())

/* Large enough that the leaders' sends to each other cannot finish before they receive. */
static int swap_with_own_rail(int self, struct mori_bootstrap *bootstrap)
{
	struct item {
		int from, to;
		char padding[32 << 10];
	} *items = calloc(MANY / 8 + 1, sizeof(*items));
	int peers[MANY], count = 0, err;

	for (int peer = MANY - 1; peer >= 0 && self % 8 != 7; peer--) {
		if (peer % 8 == self % 8 && peer != self) {
			items[count] = (struct item){ self, peer };
			peers[count++] = peer;
		}
	}
	err = mori_bootstrap_exchange(bootstrap, "swap", 0, peers, count, items, sizeof(*items),
				      items);
	for (int i = 0; i < count; i++)
		err |= items[i].from != peers[i] || items[i].to != self;
	free(items);
	return err;
}

static int take_every_step(struct rank *rank, struct mori_bootstrap *bootstrap)
{
	int self = rank->rank, all[MANY], value = self, other, theirs;
	int own = self == 70 || self == 130 ? mori_log_error(ENOMEM, "no room at %d", self) : 0;

	REQUIRE(mori_bootstrap_gather(bootstrap, "fail", own, &self, sizeof(self), all) == -ENOMEM);
	REQUIRE(own || strstr(mori_last_error(), "rank 70 failed: no room at 70"));
	REQUIRE(!mori_bootstrap_gather(bootstrap, "gather", 0, &self, sizeof(self), all));
	for (int i = 0; i < MANY; i++)
		REQUIRE(all[i] == i);
	REQUIRE(!mori_bootstrap_fetch(bootstrap, "fetch", 0, 100, &value, sizeof(value)));
	REQUIRE(value == (self ? self : 100));
	REQUIRE(!mori_bootstrap_broadcast(bootstrap, "send", 0, 131, &value, sizeof(value)));
	REQUIRE(value == 131);
	value = self;
	REQUIRE(!mori_bootstrap_reduce(bootstrap, "add", 0, &value, sizeof(value), add));
	REQUIRE(value == MANY * (MANY - 1) / 2);
	for (int odd = -1; odd < MANY; odd += odd < 0 ? 1 : 32) {
		value = self == odd ? 1000 + odd : 7;
		REQUIRE(!mori_bootstrap_compare(bootstrap, "compare", 0, &value, sizeof(value),
						&other, &theirs));
		REQUIRE(other == (self != odd ? odd : !odd));
		REQUIRE(other < 0 || theirs == (self == odd ? 7 : 1000 + odd));
	}
	REQUIRE(!swap_with_own_rail(self, bootstrap));
	REQUIRE(mori_bootstrap_exchange(bootstrap, "one way", 0, &(int){ 90 }, self == 3, &value,
					sizeof(value),
					&value) == (self == 3 || self == 90 ? -EPROTO : 0));
	return 0;
}

TEST(every_step_works_across_groups)
{
	struct rank *ranks = run_many(take_every_step, LONG_TIMEOUT, -1);

	for (int i = 0; i < MANY; i++)
		assert_string_equal(ranks[i].err ? ranks[i].error : "", "");
	free(ranks);
}

TEST(all_groups_learn_who_never_came)
{
	struct rank *ranks = run_many(NULL, 1, MORI_BOOTSTRAP_GROUP);

	for (int i = 0; i < MANY - 1; i++)
		assert_contains(ranks[i].error, "rank 64 of 133 did not come");
	free(ranks);
}

/* Chosen among those that do not lead, or that do. */
static struct {
	bool leads, ends;
	atomic_int rank, waiting;
} victim;

static int lose_a_rank(struct rank *rank, struct mori_bootstrap *bootstrap)
{
	int nobody = 0, err;

	if (rank->rank / MORI_BOOTSTRAP_GROUP == 1 &&
	    mori_bootstrap_leads(bootstrap) == victim.leads)
		atomic_compare_exchange_strong(&victim.rank, &nobody, rank->rank);
	REQUIRE(!mori_bootstrap_gather(bootstrap, "choose", 0, NULL, 0, NULL));
	if (victim.rank == rank->rank && victim.ends)
		return 0;
	/* One rank's deadline counts for all groups. A leader's own group must wait out its own. */
	if (rank->rank == 130 || victim.leads)
		mori_bootstrap_set_timeout(bootstrap, 0.3);
	while (victim.rank == rank->rank && victim.waiting > 1)
		usleep(1000);
	err = mori_bootstrap_gather(bootstrap, "wait", 0, NULL, 0, NULL);
	victim.waiting--;
	return err;
}

static void expect_victim_named(bool leads, bool ends, const char *how)
{
	int64_t limit = mori_deadline_in(LONG_TIMEOUT / 2.0);
	struct rank *ranks;
	char text[64];

	victim = (__typeof__(victim)){ leads, ends, 0, MANY };
	ranks = run_many(lose_a_rank, LONG_TIMEOUT, -1);
	assert_false(mori_deadline_passed(limit));
	for (int i = 0; i < MANY; i++) {
		if (i == victim.rank && ends)
			continue;
		snprintf(text, sizeof(text), "wait: rank %d ", victim.rank);
		assert_contains(ranks[i].error, text);
		assert_contains(ranks[i].error, how);
	}
	free(ranks);
}

TEST(all_groups_name_a_rank_that_ends_or_is_late)
{
	expect_victim_named(false, true, "has ended");
	expect_victim_named(true, true, "has ended");
	expect_victim_named(false, false, "did not come");
	if (getenv("MORI_TEST_FULL"))
		expect_victim_named(true, false, "did not come");
}

TEST(too_many_ranks_are_refused_at_once)
{
	struct rank rank = { 1, 1025, LONG_TIMEOUT };

	run_all(&rank, 1);
	assert_contains(rank.error, "a job has at most 1024 ranks, and this one has 1025");
}

/* cmocka reads its format for every line that it prints. */
static void clear_environment(void)
{
	const char *format = getenv("CMOCKA_MESSAGE_OUTPUT");
	char kept[32];

	MORI_COPY_TEXT(kept, format ? format : "STDOUT");
	clearenv();
	setenv("CMOCKA_MESSAGE_OUTPUT", kept, 1);
}

/* @variables is NAME=VALUE, one after another. */
static int read_with(const char *variables, struct mori_launcher *launcher)
{
	char copy[512], *rest = copy;

	clear_environment();
	MORI_COPY_TEXT(copy, variables);
	for (char *value; (value = strsep(&rest, " "));) {
		const char *name = strsep(&value, "=");

		setenv(name, value, 1);
	}
	return mori_launcher_read(launcher);
}

TEST(launchers_are_read)
{
	struct mori_launcher first, second;
	char address[INET6_ADDRSTRLEN];

	assert_int_equal(read_with("SLURM_PROCID=0 SLURM_NTASKS=8", &first), -ENOENT);
	assert_int_equal(
		read_with(
			"RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 MASTER_ADDR=127.0.0.5 MASTER_PORT=29500 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2",
			&first),
		0);
	assert_true(first.rank == 9 && first.ranks == 16 && first.local_rank == 1);
	assert_int_equal(ntohs(first.rendezvous.root.port_be), 29501);
	assert_int_equal(
		read_with(
			"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_NODELIST=127.0.[3-4,9].[17-19],b",
			&first),
		0);
	assert_string_equal(mori_address_text(first.rendezvous.root.address, address),
			    "127.0.3.17");
	setenv("SLURM_STEP_ID", "1", 1);
	assert_int_equal(mori_launcher_read(&second), 0);
	assert_memory_not_equal(first.rendezvous.secret, second.rendezvous.secret,
				sizeof(first.rendezvous.secret));
	assert_int_equal(
		read_with(
			"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2",
			&first),
		-EINVAL);
	assert_contains(mori_last_error(), "set MASTER_ADDR");
	assert_int_equal(
		read_with("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4", &first), 0);
	assert_true(first.rank == 3 && first.ranks == 4 && first.local_rank == 3);
	assert_string_equal(mori_address_text(first.rendezvous.root.address, address), "127.0.0.1");
	assert_int_equal(
		read_with(
			"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
			&first),
		0);
	assert_true(first.rank == 1 && first.ranks == 2);
	assert_int_equal(read_with("RANK=2 WORLD_SIZE=2", &first), -EINVAL);
	assert_contains(mori_last_error(), "RANK is '2'");
	assert_int_equal(read_with("MORI_RANK=1 MORI_WORLD_SIZE=2 MORI_UNIQUE_ID=abc", &first),
			 -EINVAL);
}

static bool is_same_job(const char *variables, const char *first, const char *second)
{
	struct mori_launcher launchers[2];
	char text[512];

	for (int i = 0; i < 2; i++) {
		snprintf(text, sizeof(text), "MASTER_ADDR=192.0.2.1 WORLD_SIZE=2 RANK=1 %s %s",
			 variables, i ? second : first);
		assert_int_equal(read_with(text, &launchers[i]), 0);
	}
	return !memcmp(launchers[0].rendezvous.secret, launchers[1].rendezvous.secret, 16);
}

TEST(a_job_is_known_through_copied_variables_and_restarts)
{
	assert_false(is_same_job("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7",
				 "SLURM_STEP_ID=0", "SLURM_STEP_ID=1"));
	assert_false(is_same_job("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
				 "PMIX_NAMESPACE=a", "PMIX_NAMESPACE=b"));
	assert_true(is_same_job("TORCHELASTIC_RUN_ID=7 LOCAL_WORLD_SIZE=1",
				"TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_RESTART_COUNT=1"));
	assert_false(is_same_job("TORCHELASTIC_RUN_ID=7 LOCAL_WORLD_SIZE=2",
				 "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_RESTART_COUNT=1"));
	assert_false(is_same_job("LOCAL_WORLD_SIZE=1", "MORI_JOB_ID=a", "MORI_JOB_ID=b"));
}

TEST(the_heap_has_the_size_that_the_environment_gives)
{
	struct mori_shmem_config config = { sizeof(config), .ranks = 1, .device = MORI_DEVICE_CPU };
	struct mori_shmem *shmem;
	void *pointer;

	clear_environment();
	setenv("MORI_SHMEM_HEAP_SIZE", "1.5X", 1);
	assert_int_equal(mori_shmem_init(&config, &shmem), -EINVAL);
	assert_contains(mori_last_error(), "MORI_SHMEM_HEAP_SIZE is '1.5X'");
	setenv("MORI_SHMEM_HEAP_SIZE", "1.5M", 1);
	assert_int_equal(mori_shmem_init(&config, &shmem), 0);
	assert_int_equal(mori_shmem_malloc(shmem, 1400 << 10, 0, &pointer), 0);
	assert_int_equal(mori_shmem_malloc(shmem, 200 << 10, 0, &pointer), -ENOMEM);
	mori_shmem_finalize(shmem);
	config.ranks = 2;
	assert_int_equal(mori_shmem_init(&config, &shmem), -EINVAL);
	assert_contains(mori_last_error(), "not one from mori_shmem_create_id()");
	setenv("MORI_SOCKET_IFNAME", "absent0", 1);
	assert_int_equal(mori_shmem_create_id(&config.id), -ENODEV);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_failure_reaches_all_and_later_steps_work),
		cmocka_unit_test(every_rank_learns_who_is_missing_by_the_earliest_deadline),
		cmocka_unit_test(a_missing_rank_0_is_named),
		cmocka_unit_test(a_rank_that_ends_or_strays_is_named),
		cmocka_unit_test(ranks_that_do_not_add_up_are_refused),
		cmocka_unit_test(other_connections_do_not_disturb_a_rendezvous),
		cmocka_unit_test(every_step_works_across_groups),
		cmocka_unit_test(all_groups_learn_who_never_came),
		cmocka_unit_test(all_groups_name_a_rank_that_ends_or_is_late),
		cmocka_unit_test(too_many_ranks_are_refused_at_once),
		cmocka_unit_test(launchers_are_read),
		cmocka_unit_test(a_job_is_known_through_copied_variables_and_restarts),
		cmocka_unit_test(the_heap_has_the_size_that_the_environment_gives),
	};

	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
