/* Whether a GPU is sick: its errors, its bad pages, its heat, and memory that nobody owns. */
#include <math.h>

#include "cli/model/gpu.h"
#include "cli/rules/gpus.h"

/* The driver's limit is one bad page for this much memory, and it warns at 90% of that. */
#define BYTES_PER_BAD_PAGE (100.0 * (1 << 20))
#define MOST_BAD_PAGES 0.9
/* A cycle of the firmware's is about a millisecond. */
#define LEAST_CYCLES 10
#define THROTTLED_SHARE 0.05
/* The driver itself keeps a few hundred MiB for each partition. */
#define IDLE_VRAM_SHARE (1.0 / 32)
#define IDLE_VRAM_BYTES (2.0 * (1 << 30))
#define MANY_CORRECTED 1000
#define MANY_REPLAYS 100
#define STANDS_OUT 10	     /* times the other GPUs' median */
#define TOO_MANY_FOR_ALL 100 /* times "many" */

#define COOLING                                                                                    \
	"check the node's fans, inlet temperature and power supplies, and this GPU's heat sink"
#define RELOAD "reboot the node or reload amdgpu " MORI_ENDS_JOBS

static const char *plural(long count)
{
	return count == 1 ? "" : "s";
}

json_t *mori_case_at_readings(struct mori_case *c, const json_t *gpu)
{
	mori_case_at_gpu(c, gpu);
	/* A GPU without its driver fails gpu.driver. */
	if (!mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu") ||
	    !mori_known(c, gpu, GPU_READINGS, "its health"))
		return NULL;
	return mori_fact(gpu, GPU_READINGS);
}

struct judgement {
	void (*judge)(struct mori_case *c, const json_t *readings);
};

static void judge_each(struct mori_case *c)
{
	const struct judgement *judgement = c->rule->data;

	mori_each_amd_gpu(gpu, c) {
		json_t *readings = mori_case_at_readings(c, gpu);

		if (readings)
			judgement->judge(c, readings);
	}
}

static bool known_ras_count(struct mori_case *c, const json_t *readings, enum mori_fact fact,
			    long *count)
{
	if (mori_fact(readings, RAS_INCOMPLETE))
		mori_unknown(c, "some of its RAS counts are unknown: %s",
			     mori_fact_text(readings, RAS_INCOMPLETE, "?"));
	return mori_known_int(c, readings, fact, "its count of RAS errors", count);
}

static void has_no_errors(struct mori_case *c, const json_t *readings)
{
	long uncorrectable, deferred;

	if (!known_ras_count(c, readings, RAS_UNCORRECTABLE, &uncorrectable) ||
	    !known_ras_count(c, readings, RAS_DEFERRED, &deferred))
		return;
	if (uncorrectable) {
		mori_fail(c, "it had %ld uncorrectable error%s (%s)", uncorrectable,
			  plural(uncorrectable),
			  mori_fact_text(readings, RAS_UNCORRECTABLE_IN, "?"));
	} else if (deferred) {
		mori_warn(c, "it had %ld deferred error%s (%s): bad data that no job has read yet",
			  deferred, plural(deferred),
			  mori_fact_text(readings, RAS_DEFERRED_IN, "?"));
		mori_fix(c, "when the node is idle, " RELOAD
			    ", which clears the count; if it returns, have the GPU replaced");
	} else {
		mori_pass(c, "it had no uncorrectable or deferred error");
	}
}

static void errors_are_absent(struct mori_case *c)
{
	mori_each_fact(gpu, c->node, NODE_GPUS) {
		mori_case_at_gpu(c, gpu);
		if (!mori_gpu_is_amd(gpu) && mori_gpu_serves_jobs(c->run, c->node, gpu))
			mori_skip(c, "mori reads the health of AMD GPUs only");
	}
	judge_each(c);
}

static double median_of_others(const struct mori_case *c, enum mori_fact fact)
{
	MORI_AUTO_FREE double *counts =
		mori_alloc(json_array_size(mori_fact(c->node, NODE_GPUS)), sizeof(*counts));
	size_t known = 0;

	mori_each_amd_gpu(gpu, c) {
		double count = mori_fact_real(mori_fact(gpu, GPU_READINGS), fact, -1);

		if (gpu != c->gpu && count >= 0)
			counts[known++] = count;
	}
	return known ? mori_median(counts, known) : -1;
}

/* No vendor publishes a limit for these counts, and they grow with the uptime. */
static void weigh_count(struct mori_case *c, enum mori_fact fact, long count, long many,
			const char *what)
{
	double others = count < many ? -1 : median_of_others(c, fact);

	if (count < many)
		mori_pass(c, "it had few %s or none", what);
	else if (others < 0)
		mori_warn(c, "it had %ld %s", count, what);
	else
		mori_find(c,
			  (double)count >= MIN(STANDS_OUT * others, TOO_MANY_FOR_ALL * (double)many)
				  ? MORI_WARN
				  : MORI_INFO,
			  "it had %ld %s (the other GPUs %.0f)", count, what, others);
}

