/* A link's speed against its port's, and its FEC. */
#include "cli/rules/links.h"

#include <math.h>

#include "cli/analysis/fec.h"
#include "cli/model/card.h"

#define NOTABLE_ERROR_RATE 1e-6
#define FEW_BLOCKS 10
#define PAM4_LANE_GBPS 50

#define OR_EXPECT "; if it is meant to run so, put EXPECT_GBPS=%g in the profile"
#define WATCH_LONGER "mori diagnose --watch 10"

json_t *mori_links_known(struct mori_case *c, const char *what)
{
	if (mori_fact_true(c->nic, NIC_SOFTWARE) || !mori_known(c, c->nic, NIC_LINKS, what))
		return NULL;
	return mori_fact(c->nic, NIC_LINKS);
}

static bool is_active(const struct mori_case *c)
{
	return mori_fact_is(c->nic, NIC_STATE, "ACTIVE") && !mori_fact_true(c->nic, NIC_SOFTWARE);
}

bool mori_link_is_active(const struct mori_case *c, const json_t *link)
{
	mori_each_fact(down, c->nic, NIC_PORTS_DOWN)
		if (mori_fact_is(link, LINK_NETDEV, json_string_value(down)))
			return false;
	return is_active(c);
}

static bool is_bond(const json_t *nic)
{
	return json_array_size(mori_fact(nic, NIC_LINKS)) > 1;
}

const char *mori_link_label(struct mori_case *c, const json_t *link)
{
	if (!is_bond(c->nic))
		return "";
	json_array_append_new(c->words,
			      json_sprintf("%s: ", mori_fact_text(link, LINK_NETDEV, "?")));
	return mori_json_text(json_array_get(c->words, json_array_size(c->words) - 1), "", "");
}

static const char *netdev_word(struct mori_case *c, const json_t *link)
{
	return mori_shell_word(c, mori_fact_text(link, LINK_NETDEV, "INTERFACE"));
}

static double speed_of(const json_t *nic, const json_t *link)
{
	return is_bond(nic) ? mori_fact_real(link, LINK_GBPS, -1)
			    : mori_fact_real(nic, NIC_GBPS, -1);
}

/* A site that states its rate has that judged instead. */
static bool top_speed_matters(const struct mori_case *c)
{
	return is_active(c) && !mori_fact(c->run->facts, RUN_EXPECT_GBPS);
}

static bool knows_top_speeds(const struct mori_case *c)
{
	mori_each_fact(link, c->nic, NIC_LINKS)
		if (mori_link_is_active(c, link) && !mori_fact(link, LINK_TOP_GBPS))
			return false;
	return json_array_size(mori_fact(c->nic, NIC_LINKS));
}

static bool card_has_idle_port(const struct mori_case *c)
{
	mori_each_fact(other, c->node, NODE_NICS)
		if (mori_nic_shares_card(c->nic, other) &&
		    !mori_fact_is(other, NIC_STATE, "ACTIVE"))
			return true;
	return false;
}

/* Both ports of a card may be able to do what the card can carry only once, if both are in use. */
static bool fills_its_model(const struct mori_case *c)
{
	return mori_fact_real(c->nic, NIC_GBPS, -1) >=
		       mori_fact_real(c->nic, NIC_MODEL_GBPS, INFINITY) &&
	       !card_has_idle_port(c);
}

/* Half the top speed is a common design, where a module or a switch says so. Less is not. */
static void judge_link_speed(struct mori_case *c, const json_t *link)
{
	double gbps = speed_of(c->nic, link), top = mori_fact_real(link, LINK_TOP_GBPS, -1);
	double whole = mori_fact_real(c->nic, NIC_GBPS, -1);
	const char *label = mori_link_label(c, link), *limiter = NULL;

	if (gbps <= 0 || gbps >= top)
		return;
	if (mori_fact_real(mori_fact(link, LINK_MODULE), MODULE_GBPS, INFINITY) <= gbps)
		limiter = "its module carries";
	else if (mori_fact_real(link, LINK_PARTNER_GBPS, INFINITY) <= gbps)
		limiter = "its link partner offers";
	if (limiter) {
		mori_find(c, 2 * gbps >= top ? MORI_INFO : MORI_WARN,
			  "%sthe link runs at %g Gb/s, which is all that %s; the port can do %g",
			  label, gbps, limiter, top);
		mori_fix(c, "give it a module and a switch port for %g Gb/s" OR_EXPECT, top, whole);
	} else if (mori_fact_real(link, LINK_ADVERTISED_GBPS, INFINITY) <= gbps) {
		mori_warn(
			c,
			"%sthe link runs at %g Gb/s, which is all that the port advertises; it can do %g",
			label, gbps, top);
		mori_fix(c, "sudo ethtool -s %s autoneg on speed %.0f duplex full" OR_EXPECT,
			 netdev_word(c, link), top * 1000, whole);
	} else {
		mori_warn(c, "%sthe link runs at %g Gb/s, and the port can do %g", label, gbps,
			  top);
		mori_fix(
			c,
			"check the speed that is set on its switch port and on %s, and its cable and optic" OR_EXPECT,
			netdev_word(c, link), whole);
	}
}

