#include "cli/collect/node.h"

void mori_collect_links(const struct mori_collection *node MORI_UNUSED)
{
}
