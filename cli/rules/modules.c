/* A module's light and temperature, against its own limits. */
#include <math.h>

#include "cli/rules/links.h"
#include "vendors/module.h"

/* No link works on so little light, so such a lane of a link that is up is not in use. */
#define DARK_DBM (-30)
#define DARK_BELOW_ALARM_DB 10

static const struct {
	enum mori_fact fact;
	const char *words;
	int sign;
	bool is_alarm;
} limits[] = {
	{ MONITOR_HIGH_ALARM, "above its alarm limit", 1, true },
	{ MONITOR_LOW_ALARM, "below its alarm limit", -1, true },
	{ MONITOR_HIGH_WARNING, "above its warning limit", 1 },
	{ MONITOR_LOW_WARNING, "below its warning limit", -1 },
};

static double value_of(const json_t *monitor, int lane)
{
	json_t *value = json_array_get(mori_fact(monitor, MONITOR_VALUES), lane);

	return json_is_number(value) ? json_number_value(value) : NAN;
}

/* The index of the most serious limit that @value is beyond, or -1. */
static int crossed_limit(const json_t *monitor, double value)
{
	for (size_t i = 0; i < ARRAY_SIZE(limits); i++)
		if (limits[i].sign * (value - mori_fact_real(monitor, limits[i].fact, NAN)) > 0)
			return (int)i;
	return -1;
}

static bool has_limits(const json_t *monitor)
{
	return mori_fact(monitor, MONITOR_HIGH_ALARM) || mori_fact(monitor, MONITOR_HIGH_WARNING);
}

static unsigned int lit_lanes(const json_t *monitor)
{
	double dark = MAX(DARK_DBM, mori_fact_real(monitor, MONITOR_LOW_ALARM, -INFINITY) -
					    DARK_BELOW_ALARM_DB);
	unsigned int lit = 0;

	for (int lane = 0; lane < MORI_MODULE_LANES; lane++)
		lit |= (value_of(monitor, lane) > dark) << lane;
	return lit;
}

/* A link takes an aligned block of 1, 2, 4 or 8 lanes, so a gap among lit lanes is a fault. */
static unsigned int block_around(unsigned int lanes)
{
	for (int size = 1; lanes && size <= MORI_MODULE_LANES; size *= 2) {
		unsigned int block = ((1u << size) - 1) << (__builtin_ctz(lanes) / size * size);

		if (!(lanes & ~block))
			return block;
	}
	return 0;
}

struct direction {
	enum mori_fact fact;
	const char *verb, *what, *if_low;
};

static const struct direction receiving = {
	MODULE_RX_POWER, "receives", "the light that it receives",
	"clean and reseat its fibre at both ends; if that does not help, replace the fibre, and then the switch's optic"
};
static const struct direction sending = { MODULE_TX_POWER, "sends", "the light that it sends",
					  "replace its optic" };

static void judge_lanes(struct mori_case *c, const json_t *link, const struct direction *direction,
			unsigned int lanes)
{
	json_t *monitor = mori_fact(mori_fact(link, LINK_MODULE), direction->fact);

	if (!has_limits(monitor))
		mori_unknown(c,
			     "its light levels are not judged: the module's limits were not read");
	for (int lane = 0; lane < MORI_MODULE_LANES; lane++) {
		double dbm = value_of(monitor, lane);
		int crossed = lanes >> lane & 1 ? crossed_limit(monitor, dbm) : -1;

		if (crossed < 0)
			continue;
		mori_find(c, limits[crossed].is_alarm ? MORI_FAIL : MORI_WARN,
			  "%slane %d %s %.1f dBm, %s of %.1f", mori_link_label(c, link), lane + 1,
			  direction->verb, dbm, limits[crossed].words,
			  mori_fact_real(monitor, limits[crossed].fact, NAN));
		if (limits[crossed].sign > 0 && direction == &receiving)
			mori_fix(
				c,
				"check that the optics at both ends are of one type, and made for so short a fibre");
		else
			mori_fix(c, "%s", direction->if_low);
	}
}