void mori_judge_top_speed(struct mori_case *c)
{
	double gbps = mori_fact_real(c->nic, NIC_GBPS, -1);
	double model = mori_fact_real(c->nic, NIC_MODEL_GBPS, -1);

	if (!top_speed_matters(c) || fills_its_model(c))
		return;
	/* A split cable gives 2X. */
	if (mori_fact_int(c->nic, NIC_WIDTH, -1) == 1) {
		mori_warn(c, "the link runs at %g Gb/s, on one lane of four (1X)", gbps);
		mori_fix(
			c,
			"reseat or replace its cable, and check the width that its switch port allows" OR_EXPECT,
			gbps);
	} else if (knows_top_speeds(c)) {
		mori_each_fact(link, c->nic, NIC_LINKS)
			if (mori_link_is_active(c, link))
				judge_link_speed(c, link);
	} else if (gbps > 0 && 2 * gbps < model) {
		mori_warn(c, "the link runs at %g Gb/s, and its model is made for up to %g", gbps,
			  model);
		mori_fix(c, "check the speed of its switch port, and its cable and optic" OR_EXPECT,
			 gbps);
	}
}

/* nic.rate does the judging. This says when it had nothing to judge by. */
static void top_speed_is_known(struct mori_case *c)
{
	if (!top_speed_matters(c))
		return;
	if (fills_its_model(c) || knows_top_speeds(c)) {
		mori_pass(c, "its port's top speed is known");
		return;
	}
	mori_each(link, mori_links_known(c, "its port's top speed"))
		mori_known(c, link, LINK_TOP_GBPS, "its port's top speed");
	mori_fix(c, "state the links' rate in the profile, as EXPECT_GBPS");
}

static bool has_fec(const json_t *link)
{
	return mori_fact(link, LINK_FEC) && !mori_fact_is(link, LINK_FEC, "off");
}

static bool sibling_has_fec(const struct mori_case *c, double gbps)
{
	mori_each_fabric_nic(nic, c->node)
		mori_each_fact(link, nic, NIC_LINKS)
			if (has_fec(link) && speed_of(nic, link) == gbps)
				return true;
	return false;
}

static void judge_fec_mode(struct mori_case *c, const json_t *link)
{
	const char *mode = mori_fact_text(link, LINK_FEC, "?"), *label = mori_link_label(c, link);
	double gbps = speed_of(c->nic, link);
	/* No link has more than four lanes that are slower. */
	bool pam4 = gbps / MIN(MAX(mori_fact_real(link, LINK_LANES, 4), 1), 4) >= PAM4_LANE_GBPS;

	if (pam4 && !mori_list_has("RS,LLRS", mode))
		mori_warn(c, "%sits FEC is %s, and PAM4 lanes need RS", label, mode);
	else if (has_fec(link))
		mori_pass(c, "its FEC is %s", mode);
	else if (sibling_has_fec(c, gbps))
		mori_warn(c, "%sits FEC is off, and other links of its speed have it on", label);
	else
		mori_info(c, "its FEC is off, which only short cables and long-reach optics allow");
	if (mori_latest_status(c) == MORI_WARN)
		mori_fix(c,
			 "sudo ethtool --set-fec %s encoding rs, and the same on its switch port",
			 netdev_word(c, link));
}

static void fec_is_on(struct mori_case *c)
{
	mori_each(link, is_active(c) ? mori_links_known(c, "its FEC") : NULL)
		if (mori_link_is_active(c, link) && mori_known(c, link, LINK_FEC, "its FEC"))
			judge_fec_mode(c, link);
}

/* What FEC counted, and in how many seconds. Totals hold what happened as the link came up. */
struct fec_rise {
	double corrected, corrected_seconds, lost, lost_seconds;
	bool in_blocks, flapped;
};

static void add_rise(struct fec_rise *sum, const json_t *counts, double scale)
{
	double seconds = mori_fact_real(counts, COUNTER_FEC_CLOCK, -1) * scale / 1e6;
	double blocks = mori_fact_real(counts, COUNTER_FEC_CORRECTED_BLOCKS, -1);
	/* A corrected block had at least one wrong bit, and seldom more until the link is bad. */
	double bits = mori_fact_real(counts, COUNTER_FEC_CORRECTED_BITS, blocks);
	double lost = mori_fact_real(counts, COUNTER_FEC_UNCORRECTABLE, -1);

	if (seconds <= 0 || scale <= 0)
		return;
	if (mori_fact_real(counts, COUNTER_LINK_DOWNS, -1) > 0) {
		sum->flapped = true;
		return;
	}
	if (bits >= 0) {
		sum->corrected += bits * scale;
		sum->corrected_seconds += seconds;
		sum->in_blocks |= !mori_fact(counts, COUNTER_FEC_CORRECTED_BITS);
	}
	if (lost >= 0) {
		sum->lost += round(lost * scale);
		sum->lost_seconds += seconds;
	}
}

