/* Connecting the ranks: each sends rank 0 a hello, and rank 0 accepts the ranks of its own job. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/listener.h"
#include "runtime/bootstrap/state.h"

#define REDIAL (10 * MORI_MILLISECOND)
#define REDIAL_AFTER_REFUSAL MORI_SECOND
#define CONNECT_SECONDS 2
#define AGE_SLACK_MS 100
#define WELCOME "welcome"
#define JOB_ID_ADVICE "; ranks that different processes start need the same MORI_JOB_ID"
#define HELLO_SIZE 56
#define CREDENTIALS_SIZE offsetof(struct mori_rendezvous, root)

/* On the wire, it follows the rendezvous's magic and secret. */
struct hello {
	int32_t rank, ranks, timeout_ms;
	int64_t age_ms, launcher_age_ms; /* 0 unless they tell jobs apart */
};

static void encode_hello(const struct mori_rendezvous *rendezvous, const struct hello *hello,
			 uint8_t bytes[HELLO_SIZE])
{
	struct mori_codec out = mori_codec_of(bytes, HELLO_SIZE);

	mori_put_bytes(&out, rendezvous, CREDENTIALS_SIZE);
	mori_put32(&out, hello->rank);
	mori_put32(&out, hello->ranks);
	mori_put(&out, hello->timeout_ms);
	mori_put(&out, hello->age_ms);
	mori_put(&out, hello->launcher_age_ms);
}

static struct hello decode_hello(uint8_t bytes[HELLO_SIZE])
{
	struct mori_codec in = { bytes + CREDENTIALS_SIZE, bytes + HELLO_SIZE };
	struct hello hello;

	hello.rank = (int32_t)mori_get32(&in);
	hello.ranks = (int32_t)mori_get32(&in);
	hello.timeout_ms = (int32_t)mori_get(&in);
	hello.age_ms = (int64_t)mori_get(&in);
	hello.launcher_age_ms = (int64_t)mori_get(&in);
	return hello;
}

static int64_t age_ms(int64_t started_ms)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return started_ms ? MAX(now.tv_sec * 1000 + now.tv_nsec / 1000000 - started_ms, 1) : 0;
}

static bool is_of_this_job(const struct hello *hello, const struct mori_rendezvous *rendezvous)
{
	return !hello->age_ms || !rendezvous->started_ms ||
	       (hello->age_ms <= age_ms(rendezvous->launcher_started_ms) + AGE_SLACK_MS &&
		age_ms(rendezvous->started_ms) - AGE_SLACK_MS <= hello->launcher_age_ms);
}

/* Takes over @fd. Returns whether the rank has joined. */
static bool admit(struct mori_bootstrap *bootstrap, int fd, const struct hello *hello,
		  struct mori_bootstrap_outcome *outcome)
{
	mori_bootstrap_reply(fd, WELCOME, &(struct mori_bootstrap_outcome){ 0 }, NULL, 0,
			     mori_now() + MORI_BOOTSTRAP_GRACE);
	if (hello->ranks != bootstrap->ranks)
		mori_bootstrap_fail(outcome, EINVAL, true,
				    "rank %d expects %d ranks, and rank 0 expects %d", hello->rank,
				    hello->ranks, bootstrap->ranks);
	else if (hello->rank < 1 || hello->rank >= hello->ranks || !bootstrap->missing[hello->rank])
		mori_bootstrap_fail(outcome, EINVAL, true, "two processes claim to be rank %d",
				    hello->rank);
	if (outcome->error) {
		mori_bootstrap_reply(fd, "", outcome, NULL, 0, mori_now() + MORI_BOOTSTRAP_GRACE);
		close(fd);
		return false;
	}
	bootstrap->fds[hello->rank] = fd;
	bootstrap->missing[hello->rank] = false;
	return true;
}

static void admit_all(struct mori_bootstrap *bootstrap, const struct mori_rendezvous *rendezvous,
		      struct mori_listener *listener, bool *saw_other_job,
		      struct mori_bootstrap_outcome *outcome)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	int left = mori_bootstrap_expect_all(bootstrap);

	while (left && !outcome->error) {
		uint8_t bytes[HELLO_SIZE] = { 0 };
		int fd = mori_listener_wait(listener, bytes, deadline);
		struct hello hello = decode_hello(bytes);

		if (fd == -ETIMEDOUT) {
			mori_bootstrap_fail_missing(bootstrap, outcome);
		} else if (fd == -EMFILE || fd == -ENFILE) {
			mori_bootstrap_fail(outcome, fd, true,
					    "rank 0 has too many open files; raise ulimit -n");
		} else if (fd < 0) {
			mori_bootstrap_fail(outcome, fd, true, "accept: %s", strerror(-fd));
		} else if (!is_of_this_job(&hello, rendezvous)) {
			*saw_other_job = true;
			close(fd);
		} else if (admit(bootstrap, fd, &hello, outcome)) {
			mori_bootstrap_limit_deadline(&deadline, hello.timeout_ms);
			left--;
		}
	}
}

