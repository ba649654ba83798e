/* How RCCL and NCCL read their variables. */
#ifndef MORI_RULES_RCCL_H
#define MORI_RULES_RCCL_H

#include "cli/analysis/rccl.h"
#include "cli/rules/rules.h"

/** mori_rccl_uses_nic() - whether RCCL would send through @nic, given @node's variables */
bool mori_rccl_uses_nic(const json_t *node, const json_t *nic);

#endif
