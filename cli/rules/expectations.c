#include "cli/rules/rules.h"

const struct mori_rule mori_expectation_rules[] = {
	{ 0 },
};
