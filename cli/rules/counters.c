/* What the NICs have counted: since their drivers were loaded, and during --watch. */
#include <stdlib.h>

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
	const char *key, *noun;
	double floor; /* below this it is noise, whatever the other NICs have */
	enum {
		LOSS,
		RESENDS, /* one lost packet can cost thousands, so only their share of the traffic
			    tells */
		DAMAGE,	 /* on the NIC's own link, so no setting explains it */
		FAILURE, /* of that link itself, which no amount of traffic excuses */
	} kind;
};

static const struct counter error_counters[] = {
	{ "retransmits", "retransmissions", 1000 },
	{ "resent_packets", "resent packets", 1000, RESENDS },
	{ "out_of_sequence", "packets out of sequence", 1000 },
	{ "retries_exhausted", "transfers that ran out of retries", 100 },
	{ "link_errors", "damaged frames", 100, DAMAGE },
	{ "link_recoveries", "link error recoveries", 10, FAILURE },
	{ "integrity_errors", "link integrity errors", 1, FAILURE },
	{ "drops", "dropped frames", 1000 },
	{ 0 },
};

static double value_of(const json_t *nic, const char *group, const char *key)
{
	return mori_json_real(mori_json(nic, group), key, -1);
}

static double usual_value(const struct mori_case *c, const char *group, const char *key)
{
	char *path = mori_format("%s.%s", group, key);
	double median = mori_median_of_others(c, path);

	free(path);
	return median;
}

/* While watching, one error a second is worth judging, and so is any failure of the link. */
static bool is_above_noise(const char *group, const struct counter *counter, bool errors,
			   double value)
{
	if (!errors || strcmp(group, "watch"))
		return value >= counter->floor;
	return counter->kind == FAILURE ? value > 0 : value >= 1;
}

static bool stands_out(const struct mori_case *c, const char *group, const struct counter *counter)
{
	double value = value_of(c->nic, group, counter->key);
	double usual = usual_value(c, group, counter->key);

	/* The only NIC in use is the only one with anything to count. */
	if (counter->kind == RESENDS ||
	    value_of(c->nic, group, "tx_bytes") >
		    OUTLIER_FACTOR * MAX(usual_value(c, group, "tx_bytes"), 0))
		return false;
	return usual >= 0 && value > OUTLIER_FACTOR * usual;
}

static bool is_many_for_the_traffic(const struct mori_case *c, const char *group,
				    const struct counter *counter)
{
	double value = value_of(c->nic, group, counter->key);
	double bytes =
		MAX(value_of(c->nic, group, "tx_bytes"), value_of(c->nic, group, "rx_bytes"));

	return counter->kind == FAILURE || value > TOLERATED_LOSS * bytes / PACKET_BYTES;
}

