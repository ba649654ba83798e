#include "cli/rules/rules.h"

const struct mori_rule mori_link_rules[] = {
	{ 0 },
};
