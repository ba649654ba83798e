/* What the runtime step measured on each GPU, against its siblings and AMD's floors. */
#include "cli/rules/devices.h"

#define MEMORY_SHARE 0.9
#define LINK_SHARE 0.8
/* AMD's floor is for BabelStream, and our kernel is another. */
#define MEMORY_FLOOR_SHARE 0.85
#define SUSTAINED_SHARE 0.75

/* From AMD's acceptance guide, in GB/s, for a GPU that is not partitioned. */
static const struct floor {
	const char *models;
	double memory, xgmi;
} floors[] = {
	{ "1002:74a1,1002:74b5", 4177, 33.9 }, /* MI300X, and its VF */
	{ "1002:74a5,1002:74b9", 0, 33.9 },    /* MI325X */
};

static json_t *gpu_of(const json_t *node, const json_t *speed)
{
	return mori_fact_find(node, NODE_GPUS, DEVICE_PCI, mori_fact_text(speed, SPEED_PCI, ""));
}

static struct floor floor_of(const json_t *gpu)
{
	for (size_t i = 0; i < ARRAY_SIZE(floors); i++)
		if (mori_list_has(floors[i].models, mori_fact_text(gpu, DEVICE_MODEL, "?")) &&
		    mori_fact_is(gpu, GPU_PARTITIONING, "SPX"))
			return floors[i];
	return (struct floor){ 0 };
}

static double rate_to(const json_t *speed, const char *peer)
{
	json_t *rate = peer ? json_object_get(mori_fact(speed, SPEED_PEERS), peer) : NULL;

	return json_is_number(rate) ? json_number_value(rate) : -1;
}

struct rates {
	double *values;
	size_t count;
};

static void add_rate(struct rates *rates, double rate)
{
	if (rate < 0)
		return;
	rates->values = mori_grow(rates->values, rates->count, sizeof(*rates->values));
	rates->values[rates->count++] = rate;
}

/*
 * The upper quartile of @fact over the run's GPUs of this model, or 0 for a lone figure. Half of
 * them may be slow without moving it, and no lucky one sets it.
 */
static double sibling_rate(struct mori_case *c, const json_t *like, enum mori_fact fact)
{
	MORI_AUTO_FREE char *key =
		mori_format("%d %s", fact, mori_fact_text(like, SPEED_MODEL, ""));
	struct rates rates = { 0 };

	if (json_object_get(c->memo, key))
		return json_real_value(json_object_get(c->memo, key));
	mori_each_node(node, c->run) {
		mori_each_fact(speed, node, SPEED_GPUS) {
			if (!mori_fact_same(speed, like, SPEED_MODEL))
				continue;
			if (fact != SPEED_PEERS)
				add_rate(&rates, mori_fact_real(speed, fact, -1));
			mori_each(peer, fact == SPEED_PEERS
						? mori_fact(gpu_of(node, speed), GPU_XGMI)
						: NULL)
				add_rate(&rates, rate_to(speed, json_string_value(peer)));
		}
	}
	if (rates.count > 1)
		mori_median(rates.values, rates.count);
	mori_json_set_real(c->memo, key, rates.count > 1 ? rates.values[rates.count * 3 / 4] : 0);
	free(rates.values);
	return json_real_value(json_object_get(c->memo, key));
}

static void point_at(struct mori_case *c, const json_t *speed)
{
	c->gpu = gpu_of(c->node, speed);
	c->device = mori_fact_text(speed, SPEED_PCI, "?");
}

/* runtime.gpu_data explains a figure that is missing because of the GPU's own state. */
static bool is_measured(struct mori_case *c, const json_t *speed, enum mori_fact fact,
			const char *what)
{
	point_at(c, speed);
	if (mori_fact_real(speed, fact, -1) >= 0)
		return true;
	if (mori_fact_stored(speed, fact))
		mori_known(c, speed, fact, what);
	return false;
}

