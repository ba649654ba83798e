/* --scope node: judging a node for a scheduler, apart from whoever happens to ask. */
#ifndef MORI_COMMANDS_SHARED_SCOPE_H
#define MORI_COMMANDS_SHARED_SCOPE_H

#include "cli/rules/rules.h"

/** mori_scope_drop_environment() - before collecting */
void mori_scope_drop_environment(void);

/**
 * mori_scope_make_brief() - give vendor tools little time, unless MORI_TOOL_TIMEOUT gives more
 * Return: the seconds that the check may take. A prolog holds up every job, so by default under 5.
 */
double mori_scope_make_brief(void);

/** mori_scope_narrow() - before judging */
void mori_scope_narrow(struct mori_run *run, struct mori_rule_filter *filter);

#endif
