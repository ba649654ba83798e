/* What happened to each NIC and GPU during a soak, and when. */
#include <math.h>

#include "cli/model/soak.h"
#include "cli/rules/devices.h"
#include "cli/util/duration.h"

#define RAIL_SHARE 0.7
#define GPU_SHARE 0.8
/* Of the soak. A part takes minutes to heat up, so a few missed reads hide nothing. */
#define UNREAD_SHARE 0.1
#define PACKET_BITS (4096 * 8)
#define DAY 86400
#define GPU_RESET_WORDS "HW Exception"

#define CABLE "clean and reseat, or replace, its cable and optics"
#define SERVICE "take the node out of service, and run 'sudo mori diagnose' there"

enum topic {
	FLAPS,
	DATA,
	SPEED,
	HEAT,
	ERRORS
};

/* A count is only noted up to its tolerance: so many, plus a share of the packets sent. */
static const struct verdict {
	enum topic topic;
	enum mori_severity status;
	const char *fix;
	double tolerated, tolerated_share;
} verdicts[MORI_SOAK_KINDS] = {
	[MORI_SOAK_FLAPS] = { FLAPS, MORI_FAIL, CABLE },
	[MORI_SOAK_BROKE] = { FLAPS, MORI_FAIL,
			      "check the cables and optics of both NICs, and their switch ports' error counters and PFC" },
	[MORI_SOAK_WRONG] = { DATA, MORI_FAIL, SERVICE },
	[MORI_SOAK_FAILED] = { DATA, MORI_FAIL, SERVICE },
	[MORI_SOAK_SLOW] = { SPEED, MORI_WARN },
	[MORI_SOAK_LINK_SPEED] = { SPEED, MORI_FAIL, CABLE },
	[MORI_SOAK_XGMI] = { SPEED, MORI_FAIL,
			     "power-cycle the node; if it happens again, have the baseboard serviced" },
	[MORI_SOAK_HOT] = { HEAT, MORI_WARN },
	[MORI_SOAK_THROTTLED] = { HEAT, MORI_WARN },
	[MORI_SOAK_POWER_CAPPED] = { HEAT, MORI_INFO },
	[MORI_SOAK_DIM] = { ERRORS, MORI_WARN, CABLE },
	[MORI_SOAK_BIT_ERRORS] = { ERRORS, MORI_WARN, CABLE },
	/* IEEE 802.3 allows a link to lose 6.2e-11 of its frames. */
	[MORI_SOAK_LINK_ERRORS] = { ERRORS, MORI_FAIL, CABLE, 10, 1e-10 },
	[MORI_SOAK_FEC_BLOCKS] = { ERRORS, MORI_FAIL, CABLE, 10, 1e-10 },
	[MORI_SOAK_RECOVERIES] = { ERRORS, MORI_FAIL, CABLE },
	[MORI_SOAK_RETRANSMITS] = { ERRORS, MORI_WARN, NULL, 10, 1e-6 },
	[MORI_SOAK_DROPS] = { ERRORS, MORI_WARN, NULL, 10, 1e-6 },
	[MORI_SOAK_UNCORRECTABLE] = { ERRORS, MORI_FAIL, SERVICE },
	[MORI_SOAK_DEFERRED] = { ERRORS, MORI_WARN, SERVICE },
	[MORI_SOAK_CORRECTED] = { ERRORS, MORI_WARN,
				  "soak it again, and replace it if they keep coming", 100 },
	[MORI_SOAK_PCIE_REPLAYS] = { ERRORS, MORI_WARN,
				     "reseat it, and check its riser and retimer", 100 },
};

static void point_at(struct mori_case *c, const json_t *device)
{
	c->device = mori_fact_text(device, SOAKED_NAME, "?");
	c->nic = mori_node_nic(c->node, c->device);
	c->gpu = mori_fact_find(c->node, NODE_GPUS, DEVICE_PCI, c->device);
}

static char *describe_time(const struct mori_case *c, const json_t *event)
{
	double first = MIN(MAX(mori_fact_real(event, SEEN_FIRST, -1), 0), INT_MAX);
	double last = mori_fact_real(event, SEEN_LAST, -1);
	long clock = (MAX(mori_fact_int(c->node, SOAK_START, -1), 0) % DAY + (long)first) % DAY;
	char from[MORI_DURATION_SIZE], to[MORI_DURATION_SIZE];
	bool lasted = last >= first + 1;

	return mori_format("%safter %s (%02ld:%02ld:%02ld UTC)%s%s", lasted ? "first " : "",
			   mori_duration_text(first, from), clock / 3600, clock / 60 % 60,
			   clock % 60, lasted ? " and last after " : "",
			   lasted ? mori_duration_text(last, to) : "");
}