static void corrects_few(struct mori_case *c, const json_t *readings)
{
	MORI_AUTO_FREE char *what = NULL;
	long count;

	if (!known_ras_count(c, readings, RAS_CORRECTED, &count))
		return;
	if (count >= MANY_CORRECTED)
		what = mori_format("corrected errors in %s",
				   mori_fact_text(readings, RAS_CORRECTED_IN, "?"));
	weigh_count(c, RAS_CORRECTED, count, MANY_CORRECTED, what ? what : "corrected errors");
}

static void replays_few(struct mori_case *c, const json_t *readings)
{
	long replays, naks = mori_fact_int(readings, READING_PCIE_NAKS, -1);

	if (mori_known_int(c, readings, READING_PCIE_REPLAYS, "its count of PCIe replays",
			   &replays))
		weigh_count(c, READING_PCIE_REPLAYS, replays, MANY_REPLAYS, "PCIe replays");
	if (naks >= MANY_REPLAYS)
		weigh_count(c, READING_PCIE_NAKS, naks, MANY_REPLAYS, "PCIe NAKs");
}

static void pages_are_retired(struct mori_case *c, const json_t *readings)
{
	const char *what = "its list of bad pages";
	double limit = mori_fact_real(c->gpu, GPU_VRAM, -1) / BYTES_PER_BAD_PAGE;
	long retired, pending, failed;

	if (!mori_known_int(c, readings, BAD_PAGES_RETIRED, what, &retired) ||
	    !mori_known_int(c, readings, BAD_PAGES_PENDING, what, &pending) ||
	    !mori_known_int(c, readings, BAD_PAGES_FAILED, what, &failed))
		return;
	if (pending)
		mori_warn(c, "it has %ld bad page%s in use, pending retirement", pending,
			  plural(pending));
	if (failed)
		mori_warn(c, "it has %ld bad page%s that could not be retired", failed,
			  plural(failed));
	if (pending || failed)
		mori_fix(c, RELOAD ", which retires them; if any stays, have the GPU replaced");
	if (limit >= 1 && (double)retired >= MOST_BAD_PAGES * limit) {
		mori_warn(c, "it has retired %ld pages, and the driver's limit is about %.0f",
			  retired, limit);
		mori_fix(c, "have the GPU replaced");
	}
	if (retired)
		mori_pass(c, "it has retired %ld bad page%s, and none is in use", retired,
			  plural(retired));
	else
		mori_pass(c, "it has no bad page");
}

static void judge_sensor(struct mori_case *c, const json_t *sensor)
{
	const char *name = mori_fact_text(sensor, SENSOR_NAME, "?");
	double celsius = mori_fact_real(sensor, SENSOR_CELSIUS, NAN);
	double limit = mori_fact_real(sensor, SENSOR_LIMIT, NAN);
	double shutdown = mori_fact_real(sensor, SENSOR_SHUTDOWN, NAN);

	if (isnan(celsius))
		mori_unknown(c, "its temperature is unknown: %s",
			     mori_fact_why(sensor, SENSOR_CELSIUS));
	else if (celsius >= shutdown)
		mori_fail(c, "its %s is at %.0f C, and it shuts down at %.0f", name, celsius,
			  shutdown);
	else if (celsius >= limit)
		mori_warn(c, "its %s is at %.0f C, and its limit is %.0f", name, celsius, limit);
	else if (isnan(limit))
		mori_unknown(c, "its temperature limit is unknown: %s",
			     mori_fact_why(sensor, SENSOR_LIMIT));
	else
		mori_pass(c, "it is below its temperature limits");
}

static void is_cool(struct mori_case *c, const json_t *readings)
{
	if (mori_known(c, readings, READING_SENSORS, "its temperature"))
		mori_each_fact(sensor, readings, READING_SENSORS)
			judge_sensor(c, sensor);
}

/* The power cap is left out, since a busy GPU is meant to reach it. */
static const struct {
	enum mori_fact fact;
	const char *words;
} throttlers[] = {
	{ THROTTLE_SOCKET, "its chip's heat" },
	{ THROTTLE_MEMORY, "its memory's heat" },
	{ THROTTLE_REGULATOR, "its voltage regulator's heat" },
	{ THROTTLE_PROCHOT, "the board's PROCHOT signal" },
};

