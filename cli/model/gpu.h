/* What collectors and rules both conclude from a GPU's facts. */
#ifndef MORI_MODEL_GPU_H
#define MORI_MODEL_GPU_H

#include "cli/model/facts.h"

/* Monitoring daemons open the GPUs too, but keep less than this on them. */
#define MORI_JOB_VRAM_BYTES (256 << 20)

/* Radeons count as before. It is false while KFD does not show the GPU. */
static inline bool mori_gpu_is_before_mi300(const json_t *gpu)
{
	long gfx = mori_fact_int(gpu, GPU_GFX, -1);

	return gfx > 0 && (gfx < 90400 || (gfx >= 100000 && gfx < 120500));
}

#endif
