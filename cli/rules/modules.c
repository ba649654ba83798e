#include "cli/rules/rules.h"

const struct mori_rule mori_module_rules[] = {
	{ 0 },
};