static json_t *partner_of(struct mori_case *c, const json_t *device)
{
	json_t *nodes = mori_json(c->memo, "nodes");

	if (!nodes) {
		nodes = mori_json_add_object(c->memo, "nodes");
		mori_each_node(node, c->run)
			json_object_set(nodes, mori_fact_text(node, NODE_NAME, "?"), node);
	}
	return mori_fact_find(
		json_object_get(nodes, mori_fact_text(device, SOAKED_PARTNER_NODE, "")),
		SOAK_DEVICES, SOAKED_NAME, mori_fact_text(device, SOAKED_PARTNER, ""));
}

/* A rail has two ends. If only the other end's link failed, this NIC merely felt it. */
static bool follows_partner(struct mori_case *c, const json_t *device, enum mori_soak_kind kind)
{
	static const enum mori_soak_kind own_faults[] = { MORI_SOAK_FLAPS, MORI_SOAK_LINK_SPEED };
	bool own = false, partners = false;

	if (kind != MORI_SOAK_BROKE && kind != MORI_SOAK_SLOW && kind != MORI_SOAK_RETRANSMITS)
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(own_faults); i++) {
		own |= !!mori_soak_event(device, own_faults[i]);
		partners |= !!mori_soak_event(partner_of(c, device), own_faults[i]);
	}
	return partners && !own;
}

/* A software device slows and resends whenever its CPU is late. */
static enum mori_severity weigh(const json_t *device, enum mori_soak_kind kind)
{
	const struct verdict *verdict = &verdicts[kind];
	double packets = MAX(mori_fact_real(device, SOAKED_RATE, -1), 0) * 1e9 / PACKET_BITS *
			 (double)mori_fact_count(device, SOAKED_INTERVALS);
	double excess = mori_fact_real(mori_soak_event(device, kind), SEEN_AMOUNT, INFINITY) -
			verdict->tolerated_share * packets;

	if (mori_fact_true(device, SOAKED_IS_SOFTWARE) && verdict->status == MORI_WARN)
		return MORI_INFO;
	if (!verdict->tolerated || excess > verdict->tolerated)
		return verdict->status;
	return verdict->status == MORI_FAIL && excess > 0 ? MORI_WARN : MORI_INFO;
}

static void report_event(struct mori_case *c, const json_t *device, enum mori_soak_kind kind)
{
	MORI_AUTO_FREE char *words = mori_soak_describe(device, kind);
	MORI_AUTO_FREE char *time = describe_time(c, mori_soak_event(device, kind));
	bool follows = follows_partner(c, device, kind);
	enum mori_severity status = follows ? MORI_INFO : weigh(device, kind);

	/* What healthy devices have is said without figures, so that a whole cluster shares a line.
	 */
	if (kind == MORI_SOAK_POWER_CAPPED)
		mori_info(c, "its power cap throttled it at times, which is normal under load");
	else if (weigh(device, kind) == MORI_INFO && verdicts[kind].tolerated &&
		 !mori_fact_true(device, SOAKED_IS_SOFTWARE))
		mori_info(c, "it counted no more %ss than a healthy device may",
			  mori_soak_kinds[kind].noun);
	else
		mori_find(c, status, "%s, %s%s", words, time,
			  follows ? "; its partner's link failed" : "");
	if (status >= MORI_WARN && verdicts[kind].fix)
		mori_fix(c, "%s", verdicts[kind].fix);
}

static bool stays_on(const json_t *node, const json_t *device)
{
	return mori_fact_is(device, SOAKED_PARTNER_NODE, mori_fact_text(node, NODE_NAME, "?"));
}

/* New text, which is the same for devices that should be as fast as each other. */
static char *kind_of(const json_t *node, const json_t *device)
{
	const char *name = mori_fact_text(device, SOAKED_NAME, "?");
	json_t *gpu = mori_fact_find(node, NODE_GPUS, DEVICE_PCI, name),
	       *nic = mori_node_nic(node, name);

	if (mori_fact_true(device, SOAKED_IS_GPU))
		return mori_format("GPU %s %s", mori_fact_text(gpu, DEVICE_MODEL, ""),
				   mori_fact_text(gpu, GPU_PARTITIONING, ""));
	return mori_format("NIC %s %g %d", mori_fact_text(nic, DEVICE_MODEL, ""),
			   mori_fact_real(nic, NIC_GBPS, -1), stays_on(node, device));
}

