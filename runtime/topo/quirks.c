#include "runtime/topo/quirks.h"

static const struct mori_nic_quirks quirks[] = {
	{ "ionic", 0x1dd8, .window_bytes = 2 << 20, .max_sge = 2, .max_qp_wr = 32767,
	  .page_table_entries = 1 << 20, .pins_dmabuf = true,
	  .ibgda_lack = "rdma-core does not export ionic's queues" },
	{ "bnxt", 0x14e4, .window_bytes = 3 << 19, .pins_dmabuf = true,
	  .ibgda_lack = "rdma-core does not export bnxt_re's queues" },
	/* It reports the blocks of a ring, and libmlx5 takes four for each of ibv_post_send()'s
	   WQEs. */
	{ "mlx5", 0x15b3, .max_qp_wr = 8192 },
	{ "other", .ibgda_lack = "kernels can drive only ConnectX NICs" },
};

const struct mori_nic_quirks *mori_nic_quirks_of_vendor(long pci_vendor)
{
	const struct mori_nic_quirks *row = quirks;

	while (row->pci_vendor && row->pci_vendor != pci_vendor)
		row++;
	return row;
}

const struct mori_nic_quirks *mori_nic_quirks_of(const struct mori_nic *nic)
{
	return mori_nic_quirks_of_vendor(nic->pci ? nic->pci->vendor : 0);
}
