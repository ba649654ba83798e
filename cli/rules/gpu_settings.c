#include "cli/rules/rules.h"

const struct mori_rule mori_gpu_settings_rules[] = {
	{ 0 },
};
