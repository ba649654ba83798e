/* What the rules on switches and on cabling share. */
#ifndef MORI_RULES_SWITCH_H
#define MORI_RULES_SWITCH_H

#include "cli/rules/rules.h"

/** mori_lldp_applies() - whether @node has a fabric NIC that is not InfiniBand */
bool mori_lldp_applies(const json_t *node);

/** mori_lldp_was_read() - whether lldpd was asked, or --lldp given, on @node */
bool mori_lldp_was_read(const json_t *node);

/** mori_skip_without_lldp() - report that neither was, and how to change that */
void mori_skip_without_lldp(struct mori_case *c);

#endif
