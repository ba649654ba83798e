/* How RCCL and NCCL read their variables. */
#ifndef MORI_RULES_RCCL_H
#define MORI_RULES_RCCL_H

#include "cli/rules/rules.h"

/**
 * mori_rccl_picks() - whether a list such as NCCL_IB_HCA's picks @name; NULL picks everything
 * @port: -1 for an interface
 * @most: how many entries RCCL reads of this list
 *
 * An entry is a prefix, and may end in :PORT. A leading ^ excludes, and then = asks for whole
 * names.
 */
bool mori_rccl_picks(const char *list, const char *name, long port, int most);

/** mori_rccl_uses_nic() - whether RCCL would send through @nic, given @node's variables */
bool mori_rccl_uses_nic(const json_t *node, const json_t *nic);

#endif
