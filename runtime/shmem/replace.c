/*
 * Replacing ranks. The survivors and the replacements take the same steps, on a new bootstrap.
 *
 * A survivor changes nothing that its kernels use until every rank has mapped and connected, so
 * after a failure it goes on as before.
 */
#include <stdlib.h>

#include "runtime/base/clock.h"
#include "runtime/shmem/peers.h"
#include "runtime/shmem/sized.h"

/* A process that was killed just now needs a moment to end. */
#define EXIT_SECONDS 1.0
#define EXIT_POLL (5 * MORI_MILLISECOND)

/* What a rank says first. */
struct role {
	uint16_t is_new, node_ranks;
};

static int check_list(const struct mori_shmem *shmem, const struct role *roles,
		      const struct mori_rank_set *listed)
{
	for (int rank = 0; rank < shmem->ranks; rank++)
		if (!roles[rank].is_new == mori_rank_set_has(listed, rank))
			return mori_log_error(EINVAL, "rank %d is %s, but rank %d %s it", rank,
					      roles[rank].is_new ? "a replacement" : "a survivor",
					      shmem->rank,
					      roles[rank].is_new ? "does not list" : "lists");
	return 0;
}

/* @listed is NULL for a replacement, and @asked is then its config's ranks_per_node. */
static int begin(struct mori_shmem *shmem, int failure, const struct mori_rank_set *listed,
		 int asked)
{
	struct role mine = { !listed, shmem->network.node_ranks }, roles[MORI_MAX_RANKS];
	int first = 0, err = mori_bootstrap_gather(shmem->bootstrap, "replace ranks", failure,
						   &mine, sizeof(mine), roles);

	if (err)
		return err;
	while (first < shmem->ranks && roles[first].is_new)
		first++;
	if (first == shmem->ranks)
		return mori_log_error(EINVAL,
				      "every rank is a replacement; start a new job instead");
	err = mori_shmem_pass_allocations(shmem, first, !listed);
	if (!err && listed)
		err = check_list(shmem, roles, listed);
	if (!err && asked && asked != roles[first].node_ranks)
		err = mori_log_error(EINVAL, "ranks_per_node is %d on rank %d, and %d on rank %d",
				     asked, shmem->rank, roles[first].node_ranks, first);
	err = mori_bootstrap_gather(shmem->bootstrap, "replace ranks", err, NULL, 0, NULL);
	return err ? err : mori_network_find_nodes(shmem, roles[first].node_ranks);
}

int mori_replacement_begin(struct mori_shmem *shmem, int node_ranks)
{
	return begin(shmem, 0, NULL, node_ranks);
}

/* The trace pointer, which follows the failure flags in the heap, is kept. */
static int reset_collectives(struct mori_shmem *shmem)
{
	struct mori_fault_report *report = shmem->view.link.report;
	uint64_t flags = MORI_SHMEM_FLAGS(&shmem->view, BARRIER);
	char *heap = shmem->view.link.heap;
	int err = mori_gpu_fill(shmem->gpu, heap, 0, offsetof(struct mori_sync, trace));

	if (!err)
		err = mori_gpu_fill(shmem->gpu, heap + sizeof(struct mori_sync), 0,
				    sizeof(struct mori_shmem_control) - sizeof(struct mori_sync));
	if (!err)
		err = mori_gpu_fill(shmem->gpu, heap + flags, 0,
				    MORI_SHMEM_FLAGS(&shmem->view, END) - flags);
	if (err)
		return err;
	report->missing = (struct mori_rank_set){ 0 };
	__atomic_store_n(&report->filled, 0, __ATOMIC_RELEASE);
	return 0;
}

int mori_replacement_end(struct mori_shmem *shmem, int failure)
{
	/* A flag that one survivor has sent to another must not land after the reset. */
	int err = mori_bootstrap_gather(shmem->bootstrap, "drain the network",
					failure ? failure : mori_shmem_drain(shmem), NULL, 0, NULL);

	return err ? err
		   : mori_bootstrap_gather(shmem->bootstrap, "start afresh",
					   reset_collectives(shmem), NULL, 0, NULL);
}