/* @group is "counters" or "watch". Errors are bad in themselves; the rest only if uneven. */
static void judge_counters(struct mori_case *c, const char *group, const struct counter *counters,
			   bool errors, const char *what)
{
	const char *period = strcmp(group, "watch") ? "since its driver was loaded" : "a second";
	struct mori_text high = { 0 }, low = { 0 };
	bool any = false, cable = false;

	for (const struct counter *counter = counters; counter->key; counter++) {
		double value = value_of(c->nic, group, counter->key);
		bool matters = is_above_noise(group, counter, errors, value);
		int decimals = value < 1 ? 2 : 0;
		size_t before = high.length;

		any |= value >= 0;
		if (matters && stands_out(c, group, counter))
			mori_text_item(&high, ", ", "%.*f %s (the other NICs %.0f)", decimals,
				       value, counter->noun, usual_value(c, group, counter->key));
		else if (matters && errors && is_many_for_the_traffic(c, group, counter))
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
		mori_unknown(c, "its %s are unknown: no such counter could be read", what);
	if (cable) {
		mori_fix(c, CHECK_CABLE);
		mori_limit_causes(c, "nic.flaps,kernel.link");
	}
	mori_text_free(&high);
	mori_text_free(&low);
}

/* A software device loses packets whenever the CPU is busy, so its past says nothing. */
static bool has_history(const struct mori_case *c)
{
	return !mori_json_true(c->nic, "software");
}

/* Without the flaps that mori setup made; -1 if unknown. */
static double downs_of(const json_t *nic)
{
	double downs = value_of(nic, "counters", "link_downs");

	return downs < 0 ? -1 : MAX(downs - MAX(value_of(nic, "setup_flaps", "count"), 0), 0);
}

static double usual_downs(const struct mori_case *c)
{
	double *values = mori_alloc(json_array_size(mori_json(c->node, "nics")), sizeof(*values));
	size_t count = 0;
	double median;

	mori_each_fabric_nic(nic, c->node)
		if (nic != c->nic && downs_of(nic) >= 0)
			values[count++] = downs_of(nic);
	median = count ? mori_median(values, count) : -1;
	free(values);
	return median;
}

static bool fell_with_all_others(const struct mori_case *c, double downs)
{
	int others = 0;

	mori_each_fabric_nic(nic, c->node) {
		if (downs_of(nic) <= downs - EXTRA_FLAPS)
			return false;
		others += nic != c->nic;
	}
	return others;
}

static void link_is_steady(struct mori_case *c)
{
	double downs = downs_of(c->nic), usual = usual_downs(c);

	if (!has_history(c) ||
	    !mori_known(c, c->nic, "counters.link_downs", "how often its link fell"))
		return;
	if ((usual >= 0 && downs >= usual + EXTRA_FLAPS) ||
	    (downs >= MANY_FLAPS && !fell_with_all_others(c, downs))) {
		mori_warn(c, "its link went down %.0f times since its driver was loaded%s", downs,
			  mori_json(c->nic, "setup_flaps") ? ", apart from mori setup's flaps"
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
		judge_counters(c, "counters", error_counters, true, "errors");
}

static void counters_count(struct mori_case *c)
{
	struct mori_text stopped = { 0 };

	if (!has_history(c))
		return;
	if (!mori_json_true(c->nic, "infiniband")) {
		if (mori_json(c->nic, "counters.crc_errors"))
			mori_pass(c, "its CRC errors are counted");
		else
			mori_unknown(c, "its CRC errors are unknown: no such counter was read");
		return;
	}
	if (!mori_known(c, c->nic, "counters.link_recoveries", "the state of its error counters"))
		return;
	mori_json_join(&stopped, ", ", mori_json(c->nic, "saturated_counters"));
	if (stopped.length) {
		mori_warn(c,
			  "so many errors were counted that these have stopped at their limit: %s",
			  stopped.data);
		mori_fix(
			c,
			"reset them with 'sudo perfquery -R -C %s -P %ld'; if they rise again, " CHECK_CABLE,
			mori_shell_word(c, c->device), mori_json_int(c->nic, "port", 1));
	} else {
		mori_pass(c, "none of its error counters has stopped at its limit");
	}
	mori_text_free(&stopped);
}

static void pauses_are_even(struct mori_case *c)
{
	static const struct counter counters[] = {
		{ "pause_received", "pause frames received", 100000 },
		{ "pause_sent", "pause frames sent", 100000 },
		{ 0 },
	};

	if (has_history(c) && !mori_json_true(c->nic, "infiniband"))
		judge_counters(c, "counters", counters, false, "pause frames");
}

static void congestion_is_even(struct mori_case *c)
{
	static const struct counter counters[] = {
		{ "cnp_received", "CNPs received", 100000 },
		{ "cnp_sent", "CNPs sent", 100000 },
		{ "ecn_marks", "ECN marks", 100000 },
		{ 0 },
	};

	if (has_history(c) && !mori_json_true(c->nic, "infiniband"))
		judge_counters(c, "counters", counters, false, "congestion notices");
}

/* A job may use only a few of the NICs, and the idle ones must not hide a slow one among them. */
static double median_of_busy_others(const struct mori_case *c, const char *key)
{
	double *values = mori_alloc(json_array_size(mori_json(c->node, "nics")), sizeof(*values));
	size_t count = 0;
	double median;

	mori_each_fabric_nic(nic, c->node)
		if (nic != c->nic && value_of(nic, "watch", key) >= BUSY_BYTES_PER_SECOND)
			values[count++] = value_of(nic, "watch", key);
	median = count ? mori_median(values, count) : -1;
	free(values);
	return median;
}

static bool lags(struct mori_case *c, const char *key, const char *verb)
{
	double own = value_of(c->nic, "watch", key);
	double usual = own >= BUSY_BYTES_PER_SECOND ? median_of_busy_others(c, key)
						    : usual_value(c, "watch", key);
	/* A slower port is expected to carry less. */
	double share = MIN(
		mori_json_real(c->nic, "gbps", 1) / MAX(mori_median_of_others(c, "gbps"), 1), 1);

	if (usual < BUSY_BYTES_PER_SECOND || own >= SLOW_SHARE * share * usual)
		return false;
	mori_warn(c, "it %s %.3g Gb/s, and the other NICs %.3g", verb, own * 8e-9, usual * 8e-9);
	return true;
}

/* A flap stops the traffic and damages frames, so such a watch says nothing of the NIC. */
static bool was_watched(struct mori_case *c)
{
	if (!mori_json_true(c->nic, "watch.flapped_by_setup"))
		return mori_json(c->nic, "watch");
	mori_unknown(c, "mori setup flapped its link while it was watched");
	mori_fix(c, "watch again once setup has ended");
	return false;
}

static void throughput_is_even(struct mori_case *c)
{
	double sent = value_of(c->nic, "watch", "tx_bytes");
	double received = value_of(c->nic, "watch", "rx_bytes");

	if (!was_watched(c) || !mori_known(c, c->nic, "watch.tx_bytes", "its throughput") ||
	    !mori_known(c, c->nic, "watch.rx_bytes", "its throughput"))
		return;
	if (lags(c, "tx_bytes", "sent") || lags(c, "rx_bytes", "received"))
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
	judge_counters(c, "watch", error_counters, true, "errors");
	if (json_array_size(mori_json(c->nic, "saturated_counters")))
		mori_unknown(c, "a counter that has stopped at its limit shows no new errors");
	if (value_of(c->nic, "watch", "link_downs") > 0) {
		mori_warn(c, "its link went down while it was watched");
		mori_fix(c, CHECK_CABLE);
		mori_limit_causes(c, "nic.flaps,kernel.link");
	}
}

static void congestion_is_even_now(struct mori_case *c)
{
	static const struct counter counters[] = {
		{ "pause_received", "pause frames received", 100 },
		{ "pause_sent", "pause frames sent", 100 },
		{ "cnp_received", "CNPs received", 100 },
		{ "cnp_sent", "CNPs sent", 100 },
		{ 0 },
	};

	if (mori_json(c->nic, "watch") && has_history(c) && !mori_json_true(c->nic, "infiniband"))
		judge_counters(c, "watch", counters, false, "pauses and congestion notices");
}

#define SEE_IF_IT_GOES_ON "see whether it goes on, during a job: mori diagnose --watch 10"

const struct mori_rule mori_counter_rules[] = {
	{ "nic.flaps", MORI_PER_NIC, link_is_steady,
	  "each flap stalls or ends the jobs on a rail, and can move its GIDs", CHECK_CABLE,
	  "kernel.link,kernel.nic_firmware" },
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
