/* What a vendor's NICs need, beyond what ibv_query_device() reports. */
#ifndef MORI_NET_QUIRKS_H
#define MORI_NET_QUIRKS_H

#include <stdint.h>

/* A field that is 0 changes nothing. */
struct mori_net_quirks {
	int pci_vendor;
	uint64_t window_bytes;	/* larger bursts exhaust the retries */
	int max_sge, max_qp_wr; /* the true limits, where the NIC advertises more */
};

/** mori_net_quirks_of() - the vendor's row of the table, or one that changes nothing */
struct mori_net_quirks mori_net_quirks_of(int pci_vendor);

#endif
