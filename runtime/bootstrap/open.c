/* Connecting the ranks: each greets rank 0, which welcomes those of its own job. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/bootstrap/state.h"

#define REDIAL (10 * MORI_MILLISECOND)
#define REDIAL_AFTER_REFUSAL MORI_SECOND
#define CONNECT_SECONDS 2
/* Connections that may wait beside the ranks' own without having said who they are. */
#define STRANGERS 16
#define AGE_SLACK_MS 100
#define WELCOME "welcome"
#define APART_ADVICE "; ranks that different processes start need the same MORI_JOB_ID"

struct hello {
	char magic[8];
	uint8_t secret[16];
	int32_t rank, ranks, patience_ms, unused;
	int64_t age_ms, launcher_age_ms; /* 0 unless they tell jobs apart */
};
static_assert(sizeof(struct hello) == 56, "on the wire");

struct caller {
	int fd;
	size_t heard;
	struct hello hello;
};

static int64_t age_ms(int64_t started_ms)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return started_ms ? MAX(now.tv_sec * 1000 + now.tv_nsec / 1000000 - started_ms, 1) : 0;
}

static bool is_of_this_job(const struct hello *hello, const struct mori_meeting *meeting)
{
	if (memcmp(hello->magic, meeting->magic, sizeof(hello->magic)) ||
	    !mori_secret_equal(hello->secret, meeting->secret, sizeof(hello->secret)))
		return false;
	return !hello->age_ms || !meeting->started_ms ||
	       (hello->age_ms <= age_ms(meeting->launcher_started_ms) + AGE_SLACK_MS &&
		age_ms(meeting->started_ms) - AGE_SLACK_MS <= hello->launcher_age_ms);
}

/* Reads what @caller has sent. True if that makes it one of the ranks. */
static bool admit(struct mori_bootstrap *bootstrap, const struct mori_meeting *meeting,
		  struct caller *caller, struct mori_verdict *verdict)
{
	const struct hello *hello = &caller->hello;
	ssize_t got = recv(caller->fd, (char *)&caller->hello + caller->heard,
			   sizeof(*hello) - caller->heard, MSG_DONTWAIT);
	int fd = caller->fd;

	caller->heard += MAX(got, 0);
	if (got < 0 ? errno == EAGAIN || errno == EINTR : got && caller->heard < sizeof(*hello))
		return false;
	caller->fd = -1;
	if (got <= 0 || !is_of_this_job(hello, meeting)) {
		bootstrap->met_another_job |= got > 0 && meeting->spare_port_be;
		close(fd);
		return false;
	}
	mori_bootstrap_answer(fd, WELCOME, &(struct mori_verdict){ 0 }, NULL, 0,
			      mori_now() + MORI_BOOTSTRAP_GRACE);
	if (hello->ranks != bootstrap->ranks)
		mori_bootstrap_refuse(verdict, EINVAL, true,
				      "rank %d expects %d ranks, and rank 0 expects %d",
				      hello->rank, hello->ranks, bootstrap->ranks);
	else if (hello->rank < 1 || hello->rank >= hello->ranks || !bootstrap->missing[hello->rank])
		mori_bootstrap_refuse(verdict, EINVAL, true, "two processes claim to be rank %d",
				      hello->rank);
	if (verdict->error) {
		mori_bootstrap_answer(fd, "", verdict, NULL, 0, mori_now() + MORI_BOOTSTRAP_GRACE);
		close(fd);
		return false;
	}
	bootstrap->fds[hello->rank] = fd;
	bootstrap->missing[hello->rank] = false;
	return true;
}

/* With no free seat, callers make way in turn. */
static void seat_caller(struct caller *callers, int room, int *turn, int fd)
{
	int seat = 0;

	while (seat < room && callers[seat].fd >= 0)
		seat++;
	if (seat == room) {
		seat = *turn;
		*turn = seat + 1 < room ? seat + 1 : 0;
		close(callers[seat].fd);
	}
	callers[seat] = (struct caller){ .fd = fd };
}

static void admit_all(struct mori_bootstrap *bootstrap, const struct mori_meeting *meeting,
		      int listener, struct caller *callers, struct mori_verdict *verdict)
{
	int room = bootstrap->ranks + STRANGERS, left = mori_bootstrap_expect_all(bootstrap),
	    turn = 0;
	int64_t deadline = mori_deadline_in(bootstrap->seconds);

	while (left && !verdict->error) {
		int fd, count = 0;

		if (mori_deadline_passed(deadline))
			mori_bootstrap_refuse_missing(bootstrap, verdict);
		for (int i = 0; i < room; i++)
			if (callers[i].fd >= 0)
				bootstrap->polled[count++] =
					(struct pollfd){ callers[i].fd, POLLIN };
		bootstrap->polled[count++] = (struct pollfd){ listener, POLLIN };
		poll(bootstrap->polled, count, mori_deadline_ms(deadline));
		fd = mori_socket_accept(listener);
		if (fd >= 0)
			seat_caller(callers, room, &turn, fd);
		else if (fd == -EMFILE || fd == -ENFILE)
			mori_bootstrap_refuse(verdict, fd, true,
					      "rank 0 has too many open files; raise ulimit -n");
		for (int i = 0; i < room; i++) {
			if (callers[i].fd >= 0 && admit(bootstrap, meeting, &callers[i], verdict)) {
				mori_bootstrap_heed_patience(&deadline,
							     callers[i].hello.patience_ms);
				left--;
			}
		}
	}
}

