/* The rendezvous: rank 0's address and secret, made here or derived from a launcher's variables. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <poll.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/hostlist.h"
#include "runtime/base/identity.h"
#include "runtime/base/log.h"
#include "runtime/base/root.h"
#include "runtime/base/text.h"
#include "runtime/bootstrap/bootstrap.h"

#define SECONDS 30
/* Below the ports that the kernel hands out. */
#define FIRST_PORT 20000
#define PORTS 9000
#define HOST_SIZE 256

static const struct mori_endpoint loopback_v4 = { { [10] = 0xff, 0xff, 127, 0, 0, 1 } };

/* Higher is better, and 0 is unusable. */
static int score_address(const struct ifaddrs *entry, const char *wanted)
{
	const struct sockaddr_in6 *v6 = (const void *)entry->ifa_addr;

	if (!entry->ifa_addr || !(entry->ifa_flags & IFF_RUNNING))
		return 0;
	if (wanted ? !mori_list_has(wanted, entry->ifa_name) : entry->ifa_flags & IFF_LOOPBACK)
		return 0;
	if (entry->ifa_addr->sa_family == AF_INET)
		return 2;
	return entry->ifa_addr->sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr);
}

static int choose_address(struct mori_endpoint *out)
{
	const char *wanted = mori_env_text("MORI_SOCKET_IFNAME");
	struct ifaddrs *list;
	int best = 0;

	if (getifaddrs(&list))
		return mori_log_errno(errno, "list the network interfaces");
	for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
		if (score_address(entry, wanted) > best) {
			best = score_address(entry, wanted);
			mori_endpoint_from_sockaddr(entry->ifa_addr, out);
		}
	}
	freeifaddrs(list);
	if (wanted && !best)
		return mori_log_error(
			ENODEV,
			"MORI_SOCKET_IFNAME is '%s', and no running interface of that name has an address",
			wanted);
	return 0;
}

/*
 * Rank 0 may be another process, so no socket can be kept for it. A connection that the listener
 * closes first holds the port in TIME_WAIT: the kernel gives it to nobody, but rank 0 may bind it.
 */
static int reserve_port(struct mori_endpoint *at)
{
	int64_t deadline = mori_deadline_in(SECONDS);
	int listener = mori_socket_listen(at), client, server;

	if (listener < 0)
		return listener;
	server = client = mori_socket_connect(at, deadline);
	if (client >= 0) {
		mori_fd_wait(listener, POLLIN, deadline);
		server = mori_socket_accept(listener);
		if (server >= 0)
			close(server);
		close(client);
	}
	close(listener);
	return MIN(server, 0);
}

int mori_rendezvous_create(bool loopback, struct mori_rendezvous *out)
{
	struct mori_rendezvous rendezvous = { .root = loopback_v4 };
	char address[INET6_ADDRSTRLEN];
	int err = loopback ? 0 : choose_address(&rendezvous.root);

	if (err)
		return err;
	memcpy(rendezvous.magic, MORI_RENDEZVOUS_MAGIC, sizeof(rendezvous.magic));
	err = mori_random(rendezvous.secret, sizeof(rendezvous.secret));
	if (!err)
		err = reserve_port(&rendezvous.root);
	if (err)
		return mori_log_errno(err, "reserve a rendezvous port on %s",
				      mori_address_text(rendezvous.root.address, address));
	*out = rendezvous;
	return 0;
}

void mori_rendezvous_text(const struct mori_rendezvous *rendezvous,
			  char text[MORI_RENDEZVOUS_TEXT_SIZE])
{
	mori_to_hex(rendezvous, sizeof(*rendezvous), text);
}

static int parse_rendezvous(const char *text, struct mori_rendezvous *out)
{
	char digits[MORI_RENDEZVOUS_TEXT_SIZE];

	/* A whole struct mori_shmem_id is longer, and the rest is padding. */
	MORI_COPY_TEXT(digits, text);
	if (!mori_from_hex(digits, out, sizeof(*out)))
		return mori_log_error(EINVAL, "MORI_UNIQUE_ID is not an id in hexadecimal");
	return 0;
}

static bool keep_first_host(void *host, char *name)
{
	snprintf(host, HOST_SIZE, "%s", name);
	return false;
}

static enum mori_binding binding_for(const char *host, const struct mori_endpoint *root)
{
	struct in_addr numeric;

	if (!mori_endpoint_is_loopback(root))
		return MORI_BIND_ROOT_IF_OWN;
	/* Debian gives a machine's own name the address 127.0.1.1. */
	return root->address[12] == 127 && memcmp(root->address, loopback_v4.address, 16) &&
			       !inet_pton(AF_INET, host, &numeric)
		       ? MORI_BIND_ANY
		       : MORI_BIND_ROOT;
}

static int find_root(const struct mori_launcher_kind *launcher, struct mori_rendezvous *rendezvous)
{
	const char *master = mori_env_text("MASTER_ADDR"),
		   *nodes = mori_launcher_text(launcher->nodes);
	char host[HOST_SIZE] = "";
	int err;

	if (mori_launcher_is_local(launcher)) {
		rendezvous->root = loopback_v4;
		return 0;
	}
	if (master)
		MORI_COPY_TEXT(host, master);
	else
		mori_hostlist_expand(nodes, &(struct mori_hostlist_walk){ keep_first_host, host });
	if (!*host)
		return mori_log_error(EINVAL, "%s does not say where rank 0 is; set MASTER_ADDR",
				      launcher->name);
	err = mori_endpoint_resolve(host, 0, mori_deadline_in(SECONDS), &rendezvous->root);
	if (err == -ENOENT)
		return mori_log_error(EHOSTUNREACH, "the host of rank 0, '%s', has no address",
				      host);
	if (err)
		return mori_log_errno(err, "look up the host of rank 0, '%s'", host);
	rendezvous->binding = binding_for(host, &rendezvous->root);
	return 0;
}

