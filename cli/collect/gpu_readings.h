/*
 * What amdgpu has to ask a GPU's firmware for, and so may wait for.
 *
 * @gpu is the facts of a GPU that amdgpu drives. A call returns by @deadline, with what has not
 * come by then unread. Calls for several GPUs may run at once, and should: see mori_parallel().
 */
#ifndef MORI_COLLECT_GPU_READINGS_H
#define MORI_COLLECT_GPU_READINGS_H

#include "cli/collect/node.h"

/**
 * mori_gpu_read() - a new record of the GPU's readings, as in its fact GPU_READINGS
 *
 * While RAS_INCOMPLETE is set, the RAS sums may be lower than an earlier record's. A GPU that is
 * stuck in an earlier call costs no time, and no further thread.
 */
json_t *mori_gpu_read(const struct mori_node_options *options, const json_t *gpu, int64_t deadline);

/** mori_gpu_read_metrics() - the same with only the readings of gpu_metrics */
json_t *mori_gpu_read_metrics(const struct mori_node_options *options, const json_t *gpu,
			      int64_t deadline);

/** mori_gpu_read_settings() - set @gpu's power cap and performance level */
void mori_gpu_read_settings(const struct mori_node_options *options, json_t *gpu, int64_t deadline);

/**
 * mori_gpu_throttled() - a new record of the THROTTLE_ facts: their growth between two readings
 * Return: NULL if either lacks them, or if they were reset in between.
 */
json_t *mori_gpu_throttled(const json_t *before, const json_t *after);

#endif
