/* Between a node's facts and the vendor plugins. docs/vendors.md lists the facts. */
#ifndef MORI_COLLECT_VENDORS_H
#define MORI_COLLECT_VENDORS_H

#include "cli/collect/node.h"
#include "vendors/reading.h"

enum mori_view {
	MORI_VIEW_PLUGIN,
	MORI_VIEW_INFINIBAND, /* which has neither PFC nor DCQCN */
	MORI_VIEW_SOFTWARE,
	MORI_VIEW_VIRTUAL,
	MORI_VIEW_NO_PLUGIN,
};

/** mori_view_of() - whether a plugin can see the QoS of the NIC with these facts, or why not */
enum mori_view mori_view_of(const json_t *nic);

/** mori_tool_seconds() - MORI_TOOL_TIMEOUT, or else @fallback */
long mori_tool_seconds(long fallback);

/** mori_reading_start() - list in @reading the fabric NICs of @node that a plugin can see */
void mori_reading_start(const struct mori_node_options *options, const json_t *node,
			struct mori_reading *reading);

/** mori_reading_to_facts() - set the facts of @node's NICs from what @reading has read */
void mori_reading_to_facts(const struct mori_reading *reading, json_t *node);

json_t *mori_qos_to_fact(const struct mori_qos *qos);
json_t *mori_dcqcn_to_fact(const struct mori_dcqcn *dcqcn);

/* These are false if @nic's fact is unread or damaged. */
bool mori_qos_of(const json_t *nic, struct mori_qos *qos);
bool mori_dcqcn_of(const json_t *nic, struct mori_dcqcn *dcqcn);

#endif
