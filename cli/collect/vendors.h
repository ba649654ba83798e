/* Between a node's facts and the vendor plugins. */
#ifndef MORI_COLLECT_VENDORS_H
#define MORI_COLLECT_VENDORS_H

#include "cli/collect/node.h"
#include "cli/model/qos.h"
#include "vendors/reading.h"

/** mori_tool_seconds() - MORI_TOOL_TIMEOUT, or else @fallback */
long mori_tool_seconds(long fallback);

/** mori_reading_start() - list in @reading the fabric NICs of @node that a plugin can see */
void mori_reading_start(const struct mori_node_options *options, const json_t *node,
			struct mori_reading *reading);

/** mori_reading_to_facts() - set the facts of @node's NICs from what @reading has read */
void mori_reading_to_facts(const struct mori_reading *reading, json_t *node);

#endif
