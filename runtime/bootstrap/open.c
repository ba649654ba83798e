/* Opening the bootstrap: rank 0 admits the ranks of its own job, and each leader its group. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/bootstrap/join.h"

static void note_other_job(void *join, int fd MORI_UNUSED, const void *hello MORI_UNUSED)
{
	((struct mori_join *)join)->saw_other_job = true;
}

int mori_join_listen(struct mori_join *join, struct mori_endpoint *at)
{
	struct mori_listener_config config = {
		.hello_size = MORI_HELLO_SIZE,
		.secret_size = MORI_CREDENTIALS_SIZE,
		.secret = join->rendezvous,
		.expected = join->bootstrap->ranks,
		.on_reject = note_other_job,
		.owner = join,
	};
	enum mori_binding binding = join->rendezvous->binding;
	int err = binding == MORI_BIND_ANY ? -EADDRNOTAVAIL
					   : mori_listener_open(&join->listener, at, &config);

	if (err != -EADDRNOTAVAIL || binding == MORI_BIND_ROOT)
		return err;
	memset(at->address, 0, sizeof(at->address));
	return mori_listener_open(&join->listener, at, &config);
}

/* For a rank of @group. The first group needs no list, since rank 0 leads it. */
static void send_leaders(struct mori_join *join, struct mori_bootstrap_link *link, const char *step,
			 int group)
{
	uint8_t bytes[MORI_LEADERS_SIZE];
	struct mori_codec out = mori_codec_of(bytes, sizeof(bytes));

	for (int i = 0; group && i < mori_group_count(join->bootstrap); i++) {
		mori_put32(&out, join->leaders[i].rank);
		mori_put_bytes(&out, &join->leaders[i].at, sizeof(join->leaders[i].at));
	}
	mori_bootstrap_post_outcome(link, step, &join->outcome, bytes, out.at - bytes);
	mori_bootstrap_flush(link, 1, mori_now() + MORI_BOOTSTRAP_GRACE);
}

/* Frees @data, which is that of rank 0's latest frame. */
static void read_leaders(struct mori_join *join, char *data)
{
	struct mori_codec in = mori_codec_of(data, join->bootstrap->leaders[0].frame.size);

	for (int i = 0; i < mori_group_count(join->bootstrap); i++) {
		struct mori_leader *leader = &join->leaders[i];

		leader->rank = (int32_t)mori_get32(&in);
		mori_get_bytes(&in, &leader->at, sizeof(leader->at));
		in.bad |= leader->rank < 0 || leader->rank >= join->bootstrap->ranks ||
			  (leader->rank && mori_group_of(leader->rank) != i);
	}
	if (in.bad || !join->leaders[mori_group_of(join->bootstrap->rank)].rank)
		mori_bootstrap_fail(&join->outcome, EPROTO, true,
				    "rank 0 sends a bad list of leaders");
	free(data);
}

/* A leader's place for @rank, which is of its own group or leads another. */
static struct mori_bootstrap_link *link_to(struct mori_bootstrap *bootstrap, int rank)
{
	return mori_group_of(rank) == mori_group_of(bootstrap->rank)
		       ? &bootstrap->members[rank % MORI_BOOTSTRAP_GROUP]
		       : &bootstrap->leaders[mori_group_of(rank)];
}

static void check_hello(struct mori_join *join, const struct mori_hello *hello)
{
	const struct mori_bootstrap *bootstrap = join->bootstrap;

	if (hello->ranks != bootstrap->ranks)
		mori_bootstrap_fail(&join->outcome, EINVAL, true,
				    "rank %d expects %d ranks, and rank %d expects %d", hello->rank,
				    hello->ranks, bootstrap->rank, bootstrap->ranks);
	else if (hello->rank < 1 || hello->rank >= hello->ranks || !bootstrap->missing[hello->rank])
		mori_bootstrap_fail(&join->outcome, EINVAL, true,
				    "two processes claim to be rank %d", hello->rank);
}

