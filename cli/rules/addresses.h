#ifndef MORI_RULES_ADDRESSES_H
#define MORI_RULES_ADDRESSES_H

#include "cli/rules/rules.h"

#define MORI_ADDRESS_RULE "nic.address"

/**
 * mori_duplicate_addresses() - new object: for each IP address that several of the run's NICs have,
 * a sentence that names them
 */
json_t *mori_duplicate_addresses(const struct mori_run *run);

#endif
