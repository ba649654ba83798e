#include "cli/remote/launcher.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/remote/interfaces.h"
#include "cli/remote/pmix.h"
#include "cli/remote/token.h"
#include "cli/util/command.h"
#include "cli/util/hosts.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/identity.h"
#include "runtime/base/log.h"
#include "runtime/base/root.h"
#include "runtime/bootstrap/bootstrap.h"

#define JOIN_SECONDS 60
#define CONNECT_SECONDS 3
#define MAX_RANKS (1 << 20)

bool mori_launch_find(struct mori_launch *launch)
{
	const struct mori_launcher_kind *kind = launch->kind = mori_launcher_find(false);

	return kind && !mori_launcher_is_shell(kind) &&
	       !mori_parse_long(mori_launcher_text(kind->ranks), 2, MAX_RANKS, &launch->ranks) &&
	       !mori_parse_long(mori_launcher_text(kind->rank), 0, launch->ranks - 1,
				&launch->rank);
}

/* A rendezvous has the token, the port, and the hosts at which rank 0 may be found. */
static json_t *derive_rendezvous(const struct mori_launch *launch, const struct mori_reach *reach)
{
	struct mori_rendezvous derived = { 0 };
	char secret[2 * sizeof(derived.secret) + 1], host[INET6_ADDRSTRLEN];
	int err;

	mori_log_expect_failure(true);
	err = mori_rendezvous_derive(launch->kind, reach->token, &derived);
	mori_log_expect_failure(false);
	if (err) {
		mori_complain("%s%s", mori_last_error(),
			      mori_env_text("PMIX_RANK") ? MORI_PMIX_REMEDY : "");
		return NULL;
	}
	mori_to_hex(derived.secret, sizeof(derived.secret), secret);
	/* The first choice may be MASTER_PORT + 1, which belongs to the user's job. */
	return json_pack(
		"{sosis[s]}", "token", mori_json_new_text(reach->token ? reach->token : secret),
		"port", ntohs(derived.spare_port_be ? derived.spare_port_be : derived.root.port_be),
		"hosts", mori_address_text(derived.root.address, host));
}

static json_t *make_rendezvous(void)
{
	char token[MORI_TOKEN_SIZE], address[INET6_ADDRSTRLEN], name[256] = "";
	struct mori_interface own;

	if (!mori_interface_by_name(mori_launcher_text("MORI_SOCKET_IFNAME"), &own))
		mori_interface_for_control(-1, &own);
	gethostname(name, sizeof(name) - 1);
	return json_pack("{sss[so]}", "token", mori_token_make(token), "hosts",
			 mori_address_text(own.address, address), mori_json_new_text(name));
}

/* Returns new text, which is the same for ranks that share their NICs. */
static char *describe_place(void)
{
	char id[MORI_NODE_ID_SIZE] = "", boot[64] = "";
	struct stat namespace = { 0 };

	mori_node_id("", id);
	stat("/proc/self/ns/net", &namespace);
	/* A launcher hands MORI_NODE_ID to every rank alike. */
	mori_root_read("", boot, sizeof(boot), "/proc/sys/kernel/random/boot_id");
	return mori_make_printable(
		mori_format("%s %s %llu", id, boot, (unsigned long long)namespace.st_ino));
}

struct joining {
	const struct mori_launch *launch;
	struct mori_peer **peers; /* by rank; NULL for a node's further ranks */
	bool *joined;
	long count;
	json_t *places;
};

static void receive_hello(struct joining *joining, int fd, int64_t deadline)
{
	struct mori_channel channel = mori_channel_open(fd, fd);
	MORI_AUTO_JSON json_t *hello = NULL;
	long rank;

	mori_channel_receive(&channel, &hello, mori_deadline_in(CONNECT_SECONDS));
	rank = mori_json_int(hello, "rank", 0);
	if (rank > 0 && rank < joining->launch->ranks && !joining->joined[rank]) {
		const char *place = mori_json_text(hello, "place", "");

		joining->joined[rank] = true;
		joining->count++;
		if (!json_object_get(joining->places, place) &&
		    !mori_channel_write(&channel, "{}\n", 3, deadline)) {
			joining->peers[rank] =
				mori_peer_adopt(mori_json_text(hello, "name", "?"), fd, deadline);
			fd = -1;
		}
		json_object_set_new(joining->places, place, json_true());
	}
	if (fd >= 0)
		close(fd);
	mori_channel_free(&channel);
}

static int list_peers(struct joining *joining, int64_t deadline)
{
	struct mori_hosts nodes = { 0 };
	int count = 0;

	free(mori_hosts_add(&nodes, mori_launcher_text(joining->launch->kind->nodes)));
	for (long rank = 1; rank < joining->launch->ranks; rank++) {
		struct mori_peer *peer = joining->peers[rank];

		if (!joining->joined[rank]) {
			MORI_AUTO_FREE char *name = nodes.count == joining->launch->ranks
							    ? mori_format("%s", nodes.names[rank])
							    : mori_format("rank%ld", rank);

			peer = mori_peer_adopt(name, -1, deadline);
			mori_peer_lose(
				peer,
				"see whether mori started there, and whether it can reach rank 0's node over TCP",
				"rank %ld did not join", rank);
		}
		if (peer)
			joining->peers[count++] = peer;
	}
	mori_hosts_free(&nodes);
	return count;
}

