/* Sampling the counters twice, which a running job does not notice. */
#include <poll.h>
#include <signal.h>

#include "cli/collect/counters.h"
#include "cli/collect/setup_records.h"
#include "cli/util/command.h"
#include "runtime/base/clock.h"

/* Another thread may take the signal, so the wait also looks for it. */
#define LONGEST_NAP_MS 100

static volatile sig_atomic_t interrupted;

static void interrupt(int signal MORI_UNUSED)
{
	interrupted = 1;
}

static json_t *sample(const struct mori_node_options *options, const json_t *nic)
{
	json_t *totals = mori_counters_read(options, nic);

	return json_pack("{sosIsIso*}", "totals", totals, "time", (json_int_t)mori_now(), "uptime",
			 (json_int_t)mori_read_uptime(options->root), "flaps",
			 mori_flaps_of(options->root, mori_json_text(nic, "pci", "")));
}

/* Setup records a flap before its step, so one fall may follow a record from before the watch. */
static bool setup_made_the_falls(const json_t *before, const json_t *after)
{
	double falls = mori_json_real(after, "totals.link_downs", 0) -
		       mori_json_real(before, "totals.link_downs", 0);
	double flaps =
		mori_json_real(after, "flaps.count", 0) - mori_json_real(before, "flaps.count", 0);

	return falls > 0 && falls <= MAX(flaps, 1) &&
	       mori_json_int(after, "flaps.last", -1) >= mori_json_int(before, "uptime", 0);
}

static void describe_rates(const json_t *before, const json_t *after, json_t *watch)
{
	double seconds =
		(double)(mori_json_int(after, "time", 0) - mori_json_int(before, "time", 0)) /
		MORI_SECOND;
	const char *meaning;
	json_t *first;

	mori_json_set_real(watch, "seconds", seconds);
	if (setup_made_the_falls(before, after))
		mori_json_set_bool(watch, "flapped_by_setup", true);
	json_object_foreach(mori_json(before, "totals"), meaning, first) {
		long rise = mori_json_int(mori_json(after, "totals"), meaning, -1) -
			    json_integer_value(first);

		if (rise < 0)
			mori_json_set_unread(watch, meaning, "the counter was reset or vanished");
		else
			mori_json_set_real(watch, meaning, (double)rise / seconds);
	}
}

void mori_counters_watch(const struct mori_node_options *options, json_t *node, double seconds)
{
	struct sigaction action = { .sa_handler = interrupt }, usual;
	json_t *samples = json_array();
	size_t next = 0;
	int64_t end;

	mori_each_fabric_nic(nic, node)
		json_array_append_new(samples, sample(options, nic));
	end = mori_deadline_in(json_array_size(samples) ? seconds : 0);
	sigaction(SIGINT, &action, &usual);
	if (json_array_size(samples))
		mori_complain("watching %zu NICs for %g s; Ctrl-C reports early",
			      json_array_size(samples), seconds);
	while (!interrupted && !mori_deadline_passed(end))
		poll(NULL, 0, MIN(mori_deadline_ms(end), LONGEST_NAP_MS));
	sigaction(SIGINT, &usual, NULL);
	mori_each_fabric_nic(nic, node) {
		json_t *after = sample(options, nic);

		describe_rates(json_array_get(samples, next++), after,
			       mori_json_add_object(nic, "watch"));
		json_decref(after);
	}
	json_decref(samples);
}
