#include "runtime/net/quirks.h"

#include "runtime/base/util.h"

/* The windows come from users' reports. */
static const struct mori_net_quirks quirks[] = {
	/* Broadcom */
	{ .pci_vendor = 0x14e4, .window_bytes = 3 << 19 },
	/* AMD Pensando */
	{ .pci_vendor = 0x1dd8, .window_bytes = 2 << 20, .max_sge = 2, .max_qp_wr = 32767 },
};

struct mori_net_quirks mori_net_quirks_of(int pci_vendor)
{
	for (size_t i = 0; i < ARRAY_SIZE(quirks); i++)
		if (quirks[i].pci_vendor == pci_vendor)
			return quirks[i];
	return (struct mori_net_quirks){ 0 };
}
