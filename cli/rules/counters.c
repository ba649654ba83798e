/* What the NICs have counted: since their drivers were loaded, and during --watch. */
#include "cli/rules/links.h"
#include "cli/rules/siblings.h"

/* Starting a NIC and setting its MTU and PFC each take the link down once. */
#define EXTRA_FLAPS 3
#define MANY_FLAPS 10
/* More than an afternoon of trying out QoS settings explains. */
#define MANY_SHARED_FLAPS 50
#define OUTLIER_FACTOR 10
#define PACKET_BYTES 4096
/* Killing a job, or probing a rail-only fabric, costs a few retransmissions. */
#define TOLERATED_LOSS 1e-4
#define SLOW_SHARE 0.75
#define BUSY_BYTES_PER_SECOND 1e5

#define CHECK_CABLE                                                                                \
	"clean and reseat, or replace, its cable and optics, and compare FEC with its switch port"

struct counter {
	enum mori_fact key;
	const char *noun;
	double floor; /* below this it is noise, whatever the other NICs have */
	enum {
		LOSS,
		RESENDS, /* one lost packet can cost thousands, so only their share of the traffic
			    tells */
		DAMAGE,	 /* on the NIC's own link, so no setting is the cause */
		FAILURE, /* of that link itself, which no amount of traffic makes up for */
	} kind;
};

static const struct counter error_counters[] = {
	{ COUNTER_RETRANSMITS, "retransmissions", 1000 },
	{ COUNTER_RESENT_PACKETS, "resent packets", 1000, RESENDS },
	{ COUNTER_OUT_OF_SEQUENCE, "packets out of sequence", 1000 },
	{ COUNTER_RETRIES_EXHAUSTED, "transfers that ran out of retries", 100 },
	{ COUNTER_LINK_ERRORS, "damaged frames", 100, DAMAGE },
	{ COUNTER_LINK_RECOVERIES, "link error recoveries", 10, FAILURE },
	{ COUNTER_INTEGRITY_ERRORS, "link integrity errors", 1, FAILURE },
	{ COUNTER_DROPS, "dropped frames", 1000 },
	{ 0 },
};

/* Each is a mori_nic_figure. */
static double total_of(const json_t *nic, enum mori_fact counter)
{
	return mori_fact_real(mori_fact(nic, NIC_COUNTERS), counter, -1);
}

static double rate_of(const json_t *nic, enum mori_fact counter)
{
	return mori_fact_real(mori_fact(nic, NIC_WATCH), counter, -1);
}

static double own_fact(const json_t *nic, enum mori_fact fact)
{
	return mori_fact_real(nic, fact, -1);
}

/* While watching, one error a second is worth judging, and so is any failure of the link. */
static bool is_above_noise(mori_nic_figure *figure, const struct counter *counter, bool errors,
			   double value)
{
	if (!errors || figure != rate_of)
		return value >= counter->floor;
	return counter->kind == FAILURE ? value > 0 : value >= 1;
}

static bool stands_out(const struct mori_case *c, mori_nic_figure *figure,
		       const struct counter *counter)
{
	double value = figure(c->nic, counter->key);
	double median = mori_median_of_others(c, figure, counter->key);

	/* A NIC that carries nearly all the traffic also has nearly all the counts. */
	if (counter->kind == RESENDS ||
	    figure(c->nic, COUNTER_TX_BYTES) >
		    OUTLIER_FACTOR * MAX(mori_median_of_others(c, figure, COUNTER_TX_BYTES), 0))
		return false;
	return median >= 0 && value > OUTLIER_FACTOR * median;
}

static bool is_many_for_the_traffic(const struct mori_case *c, mori_nic_figure *figure,
				    const struct counter *counter)
{
	double value = figure(c->nic, counter->key);
	double bytes = MAX(figure(c->nic, COUNTER_TX_BYTES), figure(c->nic, COUNTER_RX_BYTES));

	return counter->kind == FAILURE || value > TOLERATED_LOSS * bytes / PACKET_BYTES;
}

