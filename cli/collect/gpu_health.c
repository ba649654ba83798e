/*
 * The health of all GPUs at once. Throttling shows only between two reads, so the first comes early
 * and the second after the log and the vendors' tools, whose time is spent anyway.
 */
#include "cli/collect/gpu_readings.h"
#include "cli/collect/gpus.h"
#include "cli/collect/vendors.h"
#include "cli/util/parallel.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"

/* The reads get shares of a vendor tool's time, which is short for a prolog, or of this. */
#define MOST_SECONDS 12
#define FIRST_SHARE (1.0 / 4)
#define SECOND_SHARE (1.0 / 12)

struct pass {
	const struct mori_collection *node;
	int64_t deadline;
};

static json_t *gpu_at(const struct pass *pass, int index)
{
	return json_array_get(mori_fact(pass->node->facts, NODE_GPUS), index);
}

static void read_first(void *context, int index)
{
	const struct pass *pass = context;
	json_t *gpu = gpu_at(pass, index);

	if (!mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu"))
		return;
	mori_fact_set(gpu, GPU_READINGS, mori_gpu_read(pass->node->options, gpu, pass->deadline));
	mori_gpu_read_settings(pass->node->options, gpu, pass->deadline);
}

static void read_throttling(const struct pass *pass, json_t *gpu)
{
	MORI_AUTO_JSON json_t *later =
		mori_gpu_read_metrics(pass->node->options, gpu, pass->deadline);

	if (!mori_fact_set(gpu, GPU_THROTTLED,
			   mori_gpu_throttled(mori_fact(gpu, GPU_READINGS), later)))
		mori_fact_set_unread(gpu, GPU_THROTTLED, "%s",
				     mori_fact(later, READING_THROTTLE)
					     ? "its counters were reset between two reads"
					     : mori_fact_why(later, READING_THROTTLE));
}

static void read_second(void *context, int index)
{
	const struct pass *pass = context;
	json_t *gpu = gpu_at(pass, index);
	long used;

	/* The driver frees a process's memory a moment after the process has ended. */
	if (!mori_root_read_long(pass->node->root, &used, "%s/mem_info_vram_used",
				 pass->node->topo->gpus[index]->path) &&
	    used < mori_fact_int(gpu, GPU_VRAM_USED, -1))
		mori_fact_set_int(gpu, GPU_VRAM_USED, used);
	if (mori_fact(mori_fact(gpu, GPU_READINGS), READING_THROTTLE))
		read_throttling(pass, gpu);
}

static void read_all(const struct mori_collection *node, void (*read)(void *context, int index),
		     double share)
{
	long seconds = MIN(mori_tool_seconds(MOST_SECONDS), MOST_SECONDS);
	struct pass pass = { node, mori_deadline_in(share * (double)seconds) };
	int count = (int)node->topo->gpu_count;

	if (mori_fact(node->facts, NODE_KFD))
		mori_parallel(count, count, read, &pass);
}

void mori_collect_gpu_readings(const struct mori_collection *node)
{
	read_all(node, read_first, FIRST_SHARE);
}

void mori_collect_gpu_health(const struct mori_collection *node)
{
	read_all(node, read_second, SECOND_SHARE);
}
