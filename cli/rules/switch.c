#include "cli/rules/rules.h"

const struct mori_rule mori_switch_rules[] = {
	{ 0 },
};