/* @figure is total_of or rate_of. Errors are bad in themselves; the rest only if uneven. */
static void judge_counters(struct mori_case *c, mori_nic_figure *figure,
			   const struct counter *counters, bool errors, const char *what)
{
	const char *period = figure != rate_of ? "since its driver was loaded" : "a second";
	MORI_AUTO_TEXT struct mori_text high = { 0 }, low = { 0 };
	bool any = false, cable = false;

	for (const struct counter *counter = counters; counter->key; counter++) {
		double value = figure(c->nic, counter->key);
		bool matters = is_above_noise(figure, counter, errors, value);
		int decimals = value < 1 ? 2 : 0;
		size_t before = high.length;

		any |= value >= 0;
		if (matters && stands_out(c, figure, counter))
			mori_text_item(&high, ", ", "%.*f %s (the other NICs %.0f)", decimals,
				       value, counter->noun,
				       mori_median_of_others(c, figure, counter->key));
		else if (matters && errors && is_many_for_the_traffic(c, figure, counter))
			mori_text_item(&high, ", ", "%.*f %s", decimals, value, counter->noun);
		else if (value > 0)
			mori_text_item(&low, ", ", "%.*f %s", decimals, value, counter->noun);
		cable |= high.length > before && counter->kind >= DAMAGE;
	}
	if (high.length)
		mori_warn(c, "it had %s %s", high.data, period);
	else if (low.length)
		mori_info(c, "it had %s %s", low.data, period);
	else if (any)
		mori_pass(c, "it counted no %s", what);
	else
		mori_unknown(c, "its %s are unknown: no such counter was read", what);
	if (cable) {
		mori_fix(c, CHECK_CABLE);
		mori_limit_causes(c, "nic.flaps,kernel.link," MORI_LINK_QUALITY_RULES);
	}
}

/* A software device loses packets whenever the CPU is busy, so its totals are not judged. */
static bool has_history(const struct mori_case *c)
{
	return !mori_fact_true(c->nic, NIC_SOFTWARE);
}

/* Without the flaps that mori setup made; -1 if unknown. */
static double downs_of(const json_t *nic, enum mori_fact counter)
{
	double downs = total_of(nic, counter);
	long flaps = mori_fact_count(mori_fact(nic, NIC_SETUP_FLAPS), FLAPS_COUNT);

	return downs < 0 ? -1 : MAX(downs - MAX(flaps, 0), 0);
}

static bool fell_with_all_others(const struct mori_case *c, double downs)
{
	int others = 0;

	mori_each_fabric_nic(nic, c->node) {
		if (downs_of(nic, COUNTER_LINK_DOWNS) <= downs - EXTRA_FLAPS)
			return false;
		others += nic != c->nic;
	}
	return others;
}

static void link_is_steady(struct mori_case *c)
{
	double downs = downs_of(c->nic, COUNTER_LINK_DOWNS);
	double median = mori_median_of_others(c, downs_of, COUNTER_LINK_DOWNS);

	if (!has_history(c) || !mori_known(c, mori_fact_stored(c->nic, NIC_COUNTERS),
					   COUNTER_LINK_DOWNS, "how often its link fell"))
		return;
	if ((median >= 0 && downs >= median + EXTRA_FLAPS) ||
	    (downs >= MANY_FLAPS && !fell_with_all_others(c, downs))) {
		mori_warn(c, "its link went down %.0f times since its driver was loaded%s", downs,
			  mori_fact(c->nic, NIC_SETUP_FLAPS) ? ", apart from mori setup's flaps"
							     : "");
	} else if (downs >= MANY_FLAPS) {
		mori_find(
			c, downs >= MANY_SHARED_FLAPS ? MORI_WARN : MORI_INFO,
			"its link went down %.0f times since its driver was loaded, and the other NICs' as often",
			downs);
		mori_fix(
			c,
			"look for what they share: restarts of the switch, or a service that keeps changing their QoS or MTU");
	} else {
		mori_pass(c, "its link has been steady");
	}
}

static void errors_are_few(struct mori_case *c)
{
	if (has_history(c))
		judge_counters(c, total_of, error_counters, true, "errors");
}

