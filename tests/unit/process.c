/* What holds when a process forks, is stopped, or ends. */
#include "runtime/base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#if __has_include(<sys/rseq.h>)
#include <sys/rseq.h>
#else
#define __rseq_size 0
#endif

#include "runtime/base/clock.h"
#include "runtime/base/expiry.h"
#include "runtime/base/socket.h"
#include "tests/unit/unit.h"

#define CALL_TIME MORI_MILLISECOND

static int status_of(pid_t child)
{
	int status = -1;

	assert_int_equal(waitpid(child, &status, WUNTRACED), child);
	return status;
}

TEST(a_child_loses_the_sockets_and_keeps_other_files)
{
	struct mori_endpoint at = { { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
	int listener = mori_socket_listen(&at);
	int client = mori_socket_connect(&at, mori_deadline_in(20));
	int reused = mori_socket_dial(NULL, &at), pair[2];
	pid_t child;

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
	assert_int_equal(dup2(pair[0], reused), reused);
	child = fork();
	if (!child)
		_exit((fcntl(listener, F_GETFD) >= 0) + 2 * (fcntl(client, F_GETFD) >= 0) +
		      4 * (fcntl(reused, F_GETFD) < 0));
	assert_int_equal(status_of(child), 0);
	assert_int_equal(close(listener) | close(client) | close(reused), 0);
}

TEST(a_pidfd_tells_of_the_end_and_only_in_its_own_namespace)
{
	struct mori_process process = mori_process_self();
	pid_t child = fork();
	int pidfd;

	if (!child)
		_exit(pause());
	process.pid = child;
	pidfd = mori_process_open(process);
	assert_false(mori_process_has_ended(pidfd));
	process.pid_namespace++;
	assert_int_equal(mori_process_open(process), -ESRCH);
	kill(child, SIGKILL);
	status_of(child);
	assert_true(mori_process_has_ended(pidfd));
	close(pidfd);
}

struct calls {
	_Atomic int64_t resumed_at; /* the latest time at which it was still stopped */
	_Atomic uint64_t made;
	atomic_int late;
};

/* The kernel writes the time of each call. One that it had begun ends before the stop does. */
static void call_for_ever(struct calls *calls)
{
	for (;; calls->made++) {
		int64_t expiry = mori_raw_now() + CALL_TIME, resumed_at;
		struct timespec made_at = { 0 };

		mori_syscall_before(expiry, SYS_clock_gettime,
				    (long[6]){ CLOCK_MONOTONIC_RAW, (long)&made_at });
		resumed_at = calls->resumed_at;
		calls->late += expiry < resumed_at &&
			       resumed_at < made_at.tv_sec * MORI_SECOND + made_at.tv_nsec;
	}
}

/* A plain look at the clock before the call fails this within a few stops. */
TEST(a_stopped_thread_makes_no_call_after_its_expiry)
{
	struct calls *calls = mmap(NULL, sizeof(*calls), PROT_READ | PROT_WRITE,
				   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t child;

	if (!__rseq_size)
		skip();
	child = fork();
	if (!child)
		call_for_ever(calls);
	for (int i = 0; i < 300; i++) {
		for (uint64_t made = calls->made; calls->made < made + 2;)
			usleep(50);
		kill(child, SIGSTOP);
		status_of(child);
		usleep(2 * CALL_TIME / MORI_MICROSECOND);
		calls->resumed_at = mori_raw_now();
		kill(child, SIGCONT);
	}
	kill(child, SIGKILL);
	status_of(child);
	assert_int_equal(calls->late, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_child_loses_the_sockets_and_keeps_other_files),
		cmocka_unit_test(a_pidfd_tells_of_the_end_and_only_in_its_own_namespace),
		cmocka_unit_test(a_stopped_thread_makes_no_call_after_its_expiry),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
