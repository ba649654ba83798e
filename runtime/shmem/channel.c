/* What the host asks of a rank's channel to other nodes: the proxy, or the NIC's queues. */
#include "runtime/shmem/shmem.h"
#include "runtime/shmem/sized.h"

#define LINGER_SECONDS 2.0

void mori_network_linger(const struct mori_network *network)
{
	if (network->ibgda)
		mori_ibgda_await(network->ibgda, LINGER_SECONDS);
	mori_proxy_linger(network->proxy, LINGER_SECONDS);
}

void mori_network_report_death(const struct mori_network *network, int rank)
{
	if (network->ibgda)
		mori_ibgda_report_death(network->ibgda, rank);
	if (network->proxy)
		mori_proxy_report_death(network->proxy, rank);
}

const char *mori_network_loss(const struct mori_network *network, int rank)
{
	return network->ibgda ? mori_ibgda_loss(network->ibgda, rank) : NULL;
}

/* A rank of this node has only this rank's atomics to lose, and those have ended. */
static int drain_ibgda(const struct mori_shmem *shmem, double seconds)
{
	const struct mori_network *network = &shmem->network;
	int busy = mori_ibgda_await(network->ibgda, seconds);
	char loss[320];

	if (busy >= 0)
		return mori_drain_is_busy(shmem->rank, seconds, busy, network->hosts[busy]);
	mori_each_rank(rank, &network->connected) {
		if (!mori_network_loss(network, rank))
			continue;
		snprintf(loss, sizeof(loss), "rank %u on %s, %s", rank, network->hosts[rank],
			 mori_network_loss(network, rank));
		return mori_drain_has_lost(shmem->rank, loss);
	}
	return 0;
}

int mori_shmem_drain(struct mori_shmem *shmem)
{
	double seconds = MIN(shmem->timeout, shmem->bootstrap_timeout) / 2;

	return shmem->network.ibgda ? drain_ibgda(shmem, seconds)
				    : mori_proxy_drain(shmem->network.proxy, seconds);
}

int mori_network_try_ibgda(struct mori_shmem *shmem, const struct mori_rank_set *ranks,
			   double seconds)
{
	const struct mori_network *network = &shmem->network;
	struct mori_shmem_launch args = { .view = shmem->view };
	const char *why = "no request that a kernel posted has completed";
	int err = mori_gpu_launch(shmem->gpu, &shmem->kernels[MORI_K_TRY_QPS], 1,
				  mori_gpu_info(shmem->gpu)->lanes, &args,
				  mori_gpu_own_stream(shmem->gpu));
	int failed;

	if (!err)
		err = mori_gpu_own_wait(shmem->gpu);
	if (err)
		return err;
	failed = mori_ibgda_await(network->ibgda, seconds);
	for (int rank = 0; rank < shmem->ranks && failed < 0; rank++) {
		if ((!ranks || mori_rank_set_has(ranks, rank)) &&
		    mori_network_loss(network, rank)) {
			failed = rank;
			why = mori_network_loss(network, rank);
		}
	}
	return failed < 0 ? 0 : mori_ibgda_unreachable(network->ibgda, failed, why);
}

int mori_shmem_get_network(const struct mori_shmem *shmem, struct mori_shmem_network *out)
{
	const struct mori_network *network = &shmem->network;
	struct mori_shmem_network ours = { .nodes = shmem->ranks / network->node_ranks,
					   .ranks_per_node = network->node_ranks,
					   .ibgda = !!network->ibgda };
	int err = 0;

	if (network->device) {
		ours.rdma = network->device->rdma;
		ours.rail_only = network->rail_only;
		MORI_COPY_TEXT(ours.nic, network->device->name);
	}
	if (network->ibgda)
		err = mori_ibgda_count(network->ibgda, &ours.put_bytes, &ours.got_bytes);
	if (network->proxy) {
		struct mori_proxy_counts counts = mori_proxy_counts(network->proxy);

		ours.commands = counts.commands;
		ours.put_bytes = counts.put_bytes;
		ours.got_bytes = counts.got_bytes;
	}
	return err ? err : MORI_SIZED_WRITE(mori_shmem_network, got_bytes, out, &ours);
}
