/* Naming the switch port in every fix that sends somebody to a NIC's cable, optic or switch port.
 */
#ifndef MORI_RULES_SWITCH_FIXES_H
#define MORI_RULES_SWITCH_FIXES_H

#include "cli/rules/rules.h"

/* In a fix, the switches and ports follow this, and end it. */
#define MORI_SWITCH_PORT_MARK "; switch port: "

void mori_name_switch_ports(const struct mori_run *run, struct mori_findings *findings);

#endif
