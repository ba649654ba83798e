/* Which network device a rank uses. A NIC that fails is an error, with no fallback to TCP. */
#include "runtime/base/env.h"
#include "runtime/net/path.h"
#include "runtime/shmem/shmem.h"
#include "runtime/topo/quirks.h"

/* As RCCL's: 4.3 s, and so half a minute with the retries. A lost peer never comes back. */
#define ACK_TIMEOUT 20

static const uint8_t loopback[16] = { [10] = 0xff, 0xff, 127, 0, 0, 1 };

/* The NIC nearest to the rank's GPU. Ranks without one take the fabric's NICs in turn. */
static const struct mori_nic *choose_nic(const struct mori_shmem *shmem,
					 const struct mori_topo *topo)
{
	const struct mori_nic *nearest = mori_topo_nic_of_pci(topo, mori_gpu_info(shmem->gpu)->pci);
	size_t count = 0, turn;

	if (nearest)
		return nearest;
	for (size_t i = 0; i < topo->nic_count; i++)
		count += !topo->nics[i].incidental && topo->nics[i].has_device;
	turn = count ? shmem->rank % shmem->network.node_ranks % count : 0;
	for (size_t i = 0; i < topo->nic_count; i++)
		if (!topo->nics[i].incidental && topo->nics[i].has_device && !turn--)
			return &topo->nics[i];
	return NULL;
}

static int open_nic(struct mori_shmem *shmem, struct mori_net_path *path, bool required)
{
	struct mori_topo_config config = { "", mori_env_text("MORI_RDMA_DEVICES") };
	const struct mori_nic *nic;
	struct mori_topo topo;
	int err = mori_topo_read(&config, &topo);

	if (err)
		return err;
	nic = choose_nic(shmem, &topo);
	if (nic && nic->pci && !path->ack_timeout)
		path->ack_timeout = ACK_TIMEOUT;
	if (nic && shmem->network.wants_ibgda && mori_nic_quirks_of(nic)->ibgda_lack)
		err = mori_log_error(EOPNOTSUPP, "%s: MORI_SHMEM_TRANSPORT is ibgda, but %s",
				     nic->name, mori_nic_quirks_of(nic)->ibgda_lack);
	else if (nic)
		err = mori_net_open_verbs(nic, path, &shmem->network.device);
	else if (required || (config.devices && *config.devices != '^'))
		err = mori_log_error(ENODEV, "there is no RDMA NIC%s",
				     config.devices ? " in MORI_RDMA_DEVICES" : "");
	mori_topo_free(&topo);
	return err;
}

static int open_tcp(struct mori_shmem *shmem, const struct mori_net_path *path)
{
	struct mori_endpoint own = { 0 };
	int err = 0;

	if (shmem->network.one_machine)
		memcpy(own.address, loopback, sizeof(loopback));
	else
		err = mori_net_own_address(&own);
	return err ? err : mori_net_open_tcp("tcp", own.address, path, &shmem->network.device);
}

static int open_device(struct mori_shmem *shmem)
{
	const char *transport = mori_env_text("MORI_SHMEM_TRANSPORT");
	bool tcp = mori_same(transport, "tcp"), ibgda = mori_same(transport, "ibgda");
	bool rdma = ibgda || mori_same(transport, "rdma");
	struct mori_net_path path;
	int err = mori_net_read_path(&path);

	if (transport && !tcp && !rdma && !mori_same(transport, "auto"))
		return mori_log_error(
			EINVAL, "MORI_SHMEM_TRANSPORT is '%s'; expected auto, rdma, ibgda or tcp",
			transport);
	shmem->network.wants_ibgda = ibgda;
	if (!err)
		err = mori_env_int("MORI_SHMEM_QP_TIMEOUT", 1, 31, &path.ack_timeout);
	if (!err && !tcp)
		err = open_nic(shmem, &path, rdma);
	return err || shmem->network.device ? err : open_tcp(shmem, &path);
}

int mori_network_open_device(struct mori_shmem *shmem)
{
	const struct mori_network *network = &shmem->network;
	int err = network->device ? 0 : open_device(shmem);
	struct {
		uint8_t rdma, ibgda;
	} mine = { !err && network->device->rdma, network->wants_ibgda }, all[MORI_MAX_RANKS];

	err = mori_bootstrap_gather(shmem->bootstrap, "open the NICs", err, &mine, sizeof(mine),
				    all);
	for (int rank = 0; rank < shmem->ranks && !err; rank++) {
		int with = all[0].rdma ? 0 : rank, without = all[0].rdma ? rank : 0;

		if (all[rank].ibgda != all[0].ibgda)
			return mori_log_error(
				EINVAL,
				"MORI_SHMEM_TRANSPORT is ibgda on rank %d, and not on rank %d",
				all[0].ibgda ? 0 : rank, all[0].ibgda ? rank : 0);
		if (all[rank].rdma != all[0].rdma)
			return mori_log_error(
				ENODEV,
				"rank %d on %s has an RDMA NIC, and rank %d on %s has none; run mori check, or set MORI_SHMEM_TRANSPORT=tcp",
				with, network->hosts[with], without, network->hosts[without]);
	}
	return err;
}
