/* The links under a NIC: their speeds, FEC and modules. */
#ifndef MORI_COLLECT_LINKS_H
#define MORI_COLLECT_LINKS_H

#include "cli/collect/node.h"

/**
 * mori_links_read() - new list: a record of the LINK_ facts for each port of @nic, as it is now
 * @nic: the NIC's facts from mori_node_collect()
 *
 * The list is empty for a software device and on InfiniBand. Reading modules starts a process and
 * can take tens of milliseconds for each, so this is for every few seconds and no oftener.
 */
json_t *mori_links_read(const struct mori_node_options *options, const json_t *nic);

/** mori_link_speed_read() - an interface's speed in Gb/s, from sysfs; 0 if it has none */
double mori_link_speed_read(const char *root, const char *netdev);

/** mori_collect_fec() - read FEC's counts again, for their rise since mori_collect_counters() */
void mori_collect_fec(const struct mori_collection *node);

#endif
