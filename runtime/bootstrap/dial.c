/* Every rank but 0 calls rank 0, and is told which rank leads its group. */
#include <arpa/inet.h>
#include <unistd.h>

#include "runtime/bootstrap/join.h"

#define REDIAL (10 * MORI_MILLISECOND)
#define LONGEST_REDIAL (250 * MORI_MILLISECOND)
#define REDIAL_AFTER_REFUSAL MORI_SECOND
#define CONNECT_SECONDS 2

static struct mori_endpoint own_end(int fd)
{
	struct sockaddr_storage address;
	struct mori_endpoint own = { 0 };
	socklen_t size = sizeof(address);

	if (!getsockname(fd, (struct sockaddr *)&address, &size))
		mori_endpoint_from_sockaddr((struct sockaddr *)&address, &own);
	return own;
}

/* Connecting to a local port with no listener can connect the socket to itself. */
static int dial(const struct mori_endpoint *to, int64_t deadline)
{
	int fd = mori_socket_connect(to, deadline);
	struct mori_endpoint own;

	if (fd < 0)
		return fd;
	own = own_end(fd);
	if (memcmp(&own, to, sizeof(own)))
		return fd;
	close(fd);
	return -ECONNREFUSED;
}

/* A rank learns only from the reply whether it leads its group, so it listens in case it does. */
static void listen_in_case(struct mori_join *join, int fd)
{
	struct mori_endpoint at = own_end(fd);
	int err;

	if (mori_endpoint_is_loopback(&at))
		at = join->rendezvous->root;
	at.port_be = 0;
	join->own = at;
	err = mori_join_listen(join, &at);
	join->own.port_be = at.port_be;
	if (err)
		mori_bootstrap_fail(&join->outcome, err, true, "cannot listen for other ranks: %s",
				    strerror(-err));
}

/* One of the ports where rank 0 may listen. Another program may be there, and never reply. */
struct attempt {
	struct mori_endpoint root;
	struct mori_bootstrap_link link;
	int err;
	int64_t redial_at, pause;
};

static void send_hello(struct mori_join *join, struct attempt *attempt)
{
	int fd = dial(&attempt->root, MIN(join->deadline, mori_deadline_in(CONNECT_SECONDS)));
	bool may_lead = mori_group_of(join->bootstrap->rank);
	uint8_t bytes[MORI_HELLO_SIZE + sizeof(join->own)];

	if (fd < 0) {
		/* A thousand ranks that wait for rank 0 must not flood its machine. */
		int64_t longest = may_lead ? LONGEST_REDIAL : REDIAL;

		attempt->err = fd;
		attempt->pause = MIN(2 * attempt->pause + REDIAL, longest);
		attempt->redial_at = mori_now() + attempt->pause;
		return;
	}
	attempt->link.fd = fd;
	attempt->err = -ETIMEDOUT;
	if (may_lead && !join->listener.is_open)
		listen_in_case(join, fd);
	mori_hello_encode(join, bytes);
	memcpy(bytes + MORI_HELLO_SIZE, &join->own, sizeof(join->own));
	if (!join->outcome.error)
		mori_socket_send(fd, bytes, may_lead ? sizeof(bytes) : MORI_HELLO_SIZE,
				 join->deadline);
}

static bool is_accepted(struct attempt *attempt)
{
	struct mori_bootstrap_link *link = &attempt->link;
	int err = mori_bootstrap_receive_some(link, MORI_LEADERS_SIZE);

	if (err == -EAGAIN)
		return false;
	if (!err && !link->frame.error && mori_same(link->frame.step, MORI_WELCOME))
		return true;
	mori_bootstrap_link_close(link);
	attempt->err = -EADDRINUSE;
	attempt->redial_at = mori_now() + REDIAL_AFTER_REFUSAL;
	return false;
}

/* Gives @link the connection, with the welcome in it. Returns 0, or the error at the first port. */
static int find_rank_0(struct mori_join *join, struct mori_bootstrap_link *link)
{
	const struct mori_rendezvous *rendezvous = join->rendezvous;
	struct attempt attempts[2] = { { rendezvous->root, { .fd = -1 } },
				       { rendezvous->root, { .fd = -1 } } };
	int count = rendezvous->spare_port_be ? 2 : 1, found = -1;

	attempts[1].root.port_be = rendezvous->spare_port_be;
	attempts[1].redial_at = mori_now() + REDIAL;
	do {
		int64_t until = join->deadline;
		struct pollfd polled[2];

		for (int i = 0; i < count; i++) {
			if (attempts[i].link.fd < 0 && mori_deadline_passed(attempts[i].redial_at))
				send_hello(join, &attempts[i]);
			if (attempts[i].link.fd < 0)
				until = MIN(until, attempts[i].redial_at);
			polled[i] = (struct pollfd){ attempts[i].link.fd, POLLIN };
		}
		if (join->outcome.error)
			break;
		poll(polled, count, mori_deadline_ms(MAX(until, mori_now() + REDIAL)));
		for (int i = 0; i < count && found < 0; i++)
			if (polled[i].revents && is_accepted(&attempts[i]))
				found = i;
		/* Without a spare port, a rejection is final. */
	} while (found < 0 && !mori_deadline_passed(join->deadline) &&
		 (count > 1 || attempts[0].err != -EADDRINUSE));
	for (int i = 0; i < count; i++) {
		if (i == found)
			*link = attempts[i].link;
		else
			mori_bootstrap_link_close(&attempts[i].link);
	}
	return found < 0 ? attempts[0].err : 0;
}

void mori_join_call_rank_0(struct mori_join *join)
{
	const struct mori_rendezvous *rendezvous = join->rendezvous;
	int err = find_rank_0(join, &join->bootstrap->leaders[0]),
	    port = ntohs(rendezvous->root.port_be);
	const char *advice = rendezvous->spare_port_be ? MORI_JOB_ID_ADVICE : "";
	char address[INET6_ADDRSTRLEN];

	mori_address_text(rendezvous->root.address, address);
	if (err == -EADDRINUSE)
		mori_bootstrap_fail(
			&join->outcome, err, true,
			"rank 0 has ended, or its port belongs to another job: %s port %d%s",
			address, port, advice);
	else if (err)
		mori_bootstrap_fail(&join->outcome, ETIMEDOUT, true,
				    "rank 0 did not answer at %s port %d within %g s: %s%s",
				    address, port, join->bootstrap->seconds, strerror(-err),
				    advice);
}

void mori_join_call_leader(struct mori_join *join, int group)
{
	const struct mori_leader *leader = &join->leaders[group];
	struct mori_endpoint to = leader->at;
	char address[INET6_ADDRSTRLEN];
	uint8_t bytes[MORI_HELLO_SIZE];
	int fd;

	/* Such a leader is on rank 0's machine, and listens on the same addresses. */
	if (mori_endpoint_is_loopback(&to))
		memcpy(to.address, join->rendezvous->root.address, sizeof(to.address));
	fd = dial(&to, join->deadline + MORI_BOOTSTRAP_GRACE / 2);
	if (fd < 0) {
		mori_bootstrap_fail(
			&join->outcome, fd == -ECONNREFUSED ? ECONNRESET : fd, true,
			"rank %d did not answer at %s port %d: %s; it has ended, or a firewall is in the way",
			leader->rank, mori_address_text(to.address, address), ntohs(to.port_be),
			strerror(-fd));
		return;
	}
	join->bootstrap->leaders[group] = (struct mori_bootstrap_link){ leader->rank, fd };
	mori_hello_encode(join, bytes);
	mori_socket_send(fd, bytes, sizeof(bytes), join->deadline);
}