static void is_not_throttled(struct mori_case *c, const json_t *readings)
{
	const char *what = "whether it is throttled";
	json_t *growth = mori_fact(c->gpu, GPU_THROTTLED);
	double cycles = mori_fact_real(growth, THROTTLE_CYCLES, -1);

	if (!mori_known(c, readings, READING_THROTTLE, what) ||
	    !mori_known(c, c->gpu, GPU_THROTTLED, what))
		return;
	for (size_t i = 0; i < ARRAY_SIZE(throttlers); i++) {
		double slowed = mori_fact_real(growth, throttlers[i].fact, -1);
		long total = mori_fact_int(mori_fact(readings, READING_THROTTLE),
					   throttlers[i].fact, -1);

		/* A total that is still 0 needs no interval. */
		if (slowed < 0 || (cycles < LEAST_CYCLES && (total || slowed > 0)))
			mori_unknown(
				c,
				"%s is unknown: it was in the past, and the two reads were too close together to tell more",
				what);
		else if (slowed > 0 && slowed >= THROTTLED_SHARE * cycles)
			mori_warn(c, "it is throttled %.0f%% of the time by %s",
				  100 * slowed / cycles, throttlers[i].words);
		else
			mori_pass(c, "it is not throttled by heat");
	}
}

static void memory_has_an_owner(struct mori_case *c, const json_t *readings MORI_UNUSED)
{
	double idle = MAX(IDLE_VRAM_SHARE * mori_fact_real(c->gpu, GPU_VRAM, -1), IDLE_VRAM_BYTES);
	long used, held = LONG_MAX;

	/* KFD does not list the programs that draw. */
	if (mori_fact_true(c->gpu, GPU_DISPLAY) ||
	    !mori_known_int(c, c->gpu, GPU_VRAM_USED, "how much of its memory is in use", &used) ||
	    ((double)used > idle &&
	     !mori_known_int(c, c->gpu, GPU_VRAM_OF_PROCESSES, "what holds its memory", &held)))
		return;
	if (held >= MORI_JOB_VRAM_BYTES && (double)used - (double)held <= MAX(idle, (double)held))
		mori_pass(c, "none of its memory is held without a process");
	else if (held >= MORI_JOB_VRAM_BYTES)
		/* KFD's count lacks what a job has from the render node, or has just freed. */
		mori_unknown(
			c,
			"what holds its memory is unknown: %ld GiB is in use, and processes account for %ld MiB",
			used >> 30, held >> 20);
	else if (held)
		mori_warn(c, "%ld GiB of its memory is in use, but processes hold only %ld MiB",
			  used >> 30, held >> 20);
	else
		mori_warn(c, "%ld GiB of its memory is in use, but no process holds any",
			  used >> 30);
}

const struct mori_rule mori_gpu_health_rules[] = {
	{ "gpu.ras", MORI_PER_NODE, errors_are_absent,
	  "an uncorrectable error ends a job or corrupts its results, and tends to return",
	  "drain the node, then " RELOAD
	  ", which clears the count as a GPU reset does not; if it returns, have the GPU replaced",
	  .data = &(const struct judgement){ has_no_errors } },
	{ "gpu.corrected", MORI_PER_NODE, judge_each,
	  "a part that corrects many errors is likely to have one that it cannot correct",
	  "if the count keeps rising, send the GPU's serial number and the files in its ras/ folder to its vendor",
	  "gpu.ras", &(const struct judgement){ corrects_few } },
	{ "gpu.bad_pages", MORI_PER_NODE, judge_each,
	  "a bad page that is still in use corrupts what is stored in it", RELOAD, "gpu.ras",
	  &(const struct judgement){ pages_are_retired } },
	{ "gpu.temperature", MORI_PER_NODE, judge_each,
	  "at its limit a GPU slows down, and every rank of its job waits for it", COOLING,
	  .data = &(const struct judgement){ is_cool } },
	{ "gpu.throttling", MORI_PER_NODE, judge_each,
	  "every rank of a job waits for a GPU that is slowed down", COOLING, "gpu.temperature",
	  &(const struct judgement){ is_not_throttled } },
	{ "gpu.pcie_replays", MORI_PER_NODE, judge_each,
	  "replays show a poor signal on the GPU's PCIe link, before the link slows down or fails",
	  "if the count keeps rising, drain the node and have the GPU reseated " MORI_ENDS_JOBS,
	  "pcie.link,pcie.errors", &(const struct judgement){ replays_few } },
	{ "gpu.memory_held", MORI_PER_NODE, judge_each,
	  "a job that sizes itself by the GPU's memory runs out of it",
	  "a job that has just ended frees its memory within seconds; otherwise end what 'sudo fuser -v /dev/kfd /dev/dri/*' lists, or " RELOAD,
	  "kernel.gpu", &(const struct judgement){ memory_has_an_owner } },
	{ 0 },
};
