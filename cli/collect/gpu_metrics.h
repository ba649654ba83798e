/* amdgpu's binary file gpu_metrics, in the versions 1.4 to 1.9 that MI300 and later GPUs give. */
#ifndef MORI_COLLECT_GPU_METRICS_H
#define MORI_COLLECT_GPU_METRICS_H

#include "cli/model/facts.h"

/**
 * mori_gpu_metrics_decode() - set the throttle, PCIe and xGMI facts of @readings from the file
 *
 * What the version lacks or the GPU does not report is set unread, as is everything for a version
 * or a size that is not known.
 */
void mori_gpu_metrics_decode(const void *bytes, size_t size, json_t *readings);

/** mori_gpu_metrics_set_unread() - set those facts unread */
void mori_gpu_metrics_set_unread(json_t *readings, const char *why);

#endif
