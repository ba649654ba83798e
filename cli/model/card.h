/* What collectors and rules both conclude from a NIC's PCI address. */
#ifndef MORI_MODEL_CARD_H
#define MORI_MODEL_CARD_H

#include "cli/model/facts.h"

/* Whether @other is a port of @nic's card: a physical function in its slot, or @nic itself. */
static inline bool mori_nic_shares_card(const json_t *nic, const json_t *other)
{
	const char *pci = mori_fact_text(nic, DEVICE_PCI, "?");

	return mori_fact_true(other, NIC_HAS_DEVICE) &&
	       !mori_fact_true(other, NIC_VIRTUAL_FUNCTION) &&
	       !strncmp(pci, mori_fact_text(other, DEVICE_PCI, ""), strcspn(pci, ".") + 1);
}

#endif
