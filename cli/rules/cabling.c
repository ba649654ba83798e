#include "cli/rules/rules.h"

const struct mori_rule mori_cabling_rules[] = {
	{ 0 },
};
