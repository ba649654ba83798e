/* Two processes as two nodes over TCP, of which one or both are stopped. Always on the CPU. */
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/proxy/state.h"
#include "runtime/shmem/shmem.h"
#include "tests/ep/harness.h"

#define BYTES 4096
#define SECONDS 1.0

static pid_t other;
static char *block;

/* Rank 1 is the child. */
static struct mori_ep_team *start_pair(double handle_seconds)
{
	static struct mori_ep_plan plan;
	struct mori_shmem_config config = { sizeof(config),
					    .ranks = 2,
					    .ranks_per_node = 1,
					    .heap_bytes = 1 << 20,
					    .device = MORI_DEVICE_CPU,
					    .timeout_seconds = SECONDS };
	struct mori_ep_team *team = calloc(1, sizeof(*team));

	plan = test_plan(2);
	plan.node_ranks = 1;
	plan.config.timeout_seconds = handle_seconds;
	OK(mori_shmem_create_id(&config.id));
	other = fork();
	CHECK(team && other >= 0);
	config.rank = !other;
	OK(mori_ep_team_open(team, &config, 1));
	OK(mori_ep_team_init(team, &plan));
	OK(mori_shmem_malloc(team->members->shmem, 2 * BYTES, 0, (void **)&block));
	memset(block, 0, 2 * BYTES);
	OK(mori_ep_team_step(team, mori_ep_member_load, test_truth(&plan, 5, 0)));
	OK(mori_shmem_host_barrier(team->members->shmem));
	if (other)
		CHECK(waitpid(other, NULL, WUNTRACED) == other);
	else
		raise(SIGSTOP);
	return team;
}

static void end_pair(struct mori_ep_team *team)
{
	int status = -1;

	if (!other) {
		test_stop(team);
		_exit(0);
	}
	kill(other, SIGCONT);
	test_stop(team);
	CHECK(waitpid(other, &status, 0) == other && !status);
}

static int put(struct mori_shmem *shmem)
{
	memset(block + BYTES, 7, BYTES);
	OK(mori_shmem_put(shmem, block, block + BYTES, BYTES, 1, NULL));
	return mori_shmem_synchronize(shmem, NULL);
}

/* Earlier traffic stands still, so the proxy would give the peer up before the put has expired. */
static void a_put_to_a_stopped_rank_fails_for_good(void)
{
	struct mori_ep_team *team = start_pair(SECONDS / 8);

	if (other) {
		OK(mori_ep_member_begin(team->members, MORI_EP_DISPATCH, NULL));
		usleep(4400000);
		CHECK(put(team->members->shmem));
	} else {
		usleep(200000);
		EQUAL(block[0], 0);
	}
	end_pair(team);
}

/* The proxy's least limit is 5 s. */
static void a_handle_waits_for_a_stopped_rank_beyond_the_jobs_timeout(void)
{
	struct mori_ep_team *team = start_pair(100);

	OK(mori_ep_dispatch_send(team->members->ep, &team->members->dispatch, NULL));
	if (other) {
		usleep(5300000);
		kill(other, SIGCONT);
	}
	OK(mori_ep_dispatch_receive(team->members->ep, 0, NULL));
	OK(mori_ep_synchronize(team->members->ep, NULL));
	end_pair(team);
}

/* As when a process is stopped, and its kernels run on. */
static void a_put_through_a_stopped_proxy_fails_for_good(void)
{
	struct mori_ep_team *team = start_pair(0);
	struct mori_shmem *shmem = team->members->shmem;

	if (other) {
		kill(other, SIGCONT);
		mori_proxy_stop(shmem->network.proxy);
		EQUAL(put(shmem), -ETIMEDOUT);
		OK(mori_proxy_start(shmem->network.proxy));
		usleep(200000);
	}
	OK(mori_shmem_host_barrier(shmem));
	EQUAL(block[0], 0);
	end_pair(team);
}

const struct test stopped_tests[] = {
	TEST_ROW(a_put_through_a_stopped_proxy_fails_for_good),
	TEST_ROW(a_put_to_a_stopped_rank_fails_for_good),
	TEST_ROW(a_handle_waits_for_a_stopped_rank_beyond_the_jobs_timeout),
	{ 0 },
};