/* Over the whole run, since all rails or GPUs of one node can be slow together. */
static double best_rate(struct mori_case *c, const json_t *device)
{
	json_t *best = mori_json(c->memo, "best");
	MORI_AUTO_FREE char *own = kind_of(c->node, device);

	if (best)
		return json_real_value(json_object_get(best, own));
	best = mori_json_add_object(c->memo, "best");
	mori_each_node(node, c->run) {
		mori_each_fact(other, node, SOAK_DEVICES) {
			MORI_AUTO_FREE char *kind = kind_of(node, other);

			mori_json_set_real(best, kind,
					   MAX(json_real_value(json_object_get(best, kind)),
					       mori_fact_real(other, SOAKED_RATE, -1)));
		}
	}
	return json_real_value(json_object_get(best, own));
}

static void compare_with_siblings(struct mori_case *c, const json_t *device)
{
	bool gpu = mori_fact_true(device, SOAKED_IS_GPU);
	double rate = mori_fact_real(device, SOAKED_RATE, -1), best = best_rate(c, device);
	const char *unit = gpu ? "GB/s" : "Gb/s";

	if (mori_fact_true(device, SOAKED_IS_SOFTWARE))
		mori_info(c, "it sent %.3g Gb/s on average", rate);
	else if (rate >= (gpu ? GPU_SHARE : RAIL_SHARE) * best)
		mori_pass(c, "it kept its pace; the best of its kind averaged %.4g %s", best, unit);
	else if (!follows_partner(c, device, MORI_SOAK_SLOW))
		mori_warn(c, "under full load it averaged %.4g %s, and its best sibling %.4g %s",
			  rate, unit, best, unit);
}

/* Without an event, the topic passes only if the device was watched for it. */
static void report_quiet(struct mori_case *c, const json_t *device, enum topic topic)
{
	bool gpu = mori_fact_true(device, SOAKED_IS_GPU);
	bool loaded = mori_fact_count(device, SOAKED_INTERVALS) > 0;
	bool software = mori_fact_true(device, SOAKED_IS_SOFTWARE);
	long unread = mori_fact_count(device, SOAKED_NO_CELSIUS);

	if (topic == FLAPS && !gpu && loaded)
		mori_pass(c, "its traffic never broke%s",
			  mori_fact_true(device, SOAKED_COUNTED) ? ", and its link stayed up" : "");
	else if (topic == DATA && loaded)
		mori_pass(c, "the bytes that were compared were right");
	else if (topic == SPEED && loaded)
		compare_with_siblings(c, device);
	else if (topic == HEAT && mori_fact(device, SOAKED_CELSIUS) &&
		 (double)unread > UNREAD_SHARE * mori_fact_real(c->node, SOAK_SECONDS, -1))
		mori_unknown(c, "its temperature could not be read for %ld s of the soak", unread);
	else if (topic == HEAT && mori_fact(device, SOAKED_CELSIUS))
		mori_pass(c, "the %s stayed under its temperature limit", gpu ? "GPU" : "module");
	else if (topic == HEAT && !software)
		mori_unknown(c, "no temperature with a limit could be read during the soak");
	else if (topic == ERRORS && !software && stays_on(c->node, device) &&
		 mori_fact_is(device, SOAKED_PARTNER, c->device))
		mori_unknown(
			c, "it wrote to itself, so its cable carried no load; soak it with a peer");
	else if (topic == ERRORS && mori_fact_true(device, SOAKED_COUNTED))
		mori_pass(c, "it gained no errors");
	else if (topic == ERRORS && !mori_fact_true(c->run->facts, RUN_TCP))
		mori_unknown(c, "its error counts could not be read during the soak");
}

static void judge_topic(struct mori_case *c)
{
	enum topic topic = *(const enum topic *)c->rule->data;

	mori_each_fact(device, c->node, SOAK_DEVICES) {
		point_at(c, device);
		for (enum mori_soak_kind kind = 0; kind < MORI_SOAK_KINDS; kind++)
			if (verdicts[kind].topic == topic && mori_soak_event(device, kind))
				report_event(c, device, kind);
		report_quiet(c, device, topic);
	}
}

