/* A NIC's counters by what they mean, since every vendor names them differently. */
#ifndef MORI_COLLECT_COUNTERS_H
#define MORI_COLLECT_COUNTERS_H

#include "cli/collect/node.h"

/**
 * mori_counters_read() - new object: the totals of the NIC with the facts @nic
 *
 * It is a record of the COUNTER_ facts. A counter that the driver lacks is absent.
 */
json_t *mori_counters_read(const struct mori_node_options *options, const json_t *nic);

/**
 * mori_counters_watch() - give each fabric NIC of @node the fact "watch": its counters' rates
 *
 * Returns after @seconds, or earlier on SIGINT.
 */
void mori_counters_watch(const struct mori_node_options *options, json_t *node, double seconds);

#endif