static void note_other_job(void *saw_other_job, int fd MORI_UNUSED, const void *hello MORI_UNUSED)
{
	*(bool *)saw_other_job = true;
}

static int listen_at(const struct mori_rendezvous *rendezvous, struct mori_endpoint *at,
		     const struct mori_listener_config *config, struct mori_listener *listener)
{
	int err = rendezvous->binding == MORI_BIND_ANY ? -EADDRNOTAVAIL
						       : mori_listener_open(listener, at, config);

	if (err != -EADDRNOTAVAIL || rendezvous->binding == MORI_BIND_ROOT)
		return err;
	memset(at->address, 0, sizeof(at->address));
	return mori_listener_open(listener, at, config);
}

static void accept_ranks(struct mori_bootstrap *bootstrap, const struct mori_rendezvous *rendezvous,
			 struct mori_bootstrap_outcome *outcome)
{
	bool saw_other_job = false;
	struct mori_listener_config config = {
		.hello_size = HELLO_SIZE,
		.secret_size = CREDENTIALS_SIZE,
		.secret = rendezvous,
		.expected = bootstrap->ranks,
		.on_reject = note_other_job,
		.owner = &saw_other_job,
	};
	struct mori_endpoint at = rendezvous->root;
	char address[INET6_ADDRSTRLEN];
	struct mori_listener listener;
	int err = listen_at(rendezvous, &at, &config, &listener);

	if (err == -EADDRINUSE && rendezvous->spare_port_be) {
		at.port_be = rendezvous->spare_port_be;
		err = listen_at(rendezvous, &at, &config, &listener);
	}
	if (err) {
		mori_bootstrap_fail(
			outcome, err, true,
			"cannot listen on %s port %d: %s; under a launcher, MORI_BOOTSTRAP_PORT chooses another",
			mori_address_text(at.address, address), ntohs(at.port_be), strerror(-err));
		return;
	}
	admit_all(bootstrap, rendezvous, &listener, &saw_other_job, outcome);
	mori_listener_close(&listener);
	if (outcome->error == -ETIMEDOUT && saw_other_job && rendezvous->spare_port_be)
		strncat(outcome->text, ", but a rank of another job did" JOB_ID_ADVICE,
			sizeof(outcome->text) - strlen(outcome->text) - 1);
	mori_bootstrap_reply_all(bootstrap, "", outcome, NULL, 0);
}

/* Connecting to a local port with no listener can connect the socket to itself. */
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

/* One of the ports where rank 0 may listen. Another program may be there, and never reply. */
struct attempt {
	struct mori_endpoint root;
	int fd, err;
	int64_t redial_at;
	size_t received;
	char frame[MORI_BOOTSTRAP_FRAME_SIZE]; /* begins with the name of its step */
};

static void send_hello(const struct mori_bootstrap *bootstrap,
		       const struct mori_rendezvous *rendezvous, struct attempt *attempt,
		       int64_t deadline)
{
	struct hello hello = { .rank = bootstrap->rank, .ranks = bootstrap->ranks };
	int fd = dial(&attempt->root, MIN(deadline, mori_deadline_in(CONNECT_SECONDS)));
	uint8_t bytes[HELLO_SIZE];

	if (fd < 0) {
		attempt->err = fd;
		attempt->redial_at = mori_now() + REDIAL;
		return;
	}
	attempt->fd = fd;
	attempt->received = 0;
	attempt->err = -ETIMEDOUT;
	hello.timeout_ms = mori_deadline_ms(deadline);
	hello.age_ms = age_ms(rendezvous->started_ms);
	hello.launcher_age_ms = age_ms(rendezvous->launcher_started_ms);
	encode_hello(rendezvous, &hello, bytes);
	mori_socket_send(fd, bytes, sizeof(bytes), deadline);
}

static bool is_accepted(struct attempt *attempt)
{
	int err = mori_socket_receive_some(attempt->fd, attempt->frame, sizeof(attempt->frame),
					   &attempt->received);

	if (err == -EAGAIN)
		return false;
	if (!err && !memcmp(attempt->frame, WELCOME, sizeof(WELCOME)))
		return true;
	mori_fd_close(&attempt->fd);
	attempt->err = -EADDRINUSE;
	attempt->redial_at = mori_now() + REDIAL_AFTER_REFUSAL;
	return false;
}