/* Takes over @fd. Rank 0 keeps the connections of its own group, and of the leaders. */
static void admit(struct mori_join *join, int fd, const struct mori_hello *hello)
{
	struct mori_bootstrap *bootstrap = join->bootstrap;
	struct mori_bootstrap_link link = { hello->rank, fd };
	int group = mori_group_of(hello->rank);
	struct mori_endpoint at = { 0 };

	check_hello(join, hello);
	if (!join->outcome.error && group &&
	    mori_socket_receive(fd, &at, sizeof(at), mori_now() + MORI_BOOTSTRAP_GRACE))
		mori_bootstrap_fail(&join->outcome, ECONNRESET, true, "rank %d has ended",
				    hello->rank);
	if (join->outcome.error) {
		mori_bootstrap_post(&link, MORI_WELCOME, 0, 0, NULL, 0);
		send_leaders(join, &link, "", 0);
		close(fd);
		return;
	}
	bootstrap->missing[hello->rank] = false;
	if (group && !join->leaders[group].rank)
		join->leaders[group] = (struct mori_leader){ hello->rank, at };
	send_leaders(join, &link, MORI_WELCOME, group);
	if (!group || join->leaders[group].rank == hello->rank)
		*link_to(bootstrap, hello->rank) = link;
	else
		close(fd);
}

/* Takes over @fd, which a later leader or a rank of this leader's group has opened. */
static void attach(struct mori_join *join, int fd, const struct mori_hello *hello)
{
	struct mori_bootstrap *bootstrap = join->bootstrap;

	check_hello(join, hello);
	if (!join->outcome.error && link_to(bootstrap, hello->rank)->fd >= 0)
		mori_bootstrap_fail(&join->outcome, EPROTO, true, "ranks %d and %d both lead",
				    link_to(bootstrap, hello->rank)->rank, hello->rank);
	if (join->outcome.error) {
		close(fd);
		return;
	}
	bootstrap->missing[hello->rank] = false;
	*link_to(bootstrap, hello->rank) = (struct mori_bootstrap_link){ hello->rank, fd };
}

/* Handles one connection. Returns false if none came by @deadline. */
static bool accept_one(struct mori_join *join, int64_t deadline)
{
	uint8_t bytes[MORI_HELLO_SIZE] = { 0 };
	int fd = mori_listener_wait(&join->listener, bytes, deadline);
	struct mori_hello hello = mori_hello_decode(bytes);

	if (fd == -ETIMEDOUT)
		return false;
	if (fd == -EMFILE || fd == -ENFILE) {
		mori_bootstrap_fail(&join->outcome, fd, true,
				    "rank %d has too many open files; raise ulimit -n",
				    join->bootstrap->rank);
	} else if (fd < 0) {
		mori_bootstrap_fail(&join->outcome, fd, true, "accept: %s", strerror(-fd));
	} else if (!mori_hello_is_of_job(&hello, join->rendezvous)) {
		join->saw_other_job = true;
		close(fd);
	} else {
		(join->bootstrap->rank ? attach : admit)(join, fd, &hello);
		mori_bootstrap_limit_deadline(&join->deadline, hello.timeout_ms);
	}
	return true;
}

static void accept_missing(struct mori_join *join, int64_t grace)
{
	struct mori_bootstrap *bootstrap = join->bootstrap;

	while (!join->outcome.error && memchr(bootstrap->missing, true, bootstrap->ranks))
		if (!accept_one(join, join->deadline + grace))
			mori_bootstrap_fail_missing(bootstrap, &join->outcome);
}

static void answer_members(struct mori_join *join)
{
	for (int i = 0; i < MORI_BOOTSTRAP_GROUP; i++)
		send_leaders(join, &join->bootstrap->members[i], "", 0);
}