static uint64_t mix_text(uint64_t hash, const char *text)
{
	hash ^= mori_hash(text, strlen(text));
	return (hash ^ hash >> 29) * UINT64_C(0x9e3779b97f4a7c15);
}

/* A hash that is the same on all ranks of this job, and on none of another. */
static int identify_job(const struct mori_launcher_kind *launcher, bool has_job_token,
			struct mori_rendezvous *rendezvous, uint64_t *hash)
{
	bool one_machine = mori_endpoint_is_loopback(&rendezvous->root) &&
			   rendezvous->binding == MORI_BIND_ROOT;
	bool one_launcher = mori_launcher_is_local(launcher) ||
			    (one_machine && !mori_env_text(launcher->local_ranks));
	char boot_id[MORI_NODE_ID_SIZE] = "";
	struct mori_job job;
	bool is_distinct;

	mori_launcher_read_job(launcher, &job);
	*hash = mix_text(1, job.id);
	if (job.is_unique)
		return 0;
	if (one_launcher && *job.launcher) {
		*hash = mix_text(*hash, job.launcher);
		return 0;
	}
	is_distinct = *job.id || has_job_token;
	if (launcher->reuses_ids && mori_env_text(launcher->job[0]) && *job.launcher) {
		rendezvous->started_ms = MAX(job.started_ms, 1);
		rendezvous->launcher_started_ms = MAX(job.launcher_started_ms, 1);
		/* Ages keep jobs apart, but the secret needs more than the launcher's defaults. */
		if (one_machine)
			mori_root_read("", boot_id, sizeof(boot_id),
				       "/proc/sys/kernel/random/boot_id");
		*hash = mix_text(*hash, boot_id);
		is_distinct |= *boot_id || mori_env_text("MORI_TOKEN");
	}
	return is_distinct
		       ? 0
		       : mori_log_error(
				 EINVAL,
				 "%s's variables do not tell this job from others; give every rank the same MORI_JOB_ID, and each job a new one",
				 launcher->name);
}

static uint16_t port_of(uint64_t job)
{
	return htons(FIRST_PORT + (job >> 32) % PORTS);
}

int mori_rendezvous_derive(const struct mori_launcher_kind *launcher, bool has_job_token,
			   struct mori_rendezvous *rendezvous)
{
	const char *token = mori_launcher_text("MORI_TOKEN");
	long master_port = 0, port = 0;
	uint64_t job = 0, secret[2];
	int err = mori_env_long("MASTER_PORT", 1, 65534, &master_port);

	if (!err)
		err = mori_env_long("MORI_BOOTSTRAP_PORT", 1, 65535, &port);
	if (!err)
		err = find_root(launcher, rendezvous);
	if (!err)
		err = identify_job(launcher, has_job_token, rendezvous, &job);
	if (err)
		return err;
	job = mix_text(job, mori_launcher_text("MASTER_PORT"));
	/* PyTorch's own store listens on MASTER_PORT. */
	rendezvous->root.port_be = port		 ? htons(port)
				   : master_port ? htons(master_port + 1)
						 : port_of(job);
	if (!port && port_of(mix_text(job, "spare")) != rendezvous->root.port_be)
		rendezvous->spare_port_be = port_of(mix_text(job, "spare"));
	secret[0] = mix_text(job, token);
	secret[1] = mix_text(~job, token);
	memcpy(rendezvous->magic, MORI_RENDEZVOUS_MAGIC, sizeof(rendezvous->magic));
	memcpy(rendezvous->secret, secret, sizeof(rendezvous->secret));
	return 0;
}

static int read_launcher(const struct mori_launcher_kind *launcher, struct mori_launcher *out)
{
	const char *id = mori_env_text("MORI_UNIQUE_ID");
	struct mori_rendezvous rendezvous = { 0 };
	long rank = 0, ranks = 1, local_rank;
	int err = mori_env_long(launcher->ranks, 1, MORI_BOOTSTRAP_MAX_RANKS, &ranks);

	if (!err)
		err = mori_env_long(launcher->rank, 0, ranks - 1, &rank);
	local_rank = rank;
	if (!err)
		err = mori_env_long(launcher->local_rank, 0, ranks - 1, &local_rank);
	if (!err && ranks > 1)
		err = id ? parse_rendezvous(id, &rendezvous)
			 : mori_rendezvous_derive(launcher, false, &rendezvous);
	if (!err)
		*out = (struct mori_launcher){ launcher->name, rank, ranks, local_rank,
					       rendezvous };
	return err;
}

int mori_launcher_read(struct mori_launcher *out)
{
	const struct mori_launcher_kind *kind = mori_launcher_find(true);

	if (!kind)
		return -ENOENT;
	if (!mori_launcher_is_shell(kind))
		return read_launcher(kind, out);
	*out = (struct mori_launcher){ kind->name, .ranks = 1 };
	return 0;
}
