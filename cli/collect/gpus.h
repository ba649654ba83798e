/* The steps of mori_collect_gpus() that other files have. */
#ifndef MORI_COLLECT_GPUS_H
#define MORI_COLLECT_GPUS_H

#include "cli/collect/node.h"

/**
 * mori_collect_gpu_memory() - how much of each GPU's memory is in use, and what processes hold
 * @by_id: an object that maps KFD's ids of the partitions to their GPUs' facts
 */
void mori_collect_gpu_memory(const struct mori_collection *node, const json_t *by_id);

/** mori_collect_gpu_readings() - the first read; mori_collect_gpu_health() is the second */
void mori_collect_gpu_readings(const struct mori_collection *node);

/** mori_collect_lost_gpus() - list the NICs whose PCIe switch has lost its GPU */
void mori_collect_lost_gpus(const struct mori_collection *node);

#endif