/* Its own laser may be off because it is down, but what arrives tells where the fault is. */
static void judge_link_that_is_down(struct mori_case *c, const json_t *link, const json_t *received)
{
	if (!has_limits(received) || lit_lanes(received))
		return;
	mori_warn(c, "%sno light arrives", mori_link_label(c, link));
	mori_fix(c,
		 "check that its fibre is plugged in at both ends, and that its switch port is on");
}

static void judge_light(struct mori_case *c, const json_t *link, const json_t *module)
{
	unsigned int received = lit_lanes(mori_fact(module, MODULE_RX_POWER));
	unsigned int sent = lit_lanes(mori_fact(module, MODULE_TX_POWER));
	/* Either end may leave the lasers of its unused lanes on. */
	unsigned int lanes = block_around(received & sent ?: received ?: sent);

	if (sent)
		judge_lanes(c, link, &sending, lanes);
	if (!mori_known(c, module, MODULE_RX_POWER, receiving.what))
		return;
	if (!received) {
		mori_unknown(c, "%s is unknown: the module reports none, though its link is up",
			     receiving.what);
		return;
	}
	judge_lanes(c, link, &receiving, lanes);
	mori_pass(c, "the light that it receives%s is within its module's limits",
		  sent ? " and sends" : "");
}

static void light_is_within_limits(struct mori_case *c)
{
	mori_each(link, mori_links_known(c, "its module")) {
		json_t *module = mori_fact(link, LINK_MODULE);

		if (!mori_link_is_active(c, link))
			judge_link_that_is_down(c, link, mori_fact(module, MODULE_RX_POWER));
		else if (mori_fact_is(module, MODULE_MEDIUM, "copper"))
			mori_skip(c, "a copper cable has no light levels");
		else if (mori_known(c, link, LINK_MODULE, "its module"))
			judge_light(c, link, module);
	}
}

static void judge_temperature(struct mori_case *c, const json_t *link, const json_t *monitor)
{
	double celsius = value_of(monitor, 0);
	int crossed = crossed_limit(monitor, celsius);

	if (crossed >= 0) {
		mori_find(c, limits[crossed].is_alarm ? MORI_FAIL : MORI_WARN,
			  "%sits module is at %.1f C, %s of %.0f", mori_link_label(c, link),
			  celsius, limits[crossed].words,
			  mori_fact_real(monitor, limits[crossed].fact, NAN));
		if (limits[crossed].sign < 0)
			mori_fix(c, "if the room is not that cold, replace the module");
	} else if (has_limits(monitor) && !isnan(celsius)) {
		mori_pass(c, "its module's temperature is within its limits");
	} else {
		mori_unknown(c, "its module's temperature is not judged: its limits were not read");
	}
}

static void heat_is_within_limits(struct mori_case *c)
{
	mori_each(link, mori_links_known(c, "its module")) {
		json_t *module = mori_fact(link, LINK_MODULE);
		json_t *monitor = mori_fact(module, MODULE_TEMPERATURE);

		if (monitor)
			judge_temperature(c, link, monitor);
		else if (mori_fact_is(module, MODULE_MEDIUM, "copper"))
			mori_skip(c, "its copper cable shows no temperature");
		else if (mori_link_is_active(c, link) &&
			 mori_known(c, link, LINK_MODULE, "its module"))
			mori_known(c, module, MODULE_TEMPERATURE, "its module's temperature");
	}
}

const struct mori_rule mori_module_rules[] = {
	{ "nic.light", MORI_PER_NIC, light_is_within_limits,
	  "a dirty fibre or a dying laser dims a lane long before the link falls",
	  "clean and reseat its fibre, or replace its optic", "nic.module_heat" },
	{ "nic.module_heat", MORI_PER_NIC, heat_is_within_limits,
	  "a hot optic makes errors, ages fast, and at last turns its lasers off",
	  "check the fans and the airflow over its cage; if its neighbours are cool, replace the module" },
	{ 0 },
};