static void counters_count(struct mori_case *c)
{
	MORI_AUTO_TEXT struct mori_text stopped = { 0 };

	if (!has_history(c))
		return;
	if (!mori_fact_true(c->nic, NIC_INFINIBAND)) {
		if (mori_fact(mori_fact(c->nic, NIC_COUNTERS), COUNTER_CRC_ERRORS))
			mori_pass(c, "its CRC errors are counted");
		else
			mori_unknown(c, "its CRC errors are unknown: no such counter was read");
		return;
	}
	if (!mori_known(c, mori_fact_stored(c->nic, NIC_COUNTERS), COUNTER_LINK_RECOVERIES,
			"the state of its error counters"))
		return;
	mori_json_join(&stopped, ", ", mori_fact(c->nic, NIC_SATURATED));
	if (stopped.length) {
		mori_warn(c,
			  "so many errors were counted that these have stopped at their limit: %s",
			  stopped.data);
		mori_fix(
			c,
			"reset them with 'sudo perfquery -R -C %s -P %ld'; if they rise again, " CHECK_CABLE,
			mori_shell_word(c, c->device), mori_fact_int(c->nic, NIC_PORT, 1));
	} else {
		mori_pass(c, "none of its error counters has stopped at its limit");
	}
}

static void pauses_are_even(struct mori_case *c)
{
	static const struct counter counters[] = {
		{ COUNTER_PAUSE_RECEIVED, "pause frames received", 100000 },
		{ COUNTER_PAUSE_SENT, "pause frames sent", 100000 },
		{ 0 },
	};

	if (has_history(c) && !mori_fact_true(c->nic, NIC_INFINIBAND))
		judge_counters(c, total_of, counters, false, "pause frames");
}

static void congestion_is_even(struct mori_case *c)
{
	static const struct counter counters[] = {
		{ COUNTER_CNP_RECEIVED, "CNPs received", 100000 },
		{ COUNTER_CNP_SENT, "CNPs sent", 100000 },
		{ COUNTER_ECN_MARKS, "ECN marks", 100000 },
		{ 0 },
	};

	if (has_history(c) && !mori_fact_true(c->nic, NIC_INFINIBAND))
		judge_counters(c, total_of, counters, false, "congestion notices");
}

/* A job may use only a few of the NICs, and the idle ones must not hide a slow one among them. */
static double rate_if_busy(const json_t *nic, enum mori_fact counter)
{
	return rate_of(nic, counter) >= BUSY_BYTES_PER_SECOND ? rate_of(nic, counter) : -1;
}

static bool lags(struct mori_case *c, enum mori_fact key, const char *verb)
{
	double own = rate_of(c->nic, key);
	double median = mori_median_of_others(
		c, own >= BUSY_BYTES_PER_SECOND ? rate_if_busy : rate_of, key);
	/* A slower port is expected to carry less. */
	double share = MIN(mori_fact_real(c->nic, NIC_GBPS, 1) /
				   MAX(mori_median_of_others(c, own_fact, NIC_GBPS), 1),
			   1);

	if (median < BUSY_BYTES_PER_SECOND || own >= SLOW_SHARE * share * median)
		return false;
	mori_warn(c, "it %s %.3g Gb/s, and the other NICs %.3g", verb, own * 8e-9, median * 8e-9);
	return true;
}

/* A flap stops the traffic and damages frames, so such a watch is not judged. */
static bool was_watched(struct mori_case *c)
{
	if (!mori_fact_true(c->nic, NIC_WATCH_FLAPPED))
		return mori_fact(c->nic, NIC_WATCH);
	mori_unknown(c, "mori setup flapped its link while it was watched");
	mori_fix(c, "watch again once setup has ended");
	return false;
}