/* Returns the connection, or the error at the first port. */
static int find_rank_0(const struct mori_bootstrap *bootstrap,
		       const struct mori_rendezvous *rendezvous, int64_t deadline)
{
	struct attempt attempts[2] = { { rendezvous->root, -1 }, { rendezvous->root, -1 } };
	int count = rendezvous->spare_port_be ? 2 : 1, fd = -1;

	attempts[1].root.port_be = rendezvous->spare_port_be;
	attempts[1].redial_at = mori_now() + REDIAL;
	do {
		struct pollfd polled[2];

		for (int i = 0; i < count; i++) {
			if (attempts[i].fd < 0 && mori_deadline_passed(attempts[i].redial_at))
				send_hello(bootstrap, rendezvous, &attempts[i], deadline);
			polled[i] = (struct pollfd){ attempts[i].fd, POLLIN };
		}
		poll(polled, count, REDIAL / MORI_MILLISECOND);
		for (int i = 0; i < count && fd < 0; i++)
			if (polled[i].revents && is_accepted(&attempts[i]))
				fd = attempts[i].fd;
		/* Without a spare port, a rejection is final. */
	} while (fd < 0 && !mori_deadline_passed(deadline) &&
		 (count > 1 || attempts[0].err != -EADDRINUSE));
	for (int i = 0; i < count; i++)
		if (attempts[i].fd != fd)
			mori_fd_close(&attempts[i].fd);
	return fd >= 0 ? fd : attempts[0].err;
}

static void connect_to_rank_0(struct mori_bootstrap *bootstrap,
			      const struct mori_rendezvous *rendezvous,
			      struct mori_bootstrap_outcome *outcome)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	int fd = find_rank_0(bootstrap, rendezvous, deadline),
	    port = ntohs(rendezvous->root.port_be);
	const char *advice = rendezvous->spare_port_be ? JOB_ID_ADVICE : "";
	char address[INET6_ADDRSTRLEN];

	mori_address_text(rendezvous->root.address, address);
	if (fd == -EADDRINUSE) {
		mori_bootstrap_fail(
			outcome, fd, true,
			"rank 0 has ended, or its port belongs to another job: %s port %d%s",
			address, port, advice);
	} else if (fd < 0) {
		mori_bootstrap_fail(outcome, ETIMEDOUT, true,
				    "rank 0 did not answer at %s port %d within %g s: %s%s",
				    address, port, bootstrap->seconds, strerror(-fd), advice);
	} else {
		bootstrap->fds[0] = fd;
		mori_bootstrap_recv_reply(bootstrap, NULL, 0, deadline, outcome);
	}
}

int mori_bootstrap_open(const struct mori_rendezvous *rendezvous, int rank, int ranks,
			double seconds, struct mori_bootstrap **out)
{
	struct mori_bootstrap_outcome outcome = { 0 };
	struct mori_bootstrap *bootstrap;

	if (ranks < 1 || ranks > MORI_BOOTSTRAP_MAX_RANKS || rank < 0 || rank >= ranks)
		return mori_log_error(EINVAL, "there is no rank %d of %d", rank, ranks);
	if (ranks > 1 &&
	    memcmp(rendezvous->magic, MORI_RENDEZVOUS_MAGIC, sizeof(rendezvous->magic)))
		return mori_log_error(
			EINVAL, "rank %d: the id is not one from mori_shmem_create_id()", rank);
	bootstrap = calloc(1, sizeof(*bootstrap) + ranks * sizeof(bootstrap->fds[0]));
	if (!bootstrap)
		return mori_log_errno(ENOMEM, "rank %d: allocate the bootstrap", rank);
	*bootstrap = (struct mori_bootstrap){ rank, ranks, seconds };
	memset(bootstrap->fds, -1, ranks * sizeof(bootstrap->fds[0]));
	bootstrap->missing = calloc(ranks, sizeof(*bootstrap->missing));
	bootstrap->polled = calloc(ranks, sizeof(*bootstrap->polled));
	if (!bootstrap->missing || !bootstrap->polled)
		mori_bootstrap_fail(&outcome, ENOMEM, true, "out of memory");
	else if (rank)
		connect_to_rank_0(bootstrap, rendezvous, &outcome);
	else if (ranks > 1)
		accept_ranks(bootstrap, rendezvous, &outcome);
	if (outcome.error) {
		mori_bootstrap_close(bootstrap);
		return mori_log_error(outcome.error, "rank %d: bootstrap: %s", rank, outcome.text);
	}
	*out = bootstrap;
	return 0;
}

void mori_bootstrap_close(struct mori_bootstrap *bootstrap)
{
	if (!bootstrap)
		return;
	for (int rank = 0; rank < bootstrap->ranks; rank++)
		mori_fd_close(&bootstrap->fds[rank]);
	free(bootstrap->missing);
	free(bootstrap->polled);
	free(bootstrap);
}
