/* A process for each rank, as in production. They die with us, and we outwait none for long. */
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/ep/bench.h"
#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/bootstrap/bootstrap.h"

#define INCOMPLETE 2
#define SPARE_SECONDS 10
#define LOOK_EVERY (5 * MORI_MILLISECOND)

static int set_number(const char *name, int value)
{
	char text[16];

	snprintf(text, sizeof(text), "%d", value);
	return setenv(name, text, 1);
}

/* A GPU runtime may have started threads, so the child does nothing but exec. */
static int start_rank(int rank, int local_rank, char *const *argv, pid_t *pid)
{
	pid_t parent = getpid();

	*pid = set_number("MORI_RANK", rank) || set_number("MORI_LOCAL_RANK", local_rank) ? -1
											  : fork();
	if (*pid < 0) {
		*pid = 0;
		return mori_log_errno(errno, "start rank %d", rank);
	}
	if (*pid)
		return 0;
	if (!prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == parent)
		execv("/proc/self/exe", argv);
	_exit(INCOMPLETE);
}

/* Its exit status, or -1 while it runs. */
static int reap(int rank, pid_t *pid)
{
	int status = 0;
	pid_t found = waitpid(*pid, &status, WNOHANG);

	if (!found)
		return -1;
	*pid = 0;
	if (found > 0 && WIFEXITED(status))
		return WEXITSTATUS(status);
	mori_log(MORI_LOG_ERROR, "rank %d was ended by signal %d", rank, WTERMSIG(status));
	return INCOMPLETE;
}

/* Once a rank has ended, the others have their own deadline in which to say what they missed. */
static int await_ranks(pid_t *pids, int first, int ranks, double seconds, int64_t deadline)
{
	int worst = 0, running = ranks;

	while (running) {
		nanosleep(&(struct timespec){ .tv_nsec = LOOK_EVERY }, NULL);
		running = 0;
		for (int rank = 0; rank < ranks; rank++) {
			int status = pids[rank] ? reap(first + rank, &pids[rank]) : -1;

			if (status >= 0) {
				worst = status == 1 || worst == 1 ? 1 : MAX(worst, status);
				deadline = MIN(deadline,
					       mori_deadline_in(2 * seconds + SPARE_SECONDS));
			}
			if (pids[rank] && mori_deadline_passed(deadline))
				kill(pids[rank], SIGKILL);
			running += !!pids[rank];
		}
		/* Not even that ends a process that is stuck in a driver. */
		if (running && mori_now() - SPARE_SECONDS * MORI_SECOND > deadline)
			return worst ? worst : INCOMPLETE;
	}
	return worst;
}

int mori_ep_spawn_some(const struct mori_ep_ranks *ranks, char *const *argv, double seconds,
		       int *worst)
{
	pid_t pids[MORI_MAX_RANKS] = { 0 };
	int err = 0;

	if (setenv("MORI_UNIQUE_ID", ranks->id, 1) || set_number("MORI_WORLD_SIZE", ranks->all))
		return mori_log_errno(errno, "set the ranks' variables");
	/* If it were ignored, the ranks' statuses would be lost. */
	signal(SIGCHLD, SIG_DFL);
	for (int i = 0; i < ranks->count && !err; i++)
		err = start_rank(ranks->first + i, i, argv, &pids[i]);
	*worst = await_ranks(pids, ranks->first, ranks->count, seconds,
			     err ? mori_now() : INT64_MAX);
	return err;
}

int mori_ep_spawn(int ranks, char *const *argv, double seconds, int *worst)
{
	char id[MORI_RENDEZVOUS_TEXT_SIZE];
	struct mori_rendezvous meeting;
	int err = mori_rendezvous_create(true, &meeting);

	if (err)
		return err;
	mori_rendezvous_text(&meeting, id);
	return mori_ep_spawn_some(&(struct mori_ep_ranks){ id, 0, ranks, ranks }, argv, seconds,
				  worst);
}
