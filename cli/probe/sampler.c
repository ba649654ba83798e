#include "cli/probe/sampler.h"

#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cli/analysis/fec.h"
#include "cli/collect/gpu_readings.h"
#include "cli/collect/links.h"
#include "cli/model/soak.h"
#include "cli/util/parallel.h"
#include "runtime/base/clock.h"

#define SAMPLE_SECONDS 1
/* Modules are slow to read, and a bit error rate needs a while. */
#define LINK_SECONDS 10
#define GPU_SECONDS 3
#define NAP_MS 50
#define LEAST_THROTTLED_SHARE 0.01

struct device {
	const json_t *facts;
	const char *name;
	json_t *counts;	  /* the last value of each counter */
	json_t *previous; /* a GPU's last readings; a NIC's counters at the last look at its links
			   */
	json_t *first;	  /* a GPU's first readings; a NIC's first links */
};

struct mori_sampler {
	struct mori_node_options options;
	struct device *devices; /* the NICs, then the GPUs */
	int nic_count, gpu_count;
	int64_t start, links_due;
	pthread_t thread;
	bool has_thread;
	atomic_bool stopping;
	pthread_mutex_t lock; /* over news */
	json_t *news;
};

struct counter {
	enum mori_fact fact;
	enum mori_soak_kind kind;
};

static const struct counter nic_counters[] = {
	{ COUNTER_LINK_DOWNS, MORI_SOAK_FLAPS },
	{ COUNTER_LINK_ERRORS, MORI_SOAK_LINK_ERRORS },
	{ COUNTER_FEC_UNCORRECTABLE, MORI_SOAK_FEC_BLOCKS },
	{ COUNTER_LINK_RECOVERIES, MORI_SOAK_RECOVERIES },
	{ COUNTER_INTEGRITY_ERRORS, MORI_SOAK_RECOVERIES },
	{ COUNTER_RETRANSMITS, MORI_SOAK_RETRANSMITS },
	{ COUNTER_RESENT_PACKETS, MORI_SOAK_RETRANSMITS },
	{ COUNTER_DROPS, MORI_SOAK_DROPS },
	{ 0 },
};

static const struct counter ras_counters[] = {
	{ RAS_UNCORRECTABLE, MORI_SOAK_UNCORRECTABLE },
	{ RAS_DEFERRED, MORI_SOAK_DEFERRED },
	{ RAS_CORRECTED, MORI_SOAK_CORRECTED },
	{ 0 },
};

static const struct counter pcie_counters[] = {
	{ READING_PCIE_REPLAYS, MORI_SOAK_PCIE_REPLAYS },
	{ 0 },
};

/* One device's turn. It holds the lock. */
struct turn {
	struct device *device;
	json_t *news;
	double when;
	bool has_temperature;
};

static struct turn begin_turn(struct mori_sampler *sampler, struct device *device)
{
	pthread_mutex_lock(&sampler->lock);
	return (struct turn){ device, mori_soak_device(sampler->news, device->name),
			      (double)(mori_now() - sampler->start) / MORI_SECOND };
}

static MORI_PRINTF(4, 5) void note(const struct turn *turn, enum mori_soak_kind kind, double amount,
				   const char *format, ...)
{
	MORI_AUTO_FREE char *detail = MORI_FORMAT_ARGUMENTS(format);

	mori_soak_note(turn->news, kind, turn->when, amount, detail);
}

/* A counter that could not be read keeps its last value. Returns whether any could be read. */
static bool count(const struct turn *turn, const struct counter *counters, const json_t *now)
{
	bool any = false;

	for (const struct counter *counter = counters; counter->fact; counter++) {
		long last = mori_fact_int(turn->device->counts, counter->fact, -1);
		long value = mori_fact_int(now, counter->fact, -1);

		if (value < 0)
			continue;
		any = true;
		if (last >= 0 && value > last)
			mori_soak_note(turn->news, counter->kind, turn->when,
				       (double)(value - last), NULL);
		mori_fact_set_int(turn->device->counts, counter->fact, value);
	}
	return any;
}

static void take_temperature(struct turn *turn, const char *part, double celsius, double limit)
{
	if (isnan(celsius) || isnan(limit))
		return;
	turn->has_temperature = true;
	if (celsius > mori_fact_real(turn->news, SOAKED_CELSIUS, -INFINITY))
		mori_fact_set_real(turn->news, SOAKED_CELSIUS, celsius);
	if (celsius >= limit)
		note(turn, MORI_SOAK_HOT, celsius - limit,
		     "its %s reached %.0f C, and its limit is %.0f C", part, celsius, limit);
}