static int open_listener(struct mori_token_listener *listener, long ranks, json_t *rendezvous,
			 bool publish)
{
	struct mori_endpoint at = { .port_be = htons(mori_json_int(rendezvous, "port", 0)) };
	const char *host = json_string_value(json_array_get(mori_json(rendezvous, "hosts"), 0));
	MORI_AUTO_FREE char *text = NULL;
	int err;

	if (!publish && mori_same(host, "127.0.0.1"))
		inet_pton(AF_INET6, "::ffff:127.0.0.1", at.address);
	err = mori_token_listen(listener, &at, mori_json_text(rendezvous, "token", ""), (int)ranks);
	if (err) {
		mori_complain("rank 0 cannot listen on port %d: %s", ntohs(at.port_be),
			      strerror(-err));
		return err;
	}
	mori_json_set_int(rendezvous, "port", ntohs(at.port_be));
	text = json_dumps(rendezvous, JSON_COMPACT);
	if (publish && !mori_pmix_publish(text)) {
		mori_complain("PMIx did not take rank 0's address");
		mori_listener_close(&listener->listener);
		err = -1;
	}
	return err;
}

int mori_launch_lead(const struct mori_launch *launch, const struct mori_reach *reach,
		     struct mori_peer ***peers)
{
	struct mori_token_listener listener;
	/* The ranks that did join need time too, however short the deadline. */
	int64_t deadline = MIN((mori_now() + reach->deadline) / 2, mori_deadline_in(JOIN_SECONDS));
	bool pmix = mori_pmix_start(deadline);
	MORI_AUTO_JSON json_t *rendezvous =
		pmix ? make_rendezvous() : derive_rendezvous(launch, reach);
	struct joining joining = { launch, .count = 1 };
	MORI_AUTO_FREE char *place = describe_place();
	int count = -1, fd;

	if (rendezvous && !open_listener(&listener, launch->ranks, rendezvous, pmix)) {
		*peers = joining.peers = mori_alloc(launch->ranks, sizeof(struct mori_peer *));
		joining.joined = mori_alloc(launch->ranks, sizeof(bool));
		joining.places = json_pack("{sb}", place, true);
		mori_progress("Waiting for %ld ranks", launch->ranks - 1);
		while (joining.count < launch->ranks &&
		       (fd = mori_token_accept(&listener, deadline)) >= 0)
			receive_hello(&joining, fd, reach->deadline);
		mori_listener_close(&listener.listener);
		count = list_peers(&joining, reach->deadline);
	}
	mori_pmix_end();
	free(joining.joined);
	json_decref(joining.places);
	return count;
}

static int connect_to_root(json_t *rendezvous, int64_t deadline)
{
	int fd = -1;

	for (; rendezvous && fd < 0 && !mori_deadline_passed(deadline);
	     poll(NULL, 0, fd < 0 ? 200 : 0)) {
		mori_each(host, mori_json(rendezvous, "hosts")) {
			int64_t soon = mori_deadline_in(CONNECT_SECONDS);
			struct mori_endpoint at;

			if (fd < 0 &&
			    !mori_endpoint_resolve(mori_json_text(host, "", ""),
						   (int)mori_json_int(rendezvous, "port", 0),
						   deadline, &at))
				fd = mori_token_connect(
					&at, mori_json_text(rendezvous, "token", ""), soon);
		}
	}
	return fd;
}

/* Returns whether rank 0 wants this rank as its node's agent. */
static bool send_hello(const struct mori_launch *launch, int fd, int64_t deadline)
{
	struct mori_channel channel = mori_channel_open(fd, fd);
	MORI_AUTO_FREE char *place = describe_place();
	MORI_AUTO_JSON json_t *hello =
		json_pack("{siss}", "rank", (int)launch->rank, "place", place);
	const char *slurm_name = mori_env_text("SLURMD_NODENAME");
	char name[256] = "", reply[3];

	gethostname(name, sizeof(name) - 1);
	mori_json_set_text(hello, "name", slurm_name && launch->kind->nodes ? slurm_name : name);
	return !mori_channel_send(&channel, hello, deadline) &&
	       !mori_socket_receive(fd, reply, sizeof(reply), deadline);
}

int mori_launch_follow(const struct mori_launch *launch, const struct mori_reach *reach)
{
	int64_t deadline = MIN(reach->deadline, mori_deadline_in(JOIN_SECONDS));
	bool pmix = mori_pmix_start(deadline);
	MORI_AUTO_FREE char *text = pmix ? mori_pmix_fetch(deadline) : NULL;
	MORI_AUTO_JSON json_t *rendezvous =
		pmix ? json_loads(text ? text : "", 0, NULL) : derive_rendezvous(launch, reach);
	int fd;

	mori_pmix_end();
	fd = connect_to_root(rendezvous, deadline);
	if (fd < 0)
		mori_complain("rank %ld did not reach rank 0", launch->rank);
	else if (send_hello(launch, fd, reach->deadline))
		mori_agent_serve(fd, fd, MORI_AGENT_RANK, reach->service);
	/* A launcher ends the whole job when a rank fails, and then there would be no report. */
	return MORI_EXIT_OK;
}
