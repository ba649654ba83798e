#include "cli/rules/rules.h"

const struct mori_rule mori_gpu_health_rules[] = {
	{ 0 },
};