static void join_as_rank_0(struct mori_join *join)
{
	const struct mori_rendezvous *rendezvous = join->rendezvous;
	struct mori_bootstrap_outcome *outcome = &join->outcome;
	struct mori_endpoint at = rendezvous->root;
	char address[INET6_ADDRSTRLEN];
	int err = mori_join_listen(join, &at);

	if (err == -EADDRINUSE && rendezvous->spare_port_be) {
		at.port_be = rendezvous->spare_port_be;
		err = mori_join_listen(join, &at);
	}
	if (err) {
		mori_bootstrap_fail(
			outcome, err, true,
			"cannot listen on %s port %d: %s; under a launcher, MORI_BOOTSTRAP_PORT chooses another",
			mori_address_text(at.address, address), ntohs(at.port_be), strerror(-err));
		return;
	}
	accept_missing(join, 0);
	/* Before any rank goes on, and perhaps calls this port for another bootstrap. */
	mori_listener_close(&join->listener);
	if (outcome->error == -ETIMEDOUT && join->saw_other_job && rendezvous->spare_port_be)
		strncat(outcome->text, ", but a rank of another job did" MORI_JOB_ID_ADVICE,
			sizeof(outcome->text) - strlen(outcome->text) - 1);
	for (int group = 1; group < mori_group_count(join->bootstrap); group++)
		send_leaders(join, &join->bootstrap->leaders[group], "", group);
	answer_members(join);
}

/* Accepts ranks until rank 0 says whether all have come, and who the leaders are. */
static void await_rank_0(struct mori_join *join)
{
	struct mori_bootstrap_link *link = &join->bootstrap->leaders[0];
	struct pollfd polled[] = { { link->fd, POLLIN }, { join->listener.wait_fd, POLLIN } };
	int64_t deadline;
	char *data;

	do {
		deadline = join->deadline + MORI_BOOTSTRAP_GRACE / 2;
		poll(polled, ARRAY_SIZE(polled), mori_deadline_ms(deadline));
		while (!join->outcome.error && accept_one(join, 0))
			;
	} while (!join->outcome.error && !polled[0].revents && !mori_deadline_passed(deadline));
	if (join->outcome.error)
		return;
	data = mori_bootstrap_await_reply(join->bootstrap, link, MORI_LEADERS_SIZE, deadline,
					  &join->outcome);
	if (data)
		read_leaders(join, data);
}

static void join_as_leader(struct mori_join *join)
{
	struct mori_bootstrap *bootstrap = join->bootstrap;
	int own = mori_group_of(bootstrap->rank), groups = mori_group_count(bootstrap);

	bootstrap->leads = true;
	for (int group = 1; group < groups && !join->outcome.error; group++)
		if (group != own && join->leaders[group].rank)
			mori_join_call_leader(join, group);
	if (!join->outcome.error)
		await_rank_0(join);
	for (int rank = 1; rank < bootstrap->ranks; rank++) {
		int group = mori_group_of(rank);

		bootstrap->missing[rank] &= group == own || (rank == join->leaders[group].rank &&
							     bootstrap->leaders[group].fd < 0);
	}
	accept_missing(join, MORI_BOOTSTRAP_GRACE / 2);
	answer_members(join);
	/* The other leaders may have gone on, and read this in their first step. */
	for (int group = 0; join->outcome.error && group < groups; group++)
		send_leaders(join, &bootstrap->leaders[group], "", 0);
}

static void join_as_member(struct mori_join *join, int group)
{
	mori_listener_close(&join->listener);
	if (group) {
		mori_bootstrap_link_close(&join->bootstrap->leaders[0]);
		mori_join_call_leader(join, group);
	}
	if (!join->outcome.error)
		free(mori_bootstrap_await_reply(join->bootstrap, &join->bootstrap->leaders[group],
						0, join->deadline + MORI_BOOTSTRAP_GRACE,
						&join->outcome));
}