/* A reset aborts the node's agent too, so all that is left of it are ROCm's last words. */
static void data_is_right(struct mori_case *c)
{
	const char *lost = mori_fact_text(mori_fact_find(c->run->facts, RUN_PROBLEMS, PROBLEM_NODE,
							 mori_fact_text(c->node, NODE_NAME, "?")),
					  PROBLEM_MESSAGE, "");
	double seconds = mori_fact_real(c->node, SOAK_SECONDS, -1);
	const char *words = strstr(lost, GPU_RESET_WORDS);
	char time[MORI_DURATION_SIZE];

	if (words && seconds >= 0 && seconds < mori_fact_real(c->node, SOAK_WANTED, -1))
		mori_fail(c, "a GPU was reset after %s of load: %s",
			  mori_duration_text(seconds, time), words);
	judge_topic(c);
}

static void all_were_loaded(struct mori_case *c)
{
	double wanted = mori_fact_real(c->node, SOAK_WANTED, -1);
	double seconds = mori_fact_real(c->node, SOAK_SECONDS, -1);
	char ran[MORI_DURATION_SIZE], total[MORI_DURATION_SIZE];
	int loaded[2] = { 0 };

	if (!mori_fact_stored(c->node, NODE_SOAK))
		return;
	if (wanted < 0) {
		mori_unknown(c, "it was not soaked: %s",
			     mori_fact_text(c->node, SOAK_SKIPPED, "?"));
		return;
	}
	mori_each_fact(device, c->node, SOAK_DEVICES) {
		const char *idle = mori_fact_text(device, SOAKED_IDLE, NULL);

		point_at(c, device);
		if (mori_fact_count(device, SOAKED_INTERVALS) <= 0)
			mori_unknown(c, "it carried no load in the soak: %s",
				     idle ?: "no interval of it was verified");
		else if (idle && seconds >= wanted)
			mori_unknown(c, "its load ended early: %s", idle);
		else if (!mori_soak_event(device, MORI_SOAK_FAILED))
			loaded[mori_fact_true(device, SOAKED_IS_GPU)]++;
	}
	mori_case_at_nic(c, c->node, NULL);
	if (mori_fact(c->node, SOAK_NO_GPUS))
		mori_unknown(c, "its GPUs were not loaded: %s",
			     mori_fact_text(c->node, SOAK_NO_GPUS, "?"));
	if (seconds < wanted)
		mori_unknown(c, "the soak ended after %s of %s", mori_duration_text(seconds, ran),
			     mori_duration_text(wanted, total));
	else if (loaded[false] + loaded[true])
		mori_pass(c, "%d NIC%s and %d GPU%s were loaded for %s", loaded[false],
			  loaded[false] == 1 ? "" : "s", loaded[true], loaded[true] == 1 ? "" : "s",
			  mori_duration_text(wanted, total));
	else
		mori_unknown(c, "nothing on it was loaded to the end");
}

#define TOPIC(name) .data = (&(const enum topic){ name })

const struct mori_rule mori_soak_rules[] = {
	{ "soak.load", MORI_PER_NODE, all_were_loaded,
	  "a device that got no load, or not for long enough, has proved nothing",
	  .required = true },
	{ "soak.flaps", MORI_PER_NODE, judge_topic,
	  "a link that falls once an hour ends every job that runs for longer", CABLE,
	  TOPIC(FLAPS) },
	{ "soak.data", MORI_PER_NODE, data_is_right,
	  "bytes that change under load corrupt a job without an error", SERVICE, TOPIC(DATA) },
	{ "soak.heat", MORI_PER_NODE, judge_topic,
	  "a part that overheats slows down, and then fails",
	  "check the node's fans, its airflow and the inlet temperature; if its neighbours stay cool, have it serviced",
	  TOPIC(HEAT) },
	{ "soak.errors", MORI_PER_NODE, judge_topic,
	  "errors that come only under load come in every job",
	  "check its switch port's error counters, and that PFC and ECN are on along its rail",
	  "soak.flaps", TOPIC(ERRORS) },
	{ "soak.speed", MORI_PER_NODE, judge_topic,
	  "a job runs at the pace of its slowest rail or GPU, also when that slows only after a while",
	  "look for what else happened at that time: heat, errors, another job, or congestion in the switches",
	  "soak.flaps,soak.heat,soak.errors", TOPIC(SPEED) },
	{ 0 },
};