static void memory_is_fast(struct mori_case *c)
{
	mori_each_fact(speed, c->node, SPEED_GPUS) {
		double rate = mori_fact_real(speed, SPEED_MEMORY, -1), siblings, floor;
		double peak = mori_fact_real(speed, SPEED_MEMORY_PEAK, -1);

		if (!is_measured(c, speed, SPEED_MEMORY, "its memory's bandwidth"))
			continue;
		siblings = sibling_rate(c, speed, SPEED_MEMORY);
		floor = floor_of(c->gpu).memory;
		if (rate < SUSTAINED_SHARE * peak) {
			mori_warn(
				c,
				"its memory copies %.0f GB/s for a moment, but keeps up only %.0f GB/s",
				peak, rate);
			mori_fix(
				c,
				"end the other process that uses it, which may be in another container; if there is none, check its cooling and power cap");
		} else if (rate < MEMORY_SHARE * siblings) {
			mori_warn(c, "its memory copies %.0f GB/s, and its siblings' %.0f GB/s",
				  rate, siblings);
		} else if (rate < MEMORY_FLOOR_SHARE * floor) {
			mori_warn(c, "its memory copies %.0f GB/s, and AMD's floor is %.0f GB/s",
				  rate, floor);
		} else if (siblings || floor) {
			mori_pass(c, "its memory keeps up with %s%s%s",
				  siblings ? "its siblings'" : "", siblings && floor ? " and " : "",
				  floor ? "AMD's floor" : "");
		} else {
			mori_info(
				c,
				"its memory copies %.0f GB/s; there is no sibling or floor for it",
				rate);
		}
	}
}

static void host_copies_are_fast(struct mori_case *c)
{
	mori_each_fact(speed, c->node, SPEED_GPUS) {
		for (enum mori_fact fact = SPEED_TO_HOST; fact <= SPEED_FROM_HOST; fact++) {
			const char *way = fact == SPEED_TO_HOST ? "to" : "from";
			double rate = mori_fact_real(speed, fact, -1), siblings;

			if (!is_measured(c, speed, fact, "the speed of its copies with the host"))
				continue;
			siblings = sibling_rate(c, speed, fact);
			if (rate < LINK_SHARE * siblings)
				mori_warn(
					c,
					"it copies %.1f GB/s %s the host, and its siblings %.1f GB/s",
					rate, way, siblings);
			else if (siblings)
				mori_pass(c, "its copies with the host keep up with its siblings'");
			else
				mori_info(c, "it copies %.1f GB/s %s the host", rate, way);
		}
	}
}

static json_t *speed_at(const struct mori_case *c, const json_t *address)
{
	return mori_fact_find(c->node, SPEED_GPUS, SPEED_PCI, json_string_value(address) ?: "");
}

/* The slower direction of a link; -1 if either is not measured. */
static double link_rate(const json_t *a, const json_t *b)
{
	return MIN(rate_to(a, mori_fact_text(b, SPEED_PCI, NULL)),
		   rate_to(b, mori_fact_text(a, SPEED_PCI, NULL)));
}

static double least_link_rate(struct mori_case *c, const json_t *speed)
{
	return MAX(LINK_SHARE * sibling_rate(c, speed, SPEED_PEERS),
		   floor_of(gpu_of(c->node, speed)).xgmi);
}

static int count_slow_links(struct mori_case *c, const json_t *speed)
{
	int slow = 0;

	mori_each_fact(address, gpu_of(c->node, speed), GPU_XGMI) {
		double rate = link_rate(speed, speed_at(c, address));

		slow += rate >= 0 && rate < least_link_rate(c, speed);
	}
	return slow;
}

static bool is_sound(const json_t *speed)
{
	return mori_fact(speed, SPEED_PEERS) && mori_fact(speed, SPEED_MEMORY) &&
	       !mori_fact(speed, SPEED_WRONG) && !mori_fact(speed, SPEED_ERROR);
}

/* A slow link is held against the end that has more slow links, or against both on a tie. */
static void judge_links(struct mori_case *c, const json_t *speed)
{
	int own = count_slow_links(c, speed), measured = 0;
	double least = least_link_rate(c, speed), slowest = least, floor = floor_of(c->gpu).xgmi;
	MORI_AUTO_TEXT struct mori_text slow = { 0 };

	mori_each_fact(address, c->gpu, GPU_XGMI) {
		const json_t *peer = speed_at(c, address);
		double rate = link_rate(speed, peer);

		measured += rate >= 0;
		if (rate < 0 && is_sound(speed) && is_sound(peer))
			mori_unknown(c, "it cannot map the memory of a GPU that xGMI links it to");
		if (rate < 0 || rate >= least || count_slow_links(c, peer) > own)
			continue;
		mori_text_item(&slow, ", ", "%s", json_string_value(address));
		slowest = MIN(slowest, rate);
	}
	if (slow.length)
		mori_warn(c, "xGMI to %s carries as little as %.1f GB/s, and %s %.1f GB/s",
			  slow.data, slowest,
			  least > floor ? "the other links carry" : "AMD's floor is",
			  least > floor ? least / LINK_SHARE : floor);
	else if (measured)
		mori_pass(c, "no slow xGMI link is its own");
}

