/* A thread that reads a node's counters and sensors during a soak, and notes what changes. */
#ifndef MORI_PROBE_SAMPLER_H
#define MORI_PROBE_SAMPLER_H

#include "cli/collect/node.h"

struct mori_sampler;

/** mori_sampler_start() - take a first sample, and go on; @node is borrowed until the stop */
struct mori_sampler *mori_sampler_start(const struct mori_node_options *options, json_t *node);

/** mori_sampler_take() - new list: records of the SOAKED_ facts, with what is new since last time
 */
json_t *mori_sampler_take(struct mori_sampler *sampler);

/** mori_sampler_stop() - take a last sample, and free @sampler; returns as mori_sampler_take() */
json_t *mori_sampler_stop(struct mori_sampler *sampler);

#endif
