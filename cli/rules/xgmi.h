/* The rules for the state and the width of xGMI links, whose rows stand with gpu.xgmi. */
#ifndef MORI_RULES_XGMI_H
#define MORI_RULES_XGMI_H

#include "cli/rules/rules.h"

void mori_judge_xgmi_state(struct mori_case *c);
void mori_judge_xgmi_width(struct mori_case *c);

#endif
