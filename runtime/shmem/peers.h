/* The steps with which ranks meet, both when a job starts and when ranks are replaced. */
#ifndef MORI_SHMEM_PEERS_H
#define MORI_SHMEM_PEERS_H

#include "runtime/shmem/shmem.h"

/* What this rank has learnt of its peers, and does not use until mori_peers_adopt(). */
struct mori_peers;

/**
 * mori_peers_meet() - collective, once the device is open: map heaps, and connect the monitors
 * @failure: as for mori_bootstrap_gather()
 * @ranks: those whose heaps are new to this rank, or NULL for all
 */
int mori_peers_meet(struct mori_shmem *shmem, int failure, const struct mori_rendezvous *rendezvous,
		    const struct mori_rank_set *ranks, struct mori_peers **out);

/** mori_peers_adopt() - put the new heaps in the place of the old, for host and device */
int mori_peers_adopt(struct mori_shmem *shmem, struct mori_peers *peers);

/** mori_peers_watch() - have the monitor watch these ranks; call it once the proxy runs */
int mori_peers_watch(struct mori_shmem *shmem, struct mori_peers *peers);

/** mori_peers_free() - release what has not been adopted or watched; accepts NULL */
void mori_peers_free(struct mori_shmem *shmem, struct mori_peers *peers);

/** mori_peers_share_process() - whether other ranks of this process have this rank's heap */
bool mori_peers_share_process(const struct mori_shmem *shmem);

/**
 * mori_replacement_begin() - a replacement's first steps: learn the nodes and the allocations
 * @node_ranks: from its config
 */
int mori_replacement_begin(struct mori_shmem *shmem, int node_ranks);

/** mori_replacement_end() - the last steps, of every rank: start barriers and all-reduces afresh */
int mori_replacement_end(struct mori_shmem *shmem, int failure);

#endif
