/* All that the runtime knows of each NIC vendor: one row of the table in quirks.c. */
#ifndef MORI_TOPO_QUIRKS_H
#define MORI_TOPO_QUIRKS_H

#include "runtime/topo/topo.h"

/* A limit that is 0 leaves the default, or what ibv_query_device() reports. */
struct mori_nic_quirks {
	const char *name; /* for mori_node_nic_type() */
	int pci_vendor;
	uint64_t window_bytes;	     /* users report exhausted retries after larger bursts */
	int max_sge, max_qp_wr;	     /* the true limits, where the NIC advertises more */
	uint32_t page_table_entries; /* that all processes' MRs share, as users measured */
	bool pins_dmabuf;	     /* its driver cannot follow a dma-buf that moves */
	const char *ibgda_lack;	     /* why kernels cannot drive it; NULL if they can */
};

/** mori_nic_quirks_of() - the row of @nic's vendor, or the row "other" */
const struct mori_nic_quirks *mori_nic_quirks_of(const struct mori_nic *nic);
const struct mori_nic_quirks *mori_nic_quirks_of_vendor(long pci_vendor);

#endif
