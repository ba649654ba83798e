/*
 * The bootstrap: how a job's ranks find each other and exchange data, over TCP.
 *
 * Ranks form groups of 64. Each is connected to its group's leader, and the leaders to each other,
 * so a rank's sockets are few, and what it sends grows only in proportion to the job. Rank 0 leads
 * the first group, and the first rank to reach rank 0 leads any other.
 */
#ifndef MORI_BOOTSTRAP_BOOTSTRAP_H
#define MORI_BOOTSTRAP_BOOTSTRAP_H

#include <stdbool.h>
#include <stddef.h>

#include "runtime/base/socket.h"
#include "runtime/bootstrap/launcher.h"

#define MORI_BOOTSTRAP_MAX_RANKS 1024
#define MORI_BOOTSTRAP_GROUP 64
#define MORI_BOOTSTRAP_GROUPS (MORI_BOOTSTRAP_MAX_RANKS / MORI_BOOTSTRAP_GROUP)
#define MORI_BOOTSTRAP_NEIGHBOURS (MORI_BOOTSTRAP_GROUP + MORI_BOOTSTRAP_GROUPS)
#define MORI_RENDEZVOUS_MAGIC "mori-id2"

enum mori_binding {
	MORI_BIND_ROOT,
	MORI_BIND_ROOT_IF_OWN, /* a service's or a NAT's address is not rank 0's own */
	MORI_BIND_ANY,	       /* the host name resolves to loopback on rank 0 only */
};

/* Where rank 0 listens. Safe to send as bytes. */
struct mori_rendezvous {
	char magic[8];
	uint8_t secret[16];
	struct mori_endpoint root;
	uint16_t spare_port_be; /* used if that port is taken; 0 if there is none */
	uint8_t binding;	/* an enum mori_binding */
	uint8_t unused[3];
	/*
	 * When this rank and its launcher started, in ms since the boot. A rank that is older than
	 * another node's launcher is left over from an earlier job. Both are 0 unless the launchers
	 * connect to each other before they start any rank.
	 */
	int64_t started_ms, launcher_started_ms;
};
#define MORI_RENDEZVOUS_TEXT_SIZE (2 * sizeof(struct mori_rendezvous) + 1)

struct mori_launcher {
	const char *name;
	int rank, ranks, local_rank;
	struct mori_rendezvous rendezvous;
};

/* A rank that this one is connected to. */
struct mori_neighbour {
	int rank, fd;
};

struct mori_bootstrap;

/**
 * mori_rendezvous_create() - reserve a free port, and make a random secret
 * @loopback: otherwise the address is that of MORI_SOCKET_IFNAME, or of the first interface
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

/**
 * mori_launcher_read() - read the rank, the world size and the rendezvous from the environment
 * Return: 0, -ENOENT (not logged) if no launcher's variables are set, or a logged error.
 */
int mori_launcher_read(struct mori_launcher *out);

/**
 * mori_bootstrap_open() - wait until every rank has connected; a failure names the missing ranks
 * @seconds: the timeout of this wait, and of each later step
 */
int mori_bootstrap_open(const struct mori_rendezvous *rendezvous, int rank, int ranks,
			double seconds, struct mori_bootstrap **out);
void mori_bootstrap_close(struct mori_bootstrap *bootstrap);

/**
 * mori_bootstrap_gather() - all-gather @size bytes from each rank; with 0 bytes, a barrier
 * @step: names the step in messages, and must be the same on all ranks
 * @failure: if not 0, every rank gets this error, with this rank's mori_last_error()
 *
 * Once a rank has ended or timed out, this and every later call fails.
 */
int mori_bootstrap_gather(struct mori_bootstrap *bootstrap, const char *step, int failure,
			  const void *mine, size_t size, void *all);

/** mori_bootstrap_fetch() - a collective step that copies rank @from's @data to rank 0's */
int mori_bootstrap_fetch(struct mori_bootstrap *bootstrap, const char *step, int failure, int from,
			 void *data, size_t size);

/** mori_bootstrap_broadcast() - a collective step that copies rank @from's @data to every rank's */
int mori_bootstrap_broadcast(struct mori_bootstrap *bootstrap, const char *step, int failure,
			     int from, void *data, size_t size);

/**
 * mori_bootstrap_reduce() - a collective step that merges every rank's @data, and gives it to all
 * @merge: folds @next, which stands for higher ranks, into @sum; must be associative
 */
int mori_bootstrap_reduce(struct mori_bootstrap *bootstrap, const char *step, int failure,
			  void *data, size_t size,
			  void (*merge)(void *sum, const void *next, size_t size));

/**
 * mori_bootstrap_compare() - a collective step that tells whether all ranks give the same bytes
 * @other: receives -1 on every rank if they do; otherwise a rank whose bytes differ from @mine
 * @theirs: receives that rank's @size bytes
 *
 * A difference is not an error, and is not logged.
 */
int mori_bootstrap_compare(struct mori_bootstrap *bootstrap, const char *step, int failure,
			   const void *mine, size_t size, int *other, void *theirs);

/**
 * mori_bootstrap_exchange() - a collective step in which each rank swaps an item with its peers
 * @peers: @count different ranks, each of which lists this rank too; there may be none
 * @given: an item of @size bytes for each peer, in the order of @peers; @size is the same on all
 * @got: receives each peer's item for this rank, in that order; may be @given
 *
 * If the lists are not symmetric, only the ranks that notice fail, with -EPROTO.
 */
int mori_bootstrap_exchange(struct mori_bootstrap *bootstrap, const char *step, int failure,
			    const int *peers, int count, const void *given, size_t size, void *got);

double mori_bootstrap_timeout(const struct mori_bootstrap *bootstrap);
void mori_bootstrap_set_timeout(struct mori_bootstrap *bootstrap, double seconds);

/** mori_bootstrap_ended() - whether a rank has ended or timed out */
bool mori_bootstrap_ended(const struct mori_bootstrap *bootstrap);

/** mori_bootstrap_leads() - whether this rank is its group's leader */
bool mori_bootstrap_leads(const struct mori_bootstrap *bootstrap);

/** mori_bootstrap_neighbours() - list this rank's connections; returns how many there are */
int mori_bootstrap_neighbours(const struct mori_bootstrap *bootstrap,
			      struct mori_neighbour out[MORI_BOOTSTRAP_NEIGHBOURS]);

/** mori_ranks_text() - such as "rank 2" or "ranks 1, 4-7", for the @count entries that are set */
const char *mori_ranks_text(const bool *listed, int count, char *text, size_t size);

#endif
