#ifndef MORI_RULES_EXPECTATIONS_H
#define MORI_RULES_EXPECTATIONS_H

#include "cli/rules/rules.h"

/**
 * mori_profile_expects() - whether the profile says what @fact should be
 *
 * Then the majority does not: a rule that compares would name the one device that is right.
 */
bool mori_profile_expects(const struct mori_run *run, enum mori_fact fact);

/* For a comparison that passes after it left such a fact out. */
#define MORI_BUT_FOR_EXPECTED " (apart from what the profile judges)"

#endif