/* The rise during the timed probes, found through an index so that a fleet stays linear. */
static json_t *probed_rise(struct mori_case *c)
{
	const struct mori_mesh *mesh = &c->run->mesh;
	MORI_AUTO_FREE char *own = mori_format("%p %s", (void *)c->node, c->device);

	for (int i = json_object_size(c->memo) ? mesh->port_count : 0; i < mesh->port_count; i++) {
		MORI_AUTO_FREE char *key = NULL;

		mori_json_set_bool(c->memo, "indexed", true);
		if (!mori_fact(mesh->ports[i].counters, COUNTER_FEC_CLOCK))
			continue;
		key = mori_format("%p %s", (void *)mori_port_facts(c->run, i), mesh->ports[i].name);
		json_object_set(c->memo, key, mesh->ports[i].counters);
	}
	return json_object_get(c->memo, own);
}

static void judge_error_rate(struct mori_case *c, const struct fec_rise *rise)
{
	double line = mori_line_bits_per_second(c->nic), seconds = rise->corrected_seconds;
	double least, most;

	if (seconds <= 0 || line <= 0) {
		mori_unknown(c,
			     "its pre-FEC error rate is unknown: no corrected errors are counted");
		return;
	}
	least = rise->corrected / line / MAX(seconds, MORI_FEC_COUNT_SECONDS);
	most = rise->corrected / line / seconds;
	if (least >= MORI_HIGH_BIT_ERROR_RATE) {
		mori_warn(c, "its pre-FEC error rate is %s%.1e, and a good link stays below %.0e",
			  rise->in_blocks || most > least ? "at least " : "", least,
			  NOTABLE_ERROR_RATE);
	} else if (seconds < MORI_FEC_COUNT_SECONDS &&
		   (most >= MORI_HIGH_BIT_ERROR_RATE || !rise->corrected)) {
		mori_unknown(
			c, "its pre-FEC error rate is unknown: it was counted for under a second");
		mori_fix(c, WATCH_LONGER);
	} else if (least >= NOTABLE_ERROR_RATE) {
		mori_info(c, "its pre-FEC error rate is %.1e, which FEC still corrects with ease",
			  least);
	} else {
		mori_pass(c, "its pre-FEC error rate is low");
	}
}

static bool fec_is_off(const json_t *nic)
{
	mori_each_fact(link, nic, NIC_LINKS)
		if (!mori_fact_is(link, LINK_FEC, "off"))
			return false;
	return json_array_size(mori_fact(nic, NIC_LINKS));
}

/* The counts come from where the mode does, so what hid the mode hid them too. */
static void report_uncounted(struct mori_case *c)
{
	json_t *link = json_array_get(mori_fact(c->nic, NIC_LINKS), 0);
	const json_t *record = link ? link : c->nic;
	enum mori_fact fact = link ? LINK_FEC : NIC_LINKS;

	mori_unknown(c, "its FEC errors are unknown: %s",
		     mori_fact(record, fact) ? "no such counter was read"
					     : mori_fact_why(record, fact));
	mori_note_unread(c, record, fact);
}

static void fec_keeps_up(struct mori_case *c)
{
	struct fec_rise rise = { 0 };

	if (!is_active(c) || fec_is_off(c->nic))
		return;
	add_rise(&rise, mori_fact(c->nic, NIC_FEC_RISE), 1);
	add_rise(&rise, mori_fact(c->nic, NIC_WATCH),
		 mori_fact_real(c->nic, NIC_WATCH_SECONDS, -1));
	add_rise(&rise, probed_rise(c), 1);
	if (rise.corrected_seconds > 0 || rise.lost_seconds > 0) {
		judge_error_rate(c, &rise);
		if (rise.lost > 0)
			mori_find(
				c, rise.lost > FEW_BLOCKS ? MORI_FAIL : MORI_WARN,
				"FEC could not correct %.0f blocks in %.2g s, while the link stayed up",
				rise.lost, rise.lost_seconds);
		else if (rise.lost_seconds > 0)
			mori_pass(c, "no block was uncorrectable");
		else
			mori_unknown(c,
				     "its uncorrectable blocks are unknown: they are not counted");
	} else if (rise.flapped) {
		mori_unknown(c,
			     "its FEC errors are unknown: the link fell while they were counted");
		mori_fix(c, WATCH_LONGER);
	} else if (mori_fact(mori_fact(c->nic, NIC_COUNTERS), COUNTER_FEC_CLOCK)) {
		mori_unknown(c, "its FEC errors are unknown: they were read only once");
		mori_fix(c, WATCH_LONGER);
	} else {
		report_uncounted(c);
	}
}

const struct mori_rule mori_link_rules[] = {
	{ "nic.top_speed", MORI_PER_NIC, top_speed_is_known,
	  "without it, links that are all slow alike go unnoticed" },
	{ "nic.fec", MORI_PER_NIC, fec_is_on,
	  "without the right FEC, each wrong bit loses a packet",
	  "set RS FEC on it and on its switch port" },
	{ "nic.fec_errors", MORI_PER_NIC, fec_keeps_up,
	  "a link's corrected errors rise before it loses packets, and an uncorrectable block is lost data",
	  "clean and reseat, or replace, its cable and the optics at both ends",
	  "nic.fec,nic.light,nic.module_heat" },
	{ 0 },
};
