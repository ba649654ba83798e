/* What other rules take from the log. */
#ifndef MORI_RULES_LOG_H
#define MORI_RULES_LOG_H

#include "cli/model/facts.h"

/** mori_log_find_nic() - the NIC that a line means by its name, address or device node; or NULL */
json_t *mori_log_find_nic(const json_t *node, const char *device);

/**
 * mori_log_pcie_errors() - how many PCIe errors of a function the firmware reported in this boot
 * @uncorrected: set to how many of them were uncorrectable, with no recovery since
 */
long mori_log_pcie_errors(const json_t *node, const char *address, long *uncorrected);

#endif