/* A process that has this rank's heap mapped could wake and write to it. */
static int await_predecessors(struct mori_shmem *shmem, const struct mori_rank_set *ranks,
			      double seconds)
{
	int64_t deadline = mori_deadline_in(MIN(EXIT_SECONDS, seconds / 2));
	long pid;

	mori_each_rank(rank, ranks) {
		while (shmem->peers[rank] && !mori_monitor_is_gone(shmem->monitor, rank, &pid)) {
			if (mori_deadline_passed(deadline))
				return mori_log_error(
					EBUSY,
					"rank %u still exists as process %ld on %s, and could write to its node's heaps; end it first",
					rank, pid, shmem->network.hosts[shmem->rank]);
			nanosleep(&(struct timespec){ .tv_nsec = EXIT_POLL }, NULL);
		}
	}
	return 0;
}

static int read_replacement(const struct mori_shmem *shmem,
			    struct mori_shmem_replacement *replacement, struct mori_rank_set *ranks)
{
	if (replacement->reserved)
		return mori_log_error(EINVAL, "reserved is %d; expected 0", replacement->reserved);
	if (mori_check_timeout(replacement->timeout_seconds))
		return -EINVAL;
	if (!replacement->timeout_seconds)
		replacement->timeout_seconds = shmem->bootstrap_timeout;
	if (!replacement->ranks || replacement->count < 1)
		return mori_log_error(EINVAL, "the list of ranks to replace is empty");
	for (int i = 0; i < replacement->count; i++) {
		int rank = replacement->ranks[i];

		if (mori_check_range("a rank to replace", rank, 0, shmem->ranks - 1))
			return -EINVAL;
		if (rank == shmem->rank)
			return mori_log_error(EINVAL, "rank %d cannot replace itself", rank);
		mori_rank_set_add(ranks, rank);
	}
	return 0;
}

/* The old monitor must not report a predecessor's death against its replacement's connection. */
static int reconnect(struct mori_shmem *shmem, const struct mori_rank_set *ranks)
{
	int err;

	mori_monitor_pause(shmem->monitor);
	err = mori_network_replace(shmem, ranks);
	if (!err)
		return 0;
	mori_each_rank(rank, ranks)
		mori_network_report_death(&shmem->network, rank);
	mori_monitor_resume(shmem->monitor);
	return err;
}

static int adopt(struct mori_shmem *shmem, struct mori_peers *peers)
{
	int err = mori_peers_adopt(shmem, peers), watch_err = mori_peers_watch(shmem, peers);

	shmem->heap_is_lent = mori_peers_share_process(shmem);
	return mori_replacement_end(shmem, err ? err : watch_err);
}

int mori_shmem_replace(struct mori_shmem *shmem, const struct mori_shmem_replacement *given)
{
	struct mori_shmem_replacement replacement;
	struct mori_rank_set ranks = { 0 };
	struct mori_rendezvous rendezvous;
	struct mori_peers *peers = NULL;
	struct mori_bootstrap *old;
	int err = shmem ? MORI_SIZED_READ(mori_shmem_replacement, timeout_seconds, &replacement,
					  given)
			: mori_log_error(EINVAL, "mori_shmem_replace: shmem is NULL");

	if (!err)
		err = read_replacement(shmem, &replacement, &ranks);
	if (err)
		return err;
	old = shmem->bootstrap;
	memcpy(&rendezvous, replacement.id.bytes, sizeof(rendezvous));
	err = mori_bootstrap_open(&rendezvous, shmem->rank, shmem->ranks,
				  replacement.timeout_seconds, &shmem->bootstrap);
	if (err)
		return err;
	err = begin(shmem, await_predecessors(shmem, &ranks, replacement.timeout_seconds), &ranks,
		    0);
	if (!err)
		err = mori_peers_meet(shmem, 0, &rendezvous, &ranks, &peers);
	if (!err)
		err = reconnect(shmem, &ranks);
	if (err) {
		mori_bootstrap_close(shmem->bootstrap);
		shmem->bootstrap = old;
	} else {
		err = adopt(shmem, peers);
		mori_bootstrap_set_timeout(shmem->bootstrap, shmem->bootstrap_timeout);
		mori_bootstrap_close(old);
	}
	mori_peers_free(shmem, peers);
	return err;
}
