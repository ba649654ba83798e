/* Joining the ranks that srun or mpirun started. Rank 0 leads, and the others are its agents. */
#ifndef MORI_REMOTE_LAUNCHER_H
#define MORI_REMOTE_LAUNCHER_H

#include "cli/remote/peer.h"
#include "runtime/bootstrap/launcher.h"

struct mori_launch {
	const struct mori_launcher_kind *kind;
	long rank, ranks;
};

/** mori_launch_find() - whether this process is one of several ranks */
bool mori_launch_find(struct mori_launch *launch);

/**
 * mori_launch_lead() - on rank 0: wait for the others, of which each node keeps one
 * @peers: set to a new array, in the order of ranks; a rank that never came is a lost peer
 * Return: how many there are, or -1 after an error that has been printed.
 */
int mori_launch_lead(const struct mori_launch *launch, const struct mori_reach *reach,
		     struct mori_peer ***peers);

/** mori_launch_follow() - on the other ranks: serve rank 0; returns the exit status */
int mori_launch_follow(const struct mori_launch *launch, const struct mori_reach *reach);

#endif