static void join_through_rank_0(struct mori_join *join)
{
	struct mori_bootstrap_link *link = &join->bootstrap->leaders[0];
	int rank = join->bootstrap->rank, group = mori_group_of(rank);

	mori_join_call_rank_0(join);
	if (join->outcome.error)
		return;
	/* A welcome without leaders is for the first group, or is followed by an error. */
	if (!group || !link->frame.size) {
		free(mori_bootstrap_take(link));
		join_as_member(join, 0);
		if (group)
			mori_bootstrap_fail(&join->outcome, EPROTO, true, "rank 0 names no leader");
		return;
	}
	read_leaders(join, mori_bootstrap_take(link));
	if (join->outcome.error)
		return;
	if (join->leaders[group].rank == rank)
		join_as_leader(join);
	else
		join_as_member(join, group);
}

int mori_bootstrap_open(const struct mori_rendezvous *rendezvous, int rank, int ranks,
			double seconds, struct mori_bootstrap **out)
{
	struct mori_join join = { .rendezvous = rendezvous, .deadline = mori_deadline_in(seconds) };
	struct mori_bootstrap *bootstrap;

	if (ranks > MORI_BOOTSTRAP_MAX_RANKS)
		return mori_log_error(EINVAL, "a job has at most %d ranks, and this one has %d",
				      MORI_BOOTSTRAP_MAX_RANKS, ranks);
	if (ranks < 1 || rank < 0 || rank >= ranks)
		return mori_log_error(EINVAL, "there is no rank %d of %d", rank, ranks);
	if (ranks > 1 &&
	    memcmp(rendezvous->magic, MORI_RENDEZVOUS_MAGIC, sizeof(rendezvous->magic)))
		return mori_log_error(
			EINVAL, "rank %d: the id is not one from mori_shmem_create_id()", rank);
	join.bootstrap = bootstrap = malloc(sizeof(*bootstrap));
	if (!bootstrap)
		return mori_log_errno(ENOMEM, "rank %d: allocate the bootstrap", rank);
	*bootstrap = (struct mori_bootstrap){ rank, ranks, seconds, .leads = !rank };
	for (int i = 0; i < MORI_BOOTSTRAP_GROUPS; i++)
		bootstrap->leaders[i].fd = -1;
	for (int i = 0; i < MORI_BOOTSTRAP_GROUP; i++)
		bootstrap->members[i].fd = -1;
	for (int other = 1; other < ranks; other++)
		bootstrap->missing[other] = other != rank;
	if (rank)
		join_through_rank_0(&join);
	else if (ranks > 1)
		join_as_rank_0(&join);
	mori_listener_close(&join.listener);
	if (join.outcome.error) {
		mori_bootstrap_close(bootstrap);
		return mori_log_error(join.outcome.error, "rank %d: bootstrap: %s", rank,
				      join.outcome.text);
	}
	*out = bootstrap;
	return 0;
}

void mori_bootstrap_close(struct mori_bootstrap *bootstrap)
{
	if (!bootstrap)
		return;
	for (int i = 0; i < MORI_BOOTSTRAP_GROUPS; i++)
		mori_bootstrap_link_close(&bootstrap->leaders[i]);
	for (int i = 0; i < MORI_BOOTSTRAP_GROUP; i++)
		mori_bootstrap_link_close(&bootstrap->members[i]);
	free(bootstrap);
}

bool mori_bootstrap_leads(const struct mori_bootstrap *bootstrap)
{
	return bootstrap->leads;
}

int mori_bootstrap_neighbours(const struct mori_bootstrap *bootstrap,
			      struct mori_neighbour out[MORI_BOOTSTRAP_NEIGHBOURS])
{
	int count = 0;

	for (int i = 0; i < MORI_BOOTSTRAP_NEIGHBOURS; i++) {
		const struct mori_bootstrap_link *link =
			i < MORI_BOOTSTRAP_GROUP ? &bootstrap->members[i]
						 : &bootstrap->leaders[i - MORI_BOOTSTRAP_GROUP];

		if (link->fd >= 0)
			out[count++] = (struct mori_neighbour){ link->rank, link->fd };
	}
	return count;
}