static int listen_at(const struct mori_meeting *meeting, struct mori_endpoint *at)
{
	int listener = meeting->binding == MORI_BIND_ANY ? -EADDRNOTAVAIL : mori_socket_listen(at);

	if (listener != -EADDRNOTAVAIL || meeting->binding == MORI_BIND_ROOT)
		return listener;
	memset(at->address, 0, sizeof(at->address));
	return mori_socket_listen(at);
}

static void host_meeting(struct mori_bootstrap *bootstrap, const struct mori_meeting *meeting,
			 struct mori_verdict *verdict)
{
	int room = bootstrap->ranks + STRANGERS, listener;
	struct caller *callers = calloc(room, sizeof(*callers));
	struct mori_endpoint at = meeting->root;
	char address[INET6_ADDRSTRLEN];

	listener = callers ? listen_at(meeting, &at) : -ENOMEM;
	if (listener == -EADDRINUSE && meeting->spare_port_be) {
		at.port_be = meeting->spare_port_be;
		listener = listen_at(meeting, &at);
	}
	if (listener < 0) {
		mori_bootstrap_refuse(
			verdict, listener, true,
			"cannot listen on %s port %d: %s; under a launcher, MORI_BOOTSTRAP_PORT chooses another",
			mori_address_text(at.address, address), ntohs(at.port_be),
			strerror(-listener));
		free(callers);
		return;
	}
	for (int i = 0; i < room; i++)
		callers[i].fd = -1;
	admit_all(bootstrap, meeting, listener, callers, verdict);
	close(listener);
	for (int i = 0; i < room; i++)
		if (callers[i].fd >= 0)
			close(callers[i].fd);
	free(callers);
	if (verdict->error == -ETIMEDOUT && bootstrap->met_another_job)
		strncat(verdict->text, ", but a rank of another job did" APART_ADVICE,
			sizeof(verdict->text) - strlen(verdict->text) - 1);
	mori_bootstrap_answer_all(bootstrap, "", verdict, NULL, 0);
}

/* Dialling a local port that nobody listens on can end with the socket talking to itself. */
static int dial(const struct mori_endpoint *root, int64_t deadline)
{
	struct sockaddr_storage address;
	struct mori_endpoint own;
	socklen_t size = sizeof(address);
	int fd = mori_socket_connect(root, deadline);

	if (fd < 0 || getsockname(fd, (struct sockaddr *)&address, &size))
		return fd;
	mori_endpoint_from_sockaddr((struct sockaddr *)&address, &own);
	if (memcmp(&own, root, sizeof(own)))
		return fd;
	close(fd);
	return -ECONNREFUSED;
}

/* One of the ports at which rank 0 may be. Another program may be there, and never answer. */
struct attempt {
	struct mori_endpoint root;
	int fd, err;
	int64_t redial_at;
	size_t heard;
	struct mori_bootstrap_frame frame;
};

static void greet(const struct mori_bootstrap *bootstrap, const struct mori_meeting *meeting,
		  struct attempt *attempt, int64_t deadline)
{
	struct hello hello = { .rank = bootstrap->rank, .ranks = bootstrap->ranks };
	int fd = dial(&attempt->root, MIN(deadline, mori_deadline_in(CONNECT_SECONDS)));

	if (fd < 0) {
		attempt->err = fd;
		attempt->redial_at = mori_now() + REDIAL;
		return;
	}
	attempt->fd = fd;
	attempt->heard = 0;
	attempt->err = -ETIMEDOUT;
	memcpy(hello.magic, meeting->magic, sizeof(hello.magic));
	memcpy(hello.secret, meeting->secret, sizeof(hello.secret));
	hello.patience_ms = mori_deadline_ms(deadline);
	hello.age_ms = age_ms(meeting->started_ms);
	hello.launcher_age_ms = age_ms(meeting->launcher_started_ms);
	mori_socket_send(fd, &hello, sizeof(hello), deadline);
}

static bool is_welcomed(struct attempt *attempt)
{
	ssize_t got = recv(attempt->fd, (char *)&attempt->frame + attempt->heard,
			   sizeof(attempt->frame) - attempt->heard, MSG_DONTWAIT);

	attempt->heard += MAX(got, 0);
	if (got < 0 ? errno == EAGAIN || errno == EINTR
		    : got && attempt->heard < sizeof(attempt->frame))
		return false;
	if (got > 0 && !memcmp(attempt->frame.step, WELCOME, sizeof(WELCOME)))
		return true;
	close(attempt->fd);
	attempt->fd = -1;
	attempt->err = -EADDRINUSE;
	attempt->redial_at = mori_now() + REDIAL_AFTER_REFUSAL;
	return false;
}