/* Temperatures do not add up as counts do, so a later read makes up for none that was missed. */
static void note_missed_temperature(const struct turn *turn, int seconds)
{
	if (!turn->has_temperature)
		mori_fact_set_int(turn->news, SOAKED_NO_CELSIUS,
				  mori_fact_count(turn->news, SOAKED_NO_CELSIUS) + seconds);
}

static double lane_value(const json_t *module, enum mori_fact monitor, size_t lane)
{
	json_t *value = json_array_get(mori_fact(mori_fact(module, monitor), MONITOR_VALUES), lane);

	return json_is_number(value) ? json_number_value(value) : NAN;
}

/* A lane that was under its limit from the start is unused, or nic.light has it. */
static void take_link(struct turn *turn, const json_t *first, const json_t *link)
{
	json_t *module = mori_fact(link, LINK_MODULE), *light = mori_fact(module, MODULE_RX_POWER);
	double gbps = mori_fact_real(link, LINK_GBPS, NAN),
	       was = mori_fact_real(first, LINK_GBPS, NAN);
	double least = mori_fact_real(light, MONITOR_LOW_WARNING, NAN);

	if (gbps < was)
		note(turn, MORI_SOAK_LINK_SPEED, was - gbps, "its link fell from %g to %g Gb/s",
		     was, gbps);
	take_temperature(
		turn, "module", lane_value(module, MODULE_TEMPERATURE, 0),
		mori_fact_real(mori_fact(module, MODULE_TEMPERATURE), MONITOR_HIGH_WARNING, NAN));
	for (size_t lane = 0; lane < json_array_size(mori_fact(light, MONITOR_VALUES)); lane++) {
		double dbm = lane_value(module, MODULE_RX_POWER, lane);

		if (dbm < least &&
		    lane_value(mori_fact(first, LINK_MODULE), MODULE_RX_POWER, lane) >= least)
			note(turn, MORI_SOAK_DIM, least - dbm,
			     "the light on its lane %zu fell to %.1f dBm, and its limit is %.1f",
			     lane + 1, dbm, least);
	}
}

static void take_bit_errors(const struct turn *turn, const json_t *counters)
{
	double rate =
		mori_bit_error_rate_between(turn->device->facts, turn->device->previous, counters);

	if (rate > MORI_HIGH_BIT_ERROR_RATE)
		note(turn, MORI_SOAK_BIT_ERRORS, rate, "its bit error rate before FEC reached %.1e",
		     rate);
}

static void replace(json_t **kept, json_t *value)
{
	json_decref(*kept);
	*kept = json_incref(value);
}

static void sample_nic(struct mori_sampler *sampler, struct device *nic, bool with_links)
{
	MORI_AUTO_JSON json_t *counters = mori_counters_read(&sampler->options, nic->facts);
	MORI_AUTO_JSON json_t *links =
		with_links ? mori_links_read(&sampler->options, nic->facts) : NULL;
	struct turn turn = begin_turn(sampler, nic);

	mori_fact_set_bool(turn.news, SOAKED_COUNTED, count(&turn, nic_counters, counters));
	if (!nic->first)
		nic->first = json_incref(links);
	mori_each(link, links)
		take_link(&turn, json_array_get(nic->first, link_index), link);
	if (with_links) {
		note_missed_temperature(&turn, LINK_SECONDS);
		take_bit_errors(&turn, counters);
		replace(&nic->previous, counters);
	}
	pthread_mutex_unlock(&sampler->lock);
}

static void take_throttling(const struct turn *turn, const json_t *readings)
{
	static const char *const causes[] = { "the board's PROCHOT", "its power cap",
					      "its chip's heat", "its voltage regulator's heat",
					      "its memory's heat" };
	MORI_AUTO_JSON json_t *cycles = mori_gpu_throttled(turn->device->previous, readings);

	for (enum mori_fact cause = THROTTLE_PROCHOT; cause <= THROTTLE_MEMORY; cause++) {
		long all = mori_fact_int(cycles, THROTTLE_CYCLES, -1);
		double share = all > 0 ? (double)mori_fact_int(cycles, cause, -1) / (double)all : 0;

		if (share >= LEAST_THROTTLED_SHARE)
			note(turn,
			     cause == THROTTLE_POWER ? MORI_SOAK_POWER_CAPPED : MORI_SOAK_THROTTLED,
			     share, "%s throttled it for up to %.0f%% of the time",
			     causes[cause - THROTTLE_PROCHOT], 100 * MIN(share, 1));
	}
}

static void take_xgmi(const struct turn *turn, const json_t *readings, enum mori_fact fact,
		      const char *what)
{
	long was = mori_fact_int(turn->device->first, fact, -1),
	     now = mori_fact_int(readings, fact, -1);

	if (now >= 0 && now < was)
		note(turn, MORI_SOAK_XGMI, 1 - (double)now / (double)was, "%s fell from %ld to %ld",
		     what, was, now);
}