static void xgmi_is_fast(struct mori_case *c)
{
	mori_each_fact(speed, c->node, SPEED_GPUS) {
		point_at(c, speed);
		judge_links(c, speed);
	}
}

static void judge_copies(struct mori_case *c, const json_t *speed)
{
	const char *ended =
		mori_fact_text(c->node, SPEED_ENDED,
			       mori_fact_text(c->node, SPEED_CRASHED, "it is not on record"));

	point_at(c, speed);
	if (mori_fact(speed, SPEED_WRONG) || mori_fact(speed, SPEED_ERROR))
		mori_fail(c, "%s",
			  mori_fact_text(speed, SPEED_WRONG,
					 mori_fact_text(speed, SPEED_ERROR, "?")));
	else if (mori_fact(speed, SPEED_BUSY))
		mori_skip(c, "it was not measured: %s", mori_fact_text(speed, SPEED_BUSY, "?"));
	else if (!is_sound(speed))
		mori_unknown(c, "it was not fully measured: %s",
			     mori_fact_text(speed, SPEED_UNOPENED, ended));
	else
		mori_pass(c, "its copies give the right bytes");
}

static void report_missing_gpus(struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c) {
		if (speed_at(c, mori_fact(gpu, DEVICE_PCI)))
			continue;
		c->gpu = gpu;
		c->device = mori_fact_text(gpu, DEVICE_PCI, "?");
		mori_unknown(c, "it was not measured: %s",
			     mori_fact_text(c->node, SPEED_ENDED, "HIP does not show it"));
	}
}

static void copies_are_right(struct mori_case *c)
{
	const char *skipped = mori_fact_text(c->node, SPEED_SKIPPED, NULL);

	if (!mori_fact_stored(c->node, NODE_GPU_SPEED)) {
		if (mori_has_amd_gpu(c))
			mori_skip(c, "%s",
				  mori_fact_text(c->run->facts, RUN_UNPROBED,
						 "the GPUs' speed was not measured"));
	} else if (skipped) {
		if (json_array_size(mori_fact(c->node, NODE_GPUS)))
			mori_skip(c, "the GPUs were not measured: %s", skipped);
	} else if (mori_fact(c->node, SPEED_CRASHED)) {
		mori_fail(c, "the process that loaded its GPUs died: %s",
			  mori_fact_text(c->node, SPEED_CRASHED, "?"));
	} else if (mori_known(c, c->node, NODE_GPU_SPEED, "the GPUs' speed") &&
		   !json_array_size(mori_fact(c->node, SPEED_GPUS))) {
		mori_unknown(c, "the GPUs were not measured: %s",
			     mori_fact_text(c->node, SPEED_ENDED, "none is on record"));
	}
	mori_each_fact(speed, c->node, SPEED_GPUS)
		judge_copies(c, speed);
	if (json_array_size(mori_fact(c->node, SPEED_GPUS)))
		report_missing_gpus(c);
}

const struct mori_rule mori_gpu_speed_rules[] = {
	{ "runtime.gpu_data", MORI_PER_NODE, copies_are_right,
	  "a GPU that changes bytes, or hangs in a plain copy, corrupts or ends a job",
	  "take the node out of service, and look for the GPU's errors with 'sudo mori diagnose'",
	  "gpu,pcie" },
	{ "runtime.gpu_memory", MORI_PER_NODE, memory_is_fast,
	  "decoding runs at the pace of the slowest GPU's memory",
	  "check its cooling, power cap and clocks; if a reboot does not help, replace it", "gpu" },
	{ "runtime.gpu_host", MORI_PER_NODE, host_copies_are_fast,
	  "weights and an offloaded KV cache move between the host and the GPU",
	  "check its PCIe link, and the memory modules of its CPU", "pcie,runtime.gpu_memory" },
	{ "runtime.gpu_xgmi", MORI_PER_NODE, xgmi_is_fast,
	  "collectives within a node run at the pace of the slowest xGMI link",
	  "power-cycle the node, which retrains the links; if they stay slow, have the baseboard serviced",
	  "gpu,runtime.gpu_memory" },
	{ 0 },
};
