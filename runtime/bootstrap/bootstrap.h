/* How the ranks of a job find each other and agree on things: TCP, through rank 0. */
#ifndef MORI_BOOTSTRAP_BOOTSTRAP_H
#define MORI_BOOTSTRAP_BOOTSTRAP_H

#include <stdbool.h>
#include <stddef.h>

#include "runtime/base/socket.h"
#include "runtime/bootstrap/launcher.h"

#define MORI_BOOTSTRAP_MAX_RANKS 4096
#define MORI_RENDEZVOUS_MAGIC "mori-id2"

enum mori_binding {
	MORI_BIND_ROOT,
	MORI_BIND_ROOT_IF_OWN, /* a service's or a NAT's address is not rank 0's own */
	MORI_BIND_ANY,	       /* its name means loopback to rank 0, and not to others */
};

/* Where rank 0 listens. Safe to send as bytes. */
struct mori_rendezvous {
	char magic[8];
	uint8_t secret[16];
	struct mori_endpoint root;
	uint16_t spare_port_be; /* where it listens if that port is taken; 0 for nowhere */
	uint8_t binding;	/* an enum mori_binding */
	uint8_t unused[3];
	/*
	 * Under a launcher that starts no rank before all its nodes have met: when this rank and
	 * its launcher started, in ms since the boot. A rank that is older than another's launcher
	 * is left over from an earlier job. Otherwise both are 0.
	 */
	int64_t started_ms, launcher_started_ms;
};
#define MORI_RENDEZVOUS_TEXT_SIZE (2 * sizeof(struct mori_rendezvous) + 1)

struct mori_launcher {
	const char *name;
	int rank, ranks, local_rank;
	struct mori_rendezvous rendezvous;
};

struct mori_bootstrap;

/** mori_rendezvous_create() - a free port on loopback, or else on MORI_SOCKET_IFNAME or the first
 * link
 */
int mori_rendezvous_create(bool loopback, struct mori_rendezvous *out);

/**
 * mori_rendezvous_derive() - the rendezvous that every rank computes from a launcher's variables
 * @has_job_token: the caller has a token that tells jobs apart, so the launcher need not
 * @rendezvous: starts zeroed. Only MORI_TOKEN makes its secret hard to guess.
 */
int mori_rendezvous_derive(const struct mori_launcher_kind *launcher, bool has_job_token,
			   struct mori_rendezvous *rendezvous);

/** mori_rendezvous_text() - the value for MORI_UNIQUE_ID */
void mori_rendezvous_text(const struct mori_rendezvous *rendezvous,
			  char text[MORI_RENDEZVOUS_TEXT_SIZE]);

/** mori_launcher_read() - 0, -ENOENT (not logged) if no launcher's variables are set, or an error
 */
int mori_launcher_read(struct mori_launcher *out);

/**
 * mori_bootstrap_open() - wait until all have come; a failure names those that have not
 * @seconds: for this wait and for each later one
 */
int mori_bootstrap_open(const struct mori_rendezvous *rendezvous, int rank, int ranks,
			double seconds, struct mori_bootstrap **out);
void mori_bootstrap_close(struct mori_bootstrap *bootstrap);

/**
 * mori_bootstrap_gather() - give every rank each rank's @size bytes; with none, it is a barrier
 * @step: names the step in messages, and must be the same on all ranks
 * @failure: if not 0, this rank has failed: all get that error, with its mori_last_error()
 *
 * Once a rank has gone or missed the deadline, this and every later call fails.
 */
int mori_bootstrap_gather(struct mori_bootstrap *bootstrap, const char *step, int failure,
			  const void *mine, size_t size, void *all);

/** mori_bootstrap_fetch() - a step like a gather, in which only rank @from's @data goes to rank 0's
 */
int mori_bootstrap_fetch(struct mori_bootstrap *bootstrap, const char *step, int failure, int from,
			 void *data, size_t size);

/** mori_bootstrap_ended() - whether a rank has gone or missed a deadline */
bool mori_bootstrap_ended(const struct mori_bootstrap *bootstrap);

/** mori_bootstrap_socket() - the connection to @rank, or -1; rank 0 has one to each, and they to it
 */
int mori_bootstrap_socket(const struct mori_bootstrap *bootstrap, int rank);

/** mori_ranks_text() - such as "rank 2" or "ranks 1, 4-7", for the @count entries that are set */
const char *mori_ranks_text(const bool *listed, int count, char *text, size_t size);

#endif
