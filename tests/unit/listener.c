/* The authenticated listener, on loopback. */
#include "runtime/base/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/base/util.h"
#include "tests/unit/unit.h"

#define GOOD "..secret.."
#define HELLO_SIZE 10
#define SECONDS 20
#define WITH_LISTENER(test) cmocka_unit_test_setup_teardown(test, open_listener, close_listener)

static struct mori_listener listener;
static struct mori_endpoint at;
static char hello[HELLO_SIZE];
static int rejected, next_accept_error;

/* Takes the place of the C library's, to fail once on request. */
int accept4(int fd, __SOCKADDR_ARG address MORI_UNUSED, socklen_t *size MORI_UNUSED, int flags)
{
	errno = next_accept_error;
	next_accept_error = 0;
	return errno ? -1 : (int)syscall(SYS_accept4, fd, NULL, NULL, flags);
}

static void count_rejection(void *count, int fd MORI_UNUSED, const void *bytes MORI_UNUSED)
{
	++*(int *)count;
}

static int open_listener(void **state MORI_UNUSED)
{
	struct mori_listener_config config = { .hello_size = HELLO_SIZE,
					       .secret_offset = 2,
					       .secret_size = 6,
					       .secret = "secret",
					       .on_reject = count_rejection,
					       .owner = &rejected };

	at = (struct mori_endpoint){ { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
	rejected = 0;
	return mori_listener_open(&listener, &at, &config);
}

static int close_listener(void **state MORI_UNUSED)
{
	mori_listener_close(&listener);
	return 0;
}

static void send_text(int fd, const char *text)
{
	assert_int_equal(mori_socket_send(fd, text, strlen(text), mori_deadline_in(SECONDS)), 0);
}

/* Returns once the listener has something to do. */
static int connect_and_send(const char *text)
{
	int fd = mori_socket_connect(&at, mori_deadline_in(SECONDS));

	assert_true(fd >= 0);
	send_text(fd, text);
	assert_int_equal(mori_fd_wait(listener.wait_fd, POLLIN, mori_deadline_in(SECONDS)), 0);
	return fd;
}

static int connect_pending(const char *text)
{
	int fd = connect_and_send(text);

	assert_int_equal(mori_listener_accept(&listener, hello), -EAGAIN);
	return fd;
}

static int accept_good(void)
{
	int fd = mori_listener_wait(&listener, hello, mori_deadline_in(SECONDS));

	assert_true(fd >= 0);
	assert_memory_equal(hello, GOOD, HELLO_SIZE);
	return fd;
}

static void assert_closed_unanswered(int fd)
{
	assert_int_equal(mori_socket_receive(fd, hello, 1, mori_deadline_in(SECONDS)), -ECONNRESET);
	close(fd);
}

TEST(a_hello_may_arrive_in_pieces_and_what_follows_is_not_read)
{
	int client = connect_pending("..sec"), server;

	send_text(client, "ret..next");
	server = accept_good();
	assert_int_equal(mori_socket_receive(server, hello, 4, mori_deadline_in(SECONDS)), 0);
	assert_memory_equal(hello, "next", 4);
	close(server);
	close(client);
}

TEST(a_wrong_secret_is_rejected_and_a_short_hello_is_dropped)
{
	int first = connect_pending("..Secret.."), last = connect_pending("..secreT..");

	close(connect_pending("..secret."));
	assert_int_equal(mori_listener_wait(&listener, hello, mori_deadline_in(0.2)), -ETIMEDOUT);
	assert_closed_unanswered(first);
	assert_closed_unanswered(last);
	assert_int_equal(rejected, 2);
	assert_int_equal(listener.pending_count, 0);
}

TEST(the_oldest_silent_connection_makes_room)
{
	int silent[MORI_LISTENER_MAX_PENDING], client;

	for (size_t i = 0; i < ARRAY_SIZE(silent); i++)
		silent[i] = connect_pending("");
	client = connect_and_send(GOOD);
	close(accept_good());
	close(client);
	assert_closed_unanswered(silent[0]);
	send_text(silent[1], GOOD);
	close(accept_good());
	mori_listener_close(&listener);
	for (size_t i = 1; i < ARRAY_SIZE(silent); i++)
		assert_closed_unanswered(silent[i]);
}

TEST(without_descriptors_it_does_not_spin_and_evicts_sooner)
{
	int silent = connect_pending(""), client = connect_and_send(GOOD), lowest = dup(client), fd;
	int64_t deadline = mori_deadline_in(SECONDS);
	struct rlimit limit;

	close(lowest);
	getrlimit(RLIMIT_NOFILE, &limit);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ lowest, limit.rlim_max });
	assert_int_equal(mori_listener_accept(&listener, hello), -EMFILE);
	assert_int_equal(mori_fd_wait(listener.wait_fd, POLLIN, 0), -ETIMEDOUT);
	while ((fd = mori_listener_accept(&listener, hello)) < 0 && !mori_deadline_passed(deadline))
		usleep(10000);
	setrlimit(RLIMIT_NOFILE, &limit);
	assert_true(fd >= 0);
	assert_closed_unanswered(silent);
	close(fd);
	close(client);
}

TEST(a_passing_failure_of_accept_does_not_end_a_wait)
{
	int client = connect_and_send(GOOD);

	next_accept_error = ENOBUFS;
	close(accept_good());
	assert_int_equal(next_accept_error, 0);
	close(client);
}

TEST(a_forked_child_holds_neither_the_port_nor_a_pending_connection)
{
	int client = connect_pending(""), release[2], status;
	pid_t child;

	assert_int_equal(pipe(release), 0);
	child = fork();
	if (!child) {
		close(release[1]);
		mori_fd_wait(release[0], POLLIN, mori_deadline_in(2 * SECONDS));
		_exit(fcntl(listener.socket, F_GETFD) >= 0);
	}
	mori_listener_close(&listener);
	assert_closed_unanswered(client);
	close(release[0]);
	close(release[1]);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_LISTENER(a_hello_may_arrive_in_pieces_and_what_follows_is_not_read),
		WITH_LISTENER(a_wrong_secret_is_rejected_and_a_short_hello_is_dropped),
		WITH_LISTENER(the_oldest_silent_connection_makes_room),
		WITH_LISTENER(without_descriptors_it_does_not_spin_and_evicts_sooner),
		WITH_LISTENER(a_passing_failure_of_accept_does_not_end_a_wait),
		WITH_LISTENER(a_forked_child_holds_neither_the_port_nor_a_pending_connection),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
