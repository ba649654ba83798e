/* What symmetric memory adds when its ranks are on several nodes. */
#ifndef MORI_SHMEM_NETWORK_H
#define MORI_SHMEM_NETWORK_H

#include "runtime/ibgda/ibgda.h"

struct mori_shmem;

struct mori_network {
	int node_ranks; /* rank r is on node r / node_ranks */
	bool one_machine;
	struct mori_rank_set machine; /* the ranks on this rank's machine */
	char hosts[MORI_MAX_RANKS][MORI_HOST_NAME_SIZE];
	/* The rest is 0 on one node. */
	struct mori_rank_set connected; /* the ranks that it reaches on other nodes */
	bool rail_only;
	int data_qps;
	struct mori_net_device *device;
	bool wants_ibgda;
	struct mori_proxy *proxy; /* it has one of these two */
	struct mori_ibgda *ibgda;
	bool calls_serve_proxy; /* see mori_network_end_call() */
};

/**
 * mori_network_find_nodes() - collective: learn which ranks share a node
 * @node_ranks: to emulate more nodes than there are, or 0
 */
int mori_network_find_nodes(struct mori_shmem *shmem, int node_ranks);

/** mori_network_heap_bytes() - what to allocate for a heap of @bytes and the areas after it */
size_t mori_network_heap_bytes(const struct mori_shmem *shmem, size_t bytes);

/** mori_network_open() - collective, once the heap is there; does nothing on one node */
int mori_network_open(struct mori_shmem *shmem);
void mori_network_close(struct mori_shmem *shmem);

/**
 * mori_network_replace() - connect to new processes that take the place of @ranks
 *
 * The surviving ranks call it while the newcomers call mori_network_open(), all on a
 * shmem->bootstrap that has the newcomers. No kernel may run, and the old processes' deaths may no
 * longer be reported to the proxy. Afterwards nothing from the old processes can land, and
 * mori_shmem_drain() no longer fails for them. It changes no flag in the heap. Does nothing on one
 * node.
 *
 * Return: 0, or the same error on all ranks. After an error, the call may be repeated.
 */
int mori_network_replace(struct mori_shmem *shmem, const struct mori_rank_set *ranks);

/**
 * mori_network_end_call() - call after launching a kernel that may end before its sends do
 *
 * Without RDMA, only a running kernel can give the proxy a GPU's bytes. The application's next
 * kernel may wait for the peers, as an NCCL collective does, while the application holds the
 * driver. So this launches a kernel that serves the proxy until the sends finish or stall.
 */
int mori_network_end_call(struct mori_shmem *shmem, double timeout, void *stream);

/** mori_network_linger() - wait briefly for the requests of kernels that have ended */
void mori_network_linger(const struct mori_network *network);

/** mori_network_report_death() - @rank's process has ended; for any thread */
void mori_network_report_death(const struct mori_network *network, int rank);

/** mori_network_loss() - with IBGDA, why the connection to @rank has failed; or NULL */
const char *mori_network_loss(const struct mori_network *network, int rank);

/**
 * mori_network_try_ibgda() - have a kernel post to every new QP, so that a dead path fails now
 * @ranks: the peers that those lead to, or NULL for all
 */
int mori_network_try_ibgda(struct mori_shmem *shmem, const struct mori_rank_set *ranks,
			   double seconds);

/** mori_network_check_peer() - whether @peer, which is a rank, can be reached from this one */
int mori_network_check_peer(const struct mori_shmem *shmem, int peer);

/** mori_network_open_device() - collective: this rank's NIC, or TCP if no rank has one */
int mori_network_open_device(struct mori_shmem *shmem);

#endif