static void throughput_is_even(struct mori_case *c)
{
	double sent = rate_of(c->nic, COUNTER_TX_BYTES);
	double received = rate_of(c->nic, COUNTER_RX_BYTES);

	if (!was_watched(c) ||
	    !mori_known(c, mori_fact_stored(c->nic, NIC_WATCH), COUNTER_TX_BYTES,
			"its throughput") ||
	    !mori_known(c, mori_fact_stored(c->nic, NIC_WATCH), COUNTER_RX_BYTES, "its throughput"))
		return;
	if (lags(c, COUNTER_TX_BYTES, "sent") || lags(c, COUNTER_RX_BYTES, "received"))
		return;
	if (MAX(sent, received) < BUSY_BYTES_PER_SECOND)
		mori_skip(c, "it was idle while it was watched");
	else
		mori_pass(c, "it did not lag behind the other NICs");
}

static void no_errors_now(struct mori_case *c)
{
	if (!was_watched(c))
		return;
	judge_counters(c, rate_of, error_counters, true, "errors");
	if (json_array_size(mori_fact(c->nic, NIC_SATURATED)))
		mori_unknown(c, "a counter that has stopped at its limit shows no new errors");
	if (rate_of(c->nic, COUNTER_LINK_DOWNS) > 0) {
		mori_warn(c, "its link went down while it was watched");
		mori_fix(c, CHECK_CABLE);
		mori_limit_causes(c, "nic.flaps,kernel.link," MORI_LINK_QUALITY_RULES);
	}
}

static void congestion_is_even_now(struct mori_case *c)
{
	static const struct counter counters[] = {
		{ COUNTER_PAUSE_RECEIVED, "pause frames received", 100 },
		{ COUNTER_PAUSE_SENT, "pause frames sent", 100 },
		{ COUNTER_CNP_RECEIVED, "CNPs received", 100 },
		{ COUNTER_CNP_SENT, "CNPs sent", 100 },
		{ 0 },
	};

	if (mori_fact(c->nic, NIC_WATCH) && has_history(c) &&
	    !mori_fact_true(c->nic, NIC_INFINIBAND))
		judge_counters(c, rate_of, counters, false, "pauses and congestion notices");
}

#define SEE_IF_IT_GOES_ON "see whether it goes on, during a job: mori diagnose --watch 10"

const struct mori_rule mori_counter_rules[] = {
	{ "nic.flaps", MORI_PER_NIC, link_is_steady,
	  "each flap stalls or ends the jobs on a rail, and can move its GIDs", CHECK_CABLE,
	  "kernel.link,kernel.nic_firmware,nic.light,nic.module_heat" },
	{ "nic.errors", MORI_PER_NIC, errors_are_few,
	  "one NIC that loses packets looks like random timeouts in the job",
	  SEE_IF_IT_GOES_ON "; if so, check that the switches have PFC on the job's priority",
	  "nic.flaps,kernel.link,qos" },
	{ "nic.counters", MORI_PER_NIC, counters_count,
	  "a counter that cannot be read, or has stopped at its limit, hides a bad cable", NULL,
	  "nic.errors,nic.flaps" },
	{ "nic.pauses", MORI_PER_NIC, pauses_are_even,
	  "a NIC that sends pauses cannot drain into the host; one that gets them has a congested path",
	  SEE_IF_IT_GOES_ON, "pcie.link" },
	{ "nic.congestion", MORI_PER_NIC, congestion_is_even,
	  "a rail with far more congestion than the others sets the pace of all",
	  SEE_IF_IT_GOES_ON },
	{ "nic.watch_throughput", MORI_PER_NIC, throughput_is_even,
	  "with --watch: a job spreads its traffic evenly, so a NIC that lags is slow or unused",
	  "if the job should use it, measure it once the job has ended: mori check PEER",
	  "nic.port,nic.rate,pcie.link,nic.watch_errors,nic.watch_congestion" },
	{ "nic.watch_errors", MORI_PER_NIC, no_errors_now,
	  "with --watch: a lossless fabric retransmits nothing",
	  "check that the switches have PFC on the job's priority, and the cables of its partners",
	  "qos" },
	{ "nic.watch_congestion", MORI_PER_NIC, congestion_is_even_now,
	  "with --watch: pauses and CNPs on one NIC mark the bottleneck",
	  "for pauses sent, check its PCIe path; for the rest, its switch port and the receivers",
	  "pcie.link" },
	{ 0 },
};
