/* What the rules about a NIC's links and their modules share. */
#ifndef MORI_RULES_LINKS_H
#define MORI_RULES_LINKS_H

#include "cli/rules/rules.h"

/* Their findings explain frames that were damaged on the NIC's own link. */
#define MORI_LINK_QUALITY_RULES "nic.fec,nic.fec_errors,nic.light,nic.module_heat"

/** mori_links_known() - the links of the case's NIC; or NULL, after saying that @what is unknown */
json_t *mori_links_known(struct mori_case *c, const char *what);

bool mori_link_is_active(const struct mori_case *c, const json_t *link);

/** mori_link_label() - starts a message: "eth3: " for a bond's member, and else "" */
const char *mori_link_label(struct mori_case *c, const json_t *link);

/** mori_judge_top_speed() - report if the case's NIC runs below what its ports can do */
void mori_judge_top_speed(struct mori_case *c);

#endif