static void sample_gpu(void *context, int index)
{
	struct mori_sampler *sampler = context;
	struct device *gpu = &sampler->devices[sampler->nic_count + index];
	MORI_AUTO_JSON json_t *readings =
		mori_gpu_read(&sampler->options, gpu->facts, mori_deadline_in(GPU_SECONDS));
	struct turn turn = begin_turn(sampler, gpu);

	mori_fact_set_bool(turn.news, SOAKED_IS_GPU, true);
	/* A sum that lacks a block would seem to rise when that block is read again. */
	mori_fact_set_bool(turn.news, SOAKED_COUNTED,
			   !mori_fact(readings, RAS_INCOMPLETE) &&
				   count(&turn, ras_counters, readings));
	count(&turn, pcie_counters, readings);
	mori_each_fact(sensor, readings, READING_SENSORS)
		take_temperature(&turn, mori_fact_text(sensor, SENSOR_NAME, "?"),
				 mori_fact_real(sensor, SENSOR_CELSIUS, NAN),
				 mori_fact_real(sensor, SENSOR_LIMIT, NAN));
	note_missed_temperature(&turn, SAMPLE_SECONDS);
	take_throttling(&turn, readings);
	take_xgmi(&turn, readings, READING_XGMI_UP, "its xGMI links that are up");
	take_xgmi(&turn, readings, READING_XGMI_LANES, "its xGMI links' lanes");
	if (!gpu->first)
		gpu->first = json_incref(readings);
	replace(&gpu->previous, readings);
	pthread_mutex_unlock(&sampler->lock);
}

static void sample_all(struct mori_sampler *sampler)
{
	bool with_links = sampler->stopping || mori_deadline_passed(sampler->links_due);

	for (int i = 0; i < sampler->nic_count; i++)
		sample_nic(sampler, &sampler->devices[i], with_links);
	if (with_links)
		sampler->links_due = mori_deadline_in(LINK_SECONDS);
	mori_parallel(sampler->gpu_count, sampler->gpu_count, sample_gpu, sampler);
}

static void *run(void *argument)
{
	struct mori_sampler *sampler = argument;

	for (int64_t next = mori_deadline_in(SAMPLE_SECONDS); !sampler->stopping;
	     poll(NULL, 0, NAP_MS)) {
		if (!mori_deadline_passed(next))
			continue;
		next = mori_deadline_in(SAMPLE_SECONDS);
		sample_all(sampler);
	}
	return NULL;
}

static void add_device(struct mori_sampler *sampler, const json_t *facts, enum mori_fact name)
{
	sampler->devices[sampler->nic_count + sampler->gpu_count] =
		(struct device){ facts, mori_fact_text(facts, name, "?"), json_object() };
	++*(name == NIC_NAME ? &sampler->nic_count : &sampler->gpu_count);
}

struct mori_sampler *mori_sampler_start(const struct mori_node_options *options, json_t *node)
{
	struct mori_sampler *sampler = mori_alloc(1, sizeof(*sampler));

	sampler->options = *options;
	sampler->start = mori_now();
	sampler->news = json_array();
	sampler->devices = mori_alloc(json_array_size(mori_fact(node, NODE_NICS)) +
					      json_array_size(mori_fact(node, NODE_GPUS)),
				      sizeof(*sampler->devices));
	pthread_mutex_init(&sampler->lock, NULL);
	mori_each_fabric_nic(nic, node)
		if (!options->tcp)
			add_device(sampler, nic, NIC_NAME);
	mori_each_fact(gpu, node, NODE_GPUS)
		if (mori_fact(gpu, GPU_READINGS) && !mori_fact_true(gpu, GPU_DISPLAY))
			add_device(sampler, gpu, DEVICE_PCI);
	sample_all(sampler);
	/* Without the thread, the first and the last sample still show what the counters gained. */
	sampler->has_thread = !pthread_create(&sampler->thread, NULL, run, sampler);
	return sampler;
}

json_t *mori_sampler_take(struct mori_sampler *sampler)
{
	json_t *news;

	pthread_mutex_lock(&sampler->lock);
	news = sampler->news;
	sampler->news = json_array();
	pthread_mutex_unlock(&sampler->lock);
	return news;
}

json_t *mori_sampler_stop(struct mori_sampler *sampler)
{
	json_t *news;

	sampler->stopping = true;
	if (sampler->has_thread)
		pthread_join(sampler->thread, NULL);
	sample_all(sampler);
	for (int i = 0; i < sampler->nic_count + sampler->gpu_count; i++) {
		json_decref(sampler->devices[i].counts);
		json_decref(sampler->devices[i].previous);
		json_decref(sampler->devices[i].first);
	}
	news = sampler->news;
	pthread_mutex_destroy(&sampler->lock);
	free(sampler->devices);
	free(sampler);
	return news;
}
