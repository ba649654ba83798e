#include "cli/collect/node.h"

void mori_collect_gpu_health(const struct mori_collection *node MORI_UNUSED)
{
}
