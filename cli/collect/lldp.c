#include "cli/collect/node.h"

void mori_collect_lldp(const struct mori_collection *node MORI_UNUSED)
{
}