/* Returns the connection, or why there is none at the first port. */
static int find_rank_0(const struct mori_bootstrap *bootstrap, const struct mori_meeting *meeting,
		       int64_t deadline)
{
	struct attempt attempts[2] = { { meeting->root, -1 }, { meeting->root, -1 } };
	int count = meeting->spare_port_be ? 2 : 1, fd = -1;

	attempts[1].root.port_be = meeting->spare_port_be;
	attempts[1].redial_at = mori_now() + REDIAL;
	do {
		struct pollfd polled[2];

		for (int i = 0; i < count; i++) {
			if (attempts[i].fd < 0 && mori_deadline_passed(attempts[i].redial_at))
				greet(bootstrap, meeting, &attempts[i], deadline);
			polled[i] = (struct pollfd){ attempts[i].fd, POLLIN };
		}
		poll(polled, count, REDIAL / MORI_MILLISECOND);
		for (int i = 0; i < count && fd < 0; i++)
			if (polled[i].revents && is_welcomed(&attempts[i]))
				fd = attempts[i].fd;
		/* With nowhere else to look, a refusal is final. */
	} while (fd < 0 && !mori_deadline_passed(deadline) &&
		 (count > 1 || attempts[0].err != -EADDRINUSE));
	for (int i = 0; i < count; i++)
		if (attempts[i].fd >= 0 && attempts[i].fd != fd)
			close(attempts[i].fd);
	return fd >= 0 ? fd : attempts[0].err;
}

static void join_meeting(struct mori_bootstrap *bootstrap, const struct mori_meeting *meeting,
			 struct mori_verdict *verdict)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	int fd = find_rank_0(bootstrap, meeting, deadline), port = ntohs(meeting->root.port_be);
	const char *advice = meeting->spare_port_be ? APART_ADVICE : "";
	char address[INET6_ADDRSTRLEN];

	mori_address_text(meeting->root.address, address);
	if (fd == -EADDRINUSE) {
		mori_bootstrap_refuse(
			verdict, fd, true,
			"rank 0 has ended, or its port belongs to another job: %s port %d%s",
			address, port, advice);
	} else if (fd < 0) {
		mori_bootstrap_refuse(verdict, ETIMEDOUT, true,
				      "rank 0 did not answer at %s port %d within %g s: %s%s",
				      address, port, bootstrap->seconds, strerror(-fd), advice);
	} else {
		bootstrap->fds[0] = fd;
		mori_bootstrap_hear_answer(bootstrap, NULL, 0, deadline, verdict);
	}
}

int mori_bootstrap_open(const struct mori_meeting *meeting, int rank, int ranks, double seconds,
			struct mori_bootstrap **out)
{
	struct mori_verdict verdict = { 0 };
	struct mori_bootstrap *bootstrap;

	if (ranks < 1 || ranks > MORI_BOOTSTRAP_MAX_RANKS || rank < 0 || rank >= ranks)
		return mori_log_error(EINVAL, "there is no rank %d of %d", rank, ranks);
	if (ranks > 1 && memcmp(meeting->magic, MORI_MEETING_MAGIC, sizeof(meeting->magic)))
		return mori_log_error(
			EINVAL, "rank %d: the id is not one from mori_shmem_create_id()", rank);
	bootstrap = calloc(1, sizeof(*bootstrap) + ranks * sizeof(bootstrap->fds[0]));
	if (!bootstrap)
		return mori_log_errno(ENOMEM, "rank %d: meet the other ranks", rank);
	*bootstrap = (struct mori_bootstrap){ rank, ranks, seconds };
	memset(bootstrap->fds, -1, ranks * sizeof(bootstrap->fds[0]));
	bootstrap->missing = calloc(ranks, sizeof(*bootstrap->missing));
	bootstrap->polled = calloc(ranks + STRANGERS + 1, sizeof(*bootstrap->polled));
	if (!bootstrap->missing || !bootstrap->polled)
		mori_bootstrap_refuse(&verdict, ENOMEM, true, "out of memory");
	else if (rank)
		join_meeting(bootstrap, meeting, &verdict);
	else if (ranks > 1)
		host_meeting(bootstrap, meeting, &verdict);
	if (verdict.error) {
		mori_bootstrap_close(bootstrap);
		return mori_log_error(verdict.error, "rank %d: bootstrap: %s", rank, verdict.text);
	}
	*out = bootstrap;
	return 0;
}

void mori_bootstrap_close(struct mori_bootstrap *bootstrap)
{
	if (!bootstrap)
		return;
	for (int rank = 0; rank < bootstrap->ranks; rank++)
		if (bootstrap->fds[rank] >= 0)
			close(bootstrap->fds[rank]);
	free(bootstrap->missing);
	free(bootstrap->polled);
	free(bootstrap);
}
